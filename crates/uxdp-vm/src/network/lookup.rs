//! `bpf_fib_lookup` on a view, and the same for this host's own datagrams.

use std::net::{IpAddr, SocketAddr};

use libc::{RTN_BLACKHOLE, RTN_LOCAL, RTN_PROHIBIT, RTN_THROW, RTN_UNICAST, RTN_UNREACHABLE};
use uxdp_maps::{Errno, Result};

use super::sending::NextHop;
use super::view::{Address, Hop, MAIN_TABLE, Route, Rule, View};

const DIRECT: u32 = 1;
const OUTPUT: u32 = 2;
const SKIP_NEIGHBOUR: u32 = 4;
const TABLE_ID: u32 = 8;
const SOURCE: u32 = 16;
const MARK: u32 = 32;
const LOOPBACK: u32 = 1;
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
    device: u32,
    tos_or_metric: u32,
    source: [u8; 16],
    destination: [u8; 16],
    table_or_vlan: u32,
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
    mark: u32,
    protocol: u8,
    ports: [u16; 2],
}

fn store(field: &mut [u8; 16], address: Address) {
    let len = if address.v6 { 16 } else { 4 };
    field[..len].copy_from_slice(&address.bytes[..len]);
}

/// Multicast, link-local and loopback addresses mean nothing without a device.
fn is_scoped(address: Address) -> bool {
    let address = std::net::Ipv6Addr::from(address.bytes);
    address.is_multicast() || address.is_unicast_link_local() || address.is_loopback()
}

impl View {
    pub fn fib_lookup(&self, query: &mut Query, flags: u32) -> Result<Verdict> {
        if flags >= MARK << 1 {
            return Err(Errno::INVAL);
        }
        let (v6, len) = match query.family.into() {
            libc::AF_INET => (false, 4),
            libc::AF_INET6 => (true, 16),
            _ => return Err(Errno::AFNOSUPPORT),
        };
        let flow = Flow {
            source: Address::new(&query.source[..len]),
            destination: Address::new(&query.destination[..len]),
            tos: if v6 { query.tos_or_metric.swap_bytes() >> 20 } else { query.tos_or_metric } as u8 & 0xfc,
            devices: if flags & OUTPUT == 0 { [query.device, 0] } else { [LOOPBACK, query.device] },
            mark: if flags & MARK == 0 {
                0
            } else {
                bytemuck::pod_read_unaligned(&query.mark_or_macs[0][..4])
            },
            protocol: query.protocol,
            ports: query.ports.map(u16::from_be_bytes),
        };
        if v6 && (is_scoped(flow.source) || is_scoped(flow.destination)) {
            return Ok(Verdict::NotForwarded);
        }
        if !self.routing.links.get(&query.device).ok_or(Errno::NODEV)?.forwarding[usize::from(v6)] {
            return Ok(Verdict::ForwardingDisabled);
        }
        let found = match flags & (DIRECT | TABLE_ID) {
            DIRECT => self.in_table(MAIN_TABLE, &flow).ok_or(0),
            0 | TABLE_ID => self.by_rules(&flow),
            _ => self
                .in_table(
                    Some(std::mem::take(&mut query.table_or_vlan))
                        .filter(|id| *id != 0)
                        .unwrap_or(MAIN_TABLE),
                    &flow,
                )
                .ok_or(0),
        };
        Ok(match found.map_or_else(|kind| (kind, None), |route| (route.kind, Some(route))) {
            (RTN_UNICAST, Some(route)) => {
                self.forward(query, flags, &flow, route).err().unwrap_or(Verdict::Success)
            }
            (RTN_BLACKHOLE, _) => Verdict::Blackhole,
            (RTN_UNREACHABLE, _) => Verdict::Unreachable,
            (RTN_PROHIBIT, _) => Verdict::Prohibit,
            _ => Verdict::NotForwarded,
        })
    }

    /// Whether the address is one of this host's.
    pub(super) fn is_local(&self, address: IpAddr) -> bool {
        let destination = Address::from_ip(address);
        let flow = Flow {
            destination,
            source: Address { v6: destination.v6, ..Address::default() },
            ..Flow::default()
        };
        self.by_rules(&flow).is_ok_and(|route| route.kind == RTN_LOCAL)
    }

    /// The way for a UDP datagram of this host, if it is a plain one to a known neighbour.
    pub(super) fn next_hop(&self, source: SocketAddr, destination: SocketAddr) -> Option<NextHop> {
        let flow = Flow {
            source: Address::from_ip(source.ip()),
            destination: Address::from_ip(destination.ip()),
            devices: [LOOPBACK, 0],
            protocol: libc::IPPROTO_UDP as u8,
            ports: [source.port(), destination.port()],
            ..Flow::default()
        };
        let v6 = flow.destination.v6;
        if destination.ip().is_multicast() || v6 && (is_scoped(flow.source) || is_scoped(flow.destination)) {
            return None;
        }
        let route = self.by_rules(&flow).ok().filter(|route| route.kind == RTN_UNICAST)?;
        let hop = choose_hop(route, &flow).filter(|hop| !hop.tunnel)?;
        let (link, next) = (self.routing.links.get(&hop.device)?, hop.gateway.unwrap_or(flow.destination));
        let chosen =
            || route.preferred_source.or_else(|| self.choose_source(hop, next, v6)).map(Address::to_ip);
        Some(NextHop {
            interface: hop.device,
            macs: [self.neighbour(hop.device, next)?, link.mac],
            mtu: route.mtu.unwrap_or(link.mtu[usize::from(v6)]) as usize,
            source: if source.ip().is_unspecified() { chosen()? } else { source.ip() },
            stale: self.is_stale(hop.device, next).then_some(next),
        })
    }

    fn in_table(&self, table: u32, flow: &Flow) -> Option<&Route> {
        let (v6, output) = (flow.destination.v6, flow.devices[1]);
        let is_error =
            |route: &Route| matches!(route.kind, RTN_BLACKHOLE | RTN_UNREACHABLE | RTN_PROHIBIT | RTN_THROW);
        let leaves_by =
            |route: &Route, device| route.hops.iter().any(|hop| device == 0 || hop.device == device);
        let candidates = || {
            let all = self
                .routing
                .tables
                .get(&(v6, table))
                .into_iter()
                .flat_map(|table| table.matches(flow.destination));
            all.filter(|route| {
                route.source.contains(flow.source) && (route.tos == 0 || route.tos == flow.tos & 0x1c)
            })
        };
        let first =
            candidates().find(|route| is_error(route) || leaves_by(route, if v6 { 0 } else { output }))?;
        // To IPv6 the device is only a preference among the routes of one prefix and metric.
        let peers = candidates().take_while(|route| route.prefix.len >= first.prefix.len && v6);
        let mut preferred = peers.filter(|route| {
            route.metric == first.metric && leaves_by(route, flow.devices[usize::from(output != 0)])
        });
        Some(preferred.next().unwrap_or(first)).filter(|route| v6 || route.kind != RTN_THROW)
    }

    fn selects(&self, rule: &Rule, flow: &Flow) -> bool {
        let is_named = |(name, device): (&Option<Vec<u8>>, u32)| {
            name.is_none() || name.as_ref() == self.routing.links.get(&device).map(|link| &link.name)
        };
        let matches = rule.source.contains(flow.source)
            && rule.destination.contains(flow.destination)
            && (rule.tos == 0 || rule.tos == flow.tos & if rule.v6 { 0xfc } else { 0x1c })
            && rule.devices.iter().zip(flow.devices).all(is_named)
            && (rule.mark ^ flow.mark) & rule.mark_mask == 0
            && (rule.protocol == 0 || rule.protocol == flow.protocol)
            && rule.ports.iter().zip(&flow.ports).all(|(range, port)| range.contains(port));
        matches != rule.inverted
    }

    /// The route, or the kind of route that a rule's refusal amounts to.
    fn by_rules(&self, flow: &Flow) -> std::result::Result<&Route, u8> {
        let (v6, mut from) = (flow.destination.v6, 0);
        if self.routing.rules.is_empty() {
            return self.in_table(MAIN_TABLE, flow).ok_or(0);
        }
        for rule in self.routing.rules.iter().filter(|rule| rule.v6 == v6) {
            match rule.action {
                _ if rule.priority < from || !self.selects(rule, flow) => {}
                RULE_TABLE => {
                    let kept = |route: &&Route| {
                        route.prefix.len as i32 > rule.suppress || (!v6 && route.kind >= RTN_BLACKHOLE)
                    };
                    if let Some(route) = self.in_table(rule.table, flow).filter(kept) {
                        return Ok(route);
                    }
                }
                RULE_GOTO
                    if self
                        .routing
                        .rules
                        .iter()
                        .any(|target| target.v6 == v6 && target.priority == rule.goto) =>
                {
                    from = rule.goto
                }
                RULE_GOTO | RULE_NOTHING => {}
                RTN_BLACKHOLE | RTN_PROHIBIT if !v6 => return Err(rule.action),
                _ => break,
            }
        }
        Err(0)
    }

    fn forward(
        &self,
        query: &mut Query,
        flags: u32,
        flow: &Flow,
        route: &Route,
    ) -> std::result::Result<(), Verdict> {
        let v6 = flow.destination.v6;
        let hop = choose_hop(route, flow).ok_or(Verdict::NotForwarded)?;
        let link = self.routing.links.get(&hop.device).ok_or(Verdict::NotForwarded)?;
        let mtu =
            route.locked_mtu.unwrap_or(link.mtu[usize::from(v6)].min(if v6 { 0xffff + 40 } else { 0xffff }));
        if u32::from(query.len_or_mtu) > mtu {
            query.len_or_mtu = mtu as u16;
            return Err(Verdict::FragmentationNeeded);
        }
        if hop.tunnel {
            return Err(Verdict::Tunnel);
        }
        let next = hop.gateway.unwrap_or(flow.destination);
        (query.tos_or_metric, query.device) = (route.metric, hop.device);
        store(&mut query.destination, next);
        if next.v6 {
            query.family = libc::AF_INET6 as u8;
        }
        if flags & SOURCE != 0 {
            let source = route.preferred_source.or_else(|| self.choose_source(hop, next, v6));
            store(&mut query.source, source.or((!v6).then(Address::default)).ok_or(Verdict::NoSource)?);
        }
        if flags & SKIP_NEIGHBOUR == 0 {
            query.mark_or_macs = [link.mac, self.neighbour(hop.device, next).ok_or(Verdict::NoNeighbour)?];
        }
        (query.table_or_vlan, query.len_or_mtu) = (0, mtu as u16);
        Ok(())
    }

    /// The widest scope, then the outgoing device, then the closest to the next hop.
    fn choose_source(&self, hop: &Hop, next: Address, v6: bool) -> Option<Address> {
        let all = self.routing.links.iter().flat_map(|(device, link)| {
            link.addresses.iter().map(move |(prefix, scope)| (*device, *prefix, *scope))
        });
        let usable = all.filter(|(device, prefix, scope)| {
            prefix.address.v6 == v6 && (*scope == 0 || (v6 && *device == hop.device))
        });
        let closeness = |prefix: super::view::Prefix| {
            if v6 { prefix.address.common_bits(next).min(prefix.len) } else { prefix.contains(next).into() }
        };
        usable
            .min_by_key(|(device, prefix, scope)| {
                (*scope, *device != hop.device, std::cmp::Reverse(closeness(*prefix)))
            })
            .map(|(_, prefix, _)| prefix.address)
    }
}

/// Spreads flows over a route's hops by weight. The kernel's hash is secret, so it may pick another.
fn choose_hop<'a>(route: &'a Route, flow: &Flow) -> Option<&'a Hop> {
    if let Some(hop) = route.hops.iter().find(|hop| route.hops.len() == 1 || hop.device == flow.devices[1]) {
        return Some(hop);
    }
    let total: u32 = route.hops.iter().map(|hop| hop.weight).sum();
    let hash =
        siphasher::sip::SipHasher13::new().hash([flow.source.bytes, flow.destination.bytes].as_flattened());
    let mut point = hash.checked_rem(total.into())? as u32;
    route.hops.iter().find(|hop| point.checked_sub(hop.weight).inspect(|rest| point = *rest).is_none())
}
