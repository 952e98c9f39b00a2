//! Reads the kernel's links, routes, rules and neighbours through netlink.

use std::collections::BTreeMap;
use std::ffi::CStr;
use std::io;
use std::net::IpAddr;

use libc::*;
use netlink_bindings::utils::{IterateAttrs, find_attr};
use netlink_bindings::{rt_addr, rt_link, rt_neigh, rt_route, rt_rule};
use rustix::io::Errno;
use uxdp_core::netlink::Socket;

use super::view::{Address, Hop, Link, MAIN_TABLE, Neighbour, Prefix, Route, Rule, Table};

const LOCAL_TABLE: u32 = 255;
const RTAX_MTU: u32 = 2;
const NEXTHOP_DEAD: u8 = 1;
const RULE_INVERTED: u32 = 2;
const NUD_VALID: u16 = NUD_PERMANENT | NUD_NOARP | NUD_REACHABLE | NUD_PROBE | NUD_STALE | NUD_DELAY;

fn mac(bytes: Option<&[u8]>) -> [u8; 6] {
    bytes.and_then(<[u8]>::first_chunk).copied().unwrap_or_default()
}

/// Whether a family is IPv6, or none for a family that is not IP.
fn is_v6(family: u8) -> Option<bool> {
    matches!(family.into(), AF_INET | AF_INET6).then_some(i32::from(family) == AF_INET6)
}

/// The 32-bit word with this index.
fn word(words: &[u8], index: usize) -> Option<u32> {
    words.as_chunks().0.get(index).copied().map(u32::from_ne_bytes)
}

pub fn read_neighbours(socket: &Socket) -> io::Result<Vec<Neighbour>> {
    let mut neighbours = Vec::new();
    socket.each(
        &rt_neigh::Request::new().op_getneigh_dump(&Default::default()),
        |(header, attributes)| {
            if let Ok(address) = attributes.get_dst()
                && is_v6(header.ndm_family).is_some()
                && header.ndm_state & NUD_VALID != 0
            {
                neighbours.push(Neighbour {
                    device: header.ndm_ifindex as u32,
                    address: Address::from_ip(address),
                    mac: mac(attributes.get_lladdr().ok()),
                    is_stale: header.ndm_state == NUD_STALE,
                });
            }
        },
    )?;
    Ok(neighbours)
}

pub fn read_links(socket: &Socket) -> io::Result<BTreeMap<u32, Link>> {
    // Places in each family's array of sysctls.
    const FORWARDING: usize = 0;
    const IPV6_MTU: usize = 2;
    let mut links = BTreeMap::new();
    socket.each(&rt_link::Request::new().op_getlink_dump(&Default::default()), |(header, attributes)| {
        let families = attributes.get_af_spec().ok();
        let ipv4 = families.and_then(|all| all.get_inet().ok()?.get_conf().ok()).unwrap_or_default();
        let ipv6 = families.and_then(|all| all.get_inet6().ok()?.get_conf().ok()).unwrap_or_default();
        let link = Link {
            name: attributes.get_ifname().unwrap_or_default().to_bytes_with_nul().to_vec(),
            mac: mac(attributes.get_address().ok()),
            mtu: [attributes.get_mtu().unwrap_or(0), word(ipv6, IPV6_MTU).unwrap_or(0).max(1280)],
            forwarding: [ipv4, ipv6].map(|sysctls| word(sysctls, FORWARDING).unwrap_or(0) != 0),
            addresses: Vec::new(),
        };
        links.insert(header.ifi_index as u32, link);
    })?;
    socket.each(&rt_addr::Request::new().op_getaddr_dump(&Default::default()), |(header, attributes)| {
        let unusable = |v6| if v6 { IFA_F_TENTATIVE } else { IFA_F_SECONDARY };
        if is_v6(header.ifa_family).is_some_and(|v6| u32::from(header.ifa_flags) & unusable(v6) == 0)
            && let Some(link) = links.get_mut(&header.ifa_index)
        {
            let address = attributes.get_local().or_else(|_| attributes.get_address());
            link.addresses.push((Prefix::new(address.ok(), header.ifa_prefixlen), header.ifa_scope));
        }
    })?;
    Ok(links)
}

/// A next hop, from the attributes of a route or of one of its paths.
fn hop(device: u32, flags: u8, weight: u8, attributes: &[u8]) -> Option<Hop> {
    // A gateway of the other family comes after that family's number.
    let gateway = find_attr(attributes, RTA_GATEWAY).or_else(|| find_attr(attributes, RTA_VIA)?.get(2..));
    (flags & NEXTHOP_DEAD == 0).then_some(Hop {
        device,
        gateway: gateway.map(Address::new),
        weight: u32::from(weight) + 1,
        tunnel: find_attr(attributes, RTA_ENCAP).is_some(),
    })
}

fn route(header: &rt_route::Rtmsg, attributes: rt_route::IterableRouteAttrs<'_>) -> Route {
    // A `struct rtnexthop` has its length, flags, weight and device, and then attributes.
    let path = |record: &[u8]| hop(word(record, 1)?, record[2], record[3], &record[8..]);
    let hops = match attributes.get_multipath() {
        Ok(paths) => IterateAttrs::new(paths).filter_map(path).collect(),
        Err(_) => Vec::from_iter(hop(
            attributes.get_oif().unwrap_or(0),
            header.rtm_flags as u8,
            0,
            attributes.get_buf(),
        )),
    };
    let metrics = attributes.get_metrics().ok();
    let mtu = metrics.and_then(|metrics| metrics.get_mtu().ok());
    let locks = metrics.and_then(|metrics| metrics.get_lock().ok()).unwrap_or(0);
    Route {
        prefix: Prefix::new(attributes.get_dst().ok(), header.rtm_dst_len),
        source: Prefix::new(attributes.get_src().ok(), header.rtm_src_len),
        kind: header.rtm_type,
        tos: header.rtm_tos,
        metric: attributes.get_priority().unwrap_or(0),
        preferred_source: attributes.get_prefsrc().ok().map(Address::from_ip),
        mtu,
        locked_mtu: mtu.filter(|_| locks & 1 << RTAX_MTU != 0),
        hops,
    }
}

pub fn read_tables(socket: &Socket, rules: &[Rule]) -> io::Result<BTreeMap<(bool, u32), Table>> {
    // Without rules of the user's, the kernel keeps IPv4's local and main routes in one trie.
    let merged = rules.iter().filter(|rule| !rule.v6).count() <= 3;
    let mut tables: BTreeMap<_, BTreeMap<Prefix, Vec<Route>>> = BTreeMap::new();
    socket.each(
        &rt_route::Request::new().op_getroute_dump(&Default::default()),
        |(header, attributes)| {
            let Some(v6) = is_v6(header.rtm_family).filter(|_| header.rtm_flags & RTM_F_CLONED == 0) else {
                return;
            };
            let (route, table) =
                (route(&header, attributes), attributes.get_table().unwrap_or(header.rtm_table.into()));
            let is_merged = merged && !v6 && table == LOCAL_TABLE;
            let key = Prefix { address: Address { v6, ..route.prefix.address }, ..route.prefix };
            let group = tables
                .entry((v6, if is_merged { MAIN_TABLE } else { table }))
                .or_default()
                .entry(key)
                .or_default();
            let place = if is_merged {
                0
            } else {
                group.partition_point(|known| known.source.len >= route.source.len)
            };
            group.insert(place, route);
        },
    )?;
    tables.into_iter().map(|(id, groups)| Ok((id, Table::new(groups)?))).collect()
}

pub fn read_rules(socket: &Socket) -> io::Result<Vec<Rule>> {
    let mut rules = Vec::new();
    let dumped =
        socket.each(&rt_rule::Request::new().op_getrule_dump(&Default::default()), |(header, attributes)| {
            let Some(v6) = is_v6(header.family) else { return };
            let name = |name: Option<&CStr>| name.map(|name| name.to_bytes_with_nul().to_vec());
            let prefix = |address: Result<IpAddr, _>, len| Prefix::new(address.ok(), len);
            rules.push(Rule {
                v6,
                priority: attributes.get_priority().unwrap_or(0),
                action: header.action,
                inverted: header.flags & RULE_INVERTED != 0,
                table: attributes.get_table().unwrap_or(0),
                goto: attributes.get_goto().unwrap_or(0),
                source: prefix(attributes.get_src(), header.src_len),
                destination: prefix(attributes.get_dst(), header.dst_len),
                tos: header.tos,
                devices: [attributes.get_iifname().ok(), attributes.get_oifname().ok()].map(name),
                mark: attributes.get_fwmark().unwrap_or(0),
                mark_mask: attributes.get_fwmask().unwrap_or(0),
                protocol: attributes.get_ip_proto().unwrap_or(0),
                ports: [attributes.get_sport_range(), attributes.get_dport_range()]
                    .map(|range| range.map_or(0..=u16::MAX, |range| range.start..=range.end)),
                suppress: attributes.get_suppress_prefixlen().map_or(-1, |len| len as i32),
            });
        });
    match dumped {
        // A kernel without policy routing has no rules to list.
        Err(error) if error.errno != Errno::OPNOTSUPP => Err(error.into()),
        _ => Ok(rules),
    }
}
