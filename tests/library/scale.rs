//! Floods, many timers and long programs.

use std::collections::HashSet;

use fastrand::Rng;
use uxdp::Action;
use uxdp_testkit::workloads::zipf;
use uxdp_testkit::{eventually, needs_root};

use crate::{InKernel, agree, noise, object};

const CAPACITY: usize = 10_000;
/// Keys in a frame.
const BATCH: usize = 128;
/// Marks a key that comes only once, and so is never a hit.
const ONCE: u64 = 1 << 40;

/// Uses each key of the frame, and returns how many were there.
const CACHE: &str = "
    MAP(cache, LRU_HASH, __u64, __u64, 10000, 0);
    SEC(\"xdp\") int test(struct xdp_md *ctx) {
        __u64 key, hits = 0;
        for (int index = 0; index < 128 && !bpf_xdp_load_bytes(ctx, 8 * index, &key, 8); index++)
            hits += bpf_map_lookup_elem(&cache, &key) ? 1 : bpf_map_update_elem(&cache, &key, &key, BPF_ANY) & 0;
        return hits;
    }";

fn access_patterns() -> Vec<(String, Vec<u64>)> {
    let (rng, mut fresh) = (&mut Rng::with_seed(1), ONCE..);
    let established = || (0..3 * CAPACITY as u64 / 10).map(|key| key % (CAPACITY as u64 / 10));
    let flood: Vec<_> = fresh.by_ref().take(20 * CAPACITY).collect();
    let mut patterns = vec![
        ("a burst".into(), established().chain(flood).chain(established().take(CAPACITY / 10)).collect()),
        ("Zipf".into(), (0..30 * CAPACITY).map(|_| zipf(20 * CAPACITY, rng) as u64).collect()),
        (
            "a moving working set".into(),
            (0..30 * CAPACITY).map(|step| (step / 10 + rng.usize(..CAPACITY / 2)) as u64).collect(),
        ),
    ];
    for (percent, new) in [10, 50, 80].into_iter().flat_map(|percent| [1, 3, 10].map(|new| (percent, new))) {
        let packet = |_| {
            Vec::from_iter(
                [rng.usize(..CAPACITY * percent / 100) as u64].into_iter().chain(fresh.by_ref().take(new)),
            )
        };
        patterns.push((
            format!("{percent}% active beside {new} new"),
            (0..6 * CAPACITY).flat_map(packet).collect(),
        ));
    }
    patterns
}

#[test]
fn an_lru_hits_about_as_often_as_the_kernels_or_more() {
    needs_root!();
    let object = object(CACHE, &[]);
    for (name, keys) in access_patterns() {
        let (kernel, mut runner) =
            (InKernel::new(CACHE), object.load().unwrap().program("test").unwrap().runner().unwrap());
        let frames = || {
            keys.chunks_exact(BATCH)
                .map(|keys| keys.iter().flat_map(|key| key.to_ne_bytes()).collect::<Vec<_>>())
        };
        let repeats = keys.len() - HashSet::<&u64>::from_iter(&keys).len();
        let [theirs, ours] = [
            frames().map(|frame| kernel.run(&frame).0).sum(),
            frames().map(|mut frame| runner.try_run(&mut frame).unwrap()).sum(),
        ]
        .map(|hits: u32| 100.0 * f64::from(hits) / repeats as f64);
        println!("{name}: {ours:.1}% of the repeated keys hit, and {theirs:.1}% in the kernel");
        assert!(ours >= theirs - 2.0, "{name}");
    }
}

#[test]
fn each_of_many_timers_fires_once() {
    needs_root!();
    let source = "
        struct session { struct bpf_timer timer; };
        MAP(sessions, HASH, __u64, struct session, 100000, 0);
        __u64 made, fired, sum;
        static int expire(void *map, __u64 *key, struct session *session) { fired++; sum += *key; bpf_map_delete_elem(map, key); return 0; }
        PROGRAM(test) {
            __u64 key = made++;
            bpf_map_update_elem(&sessions, &key, &(struct session){}, BPF_NOEXIST);
            struct session *session = bpf_map_lookup_elem(&sessions, &key);
            if (!session || bpf_timer_init(&session->timer, &sessions, 1) || bpf_timer_set_callback(&session->timer, expire))
                return XDP_ABORTED;
            /* The first deadline is replaced, and must leave nothing behind. */
            bpf_timer_start(&session->timer, 1000000, 0);
            return bpf_timer_start(&session->timer, key * 7919 % 200 * 1000000, 0) ? XDP_ABORTED : XDP_DROP;
        }";
    let (loaded, count) = (object(source, &[]).load().unwrap(), 100_000);
    let mut runner = loaded.program("test").unwrap().runner().unwrap();
    (0..count).for_each(|_| assert_eq!(runner.run(&mut vec![0; 64]), Action::Drop));
    eventually(|| {
        runner.run_timers();
        loaded.global::<u64>("fired").unwrap() >= count
    });
    assert_eq!(
        ["fired", "sum"].map(|name| loaded.global::<u64>(name).unwrap()),
        [count, count * (count - 1) / 2]
    );
}

#[test]
fn long_programs_are_compiled_in_parts_and_agree() {
    needs_root!();
    let repeat = |count: usize, text: &dyn Fn(usize) -> String| (0..count).map(text).collect::<String>();
    let chain = repeat(3000, &|step| {
        format!(
            "x = x * {} + (x >> 7); {}",
            2 * step + 3,
            if step % 500 == 0 { "if (x % 7 == 0) return XDP_DROP;" } else { "" }
        )
    });
    let function = |number| {
        format!("__noinline int f{number}(__u32 key) {{ key += {number}; __u64 *seen = bpf_map_lookup_elem(&keys, &key);
            return seen ? ++*seen & 0 : bpf_map_update_elem(&keys, &key, &(__u64){{}}, 0); }}")
    };
    let calls = repeat(210, &|number| format!("note(f{number}(a.b[{}]));", number % 32));
    for source in [
        format!("PROGRAM(test) {{ __u64 x = a.q[0]; {chain} note(x); return XDP_TX; }}"),
        format!(
            "MAP(keys, HASH, __u32, __u64, 1000, 0); {} PROGRAM(test) {{ {calls} return XDP_TX; }}",
            repeat(210, &function)
        ),
    ] {
        agree(&object(&source, &[]), "test", "{}", &noise(100, 64..65));
    }
}
