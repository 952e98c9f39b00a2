//! The public API, as an application uses it.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use uxdp::maps::possible_cpus;
use uxdp::{Action, Error, Object, Replay};
use uxdp_testkit::packets::Flow;
use uxdp_testkit::{clang, needs_root, workloads};

use crate::{checked, engines, frames, noise, object};

/// Counts the calling thread's allocations.
struct Counting;

thread_local!(static ALLOCATIONS: std::cell::Cell<usize> = const { std::cell::Cell::new(0) });

// SAFETY: it leaves the work to the system's allocator.
unsafe impl std::alloc::GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: std::alloc::Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { std::alloc::System.alloc(layout) }
    }

    unsafe fn dealloc(&self, address: *mut u8, layout: std::alloc::Layout) {
        // SAFETY: the caller's promise.
        unsafe { std::alloc::System.dealloc(address, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn typed_handles_steer_a_running_program() {
    let mut object = Object::from_bytes(&clang::example("firewall")).unwrap();
    let loaded =
        object.set_engine(uxdp::Engine::Checked).set_global("drop_fragments", 1u8).unwrap().load().unwrap();
    let (blocked, closed) = (
        loaded.hash_map::<[u8; 4], u64>("blocked").unwrap(),
        loaded.per_cpu_hash_map::<[u8; 4], u64>("closed").unwrap(),
    );
    let mut runner = loaded.program("firewall").unwrap().runner_on(0).unwrap();
    let flow = Flow::to([192, 0, 2, 1], &mut fastrand::Rng::with_seed(1));
    assert_eq!(runner.run(&mut flow.frame(64)), Action::Pass);
    blocked.insert(&flow.source, &10).unwrap();
    assert_eq!(runner.run(&mut flow.frame(64)), Action::Drop);
    assert_eq!(blocked.iter().collect::<Vec<_>>(), [(flow.source, 11)]);
    assert!(blocked.remove(&flow.source).unwrap() && !blocked.remove(&flow.source).unwrap());

    closed.insert(&[0, 80, 6, 0], &[5]).unwrap();
    assert_eq!(runner.run(&mut flow.frame(64)), Action::Drop);
    assert_eq!(
        closed.get(&[0, 80, 6, 0]).unwrap().unwrap().iter().sum::<u64>(),
        5 * u64::from(possible_cpus()) + 1
    );

    let mut fragment = flow.frame(64);
    fragment[20] = 0x20;
    loaded.set_global("fragments_dropped", 40u64).unwrap();
    assert_eq!(
        (runner.run(&mut fragment), loaded.global::<u64>("fragments_dropped").unwrap()),
        (Action::Drop, 41)
    );
    assert_eq!(runner.try_run(&mut vec![0; 13]), Err(uxdp::Misfit::TooShort));

    let message = |error: Error| error.to_string();
    assert!(message(loaded.map("bloked").unwrap_err()).contains("blocked, closed"));
    assert!(
        message(loaded.hash_map::<u32, u32>("blocked").unwrap_err())
            .contains("has 8 bytes, but the Rust type has 4")
    );
    assert!(message(loaded.array::<u64>("blocked").unwrap_err()).contains("not an array"));
    assert!(message(loaded.set_global("drop_fragments", 0u8).unwrap_err()).contains("frozen"));
}

#[test]
fn packets_cost_no_allocation() {
    needs_root!();
    let mut object = Object::from_bytes(&clang::example("nat")).unwrap();
    object.set_max_entries("connections", 5000).unwrap();
    // Taking a profile allocates, so this traffic ends before the first.
    let traffic = workloads::generate("churn", 16_000, 64).unwrap().frames;
    for hot_path in [uxdp::HotPath::Auto, uxdp::HotPath::Off] {
        let program = object.set_hot_path(hot_path).load().unwrap().program("nat").unwrap();
        if program.can_train() {
            program.train(&frames(&traffic), None).unwrap();
        }
        let (mut runner, mut buffer) = (program.runner().unwrap(), uxdp::BurstBuffer::new());
        let mut allocations = traffic.chunks(64).map(|burst| {
            buffer.clear();
            burst.iter().for_each(|frame| buffer.push(frame).unwrap());
            assert_eq!(runner.run_burst(buffer.burst()).count(Action::Tx), 64);
            ALLOCATIONS.get()
        });
        assert_eq!(allocations.nth(10), allocations.last());
    }
}

#[test]
fn workers_share_maps_with_a_busy_control_plane() {
    needs_root!();
    let source = "
        struct pair { __u64 left, right; };
        MAP(config, HASH, __u32, struct pair, 1, 0);
        MAP(seen, PERCPU_ARRAY, __u32, __u64, 1, 0);
        __u64 total;
        PROGRAM(test) {
            __u32 zero = 0;
            volatile struct pair *pair = bpf_map_lookup_elem(&config, &zero);
            __u64 *count = bpf_map_lookup_elem(&seen, &zero);
            if (count) ++*count;
            __sync_fetch_and_add(&total, 1);
            return pair ? XDP_TX : XDP_ABORTED;
        }";
    let loaded = object(source, &[]).load().unwrap();
    let (config, stop) = (loaded.hash_map::<u32, [u64; 2]>("config").unwrap(), AtomicBool::new(false));
    config.insert(&0, &[0, 0]).unwrap();
    let allowed = rustix::thread::sched_getaffinity(None).unwrap();
    let cpus = (0..possible_cpus()).filter(|cpu| allowed.is_set(*cpu as usize)).take(2);
    let stats = std::thread::scope(|scope| {
        scope.spawn(|| {
            (0u64..)
                .take_while(|_| !stop.load(Relaxed))
                .for_each(|round| config.insert(&0, &[round, round]).unwrap())
        });
        let stats = loaded
            .program("test")
            .unwrap()
            .attach(Replay::new(frames(&noise(1000, 64..65)), 3001))
            .cpus(cpus)
            .start()
            .and_then(uxdp::Workers::join);
        stop.store(true, Relaxed);
        stats.unwrap()
    });
    // An entry that is only ever replaced is never missing.
    assert_eq!((stats.packets, stats.count(Action::Tx), stats.sent), (3_001_000, 3_001_000, 3_001_000));
    assert_eq!(loaded.global::<u64>("total").unwrap(), stats.packets);
    assert_eq!(
        loaded.per_cpu_array::<u64>("seen").unwrap().get(0).unwrap().iter().sum::<u64>(),
        stats.packets
    );
}

#[test]
fn a_tail_call_follows_its_slot_while_it_runs() {
    needs_root!();
    let source = "
        SIZED_MAP(next, PROG_ARRAY, 4, 4, 1);
        SEC(\"xdp\") int first(struct xdp_md *ctx) { bpf_tail_call(ctx, &next, 0); return XDP_PASS; }
        SEC(\"xdp\") int drop(struct xdp_md *ctx) { return XDP_DROP; }
        SEC(\"xdp\") int send(struct xdp_md *ctx) { return XDP_TX; }
        SEC(\"xdp.frags\") int other(struct xdp_md *ctx) { return XDP_TX; }";
    for object in engines(&object(source, &[])) {
        let loaded = object.load().unwrap();
        let (next, program) = (loaded.map("next").unwrap(), |name| loaded.program(name).unwrap());
        let workers =
            program("first").attach(Replay::new(frames(&noise(64, 64..65)), u64::MAX)).start().unwrap();
        for (name, action) in [(Some("drop"), Action::Drop), (Some("send"), Action::Tx), (None, Action::Pass)]
            .into_iter()
            .cycle()
            .take(30)
        {
            name.map_or_else(|| next.remove(&[0; 4]).map(drop), |name| next.set_program(0, &program(name)))
                .unwrap();
            let (before, deadline) =
                (workers.stats().count(action), Instant::now() + Duration::from_secs(20));
            while workers.stats().count(action) == before {
                assert!(!workers.wait(Duration::from_micros(100)) && Instant::now() < deadline);
            }
        }
        assert_eq!(workers.stats().count(Action::Aborted), 0);
        assert!(next.set_program(0, &program("other")).unwrap_err().to_string().contains("same kind"));
    }
}

#[test]
fn clocks_lie_between_the_kernels_readings() {
    needs_root!();
    let source = "PROGRAM(test) {
        __u64 times[] = {bpf_ktime_get_ns(), bpf_ktime_get_boot_ns(), bpf_ktime_get_coarse_ns(), bpf_get_prandom_u32()};
        return bpf_xdp_store_bytes(ctx, 0, times, sizeof(times));
    }";
    for object in engines(&object(source, &[])) {
        let mut runner = object.load().unwrap().program("test").unwrap().runner().unwrap();
        let now = || {
            [libc::CLOCK_MONOTONIC, libc::CLOCK_BOOTTIME, libc::CLOCK_MONOTONIC_COARSE]
                .map(uxdp_vm::clock::now)
        };
        let (mut last, mut bits) = ([0; 4], [0u32; 32]);
        for _ in 0..50_000 {
            let (before, mut packet) = (now(), vec![0; 32]);
            runner.run(&mut packet);
            let (after, seen): (_, [u64; 4]) = (now(), bytemuck::pod_read_unaligned(&packet));
            // Between readings the clock is extrapolated, to within two microseconds.
            assert!(
                (0..3).all(|clock| (last[clock].max(before[clock] - 2000)..=after[clock] + 2000)
                    .contains(&seen[clock])),
                "{before:?} {seen:?} {after:?}"
            );
            bits.iter_mut().enumerate().for_each(|(bit, count)| *count += (seen[3] >> bit & 1) as u32);
            last = seen;
        }
        assert!(bits.iter().all(|count| (24_000..26_000).contains(count)), "{bits:?}");
    }
}

#[test]
fn timers_fire_rearm_and_end_with_their_entry() {
    needs_root!();
    let source = "
        struct alarm { __u64 rings; struct bpf_timer timer; };
        MAP(alarms, HASH, __u32, struct alarm, 4, 0);
        __u64 rings[2];
        static int ring(void *map, __u32 *key, struct alarm *alarm) {
            rings[*key & 1]++;
            if (++alarm->rings < 3) bpf_timer_start(&alarm->timer, 1000, 0);
            return 0;
        }
        PROGRAM(test) {
            struct alarm fresh = {}, *alarm;
            bpf_map_update_elem(&alarms, a.w, &fresh, 0);
            if (!(alarm = bpf_map_lookup_elem(&alarms, a.w))) return 1;
            long failed = bpf_timer_init(&alarm->timer, &alarms, 1) | bpf_timer_set_callback(&alarm->timer, ring) | bpf_timer_start(&alarm->timer, 1000, 0);
            return a.w[0] ? bpf_map_delete_elem(&alarms, a.w) : failed;
        }";
    for object in engines(&object(source, &[])) {
        let loaded = object.load().unwrap();
        let mut runner = loaded.program("test").unwrap().runner().unwrap();
        assert_eq!([1, 0].map(|key| runner.try_run(&mut vec![key; 32])), [Ok(0); 2]);
        for _ in 0..10 {
            std::thread::sleep(Duration::from_millis(1));
            runner.run_timers();
        }
        assert_eq!(loaded.global::<[u64; 2]>("rings").unwrap(), [3, 0]);
    }
}

#[test]
fn events_arrive_decoded_and_losses_are_counted() {
    let loaded = checked(
        "enum kind { QUIET, LOUD };
         struct event { __be16 port; enum kind kind : 4; __s8 level : 4; char name[5]; } *type_of_event;
         SIZED_MAP(ring, RINGBUF, 0, 0, 4096);
         PROGRAM(test) { struct event event = {bpf_htons(443), LOUD, -2, \"ab\"}; return !bpf_ringbuf_output(&ring, &event, sizeof(event), 0); }",
    );
    let mut runner = loaded.program("test").unwrap().runner_on(0).unwrap();
    let sent = (0..300).filter(|_| runner.try_run(&mut vec![0; 64]) == Ok(1)).count();
    let mut events = loaded.map("ring").unwrap().events().unwrap();
    let first = events.next().unwrap();
    assert_eq!(
        loaded.decode("struct event", &first.data).unwrap(),
        r#"{"port":443,"kind":"LOUD","level":-2,"name":"ab"}"#
    );
    assert_eq!((sent, events.by_ref().count(), events.lost()), (255, 254, 45));
    assert_eq!(events.next_within(Duration::from_millis(1)), None);
}
