//! Ring buffers and perf events.

use uxdp_maps::{Errno, Result, Ring};

use super::call::{Call, Outcome};
use super::packet;

const WAKEUP_FLAGS: u64 = 3;
const CURRENT_CPU: u32 = u32::MAX;

pub(super) fn ring<'a>(call: &Call<'a>, index: usize) -> Result<Ring<'a>> {
    call.map(index).ring().ok_or(Errno::INVAL)
}

pub fn output(call: Call<'_>) -> Outcome {
    if call.args[3] & !WAKEUP_FLAGS != 0 {
        return Err(Errno::INVAL);
    }
    let data = call.memory(1);
    let record = ring(&call, 0)?.reserve(data.len() as u64, call.env.cpu).ok_or(Errno::AGAIN)?;
    // SAFETY: the record was just reserved with the buffer's length.
    unsafe {
        record.copy_from(data.cast(), data.len());
        Ring::commit(record, false);
    }
    Ok(0)
}

pub fn reserve(call: Call<'_>) -> Outcome {
    let ring = ring(&call, 0).ok().filter(|_| call.args[2] == 0);
    Ok(ring.and_then(|ring| ring.reserve(call.args[1], call.env.cpu)).map_or(0, |record| record as u64))
}

pub fn commit<const DISCARD: bool>(call: Call<'_>) -> Outcome {
    // SAFETY: the helper's signature says that this is a record that is reserved and not yet committed.
    unsafe { Ring::commit(call.args[0] as *mut u8, DISCARD) };
    Ok(0)
}

pub fn query(call: Call<'_>) -> Outcome {
    let ring = ring(&call, 0)?;
    let (consumed, produced) = ring.positions();
    Ok([produced - consumed, ring.capacity(), consumed, produced]
        .get(call.args[1] as usize)
        .copied()
        .unwrap_or(0))
}

pub fn perf_output(mut call: Call<'_>) -> Outcome {
    let (ring, flags, own, cpu) = (ring(&call, 1)?, call.args[2], call.memory(3), call.env.cpu);
    let index = if flags as u32 == CURRENT_CPU { cpu } else { flags as u32 };
    let from_frame = (flags >> 32) as usize;
    match () {
        () if from_frame >= 1 << 20 => return Err(Errno::INVAL),
        () if from_frame > packet::total_len(call.frame(0)) => return Err(Errno::FAULT),
        () if index >= call.map(1).def().max_entries => return Err(Errno::TOOBIG),
        () if !ring.has_consumer() || index >= uxdp_maps::possible_cpus() => return Err(Errno::NOENT),
        () if index != cpu => return Err(Errno::OPNOTSUPP),
        () => {}
    }
    let record = ring.reserve((own.len() + from_frame) as u64, cpu).ok_or(Errno::NOSPC)?;
    // SAFETY: the record was just reserved with room for both parts.
    unsafe {
        record.copy_from(own.cast(), own.len());
        let copied = packet::transfer(
            call.frame(0),
            0,
            std::ptr::slice_from_raw_parts_mut(record.add(own.len()), from_frame),
            false,
        );
        Ring::commit(record, copied.is_err());
        copied.map(|()| 0).map_err(|_| Errno::TOOBIG)
    }
}
