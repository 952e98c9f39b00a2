//! Reaching a running instance: its counts, its maps and its program.

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use serde_json::{Value, json};
use uxdp_testkit::wire::{Namespace, Wire};
use uxdp_testkit::{hex, needs_root, packets, shell};

use crate::live::numbered;
use crate::running::{MODES, Running, count, eventually};
use crate::{Workspace, scaled};

/// An instance that needs no device, and is always busy.
pub fn on_memory(workspace: &Workspace, args: &str) -> Running {
    workspace.write("in.pcap", packets::pcap(&[packets::ipv4([192, 0, 2, 7], [192, 0, 2, 1], 17, &[0; 30])]));
    let running = Running::spawn(
        &mut workspace
            .command(&format!("run {args} --pcap in.pcap --repeat 1000000000000 --duration 10m --json")),
    );
    eventually(|| {
        workspace.run("list --json").json()["instances"]
            .as_array()
            .unwrap()
            .iter()
            .any(|instance| instance["pid"] == running.id())
    });
    running
}

#[test]
fn maps_are_read_and_written_from_a_second_process() {
    let workspace = Workspace::with(&["firewall"]);
    workspace.run("stats").fails(1, "no instance is running");
    let uxdp = on_memory(&workspace, "firewall.o --engine checked --name wall");
    let map = |args: &str| workspace.run(&format!("map {args}"));
    map("update blocked key 192.0.2.7 value 0").text();
    eventually(|| {
        count(&map("lookup name blocked key hex c0 00 02 07 --json").json()["formatted"]["value"]) > 0
    });
    map("update blocked key 192 0 2 0x08 value hex 1 2 0 0 0 0 0 0").text();
    map("update blocked key c0000208 value 5 noexist").fails(1, "exists");
    map("delete blocked key 192.0.2.7").text();
    map("delete blocked key 192.0.2.7").fails(1, "no such entry");
    map("lookup blocked key hex 01").fails(1, "has 1 bytes, but must have 4");
    map("lookup blocke key 1").fails(1, "blocked");
    map("update blocked 192.0.2.7 1").fails(1, "out of place");
    map("update .rodata key 0 value hex 01").fails(1, "frozen");
    assert_eq!(map("dump blocked").text(), "key: 192.0.2.8  value: 513\n");
    assert_eq!(
        map("dump blocked --json").json(),
        json!({"blocked": [{"key": "c0000208", "value": "0102000000000000"}]})
    );

    map(r#"update closed key {"port":22,"protocol":6} value 3"#).text();
    assert!(map("dump closed").text().starts_with(r#"key: {"port":22,"protocol":6}  values: [3"#));
    let all = map("dump --json").text();
    map("delete blocked key 192.0.2.8").text();
    workspace.pipe("map load -", all.as_bytes()).text();
    assert_eq!(map("dump --json").text(), all);
    let maps = map("list --json").json()["maps"].take();
    assert!(maps.as_array().unwrap().iter().any(|map| map["name"] == "blocked" && map["entries"] == 1));

    let other = on_memory(&workspace, "firewall.o --engine checked --name other");
    workspace.run("run firewall.o --engine checked --pcap in.pcap --name other").fails(1, "is running");
    workspace.run("stats").fails(1, "other, wall");
    assert!(workspace.run("stats --name wall").text().contains("POLLING"));
    drop(other);
    assert!(workspace.run("list").text().lines().skip(1).map(|line| &line[..4]).eq(["wall"]));
    workspace.run("stop").text();
    assert!(count(&uxdp.finish().json()["actions"]["drop"]) > 0);
    assert_eq!(workspace.run("list --json").json(), json!({"instances": []}));
}

#[test]
fn only_the_owner_and_root_reach_an_instance() {
    needs_root!();
    let workspace = Workspace::with(&["firewall"]);
    // A private /tmp and /run, in which the default folders can be used.
    let script = r#"cp "$0" uxdp; exec 3<uxdp 4<firewall.o 5<in.pcap
        mount -t tmpfs tmpfs /tmp; mount -t tmpfs tmpfs /run; cd /tmp
        cat <&3 >uxdp; cat <&4 >firewall.o; cat <&5 >in.pcap; chmod 755 *
        as() { user=$1; shift; setpriv --reuid $user --regid $user --clear-groups "$@"; }
        as 1001 ./uxdp run firewall.o --engine checked --pcap in.pcap --repeat 1000000000000 --duration 60s --name mine >/dev/null &
        until as 1001 ./uxdp stats >/dev/null 2>&1; do kill -0 $!; sleep 0.01; done
        chmod 777 uxdp-1001/mine
        as 1002 ./uxdp stop --name mine 2>&1 || true
        as 1002 env UXDP_RUNTIME_DIR=/tmp/uxdp-1001 ./uxdp stop 2>&1 || true
        ./uxdp map update blocked key 192.0.2.9 value 4; as 1001 ./uxdp map dump blocked; ./uxdp stop; wait"#;
    workspace.write("in.pcap", packets::pcap(&numbered(1)));
    let mut command = Command::new("unshare");
    command
        .args(["--mount", "sh", "-ec", script, &crate::binary()])
        .current_dir(workspace.path(""))
        .process_group(0);
    let said = Running::spawn(&mut command).finish().text();
    assert!(
        said.contains("no instance `mine`")
            && said.contains("not private")
            && said.ends_with("key: 192.0.2.9  value: 4\n"),
        "{said}"
    );
}

fn stamping(stamp: u8, extra: &str) -> String {
    format!(
        r#"{extra}
        struct {{ __uint(type, BPF_MAP_TYPE_ARRAY); __uint(max_entries, 1); __type(key, __u32); __type(value, __u64); }} seen SEC(".maps");
        struct {{ __uint(type, BPF_MAP_TYPE_PROG_ARRAY); __uint(max_entries, 1); __type(key, __u32); __type(value, __u32); }} next SEC(".maps");
        __u64 total;
        const volatile __u8 tag;
        SEC("xdp") int stamp(struct xdp_md *ctx) {{ __u8 bytes[] = {{{stamp}, tag}}; return bpf_xdp_store_bytes(ctx, 14, bytes, 2) ?: XDP_TX; }}
        SEC("xdp") int test(struct xdp_md *ctx) {{
            __u64 *count = bpf_map_lookup_elem(&seen, &(__u32){{0}});
            if (count) __sync_fetch_and_add(count, 1);
            __sync_fetch_and_add(&total, 1);
            bpf_tail_call(ctx, &next, 0);
            return XDP_ABORTED;
        }}"#
    )
}

#[test]
fn replacements_under_load_lose_no_packet_and_no_state() {
    needs_root!();
    let workspace = Workspace::with(&[]);
    workspace.compile("1.o", &stamping(1, ""));
    workspace.compile("2.o", &stamping(2, "__u32 new_variable;"));
    workspace.compile("resized.o", &stamping(3, "").replace("__u64); } seen", "__u64[2]); } seen"));
    workspace.compile("renamed.o", &stamping(3, "").replace("int stamp", "int other"));
    workspace.compile("rejected.o", &stamping(3, "").replace("if (count)", "count[5] = 1;"));
    workspace.write("maps.json", r#"{"next": [{"key": 0, "program": "stamp"}]}"#);
    for mode in MODES {
        let (wire, frames, done) = (Wire::new(1), numbered(100), AtomicBool::new(false));
        let uxdp = Running::data_plane(&workspace, "1.o --program test --set tag=9 --maps maps.json", mode);
        let stamp = || {
            frames.iter().for_each(|frame| wire.send(frame));
            let replies: Vec<_> = frames.iter().map(|_| wire.receive()).collect();
            assert!(
                replies
                    .iter()
                    .zip(&frames)
                    .all(|(reply, frame)| reply[15] == 9 && reply[16..] == frame[16..])
            );
            replies[99][14]
        };
        let windows = std::thread::scope(|scope| {
            let load =
                scope.spawn(|| std::iter::repeat_with(stamp).take_while(|_| !done.load(Relaxed)).count());
            let outcomes: Vec<_> = (0..scaled(10, 100))
                .map(|round| workspace.run(&format!("replace {}.o", 1 + round % 2)))
                .collect();
            done.store(true, Relaxed);
            outcomes.into_iter().for_each(|outcome| _ = outcome.text());
            load.join().unwrap()
        });
        workspace.run("replace resized.o").fails(1, "map `seen` does not match");
        workspace.run("replace renamed.o").fails(1, "--reset next");
        workspace.run("replace rejected.o").fails(1, "verifier");
        workspace.run("replace maps.json").fails(1, "was not replaced");
        assert_eq!(stamp(), 2);
        let sent = 100 * (windows + 2);
        assert_eq!(workspace.run("map lookup seen key 0 --json").json()["formatted"]["value"], sent);
        assert_eq!(workspace.run("map lookup .bss --json").json()["formatted"]["value"]["total"], sent);
        workspace.run("replace resized.o --reset seen").text();
        assert_eq!(stamp(), 3);
        let stats = uxdp.interrupt();
        assert_eq!((&stats["sent"], &stats["drops"]), (&json!(sent + 100), &json!({})));
    }
}

#[test]
fn variables_and_compiled_settings_outlast_a_replacement() {
    needs_root!();
    let workspace = Workspace::with(&[]);
    let source = |variables: &str| {
        format!(
            "struct {{ __uint(type, BPF_MAP_TYPE_HASH); __uint(max_entries, 4); __type(key, __u32); __type(value, __u32); }} table SEC(\".maps\");
            const volatile int constant = 1;
            struct {{ struct bpf_spin_lock lock; int count; }} guarded SEC(\".data.locked\");
            {variables}
            SEC(\"xdp\") int test(struct xdp_md *ctx) {{ return constant + limit + guarded.count + !bpf_map_lookup_elem(&table, &limit); }}"
        )
    };
    workspace.compile("1.o", &source("__u64 limit;"));
    workspace.compile("2.o", &source("__u64 limit = 5; int added SEC(\".data.locked\");"));
    ["1.o -o 1 --set constant=2", "2.o -o 2 --set constant=3"]
        .iter()
        .for_each(|args| _ = workspace.run(&format!("compile {args} --max-entries table=64")).text());
    let _uxdp = on_memory(&workspace, r#"1 --trust --set limit=1000 --set guarded={"count":7}"#);
    let value = |section| {
        workspace.run(&format!("map lookup {section} key 0 --json")).json()["formatted"]["value"].clone()
    };

    workspace.run("replace 2.o").text();
    assert_eq!(
        [&value(".data")["limit"], &value(".data.locked")["guarded"]["count"], &value(".rodata")["constant"]],
        [1000, 7, 2]
    );
    workspace.run("replace 2 --trust").text();
    assert_eq!(value(".rodata")["constant"], 3);
}

#[test]
fn a_killed_writer_stalls_nobody_and_leaves_whole_entries() {
    needs_root!();
    let workspace = Workspace::with(&[]);
    workspace.compile(
        "torn.o",
        r#"struct { __uint(type, BPF_MAP_TYPE_HASH); __uint(max_entries, 8); __type(key, __u32); __type(value, __u64[32]); } table SEC(".maps");
        SEC("xdp") int test(struct xdp_md *ctx) {
            __u32 key = bpf_get_prandom_u32() % 4;
            volatile __u64 *value = bpf_map_lookup_elem(&table, &key);
            return value && value[0] != value[31] ? XDP_ABORTED : XDP_DROP;
        }"#,
    );
    let entries = |keys: std::ops::Range<u32>, count| -> Value {
        keys.cycle()
            .zip(0..count)
            .map(|(key, at): (u32, u32)| json!({"key": key, "value": hex([at as u8; 256])}))
            .collect()
    };
    workspace.write("many.json", json!({"table": entries(0..4, 20_000)}).to_string());
    let (uxdp, mut packets, mut interrupted) = (on_memory(&workspace, "torn.o"), 0, 0);
    while interrupted < scaled(15, 1000) {
        (0..4).for_each(|key| _ = workspace.run(&format!("map delete table key {key}")));
        let mut writer = Running::spawn(&mut workspace.command("map load many.json"));
        // It maps the table just before it reads the state a second time, and writes.
        let maps = format!("/proc/{}/smaps", writer.id());
        let is_writing = || {
            std::fs::read_to_string(&maps).is_ok_and(|maps| {
                maps.split("uxdp-map").nth(1).is_some_and(|map| {
                    map.lines()
                        .find_map(|line| line.strip_prefix("Rss:")?.trim().strip_suffix(" kB")?.parse().ok())
                        > Some(8)
                })
            })
        };
        while !is_writing() && writer.child().try_wait().unwrap().is_none() {}
        writer.child().kill().unwrap();
        interrupted += usize::from(!writer.child().wait().unwrap().success());
        eventually(|| count(&workspace.run("stats --json").json()["packets"]) > packets);
        packets = count(&workspace.run("stats --json").json()["packets"]);
    }
    // All of its capacity is still there.
    workspace.pipe("map load -", json!({"table": entries(0..8, 8)}).to_string().as_bytes()).text();
    assert_eq!(uxdp.interrupt()["actions"]["aborted"], 0);
}

#[test]
fn metrics_have_each_workers_counts() {
    needs_root!();
    let (workspace, wire) = (Workspace::with(&["macswap"]), Wire::new(2));
    for polling in ["busy", "adaptive", "sleep"] {
        let uxdp = Running::data_plane(
            &workspace,
            "macswap.o --metrics 127.0.0.1:9464",
            &format!("--iface near --poll {polling}"),
        );
        numbered(7).iter().for_each(|frame| wire.send(frame));
        (0..7).for_each(|_| _ = wire.receive());
        let sum = |series: &str| -> f64 {
            let text =
                shell("curl --silent --fail --noproxy '*' --max-time 20 http://127.0.0.1:9464/metrics");
            assert!(
                text.contains("# TYPE uxdp_drops_total counter") && text.contains(r#"reason="no_target"} 0"#),
                "{text}"
            );
            let values = text.lines().filter(|line| !line.starts_with('#') && line.contains(series));
            values.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
        };
        assert_eq!((sum("uxdp_packets_total"), sum(r#"action="tx""#)), (7.0, 7.0));
        eventually(|| {
            sum(r#"le="+Inf""#) > 0.0 && sum(r#"quantile="0.999""#) > 0.0 && sum("burst_seconds_sum") > 0.0
        });
        assert!(sum("uxdp_burst_seconds_count") <= 7.0);
        eventually(|| sum(r#""busy""#) > 0.0 && (sum(r#""asleep""#) > 0.0) == (polling != "busy"));
        workspace
            .run("run macswap.o --iface near --metrics 127.0.0.1:9464")
            .fails(1, "cannot serve the metrics");
        assert_eq!(uxdp.interrupt()["workers"].as_array().unwrap().len(), crate::redirects::cpus().len());
    }
    Namespace::enter_new();
    workspace.run("run macswap.o --iface near --metrics 9464").fails(2, "127.0.0.1:9464");
}

#[test]
fn a_writer_in_another_pid_namespace_loses_nothing() {
    needs_root!();
    let workspace = Workspace::with(&[]);
    workspace.compile(
        "churn.o",
        r#"struct { __uint(type, BPF_MAP_TYPE_QUEUE); __uint(max_entries, 1000000); __type(value, __u64); } queue SEC(".maps");
        SEC("xdp") int test(struct xdp_md *ctx) {
            __u64 value = 1;
            return bpf_map_push_elem(&queue, &value, 0) || bpf_map_pop_elem(&queue, &value) ? XDP_ABORTED : XDP_DROP;
        }"#,
    );
    workspace.write("state", json!({ "queue": vec![json!({ "value": 7 }); 50_000] }).to_string());
    let uxdp = on_memory(&workspace, "churn.o");
    let folder = workspace.path("").display().to_string();
    shell(&format!(
        "cd {folder}; UXDP_RUNTIME_DIR=instances unshare -pf --mount-proc {} map load state",
        crate::binary()
    ));
    let stats = uxdp.interrupt();
    assert_eq!((count(&stats["maps"][0]["entries"]), count(&stats["actions"]["aborted"])), (50_000, 0));
}
