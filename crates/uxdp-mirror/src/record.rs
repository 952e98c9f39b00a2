//! What a later process must know of a program that uxdp has put in the kernel.
//!
//! The kernel returns only rewritten instructions, so the originals are kept in a map that is bound to the program, and
//! lives exactly as long. Its one value has flags, a format version, and then JSON.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use serde::{Deserialize, Serialize};
use uxdp_control::state::hex;
use uxdp_core::btf::Btf;
use uxdp_core::kernel::SharedArray;
use uxdp_core::{AttachType, Hook, MapSpec, Relocated};
use uxdp_io::OnExit;
use uxdp_maps::{MapDef, MapKind};

use crate::kernel;

const NAME: &str = "uxdp_record";
/// Where its flags are. With any of them, a combined program's prologue does nothing.
pub const FLAGS: usize = 0;
/// The program is in a program array, or has been.
const IS_CALLEE: u32 = 1;
/// The program has moved to the kernel, for good.
pub const IS_IN_KERNEL: u32 = 2;
const VERSION_AT: usize = 4;
const JSON: usize = 8;
const VERSION: u32 = 1;
const HOOKS: [Hook; 3] = [Hook::Interface, Hook::DevMap, Hook::CpuMap];

/// One of an object's maps in the kernel.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct KeptMap {
    pub name: String,
    pub id: u32,
    /// The name, offset and size of each of its global variables.
    pub variables: Vec<(String, usize, usize)>,
}

/// Who has loaded a program, and how frames get from it to that process.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Owner {
    /// The socket of the instance of `uxdp exec`, and its options.
    pub instance: Option<(String, serde_json::Value)>,
    pub on_exit: OnExit,
    /// The ids of its dispatch table's maps, if it is for an interface.
    pub table: Option<[u32; 3]>,
    /// The id of the switch, if the kernel is the fallback.
    pub switch: Option<u32>,
    /// All maps of the object that `uxdp run` has loaded.
    pub object: Vec<KeptMap>,
    /// Which object each of those, and each variable, is from.
    #[serde(default)]
    pub origins: uxdp_core::Origins,
    /// The program that `uxdp run` has adopted, and is to give back.
    pub original: Option<u32>,
}

/// A [`Relocated`], with its bytes in hex and the ids of its maps.
#[derive(Serialize, Deserialize)]
struct Saved {
    name: String,
    license: String,
    hook: usize,
    fragments: bool,
    #[serde(default)]
    omits_attach_type: bool,
    kfuncs: Vec<String>,
    maps: Vec<u32>,
    /// For each map of maps, the shape of its inner maps, which the kernel does not tell while it has none.
    #[serde(default)]
    templates: BTreeMap<usize, [u32; 8]>,
    insns: String,
    functions: String,
    lines: String,
    btf: Option<String>,
    owner: Owner,
}

pub struct Record {
    array: SharedArray,
    saved: Saved,
}

impl AsFd for Record {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.array.as_fd()
    }
}

fn unhex<T: bytemuck::Pod>(text: &str) -> io::Result<Vec<T>> {
    Ok(bytemuck::pod_collect_to_vec(&hex_simd::decode_to_vec(text).map_err(io::Error::other)?))
}

fn to_words(def: MapDef) -> [u32; 8] {
    let MapDef { kind, key_size, value_size, max_entries, flags, extra, lock_offset, timer_offset } = def;
    [kind as u32, key_size, value_size, max_entries, flags, extra, lock_offset, timer_offset]
}

fn from_words(words: &[u32; 8]) -> Option<MapDef> {
    let [kind, key_size, value_size, max_entries, flags, extra, lock_offset, timer_offset] = *words;
    let kind = MapKind::from_number(kind)?;
    Some(MapDef { kind, key_size, value_size, max_entries, flags, extra, lock_offset, timer_offset })
}

impl Record {
    /// A record for a program that uses the maps with these ids. It is not yet bound to anything.
    pub fn new(program: &Relocated, maps: Vec<u32>, owner: Owner) -> io::Result<Self> {
        let template = |(index, spec): (usize, &MapSpec)| Some((index, to_words(spec.inner?.def)));
        let saved = Saved {
            templates: program.maps.iter().enumerate().filter_map(template).collect(),
            name: program.name.clone(),
            license: program.license.clone(),
            hook: HOOKS.iter().position(|hook| *hook == program.attach_type.hook).unwrap_or(0),
            fragments: program.attach_type.fragments,
            omits_attach_type: program.omits_attach_type,
            kfuncs: program.kfuncs.clone(),
            maps,
            insns: hex(bytemuck::cast_slice(&program.insns)),
            functions: hex(bytemuck::cast_slice(&program.functions)),
            lines: hex(bytemuck::cast_slice(&program.lines)),
            btf: program.btf.as_ref().map(|btf| hex(&btf.to_bytes())),
            owner,
        };
        let json = serde_json::to_vec(&saved)?;
        let mut array = SharedArray::new(NAME, JSON + json.len())?;
        array.word(VERSION_AT).store(VERSION, SeqCst);
        array.bytes(JSON).copy_from_slice(&json);
        Ok(Self { array, saved })
    }

    fn among(maps: &[u32]) -> io::Result<Option<SharedArray>> {
        maps.iter().copied().rfind(|id| kernel::map_name(*id) == NAME).map(SharedArray::by_id).transpose()
    }

    /// Whether the program that has these maps has moved to the kernel, if it has a record.
    pub fn says_in_kernel(maps: &[u32]) -> Option<bool> {
        Some(Self::among(maps).ok()??.word(FLAGS).load(SeqCst) & IS_IN_KERNEL != 0)
    }

    /// The record of the program with this id, if it has one.
    pub fn of(program: u32) -> io::Result<Option<Self>> {
        let (_, maps) = kernel::program_maps(program)?;
        let Some(mut array) = Self::among(&maps)? else { return Ok(None) };
        if array.size() < JSON || array.word(VERSION_AT).load(SeqCst) != VERSION {
            return Err(io::Error::other(format!(
                "program {program} was loaded by a later uxdp; use that one"
            )));
        }
        Ok(Some(Self { saved: serde_json::from_slice(array.bytes(JSON))?, array }))
    }

    pub fn name(&self) -> &str {
        &self.saved.name
    }

    pub fn owner(&self) -> &Owner {
        &self.saved.owner
    }

    /// The ids of the program's maps, in its order.
    pub fn maps(&self) -> &[u32] {
        &self.saved.maps
    }

    /// The program, with maps that are yet to be filled in. Anyone with root can change a record, so it must be verified again.
    pub fn program(&self) -> io::Result<Relocated> {
        let saved = &self.saved;
        let btf =
            saved.btf.as_ref().map(|text| Btf::parse(&unhex(text)?).map(Arc::new).map_err(io::Error::other));
        let hook = *HOOKS.get(saved.hook).ok_or(io::ErrorKind::InvalidData)?;
        let placeholder = |index| MapSpec {
            inner: saved.templates.get(&index).and_then(from_words).map(Into::into),
            ..MapSpec::new("", MapDef::new(MapKind::Array, 4, 4, 1))
        };
        Ok(Relocated {
            name: saved.name.clone(),
            license: saved.license.clone(),
            attach_type: AttachType { hook, fragments: saved.fragments },
            omits_attach_type: saved.omits_attach_type,
            insns: unhex(&saved.insns)?,
            maps: (0..saved.maps.len()).map(placeholder).collect(),
            kfuncs: saved.kfuncs.clone(),
            btf: btf.transpose()?,
            functions: unhex(&saved.functions)?,
            lines: unhex(&saved.lines)?,
            poisoned: Default::default(),
        })
    }

    pub fn is_callee(&self) -> bool {
        self.array.word(FLAGS).load(SeqCst) & IS_CALLEE != 0
    }

    pub fn mark_as_callee(&self) {
        self.array.word(FLAGS).fetch_or(IS_CALLEE, SeqCst);
    }

    pub fn is_in_kernel(&self) -> bool {
        self.array.word(FLAGS).load(SeqCst) & IS_IN_KERNEL != 0
    }

    /// From now on the kernel runs the program's own instructions.
    pub fn move_to_kernel(&self) {
        self.array.word(FLAGS).fetch_or(IS_IN_KERNEL, SeqCst);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_is_read() {
        let text = r#"{"name":"guard","license":"GPL","hook":0,"fragments":true,"kfuncs":[],"maps":[7],"insns":"9500000000000000",
            "functions":"","lines":"","btf":null,"owner":{"instance":["/run/uxdp/exec",{}],"on_exit":"kernel","table":[1,2,3],"switch":4,
            "object":[{"name":".bss","id":7,"variables":[["seen",0,8]]}],"original":9}}"#;
        let Saved { maps, owner, insns, .. } = serde_json::from_str(text).unwrap();
        assert_eq!(
            (maps, owner.on_exit, owner.switch, owner.original),
            (vec![7], OnExit::Kernel, Some(4), Some(9))
        );
        assert_eq!(owner.object[0].variables, [("seen".into(), 0, 8)]);
        assert_eq!(unhex::<u64>(&insns).unwrap(), [0x95]);
    }
}
