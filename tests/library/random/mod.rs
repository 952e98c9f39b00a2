//! Random programs, run by the kernel, the JIT and the interpreter.
//!
//! `UXDP_SEEDS=FIRST..COUNT` chooses other programs, or more.

mod generate;
mod hot;

use std::sync::Arc;

use fastrand::Rng;
use generate::Shape;
use rustix::thread::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};
use uxdp_core::kernel::{KernelBtf, KernelMap, KernelProgram};
use uxdp_core::{BurstBuffer, LoadError, MapSpec, Relocated, Verified};
use uxdp_jit::Compiler;
use uxdp_maps::{Collector, Map, MapStore};
use uxdp_vm::native::{self, GUESS, PrefetchState};
use uxdp_vm::{CodeSource, Env, Form, INSTRUCTION_BUDGET, Interpreter, Optimisation, Services};

/// Each packet's return value and bytes, and each map's entries.
#[derive(Debug, PartialEq)]
pub struct Results {
    pub packets: Vec<(u32, Vec<u8>)>,
    maps: Vec<Vec<(Vec<u8>, Vec<u8>)>>,
}

impl Results {
    fn new(packets: Vec<(u32, Vec<u8>)>, maps: &[impl MapStore]) -> Self {
        Self { packets, maps: maps.iter().map(|map| entries(map)).collect() }
    }

    fn of_burst(buffer: &mut BurstBuffer) -> Vec<(u32, Vec<u8>)> {
        buffer
            .burst()
            .packets()
            .map(|packet| (packet.code(), [packet.metadata(), packet.data()].concat()))
            .collect()
    }
}

thread_local! {
    /// How many compiled programs have had prefetch passes.
    static PREFETCHING: std::cell::Cell<usize> = const { std::cell::Cell::new(0) };
}

fn entries(map: &dyn MapStore) -> Vec<(Vec<u8>, Vec<u8>)> {
    if map.def().kind.is_fd_map() {
        Vec::new()
    } else {
        uxdp_control::state::sorted_entries(map, true).unwrap()
    }
}

fn in_kernel(program: &Relocated, btf: Option<&KernelBtf>, frames: &[Vec<u8>]) -> Result<Results, LoadError> {
    let maps =
        program.maps.iter().map(|spec| KernelMap::create(spec, None)).collect::<Result<Vec<_>, _>>()?;
    let loaded = KernelProgram::load(program, &maps, btf)?;
    if uses_inner_map(program) {
        maps[generate::OUTER].store_fd(&[0; 4], &maps[generate::HASH]).unwrap();
    }
    let run = |frame: &Vec<u8>| {
        let mut after = Vec::new();
        (loaded.run(frame, &mut after).unwrap(), after)
    };
    Ok(Results::new(frames.iter().map(run).collect(), &maps))
}

/// Filling a map of maps in the kernel waits for a grace period, so it is done only when needed.
fn uses_inner_map(program: &Relocated) -> bool {
    program.ops().iter().any(|op| matches!(op, uxdp_core::insn::Op::Map { map: generate::OUTER, .. }))
}

fn maps_of(program: &Relocated) -> Vec<Map> {
    let create = |spec: &MapSpec| Map::create(*spec.def(), spec.inner.map(|inner| inner.def)).unwrap();
    let maps: Vec<_> = program.maps.iter().map(create).collect();
    if uses_inner_map(program) {
        maps[generate::OUTER].set_inner(&[0; 4], &maps[generate::HASH], 0).unwrap();
    }
    maps
}

/// Runs a program's compiled `object`, after every one of its bucket prefetches, or else runs it in the interpreter.
pub fn in_uxdp(program: &Verified, object: Option<Vec<u8>>, frames: &[Vec<u8>], cpu: u32) -> Results {
    let (maps, mut env) = (maps_of(program), Env::new(cpu, Arc::<Services>::default()).unwrap());
    let interpreter =
        Arc::new(Interpreter::new(Relocated::clone(program), maps.clone(), INSTRUCTION_BUDGET).unwrap());
    let code = object.map(|object| native::link(object, &maps, None).unwrap());
    // SAFETY: the code is the compiler's, and outlives these.
    let native = code.as_ref().map(|code| unsafe { native::passes(code) }.unwrap());
    PREFETCHING.set(PREFETCHING.get() + usize::from(native.is_some_and(|(_, passes)| passes.is_some())));
    let (mut participant, mut packets) = (Collector::local().unwrap().register().unwrap(), Vec::new());
    for frames in frames.chunks(8) {
        let (mut buffer, _pinned) = (BurstBuffer::new(), participant.pin());
        frames.iter().for_each(|frame| buffer.push(frame).unwrap());
        // SAFETY: the program is verified, the thread is pinned, and the frames are the buffer's.
        unsafe {
            let burst = buffer.burst().frames_mut();
            for passes in native.and_then(|(_, passes)| passes).iter() {
                for skip in [0, 1, 2, 3, GUESS, GUESS + 2] {
                    let mut states = [PrefetchState::default(); uxdp_core::BURST];
                    (passes.bucket)(burst.as_ptr(), burst.len(), &env, skip, states.as_mut_ptr());
                    (passes.entry)(states.as_ptr(), burst.len(), &env);
                }
            }
            match native {
                Some((run, _)) => _ = run(burst.as_mut_ptr(), burst.len(), &mut env),
                None => {
                    burst.iter_mut().for_each(|frame| frame.code = interpreter.run(frame, &mut env).unwrap())
                }
            }
        }
        packets.extend(Results::of_burst(&mut buffer));
    }
    Results::new(packets, &maps)
}

fn random_frame(rng: &mut Rng) -> Vec<u8> {
    (0..[14, 40, 64, 300][rng.usize(..4)])
        .map(|_| [rng.u8(..), rng.u8(..), 0, 0xff, 0x80][rng.usize(..5)])
        .collect()
}

/// Undoes what a thread has inherited from [`for_each_program`].
fn use_any_cpu() {
    sched_setaffinity(None, &sched_getaffinity(Some(rustix::process::getpid())).unwrap()).unwrap();
}

/// Calls `check` for each program that the kernel accepts, with its seed, its frames, the kernel's results and the
/// CPU that they are for. `seeds` is the default of `UXDP_SEEDS`. Returns the number of programs.
fn for_each_program(
    shape: Shape,
    seeds: &str,
    frames: impl Fn(&mut Rng) -> Vec<Vec<u8>>,
    mut check: impl FnMut(u64, &Verified, &[Vec<u8>], Results, u32),
) -> usize {
    let seeds = std::env::var("UXDP_SEEDS").unwrap_or(seeds.into());
    let (first, count) = seeds.split_once("..").expect("FIRST..COUNT");
    let (cpu, mut only) = (sched_getcpu(), CpuSet::new());
    only.set(cpu);
    sched_setaffinity(None, &only).unwrap();
    let btf = KernelBtf::load(Some(&uxdp_core::btf::function_types().0));
    let (mut accepted, mut rejected) = (0, 0);
    for seed in first.parse().unwrap().. {
        let (program, frames) = (generate::program(seed, shape), frames(&mut Rng::with_seed(seed)));
        match in_kernel(&program, btf.as_ref(), &frames) {
            Err(LoadError::Rejected(why)) => {
                rejected += 1;
                assert!(
                    rejected < 20 + accepted / 4,
                    "the generator makes too many bad programs, such as seed {seed}: {why}"
                );
            }
            expected => {
                // SAFETY: the kernel has just loaded it.
                check(seed, &unsafe { Verified::assume(program) }, &frames, expected.unwrap(), cpu as u32);
                accepted += 1;
            }
        }
        if count.parse() == Ok(accepted) {
            break;
        }
    }
    accepted
}

#[test]
fn random_programs_give_the_kernels_results() {
    uxdp_testkit::needs_root!();
    let frames = |rng: &mut Rng| (0..16).map(|_| random_frame(rng)).collect();
    let count =
        for_each_program(Shape::Anything, "0..1200", frames, |seed, program, frames, expected, cpu| {
            let level = if seed % 8 == 0 { Optimisation::NoInlining } else { Optimisation::LookAhead };
            let compiler = Compiler {
                level,
                cpu: (seed % 8 == 1).then(|| "x86-64".into()),
                ..Compiler::new(program.clone())
            };
            assert_eq!(in_uxdp(program, None, frames, cpu), expected, "the interpreter, seed {seed}");
            let object = compiler.make(if seed % 4 == 2 { Form::Quick } else { Form::Burst }, None).unwrap();
            assert_eq!(in_uxdp(program, Some(object), frames, cpu), expected, "the JIT, seed {seed}");
        });
    let prefetching = PREFETCHING.get();
    assert!(prefetching >= count / 20, "only {prefetching} had a prefetch pass");
    println!("{count} programs agreed, {prefetching} of them with prefetch passes");
}
