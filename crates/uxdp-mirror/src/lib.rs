//! Runs in uxdp the programs and maps that are loaded in the kernel.
//!
//! The [`Registry`] has uxdp's side of each, by the kernel's id, and a [`Namespace`] serves the interfaces that have
//! one of its programs. If the kernel is the *fallback*, each program on a hook is *combined* with a prologue, each map
//! has a replica, and the [`Mirror`] moves them all from one side to the other. `uxdp exec` fills the registry from a
//! control plane's calls, and a [`Deployment`] from an object.
//!
//! This crate is an implementation detail of `uxdp`.

// Its few users read the code.
#![allow(missing_docs)]

mod deployment;
mod dispatch;
mod fallback;
pub mod kernel;
mod maps;
mod matching;
mod namespace;
pub mod netns;
mod orphans;
mod record;
mod registry;
mod relay;
mod replica;

pub use deployment::{Deployment, KernelObject, OldSlot, Wishes};
pub use dispatch::DispatchTable;
pub use fallback::{Mirror, Obstacle};
pub use maps::{Holding, ServedMap};
pub use namespace::{Namespace, Settings};
pub use orphans::{Orphan, orphans, survivors};
pub use record::{Owner, Record};
pub use registry::{
    Changes, Compilation, Engine, Group, KernelBacked, Known, Node, Origin, Registry, ServedProgram, Use,
};
pub use replica::Replica;

/// The kernel's name for the MIT licence, under which this crate's kernel programs come.
const LICENSE: &str = "Dual MIT/GPL";

pub fn errno(error: std::io::Error) -> uxdp_maps::Errno {
    uxdp_maps::Errno::from_io_error(&error).unwrap_or(uxdp_maps::Errno::NOMEM)
}
