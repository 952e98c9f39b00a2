//! The running kernel: its verifier, and its results and times for comparison.

mod events;
mod map;
mod peer;
pub mod probes;
mod program;
pub mod sys;
mod timing;

pub use events::KernelEvents;
pub use map::{KernelBtf, KernelMap};
pub use peer::Peer;
pub use program::{KernelProgram, verify};
pub use timing::{Stopwatch, Timing};
