//! Commands that run in the background.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
pub use uxdp_testkit::eventually;

use crate::{Outcome, Workspace};

pub const MODES: [&str; 2] = ["--iface near", "--dpdk --iface near"];

/// A child that does not outlive a failed test.
pub struct Running(Option<Child>);

impl Running {
    pub fn spawn(command: &mut Command) -> Self {
        Self(Some(command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()))
    }

    /// Starts the command, and waits for a line of its log.
    pub fn until(workspace: &Workspace, args: &str, ready: &[&str]) -> Self {
        let mut running = Self::spawn(&mut workspace.command(args));
        running.logs(ready);
        running
    }

    /// Starts `uxdp run`, and waits until it serves.
    pub fn data_plane(workspace: &Workspace, object: &str, mode: &str) -> Self {
        let running = Self::until(
            workspace,
            &format!("run {object} --json --duration 10m {mode}"),
            &["AF_XDP in", "DPDK port 0: "],
        );
        workspace.run("list").text();
        running
    }

    pub fn id(&self) -> u32 {
        self.0.as_ref().unwrap().id()
    }

    pub fn child(&mut self) -> &mut Child {
        self.0.as_mut().unwrap()
    }

    /// Waits for one of these texts in the log, and returns the log up to its line's end.
    pub fn logs(&mut self, texts: &[&str]) -> String {
        let (mut log, mut lines) =
            (String::new(), BufReader::with_capacity(1, self.child().stderr.as_mut().unwrap()));
        while !texts.iter().any(|text| log.contains(text)) {
            assert!(lines.read_line(&mut log).unwrap() > 0, "it ended: {log}");
        }
        log
    }

    pub fn signal(&mut self, signal: Signal) {
        kill_process(Pid::from_child(self.child()), signal).unwrap();
    }

    pub fn finish(mut self) -> Outcome {
        Outcome::of(self.0.take().unwrap())
    }

    /// Stops a data plane, and returns its counts, in which every frame must be accounted for.
    #[track_caller]
    pub fn interrupt(mut self) -> Value {
        self.signal(Signal::INT);
        let stats = self.finish().json();
        assert_balanced(&stats);
        stats
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.0.iter_mut().for_each(|child| _ = child.kill().and_then(|()| child.wait()));
    }
}

pub fn count(json: &Value) -> u64 {
    json.as_u64().unwrap_or(0)
}

#[track_caller]
pub fn assert_balanced(stats: &Value) {
    let after = [
        "tx_ring_full",
        "tx_no_buffer",
        "tx_too_large",
        "tx_failed",
        "no_target",
        "target_program",
        "queue_full",
        "no_host",
    ];
    let lost: u64 = after.iter().map(|reason| count(&stats["drops"][reason])).sum();
    let outcomes = [
        &stats["actions"]["aborted"],
        &stats["actions"]["drop"],
        &stats["sent"],
        &stats["passed"],
        &stats["delivered"],
    ]
    .map(count);
    assert_eq!(
        count(&stats["packets"]) + count(&stats["copies"]) + count(&stats["from_application"]),
        lost + outcomes.iter().sum::<u64>(),
        "{stats}"
    );
}
