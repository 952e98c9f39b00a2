//! Maps in files, which outlast their process. A file is the map's memory, byte for byte.
//!
//! Whoever uses a file holds a shared lock on it. The last owner to leave seals it with a checksum
//! of all its bytes. After a crash there is no seal, and only the header and the structure can be checked.

use std::fs::File;
use std::io;
use std::mem::offset_of;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use rustix::fs::{FallocateFlags, FlockOperation, flock};

use super::recovery;
use crate::layout::{DATA, Header, Layout, MAGIC, VERSION};
use crate::map::{CollectorRef, next_id};
use crate::region::Region;
use crate::{Collector, CreateError, Map, MapDef, MapKind, RawMap};

/// The seal of a file that is in use, or whose owner died.
const UNSEALED: u64 = 1;
/// The seal of a file at rest, with the checksum in its low half.
const SEALED: u64 = 1 << 32;
/// How long a process that is ending may keep a file.
const TIMEOUT: Duration = Duration::from_secs(2);

/// # Safety
/// Nobody may write these bytes meanwhile, and they must lie in the region.
unsafe fn bytes(region: &Region, range: std::ops::Range<usize>) -> &[u8] {
    // SAFETY: the caller keeps the range inside the region, and keeps writers away while the slice lives.
    unsafe { std::slice::from_raw_parts(region.base().as_ptr().add(range.start), range.len()) }
}

/// # Safety
/// `header` must point to a header's bytes, of which nobody writes these fields meanwhile.
pub(crate) unsafe fn header_checksum(header: *const u8) -> u32 {
    let (start, end) = (offset_of!(Header, def), offset_of!(Header, checksum));
    // SAFETY: the range lies in the header, for which the caller vouches.
    crc32fast::hash(unsafe { std::slice::from_raw_parts(header.add(start), end - start) })
}

/// The CRC-32 of the header up to its seal, then of the number and bytes of each page that is not
/// all zero. So it is the same however a copy of the file stores its holes.
fn content_checksum(region: &Region) -> u64 {
    let (mut crc, page) = (crc32fast::Hasher::new(), DATA as usize);
    // SAFETY: callers hold the file's exclusive lock.
    let all = unsafe { bytes(region, 0..region.len()) };
    crc.update(&all[..offset_of!(Header, state.seal)]);
    for number in
        region.extents(DATA..all.len() as u64).flat_map(|bytes| bytes.start / DATA..bytes.end.div_ceil(DATA))
    {
        let bytes = &all[number as usize * page..][..page];
        if bytes != [0; DATA as usize] {
            crc.update(&number.to_le_bytes());
            crc.update(bytes);
        }
    }
    SEALED | u64::from(crc.finalize())
}

fn map_of(region: &Region) -> RawMap<'_> {
    // SAFETY: callers have made or checked the header.
    unsafe { RawMap::from_address(region.base().as_ptr() as usize) }
}

/// Maps a file whose header is whole, agrees with its size, and is of no older version than `oldest`.
fn open_checked(file: OwnedFd, oldest: u32) -> Result<Region, CreateError> {
    let mut start = [0; 12];
    if rustix::io::pread(&file, &mut start, 0) != Ok(start.len()) || start[..8] != MAGIC {
        return Err(CreateError::Foreign);
    }
    let (version, region) =
        (u32::from_ne_bytes([start[8], start[9], start[10], start[11]]), Region::open(file)?);
    if !(oldest..=VERSION).contains(&version) {
        return Err(CreateError::Version(version));
    }
    let header = region.base().cast::<Header>().as_ptr();
    // SAFETY: the size is checked first, and the kind before it is read as an enum.
    let is_whole = region.len() as u64 >= DATA
        && unsafe {
            (*header).checksum == header_checksum(header.cast())
                && MapKind::from_number((&raw const (*header).def.kind).cast::<u32>().read()).is_some()
                && (*header).def.validate().is_ok()
        };
    let map = is_whole.then(|| map_of(&region)).ok_or(CreateError::Damaged("its header is not whole"))?;
    let (stored, current) = (map.layout(), Layout::of(map.def()));
    let expected = if version == 1 { Layout::of_version_1(map.def()) } else { current };
    if stored.cpus != expected.cpus {
        return Err(CreateError::Cpus(stored.cpus));
    }
    // A migration that was interrupted may have made the file longer.
    if *stored != expected || ![stored.size, current.size].contains(&(region.len() as u64)) {
        return Err(CreateError::Damaged("its size is wrong"));
    }
    Ok(region)
}

/// Brings a file of version 1 to this one, which must then be revived. The entries stay where they are,
/// and the header changes in one write, so the file is whole wherever this is interrupted.
fn migrate(region: Region) -> io::Result<Region> {
    let (file, layout) = (File::from(region.fd().try_clone_to_owned()?), Layout::of(map_of(&region).def()));
    file.set_len(layout.size)?;
    allocate(&file, layout.size)?;
    // SAFETY: the caller holds the file's exclusive lock, and the copy is a whole header.
    let header = unsafe {
        let mut header = region.base().cast::<Header>().read();
        (header.version, header.layout) = (VERSION, layout);
        header.checksum = header_checksum((&raw const header).cast());
        header
    };
    // SAFETY: the fields before `fill` are integers, with no padding between them.
    let bytes = unsafe { std::slice::from_raw_parts((&raw const header).cast(), offset_of!(Header, fill)) };
    file.sync_all()?;
    file.write_all_at(bytes, 0)?;
    Region::open(file.into())
}

/// Maps another process's map. A pinned one gets a lock of its own, which keeps it from being sealed.
pub(crate) fn join(file: OwnedFd) -> Result<Region, CreateError> {
    let region = open_checked(file, VERSION)?;
    if map_of(&region).state().seal.load(SeqCst) == 0 {
        return Ok(region);
    }
    let own =
        File::options().read(true).write(true).open(format!("/proc/self/fd/{}", region.fd().as_raw_fd()))?;
    own.lock_shared()?;
    map_of(&region).state().seal.store(UNSEALED, SeqCst);
    open_checked(own.into(), VERSION)
}

pub(crate) fn seal(region: &Region) {
    let seal = &map_of(region).state().seal;
    if seal.load(SeqCst) == UNSEALED && flock(region.fd(), FlockOperation::NonBlockingLockExclusive).is_ok() {
        seal.store(content_checksum(region), SeqCst);
    }
}

/// Even reading a hole on a full tmpfs is a SIGBUS.
fn allocate(file: impl std::os::fd::AsFd, size: u64) -> io::Result<()> {
    Ok(rustix::io::retry_on_intr(|| rustix::fs::fallocate(&file, FallocateFlags::empty(), 0, size))?)
}

impl Map {
    /// A new map in an empty file. `purpose` is the caller's own, and comes back from [`Pinned::purpose`].
    pub fn create_pinned(file: File, def: MapDef, purpose: u32) -> Result<Self, CreateError> {
        assert!(Pinned::can_hold(def.kind));
        let map = Self::create_in(def, None, purpose, |size| {
            file.lock_shared()?;
            allocate(&file, size).and_then(|()| Region::open(file.into()))
        })?;
        map.raw().state().seal.store(UNSEALED, SeqCst);
        Ok(map)
    }
}

/// A file that has been checked, and not yet changed.
pub struct Pinned(Region);

impl Pinned {
    /// Whether a map of this kind means anything to another process. Slots hold addresses, and events are for the moment.
    pub fn can_hold(kind: MapKind) -> bool {
        !kind.is_fd_map() && kind.storage() != crate::Storage::Ring
    }

    /// Locks and checks a file that is open for writing.
    pub fn inspect(file: File) -> Result<Self, CreateError> {
        let deadline = Instant::now() + TIMEOUT;
        while file.try_lock().is_err() {
            (Instant::now() < deadline).then_some(()).ok_or(CreateError::Busy)?;
            std::thread::sleep(Duration::from_millis(5));
        }
        let region = open_checked(file.into(), 1)?;
        if region.resident() < region.len() as u64 {
            allocate(region.fd(), region.len() as u64)?;
        }
        let map = map_of(&region);
        let seal = map.state().seal.load(SeqCst);
        if seal != UNSEALED && seal != content_checksum(&region) {
            return Err(CreateError::Damaged("its checksum is wrong"));
        }
        match Self::can_hold(map.def().kind) && recovery::is_sound(map, &region) {
            true => Ok(Self(region)),
            false => Err(CreateError::Damaged("its entries do not fit together")),
        }
    }

    /// The definition.
    pub fn def(&self) -> &MapDef {
        map_of(&self.0).def()
    }

    /// What [`Map::create_pinned`] was given.
    pub fn purpose(&self) -> u32 {
        map_of(&self.0).header().purpose
    }

    /// Whether an earlier release wrote it, which cannot open it once it has been adopted.
    pub fn is_outdated(&self) -> bool {
        map_of(&self.0).header().version < VERSION
    }

    /// Makes it this process's map, of the present version.
    pub fn adopt(self) -> Result<Map, CreateError> {
        let header = self.0.base().cast::<Header>().as_ptr();
        map_of(&self.0).state().seal.store(UNSEALED, SeqCst);
        // SAFETY: the exclusive lock keeps every other user away. The seal must not reach a disk after what it no longer covers.
        let map = unsafe {
            (*header).id = next_id();
            rustix::mm::msync(header.cast(), DATA as usize, rustix::mm::MsyncFlags::SYNC)
                .map_err(io::Error::from)?;
            let region = if (*header).version < VERSION { migrate(self.0)? } else { self.0 };
            let map = Map::with(region, CollectorRef::Local(Collector::local()?), None);
            map.revive().map(|()| map).map_err(io::Error::from)?
        };
        flock(map.fd(), FlockOperation::LockShared).map_err(io::Error::from)?;
        Ok(map)
    }
}
