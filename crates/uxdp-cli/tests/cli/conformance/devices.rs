//! The suite on the kernel's virtual devices.

use std::path::Path;

use uxdp_testkit::guest::{FAR_MACS, NEAR_MACS, mac_text};
use uxdp_testkit::wire::Namespace;
use uxdp_testkit::{needs_root, shell, skip};

use super::frames::ORDINARY;
use super::rig::{Rig, succeeds};
use super::subject::Backend;
use super::{Flap, Suite, programs};

/// How the two links are built.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Device {
    Veth,
    /// With four receive queues and one transmit queue.
    LopsidedVeth,
    /// Its peer is in a bridge, which hands over VLAN tags beside their frames, as a NIC does.
    BridgedVeth,
    Bridge,
    Macvlan,
    Vxlan,
    Vlan,
    /// Of two veths, with these options.
    Bond(&'static str),
}

impl Device {
    /// The kind that `ip link add` must know.
    fn kind(self) -> &'static str {
        match self {
            Self::Veth | Self::LopsidedVeth => "veth",
            Self::BridgedVeth | Self::Bridge => "bridge",
            Self::Macvlan => "macvlan",
            Self::Vxlan => "vxlan",
            Self::Vlan => "vlan",
            Self::Bond(_) => "bond",
        }
    }

    /// Shell commands for the near and the far namespace, which make link `$n`. `pair A B` makes a veth between them.
    fn scripts(self) -> [String; 2] {
        let tunnel = |name, own, other| {
            format!(
                "ip address add 10.9.$n.{own}/24 dev under$n
                ip link add {name}$n type vxlan id 1$n remote 10.9.$n.{other} dstport 4789 dev under$n"
            )
        };
        let bond = |name, options: &str| {
            format!(
                "ip link add {name}$n type bond miimon 20 {options}
                for slave in a b; do ip link set dev {name}$n$slave down; ip link set dev {name}$n$slave master {name}$n; done"
            )
        };
        let bridge = "type bridge mcast_snooping 0";
        match self {
            Self::Veth => ["pair near$n far$n 2 2".into(), String::new()],
            Self::LopsidedVeth => ["pair near$n far$n 4 1".into(), String::new()],
            Self::BridgedVeth => [
                "pair near$n port$n".into(),
                format!(
                    "ip link add far$n type veth peer name inner$n mtu 9500; ip link add bridge$n up {bridge}
                    for port in port$n inner$n; do ip link set dev $port up master bridge$n; done"
                ),
            ],
            Self::Bridge => [
                format!(
                    "pair under$n far$n; ip link add near$n {bridge}; ip link set dev under$n master near$n"
                ),
                String::new(),
            ],
            Self::Macvlan => {
                ["pair under$n far$n; ip link add near$n link under$n type macvlan".into(), String::new()]
            }
            Self::Vxlan => [format!("pair under$n under$n; {}", tunnel("near", 1, 2)), tunnel("far", 2, 1)],
            Self::Vlan => ["near", "far"].map(|name| {
                let pair = if name == "near" { "pair under$n under$n;" } else { "" };
                format!("{pair} ip link add {name}$n link under$n type vlan id 100")
            }),
            Self::Bond(options) => [
                format!(
                    "pair near${{n}}a far${{n}}a; pair near${{n}}b far${{n}}b; {}",
                    bond("near", options)
                ),
                // Otherwise every frame would come in twice, and each answer too.
                bond("far", &options.replace("broadcast", "active-backup")),
            ],
        }
    }

    /// Moves the calling thread into a new namespace with the two links, unless this kernel lacks the kind of device.
    pub fn rig(self) -> Option<Rig> {
        let (far, _) = (Namespace::enter_new(), Namespace::enter_new());
        if succeeds(&format!("ip link add trial type {} 2>&1 | grep 'Unknown device type'", self.kind())) {
            return None;
        }
        // The kernel's own XDP_TX on a veth needs GRO on its peer.
        let pair = format!(
            "ip link delete trial 2> /dev/null || true
            pair() {{
                ip link add $1 up mtu 9500 numrxqueues ${{3:-1}} numtxqueues ${{4:-1}} type veth \
                    peer name $2 mtu 9500 numrxqueues ${{3:-1}} numtxqueues ${{3:-1}} netns {0}
                nsenter --net={0} sh -ec \"ethtool -K $2 gro on; ip link set dev $2 up\"
            }}",
            far.path()
        );
        let [near_script, far_script] = self.scripts();
        for (n, [near_mac, far_mac]) in (0..2).map(|n| (n, [NEAR_MACS[n], FAR_MACS[n]].map(mac_text))) {
            shell(&format!("{pair}\nn={n}\n{near_script}\nip link set dev near$n address {near_mac} up"));
            far.shell(&format!("n={n}\n{far_script}\nip link set dev far$n address {far_mac} up"));
        }
        // Which slave a frame leaves through must be the kernel's choice too, unless the slaves take turns or all send it.
        let is_hashed =
            matches!(self, Self::Bond(options) if !["mode balance-rr", "mode broadcast"].contains(&options));
        Some(Rig {
            far,
            listened: if is_hashed { vec!["far0a", "far0b", "far1a", "far1b"] } else { vec!["far0", "far1"] },
        })
    }

    /// Runs the suite, and tells if this kernel has the kind of device.
    pub fn conforms(self, programs: &Path, backend: Backend, mode: &str, is_thorough: bool) -> bool {
        let Some(rig) = self.rig() else { return false };
        // Where slaves take turns, it is chance whether a frame beyond the MTU meets the check of a redirect.
        let takes_turns = matches!(self, Self::Bond(options) if options.contains("balance-rr"));
        let cases: Vec<_> =
            ORDINARY.iter().filter(|case| !(takes_turns && case.may_be_lost)).copied().collect();
        Suite {
            rig: &rig,
            programs,
            backend,
            mode,
            flap: Flap::ByCommand,
            is_thorough,
            cases: &cases,
            flood: backend.flood(),
            has_silent_overruns: false,
        }
        .run(|| {});
        true
    }
}

fn conform(cases: &[(Device, Backend, &str, bool)]) {
    let programs = programs();
    for (device, backend, mode, is_thorough) in cases {
        println!("{device:?} on {backend:?}");
        if !device.conforms(&programs.path(""), *backend, mode, *is_thorough || crate::scaled(0, 1) == 1) {
            skip(&format!("this kernel has no {}", device.kind()));
        }
    }
}

#[test]
fn veth_conforms() {
    needs_root!();
    conform(&[
        (Device::Veth, Backend::AfXdp, "copy mode (the driver has no zero-copy) on 2 queues\n", true),
        (Device::LopsidedVeth, Backend::AfXdp, "on 4 queues\n", false),
        (Device::BridgedVeth, Backend::AfXdp, "AF_XDP in copy mode", false),
    ]);
}

#[test]
fn software_devices_conform() {
    needs_root!();
    conform(&[
        (Device::Bridge, Backend::AfXdp, "behind generic XDP; it receives through", true),
        (Device::Macvlan, Backend::AfXdp, "behind generic XDP", false),
        (Device::Vxlan, Backend::AfXdp, "behind generic XDP", false),
        (Device::BridgedVeth, Backend::Generic, "behind generic XDP", false),
    ]);
}

#[test]
fn dpdk_and_exec_conform_on_kernel_interfaces() {
    needs_root!();
    conform(&[
        (Device::BridgedVeth, Backend::DpdkInterface, "DPDK port 0", false),
        (Device::Bridge, Backend::DpdkInterface, "net_af_packet", false),
        (Device::LopsidedVeth, Backend::Exec, "on 4 queues\n", false),
        (Device::Bridge, Backend::Exec, "behind generic XDP", false),
    ]);
}
