//! Says whether uxdp or the kernel runs the programs, where both have them.
//!
//! The answer is one word in an array that the kernel's side reads for each frame, so it is the same on every
//! queue. The kernel's side also writes it, if uxdp takes no frames. Workers pass a gate before each burst.

use std::io;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, Ordering::*};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use uxdp_core::Action;
use uxdp_core::kernel::SharedArray;
use uxdp_maps::{lock, possible_cpus};

/// The offsets in the array. Programs that outlive their process have them built in, so a change needs a new version.
#[allow(missing_docs)]
pub mod layout {
    /// 1 while uxdp is the owner.
    pub const IS_UXDP: usize = 0;
    /// The verdict for every frame once the process is gone, or 0 for the program's own.
    pub const AFTERWARDS: usize = 4;
    /// 1 if the kernel has taken over because the whole process stood still.
    pub const HAS_STALLED: usize = 8;
    pub const VERSION: usize = 12;
    /// The kernel's packets when uxdp last became the owner.
    pub const PACKETS_BEFORE: usize = 16;
    /// It changes every few milliseconds while the process runs.
    pub const HEARTBEAT: usize = 64;
    /// 1 if frames wait for a worker that makes no progress.
    pub const ALARM: usize = 128;
    /// The frames that were too large for a proxy device.
    pub const TOO_LARGE: usize = 136;
    /// For each CPU, the packets that the kernel has run the program on.
    pub const PACKETS: usize = 4096;
    pub const CPUS: usize = 1024;
    pub const CPU_SIZE: usize = 64;
    /// The state of each queue that a worker serves.
    pub const QUEUES: usize = PACKETS + CPUS * CPU_SIZE;
    pub const MAX_QUEUES: usize = 4096;
    pub const QUEUE_SIZE: usize = 128;

    /// The offsets in a queue's state. The worker writes the first cache line, and the kernel the second.
    pub mod queue {
        /// It changes whenever the worker takes frames, and now and then without.
        pub const PROGRESS: usize = 0;
        /// The last progress that the kernel saw, and the jiffies when it first did.
        pub const PROGRESS_SEEN: usize = 64;
        /// The same for the heartbeat.
        pub const HEARTBEAT_SEEN: usize = 80;
        /// Where those jiffies are, after each of the two.
        pub const SINCE: usize = 8;
        /// The frames since that progress.
        pub const WAITING: usize = 96;
        /// The CPU on which the kernel last got a frame.
        pub const CPU: usize = 100;
    }
}

const VERSION: u32 = 1;
const SIZE: usize = layout::QUEUES + layout::MAX_QUEUES * layout::QUEUE_SIZE;
/// How often a waiting thread looks again.
const PAUSE: Duration = Duration::from_micros(100);

/// What workers do with their frames.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Gate {
    /// They have the kernel's copy of the program run them.
    Kernel,
    /// They wait, while the maps are copied.
    Closed,
    /// They run the program.
    Uxdp,
}

const IDLE: u8 = 0;
const BUSY: u8 = 1;
/// The burst took too long, and the maps were copied without it. So its frames must not leave.
const REVOKED: u8 = 2;

/// Whether some worker is in a burst as this CPU. Two queues that the kernel serves on one CPU take turns, as they do there.
#[derive(Default)]
#[repr(align(128))]
struct CpuState(AtomicU8);

/// The owner, the gate, and the state of each queue.
pub struct Switch {
    array: SharedArray,
    gate: AtomicU8,
    cpus: Box<[CpuState]>,
    /// Set by each full burst that the kernel's copy has run.
    has_backlog: AtomicBool,
    /// The queue states that are in use.
    taken: Mutex<Vec<Range<u32>>>,
}

/// The states of one interface's queues, until dropped.
pub struct QueueStates {
    switch: Arc<Switch>,
    /// Their numbers.
    pub range: Range<u32>,
}

/// One burst's right to the maps.
pub(crate) struct Turn<'a> {
    switch: &'a Switch,
    /// The CPU's state, while this has claimed it.
    state: Option<&'a AtomicU8>,
    /// The CPU that the kernel's program would see.
    pub cpu: u32,
    pub is_in_uxdp: bool,
}

impl Switch {
    /// The name of its map.
    pub const NAME: &str = "uxdp_switch";

    /// A new one, with the kernel as the owner.
    pub fn new() -> io::Result<Self> {
        let array = SharedArray::new(Self::NAME, SIZE)?;
        array.word(layout::VERSION).store(VERSION, Relaxed);
        Self::of(array)
    }

    /// That of another process.
    pub fn by_id(id: u32) -> io::Result<Self> {
        Self::of(SharedArray::by_id(id)?)
    }

    fn of(array: SharedArray) -> io::Result<Self> {
        if array.size() != SIZE || array.word(layout::VERSION).load(Relaxed) != VERSION {
            return Err(io::Error::other("it was made by a later uxdp; use that one"));
        }
        let (gate, cpus) =
            ((Gate::Kernel as u8).into(), (0..possible_cpus()).map(|_| CpuState::default()).collect());
        Ok(Self { array, gate, cpus, has_backlog: false.into(), taken: Mutex::default() })
    }

    /// What the kernel's side uses.
    pub fn array(&self) -> &SharedArray {
        &self.array
    }

    fn flag(&self, offset: usize) -> bool {
        self.array.word(offset).load(SeqCst) != 0
    }

    #[inline]
    fn of_queue(&self, queue: u32, field: usize) -> &AtomicU32 {
        self.array.word(layout::QUEUES + queue as usize * layout::QUEUE_SIZE + field)
    }

    /// Whether new frames go to the workers.
    pub fn is_uxdp(&self) -> bool {
        self.flag(layout::IS_UXDP)
    }

    /// Whether the kernel has taken over because this process stood still.
    pub fn has_stalled(&self) -> bool {
        self.flag(layout::HAS_STALLED)
    }

    /// Whether frames have waited for a worker that made no progress.
    pub fn has_alarm(&self) -> bool {
        self.flag(layout::ALARM)
    }

    /// Forgets that. Frames wait for every worker while the gate is closed.
    pub fn clear_alarm(&self) {
        lock(&self.taken).iter().cloned().flatten().for_each(|queue| self.note_progress(queue));
        self.array.word(layout::ALARM).store(0, SeqCst);
    }

    /// Sends new frames to the workers, or leaves them to the kernel.
    pub fn set_owner(&self, is_uxdp: bool) {
        if is_uxdp {
            self.clear_alarm();
            self.array.word(layout::HAS_STALLED).store(0, SeqCst);
            self.array.counter(layout::PACKETS_BEFORE).store(self.kernel_packets(), Relaxed);
        }
        self.array.word(layout::IS_UXDP).store(is_uxdp.into(), SeqCst);
    }

    /// The verdict for every frame once the process is gone, unless the program runs then.
    pub fn afterwards(&self) -> Option<Action> {
        Some(self.array.word(layout::AFTERWARDS).load(SeqCst))
            .filter(|code| *code != 0)
            .map(Action::from_code)
    }

    #[allow(missing_docs)]
    pub fn set_afterwards(&self, verdict: Option<Action>) {
        self.array.word(layout::AFTERWARDS).store(verdict.map_or(0, |verdict| verdict as u32), SeqCst);
    }

    /// Shows the kernel's side that this process runs.
    pub fn beat(&self) {
        self.array.word(layout::HEARTBEAT).fetch_add(1, Relaxed);
    }

    /// The packets that the kernel has run the programs on.
    pub fn kernel_packets(&self) -> u64 {
        let cpus = 0..self.cpus.len().min(layout::CPUS);
        cpus.map(|cpu| self.array.counter(layout::PACKETS + cpu * layout::CPU_SIZE).load(Relaxed)).sum()
    }

    /// Those of them that came before uxdp last became the owner.
    pub fn earlier_kernel_packets(&self) -> u64 {
        self.array.counter(layout::PACKETS_BEFORE).load(Relaxed)
    }

    /// Has the next process count all but this many as its own, with wrapping.
    pub fn set_earlier_kernel_packets(&self, packets: u64) {
        self.array.counter(layout::PACKETS_BEFORE).store(packets, Relaxed);
    }

    /// The frames that were too large for a proxy device, since this was last asked.
    pub fn take_too_large(&self) -> u64 {
        self.array.counter(layout::TOO_LARGE).swap(0, Relaxed)
    }

    /// States for the queues of one interface.
    pub fn add_queues(self: &Arc<Self>, count: u32) -> io::Result<QueueStates> {
        let mut taken = lock(&self.taken);
        let is_free = |range: &Range<u32>| {
            range.end as usize <= layout::MAX_QUEUES
                && taken.iter().all(|other| other.end <= range.start || range.end <= other.start)
        };
        let range =
            taken.iter().map(|other| other.end).chain([0]).map(|start| start..start + count).find(is_free);
        let range = range.ok_or_else(|| {
            io::Error::other(format!(
                "with the kernel as the fallback, an instance has at most {} queues",
                layout::MAX_QUEUES
            ))
        })?;
        taken.push(range.clone());
        Ok(QueueStates { switch: self.clone(), range })
    }

    /// Each served queue's progress, which changes several times a second while its worker runs.
    pub fn progress(&self) -> Vec<(u32, u32)> {
        let queues = lock(&self.taken).clone().into_iter().flatten();
        queues.map(|queue| (queue, self.of_queue(queue, layout::queue::PROGRESS).load(Relaxed))).collect()
    }

    #[inline]
    pub(crate) fn note_progress(&self, queue: u32) {
        let progress = self.of_queue(queue, layout::queue::PROGRESS);
        progress.store(progress.load(Relaxed).wrapping_add(1), Relaxed);
    }

    /// Lets the workers go on.
    pub fn open_gate(&self, gate: Gate) {
        self.gate.store(gate as u8, SeqCst);
    }

    /// Holds the workers, and waits for the bursts that they are in. One that takes longer than `timeout` is revoked.
    pub fn close_gate(&self, timeout: Duration) {
        self.gate.store(Gate::Closed as u8, SeqCst);
        let began = Instant::now();
        for CpuState(state) in &self.cpus {
            while state.load(SeqCst) == BUSY && began.elapsed() < timeout {
                std::thread::sleep(PAUSE);
            }
            // A burst that has just ended stands.
            _ = state.compare_exchange(BUSY, REVOKED, SeqCst, SeqCst);
        }
    }

    /// Whether a revoked burst may still be writing uxdp's maps.
    pub fn has_revoked_burst(&self) -> bool {
        self.cpus.iter().any(|CpuState(state)| state.load(SeqCst) == REVOKED)
    }

    /// Whether the kernel's copy has run a full burst since this was last asked, so that more frames may be waiting.
    pub fn take_backlog(&self) -> bool {
        self.has_backlog.swap(false, Relaxed)
    }

    pub(crate) fn note_backlog(&self) {
        self.has_backlog.store(true, Relaxed);
    }

    /// Waits until a queue's burst may run, on one side or the other.
    pub(crate) fn begin_turn(&self, queue: u32) -> Turn<'_> {
        self.note_progress(queue);
        let cpu = self.of_queue(queue, layout::queue::CPU).load(Relaxed).min(self.cpus.len() as u32 - 1);
        let CpuState(state) = &self.cpus[cpu as usize];
        loop {
            let found = state.compare_exchange(IDLE, BUSY, SeqCst, SeqCst);
            // Read after the claim, so that `close_gate` sees either the claim or no burst.
            let gate = self.gate.load(SeqCst);
            match found {
                Ok(_) if gate != Gate::Closed as u8 => {
                    return Turn {
                        switch: self,
                        cpu,
                        state: Some(state),
                        is_in_uxdp: gate == Gate::Uxdp as u8 && self.is_uxdp(),
                    };
                }
                Ok(_) => state.store(IDLE, SeqCst),
                // The kernel needs no turns, and the worker that has this one may have stalled.
                Err(_) if gate == Gate::Kernel as u8 => {
                    return Turn { switch: self, cpu, state: None, is_in_uxdp: false };
                }
                Err(BUSY) if gate != Gate::Closed as u8 => {
                    std::thread::yield_now();
                    continue;
                }
                Err(_) => {}
            }
            std::thread::sleep(PAUSE);
        }
    }
}

impl Turn<'_> {
    /// Ends the turn, and tells if its results stand. They do not if the kernel has gone on without its changes to the maps.
    pub fn end(mut self) -> bool {
        let is_revoked = self.state.take().is_some_and(|state| state.swap(IDLE, SeqCst) == REVOKED);
        !(self.is_in_uxdp && (is_revoked || self.switch.has_stalled()))
    }
}

impl Drop for Turn<'_> {
    /// After a panic.
    fn drop(&mut self) {
        if let Some(state) = self.state {
            state.store(IDLE, SeqCst);
        }
    }
}

impl Drop for QueueStates {
    fn drop(&mut self) {
        lock(&self.switch.taken).retain(|range| *range != self.range);
    }
}
