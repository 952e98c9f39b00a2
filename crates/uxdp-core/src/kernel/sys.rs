//! The `bpf(2)` commands in use, with their parts of `union bpf_attr`.

use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

pub const MAP_CREATE: u32 = 0;
pub const MAP_LOOKUP_ELEM: u32 = 1;
pub const MAP_UPDATE_ELEM: u32 = 2;
pub const MAP_DELETE_ELEM: u32 = 3;
pub const MAP_GET_NEXT_KEY: u32 = 4;
pub const PROG_LOAD: u32 = 5;
pub const PROG_TEST_RUN: u32 = 10;
pub const PROG_GET_FD_BY_ID: u32 = 13;
pub const MAP_GET_FD_BY_ID: u32 = 14;
pub const OBJ_GET_INFO_BY_FD: u32 = 15;
pub const BTF_LOAD: u32 = 18;
pub const MAP_LOOKUP_AND_DELETE_ELEM: u32 = 21;
pub const MAP_FREEZE: u32 = 22;
pub const MAP_LOOKUP_BATCH: u32 = 24;
pub const LINK_CREATE: u32 = 28;

// Each structure spells out its padding, because the kernel insists that unused bytes are zero.

#[derive(Default)]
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

#[repr(C)]
pub struct Element {
    pub fd: u64,
    pub key: u64,
    pub value: u64,
    pub flags: u64,
}

#[repr(C)]
pub struct Batch {
    pub from: u64,
    pub next: u64,
    pub keys: u64,
    pub values: u64,
    pub count: u32,
    pub fd: u32,
}

#[derive(Default)]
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
    pub unused: [u32; 3],
    pub fd_array: u64,
}

#[derive(Default)]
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
}

/// # Safety
/// `attr` must suit `command`, and each address in it must be valid for what the kernel does there.
pub unsafe fn bpf<T>(command: u32, attr: &mut T) -> io::Result<i32> {
    // SAFETY: the caller's promise.
    match unsafe { libc::syscall(libc::SYS_bpf, command, std::ptr::from_mut(attr), size_of::<T>()) } {
        ..0 => Err(io::Error::last_os_error()),
        result => Ok(result as i32),
    }
}

/// # Safety
/// As for [`bpf`], and `command` must return a new descriptor.
pub unsafe fn bpf_open<T>(command: u32, attr: &mut T) -> io::Result<OwnedFd> {
    // SAFETY: the caller's promise.
    unsafe { bpf(command, attr).map(|fd| OwnedFd::from_raw_fd(fd)) }
}

/// A map or program, and the first bytes of what the kernel says about it.
pub fn open_by_id<const INFO: usize>(command: u32, id: u32) -> io::Result<(OwnedFd, [u8; INFO])> {
    assert!(matches!(command, PROG_GET_FD_BY_ID | MAP_GET_FD_BY_ID));
    // SAFETY: the attribute is an id.
    let (fd, mut info) = (unsafe { bpf_open(command, &mut [id, 0, 0]) }?, [0; INFO]);
    let mut attr = [(INFO as u64) << 32 | fd.as_raw_fd() as u64, address(&raw mut info[..])];
    // SAFETY: the attribute is a descriptor, and the size and address of a buffer that asks for no more.
    unsafe { bpf(OBJ_GET_INFO_BY_FD, &mut attr) }.map(|_| (fd, info))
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
