//! Queues and stacks: a circular buffer under the writer's lock.
//!
//! Both ends share one word, so a writer that dies has made all of its change or none.

use std::sync::atomic::Ordering::*;

use crate::layout::DATA;
use crate::lock::{Caller, writer_lock};
use crate::raw::value::copy_words;
use crate::{Errno, MapKind, RawMap, Result, flags};

/// The position of the oldest element, and how many there are.
fn ends(map: RawMap<'_>) -> (u64, u64) {
    let word = map.state().produced.load(Acquire);
    (word >> 32, word & u64::from(u32::MAX))
}

fn set_ends(map: RawMap<'_>, oldest: u64, len: u64) {
    map.state().produced.store(wrap(map, oldest) << 32 | len, Release);
}

fn wrap(map: RawMap<'_>, position: u64) -> u64 {
    let places = u64::from(map.def().max_entries) + 1;
    if position < places { position } else { position % places }
}

fn element(map: RawMap<'_>, position: u64) -> *mut u8 {
    map.at(DATA + wrap(map, position) * map.layout().stride)
}

fn read(map: RawMap<'_>, position: u64, into: &mut [u8]) {
    let into = &mut into[..map.def().value_size as usize];
    // SAFETY: the element and the slice both have a value's size.
    unsafe { copy_words(element(map, position), into.as_mut_ptr(), into.len()) };
}

pub(crate) fn is_sound(map: RawMap<'_>) -> bool {
    let (oldest, len) = ends(map);
    oldest.max(len) <= map.def().max_entries.into()
}

pub(crate) fn len(map: RawMap<'_>) -> u32 {
    ends(map).1 as u32
}

pub(crate) fn push(map: RawMap<'_>, value: &[u8], push_flags: u64, caller: Caller) -> Result<()> {
    if !matches!(push_flags, flags::ANY | flags::EXIST) {
        return Err(Errno::INVAL);
    }
    let _guard = writer_lock(&map.state().lock, caller)?;
    let (oldest, len) = ends(map);
    let full = len == u64::from(map.def().max_entries);
    if full && push_flags != flags::EXIST {
        return Err(Errno::TOOBIG);
    }
    let value = &value[..map.def().value_size as usize];
    // SAFETY: the element and the slice both have a value's size.
    unsafe { copy_words(value.as_ptr(), element(map, oldest + len), value.len()) };
    set_ends(map, oldest + u64::from(full), len + u64::from(!full));
    Ok(())
}

pub(crate) fn take(map: RawMap<'_>, into: &mut [u8], remove: bool, caller: Caller) -> Result<()> {
    let _guard = writer_lock(&map.state().lock, caller)?;
    let (oldest, len) = ends(map);
    if len == 0 {
        into.fill(0);
        return Err(Errno::NOENT);
    }
    let first_in_first_out = map.def().kind == MapKind::Queue;
    read(map, if first_in_first_out { oldest } else { oldest + len - 1 }, into);
    if remove {
        set_ends(map, oldest + u64::from(first_in_first_out), len - 1);
    }
    Ok(())
}

/// Every element, oldest first.
pub(crate) fn elements(map: RawMap<'_>) -> Result<Vec<Vec<u8>>> {
    let _guard = writer_lock(&map.state().lock, Caller::ControlPlane)?;
    let (oldest, len) = ends(map);
    let copy = |position| {
        let mut value = vec![0; map.def().value_size as usize];
        read(map, position, &mut value);
        value
    };
    Ok((oldest..oldest + len).map(copy).collect())
}
