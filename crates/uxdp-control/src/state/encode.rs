//! From JSON and text to a key's or value's bytes.

use std::borrow::Cow;
use std::cell::Cell;
use std::net::IpAddr;

use serde_json::Value;
use uxdp_core::btf::{Kind, MAX_DEPTH, Member, Type};
use uxdp_core::{Namesakes, name_list};

use super::doubts::Doubts;
use super::{is_big_endian, is_text};

type Outcome = Result<(), String>;

/// How many members the search for one field may visit.
const SEARCH_BUDGET: usize = 100_000;

/// How far the walk through one key or value has come.
#[derive(Clone, Copy)]
struct Walk<'a> {
    depth: usize,
    doubts: &'a Cell<Doubts>,
}

impl Walk<'_> {
    fn deeper(self) -> Self {
        Self { depth: self.depth + 1, ..self }
    }
}

fn fill(out: &mut [u8], bytes: &[u8]) -> Outcome {
    if bytes.len() != out.len() {
        return Err(format!("it has {} bytes, but must have {}", bytes.len(), out.len()));
    }
    out.copy_from_slice(bytes);
    Ok(())
}

/// Hex digits in pairs, in either case, with any of spaces, commas, colons and `0x` between them.
fn parse_hex(text: &str) -> Option<Vec<u8>> {
    let groups: Vec<&str> = text
        .split(|letter: char| letter.is_whitespace() || ",:".contains(letter))
        .filter(|group| !group.is_empty())
        .collect();
    let decode = |group: &&str| match group.strip_prefix("0x").or(group.strip_prefix("0X")).unwrap_or(group) {
        digit if digit.len() == 1 && groups.len() > 1 => {
            u8::from_str_radix(digit, 16).ok().map(|byte| vec![byte])
        }
        digits => hex_simd::decode_to_vec(digits).ok(),
    };
    groups.iter().map(decode).collect::<Option<Vec<_>>>().map(|bytes| bytes.concat())
}

/// An IP address, a prefix as a trie's key, or a MAC address.
fn parse_address(text: &str, size: usize) -> Option<Vec<u8>> {
    let octets = |address: &str| match address.parse().ok()? {
        IpAddr::V4(address) => Some(address.octets().to_vec()),
        // Eight pairs of hex digits look the same.
        IpAddr::V6(address) => Some(address.octets().to_vec()).filter(|_| size != 8 || text.contains('/')),
    };
    match text.split_once('/') {
        Some((address, bits)) => {
            Some([bits.parse::<u32>().ok()?.to_ne_bytes().to_vec(), octets(address)?].concat())
        }
        None => octets(text).or_else(|| {
            parse_hex(&text.replace('-', ":"))
                .filter(|_| text.len() == 17 && text.matches([':', '-']).count() == 5)
        }),
    }
}

fn parse_number(text: &str) -> Option<i128> {
    text.strip_prefix("0x")
        .or(text.strip_prefix("0X"))
        .map_or_else(|| text.parse(), |digits| i128::from_str_radix(digits, 16))
        .ok()
}

fn number(json: &Value, ty: Option<Type<'_>>) -> Result<i128, String> {
    let variants = || ty.into_iter().flat_map(|ty| ty.resolved().variants());
    let found = match json {
        Value::Bool(flag) => Some((*flag).into()),
        // Spreadsheets write 80 as 80.0.
        Value::Number(number) => number.as_i128().or(number
            .as_f64()
            .filter(|real| real.fract() == 0.0 && real.abs() < 9e15)
            .map(|real| real as i128)),
        Value::String(text) => variants()
            .find(|(name, _)| name == text)
            .map(|(_, value)| value.into())
            .or_else(|| parse_number(text.trim())),
        _ => None,
    };
    found.ok_or_else(|| match variants().next() {
        Some(_) => format!("{json} is none of {}", name_list(variants().map(|(name, _)| name))),
        None => format!("{json} is neither a whole number nor an address"),
    })
}

fn check_range(number: i128, bits: u32, ty: Option<Type<'_>>) -> Outcome {
    let (ty, limit) = (ty.map(Type::resolved), 1i128 << bits.clamp(1, 126));
    let range = match ty.filter(|ty| ty.kind() == Kind::Int) {
        Some(ty) if ty.is_bool() => 0..2,
        Some(ty) if ty.is_signed() && ty.name() != "char" => -limit / 2..limit / 2,
        Some(ty) if ty.name() != "char" => 0..limit,
        _ => -limit / 2..limit,
    };
    if range.contains(&number) {
        Ok(())
    } else {
        Err(format!("{number} is not between {} and {}", range.start, range.end - 1))
    }
}

fn integer(json: &Value, ty: Option<Type<'_>>, out: &mut [u8], walk: Walk<'_>) -> Outcome {
    let (number, size) = (number(json, ty)?, out.len());
    check_range(number, 8 * size.min(16) as u32, ty)?;
    out.copy_from_slice(
        number.to_le_bytes().get(..size).ok_or(format!("it has {size} bytes, too many for a number"))?,
    );
    if ty.is_some_and(is_big_endian) {
        out.reverse();
    }
    if json.is_number() {
        walk.doubts.update(|doubts| doubts.with_number(number, size, ty.is_some_and(is_big_endian)));
    }
    Ok(())
}

/// The named members, with those of anonymous structs and unions in their place.
pub(super) fn fields(ty: Type<'_>) -> Vec<(Cow<'_, str>, Member<'_>)> {
    let (mut pending, mut named): (Vec<_>, Vec<_>) = (ty.members().collect(), Vec::new());
    pending.reverse();
    for _ in 0..SEARCH_BUDGET {
        match pending.pop() {
            None => break,
            Some(member) if member.name.is_empty() && pending.len() < SEARCH_BUDGET => {
                let inner: Vec<_> = member.ty.resolved().members().collect();
                pending.extend(
                    inner
                        .into_iter()
                        .rev()
                        .map(|inner| Member { bit_offset: member.bit_offset + inner.bit_offset, ..inner }),
                );
            }
            Some(member) => named.push(member),
        }
    }
    // Only a section can have a name twice.
    let mut namesakes = (ty.kind() == Kind::Section).then(Namesakes::default);
    let mut name = |own| namesakes.as_mut().map_or(Cow::Borrowed(own), |namesakes| namesakes.next(own));
    named.into_iter().map(|member| (name(member.name), member)).collect()
}

fn member(json: &Value, member: Member<'_>, out: &mut [u8], walk: Walk<'_>) -> Outcome {
    let beyond = "its type does not fit the map";
    if member.bits == 0 {
        let rest = out.get_mut(member.bit_offset as usize / 8..).ok_or(beyond)?;
        // A flexible array takes what is left.
        let size = member.ty.size().filter(|size| *size > 0).map_or(rest.len(), |size| size as usize);
        return typed(json, Some(member.ty), rest.get_mut(..size).ok_or(beyond)?, walk.deeper());
    }
    let value = number(json, Some(member.ty))?;
    check_range(value, member.bits, Some(member.ty))?;
    for bit in 0..member.bits.min(128) {
        let at = member.bit_offset + u64::from(bit);
        *out.get_mut(at as usize / 8).ok_or(beyond)? |= (value >> bit & 1).to_le_bytes()[0] << (at % 8);
    }
    Ok(())
}

/// Writes `json` into zeroed bytes. Fields that it leaves out stay zero.
fn typed(json: &Value, declared: Option<Type<'_>>, out: &mut [u8], walk: Walk<'_>) -> Outcome {
    if walk.depth > MAX_DEPTH {
        return Err(format!("it is nested more than {MAX_DEPTH} deep"));
    }
    let ty = declared.map(Type::resolved);
    let is_scalar = ty.map_or(out.len() <= 8, |ty| {
        matches!(ty.kind(), Kind::Int | Kind::Enum | Kind::Enum64 | Kind::Pointer)
    });
    match (json, ty) {
        (Value::String(text), Some(ty)) if is_text(ty) && text.len() <= out.len() => {
            fill(&mut out[..text.len()], text.as_bytes())
        }
        (Value::String(text), Some(ty)) if is_text(ty) => {
            let bytes = parse_address(text.trim(), out.len()).or_else(|| parse_hex(text));
            fill(out, &bytes.unwrap_or_default()).map_err(|_| {
                format!("{json} is too long: it has {} bytes, and may have at most {}", text.len(), out.len())
            })
        }
        (Value::String(text), _) if let Some(address) = parse_address(text.trim(), out.len()) => {
            let kind = match address.len() {
                4 => "an IPv4 address",
                6 => "a MAC address",
                8 => "an IPv4 prefix",
                16 => "an IPv6 address",
                _ => "an IPv6 prefix",
            };
            fill(out, &address).map_err(|why| format!("{json} is {kind}, so {why}"))
        }
        (Value::String(text), _) if !is_scalar => {
            fill(out, &parse_hex(text).ok_or(format!("{json} is neither hex bytes nor an address"))?)
        }
        (Value::Object(given), Some(ty))
            if matches!(ty.kind(), Kind::Struct | Kind::Union | Kind::Section) =>
        {
            let fields = fields(ty);
            given.iter().try_for_each(|(name, json)| {
                let known = fields.iter().find(|(own, _)| own == name);
                let (_, known) = known.ok_or_else(|| {
                    format!(
                        "it has no field `{name}`, only: {}",
                        name_list(fields.iter().map(|(own, _)| own))
                    )
                })?;
                // Only in a union, which a dump shows through all its members, are any of these bytes set already.
                let start = (known.bit_offset / 8) as usize;
                let own =
                    out.get(start..start + known.ty.size().unwrap_or(0) as usize).filter(|_| known.bits == 0);
                let before = own.filter(|bytes| bytes.iter().any(|byte| *byte != 0)).map(<[u8]>::to_vec);
                member(json, *known, out, walk).map_err(|why| format!("in `{name}`, {why}"))?;
                if before.is_some_and(|before| !out[start..].starts_with(&before)) {
                    walk.doubts.update(Doubts::contradicted);
                }
                Ok(())
            })
        }
        (Value::Object(_), None) => {
            Err("the object has no BTF type for it, so it must be written in hex".into())
        }
        (Value::Array(items), Some(ty)) if ty.kind() == Kind::Array => {
            let size = ty.target().size().unwrap_or(1).max(1) as usize;
            if items.len() > out.len() / size {
                return Err(format!("it has {} elements, but may have {}", items.len(), out.len() / size));
            }
            items
                .iter()
                .zip(out.chunks_mut(size))
                .try_for_each(|(item, out)| typed(item, Some(ty.target()), out, walk.deeper()))
        }
        (Value::Array(items), _) => {
            let bytes = items
                .iter()
                .map(|item| number(item, None).ok()?.try_into().ok())
                .collect::<Option<Vec<u8>>>();
            fill(out, &bytes.ok_or("it is not a list of bytes")?)
        }
        (_, Some(ty)) if !is_scalar => match &fields(ty)[..] {
            [(_, only)] => member(json, *only, out, walk),
            _ => {
                Err(format!("{json} does not suit its type; give its fields, or {} bytes in hex", out.len()))
            }
        },
        _ => integer(json, declared, out, walk),
    }
}

/// Like [`typed`], for a whole key or value.
fn whole(json: &Value, ty: Option<Type<'_>>, out: &mut [u8]) -> Result<Doubts, String> {
    let doubts = &Cell::default();
    typed(json, ty, out, Walk { depth: 0, doubts }).map(|()| doubts.get())
}

/// Like [`whole`], for a state file, where a string of hex digits is raw bytes.
pub(super) fn encode_json(raw: &str, ty: Option<Type<'_>>, out: &mut [u8]) -> Result<Doubts, String> {
    let digits = raw
        .strip_prefix('"')
        .and_then(|rest| rest.strip_suffix('"'))
        .filter(|digits| digits.len() == 2 * out.len());
    if digits
        .is_some_and(|digits| hex_simd::decode(digits.as_bytes(), hex_simd::Out::from_slice(out)).is_ok())
    {
        return Ok(Doubts::default());
    }
    out.fill(0);
    let json: Value = serde_json::from_str(raw).map_err(|error| error.to_string())?;
    let is_byte = |item: &Value| {
        item.as_str().is_some_and(|text| text.len() <= 4 && text.to_ascii_lowercase().starts_with("0x"))
    };
    match &json {
        Value::String(text) if parse_address(text.trim(), out.len()).is_none() => match parse_hex(text) {
            Some(bytes) => fill(out, &bytes).map(|()| Doubts::default()),
            None if ty
                .is_some_and(|ty| is_text(ty.resolved()) || ty.resolved().variants().next().is_some()) =>
            {
                whole(&json, ty, out)
            }
            None => Err(format!(
                "{json} is neither an address nor hex, with two digits for each of {} bytes",
                out.len()
            )),
        },
        Value::Array(items) if items.iter().all(is_byte) => whole(&json, None, out),
        _ => whole(&json, ty, out),
    }
}

/// A value from a command line: JSON, or else a bare string.
pub fn encode_text(text: &str, ty: Option<Type<'_>>, out: &mut [u8]) -> Outcome {
    let is_aggregate = ty.map_or(out.len() > 8, |ty| ty.resolved().kind() == Kind::Array);
    let json = serde_json::from_str(text).ok().filter(|json: &Value| !(json.is_number() && is_aggregate));
    whole(&json.unwrap_or_else(|| text.into()), ty, out).map(drop)
}

/// A key or value as bpftool takes it (`hex 01 00`, or `1 0`), or as one typed word.
pub(crate) fn encode_words(words: &[String], ty: Option<Type<'_>>, out: &mut [u8]) -> Outcome {
    // As a dump prints it, which no decimal number or address looks like.
    let is_dumped = |word: &str| {
        word.len() == 2 * out.len()
            && word.bytes().all(|digit| digit.is_ascii_hexdigit())
            && (word.starts_with('0') || !word.bytes().all(|digit| digit.is_ascii_digit()))
    };
    match words {
        [first, digits @ ..] if first == "hex" => {
            let padded: Vec<_> = digits.iter().map(|word| format!("{word:0>2}")).collect();
            fill(out, &parse_hex(&padded.join(" ")).ok_or("it is not hex, with two digits for each byte")?)
        }
        [word] if is_dumped(word) => fill(out, &parse_hex(word).unwrap_or_default()),
        [word] => encode_text(word, ty, out),
        _ => whole(&words.iter().map(String::as_str).collect(), None, out)
            .map(drop)
            .map_err(|why| format!("{why}; for hex digits, start with `hex`")),
    }
}
