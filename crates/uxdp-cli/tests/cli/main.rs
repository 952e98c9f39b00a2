//! The command, as its users run it.

mod building;
mod captures;
mod conformance;
mod deployments;
mod dumps;
mod errors;
mod examples;
mod exec;
mod fallback;
mod golden;
mod host;
mod instances;
mod interfaces;
mod links;
mod live;
mod machine;
mod packages;
mod profiles;
mod redirects;
mod restarts;
mod running;
mod states;
mod tutorial;

use std::io::Write;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use serde_json::Value;

/// `UXDP_BINARY` names another build to test.
fn binary() -> String {
    std::env::var("UXDP_BINARY").unwrap_or(env!("CARGO_BIN_EXE_uxdp").into())
}

/// How much of something to do: a little, or with `UXDP_FULL` set, a lot.
fn scaled(quick: usize, full: usize) -> usize {
    if std::env::var_os("UXDP_FULL").is_some() { full } else { quick }
}

/// A folder in which to run the command.
struct Workspace(tempfile::TempDir);

struct Outcome {
    status: i32,
    stdout: String,
    stderr: String,
}

impl Outcome {
    fn of(child: Child) -> Self {
        let output = child.wait_with_output().unwrap();
        let [stdout, stderr] =
            [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        Self { status: output.status.code().unwrap_or_else(|| panic!("killed: {stderr}")), stdout, stderr }
    }

    #[track_caller]
    fn json(&self) -> Value {
        assert_eq!(self.status, 0, "{}", self.stderr);
        serde_json::from_str(&self.stdout).unwrap_or_else(|_| panic!("not one JSON object: {}", self.stdout))
    }

    #[track_caller]
    fn text(self) -> String {
        assert_eq!(self.status, 0, "{}", self.stderr);
        self.stdout
    }

    #[track_caller]
    fn fails(&self, status: i32, message: &str) {
        assert!(
            self.status == status && self.stderr.contains(message),
            "status {}: {}",
            self.status,
            self.stderr
        );
    }
}

impl Workspace {
    /// With these examples as `NAME.o`.
    fn with(examples: &[&str]) -> Self {
        let workspace = Self(tempfile::tempdir().unwrap());
        examples
            .iter()
            .for_each(|name| workspace.write(&format!("{name}.o"), uxdp_testkit::clang::example(name)));
        workspace
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        std::fs::write(self.path(name), bytes).unwrap();
    }

    fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.path(name)).unwrap()
    }

    fn compile(&self, name: &str, source: &str) {
        self.write(name, uxdp_testkit::clang::compile(&format!("#include \"common.h\"\n{source}"), &[]));
    }

    fn command(&self, args: &str) -> Command {
        let mut command = Command::new(binary());
        command
            .args(args.split_whitespace())
            .current_dir(&self.0)
            .env("UXDP_RUNTIME_DIR", self.path("instances"));
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    fn run(&self, args: &str) -> Outcome {
        self.pipe(args, &[])
    }

    fn pipe(&self, args: &str, input: &[u8]) -> Outcome {
        let mut child = self.command(args).spawn().unwrap();
        child.stdin.take().unwrap().write_all(input).unwrap();
        Outcome::of(child)
    }
}
