//! A runner's answers to the usual lookup, which is then one walk of each table's trie.
//!
//! Where the rules select on nothing but devices, a device's lookups always search the same tables: that
//! is a [`Plan`]. Where a slot's routes select on nothing either and leave one hop, all its prefixes have
//! the same [`Way`]. Both hold until the mirror's generation changes.

use std::mem::offset_of;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use uxdp_maps::{Errno, MapDef, RawMap, Result};

use super::Network;
use super::lookup::{DIRECT, MARK, OUTPUT, Query, SKIP_NEIGHBOUR, TABLE_ID, Verdict, Way};
use super::table::{Slot, Table, prefix_map};
use super::view::View;

const PLANS: usize = 16;
const WAYS: usize = 1024;
/// The local table, the main one, and another.
pub(super) const PLAN_TABLES: usize = 3;

/// What a plan is for: the device and table, and then the flags and family. It is never zero.
type Context = [u64; 2];

/// Tables to search in turn, as far as the rules are the same for every flow.
#[derive(Default)]
struct Plan {
    context: Context,
    /// It tells the plans of one generation apart, and those of different ones.
    serial: u64,
    tables: [Option<Arc<Table>>; PLAN_TABLES],
    /// The verdict if none of them has a route, unless other rules may still apply.
    otherwise: Option<Verdict>,
}

#[derive(Clone, Copy, Default)]
struct KnownWay {
    slot: u64,
    plan: u64,
    way: Option<Way>,
}

/// One runner's view of the network, and what it has learnt from it.
#[derive(Default)]
#[repr(C)]
pub struct RouteCache {
    /// For the prefetch passes: the trie that the last plan of each family ends with, or zero.
    tries: [usize; 2],
    generation: u64,
    view: Option<Arc<View>>,
    plans_made: u64,
    /// A device and its MTU.
    last_mtu: Option<(u32, u32)>,
    plans: Vec<Plan>,
    ways: Vec<KnownWay>,
}

impl RouteCache {
    /// Where compiled code finds the address of IPv4's trie, and after it IPv6's.
    pub const TRIES: usize = offset_of!(Self, tries);
    /// Where `struct bpf_fib_lookup` has the address that the tries are asked for.
    pub const DESTINATION: u32 = offset_of!(Query, destination) as u32;

    /// The shape of a family's tries, but for their capacity.
    pub fn trie(v6: bool) -> MapDef {
        prefix_map(v6)
    }

    /// The newest view. Its routes may be read only while the thread is pinned.
    #[inline]
    pub(super) fn view(&mut self, network: &Network) -> &View {
        let generation = network.published.generation.load(Acquire);
        if generation != self.generation {
            self.forget(generation);
        }
        self.view.get_or_insert_with(|| network.published.view.load_full())
    }

    #[cold]
    fn forget(&mut self, generation: u64) {
        (self.generation, self.view, self.tries, self.last_mtu) = (generation, None, [0; 2], None);
        self.plans.clear();
    }

    /// How many prefixes the table has that the last lookup of a family ended with.
    pub(crate) fn prefixes(&self, v6: bool) -> u32 {
        let trie = Some(self.tries[usize::from(v6)]).filter(|address| *address != 0);
        // SAFETY: the view that `self` holds keeps the trie mapped.
        trie.map_or(0, |address| unsafe { RawMap::from_address(address) }.entries())
    }

    /// The MTU of a device.
    #[inline]
    pub(crate) fn mtu(&mut self, network: &Network, device: u32) -> Option<u32> {
        let is_current = network.published.generation.load(Relaxed) == self.generation;
        if !is_current || self.last_mtu.is_none_or(|(known, _)| known != device) {
            self.last_mtu = self.view(network).links.get(&device).map(|link| (device, link.mtu));
        }
        self.last_mtu.map(|(_, mtu)| mtu)
    }

    /// `bpf_fib_lookup`.
    ///
    /// # Safety
    /// The thread must be pinned.
    #[inline]
    pub(crate) unsafe fn lookup(
        &mut self,
        network: &Network,
        query: &mut Query,
        flags: u32,
    ) -> Result<Verdict> {
        self.view(network);
        // SAFETY: the caller is pinned, and the view has just been found to be the newest.
        unsafe {
            match self.usual_lookup(query, flags) {
                Some(verdict) => Ok(verdict),
                None => self.view.as_ref().ok_or(Errno::NODEV)?.fib_lookup(query, flags),
            }
        }
    }

    /// It changes the query only if it has the answer.
    #[inline]
    unsafe fn usual_lookup(&mut self, query: &mut Query, flags: u32) -> Option<Verdict> {
        let v6 = query.is_v6().ok().filter(|v6| !v6 || !query.has_scoped_address())?;
        (flags & !(DIRECT | OUTPUT | SKIP_NEIGHBOUR | TABLE_ID | MARK) == 0).then_some(())?;
        let table = if flags & TABLE_ID == 0 { 0 } else { query.table_or_vlan };
        let context = [
            u64::from(query.device) | u64::from(table) << 32,
            u64::from(flags) << 2 | u64::from(v6) << 1 | 1,
        ];
        let place = ((query.device ^ table) as usize * 2 + usize::from(v6)) % PLANS;
        if self.plans.get(place).is_none_or(|plan| plan.context != context) {
            self.make_plan(place, context, query, flags);
        }
        let plan = &self.plans[place];
        let mut tables = plan.tables.iter().map_while(Option::as_ref);
        let found =
            tables.find_map(|table| Some(table.longest(&query.destination)).filter(|slot| *slot != 0));
        // The kernel clears the table's number once it has searched.
        let clears_table = flags & (DIRECT | TABLE_ID) == DIRECT | TABLE_ID;
        let Some(slot) = found else { return plan.otherwise.filter(|_| !clears_table) };

        let mixed = (slot ^ plan.serial << 4).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let (known, view) = (&mut self.ways[(mixed >> 40) as usize % WAYS], self.view.as_ref()?);
        if (known.slot, known.plan) != (slot, plan.serial) {
            // SAFETY: a table holds the addresses of slots, which the caller's pin keeps.
            let routes = unsafe { &*(slot as *const Slot) }.routes();
            *known = KnownWay { slot, plan: plan.serial, way: view.only_way(routes, query, flags) };
        }
        let way = known.way.as_ref()?;
        if clears_table {
            query.table_or_vlan = 0;
        }
        Some(view.answer(way, v6, query, flags))
    }

    #[cold]
    fn make_plan(&mut self, place: usize, context: Context, query: &Query, flags: u32) {
        self.plans.resize_with(PLANS, Plan::default);
        self.ways.resize(WAYS, KnownWay::default());
        let (tables, otherwise) = self.view.as_ref().map(|view| view.plan(query, flags)).unwrap_or_default();
        // The view keeps the trie mapped.
        if let Some(last) = tables.iter().flatten().last() {
            self.tries[usize::from(query.is_v6() == Ok(true))] = last.prefixes.raw().address();
        }
        self.plans_made += 1;
        self.plans[place] = Plan { context, serial: self.plans_made, tables, otherwise };
    }
}
