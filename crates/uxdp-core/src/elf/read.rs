//! The parts of an ELF file that matter to a loader, as owned data.

use std::collections::BTreeMap;

use object::read::elf::{ElfFile64, FileHeader, SectionHeader};
use object::{LittleEndian, Object, ObjectSection, ObjectSymbol, RelocationTarget, SymbolKind, elf};

use super::MAX_OBJECT_SIZE;
use crate::LoadError;

const MAX_NAME: usize = 4096;

/// A section's index, and a byte offset in it.
pub(super) type Place = (usize, u64);

#[derive(Clone, Debug, Default)]
pub(super) struct Section {
    pub name: String,
    pub executable: bool,
    pub size: u64,
    /// Empty for `.bss`, and for what a loader never reads.
    pub data: Vec<u8>,
    /// The index of the symbol that applies at each offset.
    pub relocations: BTreeMap<u64, usize>,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Symbol {
    pub name: String,
    /// None for an extern.
    pub place: Option<Place>,
    pub size: u64,
    pub global: bool,
    pub weak: bool,
    pub hidden: bool,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Elf {
    pub sections: Vec<Section>,
    pub symbols: Vec<Symbol>,
    /// The symbol of the function that starts at each place.
    pub functions: BTreeMap<Place, usize>,
}

impl Elf {
    pub fn parse(bytes: &[u8]) -> Result<Self, LoadError> {
        match bytes {
            _ if bytes.len() > MAX_OBJECT_SIZE => {
                return Err(LoadError::damaged("it is larger than 256 MiB"));
            }
            [0x7f, b'E', b'L', b'F', _, elf::ELFDATA2MSB, ..] => {
                return Err(LoadError::damaged("it is big-endian"));
            }
            [0x7f, b'E', b'L', b'F', ..] => {}
            _ => return Err(LoadError::damaged("it is not an ELF file")),
        }
        let file = ElfFile64::<LittleEndian>::parse(bytes).map_err(LoadError::damaged)?;
        if !matches!(file.elf_header().e_machine(LittleEndian), elf::EM_BPF | elf::EM_NONE) {
            return Err(LoadError::damaged(format_args!(
                "it is compiled for {:?}, not BPF",
                file.architecture()
            )));
        }
        // Sections and names may overlap, so a small file could otherwise unfold into a huge one.
        let mut budget = 4 * bytes.len() + (1 << 20);
        let mut spend = |amount: usize| {
            budget = budget.checked_sub(amount).ok_or_else(|| LoadError::damaged("its sections overlap"))?;
            Ok::<_, LoadError>(())
        };
        let text = |name: object::Result<&[u8]>| match name.map_err(LoadError::damaged)? {
            name if name.len() > MAX_NAME => Err(LoadError::damaged("a name is longer than 4,096 bytes")),
            name => Ok(String::from_utf8_lossy(name).into_owned()),
        };
        let mut sections = vec![Section::default()];
        for section in file.sections() {
            let name = text(section.name_bytes())?;
            let executable =
                section.elf_section_header().sh_flags(LittleEndian) & u64::from(elf::SHF_EXECINSTR) != 0;
            let data =
                if name.contains(".debug") { &[] } else { section.data().map_err(LoadError::damaged)? };
            spend(name.len() + data.len())?;
            let mut relocations = BTreeMap::new();
            for (offset, relocation) in section.relocations().take_while(|_| executable || name == ".maps") {
                spend(16)?;
                if let RelocationTarget::Symbol(symbol) = relocation.target() {
                    relocations.insert(offset, symbol.0);
                }
            }
            sections.push(Section {
                name,
                executable,
                size: section.size(),
                data: data.to_vec(),
                relocations,
            });
        }
        let (mut symbols, mut functions) = (vec![Symbol::default()], BTreeMap::new());
        for symbol in file.symbols() {
            let place = symbol
                .section_index()
                .filter(|index| index.0 < sections.len())
                .map(|index| (index.0, symbol.address()));
            // Old compilers gave functions no type.
            let function = place.is_some_and(|(section, _)| sections[section].executable)
                && (symbol.kind() == SymbolKind::Text || symbol.is_global());
            functions.extend(place.filter(|_| function).map(|place| (place, symbols.len())));
            let name =
                if symbol.kind() == SymbolKind::Section { String::new() } else { text(symbol.name_bytes())? };
            spend(name.len())?;
            let hidden = matches!(symbol.elf_symbol().st_visibility(), elf::STV_HIDDEN | elf::STV_INTERNAL);
            symbols.push(Symbol {
                name,
                place,
                size: symbol.size(),
                global: symbol.is_global(),
                weak: symbol.is_weak(),
                hidden,
            });
        }
        Ok(Self { sections, symbols, functions })
    }

    pub fn section(&self, name: &str) -> Option<&Section> {
        self.sections.iter().find(|section| section.name == name)
    }

    /// The named symbols of each section, in order of offset.
    pub fn symbols_by_section(&self) -> BTreeMap<usize, Vec<(u64, &Symbol)>> {
        let mut by_section: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for symbol in self.symbols.iter().filter(|symbol| !symbol.name.is_empty()) {
            symbol
                .place
                .inspect(|(section, offset)| by_section.entry(*section).or_default().push((*offset, symbol)));
        }
        by_section.values_mut().for_each(|symbols| symbols.sort_by_key(|(offset, _)| *offset));
        by_section
    }

    /// The bytes of the function that starts at `place`.
    pub fn function_bytes(&self, place @ (section, start): Place) -> Option<&[u8]> {
        let (symbol, data) = (&self.symbols[*self.functions.get(&place)?], &self.sections[section].data);
        let next = self.functions.range(place..).nth(1).filter(|(next, _)| next.0 == section);
        let end = if symbol.size > 0 {
            start.checked_add(symbol.size)?
        } else {
            next.map_or(data.len() as u64, |(next, _)| next.1)
        };
        data.get(start as usize..end as usize)
            .filter(|bytes| !bytes.is_empty() && bytes.len().is_multiple_of(8) && start.is_multiple_of(8))
    }
}
