//! A TAP device: frames that are written to it reach the host's stack.

use std::io::{self, IoSlice};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use rustix::fs::{Mode, OFlags};
use uxdp_core::{MAX_FRAGMENTS, Packet};

use super::interface::{Interface, request_for};
use crate::{Counters, DropReason};

/// Any number of workers may use it at once. Unless it was made persistent beforehand, it goes with the process.
pub struct Tap {
    fd: OwnedFd,
    pub interface: Interface,
}

impl AsFd for Tap {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl Tap {
    /// Makes the device, or joins a persistent one. `EBUSY` means that another process has it.
    pub fn open(name: &str) -> io::Result<Self> {
        let fd = rustix::fs::open(
            "/dev/net/tun",
            OFlags::RDWR | OFlags::CLOEXEC | OFlags::NONBLOCK,
            Mode::empty(),
        )?;
        let mut request = request_for(name);
        request.ifr_ifru.ifru_flags = (libc::IFF_TAP | libc::IFF_NO_PI) as i16;
        // SAFETY: this call takes a `struct ifreq`.
        if unsafe { libc::ioctl(fd.as_raw_fd(), libc::TUNSETIFF, &mut request) } < 0 {
            return Err(io::Error::last_os_error());
        }
        Ok(Self { fd, interface: Interface::find(name).map_err(io::Error::other)? })
    }

    /// Hands a frame to the host, if there is a device, and counts it.
    pub fn pass(tap: Option<&Self>, packet: &Packet<'_>, counters: &Counters) {
        let mut parts = [IoSlice::new(&[]); 1 + MAX_FRAGMENTS];
        let count =
            parts.iter_mut().zip(packet.buffers()).map(|(part, bytes)| *part = IoSlice::new(bytes)).count();
        match tap.map(|tap| rustix::io::writev(&tap.fd, &parts[..count])) {
            Some(Ok(_)) => counters.add_passed(1),
            _ => counters.add_drops(DropReason::NoHost, 1),
        }
    }

    /// The next frame that the kernel has sent out through the device, or as much of it as fits.
    pub fn read<'a>(&self, buffer: &'a mut [u8]) -> Option<&'a [u8]> {
        let len = rustix::io::read(&self.fd, &mut *buffer).ok()?;
        buffer.get(..len)
    }
}
