//! Ports: where frames come from and go to. This crate knows nothing of programs.
//!
//! It is an implementation detail of `uxdp`.

// The two kinds of live port share much, and each needs only a part of it.
#![cfg_attr(not(all(feature = "af-xdp", feature = "dpdk")), allow(dead_code, unused_imports))]

#[cfg(feature = "af-xdp")]
mod af_xdp;
mod bond;
mod capture;
mod counters;
#[cfg(feature = "dpdk")]
mod dpdk;
mod egress;
mod histogram;
#[cfg(any(feature = "af-xdp", feature = "dpdk"))]
mod kernel;
mod link;
mod memory;
mod policy;
mod port;
mod steer;
pub mod vlan;

#[cfg(feature = "af-xdp")]
pub use af_xdp::{AfXdp, Umems, attach_lasting, copy_mode_costs, open_sockets};
pub use bond::Bond;
pub use capture::{Capture, CaptureWriter, Padding};
pub use counters::{Activity, Counters, DropReason, Stats};
#[cfg(feature = "dpdk")]
pub use dpdk::{Dpdk, load_dpdk, open_diverted};
pub use egress::{EgressSocket, Reach};
pub use histogram::Histogram;
#[cfg(any(feature = "af-xdp", feature = "dpdk"))]
pub use kernel::{
    Attached, Forecast, Interface, Netlink, Occupant, PROXY_FRAME, Queues, Route, Stripping,
    disguise_for_proxy, has_multi_buffer, select,
};
pub use link::Link;
pub use memory::{Frames, Replay};
pub use policy::{OnExit, Policy, Polling, XdpMode, ZeroCopy};
pub use port::{Device, Needs, Port, PortList, Wiring};
pub use steer::{Steer, SteerError};
pub use uxdp_core::{HintReader, PortError};
