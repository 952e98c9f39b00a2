//! Linking one program: its subprograms, maps, externs and CO-RE records.

use std::collections::HashMap;

use super::ObjectFile;
use super::read::{Place, Symbol};
use crate::btf::{self, Btf, CoreRelocation, Kind};
use crate::insn::{CALL, Insn, LOAD_WIDE, POISON, pseudo};
use crate::program::position_or_push;
use crate::{AttachType, LoadError, MAX_INSNS, MAX_MAPS, Relocated};

impl ObjectFile {
    /// Links the XDP program `name`, if there is one.
    pub fn relocate(&self, name: &str) -> Option<Result<Relocated, LoadError>> {
        match &self.bundle {
            Some(bundle) => self.relocate_in(bundle, name),
            None => Some(self.link(name)?.map(|linker| linker.program)),
        }
    }

    pub(super) fn link(&self, name: &str) -> Option<Result<Linker<'_>, LoadError>> {
        let (_, place, attach_type) = self.programs.iter().find(|(program, ..)| program == name)?;
        Some(self.link_at(name, *place, *attach_type))
    }

    /// The programs that are not for XDP, as far as they can be linked.
    pub fn relocate_others(&self) -> impl Iterator<Item = Relocated> {
        let link = |(name, place): &(String, Place)| self.link_at(name, *place, AttachType::default());
        self.other_programs.iter().flat_map(link).map(|linker| linker.program)
    }

    fn link_at(&self, name: &str, place: Place, attach_type: AttachType) -> Result<Linker<'_>, LoadError> {
        let license = self
            .elf
            .section("license")
            .map_or(&[][..], |section| section.data.split(|byte| *byte == 0).next().unwrap_or_default());
        let license = String::from_utf8_lossy(license).into_owned();
        let program = Relocated {
            name: name.into(),
            license,
            attach_type,
            btf: self.btf.clone(),
            ..Relocated::default()
        };
        let linker = Linker {
            object: self,
            program,
            starts: HashMap::new(),
            pending: Vec::new(),
            maps: Vec::new(),
            core: Vec::new(),
            before_core: Vec::new(),
        };
        linker.link(place)
    }
}

pub(super) struct Linker<'a> {
    pub object: &'a ObjectFile,
    pub program: Relocated,
    /// Where each function that is linked so far starts.
    pub starts: HashMap<Place, usize>,
    /// Functions whose instructions still need relocating, with their lengths.
    pending: Vec<(Place, usize)>,
    /// The object's index of each of the program's maps.
    pub maps: Vec<usize>,
    /// The CO-RE records, and each one's instruction as it was.
    pub core: Vec<CoreRelocation>,
    pub before_core: Vec<Insn>,
}

/// The records of `section` that lie in `bytes`, moved to `base` and counted in `unit` bytes.
fn moved<T: Copy>(
    section: Option<&Vec<T>>,
    bytes: &std::ops::Range<u64>,
    base: usize,
    unit: u64,
    start: fn(&mut T) -> &mut u32,
) -> Vec<T> {
    let records = section.map_or(&[][..], Vec::as_slice);
    let position = |offset| records.partition_point(|record| u64::from(*start(&mut { *record })) < offset);
    let mut records = records[position(bytes.start)..position(bytes.end)].to_vec();
    records
        .iter_mut()
        .map(start)
        .for_each(|at| *at = ((u64::from(*at) - bytes.start + 8 * base as u64) / unit) as u32);
    records
}

impl Linker<'_> {
    fn link(mut self, main: Place) -> Result<Self, LoadError> {
        self.include(main)?;
        while let Some((place, len)) = self.pending.pop() {
            let start = self.starts[&place];
            (0..len)
                .try_for_each(|index| self.patch(start + index, (place.0, place.1 + 8 * index as u64)))?;
        }
        if self.program.functions.len() != self.starts.len() {
            self.program.functions.clear();
            self.program.lines.clear();
        }
        if let Some(btf) = self.object.btf.as_ref().filter(|_| !self.core.is_empty()) {
            let original =
                |record: &CoreRelocation| self.program.insns.get(record.start as usize / 8).copied();
            self.before_core = self.core.iter().map(|record| original(record).unwrap_or_default()).collect();
            btf::relocate(&mut self.program.insns, &self.core, btf)
                .map_err(|why| self.unsupported(format!("a CO-RE relocation that fails: {why}")))?;
        }
        self.refuse_kernel_arguments()?;
        self.program.maps = self.maps.iter().map(|index| self.object.maps[*index].clone()).collect();
        Ok(self)
    }

    fn unsupported(&self, what: String) -> LoadError {
        self.program.unsupported(what)
    }

    /// Appends the function at `place` unless it is there already, and returns where it starts.
    fn include(&mut self, place: Place) -> Result<usize, LoadError> {
        if let Some(start) = self.starts.get(&place) {
            return Ok(*start);
        }
        let code = self
            .object
            .elf
            .function_bytes(place)
            .ok_or_else(|| LoadError::damaged("a function's code is missing"))?;
        let (start, bytes) = (self.program.insns.len(), place.1..place.1 + code.len() as u64);
        if start + code.len() / 8 > MAX_INSNS {
            return Err(self.unsupported("more than 1,000,000 instructions".into()));
        }
        self.program.insns.extend(code.chunks(8).map(bytemuck::pod_read_unaligned::<Insn>));
        let (ext, section) = (&self.object.ext, &self.object.elf.sections[place.0].name);
        self.program
            .functions
            .extend(moved(ext.functions.get(section), &bytes, start, 8, |info| &mut info.start));
        self.program.lines.extend(moved(ext.lines.get(section), &bytes, start, 8, |info| &mut info.start));
        self.core.extend(moved(ext.relocations.get(section), &bytes, start, 1, |record| &mut record.start));
        self.starts.insert(place, start);
        self.pending.push((place, code.len() / 8));
        Ok(start)
    }

    /// Resolves what the instruction at `pc`, which came from `place`, refers to.
    fn patch(&mut self, pc: usize, (section, offset): Place) -> Result<(), LoadError> {
        let elf = &self.object.elf;
        let insn = self.program.insns[pc];
        let symbol = elf.sections[section]
            .relocations
            .get(&offset)
            .map(|index| elf.symbols.get(*index).ok_or_else(|| LoadError::damaged("a symbol is missing")));
        let is_call = insn.code == CALL && insn.src() == pseudo::CALL;
        let beyond = |(section, base): Place, bytes: i64| (section, base.wrapping_add_signed(bytes));
        match symbol.transpose()? {
            Some(symbol @ Symbol { place: None, .. }) if insn.code == CALL => self.call_extern(pc, symbol),
            symbol if is_call => {
                let base = symbol.and_then(|symbol| symbol.place).unwrap_or((section, offset));
                self.program.insns[pc].imm =
                    self.include(beyond(base, 8 * (i64::from(insn.imm) + 1)))? as i32 - pc as i32 - 1;
                Ok(())
            }
            None => Ok(()),
            Some(_) if insn.code != LOAD_WIDE || pc + 1 == self.program.insns.len() => {
                Err(LoadError::damaged("a relocation fits no instruction"))
            }
            Some(symbol) => {
                let address = match symbol.place.map(|place| beyond(place, insn.imm.into())) {
                    None => self.address_of_extern(symbol, insn.imm),
                    Some(place) if elf.sections[place.0].executable => {
                        Ok((pseudo::FUNCTION, self.include(place)? as i32 - pc as i32 - 1, 0))
                    }
                    Some(place) => self.address_of(place),
                };
                match address {
                    Ok((kind, low, high)) => {
                        self.program.insns[pc] = Insn::new(LOAD_WIDE, insn.dst(), kind, 0, low);
                        self.program.insns[pc + 1].imm = high;
                    }
                    Err(LoadError::Unsupported { what, .. }) if self.maps.len() <= MAX_MAPS => {
                        self.program.poison(pc, what)
                    }
                    Err(other) => return Err(other),
                }
                Ok(())
            }
        }
    }

    pub fn address_of(&mut self, place: Place) -> Result<(usize, i32, i32), LoadError> {
        let object = self.object;
        let section = &object.elf.sections[place.0].name;
        let is_data = section.starts_with('.') && section != ".maps";
        match object.map_places.get(&if is_data { (place.0, 0) } else { place }) {
            Some(Ok(map)) if is_data => Ok((pseudo::MAP_INDEX_VALUE, self.map_index(*map)?, place.1 as i32)),
            Some(Ok(map)) => Ok((pseudo::MAP_INDEX, self.map_index(*map)?, 0)),
            Some(Err(skipped)) => {
                let skipped = &object.skipped_maps[*skipped];
                Err(self.unsupported(format!("map `{}`: {}", skipped.name, skipped.reason)))
            }
            None => Err(self
                .unsupported(format!("data in section `{section}`, which is neither a map nor global data"))),
        }
    }

    fn map_index(&mut self, map: usize) -> Result<i32, LoadError> {
        let index = position_or_push(&mut self.maps, map);
        if index < MAX_MAPS { Ok(index as i32) } else { Err(self.unsupported("more than 64 maps".into())) }
    }

    fn call_extern(&mut self, pc: usize, symbol: &Symbol) -> Result<(), LoadError> {
        self.program.insns[pc] = match symbol.weak && !kernel_has(Kind::Function, &symbol.name) {
            true => Insn::new(CALL, 0, 0, 0, POISON),
            false => Insn::new(
                CALL,
                0,
                pseudo::KFUNC,
                0,
                position_or_push(&mut self.program.kfuncs, kfunc_name(&symbol.name).into()) as i32,
            ),
        };
        if self.program.kfuncs.len() <= 256 {
            Ok(())
        } else {
            Err(self.unsupported("more than 256 kfuncs".into()))
        }
    }

    pub fn address_of_extern(
        &mut self,
        symbol: &Symbol,
        addend: i32,
    ) -> Result<(usize, i32, i32), LoadError> {
        let name = &symbol.name;
        let is_function =
            self.object.btf.as_ref().is_some_and(|btf| btf.find(Kind::Function, name).is_some());
        match self.object.config.get(name) {
            Some(Ok((map, offset))) => {
                Ok((pseudo::MAP_INDEX_VALUE, self.map_index(*map)?, addend.wrapping_add_unsigned(*offset)))
            }
            Some(Err(why)) => Err(self.unsupported(format!("`{name}`, which {why}"))),
            // All that a program can do with a kfunc's address is to ask if there is one.
            None if is_function => Ok((0, kernel_has(Kind::Function, name).into(), 0)),
            None if symbol.weak && !kernel_has(Kind::Variable, name) => Ok((0, 0, 0)),
            None => Err(self.unsupported(format!(
                "the extern `{name}`, which is kernel memory or is defined in another object"
            ))),
        }
    }

    /// Global functions can declare that a plain number points into the kernel.
    fn refuse_kernel_arguments(&self) -> Result<(), LoadError> {
        let is_linked = |id| self.program.functions.iter().any(|function| function.type_id == id);
        let mut tags =
            self.object.btf.iter().flat_map(|btf| btf.types()).filter(|ty| ty.kind() == Kind::DeclarationTag);
        match tags.find(|tag| {
            matches!(tag.name(), "arg:trusted" | "arg:untrusted" | "arg:arena") && is_linked(tag.target().id)
        }) {
            Some(tag) => Err(self.unsupported(format!(
                "function `{}`, which takes a pointer to kernel memory",
                tag.target().name()
            ))),
            None => Ok(()),
        }
    }
}

/// A kfunc's name without the `___flavour` that lets an object declare it several ways.
pub fn kfunc_name(symbol: &str) -> &str {
    symbol.split_once("___").map_or(symbol, |(name, _)| name)
}

fn kernel_has(kind: Kind, name: &str) -> bool {
    Btf::kernel().is_some_and(|btf| btf.find(kind, kfunc_name(name)).is_some())
}
