//! What is refused, forced and counted when an interface is taken over. `conformance` has the traffic itself.

use std::net::UdpSocket;
use std::process::Command;

use rustix::process::Signal;
use serde_json::json;
use uxdp_testkit::sniffer::Sniffer;
use uxdp_testkit::wire::{Namespace, Wire};
use uxdp_testkit::{enter_new_mounts, needs_root, packets, shell};

use crate::Workspace;
use crate::host::give_addresses;
use crate::live::numbered;
use crate::running::{MODES, Running, count, eventually};

#[test]
fn devices_without_ethernet_are_refused_by_name() {
    needs_root!();
    let workspace = Workspace::with(&["counter"]);
    Namespace::enter_new();
    shell("ip tuntap add tunnel mode tun; ip link add overlay type vxlan external dstport 4789");
    for (name, why) in
        [("tunnel", "a tun device"), ("lo", "the loopback device"), ("overlay", "external mode")]
    {
        for kind in ["", "--dpdk"] {
            workspace.run(&format!("run counter.o {kind} --iface {name}")).fails(1, why);
        }
        assert!(workspace.run(&format!("doctor --iface {name}")).stdout.contains(why));
    }
    assert!(!shell("ip link").contains("xdp"));
}

#[test]
fn any_of_an_interfaces_names_finds_it() {
    needs_root!();
    let (workspace, _wire, long) = (Workspace::with(&["counter"]), Wire::new(1), "n".repeat(127));
    shell(&format!("ip link property add dev near altname {long}"));
    Running::until(&workspace, &format!("run counter.o --json --iface {long}"), &["near: AF_XDP"])
        .interrupt();
    workspace.run(&format!("run counter.o --iface {long}x")).fails(1, "there is no interface");
    workspace.run(&format!("run counter.o --iface near {long}")).fails(1, "twice");
}

#[test]
fn a_forced_mode_is_got_or_the_start_fails() {
    needs_root!();
    let (workspace, _wire) = (Workspace::with(&["counter"]), Wire::new(1));
    shell("ip link add bridge up type bridge");
    let fails = |flags: &str, why| workspace.run(&format!("run counter.o {flags}")).fails(1, why);
    fails("--iface near --zero-copy on", "the driver has no zero-copy");
    fails("--iface near --zero-copy on --dpdk", "DPDK got copy mode");
    fails("--iface near --zero-copy on --xdp-mode generic", "generic XDP has no zero-copy");
    fails("--iface bridge --zero-copy on", "needs native XDP");
    fails("--iface bridge --xdp-mode native", "does not support XDP in native mode");
    assert!(!shell("ip link").contains("xdp"));

    let starts = |flags: &str, hook: &str, said: &str| {
        let mut uxdp = Running::spawn(&mut workspace.command(&format!("run counter.o --json {flags}")));
        let log = uxdp.logs(&["AF_XDP in"]);
        assert!(log.contains(said) && shell("ip link").contains(hook), "{flags}: {log}");
        uxdp.interrupt();
    };
    starts("--iface near --xdp-mode native --zero-copy off", " xdp ", "copy mode (as asked)");
    starts("--iface near --xdp-mode generic", " xdpgeneric ", "behind generic XDP");
    starts("--iface bridge", " xdpgeneric ", "warning: bridge: using generic XDP");

    // veth wants a receive queue for each of its peer's transmit queues.
    shell("ip link add few numrxqueues 1 up type veth peer name many numtxqueues 4 numrxqueues 4");
    shell("ethtool -L many tx 4");
    starts("--iface few", " xdpgeneric ", "not less than peer tx queues\"; change the number of queues");
}

#[test]
fn a_new_queue_is_served_or_its_frames_are_dropped_and_counted() {
    needs_root!();
    let workspace = Workspace::with(&["counter"]);
    for mode in MODES {
        let wire = Wire::new(4);
        let set_queues = |count| {
            shell(&format!("ethtool -L near rx {count} tx {count}"));
            wire.far.shell(&format!("ethtool -L far rx {count} tx {count}"));
        };
        set_queues(2);
        give_addresses("near", &wire.far);
        wire.far.shell(&format!(
            "ip neighbour add 192.0.2.1 dev far lladdr {}",
            shell("ip -br link show near | awk '{ printf $3 }'")
        ));
        let socket = UdpSocket::bind("192.0.2.1:9").unwrap();
        let mut uxdp = Running::data_plane(&workspace, "counter.o --set verdict=XDP_DROP --steer udp", mode);
        set_queues(4);
        uxdp.logs(&["now has 4 queues"]);
        eventually(|| wire.far.shell("ip link show far").contains("state UP"));
        wire.far.run(|| {
            (0..200)
                .for_each(|_| _ = UdpSocket::bind("0.0.0.0:0").unwrap().send_to(b"x", "192.0.2.1:9").unwrap())
        });
        let stats = uxdp.interrupt();
        let (served, unserved) = (count(&stats["packets"]), count(&stats["drops"]["unserved"]));
        assert!(
            served > 0 && (unserved > 0) == mode.contains("--dpdk") && served + unserved == 200,
            "{mode}: {stats}"
        );
        socket.set_nonblocking(true).unwrap();
        assert!(socket.recv(&mut [0; 8]).is_err(), "{mode}: a frame got past the program");
    }
}

#[test]
fn frames_that_cannot_leave_are_not_counted_as_sent() {
    needs_root!();
    let workspace = Workspace::with(&["macswap"]);
    for (mode, near_end) in MODES.into_iter().flat_map(|mode| [(mode, true), (mode, false)]) {
        let wire = Wire::new(1);
        let mut uxdp = Running::data_plane(&workspace, "macswap.o", mode);
        uxdp.signal(Signal::STOP);
        eventually(|| shell(&format!("ps -L -o state= -p {}", uxdp.id())).lines().all(|state| state == "T"));
        numbered(100).iter().for_each(|frame| wire.send(frame));
        _ = if near_end {
            shell("ip link set dev near down")
        } else {
            wire.far.shell("ip link set dev far down")
        };
        uxdp.signal(Signal::CONT);
        let stats = uxdp.interrupt();
        assert_eq!((&stats["sent"], &stats["drops"]), (&json!(0), &json!({"tx_failed": 100})), "{mode}");
    }
}

#[test]
fn without_a_way_to_the_host_only_a_program_that_needs_none_starts() {
    needs_root!();
    let (workspace, wire) = (Workspace::with(&["counter"]), Wire::new(1));
    workspace.compile("drop.o", "SEC(\"xdp\") int test(struct xdp_md *ctx) { return XDP_DROP; }");
    enter_new_mounts();
    shell("mount -t tmpfs tmpfs /dev/net");
    Running::until(&workspace, "run counter.o --json --iface near", &["passed frames will be lost"]);
    give_addresses("near", &wire.far);
    workspace.run("run counter.o --iface near").fails(1, "modprobe tun");
    assert!(!shell("ip link").contains("xdp"));
    Running::data_plane(&workspace, "drop.o", "--iface near").interrupt();
}

#[test]
fn merged_datagrams_reach_the_host_one_by_one() {
    needs_root!();
    let (workspace, wire) = (Workspace::with(&["counter"]), Wire::new(1));
    shell("ip link add name bridge up type bridge; ip link set dev near master bridge");
    give_addresses("bridge", &wire.far);
    let uxdp = Running::data_plane(&workspace, "counter.o", "--iface bridge");
    let (receiver, sender) =
        (UdpSocket::bind("192.0.2.1:9").unwrap(), wire.far.run(|| UdpSocket::bind("0.0.0.0:0")).unwrap());
    receiver.set_read_timeout(Some(std::time::Duration::from_secs(20))).unwrap();
    uxdp_testkit::wire::set_segment_size(&sender, 100);
    sender.send_to(&[7; 950], "192.0.2.1:9").unwrap();
    let sizes = [(); 10].map(|()| receiver.recv(&mut [0; 2000]).unwrap());
    assert_eq!(sizes, [100, 100, 100, 100, 100, 100, 100, 100, 100, 50]);
    assert_eq!(uxdp.interrupt()["drops"], json!({}));
}

#[test]
fn exec_keeps_the_tags_of_a_bridged_veth_and_obeys_forced_modes() {
    needs_root!();
    let (workspace, wire) = (Workspace::with(&[]), Wire::new(1));
    // It drops what has a tag that it can see.
    workspace.compile(
        "untagged.o",
        "SEC(\"xdp\") int test(struct xdp_md *ctx) { __u8 type = 0; bpf_xdp_load_bytes(ctx, 12, &type, 1); return type == 0x81 ? XDP_DROP : XDP_PASS; }",
    );
    wire.far.shell(
        "ip link add outer type veth peer name inner; ip link add bridge up type bridge mcast_snooping 0
        ip link set dev outer up; for port in inner far; do ip link set dev $port up master bridge; done",
    );
    // A filter takes the frames here, after tcpdump's place. So they are watched on a device above.
    shell("ip link add bridge up type bridge mcast_snooping 0; ip link set dev near master bridge");
    let attach =
        |flags| workspace.run(&format!("exec {flags} -- ip link set dev near xdpdrv obj untagged.o sec xdp"));
    let mut frame = packets::ethernet(0x8100, &[&[0, 5, 0x88, 0xb5][..], &[7; 60]].concat());
    frame[..6].fill(0xff);
    let (sender, host) = (wire.far.run(|| Sniffer::on("outer")), Sniffer::on("bridge"));
    attach("").text();
    eventually(|| {
        sender.send(&frame, Default::default())
            && std::iter::from_fn(|| host.next()).any(|arrival| arrival.bytes == frame)
    });
    assert!(count(&workspace.run("stats --json").json()["passed"]) > 0);
    workspace.run("exec --zero-copy off -- true").fails(1, "--zero-copy");
    workspace.run("stop").text();

    for (flags, why) in
        [("--zero-copy on", "get zero-copy on near"), ("--xdp-mode generic", "attached in native mode")]
    {
        attach(flags).fails(1, why);
        workspace.run("stop");
        assert!(!shell("ip link").contains("xdp"));
    }
}

#[test]
fn a_dpdk_port_and_its_tap_get_the_mtu() {
    needs_root!();
    let (workspace, _wire) = (Workspace::with(&["counter"]), Wire::new(1));
    let uxdp = Running::data_plane(&workspace, "counter.o", "--dpdk --mtu 3000 -- --vdev net_null0");
    assert!(shell("ip link show uxdp0").contains("mtu 3000"));
    uxdp.interrupt();
    workspace.run("run counter.o --dpdk --mtu 9000 -- --vdev net_null0").fails(1, "`xdp.frags`");
    workspace.run("run counter.o --dpdk --mtu 1400 --iface near").fails(1, "ip link set dev near mtu 1400");
    workspace.run("run counter.o --mtu 1400 --iface near").fails(2, "--dpdk");
}

#[test]
fn the_doctor_knows_uxdps_own_program() {
    needs_root!();
    let (workspace, _wire) = (Workspace::with(&["counter"]), Wire::new(1));
    let says = |text| assert!(workspace.run("doctor --iface near").stdout.contains(text), "not `{text}`");
    says("near: native XDP (veth)");
    says("near: its buffers lock 68 MB");
    let uxdp = Running::data_plane(&workspace, "counter.o --on-exit closed", MODES[0]);
    says("uxdp's, which a running instance serves");
    drop(uxdp);
    eventually(|| !shell("ip link").contains("uxdph"));
    says("left by an instance that has died");
    let object = workspace.path("counter.o");
    assert!(
        Command::new("ip")
            .args("-force link set dev near xdp obj".split(' '))
            .arg(object)
            .args(["sec", "xdp"])
            .status()
            .unwrap()
            .success()
    );
    says("near: `counter`");
}
