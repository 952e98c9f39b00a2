//! From bytes to JSON, by their BTF type.

use serde_json::{Value, json};
use uxdp_core::btf::{Kind, MAX_DEPTH, Member, Type};

use super::encode::fields;
use super::{hex, is_big_endian, is_text};
use crate::maps::{Map, MapKind};
use crate::{Error, Loaded, Result};

/// How many fields one value may unfold into. Unions can make it far more than its bytes.
const BUDGET: usize = 1 << 20;

impl Loaded {
    /// `bytes` as one line of JSON, read as the object's struct, union, enum or typedef `name`.
    /// Bytes beyond the type's size, such as a perf event's packet, go under `_rest`.
    pub fn decode(&self, name: &str, bytes: &[u8]) -> Result<String> {
        let named = || {
            let all = self.0.object.file.btf.iter().flat_map(|btf| btf.types());
            all.filter(|ty| {
                matches!(ty.kind(), Kind::Struct | Kind::Union | Kind::Enum | Kind::Typedef)
                    && !ty.name().is_empty()
            })
        };
        let name = name.rsplit(' ').next().unwrap_or(name);
        let structs = named().filter(|ty| ty.kind() == Kind::Struct).map(Type::name);
        let ty = named()
            .find(|ty| ty.name() == name)
            .ok_or_else(|| Error::not_found("BTF type", name, structs))?;
        let (own, rest) = bytes.split_at(bytes.len().min(ty.size().unwrap_or(0) as usize));
        let mut json = decode(ty, own, 0, &mut { BUDGET });
        if !rest.is_empty() {
            json = if json.is_object() { json } else { json!({ "value": json }) };
            json["_rest"] = hex(rest).into();
        }
        Ok(json.to_string())
    }
}

impl Map {
    /// One entry with the keys of a state file, in hex or `typed` where the object has types.
    pub(crate) fn entry_json(&self, key: &[u8], value: &[u8], typed: bool) -> Value {
        let (shape, size, mut entry) = (self.shape(), self.value_size(), json!({}));
        let show = |ty, bytes: &[u8]| match self.loaded.btf_type(ty).filter(|_| typed) {
            Some(ty) => address(ty, "addr", bytes).unwrap_or_else(|| decode(ty, bytes, 0, &mut { BUDGET })),
            None => hex(bytes).into(),
        };
        if !key.is_empty() {
            entry["key"] = show(shape.key_type, key);
        }
        match self.inner(key) {
            Some(inner) if inner.is_inner => entry["map"] = json!({ "max_entries": inner.max_entries() }),
            Some(inner) => entry["map"] = json!({ "name": inner.name() }),
            None if self.kind() == MapKind::ProgArray => entry["program"] = self.program_name(value).into(),
            None if self.kind().is_per_cpu() => {
                entry["values"] = value
                    .chunks(size.next_multiple_of(8))
                    .map(|value| show(shape.value_type, &value[..size]))
                    .collect();
            }
            None => entry["value"] = show(shape.value_type, value),
        }
        if let Some(name) = self.destination_program(key) {
            entry["program"] = name.into();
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
                .filter_map(|member| Some((member.name, field(member, bytes, depth, budget)?)))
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
