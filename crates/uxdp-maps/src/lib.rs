//! BPF maps with the kernel's semantics, in shared memory.
//!
//! This crate is an implementation detail of `uxdp`, and the only home of the maps' layouts.
//! [`Map`] is the control plane's safe handle. [`RawMap`] is what a running program holds.

// The system call numbers, the seccomp filter, the code loader and the order of stores are all x86-64's.
#[cfg(not(all(target_os = "linux", target_arch = "x86_64")))]
compile_error!("uxdp runs only on Linux on x86-64");

mod cpus;
mod def;
mod epoch;
pub mod hash;
pub mod layout;
mod lock;
mod map;
mod pool;
mod raw;
#[cfg_attr(miri, path = "tests/region.rs")]
mod region;
mod store;

#[cfg(test)]
mod tests;

pub use cpus::{numa_node, possible_cpus, prefetch};
pub use def::{DefError, MapDef, MapKind, Storage, flags};
pub use epoch::{Collector, Guard, Participant};
pub use lock::spin_lock;
pub use map::{CreateError, Map, Pinned};
pub use raw::{Destination, RawMap, Record, Ring, Target, copy_words};
pub use rustix::io::Errno;
pub use store::{MapStore, Visit};

/// The outcome of a map operation, with the kernel's error number.
pub type Result<T, E = Errno> = std::result::Result<T, E>;

/// The kernel's internal `ENOTSUPP`, which leaks out of several map operations.
pub const ENOTSUPP: Errno = Errno::from_raw_os_error(524);

/// Locks a mutex, also after a thread has panicked with it. uxdp's locks guard nothing that a panic leaves half made.
pub fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
