//! The library against the running kernel. One binary, because each links LLVM.

mod api;
mod application;
mod chains;
mod checked;
mod compiled;
mod compiler;
mod faults;
mod from_ir;
mod hot_path;
mod layers;
mod maps;
mod objects;
mod ownership;
mod paths;
mod pins;
#[cfg(feature = "af-xdp")]
mod ports;
mod programs;
mod random;
mod routing;
mod scale;
#[cfg(feature = "af-xdp")]
mod sockets;
mod state;
mod unit_tests;

use uxdp::compare::{Comparison, Verdict};
use uxdp::{CompileFrom, CompiledFrom, Engine, Frames, HotPath, Loaded, Object, Optimisation};
use uxdp_core::ObjectFile;
use uxdp_core::kernel::{KernelBtf, KernelMap, KernelProgram};
use uxdp_testkit::clang;

const INCLUDE: &str = concat!("-I", env!("CARGO_MANIFEST_DIR"), "/tests/programs");

/// The object file for C source that comes after the tests' header.
fn compile(source: &str, flags: &[&str]) -> Vec<u8> {
    clang::compile(&format!("#include \"test.h\"\n{source}"), &[&[INCLUDE], flags].concat())
}

fn object(source: &str, flags: &[&str]) -> Object {
    Object::from_bytes(&compile(source, flags)).unwrap()
}

/// The program `test` of such source, in the kernel with maps of its own.
struct InKernel(KernelProgram);

impl InKernel {
    fn new(source: &str) -> Self {
        let program = ObjectFile::parse(&compile(source, &[])).unwrap().relocate("test").unwrap().unwrap();
        let btf = KernelBtf::load(program.btf.as_deref());
        let maps: Vec<_> =
            program.maps.iter().map(|spec| KernelMap::create(spec, btf.as_ref()).unwrap()).collect();
        Self(KernelProgram::load(&program, &maps, btf.as_ref()).unwrap())
    }

    /// The return value, and the frame afterwards.
    fn run(&self, frame: &[u8]) -> (u32, Vec<u8>) {
        let mut after = Vec::new();
        (self.0.run(frame, &mut after).unwrap(), after)
    }
}

/// The bytes of such an object with its IR.
fn with_ir(source: &str, flags: &[&str]) -> Vec<u8> {
    clang::compile_with_ir(&format!("#include \"test.h\"\n{source}"), &[&[INCLUDE], flags].concat())
}

fn compiling_from(object: &Object, from: CompileFrom) -> Object {
    // SAFETY: the tests' programs have no undefined behaviour that is not meant to be caught.
    unsafe { object.clone().compile_from(from).clone() }
}

fn open_compiled(file: &[u8]) -> uxdp::Result<Object> {
    // SAFETY: the code is this compiler's, and damage is meant to be caught.
    unsafe { Object::from_compiled(file) }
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

/// The object for the JIT from IR, unless the program has assembly or is huge, and as a compiled file.
fn other_origins(object: &Object, program: &str) -> Vec<Object> {
    let mut object = object.clone();
    object.select([program]);
    let (from_ir, file) =
        (compiling_from(&object, CompileFrom::Ir), open_compiled(&object.compile(None).unwrap()).unwrap());
    let origin =
        |object: &Object| Ok(object.clone().select([program]).load()?.program(program)?.compiled_from());
    assert_eq!(origin(&file).unwrap(), Some(CompiledFrom::File));
    match origin(&from_ir) {
        Ok(Some(CompiledFrom::Ir)) => vec![from_ir, file],
        Err(uxdp::Error::Unsupported(why))
            if why.contains("inline BPF assembly") || why.contains("too large") =>
        {
            vec![file]
        }
        other => panic!("`{program}`: {other:?}"),
    }
}

/// Asserts that every engine gives exactly the kernel's results, and so does the hot path. An object with IR is also run
/// from that, and through a compiled file.
#[track_caller]
fn agree(object: &Object, program: &str, state: &str, list: &[Vec<u8>]) {
    let others = if object.has_ir() { other_origins(object, program) } else { Vec::new() };
    let on_hot_path = object.clone().set_hot_path(HotPath::On).clone();
    for (index, object) in engines(object).iter().chain([&on_hot_path]).chain(&others).enumerate() {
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
