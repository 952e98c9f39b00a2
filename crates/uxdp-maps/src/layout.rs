//! Where everything lies in a map's memory. Compiled lookups are built from these numbers.
//!
//! A map is one block: a [`Header`] page, then the parts that [`Layout`] locates by offset.

use std::mem::offset_of;
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64};

use crate::pool::{FreeList, PoolState};
use crate::{MapDef, MapKind, Storage, flags, hash::Seeds, possible_cpus};

/// The first bytes of every map.
pub const MAGIC: [u8; 8] = *b"uxdp-map";
/// The version of everything in this module. It changes whenever a byte changes its meaning.
///
/// All that a lookup reads lies where it did in version 1, but for a trie's root. So code that was compiled
/// for version 1 runs on a map that [keeps its widest root](crate::Map::keep_widest_roots).
pub const VERSION: u32 = 2;
/// Where an array's values, a table's buckets or a ring's bytes start.
pub const DATA: u64 = 4096;

/// Slots in a [`Bucket`].
pub const LANES: usize = 7;
/// Where an entry's key starts. Its value follows, aligned to 8 bytes.
pub const ENTRY_KEY: u64 = size_of::<EntryMeta>() as u64;
/// [`EntryMeta::used`] after a lookup.
pub const REFERENCED: u8 = 0xff;

/// The values of [`EntryMeta::standing`]. Only an LRU protects entries.
pub(crate) const FREE: u8 = 0;
pub(crate) const ON_PROBATION: u8 = 1;
pub(crate) const PROTECTED: u8 = 2;
/// How many [`CpuState`]s an LRU has. Further CPUs share them.
pub(crate) const CPU_STATES: u32 = 64;

/// The stored size of a slot: up to 8 bytes that a program may read, then [`SLOT_TARGET`].
pub const SLOT_SIZE: u64 = 16;
/// Where a slot has the address of its inner map or program. Zero means an empty slot.
pub const SLOT_TARGET: u64 = 8;

/// A trie cell that holds the index of a node of [`NODE_CELLS`] cells.
pub const CELL_NODE: u32 = 1 << 31;
/// A trie cell that holds the only longer prefix below it, which a lookup must still compare.
pub const CELL_TAIL: u32 = 1 << 30;
/// The index in a trie cell. Zero means no match.
pub const CELL_INDEX: u32 = CELL_TAIL - 1;
/// Key bits that one node decides.
pub const NODE_BITS: u32 = 4;
/// Cells in a node: one cache line.
pub const NODE_CELLS: usize = 1 << NODE_BITS;

/// The key bits that a trie's root can decide, each with the number of prefixes up to which it is wide enough.
pub(crate) const ROOTS: [(u32, u32); 3] = [(8, 16), (16, 65_536), (24, u32::MAX)];
/// Where [`Header::root`] has the root's offset. Below that is the number of key bits that it decides.
pub const ROOT_SHIFT: u32 = 8;

/// The bytes that a perf event array buffers for its reader.
pub const PERF_RING_SIZE: u64 = 4 << 20;

/// Half a cache line of a hash table, compared as one vector.
///
/// A slot is zero (empty), an entry's index (claimed by a writer, unseen by readers), or an index
/// under a tag of hash bits, which is never zero (live).
#[repr(C, align(32))]
pub struct Bucket {
    /// The slots.
    pub slots: [AtomicU32; LANES],
    /// How many entries passed this bucket to settle in a later one.
    pub overflow: AtomicU32,
}

/// What precedes the key in a table's entry.
#[repr(C)]
pub struct EntryMeta {
    /// The home bucket of a live entry, or the next entry in a free list.
    pub(crate) link: AtomicU32,
    /// Changes on reuse, for readers whom no epoch protects.
    pub(crate) version: AtomicU16,
    /// [`FREE`], [`ON_PROBATION`] or [`PROTECTED`].
    pub(crate) standing: AtomicU8,
    /// [`REFERENCED`], or the tick at which an LRU entry was last known to be used.
    pub used: AtomicU8,
}

/// A map's geometry, a function of its definition and the number of CPUs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Layout {
    /// The number of buckets, less one.
    pub bucket_mask: u32,
    /// The bits of a slot that index an entry.
    pub index_mask: u32,
    /// Where entry 0, which is never used, starts.
    pub entries: u64,
    /// Bytes from one entry, or array element, to the next.
    pub stride: u64,
    /// Where the value lies in an entry.
    pub value: u64,
    /// Where CPU 0's values start. Each CPU has an area of its own, so none share a cache line.
    pub cpu_areas: u64,
    /// Bytes from one CPU's area to the next.
    pub cpu_area_size: u64,
    /// Bytes from one value in an area to the next.
    pub cpu_value_stride: u64,
    /// Where the cells of a trie's widest root start.
    pub root: u64,
    /// Where a trie's nodes start.
    pub nodes: u64,
    /// Where an entry of a trie has the cell that applies when its own prefix does not match.
    pub fallback: u64,
    /// Key bits that a trie's widest root decides.
    pub root_bits: u32,
    /// Per-CPU areas: the number of possible CPUs, or one.
    pub cpus: u32,
    /// Entries, with the spare ones.
    pub(crate) capacity: u32,
    pub(crate) node_capacity: u32,
    pub(crate) node_links: u64,
    /// The bytes of a ring, or the bits of a bloom filter.
    pub(crate) span: u64,
    /// The size of the whole map.
    pub size: u64,
}

/// How full a table is, which tells a lookup how much work to expect.
#[derive(Clone, Copy)]
#[repr(u32)]
pub enum Fill {
    /// Many programs consult tables that are never filled.
    Empty,
    /// Nearly every entry has a bucket to itself, and so is in its first slot.
    Sparse,
    /// More than one entry for every three buckets.
    Dense,
}

/// The first page of a map.
#[repr(C)]
pub struct Header {
    pub(crate) magic: [u8; 8],
    pub(crate) version: u32,
    pub(crate) id: u32,
    /// The definition.
    pub def: MapDef,
    /// The hash function's secret.
    pub seeds: Seeds,
    /// The geometry.
    pub layout: Layout,
    /// What a pinned map's owner keeps in it, beyond what the definition says.
    pub(crate) purpose: u32,
    /// The CRC-32 of the bytes from `def` to here.
    pub(crate) checksum: u32,
    /// The greatest [`Fill`] that a table has reached.
    pub fill: AtomicU32,
    /// How many partitions a table has.
    pub(crate) partitions: AtomicU32,
    /// The root that a trie uses now. See [`ROOT_SHIFT`].
    pub root: AtomicU64,
    pub(crate) state: State,
}

/// What writers change, kept off the cache lines that every lookup reads.
#[repr(C, align(128))]
pub(crate) struct State {
    _unused_since_version_1: [AtomicU32; 13],
    pub frozen: AtomicU32,
    pub lock: AtomicU32,
    pub consumers: AtomicU32,
    _also_unused: [AtomicU64; 5],
    pub produced: AtomicU64,
    pub lost: AtomicU64,
    /// One bit for each prefix length that a trie has ever held.
    pub lengths: [AtomicU64; 33],
    /// The prefix that a trie's writer is changing, so that the next can finish the job.
    pub pending: [AtomicU8; 260],
    pub consumed: AtomicU64,
    /// Changes that other processes have begun and not ended.
    pub remote_writes: AtomicU32,
    /// Zero unless the map is pinned. See `pinned.rs`.
    pub seal: AtomicU64,
    // What follows the seal is rebuilt from the buckets whenever a pinned map is opened.
    pub nodes: PoolState,
    pub partition: PartitionState,
}

/// The books of a range of a table's entries.
#[repr(C, align(64))]
pub(crate) struct PartitionState {
    pub pool: PoolState,
    /// The live entries, those on their way in, and the places in the CPUs' caches.
    pub places_taken: AtomicU32,
    pub clock: Clock,
}

/// What an LRU's evictions change, once for each batch.
#[repr(C, align(64))]
pub(crate) struct Clock {
    pub hand: AtomicU32,
    pub insertions: AtomicU32,
    pub protected: AtomicU32,
}

/// What an LRU keeps for one CPU.
#[repr(C, align(128))]
pub(crate) struct CpuState {
    /// Used only with `BPF_F_NO_COMMON_LRU`.
    pub partition: PartitionState,
    /// The entries that this CPU has evicted.
    pub freed: FreeList,
    /// How many keys it may insert before it must evict again.
    pub places: AtomicU32,
}

const _: () = assert!(size_of::<Header>() as u64 <= DATA);
// Stored code has the first offset inlined, and a pinned file of any version has its seal at the second.
const _: () = assert!(offset_of!(Header, fill) == 256 && offset_of!(Header, state.seal) == 1048);

impl Layout {
    /// The geometry of a valid definition.
    pub fn of(def: &MapDef) -> Self {
        let mut layout = Self::of_version_1(def);
        if def.kind.is_lru() {
            layout.add(u64::from(CPU_STATES) * size_of::<CpuState>() as u64);
        } else if def.kind.storage() == Storage::Trie {
            // Each narrower root needs two more levels of nodes, for as many prefixes as it serves.
            let widest = layout.root_bits;
            let narrower = ROOTS.into_iter().filter(|(bits, _)| *bits < widest);
            let more: u32 = narrower.clone().map(|(_, prefixes)| 2 * (prefixes + 1)).sum();
            layout.add_nodes(u64::from(layout.node_capacity + more + 2 * layout.node_reserve(def)));
            narrower.rev().for_each(|(bits, _)| _ = layout.add(4 << bits));
        }
        layout
    }

    /// Version 2 has more nodes, and adds its other parts at the end.
    pub(crate) fn of_version_1(def: &MapDef) -> Self {
        let cpus = if def.kind.is_per_cpu() { possible_cpus() } else { 1 };
        let mut layout = Self { cpus, size: DATA, ..Self::default() };
        let entries = u64::from(def.max_entries);
        let value =
            if def.kind.is_fd_map() { SLOT_SIZE } else { u64::from(def.value_size).next_multiple_of(8) };
        match def.kind.storage() {
            Storage::Array => {
                let packs = def.value_size <= 4 && value == 8 && def.flags & flags::MMAPABLE == 0;
                layout.stride = if packs { 4 } else { value };
                layout.add_planes(layout.stride, entries);
            }
            Storage::Table if def.kind.is_per_cpu() => {
                layout.add_table(def, 0);
                layout.add_planes(value, layout.capacity.into());
            }
            Storage::Table => layout.add_table(def, value),
            Storage::Trie => layout.add_trie(def, value),
            Storage::Queue => {
                layout.stride = value;
                layout.add((entries + 1) * value);
            }
            Storage::Ring => {
                layout.span = if def.kind == MapKind::RingBuf { entries } else { PERF_RING_SIZE };
                // A record that wraps runs on past the end instead.
                layout.add(2 * layout.span);
            }
            Storage::Bloom => {
                layout.span = bloom_bits(def);
                layout.add(layout.span / 8);
            }
        }
        layout
    }

    fn add(&mut self, bytes: u64) -> u64 {
        let start = self.size;
        self.size = start.saturating_add(bytes).min(1 << 62).next_multiple_of(DATA);
        start
    }

    fn add_planes(&mut self, stride: u64, count: u64) {
        self.cpu_value_stride = stride;
        self.cpu_area_size = (stride * count).next_multiple_of(128);
        self.cpu_areas = self.add(self.cpu_area_size.saturating_mul(self.cpus.into()));
    }

    fn add_table(&mut self, def: &MapDef, value: u64) {
        // At most four entries to a bucket, at which one bucket in twenty overflows.
        let buckets = def.max_entries.div_ceil(4).max(2).next_power_of_two();
        self.bucket_mask = buckets - 1;
        self.add(u64::from(buckets) * size_of::<Bucket>() as u64);

        self.value = ENTRY_KEY + u64::from(def.key_size).next_multiple_of(8);
        let size = self.value + value;
        // One word of padding is worth keeping entries inside cache lines. More would outgrow the kernel's.
        self.stride = if matches!(size, 24 | 56) { size + 8 } else { size };
        // Spare entries hold what was removed until no worker can see it.
        let spare = ((16 << 20) / self.stride).clamp(16, 8192) as u32;
        self.capacity = 1 + def.max_entries + def.max_entries / 16 + spare;
        self.index_mask = self.capacity.next_power_of_two().max(1 << 16) - 1;
        self.entries = self.add(u64::from(self.capacity) * self.stride);
    }

    fn add_trie(&mut self, def: &MapDef, value: u64) {
        // After the value: the fallback cell, then the key's bytes as they were given.
        self.add_table(def, value + u64::from(def.key_size).next_multiple_of(8));
        self.fallback = self.value + value;
        let key_bits = (def.key_size - 4) * 8;
        self.root_bits = key_bits.min(match def.max_entries {
            ..=256 => 8,
            65_537.. if key_bits <= 32 => 24,
            _ => 16,
        });
        self.root = self.add(4 << self.root_bits);
        let levels = u64::from((key_bits - self.root_bits) / NODE_BITS);
        self.nodes = self.size;
        self.add_nodes(levels * (u64::from(def.max_entries) + 256) + 1);
    }

    fn add_nodes(&mut self, count: u64) {
        (self.size, self.node_capacity) = (self.nodes, count.min(1 << 28) as u32);
        self.add(u64::from(self.node_capacity) * 4 * NODE_CELLS as u64);
        self.node_links = self.add(u64::from(self.node_capacity) * 4);
    }

    /// The nodes that a trie keeps for when a stalled reader holds up the reuse of all others.
    pub(crate) fn node_reserve(&self, def: &MapDef) -> u32 {
        (((def.key_size - 4) * 8 - 8) / NODE_BITS * 256).min(8192)
    }

    /// Where an LRU's [`CpuState`]s start.
    #[inline]
    pub(crate) fn cpu_states(&self) -> u64 {
        self.size - u64::from(CPU_STATES) * size_of::<CpuState>() as u64
    }

    /// Whether a trie is so small that it never changes its root.
    pub fn has_one_root(&self) -> bool {
        self.root_bits == ROOTS[0].0
    }

    /// Where the cells of the trie's root of this width start.
    pub(crate) fn root_of(&self, bits: u32) -> u64 {
        match bits {
            _ if bits == self.root_bits => self.root,
            8 => self.size - DATA,
            _ => self.size - DATA - (4 << bits),
        }
    }
}

const _: () = assert!((CPU_STATES as usize * size_of::<CpuState>()).is_multiple_of(DATA as usize));

pub(crate) fn bloom_hashes(def: &MapDef) -> u32 {
    if def.extra == 0 { 5 } else { def.extra }
}

/// A bloom filter's size: `entries * hashes / ln 2`, rounded up to a power of two.
fn bloom_bits(def: &MapDef) -> u64 {
    match def.max_entries.checked_mul(bloom_hashes(def)).and_then(|bits| (bits / 5).checked_mul(7)) {
        Some(bits) if bits <= 1 << 31 => u64::from(bits.max(64).next_power_of_two()),
        _ => 1 << 32,
    }
}
