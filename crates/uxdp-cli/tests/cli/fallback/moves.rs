//! Every move between the kernel and uxdp, under traffic. `UXDP_ROUNDS` says how often.

use std::path::Path;
use std::time::Duration;

use rustix::process::Signal;
use uxdp_testkit::wire::Namespace;
use uxdp_testkit::{needs_root, shell};

use super::stream::{FLOWS, Stream};
use super::{guarded, healthy, kernel_sum, load_guard, program_id, start};
use crate::Workspace;
use crate::running::count;

/// The allowed frames that were lost in all adoptions, upgrades, stops, crashes and stalls.
#[derive(Debug, Default)]
struct Losses {
    adoption: u32,
    upgrade: u32,
    stop: u32,
    crash: u32,
    stall: u32,
}

pub fn rounds() -> u32 {
    std::env::var("UXDP_ROUNDS").map_or(2, |rounds| rounds.parse().unwrap())
}

/// Lets some frames go by.
fn pause() {
    std::thread::sleep(Duration::from_millis(50));
}

/// Adopts, upgrades and stops. All counts must be exact afterwards.
fn planned(
    workspace: &Workspace,
    stream: &mut Stream,
    adopt: &str,
    interface: &str,
    losses: &mut Losses,
) -> String {
    let (original, sent, counted, mut running) =
        (program_id(interface), stream.sent, kernel_sum("totals"), Vec::new());
    let adoption = stream.during(|| running.push((start(workspace, adopt), pause()).0));
    let before = healthy(workspace);
    let upgrade =
        stream.during(|| running.push((start(workspace, &format!("{adopt} --upgrade")), pause()).0));
    assert!(count(&healthy(workspace)["packets"]) > count(&before["packets"]), "the counts go on");
    let stop = stream.during(|| _ = (pause(), workspace.run("stop").text(), pause()));
    let logs = running.into_iter().map(|running| running.finish()).inspect(|outcome| _ = outcome.json());
    let log = logs.map(|outcome| outcome.stderr).collect();
    assert_eq!(program_id(interface), original, "{log}");
    let (missing, lost) =
        (u64::from(stream.sent - sent) - (kernel_sum("totals") - counted), adoption + upgrade + stop);
    assert!(
        missing <= lost.into(),
        "{missing} frames are not in the program's count, and {lost} were lost\n{log}"
    );
    (losses.adoption, losses.upgrade, losses.stop) =
        (losses.adoption + adoption, losses.upgrade + upgrade, losses.stop + stop);
    log
}

/// Kills uxdp, takes its place, and has that one stand still.
fn unplanned(workspace: &Workspace, stream: &mut Stream, adopt: &str, interface: &str, losses: &mut Losses) {
    let (original, mut doomed) = (program_id(interface), start(workspace, adopt));
    losses.crash += stream.during(|| (pause(), doomed.signal(Signal::KILL), drop(doomed), pause()).0);
    assert_eq!(workspace.run("list --json").json()["orphans"][0]["state"], "kernel");
    let mut running = start(workspace, adopt);
    assert!(count(&healthy(workspace)["kernel_packets"]) > 0);
    losses.stall += stream.during(|| {
        pause();
        running.signal(Signal::STOP);
        std::thread::sleep(Duration::from_millis(400));
        running.signal(Signal::CONT);
        healthy(workspace);
    });
    running.signal(Signal::TERM);
    running.finish().json();
    assert_eq!(program_id(interface), original);
}

#[test]
fn no_move_lets_a_blocked_frame_through_and_no_planned_one_loses_any() {
    needs_root!();
    let ((machine, mut stream), mut losses) = (guarded(), Losses::default());
    machine.shell(&load_guard("", "guard.o", "near"));
    let adopt = "guard.o --iface near --adopt";
    (0..rounds()).for_each(|_| _ = planned(&machine, &mut stream, adopt, "near", &mut losses));
    assert_eq!([losses.adoption, losses.upgrade, losses.stop], [0; 3]);
    assert_eq!(["totals", "flows"].map(kernel_sum), [u64::from(stream.sent); 2]);
    (0..rounds()).for_each(|_| unplanned(&machine, &mut stream, adopt, "near", &mut losses));
    println!(
        "{losses:?} of {} frames in {} flows, in {} rounds",
        stream.sent,
        stream.sent.min(FLOWS),
        rounds()
    );
    assert_eq!(shell("ls /sys/fs/bpf/uxdp 2> /dev/null || true"), "", "pins are left");
}

/// The same on an emulated NIC, whose driver may reset its queues at each move. uxdp's log must have `mode`.
pub fn in_guest(programs: &Path, far: &Namespace, mode: &str) {
    let (workspace, folder, mut losses) = (Workspace::with(&[]), programs.display(), Losses::default());
    shell(&load_guard("", &format!("{folder}/guard.o"), "near0"));
    let (mut stream, adopt) = (
        Stream::new("near0", "far0", far, 400),
        format!("{folder}/guard.native --trust --iface near0 --adopt"),
    );
    let wait_for_link =
        |stream: &mut Stream| crate::conformance::rig::wait_for("the link", || stream.during(pause) == 0);
    for _ in 0..rounds() {
        wait_for_link(&mut stream);
        let log = planned(&workspace, &mut stream, &adopt, "near0", &mut losses);
        assert!(log.contains(mode), "not `{mode}`: {log}");
        wait_for_link(&mut stream);
        unplanned(&workspace, &mut stream, &adopt, "near0", &mut losses);
    }
    println!("note: {losses:?} of {} frames, in {} rounds", stream.sent, rounds());
}
