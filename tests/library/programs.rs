//! Every program in `tests/programs`, the examples and Debian's filters, on every engine and the kernel.

use uxdp::compare::{Comparison, Variation, Verdict};
use uxdp::{Error, Object};
use uxdp_testkit::{clang, needs_root, packets, skip, workloads};

use crate::{agree, frames, noise, object, with_ir};

fn all_agree(file: &str, state: &str) {
    let object = Object::from_bytes(&with_ir(&format!("#include \"{file}.c\""), &[])).unwrap();
    for program in object.programs() {
        if let Err(Error::Unsupported(why)) = object.clone().select([program]).load()
            && why.contains("this kernel lacks")
        {
            skip(&why);
            continue;
        }
        let sizes = if program.starts_with("fragmented") { 3000..9000 } else { 32..300 };
        agree(&object, program, state, &noise(1500, sizes));
    }
}

#[test]
fn packet_helpers() {
    needs_root!();
    let devices = r#"[{"key": 1, "value": 1}, {"key": 3, "value": 1}]"#;
    all_agree(
        "packet",
        &format!(
            r#"{{"devices": {devices}, "device_hash": {devices}, "cpus": [{{"key": 0, "value": 64}}]}}"#
        ),
    );
}

#[test]
fn map_helpers() {
    needs_root!();
    let state = r#"{
        "outer": [{"key": 3, "map": {"max_entries": 5}}],
        "outer_hash": [{"key": 1, "map": {"name": "first"}}, {"key": 4, "map": {"max_entries": 1}}],
        "bloom": [{"value": "000102030405060708090a0b0c"}],
        "stack": [{"value": 1}, {"value": 2}]
    }"#;
    all_agree("maps", state);
}

#[test]
fn control_flow() {
    needs_root!();
    all_agree("control", r#"{"steps": [{"key": 3, "program": "last"}]}"#);
}

#[test]
fn text_helpers() {
    needs_root!();
    all_agree("text", "{}");
}

#[test]
fn events_and_dynptrs() {
    needs_root!();
    all_agree("events", "{}");
}

#[test]
fn timers_and_cookies() {
    needs_root!();
    all_agree("timers", "{}");
}

#[test]
fn examples_on_every_instruction_set() {
    needs_root!();
    for name in ["macswap", "counter", "ping", "firewall", "conntrack", "balancer", "nat", "router", "digest"]
    {
        let workload = workloads::generate(name, 300, if name == "digest" { 1500 } else { 64 }).unwrap();
        let traffic = [workload.frames, packets::mixed(1000, 1)].concat();
        // Before v3 there is no atomic that returns a value.
        for cpu in ["-mcpu=v1", "-mcpu=v2", "-mcpu=v3", "-mcpu=v4"].into_iter().skip(if name == "nat" {
            2
        } else {
            0
        }) {
            let mut object =
                Object::from_bytes(&clang::compile_with_ir(&format!("#include \"{name}.c\""), &[cpu]))
                    .unwrap();
            // The oldest processors too, which compare buckets without AVX.
            if cpu == "-mcpu=v4" {
                object.set_cpu_level(1).unwrap();
            }
            agree(&object, name, &workload.state, &traffic);
        }
    }
}

#[test]
fn debians_filters_with_rules() {
    needs_root!();
    // Bits 0 and 1 match the source and the destination, and bits 2 and 3 TCP and UDP.
    let rules = [
        ("filter_ports", r#"[{"key": "00500000", "value": 6}, {"key": "00350000", "value": 9}]"#),
        ("filter_ipv4", r#"[{"key": "192.0.2.1", "value": 1}, {"key": "192.0.2.2", "value": 2}]"#),
        ("filter_ipv6", r#"[{"key": "2001:db8::3", "value": 3}]"#),
        ("filter_ethernet", r#"[{"key": "02:00:00:00:00:77", "value": 3}]"#),
    ];
    let mut traffic = packets::mixed(3000, 2);
    traffic.iter_mut().step_by(7).for_each(|frame| frame[5] = 0x77);
    for name in ["alw", "dny"]
        .into_iter()
        .flat_map(|mode| ["all", "eth", "ip", "tcp", "udp"].map(|kind| format!("xdpfilt_{mode}_{kind}")))
    {
        let object =
            Object::open(format!("/usr/lib/{}-linux-gnu/bpf/{name}.o", std::env::consts::ARCH)).unwrap();
        let loaded = object.load().unwrap();
        let present = rules
            .iter()
            .filter(|(map, _)| loaded.map(map).is_ok())
            .map(|(map, entries)| format!("\"{map}\": {entries}"));
        let state = format!("{{{}}}", present.collect::<Vec<_>>().join(","));
        agree(&object, &name, &state, &traffic);

        loaded.load_state(&state).unwrap();
        let mut runner = loaded.program(&name).unwrap().runner().unwrap();
        let verdicts: std::collections::HashSet<_> =
            traffic.iter().map(|frame| runner.run(&mut frame.clone())).collect();
        assert!(
            verdicts.contains(&uxdp::Action::Drop) && verdicts.contains(&uxdp::Action::Pass),
            "{name}: the rules never matter"
        );
    }
}

fn diff(source: &str) -> Verdict {
    Comparison::new(&object(source, &[]), "test", frames(&noise(2000, 32..64))).diff().unwrap()
}

#[test]
fn diff_finds_planted_differences() {
    needs_root!();
    // Addresses are the one thing that a program can see to be different.
    let planted = |body: &str| match diff(&format!(
        "PROGRAM(test) {{ __u64 top = OPAQUE((long)notes); notes[9] = top; top = *(volatile __u64 *)&notes[9] >> 63; notes[9] = 0; {body} }}"
    )) {
        Verdict::Different(first) => first,
        other => panic!("{other:?}"),
    };
    let verdict = planted("return ++notes[0] == 70 ? top : 1;");
    assert_eq!((verdict.packet, &*verdict.kernel, &*verdict.uxdp), (Some(70), "drop (1)", "aborted (0)"));
    assert_eq!(
        planted("return bpf_xdp_store_bytes(ctx, 5, &top, 1);").what,
        "the frame of packet 1, from byte 5"
    );
    assert_eq!(planted("notes[1] = top; return 2;").map.as_deref(), Some(".bss"));
    // A clock is no excuse for another difference.
    assert_eq!(planted("notes[1] = bpf_ktime_get_ns(); return top;").packet, Some(1));
}

#[test]
fn diff_names_what_varies_in_the_kernel_too() {
    needs_root!();
    let cases = [
        ("PROGRAM(test) { return note(bpf_ktime_get_ns()) && bpf_get_prandom_u32() + 1ull; }", Variation::Time),
        ("PROGRAM(test) { return bpf_get_prandom_u32() & 1; }", Variation::Randomness),
        // The kernel evicts in batches. With this size it ends short of full, where uxdp does not.
        ("MAP(lru, LRU_HASH, __u64, __u64, 509, 0); PROGRAM(test) { return bpf_map_update_elem(&lru, a.q, a.q, 0); }", Variation::Eviction),
        (
            "SIZED_MAP(seen, BLOOM_FILTER, 0, 8, 300);
             PROGRAM(test) { return bpf_map_peek_elem(&seen, (void *)a.q) ? bpf_map_push_elem(&seen, a.q, 0) : 1; }",
            Variation::FalsePositives,
        ),
        (
            "MAP(hash, HASH, __u8, __u8, 64, 0);
             static long first(void *map, __u8 *key, __u8 *value, void *unused) { note(*key); return 1; }
             PROGRAM(test) { bpf_map_update_elem(&hash, a.b, a.b, 0); return bpf_for_each_map_elem(&hash, first, NULL, 0); }",
            Variation::HashOrder,
        ),
    ];
    for (source, cause) in cases {
        let verdict = diff(source);
        assert!(
            matches!(&verdict, Verdict::Explained(_, causes) if *causes == [cause]),
            "{cause}: {verdict:?}"
        );
    }
}
