//! Times a program in the kernel on a sequence of frames.
//!
//! `BPF_PROG_TEST_RUN` does not restore the frame between repeats. So it runs a driver instead,
//! which copies in the next frame, tail-calls the target and counts its verdict. The same driver
//! with an empty target gives the cost to subtract, so the kernel pays for none of this.

use std::sync::Arc;

use uxdp_maps::MapStore;
use uxdp_maps::{MapDef, MapKind};

use super::{KernelBtf, KernelMap, KernelProgram};
use crate::asm::{Assembler, memory};
use crate::insn::helper::{ADJUST_HEAD, ADJUST_TAIL, CLOCK, LOOKUP, STORE_BYTES, TAIL_CALL};
use crate::insn::{Alu, Condition, Operand::*};
use crate::{Action, AttachType, FunctionInfo, LoadError, MAX_LINEAR, MapSpec, Relocated};

const STATE: usize = 0;
const FRAMES: usize = 1;
const TARGET: usize = 2;

/// The driver's variables.
#[derive(Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct State {
    next: u64,
    remaining: u64,
    /// Where a frame starts before any program has moved its head.
    home: u64,
    began: u64,
    ended: u64,
    verdicts: [u64; 6],
}

/// One timed run.
#[derive(Clone, Copy, Debug)]
pub struct Timing {
    /// The time for each packet, less the driver's.
    pub nanoseconds: f64,
    /// How many packets had each of [`Action::ALL`].
    pub actions: [u64; 5],
}

/// A driver, loaded with frames.
pub struct Stopwatch {
    maps: Vec<KernelMap>,
    driver: KernelProgram,
    empty: KernelProgram,
    next: u64,
}

impl Stopwatch {
    /// Prepares to time programs of this attach type on `frames`, none of which may have fragments.
    pub fn new<'a>(
        frames: impl Iterator<Item = &'a [u8]> + Clone,
        attach_type: AttachType,
    ) -> Result<Self, LoadError> {
        let (count, longest) =
            frames.clone().fold((0, 64), |(count, longest), frame| (count + 1, frame.len().max(longest)));
        assert!(count > 0 && longest <= MAX_LINEAR);
        let specs = vec![
            MapSpec::new("uxdp_state", MapDef::new(MapKind::Array, 4, size_of::<State>() as u32, 1)),
            MapSpec::new("uxdp_frames", MapDef::new(MapKind::Array, 4, 8 + longest as u32, count)),
            MapSpec::new("uxdp_target", MapDef::new(MapKind::ProgArray, 4, 4, 1)),
        ];
        let maps = specs.iter().map(|spec| KernelMap::create(spec, None)).collect::<Result<Vec<_>, _>>()?;
        for (index, frame) in (0u32..).zip(frames) {
            let mut value = [&(frame.len() as u64).to_ne_bytes(), frame].concat();
            value.resize(8 + longest, 0);
            maps[FRAMES]
                .update(&index.to_ne_bytes(), &value, 0)
                .map_err(LoadError::system("give the kernel the frames"))?;
        }
        let base = Relocated {
            name: "uxdp_driver".into(),
            license: "Dual MIT/GPL".into(),
            attach_type,
            maps: specs,
            ..Relocated::default()
        };
        let mut empty = Assembler::default();
        empty.set(0, Action::Drop as i32).exit();
        let empty = KernelProgram::load(&Relocated { insns: empty.finish(), ..base.clone() }, &maps, None)?;
        let driver = driver(base, count, longest);
        let driver = KernelProgram::load(&driver, &maps, KernelBtf::load(driver.btf.as_deref()).as_ref())?;
        Ok(Self { maps, driver, empty, next: 0 })
    }

    /// Runs `target` on the next `packets` frames, going round as often as that takes.
    pub fn time(&mut self, target: &KernelProgram, packets: u64) -> Result<Timing, LoadError> {
        let packets = u32::try_from(packets).unwrap_or(u32::MAX);
        let run = |target| {
            let mut state = State { next: self.next, remaining: packets.into(), ..State::default() };
            self.maps[TARGET].store_fd(&[0; 4], target)?;
            self.maps[STATE].update(&[0; 4], bytemuck::bytes_of(&state), 0)?;
            self.driver.repeat(&[0; 64], &mut Vec::new(), packets)?;
            self.maps[STATE].lookup(&[0; 4], bytemuck::bytes_of_mut(&mut state), 0)?;
            std::io::Result::Ok(state)
        };
        let failed = LoadError::system("time the program in the kernel");
        let (baseline, state) = (run(&self.empty).map_err(&failed)?, run(target).map_err(&failed)?);
        self.next = state.next;
        let elapsed = |state: State| state.ended.saturating_sub(state.began) as f64;
        let [aborted, drop, pass, tx, redirect, invalid] = state.verdicts;
        Ok(Timing {
            nanoseconds: (elapsed(state) - elapsed(baseline)) / f64::from(packets),
            actions: [aborted + invalid, drop, pass, tx, redirect],
        })
    }
}

fn driver(base: Relocated, count: u32, longest: usize) -> Relocated {
    let (context, state, frame, len) = (6, 7, 8, 9);
    macro_rules! field {
        ($name:ident) => {
            memory(state, std::mem::offset_of!(State, $name) as i16, 8)
        };
    }
    let mut code = Assembler::default();
    let [begun, wrapped, known, done, call_target] = std::array::from_fn(|_| code.label());

    code.copy(context, 1).map_value(state, STATE).load(1, field!(home)).branch(
        1,
        Condition::NotEqual,
        Imm(0),
        begun,
    );
    code.load(1, memory(context, 0, 4))
        .store(field!(home), Reg(1))
        .helper(CLOCK)
        .store(field!(began), Reg(0));

    code.place(begun).load(1, field!(next)).store(memory(10, -4, 4), Reg(1)).alu(Alu::Add, 1, Imm(1));
    code.branch(1, Condition::Less, Imm(count as i32), wrapped)
        .set(1, 0)
        .place(wrapped)
        .store(field!(next), Reg(1));
    code.map(1, FRAMES).address(2, 10, -4).helper(LOOKUP).branch(0, Condition::Equal, Imm(0), done);
    code.copy(frame, 0).load(len, memory(frame, 0, 8));
    code.branch(len, Condition::Less, Imm(1), done).branch(
        len,
        Condition::Greater,
        Imm(longest as i32),
        done,
    );

    // The same calls whether or not anything moved, so that the empty target pays for them too.
    // The tail goes twice, because either end may be in the other's way.
    for (helper, pointer) in [(ADJUST_TAIL, 4), (ADJUST_HEAD, 0), (ADJUST_TAIL, 4)] {
        // Through memory, which makes a number of the pointer.
        code.load(1, memory(context, pointer, 4)).store(field!(ended), Reg(1)).load(1, field!(ended));
        code.load(2, field!(home)).alu(Alu::Sub, 2, Reg(1));
        code.alu(Alu::Add, 2, if helper == ADJUST_TAIL { Reg(len) } else { Imm(0) })
            .copy(1, context)
            .helper(helper);
    }
    code.copy(1, context).set(2, 0).address(3, frame, 8).copy(4, len).helper(STORE_BYTES);

    code.copy(1, context).call(call_target).alu_sized(Alu::Move, false, 0, Reg(0));
    code.branch(0, Condition::Less, Imm(5), known).set(0, 5).place(known).alu(Alu::ShiftLeft, 0, Imm(3)).alu(
        Alu::Add,
        0,
        Reg(state),
    );
    let verdict = memory(0, field!(verdicts).offset, 8);
    code.load(1, verdict).alu(Alu::Add, 1, Imm(1)).store(verdict, Reg(1));

    code.load(1, field!(remaining)).alu(Alu::Sub, 1, Imm(1)).store(field!(remaining), Reg(1));
    code.branch(1, Condition::NotEqual, Imm(0), done).helper(CLOCK).store(field!(ended), Reg(0));
    code.place(done).set(0, Action::Drop as i32).exit();

    // A tail call from a subprogram returns to its caller.
    let subprogram = code.position() as u32;
    code.place(call_target).map(2, TARGET).set(3, 0).helper(TAIL_CALL).set(0, Action::Aborted as i32).exit();
    let (btf, type_id) = crate::btf::function_types();
    let functions = [0, subprogram].map(|start| FunctionInfo { start, type_id }).into();
    Relocated { insns: code.finish(), btf: Some(Arc::new(btf)), functions, ..base }
}
