//! `uxdp build`, `--from` and `uxdp compile`.

use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

use uxdp_testkit::{enter_new_mounts, needs_root, packets, shell, workloads};

use crate::{Outcome, Workspace, binary};

const EXAMPLES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../examples/xdp");

fn with_workload(name: &str) -> Workspace {
    let (workspace, workload) = (Workspace::with(&[]), workloads::generate(name, 100, 64).unwrap());
    workspace.write("maps.json", workload.state);
    workspace.write("in.pcap", packets::pcap(&workload.frames));
    workspace.run(&format!("build {EXAMPLES}/{name}.c -o prog.o -- -mcpu=v3")).text();
    workspace
}

#[test]
fn a_built_object_is_an_ordinary_one_with_ir() {
    needs_root!();
    let workspace = with_workload("nat");
    enter_new_mounts();
    shell(&format!("bpftool prog load {} /sys/fs/bpf/nat", workspace.path("prog.o").display()));
    let mut by_aya = aya::Ebpf::load_file(workspace.path("prog.o")).unwrap();
    <&mut aya::programs::Xdp>::try_from(by_aya.program_mut("nat").unwrap()).unwrap().load().unwrap();

    for (flag, from) in
        [("", "bytecode"), ("--from bytecode", "bytecode"), ("--from auto", "ir"), ("--from ir", "ir")]
    {
        assert_eq!(workspace.run(&format!("check prog.o --json {flag}")).json()["programs"][0]["from"], from);
    }
    let inputs = "--maps maps.json --pcap in.pcap --json";
    assert_eq!(workspace.run(&format!("diff prog.o --from ir {inputs}")).json()["outcome"], "same");
    let bench = workspace.run(&format!("bench prog.o --ablate {inputs}")).json();
    assert_eq!(["ablation", "ir_ablation"].map(|key| bench[key].as_array().unwrap().len()), [6, 6]);
}

#[test]
fn mistakes_in_building() {
    needs_root!();
    let workspace = Workspace::with(&["macswap"]);
    workspace.write("bad.c", "int main(void) { return missing; }");
    workspace.run("build bad.c -o macswap.o").fails(1, "undeclared identifier 'missing'");
    workspace.run("build bad.c -o bad.c").fails(1, "both an input and an output");
    Outcome::of(workspace.command("build bad.c").env("CLANG", "none").spawn().unwrap())
        .fails(1, "which $CLANG names");

    // The failed build has left the old object whole.
    workspace.run("check macswap.o --from auto").fails(0, "from bytecode, because the object carries no IR");
    workspace.run("check macswap.o --from ir").fails(1, "cannot be compiled from IR");
    workspace.run("compile macswap.o -o out --cpu pentium").fails(2, "x86-64-v3");
}

#[test]
fn an_unprivileged_user_runs_a_compiled_file() {
    needs_root!();
    let workspace = with_workload("balancer");
    workspace.run("compile prog.o --from ir -o prog.uxdp --cpu x86-64-v2").text();
    let run = "--maps maps.json --pcap in.pcap --results -";
    let expected = workspace.run(&format!("run prog.o {run}")).text();
    assert_eq!(expected.matches("\"tx\"").count(), 100);

    std::fs::copy(binary(), workspace.path("uxdp")).unwrap();
    std::fs::set_permissions(workspace.path(""), std::fs::Permissions::from_mode(0o755)).unwrap();
    let as_nobody = |args: String| {
        let mut command = Command::new(workspace.path("uxdp"));
        let output = command
            .args(args.split(' '))
            .current_dir(workspace.path(""))
            .env("UXDP_RUNTIME_DIR", "/none")
            .uid(65534)
            .output()
            .unwrap();
        (
            output.status.code(),
            String::from_utf8(output.stdout).unwrap(),
            String::from_utf8(output.stderr).unwrap(),
        )
    };
    let (status, results, log) = as_nobody(format!("run prog.uxdp --trust {run}"));
    assert_eq!((status, results), (Some(0), expected), "{log}");
    let (status, _, log) = as_nobody(format!("run prog.uxdp {run}"));
    assert!(status == Some(1) && log.contains("add --trust"), "{log}");
}

#[test]
fn a_list_of_dependencies_names_the_object() {
    let workspace = Workspace::with(&[]);
    workspace.run(&format!("build {EXAMPLES}/macswap.c -o prog.o -- -MMD")).text();
    let rule = workspace.read("prog.d");
    assert!(rule.starts_with("prog.o:") && rule.contains("common.h"), "{rule}");
}

#[test]
fn the_hot_path_is_trained_shown_and_stored() {
    needs_root!();
    let (workspace, trained) = (with_workload("router"), "--maps maps.json --train in.pcap");
    let hot = |args: &str| {
        workspace.run(&format!("run {args} --pcap in.pcap --json")).json()["hot_packets"].clone()
    };
    assert_eq!([hot("prog.o --maps maps.json"), hot(&format!("prog.o {trained} --hot-path on"))], [0, 100]);
    assert!(workspace.run(&format!("check prog.o {trained} --emit plan")).text().contains("path 1: 100.0%"));
    workspace
        .run(&format!("diff prog.o {trained} --pcap in.pcap --hot-path on"))
        .fails(0, "100 of 100 packets finished");
    workspace.run(&format!("diff prog.o {trained} --pcap in.pcap --hot-path off")).fails(0, "are not used");
    workspace.run(&format!("compile prog.o {trained} -o prog.uxdp")).text();
    assert_eq!(hot("prog.uxdp --trust --maps maps.json --hot-path on"), 100);

    workspace.write("cut.pcap", &packets::pcap(&[vec![0; 64]])[..50]);
    for (args, why) in [
        ("check prog.o --emit plan", "with --train"),
        ("check prog.o --train cut.pcap", "cannot train on cut.pcap"),
        ("check prog.o --train in.pcap --hot-path off", "leave out"),
        ("check prog.o --train in.pcap --engine checked", "--engine jit"),
        ("check prog.uxdp --trust --train in.pcap", "uxdp compile"),
    ] {
        workspace.run(args).fails(1, why);
    }
}
