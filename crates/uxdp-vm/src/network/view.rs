//! The network's state at one moment.

use std::collections::BTreeMap;
use std::io;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::sync::Arc;

use libc::*;
use uxdp_maps::{Map, MapDef, MapKind, flags};

use uxdp_core::netlink::{Attributes, Socket, number, records};

pub const MAIN_TABLE: u32 = 254;
const LOCAL_TABLE: u32 = 255;
const RTAX_LOCK: u16 = 1;
const RTAX_MTU: u16 = 2;
const NEXTHOP_DEAD: u8 = 1;
const NUD_VALID: u16 = NUD_PERMANENT | NUD_NOARP | NUD_REACHABLE | NUD_PROBE | NUD_STALE | NUD_DELAY;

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
    fn new(bytes: Option<&[u8]>, len: u8) -> Self {
        Self { address: Address::new(bytes.unwrap_or_default()), len: len.into() }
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
    /// The routes of each prefix that contains `address`, longest first.
    pub fn matches(&self, address: Address) -> impl Iterator<Item = &Route> {
        let longest = move |len| {
            read::<4>(&self.index, &Prefix { address, len }.key())
                .map(|group| &self.groups[number(&group) as usize])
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

fn mac(bytes: Option<&[u8]>) -> [u8; 6] {
    bytes.and_then(<[u8]>::first_chunk).copied().unwrap_or_default()
}

/// Whether a family is IPv6, or none for a family that is not IP.
fn is_v6(family: u8) -> Option<bool> {
    matches!(family.into(), AF_INET | AF_INET6).then_some(i32::from(family) == AF_INET6)
}

impl View {
    pub fn read(socket: &Socket) -> io::Result<Self> {
        let rules = read_rules(socket)?;
        let routing = Routing { links: read_links(socket)?, tables: read_tables(socket, &rules)?, rules };
        Ok(Self { routing: Arc::new(routing), neighbours: read_neighbours(socket)? })
    }

    pub fn with_new_neighbours(&self, socket: &Socket) -> io::Result<Self> {
        Ok(Self { routing: self.routing.clone(), neighbours: read_neighbours(socket)? })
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

fn read_neighbours(socket: &Socket) -> io::Result<Map> {
    let mut entries = Vec::new();
    socket.dump::<12>(RTM_GETNEIGH, |fixed, attributes| {
        let state = number(&fixed[8..10]) as u16;
        let valid = is_v6(fixed[0]).is_some() && state & NUD_VALID != 0;
        if let Some(address) = attributes.get(NDA_DST).filter(|_| valid).map(Address::new) {
            let mut value = [u8::from(state == NUD_STALE); 7];
            value[..6].copy_from_slice(&mac(attributes.get(NDA_LLADDR)));
            entries.push((neighbour_key(number(&fixed[4..]), address), value));
        }
    })?;
    build(MapKind::Hash, entries.into_iter())
}

fn read_links(socket: &Socket) -> io::Result<BTreeMap<u32, Link>> {
    let mut links = BTreeMap::new();
    socket.dump::<16>(RTM_GETLINK, |fixed, attributes| {
        // Each family's sysctls come as an array of words.
        let setting = |family: i32, list, index: usize| {
            attributes.nested(IFLA_AF_SPEC).nested(family as u16).get(list)?.get(4 * index..).map(number)
        };
        let link = Link {
            name: attributes.get(IFLA_IFNAME).unwrap_or_default().to_vec(),
            mac: mac(attributes.get(IFLA_ADDRESS)),
            mtu: [attributes.number(IFLA_MTU).unwrap_or(0), setting(AF_INET6, 2, 2).unwrap_or(0).max(1280)],
            forwarding: [setting(AF_INET, 1, 0), setting(AF_INET6, 2, 0)]
                .map(|setting| setting.unwrap_or(0) != 0),
            addresses: Vec::new(),
        };
        links.insert(number(&fixed[4..]), link);
    })?;
    socket.dump::<8>(RTM_GETADDR, |&[family, len, flags, scope, ref device @ ..], attributes| {
        let usable = is_v6(family)
            .is_some_and(|v6| u32::from(flags) & if v6 { IFA_F_TENTATIVE } else { IFA_F_SECONDARY } == 0);
        if let Some(link) = links.get_mut(&number(device)).filter(|_| usable) {
            link.addresses
                .push((Prefix::new(attributes.get(IFA_LOCAL).or(attributes.get(IFA_ADDRESS)), len), scope));
        }
    })?;
    Ok(links)
}

fn hop(device: u32, flags: u8, weight: u8, attributes: Attributes<'_>) -> Option<Hop> {
    let gateway = attributes.get(RTA_GATEWAY).or_else(|| attributes.get(RTA_VIA)?.get(2..)).map(Address::new);
    (flags & NEXTHOP_DEAD == 0).then_some(Hop {
        device,
        gateway,
        weight: u32::from(weight) + 1,
        tunnel: attributes.get(RTA_ENCAP).is_some(),
    })
}

fn read_tables(socket: &Socket, rules: &[Rule]) -> io::Result<BTreeMap<(bool, u32), Table>> {
    // Without rules of the user's, the kernel keeps IPv4's local and main routes in one trie.
    let merged = rules.iter().filter(|rule| !rule.v6).count() <= 3;
    let mut tables: BTreeMap<_, BTreeMap<Prefix, Vec<Route>>> = BTreeMap::new();
    socket.dump::<12>(
        RTM_GETROUTE,
        |&[family, len, source_len, tos, table, _, _, kind, flags, more_flags, ..], attributes| {
            let Some(v6) = is_v6(family).filter(|_| u32::from(more_flags) << 8 & RTM_F_CLONED == 0) else {
                return;
            };
            let several = |record: &[u8]| {
                hop(number(record.get(4..8)?), record[2], record[3], Attributes(&record[8..]))
            };
            let hops = match attributes.get(RTA_MULTIPATH) {
                Some(list) => records(list, 2).filter_map(several).collect(),
                None => {
                    hop(attributes.number(RTA_OIF).unwrap_or(0), flags, 0, attributes).into_iter().collect()
                }
            };
            let metrics = attributes.nested(RTA_METRICS);
            let route = Route {
                prefix: Prefix::new(attributes.get(RTA_DST), len),
                source: Prefix::new(attributes.get(RTA_SRC), source_len),
                kind,
                tos,
                metric: attributes.number(RTA_PRIORITY).unwrap_or(0),
                preferred_source: attributes.get(RTA_PREFSRC).map(Address::new),
                mtu: metrics.number(RTAX_MTU),
                locked_mtu: metrics
                    .number(RTAX_MTU)
                    .filter(|_| metrics.number(RTAX_LOCK).unwrap_or(0) & 1 << RTAX_MTU != 0),
                hops,
            };
            let table = attributes.number(RTA_TABLE).unwrap_or(table.into());
            let is_merged = merged && !v6 && table == LOCAL_TABLE;
            let key = Prefix { address: Address { v6, ..route.prefix.address }, ..route.prefix };
            let group = tables
                .entry((v6, if is_merged { MAIN_TABLE } else { table }))
                .or_default()
                .entry(key)
                .or_default();
            group.insert(
                if is_merged {
                    0
                } else {
                    group.partition_point(|known| known.source.len >= route.source.len)
                },
                route,
            );
        },
    )?;
    let indexed = |(id, groups): (_, BTreeMap<Prefix, _>)| {
        let index = build(
            MapKind::LpmTrie,
            groups.keys().enumerate().map(|(group, prefix)| (prefix.key(), (group as u32).to_ne_bytes())),
        )?;
        Ok((id, Table { index, groups: groups.into_values().collect() }))
    };
    tables.into_iter().map(indexed).collect()
}

fn read_rules(socket: &Socket) -> io::Result<Vec<Rule>> {
    // The attributes are those of `linux/fib_rules.h`.
    let [
        dst,
        src,
        input,
        goto,
        priority,
        mark,
        suppress,
        table,
        mask,
        output,
        protocol,
        source_ports,
        destination_ports,
    ] = [1, 2, 3, 4, 6, 10, 14, 15, 16, 17, 22, 23, 24];
    let mut rules = Vec::new();
    socket.dump::<12>(
        RTM_GETRULE,
        |&[family, len, source_len, tos, _, _, _, action, flags, ..], attributes| {
            let number = |kind| attributes.number(kind).unwrap_or(0);
            rules.extend(is_v6(family).map(|v6| Rule {
                v6,
                priority: number(priority),
                action,
                inverted: flags & 2 != 0,
                table: number(table),
                goto: number(goto),
                source: Prefix::new(attributes.get(src), source_len),
                destination: Prefix::new(attributes.get(dst), len),
                tos,
                devices: [input, output].map(|kind| attributes.get(kind).map(<[u8]>::to_vec)),
                mark: number(mark),
                mark_mask: number(mask),
                protocol: number(protocol) as u8,
                ports: [source_ports, destination_ports].map(|kind| {
                    attributes.number(kind).map_or(0..=u16::MAX, |range| range as u16..=(range >> 16) as u16)
                }),
                suppress: attributes.number(suppress).map_or(-1, |len| len as i32),
            }));
        },
    )?;
    Ok(rules)
}
