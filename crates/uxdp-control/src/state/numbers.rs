//! The numbers in a map, for metrics.

use indexmap::IndexMap;
use serde_json::Value;

use super::TypedMap;

/// Adds each number in `json` to the sum for its path, such as `rx.bytes` or `buckets.3`.
fn add_up(json: &Value, path: &str, sums: &mut IndexMap<String, f64>) {
    let mut descend = |name: &dyn std::fmt::Display, json| {
        add_up(json, format!("{path}.{name}").trim_start_matches('.'), sums)
    };
    match json {
        Value::Object(fields) => fields.iter().for_each(|(name, json)| descend(name, json)),
        Value::Array(items) => items.iter().enumerate().for_each(|(index, json)| descend(&index, json)),
        Value::Number(number) => *sums.entry(path.into()).or_default() += number.as_f64().unwrap_or(0.0),
        _ => {}
    }
}

/// A value that has no type, as one number or as 64-bit counters.
fn untyped(bytes: &[u8]) -> Value {
    let number =
        |bytes: &[u8]| Value::from(bytes.iter().rev().fold(0, |value, byte| value << 8 | u64::from(*byte)));
    if bytes.len() <= 8 { number(bytes) } else { bytes.chunks(8).map(number).collect() }
}

impl TypedMap {
    /// Each key, field and number, summed over the CPUs, unless there are more than `most` or the map cannot be read.
    pub(crate) fn numbers(&self, most: usize) -> Option<Vec<(String, String, f64)>> {
        let (size, mut all) = (self.def().value_size as usize, Vec::new());
        let visit = &mut |key: &[u8], value: &[u8]| {
            if all.len() > most {
                return;
            }
            let (entry, mut sums) = (self.entry_json(key, value, true), IndexMap::new());
            let values = match (self.btf_type(self.spec.shape.value_type), entry["values"].as_array()) {
                (None, _) => {
                    value.chunks(size.next_multiple_of(8)).map(|value| untyped(&value[..size])).collect()
                }
                (_, Some(each)) => each.clone(),
                (_, None) => vec![entry["value"].clone()],
            };
            values.iter().for_each(|value| add_up(value, "", &mut sums));
            let key = entry["key"].as_str().map_or_else(|| entry["key"].to_string(), str::to_owned);
            all.extend(sums.into_iter().map(|(field, sum)| (key.clone(), field, sum)));
        };
        self.store.entries(visit).ok().filter(|()| all.len() <= most).map(|()| all)
    }
}
