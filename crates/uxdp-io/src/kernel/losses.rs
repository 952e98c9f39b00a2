//! The frames that the kernel dropped on their way into or out of an AF_XDP or packet socket.

use std::os::fd::{AsFd, AsRawFd};

use crate::{Counters, DropReason};

/// The kernel's totals, as far as they are accounted for.
#[derive(Default)]
pub struct SocketLosses([u64; 4]);

impl SocketLosses {
    /// Counts those that are new.
    pub fn update(&mut self, socket: impl AsFd, counters: &Counters) {
        use DropReason::*;
        let Ok(stats) = rustix::net::sockopt::xdp_statistics(&socket) else {
            return counters.add_drops(RxRingFull, take_packet_drops(socket).into());
        };
        // The kernel counts a frame that finds no buffer as dropped too.
        let starved = stats.rx_fill_ring_empty_descs.unwrap_or(0).min(stats.rx_dropped);
        let totals =
            [stats.rx_ring_full.unwrap_or(0), starved, stats.rx_dropped - starved, stats.tx_invalid_descs];
        for ((reason, total), known) in
            [RxRingFull, NoBuffer, Device, TxFailed].into_iter().zip(totals).zip(&mut self.0)
        {
            counters.add_drops(reason, total.wrapping_sub(std::mem::replace(known, total)));
        }
    }
}

/// How many frames a packet socket has had no room for, since this was last asked.
pub fn take_packet_drops(socket: impl AsFd) -> u32 {
    let (mut stats, mut len) =
        (libc::tpacket_stats { tp_packets: 0, tp_drops: 0 }, size_of::<libc::tpacket_stats>() as u32);
    // SAFETY: the buffer has the size given.
    unsafe {
        libc::getsockopt(
            socket.as_fd().as_raw_fd(),
            libc::SOL_PACKET,
            libc::PACKET_STATISTICS,
            (&raw mut stats).cast(),
            &mut len,
        )
    };
    stats.tp_drops
}
