//! Parses netlink's messages. A dump's replies and notifications have the same form.

use std::ffi::CStr;
use std::hash::BuildHasher;

use libc::*;
use netlink_bindings::traits::NetlinkRequest;
use netlink_bindings::utils::{IterateAttrs, chop_header, find_attr};
use netlink_bindings::{rt_addr, rt_link, rt_neigh, rt_route, rt_rule};
use uxdp_core::netlink::Message;

use super::view::{Address, Hop, Link, LocalAddress, Neighbour, Prefix, Route, Rule, Sysctls};

const RTM_NEWNEXTHOP: u16 = 104;
const RTM_DELNEXTHOP: u16 = 105;
const RTM_GETNEXTHOP: u16 = 106;
const RTA_NH_ID: u16 = 30;
const RTAX_LOCK: u16 = 1;
const RTAX_MTU: u16 = 2;
const NEXTHOP_DEAD: u8 = 1;
const RULE_INVERTED: u32 = 2;
const NUD_VALID: u16 = NUD_PERMANENT | NUD_NOARP | NUD_REACHABLE | NUD_PROBE | NUD_STALE | NUD_DELAY;

/// The request for a dump, and the size of its fixed header.
pub type Dump = (u16, usize);
pub const LINKS: Dump = (RTM_GETLINK, 16);
pub const RULES: Dump = (RTM_GETRULE, 12);
/// Each comes after what it refers to.
pub const ALL_BUT_RULES: [Dump; 6] = [
    LINKS,
    (RTM_GETNETCONF, 4),
    (RTM_GETADDR, 8),
    (RTM_GETNEXTHOP, 8),
    (RTM_GETROUTE, 12),
    (RTM_GETNEIGH, 12),
];

/// What happened to a route, among those of its prefix and metric.
#[derive(Clone, Copy, PartialEq)]
pub enum Edit {
    Prepend,
    Append,
    Replace,
    Delete,
}

/// A nexthop object, as FRR installs them.
#[derive(Clone, PartialEq)]
pub enum Nexthop {
    Single(Hop),
    Blackhole,
    /// The ids and weights of its members.
    Group(Vec<(u32, u32)>),
}

/// What a message says. `None` in the place of a thing means that it is gone.
pub enum Change {
    Link(u32, Option<Link>),
    Address {
        device: u32,
        address: LocalAddress,
        exists: bool,
    },
    Neighbour {
        device: u32,
        address: Address,
        neighbour: Option<Neighbour>,
    },
    Route {
        destination: Address,
        route: Route,
        edit: Edit,
    },
    Nexthop(u32, Option<Nexthop>),
    Rule(Rule),
    /// Some device's sysctls, and with them `net.ipv4.conf.all.ignore_routes_with_linkdown` if that is given.
    Sysctls(Option<bool>),
}

pub fn parse(message: &Message<'_>) -> Option<Change> {
    let payload = message.payload;
    match message.kind {
        kind @ (RTM_NEWLINK | RTM_DELLINK) => link(payload, kind == RTM_NEWLINK),
        kind @ (RTM_NEWADDR | RTM_DELADDR) => address(payload, kind == RTM_NEWADDR),
        kind @ (RTM_NEWNEIGH | RTM_DELNEIGH) => neighbour(payload, kind == RTM_NEWNEIGH),
        kind @ (RTM_NEWNEXTHOP | RTM_DELNEXTHOP) => nexthop(payload, kind == RTM_NEWNEXTHOP),
        RTM_NEWRULE | RTM_DELRULE => rule(payload).map(Change::Rule),
        RTM_NEWNETCONF => sysctls(payload),
        RTM_DELROUTE => route(payload, Edit::Delete),
        RTM_NEWROUTE => match i32::from(message.flags) {
            flags if flags & NLM_F_REPLACE != 0 => route(payload, Edit::Replace),
            flags if flags & (NLM_F_APPEND | NLM_F_MULTI) != 0 => route(payload, Edit::Append),
            _ => route(payload, Edit::Prepend),
        },
        _ => None,
    }
}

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

fn number(attributes: &[u8], kind: u16) -> Option<u32> {
    word(find_attr(attributes, kind)?, 0)
}

fn link(payload: &[u8], exists: bool) -> Option<Change> {
    // Places in each family's array of sysctls.
    const FORWARDING: usize = 0;
    const IGNORE_LINKDOWN: [usize; 2] = [28, 39];
    const IPV6_MTU: usize = 2;
    const DISABLE_IPV6: usize = 26;
    const IFLA_VRF_TABLE: u16 = 1;
    let (header, attributes) = rt_link::OpGetlinkDump::decode_reply(payload);
    // A bridge announces its ports with messages of the same types.
    (i32::from(header.ifi_family) == AF_UNSPEC).then_some(())?;
    let families = attributes.get_af_spec().ok();
    let ipv4 = families.and_then(|all| all.get_inet().ok()?.get_conf().ok()).unwrap_or_default();
    let ipv6 = families.and_then(|all| all.get_inet6().ok()?.get_conf().ok()).unwrap_or_default();
    let is_set = |sysctls, place| word(sysctls, place).unwrap_or(0) != 0;
    let info = find_attr(attributes.get_buf(), IFLA_LINKINFO);
    let vrf = info.filter(|info| find_attr(info, IFLA_INFO_KIND) == Some(b"vrf\0"));
    let link = Link {
        name: attributes.get_ifname().unwrap_or_default().to_bytes_with_nul().to_vec(),
        mac: mac(attributes.get_address().ok()),
        mtu: attributes.get_mtu().unwrap_or(0),
        is_up: header.ifi_flags & IFF_UP as u32 != 0,
        has_carrier: header.ifi_flags & (IFF_RUNNING | IFF_LOWER_UP) as u32 != 0,
        master: attributes.get_master().unwrap_or(0),
        vrf_table: vrf.and_then(|info| number(find_attr(info, IFLA_INFO_DATA)?, IFLA_VRF_TABLE)),
        sysctls: Sysctls {
            forwarding: [ipv4, ipv6].map(|sysctls| is_set(sysctls, FORWARDING)),
            ignores_linkdown: [is_set(ipv4, IGNORE_LINKDOWN[0]), is_set(ipv6, IGNORE_LINKDOWN[1])],
            ipv6_mtu: word(ipv6, IPV6_MTU).unwrap_or(0).max(1280),
            has_ipv6: word(ipv6, DISABLE_IPV6) == Some(0),
        },
        addresses: Vec::new(),
    };
    Some(Change::Link(header.ifi_index as u32, exists.then_some(link)))
}

fn sysctls(payload: &[u8]) -> Option<Change> {
    const DEVICE: u16 = 1;
    const IGNORE_LINKDOWN: u16 = 6;
    let attributes = payload.get(4..)?;
    let is_for_all = !is_v6(payload[0])? && number(attributes, DEVICE) == Some(u32::MAX);
    Some(Change::Sysctls(number(attributes, IGNORE_LINKDOWN).filter(|_| is_for_all).map(|value| value != 0)))
}

fn address(payload: &[u8], exists: bool) -> Option<Change> {
    let (header, attributes) = rt_addr::OpGetaddrDump::decode_reply(payload);
    let unusable = if is_v6(header.ifa_family)? { IFA_F_TENTATIVE } else { IFA_F_SECONDARY };
    let own = attributes.get_local().or_else(|_| attributes.get_address()).ok()?;
    let address = LocalAddress {
        prefix: Prefix::new(Some(own), header.ifa_prefixlen),
        scope: header.ifa_scope,
        may_be_source: u32::from(header.ifa_flags) & unusable == 0,
    };
    Some(Change::Address { device: header.ifa_index, address, exists })
}

fn neighbour(payload: &[u8], exists: bool) -> Option<Change> {
    let (header, attributes) = rt_neigh::OpGetneighDump::decode_reply(payload);
    is_v6(header.ndm_family).filter(|_| header.ndm_flags & NTF_PROXY == 0)?;
    let neighbour =
        Neighbour { mac: mac(attributes.get_lladdr().ok()), is_stale: header.ndm_state == NUD_STALE };
    Some(Change::Neighbour {
        device: header.ndm_ifindex as u32,
        address: Address::from_ip(attributes.get_dst().ok()?),
        neighbour: (exists && header.ndm_state & NUD_VALID != 0).then_some(neighbour),
    })
}

fn nexthop(payload: &[u8], exists: bool) -> Option<Change> {
    const ID: u16 = 1;
    const GROUP: u16 = 2;
    const BLACKHOLE: u16 = 4;
    const DEVICE: u16 = 5;
    const GATEWAY: u16 = 6;
    const ENCAP: u16 = 8;
    let attributes = payload.get(8..)?;
    let member = |&[a, b, c, d, low, high, _, _]: &[u8; 8]| {
        (u32::from_ne_bytes([a, b, c, d]), u32::from(u16::from_le_bytes([low, high])) + 1)
    };
    let nexthop = match find_attr(attributes, GROUP) {
        Some(members) => Nexthop::Group(members.as_chunks().0.iter().map(member).collect()),
        None if find_attr(attributes, BLACKHOLE).is_some() => Nexthop::Blackhole,
        None => Nexthop::Single(Hop {
            device: number(attributes, DEVICE).unwrap_or(0),
            gateway: find_attr(attributes, GATEWAY).map(Address::new),
            weight: 1,
            tunnel: find_attr(attributes, ENCAP).map(fingerprint),
            is_dead: false,
        }),
    };
    Some(Change::Nexthop(number(attributes, ID)?, exists.then_some(nexthop)))
}

/// Tells apart what the kernel keeps apart, where a lookup needs no more of it than that.
fn fingerprint(details: impl std::hash::Hash) -> u64 {
    foldhash::quality::FixedState::default().hash_one(details)
}

/// A next hop, from the attributes of a route or of one of its paths.
fn hop(device: u32, flags: u8, weight: u8, attributes: &[u8]) -> Hop {
    // A gateway of the other family comes after that family's number.
    let gateway = find_attr(attributes, RTA_GATEWAY).or_else(|| find_attr(attributes, RTA_VIA)?.get(2..));
    Hop {
        device,
        gateway: gateway.map(Address::new),
        weight: u32::from(weight) + 1,
        tunnel: find_attr(attributes, RTA_ENCAP).map(fingerprint),
        is_dead: flags & NEXTHOP_DEAD != 0,
    }
}

fn route(payload: &[u8], edit: Edit) -> Option<Change> {
    let (header, attributes) = payload.split_first_chunk()?;
    let header = rt_route::Rtmsg::new_from_array(*header);
    let v6 = is_v6(header.rtm_family).filter(|_| header.rtm_flags & RTM_F_CLONED == 0)?;
    // A full table is a million of these messages, so the attributes are read in one pass.
    let (mut by_type, mut position) = ([None; RTA_NH_ID as usize + 1], 0);
    while let Some((header, value)) = chop_header(attributes, &mut position) {
        by_type.get_mut(usize::from(header.r#type)).into_iter().for_each(|place| *place = Some(value));
    }
    let bytes = |kind: u16| by_type[usize::from(kind)];
    let (address, integer) = (|kind| bytes(kind).map(Address::new), |kind| word(bytes(kind)?, 0));

    // A `struct rtnexthop` has its length, flags, weight and device, and then attributes.
    let path = |record: &[u8]| Some(hop(word(record, 1)?, record[2], record[3], &record[8..]));
    let hops = match bytes(RTA_MULTIPATH) {
        Some(paths) => IterateAttrs::new(paths).filter_map(path).collect(),
        None => vec![hop(integer(RTA_OIF).unwrap_or(0), header.rtm_flags as u8, 0, attributes)],
    };
    let metrics = bytes(RTA_METRICS).unwrap_or_default();
    let (mtu, locks) = (number(metrics, RTAX_MTU), number(metrics, RTAX_LOCK).unwrap_or(0));
    let route = Route {
        v6,
        table: integer(RTA_TABLE).unwrap_or(header.rtm_table.into()),
        len: header.rtm_dst_len.into(),
        source: Prefix { address: address(RTA_SRC).unwrap_or_default(), len: header.rtm_src_len.into() },
        kind: header.rtm_type,
        declared_kind: header.rtm_type,
        scope: header.rtm_scope,
        tos: header.rtm_tos,
        metric: integer(RTA_PRIORITY).unwrap_or(0),
        // High is 1, medium 0 and low 3.
        preference: bytes(RTA_PREF).and_then(<[u8]>::first).map_or(2, |preference| preference ^ 2),
        is_from_advertisement: header.rtm_protocol == 9,
        preferred_source: address(RTA_PREFSRC),
        mtu,
        locked_mtu: mtu.filter(|_| locks & 1 << RTAX_MTU != 0),
        details: fingerprint((header.rtm_protocol, metrics, bytes(RTA_FLOW))),
        nexthop: integer(RTA_NH_ID),
        hops,
    };
    Some(Change::Route { destination: Address { v6, ..address(RTA_DST).unwrap_or_default() }, route, edit })
}

fn rule(payload: &[u8]) -> Option<Rule> {
    let (header, attributes) = rt_rule::OpGetruleDump::decode_reply(payload);
    let v6 = is_v6(header.family)?;
    let name = |name: Option<&CStr>| name.map(|name| name.to_bytes_with_nul().to_vec());
    // IPv4's older selector sees only three bits.
    let old_tos = (header.tos, if header.tos == 0 { 0 } else { [0x1c, 0xfc][usize::from(v6)] });
    let dscp = attributes.get_dscp().map(|dscp| (dscp << 2, attributes.get_dscp_mask().unwrap_or(0x3f) << 2));
    Some(Rule {
        v6,
        priority: attributes.get_priority().unwrap_or(0),
        action: header.action,
        inverted: header.flags & RULE_INVERTED != 0,
        table: attributes.get_table().unwrap_or(0),
        is_for_vrfs: attributes.get_l3mdev().is_ok_and(|l3mdev| l3mdev != 0),
        goto: attributes.get_goto().unwrap_or(0),
        source: Prefix::new(attributes.get_src().ok(), header.src_len),
        destination: Prefix::new(attributes.get_dst().ok(), header.dst_len),
        tos: dscp.unwrap_or(old_tos),
        devices: [attributes.get_iifname().ok(), attributes.get_oifname().ok()].map(name),
        mark: attributes.get_fwmark().unwrap_or(0),
        mark_mask: attributes.get_fwmask().unwrap_or(0),
        protocol: attributes.get_ip_proto().unwrap_or(0),
        ports: [attributes.get_sport_range(), attributes.get_dport_range()]
            .map(|range| range.map_or(0..=u16::MAX, |range| range.start..=range.end)),
        // A lookup counts as root's, and comes from no tunnel.
        never_matches: attributes.get_uid_range().is_ok_and(|users| users.start > 0)
            || attributes.get_tun_id().is_ok_and(|id| id != 0),
        suppress: attributes.get_suppress_prefixlen().map_or(-1, |len| len as i32),
    })
}
