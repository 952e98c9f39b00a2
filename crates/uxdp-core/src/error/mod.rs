//! The one error type of all uxdp's crates, which `uxdp` makes public.

mod load;
mod port;

pub use load::{LoadError, Rejection};
pub use port::PortError;

use std::fmt::Display;
use std::io;

use crate::{Plain, name_list};

/// A result with this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Anything that can go wrong. Each message names the cause, and is safe to print to a terminal.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The file is not a BPF object, or is damaged.
    #[error("{0}")]
    Damaged(String),
    /// The program needs something that uxdp cannot mirror, which the message names.
    #[error("{0}")]
    Unsupported(String),
    /// The kernel's verifier rejected a program.
    #[error("{0}")]
    Rejected(Box<Rejection>),
    /// The process may not have the kernel verify programs.
    #[error(
        "the kernel does not let this process verify programs; run as root, or with CAP_BPF, CAP_NET_ADMIN and \
         CAP_PERFMON, or use the checked engine (`--engine checked`), which needs no privileges"
    )]
    Privileges,
    /// There is no program, map, variable or type of this name.
    #[error("{0}")]
    NotFound(String),
    /// A type, size or value does not suit what it is for.
    #[error("{0}")]
    Invalid(String),
    /// A map refused an operation, with the error number that the kernel's would give.
    #[error("map `{}`: {}", Plain(map), explain(error))]
    #[non_exhaustive]
    Map {
        /// The map's name.
        map: String,
        /// The error number.
        error: io::Error,
    },
    /// A socket's workers were stopped, or its ports have ended.
    #[error("the workers have stopped")]
    Stopped,
    /// A port failed.
    #[error(transparent)]
    Port(#[from] PortError),
    /// The system refused something.
    #[error("cannot {action}: {error}")]
    #[non_exhaustive]
    System {
        /// What was attempted.
        action: String,
        /// The system's answer.
        error: io::Error,
    },
}

fn explain(error: &io::Error) -> String {
    use uxdp_maps::Errno;
    match Errno::from_io_error(error) {
        Some(Errno::TOOBIG | Errno::NOSPC) => {
            "it is full, or the index is beyond its end; raise its max_entries".into()
        }
        Some(Errno::NOENT) => "there is no such entry".into(),
        Some(Errno::EXIST) => "the entry exists already".into(),
        Some(Errno::PERM) => "it is frozen, or its flags forbid this".into(),
        Some(uxdp_maps::ENOTSUPP | Errno::OPNOTSUPP) => "a map of its type cannot do this".into(),
        _ => error.to_string(),
    }
}

impl Error {
    /// The error number, for an error from a map or from the system.
    pub fn raw_os_error(&self) -> Option<i32> {
        if let Self::Map { error, .. } | Self::System { error, .. } = self {
            error.raw_os_error()
        } else {
            None
        }
    }
}

/// The constructors for uxdp's own crates.
#[doc(hidden)]
impl Error {
    pub fn not_found(what: &str, name: &str, known: impl IntoIterator<Item = impl Display>) -> Self {
        Self::NotFound(format!("there is no {what} `{}`; the object has: {}", Plain(name), name_list(known)))
    }

    pub fn invalid(message: impl Display) -> Self {
        Self::Invalid(Plain(message).to_string())
    }

    pub fn system<E: Into<io::Error>>(action: impl Display) -> impl Fn(E) -> Self {
        move |error| Self::System { action: action.to_string(), error: error.into() }
    }

    pub fn in_map(map: &str) -> impl Fn(uxdp_maps::Errno) -> Self {
        move |errno| Self::Map { map: map.into(), error: errno.into() }
    }
}

#[doc(hidden)]
impl From<LoadError> for Error {
    fn from(error: LoadError) -> Self {
        match error {
            LoadError::Damaged(_) => Self::Damaged(error.to_string()),
            LoadError::Unsupported { .. } => Self::Unsupported(error.to_string()),
            LoadError::Map { .. } | LoadError::Unlinkable(_) => Self::Invalid(error.to_string()),
            LoadError::Rejected(rejection) => Self::Rejected(rejection),
            LoadError::Privileges => Self::Privileges,
            LoadError::System { action, source } => Self::system(action)(source),
        }
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match &error {
            Error::Map { error, .. } | Error::System { error, .. } => error.kind(),
            Error::Privileges | Error::Port(PortError::Privileges(_)) => io::ErrorKind::PermissionDenied,
            Error::NotFound(_) => io::ErrorKind::NotFound,
            Error::Invalid(_) => io::ErrorKind::InvalidInput,
            Error::Stopped => io::ErrorKind::NotConnected,
            _ => io::ErrorKind::Other,
        };
        Self::new(kind, error)
    }
}
