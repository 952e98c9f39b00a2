//! Whole deployments: chains, programs beside the kernel's, and redirects to its interfaces.

mod beside_kernel;
mod dispatcher;
mod metadata;

use serde_json::{Value, json};
use uxdp_testkit::wire::Wire;
use uxdp_testkit::{needs_root, packets, shell};

use crate::Workspace;
use crate::exec::Machine;
use crate::running::{Running, count};

/// What the build machine's kernel may refuse.
pub fn in_guest(programs: &std::path::Path) {
    metadata::reaches_tc(programs);
    dispatcher::programs_come_and_go(programs);
}

/// Leaves what [`in_guest`] needs.
pub fn build_for_guest(workspace: &Workspace) {
    workspace.compile("marks.o", metadata::MARKS);
    workspace.compile("second.o", dispatcher::SECOND);
    workspace.compile("unsupported.o", dispatcher::UNSUPPORTED);
}

/// Where the instance says that its programs run, by name.
fn places(workspace: &Workspace) -> Value {
    let programs = workspace.run("stats --json").json()["programs"].take();
    programs
        .as_array()
        .unwrap()
        .iter()
        .map(|each| (each["name"].as_str().unwrap(), each["runs_in"].clone()))
        .collect()
}

#[test]
fn a_chain_runs_is_compared_and_is_replaced() {
    needs_root!();
    let machine = Machine::with(&["firewall", "counter", "macswap"]);
    let [blocked, allowed] =
        [1, 2].map(|host| packets::ipv4([192, 0, 2, host], [192, 0, 2, 9], 17, &[0; 30]));
    machine.write("in", packets::pcap(&[blocked.clone(), allowed.clone(), allowed.clone()]));
    machine.write("state", json!({"blocked": [{"key": "192.0.2.1", "value": 0}]}).to_string());
    let chain = "firewall.o --then counter.o:counter --then macswap.o";
    let verdicts = |status: Value| {
        let of = |link: &Value| {
            json!([link["program"], (["drop", "pass", "tx"].map(|action| count(&link["actions"][action])))])
        };
        Value::from_iter(status["chain"].as_array().unwrap().iter().map(of))
    };
    let status = machine.run(&format!("run {chain} --maps state --pcap in --dump-maps dump --json")).json();
    assert_eq!(
        verdicts(status),
        json!([["firewall", [1, 2, 0]], ["counter", [0, 2, 0]], ["macswap", [0, 0, 2]]])
    );
    assert_eq!(machine.run(&format!("diff {chain} --maps dump --pcap in --json")).json()["outcome"], "same");
    machine
        .run("run firewall.o --then counter.o:other --pcap in")
        .fails(1, "counter has no XDP program `other`, only counter");

    machine.shell("cp firewall.o office.o");
    for mode in ["--iface near", "--iface near --on-exit kernel"] {
        let running = Running::data_plane(&machine, "firewall.o --maps state", mode);
        crate::fallback::healthy(&machine);
        machine.run(&format!("replace {chain}")).text();
        [&blocked, &allowed].into_iter().for_each(|frame| machine.wire.send(frame));
        machine.expect("tx", 1);
        assert_eq!(
            verdicts(machine.stats()),
            json!([["firewall", [1, 1, 0]], ["counter", [0, 1, 0]], ["macswap", [0, 0, 1]]])
        );
        assert!(machine.run("map lookup protocols key 17").text().contains("packets"));
        // The rule follows its object, past another that has the same names.
        machine.run("replace office.o --then firewall.o").text();
        machine.run("map lookup firewall:blocked key 192.0.2.1").text();
        assert_ne!(machine.run("map lookup blocked key 192.0.2.1").status, 0);
        running.interrupt();
    }
}

#[test]
fn a_redirect_reaches_an_interface_that_has_no_program() {
    needs_root!();
    let (machine, other) = (Machine::with(&[]), Wire::add("other", 1, 1000));
    let index = shell("ip -o link show dev other | cut -d: -f1");
    machine.compile(
        "router.o",
        &format!("SEC(\"xdp\") int router(void *ctx) {{ return bpf_redirect({}, 0); }}", index.trim()),
    );
    let [frame, too_large] = [100, 1100].map(|size| packets::ethernet(0x88b5, &vec![7; size]));
    let forwards = || {
        [&too_large, &frame].into_iter().for_each(|frame| machine.wire.send(frame));
        assert_eq!(other.receive(), frame);
        crate::running::eventually(|| machine.stats()["sent"] == 1);
        assert_eq!(machine.stats()["drops"], json!({"tx_too_large": 1}));
    };
    machine.run("run router.o --iface near --egress missing").fails(1, "missing");
    for mode in ["--iface near --egress other", "--dpdk --iface near --egress other"] {
        let running = Running::data_plane(&machine, "router.o", mode);
        forwards();
        running.interrupt();
    }
    machine.shell("x ip link set dev near xdp obj router.o sec xdp");
    forwards();
}
