//! The ring that carries frames to a worker from other threads. They are copied into one batch for each burst.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::*};

use crossbeam_queue::ArrayQueue;
use rustix::event::{EventfdFlags, eventfd};
use uxdp_core::{BURST, BurstBuffer, Packet};
use uxdp_io::vlan::Tag;
use uxdp_maps::Target;

/// The most frames that wait for one worker.
const CAPACITY: usize = 8192;
/// How many emptied batches are kept, so that filling one allocates nothing.
const SPARES: usize = 256;

/// What the receiver is to do with a batch's frames.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Command {
    /// Send them through the interface.
    #[default]
    Send,
    /// The same for frames that the application has made, and that have not been counted yet.
    Originate,
    /// Give them to the host, as if they had come in through the interface.
    Pass,
    /// Run a `CPUMAP` entry's program on them, as this CPU.
    Run(u32),
}

#[derive(Default)]
pub struct Batch {
    pub command: Command,
    pub ifindex: u32,
    /// The program to run, which this keeps alive while the frames are in flight.
    pub program: Option<Target>,
    bytes: Vec<u8>,
    /// The lengths of each frame's metadata and data, which follow each other in `bytes`.
    /// With them is the stripped VLAN tag that it is to get back after a `CPUMAP` entry's program.
    lengths: Vec<(usize, usize, Tag)>,
}

impl Batch {
    pub fn len(&self) -> usize {
        self.lengths.len()
    }

    /// Whether it has room for another frame with this command.
    pub fn takes(&self, command: Command, ifindex: u32, program: Option<&Target>) -> bool {
        let address = |program: &Target| Arc::as_ptr(program).addr();
        self.len() < BURST
            && (self.command, self.ifindex) == (command, ifindex)
            && self.program.as_ref().map(address) == program.map(address)
    }

    pub fn push(&mut self, packet: &Packet<'_>, tag: Tag) {
        self.lengths.push((packet.metadata().len(), packet.size(), tag));
        [packet.metadata()]
            .into_iter()
            .chain(packet.buffers())
            .for_each(|bytes| self.bytes.extend_from_slice(bytes));
    }

    pub fn tags(&self) -> impl Iterator<Item = Tag> {
        self.lengths.iter().map(|(.., tag)| *tag)
    }

    /// Copies the frames into `buffer`, and returns how many did not fit.
    pub fn unpack(&self, buffer: &mut BurstBuffer) -> usize {
        buffer.clear();
        let mut rest = &self.bytes[..];
        let mut next = |len| rest.split_off(..len).unwrap_or_default();
        self.lengths
            .iter()
            .filter(|(metadata, data, _)| buffer.push_with_metadata(next(*metadata), next(*data)).is_err())
            .count()
    }
}

pub struct Ring {
    batches: ArrayQueue<Batch>,
    spares: ArrayQueue<Batch>,
    frames: AtomicUsize,
    is_parked: AtomicBool,
    doorbell: OwnedFd,
}

impl Ring {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            batches: ArrayQueue::new(CAPACITY),
            spares: ArrayQueue::new(SPARES),
            frames: 0.into(),
            is_parked: false.into(),
            doorbell: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
        })
    }

    pub fn new_batch(&self, command: Command, ifindex: u32, program: Option<&Target>) -> Batch {
        Batch { command, ifindex, program: program.cloned(), ..self.spares.pop().unwrap_or_default() }
    }

    pub fn recycle(&self, mut batch: Batch) {
        batch.program = None;
        batch.bytes.clear();
        batch.lengths.clear();
        // Beyond the limit it is freed.
        _ = self.spares.push(batch);
    }

    /// Queues the batch, and tells if there was room.
    pub fn push(&self, batch: Batch) -> bool {
        let more = |frames| Some(frames + batch.len()).filter(|frames| *frames <= CAPACITY);
        if self.frames.fetch_update(SeqCst, SeqCst, more).is_err() {
            self.recycle(batch);
            return false;
        }
        // There is a slot for each frame, and no batch is empty.
        _ = self.batches.push(batch);
        self.wake();
        true
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.frames.load(SeqCst) == 0
    }

    pub fn pop(&self) -> Option<Batch> {
        let batch = self.batches.pop()?;
        self.frames.fetch_sub(batch.len(), SeqCst);
        Some(batch)
    }

    /// Rings the doorbell if the worker is parked.
    pub fn wake(&self) {
        if self.is_parked.load(SeqCst) && self.is_parked.swap(false, SeqCst) {
            // Only an overflow of its count could fail this.
            _ = rustix::io::write(&self.doorbell, &1u64.to_ne_bytes());
        }
    }

    /// What [`Self::wake`] makes readable.
    pub fn doorbell(&self) -> BorrowedFd<'_> {
        self.doorbell.as_fd()
    }

    /// Has the next [`Self::wake`] ring the doorbell. Returns false if that was so already.
    pub fn arm(&self) -> bool {
        !self.is_parked.swap(true, SeqCst)
    }

    /// How often the doorbell has rung since this was last called.
    pub fn take_rings(&self) -> u64 {
        let mut count = [0; 8];
        rustix::io::read(&self.doorbell, &mut count).map_or(0, |_| u64::from_ne_bytes(count))
    }

    /// Runs `sleep` with the doorbell, unless a batch waits. It must first look again for any other
    /// reason to stay awake, and say if the doorbell rang.
    pub fn park(&self, sleep: impl FnOnce(BorrowedFd<'_>) -> bool) {
        self.arm();
        if self.is_empty() && sleep(self.doorbell()) {
            self.take_rings();
        }
        self.is_parked.store(false, SeqCst);
    }
}
