//! State that comes from bpftool, or from objects that it has linked.

use serde_json::json;
use uxdp_testkit::packets::{mixed, pcap};
use uxdp_testkit::{enter_new_mounts, needs_root, shell};

use crate::Workspace;
use crate::running::{Running, eventually};

fn map(name: &str, kind: &str, key: &str, flags: &str) -> String {
    format!(
        "struct {{ __uint(type, BPF_MAP_TYPE_{kind}); __uint(max_entries, 1); __uint(map_flags, {flags});
            __type(key, {key}); __type(value, __u32); }} {name} SEC(\".maps\");"
    )
}

#[test]
fn bpftools_dumps_load_rightly_or_not_in_silence() {
    needs_root!();
    enter_new_mounts();
    let workspace = Workspace::with(&[]);
    let maps = [
        ("hosts", "__be32"),
        ("ports", "__be16"),
        ("ids", "__u32"),
        ("cookies", "__u64"),
        ("unions", "union { __u8 bytes[2]; __be16 word; }"),
    ]
    .map(|(name, key)| map(name, "HASH", key, "0"));
    workspace.compile("p.o", &(maps.concat() + "SEC(\"xdp\") int p(void *ctx) { return XDP_DROP; }"));
    workspace.write("in", pcap(&mixed(1, 1)));
    shell(&format!(
        "bpftool prog load {} /sys/fs/bpf/p pinmaps /sys/fs/bpf",
        workspace.path("p.o").display()
    ));
    let load = |state: &str| {
        workspace.write("state", state);
        workspace.run("run p.o --engine checked --pcap in --maps state --dump-maps out")
    };
    for (name, key) in [("hosts", "c0 00 02 01"), ("ports", "00 50"), ("ids", "01 02 03 04")] {
        shell(&format!("bpftool map update pinned /sys/fs/bpf/{name} key hex {key} value 1 0 0 0"));
        let dump = |flag| {
            format!(
                "{{\"{name}\": {}}}",
                shell(&format!("bpftool {flag} map dump pinned /sys/fs/bpf/{name}"))
            )
        };
        for flag in ["-j", "-p", ""] {
            let outcome = load(&dump(flag));
            if flag.is_empty() && name != "ids" {
                outcome.fails(1, "bpftool -j map dump");
                load(&dump(flag).replace('\n', "\r\n")).fails(1, "bpftool -j map dump");
            } else {
                assert!(
                    outcome.stderr.is_empty() && workspace.read("out").contains(&key.replace(' ', "")),
                    "{}",
                    outcome.stderr
                );
            }
        }
    }
    for (state, status, message) in [
        (r#"{"hosts": [{"key": 16908480, "value": 1}]}"#, 0, "bpftool -j map dump"),
        (r#"{"ports": [{"key": 20480, "value": 1}]}"#, 0, "bpftool -j map dump"),
        (r#"{"unions": [{"key": {"bytes": [192, 0], "word": 192}, "value": 1}]}"#, 1, "bytes swapped"),
        (r#"{"cookies": [{"key": 1735880461161534000, "value": 1}]}"#, 0, "looks rounded"),
        ("{\"ids\": key: 01 02 03 04  value: 01 00 00 00}", 1, "bpftool -j map dump"),
    ] {
        load(state).fails(status, message);
    }
    assert!(
        load(r#"{"ports": [{"key": 80, "value": 1}]}"#).stderr.is_empty()
            && workspace.read("out").contains("\"0050\"")
    );
}

#[test]
fn access_flags_keep_no_state_from_loading_or_being_compared() {
    needs_root!();
    let workspace = Workspace::with(&[]);
    workspace.write("in", pcap(&mixed(3, 1)));
    for flags in ["BPF_F_RDONLY", "BPF_F_WRONLY"] {
        let program = "SEC(\"xdp\") int p(void *ctx) { __u32 k = 0, *v = bpf_map_lookup_elem(&m, &k); if (v) ++*v; return XDP_PASS; }";
        workspace.compile("p.o", &(map("m", "ARRAY", "__u32", flags) + program));
        workspace.run("run p.o --pcap in --dump-maps state").text();
        workspace.run("run p.o --pcap in --maps state --dump-maps state").text();
        assert!(workspace.read("state").contains("06000000"));
        assert_eq!(workspace.run("diff p.o --pcap in --maps state --json").json()["outcome"], "same");
    }
}

#[test]
fn statics_of_one_name_stay_apart() {
    let workspace = Workspace::with(&[]);
    let other =
        "static volatile __u32 hits = 900; __attribute__((noinline)) int other(void) { return hits; }";
    let entry = "static volatile __u32 hits = 7; int other(void); SEC(\"xdp\") int entry(void *ctx) { return hits + other() ? 2 : 1; }";
    for (name, source) in [("a.o", entry), ("b.o", other), ("c.o", "volatile __u64 more = 1;")] {
        let source = format!("#include <linux/bpf.h>\n#include <bpf/bpf_helpers.h>\n{source}");
        workspace.write(name, uxdp_testkit::clang::compile(&source, &[]));
    }
    shell(&format!(
        "cd {}; bpftool gen object old.o a.o b.o; bpftool gen object new.o c.o a.o b.o",
        workspace.path("").display()
    ));
    workspace.write("in", pcap(&mixed(1, 1)));
    let run = "run old.o --engine checked --pcap in --repeat 10000000000 --duration 5m --set hits=8";
    let _instance = Running::spawn(&mut workspace.command(run));
    eventually(|| workspace.run("stats").status == 0);
    let values = || workspace.run("map lookup .data key 0 --json").json()["formatted"]["value"].clone();
    assert_eq!(values(), json!({"hits": 8, "hits#2": 900}));
    workspace.run(r#"map update .data key 0 value {"hits":5,"hits#2":6}"#).text();
    workspace.run("replace new.o").text();
    assert_eq!(values(), json!({"more": 1, "hits": 5, "hits#2": 6}));
}
