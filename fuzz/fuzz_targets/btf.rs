//! Parsing BTF, and walking each of its types.
#![no_main]

use uxdp_core::btf::Btf;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok(btf) = Btf::parse(bytes) else { return };
    for ty in btf.types() {
        let members = ty.members().map(|member| member.ty.size()).count();
        std::hint::black_box((ty.size(), ty.is_signed(), ty.is_bool(), ty.variants().count(), ty.parameters().count(), members));
    }
    assert_eq!(Btf::parse(&btf.to_bytes()).unwrap().types().count(), btf.types().count());
});
