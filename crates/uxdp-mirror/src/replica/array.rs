//! The shadow of an array, in blocks. Most of a large array is zero, and has none.

use std::io;
use std::ops::Range;

use foldhash::HashMap;
use uxdp_core::kernel::{ArrayReader, KernelMap};
use uxdp_maps::MapStore;

use super::words::Writer;
use super::{Outward, Shadow, Sides, next_range};

const BLOCK: usize = 4096;
/// The bytes that one step compares.
const STEP: usize = 256 << 10;

struct Blocks {
    value_len: usize,
    /// The elements of a block.
    per_block: u32,
    by_number: HashMap<u32, Box<[u8]>>,
    zeros: Box<[u8]>,
}

impl Blocks {
    fn element(&mut self, index: u32) -> &mut [u8] {
        let block = self.by_number.entry(index / self.per_block).or_insert_with(|| self.zeros.clone());
        &mut block[(index % self.per_block) as usize * self.value_len..][..self.value_len]
    }

    /// Calls `change` with the index, the shadow and the value of each element from `first` on that differs from its shadow.
    fn compare(
        &mut self,
        mut first: u32,
        mut values: &[u8],
        mut change: impl FnMut(u32, &mut [u8], &[u8]) -> io::Result<()>,
    ) -> io::Result<()> {
        while !values.is_empty() {
            let start = (first % self.per_block) as usize * self.value_len;
            let known = &self.by_number.get(&(first / self.per_block)).unwrap_or(&self.zeros)[start..];
            let (some, rest) = values.split_at(values.len().min(known.len()));
            if *some != known[..some.len()] {
                for (index, value) in (first..).zip(some.chunks(self.value_len)) {
                    let shadow = self.element(index);
                    if shadow != value {
                        change(index, shadow, value)?;
                    }
                }
            }
            (first, values) = (first + (some.len() / self.value_len) as u32, rest);
        }
        Ok(())
    }

    fn read_in(&mut self, sides: &Sides, first: u32, values: &[u8]) -> io::Result<()> {
        let mut own = vec![0; self.value_len];
        self.compare(first, values, |index, shadow, value| {
            sides.own.read_elements(index, &mut own);
            sides.words.merge(&mut own, shadow, value);
            shadow.copy_from_slice(value);
            Ok(sides.own.restore(&index.to_ne_bytes(), Some(&own))?)
        })
    }
}

pub struct ArrayShadow {
    blocks: Blocks,
    reader: ArrayReader,
    /// What is left of the pass over uxdp's copy, from the end, and where that over the kernel's goes on.
    outward: Vec<Range<u32>>,
    inward: u32,
    buffer: Vec<u8>,
}

impl ArrayShadow {
    pub fn new(theirs: &KernelMap) -> io::Result<Self> {
        let value_len = theirs.def().value_len();
        let per_block = ((BLOCK / value_len) as u32).clamp(1, theirs.def().max_entries);
        let blocks = Blocks {
            value_len,
            per_block,
            by_number: HashMap::default(),
            zeros: vec![0; per_block as usize * value_len].into(),
        };
        Ok(Self {
            blocks,
            reader: ArrayReader::new(theirs)?,
            outward: Vec::new(),
            inward: 0,
            buffer: Vec::new(),
        })
    }
}

fn index(key: &[u8]) -> u32 {
    bytemuck::pod_read_unaligned(key)
}

impl Shadow for ArrayShadow {
    fn step_out(&mut self, sides: &Sides, writer: &mut Writer, what: Outward) -> io::Result<bool> {
        if self.outward.is_empty() {
            self.outward.extend(sides.own.touched().into_iter().rev());
        }
        let Some(range) = next_range(&mut self.outward, STEP.div_ceil(self.blocks.value_len) as u32) else {
            return Ok(false);
        };
        self.buffer.resize(range.len() * self.blocks.value_len, 0);
        sides.own.read_elements(range.start, &mut self.buffer);
        self.blocks.compare(range.start, &self.buffer, |index, shadow, value| match what {
            Outward::Revert => Ok(sides.own.restore(&index.to_ne_bytes(), Some(shadow))?),
            Outward::WriteBack => writer
                .push(&sides.theirs, &sides.words, &index.to_ne_bytes(), [shadow, value])
                .map(|()| shadow.copy_from_slice(value)),
        })?;
        writer.flush(&sides.theirs).map(|()| !self.outward.is_empty())
    }

    fn step_in(&mut self, sides: &Sides, _: bool) -> io::Result<bool> {
        let values = self.reader.read(&sides.theirs, self.inward)?;
        self.blocks.read_in(sides, self.inward, values)?;
        self.inward =
            (self.inward + (values.len() / self.blocks.value_len) as u32) % sides.own.def().max_entries;
        Ok(self.inward > 0)
    }

    fn rewind(&mut self) {
        (self.outward, self.inward) = Default::default();
    }

    fn read_in(&mut self, sides: &Sides, key: &[u8], value: Option<&[u8]>) -> io::Result<()> {
        value.map_or(Ok(()), |value| self.blocks.read_in(sides, index(key), value))
    }

    fn agree(&mut self, key: &[u8], entry: Option<(&[u8], u32)>) {
        if let Some((value, _)) = entry {
            self.blocks.element(index(key)).copy_from_slice(value);
        }
    }
}
