//! Serves `bpf(2)` to unmodified control planes, so that their XDP programs run in uxdp.
//!
//! A seccomp filter sends a command's calls to an instance. The kernel still makes every map and
//! verifies every program, so descriptors, ids, pins and lifetimes are its own. The instance knows
//! objects only by id, takes over a map's contents once an XDP program uses it, and hands out a
//! steering program for each such program, which steers frames to the workers.
//!
//! This crate is an implementation detail of the `uxdp` command.

mod caller;
mod calls;
mod dispatch;
mod instance;
mod kernel;
mod launch;
mod log_buffer;
mod maps;
mod namespace;
mod netns;
mod options;
mod registry;
mod relay;
mod seccomp;
mod service;
mod signals;

pub use launch::{LaunchError, launch};
pub use options::Options;
pub use seccomp::is_supported;
pub use service::serve;
pub use signals::imitate;

/// The kernel's name for the MIT licence, under which this crate's kernel programs come.
const LICENSE: &str = "Dual MIT/GPL";

fn errno(error: std::io::Error) -> uxdp_maps::Errno {
    uxdp_maps::Errno::from_io_error(&error).unwrap_or(uxdp_maps::Errno::NOMEM)
}
