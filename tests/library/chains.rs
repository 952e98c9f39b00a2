//! Several objects as one.

use serde_json::json;
use uxdp::{Action, Chain, Engine, Object, Replay};
use uxdp_testkit::{clang, needs_root};

use crate::{InKernel, agree, frames, noise, object, open_compiled};

/// Each link has the same names. It counts its packets, marks them, and ends some with a verdict of its own.
fn link(number: u32) -> String {
    format!(
        r#"struct {{ __uint(type, BPF_MAP_TYPE_HASH); __uint(max_entries, 256); __type(key, __u32); __type(value, __u32); }} seen SEC(".maps");
        __u32 total;
        __noinline int mix(int byte) {{ return byte * {number} + ++total; }}
        static __noinline __u32 remember(__u32 key) {{
            __u32 one = 1, *count = bpf_map_lookup_elem(&seen, &key);
            return count ? ++*count : bpf_map_update_elem(&seen, &key, &one, BPF_ANY);
        }}
        SEC("xdp") int test(struct xdp_md *ctx) {{
            __u8 *bytes = (void *)(long)ctx->data;
            if (bytes + 16 > (__u8 *)(long)ctx->data_end)
                return XDP_ABORTED;
            __u8 choice = bytes[{number}];
            bytes[8 + {number}] = mix(choice) + remember(choice);
            bpf_xdp_adjust_head(ctx, 1);
            return choice < 60 ? choice % 7 : XDP_PASS;
        }}"#
    )
}

fn chain_of(objects: &[Object]) -> Object {
    objects[1..]
        .iter()
        .fold(Chain::new(&objects[0], "test"), |chain, next| chain.then(next, "test"))
        .link()
        .unwrap()
}

#[test]
fn a_chain_equals_the_kernels_programs_in_turn() {
    needs_root!();
    let (sources, list) = ([1, 2, 3].map(link), noise(600, 15..100));
    let whole = chain_of(&sources.each_ref().map(|source| object(source, &[])));
    agree(&whole, Chain::PROGRAM, "{}", &list);

    let compiled = open_compiled(&whole.compile(None).unwrap()).unwrap();
    let resized = compiled.clone().set_max_entries("seen", 300).unwrap().clone();
    for whole in [compiled, resized, whole] {
        let (in_kernel, loaded, mut counts) =
            (sources.each_ref().map(|source| InKernel::new(source)), whole.load().unwrap(), [[0; 5]; 3]);
        let mut runner = loaded.program(Chain::PROGRAM).unwrap().runner().unwrap();
        for frame in &list {
            let (mut expected, mut own) = ((Action::Pass as u32, frame.clone()), frame.clone());
            for (program, counts) in in_kernel.iter().zip(&mut counts) {
                if expected.0 == Action::Pass as u32 {
                    expected = program.run(&expected.1);
                    counts[Action::from_code(expected.0) as usize] += 1;
                }
            }
            assert_eq!((runner.try_run(&mut own).unwrap(), own), expected);
        }
        let stats = loaded.chain_stats();
        assert_eq!(
            Vec::from_iter(stats.iter().map(|each| each.name())),
            ["test", "test-2:test", "test-3:test"]
        );
        assert_eq!(
            Vec::from_iter(
                stats.iter().map(|each| Vec::from_iter(Action::ALL.iter().map(|action| each.count(*action))))
            ),
            counts
        );
        assert!(counts[2].iter().all(|count| *count > 0));
    }
}

const PINNED: &str = r#"struct { __uint(type, BPF_MAP_TYPE_ARRAY); __uint(max_entries, ENTRIES); __type(key, __u32); __type(value, __u32);
        __uint(pinning, LIBBPF_PIN_BY_NAME); } shared SEC(".maps");
    struct { __uint(type, BPF_MAP_TYPE_PROG_ARRAY); __uint(max_entries, 1); __type(key, __u32); __type(value, __u32); } next SEC(".maps");
    SEC("xdp") int test(struct xdp_md *ctx) {
        __u32 zero = 0, *count = bpf_map_lookup_elem(&shared, &zero);
        if (count)
            ++*count;
        bpf_tail_call(ctx, &next, 0);
        return XDP_PASS;
    }"#;

#[test]
fn objects_share_pinned_maps_and_fill_each_others_program_arrays() {
    needs_root!();
    let [first, larger] = ["-DENTRIES=1", "-DENTRIES=2"].map(|flag| object(PINNED, &[flag]));
    let callee = object(r#"SEC("xdp") int callee(void *ctx) { return XDP_PASS; }"#, &["-g0"]);
    let macswap = Object::from_bytes(&clang::example("macswap")).unwrap();
    let whole = Chain::new(&first, "test")
        .then(&first, "test")
        .then(&callee, "callee")
        .with(&macswap)
        .link()
        .unwrap();
    // A callee's pass goes on with the next program of the chain.
    let state =
        json!({"next": [{"key": 0, "program": "callee"}], "test-2:next": [{"key": 0, "program": "macswap"}]})
            .to_string();
    agree(&whole, Chain::PROGRAM, &state, &noise(10, 60..70));
    let loaded = whole.load().unwrap();
    loaded.load_state(state).unwrap();
    assert_eq!(loaded.program(Chain::PROGRAM).unwrap().runner().unwrap().run(&mut vec![0; 64]), Action::Tx);
    assert_eq!(loaded.map("shared").unwrap().get(&[0; 4]).unwrap(), Some(vec![2, 0, 0, 0]));

    for (chain, why) in [
        (Chain::new(&first, "test").then(&larger, "test"), "they pin map `shared` by name"),
        (Chain::new(&first, "test").then(&callee, "other"), "no XDP program `other`"),
        (Chain::new(&whole, "test").with(&first), "made of several already"),
        ((0..16).fold(Chain::new(&callee, "callee"), |chain, _| chain.then(&callee, "callee")), "at most 16"),
    ] {
        let error = chain.link().unwrap_err().to_string();
        assert!(error.contains(why), "{error}");
    }
}

#[test]
fn a_link_keeps_its_state_when_another_leaves() {
    let folder = tempfile::tempdir().unwrap();
    let [first, second, third] = ["first", "second", "third"].map(|name| {
        let (path, source) = (
            folder.path().join(name),
            if name == "first" {
                "SEC(\"xdp\") int test(void *ctx) { return XDP_PASS; }".into()
            } else {
                link(1)
            },
        );
        std::fs::write(&path, crate::compile(&source, &[])).unwrap();
        Object::open(path).unwrap().set_engine(Engine::Checked).clone()
    });
    let pins = folder.path().join("pins");
    chain_of(&[second.clone(), third.clone()]).pin(&pins).load().unwrap();
    for mut other in [chain_of(&[third.clone(), second.clone()]), third.clone()] {
        let error = other.pin(&pins).load().unwrap_err().to_string();
        assert!(error.contains("pinned map `third:.bss` would be called `.bss`"), "{error}");
    }

    let loaded = chain_of(&[first.clone(), second.clone(), third.clone()]).load().unwrap();
    loaded
        .load_state(r#"{"third:seen": [{"key": 7, "value": 3}], "second:seen": [{"key": 7, "value": 2}]}"#)
        .unwrap();
    loaded.set_global("third:total", 30u32).unwrap();
    let workers =
        loaded.program(Chain::PROGRAM).unwrap().attach(Replay::new(frames(&[]), 1)).start().unwrap();
    for (next, program, prefix) in [
        (chain_of(&[second.clone(), third.clone()]), Chain::PROGRAM, "third:"),
        (third.clone(), "test", ""),
        (chain_of(&[second, third.clone()]), Chain::PROGRAM, "third:"),
        (chain_of(&[first, third]), Chain::PROGRAM, ""),
    ] {
        let next = workers.replace(&next, program, |_| Ok(())).unwrap();
        let seen = next.hash_map::<u32, u32>(&format!("{prefix}seen")).unwrap();
        assert_eq!(
            (seen.get(&7).unwrap(), next.global::<u32>(&format!("{prefix}total")).unwrap()),
            (Some(3), 30)
        );
    }
}
