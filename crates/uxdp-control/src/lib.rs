//! How a running instance is watched and controlled: its socket, its status and metrics, and its maps as JSON.
//!
//! `uxdp run`, `uxdp exec` and an application's workers are each an [`Instance`].
//! This crate is an implementation detail of `uxdp`.

mod change;
mod client;
mod dump;
#[cfg(feature = "metrics")]
mod metrics;
mod protocol;
mod server;
pub mod state;
mod status;
mod wire;

pub use change::Change;
pub use client::Client;
#[cfg(feature = "metrics")]
pub use metrics::Metrics;
pub use protocol::{Ending, FOLDER_VARIABLE, Legacy, Request, Settings};
pub use server::{Conversation, Instance, Listener, Server, report_failure};
pub use status::{
    Counts, FallbackStatus, InterfaceStatus, Jitter, LinkStatus, MapStatus, ProgramStatus, QUANTILES,
    SideExit, Status, WorkerStatus,
};
pub use wire::Message;
