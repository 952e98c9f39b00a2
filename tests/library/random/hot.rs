//! Random programs on their hot paths.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use fastrand::Rng;
use uxdp_core::{BURST, BurstBuffer, Relocated, Result, Verified};
use uxdp_jit::Compiler;
use uxdp_maps::{Map, MapKind};
use uxdp_vm::{
    CodeSource, CompiledFrom, Event, Executable, Form, HotPath, Optimisation, Outline, Probed, Profile,
    Runner, Specialised,
};

use super::generate::{self, Shape};
use super::{Results, for_each_program, maps_of, random_frame};

/// The compiler, told that every map is large and every key new, so that it gives stages to all that it can.
struct Eager(Compiler, Arc<Mutex<Outline>>);

impl CodeSource for Eager {
    fn origin(&self) -> CompiledFrom {
        self.0.origin()
    }

    fn make(&self, form: Form, cpu: Option<&str>) -> Result<Vec<u8>> {
        self.0.make(form, cpu)
    }

    fn instrument(&self, form: Form, first_probe: usize) -> Result<Probed> {
        self.0.instrument(form, first_probe)
    }

    fn stack_size(&self) -> Option<usize> {
        self.0.stack_size()
    }

    fn specialise(
        &self,
        profile: &Profile,
        form: Form,
        cpu: Option<&str>,
        is_wanted: &(dyn Fn(&Outline) -> bool + Sync),
    ) -> Result<Option<Specialised>> {
        let mut profile =
            Profile { program: profile.program.clone(), traces: profile.traces.clone(), ..*profile };
        for (key, event) in (0..).zip(profile.traces.iter_mut().flatten()) {
            if let Event::Search(search) = event {
                (search.key, search.entries, search.is_hit) = (key, 1 << 20, search.is_hit || key % 2 == 0);
            }
        }
        let hot = self.0.specialise(&profile, form, cpu, is_wanted)?;
        *self.1.lock().unwrap() = hot.as_ref().map(|hot| hot.outline.clone()).unwrap_or_default();
        Ok(hot)
    }
}

#[derive(Debug, Default)]
struct Totals {
    packets: usize,
    hot: usize,
    staged: usize,
    in_later_stages: usize,
    side_exits: usize,
    writes: u64,
}

/// A control plane that inserts and deletes keys of its own, in the tables that have room for them.
fn write_beside(maps: &[Map], is_done: &AtomicBool, writes: &AtomicU64) {
    super::use_any_cpu();
    let has_room = |map: &&Map| {
        matches!(map.def().kind, MapKind::Hash | MapKind::LruHash) && map.def().max_entries >= 1024
    };
    while !is_done.load(Relaxed) {
        for map in maps.iter().filter(has_room) {
            let keys = [0xf0, 0xf1, 0xf2, 0xf3].map(|byte| vec![byte; map.def().key_size as usize]);
            keys.iter().for_each(|key| map.update(key, &vec![0xee; map.value_len()], 0).unwrap());
            keys.iter().for_each(|key| map.delete(key).unwrap());
        }
        writes.fetch_add(1, Relaxed);
    }
}

/// Runs the first burst in the quick code, and the others on a hot path that was trained on `training`.
fn on_hot_path(
    program: &Verified,
    frames: &[Vec<u8>],
    training: &[Vec<u8>],
    cpu: u32,
    totals: &mut Totals,
) -> Results {
    let (maps, outline) = (maps_of(program), Arc::<Mutex<Outline>>::default());
    // The portable code too.
    let compiler = Compiler {
        cpu: frames[0].len().is_multiple_of(5).then(|| "x86-64".into()),
        ..Compiler::new(program.clone())
    };
    let source = Box::new(Eager(compiler, outline.clone()));
    // SAFETY: the source is the compiler, with the verified program.
    let executable = unsafe {
        Executable::native(
            Relocated::clone(program),
            maps.clone(),
            source,
            HotPath::On,
            Optimisation::default(),
        )
    }
    .unwrap();
    let (mut runner, mut packets) =
        (Runner::new(executable.clone(), &Arc::default(), Some(cpu)).unwrap(), Vec::new());
    let mut run = |runner: &mut Runner, frames: &[Vec<u8>]| {
        let mut buffer = BurstBuffer::new();
        frames.iter().for_each(|frame| buffer.push(frame).unwrap());
        runner.pin().run(buffer.burst());
        packets.extend(Results::of_burst(&mut buffer));
        runner.hot_packets()
    };
    let (first, rest) = frames.split_at(BURST / 4);
    assert_eq!(run(&mut runner, first), 0);
    executable.train(training.iter().map(Vec::as_slice), runner.env()).unwrap();

    let (is_done, writes) = (AtomicBool::new(false), AtomicU64::new(0));
    let hot: usize = std::thread::scope(|scope| {
        scope.spawn(|| write_beside(&maps, &is_done, &writes));
        while writes.load(Relaxed) == 0 {
            std::thread::yield_now();
        }
        let hot = rest.chunks(BURST).map(|burst| run(&mut runner, burst)).sum();
        is_done.store(true, Relaxed);
        hot
    });
    let (outline, side_exits) = (
        outline.lock().unwrap(),
        executable.side_exits().iter().map(|(_, packets)| *packets as usize).sum::<usize>(),
    );
    assert_eq!(
        hot + side_exits,
        if outline.text.is_empty() { 0 } else { rest.len() },
        "a packet finishes or leaves, once"
    );
    (totals.packets, totals.hot, totals.side_exits) =
        (totals.packets + rest.len(), totals.hot + hot, totals.side_exits + side_exits);
    totals.staged += if outline.staged.is_empty() { 0 } else { rest.len() };
    totals.in_later_stages += if outline.text.contains("stage 3") { rest.len() } else { 0 };
    totals.writes += writes.into_inner();
    Results::new(packets, &maps)
}

/// Frames of a few kinds, most of them with one byte changed.
fn traffic(rng: &mut Rng, count: usize) -> Vec<Vec<u8>> {
    let kinds: Vec<_> = (0..rng.usize(1..6)).map(|_| random_frame(rng)).collect();
    let frame = |_| {
        let mut frame = kinds[rng.usize(..kinds.len())].clone();
        frame[[0, 0, 8, 8, rng.usize(..14)][rng.usize(..5)]] = rng.u8(..);
        frame
    };
    (0..count).map(frame).collect()
}

/// Compares programs of a shape with the kernel. Returns their totals, if they were enough to judge those by.
fn compare(shape: Shape) -> Option<Totals> {
    let mut totals = Totals::default();
    let frames = |rng: &mut Rng| traffic(rng, BURST / 4 + BURST + BURST / 2);
    let count = for_each_program(shape, "0..150", frames, |seed, program, frames, expected, cpu| {
        let other = traffic(&mut Rng::with_seed(!seed), BURST);
        let training = [frames, frames, &frames[..8], &other][seed as usize % 4];
        assert_eq!(on_hot_path(program, frames, training, cpu, &mut totals), expected, "seed {seed}");

        // The kernel evicts other entries, so for an LRU in which each insert evicts, the interpreter is the oracle.
        if seed % 8 == 0 {
            let mut small = Relocated::clone(program);
            small.maps[generate::LRU].shape.def.max_entries = 1;
            // SAFETY: the verifier does not look at a table's capacity.
            let small = unsafe { Verified::assume(small) };
            let expected = super::in_uxdp(&small, None, frames, cpu);
            assert_eq!(
                on_hot_path(&small, frames, frames, cpu, &mut totals),
                expected,
                "evictions, seed {seed}"
            );
        }
    });
    println!("{count} programs agreed on their hot paths: {totals:?}");
    (count >= 100).then_some(totals)
}

#[test]
fn random_programs_give_the_kernels_results_on_their_hot_paths() {
    uxdp_testkit::needs_root!();
    if let Some(Totals { packets, hot, staged, in_later_stages, side_exits, .. }) = compare(Shape::Lookups) {
        assert!(2 * hot > packets && 20 * side_exits > packets);
        assert!(3 * staged > packets && 100 * in_later_stages > packets);
    }
}

#[test]
fn programs_that_churn_their_maps_give_the_kernels_results_in_stages() {
    uxdp_testkit::needs_root!();
    if let Some(Totals { packets, hot, staged, side_exits, .. }) = compare(Shape::Churn) {
        assert!(2 * hot > packets && 2 * staged > packets && 100 * side_exits > packets);
    }
}
