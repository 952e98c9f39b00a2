//! Loads the compiler's output, an x86-64 ELF object, and binds it to maps and helpers.
//!
//! The code holds no address and no seed, so the same bytes serve any instance of the maps.

use std::collections::HashMap;
use std::mem::{offset_of, transmute};

use memmap2::{Mmap, MmapMut};
use object::read::elf::{ElfFile64, SectionHeader};
use object::{LittleEndian, Object, ObjectSection, ObjectSymbol, RelocationFlags, RelocationTarget, elf};
use uxdp_core::{Frame, Tally};
use uxdp_maps::{Map, RawMap};

use crate::Env;
use crate::clock::{Clock, LoopBudget};
use crate::helpers::Helper;

/// The version of all that compiled code assumes besides the maps' layouts: these symbols, the
/// helpers' arguments, and the fields of what it is passed. Stored code of another version is not run.
pub const INTERFACE_VERSION: u32 = 1;

// A change that fails one of these needs a new version.
const _: () =
    assert!(size_of::<Frame>() == 88 && offset_of!(Frame, code) == 56 && offset_of!(Frame, redirect) == 72);
const _: () =
    assert!(offset_of!(Env, high_half) == 32 && offset_of!(Env, clocks) == 48 && size_of::<Clock>() == 64);
const _: () = assert!(size_of::<Note>() == 24 && size_of::<Element>() == 32 && size_of::<LoopBudget>() == 16);

/// The names by which compiled code and its loader find each other.
pub mod symbol {
    /// Exported: a [`RunBurst`](super::RunBurst).
    pub const BURST: &str = "uxdp_burst";
    /// Exported, if the program has lookups worth it: a [`Scout`](super::Scout).
    pub const SCOUT: &str = "uxdp_scout";
    /// Exported with [`SCOUT`]: a [`Follow`](super::Follow).
    pub const FOLLOW: &str = "uxdp_follow";
    /// Exported with [`SCOUT`]: a `u32`, the number of lookups that it can be sent to.
    pub const SCOUT_DEPTH: &str = "uxdp_scout_depth";
    /// Exported by a target of tail calls: `fn(*mut Frame, *mut Env) -> u64`.
    pub const ENTRY: &str = "uxdp_entry";
    /// A subprogram that is compiled on its own, with its position appended.
    pub const FUNCTION: &str = "function_";
    /// Imported, with the program's index of the map appended.
    pub const MAP: &str = "uxdp_map_";
    /// Imported: `fn(map, *mut Element, cpu) -> bool`, which steps through a map.
    pub const NEXT_ELEMENT: &str = "uxdp_next_element";
    /// Imported: `fn(*mut LoopBudget)`.
    pub const RENEW_BUDGET: &str = "uxdp_renew_budget";
    /// Imported by instrumented code: `fn(*mut Env, result)`, which counts a packet's path.
    pub const END_PATH: &str = "uxdp_end_path";
    /// Imported by instrumented code: `fn(*const Env, address) -> address`, for the target of a tail call.
    pub const STAND_IN: &str = "uxdp_stand_in";
}

/// The look-ahead passes of one program.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub struct LookAhead {
    pub scout: Scout,
    pub follow: Follow,
    /// How many lookups the scout can be sent to.
    pub depth: u32,
}

/// Runs the program on each frame, sets its `code`, and counts the verdicts.
pub type RunBurst = unsafe extern "C" fn(frames: *mut Frame, count: usize, env: *mut Env) -> Tally;
/// Prefetches what each frame's `skip + 1`th large lookup will need. It changes nothing.
pub type Scout =
    unsafe extern "C" fn(frames: *const Frame, count: usize, env: *const Env, skip: u32, notes: *mut Note);
/// Prefetches the entries that the lines of a scout's notes lead to.
pub type Follow = unsafe extern "C" fn(notes: *const Note, count: usize, env: *const Env);

/// What a scout found for one frame.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Note {
    /// The bucket or root cell that it prefetched.
    pub line: usize,
    /// The map, unless it is a named one.
    pub map: usize,
    /// The key's tag.
    pub tag: u32,
    /// The compiler's number for the map's shape, or zero if there is nothing to follow.
    pub shape: u32,
}

/// Added to a scout's `skip`: it may take one lookup's result in a small table for every frame's.
pub const GUESS: u32 = 1 << 8;

/// A position in a map, for `bpf_for_each_map_elem`. It starts as zeros.
#[derive(Default)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Element {
    pub key: u64,
    pub value: u64,
    pub cursor: u64,
    /// An array's key, to which `key` then points.
    pub index: u64,
}

pub(crate) extern "C" fn next_element(map: RawMap<'_>, element: &mut Element, cpu: u64) -> u64 {
    let Some((position, key, value)) = map.element_from(element.cursor, cpu as u32) else { return 0 };
    (element.cursor, element.index, element.value) = (position + 1, position, value as u64);
    element.key = if key.is_null() { &raw const element.index as u64 } else { key as u64 };
    1
}

/// Why native code could not be loaded.
#[derive(Debug, thiserror::Error)]
#[error("cannot load the compiled program: {0}")]
pub struct LinkError(String);

fn fail(what: impl ToString) -> LinkError {
    LinkError(what.to_string())
}

/// Executable code, with the maps that it refers to.
pub struct Code {
    memory: Mmap,
    /// The address of each symbol that it defines.
    symbols: HashMap<String, usize>,
    _maps: Vec<Map>,
}

/// For each import: its address, then a jump through it.
const IMPORT_SIZE: usize = 16;
const JUMP_THROUGH_ADDRESS: [u8; 6] = [0xff, 0x25, 0xf2, 0xff, 0xff, 0xff];

impl Code {
    /// Links `object` with one of `maps` for each of its program's. Nothing runs yet.
    pub fn link(object: &[u8], maps: Vec<Map>) -> Result<Self, LinkError> {
        let file = ElfFile64::<LittleEndian>::parse(object).map_err(fail)?;
        let is_loaded = |section: &object::read::elf::ElfSection64<'_, '_, LittleEndian>| {
            section.elf_section_header().sh_flags(LittleEndian) & u64::from(elf::SHF_ALLOC) != 0
        };
        let mut image = vec![0; (file.symbols().count() + 1) * IMPORT_SIZE];
        let mut starts = HashMap::new();
        for section in file.sections().filter(is_loaded) {
            let start = image.len().next_multiple_of(section.align().clamp(64, 4096) as usize);
            image.resize(start, 0);
            image.extend(section.data().map_err(fail)?);
            image.resize(start + section.size() as usize, 0);
            starts.insert(section.index(), start);
        }
        let mut memory = MmapMut::map_anon(image.len()).map_err(fail)?;
        let base = memory.as_ptr() as usize;
        let (mut addresses, mut symbols) = (HashMap::new(), HashMap::new());
        for symbol in file.symbols() {
            let name = symbol.name().map_err(fail)?;
            let address = match symbol.section_index().and_then(|section| starts.get(&section)) {
                Some(start) => base + start + symbol.address() as usize,
                None if symbol.is_undefined() => {
                    import(name, &maps).ok_or_else(|| fail(format!("it needs `{name}`")))?
                }
                None => continue,
            };
            let slot = symbol.index().0 * IMPORT_SIZE;
            image[slot..][..8].copy_from_slice(&address.to_le_bytes());
            image[slot + 8..][..6].copy_from_slice(&JUMP_THROUGH_ADDRESS);
            addresses.insert(symbol.index(), (address, base + slot, symbol.is_undefined()));
            symbols.extend(symbol.is_definition().then(|| (name.to_owned(), address)));
        }
        for section in file.sections().filter(is_loaded) {
            for (offset, relocation) in section.relocations() {
                let (RelocationTarget::Symbol(symbol), RelocationFlags::Elf { r_type }) =
                    (relocation.target(), relocation.flags())
                else {
                    return Err(fail("a relocation has no symbol"));
                };
                let (address, slot, imported) =
                    *addresses.get(&symbol).ok_or_else(|| fail("a symbol has no address"))?;
                let at = starts[&section.index()] + offset as usize;
                let relative = |target: usize| {
                    i32::try_from(target as i64 + relocation.addend() - (base + at) as i64)
                        .map(|distance| distance.to_le_bytes().to_vec())
                };
                let bytes = match r_type {
                    elf::R_X86_64_64 => Ok((address as i64 + relocation.addend()).to_le_bytes().to_vec()),
                    elf::R_X86_64_PLT32 if imported => relative(slot + 8),
                    elf::R_X86_64_PLT32 | elf::R_X86_64_PC32 => relative(address),
                    elf::R_X86_64_GOTPCREL | elf::R_X86_64_GOTPCRELX | elf::R_X86_64_REX_GOTPCRELX => {
                        relative(slot)
                    }
                    other => return Err(fail(format!("relocation type {other}"))),
                };
                let bytes = bytes.map_err(fail)?;
                image
                    .get_mut(at..at + bytes.len())
                    .ok_or_else(|| fail("a relocation is out of range"))?
                    .copy_from_slice(&bytes);
            }
        }
        memory.copy_from_slice(&image);
        Ok(Self { memory: memory.make_exec().map_err(fail)?, symbols, _maps: maps })
    }

    /// The address of a symbol.
    pub fn symbol(&self, name: &str) -> Option<usize> {
        self.symbols.get(name).copied()
    }

    /// Each symbol, and its address.
    pub fn symbols(&self) -> impl Iterator<Item = (&str, usize)> {
        self.symbols.iter().map(|(name, address)| (name.as_str(), *address))
    }

    /// The burst loop, and the look-ahead passes if there are any.
    ///
    /// # Safety
    /// The object must be the compiler's.
    pub unsafe fn passes(&self) -> Option<(RunBurst, Option<LookAhead>)> {
        // SAFETY: the compiler gives these symbols these types.
        unsafe {
            let look_ahead = || {
                let scout = transmute::<usize, Scout>(self.symbol(symbol::SCOUT)?);
                let follow = transmute::<usize, Follow>(self.symbol(symbol::FOLLOW)?);
                Some(LookAhead { scout, follow, depth: *(self.symbol(symbol::SCOUT_DEPTH)? as *const u32) })
            };
            Some((transmute::<usize, RunBurst>(self.symbol(symbol::BURST)?), look_ahead()))
        }
    }

    /// The addresses of the code and its constants.
    pub fn range(&self) -> std::ops::Range<usize> {
        self.memory.as_ptr().addr()..self.memory.as_ptr_range().end.addr()
    }
}

fn import(name: &str, maps: &[Map]) -> Option<usize> {
    if let Some(index) = name.strip_prefix(symbol::MAP) {
        return Some(maps.get(index.parse::<usize>().ok()?)?.raw().address());
    }
    let function = match name {
        symbol::NEXT_ELEMENT => next_element as *const (),
        symbol::RENEW_BUDGET => LoopBudget::renew as *const (),
        symbol::END_PATH => crate::trail::end_path as *const (),
        symbol::STAND_IN => crate::trail::stand_in as *const (),
        "memcpy" => libc::memcpy as *const (),
        "memmove" => libc::memmove as *const (),
        "memset" => libc::memset as *const (),
        "memcmp" | "bcmp" => libc::memcmp as *const (),
        _ => Helper::by_name(name)?.entry() as *const (),
    };
    Some(function as usize)
}

/// The column of an instruction's debug location, which tells it from the others of its line. Columns have 16 bits.
pub fn column(pc: usize) -> u32 {
    (pc % usize::from(u16::MAX)) as u32 + 1
}
