//! Reads a state into the maps. Keys and values stay unparsed text until their map is known.

use std::borrow::Cow;

use serde::Deserialize;
use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;
use uxdp_maps::{MapKind, flags, possible_cpus};

use super::encode::encode_json;
use super::{Catalogue, TypedMap};
use uxdp_core::{Error, PortError, Result};

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an entry, such as {\"key\": \"00000000\", \"value\": \"01\"}")]
struct Entry<'a> {
    #[serde(borrow)]
    key: Option<&'a RawValue>,
    value: Option<&'a RawValue>,
    values: Option<Vec<&'a RawValue>>,
    map: Option<Box<Inner<'a>>>,
    program: Option<Box<str>>,
    device: Option<Box<str>>,
    /// bpftool's typed copy of the same bytes.
    #[serde(rename = "formatted")]
    _formatted: Option<serde::de::IgnoredAny>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an inner map, such as {\"max_entries\": 8, \"entries\": []}")]
struct Inner<'a> {
    name: Option<String>,
    max_entries: Option<u32>,
    #[serde(borrow, default)]
    entries: Vec<Entry<'a>>,
}

/// bpftool's form of one CPU's value.
#[derive(Deserialize)]
struct OnCpu<'a> {
    cpu: u32,
    #[serde(borrow)]
    value: &'a RawValue,
}

/// The maps in the file's order. A name may come twice.
struct Maps;

impl<'de> Visitor<'de> for Maps {
    type Value = Vec<(String, Vec<Entry<'de>>)>;

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("an object of map names and lists of entries")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut access: A) -> Result<Self::Value, A::Error> {
        std::iter::from_fn(|| access.next_entry().transpose()).collect()
    }
}

/// The text of a file in UTF-8 or, as Windows tools write it, UTF-16.
fn text(bytes: &[u8]) -> Result<Cow<'_, str>, String> {
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        char::decode_utf16(bytes.as_chunks().0.iter().copied().map(unit))
            .collect::<Result<_, _>>()
            .map_err(|error| error.to_string())
    };
    match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => {
            str::from_utf8(rest).map(Cow::Borrowed).map_err(|error| format!("{error}; save it as UTF-8"))
        }
    }
}

/// The names of the maps in a state, unless it is malformed.
pub(super) fn names(state: &[u8]) -> Option<Vec<String>> {
    let maps: std::collections::HashMap<String, serde::de::IgnoredAny> =
        serde_json::from_str(&text(state).ok()?).ok()?;
    Some(maps.into_keys().collect())
}

/// The index of an interface in the calling thread's network namespace.
fn interface_index(name: &str) -> Result<u32, String> {
    let socket = std::os::unix::net::UnixDatagram::unbound().map_err(|error| error.to_string())?;
    rustix::net::netdevice::name_to_index(socket, name)
        .map_err(|_| PortError::NoInterface(name.into()).to_string())
}

/// Adds the entries of a JSON state to the maps. After an error, those before it are in place.
pub fn load(catalogue: &dyn Catalogue, json: &[u8]) -> Result<()> {
    let malformed = |why: String| Error::invalid(format!("not a valid map state: {why}"));
    let text = text(json).map_err(malformed)?;
    let mut parser = serde_json::Deserializer::from_str(&text);
    let maps = parser
        .deserialize_map(Maps)
        .and_then(|maps| parser.end().map(|()| maps))
        .map_err(|error| malformed(error.to_string()))?;
    let maps = maps
        .into_iter()
        .map(|(name, entries)| Ok((catalogue.find(&name)?, entries)))
        .collect::<Result<Vec<_>>>()?;
    for (map, entries) in maps {
        load_entries(&map, &entries)
            .map_err(|why| Error::invalid(format!("map `{}`, {why}", map.spec.name)))?;
    }
    Ok(())
}

fn load_entries(map: &TypedMap, entries: &[Entry<'_>]) -> Result<(), String> {
    let (mut key, mut value) = (vec![0; map.def().key_size as usize], vec![0; map.def().value_len()]);
    for (index, entry) in entries.iter().enumerate() {
        load_entry(map, entry, &mut key, &mut value).map_err(|why| {
            let shown = entry
                .key
                .map(|key| format!(" (key {:.80})", key.get().split_whitespace().collect::<String>()));
            format!("entry {}{}: {why}", index + 1, shown.unwrap_or_default())
        })?;
    }
    Ok(())
}

fn load_entry(map: &TypedMap, entry: &Entry<'_>, key: &mut [u8], value: &mut [u8]) -> Result<(), String> {
    let (shape, kind) = (map.spec.shape, map.def().kind);
    let plainly =
        |error: Error| error.to_string().trim_start_matches(&format!("map `{}`: ", map.spec.name)).to_owned();
    match entry.key {
        _ if map.spec.frozen => {
            return Err("it is constant; set its variables before the load, as with `--set`".into());
        }
        Some(raw) => encode_json(raw.get(), map.btf_type(shape.key_type), key)
            .map_err(|why| format!("the key is wrong: {why}"))?,
        None if key.is_empty() || map.spec.data.is_some() => key.fill(0),
        None => return Err("it has no \"key\"".into()),
    }
    let (size, cpus) = (map.def().value_size as usize, possible_cpus() as usize);
    let encode = |raw: &RawValue, out: &mut [u8]| {
        encode_json(raw.get(), map.btf_type(shape.value_type), &mut out[..size])
            .map_err(|why| format!("the value is wrong: {why}"))
    };
    if kind.holds_destinations() && entry.values.is_none() && entry.map.is_none() {
        value.fill(0);
        let number = match (entry.value, &entry.device) {
            (None, Some(name)) if matches!(kind, MapKind::DevMap | MapKind::DevMapHash) => {
                interface_index(name)?
            }
            (Some(raw), None) if let Ok(number) = raw.get().parse() => number,
            (Some(raw), None) => encode(raw, value).map(|()| bytemuck::pod_read_unaligned(&value[..4]))?,
            _ => return Err("it needs a \"value\" or, in a map of devices, a \"device\"".into()),
        };
        if entry.program.is_none()
            && value.get(4..8).is_some_and(|id| bytemuck::pod_read_unaligned::<i32>(id) > 0)
        {
            return Err("its value has a program's descriptor; name the \"program\" instead".into());
        }
        let set = map.owner().and_then(|owner| owner.set_destination(key, number, entry.program.as_deref()));
        return set.map_err(plainly);
    }
    match (entry.value, &entry.values, &entry.map, &entry.program) {
        _ if entry.device.is_some() => return Err("only a map of devices has a \"device\"".into()),
        (None, None, None, Some(name)) if kind == MapKind::ProgArray => {
            let index = bytemuck::pod_read_unaligned(key);
            return map.owner().and_then(|owner| owner.set_program(index, name)).map_err(plainly);
        }
        (None, None, Some(given), None) if kind.holds_maps() => {
            let fill = |inner: &TypedMap| {
                load_entries(inner, &given.entries)
                    .map_err(|why| Error::Invalid(format!("in its map, {why}")))
            };
            let set = map
                .owner()
                .and_then(|owner| owner.set_inner(key, given.name.as_deref(), given.max_entries, &fill));
            return set.map_err(plainly);
        }
        _ if kind == MapKind::ProgArray => return Err("it needs a \"program\", and no more".into()),
        _ if kind.holds_maps() => return Err("it needs a \"map\", and no more".into()),
        (Some(raw), None, None, None) => {
            encode(raw, value)?;
            (size.next_multiple_of(8)..value.len())
                .step_by(size.next_multiple_of(8).max(1))
                .for_each(|start| value.copy_within(..size, start));
        }
        (None, Some(each), None, None) if kind.is_per_cpu() && each.len() == cpus => {
            for ((cpu, raw), out) in (0..).zip(each).zip(value.chunks_mut(size.next_multiple_of(8))) {
                let wrapped = raw
                    .get()
                    .starts_with('{')
                    .then(|| serde_json::from_str::<OnCpu<'_>>(raw.get()).ok())
                    .flatten();
                encode(
                    wrapped.filter(|wrapped| wrapped.cpu == cpu).map_or(raw, |wrapped| wrapped.value),
                    out,
                )?;
            }
        }
        (None, Some(each), None, None) if kind.is_per_cpu() => {
            return Err(format!(
                "it has {} \"values\", but this machine has {cpus} possible CPUs; a \"value\" sets them all",
                each.len()
            ));
        }
        _ => {
            return Err(format!(
                "it needs a \"value\"{}, and no more",
                if kind.is_per_cpu() { " or \"values\"" } else { "" }
            ));
        }
    }
    // Eviction would lose an earlier entry without a word.
    let capacity = map.def().max_entries;
    if kind.is_lru() && map.store.count() == Some(capacity) && map.get(key).is_err() {
        return Err(format!("the map is full at {capacity} entries; raise its max_entries"));
    }
    map.write(key, Some(value), flags::ANY).map_err(plainly)
}
