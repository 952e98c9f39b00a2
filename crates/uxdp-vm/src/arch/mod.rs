//! All that is particular to x86-64.

mod levels;
mod loader;

pub use levels::{check_cpu_level, cpu_name, host_cpu_level};
pub(crate) use loader::load;

/// The processor's cycle counter.
#[inline]
pub fn cycles() -> u64 {
    // SAFETY: every x86-64 processor has the instruction.
    unsafe { std::arch::x86_64::_rdtsc() }
}
