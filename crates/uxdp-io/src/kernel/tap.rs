//! A TAP device: frames that are written to it reach the host's stack.

use std::io::{self, IoSlice};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::OnceLock;

use uxdp_core::kernel::open_tap;
use uxdp_core::{MAX_FRAGMENTS, Packet};

use super::Interface;
use super::metadata::Restorer;
use crate::{Counters, DropReason};

/// Any number of workers may use it at once. Unless it was made persistent beforehand, it goes with the process.
pub struct Tap {
    fd: OwnedFd,
    pub interface: Interface,
    /// It is attached for the first frame that has metadata, so that no other pays for it.
    restorer: OnceLock<Option<Restorer>>,
}

impl AsFd for Tap {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl Tap {
    /// Makes the device, or joins a persistent one. `EBUSY` means that another process has it.
    pub fn open(name: &str) -> io::Result<Self> {
        let (fd, _) = open_tap(name)?;
        Ok(Self {
            fd,
            interface: Interface::find(name).map_err(io::Error::other)?,
            restorer: OnceLock::new(),
        })
    }

    fn restorer(&self) -> Option<&Restorer> {
        let warn = |error: &_| {
            log::warn!("{}: the host gets passed frames without their metadata: {error}", self.interface)
        };
        self.restorer.get_or_init(|| Restorer::attach(&self.interface).inspect_err(warn).ok()).as_ref()
    }

    fn write(&self, packet: &Packet<'_>) -> rustix::io::Result<usize> {
        let (mut parts, metadata) = ([IoSlice::new(&[]); 3 + MAX_FRAGMENTS], packet.metadata());
        let header = if metadata.is_empty() {
            None
        } else {
            self.restorer().map(|restorer| restorer.header(metadata))
        };
        let all = header.iter().flat_map(|header| [header, metadata]).chain(packet.buffers());
        let count = parts.iter_mut().zip(all).map(|(part, bytes)| *part = IoSlice::new(bytes)).count();
        rustix::io::writev(&self.fd, &parts[..count])
    }

    /// Hands a frame to the host, if there is a device, and counts it.
    pub fn pass(tap: Option<&Self>, packet: &Packet<'_>, counters: &Counters) {
        match tap.map(|tap| tap.write(packet)) {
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
