//! A copy of a program that is being loaded, with this process's descriptors for the caller's.

use std::collections::HashMap;
use std::ffi::CStr;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use bytemuck::Pod;
use uxdp_core::btf::{Btf, Kind};
use uxdp_core::insn::{CALL, Insn, LOAD_WIDE, POISON, pseudo};
use uxdp_core::kernel::sys::{self, ProgLoad, address};
use uxdp_core::{AttachType, FunctionInfo, Hook, MAX_INSNS, MapSpec, Relocated, position_or_push};
use uxdp_maps::{Errno, MapDef, MapKind, Result};
use uxdp_mirror::kernel;

use super::{Call, number};

/// The most descriptors that one program may name.
const MAX_DESCRIPTORS: usize = 4096;
const LICENSE_SIZE: usize = 128;
/// The most bytes of function or line records.
const MAX_RECORDS: usize = 256 << 20;
/// From here on, a call's number is libbpf's mark of a map or kfunc that is missing.
const LIBBPF_POISON: i32 = 2_001_000_000;

/// A program's instructions, and the maps that they name.
pub(super) struct Code {
    insns: Vec<Insn>,
    /// The caller's `fd_array`.
    array: Vec<u32>,
    /// The copies that the instructions and the array name.
    _descriptors: HashMap<u32, Option<OwnedFd>>,
    /// The ids of its maps, in the order of their first use.
    pub maps: Vec<u32>,
    /// Which of those the instruction at each position names.
    uses: Vec<(usize, usize)>,
}

/// All that a load points to.
pub(super) struct Submission {
    pub code: Code,
    attr: ProgLoad,
    license: [u8; LICENSE_SIZE],
    functions: Vec<u8>,
    lines: Vec<u8>,
    types: Option<OwnedFd>,
}

impl Call<'_> {
    pub(super) fn copy_code(&self, attr: &ProgLoad) -> Result<Code> {
        if !(1..=MAX_INSNS).contains(&(attr.insn_count as usize)) {
            return Err(Errno::TOOBIG);
        }
        let mut insns: Vec<Insn> = self.caller.read(attr.insns, attr.insn_count as usize)?;
        let array_index = |insn: &Insn| match (insn.code, insn.src()) {
            (LOAD_WIDE, pseudo::MAP_INDEX | pseudo::MAP_INDEX_VALUE) => Some(insn.imm as u32 as usize),
            (CALL, pseudo::KFUNC) if insn.offset > 0 => Some(insn.offset as usize),
            _ => None,
        };
        let used =
            insns.iter().filter_map(array_index).map(|index| index + 1).chain([attr.fd_count as usize]).max();
        let mut array: Vec<u32> = match used.filter(|_| attr.fd_array != 0).unwrap_or(0) {
            len @ ..=MAX_DESCRIPTORS => self.caller.read(attr.fd_array, len)?,
            _ => return Err(Errno::TOOBIG),
        };

        let mut descriptors = HashMap::<u32, Option<OwnedFd>>::new();
        let mut translate = |theirs: u32| {
            if !descriptors.contains_key(&theirs) {
                let copy = if descriptors.len() < MAX_DESCRIPTORS {
                    self.descriptor(theirs)
                } else {
                    Err(Errno::TOOBIG)
                };
                descriptors.insert(theirs, copy?);
            }
            Ok(descriptors[&theirs].as_ref().map_or(u32::MAX, number))
        };
        array.iter_mut().try_for_each(|fd| translate(*fd).map(|own| *fd = own))?;
        let mut named = Vec::new();
        for (pc, insn) in insns.iter_mut().enumerate().filter(|(_, insn)| insn.code == LOAD_WIDE) {
            if matches!(insn.src(), pseudo::MAP_FD | pseudo::MAP_FD_VALUE) {
                insn.imm = translate(insn.imm as u32)? as i32;
                named.push((pc, insn.imm as u32));
            }
            named.extend(array_index(insn).and_then(|index| Some((pc, *array.get(index)?))));
        }
        let ids: HashMap<_, _> =
            descriptors.values().flatten().filter_map(|fd| Some((number(fd), kernel::map_id(fd)?))).collect();
        let mut code = Code { insns, array, _descriptors: descriptors, maps: Vec::new(), uses: Vec::new() };
        for (pc, id) in named.into_iter().filter_map(|(pc, fd)| Some((pc, *ids.get(&fd)?))) {
            code.uses.push((pc, position_or_push(&mut code.maps, id)));
        }
        Ok(code)
    }

    pub(super) fn copy_submission(&self, mut attr: ProgLoad) -> Result<Submission> {
        let (code, mut license) = (self.copy_code(&attr)?, [0; LICENSE_SIZE]);
        let readable = self.caller.read_some(attr.license, &mut license[..LICENSE_SIZE - 1]);
        if readable < LICENSE_SIZE - 1 && !license[..readable].contains(&0) {
            return Err(Errno::FAULT);
        }
        let records = |address, count: u32, size: u32| match count as usize * size as usize {
            len @ ..=MAX_RECORDS => self.caller.read(address, len),
            _ => Err(Errno::INVAL),
        };
        let functions = records(attr.functions, attr.function_count, attr.function_size)?;
        let lines = records(attr.lines, attr.line_count, attr.line_size)?;
        let types =
            if attr.function_count | attr.line_count == 0 { None } else { self.translate(&mut attr.btf_fd)? };
        Ok(Submission { code, attr, license, functions, lines, types })
    }
}

/// The known start of each record of `size` bytes.
fn records<T: Pod>(bytes: &[u8], size: u32) -> Vec<T> {
    let start = |record: &[u8]| record.get(..size_of::<T>()).map(bytemuck::pod_read_unaligned);
    bytes.chunks(size.max(1) as usize).filter_map(start).collect()
}

impl Submission {
    /// Has the kernel load it. Returns the result, and the size that the whole log has.
    pub fn load(&self, log_level: u32, log: Option<&mut [u8]>) -> (Result<OwnedFd>, u32) {
        self.load_instead(&self.code.insns, log_level, log)
    }

    /// Has the kernel verify it with the poison of its [relocated](Self::relocated) form.
    pub fn verify_poisoned(&self, program: &Relocated) -> Result<()> {
        let mut own = Relocated { insns: self.code.insns.clone(), ..Relocated::default() };
        program.poisoned.keys().for_each(|pc| own.poison(*pc, String::new()));
        self.load_instead(&own.insns, 0, None).0.map(drop)
    }

    fn load_instead(&self, insns: &[Insn], log_level: u32, log: Option<&mut [u8]>) -> (Result<OwnedFd>, u32) {
        let mut attr = ProgLoad {
            insns: address(insns),
            insn_count: insns.len() as u32,
            license: address(&self.license),
            functions: address(&*self.functions),
            lines: address(&*self.lines),
            fd_array: address(&*self.code.array),
            log_level,
            log_size: log.as_ref().map_or(0, |log| log.len() as u32),
            log: log.map_or(0, |log| log.as_mut_ptr() as u64),
            relocations: 0,
            ..self.attr
        };
        // SAFETY: every address and count in the attribute describes a live slice, and the array
        // reaches to the last index that the instructions have.
        let result = unsafe { sys::bpf_open(sys::PROG_LOAD, &mut attr) };
        (result.map_err(uxdp_mirror::errno), attr.whole_log_size)
    }

    /// The program as the compiler takes it, with maps that are yet to be filled in.
    pub fn relocated(&self) -> Relocated {
        let (mut insns, mut kfuncs) = (self.code.insns.clone(), Vec::<String>::new());
        for (pc, map) in &self.code.uses {
            let insn = insns[*pc];
            let is_value = matches!(insn.src(), pseudo::MAP_FD_VALUE | pseudo::MAP_INDEX_VALUE);
            let kind = if is_value { pseudo::MAP_INDEX_VALUE } else { pseudo::MAP_INDEX };
            insns[*pc] = Insn::new(LOAD_WIDE, insn.dst(), kind, 0, *map as i32);
        }
        let function =
            |id: i32| Btf::kernel().map(|btf| btf.get(id as u32)).filter(|ty| ty.kind() == Kind::Function);
        for pc in 0..insns.len() {
            let insn = insns[pc];
            match (insn.code, insn.src()) {
                (CALL, 0) if insn.imm >= LIBBPF_POISON => insns[pc].imm = POISON,
                (CALL, pseudo::KFUNC) if insn.imm == 0 => insns[pc] = Insn::new(CALL, 0, 0, 0, POISON),
                (CALL, pseudo::KFUNC) => {
                    let name = function(insn.imm)
                        .filter(|_| insn.offset == 0)
                        .map_or("a kernel module's kfunc", |ty| ty.name());
                    let place = position_or_push(&mut kfuncs, name.into());
                    insns[pc] = Insn { imm: place as i32, offset: 0, ..insn };
                }
                // A kfunc's address is good only for asking whether it exists.
                (LOAD_WIDE, pseudo::KERNEL_SYMBOL)
                    if function(insn.imm).is_some() && insns[pc + 1].imm == 0 =>
                {
                    insns[pc] = Insn::new(LOAD_WIDE, insn.dst(), 0, 0, 1);
                }
                _ => {}
            }
        }
        let btf = self.types.as_ref().and_then(|fd| kernel::read_btf(fd).ok()).map(Arc::new);
        let functions: Vec<FunctionInfo> = records(&self.functions, self.attr.function_size);
        let whole_name =
            btf.as_ref().zip(functions.first()).map(|(btf, first)| btf.get(first.type_id).name().into());
        let hook = match self.attr.attach_type {
            sys::ATTACH_DEVMAP => Hook::DevMap,
            sys::ATTACH_CPUMAP => Hook::CpuMap,
            _ => Hook::Interface,
        };
        Relocated {
            name: whole_name.unwrap_or_else(|| kernel::name(&self.attr.name)),
            license: CStr::from_bytes_until_nul(&self.license).unwrap_or_default().to_string_lossy().into(),
            attach_type: AttachType { hook, fragments: self.attr.flags & sys::HAS_FRAGS != 0 },
            omits_attach_type: self.attr.attach_type == 0 && self.attr.kind == sys::PROG_TYPE_XDP,
            insns,
            maps: vec![MapSpec::new("", MapDef::new(MapKind::Array, 4, 4, 1)); self.code.maps.len()],
            kfuncs,
            btf,
            functions,
            lines: records(&self.lines, self.attr.line_size),
            poisoned: Default::default(),
        }
    }
}
