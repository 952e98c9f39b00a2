//! Writes the maps as a state: in hex, sorted, an entry to a line.

use std::io::{self, BufWriter, Write};

use uxdp_maps::{MapKind, MapStore, Storage};

use super::{Held, TypedMap, hex};

/// Writes JSON that [`load`](super::load()) reads.
pub fn dump(maps: &[TypedMap], writer: impl Write) -> io::Result<()> {
    let mut out = BufWriter::new(writer);
    out.write_all(b"{")?;
    for (index, map) in maps.iter().enumerate() {
        write!(out, "{}\n  {}: ", if index == 0 { "" } else { "," }, quoted(&map.spec.name))?;
        write_entries(&mut out, map, 4)?;
    }
    out.write_all(b"\n}\n").and_then(|()| out.flush())
}

fn quoted(name: &str) -> serde_json::Value {
    name.into()
}

/// The entries: an array's by index, a queue's by age, and others by their keys' bytes. It may empty a kernel's queue if `consumes`.
pub fn sorted_entries(store: &dyn MapStore, consumes: bool) -> io::Result<Vec<(Vec<u8>, Vec<u8>)>> {
    let mut entries = Vec::new();
    let visit = &mut |key: &[u8], value: &[u8]| entries.push((key.to_vec(), value.to_vec()));
    if consumes { store.export(visit) } else { store.entries(visit) }?;
    if matches!(store.def().kind.storage(), Storage::Table | Storage::Trie) {
        entries.sort_unstable();
    }
    Ok(entries)
}

fn write_entries(out: &mut impl Write, map: &TypedMap, indent: usize) -> io::Result<()> {
    let (mut entries, kind, size) =
        (sorted_entries(&*map.store, false)?, map.def().kind, map.def().value_size as usize);
    // Left out, it would come back with its initial value.
    if entries.is_empty() && map.spec.data.as_ref().is_some_and(|data| data.iter().any(|byte| *byte != 0)) {
        entries.push((vec![0; 4], vec![0; size]));
    }
    out.write_all(b"[")?;
    for (index, (key, value)) in entries.iter().enumerate() {
        write!(out, "{}\n{:indent$}{{", if index == 0 { "" } else { "," }, "")?;
        if !key.is_empty() {
            write!(out, "\"key\": \"{}\", ", hex(key))?;
        }
        match map.held(key, value) {
            Some(Held::Inner(inner)) => write_inner(out, "", &inner, true, indent)?,
            // Loading a named queue's values twice would push them twice.
            Some(Held::Named(inner)) => {
                let name = format!("\"name\": {}, ", quoted(&inner.spec.name));
                write_inner(out, &name, &inner, inner.def().key_size > 0, indent)?;
            }
            Some(Held::Program(name)) if kind == MapKind::ProgArray => {
                write!(out, "\"program\": {}", quoted(&name))?
            }
            Some(Held::Program(name)) => {
                write!(out, "\"value\": \"{}\", \"program\": {}", hex(value), quoted(&name))?
            }
            None if kind.is_per_cpu() => {
                let each: Vec<_> =
                    value.chunks(size.next_multiple_of(8)).map(|value| hex(&value[..size])).collect();
                write!(out, "\"values\": [\"{}\"]", each.join("\", \""))?;
            }
            None => write!(out, "\"value\": \"{}\"", hex(value))?,
        }
        out.write_all(b"}")?;
    }
    if entries.is_empty() { out.write_all(b"]") } else { write!(out, "\n{:1$}]", "", indent - 2) }
}

fn write_inner(
    out: &mut impl Write,
    name: &str,
    inner: &TypedMap,
    with_entries: bool,
    indent: usize,
) -> io::Result<()> {
    write!(out, "\"map\": {{{name}\"max_entries\": {}, \"entries\": ", inner.def().max_entries)?;
    if with_entries { write_entries(out, inner, indent + 2) } else { out.write_all(b"[]") }?;
    out.write_all(b"}")
}
