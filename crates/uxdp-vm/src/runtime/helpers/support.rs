//! Refuses a program that needs what uxdp cannot give, unless it never gets that far.

use std::collections::BTreeSet;

use uxdp_core::insn::Op;
use uxdp_core::{LoadError, Relocated, name_list};

use super::{Helper, used};

fn of_helpers(names: impl IntoIterator<Item = String>) -> String {
    format!("{}, which uxdp refuses: it needs objects or state of the kernel", name_list(names))
}

fn of_instruction(program: &Relocated, pc: usize) -> String {
    const CALL_THROUGH_REGISTER: u8 = 0x8d;
    match program.insns[pc].code {
        CALL_THROUGH_REGISTER => format!(
            "a call through a register (instruction {pc}), as clang makes them when it does not optimise; compile with -O2"
        ),
        opcode => {
            format!("an instruction that is invalid or unknown to uxdp (number {pc}, opcode {opcode:#04x})")
        }
    }
}

/// Refuses a program that calls what uxdp cannot mirror, or has an unknown instruction, anywhere in its code.
pub fn check_support(program: &Relocated) -> Result<(), LoadError> {
    let missing: BTreeSet<_> = used(program).filter_map(Result::err).collect();
    match program.ops().iter().position(|op| *op == Op::Invalid) {
        _ if !missing.is_empty() => Err(program.unsupported(of_helpers(missing))),
        Some(pc) => Err(program.unsupported(of_instruction(program, pc))),
        None => Ok(()),
    }
}

/// A copy in which all that uxdp refuses is poisoned, but for the calls of `spared`.
fn poisoned(program: &Relocated, spared: &BTreeSet<String>) -> Relocated {
    let mut copy = program.clone();
    for (pc, op) in program.ops().into_iter().enumerate() {
        match Helper::of(op, program) {
            Some(Err(name)) if !spared.contains(&name) => copy.poison(pc, of_helpers([name])),
            None if op == Op::Invalid => copy.poison(pc, of_instruction(program, pc)),
            _ => {}
        }
    }
    copy
}

/// The program with [poison](Relocated::poison) in place of all that uxdp refuses, if the verifier finds that none
/// of it can be reached. `verify` is called only if there is any. Where it cannot tell, all of the code counts.
pub fn without_refused(
    program: Relocated,
    verify: impl Fn(&Relocated) -> Result<(), LoadError>,
) -> Result<Relocated, LoadError> {
    let from_linker = program.poisoned.values().next().map(|what| program.unsupported(what));
    let Some(anywhere) = from_linker.or(check_support(&program).err()) else { return Ok(program) };
    // The verifier stops at the first poison, so it is asked again without it, to name each helper that is reached.
    let mut reached = BTreeSet::new();
    loop {
        let candidate = poisoned(&program, &reached);
        let outcome = verify(&candidate);
        let is_named = |name: &String| matches!(&outcome, Err(LoadError::Unsupported { what, .. }) if *what == of_helpers([name.clone()]));
        if let Some(name) = used(&program).filter_map(Result::err).find(is_named)
            && reached.insert(name)
        {
            continue;
        }
        return match outcome {
            _ if !reached.is_empty() => Err(program.unsupported(of_helpers(reached))),
            Ok(()) => Ok(candidate),
            Err(error @ (LoadError::Unsupported { .. } | LoadError::Rejected(_))) => Err(error),
            Err(_) => Err(anywhere),
        };
    }
}
