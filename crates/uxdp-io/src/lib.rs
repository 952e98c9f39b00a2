//! Ports: where frames come from and go to. This crate knows nothing of programs.
//!
//! It is an implementation detail of `uxdp`.

#[cfg(feature = "af-xdp")]
mod af_xdp;
mod capture;
mod counters;
#[cfg(feature = "dpdk")]
mod dpdk;
mod error;
#[cfg(any(feature = "af-xdp", feature = "dpdk"))]
mod interface;
mod memory;
mod port;

#[cfg(feature = "af-xdp")]
pub use af_xdp::AfXdp;
pub use capture::{Capture, CaptureWriter};
pub use counters::{Counters, DropReason, Stats};
#[cfg(feature = "dpdk")]
pub use dpdk::Dpdk;
pub use error::PortError;
pub use memory::{Frames, Replay};
pub use port::{Device, Needs, Port};
