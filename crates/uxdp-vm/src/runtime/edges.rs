//! The edge profile, in which instrumented code counts the paths that packets take.
//!
//! Each instruction has a probe for each [`Edge`]. A path is the probes that one packet passed, in
//! the order of their first passing, so a loop adds the same to it however often it goes round.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use uxdp_maps::lock;

use crate::code::symbol;
use crate::{Code, Env};

/// The most paths that one runner tells apart.
pub const MAX_PATHS: usize = 4096;

/// What happened at an instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Edge {
    /// A branch was not taken, a lookup missed, or a tail call failed.
    No,
    /// A branch was taken, or a lookup hit.
    Yes,
    /// The function that starts here was called.
    Entered,
}

impl Edge {
    /// In the order of an instruction's probes.
    pub const ALL: [Self; 3] = [Self::No, Self::Yes, Self::Entered];
}

/// What runners have counted.
#[derive(Default)]
pub struct Totals {
    /// How often each probe was passed.
    pub probes: Vec<u64>,
    /// The packets of each path. Its last number is the program's result.
    pub paths: HashMap<Box<[u32]>, u64>,
    /// The packets on further paths.
    pub unlisted: u64,
}

/// Instrumented variants of some programs' code, which run in its place.
#[derive(Default)]
pub struct Instrumented {
    /// Each original, and its variant.
    code: Vec<[Arc<Code>; 2]>,
    /// From each original function's address to its variant's.
    variants: HashMap<usize, usize, foldhash::fast::RandomState>,
    probes: usize,
    totals: Mutex<Totals>,
}

impl Instrumented {
    /// Makes room for a program's probes, and returns the number of its first.
    pub(crate) fn reserve(&mut self, instructions: usize) -> usize {
        let first = self.probes;
        self.probes += Edge::ALL.len() * instructions;
        first
    }

    /// Has `code` run in place of `original`.
    ///
    /// # Safety
    /// `code` must be the same program in the same form, with probes that were reserved here.
    pub(crate) unsafe fn add(&mut self, original: Arc<Code>, code: Arc<Code>) {
        let is_function =
            |name: &str| [symbol::BURST, symbol::ENTRY].contains(&name) || name.starts_with(symbol::FUNCTION);
        let pair =
            |(name, own): (&str, usize)| Some((original.symbol(name).filter(|_| is_function(name))?, own));
        self.variants.extend(code.symbols().filter_map(pair));
        self.code.push([original, code]);
    }

    /// The counts of the edge profiles that have been dropped.
    pub fn take_totals(&self) -> Totals {
        let mut totals = std::mem::take(&mut *lock(&self.totals));
        totals.probes.resize(self.probes, 0);
        totals
    }
}

/// One probe's count.
#[derive(Clone, Copy, bytemuck::Zeroable)]
#[repr(C)]
pub struct Probe {
    /// How often it was passed.
    pub count: u64,
    /// The [`EdgeProfile::packet`] that passed it last.
    pub packet: u64,
}

/// One runner's counts. While its [`Env`] has one, it runs the instrumented code.
#[repr(C)]
pub struct EdgeProfile {
    /// The first probe.
    pub probes: *mut Probe,
    /// Where the number of the path's next probe goes.
    pub next: *mut u32,
    /// The present packet's number, from 1.
    pub packet: u64,
    all_probes: Vec<Probe>,
    /// It has room for every probe, and one more number.
    path: Vec<u32>,
    paths: HashMap<Box<[u32]>, u64, foldhash::fast::RandomState>,
    unlisted: u64,
    instrumented: Arc<Instrumented>,
}

// SAFETY: the pointers lead into its own vectors.
unsafe impl Send for EdgeProfile {}

impl EdgeProfile {
    /// With nothing counted.
    pub fn new(instrumented: Arc<Instrumented>) -> Self {
        let (mut all_probes, mut path) =
            (bytemuck::zeroed_vec(instrumented.probes), vec![0; instrumented.probes + 1]);
        let (probes, next, paths) = (all_probes.as_mut_ptr(), path.as_mut_ptr(), HashMap::default());
        Self { probes, next, packet: 1, all_probes, path, paths, unlisted: 0, instrumented }
    }

    /// The function that runs in place of the one at `address`, which may be that itself.
    pub fn variant(&self, address: usize) -> usize {
        self.instrumented.variants.get(&address).copied().unwrap_or(address)
    }

    /// The reverse of [`Self::variant`], for an address that outlives the instrumented code.
    pub(crate) fn original(&self, address: usize) -> Option<usize> {
        let Instrumented { code, variants, .. } = &*self.instrumented;
        if !code.iter().any(|[_, variant]| variant.range().contains(&address)) {
            return Some(address);
        }
        variants.iter().find_map(|(original, own)| (*own == address).then_some(*original))
    }

    /// Forgets the path so far.
    pub(crate) fn restart(&mut self) {
        (self.next, self.packet) = (self.path.as_mut_ptr(), self.packet + 1);
    }

    fn end_path(&mut self, result: u32) {
        let len = (self.next.addr() - self.path.as_ptr().addr()) / size_of::<u32>();
        self.path[len] = result;
        let (path, has_room) = (&self.path[..=len], self.paths.len() < MAX_PATHS);
        match self.paths.get_mut(path) {
            Some(packets) => *packets += 1,
            None if has_room => _ = self.paths.insert(path.into(), 1),
            None => self.unlisted += 1,
        }
        self.restart();
    }
}

impl Drop for EdgeProfile {
    fn drop(&mut self) {
        let totals = &mut *lock(&self.instrumented.totals);
        totals.probes.resize(self.all_probes.len(), 0);
        totals.probes.iter_mut().zip(&self.all_probes).for_each(|(total, probe)| *total += probe.count);
        self.paths.drain().for_each(|(path, packets)| *totals.paths.entry(path).or_default() += packets);
        totals.unlisted += self.unlisted;
    }
}

pub(crate) extern "C" fn end_path(env: &mut Env, result: u64) {
    env.edges.iter_mut().for_each(|profile| profile.end_path(result as u32));
}

pub(crate) extern "C" fn variant(env: &Env, address: usize) -> usize {
    env.edges.as_ref().map_or(address, |profile| profile.variant(address))
}
