//! The kernel as the fallback: `--on-exit kernel`, `--adopt` and `--upgrade`.

mod control_planes;
mod moves;
mod objects;
mod stalls;
pub mod stream;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use uxdp_testkit::{clang, shell};

pub use moves::in_guest;
use stream::{BLOCKED, Stream};

use crate::Workspace;
use crate::conformance::rig::wait_for;
use crate::exec::Machine;
use crate::running::{Running, count};

/// Leaves `guard.o`, and `guard.native` for a guest, which would take long to compile it.
pub fn build_guard(workspace: &Workspace) {
    workspace.write("guard.o", clang::compile(include_str!("guard.c"), &[]));
    workspace.run("compile guard.o -o guard.native --cpu x86-64").text();
}

/// A machine with `guard.o`, and frames for it.
pub fn guarded() -> (Machine, Stream) {
    let machine = Machine::with(&[]);
    machine.write("guard.o", clang::compile(include_str!("guard.c"), &[]));
    let stream = Stream::new("near", "far", &machine.wire.far, 20_000);
    (machine, stream)
}

/// A script that loads `guard.o` with pinned maps, blocks one port, and attaches it. `prefix` goes before each command.
pub fn load_guard(prefix: &str, object: &str, interface: &str) -> String {
    format!(
        "{prefix} bpftool prog load {object} /sys/fs/bpf/guard pinmaps /sys/fs/bpf/maps
        {prefix} {}
        {prefix} ip link set dev {interface} xdpdrv pinned /sys/fs/bpf/guard",
        block(BLOCKED)
    )
}

fn block(port: u16) -> String {
    let [low, high] = port.to_le_bytes();
    format!("bpftool map update pinned /sys/fs/bpf/maps/blocked key {low} {high} 0 0 value 1 0 0 0 0 0 0 0")
}

/// The sum of a pinned map's values, as a tool without the wrapper reads it.
pub fn kernel_sum(map: &str) -> u64 {
    let entries: Vec<Value> =
        serde_json::from_str(&shell(&format!("bpftool map dump pinned /sys/fs/bpf/maps/{map}"))).unwrap();
    let each = |entry: &Value| {
        entry["values"]
            .as_array()
            .map_or(count(&entry["value"]), |cpus| cpus.iter().map(|cpu| count(&cpu["value"])).sum())
    };
    entries.iter().map(each).sum()
}

fn program_id(interface: &str) -> u64 {
    let link: Value = serde_json::from_str(&shell(&format!("ip -j link show dev {interface}"))).unwrap();
    count(&link[0]["xdp"]["prog"]["id"])
}

/// The only instance's status, once uxdp runs its programs.
#[track_caller]
pub fn healthy(workspace: &Workspace) -> Value {
    let mut outcome = None;
    wait_for("a healthy instance", || outcome.insert(workspace.run("stats --check --json")).status == 0);
    outcome.unwrap().json()
}

fn signal(status: &Value, signal: Signal) {
    kill_process(Pid::from_raw(count(&status["pid"]) as i32).unwrap(), signal).unwrap();
}

/// Starts `uxdp run`, and waits until it serves.
#[track_caller]
fn start(workspace: &Workspace, args: &str) -> Running {
    let mut running =
        Running::spawn(&mut workspace.command(&format!("run {args} --name guard --json --duration 10m")));
    wait_for("uxdp to start", || {
        running.child().try_wait().unwrap().is_some() || {
            let outcome = workspace.run("stats --check --json");
            outcome.status == 0 && count(&outcome.json()["pid"]) == u64::from(running.id())
        }
    });
    if running.child().try_wait().unwrap().is_some() {
        panic!("`{args}` has ended: {}", running.finish().stderr);
    }
    running
}
