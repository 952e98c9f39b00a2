//! Every JSON key and metric that has been released. `tests/keys.txt` lists them with their types, and may only grow.

use std::collections::BTreeSet;

use serde_json::Value;
use uxdp_testkit::wire::Wire;
use uxdp_testkit::{enter_new_mounts, needs_root, packets, shell};

use crate::Workspace;
use crate::running::{Running, eventually};

const PROGRAM: &str = r#"
    struct { __uint(type, BPF_MAP_TYPE_HASH); __uint(max_entries, 4); __type(key, __u32); __type(value, __u32); } table SEC(".maps");
    struct { __uint(type, BPF_MAP_TYPE_RINGBUF); __uint(max_entries, 4096); } events SEC(".maps");
    SEC("tc") int other(void *ctx) { return 0; }
    SEC("xdp") int test(struct xdp_md *ctx) {
        __u32 key = 1, *value = bpf_map_lookup_elem(&table, &key);
        bpf_ringbuf_output(&events, &key, sizeof(key), 0);
        for (int i = 0; i < 500; i++)
            key = key * key + ctx->rx_queue_index + i;
        return value || key == 1 ? XDP_DROP : XDP_TX;
    }"#;

/// Adds a line for each leaf. A null says nothing of a key's type.
fn add_keys(path: &str, json: &Value, all: &mut BTreeSet<String>) {
    match json {
        Value::Object(fields) => {
            fields.iter().for_each(|(key, json)| add_keys(&format!("{path}.{key}"), json, all))
        }
        Value::Array(items) => items.iter().for_each(|json| add_keys(&format!("{path}[]"), json, all)),
        Value::Null => {}
        Value::Number(number) => {
            _ = all.insert(format!("{path} {}", if number.is_f64() { "number" } else { "integer" }))
        }
        other => _ = all.insert(format!("{path} {}", if other.is_string() { "string" } else { "boolean" })),
    }
    all.insert(path.into());
}

/// Adds each metric's type, and each series without its value and those of its labels.
fn add_metrics(all: &mut BTreeSet<String>) {
    let text = shell("curl --silent --fail --noproxy '*' --max-time 20 http://127.0.0.1:9464/metrics");
    for line in text.lines().filter(|line| !line.starts_with("# HELP")) {
        let series = if line.starts_with('#') { line } else { line.rsplit_once(' ').unwrap().0 };
        let series = series.split('}').next().unwrap().split('"').step_by(2).collect::<String>();
        all.insert(format!(
            "metrics {}",
            series.replace('=', "").replace('{', " by ").trim_start_matches("# TYPE ")
        ));
    }
}

#[test]
fn no_released_key_or_metric_is_gone() {
    needs_root!();
    enter_new_mounts();
    let (workspace, wire, mut all) = (Workspace::with(&[]), Wire::new(1), BTreeSet::new());
    let frame = packets::ethernet(0x88b5, &[0; 50]);
    workspace.compile("p.o", PROGRAM);
    workspace.write("in", packets::pcap(&[frame.clone(), vec![0; 5]]));
    let add = |name: &str, args: &str, all: &mut _| {
        add_keys(name, &workspace.run(&format!("{args} --json")).json(), all)
    };
    let has_run =
        || eventually(|| workspace.run("stats --json").json()["workers"][0]["jitter"]["bursts"] != 0);

    add("check", "check p.o", &mut all);
    add("compile", "compile p.o -o p.native", &mut all);
    add("run", "run p.o --pcap in", &mut all);
    add("diff", "diff p.o --pcap in", &mut all);
    add("bench", "bench p.o --pcap in --ablate", &mut all);
    add("bench", "bench --helpers --only helper/strtol", &mut all);
    add("profile", "profile p.o --pcap in --duration 500ms --paths --instructions", &mut all);
    add("doctor", "doctor --iface near", &mut all);

    let uxdp = Running::data_plane(&workspace, "p.o --metrics 127.0.0.1:9464", "--iface near");
    wire.send(&frame);
    has_run();
    add_metrics(&mut all);
    workspace.run("map update table key 1 value 2").text();
    for (name, args) in [
        ("stats", "stats"),
        ("list", "list"),
        ("top", "top --duration 100ms"),
        ("map-list", "map list"),
        ("map-lookup", "map lookup table key 1"),
        ("map-dump", "map dump"),
        ("dump", "dump -w out --duration 50ms"),
        ("replace", "replace p.o"),
        ("stop", "stop"),
    ] {
        add(name, args, &mut all);
    }
    uxdp.finish().json();

    workspace.run("exec -- ip link set dev near xdp obj p.o sec xdp").text();
    wire.send(&frame);
    has_run();
    add("exec-stats", "stats", &mut all);
    workspace.run("stop").text();

    let uxdp = Running::data_plane(
        &workspace,
        "p.o --then p.o --metrics 127.0.0.1:9464 --metrics-map table",
        "--iface near --on-exit kernel",
    );
    eventually(|| workspace.run("stats --check").status == 0);
    workspace.run("map update table key 1 value 2").text();
    add("stats", "stats", &mut all);
    add_metrics(&mut all);
    uxdp.interrupt();
    add("list", "list", &mut all);

    if let Some(path) = std::env::var_os("UXDP_WRITE_KEYS") {
        std::fs::write(path, Vec::from_iter(all.iter().map(|line| format!("{line}\n"))).concat()).unwrap();
    }
    let gone: Vec<_> =
        include_str!("../../../../tests/keys.txt").lines().filter(|line| !all.contains(*line)).collect();
    assert_eq!(gone, [""; 0]);
}
