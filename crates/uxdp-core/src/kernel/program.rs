//! Loading a program into the kernel, which is to say verifying it.

use std::ffi::CString;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use uxdp_maps::Storage;

use super::sys::{self, ATTACH_XDP, HAS_FRAGS, LOG_STATISTICS, LOG_STEPS, address};
use super::{KernelBtf, KernelMap};
use crate::asm::Assembler;
use crate::btf::{Btf, Kind};
use crate::insn::{Insn, Op, STACK_SIZE, STACK_SLACK};
use crate::{
    AttachType, FRAGMENT_SIZE, FunctionInfo, Hook, LineInfo, LoadError, MAX_FRAGMENTS, MIN_FRAME, MapSpec,
    Rejection, Relocated, Verified,
};

/// The kernel keeps the end of a longer log.
const LOG_SIZE: usize = 16 << 20;

/// Has the kernel verify a program, against scratch maps of the same shapes.
///
/// Large maps are tried with fewer entries first, because the kernel would allocate and zero them
/// whole. All that the verifier draws from a capacity is that a constant index below it needs no
/// null check, which stays true of a larger one.
///
/// A program that asks for receive hints is bound to a scratch device for this. If the kernel refuses that, as it does
/// with tail calls, the program gets no hints.
pub fn verify(program: Relocated) -> Result<Verified, LoadError> {
    let scratch = program.asks_for_hints().then(|| super::open_tap("uxdpv%d"));
    let bound =
        scratch.iter().flatten().find_map(|(_, index)| verify_for(Some(*index), program.clone()).ok());
    bound.map_or_else(|| verify_for(None, program.unbound()), Ok)
}

fn verify_for(device: Option<u32>, program: Relocated) -> Result<Verified, LoadError> {
    let btf = KernelBtf::load(program.btf.as_deref());
    let attempt = |shrunk: &[Storage]| {
        let scratch = |spec: &MapSpec| {
            let mut spec = spec.clone();
            for shape in std::iter::once(&mut spec.shape)
                .chain(&mut spec.inner)
                .filter(|shape| shrunk.contains(&shape.def.kind.storage()))
            {
                shape.def.max_entries = shape.def.max_entries.min(4096);
            }
            KernelMap::create(&spec, btf.as_ref())
        };
        KernelProgram::load_for(
            device,
            &program,
            &program.maps.iter().map(scratch).collect::<Result<Vec<_>, _>>()?,
            btf.as_ref(),
        )
    };
    let loaded = match attempt(&[Storage::Table, Storage::Array]) {
        Err(LoadError::Rejected(_)) => attempt(&[Storage::Table]),
        other => other,
    }?;
    Ok(Verified::with_stack(program, loaded.stack_depth))
}

impl Verified {
    fn with_stack(program: Relocated, depth: Option<usize>) -> Self {
        let stack_size = depth.map_or(STACK_SIZE, |depth| depth.max(512).next_multiple_of(8) + STACK_SLACK);
        Self { program, stack_size }
    }

    /// A program that the caller has had verified, with the log of the verifier's statistics.
    ///
    /// # Safety
    /// The kernel must have accepted these instructions, with maps of these shapes and constants.
    pub unsafe fn accepted(program: Relocated, statistics: &[u8]) -> Self {
        Self::with_stack(program.unbound(), stack_depth(statistics))
    }
}

/// The greatest number on the line of the verifier's statistics that lists the functions' stacks.
fn stack_depth(log: &[u8]) -> Option<usize> {
    let line =
        log.split(|byte| matches!(byte, b'\n' | 0)).find_map(|line| line.strip_prefix(b"stack depth "))?;
    line.split(|byte| !byte.is_ascii_digit())
        .filter_map(|digits| str::from_utf8(digits).ok()?.parse().ok())
        .max()
}

/// A program in the kernel.
pub struct KernelProgram {
    fd: OwnedFd,
    stack_depth: Option<usize>,
}

impl From<OwnedFd> for KernelProgram {
    fn from(fd: OwnedFd) -> Self {
        Self { fd, stack_depth: None }
    }
}

impl AsFd for KernelProgram {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl KernelProgram {
    /// Loads `program`, with one of `maps` for each of its own.
    pub fn load(program: &Relocated, maps: &[impl AsFd], btf: Option<&KernelBtf>) -> Result<Self, LoadError> {
        Self::load_for(None, program, maps, btf)
    }

    /// Like [`Self::load`]. A program that is bound to a `device` may ask its driver for receive metadata.
    pub fn load_for(
        device: Option<u32>,
        program: &Relocated,
        maps: &[impl AsFd],
        btf: Option<&KernelBtf>,
    ) -> Result<Self, LoadError> {
        let insns = with_kfunc_ids(program)
            .map_err(|name| program.unsupported(format!("kfunc `{name}`, which this kernel lacks")))?;
        if insns.iter().any(|insn| insn.code == crate::insn::LOAD_WIDE && matches!(insn.src(), 1..=3)) {
            return Err(program.unsupported("a raw descriptor or kernel address as a constant"));
        }
        let fds: Vec<i32> = maps.iter().map(|map| map.as_fd().as_raw_fd()).collect();
        let reads_beyond = |insn: &Insn| {
            insn.code == crate::insn::LOAD_WIDE && insn.src() >= 5 && insn.imm as usize >= fds.len()
        };
        if insns.iter().any(reads_beyond) {
            return Err(LoadError::damaged("an instruction names a map that does not exist"));
        }
        let license = CString::new(program.license.as_str()).unwrap_or_default();

        let mut attr = sys::ProgLoad {
            kind: if program.attach_type.hook == Hook::Classifier {
                sys::PROG_TYPE_CLASSIFIER
            } else {
                sys::PROG_TYPE_XDP
            },
            insn_count: insns.len() as u32,
            insns: address(&*insns),
            license: license.as_ptr() as u64,
            flags: if program.attach_type.fragments { HAS_FRAGS } else { 0 },
            name: sys::object_name(&program.name),
            attach_type: match program.attach_type.hook {
                Hook::Interface if program.omits_attach_type => 0,
                Hook::Interface => ATTACH_XDP,
                Hook::DevMap => sys::ATTACH_DEVMAP,
                Hook::CpuMap => sys::ATTACH_CPUMAP,
                Hook::Classifier => 0,
            },
            fd_array: address(&*fds),
            ..Default::default()
        };
        if let Some(ifindex) = device {
            (attr.ifindex, attr.flags) = (ifindex, attr.flags | sys::DEV_BOUND_ONLY);
        }
        if let Some(btf) = btf {
            attr.btf_fd = btf.0.as_raw_fd() as u32;
            (attr.functions, attr.function_count) =
                (address(&*program.functions), program.functions.len() as u32);
            (attr.lines, attr.line_count) = (address(&*program.lines), program.lines.len() as u32);
            (attr.function_size, attr.line_size) =
                (size_of::<FunctionInfo>() as u32, size_of::<LineInfo>() as u32);
        }
        let mut statistics = [0u8; 8192];
        (attr.log_level, attr.log, attr.log_size) =
            (LOG_STATISTICS, address(&raw mut statistics[..]), statistics.len() as u32);
        // SAFETY: every address and count in the attribute describes a live slice.
        let load = |attr: &mut sys::ProgLoad| unsafe { sys::bpf_open(sys::PROG_LOAD, attr) };
        // A signal interrupts the verifier.
        let interrupted = |result: &io::Result<_>| {
            result.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
        };
        let error = match (0..5).map(|_| load(&mut attr)).find(|result| !interrupted(result)) {
            Some(Ok(fd)) => return Ok(Self { fd, stack_depth: stack_depth(&statistics) }),
            Some(Err(error)) => error,
            None => io::ErrorKind::Interrupted.into(),
        };
        let mut log = vec![0u8; LOG_SIZE];
        (attr.log_level, attr.log, attr.log_size) = (LOG_STEPS, address(&raw mut *log), LOG_SIZE as u32);
        load(&mut attr).map(|fd| Self { fd, stack_depth: None }).map_err(|_| rejection(program, &log, error))
    }

    /// Loads a program of uxdp's own that works on maps, and is only ever [run](Self::run_routine) by this process.
    pub fn load_routine(code: Assembler, maps: &[BorrowedFd<'_>]) -> io::Result<Self> {
        // Before an XDP program is repeated, the kernel waits for a grace period.
        let attach_type = AttachType { hook: Hook::Classifier, fragments: false };
        let (name, license) = ("uxdp_copy".into(), "Dual MIT/GPL".into());
        let program = Relocated { name, license, attach_type, insns: code.finish(), ..Relocated::default() };
        Self::load(&program, maps, None).map_err(io::Error::other)
    }

    /// Runs such a program until it has no runs left. A signal may end a test run early.
    pub fn run_routine(&self, runs_left: impl Fn() -> usize) -> io::Result<()> {
        while let left @ 1.. = runs_left() {
            match self.repeat(&[0; MIN_FRAME], &mut Vec::new(), left as u32) {
                Err(error) if error.kind() != io::ErrorKind::Interrupted => return Err(error),
                _ => {}
            }
        }
        Ok(())
    }

    /// Has the verifier's findings go with the instructions that it was given.
    ///
    /// # Safety
    /// It must have been loaded from `program`, with maps of those shapes and constants.
    pub unsafe fn vouch_for(&self, program: Relocated) -> Verified {
        Verified::with_stack(program, self.stack_depth)
    }

    /// The loaded program with this id, and its name.
    pub fn by_id(id: u32) -> io::Result<(Self, String)> {
        const NAME: usize = 64;
        let fd = sys::open_by_id(sys::PROG_GET_FD_BY_ID, id)?;
        let info: [u8; NAME + 16] = sys::info(&fd)?;
        let name = String::from_utf8_lossy(&info[NAME..]).trim_end_matches('\0').into();
        Ok((Self { fd, stack_depth: None }, name))
    }

    /// Runs the program once on `frame`. Returns its return value, with the frame afterwards in `out`.
    pub fn run(&self, frame: &[u8], out: &mut Vec<u8>) -> io::Result<u32> {
        self.repeat(frame, out, 1)
    }

    /// Like [`Self::run`], as if the frame had come in on this queue of an interface of the calling thread's namespace.
    pub fn run_from(&self, (ifindex, queue): (u32, u32), frame: &[u8], out: &mut Vec<u8>) -> io::Result<u32> {
        // A `struct xdp_md`, with offsets for its pointers.
        let mut context = [0, frame.len() as u32, 0, ifindex, queue, 0];
        let code = self.test_run(frame, out, 1, &mut context)?;
        // Any metadata comes first.
        out.drain(..out.len().min(context[0] as usize));
        Ok(code)
    }

    pub(super) fn repeat(&self, frame: &[u8], out: &mut Vec<u8>, repeat: u32) -> io::Result<u32> {
        self.test_run(frame, out, repeat, &mut [])
    }

    fn test_run(&self, frame: &[u8], out: &mut Vec<u8>, repeat: u32, context: &mut [u32]) -> io::Result<u32> {
        let (context_size, context) = (size_of_val(context) as u32, address(std::ptr::from_mut(context)));
        out.clear();
        out.reserve((MAX_FRAGMENTS + 1) * FRAGMENT_SIZE);
        let mut attr = sys::TestRun {
            fd: self.fd.as_raw_fd() as u32,
            size_in: frame.len() as u32,
            size_out: out.capacity() as u32,
            data_in: address(frame),
            data_out: out.as_mut_ptr() as u64,
            repeat,
            context_size_in: context_size,
            context_size_out: context_size,
            context_in: context,
            context_out: context,
            ..Default::default()
        };
        // SAFETY: the buffers are live with these sizes, and on success the kernel has written
        // `size_out` bytes.
        unsafe {
            sys::bpf(sys::PROG_TEST_RUN, &mut attr)?;
            out.set_len(attr.size_out as usize);
        }
        Ok(attr.code)
    }

    /// Attaches the program to an interface, for as long as the returned link is open.
    pub fn attach(&self, ifindex: u32, generic: bool) -> io::Result<OwnedFd> {
        let mode = sys::xdp_mode(generic);
        // SAFETY: the attribute holds no address.
        unsafe {
            sys::bpf_open(sys::LINK_CREATE, &mut [self.fd.as_raw_fd() as u32, ifindex, ATTACH_XDP, mode])
        }
    }
}

/// The instructions, with the kernel's number for each kfunc. The error is a missing one's name.
fn with_kfunc_ids(program: &Relocated) -> Result<Vec<Insn>, &str> {
    let id = |name| {
        Btf::kernel()
            .and_then(|btf| btf.find(Kind::Function, name))
            .map(|function| function.id as i32)
            .ok_or(name)
    };
    let ids: Vec<_> = program.kfuncs.iter().map(|name| id(name.as_str())).collect();
    let patch = |(insn, op): (&Insn, Op)| {
        if let Op::Kfunc { index } = op { Ok(Insn { imm: ids[index]?, ..*insn }) } else { Ok(*insn) }
    };
    program.insns.iter().zip(program.ops()).map(patch).collect()
}

fn rejection(program: &Relocated, log: &[u8], error: io::Error) -> LoadError {
    let log = String::from_utf8_lossy(log.split(|byte| *byte == 0).next().unwrap_or_default()).into_owned();
    if log.is_empty() {
        return LoadError::system("load the program into the kernel")(error);
    }
    let instruction = log.lines().rev().find_map(|line| line.split_once(": (")?.0.parse().ok());
    if let Some(what) = instruction.and_then(|pc| program.poisoned.get(&pc)) {
        return program.unsupported(what);
    }
    let place = instruction.and_then(|pc| program.source(pc)).map(|line| line.to_string());
    let log = if log.starts_with("processed ") { format!("{error}\n{log}") } else { log };
    LoadError::Rejected(Box::new(Rejection { program: program.name.clone(), instruction, place, log }))
}
