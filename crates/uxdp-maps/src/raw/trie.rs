//! Longest prefix match.
//!
//! The prefixes live in a hash table, keyed by length and masked bytes. A multibit trie indexes
//! them: a wide root, then nodes of one cache line, in which each cell names the longest prefix
//! that covers it (leaf pushing). A prefix that is alone below a cell is stored in that cell as a
//! tail, whatever its length (path compression), so that long keys do not grow chains of nodes.
//! The root is replaced by a wider one as the trie fills, so that memory follows contents.
//!
//! Readers take no lock, and every cell that they can reach is right for either the old table or
//! the new. The writer rebuilds cells from the table alone, so the next can finish a dead one's work.

use std::sync::atomic::{AtomicU32, Ordering::*};

use crate::layout::{CELL_INDEX, CELL_NODE, CELL_TAIL, ENTRY_KEY, NODE_BITS, NODE_CELLS, ROOT_SHIFT, ROOTS};
use crate::lock::{Caller, Guard, writer_lock};
use crate::pool::Pool;
use crate::raw::table::{Table, check_existence};
use crate::raw::value::{Value, copy_words};
use crate::{Collector, Errno, RawMap, Result, flags};

const MAX_KEY: usize = 260;

/// A key: a length in bits, then bytes in network order.
#[derive(Clone, Copy)]
struct Prefix<'k> {
    len: u32,
    data: &'k [u8],
}

impl<'k> Prefix<'k> {
    fn of(key: &'k [u8]) -> Self {
        let (len, data) = key.split_first_chunk().expect("a trie's key starts with its length");
        Self { len: u32::from_ne_bytes(*len), data }
    }

    /// The table's key for the first `len` bits.
    fn masked(self, len: u32, buffer: &mut [u8; MAX_KEY]) -> &[u8] {
        let key = &mut buffer[..4 + self.data.len()];
        key[..4].copy_from_slice(&len.to_ne_bytes());
        for (at, (masked, byte)) in key[4..].iter_mut().zip(self.data).enumerate() {
            *masked = byte & (0xff00u16 >> len.saturating_sub(8 * at as u32).min(8)) as u8;
        }
        key
    }

    /// `count` bits from bit `start` on, both multiples of four.
    fn bits(self, start: u32, count: u32) -> usize {
        let nibble = |at: u32| self.data.get(at as usize / 2).map_or(0, |byte| byte >> (4 - at % 2 * 4) & 15);
        (start / 4..(start + count) / 4).fold(0, |bits, at| bits << 4 | usize::from(nibble(at)))
    }

    /// Whether the first `self.len` bits of `data` are these.
    fn covers(self, data: &[u8]) -> bool {
        let (whole, rest) = (self.len as usize / 8, self.len % 8);
        self.data.get(..whole) == data.get(..whole)
            && self.data.get(whole).zip(data.get(whole)).is_none_or(|(a, b)| u16::from(a ^ b) << rest < 0x100)
    }
}

/// Clears the bits beyond a key's prefix.
pub(crate) fn mask(key: &mut [u8]) {
    let (prefix, mut buffer) = (Prefix::of(key), [0; MAX_KEY]);
    let len = prefix.masked(prefix.len, &mut buffer).len();
    key.copy_from_slice(&buffer[..len]);
}

#[derive(Clone, Copy)]
pub(crate) struct Trie<'a>(pub RawMap<'a>);

impl<'a> Trie<'a> {
    fn table(self) -> Table<'a> {
        Table(self.0)
    }

    fn max_len(self) -> u32 {
        (self.0.def().key_size - 4) * 8
    }

    fn cells(self, offset: u64, count: usize) -> &'a [AtomicU32] {
        assert!(offset + 4 * count as u64 <= self.0.layout().size, "the map's memory is damaged");
        // SAFETY: inside the map, and callers pass the aligned offsets of cells.
        unsafe { std::slice::from_raw_parts(self.0.at(offset).cast(), count) }
    }

    #[inline]
    fn root(self) -> &'a [AtomicU32] {
        let root = self.0.header().root.load(Acquire);
        self.cells(root >> ROOT_SHIFT, 1 << (root as u8))
    }

    fn root_of(self, bits: u32) -> &'a [AtomicU32] {
        self.cells(self.0.layout().root_of(bits), 1 << bits)
    }

    fn use_root(self, bits: u32) {
        self.0.header().root.store(self.0.layout().root_of(bits) << ROOT_SHIFT | u64::from(bits), Release);
    }

    /// Gives a new trie its root.
    pub fn start(self) {
        self.use_root(self.root_bits_for(0));
        // Even a read would allocate the page.
        self.root()[0].store(0, Relaxed);
    }

    fn root_bits_for(self, prefixes: u32) -> u32 {
        let enough = ROOTS.into_iter().find(|(_, most)| prefixes <= *most);
        enough.map_or(u32::MAX, |(bits, _)| bits).min(self.0.layout().root_bits)
    }

    fn node(self, cell: u32) -> &'a [AtomicU32] {
        self.cells(self.0.layout().nodes + u64::from(cell & CELL_INDEX) * 4 * NODE_CELLS as u64, NODE_CELLS)
    }

    fn fallback(self, cell: u32) -> &'a AtomicU32 {
        let layout = self.0.layout();
        &self.cells(layout.entries + u64::from(cell & CELL_INDEX) * layout.stride + layout.fallback, 1)[0]
    }

    fn nodes(self) -> Pool<'a, impl Fn(u32) -> &'a AtomicU32> {
        let layout = self.0.layout();
        let link = move |index| &self.cells(layout.node_links + 4 * u64::from(index), 1)[0];
        let (indices, reserve) = (1..layout.node_capacity, layout.node_reserve(self.0.def()));
        Pool { state: &self.0.state().nodes, indices, reserve, link }
    }

    /// The prefix of a cell's entry. Entry 0, "no match", has length zero.
    fn prefix(self, cell: u32) -> Prefix<'a> {
        let key = self.table().key(cell & CELL_INDEX);
        // SAFETY: an entry has a whole key, which does not change while a burst or the writer's
        // lock protects it.
        Prefix::of(unsafe { std::slice::from_raw_parts(key, self.0.def().key_size as usize) })
    }

    /// The bytes of an entry's key as they were given, host bits included.
    pub fn given_bytes(self, index: u32) -> *mut u8 {
        self.table().entry(index).wrapping_add(self.0.layout().fallback as usize + 4)
    }

    pub fn lookup(self, key: &[u8]) -> Option<Value<'a>> {
        let wanted = Prefix::of(key);
        if wanted.len > self.max_len() {
            return None;
        }
        let root = self.root();
        let mut depth = root.len().ilog2();
        let mut cell = root[wanted.bits(0, depth)].load(Acquire);
        while cell & CELL_NODE != 0 && depth < self.max_len() {
            cell = self.node(cell)[wanted.bits(depth, NODE_BITS)].load(Acquire);
            depth += NODE_BITS;
        }
        if cell & CELL_TAIL != 0 {
            cell = if self.prefix(cell).covers(wanted.data) {
                cell & CELL_INDEX
            } else {
                self.fallback(cell).load(Acquire)
            };
        }
        if cell & CELL_NODE != 0 || cell != 0 && self.prefix(cell).len > wanted.len {
            cell = self.read_longest(key, |index| index).unwrap_or(0);
        }
        (cell != 0).then(|| self.table().value(cell))
    }

    /// [`Self::lookup`] for a whole address of up to 16 bytes, which is walked as one number.
    #[inline]
    pub fn lookup_address<const N: usize>(self, address: [u8; N]) -> *mut u8 {
        let left_aligned = |bytes: [u8; N]| {
            let mut all = [0; 16];
            all[..N].copy_from_slice(&bytes);
            u128::from_be_bytes(all)
        };
        let (layout, root, address) =
            (self.0.layout(), self.0.header().root.load(Acquire), left_aligned(address));
        let entry = |cell: u32| layout.entries + u64::from(cell & CELL_INDEX) * layout.stride;
        // SAFETY: the offsets come from the header and from cells, which name only nodes and entries of this map.
        let read = |offset: u64| unsafe { AtomicU32::from_ptr(self.0.at(offset).cast()) }.load(Acquire);
        let mut depth = u32::from(root as u8);
        let mut cell = read((root >> ROOT_SHIFT) + 4 * ((address >> 96) as u64 >> (32 - depth)));
        while cell & CELL_NODE != 0 {
            let position = (address << (depth % 128) >> (128 - NODE_BITS)) as u64;
            cell = read(layout.nodes + 4 * (u64::from(cell & CELL_INDEX) * NODE_CELLS as u64 + position));
            depth += NODE_BITS;
        }
        if cell & CELL_TAIL != 0 {
            // SAFETY: an entry's key has these bytes after its length, and does not change during a burst.
            let prefix =
                left_aligned(unsafe { self.0.at(entry(cell) + ENTRY_KEY + 4).cast::<[u8; N]>().read() });
            let covers = (prefix ^ address).leading_zeros() >= read(entry(cell) + ENTRY_KEY);
            cell = if covers { cell } else { read(entry(cell) + layout.fallback) };
        }
        if cell == 0 { std::ptr::null_mut() } else { self.0.at(entry(cell) + layout.value) }
    }

    /// Runs `read` on the longest match, found in the table alone and under its version check.
    pub fn read_longest<T>(self, key: &[u8], mut read: impl FnMut(u32) -> T) -> Option<T> {
        let (wanted, mut buffer) = (Prefix::of(key), [0; MAX_KEY]);
        if wanted.len > self.max_len() {
            return None;
        }
        let in_use =
            |len: &u32| self.0.state().lengths[*len as usize / 64].load(Acquire) >> (len % 64) & 1 != 0;
        let mut lengths = (0..=wanted.len).rev().filter(in_use);
        lengths.find_map(|len| Some(self.table().read(wanted.masked(len, &mut buffer), &mut read)?.1))
    }

    /// The position in the table of exactly this prefix.
    pub fn position(self, key: &[u8]) -> Option<crate::raw::table::Found> {
        let (prefix, mut buffer) = (Prefix::of(key), [0; MAX_KEY]);
        let masked = prefix.masked(prefix.len, &mut buffer);
        self.table().find(masked, self.table().probe(masked))
    }

    /// Takes the writer's lock for a change to `key`.
    fn begin(self, key: &[u8], caller: Caller, collector: &Collector) -> Result<Guard<'a>> {
        if Prefix::of(key).len > self.max_len() {
            return Err(Errno::INVAL);
        }
        let state = self.0.state();
        let guard = writer_lock(&state.lock, caller)?;
        if guard.inherited {
            let unfinished: Vec<u8> =
                state.pending[..key.len()].iter().map(|byte| byte.load(Relaxed)).collect();
            // A half-written key is some other prefix, and rebuilding that is harmless.
            if Prefix::of(&unfinished).len <= self.max_len() {
                self.update_cells(&unfinished, collector)?;
            }
        }
        state.pending.iter().zip(key).for_each(|(pending, byte)| pending.store(*byte, Release));
        Ok(guard)
    }

    pub fn update(
        self,
        key: &[u8],
        value: &[u8],
        update_flags: u64,
        caller: Caller,
        collector: &Collector,
    ) -> Result<()> {
        if update_flags > flags::EXIST {
            return Err(Errno::INVAL);
        }
        let _guard = self.begin(key, caller, collector)?;
        let (table, prefix, mut buffer) = (self.table(), Prefix::of(key), [0; MAX_KEY]);
        let masked = prefix.masked(prefix.len, &mut buffer);
        let probe = table.probe(masked);
        let old = table.find(masked, probe);
        check_existence(old.is_some(), update_flags)?;
        self.0.state().lengths[prefix.len as usize / 64].fetch_or(1 << (prefix.len % 64), Release);
        let fill = |index| {
            table.value(index).initialise(value, caller);
            // SAFETY: the entry has room for the key's bytes there.
            unsafe { copy_words(prefix.data.as_ptr(), self.given_bytes(index), prefix.data.len()) };
        };
        table
            .put(masked, probe, old, caller, collector, fill)
            .map_err(|errno| if errno == Errno::TOOBIG { Errno::NOSPC } else { errno })?;
        // Only a new prefix needs nodes, and without them no cell refers to it.
        self.update_cells(key, collector).inspect_err(|_| _ = table.delete(masked))?;
        if let Some(old) = old {
            table.retire(old.index);
        }
        self.widen(self.root_bits_for(table.count()), collector)?;
        Ok(())
    }

    pub fn delete(self, key: &[u8], caller: Caller, collector: &Collector) -> Result<()> {
        let _guard = self.begin(key, caller, collector)?;
        let found = self.position(key).ok_or(Errno::NOENT)?;
        self.table().unlink(found);
        self.table().partition_of(found.index).give_place_back();
        self.update_cells(key, collector)?;
        self.table().retire(found.index);
        Ok(())
    }

    /// Whether a key of the table is a prefix with no bits beyond its length.
    pub fn is_masked(self, key: &[u8]) -> bool {
        let prefix = Prefix::of(key);
        prefix.len <= self.max_len() && prefix.masked(prefix.len, &mut [0; MAX_KEY]) == key
    }

    /// Finishes what a dead writer began.
    pub fn settle(self, collector: &Collector) -> Result<()> {
        self.begin(&[0; MAX_KEY][..self.0.def().key_size as usize], Caller::Program { cpu: 0 }, collector)
            .map(drop)
    }

    /// Moves to the widest root, which is the only one that code for layout 1 knows.
    pub fn use_widest_root(self, collector: &Collector) -> Result<()> {
        let _guard =
            self.begin(&[0; MAX_KEY][..self.0.def().key_size as usize], Caller::ControlPlane, collector)?;
        let bits = self.0.layout().root_bits;
        if self.0.state().partition.pool.used.load(Relaxed) == 0 {
            // No cell has ever been written.
            self.use_root(bits);
        }
        self.widen(bits, collector)
    }

    /// Moves to a root of `bits`, if that is wider. The two roots share the nodes below the new one.
    fn widen(self, bits: u32, collector: &Collector) -> Result<()> {
        let (old, depth) = (self.root(), self.root().len().ilog2());
        if depth >= bits {
            return Ok(());
        }
        for (cell, cells) in old.iter().zip(self.root_of(bits).chunks(1 << (bits - depth))) {
            self.spread(cell.load(Relaxed), depth, cells, collector)?;
        }
        self.use_root(bits);
        old.iter().for_each(|cell| self.retire_nodes(cell.load(Relaxed), (bits - depth) / NODE_BITS));
        Ok(())
    }

    /// Makes `cells` answer as the cell `word` at `depth` does.
    fn spread(self, word: u32, depth: u32, cells: &[AtomicU32], collector: &Collector) -> Result<()> {
        let fill = |word| cells.iter().for_each(|cell| cell.store(word, Relaxed));
        if cells.len() == 1 || word <= CELL_INDEX {
            fill(word);
            return Ok(());
        }
        if word & CELL_TAIL != 0 {
            fill(self.fallback(word).load(Relaxed));
            let change = Change { prefix: self.prefix(word), longest: word & CELL_INDEX, present: true };
            return self.descend(cells, depth, &change, collector);
        }
        let mut parts = self.node(word).iter().zip(cells.chunks(cells.len() / NODE_CELLS));
        parts.try_for_each(|(cell, cells)| {
            self.spread(cell.load(Relaxed), depth + NODE_BITS, cells, collector)
        })
    }

    /// Frees the nodes of the first `levels` below a cell.
    fn retire_nodes(self, word: u32, levels: u32) {
        if word & CELL_NODE != 0 && levels > 0 {
            self.node(word).iter().for_each(|cell| self.retire_nodes(cell.load(Relaxed), levels - 1));
            self.nodes().retire(word & CELL_INDEX);
        }
    }

    /// Builds the cells anew from the table's `keys`. Nobody else may be using the map.
    pub fn rebuild<'k>(
        self,
        keys: impl Iterator<Item = &'k [u8]> + Clone,
        collector: &Collector,
    ) -> Result<()> {
        let state = self.0.state();
        let widths =
            ROOTS.into_iter().map(|(bits, _)| bits).filter(|bits| *bits <= self.0.layout().root_bits);
        let cells = widths.flat_map(|bits| self.root_of(bits));
        cells.filter(|cell| cell.load(Relaxed) != 0).for_each(|cell| cell.store(0, Relaxed));
        self.use_root(self.root_bits_for(self.table().count()));
        self.nodes().rebuild(0, |_| true);
        // "No match" has length zero.
        self.cells(self.0.layout().entries + ENTRY_KEY, 1)[0].store(0, Relaxed);
        for len in keys.clone().map(|key| Prefix::of(key).len) {
            state.lengths[len as usize / 64].fetch_or(1 << (len % 64), Release);
        }
        { keys }.try_for_each(|key| self.update_cells(key, collector))
    }

    /// Makes the cells under `key`'s prefix agree with the table.
    fn update_cells(self, key: &[u8], collector: &Collector) -> Result<()> {
        let prefix = Prefix::of(key);
        let longest = self.read_longest(key, |index| index).unwrap_or(0);
        let present = longest != 0 && self.prefix(longest).len == prefix.len;
        self.descend(self.root(), 0, &Change { prefix, longest, present }, collector)
    }

    fn descend(
        self,
        cells: &[AtomicU32],
        depth: u32,
        change: &Change<'_>,
        collector: &Collector,
    ) -> Result<()> {
        let Change { prefix, longest, present } = *change;
        let below = depth + cells.len().ilog2();
        let position = prefix.bits(depth, below - depth);
        if prefix.len <= below {
            let span = 1 << (below - prefix.len);
            cells[position / span * span..][..span]
                .iter()
                .for_each(|cell| self.push_leaf(cell, prefix.len, longest));
            return Ok(());
        }
        let cell = &cells[position];
        let mut word = cell.load(Relaxed);
        if word & CELL_NODE == 0 {
            let tail = (word & CELL_TAIL != 0).then(|| self.prefix(word));
            let background = if tail.is_some() { self.fallback(word).load(Relaxed) } else { word };
            if tail.is_none_or(|tail| tail.len == prefix.len && tail.covers(prefix.data)) {
                cell.store(
                    if present { self.compress_path(longest, background) } else { background },
                    Release,
                );
                return Ok(());
            }
            if !present {
                return Ok(());
            }
            word = self.split(word & CELL_INDEX, background, below, collector)?;
            cell.store(word, Release);
        }
        let node = self.node(word);
        self.descend(node, below, change, collector)?;
        let first = node[0].load(Relaxed);
        if first <= CELL_INDEX && node.iter().all(|cell| cell.load(Relaxed) == first) {
            cell.store(first, Release);
            self.nodes().retire(word & CELL_INDEX);
        }
        Ok(())
    }

    fn compress_path(self, index: u32, background: u32) -> u32 {
        self.fallback(index).store(background, Release);
        index | CELL_TAIL
    }

    /// A new node at `depth` that answers as the tail `index` did.
    fn split(self, index: u32, background: u32, depth: u32, collector: &Collector) -> Result<u32> {
        let word = self.nodes().take(None, std::iter::empty(), collector).ok_or(Errno::NOMEM)? | CELL_NODE;
        self.node(word).iter().for_each(|cell| cell.store(background, Relaxed));
        self.descend(
            self.node(word),
            depth,
            &Change { prefix: self.prefix(index), longest: index, present: true },
            collector,
        )?;
        Ok(word)
    }

    /// Puts `index` wherever, at or below `cell`, no prefix longer than `len` applies.
    fn push_leaf(self, cell: &AtomicU32, len: u32, index: u32) {
        match cell.load(Relaxed) {
            word if word & CELL_NODE != 0 => {
                self.node(word).iter().for_each(|cell| self.push_leaf(cell, len, index))
            }
            word if word & CELL_TAIL != 0 => self.push_leaf(self.fallback(word), len, index),
            word if word != index && self.prefix(word).len <= len => cell.store(index, Release),
            _ => {}
        }
    }
}

/// A prefix that was added, replaced or deleted, and the entry that now applies to it.
#[derive(Clone, Copy)]
struct Change<'k> {
    prefix: Prefix<'k>,
    longest: u32,
    present: bool,
}
