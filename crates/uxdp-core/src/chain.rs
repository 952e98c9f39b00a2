//! A chain: programs that run one after another, each on the frames that the one before has passed.

use std::collections::BTreeMap;

use uxdp_maps::{MapDef, MapKind};

use crate::asm::{Assembler, memory};
use crate::insn::Condition::{Equal, LessOrEqual, NotEqual};
use crate::insn::Operand::{Imm, Reg};
use crate::insn::{Alu, helper};
use crate::{Action, AttachType, LoadError, MapSpec, Part, Relocated};

/// The name of the program that runs a chain.
pub const NAME: &str = "chain";
/// The map that counts, by program and verdict, the packets that went no further.
pub const COUNTS: &str = "uxdp_chain";
/// The most programs of a chain.
pub const MAX_PROGRAMS: usize = 16;
/// The counts for each program.
pub const VERDICTS: usize = Action::Redirect as usize + 1;

pub(crate) fn counts() -> MapSpec {
    MapSpec::new(COUNTS, MapDef::new(MapKind::PerCpuArray, 4, 8, (MAX_PROGRAMS * VERDICTS) as u32))
}

/// Calls `length` empty functions in turn. Also returns where those start.
fn dispatcher(length: usize) -> (Assembler, Vec<usize>) {
    const CONTEXT: usize = 6;
    const FIRST_COUNT: usize = 7;
    const VERDICT: usize = 8;
    let mut code = Assembler::default();
    let ([end, count, is_valid, counted], stubs) =
        ([(); 4].map(|()| code.label()), Vec::from_iter((0..length).map(|_| code.label())));
    code.copy(CONTEXT, 1);
    for (index, stub) in stubs.iter().enumerate() {
        code.copy(1, CONTEXT).call(*stub).set(FIRST_COUNT, (index * VERDICTS) as i32);
        if index + 1 < length {
            code.branch_sized(0, NotEqual, false, Imm(Action::Pass as i32), end);
        }
    }
    code.place(end).alu_sized(Alu::Move, false, VERDICT, Reg(0));
    code.copy(1, FIRST_COUNT).copy(2, VERDICT).call(count).copy(0, VERDICT).exit();

    // A function of its own, so that its stack takes nothing from the programs'. An unknown verdict counts as aborted.
    code.place(count)
        .branch(2, LessOrEqual, Imm(Action::Redirect as i32), is_valid)
        .set(2, Action::Aborted as i32);
    code.place(is_valid).alu(Alu::Add, 1, Reg(2)).store(memory(10, -4, 4), Reg(1));
    code.map(1, 0).address(2, 10, -4).helper(helper::LOOKUP).branch(0, Equal, Imm(0), counted);
    code.load(1, memory(0, 0, 8)).alu(Alu::Add, 1, Imm(1)).store(memory(0, 0, 8), Reg(1));
    code.place(counted).set(0, 0).exit();

    let mut starts = Vec::new();
    for stub in stubs {
        starts.push(code.position());
        code.place(stub).exit();
    }
    (code, starts)
}

/// One program that runs these in turn. Their maps are told apart by name, and they all have the same types.
pub(crate) fn link(
    programs: &[Relocated],
    attach_type: AttachType,
    counts: MapSpec,
) -> Result<Relocated, LoadError> {
    fn part(program: &Relocated) -> Part<'_, &str> {
        Part { program, maps: program.maps.iter().map(|spec| spec.name.as_str()).collect() }
    }
    let ((code, starts), Relocated { license, btf, .. }) = (dispatcher(programs.len()), &programs[0]);
    let (name, license, btf) = (NAME.into(), license.clone(), btf.clone());
    let dispatcher = Relocated {
        name,
        license,
        btf,
        attach_type,
        insns: code.finish(),
        maps: vec![counts],
        ..Relocated::default()
    };
    let extensions = BTreeMap::from_iter(starts.into_iter().zip(programs.iter().map(part)));
    part(&dispatcher).extend(&extensions).map(|(whole, _)| whole)
}
