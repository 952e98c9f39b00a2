//! Two links under test, and the traffic that is sent over them.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use uxdp_testkit::shell;
use uxdp_testkit::sniffer::{Arrival, Sniffer};
use uxdp_testkit::wire::Namespace;

use super::frames::{self, Case};

/// How long anything may take. Guests are slow.
pub const TIMEOUT: Duration = Duration::from_secs(60);
/// How long there must be no frame, for those that are missing to count as lost.
const SILENCE: Duration = Duration::from_millis(400);
/// The place of the probes among the cases.
const PROBING: u8 = u8::MAX;

/// The frames that have arrived, sorted, by their case and where they arrived.
pub type Arrivals = BTreeMap<(&'static str, String), Vec<Arrival>>;

/// The interfaces `near0` and `near1` of the calling thread's namespace, which lead to `far0` and `far1`.
pub struct Rig {
    pub far: Namespace,
    /// The far interfaces on which frames are collected.
    pub listened: Vec<&'static str>,
}

/// A rig while a program runs on it.
pub struct Traffic<'a> {
    rig: &'a Rig,
    sender: Sniffer,
    sniffers: Vec<(String, Sniffer)>,
    /// The interface on which the host gets the first link's frames.
    host: String,
    /// The index by which the program knows the second link.
    target: u32,
}

#[track_caller]
pub fn wait_for(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + TIMEOUT;
    while !holds() {
        assert!(Instant::now() < deadline, "waited in vain for {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// Whether a command succeeds. What it prints is of no interest.
pub fn succeeds(script: &str) -> bool {
    shell(&format!("if {{ {script}; }} > /dev/null 2>&1; then echo yes; fi")).contains("yes")
}

impl Rig {
    /// The far side takes somewhat more, so that it can receive frames that have grown.
    pub fn set_mtu(&self, mtu: u32) {
        // Attaching a program turns LRO off, and after a reset without it QEMU's vmxnet3 takes no jumbo frames.
        // A VLAN device on top keeps it off, and ethtool skips a request that it believes to be in force.
        succeeds("ip link delete near0.5");
        succeeds("for n in 0 1; do ethtool -K near$n lro off; ethtool -K near$n lro on; done");
        shell(&format!("ip link set dev near0 mtu {mtu}; ip link set dev near1 mtu {mtu}"));
        self.set_far_mtu(mtu + 100);
    }

    /// A bridged veth's peer gets it too, or the driver would refuse native XDP.
    pub fn set_far_mtu(&self, mtu: u32) {
        self.far.shell(&format!(
            "for n in 0 1; do ip link set dev far$n mtu {mtu}; ip link set dev port$n mtu {mtu} 2> /dev/null || true; done"
        ));
    }

    /// An 802.3ad bond carries frames before LACP has settled, and then drops them for a while.
    fn wait_for_lacp(&self) {
        // Active, fast, aggregating, in sync, collecting and distributing.
        const SETTLED: &str = "63";
        let states = "ip -d link show type bond_slave | grep -oP 'oper_port_state \\K\\d+' || true";
        wait_for("LACP", || (shell(states) + &self.far.shell(states)).lines().all(|state| state == SETTLED));
    }

    /// Waits until frames cross both links. `hosts` are the interfaces by which the host and the program know them.
    pub fn traffic(&self, hosts: [&str; 2]) -> Traffic<'_> {
        // Some NICs filter out a VLAN that has no device. Not every kernel can make one.
        succeeds(&format!("ip link add link {} name near0.5 up type vlan id 5", hosts[0]));
        let far = self
            .far
            .run(|| Vec::from_iter(self.listened.iter().map(|name| (name.to_string(), Sniffer::on(name)))));
        let traffic = Traffic {
            rig: self,
            sender: self.far.run(|| Sniffer::on("far0")),
            sniffers: far.into_iter().chain([("the host".into(), Sniffer::on(hosts[0]))]).collect(),
            host: hosts[0].into(),
            target: shell(&format!("ip -o link show dev {} | cut -d: -f1", hosts[1])).trim().parse().unwrap(),
        };
        traffic.wait_for_links();
        traffic
    }
}

impl Drop for Traffic<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let state = "ip -s link show; for end in near0 far0; do ethtool -S $end | grep -v ': 0$'; done 2> /dev/null || true";
            println!("{}{}", shell(state), self.rig.far.shell(state));
        }
    }
}

impl Traffic<'_> {
    /// Takes the test frames that have arrived, each with its case's place and where it is.
    fn take(&self) -> Vec<(u8, &str, Arrival)> {
        let all = self
            .sniffers
            .iter()
            .flat_map(|(name, own)| std::iter::from_fn(|| own.next()).map(move |frame| (name, frame)));
        all.filter_map(|(name, frame)| Some((frames::place_of(&frame.bytes)?, &**name, frame))).collect()
    }

    /// Attaching a program resets many NICs.
    pub fn wait_for_links(&self) {
        self.rig.wait_for_lacp();
        for (probe, link) in [(frames::PROBE, "far0"), (frames::PROBE_SECOND, "far1")] {
            let (mut sent, mut answered) = (0, 0);
            // Many flows, so that every queue and slave is tried.
            wait_for(probe.name, || {
                for _ in 0..4 {
                    sent += 1;
                    self.sender.send(&probe.frame(PROBING, sent % 1000, self.target), Duration::ZERO);
                }
                std::thread::sleep(Duration::from_millis(10));
                let answers = self.take().iter().filter(|(_, name, _)| name.starts_with(link)).count();
                answered = if answers == 0 { 0 } else { answered + answers };
                answered >= 16
            });
        }
        // A link that was down may have held some back.
        let mut last = Instant::now();
        wait_for("the last probe", || {
            last = if self.take().is_empty() { last } else { Instant::now() };
            last.elapsed() > SILENCE / 2
        });
    }

    /// Sends the cases' frames, and collects what arrives. It waits longer while there are fewer than `expected`.
    pub fn exchange(&self, cases: &[Case], expected: usize) -> Arrivals {
        let mut arrived = Vec::new();
        for (place, case) in (0..).zip(cases) {
            for number in 0..case.count {
                assert!(self.sender.send(&case.frame(place, number, self.target), TIMEOUT), "{}", case.name);
                // Slowly enough for the smallest ring on the way.
                if number % 16 == 15 || number + 1 == case.count {
                    std::thread::sleep(Duration::from_millis(4));
                    arrived.extend(self.take());
                }
            }
        }
        let mut last = Instant::now();
        while last.elapsed() < if arrived.len() < expected { TIMEOUT / 6 } else { SILENCE } {
            std::thread::sleep(Duration::from_millis(10));
            let more = self.take();
            last = if more.is_empty() { last } else { Instant::now() };
            arrived.extend(more);
        }
        let mut sorted = Arrivals::new();
        for (place, name, frame) in arrived.into_iter().filter(|(place, ..)| *place != PROBING) {
            sorted.entry((cases[usize::from(place)].name, name.into())).or_default().push(frame);
        }
        sorted.values_mut().for_each(|frames| frames.sort());
        sorted
    }

    /// Sends up to `most` frames of one flow that the program drops, and returns how many the link took.
    pub fn flood(&self, most: usize) -> usize {
        let frame = frames::FLOOD.frame(PROBING, 0, 0);
        (0..most).take_while(|_| self.sender.send(&frame, Duration::from_secs(1))).count()
    }

    /// The host must answer pings and take a TCP stream, over IPv4 and IPv6, and within a VLAN.
    pub fn talk_to_host(&self) {
        let (far, host) = (&self.rig.far, &self.host);
        let addresses = |device: &str, own| {
            format!(
                "ip address add 192.0.2.{own}/24 dev {device}; ip address add 2001:db8::{own}/64 dev {device} nodad"
            )
        };
        shell(&addresses(host, 1));
        far.shell(&addresses("far0", 2));
        let has_vlan = succeeds("ip address add 198.51.100.1/24 dev near0.5");
        if has_vlan {
            far.shell("ip link add link far0 name far0.5 up type vlan id 5; ip address add 198.51.100.2/24 dev far0.5");
        }
        for address in ["192.0.2.1", "2001:db8::1"].into_iter().chain(has_vlan.then_some("198.51.100.1")) {
            let report = far.shell(&format!("ping -c 2 -i 0.01 -s 1400 -w 60 {address}"));
            assert!(report.contains(" received") && !report.contains("DUP"), "{report}");
            crate::host::transfer(far, address, 1);
        }
        shell(&format!("ip address flush dev {host}; ip address flush dev near0.5 2> /dev/null || true"));
        far.shell("ip address flush dev far0; ip link delete far0.5 2> /dev/null || true");
    }
}
