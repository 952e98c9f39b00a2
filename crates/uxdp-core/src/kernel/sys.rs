//! The `bpf(2)` commands in use, with their parts of `union bpf_attr`.

#![allow(missing_docs)]

use std::io;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};

use aya_obj::generated as abi;
use bytemuck::{Pod, Zeroable};

macro_rules! commands {
    ($($name:ident = $generated:ident,)*) => { $(pub const $name: u32 = abi::bpf_cmd::$generated as u32;)* };
}

commands! {
    MAP_CREATE = BPF_MAP_CREATE,
    MAP_LOOKUP_ELEM = BPF_MAP_LOOKUP_ELEM,
    MAP_UPDATE_ELEM = BPF_MAP_UPDATE_ELEM,
    MAP_DELETE_ELEM = BPF_MAP_DELETE_ELEM,
    MAP_GET_NEXT_KEY = BPF_MAP_GET_NEXT_KEY,
    PROG_LOAD = BPF_PROG_LOAD,
    OBJ_PIN = BPF_OBJ_PIN,
    OBJ_GET = BPF_OBJ_GET,
    PROG_TEST_RUN = BPF_PROG_TEST_RUN,
    PROG_GET_NEXT_ID = BPF_PROG_GET_NEXT_ID,
    MAP_GET_NEXT_ID = BPF_MAP_GET_NEXT_ID,
    PROG_GET_FD_BY_ID = BPF_PROG_GET_FD_BY_ID,
    MAP_GET_FD_BY_ID = BPF_MAP_GET_FD_BY_ID,
    OBJ_GET_INFO_BY_FD = BPF_OBJ_GET_INFO_BY_FD,
    BTF_LOAD = BPF_BTF_LOAD,
    BTF_GET_FD_BY_ID = BPF_BTF_GET_FD_BY_ID,
    MAP_LOOKUP_AND_DELETE_ELEM = BPF_MAP_LOOKUP_AND_DELETE_ELEM,
    MAP_FREEZE = BPF_MAP_FREEZE,
    MAP_LOOKUP_BATCH = BPF_MAP_LOOKUP_BATCH,
    MAP_LOOKUP_AND_DELETE_BATCH = BPF_MAP_LOOKUP_AND_DELETE_BATCH,
    MAP_UPDATE_BATCH = BPF_MAP_UPDATE_BATCH,
    MAP_DELETE_BATCH = BPF_MAP_DELETE_BATCH,
    LINK_CREATE = BPF_LINK_CREATE,
    LINK_UPDATE = BPF_LINK_UPDATE,
    LINK_GET_FD_BY_ID = BPF_LINK_GET_FD_BY_ID,
    LINK_GET_NEXT_ID = BPF_LINK_GET_NEXT_ID,
    LINK_DETACH = BPF_LINK_DETACH,
    PROG_BIND_MAP = BPF_PROG_BIND_MAP,
}

pub const PROG_TYPE_CLASSIFIER: u32 = abi::bpf_prog_type::BPF_PROG_TYPE_SCHED_CLS as u32;
pub const PROG_TYPE_XDP: u32 = abi::bpf_prog_type::BPF_PROG_TYPE_XDP as u32;
pub const ATTACH_DEVMAP: u32 = abi::bpf_attach_type::BPF_XDP_DEVMAP as u32;
pub const ATTACH_CPUMAP: u32 = abi::bpf_attach_type::BPF_XDP_CPUMAP as u32;
pub const ATTACH_XDP: u32 = abi::bpf_attach_type::BPF_XDP as u32;
/// Levels of the verifier's log.
pub const LOG_STEPS: u32 = 1;
pub const LOG_STATISTICS: u32 = 4;
/// The flag of a program that takes multi-buffer frames.
pub const HAS_FRAGS: u32 = abi::BPF_F_XDP_HAS_FRAGS;
/// The flag of a program that is bound to a device, and not offloaded to it.
pub const DEV_BOUND_ONLY: u32 = abi::BPF_F_XDP_DEV_BOUND_ONLY;

/// The `XDP_FLAGS_*_MODE` of the generic hook, or of the driver's.
pub fn xdp_mode(is_generic: bool) -> u32 {
    if is_generic { abi::XDP_FLAGS_SKB_MODE } else { abi::XDP_FLAGS_DRV_MODE }
}

// Each structure spells out its padding, because the kernel insists that unused bytes are zero.

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct MapCreate {
    pub kind: u32,
    pub key_size: u32,
    pub value_size: u32,
    pub max_entries: u32,
    pub flags: u32,
    pub inner_fd: u32,
    pub numa_node: u32,
    pub name: [u8; 16],
    pub ifindex: u32,
    pub btf_fd: u32,
    pub key_type: u32,
    pub value_type: u32,
    pub kernel_value_type: u32,
    pub extra: u64,
}

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Element {
    pub fd: u32,
    pub padding: u32,
    pub key: u64,
    pub value: u64,
    pub flags: u64,
}

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Batch {
    pub from: u64,
    pub next: u64,
    pub keys: u64,
    pub values: u64,
    pub count: u32,
    pub fd: u32,
    pub element_flags: u64,
    pub flags: u64,
}

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct ProgLoad {
    pub kind: u32,
    pub insn_count: u32,
    pub insns: u64,
    pub license: u64,
    pub log_level: u32,
    pub log_size: u32,
    pub log: u64,
    pub kernel_version: u32,
    pub flags: u32,
    pub name: [u8; 16],
    pub ifindex: u32,
    pub attach_type: u32,
    pub btf_fd: u32,
    pub function_size: u32,
    pub functions: u64,
    pub function_count: u32,
    pub line_size: u32,
    pub lines: u64,
    pub line_count: u32,
    pub target_type: u32,
    pub target_fd: u32,
    pub relocation_count: u32,
    pub fd_array: u64,
    pub relocations: u64,
    pub relocation_size: u32,
    pub whole_log_size: u32,
    pub token_fd: u32,
    pub fd_count: u32,
}

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct TestRun {
    pub fd: u32,
    pub code: u32,
    pub size_in: u32,
    pub size_out: u32,
    pub data_in: u64,
    pub data_out: u64,
    pub repeat: u32,
    pub duration: u32,
    pub context_size_in: u32,
    pub context_size_out: u32,
    pub context_in: u64,
    pub context_out: u64,
    pub flags: u32,
    pub cpu: u32,
    pub batch_size: u32,
    pub padding: u32,
}

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct InfoQuery {
    pub fd: u32,
    pub size: u32,
    pub info: u64,
}

/// # Safety
/// `attr` must suit `command`, and each address in it must be valid for what the kernel does there.
pub unsafe fn bpf<T: ?Sized>(command: u32, attr: &mut T) -> io::Result<i32> {
    let size = size_of_val(attr);
    // SAFETY: the caller vouches for the pointers in `attr`, and the size is that of its type.
    match unsafe { libc::syscall(libc::SYS_bpf, command, std::ptr::from_mut(attr).cast::<u8>(), size) } {
        ..0 => Err(io::Error::last_os_error()),
        result => Ok(result as i32),
    }
}

/// # Safety
/// As for [`bpf`], and `command` must return a new descriptor.
pub unsafe fn bpf_open<T>(command: u32, attr: &mut T) -> io::Result<OwnedFd> {
    // SAFETY: the caller vouches for `attr`, and that the command returns a new descriptor.
    unsafe { bpf(command, attr).map(|fd| OwnedFd::from_raw_fd(fd)) }
}

/// The map, program, link or types with this id.
pub fn open_by_id(command: u32, id: u32) -> io::Result<OwnedFd> {
    assert!(matches!(command, PROG_GET_FD_BY_ID | MAP_GET_FD_BY_ID | BTF_GET_FD_BY_ID | LINK_GET_FD_BY_ID));
    // SAFETY: the attribute is an id.
    unsafe { bpf_open(command, &mut [id, 0, 0]) }
}

/// Has the kernel fill in what it knows of an object, and returns how many bytes that is.
///
/// # Safety
/// Each address in `info` must have room for the count that goes with it.
pub unsafe fn fill_info(fd: impl AsFd, info: &mut [u8]) -> io::Result<usize> {
    let fd = fd.as_fd().as_raw_fd() as u32;
    let mut attr = InfoQuery { fd, size: info.len() as u32, info: address(std::ptr::from_mut(info)) };
    // SAFETY: the buffer has this size, and the caller vouches for its contents.
    unsafe { bpf(OBJ_GET_INFO_BY_FD, &mut attr) }.map(|_| attr.size as usize)
}

/// The start of what the kernel knows of an object.
pub fn info<T: Pod>(fd: impl AsFd) -> io::Result<T> {
    let mut info = T::zeroed();
    // SAFETY: zeros ask for no array.
    unsafe { fill_info(fd, bytemuck::bytes_of_mut(&mut info)) }.map(|_| info)
}

/// The address of a slice, or null for an empty one.
pub fn address<T>(slice: *const [T]) -> u64 {
    if slice.is_empty() { 0 } else { slice.cast::<T>() as u64 }
}

/// As much of a name as the kernel accepts.
pub fn object_name(name: &str) -> [u8; 16] {
    let mut short = [0; 16];
    let letters = name.bytes().filter(|letter| letter.is_ascii_alphanumeric() || b"_.".contains(letter));
    short[..15].iter_mut().zip(letters).for_each(|(slot, letter)| *slot = letter);
    short
}

/// The first id above `id`. `command` says of what.
pub fn next_id(command: u32, id: u32) -> io::Result<u32> {
    assert!(matches!(command, PROG_GET_NEXT_ID | MAP_GET_NEXT_ID | LINK_GET_NEXT_ID));
    let mut attr = [id, 0];
    // SAFETY: the attribute is two ids.
    unsafe { bpf(command, &mut attr) }.map(|_| attr[1])
}

/// Every id. `command` says of what.
pub fn ids(command: u32) -> impl Iterator<Item = u32> {
    std::iter::successors(next_id(command, 0).ok(), move |id| next_id(command, *id).ok())
}
