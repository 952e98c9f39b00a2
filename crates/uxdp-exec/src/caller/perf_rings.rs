//! Reads arguments that lie in a caller's perf buffer, as a key from an event does.
//!
//! Since Linux 6.14 no other process can read such a mapping, and nothing says which event it is
//! of. But libbpf maps each buffer just before it stores its descriptor in a map.

use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd};

use parking_lot::Mutex;

use crate::caller::Caller;

const PERF_EVENT_IOC_ID: libc::Ioctl = 0x8008_2407;
const MAX_RINGS: usize = 4096;

#[derive(Clone)]
struct Ring {
    addresses: Range<u64>,
    descriptor: u32,
    /// The kernel's id, which tells if the descriptor is still the same event.
    event: u64,
}

#[derive(Default)]
pub struct PerfRings(Mutex<Vec<Ring>>);

fn event(caller: &Caller<'_>, descriptor: u32) -> Option<(OwnedFd, u64)> {
    let (fd, mut id) = (caller.descriptor(descriptor).ok()?, 0);
    let is_event = std::fs::read_link(format!("/proc/self/fd/{}", fd.as_raw_fd()))
        .ok()?
        .ends_with("anon_inode:[perf_event]");
    // SAFETY: on an event, this request writes one number.
    (is_event && unsafe { libc::ioctl(fd.as_raw_fd(), PERF_EVENT_IOC_ID, &mut id) } == 0).then_some((fd, id))
}

fn mappings(caller: &Caller<'_>) -> Vec<Range<u64>> {
    let range = |line: &str| {
        let (start, end) = line.split(' ').next()?.split_once('-')?;
        Some(u64::from_str_radix(start, 16).ok()?..u64::from_str_radix(end, 16).ok()?)
    };
    let maps = std::fs::read_to_string(caller.file("maps")).unwrap_or_default();
    maps.lines().filter(|line| line.ends_with(" anon_inode:[perf_event]")).filter_map(range).collect()
}

impl PerfRings {
    /// The caller's event whose buffer has this address, and that buffer's addresses.
    fn find(&self, caller: &Caller<'_>, address: u64) -> Option<(OwnedFd, Range<u64>)> {
        let rings: Vec<_> =
            self.0.lock().iter().filter(|ring| ring.addresses.contains(&address)).cloned().collect();
        let open = |ring: Ring| {
            Some((event(caller, ring.descriptor).filter(|(_, id)| *id == ring.event)?.0, ring.addresses))
        };
        rings.into_iter().find_map(open)
    }

    /// Notes that a descriptor goes into a map. If just one mapping is new, it is that event's.
    pub fn note(&self, caller: &Caller<'_>, descriptor: u32) {
        let Some((_, event)) = event(caller, descriptor) else { return };
        let mut new = mappings(caller);
        new.retain(|addresses| self.find(caller, addresses.start).is_none());
        let mut rings = self.0.lock();
        if let ([addresses], false) = (&new[..], rings.iter().any(|ring| ring.event == event)) {
            rings.insert(0, Ring { addresses: addresses.clone(), descriptor, event });
            rings.truncate(MAX_RINGS);
        }
    }

    /// Copies as much as lies in a known buffer, and returns how much that is.
    pub fn read(&self, caller: &Caller<'_>, address: u64, into: &mut [u8]) -> Option<usize> {
        let (fd, addresses) =
            self.find(caller, address).filter(|(_, addresses)| mappings(caller).contains(addresses))?;
        let ring = memmap2::MmapOptions::new()
            .len((addresses.end - addresses.start) as usize)
            .map_raw_read_only(&fd)
            .ok()?;
        let len = into.len().min((addresses.end - address) as usize);
        // SAFETY: the range lies inside the mapping, and the caller has not yet given these bytes back to the kernel.
        unsafe { into.as_mut_ptr().copy_from(ring.as_ptr().add((address - addresses.start) as usize), len) };
        Some(len)
    }
}
