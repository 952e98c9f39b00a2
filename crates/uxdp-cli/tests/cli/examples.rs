//! The library's examples, which `cargo test --workspace --all-features` builds.

use std::net::UdpSocket;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use uxdp_testkit::wire::Wire;
use uxdp_testkit::{needs_root, skip};

use crate::host::{give_addresses, transfer};
use crate::running::{Running, assert_balanced, count, eventually};
use crate::{Workspace, scaled};

fn example(workspace: &Workspace, name: &str, args: &str) -> Option<Running> {
    let path = Path::new(env!("CARGO_BIN_EXE_uxdp")).with_file_name("examples").join(name);
    if !path.exists() {
        assert!(std::env::var_os("CI").is_none(), "CI must build the examples");
        skip("it needs `cargo build --examples --all-features`");
        return None;
    }
    let mut command = Command::new(path);
    command
        .args(args.split(' '))
        .current_dir(&workspace.0)
        .env("UXDP_RUNTIME_DIR", workspace.path("instances"));
    Some(Running::spawn(&mut command))
}

#[test]
fn the_gateway_serves_an_independent_client_beside_the_host() {
    needs_root!();
    let (workspace, mut video) = (Workspace::with(&["gateway"]), vec![0; scaled(10, 100) * 1_000_000]);
    fastrand::Rng::with_seed(1).fill(&mut video);
    workspace.write("video", &video);
    for (backend, host) in
        [("uxdp", "192.0.2.1"), ("kernel-xdp", "2001:db8::1"), ("dpdk", "192.0.2.1"), ("kernel", "192.0.2.1")]
    {
        let (wire, downloads) = (Wire::new(2), tempfile::tempdir().unwrap());
        give_addresses("near", &wire.far);
        let args = format!("--backend {backend} --iface near --object gateway.o --root .");
        let Some(mut gateway) = example(&workspace, "quic_gateway", &args) else { return };
        gateway.logs(&["serving"]);
        let dump = (backend != "kernel").then(|| workspace.dump("-w quic -c 200 udp port 4433"));
        let download = format!(
            "timeout 100 gtlsclient -q --exit-on-all-streams-close --download={} {host} 4433 https://localhost/video",
            downloads.path().display()
        );
        std::thread::scope(|scope| {
            scope.spawn(|| wire.far.shell(&download));
            wire.far.shell(&format!("ping -c 3 -i 0.01 -w 20 {host}"));
            transfer(&wire.far, host, 2);
        });
        assert!(std::fs::read(downloads.path().join("video")).unwrap() == video, "{backend}");

        let Some(dump) = dump else { continue };
        dump.finish().json();
        let rows = workspace.fields("quic", "frame.interface_name frame.verdict.ebpf_xdp _ws.col.Protocol");
        assert!(
            rows[0] == "before 4 QUIC" && rows.iter().any(|row| row.starts_with("application 3 ")),
            "{rows:?}"
        );
        // Without timestamps, whose fractions may look like the port.
        let lines = uxdp_testkit::shell(&format!("tcpdump -tnr - < {}", workspace.path("quic").display()));
        assert_eq!(lines.matches(".4433").count(), 200);
        let mut stats = serde_json::Value::Null;
        let outcomes =
            |stats: &serde_json::Value| ["packets", "sent", "passed"].map(|key| count(&stats[key]));
        eventually(|| {
            outcomes(&std::mem::replace(&mut stats, workspace.run("stats --json").json())) == outcomes(&stats)
        });
        assert!(count(&stats["sent"]) as usize > video.len() / 2000, "{stats}");
        assert_balanced(&stats);
        workspace.run("stop").text();
        gateway.finish().text();
    }
}

#[test]
fn the_firewall_blocks_whoever_asks_for_a_forbidden_name() {
    needs_root!();
    let (workspace, wire) = (Workspace::with(&["dns_guard"]), Wire::new(1));
    give_addresses("near", &wire.far);
    let Some(mut firewall) = example(&workspace, "firewall", "dns_guard.o near evil.example") else { return };
    firewall.logs(&["ready"]);
    let (server, client) =
        (UdpSocket::bind("192.0.2.1:53").unwrap(), wire.far.run(|| UdpSocket::bind("0.0.0.0:0")).unwrap());
    server.set_read_timeout(Some(Duration::from_secs(20))).unwrap();
    let ask = |name: &[u8]| client.send_to(&[&[0; 12], name].concat(), "192.0.2.1:53").unwrap();

    assert_eq!(ask(b"\x07notevil\x07example\0"), server.recv(&mut [0; 99]).unwrap());
    ask(b"\x01a\x04EVIL\x07example\0");
    eventually(|| workspace.run("map lookup blocked key 192.0.2.2").status == 0);
    ask(b"\x07notevil\x07example\0");
    eventually(|| workspace.run("stats --json").json()["actions"]["drop"] == 1);
    workspace.run("stop").text();
    assert_eq!(firewall.finish().text(), "2 queries were read\n");
}

#[test]
fn the_comparison_of_two_machines_runs_between_namespaces() {
    needs_root!();
    uxdp_testkit::enter_new_mounts();
    let (workspace, wire) = (Workspace::with(&["macswap", "sink"]), Wire::new(1));
    let build = Path::new(env!("CARGO_BIN_EXE_uxdp")).parent().unwrap();
    if !build.join("examples/zero_loss").exists() {
        assert!(std::env::var_os("CI").is_none(), "CI must build the examples");
        return skip("it needs `cargo build --examples --all-features`");
    }
    let workload = uxdp_testkit::workloads::generate("macswap", 1000, 64).unwrap();
    workspace.write("in.pcap", uxdp_testkit::packets::pcap(&workload.frames));
    workspace.write("maps.json", workload.state);
    let table = uxdp_testkit::shell(&format!(
        "cd {}; ln -s . xdp; ln -s {} release
        UXDP={} UXDP_RUNTIME_DIR=$PWD/instances PROGRAMS=macswap INPUTS=$PWD TRIAL=0.1 STEPS=2 CPU={} \
            {}/../../scripts/two-machines . near far nsenter --net={}",
        workspace.path("").display(),
        build.display(),
        crate::binary(),
        crate::redirects::cpus().last().unwrap(),
        env!("CARGO_MANIFEST_DIR"),
        wire.far.path(),
    ));
    let results = Vec::from_iter(table.lines().skip(2).map(|row| row.split('|').nth(3).unwrap().trim()));
    assert!(results.len() == 4 && results[2] == "does not start", "{table}");
    assert!(
        [0, 1, 3].iter().all(|row| results[*row].trim_end_matches(" or more").parse::<f64>().is_ok()),
        "{table}"
    );
}

#[test]
fn the_custom_port_gets_its_frame_back() {
    let workspace = Workspace::with(&["macswap"]);
    let Some(port) = example(&workspace, "custom_port", "macswap.o") else { return };
    assert_eq!(port.finish().text(), "[6, 7, 8, 9, 10, 11, 0, 1, 2, 3, 4, 5, 12, 13]\n1 sent\n");
}
