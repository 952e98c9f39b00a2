//! A TAP device: frames that are written to it reach the host's stack.

use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::OnceLock;

use uxdp_core::kernel::open_tap;
use uxdp_core::{Action, Burst, Packet};

use super::Interface;
use super::gro::{Segment, Train, VNET_HEADER};
use super::metadata::Restorer;
use super::writes::write_each;
use crate::{Counters, DropReason};

/// A segment looks for its flow among this many of the writes before it.
const OPEN_FLOWS: usize = 8;

/// The frames of a burst that are for the host.
pub fn passed(burst: &mut Burst) -> Vec<Packet<'_>> {
    burst.packets().filter(|packet| packet.action() == Action::Pass).collect()
}

/// What one write hands to the host: a frame, or merged segments of which it is the first.
struct Write<'a> {
    packet: &'a Packet<'a>,
    train: Option<Train<'a>>,
    /// The payloads of the other segments.
    more: Vec<&'a [u8]>,
}

/// Groups frames into writes. Each flow keeps its order, and no frame overtakes one that is no plain TCP segment.
fn group<'a>(packets: &'a [Packet<'a>], merges: bool) -> Vec<Write<'a>> {
    let mut writes = Vec::<Write<'a>>::with_capacity(packets.len());
    for packet in packets {
        let is_plain = merges && packet.metadata().is_empty() && packet.size() == packet.data().len();
        let segment = is_plain.then(|| Segment::parse(packet.data())).flatten();
        let recent = writes.iter_mut().rev().take(OPEN_FLOWS);
        let mut trains = recent.map_while(|write| Some((write.train.as_mut()?, &mut write.more)));
        if let Some(segment) = &segment
            && let Some((train, more)) = trains.find(|(train, _)| train.first.flow() == segment.flow())
            && train.join(segment)
        {
            more.push(segment.payload());
        } else {
            writes.push(Write { packet, train: segment.map(Train::new), more: Vec::new() });
        }
    }
    writes
}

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

    /// What goes before a write's frames, and in place of the first one's headers if they are merged.
    fn prefix(&self, write: &Write<'_>) -> Option<Vec<u8>> {
        match write.packet.metadata() {
            [] => write.train.as_ref()?.headers(),
            metadata => Some([&[0; VNET_HEADER][..], &self.restorer()?.header(metadata), metadata].concat()),
        }
    }

    /// Returns how many of the frames the host has taken.
    fn write(&self, packets: &[Packet<'_>], merges: bool) -> usize {
        let writes = group(packets, merges);
        let prefixes: Vec<_> = writes.iter().map(|write| self.prefix(write)).collect();
        let (mut parts, mut ranges) =
            (Vec::with_capacity(2 * packets.len()), Vec::with_capacity(writes.len()));
        for (Write { packet, train, more }, prefix) in writes.iter().zip(&prefixes) {
            let start = parts.len();
            parts.push(IoSlice::new(prefix.as_deref().unwrap_or(&[0; VNET_HEADER])));
            match train.as_ref().filter(|_| !more.is_empty()) {
                Some(train) => {
                    parts.extend([train.first.payload()].iter().chain(more).map(|bytes| IoSlice::new(bytes)))
                }
                None => parts.extend(packet.buffers().map(IoSlice::new)),
            }
            ranges.push(start..parts.len());
        }
        let (vectors, mut taken) = (Vec::from_iter(ranges.into_iter().map(|range| &parts[range])), 0);
        write_each(self.as_fd(), &vectors, |index| taken += 1 + writes[index].more.len());
        taken
    }

    /// Hands frames to the host, if there is a device, and counts them. With `merges` it does the work of GRO.
    pub fn pass(tap: Option<&Self>, packets: &[Packet<'_>], merges: bool, counters: &Counters) {
        let taken = tap.map_or(0, |tap| tap.write(packets, merges));
        counters.add_passed(taken as u64);
        counters.add_drops(DropReason::NoHost, (packets.len() - taken) as u64);
    }

    /// The next frame that the kernel has sent out through the device, or as much of it as fits.
    pub fn read<'a>(&self, buffer: &'a mut [u8]) -> Option<&'a [u8]> {
        // The device has no offloads, so the header says nothing.
        let len =
            rustix::io::readv(&self.fd, &mut [&mut [0; VNET_HEADER], &mut *buffer].map(IoSliceMut::new))
                .ok()?;
        buffer.get(..len.checked_sub(VNET_HEADER)?)
    }
}
