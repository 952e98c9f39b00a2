//! `XDP_PASS` and `--steer`, with veth's offloads left on.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream, UdpSocket};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use serde_json::json;
use uxdp_testkit::sniffer::Sniffer;
use uxdp_testkit::wire::{Namespace, Wire};
use uxdp_testkit::{eventually, needs_root, packets, shell};

use crate::running::{MODES, Running, count};
use crate::{Workspace, scaled};

const TIMEOUT: Option<Duration> = Some(Duration::from_secs(20));
const HOSTS: [&str; 2] = ["192.0.2.1", "2001:db8::1"];

pub fn give_addresses(near: &str, far: &Namespace) {
    shell(&format!("ip address add 192.0.2.1/24 dev {near}; ip address add 2001:db8::1/64 dev {near} nodad"));
    far.shell("ip address add 192.0.2.2/24 dev far; ip address add 2001:db8::2/64 dev far nodad");
}

/// Sends a seeded stream from the far side, and checks every byte of it here.
pub fn transfer(far: &Namespace, host: &str, megabytes: usize) {
    let listener = TcpListener::bind((host, 0)).unwrap();
    let mut sender =
        far.run(|| TcpStream::connect_timeout(&listener.local_addr().unwrap(), TIMEOUT.unwrap())).unwrap();
    let block = |number: usize| {
        let mut bytes = vec![0; 1 << 20];
        fastrand::Rng::with_seed(number as u64).fill(&mut bytes);
        bytes
    };
    let (mut receiver, mut received) = (listener.accept().unwrap().0, block(0));
    receiver.set_read_timeout(TIMEOUT).unwrap();
    sender.set_write_timeout(TIMEOUT).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| (0..megabytes).for_each(|number| sender.write_all(&block(number)).unwrap()));
        for number in 0..megabytes {
            receiver.read_exact(&mut received).unwrap();
            assert!(received == block(number), "megabyte {number} differs");
        }
    });
}

/// Sends a datagram from the far side. Returns the socket that it is for.
fn datagram(far: &Namespace, host: &str, port: u16, size: usize) -> UdpSocket {
    let socket = UdpSocket::bind((host, port)).unwrap();
    socket.set_read_timeout(TIMEOUT).unwrap();
    let any = if host.contains(':') { "[::]:0" } else { "0.0.0.0:0" };
    far.run(|| UdpSocket::bind(any)).unwrap().send_to(&vec![7; size], socket.local_addr().unwrap()).unwrap();
    socket
}

fn everything_reaches_the_host(far: &Namespace, megabytes: usize) {
    for host in HOSTS {
        let report = far.shell(&format!("ping -c 3 -i 0.01 -w 20 {host}"));
        assert!(report.contains(" 3 received") && !report.contains("DUP"), "{report}");
        transfer(far, host, megabytes);
        // The last is sent in fragments.
        for size in [1, 1001, 20_000] {
            assert_eq!(datagram(far, host, 0, size).recv(&mut [0; 1 << 16]).unwrap(), size);
        }
    }
}

#[test]
fn passed_frames_reach_the_host_on_their_own_interface() {
    needs_root!();
    let workspace = Workspace::with(&[]);
    workspace.compile("pass.o", "SEC(\"xdp.frags\") int test(struct xdp_md *ctx) { return XDP_PASS; }");
    for (mode, mtu) in MODES.into_iter().flat_map(|mode| [(mode, 1500), (mode, 9000)]) {
        Namespace::enter_new();
        let wire = Wire::add("near", 2, mtu);
        give_addresses("near", &wire.far);
        // Strict filtering drops whatever seems to come in through another device.
        shell("echo 1 > /proc/sys/net/ipv4/conf/all/rp_filter");
        let (uxdp, megabytes) = (Running::data_plane(&workspace, "pass.o", mode), scaled(8, 1024));
        everything_reaches_the_host(&wire.far, megabytes);
        let stats = uxdp.interrupt();
        assert!(count(&stats["passed"]) > (2 * megabytes as u64) << 20 >> 14, "{mode}: {stats}");
        assert!(
            !shell("ip link; tc filter show dev near ingress").contains("xdp"),
            "{mode} left something behind"
        );
    }
}

#[test]
fn a_driver_without_xdp_passes_each_frame_once() {
    needs_root!();
    let (workspace, wire) = (Workspace::with(&["counter"]), Wire::new(1));
    shell("ip link add name bridge0 up type bridge; ip link set dev near master bridge0");
    give_addresses("bridge0", &wire.far);
    let uxdp = Running::until(
        &workspace,
        "run counter.o --iface bridge0 --json --duration 60s",
        &["behind generic XDP"],
    );
    let report = wire.far.shell("ping -c 5 -i 0.01 -w 20 192.0.2.1");
    assert!(report.contains(" 5 received") && !report.contains("DUP"), "{report}");
    assert!((5..100).contains(&count(&uxdp.interrupt()["passed"])));
}

#[test]
fn a_dpdk_port_has_a_tap_device_in_both_directions() {
    needs_root!();
    Namespace::enter_new();
    let (workspace, far) = (Workspace::with(&["counter"]), Namespace::behind("unused", "unused", ""));
    let uxdp = Running::data_plane(&workspace, "counter.o", "--dpdk -- --vdev net_tap0,iface=far");
    // DPDK gives its own side of this device the same address as the kernel's.
    shell(&format!("ip link set dev far address 02:00:00:00:00:02 netns {}", far.path()));
    far.shell("ip link set dev far up");
    give_addresses("uxdp0", &far);
    everything_reaches_the_host(&far, 4);
    assert!(shell("ping -c 1 -w 20 192.0.2.2").contains(" 1 received"));
    let stats = uxdp.interrupt();
    assert!(count(&stats["from_host"]) > 10 && stats["sent"] == 0, "{stats}");
}

#[test]
fn only_steered_traffic_leaves_the_kernel() {
    needs_root!();
    let workspace = Workspace::with(&["counter"]);
    for (mode, mtu) in [(MODES[0], 1500), (MODES[1], 1500), (MODES[1], 9000)] {
        Namespace::enter_new();
        let wire = Wire::add("near", 1, mtu);
        give_addresses("near", &wire.far);
        let mut uxdp = Running::data_plane(
            &workspace,
            "counter.o --set verdict=XDP_DROP --steer udp:443,8000-8001,tcp:7",
            mode,
        );
        // Nothing else depends on the process.
        uxdp.signal(rustix::process::Signal::STOP);
        everything_reaches_the_host(&wire.far, 1);
        for (host, port) in HOSTS
            .into_iter()
            .flat_map(|host| [7, 442, 443, 444, 7999, 8000, 8001, 8002].map(|port| (host, port)))
        {
            let socket = datagram(&wire.far, host, port, 10);
            if ![443, 8000, 8001].contains(&port) {
                socket.recv(&mut [0; 10]).unwrap();
            }
        }
        uxdp.signal(rustix::process::Signal::CONT);
        let stats = uxdp.interrupt();
        assert_eq!((&stats["packets"], &stats["actions"]["drop"]), (&json!(6), &json!(6)), "{mode}");
    }
    workspace.run("run counter.o --iface near --steer udp:70000").fails(2, "udp:443");
    workspace
        .run("run counter.o --dpdk --steer udp:1 -- --vdev net_null0")
        .fails(1, "needs a kernel interface");
}

#[test]
fn a_packet_socket_brings_no_frame_of_another_interface() {
    needs_root!();
    Namespace::enter_new();
    let (workspace, _wire) = (Workspace::with(&["counter"]), Wire::add("near", 1, 9000));
    shell("ip link set lo up");
    let (socket, is_ready) = (UdpSocket::bind("127.0.0.1:0").unwrap(), AtomicBool::new(false));
    for mode in ["--dpdk --iface near", "--dpdk -- --vdev net_af_packet0,iface=near"] {
        is_ready.store(false, Relaxed);
        let uxdp = std::thread::scope(|scope| {
            scope.spawn(|| {
                for _ in (0..200_000).take_while(|_| !is_ready.load(Relaxed)) {
                    socket.send_to(b"private", socket.local_addr().unwrap()).unwrap();
                    std::thread::sleep(Duration::from_micros(100));
                }
            });
            (Running::data_plane(&workspace, "counter.o", mode), is_ready.store(true, Relaxed)).0
        });
        let stats = uxdp.interrupt();
        assert_eq!((&stats["packets"], &stats["drops"]), (&json!(0), &json!({})), "{mode}");
    }
}

#[test]
fn steering_takes_addresses_and_leaves_what_is_negated() {
    needs_root!();
    let (workspace, wire) = (Workspace::with(&["macswap"]), Wire::new(1));
    let to = |host: u8, source: u8, port: u8| {
        packets::ipv4([198, 51, 100, source], [203, 0, 113, host], 17, &[0, 9, 0, port, 0, 8, 0, 0])
    };
    let frames = [to(1, 1, 53), to(15, 1, 22), to(16, 1, 53), to(1, 200, 53)];
    for (list, taken) in [
        ("203.0.113.0/28", [0, 1, 3].as_slice()),
        ("!udp:22", &[0, 2, 3]),
        ("203.0.113.1,!from:198.51.100.128/25", &[0]),
    ] {
        for flags in ["", "--on-exit kernel"] {
            let (uxdp, far) = (
                Running::data_plane(&workspace, "macswap.o", &format!("--iface near --steer {list} {flags}")),
                wire.far.run(|| Sniffer::on("far")),
            );
            eventually(|| workspace.run("stats --check").status == 0);
            frames.iter().for_each(|frame| wire.send(frame));
            let mut echoed = Vec::new();
            eventually(|| {
                echoed.extend(far.next().and_then(|echo| {
                    frames.iter().position(|frame| echo.bytes[14..].starts_with(&frame[14..]))
                }));
                echoed.len() == taken.len()
            });
            workspace.run("stop --leave open").text();
            assert_eq!(
                (&echoed[..], &uxdp.finish().json()["packets"]),
                (taken, &json!(taken.len())),
                "{list} {flags}"
            );
        }
    }
}

#[test]
fn tcp_inside_a_tunnel_reaches_the_host() {
    needs_root!();
    let workspace = Workspace::with(&["counter"]);
    for mode in MODES {
        let wire = Wire::new(1);
        give_addresses("near", &wire.far);
        let tunnel = |own, other| {
            format!(
                "ip link add name tunnel up type vxlan id 1 remote 192.0.2.{other} dstport 4789; ip address add 198.51.100.{own}/24 dev tunnel"
            )
        };
        if shell(&format!("{{ {}; }} 2>&1 || true", tunnel(1, 2))).contains("Unknown device type") {
            return uxdp_testkit::skip("this kernel has no VXLAN");
        }
        wire.far.shell(&tunnel(2, 1));
        let uxdp = Running::data_plane(&workspace, "counter.o", mode);
        transfer(&wire.far, "198.51.100.1", 1);
        assert!(count(&uxdp.interrupt()["passed"]) > 500, "{mode}");
    }
}

#[test]
fn merged_frames_on_a_tunnel_device_are_not_lost_whatever_their_addresses() {
    needs_root!();
    let workspace = Workspace::with(&["counter"]);
    for mode in ["--iface tunnel", "--dpdk --iface tunnel"] {
        let wire = Wire::new(1);
        give_addresses("near", &wire.far);
        let tunnel = |own, other| {
            format!(
                "ip link add name tunnel up type vxlan id 1 remote 192.0.2.{other} dstport 4789
                ip address add 10.0.0.{own}/24 dev tunnel; ip address add 2001:db8:1::{own}/64 dev tunnel nodad"
            )
        };
        if shell(&format!("{{ {}; }} 2>&1 || true", tunnel(1, 2))).contains("Unknown device type") {
            return uxdp_testkit::skip("this kernel has no VXLAN");
        }
        wire.far.shell(&tunnel(2, 1));
        let uxdp = Running::data_plane(&workspace, "counter.o", mode);
        ["10.0.0.1", "2001:db8:1::1"].into_iter().for_each(|host| transfer(&wire.far, host, 1));
        let stats = uxdp.interrupt();
        assert!(count(&stats["passed"]) > 1000 && stats["drops"] == json!({}), "{mode}: {stats}");
    }
}
