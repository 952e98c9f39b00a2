//! Arrays: every element always exists, and changes in place.

use crate::lock::Caller;
use crate::raw::value::Value;
use crate::{Errno, MapDef, RawMap, Result, flags};

#[inline]
pub(crate) fn index(key: &[u8]) -> u32 {
    u32::from_ne_bytes(*key.first_chunk().expect("an array's key has four bytes"))
}

#[inline]
pub(crate) fn value(map: RawMap<'_>, index: u32) -> Option<Value<'_>> {
    let layout = map.layout();
    // SAFETY: the index is checked, and the area has that many elements.
    (index < map.def().max_entries)
        .then(|| unsafe { Value::new(map, map.at(layout.cpu_areas + u64::from(index) * layout.stride)) })
}

#[inline]
pub(crate) fn update(
    map: RawMap<'_>,
    index: u32,
    from: &[u8],
    update_flags: u64,
    caller: Caller,
) -> Result<()> {
    if update_flags & !flags::LOCK > flags::EXIST {
        return Err(Errno::INVAL);
    }
    let value = value(map, index).ok_or(Errno::TOOBIG)?;
    if update_flags & flags::NOEXIST != 0 {
        return Err(Errno::EXIST);
    }
    if update_flags & flags::LOCK != 0 && map.def().lock_offset == MapDef::ABSENT {
        return Err(Errno::INVAL);
    }
    value.write(from, update_flags, caller);
    value.cancel_timer();
    Ok(())
}
