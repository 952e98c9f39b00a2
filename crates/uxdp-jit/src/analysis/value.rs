//! What is known of one value.

use uxdp_core::Relocated;
use uxdp_maps::layout::Layout;
use uxdp_maps::{MapDef, Storage};

/// The longest prefix that fits an integer of LLVM's and is walked inline.
const MAX_TRIE_KEY: u32 = 4 + 16;

/// A set of the things that a value may be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Kinds(u8);

impl Kinds {
    pub const NONE: Self = Self(0);
    pub const CONTEXT: Self = Self(1);
    pub const STACK: Self = Self(2);
    pub const PACKET: Self = Self(4);
    /// A map's value.
    pub const VALUE: Self = Self(8);
    pub const MAP: Self = Self(16);
    /// Memory that may alias anything.
    pub const MEMORY: Self = Self(32);
    pub const FUNCTION: Self = Self(64);
    /// Constant data that only the source refers to.
    pub const CONSTANT: Self = Self(128);

    pub const fn with(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    pub fn has(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }

    pub fn is_within(self, other: Self) -> bool {
        self.0 & !other.0 == 0
    }
}

/// A set of maps, as bits for the program's map indices.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Maps {
    /// These maps.
    pub named: u64,
    /// Any inner map of these.
    pub inner: u64,
}

impl Maps {
    pub fn only_named(self) -> Option<usize> {
        (self.inner == 0 && self.named.is_power_of_two()).then(|| self.named.ilog2() as usize)
    }

    /// For people: `flows`, or `per_core[]` for any inner map of that one.
    pub fn names(self, program: &Relocated) -> String {
        let names = program.maps.iter().enumerate().flat_map(|(index, spec)| {
            let name = |(bits, suffix): (u64, &str)| {
                (bits >> index & 1 != 0).then(|| format!("{}{suffix}", spec.name))
            };
            [(self.named, ""), (self.inner, "[]")].map(name)
        });
        names.flatten().collect::<Vec<_>>().join("|")
    }

    pub fn definitions(self, program: &Relocated) -> impl Iterator<Item = MapDef> {
        program.maps.iter().enumerate().flat_map(move |(index, spec)| {
            let named = (self.named >> index & 1 != 0).then_some(spec.shape);
            named
                .into_iter()
                .chain(spec.inner.filter(|_| self.inner >> index & 1 != 0))
                .map(|shape| shape.def)
        })
    }
}

/// The definition that all of `maps` share but for their capacity, if lookups in it can be inlined.
pub fn common_shape(maps: Maps, program: &Relocated) -> Option<MapDef> {
    let shape = |def: &MapDef| (def.kind, def.key_size, def.value_size, Layout::of(def).stride);
    let mut defs = maps.definitions(program);
    let first = defs.next().filter(|first| defs.all(|def| shape(&def) == shape(first)))?;
    let longest_key = match first.kind.storage() {
        Storage::Array | Storage::Table => uxdp_maps::hash::BLOCK as u32,
        Storage::Trie => MAX_TRIE_KEY,
        _ => return None,
    };
    (first.key_size <= longest_key).then_some(first)
}

/// An exact value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Detail {
    Unknown,
    Constant(i64),
    /// An offset from the frame pointer of the function at this depth.
    Stack {
        depth: usize,
        offset: i64,
    },
    Function {
        start: usize,
    },
    /// An offset into the context, which only the source has. Instructions must keep it at zero.
    Context {
        offset: i64,
    },
    /// An offset from `data`.
    Packet {
        offset: i64,
    },
    /// `data_end`.
    PacketEnd,
}

/// A value that may be a number, or a pointer of any of its kinds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Abstract {
    kinds: Kinds,
    pub detail: Detail,
    /// For maps and their values.
    pub maps: Maps,
}

impl Abstract {
    pub const NUMBER: Self = Self::pointer(Kinds::NONE);
    pub const ANYTHING: Self =
        Self { kinds: Kinds(127), detail: Detail::Unknown, maps: Maps { named: !0, inner: !0 } };

    pub const fn pointer(kinds: Kinds) -> Self {
        Self { kinds, detail: Detail::Unknown, maps: Maps { named: 0, inner: 0 } }
    }

    pub fn exact(detail: Detail) -> Self {
        let kinds = match detail {
            Detail::Stack { .. } => Kinds::STACK,
            Detail::Function { .. } => Kinds::FUNCTION,
            Detail::Context { .. } => Kinds::CONTEXT,
            Detail::Packet { .. } | Detail::PacketEnd => Kinds::PACKET,
            Detail::Unknown | Detail::Constant(_) => Kinds::NONE,
        };
        Self { detail, ..Self::pointer(kinds) }
    }

    pub fn of_maps(kinds: Kinds, maps: Maps) -> Self {
        Self { maps, ..Self::pointer(kinds) }
    }

    pub fn pointees(self) -> Kinds {
        self.kinds
    }

    pub fn is_number(self) -> bool {
        self.kinds == Kinds::NONE
    }

    /// Whether the lifter keeps it as a pointer. A function is kept as its position.
    pub fn is_address(self) -> bool {
        !self.kinds.is_within(Kinds::FUNCTION)
    }

    pub fn constant(self) -> Option<i64> {
        if let Detail::Constant(value) = self.detail { Some(value) } else { None }
    }

    pub fn join(self, other: Self) -> Self {
        let detail = match (self.is_number(), other.is_number()) {
            _ if self.detail == other.detail => self.detail,
            (true, false) => other.detail,
            (false, true) => self.detail,
            _ => Detail::Unknown,
        };
        let maps =
            Maps { named: self.maps.named | other.maps.named, inner: self.maps.inner | other.maps.inner };
        Self { kinds: self.kinds.with(other.kinds), detail, maps }
    }

    /// After adding a number.
    pub fn moved(self, by: Option<i64>) -> Self {
        let detail = match (self.detail, by) {
            (Detail::Constant(value), Some(by)) => Detail::Constant(value.wrapping_add(by)),
            (Detail::Stack { depth, offset }, Some(by)) => {
                Detail::Stack { depth, offset: offset.wrapping_add(by) }
            }
            (Detail::Packet { offset }, Some(by)) => Detail::Packet { offset: offset.wrapping_add(by) },
            (Detail::Context { offset }, Some(by)) => Detail::Context { offset: offset.wrapping_add(by) },
            _ => Detail::Unknown,
        };
        Self { detail, ..self }
    }

    pub fn plus(self, other: Self) -> Self {
        match (self.is_number(), other.is_number()) {
            (_, true) => self.moved(other.constant()),
            (true, false) => other.moved(self.constant()),
            (false, false) => self.join(other).moved(None),
        }
    }
}
