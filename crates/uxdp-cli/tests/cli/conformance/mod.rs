//! One suite for every kind of live port. Each case runs under kernel XDP and then under uxdp. What
//! arrives must be the same, byte for byte, and uxdp's counts must add up to it.

mod devices;
mod frames;
mod guests;
pub mod rig;
mod subject;

use std::path::Path;

use serde_json::Value;
use uxdp_testkit::sniffer::Arrival;
use uxdp_testkit::{clang, hex, shell};

use crate::Workspace;
use crate::running::count;
use frames::{Case, Command, JUMBO};
use rig::{Arrivals, Rig, Traffic, succeeds, wait_for};
use subject::{Backend, Subject};

/// The program's file names without their endings, and their sections.
const LINEAR: (&str, &str) = ("linear", "xdp");
const FRAGMENTED: (&str, &str) = ("fragmented", "xdp.frags");

/// A folder with the program, as objects and as compiled files. A guest would take long to compile it.
fn programs() -> Workspace {
    let workspace = Workspace::with(&[]);
    for (name, section) in [LINEAR, FRAGMENTED] {
        let section = format!("-DSECTION=\"{section}\"");
        workspace.write(&format!("{name}.o"), clang::compile(include_str!("obedient.c"), &[&section]));
        workspace.run(&format!("compile {name}.o -o {name}.native --cpu x86-64")).text();
    }
    workspace.compile("pass.o", "SEC(\"xdp.frags\") int pass(struct xdp_md *ctx) { return XDP_PASS; }");
    workspace
}

/// How a link is made to go down and up.
#[derive(Clone, Copy, PartialEq)]
enum Flap {
    Never,
    ByCommand,
    ByCable,
}

struct Suite<'a> {
    rig: &'a Rig,
    programs: &'a Path,
    backend: Backend,
    /// What uxdp's log must say of the mode that it got, at an MTU of 1,500.
    mode: &'a str,
    flap: Flap,
    /// False leaves out jumbo frames, overload, flaps and `--poll sleep`.
    is_thorough: bool,
    /// The cases at an MTU of 1,500.
    cases: &'a [Case],
    /// How many frames make an overload.
    flood: usize,
    /// Whether an emulated NIC drops part of that before its driver sees it, and counts it nowhere.
    has_silent_overruns: bool,
}

/// The frames that arrive at a far interface, or at the host.
fn total(arrivals: &Arrivals, at_host: bool) -> u64 {
    arrivals
        .iter()
        .filter(|((_, place), _)| (place == "the host") == at_host)
        .map(|(_, frames)| frames.len() as u64)
        .sum()
}

fn assert_same(kernel: &Arrivals, uxdp: &Arrivals, log: &str) {
    let keys: std::collections::BTreeSet<_> = kernel.keys().chain(uxdp.keys()).collect();
    let differences = keys.into_iter().filter_map(|key @ (case, place)| {
        let [theirs, ours] = [kernel, uxdp].map(|all| all.get(key).map_or(&[][..], Vec::as_slice));
        let first = (0..theirs.len().max(ours.len())).find(|at| theirs.get(*at) != ours.get(*at))?;
        let [one, other] = [theirs, ours].map(|all| {
            all.get(first).map(|frame| (frame.addressee, frame.bytes.len(), hex(&frame.bytes[..72])))
        });
        Some(format!(
            "{case}, at {place}: {} under the kernel and {} under uxdp\n  {one:?}\n  {other:?}\n",
            theirs.len(),
            ours.len()
        ))
    });
    let differences: String = differences.collect();
    assert!(differences.is_empty(), "{differences}{log}");
}

/// What has been counted between two reports, at a JSON pointer. An object's counts are summed.
fn growth([before, after]: [&Value; 2], pointer: &str) -> u64 {
    let sum = |report: &Value| match report.pointer(pointer) {
        Some(Value::Object(parts)) => parts.values().map(count).sum(),
        other => other.map_or(0, count),
    };
    sum(after) - sum(before)
}

impl Suite<'_> {
    /// What arrives under the kernel's own XDP, on the hook that `ip` chooses or else the generic one.
    fn control(&self, (name, section): (&str, &str), cases: &[Case]) -> Arrivals {
        let object = self.programs.join(format!("{name}.o"));
        let attach = |hook| {
            format!(
                "for end in 0 1; do ip link set dev near$end {hook} obj {} sec {section} || exit; done",
                object.display()
            )
        };
        let hook = if !self.backend.is_generic() && succeeds(&format!("({})", attach("xdpdrv"))) {
            "xdpdrv"
        } else {
            "xdpgeneric"
        };
        if hook == "xdpgeneric" {
            shell(&format!("ip link set dev near0 xdpdrv off; {}", attach(hook)));
        }
        println!("  {name}, in the kernel on {hook}");
        // On Linux 6.1 a veth's own XDP_TX wakes its peer only if that has a program too.
        let set_peers = |what: &str| {
            let peers = "ip -o link show type veth | awk -F'[:@] ?' '/link-netns/ { print $2 }'";
            self.rig
                .far
                .shell(&format!("for peer in $({peers}); do ip link set dev $peer xdpdrv {what}; done"))
        };
        if hook == "xdpdrv" {
            set_peers(&format!("obj {} sec xdp.frags", self.programs.join("pass.o").display()));
        }
        let traffic = self.rig.traffic(["near0", "near1"]);
        let certain = |case: &&Case| case.command != Command::Drop && !case.may_be_lost;
        let arrivals =
            traffic.exchange(cases, cases.iter().filter(certain).map(|case| usize::from(case.count)).sum());
        for case in cases.iter().filter(|case| !case.may_be_lost) {
            let arrived: usize =
                arrivals.iter().filter(|(key, _)| key.0 == case.name).map(|(_, frames)| frames.len()).sum();
            assert_eq!(
                arrived,
                if certain(&case) { case.count.into() } else { 0 },
                "{}, under the kernel",
                case.name
            );
        }
        if name == LINEAR.0 && self.is_thorough {
            traffic.talk_to_host();
        }
        shell(&format!("ip link set dev near0 {hook} off; ip link set dev near1 {hook} off"));
        set_peers("off");
        arrivals
    }

    /// The cases must have the kernel's outcome, and be counted as they were sent and received.
    fn compare(&self, subject: &Subject, traffic: &Traffic<'_>, cases: &[Case], kernel: &Arrivals) {
        let before = subject.stats();
        let arrivals = traffic.exchange(cases, kernel.values().map(Vec::len).sum());
        assert_same(kernel, &arrivals, &format!("{}{}", subject.log(), subject.stats()["drops"]));
        let ordered = |verdict| -> u64 {
            cases
                .iter()
                .filter(|case| case.command.verdict() == verdict)
                .map(|case| u64::from(case.count))
                .sum()
        };
        let (left, to_leave) = (total(&arrivals, false), ordered("tx") + ordered("redirect"));
        let expected = [ordered("drop"), ordered("tx"), ordered("redirect"), left, to_leave - left];
        subject.wait_for_counts(|after| {
            let grown = |pointer| growth([&before, after], pointer);
            // The kernel sends a few frames of its own, such as LACP's, which pass.
            ["/actions/drop", "/actions/tx", "/actions/redirect", "/sent", "/drops"].map(grown) == expected
                && grown("/passed") == grown("/actions/pass")
                && grown("/passed") >= total(&arrivals, true)
        });
    }

    /// While uxdp stands still, more frames come than it has room for. Each must be served or counted as lost.
    fn overload(&self, subject: &Subject, traffic: &Traffic<'_>) {
        let received = || {
            let link: Value = serde_json::from_str(&shell("ip -j -s link show near0")).unwrap();
            ["packets", "missed_errors"]
                .iter()
                .filter_map(|key| link[0]["stats64"]["rx"][key].as_u64())
                .sum::<u64>()
        };
        let (before, received_before) = (subject.stats(), self.has_silent_overruns.then(received));
        let sent = subject.while_stopped(|| traffic.flood(self.flood)) as u64;
        subject.wait_for_counts(|after| {
            let counted = growth([&before, after], "/actions/drop") + growth([&before, after], "/drops");
            let offered = received_before.map_or(sent, |before| sent.min(received() - before));
            // The kernel's own few frames may be among the lost, or among those that the driver has received.
            (offered - if self.has_silent_overruns { 5 } else { 0 }..sent + 5).contains(&counted)
        });
        traffic.wait_for_links();
    }

    fn flap(&self, subject: &Subject, traffic: &Traffic<'_>) {
        for is_up in [false, true] {
            match self.flap {
                Flap::Never => return,
                Flap::ByCommand => {
                    _ = shell(&format!("ip link set dev near0 {}", if is_up { "up" } else { "down" }))
                }
                Flap::ByCable => uxdp_testkit::guest::set_cable(is_up),
            }
            if !is_up {
                let is_down = |log: String| {
                    let mut news = log.lines().filter(|line| line.contains("0: the link is"));
                    news.next_back().is_some_and(|line| line.ends_with("down"))
                };
                wait_for("word of the link", || self.backend == Backend::Exec || is_down(subject.log()));
            }
        }
        traffic.wait_for_links();
    }

    /// `hand_over` runs once the kernel has had its turns.
    fn run(&self, hand_over: impl FnOnce()) {
        let jumbo = self.is_thorough.then(|| {
            self.rig.set_mtu(9000);
            self.control(FRAGMENTED, JUMBO)
        });
        self.rig.set_mtu(1500);
        let ordinary = self.control(LINEAR, self.cases);
        let settings = || {
            shell("(ethtool -k near0 | grep -i vlan; ip -d link show | grep -E 'xdp|altname') 2>&1 || true")
        };
        hand_over();
        let settings_before = settings();

        for poll in ["busy", "adaptive", "sleep"].into_iter().take(if self.is_thorough { 3 } else { 2 }) {
            let subject = Subject::start(self.backend, self.programs, LINEAR, &format!("--poll {poll}"));
            assert!(subject.log().contains(self.mode), "not `{}`: {}", self.mode, subject.log());
            let traffic = self.rig.traffic(self.backend.hosts());
            self.compare(&subject, &traffic, self.cases, &ordinary);
            if poll == "adaptive" && self.is_thorough {
                self.overload(&subject, &traffic);
                self.flap(&subject, &traffic);
                self.compare(&subject, &traffic, self.cases, &ordinary);
            }
            if poll == "adaptive" {
                if self.backend == Backend::Exec || subject.log().contains("cannot ask this veth") {
                    // The VLAN device that is about to be made comes too late for such a veth. Its tags stay in their frames.
                    self.rig
                        .far
                        .shell("for port in far0 far0a far0b; do ethtool -K $port txvlan off || true; done");
                }
                traffic.talk_to_host();
            }
            // The next start must make good whatever a crash leaves behind.
            if poll == "busy" { subject.kill() } else { subject.stop() }
        }
        assert_eq!(settings(), settings_before, "uxdp has left something behind");

        let Some(mut jumbo) = jumbo else { return };
        // Linux 6.12's generic XDP forgets that a program has cut a fragment, unlike its drivers and other kernels.
        let cut = JUMBO.last().unwrap();
        let is_uncut = |(name, _): &(&str, _), frames: &mut Vec<Arrival>| {
            *name == cut.name && frames[0].bytes.len() > cut.size
        };
        let was_uncut = jumbo.extract_if(.., is_uncut).count() > 0;
        // Linux 6.1 redirects no frame that has fragments, and uxdp does as later kernels do.
        let is_refused = |case: &Case| {
            case.command.verdict() == "redirect" && jumbo.keys().all(|(name, _)| *name != case.name)
        };
        // A case that is left out keeps its place, which the frames of the others carry.
        let is_left_out = |case: &Case| was_uncut && case.name == cut.name || is_refused(case);
        let cases = &mut JUMBO.to_vec();
        cases.iter_mut().filter(|case| is_left_out(case)).for_each(|case| case.count = 0);
        let mtu = if self.backend == Backend::DpdkPci {
            self.rig.set_far_mtu(9100);
            "--mtu 9000"
        } else {
            self.rig.set_mtu(9000);
            ""
        };
        let subject = Subject::start(self.backend, self.programs, FRAGMENTED, mtu);
        self.compare(&subject, &self.rig.traffic(self.backend.hosts()), cases, &jumbo);
        subject.stop();
    }
}
