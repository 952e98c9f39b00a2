//! AF_XDP and DPDK, on a veth pair between two namespaces that each test makes.

use std::io::Read;

use serde_json::{Value, json};
use uxdp_testkit::wire::Wire;
use uxdp_testkit::{enter_new_network, needs_root, packets, shell};

use crate::Workspace;
use crate::running::{MODES, Running};

pub const SENDS_EVENTS: &str = "
    struct size { __u32 bytes; } *type_of_event;
    struct { __uint(type, BPF_MAP_TYPE_PERF_EVENT_ARRAY); __uint(key_size, 4); __uint(value_size, 4); } sizes SEC(\".maps\");
    SEC(\"xdp\") int test(struct xdp_md *ctx) {
        struct size size = {bpf_xdp_get_buff_len(ctx)};
        bpf_perf_event_output(ctx, &sizes, 2ull << 32 | BPF_F_CURRENT_CPU, &size, sizeof(size));
        return XDP_TX;
    }";

#[test]
fn ping_is_answered() {
    needs_root!();
    let workspace = Workspace::with(&["ping"]);
    for mode in MODES {
        let wire = Wire::new(2);
        let uxdp = Running::data_plane(&workspace, "ping.o --set address=192.0.2.1", mode);
        let report =
            wire.far.shell("ip address add 192.0.2.2/24 dev far; ping -c 5 -i 0.02 -s 1400 -w 20 192.0.2.1");
        assert!(report.contains(" 5 received") && !report.contains("DUP"), "{report}");
        // Five pings and an ARP request.
        assert!(uxdp.interrupt()["sent"].as_u64() >= Some(6));
        assert!(!shell("ip link show near").contains("xdp"), "{mode} left a program attached");
    }
}

/// Sends each frame, and expects what `reply` makes of it. Returns uxdp's summary.
fn echo(
    workspace: &Workspace,
    object: &str,
    mode: &str,
    frames: &[Vec<u8>],
    reply: impl Fn(&[u8]) -> Option<Vec<u8>>,
) -> Value {
    let wire = Wire::new(1);
    let uxdp = Running::data_plane(workspace, object, mode);
    for window in frames.chunks(200) {
        window.iter().for_each(|frame| wire.send(frame));
        window
            .iter()
            .filter_map(|frame| reply(frame))
            .for_each(|expected| assert_eq!(wire.receive(), expected, "{mode}"));
    }
    uxdp.interrupt()
}

pub fn numbered(count: usize) -> Vec<Vec<u8>> {
    let mut rng = fastrand::Rng::with_seed(1);
    (0..count)
        .map(|index| {
            packets::ethernet(
                0x88b5,
                &(0..rng.usize(46..=1500)).map(|at| (index + at) as u8).collect::<Vec<_>>(),
            )
        })
        .collect()
}

#[test]
fn ten_thousand_frames_come_back() {
    needs_root!();
    let workspace = Workspace::with(&["macswap"]);
    for mode in MODES {
        let stats = echo(&workspace, "macswap.o", mode, &numbered(10_000), |frame| {
            Some([&frame[6..12], &frame[..6], &frame[12..]].concat())
        });
        assert_eq!(
            (&stats["packets"], &stats["sent"], &stats["drops"]),
            (&json!(10_000), &json!(10_000), &json!({}))
        );
    }
}

#[test]
fn heads_and_tails_move_and_other_verdicts_are_counted() {
    needs_root!();
    let workspace = Workspace::with(&[]);
    workspace.compile(
        "reshape.o",
        "SEC(\"xdp\") int test(struct xdp_md *ctx) {
            __u8 header[216] = {};
            bpf_xdp_load_bytes(ctx, 0, header, 15);
            switch (header[14] % 5) {
            case 0: return XDP_DROP;
            case 1: return XDP_PASS;
            case 2: return bpf_redirect(1, 0);
            case 3: return bpf_xdp_adjust_head(ctx, -216) || bpf_xdp_store_bytes(ctx, 0, header, 216) || bpf_xdp_adjust_tail(ctx, 10) ? 0 : XDP_TX;
            default: return bpf_xdp_adjust_head(ctx, 4) || bpf_xdp_store_bytes(ctx, 0, header, 14) || bpf_xdp_adjust_tail(ctx, -6) ? 0 : XDP_TX;
            }
        }",
    );
    for mode in MODES {
        let stats = echo(&workspace, "reshape.o", mode, &numbered(255), |frame| match frame[14] % 5 {
            3 => Some([&frame[..15], &[0; 201], frame, &[0; 10]].concat()),
            4 => Some([&frame[..14], &frame[18..frame.len() - 6]].concat()),
            _ => None,
        });
        assert_eq!(
            (&stats["actions"]["drop"], &stats["sent"], &stats["passed"], &stats["drops"]),
            (&json!(51), &json!(102), &json!(51), &json!({"no_target": 51}))
        );
    }
}

#[test]
fn dpdk_runs_on_a_null_device() {
    needs_root!();
    enter_new_network();
    let workspace = Workspace::with(&[]);
    // Beyond DPDK's own headroom, and with more frames than there are buffers.
    workspace.compile("grow.o", "SEC(\"xdp\") int test(struct xdp_md *ctx) { return bpf_xdp_adjust_head(ctx, -216) ? XDP_ABORTED : XDP_TX; }");
    let stats = workspace.run("run grow.o --dpdk --json --duration 500ms -- --vdev net_null0").json();
    assert!(stats["packets"].as_u64() > Some(0) && stats["sent"] == stats["packets"], "{stats}");
}

#[test]
fn a_second_process_reads_events() {
    needs_root!();
    let (workspace, wire) = (Workspace::with(&[]), Wire::new(1));
    workspace.compile("events.o", SENDS_EVENTS);
    let uxdp = Running::data_plane(&workspace, "events.o --name one", MODES[0]);
    workspace.run("map events size").fails(1, "sizes");
    workspace.run("map events sizes --type absent").fails(1, "no BTF type `absent`");
    workspace.run("map events sizes --name two").fails(1, "those that are: one");
    let mut reader = Running::until(&workspace, "map events sizes --type size", &["reading"]);
    wire.send(&packets::ethernet(0x88b5, &[0; 86]));
    wire.receive();
    uxdp.interrupt();
    let mut lines = String::new();
    reader.child().stdout.as_mut().unwrap().read_to_string(&mut lines).unwrap();
    assert_eq!(
        serde_json::from_str::<Value>(&lines).unwrap()["event"],
        json!({"bytes": 100, "_rest": "0200"})
    );
}
