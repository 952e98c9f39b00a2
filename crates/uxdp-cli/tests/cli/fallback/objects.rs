//! `uxdp run` with objects of its own, and what adoption refuses.

use rustix::process::Signal;
use serde_json::json;
use uxdp_testkit::{clang, needs_root};

use super::stream::{ALLOWED, BLOCKED};
use super::{block, guarded, healthy, load_guard, program_id, signal, start};
use crate::exec::Machine;
use crate::running::count;

/// Calls the program in its array, which `guard` may be.
const ROOT: &str = "struct { __uint(type, BPF_MAP_TYPE_PROG_ARRAY); __uint(max_entries, 1); __type(key, __u32); __type(value, __u32); } next SEC(\".maps\");
    SEC(\"xdp\") int root(struct xdp_md *ctx) { bpf_tail_call(ctx, &next, 0); return XDP_PASS; }";

fn rules(ports: &[u16]) -> Vec<serde_json::Value> {
    ports.iter().map(|port| json!({"key": port, "value": 1})).collect()
}

fn total(machine: &Machine) -> u64 {
    let entry = machine.run("map lookup totals key 0 --json").json();
    entry["formatted"]["values"].as_array().unwrap().iter().map(count).sum()
}

#[test]
fn an_object_and_its_tail_calls_outlive_a_crash_a_replacement_and_an_upgrade() {
    needs_root!();
    let (machine, mut stream) = guarded();
    machine.write("both.o", clang::compile(&format!("{}{ROOT}", include_str!("guard.c")), &[]));
    machine.write(
        "rules",
        json!({"blocked": rules(&[BLOCKED, 1]), "next": [{"key": 0, "program": "guard"}]}).to_string(),
    );
    let run = "both.o --program root --iface near --on-exit kernel";
    let mut first = start(&machine, &format!("{run} --maps rules"));
    machine.run(&format!("run {run}")).fails(1, "another uxdp serves it");
    machine.run("map update blocked key 2 value 1").text();
    first.signal(Signal::KILL);
    drop(first);
    assert_eq!([1, 2, 3].map(|port| stream.passes(port)), [false, false, true]);

    machine.run(&format!("run {run} --max-entries blocked=5")).fails(1, "`--reset blocked`");
    let mut running = Vec::new();
    let lost = stream.during(|| {
        running.push(start(&machine, run));
        machine.run("replace both.o --program root").text();
        running.push(start(&machine, "both.o --program root --iface near --upgrade"));
    });
    assert_eq!((lost, total(&machine)), (0, u64::from(stream.sent) + 4));

    machine.write("fewer", json!({"blocked": rules(&[BLOCKED, 3])}).to_string());
    assert_eq!(stream.during(|| _ = machine.run("map load --replace fewer").text()), 0);
    assert_eq!([1, 2, 3].map(|port| stream.passes(port)), [true, true, false]);
    machine.run("stop --leave closed").text();
    assert_eq!(stream.during(|| std::thread::sleep(std::time::Duration::from_millis(5))).min(1), 1);
    running.push(start(&machine, run));
    assert!(stream.passes(ALLOWED) && !stream.passes(3));
    machine.run("stop --leave open").text();
    assert!(stream.passes(BLOCKED) && !machine.has_program());
    running.into_iter().for_each(|running| _ = running.finish().json());
    assert_eq!(machine.shell("ls /sys/fs/bpf/uxdp 2> /dev/null || true"), "");
}

#[test]
fn an_upgrade_without_the_fallback_keeps_the_state_and_opens_nothing() {
    needs_root!();
    let (machine, mut stream) = guarded();
    machine.write("rules", json!({"blocked": rules(&[BLOCKED])}).to_string());
    let (old, mut new) = (start(&machine, "guard.o --iface near --maps rules"), None);
    assert!(!stream.passes(BLOCKED));
    machine.run("run guard.o --iface near --upgrade --max-entries flows=5").fails(1, "`--reset flows`");
    let lost = stream.during(|| new = Some(start(&machine, "guard.o --iface near --upgrade")));
    old.finish().json();
    let (status, dropped) = (healthy(&machine), machine.run("map lookup .bss --json key 0").json());
    assert_eq!(total(&machine), u64::from(1 + stream.sent - lost));
    assert_eq!(
        [&dropped["formatted"]["value"]["dropped"], &status["passed"]],
        [&status["actions"]["drop"], &json!(total(&machine))]
    );
}

#[test]
fn adoption_takes_only_the_objects_own_program_and_retires_when_displaced() {
    needs_root!();
    let (machine, mut stream) = guarded();
    machine.compile("root.o", ROOT);
    machine.write(
        "other.o",
        clang::compile(&include_str!("guard.c").replace("*count += 1", "*count += 2"), &[]),
    );
    machine.run("run guard.o --iface near --adopt").fails(1, "near has no XDP program to adopt");
    machine.shell(&load_guard("", "guard.o", "near"));
    let original = program_id("near");
    for (args, why) in [
        ("other.o --adopt", "their instructions differ"),
        ("root.o --adopt", "the object has no program `guard`"),
        ("guard.o --adopt --set marker=1", "`marker` is fixed in the adopted program"),
        ("guard.o --on-exit kernel", "add --adopt"),
    ] {
        machine.run(&format!("run {args} --iface near")).fails(1, why);
    }
    assert_eq!(program_id("near"), original);

    machine.shell(
        "cd /sys/fs/bpf; bpftool prog load $OLDPWD/root.o root pinmaps roots
        bpftool map update pinned roots/next key 0 0 0 0 value pinned guard
        ip -force link set dev near xdpdrv pinned root",
    );
    machine.run("run root.o --iface near --adopt").fails(1, "name its object with --with");
    let running = start(&machine, "root.o --iface near --adopt --with guard.o");
    machine.shell(&block(1));
    crate::running::eventually(|| !stream.passes(1));
    assert!(count(&healthy(&machine)["actions"]["drop"]) > 0);
    machine.run("replace root.o").fails(1, "its own loader's");
    machine.shell("ip -force link set dev near xdpdrv pinned /sys/fs/bpf/guard");
    running.finish().fails(0, "no longer on any interface");
    assert_eq!(program_id("near"), original);
}

#[test]
fn an_empty_map_of_maps_is_taken_up_in_a_callee_and_after_a_crash() {
    needs_root!();
    let (machine, mut stream) = guarded();
    machine.compile("root.o", ROOT);
    machine.compile(
        "callee.o",
        r#"struct inner { __uint(type, BPF_MAP_TYPE_ARRAY); __uint(max_entries, 1); __type(key, __u32); __type(value, __u32); };
        struct { __uint(type, BPF_MAP_TYPE_HASH_OF_MAPS); __uint(max_entries, 1); __type(key, __u32); __array(values, struct inner); } outer SEC(".maps");
        SEC("xdp") int callee(struct xdp_md *ctx) { __u32 zero = 0; return bpf_map_lookup_elem(&outer, &zero) ? XDP_DROP : XDP_PASS; }"#,
    );
    machine.shell(
        "cd /sys/fs/bpf; bpftool prog load $OLDPWD/root.o root pinmaps roots; bpftool prog load $OLDPWD/callee.o callee
        bpftool map update pinned roots/next key 0 0 0 0 value pinned callee; ip link set dev near xdpdrv pinned root",
    );
    start(&machine, "root.o --iface near --adopt --with callee.o").interrupt();
    machine.run("exec --on-exit kernel -- ip -force link set dev near xdpdrv obj callee.o sec xdp").text();
    signal(&healthy(&machine), Signal::KILL);
    machine.run("exec -- true").text();
    assert!(stream.passes(ALLOWED) && count(&healthy(&machine)["packets"]) > 0);
}

#[test]
fn inner_maps_of_their_own_size_outlive_a_restart_and_a_removed_interface_is_reported() {
    needs_root!();
    let (machine, _) = guarded();
    let _other = uxdp_testkit::wire::Wire::add("other", 1, 1500);
    machine.write("balancer.o", uxdp_testkit::clang::example("balancer"));
    machine.write("state", r#"{"core_flows": [{"key": 0, "map": {"max_entries": 3024}}]}"#);
    start(&machine, "balancer.o --iface near other --on-exit kernel --maps state").interrupt();
    let mut again = start(&machine, "balancer.o --iface near other --on-exit kernel");
    assert!(machine.run("map dump core_flows").text().contains("3024"));

    machine.shell("ip link delete dev other");
    again.logs(&["`other` was removed"]);
    uxdp_testkit::eventually(|| machine.run("stats --check").stderr.contains("other is not served"));
}
