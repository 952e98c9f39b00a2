//! Map state files.

use std::collections::BTreeSet;

use uxdp::Loaded;
use uxdp_testkit::hex;

use crate::checked;

const SOURCE: &str = "#include \"typed.c\"";

fn entries(loaded: &Loaded, map: &str) -> Vec<(String, String)> {
    loaded.map(map).unwrap().entries().into_iter().map(|(key, value)| (hex(key), hex(value))).collect()
}

#[test]
fn every_spelling_of_an_entry_gives_the_same_bytes() {
    let loaded = checked(SOURCE);
    let keys = [
        r#""c0000207""#,
        r#""C0000207""#,
        r#""0xC0000207""#,
        r#"" c0 00 02 07 ""#,
        r#""0xc0 0x0 0x2 0x7""#,
        r#"["0xc0", "0x00", "0x02", "0x07"]"#,
        "[192, 0, 2, 7]",
        r#""192.0.2.7""#,
        "3221225991",
    ];
    for (value, key) in (0u32..).zip(keys) {
        let text = format!("\u{feff}{{\r\n\"plain\": [{{\"key\": {key},\r\n \"value\": {value}}}]\r\n}}\r\n");
        let utf16: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
        for bytes in [text.as_bytes(), &utf16] {
            loaded.load_state(bytes).unwrap();
            assert_eq!(entries(&loaded, "plain"), [("c0000207".into(), hex(value.to_le_bytes()))], "{key}");
        }
    }
}

#[test]
fn a_replacement_removes_what_the_state_lacks_unless_that_is_malformed() {
    let loaded = checked(SOURCE);
    let keys = |map| BTreeSet::from_iter(entries(&loaded, map).into_iter().map(|(key, _)| key));
    loaded.load_state(r#"{"plain": [{"key": 1, "value": 1}, {"key": 2, "value": 2}], "steps": [{"key": 1, "program": "test"}],
        "routes": [{"key": "10.0.0.0/8", "value": 1}, {"key": "10.1.0.0/16", "value": 1}]}"#).unwrap();
    assert!(loaded.replace_state(r#"{"steps": [], "plain": [{"key": 3, "value": 3}, {"key": 4}]}"#).is_err());
    assert_eq!((keys("plain").len(), keys("steps").len()), (2, 1));

    loaded.replace_state(r#"{"plain": [{"key": 2, "value": 5}], "routes": [{"key": "080000000a010203", "value": 1}], "plain": [{"key": 3, "value": 3}]}"#).unwrap();
    assert_eq!(
        (keys("plain"), keys("routes").len(), keys("steps").len()),
        (["00000002".into(), "00000003".into()].into(), 1, 1)
    );

    let capacity = loaded.map("plain").unwrap().max_entries();
    let full = |first: u32, count: u32| {
        serde_json::json!({"steps": [], "plain": Vec::from_iter((first..first + count).map(|key| serde_json::json!({"key": key, "value": 0})))}).to_string()
    };
    assert!(loaded.replace_state(full(100, capacity + 1)).is_err());
    loaded.replace_state(full(100, capacity)).unwrap();
    assert_eq!((keys("plain").len(), keys("steps").len()), (capacity as usize, 0));
}

#[test]
fn typed_entries_load_and_a_dump_loads_again() {
    let state = r#"{
        "services": [{"key": {"addr": "203.0.113.1", "port": 80, "mac": "02:00:00:00:00:0A", "v6": "2001:db8::1"},
                      "value": {"weight": -2, "flag": true, "level": 3, "mode": "ON", "name": "ab", "list": [1, "0x102"]}}],
        "counters": [{"key": 8, "value": 258}],
        "routes": [{"key": "10.0.0.0/8", "value": 1}],
        "steps": [{"key": 1, "program": "test"}],
        "stack": [{"value": 1}, {"value": 2}],
        "outer": [{"key": 1, "map": {"max_entries": 50, "entries": [{"key": 1, "value": 2}]}}, {"key": 2, "map": {"name": "plain"}}],
        ".data": [{"key": 0, "value": {"initial": 0}}]
    }"#;
    let (first, second) = (checked(SOURCE), checked(SOURCE));
    first.load_state(state).unwrap();
    let service = (
        "cb007101005002000000000a20010db8000000000000000000000001".into(),
        "feff0700010000006162000001000201".into(),
    );
    assert_eq!(entries(&first, "services"), [service]);
    assert_eq!(entries(&first, "routes"), [("080000000a000000".into(), "01".into())]);
    assert!(
        first.per_cpu_array::<u16>("counters").unwrap().get(8).unwrap().iter().all(|value| *value == 258)
    );

    let dump = |loaded: &Loaded| {
        let mut json = Vec::new();
        loaded.dump_state(&mut json).map(|()| String::from_utf8(json).unwrap()).unwrap()
    };
    second.load_state(dump(&first)).unwrap();
    assert_eq!(dump(&second), dump(&first));
    assert_eq!(
        (second.global::<u32>("initial").unwrap(), second.queue::<u8>("stack").unwrap().pop().unwrap()),
        (0, Some(2))
    );
    assert_eq!(second.map("outer").unwrap().inner(&[1]).unwrap().max_entries(), 50);
}

#[test]
fn a_mistake_is_named_with_its_place() {
    let loaded = checked(SOURCE);
    let cases = [
        (r#"{"plane": []}"#, "services, plain, counters"),
        (
            r#"{"plain": [{"key": "01020304", "value": "0102"}]}"#,
            r#"entry 1 (key "01020304"): the value is wrong: it has 2 bytes, but must have 4"#,
        ),
        (r#"{"plain": [{"key": "0102030", "value": 1}]}"#, "two digits for each of 4 bytes"),
        (r#"{"plain": [{"key": "::1", "value": 1}]}"#, "16 bytes, but must have 4"),
        (r#"{"plain": [{"key": 1, "value": -1}]}"#, "between 0 and 4294967295"),
        (r#"{"plain": [{"key": 1, "vaule": 1}]}"#, "unknown field `vaule`"),
        (
            r#"{"plain": [{"key": 1, "value": 1}, {"key": 2, "value": 1}, {"key": 3, "value": 1}]}"#,
            "entry 3 (key 3): the map is full",
        ),
        (r#"{"services": [{"key": {"adr": 1}, "value": {}}]}"#, "only: addr, port, mac, v6, v4"),
        (r#"{"services": [{"key": {}, "value": {"mode": "on"}}]}"#, "none of OFF, ON"),
        (r#"{"counters": [{"key": 9, "value": 1}]}"#, "beyond its end"),
        (r#"{"counters": [{"key": 0, "values": []}]}"#, "possible CPUs"),
        (r#"{".rodata": [{"key": 0, "value": "01000000"}]}"#, "--set"),
        (r#"{"plain": [{"key": 1"#, "line 1"),
        ("[]", "wrap it"),
        (
            r#"{"services": [{"key": {}, "value": {"name": "frontend"}}]}"#,
            "it has 8 bytes, and may have at most 4",
        ),
        (r#"{"routes": [{"key": "192.0.2.1/33", "value": 1}]}"#, "the prefix length is 33"),
        (r#"{"routes": [{"key": "2001:db8::/32", "value": 1}]}"#, "is an IPv6 prefix"),
    ];
    for (state, expected) in cases {
        let error = loaded.load_state(state).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
    assert!(
        loaded
            .load_state(format!(
                r#"{{"plain": [{{"key": {}1{}, "value": 1}}]}}"#,
                "[".repeat(100_000),
                "]".repeat(100_000)
            ))
            .is_err()
    );
}
