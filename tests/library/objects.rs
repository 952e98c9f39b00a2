//! Loading: the many forms of objects, what is refused, and damage.

use uxdp::{Engine, Error, Object};
use uxdp_maps::MapKind;
use uxdp_testkit::{clang, needs_root};
use uxdp_vm::helpers::Helper;

use crate::{agree, noise, object};

#[test]
fn legacy_maps_any_section_and_other_program_types() {
    needs_root!();
    let source = r#"
        struct legacy { __u32 type, key, value, entries, flags, id, pinning; };
        struct legacy first SEC("maps") = {BPF_MAP_TYPE_HASH, 1, 8, 9, 0, 0, 2};
        static struct legacy second SEC("maps") = {BPF_MAP_TYPE_ARRAY, 4, 8, 2};
        struct legacy unused SEC("maps") = {BPF_MAP_TYPE_SOCKMAP, 4, 4, 2};
        static __u64 hidden = 5;
        static __noinline __u64 twice(__u64 value) { return OPAQUE(2 * value) + hidden++; }
        PROGRAM_IN("anything at all", odd) { return bpf_map_update_elem(&first, a.b, a.q, 0) + twice(a.b[1]); }
        PROGRAM_IN("anything at all", neighbour) { __u32 one = 1; return bpf_map_update_elem(&second, &one, a.q, 0) + "text"[a.b[0] & 3]; }
        SEC("?xdp") int optional(struct xdp_md *ctx) { return twice(1); }
        SEC("xdp/devmap") int egress(struct xdp_md *ctx) { return ctx->egress_ifindex; }
        SEC("tc") int classifier(struct __sk_buff *skb) { return skb->mark; }
        SEC("kprobe/x") int probe(void *ctx) { return bpf_get_current_pid_tgid(); }"#;
    for debug in ["-g", "-g0"] {
        let object = object(source, &[debug]);
        assert_eq!(object.programs().collect::<Vec<_>>(), ["odd", "neighbour", "optional", "egress"]);
        assert_eq!(
            object.skipped().map(|(name, _)| name).collect::<Vec<_>>(),
            ["classifier", "probe", "unused"]
        );
        object.load().unwrap();
        ["odd", "neighbour", "optional", "egress"]
            .iter()
            .for_each(|name| agree(&object, name, "{}", &noise(50, 32..64)));
    }
}

/// Older kernels verify neither.
#[test]
fn deep_stacks_and_wide_results() {
    needs_root!();
    let source = r#"
        PROGRAM(deep) {
            __u8 bytes[1904] __attribute__((aligned(8)));
            for (int i = 0; i < 1904 / 8; i++) ((volatile __u64 *)bytes)[i] = 0;
            bpf_xdp_load_bytes(ctx, 0, bytes, 1 + (a.b[0] & 31));
            return bpf_csum_diff(NULL, 0, (void *)bytes, 64 + a.b[1], 0);
        }
        static __attribute__((naked, noinline, used)) __int128 both(void) { asm volatile("r0 = 1; r2 = r1; r2 += 5; exit"); }
        SEC("xdp") __attribute__((naked)) int wide(void) { asm volatile("r1 = *(u32 *)(r1 + 12); call both; r0 += r2; exit"); }"#;
    let object = object(source, &["-mllvm", "-bpf-stack-size=2048"]);
    for (name, old_rule) in [("deep", "stack"), ("wide", "R2")] {
        match object.clone().select([name]).load() {
            Err(Error::Rejected(why)) if why.to_string().lines().last().unwrap().contains(old_rule) => {
                uxdp_testkit::skip(&format!(
                    "this kernel refuses `{name}`: {}",
                    why.to_string().lines().last().unwrap()
                ))
            }
            _ => agree(&object, name, "{}", &noise(100, 32..64)),
        }
    }
}

#[test]
fn co_re_finds_the_kernels_fields() {
    needs_root!();
    let source = r#"
        #include <bpf/bpf_core_read.h>
        struct xdp_md___moved { __u32 absent, ingress_ifindex, data_end, data; } __attribute__((preserve_access_index));
        struct ethhdr___moved { __be16 h_proto; } __attribute__((preserve_access_index));
        SEC("xdp") int test(void *raw) {
            struct xdp_md___moved *ctx = raw;
            struct ethhdr___moved *eth = (void *)(long)ctx->data;
            if (bpf_core_field_exists(ctx->absent)) return ctx->absent;
            return (void *)eth + 14 > (void *)(long)ctx->data_end ? 0 : eth->h_proto + ctx->ingress_ifindex;
        }"#;
    let mut runner = object(source, &[]).load().unwrap().program("test").unwrap().runner().unwrap();
    assert_eq!(runner.try_run(&mut (0..20).collect()), Ok(0x0d0c + 1));
}

#[test]
fn what_needs_the_kernel_is_refused_by_name() {
    let cases = [
        ("PROGRAM(test) { return !bpf_sk_lookup_tcp(ctx, (void *)&a, 12, 0, 0); }", "bpf_sk_lookup_tcp"),
        ("PROGRAM(test) { return bpf_probe_read_kernel(notes, 8, 0); }", "bpf_probe_read_kernel"),
        (
            "extern void *bpf_xdp_ct_lookup(void *) __ksym; PROGRAM(test) { return !bpf_xdp_ct_lookup(ctx); }",
            "bpf_xdp_ct_lookup",
        ),
        (
            "extern const int bpf_prog_active __ksym; PROGRAM(test) { return bpf_prog_active; }",
            "bpf_prog_active",
        ),
        (
            "SIZED_MAP(socks, SOCKHASH, 4, 4, 1); PROGRAM(test) { return !bpf_map_lookup_elem(&socks, a.w); }",
            "BPF_MAP_TYPE_SOCKHASH",
        ),
        (
            "MAP(unsized, HASH, int, int, 0, 0); PROGRAM(test) { return !bpf_map_lookup_elem(&unsized, a.w); }",
            "--max-entries unsized=",
        ),
        ("SEC(\"tc\") int other(struct __sk_buff *skb) { return 0; }", "no XDP program"),
    ];
    for (source, name) in cases {
        let error = object(source, &[]).set_engine(Engine::Checked).load().unwrap_err().to_string();
        assert!(error.contains(name), "{error}");
    }
}

#[test]
fn a_helper_that_a_constant_turns_off_does_not_count() {
    needs_root!();
    let source = r#"
        const volatile int uses_sockets;
        PROGRAM(test) {
            struct bpf_sock_tuple tuple = {};
            struct bpf_sock *socket = uses_sockets ? bpf_sk_lookup_udp(ctx, &tuple, sizeof(tuple.ipv4), -1, 0) : NULL;
            return socket ? bpf_sk_release(socket) : XDP_TX;
        }"#;
    let mut object = object(source, &[]);
    crate::agree(&object, "test", "{}", &crate::noise(10, 64..65));
    let refusal =
        object.set_global("uses_sockets", 1u32).unwrap().load().and_then(|loaded| loaded.program("test"));
    assert!(refusal.unwrap_err().to_string().contains("sk_lookup_udp"));
}

#[test]
fn a_rejection_has_its_source_line() {
    needs_root!();
    let Err(Error::Rejected(rejection)) =
        object("PROGRAM(test) {\nreturn *(char *)packet_start(ctx);\n}", &[]).load()
    else {
        panic!("accepted")
    };
    assert!(
        rejection.source_line().unwrap().contains(":3:")
            && rejection.log().contains("invalid access to packet"),
        "{rejection}"
    );
}

#[test]
fn damage_never_panics() {
    let (whole, mut rng) = (clang::example("balancer"), fastrand::Rng::with_seed(1));
    let mut survivors = 0;
    for _ in 0..3000 {
        let mut bytes = whole.clone();
        (0..rng.u8(1..12))
            .for_each(|_| bytes[rng.usize(..whole.len())] = [0, 0xff, rng.u8(..)][rng.usize(..3)]);
        let loaded =
            Object::from_bytes(&bytes).and_then(|mut object| object.set_engine(Engine::Checked).load());
        survivors += loaded
            .and_then(|loaded| loaded.program("balancer")?.runner())
            .map_or(0, |mut runner| runner.try_run(&mut vec![0; 64]).iter().count());
    }
    assert!((100..2900).contains(&survivors), "{survivors}");
    assert!(
        (0..whole.len())
            .step_by(97)
            .all(|len| matches!(Object::from_bytes(&whole[..len]), Err(Error::Damaged(_))))
    );
}

#[test]
fn the_compatibility_page_matches_the_code() {
    let page = include_str!("../../docs/compatibility.md");
    let names = |status: &[&str]| {
        let rows =
            page.lines().filter(|row| status.iter().any(|status| row.starts_with(&format!("| {status} |"))));
        rows.flat_map(|row| row.split('|').nth(2).unwrap().split('`').skip(1).step_by(2))
            .collect::<std::collections::BTreeSet<_>>()
    };
    let provided = Helper::ALL
        .iter()
        .map(|helper| helper.name())
        .chain(MapKind::ALL.iter().map(|kind| kind.name()))
        .collect();
    assert_eq!(names(&["supported", "different"]), provided);
    assert!(names(&["refused"]).is_disjoint(&provided));

    // Every other helper that this kernel lets XDP call must be listed as refused.
    needs_root!();
    for number in 1..=211 {
        let mut code = uxdp_core::asm::Assembler::default();
        code.helper(number).set(0, 0).exit();
        let verdict = uxdp_core::kernel::verify(uxdp_core::Relocated {
            license: "GPL".into(),
            insns: code.finish(),
            ..Default::default()
        });
        let is_known = verdict.err().is_none_or(|why| {
            !["unknown func", "cannot use helper", "invalid func"]
                .iter()
                .any(|text| why.to_string().contains(text))
        });
        let name = uxdp_core::insn::helper_name(number);
        assert!(
            !is_known || provided.contains(&*name) || names(&["refused"]).contains(&*name),
            "{name} is not listed"
        );
    }
}
