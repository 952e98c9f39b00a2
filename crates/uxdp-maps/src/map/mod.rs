//! The control plane's handle: the element operations of `bpf(2)`, on copies.

pub(crate) mod pinned;
mod recovery;
mod slots;
mod tracking;
mod walk;

pub use pinned::Pinned;

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::*};
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use crate::hash::Seeds;
use crate::layout::{DATA, Header, Layout, MAGIC, SLOT_SIZE, VERSION};
use crate::lock::Caller;
use crate::raw::slot_target;
use crate::raw::table::Table;
use crate::raw::trie::Trie;
use crate::raw::value::{Value, copy_words};
use crate::raw::{array, bloom, queue};
use crate::region::Region;
use crate::{Collector, DefError, ENOTSUPP, Errno, MapDef, MapKind, RawMap, Record, Result, Storage, Target};
use crate::{flags, lock};

/// The most address space that one map may reserve.
const MAX_SIZE: u64 = 1 << 40;

/// Why a map could not be made or opened.
#[derive(Debug, thiserror::Error)]
pub enum CreateError {
    /// The kernel would refuse the definition.
    #[error(transparent)]
    Def(#[from] DefError),
    /// The memory does not start as a map does.
    #[error("it is not a uxdp map")]
    Foreign,
    /// Another release made it.
    #[error("it has format version {0}, and this uxdp knows versions up to {VERSION}")]
    Version(u32),
    /// Its per-CPU values are another machine's.
    #[error("it was made on a machine with {0} possible CPUs, and this one has {count}", count = crate::possible_cpus())]
    Cpus(u32),
    /// Its bytes were changed by something other than uxdp.
    #[error("it is damaged: {0}")]
    Damaged(&'static str),
    /// Its file is locked.
    #[error("another process still has it open")]
    Busy,
    /// The system refused.
    #[error("cannot reserve its memory: {0}")]
    Memory(#[from] io::Error),
}

/// An owned, cloneable map.
#[derive(Clone)]
pub struct Map(Arc<Shared>);

struct Shared {
    region: Region,
    /// The epoch collector of the process that owns the map.
    collector: CollectorRef,
    template: Option<MapDef>,
    targets: Mutex<HashMap<Box<[u8]>, Target>>,
    consumer: Mutex<()>,
    /// Whether code for layout 1 may look into its inner maps.
    keeps_widest_roots: AtomicBool,
}

/// The maps that frames can be redirected to, and those with timers.
static BY_ADDRESS: Mutex<BTreeMap<usize, Weak<Shared>>> = Mutex::new(BTreeMap::new());

impl Drop for Shared {
    fn drop(&mut self) {
        lock(&BY_ADDRESS).remove(&self.region.base().addr().get());
        if matches!(self.collector, CollectorRef::Local(_)) {
            crate::map::pinned::seal(&self.region);
        }
    }
}

pub(crate) fn next_id() -> u32 {
    static NEXT: AtomicU32 = AtomicU32::new(1);
    NEXT.fetch_add(1, Relaxed)
}

/// A control plane's write in progress. Other processes count theirs in `remote_writes`, so that a writer's death in the middle can be detected.
pub(crate) struct Write<'a>(&'a Map);

impl Drop for Write<'_> {
    fn drop(&mut self) {
        if !self.0.is_owner() {
            self.0.raw().state().remote_writes.fetch_sub(1, SeqCst);
        }
        self.0.collector().let_readers_catch_up();
    }
}

pub(crate) enum CollectorRef {
    Local(&'static Collector),
    Remote(Collector),
}

impl Map {
    /// A new map. `template` is the shape of the inner maps, for a map of maps.
    pub fn create(def: MapDef, template: Option<MapDef>) -> std::result::Result<Self, CreateError> {
        Self::create_in(def, template, 0, |size| Region::create("uxdp-map", size))
    }

    /// An empty map like this one, with the same secret, so that the same changes leave both in the same order.
    pub fn empty_copy(&self) -> std::result::Result<Self, CreateError> {
        let copy = Self::create(*self.def(), self.0.template)?;
        // SAFETY: nothing else has the new map yet.
        unsafe { (*copy.region().base().cast::<Header>().as_ptr()).seeds = self.raw().header().seeds };
        Ok(copy)
    }

    /// An array whose values are the memory of one in the kernel.
    ///
    /// # Safety
    /// `array` must be a kernel's map with this definition, which has `BPF_F_MMAPABLE`. With
    /// `BPF_F_RDONLY_PROG` the memory cannot be written, so no program may.
    pub unsafe fn over(def: MapDef, array: BorrowedFd<'_>) -> std::result::Result<Self, CreateError> {
        let writable = def.flags & flags::RDONLY_PROG == 0;
        let reserve = |size| Region::create("uxdp-map", size)?.overlay(DATA as usize, array, writable);
        let map = Self::create_in(def, None, 0, reserve)?;
        map.raw().state().frozen.store((!writable).into(), SeqCst);
        Ok(map)
    }

    pub(crate) fn create_in(
        def: MapDef,
        template: Option<MapDef>,
        purpose: u32,
        reserve: impl FnOnce(u64) -> io::Result<Region>,
    ) -> std::result::Result<Self, CreateError> {
        def.validate()?;
        match template {
            Some(inner)
                if def.kind.holds_maps() && !inner.kind.holds_maps() && inner.kind != MapKind::ProgArray =>
            {
                inner.validate()?
            }
            None if !def.kind.holds_maps() => {}
            _ => Err(DefError(
                "a map of maps needs an inner map's definition, and nests one level deep".into(),
            ))?,
        }
        let layout = Layout::of(&def);
        if layout.size > MAX_SIZE {
            Err(DefError(format!("{} bytes are more than the 1 TiB that a map may take", layout.size)))?;
        }
        let (region, seeds) = (reserve(layout.size)?, Seeds::random()?);
        let header = region.base().cast::<Header>();
        // SAFETY: the region is new, zeroed and larger than a header, whose state starts as zeros.
        unsafe {
            let (id, (fill, partitions, root), state) = (next_id(), Default::default(), std::mem::zeroed());
            header.write(Header {
                magic: MAGIC,
                version: VERSION,
                id,
                def,
                seeds,
                layout,
                purpose,
                checksum: 0,
                fill,
                partitions,
                root,
                state,
            });
            (*header.as_ptr()).checksum = crate::map::pinned::header_checksum(header.as_ptr().cast());
        }
        let map = Self::with(region, CollectorRef::Local(Collector::local()?), template);
        map.raw().header().partitions.store(Table(map.raw()).partitions_wanted(), Relaxed);
        if def.kind == MapKind::LpmTrie {
            Trie(map.raw()).start();
        }
        Ok(map)
    }

    /// Opens another process's map from [`Self::fd`] and [`Collector::fd`].
    ///
    /// # Safety
    /// Whoever else can write the memory must keep to this crate's protocols.
    pub unsafe fn open(map: OwnedFd, collector: OwnedFd) -> std::result::Result<Self, CreateError> {
        let region = crate::map::pinned::join(map)?;
        Ok(Self::with(region, CollectorRef::Remote(Collector::open(collector)?), None))
    }

    pub(crate) fn with(region: Region, collector: CollectorRef, template: Option<MapDef>) -> Self {
        let (targets, consumer, keeps_widest_roots) = Default::default();
        let map =
            Self(Arc::new(Shared { region, collector, template, targets, consumer, keeps_widest_roots }));
        if (map.def().kind.holds_destinations() || map.def().timer_offset != MapDef::ABSENT) && map.is_owner()
        {
            lock(&BY_ADDRESS).insert(map.raw().address(), Arc::downgrade(&map.0));
        }
        map
    }

    /// The `DEVMAP`, `CPUMAP`, `XSKMAP` or map with timers at an address, if it still exists.
    pub fn at(address: usize) -> Option<Self> {
        lock(&BY_ADDRESS).get(&address)?.upgrade().map(Self)
    }

    /// The map as programs hold it.
    pub fn raw(&self) -> RawMap<'_> {
        // SAFETY: the region starts with a header, and lives as long as `self`.
        unsafe { RawMap::from_address(self.0.region.base().as_ptr() as usize) }
    }

    /// The definition.
    pub fn def(&self) -> &MapDef {
        self.raw().def()
    }

    /// The shape of the inner maps.
    pub fn template(&self) -> Option<&MapDef> {
        self.0.template.as_ref()
    }

    /// A number that no other map of the owning process has.
    pub fn id(&self) -> u32 {
        self.raw().header().id
    }

    /// The map's memory, for [`Self::open`].
    pub fn fd(&self) -> BorrowedFd<'_> {
        self.0.region.fd()
    }

    pub(crate) fn region(&self) -> &Region {
        &self.0.region
    }

    /// Whether this is the only handle.
    pub fn is_sole(&self) -> bool {
        Arc::strong_count(&self.0) == 1
    }

    pub(crate) fn begin_write(&self) -> Write<'_> {
        if !self.is_owner() {
            self.raw().state().remote_writes.fetch_add(1, SeqCst);
        }
        Write(self)
    }

    pub(crate) fn collector(&self) -> &Collector {
        match &self.0.collector {
            CollectorRef::Local(collector) => collector,
            CollectorRef::Remote(collector) => collector,
        }
    }

    /// Whether this process made the map.
    pub fn is_owner(&self) -> bool {
        matches!(self.0.collector, CollectorRef::Local(_))
    }

    pub(crate) fn targets(&self) -> MutexGuard<'_, HashMap<Box<[u8]>, Target>> {
        lock(&self.0.targets)
    }

    /// How many entries a hash map, trie, queue or stack holds.
    pub fn count(&self) -> Option<u32> {
        match self.def().kind.storage() {
            Storage::Table | Storage::Trie => Some(Table(self.raw()).count()),
            Storage::Queue => Some(queue::len(self.raw())),
            _ => None,
        }
    }

    /// The bytes of memory in use.
    pub fn resident(&self) -> u64 {
        self.0.region.resident()
    }

    /// Moves the well-filled parts of this map and its inner maps to huge pages, where the kernel has any.
    pub fn use_huge_pages(&self) {
        self.0.region.use_huge_pages();
        self.inner_maps().iter().for_each(Self::use_huge_pages);
    }

    /// Makes this map, and each inner map that it has or gets, fit for code that was compiled for layout 1.
    pub fn keep_widest_roots(&self) -> Result<()> {
        self.0.keeps_widest_roots.store(true, SeqCst);
        if self.def().kind == MapKind::LpmTrie {
            Trie(self.raw()).use_widest_root(self.collector())?;
        }
        self.inner_maps().iter().try_for_each(Self::keep_widest_roots)
    }

    /// Refuses the control plane's writes from now on.
    pub fn freeze(&self) -> Result<()> {
        if self.def().has_special_fields() {
            return Err(ENOTSUPP);
        }
        if self.raw().state().frozen.swap(1, SeqCst) == 0 { Ok(()) } else { Err(Errno::PERM) }
    }

    /// Whether [`Self::freeze`] was called.
    pub fn is_frozen(&self) -> bool {
        self.raw().state().frozen.load(SeqCst) != 0
    }

    /// See [`MapDef::value_len`].
    pub fn value_len(&self) -> usize {
        self.def().value_len()
    }

    pub(crate) fn check_key(&self, key: &[u8]) -> Result<()> {
        if key.len() == self.def().key_size as usize { Ok(()) } else { Err(Errno::INVAL) }
    }

    pub(crate) fn check_write(&self, key: &[u8]) -> Result<()> {
        if self.is_frozen() { Err(Errno::PERM) } else { self.check_key(key) }
    }

    pub(crate) fn check_read(&self, key: &[u8], value_len: usize, lookup_flags: u64) -> Result<()> {
        self.check_key(key)?;
        let allowed = if self.def().lock_offset == MapDef::ABSENT { 0 } else { flags::LOCK };
        if value_len == self.value_len() && lookup_flags & !allowed == 0 { Ok(()) } else { Err(Errno::INVAL) }
    }

    /// Copies a value out, unless it is an empty slot.
    pub(crate) fn read(&self, value: Value<'_>, into: &mut [u8], lookup_flags: u64) -> bool {
        if !self.def().kind.is_fd_map() {
            value.read(into, lookup_flags);
            return true;
        }
        let (occupied, mut slot) = (slot_target(value).load(Acquire) != 0, [0; SLOT_SIZE as usize]);
        value.read(&mut slot, 0);
        into.copy_from_slice(&slot[..into.len()]);
        occupied
    }

    /// `BPF_MAP_LOOKUP_ELEM`. It does not count as a use of an LRU entry.
    pub fn lookup(&self, key: &[u8], value: &mut [u8], lookup_flags: u64) -> Result<()> {
        self.check_read(key, value.len(), lookup_flags)?;
        let (raw, table) = (self.raw(), Table(self.raw()));
        let mut read = |found| self.read(found, value, lookup_flags);
        let found = match self.def().kind.storage() {
            Storage::Array => array::value(raw, array::index(key)).map(read),
            Storage::Table => table.read(key, |index| read(table.value(index))).map(|(_, found)| found),
            Storage::Trie => Trie(raw).read_longest(key, |index| read(table.value(index))),
            Storage::Queue => return queue::take(raw, value, false, Caller::ControlPlane),
            Storage::Bloom => return bloom::test(raw, value),
            Storage::Ring => return Err(ENOTSUPP),
        };
        if found == Some(true) { Ok(()) } else { Err(Errno::NOENT) }
    }

    /// `BPF_MAP_UPDATE_ELEM`.
    pub fn update(&self, key: &[u8], value: &[u8], update_flags: u64) -> Result<()> {
        self.check_write(key)?;
        let (def, kind) = (self.def(), self.def().kind);
        if value.len() != self.value_len()
            || (update_flags & flags::LOCK != 0 && def.lock_offset == MapDef::ABSENT)
        {
            return Err(Errno::INVAL);
        }
        let _write = self.begin_write();
        match kind.storage() {
            _ if kind.holds_destinations() => self.set_destination(key, value, None, update_flags),
            _ if kind.is_fd_map() => Err(Errno::BADF),
            Storage::Queue | Storage::Bloom => self.raw().push_as(value, update_flags, Caller::ControlPlane),
            Storage::Ring => Err(ENOTSUPP),
            _ => self.raw().store(key, value, update_flags, Caller::ControlPlane, self.collector()),
        }
    }

    /// Sets one CPU's value in a per-CPU map.
    pub fn update_on(&self, cpu: u32, key: &[u8], value: &[u8], update_flags: u64) -> Result<()> {
        self.check_write(key)?;
        if !self.def().kind.is_per_cpu() || value.len() != self.def().value_size as usize {
            return Err(Errno::INVAL);
        }
        let _write = self.begin_write();
        self.raw().update(key, value, update_flags, cpu, self.collector())
    }

    /// Says that a hash map will soon be asked for this key.
    pub fn prefetch(&self, key: &[u8]) {
        if self.def().kind.storage() == Storage::Table && key.len() == self.def().key_size as usize {
            let table = Table(self.raw());
            crate::prefetch(table.bucket(table.probe(key).home));
        }
    }

    /// Writes part of an array's first value: one variable of global data.
    pub fn write_part(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        self.check_write(&[0; 4])?;
        let fits =
            self.def().kind == MapKind::Array && offset.saturating_add(bytes.len()) <= self.value_len();
        let value = array::value(self.raw(), 0).filter(|_| fits).ok_or(Errno::INVAL)?;
        // SAFETY: the bytes lie inside the value.
        unsafe { copy_words(bytes.as_ptr(), value.on(0).add(offset), bytes.len()) };
        Ok(())
    }

    /// `BPF_MAP_DELETE_ELEM`.
    pub fn delete(&self, key: &[u8]) -> Result<()> {
        self.check_write(key)?;
        let _write = self.begin_write();
        match self.def().kind {
            kind if kind.is_fd_map() => self.clear_slot(key),
            MapKind::BloomFilter => Err(Errno::OPNOTSUPP),
            MapKind::RingBuf | MapKind::PerfEventArray => Err(ENOTSUPP),
            _ => self.raw().remove(key, Caller::ControlPlane, self.collector()),
        }
    }

    /// `BPF_MAP_LOOKUP_AND_DELETE_ELEM`.
    pub fn take(&self, key: &[u8], value: &mut [u8], lookup_flags: u64) -> Result<()> {
        self.check_write(key)?;
        self.check_read(key, value.len(), lookup_flags)?;
        let (table, _write) = (Table(self.raw()), self.begin_write());
        match self.def().kind.storage() {
            Storage::Queue => queue::take(self.raw(), value, true, Caller::ControlPlane),
            Storage::Table if !self.def().kind.is_fd_map() => loop {
                let read = table.read(key, |index| table.value(index).read(value, lookup_flags));
                if table.remove(read.ok_or(Errno::NOENT)?.0) {
                    return Ok(());
                }
            },
            _ => Err(ENOTSUPP),
        }
    }

    /// Counts a consumer of events in or out. Without one, a perf event array refuses output.
    pub fn count_consumer(&self, attached: bool) {
        self.raw().state().consumers.fetch_add(if attached { 1 } else { u32::MAX }, Relaxed);
    }

    /// Takes the oldest event of a ring buffer or perf event array that this process owns.
    pub fn next_record(&self) -> Option<Record> {
        let _only_consumer = lock(&self.0.consumer);
        self.raw().ring().filter(|_| self.is_owner())?.consume()
    }
}

impl std::fmt::Debug for Map {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Map").field("id", &self.id()).field("def", self.def()).finish()
    }
}
