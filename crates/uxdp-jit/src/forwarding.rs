//! Splits a load that would stall on narrower stores just before it.
//!
//! Programs write a header field by field, then read it back in words for its checksum. A processor
//! forwards to a load from only one store, and LLVM likewise. Split at the stores' edges, each part
//! is forwarded, mostly at compile time.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::ops::Range;

use inkwell::values::{BasicValue, InstructionOpcode, InstructionValue};

use crate::alias::Aliases;
use crate::ir::{Block, Built, Ir, Load, Ptr, Value};

/// How far back a store may still be in flight, in instructions.
const WINDOW: usize = 128;

/// A load or store of an integer: its base, and the bytes from there that it covers.
fn footprint(access: InstructionValue<'_>) -> Option<(Ptr<'_>, Range<i64>)> {
    fn operand(of: InstructionValue<'_>, index: u32) -> Option<Value<'_>> {
        of.get_operand(index)?.value()
    }
    let (bits, mut base) = match access.get_opcode() {
        InstructionOpcode::Load if access.get_type().is_int_type() => {
            (access.get_type().into_int_type().get_bit_width(), operand(access, 0)?)
        }
        InstructionOpcode::Store => (
            operand(access, 0)
                .filter(|value| value.is_int_value())?
                .into_int_value()
                .get_type()
                .get_bit_width(),
            operand(access, 1)?,
        ),
        _ => return None,
    };
    let mut start = 0i64;
    let is_byte_step = |step: &InstructionValue<'_>| {
        let element = step.get_gep_source_element_type().ok().filter(|ty| ty.is_int_type());
        step.get_num_operands() == 2 && element.is_some_and(|ty| ty.into_int_type().get_bit_width() == 8)
    };
    while let Some(step) = base.as_instruction_value().filter(is_byte_step)
        && let Some(bytes) = operand(step, 1)?.into_int_value().get_sign_extended_constant()
    {
        (base, start) = (operand(step, 0)?, start.checked_add(bytes)?);
    }
    bits.is_multiple_of(8)
        .then_some((base.into_pointer_value(), start..start.checked_add(i64::from(bits / 8))?))
}

fn predecessors<'c>(blocks: &[Block<'c>]) -> HashMap<Block<'c>, Vec<Block<'c>>> {
    let mut found: HashMap<_, Vec<_>> = HashMap::new();
    for (block, end) in blocks.iter().filter_map(|block| Some((*block, block.get_terminator()?))) {
        end.get_operands()
            .filter_map(|operand| operand?.block())
            .for_each(|next| found.entry(next).or_default().push(block));
    }
    found
}

/// The offsets inside `load` at which a recent store begins or ends.
fn edges<'c>(
    load: InstructionValue<'c>,
    predecessors: &HashMap<Block<'c>, Vec<Block<'c>>>,
) -> Option<BTreeSet<i64>> {
    let (base, bytes) = footprint(load).filter(|(_, bytes)| bytes.end - bytes.start > 1)?;
    let (mut edges, mut seen, mut pending) = (BTreeSet::new(), HashSet::new(), vec![(load, WINDOW)]);
    while let Some((here, window)) = pending.pop() {
        let stored = (here.get_opcode() == InstructionOpcode::Store)
            .then(|| footprint(here))
            .flatten()
            .filter(|(other, _)| *other == base);
        edges.extend(
            stored
                .iter()
                .flat_map(|(_, stored)| [stored.start, stored.end])
                .filter(|edge| bytes.start < *edge && *edge < bytes.end),
        );
        // Nothing from before the base was made, or before a store of all the bytes, matters.
        let is_covered =
            stored.is_some_and(|(_, stored)| stored.start <= bytes.start && bytes.end <= stored.end);
        match here.get_previous_instruction() {
            _ if window == 0 || is_covered || base.as_instruction() == Some(here) => {}
            Some(previous) => pending.push((previous, window - 1)),
            None => {
                let fresh = predecessors
                    .get(&here.get_parent()?)
                    .into_iter()
                    .flatten()
                    .filter(|block| seen.insert(**block));
                pending.extend(fresh.filter_map(|block| Some((block.get_terminator()?, window - 1))));
            }
        }
    }
    Some(edges).filter(|edges| !edges.is_empty())
}

/// Returns whether it changed anything.
pub fn split_stalling_loads(ir: &Ir<'_>) -> bool {
    let blocks: Vec<_> = ir.module.get_functions().flat_map(|function| function.get_basic_blocks()).collect();
    let predecessors = predecessors(&blocks);
    // Memory that others write is loaded as volatile or under `freeze`, and must be read in one piece.
    let is_private = |load: &InstructionValue<'_>| {
        let user = load.get_first_use().and_then(|first| InstructionValue::try_from(first.get_user()).ok());
        !load.get_volatile().built() && user.is_none_or(|user| user.get_opcode() != InstructionOpcode::Freeze)
    };
    let loads = blocks
        .iter()
        .flat_map(|block| block.get_instructions())
        .filter(|insn| insn.get_opcode() == InstructionOpcode::Load);
    let stalling: Vec<_> =
        loads.filter(is_private).filter_map(|load| Some((load, edges(load, &predecessors)?))).collect();
    for (load, edges) in &stalling {
        let Some((base, bytes)) = footprint(*load) else { continue };
        let (bits, tag) =
            (8 * (bytes.end - bytes.start) as u32, load.get_metadata(ir.context.get_kind_id("tbaa")));
        ir.builder.position_before(load);
        let parts = [bytes.start]
            .into_iter()
            .chain(edges.iter().copied())
            .zip(edges.iter().copied().chain([bytes.end]))
            .map(|(start, end)| {
                let part =
                    ir.load(8 * (end - start) as u32, ir.offset(base, start as u64), Load::Private, tag);
                ir.shl(ir.resize(part, bits), 8 * (start - bytes.start) as u64)
            });
        if let Some(whole) =
            parts.reduce(|low, high| ir.or(low, high)).and_then(|whole| whole.as_instruction())
        {
            load.replace_all_uses_with(&whole);
            load.erase_from_basic_block();
        }
    }
    !stalling.is_empty()
}

/// Lets shared bytes that are only copied be loaded together, as a MAC address from a map is. A
/// value with one use, a store, cannot be checked and then loaded again. Only code generation may follow.
pub fn relax_copies(ir: &Ir<'_>) {
    let (aliases, tbaa) = (Aliases::new(ir), ir.context.get_kind_id("tbaa"));
    for block in ir.module.get_functions().flat_map(|function| function.get_basic_blocks()) {
        // Stores to the packet wait behind such loads, because only neighbours are merged.
        let mut waiting = Vec::<InstructionValue<'_>>::new();
        for insn in Vec::from_iter(block.get_instructions()) {
            let (tag, is_relaxed) = (insn.get_metadata(tbaa), is_shared_copy(insn));
            if is_relaxed {
                insn.set_volatile(false).built();
            }
            match insn.get_opcode() {
                InstructionOpcode::Store if tag == aliases.packet() => waiting.push(insn),
                // A shared load with an alias class is from a map.
                InstructionOpcode::Load if is_relaxed && tag.is_some() => {}
                InstructionOpcode::GetElementPtr => {}
                _ if waiting.len() < 2 => waiting.clear(),
                _ => waiting.drain(..).for_each(|store| ir.move_before(store, insn)),
            }
        }
    }
}

fn is_shared_copy(load: InstructionValue<'_>) -> bool {
    let only_use = load.get_first_use().filter(|first| first.get_next_use().is_none());
    let user = only_use.and_then(|only| InstructionValue::try_from(only.get_user()).ok());
    load.get_opcode() == InstructionOpcode::Load
        && load.get_volatile().built()
        && load.get_type().is_int_type()
        && user.is_some_and(|user| user.get_opcode() == InstructionOpcode::Store)
}
