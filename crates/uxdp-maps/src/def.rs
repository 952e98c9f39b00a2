//! What a map is: its kind, its sizes and the kernel's rules for them.

use std::fmt;

/// The kernel's `BPF_F_*` creation flags and `BPF_*` update flags.
#[allow(missing_docs)]
pub mod flags {
    pub const NO_PREALLOC: u32 = 1 << 0;
    pub const NO_COMMON_LRU: u32 = 1 << 1;
    pub const NUMA_NODE: u32 = 1 << 2;
    pub const RDONLY: u32 = 1 << 3;
    pub const WRONLY: u32 = 1 << 4;
    pub const ZERO_SEED: u32 = 1 << 6;
    pub const RDONLY_PROG: u32 = 1 << 7;
    pub const WRONLY_PROG: u32 = 1 << 8;
    pub const MMAPABLE: u32 = 1 << 10;
    pub const PRESERVE_ELEMS: u32 = 1 << 11;
    pub const INNER_MAP: u32 = 1 << 12;

    pub const ANY: u64 = 0;
    pub const NOEXIST: u64 = 1;
    pub const EXIST: u64 = 2;
    pub const LOCK: u64 = 4;
}

macro_rules! map_kinds {
    ($($variant:ident = $number:literal, $name:literal, $storage:ident;)*) => {
        /// A map type, numbered as in the kernel's `enum bpf_map_type`.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[repr(u32)]
        #[non_exhaustive]
        pub enum MapKind {
            $(#[doc = concat!("`BPF_MAP_TYPE_", $name, "`")] $variant = $number,)*
        }

        impl MapKind {
            /// Every supported kind.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// The kernel's name, without `BPF_MAP_TYPE_`.
            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }

            #[doc(hidden)]
            pub fn storage(self) -> Storage {
                match self { $(Self::$variant => Storage::$storage,)* }
            }
        }
    };
}

map_kinds! {
    Hash = 1, "HASH", Table;
    Array = 2, "ARRAY", Array;
    ProgArray = 3, "PROG_ARRAY", Array;
    PerfEventArray = 4, "PERF_EVENT_ARRAY", Ring;
    PerCpuHash = 5, "PERCPU_HASH", Table;
    PerCpuArray = 6, "PERCPU_ARRAY", Array;
    LruHash = 9, "LRU_HASH", Table;
    LruPerCpuHash = 10, "LRU_PERCPU_HASH", Table;
    LpmTrie = 11, "LPM_TRIE", Trie;
    ArrayOfMaps = 12, "ARRAY_OF_MAPS", Array;
    HashOfMaps = 13, "HASH_OF_MAPS", Table;
    DevMap = 14, "DEVMAP", Array;
    CpuMap = 16, "CPUMAP", Array;
    XskMap = 17, "XSKMAP", Array;
    Queue = 22, "QUEUE", Queue;
    Stack = 23, "STACK", Queue;
    DevMapHash = 25, "DEVMAP_HASH", Table;
    RingBuf = 27, "RINGBUF", Ring;
    BloomFilter = 30, "BLOOM_FILTER", Bloom;
}

/// The data structure behind a kind of map.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Storage {
    Array,
    Table,
    Trie,
    Queue,
    Ring,
    Bloom,
}

impl MapKind {
    /// The kind with the kernel's number, if it is supported.
    pub fn from_number(number: u32) -> Option<Self> {
        Self::ALL.iter().copied().find(|kind| *kind as u32 == number)
    }

    /// Whether each CPU has its own value.
    pub fn is_per_cpu(self) -> bool {
        matches!(self, Self::PerCpuHash | Self::PerCpuArray | Self::LruPerCpuHash)
    }

    /// Whether a full map evicts to make room.
    pub fn is_lru(self) -> bool {
        matches!(self, Self::LruHash | Self::LruPerCpuHash)
    }

    /// Whether the values are other maps.
    pub fn holds_maps(self) -> bool {
        matches!(self, Self::ArrayOfMaps | Self::HashOfMaps)
    }

    /// Whether the values are places to which a frame can be redirected.
    pub fn holds_destinations(self) -> bool {
        matches!(self, Self::DevMap | Self::DevMapHash | Self::CpuMap | Self::XskMap)
    }

    /// Whether an entry names a map, program, device, CPU or socket, as a descriptor does in the kernel, and may be empty.
    #[doc(hidden)]
    pub fn is_fd_map(self) -> bool {
        self.holds_maps() || self.holds_destinations() || self == Self::ProgArray
    }
}

impl fmt::Display for MapKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// The shape of a map, as `BPF_MAP_CREATE` takes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(C)]
#[allow(missing_docs)]
pub struct MapDef {
    pub kind: MapKind,
    pub key_size: u32,
    pub value_size: u32,
    pub max_entries: u32,
    pub flags: u32,
    /// `map_extra`: a bloom filter's number of hashes.
    pub extra: u32,
    /// Where the value has a `struct bpf_spin_lock`, or [`Self::ABSENT`].
    pub lock_offset: u32,
    /// Where the value has a `struct bpf_timer`, or [`Self::ABSENT`].
    pub timer_offset: u32,
}

/// Why the kernel would refuse a [`MapDef`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct DefError(pub(crate) String);

impl MapDef {
    /// The offset of a special field that the value does not have.
    pub const ABSENT: u32 = u32::MAX;
    /// The most entries of a hash map or trie, as in the kernel's hash maps.
    pub const MAX_TABLE_ENTRIES: u32 = 1 << 27;
    /// The largest key or value.
    pub const MAX_ELEMENT_SIZE: u32 = i32::MAX as u32;

    /// A definition with no flags and no special fields.
    pub fn new(kind: MapKind, key_size: u32, value_size: u32, max_entries: u32) -> Self {
        let (lock_offset, timer_offset) = (Self::ABSENT, Self::ABSENT);
        Self { kind, key_size, value_size, max_entries, flags: 0, extra: 0, lock_offset, timer_offset }
    }

    /// The same definition with these creation flags.
    pub fn with_flags(self, flags: u32) -> Self {
        Self { flags, ..self }
    }

    /// The offset and size of the value's spin lock and timer, as far as it has them.
    pub fn special_fields(&self) -> impl Iterator<Item = (usize, usize)> {
        let fields = [(self.lock_offset, 4), (self.timer_offset, 16)].into_iter();
        fields.filter(|(offset, _)| *offset != Self::ABSENT).map(|(offset, size)| (offset as usize, size))
    }

    /// The size of a value for the control plane. In a per-CPU map that is every CPU's, each padded to 8 bytes.
    pub fn value_len(&self) -> usize {
        let size = self.value_size as usize;
        if self.kind.is_per_cpu() { size.next_multiple_of(8) * crate::possible_cpus() as usize } else { size }
    }

    /// Whether the value has a spin lock or a timer, which copies must leave out.
    pub fn has_special_fields(&self) -> bool {
        self.lock_offset & self.timer_offset != Self::ABSENT
    }

    /// Without `BPF_F_MMAPABLE` if it has a single element. A loader may give global data that flag, and it changes no layout.
    pub fn essence(&self) -> Self {
        self.with_flags(if self.max_entries == 1 { self.flags & !flags::MMAPABLE } else { self.flags })
    }

    /// It in words, for errors.
    pub fn describe(&self) -> String {
        let Self { kind, key_size, value_size, max_entries, flags, .. } = self;
        let special = if self.has_special_fields() { ", a lock or timer" } else { "" };
        let article = if kind.name().to_uppercase().starts_with(['A', 'L', 'X']) { "an" } else { "a" };
        format!(
            "{article} {kind} with {key_size}-byte keys, {value_size}-byte values, capacity {max_entries}{special} and flags {flags:#x}"
        )
    }

    /// Whether `max_entries` of an inner map must equal its template's.
    pub fn fixes_inner_size(&self) -> bool {
        match self.kind {
            MapKind::Array | MapKind::PerCpuArray => self.flags & flags::INNER_MAP == 0,
            kind => kind == MapKind::XskMap,
        }
    }

    /// Whether `inner` may be stored where this definition is the template.
    pub fn admits(&self, inner: &Self) -> bool {
        let max_entries = if self.fixes_inner_size() { self.max_entries } else { inner.max_entries };
        *inner == Self { max_entries, extra: inner.extra, ..*self }
    }

    /// Applies the kernel's rules for creating a map.
    pub fn validate(&self) -> Result<(), DefError> {
        use MapKind::*;
        let Self { kind, key_size: key, value_size: value, max_entries: entries, .. } = *self;
        let require = |holds: bool, rule: &str| match holds {
            true => Ok(()),
            false => Err(DefError(format!(
                "a {kind} map {rule}, but this one has {key}-byte keys, {value}-byte values, \
                 {entries} entries and flags {:#x}",
                self.flags
            ))),
        };
        let has = |flags: u32| self.flags & flags == flags;
        require(entries > 0, "needs max_entries above 0")?;
        require(key.max(value) <= Self::MAX_ELEMENT_SIZE, "takes keys and values below 2 GiB")?;
        require(self.flags & !self.allowed_flags() == 0, "does not take all of these flags")?;
        require(
            !has(flags::RDONLY | flags::WRONLY) && !has(flags::RDONLY_PROG | flags::WRONLY_PROG),
            "cannot be both read-only and write-only",
        )?;
        require(self.extra <= if kind == BloomFilter { 15 } else { 0 }, "does not take this map_extra")?;
        require(!kind.is_per_cpu() || value <= 32 << 10, "takes values of at most 32 KiB")?;
        for (offset, size) in self.special_fields() {
            let fits = offset.is_multiple_of(size.min(8)) && offset + size <= value as usize;
            let allowed = matches!(kind, Hash | Array) || (kind == LruHash && size == 16);
            require(fits && allowed, "cannot hold this spin lock or timer")?;
        }
        if matches!(kind.storage(), Storage::Table | Storage::Trie) {
            require(entries <= Self::MAX_TABLE_ENTRIES, "holds at most 134,217,728 entries")?;
            require(u64::from(key) + u64::from(value) < 4 << 20, "takes entries below 4 MiB")?;
        }
        match kind {
            Hash | PerCpuHash | LruHash | LruPerCpuHash => {
                require(key > 0 && value > 0, "needs a key and a value")
            }
            Array | PerCpuArray => require(key == 4 && value > 0, "needs 4-byte keys and a value"),
            ProgArray | PerfEventArray | ArrayOfMaps | XskMap => {
                require(key == 4 && value == 4, "needs 4-byte keys and values")
            }
            HashOfMaps => require(key > 0 && value == 4, "needs a key and 4-byte values"),
            DevMap | DevMapHash | CpuMap => {
                require(key == 4 && matches!(value, 4 | 8), "needs 4-byte keys and values of 4 or 8 bytes")
            }
            LpmTrie => {
                require((5..=260).contains(&key) && value > 0, "needs keys of 5 to 260 bytes and a value")
                    .and(require(
                        has(flags::NO_PREALLOC),
                        "needs BPF_F_NO_PREALLOC in its map_flags, as in the kernel",
                    ))
            }
            Queue | Stack | BloomFilter => require(key == 0 && value > 0, "needs a value and no key"),
            RingBuf => require(
                key == 0 && value == 0 && entries.is_power_of_two() && entries >= 4096,
                "needs no key, no value and a size that is a power of two, at least 4096",
            ),
        }
    }

    fn allowed_flags(&self) -> u32 {
        use {MapKind::*, flags::*};
        const HANDLE: u32 = NUMA_NODE | RDONLY | WRONLY;
        const ACCESS: u32 = HANDLE | RDONLY_PROG | WRONLY_PROG;
        match self.kind {
            Hash | PerCpuHash | HashOfMaps => ACCESS | NO_PREALLOC | ZERO_SEED,
            LruHash | LruPerCpuHash => ACCESS | NO_COMMON_LRU | ZERO_SEED,
            Array => ACCESS | MMAPABLE | INNER_MAP,
            PerCpuArray | Queue | Stack => ACCESS,
            LpmTrie => ACCESS | NO_PREALLOC,
            BloomFilter => ACCESS | ZERO_SEED,
            PerfEventArray => HANDLE | PRESERVE_ELEMS,
            ProgArray | ArrayOfMaps | DevMap | DevMapHash | XskMap => HANDLE,
            CpuMap | RingBuf => NUMA_NODE,
        }
    }
}
