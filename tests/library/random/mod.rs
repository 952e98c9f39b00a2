//! Random programs, run by the kernel, the JIT and the interpreter.
//!
//! `UXDP_SEEDS=FIRST..COUNT` chooses other programs, or more.

mod generate;

use std::sync::Arc;

use uxdp_core::kernel::{KernelBtf, KernelMap, KernelProgram};
use uxdp_core::{BurstBuffer, LoadError, Relocated, Verified};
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

thread_local! {
    /// How many compiled programs have had prefetch passes.
    static PREFETCHING: std::cell::Cell<usize> = const { std::cell::Cell::new(0) };
}

fn entries(map: &dyn MapStore) -> Vec<(Vec<u8>, Vec<u8>)> {
    if map.def().kind.has_slots() {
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
    let packets = frames.iter().map(run).collect();
    Ok(Results { packets, maps: maps.iter().map(|map| entries(map)).collect() })
}

/// Filling a map of maps in the kernel waits for a grace period, so it is done only when needed.
fn uses_inner_map(program: &Relocated) -> bool {
    program.ops().iter().any(|op| matches!(op, uxdp_core::insn::Op::Map { map: generate::OUTER, .. }))
}

/// Runs a program natively, after every one of its bucket prefetches, or else in the interpreter.
pub fn in_uxdp(program: &Verified, compiler: Option<&Compiler>, frames: &[Vec<u8>], cpu: u32) -> Results {
    let maps: Vec<_> = program
        .maps
        .iter()
        .map(|spec| Map::create(*spec.def(), spec.inner.map(|inner| inner.def)).unwrap())
        .collect();
    if uses_inner_map(program) {
        maps[generate::OUTER].set_inner(&[0; 4], &maps[generate::HASH], 0).unwrap();
    }
    let (mut env, mut buffer) = (Env::new(cpu, Arc::<Services>::default()).unwrap(), BurstBuffer::new());
    frames.iter().for_each(|frame| buffer.push(frame).unwrap());
    let (mut participant, mut has_prefetches) = (Collector::local().unwrap().register().unwrap(), false);
    let _pinned = participant.pin();
    // SAFETY: the program is verified, the frames are the buffer's, and the symbols have these types.
    let mut run = || unsafe {
        let burst = buffer.burst().frames_mut();
        let Some(compiler) = compiler else {
            let interpreter = Arc::new(
                Interpreter::new(Relocated::clone(program), maps.clone(), INSTRUCTION_BUDGET).unwrap(),
            );
            return burst.iter_mut().for_each(|frame| frame.code = interpreter.run(frame, &mut env).unwrap());
        };
        let code = native::link(compiler.make(Form::Burst, None).unwrap(), &maps, None).unwrap();
        let (run, look_ahead) = native::passes(&code).unwrap();
        has_prefetches = look_ahead.is_some();
        for half in burst.chunks_mut(frames.len().div_ceil(2)) {
            for (passes, skip) in look_ahead
                .into_iter()
                .flat_map(|passes| [0, 1, 2, 3, GUESS, GUESS + 2].map(|skip| (passes, skip)))
            {
                let mut states = [PrefetchState::default(); uxdp_core::BURST];
                (passes.bucket)(half.as_ptr(), half.len(), &env, skip, states.as_mut_ptr());
                (passes.entry)(states.as_ptr(), half.len(), &env);
            }
            run(half.as_mut_ptr(), half.len(), &mut env);
        }
    };
    run();
    PREFETCHING.set(PREFETCHING.get() + usize::from(has_prefetches));
    let packets = buffer
        .burst()
        .packets()
        .map(|packet| (packet.code(), [packet.metadata(), packet.data()].concat()))
        .collect();
    Results { packets, maps: maps.iter().map(|map| entries(map)).collect() }
}

/// Compares `count` accepted programs from `first` on, and returns how many were rejected on the way.
fn compare(first: u64, count: usize) -> usize {
    let cpu = rustix::thread::sched_getcpu();
    let mut only = rustix::thread::CpuSet::new();
    only.set(cpu);
    rustix::thread::sched_setaffinity(None, &only).unwrap();
    let btf = KernelBtf::load(Some(&uxdp_core::btf::function_types().0));
    let (mut accepted, mut rejected) = (0, 0);
    for seed in first.. {
        let (program, mut rng) = (generate::program(seed), fastrand::Rng::with_seed(seed));
        let frame = |_| {
            (0..[14, 40, 64, 300][rng.usize(..4)])
                .map(|_| [rng.u8(..), rng.u8(..), 0, 0xff, 0x80][rng.usize(..5)])
                .collect()
        };
        let frames: Vec<Vec<u8>> = (0..16).map(frame).collect();
        let expected = match in_kernel(&program, btf.as_ref(), &frames) {
            Err(LoadError::Rejected(why)) => {
                rejected += 1;
                assert!(
                    rejected < 20 + accepted / 4,
                    "the generator makes too many bad programs, such as seed {seed}: {why}"
                );
                continue;
            }
            other => other.unwrap(),
        };
        // SAFETY: the kernel has just loaded it.
        let program = unsafe { Verified::assume(program) };
        let level = if seed % 8 == 0 { Optimisation::NoInlining } else { Optimisation::LookAhead };
        let compiler = Compiler {
            level,
            cpu: (seed % 8 == 1).then(|| "x86-64".into()),
            ..Compiler::new(program.clone())
        };
        assert_eq!(in_uxdp(&program, None, &frames, cpu as u32), expected, "the interpreter, seed {seed}");
        assert_eq!(in_uxdp(&program, Some(&compiler), &frames, cpu as u32), expected, "the JIT, seed {seed}");
        accepted += 1;
        if accepted == count {
            break;
        }
    }
    rejected
}

#[test]
fn random_programs_give_the_kernels_results() {
    uxdp_testkit::needs_root!();
    let seeds = std::env::var("UXDP_SEEDS").unwrap_or("0..2000".into());
    let (first, count) = seeds.split_once("..").expect("FIRST..COUNT");
    let rejected = compare(first.parse().unwrap(), count.parse().unwrap());
    let prefetching = PREFETCHING.get();
    assert!(
        20 * prefetching >= count.parse::<usize>().unwrap() / 20 * 20,
        "only {prefetching} had a prefetch pass"
    );
    println!(
        "{count} programs agreed, {prefetching} of them with prefetch passes; the verifier rejected {rejected} more"
    );
}
