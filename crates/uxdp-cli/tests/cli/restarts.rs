//! Stops, crashes and restarts, pinned maps, and links that misbehave.

use std::process::Command;

use rustix::process::Signal;
use serde_json::json;
use uxdp_testkit::wire::Wire;
use uxdp_testkit::{needs_root, packets, shell};

use crate::host::give_addresses;
use crate::instances::on_memory;
use crate::live::numbered;
use crate::running::{MODES, Running, count, eventually};
use crate::{Workspace, scaled};

#[test]
fn restarts_in_a_row_all_bind() {
    needs_root!();
    let (workspace, wire) = (Workspace::with(&["macswap"]), Wire::new(2));
    let frame = &numbered(1)[0];
    for mode in MODES {
        for round in 0..scaled(6, 100) {
            let policy = ["open", "closed", "closed"][round % 3];
            let mut uxdp =
                Running::data_plane(&workspace, &format!("macswap.o --name same --on-exit {policy}"), mode);
            wire.send(frame);
            wire.receive();
            if round == 0 {
                workspace.run(&format!("run macswap.o {mode}")).fails(1, "another uxdp has it");
            }
            uxdp.signal([Signal::TERM, Signal::KILL][round % 2]);
            uxdp.child().wait().unwrap();
        }
    }
}

#[test]
fn a_crash_opens_or_closes_the_interface_and_a_stop_returns_it() {
    needs_root!();
    let workspace = Workspace::with(&["counter"]);
    for (mode, mtu) in [(MODES[0], 1500), (MODES[1], 1500), (MODES[1], 9000)] {
        let wire = Wire::new(1);
        shell(&format!("ip link set dev near mtu {mtu}"));
        wire.far.shell(&format!("ip link set dev far mtu {mtu}"));
        give_addresses("near", &wire.far);
        let answers = || wire.far.shell("ping -c 1 -W 0.5 192.0.2.1 || true").contains(" 1 received");
        let start = |policy| {
            Running::data_plane(&workspace, &format!("counter.o --steer icmp --on-exit {policy}"), mode)
        };
        for (policy, after_crash) in [("open", true), ("closed", false), ("closed", false), ("open", true)] {
            let uxdp = start(policy);
            eventually(answers);
            drop(uxdp);
            if after_crash { eventually(answers) } else { assert!(!answers(), "{mode}") }
        }
        let uxdp = start("closed");
        eventually(answers);
        assert!(count(&uxdp.interrupt()["passed"]) > 0);
        eventually(answers);
    }
}

#[test]
fn an_error_keeps_a_closed_interface_closed() {
    needs_root!();
    let workspace = Workspace::with(&["counter"]);
    workspace.compile("leaving.o", "SEC(\"xdp/devmap\") int leave(struct xdp_md *ctx) { return XDP_PASS; }");
    for mode in MODES {
        let (_wire, _other) = (Wire::new(1), Wire::add("other", 1, 1500));
        let is_closed = || shell("ip link show dev near").contains("xdp");
        let fail_to_start = || {
            workspace.run(&format!("run counter.o --on-exit closed {mode} absent")).fails(1, "absent");
            workspace.run(&format!("run leaving.o --on-exit closed {mode}")).fails(1, "`xdp/devmap` section");
        };
        fail_to_start();
        assert!(!is_closed(), "{mode}: a mistake in the first start changes nothing");

        let uxdp = Running::data_plane(&workspace, "counter.o --on-exit closed", &format!("{mode} other"));
        workspace.run("replace leaving.o").fails(1, "`xdp/devmap` section");
        shell("ip link delete dev other");
        uxdp.finish().fails(1, "was removed");
        assert!(is_closed(), "{mode}");
        fail_to_start();
        assert!(is_closed(), "{mode}");

        let mut uxdp = Running::data_plane(&workspace, "counter.o --on-exit closed", mode);
        uxdp.signal(Signal::TERM);
        uxdp.finish().json();
        assert!(!is_closed(), "{mode}");
    }
}

#[test]
fn a_hang_up_is_a_stop_except_under_nohup() {
    let workspace = Workspace::with(&["counter"]);
    workspace.write("in", packets::pcap(&numbered(1)));
    for (disposition, stops) in [("default", true), ("ignore", false)] {
        let mut command = std::process::Command::new("env");
        command
            .args([&format!("--{disposition}-signal=HUP"), &crate::binary()])
            .current_dir(workspace.path(""));
        command.args(
            "run counter.o --engine checked --pcap in --repeat 100000000000 --duration 10m --json".split(' '),
        );
        let mut uxdp = Running::spawn(command.env("UXDP_RUNTIME_DIR", workspace.path("instances")));
        eventually(|| workspace.run("stats").status == 0);
        uxdp.signal(Signal::HUP);
        if !stops {
            workspace.run("top --duration 300ms").text();
            uxdp.signal(Signal::TERM);
        }
        uxdp.finish().json();
    }
}

#[test]
fn a_stop_serves_the_frames_that_have_arrived() {
    needs_root!();
    let workspace = Workspace::with(&["macswap"]);
    for mode in MODES {
        let wire = Wire::new(1);
        let mut uxdp = Running::data_plane(&workspace, "macswap.o", mode);
        uxdp.signal(Signal::STOP);
        numbered(1500).iter().for_each(|frame| wire.send(frame));
        uxdp.signal(Signal::TERM);
        uxdp.signal(Signal::CONT);
        assert_eq!(uxdp.finish().json()["sent"], 1500, "{mode}");
    }
}

#[test]
fn frames_that_the_kernel_drops_are_counted() {
    needs_root!();
    let workspace = Workspace::with(&["counter"]);
    for mode in MODES {
        let (wire, frame) = (Wire::new(1), packets::ethernet(0x88b5, &[0; 50]));
        let mut uxdp = Running::data_plane(&workspace, "counter.o --set verdict=XDP_DROP", mode);
        uxdp.signal(Signal::STOP);
        (0..30_000).for_each(|_| wire.send(&frame));
        uxdp.signal(Signal::CONT);
        let stats = uxdp.interrupt();
        let lost: u64 = stats["drops"].as_object().unwrap().values().map(count).sum();
        assert!(lost > 0 && lost + count(&stats["packets"]) == 30_000, "{stats}");
    }
}

#[test]
fn links_may_go_down_come_up_and_vanish() {
    needs_root!();
    let workspace = Workspace::with(&[]);
    workspace.compile("cross.o", "const volatile int target; SEC(\"xdp\") int test(struct xdp_md *ctx) { return bpf_redirect(target, 0); }");
    for mode in MODES {
        let (wire, exit) = (Wire::new(1), Wire::add("exit", 1, 1000));
        let index = shell("ip -o link show dev exit | cut -d: -f1");
        let mut uxdp = Running::data_plane(
            &workspace,
            &format!("cross.o --set target={index}"),
            &format!("{mode} exit"),
        );
        let frame = |len| packets::ethernet(0x88b5, &vec![1; len]);
        let loses = |len, reason: &str| {
            eventually(|| {
                wire.send(&frame(len));
                count(&workspace.run("stats --json").json()["drops"][reason]) > 0
            })
        };
        loses(1100, "tx_too_large");
        shell("ip link set dev exit down");
        uxdp.logs(&["exit: the link is down"]);
        loses(100, "tx_failed");
        shell("ip link set dev exit up");
        uxdp.logs(&["exit: the link is up"]);
        eventually(|| {
            let before = workspace.run("stats --json").json()["sent"].take();
            wire.send(&frame(200));
            exit.far
                .shell("ip -s link show dev far")
                .lines()
                .nth(3)
                .is_some_and(|line| !line.trim().starts_with("0 "))
                && count(&before) > 0
        });
        while exit.receive() != frame(200) {}
        shell("ip link delete dev exit");
        uxdp.finish().fails(1, "the interface was removed");
    }
}

#[test]
fn a_full_transmit_ring_is_counted() {
    needs_root!();
    uxdp_testkit::wire::Namespace::enter_new();
    let workspace = Workspace::with(&[]);
    workspace.compile("flood.o", "const volatile int ring; SEC(\"xdp\") int test(struct xdp_md *ctx) { return ctx->ingress_ifindex == ring ? XDP_DROP : bpf_redirect(ring, 0); }");
    // The loopback device takes in more from three ports than it gives out in a round.
    let mut uxdp = Running::data_plane(
        &workspace,
        "flood.o",
        "--dpdk -- --vdev net_null0 --vdev net_null1 --vdev net_null2 --vdev net_ring0",
    );
    let ring = shell("ip -o link show dev uxdp3 | cut -d: -f1");
    workspace.run(&format!("replace flood.o --set ring={ring}")).text();
    uxdp.logs(&["tx_ring_full"]);
    assert!(count(&uxdp.interrupt()["drops"]["tx_ring_full"]) > 0);
}

const PINNED: &str = r#"
    struct inner { __uint(type, BPF_MAP_TYPE_HASH); __uint(max_entries, 16); __type(key, __u32); __type(value, __u32); } named SEC(".maps");
    struct { __uint(type, BPF_MAP_TYPE_ARRAY_OF_MAPS); __uint(max_entries, 4); __type(key, __u32); __array(values, struct inner); } outer SEC(".maps");
    struct { __uint(type, BPF_MAP_TYPE_PROG_ARRAY); __uint(max_entries, 4); __type(key, __u32); __type(value, __u32); } next SEC(".maps");
    struct { __uint(type, BPF_MAP_TYPE_DEVMAP); __uint(max_entries, 4); __type(key, __u32); __type(value, __u32); } ports SEC(".maps");
    struct { __uint(type, BPF_MAP_TYPE_QUEUE); __uint(max_entries, 4); __type(value, __u32); } queue SEC(".maps");
    struct { __uint(type, BPF_MAP_TYPE_LPM_TRIE); __uint(max_entries, 64); __uint(map_flags, BPF_F_NO_PREALLOC); __type(key, __u64); __type(value, __u32); } routes SEC(".maps");
    struct { __uint(type, BPF_MAP_TYPE_LRU_PERCPU_HASH); __uint(max_entries, 64); __type(key, __u32); __type(value, __u32); } flows SEC(".maps");
    __u32 level = 5;
    SEC("xdp") int test(struct xdp_md *ctx) {
        __u32 *verdict = bpf_map_lookup_elem(&routes, &(__u32[]){32, bpf_htonl(0x0a010203)});
        return verdict ? *verdict : XDP_ABORTED;
    }"#;

#[test]
fn pinned_maps_survive_stops_and_crashes() {
    let workspace = Workspace::with(&[]);
    workspace.compile("pinned.o", PINNED);
    let state = json!({
        "named": [{"key": 1, "value": 2}],
        "outer": [{"key": 0, "map": {"name": "named"}}, {"key": 1, "map": {"max_entries": 99, "entries": [{"key": 3, "value": 4}]}}],
        "next": [{"key": 2, "program": "test"}],
        "ports": [{"key": 3, "value": 77}],
        "queue": [{"value": 8}, {"value": 9}],
        "routes": [{"key": "10.0.0.0/8", "value": 1}, {"key": "10.1.0.0/17", "value": 3}, {"key": "10.1.2.4/32", "value": 2}],
        "flows": [{"key": 5, "value": 6}],
        ".data": [{"key": 0, "value": {"level": 6}}],
    });
    let start = || on_memory(&workspace, "pinned.o --engine checked --pin pins");
    let mut uxdp = start();
    (0..2).for_each(|_| _ = workspace.pipe("map load -", state.to_string().as_bytes()).text());
    workspace
        .run("run pinned.o --engine checked --pcap in.pcap --pin pins")
        .fails(1, "another instance has the folder");
    let dump = workspace.run("map dump --json").text();
    for signal in [Signal::KILL, Signal::TERM, Signal::KILL] {
        workspace.run("replace pinned.o").text();
        uxdp.signal(signal);
        uxdp.child().wait().unwrap();
        uxdp = start();
        assert_eq!(workspace.run("map dump --json").text(), dump);
    }
    eventually(|| count(&workspace.run("stats --json").json()["packets"]) > 0);
    let stats = uxdp.interrupt();
    assert_eq!(stats["actions"]["tx"], stats["packets"]);
    let files = shell(&format!("ls {}", workspace.path("pins").display()));
    assert_eq!(files.lines().count(), 9, "{files}");

    let run = |args: &str| workspace.run(&format!("run {args} --engine checked --pcap in.pcap --pin pins"));
    let fingerprint = || shell(&format!("cd {}; cksum *", workspace.path("pins").display()));
    let refused = |args, why| {
        let before = fingerprint();
        run(args).fails(1, why);
        assert_eq!(fingerprint(), before);
    };
    workspace.compile("other.o", &PINNED.replace("__u32 level", "__u32 depth"));
    refused("other.o", "another shape");
    refused("pinned.o --max-entries flows=65", "capacity 64");
    let whole = std::fs::read(workspace.path("pins/flows.map")).unwrap();
    let flip = |at: usize| [&whole[..at], &[whole[at] ^ 2], &whole[at + 1..]].concat();
    let damages = [
        (flip(0), "not a uxdp map"),
        (flip(9), "format version 514"),
        (flip(24), "header"),
        (flip(9000), "checksum"),
        (whole[..8192].to_vec(), "size"),
        (Vec::new(), "not a uxdp map"),
    ];
    for (bytes, why) in damages {
        workspace.write("pins/flows.map", bytes);
        refused("pinned.o", why);
    }
    run("pinned.o --reset flows --set level=7 --dump-maps after.json").text();
    let (mut expected, after) =
        (serde_json::from_str::<serde_json::Value>(&dump).unwrap(), workspace.read("after.json"));
    (expected["flows"], expected[".data"][0]["value"]) = (json!([]), json!("07000000"));
    assert_eq!(serde_json::from_str::<serde_json::Value>(&after).unwrap(), expected);
}

#[test]
fn a_full_file_system_is_an_error() {
    needs_root!();
    let workspace = Workspace::with(&["firewall"]);
    workspace.write("in.pcap", packets::pcap(&numbered(1)));
    let script = r#"mkdir small; mount -t tmpfs -o size=256k tmpfs small
        "$0" run firewall.o --pcap in.pcap --pin small || { ls small; exit 1; }"#;
    let mut command = Command::new("unshare");
    command.args(["--mount", "sh", "-ec", script, &crate::binary()]).current_dir(workspace.path(""));
    let outcome = Running::spawn(command.env("UXDP_RUNTIME_DIR", workspace.path("instances"))).finish();
    outcome.fails(1, "No space left");
    assert_eq!(outcome.stdout, "");
}
