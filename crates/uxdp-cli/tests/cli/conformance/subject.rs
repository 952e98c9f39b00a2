//! uxdp, running on a rig.

use std::fs::File;
use std::path::Path;
use std::process::Child;
use std::time::Instant;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use uxdp_testkit::shell;

use super::rig::{TIMEOUT, succeeds, wait_for};
use crate::running::{assert_balanced, count};
use crate::{Outcome, Workspace};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Backend {
    AfXdp,
    /// With `--xdp-mode generic`.
    Generic,
    /// `--dpdk --iface`.
    DpdkInterface,
    /// NICs that are bound to DPDK.
    DpdkPci,
    /// `ip link` under `uxdp exec`.
    Exec,
}

impl Backend {
    pub fn is_generic(self) -> bool {
        self == Self::Generic
    }

    /// More frames than its ports have room for.
    pub fn flood(self) -> usize {
        if matches!(self, Self::DpdkInterface | Self::DpdkPci) { 6000 } else { 18_500 }
    }

    /// The interfaces by which the host and the program know the two links.
    pub fn hosts(self) -> [&'static str; 2] {
        if self == Self::DpdkPci { ["uxdp0", "uxdp1"] } else { ["near0", "near1"] }
    }
}

pub struct Subject {
    workspace: Workspace,
    /// The command. Under `uxdp exec` that has ended, and the instance lives on.
    child: Option<Child>,
    pid: Option<Pid>,
}

impl Subject {
    pub fn start(backend: Backend, programs: &Path, (name, section): (&str, &str), flags: &str) -> Self {
        let (workspace, program) = (Workspace::with(&[]), programs.join(name).display().to_string());
        let run = |ports| format!("run {program}.native --trust --json --duration 20m {flags} {ports}");
        let mut command = workspace.command(&match backend {
            Backend::AfXdp => run("--iface near0 near1"),
            Backend::Generic => run("--xdp-mode generic --iface near0 near1"),
            Backend::DpdkInterface => run("--dpdk --iface near0 near1"),
            Backend::DpdkPci => run("--dpdk --cpus 0-1"),
            Backend::Exec => format!("exec --verbose {flags} -- sh -ec"),
        });
        if backend == Backend::Exec {
            // `ip` would take the native hook or fail.
            let attach =
                |hook| format!("ip -force link set dev near$end {hook} obj {program}.o sec {section}");
            command.arg(format!("for end in 0 1; do {} || {}; done", attach("xdpdrv"), attach("xdpgeneric")));
        }
        println!("  {name}, in uxdp {flags}");
        let child = command.stderr(File::create(workspace.path("log")).unwrap()).spawn().unwrap();
        let mut this = Self { workspace, pid: Some(Pid::from_child(&child)), child: Some(child) };
        if backend == Backend::Exec {
            assert!(this.child.take().unwrap().wait().unwrap().success(), "{}", this.log());
            this.pid = Pid::from_raw(count(&this.stats()["pid"]) as i32);
            return this;
        }
        wait_for("uxdp to start", || {
            assert!(this.child.as_mut().unwrap().try_wait().unwrap().is_none(), "{}", this.log());
            ["near1: AF_XDP in", "DPDK port 1: net_"].iter().any(|line| this.log().contains(line))
        });
        this
    }

    pub fn log(&self) -> String {
        self.workspace.read("log")
    }

    pub fn stats(&self) -> Value {
        self.workspace.run("stats --json").json()
    }

    /// Some counts are read from the kernel or the NIC only now and then.
    #[track_caller]
    pub fn wait_for_counts(&self, are_right: impl Fn(&Value) -> bool) {
        let deadline = Instant::now() + TIMEOUT / 4;
        loop {
            let (is_last, mut stats) = (Instant::now() > deadline, self.stats());
            if are_right(&stats) {
                return;
            }
            stats
                .as_object_mut()
                .unwrap()
                .retain(|key, _| ["actions", "sent", "passed", "drops"].contains(&&**key));
            assert!(!is_last, "the counts do not add up: {stats}\n{}", self.log());
        }
    }

    fn signal(&self, signal: Signal) {
        kill_process(self.pid.unwrap(), signal).unwrap();
    }

    pub fn while_stopped<T>(&self, task: impl FnOnce() -> T) -> T {
        self.signal(Signal::STOP);
        let result = task();
        self.signal(Signal::CONT);
        result
    }

    pub fn stop(mut self) {
        match self.child.take() {
            Some(child) => {
                self.signal(Signal::TERM);
                let outcome = Outcome { stderr: String::new(), ..Outcome::of(child) };
                assert_balanced(&Outcome { stderr: self.log(), ..outcome }.json());
            }
            None => _ = self.workspace.run("stop").text(),
        }
        self.pid = None;
    }

    pub fn kill(self) {
        let is_exec = self.child.is_none();
        drop(self);
        if is_exec {
            // The stand-ins outlive their instance.
            shell(
                "for end in 0 1; do ip link set dev near$end xdpdrv off; ip link set dev near$end xdpgeneric off; done",
            );
        }
        wait_for("the end of its devices", || !succeeds("ip link show | grep -E ': uxdp'"));
    }
}

impl Drop for Subject {
    fn drop(&mut self) {
        if std::thread::panicking() {
            println!("{}{}", self.log(), self.workspace.run("stats").stdout);
        }
        // After a failure it may have ended by itself.
        _ = self.pid.map(|pid| kill_process(pid, Signal::KILL));
        _ = self.child.as_mut().map(Child::wait);
    }
}
