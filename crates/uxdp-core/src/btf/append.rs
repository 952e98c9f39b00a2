//! Adding types to BTF, for a program that is linked from several.

use super::rewrite::{GLOBAL, STATIC, info};
use super::{Btf, Kind, TypeId};

/// How far the ids and strings of appended types have moved.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Shift {
    types: u32,
    strings: u32,
}

impl Shift {
    pub fn id(self, id: TypeId) -> TypeId {
        if id == 0 { 0 } else { id.wrapping_add(self.types) }
    }

    pub fn string(self, offset: u32) -> u32 {
        if offset == 0 { 0 } else { offset.wrapping_add(self.strings) }
    }

    fn apply(self, kind: Kind, record: &mut [u32]) {
        use Kind::*;
        record[0] = self.string(record[0]);
        // The other kinds have a size there.
        if !matches!(kind, Int | Struct | Union | Enum | Enum64 | Section | Float) {
            record[2] = self.id(record[2]);
        }
        // The words of an item, and which of them are a name and a type.
        let (words, name, ty) = match kind {
            Struct | Union => (3, Some(0), Some(1)),
            Prototype => (2, Some(0), Some(1)),
            Enum => (2, Some(0), None),
            Enum64 => (3, Some(0), None),
            Section => (3, None, Some(0)),
            Array => return record[3..5].iter_mut().for_each(|id| *id = self.id(*id)),
            _ => return,
        };
        for item in record[3..].chunks_exact_mut(words) {
            name.into_iter().for_each(|at: usize| item[at] = self.string(item[at]));
            ty.into_iter().for_each(|at: usize| item[at] = self.id(item[at]));
        }
    }
}

impl Default for Btf {
    fn default() -> Self {
        Self { words: vec![0; 3], starts: vec![0, 3], strings: vec![0] }
    }
}

impl Btf {
    fn push(&mut self, record: &[u32]) -> TypeId {
        self.words.extend(record);
        self.starts.push(self.words.len());
        self.starts.len() as TypeId - 2
    }

    /// Adds all of another's types after its own.
    pub(crate) fn append(&mut self, other: &Self) -> Shift {
        let shift = Shift { types: self.starts.len() as u32 - 2, strings: self.strings.len() as u32 };
        self.strings.extend(&other.strings);
        for ty in other.types() {
            let mut record = ty.words.to_vec();
            shift.apply(ty.kind(), &mut record);
            self.push(&record);
        }
        shift
    }

    /// Adds the type of a function. A global one takes an XDP context, and is verified on its own, as a program is.
    pub(crate) fn add_function(&mut self, name: &str, is_global: bool) -> TypeId {
        const SIGNED_32_BITS: u32 = 1 << 24 | 32;
        let mut identifier = name.replace(|letter: char| !letter.is_ascii_alphanumeric(), "_");
        if !identifier.starts_with(|letter: char| !letter.is_ascii_digit()) {
            identifier.insert(0, '_');
        }
        let [int, context, argument, name] =
            ["int", "xdp_md", "ctx", &identifier].map(|text| self.add_string(text));
        let int = self.push(&[int, info(Kind::Int, 0), 4, SIGNED_32_BITS]);
        if !is_global {
            let prototype = self.push(&[0, info(Kind::Prototype, 0), int]);
            return self.push(&[name, info(Kind::Function, STATIC), prototype]);
        }
        let context = self.push(&[context, info(Kind::Struct, 0), 0]);
        let pointer = self.push(&[0, info(Kind::Pointer, 0), context]);
        let prototype = self.push(&[0, info(Kind::Prototype, 1), int, argument, pointer]);
        self.push(&[name, info(Kind::Function, GLOBAL), prototype])
    }
}
