//! Each mistake gets one error that names its cause and its remedy.

use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;

use uxdp_testkit::packets::{mixed, pcap};
use uxdp_testkit::{enter_new_network, needs_root};

use crate::{Outcome, Workspace};

#[test]
fn mistakes_in_arguments_and_files() {
    let workspace = Workspace::with(&["firewall"]);
    workspace.write("in", pcap(&mixed(1, 1)));
    workspace.write("state", r#"{"bloked": []}"#);
    workspace.write("cut.o", &uxdp_testkit::clang::example("ping")[..500]);
    workspace.compile("two.o", "SEC(\"xdp\") int one(void *ctx) { return 1; } SEC(\"xdp\") int two(void *ctx) { return 2; } SEC(\"tc/\x1b[2J\") int three(void *ctx) { return 0; }");
    workspace.write("slow.o", uxdp_testkit::clang::compile("#include \"counter.c\"", &["-O0"]));
    workspace.write("packed", b"\x1f\x8b\x08\0");
    for (args, status, message) in [
        ("run slow.o --pcap in", 1, "compile with -O2"),
        ("run firewall.o --pcap in --maps packed", 1, "compressed"),
        ("run firewall.o", 2, "--pcap"),
        ("run firewall.o --pcap in --iface lo", 2, "cannot be used with"),
        ("run firewall.o --pcap in --cpus 3-1", 2, "0,2-3"),
        ("run firewall.o --pcap in --cpus 60000", 1, "cannot run on CPU 60000"),
        ("run firewall.o --pcap in --out in", 1, "both an input and an output"),
        ("run firewall.o --pcap in --maps state --results state", 1, "both an input and an output"),
        ("run firewall.o --pcap in --out new --results ./new", 1, "two outputs"),
        ("run firewall.o --pcap absent", 1, "cannot read absent"),
        ("run firewall.o --pcap in --results /dev/full", 1, "No space left"),
        ("run firewall.o --pcap in --dump-maps absent/state", 1, "cannot write absent/state"),
        ("run firewall.o --pcap in --maps state", 1, "blocked, closed"),
        ("run firewall.o --pcap in --set drop=1", 1, "drop_fragments"),
        ("run firewall.o --pcap in --set drop_fragments=2", 1, "between 0 and 1"),
        ("run firewall.o --pcap in --max-entries blocked=4000000000", 1, "at most 134,217,728"),
        ("run two.o --pcap in", 1, "--program: one, two"),
        ("run two.o --pcap in --program three", 1, "one, two"),
        ("check cut.o", 1, "not a valid BPF object"),
        ("check in", 1, "not an ELF file"),
        ("check /bin/sh", 1, "not BPF"),
    ] {
        workspace.run(&format!("{args} --engine checked")).fails(status, message);
    }
    let listing = workspace.run("check two.o --engine checked").stdout;
    assert!(listing.contains("three") && !listing.contains('\x1b'), "{listing}");
    workspace.run("map events ring").fails(1, "no instance is running");
}

#[test]
fn a_runtime_folder_that_is_not_private_is_named() {
    let workspace = Workspace::with(&["macswap"]);
    workspace.write("in", pcap(&mixed(1, 1)));
    std::fs::create_dir(workspace.path("instances")).unwrap();
    std::fs::set_permissions(workspace.path("instances"), PermissionsExt::from_mode(0o755)).unwrap();
    workspace.run("list").fails(1, "its mode is 755");
    workspace.run("run macswap.o --engine checked --pcap in").fails(0, "chmod 700");
}

#[test]
fn without_dpdks_libraries_only_dpdk_is_missing() {
    needs_root!();
    uxdp_testkit::enter_new_mounts();
    uxdp_testkit::shell("mount --bind /dev/null $(pkg-config --variable=libdir libdpdk)/librte_eal.so");
    let workspace = Workspace::with(&["macswap"]);
    workspace.run("check macswap.o").text();
    for command in ["run macswap.o --dpdk", "exec --dpdk -- true"] {
        workspace.run(command).fails(1, "apt install dpdk");
    }
}

#[test]
fn a_rejection_shows_the_source_and_on_request_the_whole_log() {
    needs_root!();
    let workspace = Workspace::with(&[]);
    workspace.compile("bad.o", "SEC(\"xdp\") int bad(struct xdp_md *ctx) {\nfor (int i = 0; i < 9; i++) bpf_get_prandom_u32();\nreturn *(char *)(long)ctx->data; }");
    let (short, long) = (workspace.run("check bad.o"), workspace.run("check bad.o --verifier-log"));
    [":4:", "invalid access to packet", "--verifier-log"].iter().for_each(|message| short.fails(1, message));
    assert!(!short.stderr.contains("0: R1=ctx") && long.stderr.contains("0: R1=ctx"));
}

#[test]
fn missing_privileges_interfaces_and_ports() {
    needs_root!();
    enter_new_network();
    let workspace = Workspace::with(&["macswap"]);
    workspace.run("run macswap.o --iface absent0").fails(1, "no interface `absent0`");
    workspace.run("run macswap.o --dpdk --iface absent0").fails(1, "no interface `absent0`");
    workspace
        .run("run macswap.o --dpdk -- --no-pci")
        .fails(1, "uxdp run macswap.o --dpdk --duration 3s -- --vdev net_null0");

    // A copy, because the build folder may be closed to others.
    std::fs::copy(env!("CARGO_BIN_EXE_uxdp"), workspace.path("uxdp")).unwrap();
    std::fs::set_permissions(&workspace.0, PermissionsExt::from_mode(0o755)).unwrap();
    workspace.write("in", pcap(&mixed(5, 1)));
    let as_nobody = |args: &str| {
        let mut command = std::process::Command::new("sh");
        command.args(["-c", &format!("./uxdp {args}")]).current_dir(&workspace.0).uid(65534).gid(65534);
        Outcome::of(
            command
                .stdout(std::process::Stdio::piped())
                .stderr(std::process::Stdio::piped())
                .spawn()
                .unwrap(),
        )
    };
    as_nobody("run macswap.o --pcap in").fails(1, "--engine checked");
    as_nobody("run macswap.o --engine checked --iface lo").fails(1, "CAP_NET_RAW");
    assert_eq!(as_nobody("run macswap.o --pcap in --engine checked --json").json()["sent"], 5);
}
