//! Shows where workers spend their time.
//!
//! The workers' process does none of the work. The kernel samples its threads' registers and stacks,
//! and this one unwinds them, with the code and debug information that the workers hand over.
//!
//! This crate is an implementation detail of the `uxdp` command.

mod compiled;
mod coverage;
mod disassembly;
mod flame;
mod lcov;
mod perf_files;
mod profile;
mod record;
mod sampler;
mod source;
mod symbols;
mod unwind;

pub use coverage::{Branch, Coverage, Covered, Lookup, Path, Step};
pub use perf_files::{JitDump, PerfMap};
pub use profile::{HotLine, Listed, NativeLine, Part, Profile};
pub use record::{Subject, record};
pub use source::{Line, Source};

/// Why there is no profile.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum Error {
    #[error("the kernel does not let this user sample the workers ({0}); {remedy}", remedy = sampling_remedy())]
    Denied(std::io::Error),
    #[error(
        "cannot sample the workers: {0}; that needs a kernel with perf events, though `--paths` does not"
    )]
    Sampling(std::io::Error),
    #[error("the instance runs in a container whose processes this one cannot see; profile it from inside")]
    Invisible,
    #[error("cannot read a program's debug information: {0}")]
    Debug(String),
    #[error(transparent)]
    Instance(#[from] uxdp_core::Error),
}

fn sampling_remedy() -> String {
    let level = std::fs::read_to_string("/proc/sys/kernel/perf_event_paranoid").unwrap_or_default();
    match level.trim().parse() {
        // These levels are Debian's and Ubuntu's own.
        Ok(level @ 3u8..) => format!(
            "kernel.perf_event_paranoid is {level}, at which CAP_PERFMON may not be enough. Use root, \
            or run `sysctl kernel.perf_event_paranoid=1`; `--paths` works without either"
        ),
        _ => "use root or CAP_PERFMON, or run `sysctl kernel.perf_event_paranoid=1`".into(),
    }
}

type Result<T> = std::result::Result<T, Error>;
