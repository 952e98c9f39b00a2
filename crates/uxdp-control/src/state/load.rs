//! Reads a state into the maps. It goes through the text twice, to check its form and then to load it, and
//! holds one entry at a time. Keys and values stay unparsed text until their map is known.

use std::borrow::Cow;
use std::collections::HashMap;
use std::marker::PhantomData;

use serde::Deserialize;
use serde::de::{self, DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;
use uxdp_maps::{MapKind, flags, possible_cpus};

use super::doubts::{Provenance, advise_on_syntax};
use super::encode::encode_json;
use super::{Catalogue, TypedMap};
use uxdp_core::{Error, Plain, PortError, Result, name_list, unnumbered};

/// How many letters of a map's name the kernel keeps.
const KERNEL_NAME: usize = 15;

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an entry, such as {\"key\": \"00000000\", \"value\": \"01\"}")]
struct Entry<'a, List = &'a RawValue> {
    #[serde(borrow)]
    key: Option<&'a RawValue>,
    value: Option<&'a RawValue>,
    values: Option<Vec<&'a RawValue>>,
    map: Option<Box<Inner<List>>>,
    program: Option<Box<str>>,
    device: Option<Box<str>>,
    /// bpftool's typed copy of the same bytes.
    #[serde(rename = "formatted")]
    _formatted: Option<IgnoredAny>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an inner map, such as {\"max_entries\": 8, \"entries\": []}")]
struct Inner<List> {
    name: Option<String>,
    max_entries: Option<u32>,
    entries: Option<List>,
}

/// bpftool's form of one CPU's value.
#[derive(Deserialize)]
struct OnCpu<'a> {
    cpu: u32,
    #[serde(borrow)]
    value: &'a RawValue,
}

/// Gives each entry of a list to a function, until that returns false.
struct EachEntry<List, F>(F, PhantomData<List>);

impl<'de, List: Deserialize<'de>, F: FnMut(Entry<'de, List>) -> bool> Visitor<'de> for EachEntry<List, F> {
    type Value = ();

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("a sequence")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut access: A) -> Result<(), A::Error> {
        while let Some(entry) = access.next_element()? {
            self.0(entry).then_some(()).ok_or_else(|| de::Error::custom("an entry was refused"))?;
        }
        Ok(())
    }
}

/// A list of entries that has the right form.
struct Checked;

impl<'de> Deserialize<'de> for Checked {
    fn deserialize<D: Deserializer<'de>>(list: D) -> Result<Self, D::Error> {
        list.deserialize_seq(EachEntry::<Self, _>(|_: Entry<'de, Self>| true, PhantomData)).map(|()| Self)
    }
}

/// Loads a list of entries into a map, and yields nothing. The reason for an error goes in the second field.
struct Load<'a>(&'a TypedMap, &'a mut String, &'a Provenance<'a>);

impl<'de> DeserializeSeed<'de> for Load<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, list: D) -> Result<(), D::Error> {
        let (Self(map, failure, provenance), mut number) = (self, 0);
        let (mut key, mut value) = (vec![0; map.def().key_size as usize], vec![0; map.def().value_len()]);
        let load = |entry: Entry<'de>| {
            number += 1;
            if number == 1 {
                provenance.start_list(entry.key.or(entry.value));
            }
            let Err(why) = load_entry(map, &entry, provenance, &mut key, &mut value) else { return true };
            let shown =
                |key: &RawValue| format!(" (key {:.80})", key.get().split_whitespace().collect::<String>());
            *failure = format!("entry {number}{}: {why}", entry.key.map(shown).unwrap_or_default());
            false
        };
        list.deserialize_seq(EachEntry(load, PhantomData))
    }
}

const STATE: &str = "an object of map names and lists of entries";

/// Checks a state's form, and yields its maps' names in order. A name may come twice.
struct Names;

impl<'de> Visitor<'de> for Names {
    type Value = Vec<String>;

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(STATE)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut access: A) -> Result<Self::Value, A::Error> {
        std::iter::from_fn(|| access.next_entry().transpose())
            .map(|map| map.map(|(name, Checked)| name))
            .collect()
    }
}

/// Loads a state into the maps of those names, as [`Load`] does.
struct LoadAll<'a>(&'a [TypedMap], &'a mut String, &'a Provenance<'a>);

impl<'de> Visitor<'de> for LoadAll<'_> {
    type Value = ();

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(STATE)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut access: A) -> Result<(), A::Error> {
        for map in self.0 {
            access.next_key::<IgnoredAny>()?;
            let loaded = access.next_value_seed(Load(map, self.1, self.2));
            loaded.inspect_err(|_| *self.1 = format!("map `{}`, {}", map.spec.name, self.1))?;
        }
        Ok(())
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
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => str::from_utf8(rest).map(Cow::Borrowed).map_err(|error| {
            format!("it is not text ({error}); unpack it if it is compressed, or save it as UTF-8")
        }),
    }
}

/// The names of the maps in a state, unless it is malformed.
pub(super) fn names(state: &[u8]) -> Option<Vec<String>> {
    let maps: HashMap<String, IgnoredAny> = serde_json::from_str(&text(state).ok()?).ok()?;
    Some(maps.into_keys().collect())
}

/// The index of an interface in the calling thread's network namespace.
pub fn interface_index(name: &str) -> Result<u32, String> {
    let socket = std::os::unix::net::UnixDatagram::unbound().map_err(|error| error.to_string())?;
    rustix::net::netdevice::name_to_index(socket, name)
        .map_err(|_| PortError::NoInterface(name.into()).to_string())
}

/// The map that a state means by a name. That may be the kernel's, as `uxdp exec` dumps it: cut short, and with `#ID`.
fn find(catalogue: &dyn Catalogue, name: &str) -> Result<TypedMap> {
    catalogue.find(name).or_else(|unknown| {
        let stem = unnumbered(name);
        let is_meant = |map: &TypedMap| {
            map.spec.name == stem || stem.len() == KERNEL_NAME && map.spec.name.starts_with(stem)
        };
        let mut found: Vec<_> = catalogue.all().into_iter().filter(is_meant).collect();
        if found.len() > 1 {
            let names = name_list(found.iter().map(|map| &map.spec.name));
            return Err(Error::invalid(format!(
                "`{}` could be any of {names}; write the whole name",
                Plain(name)
            )));
        }
        found.pop().ok_or(unknown)
    })
}

/// A state that has the right form, and the map for each of its lists.
pub(super) struct Parsed<'a> {
    text: Cow<'a, str>,
    pub maps: Vec<TypedMap>,
}

impl<'a> Parsed<'a> {
    pub fn new(catalogue: &dyn Catalogue, json: &'a [u8]) -> Result<Self> {
        let malformed = |why: String| Error::invalid(format!("not a valid map state: {why}"));
        let text = text(json).map_err(malformed)?;
        if text.trim_start().starts_with('[') {
            return Err(malformed(format!(
                r#"it is a bare list, as bpftool prints it, not {STATE}; wrap it: {{"MAP": [...]}}"#
            )));
        }
        let mut parser = serde_json::Deserializer::from_str(&text);
        let names = parser.deserialize_map(Names).and_then(|names| parser.end().map(|()| names));
        let names = names.map_err(|error| malformed(advise_on_syntax(&text, error.to_string())))?;
        let maps = names.iter().map(|name| find(catalogue, name)).collect::<Result<Vec<_>>>()?;
        let mut meant_by = HashMap::new();
        for (name, map) in names.iter().zip(&maps) {
            if let Some(other) = meant_by.insert(&map.spec.name, name).filter(|other| *other != name) {
                let [other, name, map] = [other, name, &map.spec.name].map(Plain);
                return Err(Error::invalid(format!(
                    "both `{other}` and `{name}` could be map `{map}`; remove one from the state"
                )));
            }
        }
        Ok(Self { text, maps })
    }

    /// With `warns`, it logs what may have been misread.
    pub fn load_into(&self, maps: &[TypedMap], warns: bool) -> Result<()> {
        let (mut failure, provenance) = (String::new(), Provenance::new(&self.text, warns));
        let loaded = serde_json::Deserializer::from_str(&self.text).deserialize_map(LoadAll(
            maps,
            &mut failure,
            &provenance,
        ));
        loaded.map_err(|_| Error::invalid(failure))
    }
}

/// Adds the entries of a JSON state to the maps. After an error, those before it are in place.
pub fn load(catalogue: &dyn Catalogue, json: &[u8]) -> Result<()> {
    Parsed::new(catalogue, json).and_then(|state| state.load_into(&state.maps, true))
}

fn load_entry(
    map: &TypedMap,
    entry: &Entry<'_>,
    provenance: &Provenance<'_>,
    key: &mut [u8],
    value: &mut [u8],
) -> Result<(), String> {
    let (shape, kind) = (map.spec.shape, map.def().kind);
    let plainly =
        |error: Error| error.to_string().trim_start_matches(&format!("map `{}`: ", map.spec.name)).to_owned();
    let encode_part = |part: &str, raw: &RawValue, type_id, out: &mut [u8]| {
        let doubts = encode_json(raw.get(), map.btf_type(type_id), out)
            .map_err(|why| provenance.advise(format!("the {part} is wrong: {why}")))?;
        provenance.check(&map.spec.name, doubts)
    };
    match entry.key {
        _ if map.spec.frozen => {
            return Err("it is constant; set its variables before the load, as with `--set`".into());
        }
        Some(raw) => encode_part("key", raw, shape.key_type, key)?,
        None if key.is_empty() || map.spec.data.is_some() => key.fill(0),
        None => return Err("it has no \"key\"".into()),
    }
    let (size, cpus) = (map.def().value_size as usize, possible_cpus() as usize);
    let encode =
        |raw: &RawValue, out: &mut [u8]| encode_part("value", raw, shape.value_type, &mut out[..size]);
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
                let mut failure = String::new();
                let loaded = given
                    .entries
                    .map_or(Ok(()), |list| Load(inner, &mut failure, provenance).deserialize(list));
                loaded.map_err(|_| Error::Invalid(format!("in its map, {failure}")))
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
                let wrapped = wrapped.filter(|wrapped| wrapped.cpu == cpu);
                if wrapped.is_some() {
                    provenance.note_bpftool();
                }
                encode(wrapped.map_or(raw, |wrapped| wrapped.value), out)?;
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
