//! Helpers that read, reshape or steer the frame.

use bytemuck::Pod;
use uxdp_core::Hints;
use uxdp_core::kernel::probes::{SHORT_METADATA, has_only_short_metadata};
use uxdp_core::{Action, Fragment, Frame, MIN_FRAME, Redirect};
use uxdp_maps::{Errno, MapKind, Result};

use super::call::{Call, Outcome};

const MAX_METADATA: usize = 255;
const BROADCAST: u64 = Redirect::BROADCAST as u64;
const EXCLUDE_INGRESS: u64 = Redirect::EXCLUDE_INGRESS as u64;

fn fragments(frame: &mut Frame) -> &mut [Fragment] {
    // SAFETY: a frame's list is its own.
    unsafe { frame.fragments.as_mut() }.map_or(&mut [], |rest| &mut rest.list[..rest.count])
}

/// Forgets the fragments that have become empty.
fn prune(frame: &mut Frame) {
    // SAFETY: a frame's list is its own.
    let Some(rest) = (unsafe { frame.fragments.as_mut() }) else { return };
    let list = rest.list;
    let kept = list[..rest.count].iter().filter(|part| part.len > 0);
    rest.count = rest.list.iter_mut().zip(kept).map(|(slot, part)| *slot = *part).count();
    if rest.count == 0 {
        frame.fragments = std::ptr::null_mut();
    }
}

pub(super) fn total_len(frame: &mut Frame) -> usize {
    frame.linear_len() + fragments(frame).iter().map(|part| part.len as usize).sum::<usize>()
}

/// The stretches of memory that hold `len` bytes of the frame from `offset` on.
pub(super) fn pieces(
    frame: &mut Frame,
    offset: u32,
    len: u32,
) -> Result<impl Iterator<Item = (*mut u8, usize)>> {
    let (mut skip, mut left) = (offset as usize, len as usize);
    if skip.max(left) > 0xffff {
        return Err(Errno::FAULT);
    }
    if skip + left > total_len(frame) {
        return Err(Errno::INVAL);
    }
    let first = (frame.data, frame.linear_len());
    Ok(std::iter::once(first)
        .chain(fragments(frame).iter().map(|part| (part.data, part.len as usize)))
        .filter_map(move |(data, size)| {
            let skipped = skip.min(size);
            let taken = left.min(size - skipped);
            (skip, left) = (skip - skipped, left - taken);
            (taken > 0).then(|| (data.wrapping_add(skipped), taken))
        }))
}

/// Copies between the frame and `buffer`, which may be part of it.
///
/// # Safety
/// `buffer` must be valid, and writable unless `into_frame`.
pub(super) unsafe fn transfer(
    frame: &mut Frame,
    offset: u32,
    buffer: *mut [u8],
    into_frame: bool,
) -> Result<()> {
    let mut next = buffer.cast::<u8>();
    for (piece, len) in pieces(frame, offset, buffer.len() as u32)? {
        let (from, to) = if into_frame { (next, piece) } else { (piece, next) };
        // SAFETY: the pieces lie in the frame, and add up to the buffer's length.
        unsafe { to.copy_from(from, len) };
        next = next.wrapping_add(len);
    }
    Ok(())
}

pub fn copy_bytes<const STORE: bool>(mut call: Call<'_>) -> Outcome {
    let (offset, buffer) = (call.args[1] as u32, call.memory(2));
    // SAFETY: the helper's signature says that the buffer has this length, and may be written by a load.
    unsafe { transfer(call.frame(0), offset, buffer, STORE) }.map(|()| 0)
}

pub fn buffer_len(mut call: Call<'_>) -> Outcome {
    Ok(total_len(call.frame(0)) as u64)
}

pub fn adjust_head(mut call: Call<'_>) -> Outcome {
    let (by, frame) = (call.args[1] as i32 as isize, call.frame(0));
    if by < frame.floor as isize - frame.meta as isize
        || by > frame.linear_len() as isize - MIN_FRAME as isize
    {
        return Err(Errno::INVAL);
    }
    // SAFETY: both limits were checked.
    unsafe { frame.move_head(by, 0) };
    Ok(0)
}

pub fn adjust_meta(mut call: Call<'_>) -> Outcome {
    let (by, frame) = (call.args[1] as i32 as isize, call.frame(0));
    let meta = frame.meta as isize + by;
    if meta < frame.floor as isize || meta > frame.data as isize {
        return Err(Errno::INVAL);
    }
    let len = frame.data as usize - meta as usize;
    if !len.is_multiple_of(4) || len > MAX_METADATA || len > SHORT_METADATA && has_only_short_metadata() {
        return Err(Errno::ACCESS);
    }
    frame.meta = frame.meta.wrapping_offset(by);
    frame.lowest = frame.lowest.min(frame.meta);
    Ok(0)
}

pub fn adjust_tail(mut call: Call<'_>) -> Outcome {
    let (by, frame) = (call.args[1] as i32 as isize, call.frame(0));
    if by < MIN_FRAME as isize - total_len(frame) as isize {
        return Err(Errno::INVAL);
    }
    let mut amount = by.unsigned_abs();
    if by < 0 {
        for part in fragments(frame).iter_mut().rev() {
            let cut = amount.min(part.len as usize);
            (part.len, amount) = (part.len - cut as u32, amount - cut);
        }
        prune(frame);
        frame.end = frame.end.wrapping_sub(amount);
        return Ok(0);
    }
    let linear = (frame.end, frame.ceiling as usize - frame.end as usize);
    let (end, room) = fragments(frame)
        .last()
        .map_or(linear, |last| (last.data.wrapping_add(last.len as usize), (last.room - last.len) as usize));
    if amount > room {
        return Err(Errno::INVAL);
    }
    // SAFETY: the buffer has this much room.
    unsafe { end.write_bytes(0, amount) };
    match fragments(frame).last_mut() {
        Some(last) => last.len += amount as u32,
        None => frame.end = end.wrapping_add(amount),
    }
    Ok(0)
}

pub fn pull_data(mut call: Call<'_>) -> Outcome {
    let (wanted, frame) = (call.args[1] as u32 as usize, call.frame(0));
    let mut missing = wanted.saturating_sub(frame.linear_len());
    let shift = missing.saturating_sub(frame.ceiling as usize - frame.end as usize);
    if wanted > total_len(frame) || shift > frame.meta as usize - frame.floor as usize {
        return Err(Errno::INVAL);
    }
    // SAFETY: the headroom was checked.
    unsafe { frame.move_head(-(shift as isize), frame.linear_len()) };
    let mut end = frame.end.wrapping_sub(shift);
    for part in fragments(frame) {
        let taken = missing.min(part.len as usize);
        // SAFETY: the shift made room for all that is missing.
        unsafe { end.copy_from(part.data, taken) };
        *part = Fragment {
            data: part.data.wrapping_add(taken),
            len: part.len - taken as u32,
            room: part.room - taken as u32,
        };
        (end, missing) = (end.wrapping_add(taken), missing - taken);
    }
    frame.end = end;
    prune(frame);
    Ok(0)
}

/// Adds the carries back in, until the sum has `bits` bits.
fn fold(mut sum: u64, bits: u32) -> u64 {
    while sum >> bits != 0 {
        sum = (sum & ((1 << bits) - 1)) + (sum >> bits);
    }
    sum
}

fn partial_sum(bytes: &[u8], seed: u32) -> u32 {
    fold(uxdp_core::checksum::wide_sum(bytes) + u64::from(seed), 32) as u32
}

pub fn csum_diff(call: Call<'_>) -> Outcome {
    let (from, to, seed) = (&*call.input(0), &*call.input(2), call.args[4] as u32);
    let sum = match (from, to) {
        ([], _) => partial_sum(to, seed).into(),
        (_, []) => (!partial_sum(from, !seed)).into(),
        _ => u64::from(partial_sum(to, seed)) + u64::from(!partial_sum(from, 0)),
    };
    Ok(fold(sum, 16))
}

pub fn redirect(mut call: Call<'_>) -> Outcome {
    if call.args[1] != 0 {
        return Ok(Action::Aborted as u64);
    }
    call.frame(2).redirect = Redirect { map: Redirect::DEVICE, key: call.args[0] as u32, flags: 0 };
    Ok(Action::Redirect as u64)
}

pub fn redirect_map(mut call: Call<'_>) -> Outcome {
    let (map, key, flags) = (call.map(0), call.args[1] as u32, call.args[2]);
    let extra = if matches!(map.def().kind, MapKind::DevMap | MapKind::DevMapHash) {
        BROADCAST | EXCLUDE_INGRESS
    } else {
        0
    };
    if flags & !(3 | extra) != 0 || !map.def().kind.holds_destinations() {
        return Ok(Action::Aborted as u64);
    }
    if flags & BROADCAST == 0 && map.lookup(&key.to_ne_bytes(), 0).is_null() {
        call.frame(3).redirect = Redirect::default();
        return Ok(flags & 3);
    }
    call.frame(3).redirect = Redirect {
        map: map.address() as u64,
        key,
        flags: if flags & BROADCAST == 0 { 0 } else { flags as u32 },
    };
    Ok(Action::Redirect as u64)
}

/// Answers the kfunc with this place in [`Hints::KFUNCS`]. As drivers do, it writes its `values` only on success.
fn answer_hint<T: Pod, const N: usize>(
    mut call: Call<'_>,
    kfunc: usize,
    values: fn(Hints) -> [T; N],
) -> Outcome {
    let frame = std::ptr::from_ref(call.frame(0));
    let hints = call.env.hints.of(frame);
    if hints.results[kfunc] == 0 {
        (1..)
            .zip(values(hints))
            .for_each(|(argument, value)| call.output(argument, bytemuck::bytes_of(&value)));
    }
    Ok(hints.results[kfunc] as u64)
}

pub fn rx_timestamp(call: Call<'_>) -> Outcome {
    answer_hint(call, 0, |hints| [hints.timestamp])
}

pub fn rx_hash(call: Call<'_>) -> Outcome {
    answer_hint(call, 1, |hints| [hints.hash, hints.hash_type])
}

pub fn rx_vlan_tag(call: Call<'_>) -> Outcome {
    answer_hint(call, 2, |hints| [hints.vlan_protocol, hints.vlan_tci])
}
