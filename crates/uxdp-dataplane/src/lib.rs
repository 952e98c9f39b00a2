//! The data plane: workers that take bursts from ports, run programs on them and carry out the verdicts.
//!
//! [`DataPlane`] owns the workers, and [`DataPlane::install`] is the only way to change what they run.
//! This crate is an implementation detail of `uxdp`. It knows nothing of ELF, JSON or LLVM.

pub mod capture;
pub mod cpus;
mod dataplane;
mod paths;
mod phase;
mod pipeline;
mod pool;
mod ring;
mod router;
mod socket;
pub mod switch;
mod telemetry;
mod topology;
mod worker;

pub use dataplane::{Config, DataPlane, Staged};
pub use paths::{Counted, PathCounts, count_paths};
pub use phase::Phase;
pub use pipeline::{KernelCopy, Pipeline, Scope};
pub use pool::WorkerHandle;
pub use router::socket_keys;
pub use socket::Socket;
pub use switch::Switch;
pub use telemetry::{InterfaceCounts, Telemetry};
pub use worker::Handler;
