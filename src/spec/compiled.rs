//! Compiled files: native code, with the object that it came from. `docs/compiling.md` has the format.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;

use bytemuck::Pod;
use serde::{Deserialize, Serialize};
use uxdp_core::btf::Btf;
use uxdp_core::{MapSpec, Plain, Relocated, chain};
use uxdp_maps::{Map, MapDef, MapKind};

use uxdp_vm::{CodeSource, Executable, Form, Outline, Probed, Specialised, arch};

use crate::{CompiledFrom, Error, Object, Optimisation, Result};

const MAGIC: [u8; 8] = *b"uxdp-aot";
const VERSION: u32 = 1;
/// The magic, the version, and the checksum of all that follows.
const HEADER: usize = 16;
/// What new code assumes of the uxdp that runs it. Older code assumes less.
const ASSUMED: [u32; 2] = [uxdp_maps::layout::VERSION, uxdp_vm::native::INTERFACE_VERSION];

/// A part's place in the file's list of them.
type Part = usize;

#[derive(Serialize, Deserialize)]
struct Manifest {
    cpu_level: u8,
    layout_version: u32,
    interface_version: u32,
    object: Part,
    maps: Vec<MapRecord>,
    programs: Vec<ProgramRecord>,
    /// The variables and maps that were set, which a replacement treats differently from the rest.
    #[serde(default)]
    assigned: BTreeSet<String>,
    #[serde(default)]
    resized: BTreeSet<String>,
}

/// What may have been changed since the object was parsed, or may differ between machines.
#[derive(Serialize, Deserialize)]
struct MapRecord {
    name: String,
    max_entries: u32,
    data: Option<Part>,
}

/// A program after relocation, and its code.
#[derive(Serialize, Deserialize)]
struct ProgramRecord {
    name: String,
    license: String,
    maps: Vec<String>,
    kfuncs: Vec<String>,
    #[serde(default)]
    poisoned: BTreeMap<usize, String>,
    instructions: Part,
    functions: Part,
    lines: Part,
    burst: Part,
    callee: Part,
    #[serde(default)]
    hot_path: Option<HotRecord>,
    /// Its own BTF, if linking has added to the object's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    types: Option<Part>,
}

#[derive(Serialize, Deserialize)]
struct HotRecord {
    outline: Outline,
    side_exits: Vec<String>,
    code: Part,
}

#[derive(Clone)]
pub(crate) struct StoredCode {
    burst: Arc<[u8]>,
    /// Empty if the object has no program array.
    callee: Arc<[u8]>,
    hot_path: Option<Specialised>,
    layout_version: u32,
}

impl StoredCode {
    /// Makes the maps fit for this code. In layout 1 a trie had only its widest root.
    pub fn prepare(&self, maps: &[Map]) -> Result<()> {
        let widened = maps.iter().filter(|_| self.layout_version == 1).try_for_each(Map::keep_widest_roots);
        widened.map_err(Error::system("prepare a trie for the compiled file"))
    }
}

impl CodeSource for StoredCode {
    fn origin(&self) -> CompiledFrom {
        CompiledFrom::File
    }

    fn make(&self, form: Form, _: Option<&str>) -> Result<Vec<u8>> {
        match form {
            Form::Burst | Form::Quick => Ok(self.burst.to_vec()),
            Form::Callee => Ok(self.callee.to_vec()),
            Form::Text(_) => {
                Err(Error::invalid("a compiled file has only machine code; give its object instead"))
            }
        }
    }

    fn instrument(&self, _: Form, _: usize) -> Result<Probed> {
        Err(Error::invalid("a compiled file cannot be instrumented; run its object instead"))
    }

    fn stored_hot_path(&self) -> Option<Specialised> {
        self.hot_path.clone()
    }
}

/// The programs of a compiled file, each with its maps as they were compiled in.
pub(crate) struct Stored {
    programs: Vec<(Relocated, StoredCode)>,
    is_known: bool,
}

impl std::fmt::Debug for Stored {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Stored").field("is_known", &self.is_known).finish_non_exhaustive()
    }
}

pub(crate) fn is_compiled(bytes: &[u8]) -> bool {
    bytes.starts_with(&MAGIC)
}

fn shapes(spec: &MapSpec) -> (MapDef, Option<MapDef>, Option<&[u8]>) {
    (spec.def().essence(), spec.inner.map(|inner| inner.def), spec.constant())
}

impl Stored {
    fn find(&self, name: &str) -> Option<&(Relocated, StoredCode)> {
        self.programs.iter().find(|(program, _)| program.name == name)
    }

    /// A program as it was linked for the kernel that verified it, with the object's maps as they are now.
    pub fn program(&self, object: &Object, name: &str) -> Option<Relocated> {
        let (stored, _) = self.find(name)?;
        let present = |old: &MapSpec| object.file.maps.iter().find(|spec| spec.name == old.name).cloned();
        Some(Relocated { maps: stored.maps.iter().map(present).collect::<Option<_>>()?, ..stored.clone() })
    }

    /// The code for a program, unless that must be compiled again.
    pub fn code_for(&self, object: &Object, program: &Relocated) -> Result<Option<StoredCode>> {
        let Some((stored, code)) = self.find(&program.name) else { return Ok(None) };
        let changed = stored.maps.iter().zip(&program.maps).find(|(old, new)| shapes(old) != shapes(new));
        let why = match changed {
            _ if !self.is_known => "the file is from a newer uxdp".into(),
            Some((spec, _)) if spec.frozen => format!("a constant in `{}` was changed", Plain(&spec.name)),
            Some((spec, _)) => format!("the capacity of `{}` was changed", Plain(&spec.name)),
            None => {
                let is_as_stored =
                    stored.insns == program.insns && object.optimisation == Optimisation::default();
                return Ok((is_as_stored && object.target_cpu.is_none()).then(|| code.clone()));
            }
        };
        let name = Plain(&program.name);
        if !cfg!(feature = "jit") {
            return Err(Error::Unsupported(format!(
                "program `{name}` must be compiled again, because {why}, and this build has no JIT; run `uxdp compile`, or use the checked engine"
            )));
        }
        if object.controls.is_none() {
            log::warn!("program `{name}` is verified and compiled again, because {why}");
        }
        Ok(None)
    }
}

/// The manifest, and the parts that it refers to.
fn unpack(bytes: &[u8]) -> Result<(Manifest, Vec<&[u8]>)> {
    let damaged = || {
        Error::Damaged("the compiled file is truncated or altered; make it again with `uxdp compile`".into())
    };
    if !is_compiled(bytes) {
        return Err(Error::Damaged("not a file from `uxdp compile`".into()));
    }
    let (header, mut rest) = bytes.split_at_checked(HEADER).ok_or_else(damaged)?;
    match bytemuck::pod_read_unaligned::<[u32; 4]>(header) {
        [.., VERSION, checksum] if checksum == crc32fast::hash(rest) => {}
        [.., VERSION, _] => return Err(damaged()),
        [.., version, _] => {
            return Err(Error::Damaged(format!(
                "the compiled file is altered, or has format version {version} while this uxdp knows versions up to {VERSION}"
            )));
        }
    }
    let mut parts = Vec::new();
    while let Some((len, after)) = rest.split_first_chunk() {
        let part;
        (part, rest) = after.split_at_checked(u64::from_le_bytes(*len) as usize).ok_or_else(damaged)?;
        parts.push(part);
    }
    let manifest = parts.last().and_then(|json| serde_json::from_slice(json).ok());
    Ok((manifest.ok_or_else(damaged)?, parts))
}

fn items<T: Pod>(bytes: &[u8]) -> Vec<T> {
    bytes.chunks_exact(size_of::<T>()).map(bytemuck::pod_read_unaligned).collect()
}

impl Manifest {
    /// Gives the object its maps as they were, and returns its programs.
    fn restore(self, object: &mut Object, parts: &[&[u8]]) -> Option<Stored> {
        (object.assigned, object.resized) = (self.assigned, self.resized);
        let (file, part) = (&mut object.file, |index: Part| parts.get(index).copied());
        for record in self.maps {
            let spec = file.maps.iter_mut().find(|spec| spec.name == record.name)?;
            spec.shape.def.max_entries = record.max_entries;
            spec.data = record.data.map_or(Some(None), |data| Some(Some(part(data)?.into())))?;
        }
        let program = |record: ProgramRecord| {
            let map = |name: &String| file.maps.iter().find(|spec| spec.name == *name).cloned();
            let hot_path = match record.hot_path {
                Some(HotRecord { outline, side_exits, code }) => {
                    Some(Specialised { outline, side_exits, object: part(code)?.into() })
                }
                None => None,
            };
            let program = Relocated {
                attach_type: file.attach_type(&record.name)?,
                maps: record.maps.iter().map(map).collect::<Option<_>>()?,
                insns: items(part(record.instructions)?),
                functions: items(part(record.functions)?),
                lines: items(part(record.lines)?),
                btf: match record.types {
                    Some(types) => Some(Btf::parse(part(types)?).ok()?.into()),
                    None => file.btf.clone(),
                },
                name: record.name,
                license: record.license,
                kfuncs: record.kfuncs,
                omits_attach_type: false,
                poisoned: record.poisoned,
            };
            Some((
                program,
                StoredCode {
                    burst: part(record.burst)?.into(),
                    callee: part(record.callee)?.into(),
                    hot_path,
                    layout_version: self.layout_version,
                },
            ))
        };
        let programs = self.programs.into_iter().map(program).collect::<Option<_>>()?;
        let mut versions = [self.layout_version, self.interface_version].into_iter().zip(ASSUMED);
        Some(Stored { programs, is_known: versions.all(|(stored, own)| (1..=own).contains(&stored)) })
    }
}

impl Object {
    /// The file for this object's programs.
    pub(crate) fn pack(&self, mut executables: Vec<Arc<Executable>>, cpu_level: u8) -> Result<Vec<u8>> {
        let (cpu, mut programs, mut body, mut count) =
            (arch::cpu_name(cpu_level)?, Vec::new(), Vec::new(), 0);
        let mut add = |bytes: &[u8]| {
            body.extend((bytes.len() as u64).to_le_bytes().iter().chain(bytes));
            count += 1;
            count - 1
        };
        let has_tail_calls = self.file.maps.iter().any(|spec| spec.def().kind == MapKind::ProgArray);
        executables.sort_by(|one, other| one.program().name.cmp(&other.program().name));
        for executable in executables {
            let (source, make) = (executable.program(), |form| executable.source()?.make(form, Some(&cpu)));
            let is_chain = source.name == chain::NAME && !self.file.chain().is_empty();
            programs.push(ProgramRecord {
                name: source.name.clone(),
                license: source.license.clone(),
                maps: source.maps.iter().map(|spec| spec.name.clone()).collect(),
                kfuncs: source.kfuncs.clone(),
                poisoned: source.poisoned.clone(),
                instructions: add(bytemuck::cast_slice(&source.insns)),
                functions: add(bytemuck::cast_slice(&source.functions)),
                lines: add(bytemuck::cast_slice(&source.lines)),
                types: source.btf.as_ref().filter(|_| is_chain).map(|btf| add(&btf.to_bytes())),
                burst: add(&make(Form::Burst)?),
                callee: add(&if has_tail_calls { make(Form::Callee)? } else { Vec::new() }),
                hot_path: executable.trained(Form::Burst, Some(&cpu))?.map(
                    |Specialised { outline, side_exits, object }| HotRecord {
                        outline,
                        side_exits,
                        code: add(&object),
                    },
                ),
            });
        }
        let map = |spec: &MapSpec| MapRecord {
            name: spec.name.clone(),
            max_entries: spec.def().max_entries,
            data: spec.data.as_deref().map(&mut add),
        };
        let (maps, [layout_version, interface_version]) = (self.file.maps.iter().map(map).collect(), ASSUMED);
        let manifest = Manifest {
            cpu_level,
            layout_version,
            interface_version,
            object: add(&self.bytes),
            maps,
            programs,
            assigned: self.assigned.clone(),
            resized: self.resized.clone(),
        };
        add(&serde_json::to_vec(&manifest).map_err(Error::invalid)?);
        Ok([&MAGIC[..], &VERSION.to_le_bytes(), &crc32fast::hash(&body).to_le_bytes(), &body].concat())
    }

    /// Opens the bytes that [`Self::compile`] made. Loading the result needs neither LLVM nor the
    /// kernel, unless a constant or a capacity is changed, or the file is of a newer uxdp.
    ///
    /// # Safety
    /// The file has native code, which runs unverified. Its checksum finds damage, not forgery, so
    /// it must come from someone whose programs you would run.
    pub unsafe fn from_compiled(bytes: &[u8]) -> Result<Self> {
        let (manifest, parts) = unpack(bytes)?;
        arch::check_cpu_level(manifest.cpu_level).map_err(|why| {
            Error::Unsupported(format!(
                "the compiled file cannot run here: {why}; compile it with a lower --cpu"
            ))
        })?;
        let mut object = Self::from_bytes(parts.get(manifest.object).copied().unwrap_or_default())?;
        let stored = manifest.restore(&mut object, &parts);
        let stored = stored
            .ok_or_else(|| Error::Damaged("the compiled file does not match the object in it".into()))?;
        Ok(Self { stored: Some(Arc::new(stored)), engine: crate::Engine::Jit, ..object })
    }

    /// Like [`Self::from_compiled`], from a file.
    ///
    /// # Safety
    /// As for [`Self::from_compiled`].
    pub unsafe fn open_compiled(path: impl AsRef<Path>) -> Result<Self> {
        // SAFETY: the caller vouches for the file, and so for the bytes read from it.
        Ok(unsafe { Self::from_compiled(&uxdp_core::ObjectFile::read(path.as_ref())?) }?
            .labelled(path.as_ref()))
    }
}
