//! The running kernel: its verifier, and its results and times for comparison.

mod events;
mod map;
mod peer;
mod program;
pub mod sys;
mod timing;

pub use events::KernelEvents;
pub use map::{KernelBtf, KernelMap};
pub use peer::Peer;
pub use program::{KernelProgram, verify};
pub use timing::{Stopwatch, Timing};

/// Whether the running kernel is of this version or a later one.
pub fn is_at_least(major: u32, minor: u32) -> bool {
    let system = rustix::system::uname();
    let release = system.release().to_string_lossy();
    release.split(['.', '-']).take(2).map(|part| part.parse().unwrap_or(0)).ge([major, minor])
}
