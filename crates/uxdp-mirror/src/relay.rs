//! Moves events to the kernel's ring buffers and perf buffers, which only a kernel program can fill.
//!
//! Records are staged in a mapped array, and a small program outputs them under a test run. That
//! wakes whoever polls the buffer, as any other output would.

use std::collections::VecDeque;
use std::io;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use uxdp_core::asm::{Assembler, memory};
use uxdp_core::insn::Alu;
use uxdp_core::insn::Condition::{Greater, GreaterOrEqual, NotEqual};
use uxdp_core::insn::Operand::{Imm, Reg};
use uxdp_core::insn::helper::{PERF_EVENT_OUTPUT, RINGBUF_OUTPUT};
use uxdp_core::kernel::{KernelMap, KernelProgram, SharedArray};
use uxdp_core::{MIN_FRAME, Relocated};
use uxdp_maps::{Map, MapKind, Record, Ring};

use crate::kernel;

/// The most records of one run.
const STEPS: usize = 64;
/// The most samples taken from the ring at once, to be sorted by CPU.
const SAMPLES: usize = 1024;
/// How long events are kept for a reader that takes none, once their programs are gone.
const TIMEOUT: Duration = Duration::from_secs(10);
/// What precedes each record's bytes: its length. The area starts with one that has their number.
const HEADER: usize = 8;
const LARGEST_RECORD: u32 = 1 << 20;
/// A sample's size is a 16-bit number, and includes the kernel's own fields.
const LARGEST_SAMPLE: u32 = (1 << 16) - 256;

pub struct Relay {
    source: Map,
    program: KernelProgram,
    staging: SharedArray,
    /// The largest record, and the last offset at which one may start.
    limit: usize,
    /// What the kernel's ring had no room for yet.
    waiting: VecDeque<Record>,
    output: Vec<u8>,
    /// When a program last held the map, or the kernel last took an event.
    last_wanted: Instant,
    has_warned: bool,
    /// The ids of the program and of its array.
    pub ids: [u32; 2],
}

/// A program that outputs the staged records to map 1, and returns how many it has dealt with.
fn assemble(is_perf: bool, limit: i32) -> Assembler {
    const CONTEXT: usize = 6;
    const OFFSET: usize = 7;
    const DONE: usize = 8;
    const LEN: usize = 9;
    let mut code = Assembler::default();
    let end = code.label();
    code.copy(CONTEXT, 1).set(OFFSET, HEADER as i32).set(DONE, 0);
    for _ in 0..STEPS {
        code.map_value(0, 0).load(1, memory(0, 0, 4)).branch(DONE, GreaterOrEqual, Reg(1), end);
        code.branch(OFFSET, Greater, Imm(limit), end).alu(Alu::Add, 0, Reg(OFFSET));
        code.load(LEN, memory(0, 0, 4)).branch(LEN, Greater, Imm(limit), end);
        if is_perf {
            // A sample that finds no reader or no room is lost, as it would be for any program.
            code.copy(1, CONTEXT).map(2, 1).constant(3, u32::MAX.into()).address(4, 0, HEADER as i32);
            code.copy(5, LEN).helper(PERF_EVENT_OUTPUT);
        } else {
            code.map(1, 1).address(2, 0, HEADER as i32).copy(3, LEN).set(4, 0).helper(RINGBUF_OUTPUT);
            code.branch(0, NotEqual, Imm(0), end);
        }
        code.alu(Alu::Add, LEN, Imm(HEADER as i32 + 7)).alu(Alu::And, LEN, Imm(!7));
        code.alu(Alu::Add, OFFSET, Reg(LEN)).alu(Alu::Add, DONE, Imm(1));
    }
    code.place(end).copy(0, DONE).exit();
    code
}

impl Relay {
    pub fn new(target: KernelMap, source: Map) -> io::Result<Self> {
        let is_perf = source.def().kind == MapKind::PerfEventArray;
        let limit = if is_perf { LARGEST_SAMPLE } else { source.def().max_entries.min(LARGEST_RECORD) };
        let staging = SharedArray::new("uxdp_events", 2 * limit as usize + HEADER)?;
        let insns = assemble(is_perf, limit as i32).finish();
        let (name, license) = ("uxdp_events".into(), crate::LICENSE.into());
        let program = Relocated { name, license, insns, ..Relocated::default() };
        let program = KernelProgram::load(&program, &[staging.as_fd(), target.as_fd()], None)
            .map_err(io::Error::other)?;
        // The kernel does not say whether a perf event array has readers.
        source.count_consumer(true);
        let (ids, limit) = ([kernel::id(&program)?, kernel::id(&staging)?], limit as usize);
        Ok(Self {
            source,
            program,
            staging,
            limit,
            waiting: VecDeque::new(),
            output: Vec::new(),
            last_wanted: Instant::now(),
            has_warned: false,
            ids,
        })
    }

    fn is_perf(&self) -> bool {
        self.source.def().kind == MapKind::PerfEventArray
    }

    fn ring(&self) -> Option<Ring<'_>> {
        self.source.raw().ring()
    }

    fn positions(&self) -> (u64, u64) {
        self.ring().map(Ring::positions).unwrap_or_default()
    }

    /// Whether it still has events that a reader may want. `is_held` says that a program holds the map.
    pub fn lingers(&mut self, is_held: bool) -> bool {
        if is_held {
            self.last_wanted = Instant::now();
        }
        let (consumed, produced) = self.positions();
        (consumed < produced || !self.waiting.is_empty()) && self.last_wanted.elapsed() < TIMEOUT
    }

    /// Relays the events that are there now, as far as the kernel has room.
    pub fn flush(&mut self) {
        let (_, end) = self.positions();
        while self.pump() && self.positions().0 < end {}
    }

    fn refill(&mut self) {
        if self.is_perf()
            && self.ring().is_some_and(|ring| ring.lost() > 0)
            && !std::mem::replace(&mut self.has_warned, true)
        {
            log::warn!(
                "perf samples are lost before their reader can count them; `uxdp stats --json` has their number"
            );
        }
        let count = if self.is_perf() { SAMPLES } else { (self.limit >> 10).clamp(1, STEPS) };
        for record in std::iter::from_fn(|| self.source.next_record()).take(count) {
            match record.data.len() {
                len if len > self.limit => {
                    log::warn!("an event of {len} bytes is lost: the limit is {}", self.limit)
                }
                _ => self.waiting.push_back(record),
            }
        }
        if self.is_perf() {
            self.waiting.make_contiguous().sort_by_key(|record| record.cpu);
        }
    }

    /// Outputs the first of the waiting records, those of `cpu` if one is given, and tells if the kernel took all.
    fn run(&mut self, cpu: Option<u32>) -> bool {
        let (mut offset, mut count) = (HEADER, 0);
        for Record { data, .. } in
            self.waiting.iter().take(STEPS).take_while(|record| cpu.is_none_or(|cpu| cpu == record.cpu))
        {
            if offset > self.limit {
                break;
            }
            self.staging.bytes(offset)[..4].copy_from_slice(&(data.len() as u32).to_ne_bytes());
            self.staging.bytes(offset + HEADER)[..data.len()].copy_from_slice(data);
            (offset, count) = (offset + HEADER + data.len().next_multiple_of(8), count + 1u32);
        }
        self.staging.bytes(0)[..4].copy_from_slice(&count.to_ne_bytes());
        let done = self.program.run(&[0; MIN_FRAME], &mut self.output).unwrap_or(0).min(count);
        if self.waiting.drain(..done as usize).len() > 0 {
            self.last_wanted = Instant::now();
        }
        done == count
    }

    /// Relays a batch of events, and tells if there may be more that the kernel has room for.
    pub fn pump(&mut self) -> bool {
        if self.waiting.is_empty() {
            self.refill();
        }
        let (mut goes_on, mut affinity) = (!self.waiting.is_empty(), None);
        while let Some(first) = self.waiting.front().filter(|_| goes_on) {
            // A perf buffer takes samples only on its own CPU.
            let cpu = self.is_perf().then_some(first.cpu);
            if let Some(cpu) = cpu {
                affinity = affinity.or_else(|| sched_getaffinity(None).ok());
                let mut only = CpuSet::new();
                only.set(cpu as usize);
                // If that is refused, the thread runs where it is.
                _ = sched_setaffinity(None, &only);
            }
            goes_on = self.run(cpu);
        }
        if let Some(affinity) = affinity {
            _ = sched_setaffinity(None, &affinity);
        }
        goes_on
    }
}
