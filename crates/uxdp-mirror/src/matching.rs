//! Finds out whether a program in the kernel was loaded from an object, and which map is which.
//!
//! Loaders link an object in different ways, so no checksum of the file tells. Instead the object's program is loaded with
//! the same maps, and the instructions are compared as the verifier has rewritten both.

use std::io;
use std::os::fd::AsFd;

use uxdp_core::insn::{CALL, Insn, LOAD_WIDE, pseudo};
use uxdp_core::kernel::{KernelBtf, KernelMap, KernelProgram, sys};
use uxdp_core::{MapSpec, ObjectFile, Plain, Relocated, name_list};

use crate::kernel::{self, Description};
use crate::record::Record;

/// A program of an object, and for each of its maps the kernel's. The loader may have left out one that only dead code uses.
pub struct Match {
    pub program: Relocated,
    pub maps: Vec<Option<u32>>,
}

/// The instructions in runs that each end with an exit or a jump, sorted, so that the order of functions does not matter.
fn normalised(program: &KernelProgram) -> io::Result<Vec<Vec<u64>>> {
    const ENDS: [u8; 3] = [0x95, 0x05, 0x06];
    let without_target = |insn: &Insn| match (insn.code, insn.src()) {
        (CALL, pseudo::CALL) | (LOAD_WIDE, pseudo::FUNCTION) => {
            bytemuck::cast(Insn { offset: 0, imm: 0, ..*insn })
        }
        _ => bytemuck::cast(*insn),
    };
    let insns = kernel::instructions(program)?;
    let mut runs: Vec<Vec<u64>> = insns
        .split_inclusive(|insn| ENDS.contains(&insn.code))
        .map(|run| run.iter().map(without_target).collect())
        .collect();
    runs.sort_unstable();
    Ok(runs)
}

/// Gives each of a program's maps one of the kernel's: of its name if there is one, and otherwise the first of its shape.
fn pair(specs: &[MapSpec], mut theirs: Vec<Description>) -> Vec<Option<Description>> {
    let mut pairs = vec![None; specs.len()];
    for by_name in [true, false] {
        for (spec, pair) in specs.iter().zip(&mut pairs).filter(|(_, pair)| pair.is_none()) {
            let (own, short) = (spec.def(), kernel::name(&sys::object_name(&spec.name)));
            let fits = |map: &Description| {
                // libbpf puts the start of the object's name before a section's.
                let is_named = map.name == short || spec.data.is_some() && map.name.ends_with(&short);
                let (def, is_sized) =
                    (map.shape.def, map.shape.def.value_size == own.value_size || spec.data.is_some());
                (def.kind, def.key_size) == (own.kind, own.key_size)
                    && if by_name { is_named && is_sized } else { def.value_size == own.value_size }
            };
            *pair = theirs.iter().position(fits).map(|place| theirs.remove(place));
        }
    }
    pairs
}

/// The program with this id, without any prologue, and the ids of its maps.
pub fn plain_program(id: u32) -> io::Result<(KernelProgram, Vec<u32>)> {
    let Some(record) = Record::of(id)? else {
        return Ok((KernelProgram::by_id(id)?.0, kernel::program_maps(id)?.1));
    };
    let maps = record
        .maps()
        .iter()
        .map(|map| sys::open_by_id(sys::MAP_GET_FD_BY_ID, *map))
        .collect::<io::Result<Vec<_>>>()?;
    Ok((kernel::load(&record.program()?, &maps).map_err(io::Error::other)?, record.maps().into()))
}

fn try_program(
    file: &ObjectFile,
    name: &str,
    theirs: &KernelProgram,
    maps: &[Description],
) -> Result<Match, String> {
    let failed = |error: &dyn std::fmt::Display| error.to_string();
    let program = file.relocate(name).ok_or("it has no such program")?.map_err(|error| failed(&error))?;
    let (pairs, btf) = (pair(&program.maps, maps.to_vec()), KernelBtf::load(file.btf.as_deref()));
    let open = |(spec, pair): (&MapSpec, &Option<Description>)| match pair {
        Some(map) => map.open().map_err(|error| failed(&error)),
        None => KernelMap::create(spec, btf.as_ref()).map_err(|error| failed(&error)),
    };
    let opened = program.maps.iter().zip(&pairs).map(open).collect::<Result<Vec<_>, _>>()?;
    let unpaired = name_list(
        program.maps.iter().zip(&pairs).filter(|(_, pair)| pair.is_none()).map(|(spec, _)| &spec.name),
    );
    let differs = || match pairs.iter().any(Option::is_none) {
        true => format!("the kernel's program has no map like {unpaired}"),
        false => "their instructions differ".into(),
    };
    let own =
        KernelProgram::load(&program.clone().unbound(), &opened, btf.as_ref()).map_err(|_| differs())?;
    let [own, theirs] = [&own, theirs].map(|program| normalised(program).map_err(|error| failed(&error)));
    if own? != theirs? {
        return Err(differs());
    }
    Ok(Match { maps: pairs.iter().map(|pair| pair.as_ref().map(|map| map.id)).collect(), program })
}

/// The object's program that the kernel has under this id. The error says why there is none.
pub fn find(file: &ObjectFile, id: u32) -> Result<Match, String> {
    let unreadable = |error| format!("program {id} cannot be read: {error}");
    let (theirs, maps) = plain_program(id).map_err(unreadable)?;
    if kernel::is_bound_to_device(theirs.as_fd()) {
        return Err("it is bound to its device, for receive metadata that uxdp does not have".into());
    }
    let (name, _) = kernel::program_maps(id).map_err(unreadable)?;
    let maps: Vec<_> = maps.into_iter().flat_map(Description::of).collect();
    // Old loaders give no name.
    let candidates =
        file.programs().filter(|own| name.is_empty() || kernel::name(&sys::object_name(own)) == name);
    let mut outcome =
        Err(format!("the object has no program `{}`, only {}", Plain(&name), name_list(file.programs())));
    for candidate in candidates {
        outcome = outcome.or_else(|_| try_program(file, candidate, &theirs, &maps));
    }
    outcome
}
