//! The checked engine on programs that the verifier would refuse, and on what this kernel may refuse.

use uxdp::Action;
use uxdp_core::{ObjectFile, Verified};
use uxdp_testkit::{clang, skip};

use crate::{checked, noise, random};

#[test]
fn a_fault_aborts_the_packet_and_names_its_line() {
    let cases = [
        ("return ((__u8 *)packet_start(ctx))[64];", "reads 1 bytes at offset 64 of a 64-byte packet"),
        ("((__u8 *)packet_start(ctx))[-1] = 1; return 2;", "writes 1 bytes at offset -1"),
        ("return *(__u32 *)bpf_map_lookup_elem(&hash, a.w);", "through a null pointer"),
        (
            "return ((volatile __u64 *)bpf_map_lookup_elem(&array, a.w))[1];",
            "outside the memory that it was given",
        ),
        ("volatile __u8 bytes[8]; return bytes[OPAQUE(3000)];", "from the frame pointer"),
        ("*(__u32 *)OPAQUE((long)&constant) = 1; return 2;", "read-only"),
        ("return bpf_map_delete_elem((void *)OPAQUE(4096), a.w);", "not a map"),
        ("return bpf_xdp_load_bytes(ctx, 0, notes + 255, 9);", "bpf_xdp_load_bytes"),
        ("bpf_ringbuf_submit(notes, 0); return 2;", "has not reserved"),
        (
            "struct bpf_dynptr forged; ((volatile __u64 *)&forged)[0] = 4096; return bpf_dynptr_read(notes, 8, &forged, 0, 0);",
            "argument 3",
        ),
        ("return bpf_dynptr_from_mem(notes, 8, 0, (void *)notes + 64);", "not on the stack"),
        ("return recurse(OPAQUE(100));", "nested"),
        ("for (;;) bpf_csum_diff(0, 0, (void *)notes, sizeof(notes), 0);", "budget"),
    ];
    let programs =
        cases.iter().enumerate().map(|(index, (body, _))| format!("PROGRAM(test{index}) {{ {body} }}\n"));
    let loaded = checked(&format!(
        "MAP(hash, HASH, __u32, __u32, 1, 0); MAP(array, ARRAY, __u32, __u64, 2, 0); const volatile __u32 constant = 5;
         static __noinline int recurse(int depth) {{ return depth ? OPAQUE(recurse(depth - 1)) : 0; }}\n{}",
        programs.collect::<String>()
    ));
    for (index, (_, cause)) in cases.iter().enumerate() {
        let mut runner = loaded.program(&format!("test{index}")).unwrap().runner().unwrap();
        assert_eq!(runner.run(&mut vec![0; 64]), Action::Aborted, "{cause}");
        let fault = runner.take_fault().expect(cause);
        assert!(fault.to_string().contains(cause) && fault.source_line().is_some(), "{cause}: {fault}");
    }
}

/// Some kernels refuse these calls, so their results are spelled out from its source.
#[test]
fn metadata_and_writable_slices() {
    let source = "#include \"common.h\"
        extern int bpf_dynptr_from_xdp(struct xdp_md *, __u64, struct bpf_dynptr *) __ksym;
        extern void *bpf_dynptr_slice_rdwr(const struct bpf_dynptr *, __u64, void *, __u64) __ksym;
        SEC(\"xdp\") int test(struct xdp_md *ctx) {
            __s8 errors[6] = {bpf_xdp_adjust_meta(ctx, -3), bpf_xdp_adjust_meta(ctx, 4), bpf_xdp_adjust_meta(ctx, -220), bpf_xdp_adjust_meta(ctx, -8)};
            __u8 *meta = (void *)(long)ctx->data_meta, buffer[6];
            if ((void *)(meta + 8) > packet_start(ctx)) return XDP_ABORTED;
            meta[0] = 0xaa;
            errors[4] = bpf_xdp_adjust_head(ctx, -209);
            errors[5] = bpf_xdp_adjust_head(ctx, 2);
            struct bpf_dynptr view;
            bpf_dynptr_from_xdp(ctx, 0, &view);
            __u8 *slice = bpf_dynptr_slice_rdwr(&view, 1, buffer, sizeof(buffer));
            if (slice) __builtin_memcpy(slice, errors, sizeof(errors));
            return XDP_PASS;
        }";
    let bytes = clang::compile(source, &[]);
    let program = ObjectFile::parse(&bytes).unwrap().relocate("test").unwrap().unwrap();
    // SAFETY: every access is checked as the verifier demands.
    let program = unsafe { Verified::assume(program) };
    let (invalid, access) = (-22i8 as u8, -13i8 as u8);
    let expected =
        [&[0xaa, 0, 0, 0, 0, 0, 0, 0, 7, access, invalid, invalid, 0, invalid, 0][..], &[7; 11]].concat();
    let compile = |level| {
        let compiler = uxdp_jit::Compiler { level, ..uxdp_jit::Compiler::new(program.clone()) };
        Some(uxdp_vm::CodeSource::make(&compiler, uxdp_vm::Form::Burst, None).unwrap())
    };
    for object in [None, compile(uxdp::Optimisation::NoInlining), compile(uxdp::Optimisation::LookAhead)] {
        assert_eq!(random::in_uxdp(&program, object, &[vec![7; 20]], 0).packets, [(2, expected.clone())]);
    }
    if uxdp_testkit::privileged() {
        let object = uxdp::Object::from_bytes(&bytes).unwrap();
        match object.load() {
            Ok(_) => crate::agree(&object, "test", "{}", &noise(10, 20..64)),
            Err(refusal) => {
                let last = refusal.to_string().lines().last().unwrap().to_owned();
                let is_lacking =
                    ["adjust_meta", "dynptr_slice_rdwr"].iter().any(|helper| last.contains(helper));
                assert!(is_lacking, "{refusal}");
                skip(&format!("the kernel's side, because {last}"))
            }
        }
    }
}

#[test]
fn no_port_has_receive_metadata() {
    uxdp_testkit::needs_root!();
    let source = "extern int bpf_xdp_metadata_rx_timestamp(const struct xdp_md *, __u64 *) __ksym;
        PROGRAM(test) { __u64 time = 0; return -bpf_xdp_metadata_rx_timestamp(ctx, &time); }";
    for object in crate::engines(&crate::object(source, &[])) {
        let mut runner = object.load().unwrap().program("test").unwrap().runner().unwrap();
        assert_eq!(runner.try_run(&mut vec![0; 64]), Ok(libc::EOPNOTSUPP as u32));
    }
}
