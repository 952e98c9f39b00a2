//! The running kernel: its verifier, and its results and times for comparison.

mod bulk;
mod events;
mod link;
mod map;
mod peer;
pub mod probes;
mod program;
mod shared;
pub mod sys;
mod timing;
mod tun;

pub use bulk::{ArrayReader, Batches};
pub use events::KernelEvents;
pub use link::XdpLink;
pub use map::{KernelBtf, KernelMap};
pub use peer::Peer;
pub use program::{KernelProgram, verify};
pub use shared::{SharedArray, wait_for_programs};
pub use timing::{Stopwatch, Timing};
pub use tun::{open_tap, request_for};
