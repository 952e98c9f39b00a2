//! The state of a live port's link. A monitor thread keeps it current, so workers only read words.

use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed};

use crate::{Counters, DropReason};

/// What a frame may have besides the MTU: an Ethernet header and a VLAN tag.
pub(crate) const FRAMING: u32 = 18;

/// One interface or DPDK port, as all of its queues see it.
#[derive(Debug, Default)]
pub struct Link {
    /// The largest frame that may be redirected here, or zero while the link is down.
    redirect_limit: AtomicU32,
    /// The largest frame that can leave at all, or zero while the link is down.
    wire_limit: AtomicU32,
    /// Whether the kernel would merge the TCP segments that a program passes.
    pub(crate) has_gro: AtomicBool,
    /// Losses that the monitor has found, and no worker has counted yet.
    lost: [AtomicU64; DropReason::ALL.len()],
}

#[inline]
pub(crate) fn fits(size: usize, limit: u32) -> Result<(), DropReason> {
    match limit as usize {
        0 => Err(DropReason::TxFailed),
        limit if size > limit => Err(DropReason::TxTooLarge),
        _ => Ok(()),
    }
}

impl Link {
    /// Sets what the link carries. `wire_limit` is zero while it is down.
    pub(crate) fn set_limits(&self, mtu: u32, wire_limit: u32) {
        self.redirect_limit.store(mtu.saturating_add(FRAMING).min(wire_limit), Relaxed);
        self.wire_limit.store(wire_limit, Relaxed);
    }

    /// Whether a frame of this size may be redirected here. As in the kernel, the MTU limits
    /// redirects, but not `XDP_TX`.
    #[inline]
    pub fn admits_redirect(&self, size: usize) -> Result<(), DropReason> {
        fits(size, self.redirect_limit.load(Relaxed))
    }

    #[inline]
    pub(crate) fn wire_limit(&self) -> u32 {
        self.wire_limit.load(Relaxed)
    }

    pub(crate) fn note_lost(&self, reason: DropReason, frames: u64) {
        self.lost[reason as usize].fetch_add(frames, Relaxed);
    }

    /// Takes the losses of this kind that have been noted.
    pub(crate) fn take_lost(&self, reason: DropReason) -> u64 {
        self.lost[reason as usize].swap(0, Relaxed)
    }

    /// Moves the noted losses to a worker's counters, but for frames that were counted as sent.
    pub(crate) fn count_lost(&self, counters: &Counters) {
        for reason in DropReason::ALL.iter().filter(|reason| **reason != DropReason::TxFailed) {
            counters.add_drops(*reason, self.take_lost(*reason));
        }
    }
}

/// A device's count that only grows, unless the device is reset.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Total(pub u64);

impl Total {
    /// By how much the count has grown since the last call.
    pub fn growth(&mut self, now: u64) -> u64 {
        now.saturating_sub(std::mem::replace(&mut self.0, now))
    }
}
