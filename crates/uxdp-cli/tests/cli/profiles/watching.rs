//! Samples of running instances, and `uxdp top`.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use uxdp_testkit::wire::Wire;
use uxdp_testkit::{needs_root, shell};

use super::{find, frame, marked, number, workspace};
use crate::running::{MODES, Running, count, eventually};
use crate::{Workspace, binary};

/// Runs `task` while frames keep coming, for a minute at most.
fn under_traffic<T>(wire: &Wire, task: impl FnOnce() -> T) -> T {
    let (is_over, began) = (AtomicBool::new(false), Instant::now());
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_over.load(Relaxed) && began.elapsed() < Duration::from_secs(60) {
                (0..64).for_each(|_| wire.send(&frame([1, 2])));
                std::thread::sleep(Duration::from_millis(1));
            }
        });
        (task(), is_over.store(true, Relaxed)).0
    })
}

#[test]
fn an_instance_is_sampled_from_outside() {
    needs_root!();
    let (workspace, wire) = (workspace("hot_loop", &[], &[]), Wire::new(1));
    let check = || {
        let report = under_traffic(&wire, || {
            workspace.run("profile --duration 1s --annotate --json --folded stacks").json()
        });
        assert_eq!(report["lines"][0]["line"], marked("hot_loop", "hot"), "{report}");
        assert!(
            number(&report["idle_ns"]) > 0.0 && number(&report["capacity_pps"]) > number(&report["rate_pps"])
        );
        assert!(workspace.read("stacks").contains("idle"));
        workspace.run("profile --duration 200ms --folded stacks").text();
        let stacks = workspace.read("stacks");
        let time = |start| {
            stacks
                .lines()
                .filter(|stack| stack.starts_with(start))
                .map(|stack| stack.rsplit(' ').next().unwrap().parse::<f64>().unwrap())
                .sum::<f64>()
        };
        assert!(time("idle") > 0.95 * time(""), "polling is no work: {stacks}");
    };
    for mode in MODES {
        let uxdp = Running::data_plane(&workspace, "hot_loop.o --set rounds=1000 --poll busy", mode);
        check();
        uxdp.interrupt();
    }

    workspace.run("exec --poll busy -- ip link set dev near xdp obj hot_loop.o sec xdp").text();
    let checked = std::panic::catch_unwind(|| {
        check();
        let report = under_traffic(&wire, || workspace.run("profile --paths --duration 300ms --json").json());
        assert_eq!(report["coverage"]["paths"][0]["action"], "drop");
    });
    workspace.run("stop").text();
    checked.unwrap();
}

#[test]
fn an_instance_without_traffic_has_a_profile_too() {
    needs_root!();
    let (workspace, _wire) = (Workspace::with(&["macswap"]), Wire::new(1));
    let uxdp = Running::data_plane(&workspace, "macswap.o", "--iface near");
    let outcome = workspace.run("profile --duration 200ms --annotate --paths --json --perf-map");
    let report = outcome.json();
    assert!(
        outcome.stderr.contains("no packet came") && report["busy_ns"].is_null() && report["headroom"] == 1.0,
        "{report}"
    );
    let map = format!("/tmp/perf-{}.map", uxdp.id());
    assert!(shell(&format!("cat {map}; rm {map}")).contains(" macswap\n"));
}

#[test]
fn top_shows_rates_losses_load_and_maps() {
    let workspace = Workspace::with(&["firewall"]);
    workspace.write("in", uxdp_testkit::packets::pcap(&[frame([0, 0]), vec![0; 5]]));
    let mut uxdp = Running::spawn(&mut workspace.command("run firewall.o --engine checked --pcap in --repeat 10000000000 --duration 10m --name wall --max-entries blocked=4"));
    eventually(|| workspace.run("map update blocked key 192.0.2.7 value 0").status == 0);

    let report = workspace.run("top --json --duration 300ms").json();
    let worker = &report["workers"][0];
    assert!(
        number(&report["actions_pps"]["pass"]) > 0.0 && number(&worker["drops_pps"]["too_short"]) > 0.0,
        "{report}"
    );
    assert!(number(&worker["load"]) > 0.99 && count(&worker["jitter"]["p99_ns"]) > 0, "{worker}");
    assert_eq!(find(&report["maps"], "name", "blocked")["entries"], 1);

    let has_all = |screen: &str| {
        ["wall: `firewall`", "too_short", "p99.9", "100%", "blocked", "25%"]
            .iter()
            .all(|part| screen.contains(part))
    };
    let picture = workspace.run("top --duration 300ms").text();
    assert!(has_all(&picture) && picture.lines().all(|row| row.chars().count() <= 80), "{picture}");

    let tmux = |command: &str| {
        shell(&format!("tmux -u -f /dev/null -S {} {command}", workspace.path("tmux").display()))
    };
    let instances = workspace.path("instances");
    tmux(&format!(
        "new -d -x 80 -y 24 'UXDP_RUNTIME_DIR={} {} top --duration 1m; echo status $?; sleep 20'",
        instances.display(),
        binary()
    ));
    eventually(|| has_all(&tmux("capture-pane -p")));
    tmux("send-keys Down q");
    eventually(|| tmux("capture-pane -p").trim() == "status 0");
    let command = format!("UXDP_RUNTIME_DIR={} {} top --duration 1m", instances.display(), binary());
    let process = tmux(&format!("new-window -P -F '#{{pane_pid}}' 'exec env {command}'"));
    eventually(|| has_all(&tmux("capture-pane -p")));
    tmux("kill-server");
    // It ends with its terminal, and may then wait to be reaped.
    eventually(|| std::fs::read(format!("/proc/{}/cmdline", process.trim())).unwrap_or_default().is_empty());

    let stats = workspace.run("stats --json").json();
    assert!(count(&stats["jitter"]["bursts"]) > 0 && workspace.run("stats").text().contains("p99.9"));
    uxdp.signal(rustix::process::Signal::INT);
    uxdp.finish().text();
}
