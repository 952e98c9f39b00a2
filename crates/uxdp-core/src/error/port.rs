//! The errors of ports.

use std::io;

use crate::Plain;

/// Why a port cannot be opened or go on.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum PortError {
    /// A capture cannot be read, or read any further.
    #[error("{0}")]
    Capture(String),
    /// There is no interface of this name.
    #[error("there is no interface `{}` in this network namespace; `ip link` lists those that there are", Plain(.0))]
    NoInterface(String),
    /// The process may not use raw sockets or attach programs.
    #[error(
        "not permitted to {0}; run as root, or with CAP_NET_ADMIN, CAP_NET_RAW, CAP_BPF and CAP_IPC_LOCK"
    )]
    Privileges(String),
    /// DPDK cannot start, or has no port.
    #[error("{0}")]
    Dpdk(String),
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

impl PortError {
    /// An error that reads "cannot `action`: `error`".
    pub fn system(action: impl Into<String>, error: impl Into<io::Error>) -> Self {
        match error.into() {
            error if error.raw_os_error() == Some(libc::EPERM) => Self::Privileges(action.into()),
            error => Self::System { action: action.into(), error },
        }
    }

    /// An error that reads "cannot `action`: `why`".
    #[doc(hidden)]
    pub fn because(action: impl Into<String>, why: impl Into<String>) -> Self {
        Self::system(action, io::Error::other(why.into()))
    }
}
