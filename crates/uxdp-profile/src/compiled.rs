//! A program's native code, with what each instruction stands for.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::rc::Rc;

use addr2line::gimli;
use iced_x86::{Decoder, DecoderOptions, FlowControl, Formatter, Instruction, IntelFormatter};
use object::read::elf::ElfFile64;
use object::{LittleEndian, Object, ObjectSection, ObjectSymbol, RelocationTarget, SymbolKind};
use uxdp_core::Plain;
use uxdp_vm::Image;
use uxdp_vm::native::{column, symbol};

use crate::source::Source;
use crate::{Error, Result};

type File<'a> = ElfFile64<'a, LittleEndian>;

/// A function that an instruction is in, whether inlined or not.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Frame {
    pub function: String,
    /// A place in the source's lines.
    pub line: Option<usize>,
    /// The BPF instruction.
    pub pc: Option<usize>,
}

impl Frame {
    pub fn is_helper(&self) -> bool {
        self.function.ends_with(')')
    }
}

pub struct Native {
    pub instruction: Instruction,
    /// From the outermost on. The burst loop's own have none.
    pub frames: Rc<[Frame]>,
    pub is_look_ahead: bool,
    /// The map, helper or constant that it names.
    import: Option<String>,
    /// Whether the only way to it is from the one before.
    follows: bool,
}

impl Native {
    pub fn helper(&self) -> Option<&str> {
        self.frames.last().filter(|frame| frame.is_helper()).map(|frame| frame.function.as_str())
    }

    /// Its innermost line, and the BPF instruction there. A helper's is that of its call.
    pub fn place(&self) -> Option<(usize, Option<usize>)> {
        self.frames
            .iter()
            .rev()
            .filter(|frame| !frame.is_helper())
            .find_map(|frame| Some((frame.line?, frame.pc)))
    }

    pub fn text(&self) -> String {
        let (mut formatter, mut text) = (IntelFormatter::new(), String::new());
        let options = formatter.options_mut();
        options.set_hex_prefix("0x");
        options.set_hex_suffix("");
        options.set_uppercase_hex(false);
        options.set_branch_leading_zeros(false);
        options.set_show_branch_size(false);
        options.set_rip_relative_addresses(true);
        options.set_space_after_operand_separator(true);
        formatter.format(&self.instruction, &mut text);
        self.import.iter().fold(text, |text, name| text.replace("[rip", &format!("[{name}")))
    }
}

/// Instructions and functions go by their offset from `address`.
pub struct Compiled {
    pub source: Source,
    pub address: u64,
    pub text: Vec<u8>,
    pub functions: Vec<(String, Range<u64>)>,
    pub natives: Vec<Native>,
    /// The `.debug_frame` section.
    pub unwinding: Vec<u8>,
}

/// Whether a native function is a prefetch pass, or an early stage of a hot path.
fn looks_ahead(name: &str) -> bool {
    [symbol::BUCKET_PREFETCH, symbol::ENTRY_PREFETCH].contains(&name) || name.starts_with(symbol::STAGE)
}

fn failed(error: impl ToString) -> Error {
    Error::Debug(error.to_string())
}

/// A debug section as a linker would leave it, with the code at address zero.
fn linked(file: &File<'_>, name: &str) -> Result<Vec<u8>> {
    let Some(section) = file.section_by_name(name) else { return Ok(Vec::new()) };
    let mut bytes = section.data().map_err(failed)?.to_vec();
    for (offset, relocation) in section.relocations() {
        let RelocationTarget::Symbol(index) = relocation.target() else { continue };
        let value =
            file.symbol_by_index(index).map_err(failed)?.address().wrapping_add_signed(relocation.addend());
        let field = bytes.iter_mut().skip(offset as usize).take(usize::from(relocation.size() / 8));
        field.zip(value.to_le_bytes()).for_each(|(byte, new)| *byte = new);
    }
    Ok(bytes)
}

/// Gives the instructions that the optimiser has left without a line that of a neighbour in the same function.
fn fill_gaps<'a>(natives: impl Iterator<Item = &'a mut Native>) {
    let mut known = HashMap::<_, Rc<[Frame]>>::new();
    for native in natives {
        let Some((last, callers)) = native.frames.split_last() else { continue };
        let key = (callers.to_vec(), last.function.clone(), native.is_look_ahead);
        if last.line.is_some() {
            known.insert(key, native.frames.clone());
        } else if let Some(neighbour) = known.get(&key) {
            let line = neighbour.last().and_then(|frame| frame.line);
            native.frames = callers.iter().cloned().chain([Frame { line, ..last.clone() }]).collect();
        }
    }
}

impl Compiled {
    pub fn new(image: &Image) -> Result<Self> {
        let file = File::parse(&*image.object).map_err(failed)?;
        let text =
            file.section_by_name(".text").ok_or(failed("it has no code"))?.data().map_err(failed)?.to_vec();
        let functions =
            file.symbols().filter(|symbol| symbol.kind() == SymbolKind::Text && symbol.size() > 0);
        let mut functions: Vec<_> = functions
            .map(|symbol| {
                (
                    symbol.name().unwrap_or_default().to_owned(),
                    symbol.address()..symbol.address() + symbol.size(),
                )
            })
            .collect();
        functions.sort_by_key(|(_, range)| range.start);
        let entry =
            functions.iter().find(|(name, _)| *name == image.entry.0).ok_or(failed("it has no entry"))?;
        let (source, address) = (Source::new(image.listing.clone()), image.entry.1 - entry.1.start);
        let unwinding = linked(&file, ".debug_frame")?;
        let mut compiled = Self { source, address, text, functions, natives: Vec::new(), unwinding };
        compiled.decode(&file)?;
        compiled.name_imports(&file);
        fill_gaps(compiled.natives.iter_mut());
        fill_gaps(compiled.natives.iter_mut().rev());
        Ok(compiled)
    }

    fn decode(&mut self, file: &File<'_>) -> Result<()> {
        let sections = gimli::DwarfSections::load(|section| linked(file, section.name()))?;
        let dwarf = sections.borrow(|bytes| gimli::EndianSlice::new(bytes, gimli::LittleEndian));
        let context = addr2line::Context::from_dwarf(dwarf).map_err(failed)?;
        let instructions: Vec<_> =
            Decoder::with_ip(64, &self.text, 0, DecoderOptions::NONE).into_iter().collect();
        let starts = self.functions.iter().map(|(_, range)| range.start);
        let targets: HashSet<_> =
            instructions.iter().map(Instruction::near_branch_target).chain(starts).collect();
        let mut flow = FlowControl::Return;
        for instruction in instructions {
            let function = self.functions.iter().find(|(_, range)| range.contains(&instruction.ip()));
            let is_look_ahead = function.is_some_and(|(name, _)| looks_ahead(name));
            let (mut found, mut frames) =
                (context.find_frames(instruction.ip()).skip_all_loads().map_err(failed)?, Vec::new());
            while let Some(frame) = found.next().map_err(failed)? {
                let name = frame
                    .function
                    .as_ref()
                    .map(|function| function.name.to_string_lossy())
                    .unwrap_or_default();
                if !["", symbol::BURST, symbol::STAGED, symbol::PIPELINED, symbol::LAST_STAGE]
                    .contains(&&*name)
                    && !looks_ahead(&name)
                {
                    frames.insert(0, self.frame(name.into(), frame.location));
                }
            }
            let follows = matches!(flow, FlowControl::Next | FlowControl::ConditionalBranch)
                && !targets.contains(&instruction.ip());
            flow = instruction.flow_control();
            self.natives.push(Native {
                instruction,
                frames: frames.into(),
                is_look_ahead,
                import: None,
                follows,
            });
        }
        Ok(())
    }

    fn name_imports(&mut self, file: &File<'_>) {
        for (offset, relocation) in file.section_by_name(".text").iter().flat_map(ObjectSection::relocations)
        {
            let RelocationTarget::Symbol(index) = relocation.target() else { continue };
            let name = file.symbol_by_index(index).and_then(|symbol| symbol.name()).unwrap_or_default();
            let map = name
                .strip_prefix(symbol::MAP)
                .and_then(|index| self.source.listing.maps.get(index.parse::<usize>().ok()?));
            let name = map.map_or(
                if name.is_empty() || name.starts_with(".L") { "constants" } else { name },
                String::as_str,
            );
            if let Some(native) = self.find(self.address + offset) {
                self.natives[native].import = Some(Plain(name).to_string());
            }
        }
    }

    fn frame(&mut self, function: String, location: Option<addr2line::Location<'_>>) -> Frame {
        let line =
            location.as_ref().and_then(|location| Some(self.source.place(location.file?, location.line?)));
        let is_meant =
            |pc: &usize| location.as_ref().is_some_and(|location| location.column == Some(column(*pc)));
        Frame {
            function,
            line,
            pc: line.and_then(|line| self.source.lines[line].instructions.iter().copied().find(is_meant)),
        }
    }

    /// The instruction that has the byte at this address.
    pub fn find(&self, address: u64) -> Option<usize> {
        let offset = address.checked_sub(self.address).filter(|offset| *offset < self.text.len() as u64)?;
        self.natives.partition_point(|native| native.instruction.ip() <= offset).checked_sub(1)
    }

    /// An interrupt lets the slow instruction finish and reports the next, so the time is the one before's.
    pub fn blame(&self, interrupted: usize) -> usize {
        interrupted - usize::from(self.natives[interrupted].follows)
    }
}
