//! Applies netlink's messages, and with them the changes that the kernel makes without a word.
//!
//! When a link goes down, or loses its carrier or an address, the kernel drops routes and nexthop
//! objects but announces only the cause. The mirror draws the same conclusions from it.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use libc::{RT_SCOPE_HOST, RTN_BLACKHOLE, RTN_UNICAST};
use uxdp_core::netlink::{Message, Notifications};
use uxdp_maps::{Collector, Errno};

use super::Published;
use super::messages::{self, Change, Dump, Edit, Nexthop};
use super::routes::RouteStore;
use super::view::{Address, Hop, LOOPBACK, Link, LocalAddress, MAIN_TABLE, Route, View};

/// How often unused routes are freed, which empties the runners' caches.
const FREE_EVERY: Duration = Duration::from_millis(200);
/// How many changes may pass before more of the tables is moved to huge pages.
const CHANGES_FOR_HUGE_PAGES: u64 = 100_000;
/// How often a dump is begun again, if changes keep interrupting it.
const DUMP_ATTEMPTS: u32 = 20;

pub struct Mirror {
    view: View,
    routes: RouteStore,
    nexthops: BTreeMap<u32, Nexthop>,
    /// Whether runners need a new view.
    has_changed: bool,
    must_read_rules: bool,
    must_read_sysctls: bool,
    route_changes: u64,
    last_freed: Instant,
}

/// Calls `visit` with all that a dump lists. A kernel without the feature has nothing to list.
fn dump(
    socket: &Notifications,
    what: Dump,
    mut visit: impl FnMut(Change) -> io::Result<()>,
) -> io::Result<()> {
    match socket.dump(what.0, what.1, |message| messages::parse(&message).map_or(Ok(()), &mut visit)) {
        Err(error) if Errno::from_io_error(&error) == Some(Errno::OPNOTSUPP) => Ok(()),
        outcome => outcome,
    }
}

/// The same for a short dump, as a list.
fn list(socket: &Notifications, what: Dump) -> io::Result<Vec<Change>> {
    until_whole(|| {
        let mut all = Vec::new();
        let keep = |change| {
            all.push(change);
            Ok(())
        };
        dump(socket, what, keep).map(|()| all)
    })
}

fn until_whole<T>(mut read: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    let is_final = |outcome: &io::Result<T>| {
        !outcome.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::Interrupted)
    };
    (1..DUMP_ATTEMPTS).map(|_| read()).find(is_final).unwrap_or_else(read)
}

impl Mirror {
    /// Reads everything. Notifications that came meanwhile may be applied afterwards, though it already shows them.
    pub fn read(socket: &Notifications) -> io::Result<Self> {
        let mut mirror = Self {
            view: View::new()?,
            routes: RouteStore::default(),
            nexthops: BTreeMap::new(),
            has_changed: false,
            must_read_rules: false,
            must_read_sysctls: false,
            route_changes: 0,
            last_freed: Instant::now(),
        };
        mirror.read_rules(socket)?;
        for what in messages::ALL_BUT_RULES {
            until_whole(|| dump(socket, what, |change| mirror.apply(change)))?;
        }
        mirror.use_huge_pages();
        mirror.view.tables = mirror.routes.tables.clone();
        Ok(mirror)
    }

    pub fn view(&self) -> &View {
        &self.view
    }

    /// Applies a notification.
    pub fn follow(&mut self, message: &Message<'_>, published: &Published) -> io::Result<()> {
        let Some(change) = messages::parse(message) else { return Ok(()) };
        if matches!(change, Change::Route { .. }) {
            // A route is in force at once, so the links that it names must be known before.
            self.publish(published);
        }
        self.apply(change)
    }

    /// Does what a batch of notifications has left to do. Tells if there is more, even without notifications.
    pub fn finish_round(
        &mut self,
        socket: &Notifications,
        published: &Published,
        collector: &Collector,
    ) -> io::Result<bool> {
        self.publish(published);
        if std::mem::take(&mut self.must_read_rules) {
            self.read_rules(socket)?;
        }
        if std::mem::take(&mut self.must_read_sysctls) {
            self.read_sysctls(socket)?;
        }
        let has_more = self.routes.purge_some()?;
        let frees = !self.routes.garbage.is_empty() && self.last_freed.elapsed() >= FREE_EVERY;
        // Runners must forget a slot's address before another slot can have it.
        self.has_changed |= frees;
        self.publish(published);
        if frees {
            collector.defer_drop(std::mem::take(&mut self.routes.garbage));
            self.last_freed = Instant::now();
        }
        if self.route_changes >= CHANGES_FOR_HUGE_PAGES {
            self.use_huge_pages();
        }
        Ok(has_more)
    }

    fn publish(&mut self, published: &Published) {
        if std::mem::take(&mut self.has_changed) || !Arc::ptr_eq(&self.view.tables, &self.routes.tables) {
            self.view.tables = self.routes.tables.clone();
            published.publish(&self.view);
        }
    }

    fn use_huge_pages(&mut self) {
        self.route_changes = 0;
        self.routes.tables.values().for_each(|table| table.prefixes.use_huge_pages());
    }

    fn read_rules(&mut self, socket: &Notifications) -> io::Result<()> {
        let as_rule = |change| if let Change::Rule(rule) = change { Some(rule) } else { None };
        self.view.rules = list(socket, messages::RULES)?.into_iter().filter_map(as_rule).collect();
        self.view.has_own_rules |= self.view.rules.iter().filter(|rule| !rule.v6).count() > 3;
        self.has_changed = true;
        Ok(())
    }

    /// A link's notification can come before its sysctls have followed it, and some sysctls have none.
    fn read_sysctls(&mut self, socket: &Notifications) -> io::Result<()> {
        for change in list(socket, messages::LINKS)? {
            if let Change::Link(index, Some(Link { sysctls, .. })) = change
                && let Some(old) =
                    self.view.links.get(&index).map(|link| link.sysctls).filter(|old| *old != sysctls)
            {
                self.change_link(index, |link| link.sysctls = sysctls);
                match (old.has_ipv6, sysctls.has_ipv6) {
                    (true, false) => self.kill_hops(index, |route| route.v6),
                    (false, true) if self.view.links[&index].is_up => {
                        self.revive_hops(index, |route| route.v6)
                    }
                    _ => {}
                }
            }
        }
        Ok(())
    }

    fn apply(&mut self, change: Change) -> io::Result<()> {
        match change {
            Change::Route { destination, route, edit } => return self.apply_route(destination, route, edit),
            Change::Neighbour { device, address, neighbour } => {
                self.has_changed |= self.view.neighbours.set(device, address, neighbour)?;
                return Ok(());
            }
            Change::Link(index, link) => self.apply_link(index, link),
            Change::Address { device, address, exists } => self.apply_address(device, address, exists),
            Change::Nexthop(id, Some(nexthop)) => {
                if self.nexthops.insert(id, nexthop.clone()).is_some_and(|old| old != nexthop) {
                    self.follow_nexthops(vec![id]);
                }
            }
            Change::Nexthop(id, None) => self.remove_nexthops(|own, _| own == id),
            Change::Rule(rule) => {
                self.view.has_own_rules |= !rule.v6;
                self.must_read_rules = true;
            }
            Change::Sysctls(ignores_linkdown) => {
                self.view.ipv4_ignores_linkdown = ignores_linkdown.unwrap_or(self.view.ipv4_ignores_linkdown);
                self.must_read_sysctls = true;
            }
        }
        self.has_changed = true;
        Ok(())
    }

    fn apply_route(&mut self, destination: Address, mut route: Route, mut edit: Edit) -> io::Result<()> {
        if let Some(id) = route.nexthop {
            // The kernel reports a route as a blackhole while its nexthop is one.
            if resolve(&self.nexthops, id).is_some_and(|hops| hops.is_empty()) {
                route.declared_kind = RTN_UNICAST;
            }
            if !take_hops(&self.nexthops, &mut route) {
                edit = Edit::Delete;
            }
        } else if route.kind == RTN_UNICAST {
            // The dump may already have shown the link as down.
            let is_down = |device| self.view.links.get(&device).is_none_or(|link| !link.is_up);
            route.hops.iter_mut().for_each(|hop| hop.is_dead |= is_down(hop.device));
            if !route.v6 && route.scope != RT_SCOPE_HOST && route.hops.iter().all(|hop| hop.is_dead) {
                edit = Edit::Delete;
            }
        }
        self.route_changes += 1;
        self.routes.edit(destination, route, edit)
    }

    fn change_link(&mut self, index: u32, change: impl FnOnce(&mut Link)) {
        Arc::make_mut(&mut self.view.links).get_mut(&index).map(Arc::make_mut).into_iter().next().map(change);
        self.has_changed = true;
    }

    fn apply_link(&mut self, index: u32, link: Option<Link>) {
        let (old_vrf, links) = (self.view.vrf_of(index), Arc::make_mut(&mut self.view.links));
        let old = links.remove(&index);
        let Some(mut link) = link else {
            self.remove_nexthops_of(index);
            // IPv4 drops a whole multipath route with any of its devices.
            self.routes.revise(uses(index), |route| {
                route.hops.retain(|hop| hop.device != index);
                route.v6 && !route.hops.is_empty()
            });
            return;
        };
        let (is_up, has_carrier) = (link.is_up, link.has_carrier);
        if let Some(old) = &old {
            (link.addresses, link.sysctls.has_ipv6) = (old.addresses.clone(), old.sysctls.has_ipv6);
            self.must_read_sysctls |= (old.mtu, old.sysctls) != (link.mtu, link.sysctls);
        }
        self.must_read_sysctls |= old.is_none();
        links.insert(index, Arc::new(link));
        let Some(old) = old else { return };
        if old.is_up && !is_up || old.has_carrier && !has_carrier {
            self.remove_nexthops_of(index);
        }
        if old_vrf != self.view.vrf_of(index) {
            self.kill_hops(index, |route| !route.v6);
        }
        match (old.is_up, is_up) {
            (true, false) => self.kill_hops(index, |route| route.v6 || route.scope != RT_SCOPE_HOST),
            (false, true) => self.revive_hops(index, |_| true),
            _ => {}
        }
    }

    fn apply_address(&mut self, device: u32, address: LocalAddress, exists: bool) {
        self.change_link(device, |link| {
            match (link.addresses.iter().position(|known| known.prefix == address.prefix), exists) {
                (Some(at), true) => link.addresses[at] = address,
                (Some(at), false) => _ = link.addresses.remove(at),
                (None, true) => link.addresses.push(address),
                (None, false) => {}
            }
        });
        let (Some(link), own) = (self.view.links.get(&device).cloned(), address.prefix.address) else {
            return;
        };
        self.must_read_sysctls |= own.v6;
        if exists {
            if link.is_up && !own.v6 {
                self.revive_hops(device, |route| !route.v6);
            }
            return;
        }
        if !own.v6 && link.addresses.iter().all(|other| other.prefix.address.v6) {
            self.kill_hops(device, |route| !route.v6);
        }
        let vrf = self.view.vrf_of(device);
        if !self.view.addresses_in(vrf).any(|(_, other)| other.prefix.address == own) {
            // IPv4 drops the routes that have it as their source, and IPv6 only forgets it.
            let table = vrf.map_or(MAIN_TABLE, |(_, table)| table);
            let is_affected = |route: &Route| {
                route.preferred_source == Some(own)
                    && if own.v6 { route.nexthop.is_none() } else { route.table == table }
            };
            self.routes.revise(is_affected, |route| route.preferred_source.take().is_some() && route.v6);
        }
    }

    /// Marks a device's hops as dead in some routes, and drops those that have no other.
    fn kill_hops(&mut self, device: u32, applies: impl Fn(&Route) -> bool) {
        self.routes.revise(
            |route| uses(device)(route) && applies(route),
            |route| {
                route.hops.iter_mut().for_each(|hop| hop.is_dead |= hop.device == device);
                route.hops.iter().any(|hop| !hop.is_dead)
            },
        );
    }

    fn revive_hops(&mut self, device: u32, applies: impl Fn(&Route) -> bool) {
        self.routes.revise(
            |route| applies(route) && route.hops.iter().any(|hop| hop.is_dead && hop.device == device),
            |route| {
                route.hops.iter_mut().for_each(|hop| hop.is_dead &= hop.device != device);
                true
            },
        );
    }

    fn remove_nexthops_of(&mut self, device: u32) {
        self.remove_nexthops(|_, nexthop| match nexthop {
            Nexthop::Single(hop) => hop.device == device,
            Nexthop::Blackhole => device == LOOPBACK,
            Nexthop::Group(_) => false,
        });
    }

    /// Removes nexthop objects, also from their groups. An empty group goes too.
    fn remove_nexthops(&mut self, goes: impl Fn(u32, &Nexthop) -> bool) {
        let gone: Vec<_> =
            self.nexthops.extract_if(.., |id, nexthop| goes(*id, nexthop)).map(|(id, _)| id).collect();
        let mut changed = gone.clone();
        self.nexthops.retain(|id, nexthop| {
            let Nexthop::Group(members) = nexthop else { return true };
            if members.extract_if(.., |(member, _)| gone.contains(member)).count() > 0 {
                changed.push(*id);
            }
            !members.is_empty()
        });
        self.follow_nexthops(changed);
    }

    /// Brings the routes up to date that use these nexthop objects, or groups of them.
    fn follow_nexthops(&mut self, mut ids: Vec<u32>) {
        if ids.is_empty() {
            return;
        }
        for (id, nexthop) in &self.nexthops {
            if matches!(nexthop, Nexthop::Group(members) if members.iter().any(|(member, _)| ids.contains(member)))
            {
                ids.push(*id);
            }
        }
        ids.sort_unstable();
        let is_affected = |route: &Route| route.nexthop.is_some_and(|id| ids.binary_search(&id).is_ok());
        self.routes.revise(is_affected, |route| take_hops(&self.nexthops, route));
    }
}

/// Tests for a route with a hop of its own on the device.
fn uses(device: u32) -> impl Fn(&Route) -> bool {
    move |route| route.nexthop.is_none() && route.hops.iter().any(|hop| hop.device == device)
}

/// The hops of a nexthop object, if it exists. A blackhole has none.
fn resolve(nexthops: &BTreeMap<u32, Nexthop>, id: u32) -> Option<Vec<Hop>> {
    let member = |&(id, weight): &(u32, u32)| match nexthops.get(&id)? {
        Nexthop::Single(hop) => Some(Hop { weight, ..*hop }),
        _ => None,
    };
    Some(match nexthops.get(&id)? {
        Nexthop::Single(hop) => vec![*hop],
        Nexthop::Blackhole => Vec::new(),
        Nexthop::Group(members) => members.iter().filter_map(member).collect(),
    })
}

/// Gives a route the hops of its nexthop object, and tells if that exists.
fn take_hops(nexthops: &BTreeMap<u32, Nexthop>, route: &mut Route) -> bool {
    let Some(hops) = route.nexthop.and_then(|id| resolve(nexthops, id)) else { return false };
    route.kind = if hops.is_empty() { RTN_BLACKHOLE } else { route.declared_kind };
    route.hops = hops;
    true
}
