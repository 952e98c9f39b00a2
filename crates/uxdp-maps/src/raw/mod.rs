//! A map as a running program holds it: the address of its header.

pub(crate) mod array;
pub(crate) mod bloom;
mod bucket;
mod lru;
mod partition;
pub(crate) mod queue;
mod ring;
pub(crate) mod table;
pub(crate) mod trie;
pub(crate) mod value;

pub use ring::{Record, Ring};
pub use value::copy_words;

use std::any::Any;
use std::marker::PhantomData;
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Acquire};

use crate::layout::{Header, Layout, SLOT_SIZE, SLOT_TARGET, State};
use crate::lock::Caller;
use crate::raw::table::Table;
use crate::raw::trie::Trie;
use crate::raw::value::Value;
use crate::{Collector, Errno, MapDef, MapKind, Result, Storage};

/// What a slot refers to, kept alive for as long as a program could reach it.
pub type Target = Arc<dyn Any + Send + Sync>;

/// Where an entry sends frames. A slot points to it, so both fields change at once.
pub struct Destination {
    /// The interface's index, the CPU's queue size or the socket.
    pub number: u32,
    /// What runs on the frames there.
    pub program: Option<Target>,
}

/// A borrowed map, with the operations of the `bpf_map_*` helpers.
///
/// Keys and values must have the map's sizes. Pointers that lookups return stay valid while the
/// map does, and keep their meaning until the end of the [`Participant`](crate::Participant)'s burst.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub struct RawMap<'a> {
    header: NonNull<Header>,
    memory: PhantomData<&'a ()>,
}

impl<'a> RawMap<'a> {
    /// # Safety
    /// `address` must be that of a map that stays mapped for `'a`.
    #[inline]
    pub unsafe fn from_address(address: usize) -> Self {
        // SAFETY: a map is never at address zero.
        Self { header: unsafe { NonNull::new_unchecked(address as *mut Header) }, memory: PhantomData }
    }

    /// What a program has in the register.
    pub fn address(self) -> usize {
        self.header.as_ptr() as usize
    }

    #[inline]
    pub(crate) fn header(self) -> &'a Header {
        // SAFETY: mapped for `'a`; after creation only its atomics change.
        unsafe { self.header.as_ref() }
    }

    /// The definition.
    #[inline]
    pub fn def(self) -> &'a MapDef {
        &self.header().def
    }

    /// The geometry.
    #[inline]
    pub fn layout(self) -> &'a Layout {
        &self.header().layout
    }

    #[inline]
    pub(crate) fn state(self) -> &'a State {
        &self.header().state
    }

    #[inline]
    pub(crate) fn at(self, offset: u64) -> *mut u8 {
        debug_assert!(offset <= self.layout().size);
        self.header.as_ptr().cast::<u8>().wrapping_add(offset as usize)
    }

    #[inline]
    pub(crate) fn stored_value_size(self) -> usize {
        if self.def().kind.is_fd_map() { SLOT_SIZE as usize } else { self.def().value_size as usize }
    }

    #[inline]
    fn find(self, key: &[u8]) -> Option<Value<'a>> {
        match self.def().kind.storage() {
            Storage::Array => array::value(self, array::index(key)),
            Storage::Table => Table(self).lookup(key),
            Storage::Trie => Trie(self).lookup(key),
            Storage::Queue | Storage::Ring | Storage::Bloom => None,
        }
    }

    /// `bpf_map_lookup_elem`: the value, the inner map's address, or null.
    #[inline]
    pub fn lookup(self, key: &[u8], cpu: u32) -> *mut u8 {
        let Some(value) = self.find(key) else { return null_mut() };
        let kind = self.def().kind;
        if !kind.is_fd_map() {
            return value.on(cpu);
        }
        match slot_target(value).load(Acquire) {
            0 => null_mut(),
            _ if kind.holds_destinations() => value.on(0),
            target => target as *mut u8,
        }
    }

    /// Like [`Self::lookup`], but it does not count as a use of an LRU entry.
    pub fn lookup_quietly(self, key: &[u8], cpu: u32) -> *mut u8 {
        if !self.def().kind.is_lru() {
            return self.lookup(key, cpu);
        }
        let table = Table(self);
        table.find(key, table.probe(key)).map_or(null_mut(), |found| table.value(found.index).on(cpu))
    }

    /// How many entries a hash map or trie holds, or else the capacity.
    pub fn entries(self) -> u32 {
        match self.def().kind.storage() {
            Storage::Table | Storage::Trie => Table(self).count(),
            _ => self.def().max_entries,
        }
    }

    /// In a trie whose keys have `N` bytes after their length: the value for a whole address, or null.
    #[inline]
    pub fn lookup_address<const N: usize>(self, address: [u8; N]) -> *mut u8 {
        assert!(self.def().kind == MapKind::LpmTrie && self.def().key_size as usize == 4 + N);
        Trie(self).lookup_address(address)
    }

    /// In a trie: the value of exactly this prefix, or null.
    pub fn lookup_exact(self, key: &[u8]) -> *mut u8 {
        assert!(self.def().kind == MapKind::LpmTrie);
        Trie(self).position(key).map_or(null_mut(), |found| Table(self).value(found.index).on(0))
    }

    fn destination_in(self, slot: Value<'a>) -> Option<&'a Destination> {
        let address = self.def().kind.holds_destinations().then(|| slot_target(slot).load(Acquire))?;
        // SAFETY: the slots of these maps point to destinations, which outlast the burst.
        unsafe { (address as *const Destination).as_ref() }
    }

    /// Where the entry at `key` sends frames.
    ///
    /// # Safety
    /// This process must own the map, and use the result only within the [`Participant`](crate::Participant)'s burst.
    #[inline]
    pub unsafe fn destination(self, key: u32) -> Option<&'a Destination> {
        self.destination_in(self.find(&key.to_ne_bytes())?)
    }

    /// Every destination.
    ///
    /// # Safety
    /// As for [`Self::destination`].
    pub unsafe fn destinations(self) -> impl Iterator<Item = &'a Destination> {
        let (table, mut position) = (Table(self), 0);
        let slots = std::iter::from_fn(move || {
            let (at, slot) = match self.def().kind.storage() {
                Storage::Table => {
                    table.next_live(position, Some).map(|(at, index)| (at, table.value(index)))?
                }
                _ => (position, array::value(self, position as u32)?),
            };
            position = at + 1;
            Some(slot)
        });
        slots.filter_map(move |slot| self.destination_in(slot))
    }

    /// `bpf_map_update_elem`.
    #[inline]
    pub fn update(self, key: &[u8], value: &[u8], flags: u64, cpu: u32, collector: &Collector) -> Result<()> {
        if self.def().kind.is_fd_map() {
            return Err(Errno::INVAL);
        }
        self.store(key, value, flags, Caller::Program { cpu }, collector)
    }

    #[inline]
    pub(crate) fn store(
        self,
        key: &[u8],
        value: &[u8],
        flags: u64,
        caller: Caller,
        collector: &Collector,
    ) -> Result<()> {
        match self.def().kind.storage() {
            Storage::Array => array::update(self, array::index(key), value, flags, caller),
            Storage::Table => Table(self).update(key, value, flags, caller, collector),
            Storage::Trie => Trie(self).update(key, value, flags, caller, collector),
            Storage::Queue | Storage::Ring | Storage::Bloom => Err(Errno::INVAL),
        }
    }

    /// `bpf_map_delete_elem`.
    pub fn delete(self, key: &[u8], collector: &Collector) -> Result<()> {
        if self.def().kind.is_fd_map() {
            return Err(Errno::INVAL);
        }
        self.remove(key, Caller::Program { cpu: 0 }, collector)
    }

    pub(crate) fn remove(self, key: &[u8], caller: Caller, collector: &Collector) -> Result<()> {
        match self.def().kind.storage() {
            Storage::Table => Table(self).delete(key),
            Storage::Trie => Trie(self).delete(key, caller, collector),
            _ => Err(Errno::INVAL),
        }
    }

    /// `bpf_map_push_elem`.
    pub fn push(self, value: &[u8], flags: u64) -> Result<()> {
        self.push_as(value, flags, Caller::Program { cpu: 0 })
    }

    pub(crate) fn push_as(self, value: &[u8], flags: u64, caller: Caller) -> Result<()> {
        match self.def().kind.storage() {
            Storage::Queue => queue::push(self, value, flags, caller),
            Storage::Bloom => bloom::add(self, value, flags),
            _ => Err(Errno::OPNOTSUPP),
        }
    }

    /// `bpf_map_pop_elem`.
    pub fn pop(self, value: &mut [u8]) -> Result<()> {
        match self.def().kind.storage() {
            Storage::Queue => queue::take(self, value, true, Caller::Program { cpu: 0 }),
            _ => Err(Errno::OPNOTSUPP),
        }
    }

    /// `bpf_map_peek_elem` on a queue or stack.
    pub fn peek(self, value: &mut [u8]) -> Result<()> {
        match self.def().kind.storage() {
            Storage::Queue => queue::take(self, value, false, Caller::Program { cpu: 0 }),
            _ => Err(Errno::OPNOTSUPP),
        }
    }

    /// `bpf_map_peek_elem` on a bloom filter.
    pub fn may_contain(self, value: &[u8]) -> Result<()> {
        if self.def().kind == MapKind::BloomFilter { bloom::test(self, value) } else { Err(Errno::OPNOTSUPP) }
    }

    /// The ring of a ring buffer or perf event array.
    pub fn ring(self) -> Option<Ring<'a>> {
        (self.def().kind.storage() == Storage::Ring).then_some(Ring(self))
    }

    /// For `bpf_for_each_map_elem`: the first element from `cursor` on, as its position, its key
    /// and its value. An array's key is null: it is the position.
    pub fn element_from(self, cursor: u64, cpu: u32) -> Option<(u64, *const u8, *mut u8)> {
        match self.def().kind {
            kind if kind.is_fd_map() => None,
            MapKind::Array | MapKind::PerCpuArray => {
                Some((cursor, std::ptr::null(), array::value(self, cursor.try_into().ok()?)?.on(cpu)))
            }
            kind if kind.storage() == Storage::Table => {
                let table = Table(self);
                let (position, index) = table.next_live(cursor, Some)?;
                Some((position, table.key(index), table.value(index).on(cpu)))
            }
            _ => None,
        }
    }

    /// The key of the element whose value starts at `value`: its address in a hash map, or its
    /// index in an array.
    pub fn key_of(self, value: *const u8) -> std::result::Result<*const u8, u32> {
        let layout = self.layout();
        match self.def().kind.storage() {
            Storage::Array => Err(((value as u64 - self.at(layout.cpu_areas) as u64) / layout.stride) as u32),
            _ => Ok(value.wrapping_sub((layout.value - crate::layout::ENTRY_KEY) as usize)),
        }
    }
}

pub(crate) fn slot_target(slot: Value<'_>) -> &AtomicU64 {
    // SAFETY: callers pass the values of maps with slots, which are aligned and this large.
    unsafe { AtomicU64::from_ptr(slot.on(0).add(SLOT_TARGET as usize).cast()) }
}
