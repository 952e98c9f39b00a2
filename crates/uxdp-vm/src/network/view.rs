//! The network's state, as lookups see it.

use std::collections::BTreeMap;
use std::io;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::sync::Arc;

use super::table::{Neighbours, Table};

pub const MAIN_TABLE: u32 = 254;
pub const LOCAL_TABLE: u32 = 255;
pub const LOOPBACK: u32 = 1;

/// Whether a table is IPv6's, and its number.
pub type TableId = (bool, u32);

/// An address of either family. IPv4 takes the first four bytes.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Address {
    pub v6: bool,
    pub bytes: [u8; 16],
}

impl Address {
    pub fn new(given: &[u8]) -> Self {
        let mut bytes = [0; 16];
        bytes.iter_mut().zip(given).for_each(|(byte, given)| *byte = *given);
        Self { v6: given.len() > 4, bytes }
    }

    pub fn from_ip(address: IpAddr) -> Self {
        match address {
            IpAddr::V4(address) => Self::new(&address.octets()),
            IpAddr::V6(address) => Self::new(&address.octets()),
        }
    }

    pub fn to_ip(self) -> IpAddr {
        let [a, b, c, d, ..] = self.bytes;
        if self.v6 { self.bytes.into() } else { [a, b, c, d].into() }
    }

    /// How many leading bits it shares with `other`.
    pub fn common_bits(self, other: Self) -> u32 {
        (u128::from_be_bytes(self.bytes) ^ u128::from_be_bytes(other.bytes)).leading_zeros()
    }
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Prefix {
    pub address: Address,
    pub len: u32,
}

impl Prefix {
    pub fn new(address: Option<IpAddr>, len: u8) -> Self {
        Self { address: address.map(Address::from_ip).unwrap_or_default(), len: len.into() }
    }

    pub fn contains(self, address: Address) -> bool {
        self.address.common_bits(address) >= self.len
    }
}

/// Each pair is for IPv4, then IPv6.
#[derive(Clone, Copy, PartialEq)]
pub struct Sysctls {
    pub forwarding: [bool; 2],
    pub ignores_linkdown: [bool; 2],
    pub ipv6_mtu: u32,
    pub has_ipv6: bool,
}

#[derive(Clone, Copy)]
pub struct LocalAddress {
    pub prefix: Prefix,
    pub scope: u8,
    pub may_be_source: bool,
}

#[derive(Clone)]
pub struct Link {
    pub name: Vec<u8>,
    pub mac: [u8; 6],
    pub mtu: u32,
    pub is_up: bool,
    pub has_carrier: bool,
    /// The bridge, bond or VRF that it belongs to, or zero.
    pub master: u32,
    /// Its table, if it is a VRF.
    pub vrf_table: Option<u32>,
    pub sysctls: Sysctls,
    pub addresses: Vec<LocalAddress>,
}

impl Link {
    pub fn mtu_for(&self, v6: bool) -> u32 {
        if v6 { self.sysctls.ipv6_mtu } else { self.mtu }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Hop {
    pub device: u32,
    pub gateway: Option<Address>,
    pub weight: u32,
    /// A fingerprint of its encapsulation, if it has one.
    pub tunnel: Option<u64>,
    /// A multipath route keeps the hops of a device that is down.
    pub is_dead: bool,
}

/// A route, without the address of its prefix.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Route {
    pub v6: bool,
    pub table: u32,
    pub len: u32,
    pub source: Prefix,
    /// `RTN_*`. A nexthop object that is a blackhole overrides the declared kind.
    pub kind: u8,
    pub declared_kind: u8,
    pub scope: u8,
    pub tos: u8,
    pub metric: u32,
    /// IPv6's router preference. The greater wins.
    pub preference: u8,
    pub is_from_advertisement: bool,
    pub preferred_source: Option<Address>,
    /// Forwarding obeys it only if it is locked.
    pub mtu: Option<u32>,
    pub locked_mtu: Option<u32>,
    /// A fingerprint of what else makes it another route to the kernel.
    pub details: u64,
    /// The nexthop object that its hops come from.
    pub nexthop: Option<u32>,
    pub hops: Vec<Hop>,
}

pub struct Rule {
    pub v6: bool,
    pub priority: u32,
    pub action: u8,
    pub inverted: bool,
    pub table: u32,
    /// Whether it matches any flow in a VRF, and leads to that VRF's table.
    pub is_for_vrfs: bool,
    pub goto: u32,
    pub source: Prefix,
    pub destination: Prefix,
    /// A value and its mask.
    pub tos: (u8, u8),
    /// The names of the input and output devices.
    pub devices: [Option<Vec<u8>>; 2],
    pub mark: u32,
    pub mark_mask: u32,
    pub protocol: u8,
    /// Source, then destination.
    pub ports: [RangeInclusive<u16>; 2],
    pub never_matches: bool,
    /// Routes with a prefix no longer than this are passed over.
    pub suppress: i32,
}

/// A neighbour whose link-layer address is known.
#[derive(Clone, Copy, PartialEq)]
pub struct Neighbour {
    pub mac: [u8; 6],
    /// Whether the kernel would check on it, if it sent to it.
    pub is_stale: bool,
}

/// A copy shares its parts with the original.
#[derive(Clone)]
pub struct View {
    pub links: Arc<BTreeMap<u32, Arc<Link>>>,
    pub tables: Arc<BTreeMap<TableId, Arc<Table>>>,
    pub rules: Arc<[Rule]>,
    pub neighbours: Neighbours,
    /// Until a user has changed IPv4's rules, the kernel keeps its local and main routes in one trie.
    pub has_own_rules: bool,
    /// `net.ipv4.conf.all.ignore_routes_with_linkdown`.
    pub ipv4_ignores_linkdown: bool,
}

impl View {
    pub fn new() -> io::Result<Self> {
        let (links, tables, rules, has_own_rules, ipv4_ignores_linkdown) = Default::default();
        Ok(Self {
            links,
            tables,
            rules,
            neighbours: Neighbours::new()?,
            has_own_rules,
            ipv4_ignores_linkdown,
        })
    }

    /// The device and the table of the VRF that a device is or belongs to.
    pub fn vrf_of(&self, device: u32) -> Option<(u32, u32)> {
        let as_vrf = |device| Some((device, self.links.get(&device)?.vrf_table?));
        as_vrf(device).or_else(|| as_vrf(self.links.get(&device)?.master))
    }

    /// The addresses in a VRF, or outside all of them, each with its device.
    pub fn addresses_in(&self, vrf: Option<(u32, u32)>) -> impl Iterator<Item = (u32, &LocalAddress)> {
        let links = self.links.iter().filter(move |(device, _)| self.vrf_of(**device) == vrf);
        links.flat_map(|(device, link)| link.addresses.iter().map(|address| (*device, address)))
    }
}
