//! Loads the compiler's output, an x86-64 ELF object, into executable memory.

use std::collections::HashMap;

use memmap2::{Mmap, MmapMut};
use object::read::elf::{ElfFile64, SectionHeader};
use object::{LittleEndian, Object, ObjectSection, ObjectSymbol, RelocationFlags, RelocationTarget, elf};
use uxdp_core::{Error, Result};

/// For each import: its address, then a jump through it.
const IMPORT_SIZE: usize = 16;
const JUMP_THROUGH_ADDRESS: [u8; 6] = [0xff, 0x25, 0xf2, 0xff, 0xff, 0xff];

fn fail(what: impl std::fmt::Display) -> Error {
    Error::Unsupported(format!("cannot load the compiled program: {what}"))
}

/// The memory, and the address of each symbol that the object defines. `import` gives those of the others.
pub fn load(object: &[u8], import: impl Fn(&str) -> Option<usize>) -> Result<(Mmap, HashMap<String, usize>)> {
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
                import(name).ok_or_else(|| fail(format!("it needs `{name}`")))?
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
    Ok((memory.make_exec().map_err(fail)?, symbols))
}

#[cfg(test)]
mod tests {
    use object::write::{self, Relocation, StandardSection, Symbol, SymbolSection};
    use object::{Architecture, BinaryFormat, Endianness, SymbolFlags, SymbolKind, SymbolScope};

    use super::*;

    /// An object whose function `entry` is `code`, which ends with a reference of this type to `imported`.
    fn object(code: &[u8], r_type: u32) -> Vec<u8> {
        let mut file = write::Object::new(BinaryFormat::Elf, Architecture::X86_64, Endianness::Little);
        let text = file.section_id(StandardSection::Text);
        file.append_section_data(text, &[code, &[0; 4]].concat(), 16);
        let [_, symbol] = [("entry", SymbolSection::Section(text)), ("imported", SymbolSection::Undefined)]
            .map(|(name, section)| {
                let (kind, scope, flags) = (SymbolKind::Text, SymbolScope::Dynamic, SymbolFlags::None);
                file.add_symbol(Symbol {
                    name: name.into(),
                    value: 0,
                    size: 0,
                    kind,
                    scope,
                    weak: false,
                    section,
                    flags,
                })
            });
        let relocation = Relocation {
            offset: code.len() as u64,
            symbol,
            addend: -4,
            flags: RelocationFlags::Elf { r_type },
        };
        file.add_relocation(text, relocation).unwrap();
        file.write().unwrap()
    }

    extern "C" fn answer() -> u32 {
        42
    }

    #[test]
    fn code_reaches_an_import_however_far_away() {
        // `jmp imported`, and `jmp *imported@GOTPCREL(%rip)`.
        for (code, r_type) in [(&[0xe9][..], elf::R_X86_64_PLT32), (&[0xff, 0x25], elf::R_X86_64_GOTPCREL)] {
            let (_memory, symbols) =
                load(&object(code, r_type), |_| Some(answer as *const () as usize)).unwrap();
            // SAFETY: the code only jumps to a function of this type.
            let entry = unsafe { std::mem::transmute::<usize, extern "C" fn() -> u32>(symbols["entry"]) };
            assert_eq!(entry(), 42);
        }
    }

    #[test]
    fn what_cannot_be_linked_is_named() {
        let error = |bytes: &[u8], address| load(bytes, |_| address).unwrap_err().to_string();
        assert!(error(&object(&[0xe9], elf::R_X86_64_PLT32), None).contains("it needs `imported`"));
        assert!(error(&object(&[0xe9], elf::R_X86_64_TLSGD), Some(1)).contains("relocation type 19"));
        assert!(error(b"\x7fELF", None).contains("cannot load the compiled program"));
    }
}
