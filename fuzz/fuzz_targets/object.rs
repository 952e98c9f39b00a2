//! Parsing and linking an ELF object.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(object) = uxdp_core::ObjectFile::parse(bytes) {
        for program in object.programs().take(8).flat_map(|name| object.relocate(name)).flatten() {
            let _ = (uxdp_vm::helpers::check_support(&program), program.source(3));
        }
    }
});
