//! An object that is parsed and can still be configured.

mod chain;
pub(crate) mod compiled;
mod settings;
mod variation;

pub use chain::Chain;
pub(crate) use variation::Controls;
pub use variation::Variation;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use uxdp_core::{Global, ObjectFile};

use crate::{Error, HotPath, Optimisation, Pod, Result};

/// What runs the programs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Engine {
    /// Native code from LLVM, for programs that the kernel has verified. It needs the `jit` feature.
    Jit,
    /// An interpreter that checks every access and has an instruction budget. It needs no kernel
    /// and no privileges. A fault aborts the packet; see [`Runner::take_fault`](crate::Runner::take_fault).
    Checked,
    /// The kernel itself, which also holds the maps. Such a program has no [`Runner`](crate::Runner). On an `AfXdp`
    /// device it feeds [`on_xsk`](crate::Attachment::on_xsk) and [sockets](crate::Attachment::start_sockets),
    /// and its other traffic never leaves the kernel.
    Kernel,
}

/// What the JIT compiles.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum CompileFrom {
    /// The instructions that the kernel verified.
    #[default]
    Bytecode,
    /// The LLVM IR that the object carries. If that cannot be used, loading fails with the reason.
    Ir,
    /// The IR if it can be used. Otherwise the bytecode, with the reason in the log.
    Auto,
}

/// A parsed BPF object. Parsing needs neither privileges nor LLVM.
#[derive(Clone, Debug)]
pub struct Object {
    pub(crate) file: ObjectFile,
    /// What tells its names from those of other objects in a [`Chain`].
    pub(crate) label: String,
    pub(crate) engine: Engine,
    pub(crate) has_chosen_engine: bool,
    pub(crate) optimisation: Optimisation,
    pub(crate) hot_path: HotPath,
    pub(crate) target_cpu: Option<String>,
    pub(crate) compile_from: CompileFrom,
    /// What its IR compiles to, or why nothing.
    #[cfg(feature = "jit")]
    pub(crate) regenerated: Arc<std::sync::OnceLock<Result<ObjectFile, String>>>,
    /// Its native code, if it is from a compiled file.
    pub(crate) stored: Option<Arc<compiled::Stored>>,
    /// The programs to prepare at once, if not all.
    pub(crate) selected: Option<Vec<String>>,
    pub(crate) controls: Option<Controls>,
    /// The file, for other processes that need its types.
    pub(crate) bytes: Arc<[u8]>,
    /// The names of the variables that were set, and of the maps that were resized or are to start empty.
    pub(crate) assigned: BTreeSet<String>,
    pub(crate) resized: BTreeSet<String>,
    pub(crate) reset: BTreeSet<String>,
    pub(crate) pin_folder: Option<PathBuf>,
    /// Where to look for its maps, if the kernel is to be the fallback.
    #[cfg(feature = "af-xdp")]
    pub(crate) kept: Option<uxdp_mirror::Wishes>,
    /// The instance that its workers are to take over from.
    pub(crate) upgrades: Option<String>,
}

impl Object {
    /// Reads and parses an ELF file of at most 256 MiB.
    ///
    /// # Errors
    /// If the file cannot be read, and as [`Self::from_bytes`].
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Ok(Self::from_bytes(&ObjectFile::read(path.as_ref())?)?.labelled(path.as_ref()))
    }

    /// Parses an ELF file's bytes.
    ///
    /// # Errors
    /// [`Error::Damaged`] if they are not a BPF object.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        if compiled::is_compiled(bytes) {
            return Err(Error::invalid(
                "it is a compiled file, whose native code no verifier can check; if you trust its maker, add --trust (`Object::open_compiled` in the library)",
            ));
        }
        let engine = if cfg!(feature = "jit") { Engine::Jit } else { Engine::Checked };
        let file = ObjectFile::parse(bytes)?;
        let label = file.programs().next().unwrap_or_default().into();
        Ok(Self {
            file,
            label,
            engine,
            has_chosen_engine: false,
            optimisation: Optimisation::default(),
            hot_path: HotPath::default(),
            target_cpu: None,
            compile_from: CompileFrom::default(),
            #[cfg(feature = "jit")]
            regenerated: Arc::default(),
            stored: None,
            selected: None,
            controls: None,
            bytes: bytes.into(),
            assigned: BTreeSet::new(),
            resized: BTreeSet::new(),
            reset: BTreeSet::new(),
            pin_folder: None,
            #[cfg(feature = "af-xdp")]
            kept: None,
            upgrades: None,
        })
    }

    /// Whether it carries the LLVM IR that it was built from.
    pub fn has_ir(&self) -> bool {
        self.file.embedded_ir().is_some()
    }

    /// The names of the XDP programs.
    pub fn programs(&self) -> impl Iterator<Item = &str> {
        self.file.programs()
    }

    /// The names of those that are for an interface, rather than for a `DEVMAP` or `CPUMAP` entry.
    pub fn interface_programs(&self) -> impl Iterator<Item = &str> {
        self.programs().filter(|name| {
            self.file
                .attach_type(name)
                .is_some_and(|attach_type| attach_type.hook == uxdp_core::Hook::Interface)
        })
    }

    /// Whether the program with this name takes multi-buffer frames.
    pub fn takes_fragments(&self, program: &str) -> bool {
        self.file.attach_type(program).is_some_and(|attach_type| attach_type.fragments)
    }

    /// The programs and maps that uxdp leaves alone, each with the reason.
    pub fn skipped(&self) -> impl Iterator<Item = (&str, &str)> {
        self.file
            .skipped_programs
            .iter()
            .chain(&self.file.skipped_maps)
            .map(|skipped| (skipped.name.as_str(), skipped.reason.as_str()))
    }

    pub(crate) fn global(&self, name: &str) -> Result<Global> {
        let globals = &self.file.globals;
        let known = globals.iter().map(|global| &global.name).filter(|name| !name.contains('.'));
        globals
            .iter()
            .find(|global| global.name == name)
            .cloned()
            .ok_or_else(|| Error::not_found("global variable", name, known))
    }

    /// Sets a global variable's initial value, constants included.
    ///
    /// # Errors
    /// If there is no such variable, or `T` has another size.
    pub fn set_global<T: Pod>(&mut self, name: &str, value: T) -> Result<&mut Self> {
        let global = self.global(name)?;
        check_size(&format!("`{name}`"), global.size, size_of::<T>())?;
        Ok(self.assign(global, bytemuck::bytes_of(&value)))
    }

    pub(crate) fn assign(&mut self, global: Global, bytes: &[u8]) -> &mut Self {
        self.file.set_global(&global, bytes);
        self.assigned.insert(global.name);
        self
    }

    /// A variable's initial value.
    pub(crate) fn initial(&self, global: &Global) -> Vec<u8> {
        let data = self.file.maps[global.map].data.as_deref().unwrap_or_default();
        data.iter().copied().chain(std::iter::repeat(0)).skip(global.offset).take(global.size).collect()
    }

    /// The names, offsets and sizes of the variables in a map.
    pub(crate) fn variables(&self, map: usize) -> BTreeSet<(&str, usize, usize)> {
        let own = self.file.globals.iter().filter(|global| global.map == map);
        own.map(|global| (global.name.as_str(), global.offset, global.size)).collect()
    }

    /// Like [`Self::set_global`], from a number, an address, an enum's name or JSON, read by the
    /// variable's BTF type.
    ///
    /// # Errors
    /// If there is no such variable, or the text does not suit its type.
    pub fn set_global_from_text(&mut self, name: &str, text: &str) -> Result<&mut Self> {
        let global = self.global(name)?;
        let (mut bytes, ty) =
            (vec![0; global.size], self.file.btf.as_ref().map(|btf| btf.get(global.type_id)));
        uxdp_control::state::encode_text(text, ty.filter(|_| global.type_id != 0), &mut bytes)
            .map_err(|why| Error::invalid(format!("global `{name}`: {why}")))?;
        Ok(self.assign(global, &bytes))
    }

    /// Sets a map's capacity.
    ///
    /// # Errors
    /// If there is no such map. A capacity that the map cannot have may be noticed only by [`Self::load`].
    pub fn set_max_entries(&mut self, map: &str, max_entries: u32) -> Result<&mut Self> {
        let resizable = |spec: &uxdp_core::MapSpec| spec.data.is_none();
        let Some(index) = self.file.maps.iter().position(|spec| spec.name == map && resizable(spec)) else {
            return Err(Error::not_found(
                "map",
                map,
                self.file.maps.iter().filter(|spec| resizable(spec)).map(|spec| &spec.name),
            ));
        };
        self.file.maps[index].shape.def.max_entries = max_entries;
        self.resized.insert(map.into());
        Ok(self)
    }

    /// Keeps the maps in files in `folder`, which is made if need be, and takes up those that are
    /// there. A file with another shape, or a damaged one, fails the load and is left as it is.
    pub fn pin(&mut self, folder: impl Into<PathBuf>) -> &mut Self {
        self.pin_folder = Some(folder.into());
        self
    }

    /// Has its workers take over the interfaces, maps and counts of the running [instance](crate::Workers::listen) of
    /// this name, which then stops. Maps must match as for a [replacement](crate::Workers::replace).
    ///
    /// If the kernel is the fallback of both, it runs the program in between. Otherwise traffic is dropped meanwhile.
    pub fn upgrade(&mut self, instance: impl Into<String>) -> &mut Self {
        self.upgrades = Some(instance.into());
        self
    }

    /// Has a map start afresh, whatever its [pinned](Self::pin) file or the object that this one
    /// [replaces](crate::Workers::replace) holds.
    ///
    /// # Errors
    /// If there is no such map.
    pub fn reset_map(&mut self, map: &str) -> Result<&mut Self> {
        let names = || self.file.maps.iter().map(|spec| &spec.name);
        names().find(|name| *name == map).ok_or_else(|| Error::not_found("map", map, names()))?;
        self.reset.insert(map.into());
        Ok(self)
    }

    /// Chooses the engine. The default is [`Engine::Jit`], if it is built in.
    pub fn set_engine(&mut self, engine: Engine) -> &mut Self {
        (self.engine, self.has_chosen_engine) = (engine, true);
        self
    }

    /// Warns, once in a process, that an interpreter runs the programs although nobody has chosen that.
    pub(crate) fn announce_engine(&self) {
        static ONCE: std::sync::Once = std::sync::Once::new();
        if self.engine == Engine::Checked && !self.has_chosen_engine {
            ONCE.call_once(|| {
                log::warn!(
                    "this build has no JIT, so programs are interpreted, which is far slower; enable the `jit` feature, run a compiled file, or choose the checked engine"
                )
            });
        }
    }

    /// Holds the JIT back, to measure what each level is worth.
    pub fn set_optimisation(&mut self, optimisation: Optimisation) -> &mut Self {
        self.optimisation = optimisation;
        self
    }

    /// Chooses whether the code is specialised on the paths that its traffic takes. The default is [`HotPath::Auto`].
    pub fn set_hot_path(&mut self, hot_path: HotPath) -> &mut Self {
        self.hot_path = hot_path;
        self
    }

    /// Has the JIT use only the instructions of x86-64 level 1 to 4, not all of this processor's.
    /// Level 3 adds AVX2, and level 4 AVX-512.
    ///
    /// # Errors
    /// If there is no such level, or this processor lacks it.
    pub fn set_cpu_level(&mut self, level: u8) -> Result<&mut Self> {
        uxdp_vm::arch::check_cpu_level(level)?;
        self.target_cpu = Some(uxdp_vm::arch::cpu_name(level)?);
        Ok(self)
    }

    /// Chooses what the JIT compiles. IR is used only if it compiles to the very instructions that
    /// the kernel verified, and behaves like them on generated frames.
    ///
    /// # Safety
    /// Unless `from` is [`CompileFrom::Bytecode`], the program's source must have no undefined
    /// behaviour, such as an index beyond an array on its stack. The verifier can accept
    /// instructions from such a source, and native code from it may do anything.
    pub unsafe fn compile_from(&mut self, from: CompileFrom) -> &mut Self {
        self.compile_from = from;
        self
    }

    /// Has [`Self::load`] prepare only these programs. The others are prepared when first asked
    /// for, so one that cannot run does not stop the rest.
    pub fn select(&mut self, programs: impl IntoIterator<Item = impl Into<String>>) -> &mut Self {
        self.selected = Some(programs.into_iter().map(Into::into).collect());
        self
    }
}

pub(crate) fn check_size(what: &str, declared: usize, given: usize) -> Result<()> {
    if declared == given {
        Ok(())
    } else {
        Err(Error::invalid(format!("{what} has {declared} bytes, but the Rust type has {given}")))
    }
}
