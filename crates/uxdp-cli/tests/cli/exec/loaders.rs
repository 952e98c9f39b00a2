//! Control planes in C, Go and Rust, which must print the same with uxdp as without.

use std::io::{BufRead, BufReader};
use std::path::Path;

use uxdp_testkit::needs_root;

use super::{Machine, SOURCES, tagged};
use crate::running::{Running, count, eventually};
use crate::scaled;

const FRAMES: [(u8, usize); 5] = [(1, 60), (7, 61), (2, 1500), (7, 99), (3, 64)];

/// A control plane, which waits for its input to close before it ends.
pub struct ControlPlane(pub Running);

impl ControlPlane {
    pub fn start(machine: &Machine, command: &str) -> Self {
        Self(Running::spawn(&mut machine.script(command)))
    }

    /// What it prints, up to a line that starts so.
    pub fn until(&mut self, start: &str) -> Vec<String> {
        let (child, mut lines) = (self.0.child(), Vec::<String>::new());
        let mut output = BufReader::new(child.stdout.as_mut().unwrap()).lines();
        while !lines.last().is_some_and(|line| line.starts_with(start)) {
            let ended = || panic!("it ended: {:?}", std::io::read_to_string(child.stderr.as_mut().unwrap()));
            lines.push(output.next().unwrap_or_else(ended).unwrap());
        }
        lines
    }
}

pub fn build_skeleton(machine: &Machine) {
    machine.compile_object("monitor");
    machine.shell(&format!(
        "bpftool gen skeleton monitor.o name monitor > monitor.skel.h
        cc -Wall -Werror -I. {SOURCES}/skeleton.c -o skeleton -lbpf"
    ));
}

fn compare(machine: &Machine, command: &str, modes: &[&str]) {
    let mut expected = FRAMES.map(|(tag, size)| format!("event {tag} {size}")).to_vec();
    expected.push("seen 50, blocked 2, bytes 1784".into());
    for mode in [""].iter().chain(modes) {
        let mut dataplane = ControlPlane::start(machine, &format!("{mode} {command} near {}", FRAMES.len()));
        dataplane.until("ready");
        FRAMES.iter().for_each(|(tag, size)| machine.wire.send(&tagged(*tag, *size)));
        assert_eq!(dataplane.until("seen"), expected, "{mode}");
        if !mode.is_empty() {
            machine.expect("drop", 2);
            machine.expect("pass", 3);
        }
        let outcome = dataplane.0.finish();
        let warnings =
            Vec::from_iter(outcome.stderr.lines().map(|line| line.contains("if this instance dies")));
        assert_eq!(
            (outcome.status, warnings),
            (0, vec![true; usize::from(*mode == "x")]),
            "{mode}: {}",
            outcome.stderr
        );
        assert!(!machine.has_program(), "the link ends with its descriptor");
        eventually(|| !machine.has_instance());
    }
}

#[test]
fn a_libbpf_skeleton() {
    needs_root!();
    let machine = Machine::with(&[]);
    build_skeleton(&machine);
    compare(&machine, "./skeleton", &["x", "uxdp exec --dpdk --"]);
}

#[test]
fn a_static_go_binary() {
    needs_root!();
    // Before the thread loses its way to Go's modules.
    let binary = concat!(env!("CARGO_TARGET_TMPDIR"), "/go-control-plane");
    uxdp_testkit::shell(&format!("cd {SOURCES}/go; CGO_ENABLED=0 go build -buildvcs=false -o {binary}"));
    let machine = Machine::with(&[]);
    machine.compile_object("monitor");
    compare(&machine, &format!("{binary} monitor.o"), &["x"]);
}

#[test]
fn an_aya_loader() {
    needs_root!();
    let binary = Path::new(env!("CARGO_BIN_EXE_uxdp")).with_file_name("examples/aya");
    assert!(
        binary.exists(),
        "`cargo test` without `--test` builds it, and so does `cargo build --example aya`"
    );
    let machine = Machine::with(&[]);
    machine.compile_object("monitor");
    compare(&machine, &format!("{} monitor.o", binary.display()), &["x"]);
}

#[test]
fn random_calls_have_the_kernels_results() {
    needs_root!();
    let machine = Machine::with(&[]);
    machine.compile_object("every_map");
    machine.shell(&format!("cc -Wall -Werror {SOURCES}/random_calls.c -o random_calls -lbpf"));
    for seed in 0..scaled(3, 50) {
        let command = format!("./random_calls every_map.o {seed} 20000");
        let [mut in_kernel, mut in_uxdp] =
            ["", "x"].map(|by| ControlPlane::start(&machine, &format!("{by} {command}")));
        for (expected, found) in in_kernel.until("done").iter().zip(in_uxdp.until("done")) {
            assert_eq!(*expected, found, "seed {seed}");
        }
        let stats = machine.stats();
        assert!(count(&stats["test_runs"]) > 500 && stats["maps"].as_array().unwrap().len() >= 18, "{stats}");
        assert_eq!(in_uxdp.0.finish().status, 0);
    }
}

#[test]
fn nothing_is_lost_when_a_map_is_swapped_or_a_program_closed() {
    needs_root!();
    let machine = Machine::with(&[]);
    machine.compile_object("handovers");
    machine.shell(&format!(
        "cc -Wall -Werror {SOURCES}/handovers.c -o handovers -lbpf -pthread; ./handovers; x ./handovers"
    ));
}
