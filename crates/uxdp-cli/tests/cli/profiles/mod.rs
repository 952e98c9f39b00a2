//! `uxdp profile`, `top`, and the files for `perf`. They test where samples fall, never how fast anything is.

mod paths;
mod samples;
mod watching;

use serde_json::Value;
use uxdp_testkit::{clang, packets};

use crate::Workspace;

const SOURCES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/profiled");

/// With `NAME.o` from `tests/profiled`, and a capture `in` of frames that have these bytes after their header.
fn workspace(name: &str, flags: &[&str], frames: &[[u8; 2]]) -> Workspace {
    let workspace = Workspace::with(&[]);
    workspace.write(
        &format!("{name}.o"),
        clang::compile_with_ir(&format!("#include \"{SOURCES}/{name}.c\""), flags),
    );
    workspace.write("in", packets::pcap(&Vec::from_iter(frames.iter().copied().map(frame))));
    workspace
}

fn frame(bytes: [u8; 2]) -> Vec<u8> {
    packets::ethernet(0x88b5, &bytes.repeat(25))
}

/// The number of the line that ends with this comment.
fn marked(name: &str, mark: &str) -> usize {
    let source = std::fs::read_to_string(format!("{SOURCES}/{name}.c")).unwrap();
    source.lines().position(|line| line.ends_with(&format!("/* {mark} */"))).unwrap() + 1
}

fn items(json: &Value) -> impl Iterator<Item = &Value> {
    json.as_array().unwrap_or_else(|| panic!("not a list: {json}")).iter()
}

#[track_caller]
fn find<'a>(list: &'a Value, key: &str, wanted: impl Into<Value>) -> &'a Value {
    let wanted = wanted.into();
    items(list).find(|item| item[key] == wanted).unwrap_or_else(|| panic!("no {key} is {wanted} in {list}"))
}

fn number(json: &Value) -> f64 {
    json.as_f64().unwrap_or_else(|| panic!("not a number: {json}"))
}
