//! `uxdp doctor`, and what a package installs beside the command.

use serde_json::Value;
use uxdp_testkit::wire::Wire;
use uxdp_testkit::{needs_root, shell};

use crate::{Workspace, binary};

fn check<'a>(report: &'a Value, name: &str) -> &'a Value {
    report["checks"].as_array().unwrap().iter().find(|check| check["name"] == name).unwrap()
}

#[test]
fn the_doctor_gives_remedies() {
    needs_root!();
    let (workspace, _wire) = (Workspace::with(&[]), Wire::new(1));
    let report = workspace.run("doctor --json --iface near").json();
    assert_eq!(check(&report, "interface")["found"], "near: 1 queue, MTU 2000");
    assert!(
        ["verifier", "dpdk", "interface"].iter().all(|name| check(&report, name)["status"] == "ok"),
        "{report}"
    );

    shell("ip link set dev near down");
    let outcome = workspace.run("doctor --iface near absent");
    assert!(
        outcome.status == 1
            && outcome.stdout.contains("ip link set dev near up")
            && outcome.stdout.contains("no interface `absent`")
    );

    let weak = shell(&format!(
        "ulimit -l 64; setpriv --bounding-set=-all --inh-caps=-all {} doctor --json || true",
        binary()
    ));
    let report: Value = serde_json::from_str(&weak).unwrap();
    assert!(
        report["ok"] == false && check(&report, "privileges")["found"].as_str().unwrap().contains("CAP_BPF")
    );
    assert!(check(&report, "memlock")["remedy"].as_str().unwrap().contains("ulimit -l"));
}

#[test]
fn completions_and_manual_pages_know_the_commands() {
    let workspace = Workspace::with(&[]);
    workspace.write("script", workspace.run("completions bash").text());
    let complete = "COMP_WORDS=(uxdp du); COMP_CWORD=1; _uxdp uxdp du uxdp; echo $COMPREPLY";
    assert_eq!(shell(&format!("bash -c '. {}; {complete}'", workspace.path("script").display())), "dump\n");

    assert!(workspace.run("man").text().contains(".TH uxdp 1"));
    workspace.run("man -o pages").text();
    assert!(workspace.read("pages/uxdp-dump.1").contains("tcpdump"));
    let page = workspace.read("pages/uxdp-map-load.1");
    assert!(
        page.contains(".SH EXAMPLES") && page.contains("EXIT STATUS") && !page.contains("verifier"),
        "{page}"
    );
}
