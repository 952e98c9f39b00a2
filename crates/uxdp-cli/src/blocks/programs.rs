//! The cost of each helper and map operation over an empty program's.

use std::fmt::Write;

use uxdp_vm::helpers::Helper;

use uxdp::compare::{Comparison, Measurement, Timer};
use uxdp::maps::{MapKind, UpdateFlags, possible_cpus};
use uxdp::{Frames, Loaded, Object, Result};

/// A name, a statement that uses `key` and sets `result`, and how many times it does what the name says.
const HELPERS: &[(&str, &str, u32)] = &[
    ("get_smp_processor_id", "result = bpf_get_smp_processor_id()", 1),
    ("get_numa_node_id", "result = bpf_get_numa_node_id()", 1),
    ("get_prandom_u32", "result = bpf_get_prandom_u32()", 1),
    ("ktime_get_ns", "result = bpf_ktime_get_ns()", 1),
    ("ktime_get_boot_ns", "result = bpf_ktime_get_boot_ns()", 1),
    ("ktime_get_coarse_ns", "result = bpf_ktime_get_coarse_ns()", 1),
    ("jiffies64", "result = bpf_jiffies64()", 1),
    ("xdp_get_buff_len", "result = bpf_xdp_get_buff_len(ctx)", 1),
    ("xdp_adjust_head", "result = bpf_xdp_adjust_head(ctx, -20)", 1),
    ("xdp_adjust_tail", "result = bpf_xdp_adjust_tail(ctx, -8)", 1),
    (
        "xdp_load_bytes",
        "u64 bytes[2]; bpf_xdp_load_bytes(ctx, 20, bytes, 16); result = bytes[0] + bytes[1]",
        1,
    ),
    ("xdp_store_bytes", "result = bpf_xdp_store_bytes(ctx, 20, &key, sizeof(key))", 1),
    ("csum_diff", "result = bpf_csum_diff(0, 0, data + 14, 20, 0)", 1),
    ("redirect", "result = bpf_redirect(key.index, 0)", 1),
    ("redirect_map", "result = bpf_redirect_map(&devices, key.index, 0)", 1),
    ("check_mtu", "u32 mtu = 0; result = bpf_check_mtu(ctx, 0, &mtu, 0, 0)", 1),
    ("fib_lookup", ROUTE, 1),
    ("ringbuf_output", "result = bpf_ringbuf_output(&ring, &key, sizeof(key), NO_WAKEUP)", 1),
    (
        "ringbuf_reserve",
        "u64 *record = (u64 *)bpf_ringbuf_reserve(&ring, 8, 0); if (record) { *record = key.index; bpf_ringbuf_submit(record, NO_WAKEUP); }",
        1,
    ),
    ("spin_lock", "bpf_spin_lock(&lock); bpf_spin_unlock(&lock)", 1),
    ("push_and_pop", "bpf_map_push_elem(&queue, &result, 0); bpf_map_pop_elem(&queue, &result)", 1),
    ("bloom_peek", "result = bpf_map_peek_elem(&bloom, &key)", 1),
    (
        "lookup_percpu_elem",
        "key.index %= 64; result = value_at(bpf_map_lookup_percpu_elem(&counters, &key, 0))",
        1,
    ),
    (
        "lookup_in_inner_map",
        "u32 zero = 0; long own = bpf_map_lookup_elem(&outer, &zero); key.index %= 64; \
         result = own ? value_at(bpf_map_lookup_elem(own, &key)) : 0",
        1,
    ),
    ("strncmp", "result = bpf_strncmp(&key, 8, \"abcdefgh\")", 1),
    ("strtol", "char text[] = \"12345\"; bpf_strtol(text, 5, 10, &result)", 1),
    ("snprintf", "char text[16]; result = bpf_snprintf(text, 16, \"%u\", &result, 8)", 1),
    (
        "dynptr_read",
        "struct bpf_dynptr view; bpf_dynptr_from_mem(area, 64, 0, &view); bpf_dynptr_read(&result, 8, &view, 8, 0)",
        1,
    ),
    ("loop_step", "bpf_loop(64, step, &result, 0)", 64),
    ("for_each_step", "bpf_for_each_map_elem(&inner, visit, &result, 0)", 64),
    ("tail_call", "bpf_tail_call(ctx, &programs, 0)", 33),
];

const MAPS: [(&str, MapKind); 6] = [
    ("ARRAY", MapKind::Array),
    ("PERCPU_ARRAY", MapKind::PerCpuArray),
    ("HASH", MapKind::Hash),
    ("PERCPU_HASH", MapKind::PerCpuHash),
    ("LRU_HASH", MapKind::LruHash),
    ("LPM_TRIE", MapKind::LpmTrie),
];
const ROUTE: &str = "result = route(ctx, key.index)";
const LOOKUP: &str = "result = value_at(bpf_map_lookup_elem(&map, &key))";
const UPDATE: &str = "result = bpf_map_update_elem(&map, &key, &result, 0)";
const DELETE_AND_INSERT: &str =
    "bpf_map_delete_elem(&map, &key); result = bpf_map_update_elem(&map, &key, &result, 0)";
/// A name, a statement, and the threads that run it at once.
const OPERATIONS: [(&str, &str, usize); 6] = [
    ("hit", LOOKUP, 1),
    ("miss", LOOKUP, 1),
    ("update", UPDATE, 1),
    ("delete_and_insert", DELETE_AND_INSERT, 1),
    ("hit_two_threads", LOOKUP, 2),
    ("update_two_threads", UPDATE, 2),
];

const MAX_FRAMES: u32 = 1_000_000;
const MIN_PACKETS: u64 = 100_000;
/// The rounds of a measurement with few frames, and with many.
const ROUNDS: [usize; 2] = [9, 3];

/// The contents of the program's `map`.
#[derive(Clone, Copy)]
struct Table {
    kind: (&'static str, MapKind),
    entries: u32,
}

impl Table {
    const SMALL: Self = Self { kind: MAPS[2], entries: 1000 };

    fn is_array(self) -> bool {
        matches!(self.kind.1, MapKind::Array | MapKind::PerCpuArray)
    }

    /// The key number `index`. Numbers from its size on are absent.
    fn key(self, index: u32) -> Vec<u8> {
        let scattered = index.wrapping_mul(0x9e37_79b1);
        let words = match self.kind.1 {
            MapKind::LpmTrie => vec![32, scattered],
            _ if self.is_array() => vec![index],
            _ => vec![scattered, index, 7, 9],
        };
        words.into_iter().flat_map(u32::to_le_bytes).collect()
    }

    fn source(self, statement: &str) -> String {
        // With room to spare, or the kernel's LRU would evict.
        let capacity = self.entries.saturating_add(if self.is_array() { 0 } else { 1024 });
        let (kind, key_size, flags) =
            (self.kind.0, self.key(0).len(), u32::from(self.kind.1 == MapKind::LpmTrie));
        let mut source = format!(
            "#define MAP SHAPE({kind}, {key_size}, 8, {capacity}); NUMBER(map_flags, {flags})\n#define STATEMENT {statement}\n"
        );
        for helper in Helper::ALL.iter().filter(|helper| helper.number() != 0) {
            // Writing to a string cannot fail.
            _ = writeln!(
                source,
                "#define {}(...) ((long (*)()){})(__VA_ARGS__)",
                helper.name(),
                helper.number()
            );
        }
        source + include_str!("blocks.c")
    }

    fn fill(self, loaded: &Loaded) -> Result<()> {
        let value = vec![1; 8 * if self.kind.1.is_per_cpu() { possible_cpus() as usize } else { 1 }];
        loaded
            .map("map")?
            .update_batch((0..self.entries).map(|index| (self.key(index), &value)), UpdateFlags::ANY)?;
        loaded.tidy();
        loaded.map("programs")?.set_program(0, &loaded.program("test")?)
    }
}

/// Something to time.
pub struct Block {
    /// Such as `helper/csum_diff` or `map/HASH/1000/hit`.
    pub name: String,
    /// How many threads run it at once.
    pub threads: usize,
    statement: &'static str,
    times: u32,
    table: Table,
    misses: bool,
}

/// A block's program and the empty one, ready on both sides.
struct BlockTimer {
    timers: [Timer; 2],
    rounds: usize,
    times: u32,
}

impl Block {
    /// The flags for clang, beyond the usual ones for BPF.
    pub const FLAGS: &[&str] = &["-std=gnu11", "-mcpu=v3", "-w"];

    /// Every helper, then every operation on maps of these sizes.
    pub fn all(sizes: &[u32]) -> Vec<Self> {
        let helper = |&(name, statement, times): &(&str, _, _)| Self {
            name: format!("helper/{name}"),
            threads: 1,
            statement,
            times,
            table: Table::SMALL,
            misses: false,
        };
        let mut all: Vec<_> = HELPERS.iter().map(helper).collect();
        for table in
            MAPS.iter().flat_map(|kind| sizes.iter().map(|entries| Table { kind: *kind, entries: *entries }))
        {
            let is_possible =
                |(_, statement, _): &(_, &str, _)| *statement != DELETE_AND_INSERT || !table.is_array();
            all.extend(OPERATIONS.into_iter().filter(is_possible).map(|(operation, statement, threads)| {
                let name = format!("map/{}/{}/{operation}", table.kind.0, table.entries);
                Self { name, threads, statement, times: 1, table, misses: operation == "miss" }
            }));
        }
        all
    }

    /// The kernel's time and uxdp's, on as many of these CPUs as it has threads. `compile` turns C into an object.
    pub fn measure(
        &self,
        cpus: &[u32],
        compile: impl Fn(&str) -> Result<Vec<u8>> + Send,
    ) -> Result<[Measurement; 2]> {
        let measure = || self.prepare(cpus, compile)?.measure();
        if self.statement != ROUTE {
            return measure();
        }
        let addresses = (0..self.table.entries)
            .map(|index| self.table.key(index))
            .map(|key| [10, key[0], key[1], key[2]]);
        super::router::inside(addresses.map(Into::into).collect(), measure)
    }

    fn prepare(&self, cpus: &[u32], compile: impl Fn(&str) -> Result<Vec<u8>>) -> Result<BlockTimer> {
        let (Table { entries, .. }, mut rng, mut frames) =
            (self.table, fastrand::Rng::with_seed(1), Frames::new());
        for _ in 0..entries.clamp(1000, MAX_FRAMES) {
            let mut frame =
                self.table.key(rng.u32(..entries).wrapping_add(if self.misses { entries } else { 0 }));
            frame.resize(64, 0);
            // The buffer has room for a burst of these.
            _ = frames.push(&frame);
        }
        let frames = std::sync::Arc::new(frames);
        let timer = |table: Table, statement| {
            let mut object = Object::from_bytes(&compile(&table.source(statement))?)?;
            object.set_hot_path(uxdp::HotPath::Off);
            let comparison =
                Comparison::new(&object, "test", frames.clone()).setup(|loaded| table.fill(loaded));
            comparison.timer(cpus.get(..self.threads).unwrap_or(cpus))
        };
        Ok(BlockTimer {
            timers: [timer(self.table, self.statement)?, timer(Table::SMALL, "")?],
            rounds: ROUNDS[usize::from(u64::from(entries) > MIN_PACKETS)],
            times: self.times,
        })
    }
}

impl BlockTimer {
    /// Nanoseconds for one operation, over at least this many packets. Noise can make it negative.
    fn time(&mut self, in_kernel: bool, packets: u64) -> Result<f64> {
        let [block, empty] =
            self.timers.each_mut().map(|timer| timer.time(in_kernel, packets.max(MIN_PACKETS)));
        Ok((block? - empty?) / f64::from(self.times))
    }

    /// The kernel's time and uxdp's, over a few rounds in turn.
    fn measure(&mut self) -> Result<[Measurement; 2]> {
        let count = self.rounds;
        let mut round = |_| Ok([self.time(true, 0)?, self.time(false, 0)?]);
        let rounds = (0..=count).map(&mut round).collect::<Result<Vec<_>>>()?;
        // The first warms up.
        Ok([0, 1].map(|side| Measurement::of(rounds[1..].iter().map(|times| times[side]).collect())))
    }
}
