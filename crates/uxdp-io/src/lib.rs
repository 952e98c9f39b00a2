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
mod histogram;
#[cfg(any(feature = "af-xdp", feature = "dpdk"))]
#[cfg_attr(not(all(feature = "af-xdp", feature = "dpdk")), allow(dead_code, unused_imports))]
mod kernel;
mod memory;
mod policy;
mod port;

#[cfg(feature = "af-xdp")]
pub use af_xdp::{AfXdp, open_sockets};
pub use capture::{Capture, CaptureWriter};
pub use counters::{Activity, Counters, DropReason, Stats};
#[cfg(feature = "dpdk")]
pub use dpdk::{Dpdk, open_diverted};
pub use error::PortError;
pub use histogram::Histogram;
#[cfg(any(feature = "af-xdp", feature = "dpdk"))]
pub use kernel::{Interface, Netlink};
pub use memory::{Frames, Replay};
pub use policy::{OnExit, Polling, Steer, SteerError};
pub use port::{Device, Needs, Port, PortList};
