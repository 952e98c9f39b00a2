//! Debian's own tools, each call a process of its own.

use serde_json::{Value, json};
use uxdp_testkit::{needs_root, packets};

use super::{Machine, tagged};
use crate::running::eventually;

#[test]
fn xdp_filter_filters_and_counts() {
    needs_root!();
    for mode in ["", "--dpdk"] {
        let machine = Machine::with(&[]);
        machine.shell(&format!(
            "ip address add 192.0.2.1/24 dev near; uxdp exec {mode} -- xdp-filter load near"
        ));
        let far = &machine.wire.far;
        far.shell("ip address add 192.0.2.2/24 dev far; ping -c 1 -w 20 192.0.2.1");

        machine.shell("x xdp-filter port 9; x xdp-filter ip --mode src 192.0.2.3");
        far.run(|| {
            let socket = std::net::UdpSocket::bind("192.0.2.2:0").unwrap();
            (0..3).for_each(|_| _ = socket.send_to(b"filtered", "192.0.2.1:9").unwrap());
        });
        machine.expect("drop", 3);
        far.shell("ip address add 192.0.2.3/24 dev far; ! ping -c 2 -i 0.02 -W 0.2 -I 192.0.2.3 192.0.2.1");
        machine.expect("drop", 5);
        let status = machine.shell("x xdp-filter status");
        let hits =
            |rule| status.lines().find(|line| line.trim().starts_with(rule))?.split_whitespace().last();
        assert_eq!((hits("9 "), hits("192.0.2.3")), (Some("3"), Some("2")), "{status}");
        assert!(status.contains("tcp,udp,ipv6,ipv4,ethernet,allow"), "{status}");

        machine.shell("x xdp-filter unload near");
        assert!(!machine.has_program());
        far.shell("ping -c 1 -w 20 -I 192.0.2.3 192.0.2.1");
        eventually(|| !machine.has_instance());
    }
}

#[test]
fn xdp_loader_and_ip_attach_replace_and_detach() {
    needs_root!();
    let ways = [
        ("xdp-loader load near macswap.o", "xdp-loader unload near --all"),
        ("xdp-loader load --mode skb near macswap.o", "xdp-loader unload near --all"),
        ("ip link set dev near xdp obj macswap.o sec xdp", "ip link set dev near xdp off"),
    ];
    for (attach, detach) in ways {
        let (machine, frame) = (Machine::with(&["macswap"]), tagged(1, 100));
        let outcome = machine.try_shell(&format!("uxdp exec --on-exit open -- {attach}"));
        assert!(outcome.status == 0 && !outcome.stderr.contains("uxdp"), "{}", outcome.stderr);
        machine.wire.send(&frame);
        assert_eq!(machine.wire.receive(), [&frame[6..12], &frame[..6], &frame[12..]].concat());
        machine.expect("tx", 1);
        assert!(machine.shell("x xdp-loader status near").contains("macswap"));
        assert_eq!(
            machine.stats()["interfaces"],
            json!([{"name": "near", "program": "macswap", "error": null}])
        );
        machine.shell(&format!("x {detach}"));
        assert!(!machine.has_program());
        eventually(|| !machine.has_instance());
    }
}

#[test]
fn bpftool_loads_attaches_edits_and_runs() {
    needs_root!();
    let machine = Machine::with(&["firewall"]);
    machine.shell(
        "x bpftool prog load firewall.o /sys/fs/bpf/firewall pinmaps /sys/fs/bpf/maps
        x bpftool net attach xdp pinned /sys/fs/bpf/firewall dev near
        x bpftool map update pinned /sys/fs/bpf/maps/blocked key 192 0 2 7 value 0 0 0 0 0 0 0 0",
    );
    let frame = packets::ipv4([192, 0, 2, 7], [192, 0, 2, 1], 17, &[0; 30]);
    (0..4).for_each(|_| machine.wire.send(&frame));
    machine.expect("drop", 4);

    machine.write("frame", &frame);
    let run = machine
        .try_shell("x bpftool -j prog run pinned /sys/fs/bpf/firewall data_in frame repeat 1000")
        .json();
    assert_eq!((&run["retval"], &machine.stats()["test_runs"]), (&json!(1), &json!(1000)));
    let dump =
        |by| machine.try_shell(&format!("{by} bpftool -j map dump pinned /sys/fs/bpf/maps/blocked")).json();
    assert_eq!(dump("x")[0]["formatted"]["value"], 1004);
    assert_eq!(
        dump("")[0]["formatted"]["value"],
        0,
        "the kernel's map has only what the control plane wrote"
    );
    assert_eq!(machine.run("map lookup blocked key 192.0.2.7 --json").json()["formatted"]["value"], 1004);
    machine.run("map update blocked key 192.0.2.8 value 5").text();
    assert_eq!(dump("x").as_array().unwrap().len(), 2);

    // What it says of the program is what it says of the same one in the kernel.
    machine.shell("bpftool prog load firewall.o /sys/fs/bpf/plain");
    let show = |what| {
        let program = machine.try_shell(&format!("x bpftool -j prog show pinned /sys/fs/bpf/{what}")).json();
        let maps = program["map_ids"].as_array().unwrap().len();
        ["name", "tag", "bytes_xlated", "gpl_compatible"]
            .map(|key| program[key].clone())
            .into_iter()
            .chain([maps.into()])
            .collect::<Value>()
    };
    assert_eq!(show("firewall"), show("plain"));
    assert!(
        machine
            .shell("x bpftool prog dump xlated pinned /sys/fs/bpf/firewall")
            .contains("; int firewall(struct xdp_md *ctx)")
    );
}

#[test]
fn an_instance_of_exec_serves_metrics() {
    needs_root!();
    let machine = Machine::with(&["macswap"]);
    machine.shell("ip link set lo up; uxdp exec --metrics 127.0.0.1:9464 -- ip link set dev near xdp obj macswap.o sec xdp");
    machine.wire.send(&super::tagged(1, 64));
    machine.expect("tx", 1);
    let text =
        machine.shell("curl --silent --fail --noproxy '*' --max-time 20 http://127.0.0.1:9464/metrics");
    assert!(text.contains(r#"action="tx"} 1"#) && text.contains(r#"uxdp_info{program="macswap""#), "{text}");
    machine.try_shell("uxdp exec --metrics 127.0.0.1:9465 -- true").fails(1, "--metrics");
}
