//! Building blocks and whole programs, the kernel beside uxdp.
//!
//! A time is for one packet. Those of helpers and map operations are over an empty program's.

use std::cell::LazyCell;
use std::time::Duration;

use criterion::{Criterion, SamplingMode};
use uxdp::compare::{Comparison, Timer};
use uxdp::maps::UpdateFlags;
use uxdp::{Frames, Loaded, Object};
use uxdp_testkit::{clang, workloads};

/// A name, a statement, and how many times it does what the name says.
const HELPERS: &[(&str, &str, u32)] = &[
    ("get_smp_processor_id", "result = bpf_get_smp_processor_id();", 1),
    ("get_prandom_u32", "result = bpf_get_prandom_u32();", 1),
    ("ktime_get_ns", "result = bpf_ktime_get_ns();", 1),
    ("ktime_get_coarse_ns", "result = bpf_ktime_get_coarse_ns();", 1),
    ("jiffies64", "result = bpf_jiffies64();", 1),
    ("xdp_get_buff_len", "result = bpf_xdp_get_buff_len(ctx);", 1),
    ("xdp_adjust_head", "result = bpf_xdp_adjust_head(ctx, -20);", 1),
    ("xdp_adjust_tail", "result = bpf_xdp_adjust_tail(ctx, -8);", 1),
    (
        "xdp_load_bytes",
        "__u64 bytes[2]; bpf_xdp_load_bytes(ctx, 20, bytes, 16); result = bytes[0] + bytes[1];",
        1,
    ),
    ("xdp_store_bytes", "result = bpf_xdp_store_bytes(ctx, 20, &key, sizeof(key));", 1),
    ("csum_diff", "result = bpf_csum_diff(0, 0, data + 14, 20, 0);", 1),
    ("redirect", "result = bpf_redirect(key.index, 0);", 1),
    ("redirect_map", "result = bpf_redirect_map(&devices, key.index, 0);", 1),
    ("check_mtu", "__u32 mtu = 0; result = bpf_check_mtu(ctx, 0, &mtu, 0, 0);", 1),
    ("spin_lock", "bpf_spin_lock(&lock); bpf_spin_unlock(&lock);", 1),
    ("push_and_pop", "bpf_map_push_elem(&queue, &result, 0); bpf_map_pop_elem(&queue, &result);", 1),
    ("bloom_peek", "result = bpf_map_peek_elem(&bloom, &key);", 1),
    ("strncmp", "result = bpf_strncmp((char *)&key, 8, \"abcdefgh\");", 1),
    ("snprintf", "char text[16]; result = bpf_snprintf(text, 16, \"%u\", &result, 8);", 1),
    (
        "dynptr_read",
        "struct bpf_dynptr view; bpf_dynptr_from_mem(area, 64, 0, &view); bpf_dynptr_read(&result, 8, &view, 8, 0);",
        1,
    ),
    ("loop_step", "bpf_loop(64, step, &result, 0);", 64),
    ("tail_call", "bpf_tail_call(ctx, &programs, 0);", 33),
];

/// Map type, key type and flags.
const MAPS: &[(&str, &str, &str)] = &[
    ("ARRAY", "__u32", "0"),
    ("PERCPU_ARRAY", "__u32", "0"),
    ("HASH", "struct key", "0"),
    ("PERCPU_HASH", "struct key", "0"),
    ("LRU_HASH", "struct key", "0"),
    ("LPM_TRIE", "__u64", "BPF_F_NO_PREALLOC"),
];
const LOOKUP: &str = "__u64 *value = bpf_map_lookup_elem(&map, &key); result = value ? *value : 0;";
const UPDATE: &str = "result = bpf_map_update_elem(&map, &key, &result, 0);";
const DELETE_AND_INSERT: &str =
    "bpf_map_delete_elem(&map, &key); result = bpf_map_update_elem(&map, &key, &result, 0);";

/// A program that takes a key from its frame, does `statement`, and uses `result`.
fn block(declarations: &str, statement: &str) -> Object {
    let source = format!(
        r#"#include "test.h"
        struct key {{ __u32 index, rest[3]; }};
        SIZED_MAP(devices, DEVMAP, 4, 4, 4);
        SIZED_MAP(queue, QUEUE, 0, 8, 4);
        SIZED_MAP(bloom, BLOOM_FILTER, 0, 16, 1000);
        struct bpf_spin_lock lock SEC(".data.lock");
        char area[64];
        static long step(__u32 index, __u64 *sum) {{ *sum = *sum * 3 ^ index; return 0; }}
        {declarations}
        SEC("xdp") int test(struct xdp_md *ctx) {{
            void *data = packet_start(ctx);
            if (data + 64 > packet_end(ctx)) return XDP_ABORTED;
            struct key key = *(struct key *)data;
            __u64 result = key.index;
            {statement}
            return result == 0x123456789 ? XDP_PASS : XDP_DROP;
        }}"#
    );
    Object::from_bytes(&clang::compile(
        &source,
        &[concat!("-I", env!("CARGO_MANIFEST_DIR"), "/tests/programs")],
    ))
    .unwrap()
}

/// The key number `index`. Numbers beyond a table's size are absent from it.
fn key(kind: &str, index: u32) -> Vec<u8> {
    let scattered = index.wrapping_mul(0x9e37_79b1);
    let words = match kind {
        "LPM_TRIE" => vec![32, scattered],
        _ if kind.ends_with("ARRAY") => vec![index],
        _ => vec![scattered, index, 7, 9],
    };
    words.into_iter().flat_map(u32::to_le_bytes).collect()
}

fn frames(keys: impl Iterator<Item = Vec<u8>>) -> Frames {
    let mut frames = Frames::new();
    keys.for_each(|key| frames.push(&[&key[..], &[0; 64][key.len()..]].concat()).unwrap());
    frames
}

fn timer(
    object: &Object,
    name: &str,
    frames: Frames,
    cpus: &[u32],
    setup: impl Fn(&Loaded) -> uxdp::Result<()> + Sync,
) -> Timer {
    Comparison::new(object, name, frames).setup(setup).timer(cpus).unwrap()
}

/// Measures both sides of `timers`' first, less its second, divided by `operations`.
fn compare(
    criterion: &mut Criterion,
    name: &str,
    operations: u32,
    timers: impl FnOnce() -> (Timer, Option<Timer>),
) {
    let (mut timers, mut group) = (LazyCell::new(timers), criterion.benchmark_group(name));
    for (side, in_kernel) in [("kernel", true), ("uxdp", false)] {
        group.sampling_mode(SamplingMode::Flat).bench_function(side, |bencher| {
            let (timer, empty) = LazyCell::force_mut(&mut timers);
            bencher.iter_custom(|packets| {
                let time =
                    |timer: &mut Timer| timer.time(in_kernel, packets.clamp(100_000, 1_000_000)).unwrap();
                let nanoseconds = (time(timer) - empty.as_mut().map_or(0.0, time)) / f64::from(operations);
                // Criterion cannot show a cost that is lost in the noise as zero.
                Duration::from_secs_f64((nanoseconds.max(0.01) * packets as f64).max(1.0) / 1e9)
            });
        });
    }
}

fn over_empty(
    object: &Object,
    frames: Frames,
    cpus: &[u32],
    setup: impl Fn(&Loaded) -> uxdp::Result<()> + Sync,
) -> (Timer, Option<Timer>) {
    (
        timer(object, "test", frames.clone(), cpus, setup),
        Some(timer(&block("", ""), "test", frames, cpus, |_| Ok(()))),
    )
}

fn helpers(criterion: &mut Criterion) {
    for (name, statement, operations) in HELPERS {
        compare(criterion, &format!("helper/{name}"), *operations, || {
            let object = block("SIZED_MAP(programs, PROG_ARRAY, 4, 4, 1);", statement);
            over_empty(&object, frames((0..1000).map(|index| key("HASH", index))), &[0], |loaded| {
                loaded.map("programs")?.set_program(0, &loaded.program("test")?)
            })
        });
    }
}

fn maps(criterion: &mut Criterion) {
    let (one, two) = (&[0][..], &[0, 1][..]);
    let cases = [
        ("hit", LOOKUP, one),
        ("miss", LOOKUP, one),
        ("update", UPDATE, one),
        ("delete_and_insert", DELETE_AND_INSERT, one),
        ("hit_two_threads", LOOKUP, two),
        ("update_two_threads", UPDATE, two),
    ];
    for ((kind, key_type, flags), entries) in
        MAPS.iter().flat_map(|map| [1_000u32, 100_000, 1_000_000, 10_000_000].map(|entries| (map, entries)))
    {
        for (case, statement, cpus) in cases
            .into_iter()
            .filter(|(_, statement, _)| *statement != DELETE_AND_INSERT || !kind.ends_with("ARRAY"))
        {
            compare(criterion, &format!("map/{kind}/{entries}/{case}"), 1, || {
                // With room to spare, or the kernel's LRU would evict.
                let capacity = if kind.ends_with("ARRAY") { entries } else { entries + 1024 };
                let object =
                    block(&format!("MAP(map, {kind}, {key_type}, __u64, {capacity}, {flags});"), statement);
                let (mut rng, first) =
                    (fastrand::Rng::with_seed(1), if case == "miss" { entries } else { 0 });
                over_empty(
                    &object,
                    frames((0..entries.min(1_000_000)).map(|_| key(kind, first + rng.u32(..entries)))),
                    cpus,
                    |loaded| {
                        let map = loaded.map("map")?;
                        let value = vec![
                            1;
                            8 * if map.kind().is_per_cpu() {
                                uxdp::maps::possible_cpus() as usize
                            } else {
                                1
                            }
                        ];
                        map.update_batch(
                            (0..entries).map(|index| (key(kind, index), &value)),
                            UpdateFlags::ANY,
                        )
                        .map(|()| loaded.tidy())
                    },
                )
            });
        }
    }
}

fn examples(criterion: &mut Criterion) {
    for name in ["macswap", "counter", "ping", "firewall", "balancer", "nat", "router"] {
        let object = LazyCell::new(|| Object::from_bytes(&clang::example(name)).unwrap());
        compare(criterion, &format!("example/{name}"), 1, || {
            let workload = workloads::generate(name, 1000, 64).unwrap();
            (
                timer(&object, name, frames(workload.frames.into_iter()), &[0], |loaded| {
                    loaded.load_state(&workload.state)
                }),
                None,
            )
        });
        criterion
            .bench_function(&format!("compile/{name}"), |bencher| bencher.iter(|| object.load().unwrap()));
    }
}

/// rbpf has no maps and no `xdp_md`. So it gets programs without helpers, built for a context of
/// two whole pointers, and both sides run them over the same frames in place.
fn rbpf(criterion: &mut Criterion) {
    let bodies = [
        ("macswap", "swap_macs(data); return XDP_TX;"),
        (
            "checksum",
            "__u64 sum = 0; for (int i = 0; i < 32; i++) sum += ((__u16 *)data)[i]; return fold_checksum(sum) ? XDP_DROP : XDP_TX;",
        ),
    ];
    for (name, body) in bodies {
        let compile = |context: &str| {
            let start = "void *data = (void *)(long)ctx->data; if (data + 64 > (void *)(long)ctx->data_end) return 0;";
            clang::compile(
                &format!(
                    "#include \"common.h\"\nstruct wide {{ void *data, *data_end; }};\nSEC(\"xdp\") int test(struct {context} *ctx) {{ {start} {body} }}"
                ),
                &["-mcpu=v2"],
            )
        };
        let (mut group, mut packets) =
            (criterion.benchmark_group(format!("rbpf/{name}")), vec![[7u8; 64]; 64]);
        group.throughput(criterion::Throughput::Elements(64)).bench_function("rbpf", |bencher| {
            let program =
                uxdp_core::ObjectFile::parse(&compile("wide")).unwrap().relocate("test").unwrap().unwrap();
            let mut machine = rbpf::EbpfVmMbuff::new(Some(bytemuck::cast_slice(&program.insns))).unwrap();
            machine.jit_compile().unwrap();
            let mut run = |packet: &mut [u8; 64]| {
                let mut context = [packet.as_mut_ptr() as u64, packet.as_mut_ptr() as u64 + 64];
                // SAFETY: the program checks its bounds against this context.
                unsafe { machine.execute_program_jit(packet, bytemuck::bytes_of_mut(&mut context)) }.unwrap()
            };
            bencher.iter(|| packets.iter_mut().map(&mut run).sum::<u64>());
        });
        group.bench_function("uxdp", |bencher| {
            let mut runner = Object::from_bytes(&compile("xdp_md"))
                .unwrap()
                .load()
                .unwrap()
                .program("test")
                .unwrap()
                .runner()
                .unwrap();
            let mut buffer = uxdp::BurstBuffer::new();
            packets.iter().for_each(|packet| buffer.push(packet).unwrap());
            bencher.iter(|| runner.run_burst(buffer.burst()));
        });
    }
}

fn main() {
    uxdp_testkit::needs_root!();
    let criterion = Criterion::default()
        .sample_size(10)
        .nresamples(2000)
        .warm_up_time(Duration::from_millis(300))
        .measurement_time(Duration::from_millis(500));
    let mut criterion = criterion.configure_from_args();
    [helpers, examples, rbpf, maps].into_iter().for_each(|group| group(&mut criterion));
    criterion.final_summary();
}
