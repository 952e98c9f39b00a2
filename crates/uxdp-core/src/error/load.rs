//! The errors of parsing and verifying. Each becomes an [`Error`](super::Error) for users.

use std::{fmt, io};

use crate::Plain;

/// Why an object, or one of its programs, cannot be loaded.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum LoadError {
    #[error("not a valid BPF object: {}; build it with `clang -O2 -g -target bpf -c`", Plain(.0))]
    Damaged(String),
    #[error("program `{}` uses {}", Plain(program), Plain(what))]
    Unsupported { program: String, what: String },
    #[error("map `{}`: {}", Plain(map), Plain(reason))]
    Map { map: String, reason: String },
    #[error("the objects cannot be linked: {0}")]
    Unlinkable(String),
    #[error("{0}")]
    Rejected(Box<Rejection>),
    #[error("the kernel refuses bpf(2) to this process")]
    Privileges,
    #[error("cannot {action}: {source}")]
    System { action: &'static str, source: io::Error },
}

impl LoadError {
    pub(crate) fn damaged(what: impl fmt::Display) -> Self {
        Self::Damaged(what.to_string())
    }

    pub(crate) fn system<E: Into<io::Error>>(action: &'static str) -> impl Fn(E) -> Self {
        move |source| match source.into() {
            source if source.raw_os_error() == Some(libc::EPERM) => Self::Privileges,
            source => Self::System { action, source },
        }
    }
}

/// The kernel verifier's refusal of a program.
#[derive(Clone, Debug)]
pub struct Rejection {
    pub(crate) program: String,
    pub(crate) instruction: Option<usize>,
    pub(crate) place: Option<String>,
    pub(crate) log: String,
}

impl Rejection {
    const SHOWN_LINES: usize = 8;

    /// The program's name.
    pub fn program(&self) -> &str {
        &self.program
    }

    /// The position of the instruction at which the verifier stopped.
    pub fn instruction(&self) -> Option<usize> {
        self.instruction
    }

    /// The file, line and text of the source at which the verifier stopped, if the object has BTF.
    pub fn source_line(&self) -> Option<&str> {
        self.place.as_deref()
    }

    /// The verifier's whole log.
    pub fn log(&self) -> &str {
        &self.log
    }
}

impl fmt::Display for Rejection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the kernel's verifier rejected program `{}`", Plain(&self.program))?;
        if let Some(place) = &self.place {
            write!(f, "\n  at {}", Plain(place))?;
        }
        let lines: Vec<_> =
            self.log.lines().filter(|line| !line.is_empty() && !line.starts_with("processed ")).collect();
        lines[lines.len().saturating_sub(Self::SHOWN_LINES)..]
            .iter()
            .try_for_each(|line| write!(f, "\n  | {:#}", Plain(line)))
    }
}
