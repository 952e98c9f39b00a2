//! The commands of `uxdp map`, in bpftool's words or typed by BTF.

use std::collections::HashMap;
use std::io::Write;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use uxdp_core::btf::TypeId;
use uxdp_core::{Error, Plain, Result};
use uxdp_maps::{Errno, Storage, flags};

use super::encode::encode_words;
use super::{Catalogue, Held, TypedMap, hex, sorted_entries};

/// `words` are those after the map's name.
#[derive(Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum MapCommand {
    Dump {
        map: Option<String>,
        json: bool,
    },
    Lookup {
        map: String,
        words: Vec<String>,
        json: bool,
    },
    Update {
        map: String,
        words: Vec<String>,
    },
    Delete {
        map: String,
        words: Vec<String>,
    },
    Load,
    /// A load that also removes the entries which the state lacks.
    Replace,
}

/// The words that follow each keyword.
struct Clauses<'a>(HashMap<&'a str, &'a [String]>);

impl<'a> Clauses<'a> {
    fn parse(words: &'a [String], keywords: &[&str], example: &str) -> Result<Self> {
        let mut clauses = HashMap::new();
        for clause in words.chunk_by(|_, next| !keywords.contains(&next.as_str())) {
            if !keywords.contains(&clause[0].as_str())
                || clauses.insert(clause[0].as_str(), &clause[1..]).is_some()
            {
                return Err(Error::invalid(format!(
                    "`{}` is out of place; write, for example, `{example}`",
                    clause[0]
                )));
            }
        }
        Ok(Self(clauses))
    }

    fn bytes(&self, map: &TypedMap, keyword: &str, ty: TypeId, size: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; size];
        match self.0.get(keyword) {
            None if keyword == "key" && (size == 0 || map.spec.data.is_some()) => Ok(()),
            None | Some([]) => Err(format!("missing; give it after `{keyword}`")),
            Some(words) => {
                encode_words(words, map.btf_type(ty), &mut bytes).map_err(|why| format!("wrong: {why}"))
            }
        }
        .map_err(|why| Error::invalid(format!("map `{}`: the {keyword} is {why}", map.spec.name)))?;
        Ok(bytes)
    }

    fn key(&self, map: &TypedMap) -> Result<Vec<u8>> {
        self.bytes(map, "key", map.spec.shape.key_type, map.def().key_size as usize)
    }
}

fn update(maps: &dyn Catalogue, map: &TypedMap, words: &[String]) -> Result<()> {
    let (flags, words) = match words.split_last().map(|(last, rest)| (last.as_str(), rest)) {
        Some(("any", rest)) => (flags::ANY, rest),
        Some(("exist", rest)) => (flags::EXIST, rest),
        Some(("noexist", rest)) => (flags::NOEXIST, rest),
        _ => (flags::ANY, words),
    };
    if !map.def().kind.is_fd_map() {
        let clauses = Clauses::parse(words, &["key", "value"], "key hex 01 00 00 00 value 7")?;
        let (key, mut value) = (
            clauses.key(map)?,
            clauses.bytes(map, "value", map.spec.shape.value_type, map.def().value_size as usize)?,
        );
        if map.def().kind.is_per_cpu() {
            value.resize(value.len().next_multiple_of(8), 0);
            value = value.repeat(map.def().value_len() / value.len());
        }
        let has_lock = map.def().lock_offset != uxdp_maps::MapDef::ABSENT;
        return map.write(&key, Some(&value), if has_lock { flags | flags::LOCK } else { flags });
    }
    let clauses = Clauses::parse(
        words,
        &["key", "value", "device", "program", "map"],
        "key 0 device eth1 program egress",
    )?;
    let key = clauses.key(map)?;
    match (flags, map.get(&key).ok()) {
        (flags::EXIST, None) => return Err(map.failed(Errno::NOENT)),
        (flags::NOEXIST, Some(_)) => return Err(map.failed(Errno::EXIST)),
        _ => {}
    }
    let mut entry = json!({ "key": hex(&key) });
    for (keyword, words) in
        clauses.0.iter().filter(|(keyword, words)| **keyword != "key" && !words.is_empty())
    {
        entry[keyword] = match (*keyword, words.join(" ")) {
            ("value", number) if let Ok(number) = number.parse::<u32>() => number.into(),
            ("value", _) => {
                hex(&clauses.bytes(map, "value", map.spec.shape.value_type, map.def().value_size as usize)?)
                    .into()
            }
            ("map", name) => json!({ "name": name }),
            (_, name) => name.into(),
        };
    }
    super::load(maps, json!({ &map.spec.name: [entry] }).to_string().as_bytes())
}

/// An entry for people: a line, then those of any inner map.
fn show(map: &TypedMap, key: &[u8], value: &[u8], indent: usize, out: &mut dyn Write) -> std::io::Result<()> {
    let Value::Object(fields) = map.entry_json(key, value, true) else { return Ok(()) };
    let plain = |json: &Value| json.as_str().map_or_else(|| json.to_string(), str::to_owned);
    let parts: Vec<_> = fields.iter().map(|(name, json)| format!("{name}: {}", plain(json))).collect();
    writeln!(out, "{:indent$}{}", "", Plain(parts.join("  ")))?;
    if let Some(Held::Inner(inner)) = map.held(key, value) {
        show_all(&inner, indent + 2, out)
    } else {
        Ok(())
    }
}

fn show_all(map: &TypedMap, indent: usize, out: &mut dyn Write) -> std::io::Result<()> {
    sorted_entries(&*map.store, false)?.iter().try_for_each(|(key, value)| show(map, key, value, indent, out))
}

impl MapCommand {
    /// The names of the maps that it needs, unless that is all of them.
    pub(crate) fn maps(&self, state: &[u8]) -> Option<Vec<String>> {
        match self {
            Self::Dump { map, .. } => Some(vec![map.clone()?]),
            Self::Lookup { map, .. } | Self::Update { map, .. } | Self::Delete { map, .. } => {
                Some(vec![map.clone()])
            }
            Self::Load | Self::Replace => super::load::names(state),
        }
    }

    /// Runs it, with the `state` that a load takes.
    pub fn run(&self, maps: &dyn Catalogue, state: &[u8], out: &mut dyn Write) -> Result<()> {
        let key = |map: &TypedMap, words| Clauses::parse(words, &["key"], "key hex 01 00 00 00")?.key(map);
        match self {
            Self::Dump { map: None, json: true } => super::dump(&maps.stateful(), out),
            Self::Dump { map: None, json: false } => maps.stateful().iter().try_for_each(|map| {
                writeln!(out, "{}:", Plain(&map.spec.name)).and_then(|()| show_all(map, 2, out))
            }),
            Self::Dump { map: Some(name), json } => match maps.find(name)? {
                map if map.def().kind.storage() == Storage::Ring => {
                    return Err(Error::invalid(format!(
                        "map `{name}` has events, not entries; read them with `uxdp map events {name}`"
                    )));
                }
                map if *json => super::dump(&[map], out),
                map => show_all(&map, 0, out),
            },
            Self::Lookup { map, words, json } => {
                let map = maps.find(map)?;
                let key = key(&map, words)?;
                let value = map.get(&key).map_err(|errno| map.failed(errno))?;
                let mut entry = map.entry_json(&key, &value, false);
                entry["formatted"] = map.entry_json(&key, &value, true);
                if *json { writeln!(out, "{entry}") } else { show(&map, &key, &value, 0, out) }
            }
            Self::Update { map, words } => return update(maps, &maps.find(map)?, words),
            Self::Delete { map, words } => {
                let map = maps.find(map)?;
                if map.def().kind.storage() == Storage::Array && !map.def().kind.is_fd_map() {
                    return Err(Error::invalid(format!(
                        "map `{}` is an array, whose elements cannot be deleted; update one to zeros",
                        map.spec.name
                    )));
                }
                return map.write(&key(&map, words)?, None, 0);
            }
            Self::Load => return super::load(maps, state),
            Self::Replace => return super::replace(maps, state),
        }
        .map_err(Error::system("write the output"))
    }
}
