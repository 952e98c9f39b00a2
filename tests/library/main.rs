//! The library against the running kernel. One binary, because each links LLVM.

mod api;
mod checked;
mod maps;
mod objects;
mod pins;
mod programs;
mod random;
mod routing;
mod state;

use uxdp::compare::{Comparison, Verdict};
use uxdp::{Engine, Frames, Loaded, Object, Optimisation};
use uxdp_testkit::clang;

/// The object for C source that comes after the tests' header.
fn object(source: &str, flags: &[&str]) -> Object {
    let include = concat!("-I", env!("CARGO_MANIFEST_DIR"), "/tests/programs");
    Object::from_bytes(&clang::compile(
        &format!("#include \"test.h\"\n{source}"),
        &[&[include], flags].concat(),
    ))
    .unwrap()
}

fn checked(source: &str) -> Loaded {
    object(source, &[]).set_engine(Engine::Checked).load().unwrap()
}

fn frames(list: &[Vec<u8>]) -> Frames {
    let mut frames = Frames::new();
    list.iter().for_each(|frame| frames.push(frame).unwrap());
    frames
}

/// Frames of random bytes, which the test programs take as their arguments.
fn noise(count: usize, sizes: std::ops::Range<usize>) -> Vec<Vec<u8>> {
    let mut rng = fastrand::Rng::with_seed(1);
    (0..count).map(|_| (0..rng.usize(sizes.clone())).map(|_| rng.u8(..)).collect()).collect()
}

/// The object for the JIT, for the JIT with nothing inlined, and for the interpreter.
fn engines(object: &Object) -> [Object; 3] {
    let mut all = [(); 3].map(|()| object.clone());
    all[1].set_optimisation(Optimisation::NoInlining);
    all[2].set_engine(Engine::Checked);
    all
}

/// Asserts that every engine gives exactly the kernel's results.
#[track_caller]
fn agree(object: &Object, program: &str, state: &str, list: &[Vec<u8>]) {
    for (index, object) in engines(object).iter().enumerate() {
        match Comparison::new(object, program, frames(list)).setup(|loaded| loaded.load_state(state)).diff() {
            Ok(Verdict::Same) => {}
            Ok(Verdict::Different(first) | Verdict::Explained(first, _)) => {
                panic!(
                    "`{program}`, engine {index}: {first}\n  given:  {:.200}",
                    first
                        .packet
                        .map(|number| uxdp_testkit::hex(&list[number as usize - 1]))
                        .unwrap_or_default()
                )
            }
            Ok(other) => panic!("{other:?}"),
            Err(error) => panic!("`{program}`, engine {index}: {error}"),
        }
    }
}
