//! The writer's side of the routing tables: which prefixes share which slot, and where a route goes among its prefix's.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicPtr, Ordering::*};

use foldhash::HashMap;

use super::messages::Edit;
use super::table::{Slot, Table};
use super::view::{Address, Hop, Route, TableId};

/// How many prefixes are checked between two looks at netlink, when some have lost their routes.
const PURGE_STEP: usize = 1024;

struct Shared {
    slot: Arc<Slot>,
    routes: Arc<Vec<Route>>,
    prefixes: u32,
}

#[derive(Default)]
pub struct RouteStore {
    pub tables: Arc<BTreeMap<TableId, Arc<Table>>>,
    /// By the slot's address.
    slots: HashMap<u64, Shared>,
    by_routes: HashMap<Arc<Vec<Route>>, u64>,
    /// What lookups may still be reading.
    pub garbage: Vec<Arc<dyn Send + Sync>>,
    /// The tables that may have prefixes without routes, each with how far the search for them has come.
    to_purge: BTreeMap<TableId, u64>,
}

impl RouteStore {
    pub fn edit(&mut self, destination: Address, route: Route, edit: Edit) -> io::Result<()> {
        let (id, len) = ((route.v6, route.table), route.len);
        let old = self.slot_of(id, destination, len);
        let mut routes = self.slots.get(&old).map_or_else(Vec::new, |shared| shared.routes.to_vec());
        if route.v6 {
            edit_ipv6(&mut routes, route, edit);
        } else {
            edit_ipv4(&mut routes, route, edit);
        }
        self.assign(id, destination, len, old, routes)
    }

    fn slot_of(&self, id: TableId, destination: Address, len: u32) -> u64 {
        let place = self.tables.get(&id).and_then(|table| table.place(destination, len));
        place.map_or(0, |word| word.load(Relaxed))
    }

    fn assign(&mut self, id: TableId, to: Address, len: u32, old: u64, routes: Vec<Route>) -> io::Result<()> {
        let new = if routes.is_empty() { 0 } else { self.acquire(len, routes) };
        let replacement = match self.tables.get(&id) {
            _ if new == old => None,
            Some(table) => table.set(to, len, new)?,
            None => Table::new(id.0).and_then(|table| table.set(to, len, new).map(|_| Some(table)))?,
        };
        if let Some(table) = replacement {
            Arc::make_mut(&mut self.tables).insert(id, Arc::new(table));
            self.to_purge.entry(id).and_modify(|position| *position = 0);
        }
        self.release(old);
        Ok(())
    }

    /// The slot with these routes, for one more prefix.
    fn acquire(&mut self, len: u32, routes: Vec<Route>) -> u64 {
        if let Some(address) = self.by_routes.get(&routes) {
            self.slots.entry(*address).and_modify(|shared| shared.prefixes += 1);
            return *address;
        }
        let routes = Arc::new(routes);
        let slot = Arc::new(Slot { len, routes: AtomicPtr::new(Arc::as_ptr(&routes).cast_mut()) });
        let address = Arc::as_ptr(&slot) as u64;
        self.by_routes.insert(routes.clone(), address);
        self.slots.insert(address, Shared { slot, routes, prefixes: 1 });
        address
    }

    fn release(&mut self, address: u64) {
        let Some(shared) = self.slots.get_mut(&address) else { return };
        shared.prefixes -= 1;
        if shared.prefixes == 0
            && let Some(Shared { slot, routes, .. }) = self.slots.remove(&address)
        {
            if self.by_routes.get(&routes) == Some(&address) {
                self.by_routes.remove(&routes);
            }
            self.garbage.extend([slot as Arc<dyn Send + Sync>, routes]);
        }
    }

    /// Changes each route that `is_affected`, and removes those for which `change` returns false. That is how the
    /// kernel's silent changes are followed. It takes time for each slot, not for each prefix.
    pub fn revise(&mut self, is_affected: impl Fn(&Route) -> bool, change: impl Fn(&mut Route) -> bool) {
        for (address, shared) in
            self.slots.iter_mut().filter(|(_, shared)| shared.routes.iter().any(&is_affected))
        {
            let mut routes = shared.routes.to_vec();
            routes.retain_mut(|route| !is_affected(route) || change(route));
            let old = std::mem::replace(&mut shared.routes, Arc::new(routes));
            shared.slot.routes.store(Arc::as_ptr(&shared.routes).cast_mut(), Release);
            if self.by_routes.get(&old) == Some(address) {
                self.by_routes.remove(&old);
            }
            if shared.routes.is_empty() {
                self.to_purge.insert((old[0].v6, old[0].table), 0);
            } else {
                self.by_routes.entry(shared.routes.clone()).or_insert(*address);
            }
            self.garbage.push(old);
        }
    }

    /// Removes a few of the prefixes that have lost all their routes, and tells if there may be more.
    pub fn purge_some(&mut self) -> io::Result<bool> {
        let Some((id, position)) = self.to_purge.pop_first() else { return Ok(false) };
        let mut unrouted = Vec::new();
        let next = self.tables[&id].prefixes.scan(position, PURGE_STEP, 0, |key, value| {
            let (len, slot) = (bytemuck::pod_read_unaligned(&key[..4]), bytemuck::pod_read_unaligned(value));
            if self.slots[&slot].routes.is_empty() {
                unrouted.push((Address::new(&key[4..]), len, slot));
            }
        });
        self.to_purge.extend(next.map(|next| (id, next)));
        for (destination, len, slot) in unrouted {
            self.assign(id, destination, len, slot, Vec::new())?;
        }
        Ok(true)
    }
}

fn is_same_hop(one: &Hop, other: &Hop) -> bool {
    (one.device, one.gateway, one.tunnel) == (other.device, other.gateway, other.tunnel)
}

/// Where the routes of `route`'s rank are, among some that are sorted by it.
fn of_equal_rank<R: Ord>(routes: &[Route], route: &Route, rank: impl Fn(&Route) -> R) -> Range<usize> {
    let own = rank(route);
    routes.partition_point(|known| rank(known) < own)..routes.partition_point(|known| rank(known) <= own)
}

/// IPv4 keeps a prefix's routes by falling TOS and then by rising metric. A multipath route comes and goes whole.
fn edit_ipv4(routes: &mut Vec<Route>, route: Route, edit: Edit) {
    let rank = |route: &Route| (std::cmp::Reverse(route.tos), route.metric);
    let Range { start: first, end } = of_equal_rank(routes, &route, rank);
    let identity = |route: &Route| {
        (route.declared_kind, route.scope, route.preferred_source, route.details, route.nexthop)
    };
    let has_same_hops = |known: &Route| {
        let mut pairs = known.hops.iter().zip(&route.hops);
        known.hops.len() == route.hops.len() && pairs.all(|(a, b)| is_same_hop(a, b) && a.weight == b.weight)
    };
    let is_same = |known: &Route| {
        identity(known) == identity(&route) && (route.nexthop.is_some() || has_same_hops(known))
    };
    match (edit, (first..end).find(|at| is_same(&routes[*at]))) {
        (Edit::Delete, Some(same)) => _ = routes.remove(same),
        (Edit::Delete, None) => {}
        // A dump has already shown it.
        (_, Some(same)) => routes[same] = route,
        (Edit::Replace, None) if first < end => routes[first] = route,
        (Edit::Append, None) => routes.insert(end, route),
        (_, None) => routes.insert(first, route),
    }
}

/// IPv6 keeps them by source and metric. Each hop of a multipath route may be deleted alone, and the
/// message for a new one lists them all.
fn edit_ipv6(routes: &mut Vec<Route>, route: Route, edit: Edit) {
    let rank = |route: &Route| (std::cmp::Reverse(route.source.len), route.source.address, route.metric);
    let Range { start: first, end } = of_equal_rank(routes, &route, rank);
    let is_listed = |hop: &Hop| route.hops.iter().any(|listed| is_same_hop(hop, listed));
    let overlaps = |known: &Route| {
        known.nexthop == route.nexthop && (route.nexthop.is_some() || known.hops.iter().any(is_listed))
    };
    let can_be_multipath = |route: &Route| {
        !route.is_from_advertisement
            && route.nexthop.is_none()
            && route.hops.iter().any(|hop| hop.gateway.is_some())
    };
    let find = |test: &dyn Fn(&Route) -> bool| (first..end).find(|at| test(&routes[*at]));
    match (edit, find(&overlaps)) {
        (Edit::Delete, Some(at)) => {
            routes[at].hops.retain(|hop| route.nexthop.is_none() && !is_listed(hop));
            if routes[at].hops.is_empty() {
                routes.remove(at);
            }
        }
        (Edit::Delete, None) => {}
        (_, Some(at)) => routes[at] = route,
        (Edit::Replace, None) if first < end => {
            let alike = find(&|known| can_be_multipath(known) == can_be_multipath(&route));
            routes[alike.unwrap_or(first)] = route;
        }
        (_, None) => routes.insert(end, route),
    }
}
