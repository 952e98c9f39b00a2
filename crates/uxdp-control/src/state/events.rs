//! A map's events as lines of JSON.

use std::io::{self, Write};
use std::sync::Arc;

use serde_json::json;
use uxdp_core::Result;
use uxdp_core::btf::Btf;

use super::{Catalogue, decode_as, hex, named_type};

/// A reader of a ring buffer or a perf event array.
pub trait EventSource: Send {
    /// The CPU and the bytes of the oldest event that waits.
    fn next_event(&mut self) -> Option<(u32, Vec<u8>)>;
    /// How many events have found the buffer full.
    fn lost_events(&self) -> u64;
}

/// Writes one map's events.
pub struct EventLines {
    source: Box<dyn EventSource>,
    /// Its name, quoted.
    map: String,
    btf: Option<Arc<Btf>>,
    type_name: Option<String>,
    lost: u64,
}

impl EventLines {
    /// With `type_name`, events are decoded by that BTF type.
    pub fn new(maps: &dyn Catalogue, name: &str, type_name: Option<&str>) -> Result<Self> {
        let map = maps.find(name)?;
        type_name.map(|name| named_type(map.btf.as_deref(), name)).transpose()?;
        let (source, type_name) = (map.owner()?.events()?, type_name.map(Into::into));
        Ok(Self { source, map: json!(name).to_string(), btf: map.btf, type_name, lost: 0 })
    }

    /// Writes the events that wait, then how many more were lost, if any. Returns how many waited.
    pub fn write(&mut self, out: &mut impl Write) -> io::Result<usize> {
        let (map, mut count) = (&self.map, 0);
        let ty = std::cell::LazyCell::new(|| named_type(self.btf.as_deref(), self.type_name.as_ref()?).ok());
        for (cpu, data) in std::iter::from_fn(|| self.source.next_event()).take(1 << 20) {
            match *ty {
                Some(ty) => writeln!(out, r#"{{"map":{map},"cpu":{cpu},"event":{}}}"#, decode_as(ty, &data)),
                None => writeln!(out, r#"{{"map":{map},"cpu":{cpu},"data":"{}"}}"#, hex(&data)),
            }?;
            count += 1;
        }
        let known = std::mem::replace(&mut self.lost, self.source.lost_events());
        if self.lost > known {
            writeln!(out, r#"{{"map":{map},"lost":{}}}"#, self.lost - known)?;
        }
        Ok(count)
    }
}
