//! Reads a kernel's map a part at a time.

use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::Ordering::Relaxed;

use uxdp_maps::{Errno, MapKind, MapStore, Visit, flags};

use super::map::{errno, present};
use super::sys::{self, address};
use super::{KernelMap, KernelProgram, SharedArray};
use crate::asm::{Assembler, memory};
use crate::insn::Condition::{Equal, Greater};
use crate::insn::Operand::{Imm, Reg};
use crate::insn::{Alu, helper};

/// The bytes of one part, which a second-level cache can hold.
const PART: usize = 256 << 10;
/// A part has at least this many entries, since a hash map hands over only whole buckets.
const LEAST_ENTRIES: usize = 32;

/// A walk through a hash map, trie or array with `BPF_MAP_LOOKUP_BATCH`.
#[derive(Default)]
pub struct Batches {
    /// The kernel's position: a bucket or a key. It is empty at the start.
    cursor: Vec<u8>,
    keys: Vec<u8>,
    values: Vec<u8>,
}

impl Batches {
    /// Reads the next part, and returns how many entries it has and whether there may be more.
    fn fill(&mut self, map: &KernelMap) -> uxdp_maps::Result<(usize, bool)> {
        let def = map.def();
        let (key_len, value_len, size) = (def.key_size as usize, def.value_len(), def.value_size as usize);
        let count = (PART / (key_len + value_len)).max(LEAST_ENTRIES).min(def.max_entries as usize);
        let mut next = vec![0u8; key_len.max(4)];
        self.keys.resize(count * key_len, 0);
        self.values.resize(count * value_len, 0);
        let mut attr = sys::Batch {
            from: address(&*self.cursor),
            next: address(&raw mut *next),
            keys: address(&raw mut *self.keys),
            values: address(&raw mut *self.values),
            count: count as u32,
            fd: map.as_fd().as_raw_fd() as u32,
            element_flags: def.lock_flag(),
            flags: 0,
        };
        // SAFETY: the buffers hold `count` elements, and each cursor a bucket's number or a key.
        let more = present(unsafe { sys::bpf(sys::MAP_LOOKUP_BATCH, &mut attr) }.map_err(errno))?;
        self.cursor = if more { next } else { Vec::new() };
        if def.kind.is_per_cpu() {
            // The padding between the CPUs' values holds whatever was there.
            self.values.chunks_mut(size.next_multiple_of(8)).for_each(|one| one[size..].fill(0));
        }
        Ok((attr.count as usize, more))
    }

    /// Visits the entries of the next part, and tells if there may be more. After the last it starts again.
    pub fn next(&mut self, map: &KernelMap, visit: Visit<'_>) -> uxdp_maps::Result<bool> {
        let ((count, more), def) = (self.fill(map)?, map.def());
        let entries = self.keys.chunks(def.key_size as usize).zip(self.values.chunks(def.value_len()));
        entries.take(count).for_each(|(key, value)| visit(key, value));
        Ok(more)
    }
}

/// How many elements one run of a copying program takes, and the largest that it is worth having for.
const UNROLLED: usize = 32;
const LARGEST_COPIED: u32 = 128;
/// A smaller array is read sooner than a program is loaded.
const LEAST_COPIED: u32 = 16_384;
/// The copying program's state: the next index, and where its value goes. The values follow.
const NEXT_INDEX: usize = 0;
const NEXT_OFFSET: usize = 4;
const VALUES: usize = 8;

/// Reads an array's elements. A batch call takes 100 ns and more for each, so a program copies those of a large array.
#[derive(Default)]
pub struct ArrayReader {
    copier: Option<(KernelProgram, SharedArray)>,
    batches: Batches,
}

/// A program that copies elements of map 1 to map 0.
fn copier(size: usize) -> Assembler {
    const OUT: usize = 6;
    const INDEX: usize = 7;
    let mut code = Assembler::default();
    let end = code.label();
    code.map_value(OUT, 0)
        .load(INDEX, memory(OUT, NEXT_INDEX as i16, 4))
        .load(1, memory(OUT, NEXT_OFFSET as i16, 4));
    code.branch(1, Greater, Imm((PART - UNROLLED * size) as i32), end);
    code.address(0, INDEX, UNROLLED as i32).store(memory(OUT, NEXT_INDEX as i16, 4), Reg(0));
    code.address(0, 1, (UNROLLED * size) as i32).store(memory(OUT, NEXT_OFFSET as i16, 4), Reg(0));
    code.alu(Alu::Add, OUT, Reg(1));
    for element in 0..UNROLLED {
        code.store(memory(10, -4, 4), Reg(INDEX)).alu(Alu::Add, INDEX, Imm(1));
        code.map(1, 1).address(2, 10, -4).helper(helper::LOOKUP).branch(0, Equal, Imm(0), end);
        let mut at = 0;
        while at < size {
            let bytes = 1 << (size - at).ilog2().min(3);
            code.load(1, memory(0, at as i16, bytes));
            code.store(memory(OUT, (VALUES + element * size + at) as i16, bytes), Reg(1));
            at += bytes as usize;
        }
    }
    code.place(end).set(0, 0).exit();
    code
}

impl ArrayReader {
    /// A reader for this array.
    pub fn new(map: &KernelMap) -> io::Result<Self> {
        let def = map.def();
        let is_plain =
            def.kind == MapKind::Array && !def.has_special_fields() && def.flags & flags::WRONLY_PROG == 0;
        if !is_plain || def.max_entries < LEAST_COPIED || def.value_size > LARGEST_COPIED {
            return Ok(Self::default());
        }
        let staging = SharedArray::new("uxdp_copy", VALUES + PART)?;
        let program = KernelProgram::load_routine(copier(def.value_len()), &[staging.as_fd(), map.as_fd()])?;
        Ok(Self { copier: Some((program, staging)), ..Self::default() })
    }

    /// The values of some elements from `first` on. There is at least one, if the array has that element.
    pub fn read(&mut self, map: &KernelMap, first: u32) -> uxdp_maps::Result<&[u8]> {
        let len = map.def().value_len();
        let Some((program, staging)) = &mut self.copier else {
            self.batches.cursor = first.checked_sub(1).map_or(Vec::new(), |last| last.to_ne_bytes().into());
            let (count, _) = self.batches.fill(map)?;
            return Ok(&self.batches.values[..count * len]);
        };
        let left = map.def().max_entries.checked_sub(first).ok_or(Errno::NOENT)? as usize;
        let runs = left.div_ceil(UNROLLED).min(PART / (UNROLLED * len));
        staging.word(NEXT_INDEX).store(first, Relaxed);
        staging.word(NEXT_OFFSET).store(0, Relaxed);
        let runs_left = || runs - staging.word(NEXT_OFFSET).load(Relaxed) as usize / (UNROLLED * len);
        program.run_routine(runs_left).map_err(errno)?;
        Ok(&staging.bytes(VALUES)[..left.min(runs * UNROLLED) * len])
    }
}

impl KernelMap {
    /// Visits the elements of an array that are not all zero.
    pub(super) fn elements(&self, visit: Visit<'_>) -> uxdp_maps::Result<()> {
        const GLANCE: usize = 64;
        let (mut reader, len, mut first) =
            (ArrayReader::new(self).map_err(errno)?, self.def().value_len(), 0);
        let is_zero = |bytes: &[u8]| bytes.iter().fold(0, |all, byte| all | byte) == 0;
        while first < self.def().max_entries {
            let values = reader.read(self, first)?;
            for (start, some) in
                (first..).step_by(GLANCE).zip(values.chunks(GLANCE * len)).filter(|(_, some)| !is_zero(some))
            {
                let elements = (start..).zip(some.chunks(len)).filter(|(_, value)| !is_zero(value));
                elements.for_each(|(index, value)| visit(&index.to_ne_bytes(), value));
            }
            first += (values.len() / len) as u32;
        }
        Ok(())
    }
}
