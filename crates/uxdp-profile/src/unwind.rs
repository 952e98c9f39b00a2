//! From a sample's registers and stack to the functions that it was in.

use std::fs::File;
use std::ops::Range;

use framehop::x86_64::{CacheX86_64, UnwindRegsX86_64, UnwinderX86_64};
use framehop::{ExplicitModuleSectionInfo, FrameAddress, Module, Unwinder};
use object::read::elf::ElfFile64;
use object::{LittleEndian, Object, ObjectSection, ObjectSegment, ObjectSymbol, ReadCache, SymbolKind};
use uxdp_core::Plain;
use uxdp_dataplane::Phase;
use uxdp_vm::Image;

use crate::Result;
use crate::compiled::Compiled;
use crate::sampler::Sample;
use crate::symbols::Symbols;

const MAX_DEPTH: usize = 128;

/// A place that a sample was at, or would have returned to.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Location {
    Compiled {
        image: usize,
        native: usize,
    },
    /// An address in uxdp itself or a library.
    Process(u64),
    Kernel(u64),
}

#[derive(PartialEq, Eq, Hash)]
pub struct Stack {
    pub phase: Phase,
    /// From the outermost that the phase has called.
    pub locations: Vec<Location>,
}

/// An executable part of a file.
struct Mapping {
    range: Range<u64>,
    offset: u64,
    path: String,
    /// Read when a sample is first in it.
    symbols: Option<Symbols>,
}

/// A process's code.
pub struct Space {
    process: u32,
    pub images: Vec<Compiled>,
    mappings: Vec<Mapping>,
    unwinder: UnwinderX86_64<Vec<u8>>,
    cache: CacheX86_64,
}

impl Mapping {
    fn parse(line: &str) -> Option<Self> {
        let [range, rights, offset, _, _, path] = line.splitn(6, ' ').collect::<Vec<_>>()[..] else {
            return None;
        };
        let ((start, end), number) = (range.split_once('-')?, |text| u64::from_str_radix(text, 16).ok());
        let path = Some(path.trim_start()).filter(|path| rights.contains('x') && !path.is_empty())?;
        Some(Self {
            range: number(start)?..number(end)?,
            offset: number(offset)?,
            path: path.into(),
            symbols: None,
        })
    }

    /// The first way also reaches a file that has been replaced, but takes more privileges.
    fn open(&self, process: u32) -> std::io::Result<File> {
        File::open(format!("/proc/{process}/map_files/{:x}-{:x}", self.range.start, self.range.end))
            .or_else(|_| File::open(format!("/proc/{process}/root{}", self.path)))
    }

    fn read(&self, process: u32) -> Option<(Symbols, Module<Vec<u8>>)> {
        let cache = ReadCache::new(self.open(process).ok()?);
        let file = ElfFile64::<LittleEndian, _>::parse(&cache).ok()?;
        let middle = self.offset + (self.range.end - self.range.start) / 2;
        let segment = file.segments().filter(|segment| segment.file_range().0 <= middle).last()?;
        let base = (self.range.start + segment.file_range().0).wrapping_sub(self.offset + segment.address());
        let range = |name| {
            file.section_by_name(name).map(|section| section.address()..section.address() + section.size())
        };
        let data = |name| Some(file.section_by_name(name)?.data().ok()?.to_vec());
        let sections = ExplicitModuleSectionInfo {
            text_svma: range(".text"),
            eh_frame_svma: range(".eh_frame"),
            eh_frame: data(".eh_frame"),
            eh_frame_hdr_svma: range(".eh_frame_hdr"),
            eh_frame_hdr: data(".eh_frame_hdr"),
            ..Default::default()
        };
        let functions =
            file.symbols().chain(file.dynamic_symbols()).filter(|symbol| symbol.kind() == SymbolKind::Text);
        let symbols = functions.filter_map(|symbol| {
            Some((base.wrapping_add(symbol.address()), symbol.size(), symbol.name().ok()?.into()))
        });
        Some((symbols.collect(), Module::new(self.path.clone(), self.range.clone(), base, sections)))
    }
}

impl Space {
    pub fn new(process: u32) -> Self {
        let maps = std::fs::read(format!("/proc/{process}/maps")).unwrap_or_default();
        let mappings = String::from_utf8_lossy(&maps).lines().filter_map(Mapping::parse).collect();
        Self {
            process,
            images: Vec::new(),
            mappings,
            unwinder: Default::default(),
            cache: Default::default(),
        }
    }

    /// A later image may lie where a freed one did.
    pub fn add(&mut self, image: &Image) -> Result<()> {
        let new = Compiled::new(image)?;
        let range = |image: &Compiled| image.address..image.address + image.text.len() as u64;
        let overlaps = |old: &Range<u64>| old.start < range(&new).end && new.address < old.end;
        self.images.iter().map(range).filter(overlaps).for_each(|old| self.unwinder.remove_module(old.start));
        let sections =
            ExplicitModuleSectionInfo { debug_frame: Some(new.unwinding.clone()), ..Default::default() };
        self.unwinder.add_module(Module::new(new.source.name.clone(), range(&new), new.address, sections));
        self.images.push(new);
        Ok(())
    }

    fn location(&mut self, address: u64) -> Location {
        let compiled =
            |(image, own): (usize, &Compiled)| Some(Location::Compiled { image, native: own.find(address)? });
        if let Some(location) = self.images.iter().enumerate().rev().find_map(compiled) {
            return location;
        }
        if let Some(mapping) = self.mappings.iter_mut().find(|mapping| mapping.range.contains(&address))
            && mapping.symbols.is_none()
        {
            let (symbols, module) = mapping.read(self.process).unzip();
            mapping.symbols = Some(symbols.unwrap_or_default());
            module.into_iter().for_each(|module| self.unwinder.add_module(module));
        }
        Location::Process(address)
    }

    /// The function at an address outside compiled programs, or else its file.
    pub fn name(&self, address: u64) -> String {
        let Some(mapping) = self.mappings.iter().find(|mapping| mapping.range.contains(&address)) else {
            return "[unknown]".into();
        };
        let file = || {
            format!(
                "[{}]",
                Plain(mapping.path.rsplit('/').next().unwrap_or_default().trim_matches(['[', ']']))
            )
        };
        mapping.symbols.as_ref().and_then(|symbols| symbols.name(address)).unwrap_or_else(file)
    }

    /// The locations from the innermost on, up to the function whose frame has the address `limit`.
    fn walk(&mut self, sample: &Sample<'_>, limit: u64) -> Vec<Location> {
        let mut registers = UnwindRegsX86_64::new(sample.address, sample.stack_pointer, sample.frame_pointer);
        let (mut next, mut locations) =
            (Some(FrameAddress::from_instruction_pointer(sample.address)), Vec::new());
        let mut read = |address: u64| {
            let bytes = sample.stack.get(address.wrapping_sub(sample.stack_pointer) as usize..);
            bytes.and_then(<[u8]>::first_chunk).map(|word| u64::from_ne_bytes(*word)).ok_or(())
        };
        while let Some(address) = next.filter(|_| locations.len() < MAX_DEPTH) {
            let location = self.location(address.address_for_lookup());
            let caller = self.unwinder.unwind_frame(address, &mut registers, &mut self.cache, &mut read);
            next = caller.ok().flatten().and_then(FrameAddress::from_return_address);
            if next.is_some() && registers.sp() > limit && matches!(location, Location::Process(_)) {
                break;
            }
            locations.push(location);
        }
        locations
    }

    pub fn unwind(&mut self, sample: &Sample<'_>) -> Stack {
        let marker = Phase::find(sample.stack_pointer, sample.stack);
        let mut locations = self.walk(sample, marker.map_or(u64::MAX, |(_, address)| address));
        if let (Some(Location::Compiled { image, native }), []) = (locations.first_mut(), &sample.kernel[..])
        {
            *native = self.images[*image].blame(*native);
        }
        let outermost = locations.iter().rposition(|location| matches!(location, Location::Compiled { .. }));
        let phase = match (outermost, marker) {
            (Some(outermost), _) => {
                locations.truncate(outermost + 1);
                Phase::Program
            }
            (None, Some((phase, _))) => phase,
            (None, None) if sample.is_worker => {
                locations.truncate(1);
                Phase::Loop
            }
            (None, None) => Phase::Application,
        };
        locations.reverse();
        locations.extend(sample.kernel.iter().rev().map(|address| Location::Kernel(*address)));
        Stack { phase, locations }
    }
}
