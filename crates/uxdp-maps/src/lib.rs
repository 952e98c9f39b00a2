//! BPF maps with the kernel's semantics, in shared memory.
//!
//! This crate is an implementation detail of `uxdp`, and the only home of the maps' layouts.
//! [`Map`] is the control plane's safe handle. [`RawMap`] is what a running program holds.

mod array;
mod bloom;
mod cpus;
mod def;
mod epoch;
pub mod hash;
pub mod layout;
mod lock;
mod lru;
mod map;
mod pinned;
mod pool;
mod queue;
mod raw;
mod recovery;
mod region;
mod ring;
mod slots;
mod table;
mod trie;
mod value;
mod walk;

#[cfg(test)]
mod tests;

pub use cpus::{numa_node, possible_cpus, prefetch};
pub use def::{DefError, MapDef, MapKind, Storage, flags};
pub use epoch::{Domain, Reader};
pub use lock::spin_lock;
pub use map::{CreateError, Map};
pub use pinned::Pinned;
pub use raw::RawMap;
pub use ring::{Record, Ring};
pub use rustix::io::Errno;
pub use slots::{Destination, Target};

/// The outcome of a map operation, with the kernel's error number.
pub type Result<T> = std::result::Result<T, Errno>;

/// The kernel's internal `ENOTSUPP`, which leaks out of several map operations.
pub const ENOTSUPP: Errno = Errno::from_raw_os_error(524);
