//! The BPF Type Format: reading an object's, and preparing it for the kernel.

mod append;
mod ext;
mod relocate;
mod rewrite;

pub(crate) use append::Shift;
pub(crate) use ext::{CoreRelocation, Ext};
pub use ext::{FunctionInfo, LineInfo};
pub(crate) use relocate::relocate;
pub use rewrite::function_types;

use std::sync::LazyLock;

use crate::LoadError;

/// A type's number. Zero is `void`, or no type.
pub type TypeId = u32;

/// How deeply types may nest, as in the kernel.
pub const MAX_DEPTH: usize = 32;
const MAGIC_AND_VERSION: u32 = 0x0001_eb9f;
pub(crate) const KERNEL_BTF: &str = "/sys/kernel/btf/vmlinux";

/// `BTF_KIND_*`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Kind {
    Void,
    Int,
    Pointer,
    Array,
    Struct,
    Union,
    Enum,
    Forward,
    Typedef,
    Volatile,
    Const,
    Restrict,
    Function,
    Prototype,
    Variable,
    Section,
    Float,
    DeclarationTag,
    TypeTag,
    Enum64,
}

impl Kind {
    /// The kind, with its fixed extra words and its words for each item.
    fn describe(number: u32) -> Option<(Self, usize, usize)> {
        use Kind::*;
        #[rustfmt::skip]
        const KINDS: [(Kind, usize, usize); 20] = [
            (Void, 0, 0), (Int, 1, 0), (Pointer, 0, 0), (Array, 3, 0), (Struct, 0, 3), (Union, 0, 3), (Enum, 0, 2),
            (Forward, 0, 0), (Typedef, 0, 0), (Volatile, 0, 0), (Const, 0, 0), (Restrict, 0, 0), (Function, 0, 0),
            (Prototype, 0, 2), (Variable, 1, 0), (Section, 0, 3), (Float, 0, 0), (DeclarationTag, 1, 0),
            (TypeTag, 0, 0), (Enum64, 0, 3),
        ];
        KINDS.get(number as usize).copied()
    }
}

/// A parsed `.BTF` section. Ids and string offsets that are out of range read as `void` and "".
#[derive(Clone, PartialEq)]
pub struct Btf {
    /// Every type's record, `void`'s first.
    words: Vec<u32>,
    /// Where each record starts, and where the last ends.
    starts: Vec<usize>,
    strings: Vec<u8>,
}

impl std::fmt::Debug for Btf {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Btf({} types)", self.starts.len() - 2)
    }
}

/// One type.
#[derive(Clone, Copy)]
pub struct Type<'a> {
    btf: &'a Btf,
    /// Its number.
    pub id: TypeId,
    words: &'a [u32],
}

/// A member of a struct or union, or a variable in a section.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub struct Member<'a> {
    pub name: &'a str,
    pub ty: Type<'a>,
    pub bit_offset: u64,
    /// The width of a bit field, or zero.
    pub bits: u32,
}

pub(crate) fn words_of(bytes: &[u8]) -> Vec<u32> {
    bytes.as_chunks().0.iter().map(|word| u32::from_le_bytes(*word)).collect()
}

/// The part of a BTF section that header fields `field` and `field + 1` locate.
fn part(bytes: &[u8], field: usize) -> Option<&[u8]> {
    let header = words_of(bytes.get(..bytes.len().min(32))?);
    let header_len = *header.get(1).filter(|_| header[0] & 0xff_ffff == MAGIC_AND_VERSION)? as usize;
    if header_len < 4 * (field + 2) {
        return Some(&[]);
    }
    bytes.get(header_len + *header.get(field)? as usize..)?.get(..*header.get(field + 1)? as usize)
}

impl Btf {
    /// Parses a `.BTF` section.
    pub fn parse(bytes: &[u8]) -> Result<Self, LoadError> {
        let damaged = || LoadError::damaged("its BTF is damaged, or from a newer compiler");
        let mut words = vec![0; 3];
        words.extend(words_of(part(bytes, 2).ok_or_else(damaged)?));
        let (mut starts, mut at) = (vec![0], 0);
        while at < words.len() {
            let info = *words.get(at + 1).ok_or_else(damaged)?;
            let (_, fixed, each) = Kind::describe(info >> 24 & 0x1f).ok_or_else(damaged)?;
            at += 3 + fixed + each * (info & 0xffff) as usize;
            starts.push(at);
        }
        let strings = part(bytes, 4).filter(|_| at == words.len()).ok_or_else(damaged)?.to_vec();
        Ok(Self { words, starts, strings })
    }

    /// The running kernel's types, if it publishes them.
    pub fn kernel() -> Option<&'static Self> {
        static KERNEL: LazyLock<Option<Btf>> =
            LazyLock::new(|| Btf::parse(&std::fs::read(KERNEL_BTF).ok()?).ok());
        KERNEL.as_ref()
    }

    /// The string at an offset.
    pub fn string(&self, offset: u32) -> &str {
        let rest = self.strings.get(offset as usize..).unwrap_or_default();
        std::ffi::CStr::from_bytes_until_nul(rest)
            .ok()
            .and_then(|text| text.to_str().ok())
            .unwrap_or_default()
    }

    /// A type by number.
    pub fn get(&self, id: TypeId) -> Type<'_> {
        match self.starts.get(id as usize..).and_then(<[usize]>::first_chunk) {
            Some([start, end]) => Type { btf: self, id, words: &self.words[*start..*end] },
            None => self.get(0),
        }
    }

    /// Every type but `void`.
    pub fn types(&self) -> impl Iterator<Item = Type<'_>> {
        (1..self.starts.len() as TypeId - 1).map(|id| self.get(id))
    }

    /// The first type of this kind and name.
    pub fn find(&self, kind: Kind, name: &str) -> Option<Type<'_>> {
        self.types().find(|ty| ty.kind() == kind && ty.name() == name)
    }
}

impl<'a> Type<'a> {
    /// What it is.
    pub fn kind(self) -> Kind {
        Kind::describe(self.words[1] >> 24 & 0x1f).map_or(Kind::Void, |(kind, ..)| kind)
    }

    /// Its name, or "".
    pub fn name(self) -> &'a str {
        self.btf.string(self.words[0])
    }

    fn flag(self) -> bool {
        self.words[1] >> 31 != 0
    }

    /// What a pointer, modifier, function or variable refers to, or an array's element.
    pub fn target(self) -> Self {
        self.btf.get(self.words[if self.kind() == Kind::Array { 3 } else { 2 }])
    }

    /// This type, and those that it merely renames or qualifies. The last is the real one.
    pub fn aliases(self) -> impl Iterator<Item = Self> {
        use Kind::*;
        let next = |ty: &Self| {
            matches!(ty.kind(), Typedef | Volatile | Const | Restrict | TypeTag | Variable)
                .then(|| ty.target())
        };
        std::iter::successors(Some(self), next).take(MAX_DEPTH)
    }

    /// The type without typedefs and qualifiers.
    pub fn resolved(self) -> Self {
        self.aliases().last().unwrap_or(self)
    }

    /// The number of an array's elements.
    pub fn array_len(self) -> Option<u32> {
        (self.kind() == Kind::Array).then(|| self.words[5])
    }

    /// The size in bytes.
    pub fn size(self) -> Option<u32> {
        use Kind::*;
        let (mut ty, mut count) = (self.resolved(), 1u32);
        for _ in 0..MAX_DEPTH {
            match ty.kind() {
                Int | Struct | Union | Enum | Enum64 | Section | Float => {
                    return count.checked_mul(ty.words[2]);
                }
                Pointer => return count.checked_mul(8),
                _ => (count, ty) = (count.checked_mul(ty.array_len()?)?, ty.target().resolved()),
            }
        }
        None
    }

    /// Whether an integer or enum is signed.
    pub fn is_signed(self) -> bool {
        if self.kind() == Kind::Int { self.words[3] >> 24 & 1 != 0 } else { self.flag() }
    }

    /// Whether it is C's `_Bool`.
    pub fn is_bool(self) -> bool {
        self.kind() == Kind::Int && self.words[3] >> 24 & 4 != 0
    }

    fn items<const N: usize>(self, kinds: &[Kind]) -> impl Iterator<Item = [u32; N]> + use<'a, N> {
        let words = if kinds.contains(&self.kind()) { &self.words[3..] } else { &[] };
        words.as_chunks().0.iter().copied()
    }

    /// The members of a struct or union, or the variables of a section.
    pub fn members(self) -> impl Iterator<Item = Member<'a>> {
        let btf = self.btf;
        self.items(&[Kind::Struct, Kind::Union, Kind::Section]).map(move |[first, second, third]| match self
            .kind()
        {
            Kind::Section => Member {
                name: btf.get(first).name(),
                ty: btf.get(first),
                bit_offset: u64::from(second) * 8,
                bits: 0,
            },
            _ => {
                let (offset, bits) = if self.flag() { (third & 0xff_ffff, third >> 24) } else { (third, 0) };
                Member { name: btf.string(first), ty: btf.get(second), bit_offset: offset.into(), bits }
            }
        })
    }

    /// The names and values of an enum.
    pub fn variants(self) -> impl Iterator<Item = (&'a str, i64)> {
        let btf = self.btf;
        let widen = move |value: u32| if self.flag() { i64::from(value as i32) } else { i64::from(value) };
        let narrow = self.items(&[Kind::Enum]).map(move |[name, value]| (btf.string(name), widen(value)));
        narrow.chain(
            self.items(&[Kind::Enum64])
                .map(|[name, low, high]| (btf.string(name), i64::from(high) << 32 | i64::from(low))),
        )
    }

    /// The types of a function's parameters.
    pub fn parameters(self) -> impl Iterator<Item = Self> {
        let btf = self.btf;
        self.target().items(&[Kind::Prototype]).map(|[_, ty]| btf.get(ty))
    }
}
