//! `uxdp exec`, with Debian's tools and with the control planes in `tests/control_planes`.

mod lifetimes;
mod loaders;
mod process;
mod refusals;
mod tools;

use std::ops::Deref;
use std::process::Command;

use serde_json::Value;
use uxdp_testkit::wire::Wire;
use uxdp_testkit::{enter_new_mounts, packets};

use crate::running::{count, eventually};
use crate::{Outcome, Workspace, binary};

const SOURCES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/control_planes");

/// A workspace on a machine of its own, as it were: with a wire, and empty pins. No instance outlives it.
pub(crate) struct Machine {
    workspace: Workspace,
    pub wire: Wire,
}

impl Deref for Machine {
    type Target = Workspace;

    fn deref(&self) -> &Workspace {
        &self.workspace
    }
}

impl Machine {
    pub fn with(examples: &[&str]) -> Self {
        enter_new_mounts();
        Self { workspace: Workspace::with(examples), wire: Wire::new(1) }
    }

    /// A shell script, in which `uxdp` is the command under test and `x` stands for `uxdp exec --`.
    pub fn script(&self, script: &str) -> Command {
        let (like, mut shell) = (self.command(""), Command::new("sh"));
        let prelude = format!("uxdp() {{ '{}' \"$@\"; }}; x() {{ uxdp exec -- \"$@\"; }}", binary());
        shell.args(["-ec", &format!("{prelude}\n{script}")]).current_dir(self.path(""));
        shell.envs(like.get_envs().filter_map(|(name, value)| Some((name, value?))));
        shell
            .stdin(std::process::Stdio::piped())
            .stdout(std::process::Stdio::piped())
            .stderr(std::process::Stdio::piped());
        shell
    }

    pub fn try_shell(&self, script: &str) -> Outcome {
        Outcome::of(self.script(script).spawn().unwrap())
    }

    #[track_caller]
    pub fn shell(&self, script: &str) -> String {
        self.try_shell(script).text()
    }

    /// Compiles `NAME.bpf.c` of the control planes to `NAME.o`.
    fn compile_object(&self, name: &str) {
        self.compile(&format!("{name}.o"), &format!("#include \"{SOURCES}/{name}.bpf.c\""));
    }

    pub fn stats(&self) -> Value {
        self.run("stats --json").json()
    }

    /// Waits until uxdp's workers have given this verdict so many times.
    #[track_caller]
    pub fn expect(&self, action: &str, packets: u64) {
        eventually(|| count(&self.stats()["actions"][action]) >= packets);
        assert_eq!(count(&self.stats()["actions"][action]), packets);
    }

    pub fn has_instance(&self) -> bool {
        self.run("list --json").json()["instances"] != serde_json::json!([])
    }

    pub fn has_program(&self) -> bool {
        self.shell("ip link show dev near").contains("xdp")
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        self.run("stop");
    }
}

/// A frame of the EtherType that the wire listens to, with this first byte.
fn tagged(tag: u8, size: usize) -> Vec<u8> {
    packets::ethernet(0x88b5, &vec![tag; size - 14])
}
