//! Map state as JSON: map names to lists of entries. `docs/state.md` has the format.

mod decode;
mod dump;
mod encode;
mod load;

pub(crate) use dump::dump;
pub(crate) use encode::{encode_text, encode_words};
pub(crate) use load::{load, names};

use uxdp_core::btf::{Type, TypeId};

use crate::Loaded;

impl Loaded {
    pub(crate) fn btf_type(&self, id: TypeId) -> Option<Type<'_>> {
        self.0.object.file.btf.as_ref().filter(|_| id != 0).map(|btf| btf.get(id))
    }
}

/// Whether a field is stored in network order, which only its typedef tells.
fn is_big_endian(ty: Type<'_>) -> bool {
    ty.aliases().any(|alias| matches!(alias.name(), "__be16" | "__be32" | "__be64"))
}

/// Whether an array holds text rather than bytes.
fn is_text(array: Type<'_>) -> bool {
    array.array_len().is_some() && array.target().resolved().name() == "char"
}

pub(crate) fn hex(bytes: &[u8]) -> String {
    hex_simd::encode_to_string(bytes, hex_simd::AsciiCase::Lower)
}
