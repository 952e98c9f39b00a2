//! What lives how long, and what happens to the traffic meanwhile.

use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;
use uxdp_testkit::needs_root;
use uxdp_testkit::wire::Wire;

use super::loaders::{ControlPlane, build_skeleton};
use super::{Machine, tagged};
use crate::running::{Running, count, eventually};
use crate::scaled;

/// Stamps each frame from a map, and sends it back.
fn stamper(stamp: u8) -> String {
    format!(
        "struct {{ __uint(type, BPF_MAP_TYPE_HASH); __uint(max_entries, 4096); __type(key, __u32); __type(value, __u8);
            __uint(pinning, LIBBPF_PIN_BY_NAME); }} stamps SEC(\".maps\");
        SEC(\"xdp\") int stamp(struct xdp_md *ctx) {{
            __u32 zero = 0;
            __u8 *stored = bpf_map_lookup_elem(&stamps, &zero), bytes[] = {{{stamp}, stored ? *stored : 0}};
            bpf_xdp_store_bytes(ctx, 14, bytes, 2);
            return XDP_TX;
        }}"
    )
}

fn stamp(machine: &Machine) -> [u8; 2] {
    machine.wire.send(&tagged(0, 64));
    *machine.wire.receive()[14..].first_chunk().unwrap()
}

#[test]
fn replacements_and_killed_control_planes_lose_no_frame() {
    needs_root!();
    let machine = Machine::with(&[]);
    [1, 2].iter().for_each(|number| machine.compile(&format!("{number}.o"), &stamper(*number)));
    machine.shell(
        "x bpftool prog load 1.o /sys/fs/bpf/1; x bpftool net attach xdp pinned /sys/fs/bpf/1 dev near
        x bpftool map update pinned /sys/fs/bpf/stamps key 0 0 0 0 value 9",
    );
    let busy = "while :; do
        for n in 2 1; do bpftool prog load $n.o /sys/fs/bpf/$$; bpftool net attach xdp pinned /sys/fs/bpf/$$ dev near overwrite; rm /sys/fs/bpf/$$; done
        bpftool map update pinned /sys/fs/bpf/stamps key 0 0 0 0 value 9
    done";
    machine.write("busy", busy);
    let (mut rng, mut seen, mut sent) = (fastrand::Rng::with_seed(1), [false; 2], 0);
    let mut rounds = 0;
    while rounds < scaled(10, 300) || seen != [true; 2] {
        let mut command = machine.command("exec -- sh busy");
        let mut dataplane =
            Running::spawn(std::os::unix::process::CommandExt::process_group(&mut command, 0));
        for _ in 0..rng.usize(..2000) {
            let [program, stored] = stamp(&machine);
            assert_eq!(stored, 9);
            (seen[usize::from(program) - 1], sent) = (true, sent + 1);
        }
        rustix::process::kill_process_group(Pid::from_child(dataplane.child()), Signal::KILL).unwrap();
        rounds += 1;
        assert!(rounds < 1000, "the program was never replaced");
    }
    machine.expect("tx", sent);
    assert_eq!(machine.stats()["drops"], json!({}));
}

#[test]
fn a_pin_keeps_the_instance_and_a_stop_gives_its_contents_back() {
    needs_root!();
    let machine = Machine::with(&[]);
    machine.compile("1.o", &stamper(1));
    // What the map has before the program is loaded comes along.
    machine.shell(
        "bpftool map create /sys/fs/bpf/stamps type hash key 4 value 1 entries 4096 name stamps
        for key in 0 1; do bpftool map update pinned /sys/fs/bpf/stamps key $key 0 0 0 value 5; done
        x bpftool prog load 1.o /sys/fs/bpf/1",
    );
    // Even a tool outside can attach it.
    machine.shell("ip link set dev near xdp pinned /sys/fs/bpf/1; rm /sys/fs/bpf/1");
    eventually(|| machine.stats()["ports"] == "af_xdp near");
    assert_eq!(stamp(&machine), [1, 5]);

    machine.shell(
        "x ip link set dev near xdp off
        x bpftool map delete pinned /sys/fs/bpf/stamps key 1 0 0 0
        x bpftool map update pinned /sys/fs/bpf/stamps key 0 0 0 0 value 6",
    );
    eventually(|| machine.stats()["programs"] == json!([]));
    machine.shell(
        "x bpftool prog load 1.o /sys/fs/bpf/1; x bpftool net attach xdp pinned /sys/fs/bpf/1 dev near",
    );
    assert_eq!(stamp(&machine), [1, 6]);

    machine.run("stop").text();
    assert!(!machine.has_program() && !machine.has_instance());
    let left = machine.try_shell("bpftool -j map dump pinned /sys/fs/bpf/stamps").json();
    assert_eq!(left, json!([{"key": ["0x00", "0x00", "0x00", "0x00"], "value": ["0x06"]}]));
}

#[test]
fn a_link_ends_with_its_process_and_a_crash_opens_or_closes() {
    needs_root!();
    let machine = Machine::with(&["macswap"]);
    build_skeleton(&machine);
    let mut dataplane = ControlPlane(Running::spawn(&mut machine.command("exec -- ./skeleton near 1")));
    dataplane.until("ready");
    assert!(machine.has_program());
    dataplane.0.signal(Signal::KILL);
    eventually(|| !machine.has_program() && !machine.has_instance());

    machine.shell("ip address add 192.0.2.1/24 dev near");
    machine.wire.far.shell("ip address add 192.0.2.2/24 dev far");
    for (policy, ping) in [("closed", "! ping -c 1 -W 0.3"), ("open", "ping -c 1 -w 20")] {
        machine.shell(&format!(
            "uxdp exec --on-exit {policy} -- ip -force link set dev near xdp obj macswap.o sec xdp"
        ));
        kill_process(Pid::from_raw(count(&machine.stats()["pid"]) as i32).unwrap(), Signal::KILL).unwrap();
        eventually(|| !machine.has_instance());
        machine.wire.far.shell(&format!("{ping} 192.0.2.1"));
    }
}

#[test]
fn interfaces_have_programs_of_their_own_and_come_and_go() {
    needs_root!();
    let machine = Machine::with(&["macswap"]);
    let other = Wire::add("other", 2, 1500);
    machine.compile(
        "forward.o",
        "struct { __uint(type, BPF_MAP_TYPE_DEVMAP); __uint(max_entries, 1); __type(key, __u32);
            __type(value, struct bpf_devmap_val); } ports SEC(\".maps\");
        SEC(\"xdp\") int forward(struct xdp_md *ctx) { return bpf_redirect_map(&ports, 0, XDP_TX); }
        SEC(\"xdp/devmap\") int leave(struct xdp_md *ctx) { __u8 mark = 42; bpf_xdp_store_bytes(ctx, 14, &mark, 1); return XDP_PASS; }",
    );
    machine.shell(
        "x bpftool prog loadall forward.o /sys/fs/bpf/all pinmaps /sys/fs/bpf/maps
        x bpftool net attach xdp pinned /sys/fs/bpf/all/forward dev near
        x ip link set dev other xdp obj macswap.o sec xdp",
    );
    // No tool of Debian's can give a device a program.
    machine.write(
        "device.c",
        "#include <bpf/bpf.h>\n#include <net/if.h>
        int main(void) {
            int key = 0, value[] = {if_nametoindex(\"other\"), bpf_obj_get(\"/sys/fs/bpf/all/leave\")};
            return bpf_map_update_elem(bpf_obj_get(\"/sys/fs/bpf/maps/ports\"), &key, value, 0);
        }",
    );
    machine.shell("cc device.c -o device -lbpf; x ./device");
    machine.wire.send(&tagged(1, 64));
    assert_eq!(other.receive()[14..16], [42, 1]);
    other.send(&tagged(2, 64));
    assert_eq!(other.receive()[..6], tagged(2, 64)[6..12]);

    machine.shell("ip link delete dev other");
    eventually(|| machine.stats()["ports"] == "af_xdp near");
    machine.shell("x true");
    machine.wire.send(&tagged(3, 64));
    assert_eq!(machine.wire.receive(), tagged(3, 64), "the kernel has emptied the entry");

    // The same instance serves another namespace, which the command enters by itself.
    machine.shell(&format!(
        "x nsenter --net={} ip link set dev far xdp obj macswap.o sec xdp",
        machine.wire.far.path()
    ));
    assert_eq!(machine.stats()["interfaces"].as_array().unwrap().len(), 2);
}

#[test]
fn an_interface_is_followed_into_another_namespace() {
    needs_root!();
    let machine = Machine::with(&["macswap"]);
    machine.shell(
        "x ip link set dev near xdp obj macswap.o sec xdp
        ip netns add away; ip link set dev near netns away; ip -n away link set dev near up",
    );
    eventually(|| {
        machine.wire.send(&tagged(1, 64));
        count(&machine.stats()["sent"]) > 0
    });
    assert_eq!(machine.wire.receive()[..6], tagged(1, 64)[6..12]);
}
