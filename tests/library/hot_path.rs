//! Hot paths: their plans, and how they come and go under live traffic. `random/hot.rs` has their results.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use uxdp::{Action, BurstBuffer, Emit, HotPath, Loaded, Object, Program, Runner};
use uxdp_testkit::{clang, eventually, needs_root, workloads};

use crate::{agree, frames, noise, object, open_compiled};

fn trained(object: &Object, name: &str, state: &str, traffic: &[Vec<u8>]) -> Program {
    let loaded = object.clone().set_hot_path(HotPath::On).load().unwrap();
    loaded.load_state(state).unwrap();
    let program = loaded.program(name).unwrap();
    program.train(&frames(traffic), None).unwrap();
    program
}

/// Runs some frames in bursts, and returns their verdicts and how many finished on the hot path.
fn run(runner: &mut Runner, traffic: &[Vec<u8>]) -> (Vec<Action>, usize) {
    let (mut buffer, mut verdicts, mut hot) = (BurstBuffer::new(), Vec::new(), 0);
    for burst in traffic.chunks(uxdp::Burst::CAPACITY) {
        buffer.clear();
        burst.iter().for_each(|frame| buffer.push(frame).unwrap());
        runner.run_burst(buffer.burst());
        verdicts.extend(buffer.burst().packets().map(|packet| packet.action()));
        hot += runner.hot_packets();
    }
    (verdicts, hot)
}

/// Each file in `tests/plans` has a program `test`, and comments in the syntax of the `filecheck` crate that its
/// plan must match. A program `fill` runs first, on the same random frames.
#[test]
fn each_case_is_planned_as_its_comments_say_and_agrees_with_the_kernel() {
    needs_root!();
    let (folder, traffic) = (
        std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/plans")).unwrap(),
        noise(2000, 64..65),
    );
    for path in folder.map(|entry| entry.unwrap().path()) {
        let source = std::fs::read_to_string(&path).unwrap();
        let object = object(&source, &[]);
        let loaded = object.load().unwrap();
        run(&mut loaded.program("fill").unwrap().runner().unwrap(), &traffic);
        let mut state = Vec::new();
        loaded.dump_state(&mut state).unwrap();
        let state = String::from_utf8(state).unwrap();

        let plan = trained(&object, "test", &state, &traffic).emit(Emit::Plan).unwrap();
        let checker = filecheck::CheckerBuilder::new().text(&source).unwrap().finish();
        let (matches, explanation) = checker.explain(&plan, filecheck::NO_VARIABLES).unwrap();
        assert!(matches && !checker.is_empty(), "{}:\n{explanation}", path.display());
        agree(&object, "test", &state, &[&traffic[..], &noise(500, 14..100)].concat());
    }
}

#[test]
fn a_plan_foresees_the_calls_that_fail() {
    needs_root!();
    let traffic = noise(1000, 64..65);
    let (key, prefix) = ("&a.q[0]", "&(struct prefix){32, a.q[0]}");
    let update = |key| format!("bpf_map_update_elem(&map, {key}, &a.q[1], 0)");
    let ring =
        "struct { __uint(type, BPF_MAP_TYPE_RINGBUF); __uint(max_entries, 4096); } map SEC(\".maps\");";
    for (map, fails) in [
        ("MAP(map, HASH, __u64, __u64, 100, 0);", update(key)),
        ("MAP(map, ARRAY, __u32, __u64, 100, 0);", update(key)),
        ("MAP(map, ARRAY, __u32, __u64, 100, 0);", "bpf_map_delete_elem(&map, &(__u32){0})".into()),
        (
            "struct prefix { __u32 len, addr; }; MAP(map, LPM_TRIE, struct prefix, __u64, 100, 1);",
            update(prefix),
        ),
        (ring, "bpf_ringbuf_output(&map, &(__u64){1}, 8, 0)".into()),
        (
            ring,
            "({ void *at = bpf_ringbuf_reserve(&map, 8, 0); if (at) bpf_ringbuf_submit(at, 0); !at; })"
                .into(),
        ),
        (
            "MAP(map, PERF_EVENT_ARRAY, __u32, __u32, 0, 0);",
            "bpf_perf_event_output(ctx, &map, BPF_F_CURRENT_CPU, &(__u64){1}, 8)".into(),
        ),
    ] {
        let source = format!(
            "{map} __u64 failures; PROGRAM(test) {{ if (!({fails})) return XDP_TX; failures++; return XDP_DROP; }}"
        );
        let program = object(&source, &[]).set_hot_path(HotPath::On).load().unwrap().program("test").unwrap();
        let mut runner = program.runner().unwrap();
        // This fills the map.
        run(&mut runner, &traffic[..400]);
        program.train(&frames(&traffic[400..]), None).unwrap();
        assert_eq!(run(&mut runner, &traffic[400..]), (vec![Action::Drop; 600], 600), "{source}");
    }
}

#[test]
fn training_fills_a_map_no_further_than_its_capacity() {
    needs_root!();
    let source = "MAP(map, HASH, __u64, __u64, 250, 0); __u64 failures;
        PROGRAM(test) { if (!bpf_map_update_elem(&map, &a.q[0], &a.q[1], 0)) return XDP_TX; failures++; return XDP_DROP; }";
    let traffic: Vec<_> = (0..1000u64).map(|key| key.to_le_bytes().repeat(8)).collect();
    let plan = trained(&object(source, &[]), "test", "{}", &traffic).emit(Emit::Plan).unwrap();
    assert!(plan.contains("path 1: 75.0%") && plan.contains("path 2: 25.0%"), "{plan}");
}

#[test]
fn training_changes_no_map() {
    needs_root!();
    let (traffic, nat) = (
        workloads::generate("churn", 500, 64).unwrap().frames,
        Object::from_bytes(&clang::example("nat")).unwrap(),
    );
    let program = trained(&nat, "nat", "{}", &[&traffic[..], &traffic].concat());
    assert!(
        program.emit(Emit::Plan).unwrap().contains("path 2: 50.0%"),
        "the second half sees the first half's flows"
    );
    let mut states = [Vec::new(), Vec::new()];
    program.loaded().dump_state(&mut states[0]).unwrap();
    nat.load().unwrap().dump_state(&mut states[1]).unwrap();
    assert_eq!(states[0], states[1]);
}

#[test]
fn live_traffic_gets_a_hot_path_and_another_when_it_changes() {
    needs_root!();
    let source = "__u64 seen[2]; PROGRAM(test) { if (a.b[0]) { seen[0] += bpf_get_prandom_u32(); return XDP_TX; } seen[1]++; return XDP_DROP; }";
    let mut runner = object(source, &[])
        .set_hot_path(HotPath::On)
        .load()
        .unwrap()
        .program("test")
        .unwrap()
        .runner()
        .unwrap();
    for (byte, verdict) in [(1, Action::Tx), (0, Action::Drop)] {
        let traffic = vec![vec![byte; 64]; 4096];
        assert_eq!(run(&mut runner, &traffic[..64]).1, 0);
        eventually(|| {
            let (verdicts, hot) = run(&mut runner, &traffic);
            assert_eq!(verdicts, [verdict; 4096]);
            hot == traffic.len()
        });
    }
}

#[test]
fn a_tail_call_is_followed_only_while_its_slot_has_that_program() {
    needs_root!();
    let source = r#"
        MAP(next, PROG_ARRAY, __u32, __u32, 2, 0);
        PROGRAM(drop) { return XDP_DROP; }
        PROGRAM(send) { return XDP_TX; }
        PROGRAM(test) { bpf_tail_call(ctx, &next, 0); bpf_tail_call(ctx, &next, 1); return XDP_PASS; }"#;
    let (slot, traffic) =
        (|key, name| format!(r#"{{"next": [{{"key": {key}, "program": "{name}"}}]}}"#), noise(64, 64..65));
    let program = trained(&object(source, &[]), "test", &slot(1, "drop"), &traffic);
    let mut runner = program.runner().unwrap();
    assert_eq!(run(&mut runner, &traffic), (vec![Action::Drop; 64], 64));
    for (key, name, verdict, hot) in
        [(1, "send", Action::Tx, 0), (1, "drop", Action::Drop, 64), (0, "send", Action::Tx, 0)]
    {
        program.loaded().load_state(slot(key, name)).unwrap();
        assert_eq!(run(&mut runner, &traffic), (vec![verdict; 64], hot));
    }
}

#[test]
fn a_later_write_is_never_seen_without_an_earlier_one() {
    needs_root!();
    const KEYS: u32 = 1000;
    let source = "
        MAP(first, HASH, __u32, __u64, 100000, 0);
        MAP(second, LRU_HASH, __u32, __u64, 100000, 0);
        __u64 newest[1024];
        PROGRAM(test) {
            __u32 index = a.w[0] % 1024, key = index;
            __u64 *later = bpf_map_lookup_elem(&second, &key), round = later ? *later : 0;
            __u64 *earlier = bpf_map_lookup_elem(&first, &key);
            if (!later || !earlier || *earlier < round || round < newest[index])
                return XDP_ABORTED;
            newest[index] = round;
            return XDP_DROP;
        }";
    let write = |loaded: &Loaded, round: u64| {
        let maps = ["first", "second"]
            .map(|name| uxdp::maps::HashMap::<u32, u64>::try_from(loaded.map(name).unwrap()).unwrap());
        (0..KEYS).for_each(|key| maps.iter().for_each(|map| map.insert(&key, &round).unwrap()));
    };
    let loaded = object(source, &[]).set_hot_path(HotPath::On).load().unwrap();
    write(&loaded, 0);
    // Each key comes twice in a row, so that successive packets of one burst are compared too.
    let traffic: Vec<_> = (0..2 * KEYS).map(|index| (index / 2).to_ne_bytes().repeat(16)).collect();
    let program = loaded.program("test").unwrap();
    program.train(&frames(&traffic), None).unwrap();
    assert_eq!(program.emit(Emit::Plan).unwrap().matches("begun in stage 1").count(), 2);
    let (mut runner, is_done) = (program.runner().unwrap(), AtomicBool::new(false));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            (1..300).for_each(|round| write(&loaded, round));
            is_done.store(true, Relaxed);
        });
        while !is_done.load(Relaxed) {
            assert_eq!(run(&mut runner, &traffic), (vec![Action::Drop; traffic.len()], traffic.len()));
        }
    });
}

#[test]
fn a_compiled_file_carries_its_hot_path() {
    needs_root!();
    let (workload, router) = (
        workloads::generate("router", 1000, 64).unwrap(),
        Object::from_bytes(&clang::example("router")).unwrap(),
    );
    let file =
        trained(&router, "router", &workload.state, &workload.frames).loaded().compile(Some(1)).unwrap();
    let loaded = open_compiled(&file).unwrap().set_hot_path(HotPath::On).load().unwrap();
    loaded.load_state(&workload.state).unwrap();
    let program = loaded.program("router").unwrap();
    assert!(!program.can_train() && program.emit(Emit::Plan).unwrap().contains("stage 2"));
    assert_eq!(run(&mut program.runner().unwrap(), &workload.frames), (vec![Action::Tx; 1000], 1000));
}
