//! `bpf_fib_lookup` on a view, and the same for this host's own datagrams.

use std::hash::BuildHasher;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use libc::{RTN_BLACKHOLE, RTN_LOCAL, RTN_PROHIBIT, RTN_THROW, RTN_UNICAST, RTN_UNREACHABLE};
use uxdp_maps::{Errno, Result};

use super::cache::PLAN_TABLES;
use super::sending::NextHop;
use super::table::Table;
use super::view::{Address, Hop, LOCAL_TABLE, LOOPBACK, MAIN_TABLE, Prefix, Route, Rule, View};

pub(super) const DIRECT: u32 = 1;
pub(super) const OUTPUT: u32 = 2;
pub(super) const SKIP_NEIGHBOUR: u32 = 4;
pub(super) const TABLE_ID: u32 = 8;
const SOURCE: u32 = 16;
pub(super) const MARK: u32 = 32;
const RULE_TABLE: u8 = 1;
const RULE_GOTO: u8 = 2;
const RULE_NOTHING: u8 = 3;

/// `struct bpf_fib_lookup`. Several fields mean one thing going in and another coming out.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(crate) struct Query {
    family: u8,
    protocol: u8,
    ports: [[u8; 2]; 2],
    len_or_mtu: u16,
    pub(super) device: u32,
    tos_or_metric: u32,
    source: [u8; 16],
    pub(super) destination: [u8; 16],
    pub(super) table_or_vlan: u32,
    mark_or_macs: [[u8; 6]; 2],
}

/// `BPF_FIB_LKUP_RET_*`.
#[derive(Clone, Copy)]
pub(crate) enum Verdict {
    Success,
    Blackhole,
    Unreachable,
    Prohibit,
    NotForwarded,
    ForwardingDisabled,
    Tunnel,
    NoNeighbour,
    FragmentationNeeded,
    NoSource,
}

/// What routes and rules select on.
#[derive(Default)]
struct Flow {
    source: Address,
    destination: Address,
    tos: u8,
    /// Input, then output. Zero is none.
    devices: [u32; 2],
    /// The device and the table of the VRF that rules see it in.
    vrf: Option<(u32, u32)>,
    mark: u32,
    protocol: u8,
    ports: [u16; 2],
}

/// Where a route's hop leads.
#[derive(Clone, Copy)]
pub(super) struct Way {
    device: u32,
    metric: u32,
    mtu: u32,
    is_tunnel: bool,
    gateway: Option<Address>,
    own_mac: [u8; 6],
    gateway_mac: Option<[u8; 6]>,
}

#[inline]
fn store(field: &mut [u8; 16], address: Address) {
    if address.v6 {
        *field = address.bytes;
    } else {
        field[..4].copy_from_slice(&address.bytes[..4]);
    }
}

/// Multicast, link-local and loopback addresses mean nothing without a device.
#[inline]
fn is_scoped(address: [u8; 16]) -> bool {
    let address = std::net::Ipv6Addr::from(address);
    address.is_multicast() || address.is_unicast_link_local() || address.is_loopback()
}

fn is_error(route: &Route) -> bool {
    matches!(route.kind, RTN_BLACKHOLE | RTN_UNREACHABLE | RTN_PROHIBIT | RTN_THROW)
}

impl Query {
    #[inline]
    pub(super) fn is_v6(&self) -> Result<bool> {
        match self.family.into() {
            libc::AF_INET => Ok(false),
            libc::AF_INET6 => Ok(true),
            _ => Err(Errno::AFNOSUPPORT),
        }
    }

    /// For an IPv6 query.
    #[inline]
    pub(super) fn has_scoped_address(&self) -> bool {
        is_scoped(self.source) || is_scoped(self.destination)
    }
}

impl Rule {
    fn selects_only_on_devices(&self) -> bool {
        (self.source.len, self.destination.len, self.tos.1, self.mark_mask, self.protocol) == (0, 0, 0, 0, 0)
            && self.ports.iter().all(|range| *range == (0..=u16::MAX))
    }
}

/// The methods that are `unsafe` read routes. The thread must be pinned, and have taken the view since it was pinned.
impl View {
    fn flow(&self, query: &Query, flags: u32) -> Flow {
        let v6 = query.is_v6() == Ok(true);
        let (len, vrf) = (if v6 { 16 } else { 4 }, self.vrf_of(query.device).filter(|_| flags & DIRECT == 0));
        // A VRF as the output device only chooses the table.
        let output = if vrf.is_some_and(|(device, _)| device == query.device) { 0 } else { query.device };
        Flow {
            source: Address::new(&query.source[..len]),
            destination: Address::new(&query.destination[..len]),
            tos: if v6 { query.tos_or_metric.swap_bytes() >> 20 } else { query.tos_or_metric } as u8 & 0xfc,
            devices: if flags & OUTPUT == 0 { [query.device, 0] } else { [LOOPBACK, output] },
            vrf,
            mark: if flags & MARK == 0 {
                0
            } else {
                bytemuck::pod_read_unaligned(&query.mark_or_macs[0][..4])
            },
            protocol: query.protocol,
            ports: query.ports.map(u16::from_be_bytes),
        }
    }

    /// The table of a lookup that skips the rules.
    fn direct_table(&self, query: &Query, flags: u32) -> Option<u32> {
        (flags & DIRECT != 0).then(|| match (flags & TABLE_ID, query.table_or_vlan) {
            (0, _) => self.vrf_of(query.device).map_or(MAIN_TABLE, |(_, table)| table),
            (_, 0) => MAIN_TABLE,
            (_, table) => table,
        })
    }

    #[inline(never)]
    pub(super) unsafe fn fib_lookup(&self, query: &mut Query, flags: u32) -> Result<Verdict> {
        if flags >= MARK << 1 {
            return Err(Errno::INVAL);
        }
        let (v6, flow) = (query.is_v6()?, self.flow(query, flags));
        if v6 && query.has_scoped_address() {
            return Ok(Verdict::NotForwarded);
        }
        if !self.links.get(&query.device).ok_or(Errno::NODEV)?.sysctls.forwarding[usize::from(v6)] {
            return Ok(Verdict::ForwardingDisabled);
        }
        // SAFETY: the caller's promise is the one that these need.
        let found = unsafe {
            match self.direct_table(query, flags) {
                Some(table) => self.in_table(table, &flow).ok_or(0),
                None => self.by_rules(&flow),
            }
        };
        if flags & (DIRECT | TABLE_ID) == DIRECT | TABLE_ID {
            query.table_or_vlan = 0;
        }
        Ok(match found.map_or_else(|kind| (kind, None), |route| (route.kind, Some(route))) {
            (RTN_UNICAST, Some(route)) => {
                self.forward(query, flags, &flow, route).unwrap_or(Verdict::NotForwarded)
            }
            (RTN_BLACKHOLE, _) => Verdict::Blackhole,
            (RTN_UNREACHABLE, _) => Verdict::Unreachable,
            (RTN_PROHIBIT, _) => Verdict::Prohibit,
            _ => Verdict::NotForwarded,
        })
    }

    /// Whether the address is one of this host's.
    pub(super) unsafe fn is_local(&self, address: IpAddr) -> bool {
        let destination = Address::from_ip(address);
        let flow = Flow {
            destination,
            source: Address { v6: destination.v6, ..Address::default() },
            ..Flow::default()
        };
        // SAFETY: the caller's promise is the one that this needs.
        unsafe { self.by_rules(&flow) }.is_ok_and(|route| route.kind == RTN_LOCAL)
    }

    /// The way for a UDP datagram of this host, if it is a plain one to a known neighbour.
    pub(super) unsafe fn next_hop(&self, source: SocketAddr, destination: SocketAddr) -> Option<NextHop> {
        let flow = Flow {
            source: Address::from_ip(source.ip()),
            destination: Address::from_ip(destination.ip()),
            devices: [LOOPBACK, 0],
            protocol: libc::IPPROTO_UDP as u8,
            ports: [source.port(), destination.port()],
            ..Flow::default()
        };
        let (v6, addresses) = (flow.destination.v6, [flow.source.bytes, flow.destination.bytes]);
        if destination.ip().is_multicast() || v6 && addresses.into_iter().any(is_scoped) {
            return None;
        }
        // SAFETY: the caller's promise is the one that this needs.
        let route = unsafe { self.by_rules(&flow) }.ok().filter(|route| route.kind == RTN_UNICAST)?;
        let hop = self.choose_hop(route, &flow).filter(|hop| hop.tunnel.is_none())?;
        let (link, next) = (self.links.get(&hop.device)?, hop.gateway.unwrap_or(flow.destination));
        let chosen =
            || route.preferred_source.or_else(|| self.choose_source(hop, next, v6)).map(Address::to_ip);
        let neighbour = self.neighbours.get(hop.device, next)?;
        Some(NextHop {
            interface: hop.device,
            macs: [neighbour.mac, link.mac],
            mtu: route.mtu.unwrap_or(link.mtu_for(v6)) as usize,
            source: if source.ip().is_unspecified() { chosen()? } else { source.ip() },
            stale: neighbour.is_stale.then_some(next),
        })
    }

    /// The tables that stand for one. IPv4's local and main tables are one to the kernel while the rules are its own.
    fn tables_for(&self, v6: bool, table: u32) -> impl Iterator<Item = &Arc<Table>> {
        let is_merged = !v6 && !self.has_own_rules && matches!(table, MAIN_TABLE | LOCAL_TABLE);
        let numbers = if is_merged { [Some(LOCAL_TABLE), Some(MAIN_TABLE)] } else { [Some(table), None] };
        numbers.into_iter().filter_map(move |number| self.tables.get(&(v6, number?)))
    }

    unsafe fn in_table(&self, table: u32, flow: &Flow) -> Option<&Route> {
        let tables = self.tables_for(flow.destination.v6, table);
        // SAFETY: the caller's promise is the one that this needs.
        let best =
            tables.filter_map(|table| self.choose_route(unsafe { table.matches(flow.destination) }, flow));
        best.min_by_key(|route| std::cmp::Reverse(route.len))
            .filter(|route| route.v6 || route.kind != RTN_THROW)
    }

    /// The route that a flow takes, among some that are in the kernel's order.
    fn choose_route<'a>(&self, routes: impl Iterator<Item = &'a Route>, flow: &Flow) -> Option<&'a Route> {
        let (v6, output) = (flow.destination.v6, flow.devices[1]);
        let leaves_by =
            |route, device| self.usable_hops(route).any(|hop| device == 0 || hop.device == device);
        let mut candidates = routes.filter(|route| {
            route.source.contains(flow.source) && (route.tos == 0 || route.tos == flow.tos & 0x1c)
        });
        let is_usable = |route: &&'a Route| is_error(route) || leaves_by(route, if v6 { 0 } else { output });
        // After a nexthop object that does not suit, IPv4 skips all prefixes that have the same address.
        let address =
            |route: &Route| u128::from_be_bytes(flow.destination.bytes) & !(u128::MAX >> route.len.min(32));
        let mut skipped = None;
        let first = candidates.find(|route| {
            if skipped == Some(address(route)) {
                return false;
            }
            skipped = (!v6 && route.nexthop.is_some()).then(|| address(route));
            is_usable(route)
        })?;
        if !v6 {
            return Some(first);
        }
        // To IPv6 the device is only a preference among the routes of one prefix and metric.
        let rank = |route: &Route| (route.len, route.source.len, route.metric);
        let peers = candidates.take_while(|route| rank(route) == rank(first)).filter(is_usable);
        let score =
            |route: &&'a Route| (route.preference, leaves_by(route, flow.devices[usize::from(output != 0)]));
        std::iter::once(first).chain(peers).min_by_key(|route| std::cmp::Reverse(score(route)))
    }

    fn usable_hops<'a>(&self, route: &'a Route) -> impl Iterator<Item = &'a Hop> + Clone {
        let is_usable = |hop: &&Hop| {
            let link = self.links.get(&hop.device).filter(|_| !hop.is_dead);
            link.is_some_and(|link| {
                let ignores_linkdown = link.sysctls.ignores_linkdown[usize::from(route.v6)]
                    || !route.v6 && self.ipv4_ignores_linkdown;
                link.has_carrier || !ignores_linkdown || route.kind == RTN_LOCAL
            })
        };
        route.hops.iter().filter(is_usable)
    }

    /// Spreads flows over a route's hops by weight. The kernel's hash is secret, so it may pick another.
    fn choose_hop<'a>(&self, route: &'a Route, flow: &Flow) -> Option<&'a Hop> {
        let mut hops = self.usable_hops(route);
        if let Some(hop) = hops.clone().find(|hop| route.hops.len() == 1 || hop.device == flow.devices[1]) {
            return Some(hop);
        }
        let total: u32 = hops.clone().map(|hop| hop.weight).sum();
        let hash =
            foldhash::quality::FixedState::default().hash_one([flow.source.bytes, flow.destination.bytes]);
        let mut point = hash.checked_rem(total.into())? as u32;
        hops.find(|hop| point.checked_sub(hop.weight).inspect(|rest| point = *rest).is_none())
    }

    fn matches_devices(&self, rule: &Rule, flow: &Flow) -> bool {
        let has_name =
            |device, name: &Vec<u8>| self.links.get(&device).is_some_and(|link| link.name == *name);
        // A VRF's name stands for all its devices.
        let is_named = |(name, device): (&Option<Vec<u8>>, u32)| {
            name.as_ref().is_none_or(|name| {
                has_name(device, name) || flow.vrf.is_some_and(|(vrf, _)| has_name(vrf, name))
            })
        };
        !rule.never_matches
            && (!rule.is_for_vrfs || flow.vrf.is_some())
            && rule.devices.iter().zip(flow.devices).all(is_named)
    }

    fn selects(&self, rule: &Rule, flow: &Flow) -> bool {
        let matches = rule.source.contains(flow.source)
            && rule.destination.contains(flow.destination)
            && (rule.tos.0 ^ flow.tos) & rule.tos.1 == 0
            && self.matches_devices(rule, flow)
            && (rule.mark ^ flow.mark) & rule.mark_mask == 0
            && (rule.protocol == 0 || rule.protocol == flow.protocol)
            && rule.ports.iter().zip(&flow.ports).all(|(range, port)| range.contains(port));
        matches != rule.inverted
    }

    /// The route, or the kind of route that a rule's refusal amounts to.
    unsafe fn by_rules(&self, flow: &Flow) -> std::result::Result<&Route, u8> {
        let (v6, mut from) = (flow.destination.v6, 0);
        // SAFETY: the caller's promise is the one that this needs.
        let in_table = |table| unsafe { self.in_table(table, flow) };
        if self.rules.is_empty() {
            return in_table(MAIN_TABLE).ok_or(0);
        }
        let rules = || self.rules.iter().filter(|rule| rule.v6 == v6);
        for rule in rules() {
            match rule.action {
                _ if rule.priority < from || !self.selects(rule, flow) => {}
                RULE_TABLE => {
                    let is_kept = |route: &&Route| {
                        route.len as i32 > rule.suppress || (!v6 && route.kind >= RTN_BLACKHOLE)
                    };
                    if let Some(route) = in_table(table_of(rule, flow)).filter(is_kept) {
                        return Ok(route);
                    }
                }
                RULE_GOTO if rules().any(|target| target.priority == rule.goto) => from = rule.goto,
                RULE_GOTO | RULE_NOTHING => {}
                RTN_BLACKHOLE | RTN_PROHIBIT if !v6 => return Err(rule.action),
                _ => break,
            }
        }
        Err(0)
    }

    /// The first tables that every query with this one's family, device and table id searches, and the
    /// verdict if none of them has a route, where that is the same for all such queries.
    pub(super) fn plan(
        &self,
        query: &Query,
        flags: u32,
    ) -> ([Option<Arc<Table>>; PLAN_TABLES], Option<Verdict>) {
        let flow = self.flow(query, flags);
        let (v6, link) = (flow.destination.v6, self.links.get(&query.device));
        let (mut numbers, mut is_complete) = (Vec::from_iter(self.direct_table(query, flags)), true);
        if numbers.is_empty() {
            let may_select =
                |rule: &&Rule| rule.v6 == v6 && (rule.inverted || self.matches_devices(rule, &flow));
            let is_plain = |rule: &&Rule| {
                rule.action == RULE_TABLE
                    && !rule.inverted
                    && rule.suppress < 0
                    && rule.selects_only_on_devices()
            };
            numbers.extend(
                self.rules.iter().filter(may_select).take_while(is_plain).map(|rule| table_of(rule, &flow)),
            );
            is_complete = self.rules.iter().filter(may_select).all(|rule| is_plain(&rule));
            numbers.extend(self.rules.is_empty().then_some(MAIN_TABLE));
        }
        let mut tables = Vec::<&Arc<Table>>::new();
        let forwards = link.map(|link| link.sysctls.forwarding[usize::from(v6)]);
        if forwards == Some(true) {
            for table in numbers.into_iter().flat_map(|number| self.tables_for(v6, number)) {
                if !tables.iter().any(|known| Arc::ptr_eq(known, table)) {
                    tables.push(table);
                }
            }
        }
        let otherwise = match forwards {
            Some(false) => Some(Verdict::ForwardingDisabled),
            Some(true) if is_complete && tables.len() <= PLAN_TABLES => Some(Verdict::NotForwarded),
            _ => None,
        };
        (std::array::from_fn(|index| tables.get(index).copied().cloned()), otherwise)
    }

    /// The way that all flows of the query's devices take, if these are the routes of their longest prefix.
    #[cold]
    pub(super) fn only_way(&self, routes: &[Route], query: &Query, flags: u32) -> Option<Way> {
        routes.iter().all(|route| route.tos == 0 && route.source.len == 0).then_some(())?;
        let route = self.choose_route(routes.iter(), &self.flow(query, flags))?;
        let mut hops =
            self.usable_hops(route).filter(|_| route.kind == RTN_UNICAST && route.table != LOCAL_TABLE);
        self.way(route, hops.next().filter(|_| hops.next().is_none())?)
    }

    fn way(&self, route: &Route, hop: &Hop) -> Option<Way> {
        let (link, most) = (self.links.get(&hop.device)?, if route.v6 { 0xffff + 40 } else { 0xffff });
        Some(Way {
            device: hop.device,
            metric: route.metric,
            mtu: route.locked_mtu.unwrap_or(link.mtu_for(route.v6).min(most)),
            is_tunnel: hop.tunnel.is_some(),
            gateway: hop.gateway,
            own_mac: link.mac,
            gateway_mac: hop.gateway.and_then(|gateway| Some(self.neighbours.get(hop.device, gateway)?.mac)),
        })
    }

    fn forward(&self, query: &mut Query, flags: u32, flow: &Flow, route: &Route) -> Option<Verdict> {
        let (hop, v6) = (self.choose_hop(route, flow)?, route.v6);
        let way = self.way(route, hop)?;
        if flags & SOURCE != 0 && u32::from(query.len_or_mtu) <= way.mtu && !way.is_tunnel {
            let next = hop.gateway.unwrap_or(flow.destination);
            let source = route.preferred_source.or_else(|| self.choose_source(hop, next, v6));
            let Some(source) = source.or((!v6).then(Address::default)) else {
                way.enter(query);
                return Some(Verdict::NoSource);
            };
            store(&mut query.source, source);
        }
        Some(self.answer(&way, v6, query, flags))
    }

    /// Writes a way into the query, as far as a packet of its length gets.
    #[inline]
    pub(super) fn answer(&self, way: &Way, v6: bool, query: &mut Query, flags: u32) -> Verdict {
        if u32::from(query.len_or_mtu) > way.mtu {
            query.len_or_mtu = way.mtu as u16;
            return Verdict::FragmentationNeeded;
        }
        if way.is_tunnel {
            return Verdict::Tunnel;
        }
        way.enter(query);
        if flags & SKIP_NEIGHBOUR == 0 {
            let mac = match way.gateway {
                Some(_) => way.gateway_mac,
                None => {
                    let destination = Address::new(&query.destination[..if v6 { 16 } else { 4 }]);
                    self.neighbours.get(way.device, destination).map(|neighbour| neighbour.mac)
                }
            };
            let Some(mac) = mac else { return Verdict::NoNeighbour };
            query.mark_or_macs = [way.own_mac, mac];
        }
        (query.table_or_vlan, query.len_or_mtu) = (0, way.mtu as u16);
        Verdict::Success
    }

    /// The widest scope, then the outgoing device, then the closest to the next hop.
    fn choose_source(&self, hop: &Hop, next: Address, v6: bool) -> Option<Address> {
        let usable = self.addresses_in(self.vrf_of(hop.device)).filter(|(device, own)| {
            own.may_be_source
                && own.prefix.address.v6 == v6
                && (own.scope == 0 || (v6 && *device == hop.device))
        });
        let closeness = |prefix: Prefix| {
            if v6 { prefix.address.common_bits(next).min(prefix.len) } else { prefix.contains(next).into() }
        };
        usable
            .min_by_key(|(device, own)| {
                (own.scope, *device != hop.device, std::cmp::Reverse(closeness(own.prefix)))
            })
            .map(|(_, own)| own.prefix.address)
    }
}

impl Way {
    #[inline]
    fn enter(&self, query: &mut Query) {
        (query.tos_or_metric, query.device) = (self.metric, self.device);
        if let Some(gateway) = self.gateway {
            store(&mut query.destination, gateway);
            if gateway.v6 {
                query.family = libc::AF_INET6 as u8;
            }
        }
    }
}

fn table_of(rule: &Rule, flow: &Flow) -> u32 {
    flow.vrf.filter(|_| rule.is_for_vrfs).map_or(rule.table, |(_, table)| table)
}
