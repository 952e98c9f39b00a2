//! Writes the maps as a state: in hex, sorted, an entry to a line.

use std::io::{self, BufWriter, Write};

use uxdp_maps::{MapKind, Storage};

use super::hex;
use crate::maps::Map;
use crate::{Error, Loaded, Result};

impl Loaded {
    /// Writes every map's entries as JSON that [`Self::load_state`] reads. It leaves out constants,
    /// events, bloom filters, and array elements that are all zero.
    pub fn dump_state(&self, writer: impl Write) -> Result<()> {
        dump(self.stateful_maps(), writer).map_err(Error::system("write the map state"))
    }

    pub(crate) fn stateful_maps(&self) -> impl Iterator<Item = Map> {
        self.maps().filter(|map| {
            !map.spec().frozen && !matches!(map.kind().storage(), Storage::Ring | Storage::Bloom)
        })
    }
}

pub(crate) fn dump(maps: impl Iterator<Item = Map>, writer: impl Write) -> io::Result<()> {
    let mut out = BufWriter::new(writer);
    out.write_all(b"{")?;
    for (index, map) in maps.enumerate() {
        write!(out, "{}\n  {}: ", if index == 0 { "" } else { "," }, quoted(map.name()))?;
        write_entries(&mut out, &map, 4)?;
    }
    out.write_all(b"\n}\n").and_then(|()| out.flush())
}

fn quoted(name: &str) -> serde_json::Value {
    name.into()
}

impl Map {
    /// The entries: an array's by index, a queue's by age, and others by their keys' bytes.
    pub(crate) fn sorted_entries(&self) -> Vec<(Vec<u8>, Vec<u8>)> {
        let mut entries = self.entries();
        if matches!(self.kind().storage(), Storage::Table | Storage::Trie) {
            entries.sort_unstable();
        }
        entries
    }
}

fn write_entries(out: &mut impl Write, map: &Map, indent: usize) -> io::Result<()> {
    let (mut entries, size) = (map.sorted_entries(), map.value_size());
    // Left out, it would come back with its initial value.
    if entries.is_empty() && map.spec().data.as_ref().is_some_and(|data| data.iter().any(|byte| *byte != 0)) {
        entries.push((vec![0; 4], vec![0; size]));
    }
    out.write_all(b"[")?;
    for (index, (key, value)) in entries.iter().enumerate() {
        write!(out, "{}\n{:indent$}{{", if index == 0 { "" } else { "," }, "")?;
        if !key.is_empty() {
            write!(out, "\"key\": \"{}\", ", hex(key))?;
        }
        if let Some(inner) = map.kind().holds_maps().then(|| map.inner(key)).flatten() {
            let name =
                if inner.is_inner { String::new() } else { format!("\"name\": {}, ", quoted(inner.name())) };
            write!(out, "\"map\": {{{name}\"max_entries\": {}, \"entries\": ", inner.max_entries())?;
            // Loading a named queue's values twice would push them twice.
            if inner.is_inner || inner.key_size() > 0 {
                write_entries(out, &inner, indent + 2)
            } else {
                out.write_all(b"[]")
            }?;
            out.write_all(b"}")?;
        } else if map.kind() == MapKind::ProgArray {
            write!(out, "\"program\": {}", quoted(map.program_name(value)))?;
        } else if map.kind().is_per_cpu() {
            let each: Vec<_> =
                value.chunks(size.next_multiple_of(8)).map(|value| hex(&value[..size])).collect();
            write!(out, "\"values\": [\"{}\"]", each.join("\", \""))?;
        } else {
            write!(out, "\"value\": \"{}\"", hex(value))?;
            if let Some(name) =
                map.kind().holds_destinations().then(|| map.destination_program(key)).flatten()
            {
                write!(out, ", \"program\": {}", quoted(&name))?;
            }
        }
        out.write_all(b"}")?;
    }
    if entries.is_empty() { out.write_all(b"]") } else { write!(out, "\n{:1$}]", "", indent - 2) }
}
