//! Compiling from an object's own IR. `programs.rs` runs every test program that way too.

use uxdp::{Action, CompileFrom, CompiledFrom, Emit, Object};
use uxdp_testkit::{clang, needs_root};

use crate::{agree, compiling_from, noise, with_ir};

/// Why the IR is not used. With `Auto` the bytecode must then run.
#[track_caller]
fn refusal(bytes: &[u8]) -> String {
    let object = Object::from_bytes(bytes).unwrap();
    let fallback = compiling_from(&object, CompileFrom::Auto).load().unwrap().program("test").unwrap();
    assert_eq!(fallback.compiled_from(), Some(CompiledFrom::Bytecode));
    compiling_from(&object, CompileFrom::Ir).load().unwrap_err().to_string()
}

/// Where an object has its bitcode.
fn bitcode(object: &[u8]) -> std::ops::Range<usize> {
    let file = uxdp_core::ObjectFile::parse(object).unwrap();
    let ir = file.embedded_ir().unwrap();
    let start = object.windows(ir.len()).position(|window| window == ir).unwrap();
    start..start + ir.len()
}

#[test]
fn arithmetic_is_bpfs_where_c_has_none() {
    needs_root!();
    let source = "
        #define SHIFTS(type, i) note((type)a.q[i] << a.b[0]); note((type)a.q[i] >> a.b[1]);
        #define DIVISIONS(type, i) note((type)a.q[i] / (type)(a.b[2] % 3 - 1)); note((type)a.q[i] % (type)(a.b[3] % 3 - 1));
        PROGRAM(test) {
            SHIFTS(__u64, 1) SHIFTS(__s64, 2) SHIFTS(__u32, 1) SHIFTS(__s32, 2) DIVISIONS(__u64, 1) DIVISIONS(__u32, 2)
        #if __BPF_CPU_VERSION__ >= 4
            DIVISIONS(__s64, 1) DIVISIONS(__s32, 2)
        #endif
            __u64 sum;
            note(__builtin_add_overflow(a.q[1], a.q[2], &sum) + sum + __builtin_popcountll(a.q[1]) + __builtin_rotateleft32(a.q[2], a.b[4]));
            return note((int)a.q[1] + 0x7fffffff > (int)a.b[5]);
        }";
    for cpu in ["-mcpu=v1", "-mcpu=v2", "-mcpu=v3", "-mcpu=v4"] {
        agree(&Object::from_bytes(&with_ir(source, &[cpu])).unwrap(), "test", "{}", &noise(3000, 32..64));
    }
}

#[test]
fn the_context_is_found_wherever_it_goes() {
    needs_root!();
    let source = r#"
        struct xdp_md___moved { __u32 unused, data_end, data; } __attribute__((preserve_access_index));
        struct cursor { struct xdp_md *ctx; void *at, *end; __u64 sum; };
        static __noinline __u32 start(struct xdp_md *ctx) { return ctx->data; }
        static __noinline int take(struct cursor *cursor) {
            if (cursor->at + 4 > cursor->end) return -1;
            cursor->sum += *(__u32 *)cursor->at + cursor->ctx->rx_queue_index;
            cursor->at += 3;
            return 0;
        }
        static long again(__u32 index, struct cursor *cursor) { cursor->sum ^= bpf_xdp_get_buff_len(cursor->ctx) << index; return 0; }
        SEC("xdp") int test(struct xdp_md *ctx) {
            struct xdp_md___moved *moved = (void *)ctx;
            struct cursor cursor = {ctx, (void *)(long)moved->data, (void *)(long)moved->data_end};
            if (take(&cursor) || take(&cursor) || cursor.at + 20 > cursor.end) return XDP_DROP;
            char text[] = "a literal";
            note(__builtin_memcmp(cursor.at, text, 7) < 0);
            __builtin_memmove(cursor.at + 1, cursor.at, 13);
            bpf_loop(3, again, &cursor, 0);
            return note(cursor.sum + OPAQUE((long)ctx->data_end - (long)ctx->data) + __builtin_preserve_field_info(moved->unused, 2)) ? XDP_TX : XDP_PASS;
        }"#;
    agree(&Object::from_bytes(&with_ir(source, &[])).unwrap(), "test", "{}", &noise(1000, 14..64));
}

#[test]
fn a_loop_over_the_payload_is_vectorised() {
    needs_root!();
    let object = Object::from_bytes(&clang::compile_with_ir("#include \"digest.c\"", &[])).unwrap();
    let program = compiling_from(&object, CompileFrom::Ir).load().unwrap().program("digest").unwrap();
    assert!(program.emit(Emit::LlvmIr).unwrap().lines().any(|line| line.contains(" = mul <")));
    assert_eq!(program.runner().unwrap().run(&mut vec![0; 1500]), Action::Pass);
}

#[test]
fn ir_that_is_not_the_verified_programs_is_refused() {
    needs_root!();
    let reading = |checked| {
        let source = format!(
            "SEC(\"xdp\") int test(struct xdp_md *ctx) {{
                return packet_start(ctx) + {checked} > packet_end(ctx) ? XDP_DROP : ((__u8 *)packet_start(ctx))[99];
            }}"
        );
        with_ir(&source, &["-g0"])
    };
    let (mut safe, unsafe_) = (reading(101), reading(98));
    let (own, other) = (bitcode(&safe), bitcode(&unsafe_));
    safe[own].copy_from_slice(&unsafe_[other]);
    assert!(refusal(&safe).contains("does not compile to the instructions that the kernel verified"));
}

#[test]
fn damaged_ir_never_crashes_the_process() {
    needs_root!();
    let whole = with_ir("PROGRAM(test) { return note(a.q[0] * a.q[1]); }", &[]);
    let (mut rng, place, mut refused) = (fastrand::Rng::with_seed(1), bitcode(&whole), 0);
    for _ in 0..40 {
        let mut bytes = whole.clone();
        (0..rng.usize(1..4)).for_each(|_| bytes[rng.usize(place.clone())] ^= 1 << rng.u8(..8));
        // Damage to a name or a line number changes nothing.
        refused += usize::from(
            compiling_from(&Object::from_bytes(&bytes).unwrap(), CompileFrom::Ir).load().is_err(),
        );
    }
    assert!(refused > 10, "{refused}");
    let mut foreign = whole;
    foreign[place.start + 4..place.end].fill(0xff);
    assert!(refusal(&foreign).contains("from a newer LLVM"));
}

#[test]
fn what_cannot_be_compiled_from_ir_says_why() {
    needs_root!();
    let plain = clang::compile("#include \"common.h\"\nSEC(\"xdp\") int test(void *ctx) { return 1; }", &[]);
    assert!(refusal(&plain).contains("carries no IR"));
    let assembly =
        with_ir(r#"PROGRAM(test) { long one; asm volatile("%0 = 1" : "=r"(one)); return one; }"#, &[]);
    assert!(refusal(&assembly).contains("inline BPF assembly"));
    // The verifier sees one stack, on which this index reaches the other array.
    let beyond = "PROGRAM(test) {
        volatile __u64 first = 5, second = 7, third = 9, *middle = (void *)OPAQUE((long)&second);
        return note(middle[1] + middle[-1] + first + third);
    }";
    assert!(refusal(&with_ir(beyond, &[])).contains("undefined behaviour"));
}

#[test]
fn a_clock_that_ticks_during_the_trial_does_not_refuse_the_ir() {
    needs_root!();
    let source = "PROGRAM(test) { return note(bpf_ktime_get_coarse_ns()) + note(bpf_jiffies64()) & 1; }";
    compiling_from(&Object::from_bytes(&with_ir(source, &[])).unwrap(), CompileFrom::Ir).load().unwrap();
}

#[test]
fn profilers_hear_nothing_of_the_trials_code() {
    use std::io::Write;

    needs_root!();
    // The trial is another process, which shares only files with this one.
    let (heard, mut report) = std::os::unix::net::UnixDatagram::pair()
        .map(|(heard, report)| (heard, std::fs::File::from(std::os::fd::OwnedFd::from(report))))
        .unwrap();
    uxdp_vm::on_new_image(move |image| {
        if image.listing.name == "watched" {
            report.write_all(b"!").unwrap();
        }
    });
    let object = Object::from_bytes(&with_ir("PROGRAM(watched) { return note(a.b[0]) & 1; }", &[])).unwrap();
    compiling_from(&object, CompileFrom::Ir).load().unwrap();
    heard.set_nonblocking(true).unwrap();
    assert_eq!(std::iter::from_fn(|| heard.recv(&mut [0]).ok()).count(), 1);
}
