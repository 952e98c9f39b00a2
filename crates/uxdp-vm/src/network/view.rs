//! The network's state at one moment.

use std::collections::BTreeMap;
use std::io;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::sync::Arc;

use uxdp_core::netlink::Socket;
use uxdp_maps::{Map, MapDef, MapKind, flags};

use super::dump::{read_links, read_neighbours, read_rules, read_tables};

pub const MAIN_TABLE: u32 = 254;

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

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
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

    fn key(self) -> [u8; 20] {
        std::array::from_fn(|at| if at < 4 { self.len.to_ne_bytes()[at] } else { self.address.bytes[at - 4] })
    }
}

#[derive(Default)]
pub struct Link {
    pub name: Vec<u8>,
    pub mac: [u8; 6],
    /// For IPv4, then IPv6.
    pub mtu: [u32; 2],
    pub forwarding: [bool; 2],
    /// The addresses that may be a source, with their scopes.
    pub addresses: Vec<(Prefix, u8)>,
}

pub struct Hop {
    pub device: u32,
    pub gateway: Option<Address>,
    pub weight: u32,
    pub tunnel: bool,
}

pub struct Route {
    pub prefix: Prefix,
    pub source: Prefix,
    pub kind: u8,
    pub tos: u8,
    pub metric: u32,
    pub preferred_source: Option<Address>,
    /// Forwarding obeys it only if it is locked.
    pub mtu: Option<u32>,
    pub locked_mtu: Option<u32>,
    pub hops: Vec<Hop>,
}

/// Routes by prefix, each prefix's in the kernel's order of preference.
pub struct Table {
    index: Map,
    groups: Vec<Vec<Route>>,
}

impl Table {
    pub fn new(groups: BTreeMap<Prefix, Vec<Route>>) -> io::Result<Self> {
        let places =
            groups.keys().enumerate().map(|(group, prefix)| (prefix.key(), (group as u32).to_ne_bytes()));
        Ok(Self { index: build(MapKind::LpmTrie, places)?, groups: groups.into_values().collect() })
    }

    /// The routes of each prefix that contains `address`, longest first.
    pub fn matches(&self, address: Address) -> impl Iterator<Item = &Route> {
        let longest = move |len| {
            read::<4>(&self.index, &Prefix { address, len }.key())
                .map(|group| &self.groups[u32::from_ne_bytes(group) as usize])
        };
        std::iter::successors(longest(128), move |group| longest(group[0].prefix.len.checked_sub(1)?))
            .flatten()
    }
}

pub struct Rule {
    pub v6: bool,
    pub priority: u32,
    pub action: u8,
    pub inverted: bool,
    pub table: u32,
    pub goto: u32,
    pub source: Prefix,
    pub destination: Prefix,
    pub tos: u8,
    /// The names of the input and output devices.
    pub devices: [Option<Vec<u8>>; 2],
    pub mark: u32,
    pub mark_mask: u32,
    pub protocol: u8,
    /// Source, then destination.
    pub ports: [RangeInclusive<u16>; 2],
    /// Routes with a prefix no longer than this are passed over.
    pub suppress: i32,
}

pub struct Routing {
    pub links: BTreeMap<u32, Link>,
    /// By whether it is IPv6, and by number.
    pub tables: BTreeMap<(bool, u32), Table>,
    pub rules: Vec<Rule>,
}

pub(crate) struct View {
    pub(super) routing: Arc<Routing>,
    neighbours: Map,
}

fn read<const N: usize>(map: &Map, key: &[u8]) -> Option<[u8; N]> {
    // SAFETY: the map's values have at least `N` bytes, and never change once the view is published.
    std::ptr::NonNull::new(map.raw().lookup(key, 0)).map(|value| unsafe { value.cast().read() })
}

fn build<const K: usize, const V: usize>(
    kind: MapKind,
    entries: impl ExactSizeIterator<Item = ([u8; K], [u8; V])>,
) -> io::Result<Map> {
    let def =
        MapDef::new(kind, K as u32, V as u32, entries.len().max(1) as u32).with_flags(flags::NO_PREALLOC);
    let map = Map::create(def, None).map_err(io::Error::other)?;
    for (key, value) in entries {
        map.update(&key, &value, 0)?;
    }
    Ok(map)
}

fn neighbour_key(device: u32, address: Address) -> [u8; 20] {
    Prefix { address, len: device << 1 | u32::from(address.v6) }.key()
}

/// A neighbour whose link-layer address is known.
pub struct Neighbour {
    pub device: u32,
    pub address: Address,
    pub mac: [u8; 6],
    pub is_stale: bool,
}

fn index_neighbours(neighbours: Vec<Neighbour>) -> io::Result<Map> {
    let entry = |Neighbour { device, address, mac: [a, b, c, d, e, f], is_stale }| {
        (neighbour_key(device, address), [a, b, c, d, e, f, is_stale.into()])
    };
    build(MapKind::Hash, neighbours.into_iter().map(entry))
}

impl View {
    pub fn read(socket: &Socket) -> io::Result<Self> {
        let rules = read_rules(socket)?;
        let routing = Routing { links: read_links(socket)?, tables: read_tables(socket, &rules)?, rules };
        Ok(Self { routing: Arc::new(routing), neighbours: index_neighbours(read_neighbours(socket)?)? })
    }

    pub fn with_new_neighbours(&self, socket: &Socket) -> io::Result<Self> {
        Ok(Self { routing: self.routing.clone(), neighbours: index_neighbours(read_neighbours(socket)?)? })
    }

    pub fn mtu(&self, device: u32) -> Option<u32> {
        self.routing.links.get(&device).map(|link| link.mtu[0])
    }

    pub(super) fn neighbour(&self, device: u32, address: Address) -> Option<[u8; 6]> {
        read(&self.neighbours, &neighbour_key(device, address))
    }

    /// Whether the kernel would check on a neighbour, if it sent to it.
    pub(super) fn is_stale(&self, device: u32, address: Address) -> bool {
        read(&self.neighbours, &neighbour_key(device, address)).is_some_and(|[.., stale]: [u8; 7]| stale != 0)
    }
}
