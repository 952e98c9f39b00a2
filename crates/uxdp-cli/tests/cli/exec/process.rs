//! The command behaves as if it had been started directly.

use std::os::unix::process::ExitStatusExt;

use rustix::process::Signal;
use uxdp_testkit::needs_root;

use super::Machine;
use super::loaders::ControlPlane;
use crate::running::{Running, eventually};

#[test]
fn status_streams_and_signals_pass_through() {
    needs_root!();
    let machine = Machine::with(&[]);
    let outcome = machine.try_shell("echo in | x sh -c 'cat; echo \"$1\" >&2; exit 7' - --flag");
    assert_eq!((outcome.status, outcome.stdout.as_str(), outcome.stderr.as_str()), (7, "in\n", "--flag\n"));
    machine.try_shell("x no-such-command").fails(127, "cannot run `no-such-command`");
    let same = "sh -c 'ulimit -n; grep ^Sig[BI] /proc/self/status; ls /proc/self/fd'";
    assert_eq!(machine.shell(&format!("x {same}")), machine.shell(same));

    machine.write("dies", "kill -USR1 $$");
    assert_eq!(machine.command("exec sh dies").status().unwrap().signal(), Some(Signal::USR1.as_raw()));
    machine
        .write("traps", "trap 'echo hup' HUP; trap 'exit 3' TERM; echo ready; while :; do sleep 0.01; done");
    let mut dataplane = ControlPlane(Running::spawn(&mut machine.command("exec sh traps")));
    dataplane.until("ready");
    dataplane.0.signal(Signal::HUP);
    dataplane.until("hup");
    dataplane.0.signal(Signal::TERM);
    assert_eq!(dataplane.0.finish().status, 3);

    let on_terminal = format!(
        "script -qec \"{} exec -- sh -c 'test -t 0 && echo terminal > /dev/tty'\" /dev/null",
        crate::binary()
    );
    assert!(machine.shell(&on_terminal).contains("terminal"));
    eventually(|| !machine.has_instance());
}

#[test]
fn children_are_served_after_the_command_and_inside_another() {
    needs_root!();
    let machine = Machine::with(&["macswap"]);
    machine.shell(&format!(
        "mkfifo go; x sh -c '(cat go; {} exec -- bpftool prog load macswap.o /sys/fs/bpf/late) >/dev/null 2>&1 &'",
        crate::binary()
    ));
    assert_eq!(machine.stats()["program"], "");
    machine.write("go", "");
    eventually(|| machine.stats()["program"] == "macswap");
}

/// From inside, the session's leader and an outer client both have the process number zero.
#[test]
fn commands_work_across_process_namespaces() {
    needs_root!();
    let machine = Machine::with(&["counter"]);
    let contained = format!("timeout -s KILL 60 unshare --pid --kill-child --mount-proc {}", crate::binary());
    assert_eq!(machine.try_shell(&format!("{contained} exec -- sh -c 'exit 7'")).status, 7);

    let mut inside = Running::spawn(&mut machine.script(&format!("{contained} run counter.o --iface near")));
    inside.logs(&["AF_XDP in"]);
    assert_eq!(machine.stats()["pid"], 1);
    machine.shell(&format!("{contained} map dump; uxdp stop"));
    inside.finish().text();
}
