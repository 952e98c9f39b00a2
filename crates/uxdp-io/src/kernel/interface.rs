//! What the kernel says of a network interface.

use std::ffi::CStr;
use std::path::PathBuf;

use netlink_bindings::rt_link::{Ifinfomsg, IterableLinkAttrs, LinkinfoDataMsg, LinkinfoMemberDataMsg};
use netlink_bindings::utils::find_attr;
use rustix::fs::{AtFlags, statat};
use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsmount, fsopen};
use uxdp_core::{MAX_LINEAR, Plain};

use super::Netlink;
use crate::PortError;
use crate::link::FRAMING;

/// A program on an interface's XDP hook.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Attached {
    /// The kernel's number for it.
    pub id: u32,
    /// Whether it is on the generic hook, and not the driver's.
    pub is_generic: bool,
}

/// The numbers of an interface's queues.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Queues {
    /// Those that receive.
    pub receive: u32,
    /// Those that transmit.
    pub transmit: u32,
    /// Whether the driver counts them as pairs.
    pub are_paired: bool,
    /// False if the driver does not tell, and may have more than these.
    pub are_known: bool,
}

/// A bond's settings, in the kernel's numbers.
#[derive(Clone, Copy, Debug)]
pub(crate) struct BondSettings {
    pub mode: u8,
    pub hash_policy: u8,
    pub frames_per_slave: u32,
    pub active_slave: Option<u32>,
    /// The 802.3ad aggregator that is in use.
    pub aggregator: Option<u16>,
}

/// What a bond thinks of a slave.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SlaveState {
    /// Whether its link is up, and it is no backup.
    pub is_active: bool,
    pub aggregator: Option<u16>,
}

/// An interface at one moment.
#[derive(Clone, Debug)]
pub struct Interface {
    /// Its primary name.
    pub name: String,
    /// Its index.
    pub index: u32,
    /// Its MTU.
    pub mtu: u32,
    /// Its queues.
    pub queues: Queues,
    /// Its XDP program.
    pub program: Option<Attached>,
    pub(crate) flags: u32,
    /// Its `ARPHRD_*` type.
    pub(crate) link_type: u16,
    /// The kind of a software device, such as `veth` or `bridge`.
    pub(crate) kind: Option<String>,
    /// The bus and the address of its hardware.
    pub(crate) hardware: Option<[String; 2]>,
    pub(crate) master: Option<u32>,
    /// Whether the host routes the packets that come in here onward, in IPv4 or IPv6.
    pub(crate) forwards: bool,
    /// The device that it lies on or is paired with, and the id of that device's namespace if it is another.
    pub(crate) lower: Option<(u32, Option<i32>)>,
    pub(crate) alternative_names: Vec<String>,
    /// Whether it is a tunnel that hands the outer header to the stack, beside each frame.
    pub(crate) is_external: bool,
    pub(crate) bond: Option<BondSettings>,
    pub(crate) slave: Option<SlaveState>,
    /// The frames that the NIC has had no buffer for.
    pub(crate) missed: u64,
    pub(crate) tx_dropped: u64,
}

fn text(name: &CStr) -> String {
    name.to_string_lossy().into_owned()
}

fn is_external(kind: &str, link_info: &[u8]) -> bool {
    // Each kind's `IFLA_*_COLLECT_METADATA`, which is a flag or a byte.
    let attribute = match kind {
        "vxlan" => 25,
        "geneve" => 6,
        "gretap" | "ip6gretap" | "erspan" | "ip6erspan" => 18,
        _ => return false,
    };
    find_attr(link_info, libc::IFLA_INFO_DATA)
        .and_then(|data| find_attr(data, attribute))
        .is_some_and(|set| set != [0])
}

impl Interface {
    /// The one with this name or alternative name, in the calling thread's network namespace.
    pub fn find(name: &str) -> Result<Self, PortError> {
        Netlink::new()?.find(name)
    }

    /// Reads an `RTM_NEWLINK` message, which has only an upper bound for the queues.
    pub(super) fn parse((header, attributes): (Ifinfomsg, IterableLinkAttrs<'_>)) -> Self {
        const ATTACHED_SKB: u8 = 2;
        let (info, stats) = (attributes.get_linkinfo().ok(), attributes.get_stats64().unwrap_or_default());
        let kind = info.and_then(|info| info.get_kind().ok()).map(text);
        let program = attributes.get_xdp().ok().and_then(|xdp| {
            Some(Attached {
                id: xdp.get_prog_id().ok()?,
                is_generic: xdp.get_attached().ok()? == ATTACHED_SKB,
            })
        });
        let bond = match info.map(|info| info.get_data()) {
            Some(Ok(LinkinfoDataMsg::Bond(bond))) => Some(BondSettings {
                mode: bond.get_mode().unwrap_or(0),
                hash_policy: bond.get_xmit_hash_policy().unwrap_or(0),
                frames_per_slave: bond.get_packets_per_slave().unwrap_or(1),
                active_slave: bond.get_active_slave().ok(),
                aggregator: bond.get_ad_info().and_then(|info| info.get_aggregator()).ok(),
            }),
            _ => None,
        };
        let slave = match info.map(|info| info.get_slave_data()) {
            Some(Ok(LinkinfoMemberDataMsg::Bond(slave))) => Some(SlaveState {
                // `BOND_STATE_ACTIVE` and `BOND_LINK_UP` are both zero.
                is_active: matches!((slave.get_state(), slave.get_mii_status()), (Ok(0), Ok(0))),
                aggregator: slave.get_ad_aggregator_id().ok(),
            }),
            _ => None,
        };
        let hardware = attributes.get_parent_dev_bus_name().ok().zip(attributes.get_parent_dev_name().ok());
        // In both families that is the first of the interface's settings.
        let forwards = attributes.get_af_spec().is_ok_and(|families| {
            let settings = [
                families.get_inet().and_then(|v4| v4.get_conf()),
                families.get_inet6().and_then(|v6| v6.get_conf()),
            ];
            settings.iter().flatten().any(|words| !words.starts_with(&[0; 4]))
        });
        let are_known = attributes.get_num_rx_queues().is_ok_and(|most| most == 1);
        Self {
            name: attributes.get_ifname().map(text).unwrap_or_default(),
            index: header.ifi_index as u32,
            mtu: attributes.get_mtu().unwrap_or(1500),
            queues: Queues { receive: 1, transmit: 1, are_paired: true, are_known },
            program,
            flags: header.ifi_flags,
            link_type: header.ifi_type,
            is_external: kind
                .as_ref()
                .zip(info)
                .is_some_and(|(kind, info)| is_external(kind, info.get_buf())),
            kind,
            hardware: hardware.map(|(bus, address)| [bus, address].map(text)),
            master: attributes.get_master().ok(),
            forwards,
            lower: attributes.get_link().ok().map(|lower| (lower, attributes.get_link_netnsid().ok())),
            alternative_names: attributes
                .get_prop_list()
                .iter()
                .flat_map(|list| list.get_alt_ifname())
                .map(text)
                .collect(),
            bond,
            slave,
            // Drivers report a queue without buffers as one or the other.
            missed: stats.rx_missed_errors.max(stats.rx_fifo_errors),
            tx_dropped: stats.tx_dropped,
        }
    }

    /// Whether it has been set up.
    pub fn is_up(&self) -> bool {
        self.flags & libc::IFF_UP as u32 != 0
    }

    pub(crate) fn has_carrier(&self) -> bool {
        self.is_up() && self.flags & libc::IFF_LOWER_UP as u32 != 0
    }

    pub(crate) fn is_kind(&self, kind: &str) -> bool {
        self.kind.as_deref() == Some(kind)
    }

    /// Whether it is the master of another interface of its namespace, or is built on it.
    pub(crate) fn lies_on(&self, other: &Self) -> bool {
        other.master == Some(self.index)
            || !self.is_kind("veth") && self.lower == Some((other.index, None)) && self.index != other.index
    }

    /// Whether its frames may need several buffers.
    pub fn is_jumbo(&self) -> bool {
        (self.mtu + FRAMING) as usize > MAX_LINEAR
    }

    /// Whether a hypervisor makes its frames, with no wire in between.
    pub(crate) fn is_paravirtual(&self) -> bool {
        self.hardware.as_ref().is_some_and(|[bus, _]| matches!(&**bus, "virtio" | "xen" | "vmbus"))
    }

    fn device_folder(&self) -> Option<PathBuf> {
        self.hardware.as_ref().map(|[bus, address]| format!("/sys/bus/{bus}/devices/{address}").into())
    }

    /// The name of its driver, or its kind.
    pub fn driver_name(&self) -> Option<String> {
        let of_hardware = || {
            Some(self.device_folder()?.join("driver").read_link().ok()?.file_name()?.display().to_string())
        };
        self.kind.clone().or_else(of_hardware)
    }

    /// How many transmit queues the stack has for it. Only sysfs tells on every kernel, and the one
    /// that is mounted may be another namespace's. So this mounts its own, which takes `CAP_SYS_ADMIN`.
    pub(crate) fn usable_transmit_queues(&self) -> Option<u32> {
        let context = fsopen("sysfs", FsOpenFlags::FSOPEN_CLOEXEC).ok()?;
        fsconfig_create(&context).ok()?;
        let sysfs =
            fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::MOUNT_ATTR_RDONLY).ok()?;
        let exists = |queue: &u32| {
            statat(&sysfs, format!("class/net/{}/queues/tx-{queue}", self.name), AtFlags::empty()).is_ok()
        };
        Some((0..).take_while(exists).count() as u32).filter(|count| *count > 0)
    }

    /// The node of its hardware. A virtio device has that of the PCI device above it.
    pub fn numa_node(&self) -> Option<u32> {
        let folder = self.device_folder()?;
        let read = |file| std::fs::read_to_string(folder.join(file)).ok();
        read("numa_node").or_else(|| read("../numa_node"))?.trim().parse().ok()
    }
}

impl std::fmt::Display for Interface {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        Plain(&self.name).fmt(f)
    }
}
