//! How a sample tells what its worker was doing.
//!
//! A worker keeps its phase in a word on its stack, of which a sample has a copy. That costs one
//! store for each phase of a burst, and needs neither symbols nor a clock. The word depends on its
//! own address, so no other copy of it counts.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

const SEAL: u64 = 0x7578_6470_7068_6173;

/// What a worker is doing. Other processes read the numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[allow(missing_docs)]
pub enum Phase {
    Receive,
    Program,
    Redirect,
    Application,
    Send,
    Dump,
    /// Its own counts and clocks.
    Loop,
    /// It has found no frames, and waits or asks again.
    Idle,
}

impl Phase {
    /// How far below its marker a worker's stack may reach, and so the bytes that a sample must copy.
    /// One function of DPDK's AF_XDP driver takes 16 KiB.
    pub const DEPTH: usize = 24 << 10;

    const ALL: [Self; 8] = {
        use Phase::*;
        [Receive, Program, Redirect, Application, Send, Dump, Loop, Idle]
    };

    /// The innermost marker in the copy of a stack from the address `top` on, and its address.
    pub fn find(top: u64, stack: &[u8]) -> Option<(Self, u64)> {
        (top..).step_by(8).zip(stack.as_chunks().0).find_map(|(address, word)| {
            let number = u64::from_ne_bytes(*word) ^ address ^ SEAL;
            Some((*Self::ALL.get(number as usize)?, address))
        })
    }
}

/// Writes to the stack below the caller. The kernel's copy for a sample ends at the first page that was never touched.
#[inline(never)]
pub(crate) fn touch_stack() {
    std::hint::black_box(&mut [1u8; Phase::DEPTH]);
}

#[derive(Default)]
pub(crate) struct Marker(AtomicU64);

impl Marker {
    #[inline]
    pub fn set(&self, phase: Phase) {
        // With its address exposed the compiler must keep it in memory.
        self.0.store(std::ptr::from_ref(self).expose_provenance() as u64 ^ SEAL ^ phase as u64, Relaxed);
    }

    #[inline]
    pub fn during<T>(phase: Phase, task: impl FnOnce() -> T) -> T {
        let marker = Self::default();
        marker.set(phase);
        task()
    }
}

impl Drop for Marker {
    #[inline]
    fn drop(&mut self) {
        self.0.store(0, Relaxed);
    }
}
