//! An operator's choices for live ports.

use serde::{Deserialize, Serialize};

use crate::Steer;

/// How workers wait for frames.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Polling {
    /// Never sleep: the least delay, and a whole core for each worker.
    Busy,
    /// Poll for a millisecond after the last frame, then sleep.
    #[default]
    Adaptive,
    /// Sleep whenever there is no frame.
    Sleep,
}

/// What becomes of an interface's traffic if the process dies or a worker fails.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum OnExit {
    /// It goes to the kernel's stack, past the program.
    #[default]
    Open,
    /// What uxdp would have taken is dropped, until uxdp takes the interface again.
    Closed,
    /// The kernel runs the program, with its maps, also after an orderly stop. The object must have
    /// been loaded with `Object::keep_in_kernel` or `Object::adopt`.
    Kernel,
}

/// Whether AF_XDP sockets share their buffers with the NIC.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ZeroCopy {
    /// Where the driver can. Otherwise the log says why not.
    #[default]
    Auto,
    /// Always. A driver that cannot fails the start.
    On,
    /// Never: the kernel copies each frame.
    Off,
}

/// Which XDP hook of an interface gives uxdp its frames.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum XdpMode {
    /// The driver's where it can. Otherwise the log says why not.
    #[default]
    Auto,
    /// The driver's. One that refuses fails the start, with its reason.
    #[doc(alias = "xdpdrv")]
    Native,
    /// The stack's, which every driver has.
    #[doc(alias = "skb")]
    Generic,
}

/// How a kernel interface is to be taken over.
#[derive(Clone, Debug, Default, PartialEq)]
#[allow(missing_docs)]
pub struct Policy {
    pub steer: Option<Steer>,
    pub on_exit: OnExit,
    pub zero_copy: ZeroCopy,
    pub xdp_mode: XdpMode,
}

impl Policy {
    /// Refuses [`OnExit::Kernel`], for a device that is opened with no copy of the program in the kernel.
    pub(crate) fn refuse_fallback(&self, why: &str) -> Result<(), crate::PortError> {
        match self.on_exit {
            OnExit::Kernel => Err(crate::PortError::because("have the kernel take over", why)),
            _ => Ok(()),
        }
    }
}
