//! A program after relocation: all that the verifier and the compiler need, and no ELF.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use uxdp_maps::MapDef;

use crate::LoadError;
use crate::btf::{Btf, FunctionInfo, LineInfo, TypeId};
use crate::insn::{CALL, Insn, LOAD_WIDE, Op, POISON, STACK_SIZE, decode};

/// The most instructions in a program, as in the kernel.
pub const MAX_INSNS: usize = 1_000_000;
/// The most maps that a program may use, as in the kernel.
pub const MAX_MAPS: usize = 64;

/// A map's definition, with the BTF types of its keys and values, or zeros.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Shape {
    pub def: MapDef,
    pub key_type: TypeId,
    pub value_type: TypeId,
}

impl From<MapDef> for Shape {
    fn from(def: MapDef) -> Self {
        Self { def, key_type: 0, value_type: 0 }
    }
}

/// A map as an object declares it.
#[derive(Clone, Debug)]
pub struct MapSpec {
    /// Its name, or its section's for global data.
    pub name: String,
    /// Its shape.
    pub shape: Shape,
    /// The shape of its inner maps.
    pub inner: Option<Shape>,
    /// The start of the first value of global data. The rest is zero.
    pub data: Option<Arc<[u8]>>,
    /// Whether `data` is all of it and never changes, as the verifier is told.
    pub frozen: bool,
    /// The programs or maps that it holds from the start, by index and name.
    pub slots: Vec<(u32, String)>,
}

impl MapSpec {
    /// An ordinary map that starts empty.
    pub fn new(name: &str, shape: impl Into<Shape>) -> Self {
        Self {
            name: name.into(),
            shape: shape.into(),
            inner: None,
            data: None,
            frozen: false,
            slots: Vec::new(),
        }
    }

    /// The definition.
    pub fn def(&self) -> &MapDef {
        &self.shape.def
    }

    /// Whether a map is of this shape. Compiled code takes a map's layout from the shape alone.
    pub fn describes(&self, map: &uxdp_maps::Map) -> bool {
        self.def().essence() == map.def().essence()
            && self.inner.map(|inner| inner.def).as_ref() == map.template()
    }

    /// Gives a new map of this shape its global data, and freezes it if that is constant.
    pub fn initialise(&self, map: &dyn uxdp_maps::MapStore) -> uxdp_maps::Result<()> {
        if let Some(data) = self.data.as_deref().filter(|data| data.iter().any(|byte| *byte != 0)) {
            let mut value = data.to_vec();
            value.resize(map.def().value_len(), 0);
            map.update(&[0; 4], &value, 0)?;
        }
        if self.frozen { map.freeze() } else { Ok(()) }
    }

    /// The bytes, if they can never change.
    pub fn constant(&self) -> Option<&[u8]> {
        self.data.as_deref().filter(|_| self.frozen)
    }
}

/// Where a program expects to run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Hook {
    #[default]
    Interface,
    DevMap,
    CpuMap,
    /// Traffic control, for programs of uxdp's own.
    Classifier,
}

/// What programs must agree on to tail-call each other.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct AttachType {
    /// Where it runs.
    pub hook: Hook,
    /// Whether it takes multi-buffer frames.
    pub fragments: bool,
}

/// A line of a program's source.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct SourceLine<'a> {
    pub file: &'a str,
    pub line: u32,
    pub text: &'a str,
}

impl fmt::Display for SourceLine<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}: {}", self.file, self.line, self.text.trim())
    }
}

/// A program and its subprograms. Instructions name maps and kfuncs by their index here.
#[derive(Clone, Debug, Default)]
#[allow(missing_docs)]
pub struct Relocated {
    pub name: String,
    pub license: String,
    pub attach_type: AttachType,
    /// Whether its loader gave no attach type, as old ones do. The programs of a program array must agree on that.
    pub omits_attach_type: bool,
    pub insns: Vec<Insn>,
    pub maps: Vec<MapSpec>,
    pub kfuncs: Vec<String>,
    pub btf: Option<Arc<Btf>>,
    pub functions: Vec<FunctionInfo>,
    pub lines: Vec<LineInfo>,
    /// What the instructions at these positions needed, before [`Self::poison`] replaced them.
    pub poisoned: BTreeMap<usize, String>,
}

impl Relocated {
    /// The decoded instructions, one for each slot.
    pub fn ops(&self) -> Vec<Op> {
        decode(&self.insns, self.maps.len(), self.kfuncs.len())
    }

    /// Replaces the instruction at `pc`, a call, with its result.
    pub fn replace_call(&mut self, pc: usize, result: i32) {
        const MOVE_CONSTANT: u8 = 0xb7;
        self.insns[pc] = Insn::new(MOVE_CONSTANT, 0, 0, 0, result);
    }

    /// Replaces an instruction that needs `what`, which uxdp cannot give, with a call of a helper that does not
    /// exist. The verifier then accepts the program only if it never gets there.
    pub fn poison(&mut self, pc: usize, what: String) {
        let slots = if self.insns[pc].code == LOAD_WIDE { 2 } else { 1 };
        self.insns.iter_mut().skip(pc).take(slots).for_each(|insn| *insn = Insn::new(CALL, 0, 0, 0, POISON));
        self.poisoned.insert(pc, what);
    }

    /// The error for a program that needs `what`.
    pub fn unsupported(&self, what: impl Into<String>) -> LoadError {
        LoadError::Unsupported { program: self.name.clone(), what: what.into() }
    }

    /// The source of the instruction at `pc`.
    pub fn source(&self, pc: usize) -> Option<SourceLine<'_>> {
        let known = &self.lines[..self.lines.partition_point(|info| info.start as usize <= pc)];
        known.iter().rev().find_map(|info| self.source_of(info))
    }

    /// A record's line, unless the compiler did not know it.
    pub fn source_of(&self, info: &LineInfo) -> Option<SourceLine<'_>> {
        let (btf, line) = (self.btf.as_ref()?, info.line_and_column >> 10);
        (line != 0).then(|| SourceLine { file: btf.string(info.file), line, text: btf.string(info.text) })
    }

    /// The name of the function that starts at `start`.
    pub fn function_name(&self, start: usize) -> String {
        let info = self.functions.iter().find(|info| info.start as usize == start);
        match info.zip(self.btf.as_ref()) {
            Some((info, btf)) => btf.get(info.type_id).name().into(),
            None if start == 0 => self.name.clone(),
            None => format!("function_{start}"),
        }
    }
}

/// A program that the running kernel's verifier accepted, exactly as it is here.
#[derive(Clone, Debug)]
pub struct Verified {
    pub(crate) program: Relocated,
    pub(crate) stack_size: usize,
}

impl Verified {
    /// Skips the verifier.
    ///
    /// # Safety
    /// A verifier that knows all the helpers in the program must be sure to accept it.
    pub unsafe fn assume(program: Relocated) -> Self {
        Self { program, stack_size: STACK_SIZE }
    }

    /// How many bytes of stack are enough for any of its functions.
    pub fn stack_size(&self) -> usize {
        self.stack_size
    }
}

impl std::ops::Deref for Verified {
    type Target = Relocated;

    fn deref(&self) -> &Relocated {
        &self.program
    }
}

/// Where a map or kfunc is in a program's list, which gains it if need be.
pub fn position_or_push<T: PartialEq>(list: &mut Vec<T>, item: T) -> usize {
    list.iter().position(|known| *known == item).unwrap_or_else(|| {
        list.push(item);
        list.len() - 1
    })
}
