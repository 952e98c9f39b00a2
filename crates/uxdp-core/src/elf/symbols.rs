//! What an object's symbols mean in a linked program, for a compiler that starts from its source.

use std::collections::HashMap;
use std::sync::Arc;

use super::ObjectFile;
use super::link::Linker;
use super::read::Symbol;
use crate::insn::{LOAD_WIDE, pseudo};
use crate::{LoadError, Relocated};

/// Where `clang -fembed-bitcode` puts a module's IR.
const IR_SECTION: &str = ".llvmbc";

/// What a symbol stands for. Maps are numbered as in the program.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub enum Meaning {
    Map(usize),
    Variable {
        map: usize,
        offset: u32,
    },
    /// Constant data that the instructions do not refer to, because they contain it.
    Constant {
        section: Arc<[u8]>,
        offset: u32,
    },
    Function {
        start: usize,
    },
    Number(u64),
}

/// By name. The value of a CO-RE relocation goes by `llvm.TYPE:KIND$ACCESS`.
pub type Symbols = HashMap<String, Meaning>;

impl ObjectFile {
    /// The LLVM bitcode that it carries.
    pub fn embedded_ir(&self) -> Option<&[u8]> {
        self.elf.section(IR_SECTION).map(|section| &section.data[..])
    }

    /// Like [`Self::relocate`], with the meanings of the symbols that the program can have used.
    pub fn relocate_with_symbols(&self, name: &str) -> Option<Result<(Relocated, Symbols), LoadError>> {
        Some(self.link(name)?.map(|mut linker| {
            let mut symbols = linker.core_values();
            for symbol in self.elf.symbols.iter().filter(|symbol| !symbol.name.is_empty()) {
                symbols.extend(linker.meaning(symbol).map(|meaning| (symbol.name.clone(), meaning)));
            }
            (linker.program, symbols)
        }))
    }
}

impl Linker<'_> {
    fn meaning(&mut self, symbol: &Symbol) -> Option<Meaning> {
        let address = match symbol.place {
            Some(place) if let Some(start) = self.starts.get(&place) => {
                return Some(Meaning::Function { start: *start });
            }
            Some(place) => self.address_of(place),
            None => self.address_of_extern(symbol, 0),
        };
        let unused = self.maps.split_off(self.program.maps.len());
        match (address.ok()?, &unused[..]) {
            ((pseudo::MAP_INDEX, map, _), []) => Some(Meaning::Map(map as usize)),
            ((pseudo::MAP_INDEX_VALUE, map, offset), []) => {
                Some(Meaning::Variable { map: map as usize, offset: offset as u32 })
            }
            ((pseudo::MAP_INDEX_VALUE, _, offset), [map]) if self.object.maps[*map].frozen => {
                Some(Meaning::Constant {
                    section: self.object.maps[*map].data.clone()?,
                    offset: offset as u32,
                })
            }
            ((0, number, _), _) => Some(Meaning::Number(number as u64)),
            _ => None,
        }
    }

    /// It leaves out a relocation that has changed the size of an access, which no value can express.
    fn core_values(&self) -> Symbols {
        let Some(btf) = &self.object.btf else { return Symbols::new() };
        let mut values = HashMap::<String, Option<u64>>::new();
        for (record, before) in self.core.iter().zip(&self.before_core) {
            let value = match self.program.insns.get(record.start as usize / 8..).unwrap_or_default() {
                // The verifier has shown that a poisoned instruction never runs.
                [insn, ..] if insn.code == crate::insn::CALL => Some(0),
                [insn, ..] if insn.code != before.code => None,
                [low, high, ..] if low.code == LOAD_WIDE => {
                    Some(u64::from(high.imm as u32) << 32 | u64::from(low.imm as u32))
                }
                [access, ..] if matches!(access.code & 7, 1..=3) => Some(access.offset as u64),
                [insn, ..] => Some(insn.imm as u64),
                [] => None,
            };
            let name = format!(
                "llvm.{}:{}${}",
                btf.get(record.type_id).name(),
                record.kind,
                btf.string(record.access)
            );
            values
                .entry(name)
                .and_modify(|known| *known = known.filter(|known| Some(*known) == value))
                .or_insert(value);
        }
        values.into_iter().filter_map(|(name, value)| Some((name, Meaning::Number(value?)))).collect()
    }
}
