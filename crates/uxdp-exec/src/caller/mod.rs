//! The thread that made a call: its memory, descriptors, namespaces and privileges.

pub mod perf_rings;

use std::collections::HashMap;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;

use bytemuck::Pod;
use parking_lot::Mutex;
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};
use uxdp_maps::{Errno, Result};
use uxdp_mirror::errno;
use uxdp_mirror::netns::in_namespace;

use crate::caller::perf_rings::PerfRings;
use crate::seccomp::{Listener, Notification};

const PIDFD_THREAD: u32 = libc::O_EXCL as u32;
const MAX_HANDLES: usize = 256;

/// Process descriptors of the threads that have called, which are too dear to open for each call.
#[derive(Default)]
pub struct Handles(Mutex<HashMap<u32, OwnedFd>>);

pub struct Caller<'a> {
    pub listener: &'a Listener,
    pub handles: &'a Handles,
    pub perf_rings: &'a PerfRings,
    pub notification: Notification,
}

impl Caller<'_> {
    pub fn thread(&self) -> u32 {
        self.notification.thread
    }

    fn pid(&self) -> Result<Pid> {
        Pid::from_raw(self.thread() as i32).ok_or(Errno::SRCH)
    }

    /// Fails once the thread is dead. What was learnt by its number before this is known to be its own.
    pub fn check_alive(&self) -> Result<()> {
        self.listener.is_pending(&self.notification).then_some(()).ok_or(Errno::SRCH)
    }

    pub fn file(&self, name: &str) -> String {
        format!("/proc/{}/{name}", self.thread())
    }

    /// Copies as many bytes as can be read, and returns their number.
    pub fn read_some(&self, address: u64, into: &mut [u8]) -> usize {
        let local = libc::iovec { iov_base: into.as_mut_ptr().cast(), iov_len: into.len() };
        let remote = libc::iovec { iov_base: address as _, ..local };
        // SAFETY: the local buffer has this size, and the other is not this process's.
        let count = unsafe { libc::process_vm_readv(self.thread() as i32, &local, 1, &remote, 1, 0) };
        let count = count.try_into().ok().or_else(|| self.perf_rings.read(self, address, into));
        self.check_alive().ok().and(count).unwrap_or(0)
    }

    pub fn read_into(&self, address: u64, into: &mut [u8]) -> Result<()> {
        (into.is_empty() || self.read_some(address, into) == into.len()).then_some(()).ok_or(Errno::FAULT)
    }

    pub fn read<T: Pod>(&self, address: u64, count: usize) -> Result<Vec<T>> {
        let mut items = bytemuck::try_zeroed_vec(count).map_err(|()| Errno::NOMEM)?;
        self.read_into(address, bytemuck::cast_slice_mut(&mut items)).map(|()| items)
    }

    /// Copies two ranges, each an address and a length, with one system call if it can.
    pub fn read_both(&self, ranges: [(u64, usize); 2]) -> Result<[Vec<u8>; 2]> {
        let mut copies = ranges.map(|(_, len)| vec![0u8; len]);
        let vector = |start: u64, iov_len| libc::iovec { iov_base: start as _, iov_len };
        let local = copies.each_mut().map(|copy| vector(copy.as_mut_ptr() as u64, copy.len()));
        let remote = ranges.map(|(address, len)| vector(address, len));
        // SAFETY: the local buffers have these sizes, and the others are not this process's.
        let count =
            unsafe { libc::process_vm_readv(self.thread() as i32, local.as_ptr(), 2, remote.as_ptr(), 2, 0) };
        if count != (ranges[0].1 + ranges[1].1) as isize {
            ranges.iter().zip(&mut copies).try_for_each(|(range, copy)| self.read_into(range.0, copy))?;
        }
        self.check_alive().map(|()| copies)
    }

    /// Like the kernel, it writes only where the caller could.
    pub fn write(&self, address: u64, bytes: &[u8]) -> Result<()> {
        let local = libc::iovec { iov_base: bytes.as_ptr().cast_mut().cast(), iov_len: bytes.len() };
        let remote = libc::iovec { iov_base: address as _, ..local };
        self.check_alive()?;
        // SAFETY: the local buffer has this size and is only read, and the other is not this process's.
        let count = unsafe { libc::process_vm_writev(self.thread() as i32, &local, 1, &remote, 1, 0) };
        (count == bytes.len() as isize).then_some(()).ok_or(Errno::FAULT)
    }

    fn open_handle(&self) -> Result<OwnedFd> {
        // Before Linux 6.9 only a whole process has one.
        let whole_process = |_| {
            let status = std::fs::read_to_string(self.file("status")).map_err(errno)?;
            let leader = status.lines().find_map(|line| line.strip_prefix("Tgid:")?.trim().parse().ok());
            pidfd_open(leader.and_then(Pid::from_raw).ok_or(Errno::SRCH)?, PidfdFlags::empty())
        };
        let handle =
            pidfd_open(self.pid()?, PidfdFlags::from_bits_retain(PIDFD_THREAD)).or_else(whole_process)?;
        self.check_alive().map(|()| handle)
    }

    /// A copy of one of its descriptors, with the same access mode.
    pub fn descriptor(&self, number: u32) -> Result<OwnedFd> {
        let number = i32::try_from(number).map_err(|_| Errno::BADF)?;
        let copy = |handle: &OwnedFd| pidfd_getfd(handle, number, PidfdGetfdFlags::empty());
        let mut handles = self.handles.0.lock();
        // A failure may mean that the handle is of an earlier thread with this number.
        if let Some(Ok(fd)) = handles.get(&self.thread()).map(copy) {
            return Ok(fd);
        }
        if handles.len() >= MAX_HANDLES {
            handles.clear();
        }
        copy(handles.entry(self.thread()).insert_entry(self.open_handle()?).get())
    }

    pub fn network(&self) -> Result<File> {
        let namespace = File::open(self.file("ns/net")).map_err(errno)?;
        self.check_alive().map(|()| namespace)
    }

    /// The CPU that it ran on last.
    pub fn cpu(&self) -> u32 {
        const FIELDS_BETWEEN_NAME_AND_CPU: usize = 36;
        let stat = std::fs::read_to_string(self.file("stat")).unwrap_or_default();
        let mut fields = stat.rsplit(')').next().unwrap_or_default().split_whitespace();
        fields.nth(FIELDS_BETWEEN_NAME_AND_CPU).and_then(|cpu| cpu.parse().ok()).unwrap_or(0)
    }

    /// Its capabilities, which count for nothing if they are another user namespace's.
    fn privileges(&self) -> Result<CapabilitySet> {
        let users = |path: &str| std::fs::metadata(path).map(|namespace| namespace.ino()).ok();
        let is_ours = users(&self.file("ns/user")) == users("/proc/self/ns/user");
        let effective = capabilities(Some(self.pid()?))?.effective;
        self.check_alive().map(|()| if is_ours { effective } else { CapabilitySet::empty() })
    }

    /// Runs `task` in the caller's network namespace and with no capability that the caller lacks,
    /// so that the kernel makes its own checks.
    pub fn impersonate<T: Send>(&self, task: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        let privileges = self.privileges()?;
        in_namespace(&self.network()?, || {
            let mut own = capabilities(None)?;
            own.effective &= privileges;
            set_capabilities(None, own)?;
            task()
        })?
    }
}
