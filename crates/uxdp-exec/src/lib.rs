//! Serves `bpf(2)` to unmodified control planes, so that their XDP programs run in uxdp.
//!
//! A seccomp filter sends a command's calls to an instance. The kernel still makes every map and
//! verifies every program, so descriptors, ids, pins and lifetimes are its own. The instance knows
//! objects only by id, takes over a map's contents once an XDP program uses it, and hands out a
//! steering program for each such program, which steers frames to the workers. If the kernel is
//! the fallback, it hands out the program itself, behind a prologue that does so.
//!
//! This crate is an implementation detail of the `uxdp` command.

mod caller;
mod calls;
mod catalogue;
mod in_flight;
mod instance;
mod keeper;
mod launch;
mod log_buffer;
mod options;
mod recovery;
mod seccomp;
mod service;
mod signals;

pub use launch::{LaunchError, launch};
pub use options::Options;
pub use seccomp::is_supported;
pub use service::{Foreground, serve};
pub use signals::imitate;
