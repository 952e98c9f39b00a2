//! An ELF object: its programs, maps and global variables.

mod bundle;
mod externs;
mod link;
mod maps;
mod origins;
mod read;
mod sections;
mod symbols;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::btf::{Btf, Ext, Kind, TypeId};
use crate::{AttachType, LoadError, MapSpec};
pub use bundle::Member;
pub use externs::kernel_config;
pub use link::kfunc_name;
pub use origins::{Origins, earlier_names};
use read::{Elf, Place};
pub use symbols::{Meaning, Symbols};

/// The largest object file.
pub const MAX_OBJECT_SIZE: usize = 256 << 20;

/// A variable in `.data`, `.bss` or `.rodata`.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Global {
    pub name: String,
    pub map: usize,
    pub offset: usize,
    pub size: usize,
    pub type_id: TypeId,
}

/// A program or map that the object has and uxdp leaves alone.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Skipped {
    pub name: String,
    pub reason: String,
}

/// A parsed object. Parsing needs neither privileges nor a kernel.
#[derive(Clone, Debug, Default)]
pub struct ObjectFile {
    elf: Elf,
    ext: Ext,
    /// The XDP programs, by name.
    programs: Vec<(String, Place, AttachType)>,
    /// The programs of other types.
    other_programs: Vec<(String, Place)>,
    /// Which map is defined where. An error indexes `skipped_maps`.
    map_places: BTreeMap<Place, Result<usize, usize>>,
    /// Where each `__kconfig` variable lies in its map, or why it has no value.
    config: BTreeMap<String, Result<(usize, u32), String>>,
    /// The maps that it shares with other objects, by `LIBBPF_PIN_BY_NAME`.
    pinned_by_name: BTreeSet<String>,
    /// Its objects, if it is made of several. It then has no ELF of its own.
    bundle: Option<Arc<bundle::Bundle>>,
    /// The object's types.
    pub btf: Option<Arc<Btf>>,
    /// The maps, global data included.
    pub maps: Vec<MapSpec>,
    /// The global variables.
    pub globals: Vec<Global>,
    /// Programs that are not XDP.
    pub skipped_programs: Vec<Skipped>,
    /// Maps that uxdp cannot provide. They matter only to a program that uses them.
    pub skipped_maps: Vec<Skipped>,
}

impl ObjectFile {
    /// A file's bytes, up to one more than an object may have.
    pub fn read(path: &std::path::Path) -> crate::Result<Vec<u8>> {
        use std::io::Read;
        let mut bytes = Vec::new();
        let read = std::fs::File::open(path)
            .and_then(|file| file.take(MAX_OBJECT_SIZE as u64 + 1).read_to_end(&mut bytes));
        read.map(|_| bytes).map_err(crate::Error::system(format_args!("read {}", path.display())))
    }

    /// The position of the map with this name. Global data goes by its section, such as `.bss`.
    pub fn map_index(&self, name: &str) -> crate::Result<usize> {
        let index = self.maps.iter().position(|spec| spec.name == name);
        index.ok_or_else(|| match self.skipped_maps.iter().find(|skipped| skipped.name == name) {
            Some(map) => {
                crate::Error::Unsupported(crate::Plain(format!("map `{name}`: {}", map.reason)).to_string())
            }
            None => crate::Error::not_found("map", name, self.maps.iter().map(|spec| &spec.name)),
        })
    }

    /// Parses the bytes of an object, or of a bundle.
    pub fn parse(bytes: &[u8]) -> Result<Self, LoadError> {
        Self::unpack(bytes).unwrap_or_else(|| Self::parse_elf(bytes))
    }

    fn parse_elf(bytes: &[u8]) -> Result<Self, LoadError> {
        let elf = Elf::parse(bytes)?;
        let btf = elf
            .section(".BTF")
            .map(|section| Btf::parse(&section.data))
            .transpose()?
            .map(|btf| complete(btf, &elf));
        let ext = btf
            .as_ref()
            .zip(elf.section(".BTF.ext"))
            .map(|(btf, section)| Ext::parse(&section.data, btf))
            .transpose()?;
        let mut object =
            Self { elf, ext: ext.unwrap_or_default(), btf: btf.map(Arc::new), ..Self::default() };
        object.find_programs();
        object.find_maps()?;
        object.find_config();
        Ok(object)
    }

    /// The names of the XDP programs, in the object's order.
    pub fn programs(&self) -> impl Iterator<Item = &str> {
        self.programs.iter().map(|(name, ..)| name.as_str())
    }

    /// Where and on what an XDP program expects to run.
    pub fn attach_type(&self, program: &str) -> Option<AttachType> {
        self.programs.iter().find(|(name, ..)| name == program).map(|(.., attach_type)| *attach_type)
    }

    /// Sets a global variable's initial bytes, of which there must be as many as it has.
    pub fn set_global(&mut self, global: &Global, bytes: &[u8]) {
        let spec = &mut self.maps[global.map];
        let mut data = spec.data.as_deref().unwrap_or_default().to_vec();
        data.resize(data.len().max(global.offset + global.size), 0);
        data[global.offset..][..global.size].copy_from_slice(bytes);
        spec.data = Some(data.into());
    }
}

/// Fills in what the compiler left to the loader.
fn complete(mut btf: Btf, elf: &Elf) -> Btf {
    // A name that a section has twice is from a linker, which has placed those variables already.
    let mut offsets = BTreeMap::new();
    for (name, (section, offset)) in
        elf.symbols.iter().filter_map(|symbol| Some((&*symbol.name, symbol.place?)))
    {
        offsets.entry((section, name)).and_modify(|known| *known = None).or_insert(Some(offset as u32));
    }
    let indices: BTreeMap<_, _> =
        elf.sections.iter().enumerate().map(|(index, section)| (section.name.as_str(), index)).collect();
    let sections: Vec<_> = btf
        .types()
        .filter(|ty| ty.kind() == Kind::Section)
        .filter_map(|ty| Some((ty.id, *indices.get(ty.name())?)))
        .collect();
    for (id, index) in sections {
        btf.place_section(id, elf.sections[index].size as u32, |name| *offsets.get(&(index, name))?);
    }
    // Rust's intrinsics are global in name only, and would not verify on their own.
    let hidden: std::collections::HashSet<_> =
        elf.symbols.iter().filter(|symbol| symbol.hidden).map(|symbol| symbol.name.as_str()).collect();
    let is_private =
        |name| hidden.contains(name) || matches!(name, "memcpy" | "memmove" | "memset" | "memcmp");
    let private: Vec<_> = btf
        .types()
        .filter(|ty| ty.kind() == Kind::Function && is_private(ty.name()))
        .map(|ty| ty.id)
        .collect();
    private.into_iter().for_each(|id| btf.make_static(id));
    btf
}
