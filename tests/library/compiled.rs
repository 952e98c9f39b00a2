//! Compiled files. `programs.rs` runs every test program through one too.

use uxdp::{Action, CompiledFrom, Loaded, Object};
use uxdp_testkit::{clang, needs_root, packets};

use crate::open_compiled;

/// `uxdp compile firewall.o --cpu x86-64 --set drop_fragments=1 --max-entries blocked=100`, in hex,
/// as each release with a new format or layout wrote it. The second has a hot path.
const RELEASED: [&str; 2] = [include_str!("../compiled/v1.txt"), include_str!("../compiled/v2.txt")];

fn firewall() -> Object {
    let mut object = Object::from_bytes(&clang::example("firewall")).unwrap();
    object.set_global("drop_fragments", 1u8).unwrap().set_max_entries("blocked", 100).unwrap();
    object
}

/// Checks that it is the firewall with those settings, and returns where its code came from.
#[track_caller]
fn try_out(loaded: &Loaded) -> CompiledFrom {
    loaded.load_state(r#"{"blocked": [{"key": "192.0.2.7", "value": 0}]}"#).unwrap();
    let program = loaded.program("firewall").unwrap();
    let frame = |last| packets::ipv4([192, 0, 2, last], [192, 0, 2, 1], 17, &[0; 30]);
    let mut fragment = frame(8);
    fragment[20] = 0x20;
    let verdicts = [frame(7), frame(8), fragment].map(|mut frame| program.runner().unwrap().run(&mut frame));
    assert_eq!(verdicts, [Action::Drop, Action::Pass, Action::Drop]);
    assert_eq!(loaded.global::<u64>("fragments_dropped").unwrap(), 1);
    program.compiled_from().unwrap()
}

/// The file with a text in its manifest replaced by another as long, and its checksum made good.
fn edited(file: &[u8], from: &str, to: &str) -> Vec<u8> {
    let (mut file, at) =
        (file.to_vec(), file.windows(from.len()).rposition(|window| window == from.as_bytes()).unwrap());
    file[at..][..to.len()].copy_from_slice(to.as_bytes());
    let checksum = crc32fast::hash(&file[16..]);
    file[12..16].copy_from_slice(&checksum.to_le_bytes());
    file
}

#[test]
fn released_files_run() {
    needs_root!();
    for text in RELEASED {
        let file = hex_simd::decode_to_vec(text.replace('\n', "")).unwrap();
        let loaded = open_compiled(&file).unwrap().load().unwrap();
        assert_eq!(try_out(&loaded), CompiledFrom::File);
        assert_eq!(loaded.map("blocked").unwrap().max_entries(), 100);
    }
}

#[test]
fn code_that_no_longer_fits_is_compiled_again() {
    needs_root!();
    let file = firewall().compile(None).unwrap();
    let origin = |object: &Object| try_out(&object.load().unwrap());
    assert_eq!(origin(&open_compiled(&file).unwrap()), CompiledFrom::File);
    assert_eq!(
        origin(open_compiled(&file).unwrap().set_max_entries("blocked", 100_000).unwrap()),
        CompiledFrom::Bytecode
    );
    for version in ["layout_version\":", "interface_version\":"] {
        let older = edited(&file, &format!("{version}2"), &format!("{version}0"));
        assert_eq!(origin(&open_compiled(&older).unwrap()), CompiledFrom::Bytecode);
    }
    let mut lenient = open_compiled(&file).unwrap();
    let program =
        lenient.set_global("drop_fragments", 0u8).unwrap().load().unwrap().program("firewall").unwrap();
    assert_eq!(program.compiled_from(), Some(CompiledFrom::Bytecode));
}

#[test]
fn damage_and_other_processors_are_errors() {
    needs_root!();
    let (file, mut rng) = (firewall().compile(Some(1)).unwrap(), fastrand::Rng::with_seed(1));
    assert!(Object::from_bytes(&file).unwrap_err().to_string().contains("--trust"));
    for at in (0..32).chain((0..500).map(|_| rng.usize(..file.len()))) {
        let mut altered = file.clone();
        altered[at] ^= 1 << (at % 8);
        assert!(open_compiled(&altered).is_err() && open_compiled(&file[..at]).is_err(), "byte {at}");
    }
    assert!(open_compiled(&[&file[..], &[0]].concat()).is_err());

    let newest = open_compiled(&firewall().compile(Some(4)).unwrap());
    match newest {
        Ok(object) => _ = try_out(&object.load().unwrap()),
        Err(error) => assert!(error.to_string().contains("avx512f"), "{error}"),
    }
    let future = edited(&file, "cpu_level\":1", "cpu_level\":9");
    assert!(open_compiled(&future).unwrap_err().to_string().contains("cannot run here"));
}
