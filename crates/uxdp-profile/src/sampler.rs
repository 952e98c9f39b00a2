//! The kernel's samples of a process's workers.

use std::collections::BTreeMap;
use std::io;
use std::time::Duration;

use perf_event::data::Record;
use perf_event::events::{Hardware, Software};
use perf_event::{Builder, ReadFormat, SampleFlag};
use rustix::io::Errno;

use crate::{Error, Result};

const STACK: u32 = uxdp_dataplane::Phase::DEPTH as u32;
/// The sizes to try for a thread's buffer. Any user may lock the second.
const BUFFERS: [usize; 3] = [4 << 20, 512 << 10, 128 << 10];
/// The frame pointer, the stack pointer and the instruction pointer.
const REGISTERS: u64 = 0b111 << 6;
/// Numbers from here on in a call chain say whose addresses follow.
const CONTEXT_MARKS: u64 = -4095i64 as u64;
const WORKER: &str = "uxdp-worker-";

/// What sets off a sample.
#[derive(Clone, Copy, PartialEq)]
pub enum Event {
    Cycles,
    Clock,
    /// The clock, but only outside the kernel.
    UserClock,
}

pub struct Sample<'a> {
    /// The events that it stands for.
    pub period: u64,
    /// Whether its thread is a worker's own, and no application's.
    pub is_worker: bool,
    pub frame_pointer: u64,
    pub stack_pointer: u64,
    pub address: u64,
    pub stack: &'a [u8],
    /// From the innermost on.
    pub kernel: Vec<u64>,
}

struct Thread {
    sampler: perf_event::Sampler,
    is_worker: bool,
}

pub struct Sampler {
    process: u32,
    frequency: u32,
    pub event: Event,
    threads: BTreeMap<i32, Thread>,
    /// The time on a CPU of the threads that have ended.
    retired: Duration,
    smallest_buffer: usize,
    pub lost: u64,
}

impl Thread {
    fn running(&mut self) -> Duration {
        self.sampler.read_full().ok().and_then(|data| data.time_running()).unwrap_or_default()
    }

    /// Returns the number of samples that found the buffer full.
    fn drain(&mut self, visit: &mut impl FnMut(Sample<'_>)) -> u64 {
        let mut lost = 0;
        while let Some(record) = self.sampler.next_record() {
            match record.parse_record() {
                Ok(Record::Lost(notice)) => lost += notice.lost,
                Ok(Record::Sample(sample)) => {
                    let Some(&[frame_pointer, stack_pointer, address]) =
                        sample.regs_user().map(|user| &*user.regs)
                    else {
                        continue;
                    };
                    let chain = sample.callchain().unwrap_or_default().iter().copied();
                    visit(Sample {
                        period: sample.period().unwrap_or(0),
                        is_worker: self.is_worker,
                        frame_pointer,
                        stack_pointer,
                        address,
                        stack: sample.stack_user().unwrap_or_default(),
                        kernel: chain.filter(|address| *address < CONTEXT_MARKS).collect(),
                    });
                }
                _ => {}
            }
        }
        lost
    }
}

fn refusal(error: io::Error) -> Error {
    if error.kind() == io::ErrorKind::PermissionDenied {
        Error::Denied(error)
    } else {
        Error::Sampling(error)
    }
}

impl Sampler {
    /// Finds the best event that the machine has and allows. Nothing is sampled yet.
    pub fn new(process: u32, frequency: u32) -> Result<Self> {
        let limit =
            std::fs::read_to_string("/proc/sys/kernel/perf_event_max_sample_rate").unwrap_or_default();
        let frequency = frequency.min(limit.trim().parse().unwrap_or(u32::MAX)).max(1);
        let (threads, retired) = Default::default();
        let mut sampler = Self {
            process,
            frequency,
            event: Event::Cycles,
            threads,
            retired,
            smallest_buffer: BUFFERS[0],
            lost: 0,
        };
        let mut outcome = Ok(());
        for event in [Event::Cycles, Event::Clock, Event::UserClock] {
            sampler.event = event;
            outcome = sampler.builder(process as i32).build().map(drop);
            if outcome.is_ok() {
                break;
            }
        }
        outcome.map(|()| sampler).map_err(refusal)
    }

    fn builder(&self, thread: i32) -> Builder<'static> {
        let mut builder = if self.event == Event::Cycles {
            Builder::new(Hardware::CPU_CYCLES)
        } else {
            Builder::new(Software::CPU_CLOCK)
        };
        builder
            .observe_pid(thread)
            .any_cpu()
            .exclude_kernel(self.event == Event::UserClock)
            .exclude_callchain_kernel(self.event == Event::UserClock)
            .exclude_callchain_user(true)
            .read_format(ReadFormat::TOTAL_TIME_RUNNING)
            .sample_frequency(self.frequency.into())
            .sample(
                SampleFlag::PERIOD | SampleFlag::CALLCHAIN | SampleFlag::REGS_USER | SampleFlag::STACK_USER,
            )
            .sample_regs_user(REGISTERS)
            .sample_stack_user(STACK);
        builder
    }

    fn open(&mut self, thread: i32) -> io::Result<perf_event::Sampler> {
        let mut outcome = Err(io::ErrorKind::OutOfMemory.into());
        for size in BUFFERS {
            outcome = self.builder(thread).build()?.sampled(size);
            if let Ok(sampler) = &mut outcome {
                self.smallest_buffer = self.smallest_buffer.min(size);
                sampler.enable()?;
                break;
            }
        }
        outcome
    }

    /// The workers' threads or, since sockets have none of their own, else every thread.
    fn wanted(&self) -> BTreeMap<i32, bool> {
        let describe = |task: std::fs::DirEntry| {
            let is_worker = std::fs::read(task.path().join("comm")).ok()?.starts_with(WORKER.as_bytes());
            Some((task.file_name().to_str()?.parse().ok()?, is_worker))
        };
        let tasks = std::fs::read_dir(format!("/proc/{}/task", self.process)).into_iter().flatten().flatten();
        let mut all: BTreeMap<_, _> = tasks.filter_map(describe).collect();
        if self.threads.values().any(|thread| thread.is_worker) || all.values().any(|is_worker| *is_worker) {
            all.retain(|_, is_worker| *is_worker);
        }
        all
    }

    /// Visits the new samples, and follows the threads that have come and gone.
    pub fn drain(&mut self, mut visit: impl FnMut(Sample<'_>)) -> Result<()> {
        let wanted = self.wanted();
        self.lost += self.threads.values_mut().map(|thread| thread.drain(&mut visit)).sum::<u64>();
        let gone = self.threads.extract_if(.., |id, _| !wanted.contains_key(id));
        self.retired += gone.map(|(_, mut thread)| thread.running()).sum();
        for (id, is_worker) in wanted {
            if let Some(known) = self.threads.get_mut(&id) {
                known.is_worker = is_worker;
                continue;
            }
            match self.open(id) {
                Ok(sampler) => _ = self.threads.insert(id, Thread { sampler, is_worker }),
                Err(error) if Errno::from_io_error(&error) == Some(Errno::SRCH) => {}
                Err(error) => return Err(refusal(error)),
            }
        }
        Ok(())
    }

    /// How long the sampled threads have been on a CPU.
    pub fn running(&mut self) -> Duration {
        self.retired + self.threads.values_mut().map(Thread::running).sum()
    }

    /// The time in which a quarter of a buffer fills.
    pub fn pause(&self) -> Duration {
        Duration::from_secs(self.smallest_buffer as u64 / u64::from(STACK)) / 4 / self.frequency
    }
}
