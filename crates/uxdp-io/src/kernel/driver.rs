//! What an interface's driver can do, and the offloads that it has on. All of it is asked, none assumed.

use std::ffi::CStr;

use netlink_bindings::ethtool::{IterableBitset, IterableFeatures};
use netlink_bindings::netdev::{self, XdpAct, XdpRxMetadata, XskFlags};
use uxdp_core::netlink::Error;

use super::{Buffers, Interface, Netlink, ethtool, steering};
use crate::PortError;

/// The offloads that strip 802.1Q and 802.1ad tags: the kernel's names, and ethtool's.
const STRIPPING: [(&CStr, &str); 2] =
    [(c"rx-vlan-hw-parse", "rxvlan"), (c"rx-vlan-stag-hw-parse", "rx-vlan-stag-hw-parse")];
/// The offloads by which a device merges the frames of a flow.
const MERGING: [&CStr; 2] = [c"rx-gro-hw", c"rx-lro"];

/// The state of an offload.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Offload {
    #[default]
    Off,
    On,
    /// On, and the driver cannot turn it off.
    Fixed,
}

#[derive(Clone, Debug, Default)]
pub struct Driver {
    /// Whether it has an XDP hook of its own, and zero-copy. Linux tells since 6.3.
    pub has_hook: Option<bool>,
    pub has_zero_copy: Option<bool>,
    /// Whether that hook takes frames of several buffers.
    pub has_jumbo_hook: Option<bool>,
    /// The most buffers of a frame in zero-copy mode.
    pub zero_copy_buffers: u32,
    /// Whether it finishes checksums for a zero-copy socket.
    pub offloads_checksums: bool,
    /// Whether a program that is bound to the device can ask for a frame's stripped tag.
    pub tells_tags: bool,
    /// How many buffers each receive queue of the NIC holds.
    pub ring_size: u32,
    /// Whether it strips 802.1Q tags, and 802.1ad tags.
    pub stripping: [Offload; 2],
    /// An offload that merges frames, and cannot be turned off.
    pub fixed_merging: Option<&'static CStr>,
}

impl Driver {
    /// Whether it has zero-copy for this interface's frames, if the kernel tells.
    pub fn zero_copy_for(&self, interface: &Interface) -> Option<bool> {
        let has_some = self.has_zero_copy.or(interface.kind.is_some().then_some(false))?;
        Some(has_some && (!interface.is_jumbo() || self.zero_copy_buffers > 1))
    }

    /// The buffers for each of this many queues.
    pub fn buffers(&self, queues: u32, tries_zero_copy: bool) -> Buffers {
        Buffers::new(
            queues,
            if tries_zero_copy && self.has_zero_copy != Some(false) { self.ring_size } else { 0 },
        )
    }
}

/// The alternative name that an interface has while uxdp keeps an offload off. It lasts exactly as
/// long as the setting, so that a start after a crash knows what the setting was.
fn reminder(interface: &Interface, offload: &str) -> String {
    format!("uxdp-turned-off-{offload}-{}", interface.index)
}

fn is_set(bits: Option<IterableBitset<'_>>, name: &CStr) -> bool {
    // A set without a mask lists only the bits that are on.
    let is_list = bits.is_some_and(|bits| bits.get_nomask().is_ok());
    let mut listed = bits.and_then(|bits| bits.get_bits().ok()).into_iter().flat_map(|bits| bits.get_bit());
    listed.any(|bit| bit.get_name().is_ok_and(|own| own == name) && (is_list || bit.get_value().is_ok()))
}

impl Netlink {
    /// Questions that this kernel or driver cannot answer keep their defaults.
    pub(crate) fn driver(&self, interface: &Interface) -> Driver {
        let mut driver = Driver::default();
        let mut request = netdev::Request::new().op_dev_get_do();
        request.encode().push_ifindex(interface.index);
        _ = self.socket.each(&request, |device| {
            let has = |feature: XdpAct| device.get_xdp_features().ok().map(|all| all & feature as u64 != 0);
            (driver.has_hook, driver.has_zero_copy) = (has(XdpAct::Basic), has(XdpAct::XskZerocopy));
            driver.has_jumbo_hook = has(XdpAct::RxSg);
            driver.zero_copy_buffers = device.get_xdp_zc_max_segs().unwrap_or(1);
            driver.offloads_checksums =
                device.get_xsk_features().is_ok_and(|all| all & XskFlags::TxChecksum as u64 != 0);
            driver.tells_tags = device
                .get_xdp_rx_metadata_features()
                .is_ok_and(|all| all & XdpRxMetadata::VlanTag as u64 != 0);
        });
        driver.tells_tags = driver.tells_tags && steering::can_ask_for_tags(interface.index);

        let request = ethtool::get_rings(interface.index);
        driver.ring_size = self.socket.get(&request, |rings| rings.get_rx().unwrap_or(0)).unwrap_or(0);

        _ = self.socket.each(&ethtool::get_features(interface.index), |features| {
            let state =
                |name| match (is_set(features.get_active().ok(), name), is_set(features.get_hw().ok(), name))
                {
                    (false, _) => Offload::Off,
                    (true, true) => Offload::On,
                    (true, false) => Offload::Fixed,
                };
            driver.fixed_merging = MERGING.into_iter().find(|name| state(name) == Offload::Fixed);
            driver.stripping = STRIPPING.map(|(name, short)| match state(name) {
                Offload::Off if interface.alternative_names.contains(&reminder(interface, short)) => {
                    Offload::On
                }
                state => state,
            });
        });
        driver
    }

    /// Whether generic receive offload is on. Attaching a program can turn it on.
    pub(super) fn has_gro(&self, interface: &Interface) -> bool {
        let is_on = |features: IterableFeatures<'_>| is_set(features.get_active().ok(), c"rx-gro");
        self.socket.get(&ethtool::get_features(interface.index), is_on).unwrap_or(false)
    }

    /// Turns offloads on or off together, since some drivers tie them to each other.
    fn set_offloads(
        &self,
        index: u32,
        names: impl Iterator<Item = &'static CStr>,
        is_on: bool,
    ) -> Result<(), Error> {
        let mut request = ethtool::set_features(index);
        let mut bits = request.encode().nested_wanted().nested_bits();
        for name in names {
            let bit = bits.nested_bit().push_name(name);
            bits = if is_on { bit.push_value(()) } else { bit }.end_nested();
        }
        drop(bits);
        // The reply lists the wishes that were not met.
        let unmet = |reply: IterableFeatures<'_>| {
            reply
                .get_wanted()
                .and_then(|bits| bits.get_bits())
                .is_ok_and(|bits| bits.get_bit().next().is_some())
        };
        match self.socket.get(&request, unmet)? {
            true => Err(Error { errno: rustix::io::Errno::OPNOTSUPP, reason: None }),
            false => Ok(()),
        }
    }
}

/// Keeps a NIC from stripping VLAN tags, until dropped.
pub struct Unstripped {
    netlink: Netlink,
    interface: Interface,
    offloads: Vec<(&'static CStr, &'static str)>,
}

impl Unstripped {
    pub fn new(interface: &Interface, driver: &Driver) -> Result<Self, PortError> {
        let are_on = STRIPPING.into_iter().zip(driver.stripping).filter(|(_, state)| *state != Offload::Off);
        let offloads = are_on.map(|(names, _)| names).collect();
        let this = Self { netlink: Netlink::new()?, interface: interface.clone(), offloads };
        this.remind(true);
        this.netlink
            .set_offloads(interface.index, this.offloads.iter().map(|names| names.0), false)
            .map_err(|error| {
                let action = format!(
                    "turn {} off on {interface}, without which passed frames lose their VLAN tag",
                    this.names()
                );
                PortError::system(action, error)
            })?;
        log::info!(
            "{interface}: {} is off while uxdp runs, because AF_XDP carries no stripped VLAN tag",
            this.names()
        );
        Ok(this)
    }

    fn names(&self) -> String {
        self.offloads.iter().map(|names| names.1).collect::<Vec<_>>().join(" and ")
    }

    fn remind(&self, is_wanted: bool) {
        for (_, offload) in &self.offloads {
            // After a crash the name is there already.
            _ = self.netlink.set_alternative_name(
                self.interface.index,
                &reminder(&self.interface, offload),
                is_wanted,
            );
        }
    }
}

impl Drop for Unstripped {
    fn drop(&mut self) {
        let (interface, names) = (&self.interface, self.names());
        match self.netlink.set_offloads(interface.index, self.offloads.iter().map(|names| names.0), true) {
            Ok(()) => log::info!("{interface}: {names} is on again"),
            Err(error) if error.errno == rustix::io::Errno::NODEV => {}
            Err(error) => {
                return log::warn!("{interface}: cannot turn {names} on again: {error}; use `ethtool -K`");
            }
        }
        self.remind(false);
    }
}
