//! From bytes to JSON, by their BTF type.

use serde_json::{Value, json};
use uxdp_core::btf::{Btf, Kind, MAX_DEPTH, Member, Type};

use super::encode::fields;
use super::{Held, TypedMap, hex, is_big_endian, is_text};
use uxdp_core::{Error, Result};

/// How many fields one value may unfold into. Unions can make it far more than its bytes.
const BUDGET: usize = 1 << 20;

/// The struct, union, enum or typedef of this name, which may start with its keyword.
pub fn named_type<'a>(btf: Option<&'a Btf>, name: &str) -> Result<Type<'a>> {
    let is_named = |ty: &Type<'_>| {
        matches!(ty.kind(), Kind::Struct | Kind::Union | Kind::Enum | Kind::Typedef) && !ty.name().is_empty()
    };
    let (named, name) =
        (|| btf.into_iter().flat_map(Btf::types).filter(is_named), name.rsplit(' ').next().unwrap_or(name));
    let structs = named().filter(|ty| ty.kind() == Kind::Struct).map(Type::name);
    named().find(|ty| ty.name() == name).ok_or_else(|| Error::not_found("BTF type", name, structs))
}

/// `bytes`, read as a type. Those beyond its size go under `_rest`.
pub fn decode_as(ty: Type<'_>, bytes: &[u8]) -> Value {
    let (own, rest) = bytes.split_at(bytes.len().min(ty.size().unwrap_or(0) as usize));
    let mut json = decode(ty, own, 0, &mut { BUDGET });
    if !rest.is_empty() {
        json = if json.is_object() { json } else { json!({ "value": json }) };
        json["_rest"] = hex(rest).into();
    }
    json
}

impl TypedMap {
    /// One entry with the keys of a state file, in hex or `typed` where the object has types.
    pub(super) fn entry_json(&self, key: &[u8], value: &[u8], typed: bool) -> Value {
        let (shape, kind, size, mut entry) =
            (self.spec.shape, self.def().kind, self.def().value_size as usize, json!({}));
        let show = |ty, bytes: &[u8]| match self.btf_type(ty).filter(|_| typed) {
            Some(ty) => address(ty, "addr", bytes).unwrap_or_else(|| decode(ty, bytes, 0, &mut { BUDGET })),
            None => hex(bytes).into(),
        };
        if !key.is_empty() {
            entry["key"] = show(shape.key_type, key);
        }
        if kind.is_per_cpu() {
            entry["values"] = value
                .chunks(size.next_multiple_of(8))
                .map(|value| show(shape.value_type, &value[..size]))
                .collect();
        } else if !kind.is_fd_map() || kind.holds_destinations() {
            entry["value"] = show(shape.value_type, value);
        }
        match self.held(key, value) {
            Some(Held::Inner(inner)) => entry["map"] = json!({ "max_entries": inner.def().max_entries }),
            Some(Held::Named(inner)) => entry["map"] = json!({ "name": inner.spec.name }),
            Some(Held::Program(name)) => entry["program"] = name.into(),
            None => {}
        }
        entry
    }
}

/// A `__be32` as text, if its name suggests an address.
fn address(ty: Type<'_>, name: &str, bytes: &[u8]) -> Option<Value> {
    let is_address = is_big_endian(ty) && ["addr", "ip", "src", "dst"].iter().any(|hint| name.contains(hint));
    Some(std::net::Ipv4Addr::from(<[u8; 4]>::try_from(bytes).ok().filter(|_| is_address)?).to_string().into())
}

fn integer(ty: Type<'_>, value: u64, bits: u32) -> Value {
    let signed = (value as i64) << (64 - bits) >> (64 - bits);
    let number = if ty.kind() != Kind::Pointer && ty.is_signed() { signed } else { value as i64 };
    match ty.variants().find(|(_, known)| *known == number) {
        Some((name, _)) => name.into(),
        None if ty.is_bool() => (value != 0).into(),
        None if ty.is_signed() => number.into(),
        None => value.into(),
    }
}

fn field(member: Member<'_>, bytes: &[u8], depth: usize, budget: &mut usize) -> Option<Value> {
    if member.bits == 0 {
        let bytes = bytes.get(member.bit_offset as usize / 8..)?.get(..member.ty.size()? as usize)?;
        return Some(
            address(member.ty, member.name, bytes)
                .unwrap_or_else(|| decode(member.ty, bytes, depth + 1, budget)),
        );
    }
    let bit = |at: u64| Some(u64::from(bytes.get(at as usize / 8)? >> (at % 8) & 1));
    let bits = member.bits.min(64);
    Some(integer(
        member.ty.resolved(),
        (0..bits).try_fold(0, |value, at| Some(value | bit(member.bit_offset + u64::from(at))? << at))?,
        bits,
    ))
}

fn decode(declared: Type<'_>, bytes: &[u8], depth: usize, budget: &mut usize) -> Value {
    let ty = declared.resolved();
    *budget = budget.saturating_sub(1);
    match (ty.kind(), bytes.len()) {
        _ if depth > MAX_DEPTH || *budget == 0 => Value::Null,
        (Kind::Int | Kind::Enum | Kind::Enum64 | Kind::Pointer, len @ 1..=8)
            if ty.size() == Some(len as u32) =>
        {
            let append = |value: u64, byte: &u8| value << 8 | u64::from(*byte);
            integer(
                ty,
                if is_big_endian(declared) {
                    bytes.iter().fold(0, append)
                } else {
                    bytes.iter().rev().fold(0, append)
                },
                8 * len as u32,
            )
        }
        (Kind::Struct, 16) if ty.name() == "in6_addr" => {
            std::net::Ipv6Addr::from(<[u8; 16]>::try_from(bytes).unwrap_or_default()).to_string().into()
        }
        (Kind::Struct | Kind::Union | Kind::Section, _) => {
            let fields = fields(ty);
            *budget = budget.saturating_sub(fields.len());
            fields
                .into_iter()
                .filter_map(|(name, member)| Some((name, field(member, bytes, depth, budget)?)))
                .collect()
        }
        (Kind::Array, _) if is_text(ty) => {
            String::from_utf8_lossy(bytes.split(|byte| *byte == 0).next().unwrap_or_default()).into()
        }
        (Kind::Array, _) if let Some(size @ 2..) = ty.target().size() => bytes
            .chunks_exact(size as usize)
            .map(|item| decode(ty.target(), item, depth + 1, budget))
            .collect(),
        _ => hex(bytes).into(),
    }
}
