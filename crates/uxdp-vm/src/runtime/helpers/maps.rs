use std::sync::atomic::Ordering::Release;

use smallvec::SmallVec;
use uxdp_maps::{MapKind, RawMap, Result};

use super::call::{Call, Outcome};

#[inline(always)]
pub fn lookup(call: Call<'_>) -> Outcome {
    Ok(call.map(0).lookup(&call.input(1), call.env.cpu) as u64)
}

#[inline(always)]
pub fn lookup_on_cpu(call: Call<'_>) -> Outcome {
    let (map, cpu) = (call.map(0), call.args[2] as u32);
    Ok(if cpu < map.layout().cpus { map.lookup(&call.input(1), cpu) as u64 } else { 0 })
}

#[inline(always)]
pub fn update(call: Call<'_>) -> Outcome {
    call.map(0)
        .update(&call.input(1), &call.input(2), call.args[3], call.env.cpu, call.env.collector)
        .map(|()| 0)
}

#[inline(always)]
pub fn delete(call: Call<'_>) -> Outcome {
    call.map(0).delete(&call.input(1), call.env.collector).map(|()| 0)
}

pub fn push(call: Call<'_>) -> Outcome {
    call.map(0).push(&call.input(1), call.args[2]).map(|()| 0)
}

/// Has `read` fill a value for the second argument.
fn read_value(mut call: Call<'_>, read: impl FnOnce(RawMap<'_>, &mut [u8]) -> Result<()>) -> Outcome {
    let mut value = SmallVec::<[u8; 64]>::from_slice(&call.input(1));
    let outcome = read(call.map(0), &mut value);
    call.output(1, &value);
    outcome.map(|()| 0)
}

pub fn pop(call: Call<'_>) -> Outcome {
    read_value(call, |map, value| map.pop(value))
}

pub fn peek(call: Call<'_>) -> Outcome {
    match call.map(0) {
        map if map.def().kind == MapKind::BloomFilter => map.may_contain(&call.input(1)).map(|()| 0),
        _ => read_value(call, |map, value| map.peek(value)),
    }
}

pub fn lock(call: Call<'_>) -> Outcome {
    uxdp_maps::spin_lock(call.field(0));
    Ok(0)
}

pub fn unlock(call: Call<'_>) -> Outcome {
    call.field(0).store(0, Release);
    Ok(0)
}
