//! The mirror's maps, which lookups read while its thread changes them.

use std::io;
use std::sync::atomic::{AtomicPtr, AtomicU64, Ordering::*};

use uxdp_maps::{Errno, Map, MapDef, MapKind, flags};

use super::view::{Address, Neighbour, Route};

/// A full map is copied to one of the next size. The steps keep small tables small, and the copies short.
const CAPACITIES: [u32; 5] = [1 << 8, 1 << 14, 1 << 21, 1 << 24, MapDef::MAX_TABLE_ENTRIES];

/// The shape of a table's trie when it is new. Its values are the addresses of [`Slot`]s.
pub fn prefix_map(v6: bool) -> MapDef {
    MapDef::new(MapKind::LpmTrie, if v6 { 20 } else { 8 }, 8, CAPACITIES[0]).with_flags(flags::NO_PREALLOC)
}

/// Adds or replaces an entry. If the map is full, it returns a larger copy that has the entry.
fn put(map: &Map, key: &[u8], value: &[u8]) -> io::Result<Option<Map>> {
    let larger = CAPACITIES.into_iter().find(|capacity| *capacity > map.def().max_entries);
    match (map.update(key, value, 0), larger) {
        (Err(Errno::NOSPC | Errno::TOOBIG), Some(max_entries)) => {
            let copy = Map::create(MapDef { max_entries, ..*map.def() }, None).map_err(io::Error::other)?;
            let mut copied = copy.update(key, value, 0);
            map.for_each(|key, value| copied = copied.and_then(|()| copy.update(key, value, 0)));
            Ok(copied.map(|()| Some(copy))?)
        }
        (outcome, _) => Ok(outcome.map(|()| None)?),
    }
}

/// The routes of a prefix, in the kernel's order. All prefixes of one length with the same routes share
/// a slot, so a link that takes a million routes down with it changes only a few.
pub struct Slot {
    pub len: u32,
    pub routes: AtomicPtr<Vec<Route>>,
}

impl Slot {
    pub fn routes(&self) -> &[Route] {
        // SAFETY: the mirror frees a slot's old routes as it does a slot: after a grace period.
        unsafe { &*self.routes.load(Acquire) }
    }
}

/// A routing table of one family.
pub struct Table {
    v6: bool,
    pub prefixes: Map,
    /// The default routes' slot, or zero. In the trie a change of it would write every cell of the root.
    default: AtomicU64,
}

fn key(address: Address, len: u32) -> ([u8; 20], usize) {
    let mut key = [0; 20];
    key[..4].copy_from_slice(&len.to_ne_bytes());
    key[4..].copy_from_slice(&address.bytes);
    (key, if address.v6 { 20 } else { 8 })
}

impl Table {
    pub fn new(v6: bool) -> io::Result<Self> {
        let prefixes = Map::create(prefix_map(v6), None).map_err(io::Error::other)?;
        Ok(Self { v6, prefixes, default: AtomicU64::new(0) })
    }

    /// The word that a lookup in `prefixes` has found, or for a miss the default routes'.
    #[inline]
    fn word(&self, value: *mut u8) -> &AtomicU64 {
        // SAFETY: the trie's values are aligned words, which stay mapped while `self` lives.
        if value.is_null() { &self.default } else { unsafe { AtomicU64::from_ptr(value.cast()) } }
    }

    /// The address of the longest matching prefix's slot, or zero.
    #[inline]
    pub fn longest(&self, address: &[u8; 16]) -> u64 {
        let (trie, [a, b, c, d, ..]) = (self.prefixes.raw(), *address);
        self.word(if self.v6 { trie.lookup_address(*address) } else { trie.lookup_address([a, b, c, d]) })
            .load(Acquire)
    }

    /// The routes of each prefix that contains `address`, longest first.
    ///
    /// # Safety
    /// The thread must be pinned while it uses them, and have taken the table's view since it was pinned.
    pub unsafe fn matches(&self, address: Address) -> impl Iterator<Item = &Route> {
        // SAFETY: a table holds only zeros and the addresses of slots, which the caller's pin keeps.
        let slot = |address: u64| unsafe { (address as *const Slot).as_ref() };
        let shorter = move |longer: &&Slot| {
            let (key, size) = key(address, longer.len.checked_sub(1)?);
            slot(self.word(self.prefixes.raw().lookup(&key[..size], 0)).load(Acquire))
        };
        std::iter::successors(slot(self.longest(&address.bytes)), shorter).flat_map(Slot::routes)
    }

    /// Where exactly this prefix has the address of its slot, if it is in the table.
    pub fn place(&self, address: Address, len: u32) -> Option<&AtomicU64> {
        let (key, size) = key(address, len);
        let value = self.prefixes.raw().lookup_exact(&key[..size]);
        Some(self.word(value)).filter(|word| (len == 0 || !value.is_null()) && word.load(Relaxed) != 0)
    }

    /// Gives a prefix a slot, or with zero takes it away. Returns the table that must replace this one, if it was full.
    pub fn set(&self, address: Address, len: u32, slot: u64) -> io::Result<Option<Self>> {
        let (key, size) = key(address, len);
        match (self.place(address, len), slot) {
            _ if len == 0 => self.default.store(slot, Release),
            (Some(_), 0) => self.prefixes.delete(&key[..size])?,
            (None, 0) => {}
            (Some(word), _) => word.store(slot, Release),
            (None, _) => {
                let (larger, default) =
                    (put(&self.prefixes, &key[..size], &slot.to_ne_bytes())?, &self.default);
                return Ok(larger.map(|prefixes| Self {
                    prefixes,
                    default: default.load(Relaxed).into(),
                    ..*self
                }));
            }
        }
        Ok(None)
    }
}

/// The neighbours whose link-layer addresses are known.
#[derive(Clone)]
pub struct Neighbours(Map);

impl Neighbours {
    pub fn new() -> io::Result<Self> {
        Map::create(MapDef::new(MapKind::Hash, 20, 7, CAPACITIES[0]), None)
            .map(Self)
            .map_err(io::Error::other)
    }

    fn key(device: u32, address: Address) -> [u8; 20] {
        key(address, device << 1 | u32::from(address.v6)).0
    }

    /// The calling thread should be pinned, or be the mirror's.
    #[inline]
    pub fn get(&self, device: u32, address: Address) -> Option<Neighbour> {
        let value = std::ptr::NonNull::new(self.0.raw().lookup(&Self::key(device, address), 0))?;
        // SAFETY: the map's values have seven bytes, and an update replaces a value rather than changing it.
        let [mac @ .., is_stale]: [u8; 7] = unsafe { value.cast().read() };
        Some(Neighbour { mac, is_stale: is_stale != 0 })
    }

    /// Tells if that changed anything.
    pub fn set(&mut self, device: u32, address: Address, neighbour: Option<Neighbour>) -> io::Result<bool> {
        let key = Self::key(device, address);
        match neighbour {
            _ if self.get(device, address) == neighbour => return Ok(false),
            None => self.0.delete(&key)?,
            Some(Neighbour { mac: [a, b, c, d, e, f], is_stale }) => {
                if let Some(larger) = put(&self.0, &key, &[a, b, c, d, e, f, is_stale.into()])? {
                    self.0 = larger;
                }
            }
        }
        Ok(true)
    }
}
