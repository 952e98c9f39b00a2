//! Random programs, run by the kernel, the JIT and the interpreter.
//!
//! `UXDP_SEEDS=FIRST..COUNT` chooses other programs, or more.

mod generate;

use std::sync::Arc;

use uxdp_core::kernel::{KernelBtf, KernelMap, KernelProgram};
use uxdp_core::{BurstBuffer, LoadError, Relocated, Verified};
use uxdp_jit::{Level, Options, Output};
use uxdp_maps::{Domain, Map, MapKind, Storage};
use uxdp_vm::native::{Code, GUESS, Note};
use uxdp_vm::{Env, INSTRUCTION_BUDGET, Interpreter, Services};

/// Each packet's return value and bytes, and each map's entries.
#[derive(Debug, PartialEq)]
pub struct Results {
    pub packets: Vec<(u32, Vec<u8>)>,
    maps: Vec<Vec<(Vec<u8>, Vec<u8>)>>,
}

fn entries(kind: MapKind, for_each: impl FnOnce(&mut dyn FnMut(&[u8], &[u8]))) -> Vec<(Vec<u8>, Vec<u8>)> {
    let mut entries = Vec::new();
    for_each(&mut |key, value| entries.push((key.to_vec(), value.to_vec())));
    match kind.storage() {
        _ if kind.has_slots() => entries.clear(),
        Storage::Array => entries.retain(|(_, value)| value.iter().any(|byte| *byte != 0)),
        Storage::Queue => {}
        _ => entries.sort(),
    }
    entries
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
    let list = |map: &KernelMap| {
        let mut entries = entries(map.def().kind, |visit| map.for_each(visit).unwrap());
        if map.def().kind == MapKind::Stack {
            entries.reverse();
        }
        entries
    };
    Ok(Results { packets, maps: maps.iter().map(list).collect() })
}

/// Filling a map of maps in the kernel waits for a grace period, so it is done only when needed.
fn uses_inner_map(program: &Relocated) -> bool {
    program.ops().iter().any(|op| matches!(op, uxdp_core::insn::Op::Map { map: generate::OUTER, .. }))
}

/// Runs a program natively, after every one of its scouts, or else in the interpreter.
pub fn in_uxdp(program: &Verified, native: Option<&Options>, frames: &[Vec<u8>], cpu: u32) -> Results {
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
    // SAFETY: the program is verified, the frames are the buffer's, and the symbols have these types.
    Domain::local().unwrap().reader().unwrap().protect(|| unsafe {
        let burst = buffer.burst().frames_mut();
        let Some(options) = native else {
            let interpreter = Arc::new(
                Interpreter::new(Relocated::clone(program), maps.clone(), INSTRUCTION_BUDGET).unwrap(),
            );
            return burst.iter_mut().for_each(|frame| frame.code = interpreter.run(frame, &mut env).unwrap());
        };
        let code =
            Code::link(&uxdp_jit::compile(program, options, Output::Object).unwrap(), maps.clone()).unwrap();
        let (run, look_ahead) = code.passes().unwrap();
        for half in burst.chunks_mut(frames.len().div_ceil(2)) {
            for (passes, skip) in look_ahead
                .into_iter()
                .flat_map(|passes| [0, 1, 2, 3, GUESS, GUESS + 2].map(|skip| (passes, skip)))
            {
                let mut notes = [Note::default(); uxdp_core::BURST];
                (passes.scout)(half.as_ptr(), half.len(), &env, skip, notes.as_mut_ptr());
                (passes.follow)(notes.as_ptr(), half.len(), &env);
            }
            run(half.as_mut_ptr(), half.len(), &mut env);
        }
    });
    let packets = buffer
        .burst()
        .packets()
        .map(|packet| (packet.code(), [packet.metadata(), packet.data()].concat()))
        .collect();
    Results {
        packets,
        maps: maps.iter().map(|map| entries(map.def().kind, |visit| map.for_each(visit))).collect(),
    }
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
        let level = if seed % 8 == 0 { Level::Plain } else { Level::LookAhead };
        let options = Options { level, cpu: (seed % 8 == 1).then(|| "x86-64".into()), ..Options::default() };
        // SAFETY: the kernel has just loaded it.
        let program = unsafe { Verified::assume(program) };
        assert_eq!(in_uxdp(&program, None, &frames, cpu as u32), expected, "the interpreter, seed {seed}");
        assert_eq!(in_uxdp(&program, Some(&options), &frames, cpu as u32), expected, "the JIT, seed {seed}");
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
    println!("{count} programs agreed; the verifier rejected {rejected} more");
}
