//! `uxdp exec` across a crash, and tools that run without it.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixDatagram;

use rustix::process::Signal;
use serde_json::json;
use uxdp_testkit::needs_root;

use super::stream::BLOCKED;
use super::{block, guarded, healthy, kernel_sum, load_guard, signal};
use crate::running::{Running, count, eventually};

#[test]
fn a_control_plane_goes_on_across_a_crash_and_writes_from_outside_take_effect() {
    needs_root!();
    let (machine, mut stream) = guarded();
    let mut control_plane = Running::spawn(&mut machine.command("exec --on-exit kernel -- sh -e"));
    let (mut orders, answers) =
        (control_plane.child().stdin.take().unwrap(), control_plane.child().stdout.take().unwrap());
    let mut answers = BufReader::new(answers).lines();
    let mut order = |script: &str| {
        writeln!(orders, "{script}\necho done").unwrap();
        assert_eq!(answers.next().expect(script).unwrap(), "done");
    };
    order(&load_guard("", "guard.o", "near"));
    let first = healthy(&machine);
    assert!(stream.passes(1) && !stream.passes(BLOCKED));
    machine.expect("drop", 1);

    machine.shell(&block(1));
    eventually(|| !stream.passes(1));
    let passed = count(&machine.stats()["actions"]["pass"]);
    eventually(|| kernel_sum("totals") == passed);

    order(&block(2));
    stream.during(|| signal(&first, Signal::KILL));
    order(&block(3));
    assert_eq!([1, 2, 3, 4].map(|port| stream.passes(port)), [false, false, false, true]);
    let doctor = machine.run("doctor").stdout;
    assert!(doctor.contains("so the kernel runs it") && doctor.contains("`uxdp exec -- true`"), "{doctor}");

    assert_eq!(stream.during(|| machine.run("exec -- true").fails(0, "the last instance died")), 0);
    assert!(count(&healthy(&machine)["kernel_packets"]) >= 8);
    eventually(|| {
        order(&block(4));
        !stream.passes(4)
    });
    assert_eq!(stream.during(|| _ = machine.run("stop").text()), 0);
    order(&block(5));
    assert!(!stream.passes(5) && stream.passes(6));
    drop(orders);
    control_plane.finish().fails(0, "has died, so the kernel runs its programs");
}

#[test]
fn without_the_fallback_a_crash_is_loud_and_the_next_instance_has_the_rules() {
    needs_root!();
    let (machine, mut stream) = guarded();
    machine.write(
        "load",
        load_guard("", "guard.o", "near") + &format!("\n{}\necho ready >&2; exec sleep 60", block(1)),
    );
    let mut control_plane = Running::spawn(&mut machine.command("exec -- sh -e load"));
    control_plane.logs(&["ready"]);
    control_plane.logs(&["if this instance dies, traffic passes unfiltered"]);
    signal(&healthy(&machine), Signal::KILL);
    control_plane.finish().fails(1, "has died, and its interfaces' traffic passes unfiltered");
    assert_eq!(
        machine.run("list --json").json()["orphans"],
        json!([{"interface": "near", "program": "guard", "state": "open", "instance": "exec"}])
    );
    assert_eq!(machine.run("doctor").status, 1);

    machine.run("exec -- true").fails(0, "its programs have not run since");
    assert_eq!([BLOCKED, 1, 2].map(|port| stream.passes(port)), [false, false, true]);
    machine.run("stop --leave kernel").fails(1, "not started with `--on-exit kernel`");
    machine.run("stop --leave closed").text();
    assert_eq!(machine.run("list --json").json()["orphans"][0]["state"], "closed");
}

#[test]
fn a_service_is_ready_and_watched_and_outlives_a_hang_up() {
    needs_root!();
    let (machine, mut stream) = guarded();
    let (manager, mut message) = (UnixDatagram::bind(machine.path("notify")).unwrap(), [0; 64]);
    manager.set_read_timeout(Some(crate::conformance::rig::TIMEOUT)).unwrap();
    let mut expect = |wanted: &str| {
        while manager.recv(&mut message).map(|len| message[..len].trim_ascii() != wanted.as_bytes()).unwrap()
        {
        }
    };
    machine.shell("ip link set lo up");
    let mut command =
        machine.command("exec --foreground --metrics 127.0.0.1:9464 --metrics-map totals,blocked");
    command.env("NOTIFY_SOCKET", machine.path("notify")).env("WATCHDOG_USEC", "300000");
    let mut service = Running::spawn(&mut command);
    expect("READY=1");
    machine.run("stats --check").fails(1, "no port is served");
    machine.shell(&load_guard("x", "guard.o", "near"));
    service.signal(Signal::HUP);
    service.logs(&["SIGHUP is ignored"]);
    healthy(&machine);
    assert!(!stream.passes(BLOCKED));
    expect("WATCHDOG=1");

    let metrics = machine.shell("curl -s 127.0.0.1:9464/metrics");
    for line in [
        "uxdp_healthy 1",
        r#"uxdp_received_bytes_total{interface="near"} 128"#,
        r#"uxdp_map_value{map="totals",key="0",field=""} 1"#,
        r#"uxdp_map_value{map="blocked",key="23",field=""} 1"#,
        "uxdp_kernel_copy_lag_seconds ",
    ] {
        assert!(metrics.contains(&format!("\n{line}")), "no `{line}` in {metrics}");
    }
    service.signal(Signal::TERM);
    service.finish().text();
    assert!(!stream.passes(BLOCKED), "the kernel has taken over");
}

#[test]
fn a_dump_loads_into_the_object_that_it_came_from() {
    needs_root!();
    let (machine, _) = guarded();
    machine.compile(
        "nested.o",
        "#define ARRAY { __uint(type, BPF_MAP_TYPE_ARRAY); __uint(max_entries, 1); __type(key, __u32); __type(value, __u32); }
        struct ARRAY a_name_that_the_kernel_cuts SEC(\".maps\");
        struct inner ARRAY;
        struct { __uint(type, BPF_MAP_TYPE_ARRAY_OF_MAPS); __uint(max_entries, 2); __type(key, __u32); __array(values, struct inner); } outer SEC(\".maps\");
        SEC(\"xdp\") int verdict(struct xdp_md *ctx) {
            __u32 zero = 0, *slot = bpf_map_lookup_elem(&a_name_that_the_kernel_cuts, &zero), *found;
            void *inner = slot ? bpf_map_lookup_elem(&outer, slot) : 0;
            return inner && (found = bpf_map_lookup_elem(inner, &zero)) ? *found : XDP_ABORTED;
        }",
    );
    machine.write("one.pcap", uxdp_testkit::packets::pcap(&[vec![0; 64]]));
    machine.shell(
        "cd /sys/fs/bpf; x bpftool prog load $OLDPWD/nested.o program pinmaps maps
        x bpftool map create inner type array key 4 value 4 entries 1 name made_later
        x bpftool map update pinned inner key 0 0 0 0 value 3 0 0 0
        x bpftool map update pinned maps/outer key 1 0 0 0 value pinned inner
        x bpftool map update pinned maps/a_name_that_the_kernel_cuts key 0 0 0 0 value 1 0 0 0
        uxdp map dump --json > $OLDPWD/state.json",
    );
    assert_eq!(
        machine.run("run nested.o --maps state.json --pcap one.pcap --json").json()["actions"]["tx"],
        1
    );
}
