//! Loading a map state. Whatever loads must dump as a state that loads.
#![no_main]

use std::sync::LazyLock;

use uxdp::{Engine, Object};

static OBJECT: LazyLock<Object> = LazyLock::new(|| {
    let include = concat!("-I", env!("CARGO_MANIFEST_DIR"), "/../tests/programs");
    let mut object = Object::from_bytes(&uxdp_testkit::clang::compile("#include \"typed.c\"", &[include])).unwrap();
    object.set_engine(Engine::Checked).clone()
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let (loaded, mut dump) = (OBJECT.load().unwrap(), Vec::new());
    let _ = loaded.decode("setting", bytes);
    if loaded.load_state(bytes).is_ok() {
        loaded.dump_state(&mut dump).unwrap();
        OBJECT.load().unwrap().load_state(dump).unwrap();
    }
});
