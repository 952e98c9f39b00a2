//! Frames on their way from one worker to another, a burst to a parcel.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::*};

use crossbeam_queue::ArrayQueue;
use rustix::event::{EventfdFlags, eventfd};
use uxdp_core::BURST;
use uxdp_io::vlan::Tag;
use uxdp_maps::Target;

use crate::{BurstBuffer, Packet};

/// The most frames that wait for one worker.
const CAPACITY: usize = 8192;
/// How many emptied parcels are kept, so that filling one allocates nothing.
const SPARES: usize = 256;

/// What the receiver is to do with the frames.
#[derive(Clone)]
pub(super) enum Errand {
    Send {
        ifindex: u32,
    },
    Pass {
        ifindex: u32,
    },
    /// Send frames that the application made.
    Originate {
        ifindex: u32,
    },
    /// Act as `cpu`, for frames that came in through `ifindex`.
    Run {
        ifindex: u32,
        cpu: u32,
        program: Target,
    },
}

/// An errand that borrows its program, so that only a parcel's first frame touches the shared count.
#[derive(Clone, Copy)]
pub(super) enum Wish<'a> {
    Send { ifindex: u32 },
    Pass { ifindex: u32 },
    Originate { ifindex: u32 },
    Run { ifindex: u32, cpu: u32, program: &'a Target },
}

impl Wish<'_> {
    fn to_errand(self) -> Errand {
        match self {
            Self::Send { ifindex } => Errand::Send { ifindex },
            Self::Pass { ifindex } => Errand::Pass { ifindex },
            Self::Originate { ifindex } => Errand::Originate { ifindex },
            Self::Run { ifindex, cpu, program } => Errand::Run { ifindex, cpu, program: program.clone() },
        }
    }
}

pub(super) struct Parcel {
    pub errand: Errand,
    bytes: Vec<u8>,
    /// The lengths of each frame's metadata and data, which follow each other in `bytes`.
    /// With them is the stripped VLAN tag that it is to get back after a `CPUMAP` entry's program.
    lengths: Vec<(usize, usize, Tag)>,
}

impl Parcel {
    pub fn len(&self) -> usize {
        self.lengths.len()
    }

    /// Whether it has room for another frame with this errand.
    pub fn takes(&self, wish: Wish<'_>) -> bool {
        self.len() < BURST
            && match (&self.errand, wish) {
                (Errand::Send { ifindex: own }, Wish::Send { ifindex })
                | (Errand::Pass { ifindex: own }, Wish::Pass { ifindex }) => *own == ifindex,
                (
                    Errand::Run { ifindex: own, cpu: own_cpu, program: own_program },
                    Wish::Run { ifindex, cpu, program },
                ) => (*own, *own_cpu) == (ifindex, cpu) && Arc::ptr_eq(own_program, program),
                _ => false,
            }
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

pub(super) struct Mailbox {
    parcels: ArrayQueue<Parcel>,
    spares: ArrayQueue<Parcel>,
    frames: AtomicUsize,
    is_asleep: AtomicBool,
    bell: OwnedFd,
}

impl Mailbox {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            parcels: ArrayQueue::new(CAPACITY),
            spares: ArrayQueue::new(SPARES),
            frames: 0.into(),
            is_asleep: false.into(),
            bell: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
        })
    }

    pub fn new_parcel(&self, wish: Wish<'_>) -> Parcel {
        let (bytes, lengths) =
            self.spares.pop().map(|spare| (spare.bytes, spare.lengths)).unwrap_or_default();
        Parcel { errand: wish.to_errand(), bytes, lengths }
    }

    pub fn recycle(&self, mut parcel: Parcel) {
        parcel.errand = Errand::Pass { ifindex: 0 };
        parcel.bytes.clear();
        parcel.lengths.clear();
        let _or_freed = self.spares.push(parcel);
    }

    /// Queues the parcel, and tells if there was room.
    pub fn post(&self, parcel: Parcel) -> bool {
        let more = |frames| Some(frames + parcel.len()).filter(|frames| *frames <= CAPACITY);
        if self.frames.fetch_update(SeqCst, SeqCst, more).is_err() {
            self.recycle(parcel);
            return false;
        }
        let _always_fits = self.parcels.push(parcel);
        self.wake();
        true
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.frames.load(SeqCst) == 0
    }

    pub fn take(&self) -> Option<Parcel> {
        self.parcels.pop().inspect(|parcel| _ = self.frames.fetch_sub(parcel.len(), SeqCst))
    }

    pub fn wake(&self) {
        if self.is_asleep.load(SeqCst) && self.is_asleep.swap(false, SeqCst) {
            let _cannot_overflow = rustix::io::write(&self.bell, &1u64.to_ne_bytes());
        }
    }

    /// What [`Self::wake`] makes readable.
    pub fn bell(&self) -> BorrowedFd<'_> {
        self.bell.as_fd()
    }

    /// Has the next [`Self::wake`] ring. Returns false if that was so already.
    pub fn arm(&self) -> bool {
        !self.is_asleep.swap(true, SeqCst)
    }

    /// Runs `sleep` with a descriptor that [`Self::wake`] makes readable, unless there is mail. It
    /// must first look again for any other reason to stay awake, and say if the descriptor was readable.
    pub fn doze(&self, sleep: impl FnOnce(BorrowedFd<'_>) -> bool) {
        self.is_asleep.store(true, SeqCst);
        if self.is_empty() && sleep(self.bell.as_fd()) {
            let _reset = rustix::io::read(&self.bell, &mut [0; 8]);
        }
        self.is_asleep.store(false, SeqCst);
    }
}
