//! Whatever can reach code or a map keeps it alive, and holds back nothing else.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::channel;

use uxdp::{Action, Burst, Engine, Replay};
use uxdp_testkit::faulty::Loopback;
use uxdp_testkit::needs_root;

use crate::{checked, engines, frames, object};

/// Sends every frame to the application.
const TO_SOCKET: &str = r#"
    MAP(sockets, XSKMAP, __u32, __u32, 1, 0);
    SEC("xdp") int test(struct xdp_md *ctx) { return bpf_redirect_map(&sockets, 0, XDP_PASS); }"#;

#[test]
fn a_timer_keeps_firing_after_its_program_is_replaced() {
    needs_root!();
    let maps = "struct alarm { struct bpf_timer timer; }; MAP(alarms, ARRAY, __u32, struct alarm, 1, 0); __u64 rings;";
    let arming = r#"
        static int ring(void *map, __u32 *key, struct alarm *alarm) {
            rings++;
            bpf_timer_set_callback(&alarm->timer, ring);
            bpf_timer_start(&alarm->timer, 1000, 0);
            return 0;
        }
        SEC("xdp") int test(struct xdp_md *ctx) {
            __u32 key = 0;
            struct alarm *alarm = bpf_map_lookup_elem(&alarms, &key);
            if (alarm && !bpf_timer_init(&alarm->timer, &alarms, 1))
                ring(&alarms, &key, alarm);
            return XDP_DROP;
        }"#;
    let idle =
        object(&format!("{maps} SEC(\"xdp\") int test(struct xdp_md *ctx) {{ return XDP_DROP; }}"), &[]);
    for (old, new) in engines(&object(&format!("{maps}{arming}"), &[])).iter().zip(engines(&idle)) {
        let replay = Replay::new(frames(&[vec![0; 64]]), u64::MAX);
        let workers = old.load().unwrap().program("test").unwrap().attach(replay).start().unwrap();
        let rings = || workers.program().loaded().global::<u64>("rings").unwrap();
        for _ in 0..3 {
            let before = rings();
            uxdp_testkit::eventually(|| rings() > before + 10);
            workers.replace(&new, "test", |_| Ok(())).unwrap();
        }
    }
}

#[test]
fn a_handler_may_redirect_through_a_map_of_its_own_and_drop_it() {
    let second = object(
        r#"MAP(devices, DEVMAP, __u32, __u32, 1, 0);
        SEC("xdp") int test(struct xdp_md *ctx) { return bpf_redirect_map(&devices, 0, 0); }"#,
        &[],
    );
    for is_kept in [true, false] {
        let (second, mut kept) = (second.clone().set_engine(Engine::Checked).clone(), Vec::new());
        let mut handler = Some(move |burst: &mut Burst| {
            let loaded = second.load().unwrap();
            loaded.map("devices").unwrap().set_device(0, 7, None).unwrap();
            assert_eq!(
                loaded.program("test").unwrap().runner().unwrap().run_burst(burst).count(Action::Redirect),
                10
            );
            kept.extend(is_kept.then_some(loaded));
        });
        let attachment = checked(TO_SOCKET).program("test").unwrap().attach(Loopback::new(7, 10));
        let stats =
            attachment.on_xsk("sockets", move |_| handler.take().unwrap()).start().unwrap().join().unwrap();
        let outcome = (stats.sent, stats.drops(uxdp::DropReason::NoTarget));
        assert_eq!(outcome, if is_kept { (10, 0) } else { (0, 10) });
    }
}

#[test]
fn a_handler_that_blocks_does_not_hold_back_reclamation() {
    let ((entered, has_entered), (release, is_released)) = (channel(), channel::<()>());
    let mut handler = Some(move |_: &mut Burst| _ = entered.send(()).map(|()| is_released.recv()));
    let attachment = checked(TO_SOCKET).program("test").unwrap().attach(Loopback::new(7, 1));
    let workers = attachment.on_xsk("sockets", move |_| handler.take().unwrap()).start().unwrap();
    has_entered.recv().unwrap();
    let (collector, garbage) = (uxdp_maps::Collector::local().unwrap(), std::sync::Arc::new(()));
    collector.defer_drop(garbage.clone());
    // Declared after the workers, so that a failure lets the handler go before it waits for them.
    let release = Some(release);
    uxdp_testkit::eventually(|| {
        collector.collect();
        std::sync::Arc::strong_count(&garbage) == 1
    });
    drop(release);
    assert_eq!(workers.join().unwrap().delivered, 1);
}

#[test]
fn a_program_array_holds_one_kind_whichever_is_prepared_first() {
    let mut object = object(
        r#"MAP(programs, PROG_ARRAY, __u32, __u32, 1, 0);
        SEC("xdp") int linear(struct xdp_md *ctx) { return XDP_DROP; }
        SEC("xdp.frags") int caller(struct xdp_md *ctx) { bpf_tail_call(ctx, &programs, 0); return XDP_PASS; }"#,
        &[],
    );
    object.set_engine(Engine::Checked);
    let fill = |loaded: &uxdp::Loaded| loaded.map("programs")?.set_program(0, &loaded.program("linear")?);
    assert!(fill(&object.load().unwrap()).unwrap_err().to_string().contains("not of the same kind"));
    let loaded = object.select(["linear"]).load().unwrap();
    fill(&loaded).unwrap();
    assert!(loaded.program("caller").unwrap_err().to_string().contains("holds `linear`"));
}

#[test]
fn a_key_that_another_thread_changes_is_read_once() {
    needs_root!();
    let source = r#"struct prefix { __u32 len, address; } key;
        MAP(routes, LPM_TRIE, struct prefix, __u32, 8, BPF_F_NO_PREALLOC);
        SEC("xdp") int test(struct xdp_md *ctx) {
            __u32 value = 1;
            return -(bpf_map_update_elem(&routes, &key, &value, 0) ?: bpf_map_delete_elem(&routes, &key));
        }"#;
    for object in engines(&object(source, &[])) {
        let (loaded, is_done) = (object.load().unwrap(), AtomicBool::new(false));
        let mut runner = loaded.program("test").unwrap().runner().unwrap();
        let codes = std::thread::scope(|scope| {
            // One length is valid, and the other is not.
            scope.spawn(|| {
                let lengths = [24u32, 4000].into_iter().cycle().take_while(|_| !is_done.load(Relaxed));
                lengths.for_each(|len| loaded.set_global("key", [len, 0]).unwrap());
            });
            let codes: Vec<_> = (0..50_000).map(|_| runner.try_run(&mut vec![0; 64])).collect();
            is_done.store(true, Relaxed);
            codes
        });
        assert!(codes.iter().all(|code| [0, libc::EINVAL, libc::ENOENT].contains(&(code.unwrap() as i32))));
        let routes = loaded.lpm_trie::<u32, u32>("routes").unwrap();
        assert!(routes.iter().all(|(_, len, _)| len == 0 || len == 24));
    }
}
