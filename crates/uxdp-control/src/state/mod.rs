//! Map state as JSON: map names to lists of entries. `docs/state.md` has the format.

mod command;
mod decode;
mod doubts;
mod dump;
mod encode;
mod events;
mod file;
mod load;
#[cfg(feature = "metrics")]
mod numbers;
mod replace;
mod typed;

pub use command::MapCommand;
pub use decode::{decode_as, named_type};
pub use dump::{dump, sorted_entries};
pub use encode::encode_text;
pub use events::{EventLines, EventSource};
pub use file::StateFile;
pub use load::interface_index;
pub use load::load;
pub use replace::replace;
pub use typed::{Catalogue, Held, MapOwner, TypedMap};

use uxdp_core::btf::Type;

/// Whether a field is stored in network order, which only its typedef tells.
fn is_big_endian(ty: Type<'_>) -> bool {
    ty.aliases().any(|alias| matches!(alias.name(), "__be16" | "__be32" | "__be64"))
}

/// Whether an array holds text rather than bytes.
fn is_text(array: Type<'_>) -> bool {
    array.array_len().is_some() && array.target().resolved().name() == "char"
}

/// Bytes as lower-case hex digits.
pub fn hex(bytes: &[u8]) -> String {
    hex_simd::encode_to_string(bytes, hex_simd::AsciiCase::Lower)
}
