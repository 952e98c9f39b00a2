//! What `uxdp exec` leaves to the kernel.

use serde_json::json;
use uxdp_testkit::needs_root;

use super::places;
use crate::exec::Machine;
use crate::fallback::stream::BLOCKED;
use crate::fallback::{guarded, healthy, kernel_sum, load_guard};
use crate::running::eventually;

const TABLE: &str = r#"struct { __uint(type, BPF_MAP_TYPE_LRU_HASH); __uint(max_entries, 200000); __type(key, __u32); __type(value, __u64); } flows SEC(".maps");"#;
const TC: &str =
    r#"SEC("tc") int in_tc(void *skb) { __u32 key = 0; return !bpf_map_lookup_elem(&flows, &key); }"#;

#[test]
fn a_tc_program_takes_those_that_share_its_map_to_the_kernel_without_a_loss() {
    needs_root!();
    for (on_exit, wrapper) in [("open", "x"), ("open", ""), ("kernel", "x"), ("kernel", "")] {
        let (machine, mut stream) = guarded();
        machine.compile("tc.o", &format!("{TABLE}{TC}"));
        machine.compile("other.o", "SEC(\"xdp\") int other(void *ctx) { return XDP_DROP; }");
        machine.shell(&load_guard(&format!("uxdp exec --on-exit {on_exit} --"), "guard.o", "near"));
        machine.shell("ip link add spare up type veth; x ip link set dev spare xdp obj other.o sec xdp");
        healthy(&machine);
        let lost = stream.during(|| {
            eventually(|| machine.stats()["packets"] != 0);
            machine.shell(&format!(
                "{wrapper} bpftool prog load tc.o /sys/fs/bpf/in_tc map name flows pinned /sys/fs/bpf/maps/flows"
            ));
            eventually(|| places(&machine) == json!({"guard": "kernel", "other": "uxdp"}));
            eventually(|| healthy(&machine)["interfaces"].as_array().unwrap().len() == 1);
        });
        assert_eq!(
            (lost, ["flows", "totals"].map(kernel_sum)),
            (0, [u64::from(stream.sent); 2]),
            "{on_exit} {wrapper}: {}",
            machine.stats()
        );
        assert!(
            machine
                .run("list")
                .text()
                .contains("`guard` runs in the kernel, because it shares state with `in_tc`")
        );
        machine.run("stop").text();
        assert!(!stream.passes(BLOCKED) && !machine.run("list --json").text().contains("guard"));
    }
}

#[test]
fn what_uxdp_cannot_run_stays_in_the_kernel_with_all_that_it_is_tied_to() {
    needs_root!();
    let machine = Machine::with(&[]);
    machine.write("frame", [0; 64]);
    machine.compile(
        "all.o",
        &format!(
            r#"{TABLE}{TC}
            #define MAP(name, kind) struct {{ __uint(type, BPF_MAP_TYPE_##kind); __uint(max_entries, 1); __type(key, __u32); __type(value, __u32); }} name SEC(".maps")
            MAP(sockets, XSKMAP); MAP(counts, ARRAY); MAP(next, PROG_ARRAY); MAP(later, PROG_ARRAY);
            #define PROGRAM(name, ...) SEC("xdp") int name(struct xdp_md *ctx) {{ __u32 key = 0, *value; __VA_ARGS__; }}
            #define COUNT (value = bpf_map_lookup_elem(&counts, &key)) ? ++*value : 0
            PROGRAM(before, return COUNT)
            PROGRAM(with_sockets, COUNT; bpf_tail_call(ctx, &later, 0); return bpf_redirect_map(&sockets, 0, XDP_PASS))
            PROGRAM(after, return COUNT)
            PROGRAM(with_helper, return bpf_probe_read_kernel(&key, 1, 0) ? XDP_TX : XDP_DROP)
            PROGRAM(with_tc, return !bpf_map_lookup_elem(&flows, &key))
            PROGRAM(caller, bpf_tail_call(ctx, &next, 0); return XDP_DROP)
            PROGRAM(callee, return XDP_TX)"#
        ),
    );
    let mut expected = json!({"before": "kernel", "with_sockets": "kernel", "after": "kernel", "with_helper": "kernel", "with_tc": "kernel", "caller": "uxdp", "callee": "uxdp"});
    let foretold: serde_json::Value =
        serde_json::from_str(&machine.run("check all.o --json").stdout).unwrap();
    assert!(
        foretold["programs"]
            .as_array()
            .unwrap()
            .iter()
            .all(|each| each["runs_in"] == expected[each["name"].as_str().unwrap()]),
        "{foretold}"
    );
    machine
        .try_shell("x bpftool prog loadall all.o /sys/fs/bpf/all pinmaps /sys/fs/bpf/maps")
        .fails(0, "`with_helper` stays in the kernel, because it uses bpf_probe_read_kernel");
    assert_eq!(places(&machine), expected);

    let results = machine.shell(
        "x bpftool map update pinned /sys/fs/bpf/maps/next key 0 0 0 0 value pinned /sys/fs/bpf/all/with_helper
        x bpftool map update pinned /sys/fs/bpf/maps/later key 0 0 0 0 value pinned /sys/fs/bpf/all/callee
        for name in before with_sockets after caller; do x bpftool prog run pinned /sys/fs/bpf/all/$name data_in frame | cut -d' ' -f3; done",
    );
    assert_eq!(results, "1,\n3,\n3,\n3,\n");
    (expected["caller"], expected["callee"]) = (json!("kernel"), json!("kernel"));
    assert_eq!(places(&machine), expected);
}

#[test]
fn a_program_on_an_interface_that_cannot_be_served_runs_in_the_kernel() {
    needs_root!();
    let machine = Machine::with(&["counter"]);
    machine
        .try_shell("x ip link set dev lo xdp obj counter.o sec xdp")
        .fails(0, "`counter` moves to the kernel, because cannot take over lo");
    machine.shell("ping -c 1 -W 5 127.0.0.1");
}

#[test]
fn a_test_run_that_uxdp_cannot_make_takes_its_program_to_the_kernel() {
    needs_root!();
    let machine = Machine::with(&["counter"]);
    [64, 9000, 80_000].into_iter().for_each(|size| machine.write(&size.to_string(), vec![0; size]));
    machine.shell("x bpftool prog load counter.o /sys/fs/bpf/counter");
    let run =
        |size| machine.try_shell(&format!("x bpftool prog run pinned /sys/fs/bpf/counter data_in {size}"));
    run(80_000).fails(244, "Cannot allocate memory");
    for (size, place) in [(64, "uxdp"), (9000, "kernel")] {
        assert!(run(size).text().contains("Return value: 2"));
        assert_eq!(places(&machine)["counter"], place);
    }
}
