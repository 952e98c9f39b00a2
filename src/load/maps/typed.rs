//! Handles with Rust types for keys and values. Type and sizes are checked once, when one is made.

use std::marker::PhantomData;

use bytemuck::{bytes_of, pod_read_unaligned};

use super::{Map, MapKind as Kind, UpdateFlags, possible_cpus};
use crate::spec::check_size;
use crate::{Error, Loaded, Pod, Result};

macro_rules! handles {
    ($($(#[$doc:meta])* $name:ident<$($param:ident),+> $getter:ident: $what:literal, $($kind:ident)|+, $key_size:expr;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Debug)]
        pub struct $name<$($param),+>(Map, PhantomData<fn() -> ($($param,)+)>);

        impl<$($param: Pod),+> TryFrom<Map> for $name<$($param),+> {
            type Error = Error;

            fn try_from(map: Map) -> Result<Self> {
                map.require(matches!(map.kind(), $(Kind::$kind)|+), $what)?;
                check_size(&format!("a key of `{}`", map.name()), map.key_size(), $key_size)?;
                check_size(&format!("a value of `{}`", map.name()), map.value_size(), size_of::<V>())?;
                Ok(Self(map, PhantomData))
            }
        }

        impl<$($param),+> AsRef<Map> for $name<$($param),+> {
            fn as_ref(&self) -> &Map {
                &self.0
            }
        }

        impl Loaded {
            #[doc = concat!("The map with this name, which must be ", $what, " with keys and values of these sizes.")]
            ///
            /// # Errors
            /// If there is no such map, or it has another type or other sizes.
            pub fn $getter<$($param: Pod),+>(&self, name: &str) -> Result<$name<$($param),+>> {
                self.map(name)?.try_into()
            }
        }
    )*};
}

handles! {
    /// A hash map, with or without eviction.
    ///
    /// ```no_run
    /// # let loaded = uxdp::Object::open("prog.o")?.load()?;
    /// let blocked = loaded.hash_map::<[u8; 4], u64>("blocked")?;
    /// blocked.insert(&[192, 0, 2, 7], &0)?;
    /// for (address, drops) in blocked.iter() {
    ///     println!("{address:?}: {drops}");
    /// }
    /// # Ok::<(), uxdp::Error>(())
    /// ```
    #[doc(alias = "BPF_MAP_TYPE_HASH", alias = "BPF_MAP_TYPE_LRU_HASH", alias = "BPF_MAP_TYPE_DEVMAP_HASH")]
    HashMap<K, V> hash_map: "a hash map", Hash | LruHash | DevMapHash, size_of::<K>();
    /// A hash map with a value for each CPU.
    ///
    /// ```no_run
    /// # let loaded = uxdp::Object::open("prog.o")?.load()?;
    /// let bytes = loaded.per_cpu_hash_map::<[u8; 4], u64>("bytes_by_source")?;
    /// bytes.insert(&[192, 0, 2, 7], &[0])?; // one value sets every CPU's
    /// let total: u64 = bytes.get(&[192, 0, 2, 7])?.into_iter().flatten().sum();
    /// # Ok::<(), uxdp::Error>(())
    /// ```
    #[doc(alias = "BPF_MAP_TYPE_PERCPU_HASH", alias = "BPF_MAP_TYPE_LRU_PERCPU_HASH")]
    PerCpuHashMap<K, V> per_cpu_hash_map: "a per-CPU hash map", PerCpuHash | LruPerCpuHash, size_of::<K>();
    /// An array, also of devices, CPUs or sockets.
    ///
    /// ```no_run
    /// # let loaded = uxdp::Object::open("prog.o")?.load()?;
    /// let backends = loaded.array::<[u8; 4]>("backends")?;
    /// backends.set(0, &[10, 1, 0, 2])?;
    /// assert_eq!(backends.get(0)?, [10, 1, 0, 2]);
    /// # Ok::<(), uxdp::Error>(())
    /// ```
    #[doc(alias = "BPF_MAP_TYPE_ARRAY", alias = "BPF_MAP_TYPE_DEVMAP", alias = "BPF_MAP_TYPE_CPUMAP", alias = "BPF_MAP_TYPE_XSKMAP")]
    Array<V> array: "an array", Array | DevMap | CpuMap | XskMap, 4;
    /// An array with a value for each CPU.
    ///
    /// ```no_run
    /// # let loaded = uxdp::Object::open("prog.o")?.load()?;
    /// let packets = loaded.per_cpu_array::<u64>("packets")?;
    /// let total: u64 = packets.get(0)?.iter().sum();
    /// packets.set(0, &[0])?; // one value sets every CPU's
    /// # Ok::<(), uxdp::Error>(())
    /// ```
    #[doc(alias = "BPF_MAP_TYPE_PERCPU_ARRAY")]
    PerCpuArray<V> per_cpu_array: "a per-CPU array", PerCpuArray, 4;
    /// Prefixes. `K` is the key after its length, in network order.
    ///
    /// ```no_run
    /// # let loaded = uxdp::Object::open("prog.o")?.load()?;
    /// let routes = loaded.lpm_trie::<[u8; 4], u32>("routes")?;
    /// routes.insert(&[10, 0, 0, 0], 8, &1)?;
    /// routes.insert(&[10, 1, 0, 0], 16, &2)?;
    /// assert_eq!(routes.get(&[10, 1, 2, 3])?, Some(2));
    /// # Ok::<(), uxdp::Error>(())
    /// ```
    #[doc(alias = "BPF_MAP_TYPE_LPM_TRIE")]
    LpmTrie<K, V> lpm_trie: "a trie", LpmTrie, 4 + size_of::<K>();
    /// A queue or a stack.
    ///
    /// ```no_run
    /// # let loaded = uxdp::Object::open("prog.o")?.load()?;
    /// let free_ports = loaded.queue::<u16>("free_ports")?;
    /// (1024..2048).try_for_each(|port| free_ports.push(&port))?;
    /// assert_eq!(free_ports.pop()?, Some(1024)); // a stack would give 2047
    /// # Ok::<(), uxdp::Error>(())
    /// ```
    #[doc(alias = "BPF_MAP_TYPE_QUEUE", alias = "BPF_MAP_TYPE_STACK")]
    Queue<V> queue: "a queue or stack", Queue | Stack, 0;
    /// A bloom filter.
    ///
    /// ```no_run
    /// # let loaded = uxdp::Object::open("prog.o")?.load()?;
    /// let suspects = loaded.bloom_filter::<[u8; 4]>("suspects")?;
    /// suspects.insert(&[192, 0, 2, 7])?;
    /// assert!(suspects.may_contain(&[192, 0, 2, 7]));
    /// # Ok::<(), uxdp::Error>(())
    /// ```
    #[doc(alias = "BPF_MAP_TYPE_BLOOM_FILTER")]
    BloomFilter<V> bloom_filter: "a bloom filter", BloomFilter, 0;
}

fn decode<V: Pod>(bytes: Vec<u8>) -> V {
    pod_read_unaligned(&bytes)
}

fn decode_each<V: Pod>(bytes: Vec<u8>) -> Vec<V> {
    bytes
        .chunks(size_of::<V>().next_multiple_of(8))
        .map(|value| pod_read_unaligned(&value[..size_of::<V>()]))
        .collect()
}

impl Map {
    fn set_each<V: Pod>(&self, key: &[u8], values: &[V]) -> Result<()> {
        let (cpus, stride) = (possible_cpus() as usize, size_of::<V>().next_multiple_of(8));
        if values.len() != 1 && values.len() != cpus {
            return Err(Error::invalid(format!(
                "map `{}` takes 1 or {cpus} values, not {}",
                self.name(),
                values.len()
            )));
        }
        let mut bytes = vec![0; cpus * stride];
        bytes
            .chunks_mut(stride)
            .zip(values.iter().cycle())
            .for_each(|(slot, value)| slot[..size_of::<V>()].copy_from_slice(bytes_of(value)));
        self.update(key, &bytes, UpdateFlags::ANY)
    }

    fn element(&self, index: u32) -> Result<Vec<u8>> {
        self.get(bytes_of(&index))?.ok_or_else(|| self.failed()(uxdp_maps::Errno::NOENT))
    }
}

impl<K: Pod, V: Pod> HashMap<K, V> {
    /// A key's value.
    ///
    /// # Errors
    /// As [`Map::get`].
    pub fn get(&self, key: &K) -> Result<Option<V>> {
        Ok(self.0.get(bytes_of(key))?.map(decode))
    }

    /// Creates or replaces an entry.
    ///
    /// # Errors
    /// If the map is full or frozen.
    pub fn insert(&self, key: &K, value: &V) -> Result<()> {
        self.update(key, value, UpdateFlags::ANY)
    }

    /// Like [`Self::insert`], as `flags` say.
    ///
    /// # Errors
    /// If the map is full or frozen, or `flags` rule the update out.
    pub fn update(&self, key: &K, value: &V, flags: UpdateFlags) -> Result<()> {
        self.0.update(bytes_of(key), bytes_of(value), flags)
    }

    /// Removes a key, and tells if it was there.
    ///
    /// # Errors
    /// If the map is frozen.
    pub fn remove(&self, key: &K) -> Result<bool> {
        self.0.remove(bytes_of(key))
    }

    /// A copy of every entry.
    pub fn iter(&self) -> impl Iterator<Item = (K, V)> + use<K, V> {
        self.0.entries().into_iter().map(|(key, value)| (decode(key), decode(value)))
    }
}

impl<K: Pod, V: Pod> PerCpuHashMap<K, V> {
    /// A key's value on each possible CPU.
    ///
    /// # Errors
    /// As [`Map::get`].
    pub fn get(&self, key: &K) -> Result<Option<Vec<V>>> {
        Ok(self.0.get(bytes_of(key))?.map(decode_each))
    }

    /// Creates or replaces an entry, with one value for all CPUs or one for each.
    ///
    /// # Errors
    /// If the map is full or frozen, or there is neither one value nor one for each possible CPU.
    pub fn insert(&self, key: &K, values: &[V]) -> Result<()> {
        self.0.set_each(bytes_of(key), values)
    }

    /// Removes a key, and tells if it was there.
    ///
    /// # Errors
    /// If the map is frozen.
    pub fn remove(&self, key: &K) -> Result<bool> {
        self.0.remove(bytes_of(key))
    }

    /// A copy of every entry.
    pub fn iter(&self) -> impl Iterator<Item = (K, Vec<V>)> + use<K, V> {
        self.0.entries().into_iter().map(|(key, values)| (decode(key), decode_each(values)))
    }
}

impl<V: Pod> Array<V> {
    /// An element. An index beyond the end, or an empty slot, is an error.
    ///
    /// # Errors
    /// If the index is beyond the end, or its slot is empty.
    pub fn get(&self, index: u32) -> Result<V> {
        self.0.element(index).map(decode)
    }

    /// Sets an element.
    ///
    /// # Errors
    /// If the index is beyond the end, or the map is frozen.
    pub fn set(&self, index: u32, value: &V) -> Result<()> {
        self.0.update(bytes_of(&index), bytes_of(value), UpdateFlags::ANY)
    }
}

impl<V: Pod> PerCpuArray<V> {
    /// An element on each possible CPU.
    ///
    /// # Errors
    /// If the index is beyond the end.
    pub fn get(&self, index: u32) -> Result<Vec<V>> {
        self.0.element(index).map(decode_each)
    }

    /// Sets an element, to one value for all CPUs or one for each.
    ///
    /// # Errors
    /// If the index is beyond the end, the map is frozen, or there is neither one value nor one for each possible CPU.
    pub fn set(&self, index: u32, values: &[V]) -> Result<()> {
        self.0.set_each(bytes_of(&index), values)
    }
}

fn prefix<K: Pod>(key: &K, bits: u32) -> Vec<u8> {
    [bytes_of(&bits), bytes_of(key)].concat()
}

impl<K: Pod, V: Pod> LpmTrie<K, V> {
    /// The value of the longest prefix of `key`.
    ///
    /// # Errors
    /// As [`Map::get`].
    pub fn get(&self, key: &K) -> Result<Option<V>> {
        Ok(self.0.get(&prefix(key, 8 * size_of::<K>() as u32))?.map(decode))
    }

    /// Creates or replaces the prefix of the first `bits` of `key`.
    ///
    /// # Errors
    /// If the map is full or frozen, or `bits` is more than the key has.
    pub fn insert(&self, key: &K, bits: u32, value: &V) -> Result<()> {
        self.0.update(&prefix(key, bits), bytes_of(value), UpdateFlags::ANY)
    }

    /// Removes a prefix, and tells if it was there.
    ///
    /// # Errors
    /// If the map is frozen, or `bits` is more than the key has.
    pub fn remove(&self, key: &K, bits: u32) -> Result<bool> {
        self.0.remove(&prefix(key, bits))
    }

    /// A copy of every prefix, with its length and value.
    pub fn iter(&self) -> impl Iterator<Item = (K, u32, V)> + use<K, V> {
        self.0
            .entries()
            .into_iter()
            .map(|(key, value)| (pod_read_unaligned(&key[4..]), pod_read_unaligned(&key[..4]), decode(value)))
    }
}

impl<V: Pod> Queue<V> {
    /// Adds a value, unless the map is full.
    ///
    /// # Errors
    /// If the map is full or frozen.
    pub fn push(&self, value: &V) -> Result<()> {
        self.0.update(&[], bytes_of(value), UpdateFlags::ANY)
    }

    /// Takes a queue's oldest value, or a stack's newest.
    ///
    /// # Errors
    /// If the map is frozen.
    pub fn pop(&self) -> Result<Option<V>> {
        Ok(self.0.take(&[])?.map(decode))
    }

    /// What [`Self::pop`] would return.
    ///
    /// # Errors
    /// As [`Map::get`].
    pub fn peek(&self) -> Result<Option<V>> {
        Ok(self.0.get(&[])?.map(decode))
    }
}

impl<V: Pod> BloomFilter<V> {
    /// Adds a value.
    ///
    /// # Errors
    /// If the map is frozen.
    pub fn insert(&self, value: &V) -> Result<()> {
        self.0.update(&[], bytes_of(value), UpdateFlags::ANY)
    }

    /// False if the value was never added.
    pub fn may_contain(&self, value: &V) -> bool {
        self.0.store.lookup(&[], &mut bytes_of(value).to_vec(), 0).is_ok()
    }
}
