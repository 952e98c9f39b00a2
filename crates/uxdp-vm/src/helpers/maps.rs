use std::sync::atomic::Ordering::Release;

use super::call::{Call, Outcome};

#[inline(always)]
pub fn lookup(call: Call<'_>) -> Outcome {
    Ok(call.map(0).lookup(call.input(1), call.env.cpu) as u64)
}

#[inline(always)]
pub fn lookup_on_cpu(call: Call<'_>) -> Outcome {
    let (map, cpu) = (call.map(0), call.args[2] as u32);
    Ok(if cpu < map.layout().cpus { map.lookup(call.input(1), cpu) as u64 } else { 0 })
}

#[inline(always)]
pub fn update(call: Call<'_>) -> Outcome {
    call.map(0).update(call.input(1), call.input(2), call.args[3], call.env.cpu, call.env.domain).map(|()| 0)
}

#[inline(always)]
pub fn delete(call: Call<'_>) -> Outcome {
    call.map(0).delete(call.input(1), call.env.domain).map(|()| 0)
}

pub fn push(call: Call<'_>) -> Outcome {
    call.map(0).push(call.input(1), call.args[2]).map(|()| 0)
}

pub fn pop(mut call: Call<'_>) -> Outcome {
    call.map(0).pop(call.output(1)).map(|()| 0)
}

pub fn peek(mut call: Call<'_>) -> Outcome {
    let map = call.map(0);
    if map.def().kind == uxdp_maps::MapKind::BloomFilter {
        map.may_contain(call.input(1))
    } else {
        map.peek(call.output(1))
    }
    .map(|()| 0)
}

pub fn lock(call: Call<'_>) -> Outcome {
    uxdp_maps::spin_lock(call.field(0));
    Ok(0)
}

pub fn unlock(call: Call<'_>) -> Outcome {
    call.field(0).store(0, Release);
    Ok(0)
}
