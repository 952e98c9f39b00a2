//! How many buffers an AF_XDP socket gets. All of them are locked in memory.

use uxdp_core::BURST;

/// A buffer. The kernel puts a frame 256 bytes into it.
pub const CHUNK: u64 = 4096;
/// The frames that may wait for an interface's workers, shared out among its queues.
const WAITING: u32 = 16_384;
const LEAST_WAITING: u32 = 512;
/// The same for the copies of frames that are redirected to it.
const COPIES: u32 = 4096;
const COPIES_EACH: (u32, u32) = (256, 1024);

#[derive(Clone, Copy, Debug)]
pub struct Buffers {
    /// The size of the receive ring, a power of two.
    pub ring: u32,
    pub receive: u32,
    /// Further buffers, for copies of the frames that are redirected to the queue.
    pub send: u32,
}

impl Buffers {
    /// For a socket that only sends.
    pub const SENDER: Self = Self { ring: 1, receive: 0, send: COPIES_EACH.1 };

    /// For one of an interface's queues. In zero-copy mode the NIC keeps `nic_ring` buffers for itself.
    /// With that many more, the NIC has buffers for as long as the socket's ring has room.
    pub fn new(queues: u32, nic_ring: u32) -> Self {
        let share = queues.next_power_of_two();
        let ring = (WAITING / share).max(LEAST_WAITING);
        let in_hand = if nic_ring == 0 { 0 } else { nic_ring + 2 * BURST as u32 };
        Self { ring, receive: ring + in_hand, send: (COPIES / share).clamp(COPIES_EACH.0, COPIES_EACH.1) }
    }

    pub fn count(self) -> u32 {
        self.receive + self.send
    }

    pub fn bytes(self) -> u64 {
        u64::from(self.count()) * CHUNK
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buffers_outnumber_the_nics_and_do_not_grow_with_few_queues() {
        for (queues, nic_ring) in (1..=128).flat_map(|queues| [256, 1024, 8192].map(|ring| (queues, ring))) {
            let buffers = Buffers::new(queues, nic_ring);
            assert!(buffers.ring.is_power_of_two() && buffers.receive > buffers.ring + nic_ring);
        }
        let megabytes = |queues, nic_ring| (u64::from(queues) * Buffers::new(queues, nic_ring).bytes()) >> 20;
        assert_eq!([1, 4, 16, 64].map(|queues| megabytes(queues, 0)), [68, 80, 80, 192]);
        assert_eq!(megabytes(64, 1024), 480);
    }
}
