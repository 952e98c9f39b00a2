//! Changes single words of the kernel's values, by compare-and-swap.
//!
//! `bpf(2)` can only replace a whole value, which would erase what someone else has just written to another part of it.

use std::io;
use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::Relaxed;

use uxdp_core::asm::{Assembler, memory};
use uxdp_core::insn::Condition::{Equal, Greater, Less, NotEqual};
use uxdp_core::insn::Operand::{Imm, Reg};
use uxdp_core::insn::{Alu, Atomic, helper};
use uxdp_core::kernel::{KernelMap, KernelProgram, SharedArray};
use uxdp_maps::{MapDef, MapStore, flags};

/// The staging area starts with the offset of the next change, from [`CHANGES`] on.
const CHANGES: usize = 8;
const ROOM: usize = 64 << 10;
/// The fields of a change.
const CPU: usize = 0;
const OFFSET: usize = 4;
const OLD: usize = 8;
const NEW: usize = 16;
const KEY: usize = 24;

/// How a map's values divide into words: as large as their alignment allows, and around any spin lock.
pub struct Words {
    /// Runs of words of one size.
    runs: Vec<(Range<usize>, usize)>,
    /// From one CPU's value to the next.
    stride: usize,
}

impl Words {
    pub fn of(def: &MapDef) -> Self {
        let (size, mut runs, mut at) = (def.value_size as usize, Vec::<(Range<usize>, usize)>::new(), 0);
        while at < size {
            let field = def.special_fields().find(|(start, _)| *start >= at);
            let end = field.map_or(size, |(start, _)| start);
            let word = [8, 4, 1].into_iter().find(|word| at.is_multiple_of(*word) && at + word <= end);
            match (word, runs.last_mut()) {
                (Some(word), Some((run, own))) if *own == word && run.end == at => run.end += word,
                (Some(word), _) => runs.push((at..at + word, word)),
                (None, _) => {}
            }
            at += word.or(field.map(|(_, len)| len)).unwrap_or(1);
        }
        Self { runs, stride: size.next_multiple_of(8) }
    }

    /// Where the words are in which two values differ.
    fn differences<'a>(&'a self, old: &'a [u8], new: &'a [u8]) -> impl Iterator<Item = Range<usize>> + 'a {
        let of_cpu = move |base: usize| {
            self.runs.iter().flat_map(move |(run, size)| {
                run.clone().step_by(*size).map(move |at| base + at..base + at + size)
            })
        };
        (0..old.len())
            .step_by(self.stride)
            .flat_map(of_cpu)
            .filter(|word| old[word.clone()] != new[word.clone()])
    }

    /// Whether two values differ in more than their padding.
    pub fn differ(&self, old: &[u8], new: &[u8]) -> bool {
        old != new && self.differences(old, new).next().is_some()
    }

    /// Makes in `value` the changes that lead from `old` to `new`.
    pub fn merge(&self, value: &mut [u8], old: &[u8], new: &[u8]) {
        self.differences(old, new).for_each(|word| value[word.clone()].copy_from_slice(&new[word]));
    }
}

/// A program that makes the next change of map 0 in map 1.
fn assemble(def: &MapDef, words: &Words, size: usize) -> Assembler {
    const CHANGE: usize = 6;
    const VALUE: usize = 1;
    const AT: usize = 4;
    let field = |offset: usize, bytes| memory(CHANGE, (CHANGES + offset) as i16, bytes);
    let mut code = Assembler::default();
    let end = code.label();
    code.map_value(CHANGE, 0).load(1, memory(CHANGE, 0, 4)).branch(1, Greater, Imm(ROOM as i32), end);
    code.address(0, 1, size as i32).store(memory(CHANGE, 0, 4), Reg(0)).alu(Alu::Add, CHANGE, Reg(1));
    code.map(1, 1).address(2, CHANGE, (CHANGES + KEY) as i32).load(3, field(CPU, 4));
    code.helper(if def.kind.is_per_cpu() { helper::LOOKUP_ON_CPU } else { helper::LOOKUP });
    code.branch(0, Equal, Imm(0), end).copy(VALUE, 0).load(0, field(OLD, 8)).load(3, field(NEW, 8));
    for (run, bytes) in &words.runs {
        // The verifier must see that the word is aligned, and clear of the lock.
        let (next, word) = (code.label(), memory(VALUE, 0, *bytes as u32));
        code.load(AT, field(OFFSET, 4)).alu(Alu::And, AT, Imm(-(*bytes as i32)));
        code.branch(AT, Greater, Imm((run.end - bytes) as i32), next);
        if run.start > 0 {
            code.branch(AT, Less, Imm(run.start as i32), next);
        }
        code.alu(Alu::Add, VALUE, Reg(AT));
        match bytes {
            _ if def.flags & flags::WRONLY_PROG != 0 => code.store(word, Reg(3)),
            1 => code.load(2, word).branch(2, NotEqual, Reg(0), end).store(word, Reg(3)),
            _ => code.atomic(Atomic::CompareExchange, true, word, 3),
        };
        code.jump(end).place(next);
    }
    code.place(end).set(0, 0).exit();
    code
}

/// Collects changes to one map, and has the kernel make them. A word that no longer has its old value is left alone.
#[derive(Default)]
pub struct Writer {
    /// Loaded when it is first needed, since programs never write most maps.
    routine: Option<(KernelProgram, SharedArray)>,
    /// The bytes of the changes that are waiting.
    waiting: usize,
}

fn change_size(map: &KernelMap) -> usize {
    KEY + (map.def().key_size as usize).next_multiple_of(8)
}

impl Writer {
    pub fn push(
        &mut self,
        map: &KernelMap,
        words: &Words,
        key: &[u8],
        [old, new]: [&[u8]; 2],
    ) -> io::Result<()> {
        let size = change_size(map);
        for word in words.differences(old, new) {
            if self.waiting > ROOM {
                self.flush(map)?;
            }
            let (_, staging) = match &mut self.routine {
                Some(routine) => routine,
                none => {
                    let (staging, code) = (
                        SharedArray::new("uxdp_copy", CHANGES + ROOM + size)?,
                        assemble(map.def(), words, size),
                    );
                    none.insert((
                        KernelProgram::load_routine(code, &[staging.as_fd(), map.as_fd()])?,
                        staging,
                    ))
                }
            };
            let change = &mut staging.bytes(CHANGES + self.waiting)[..size];
            let [cpu, offset] = [word.start / words.stride, word.start % words.stride]
                .map(|number| (number as u32).to_ne_bytes());
            change.fill(0);
            for (at, bytes) in
                [(CPU, &cpu[..]), (OFFSET, &offset), (OLD, &old[word.clone()]), (NEW, &new[word]), (KEY, key)]
            {
                change[at..][..bytes.len()].copy_from_slice(bytes);
            }
            self.waiting += size;
        }
        Ok(())
    }

    pub fn flush(&mut self, map: &KernelMap) -> io::Result<()> {
        let (Some((program, staging)), waiting) = (&self.routine, std::mem::take(&mut self.waiting)) else {
            return Ok(());
        };
        staging.word(0).store(0, Relaxed);
        program.run_routine(|| (waiting - staging.word(0).load(Relaxed) as usize) / change_size(map))
    }
}

#[cfg(test)]
mod tests {
    use uxdp_maps::MapKind;

    use super::*;

    #[test]
    fn words_are_aligned_and_leave_out_the_lock() {
        let def = MapDef::new(MapKind::Hash, 4, 30, 1);
        assert_eq!(Words::of(&def).runs, [(0..24, 8), (24..28, 4), (28..30, 1)]);
        assert_eq!(
            Words::of(&MapDef { lock_offset: 8, ..def }).runs,
            [(0..8, 8), (12..16, 4), (16..24, 8), (24..28, 4), (28..30, 1)]
        );
    }
}
