use std::io::{self, Write};

use serde_json::json;

use crate::maps::Events;
use crate::{Loaded, Result};

/// One map's events as lines of JSON.
pub struct EventLines {
    loaded: Loaded,
    events: Events,
    map: String,
    type_name: Option<String>,
    lost: u64,
}

impl EventLines {
    /// With `type_name`, events are decoded by that BTF type.
    pub fn new(loaded: &Loaded, map: &str, type_name: Option<&str>) -> Result<Self> {
        type_name.map(|name| loaded.decode(name, &[])).transpose()?;
        Ok(Self {
            loaded: loaded.clone(),
            events: loaded.map(map)?.events()?,
            map: json!(map).to_string(),
            type_name: type_name.map(Into::into),
            lost: 0,
        })
    }

    /// Writes the events that wait, then how many more were lost, if any. Returns how many waited.
    pub fn write(&mut self, out: &mut impl Write) -> io::Result<usize> {
        let mut count = 0;
        for event in self.events.by_ref().take(1 << 20) {
            match self.type_name.as_ref().and_then(|name| self.loaded.decode(name, &event.data).ok()) {
                Some(decoded) => {
                    writeln!(out, r#"{{"map":{},"cpu":{},"event":{decoded}}}"#, self.map, event.cpu)
                }
                None => writeln!(
                    out,
                    r#"{{"map":{},"cpu":{},"data":"{}"}}"#,
                    self.map,
                    event.cpu,
                    crate::state::hex(&event.data)
                ),
            }?;
            count += 1;
        }
        let known = std::mem::replace(&mut self.lost, self.events.lost());
        if self.lost > known {
            writeln!(out, r#"{{"map":{},"lost":{}}}"#, self.map, self.lost - known)?;
        }
        Ok(count)
    }
}
