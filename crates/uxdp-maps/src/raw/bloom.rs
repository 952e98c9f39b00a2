//! Bloom filters, with the kernel's size and hash (Bob Jenkins's lookup3), so that under
//! `BPF_F_ZERO_SEED` even the false positives are the kernel's.

use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use crate::layout::{DATA, bloom_hashes};
use crate::{Errno, RawMap, Result, flags};

pub(crate) fn bytes(map: RawMap<'_>) -> &[AtomicU8] {
    // SAFETY: the layout has this many bits there.
    unsafe { std::slice::from_raw_parts(map.at(DATA).cast(), map.layout().span as usize / 8) }
}

fn places<'a>(map: RawMap<'a>, value: &[u8]) -> impl Iterator<Item = (&'a AtomicU8, u8)> {
    let seed = if map.def().flags & flags::ZERO_SEED != 0 { 0 } else { map.header().seeds.words[0] as u32 };
    (0..bloom_hashes(map.def())).map(move |round| {
        let bit = u64::from(lookup3(value, seed.wrapping_add(round))) & (map.layout().span - 1);
        (&bytes(map)[bit as usize / 8], 1 << (bit % 8))
    })
}

pub(crate) fn add(map: RawMap<'_>, value: &[u8], push_flags: u64) -> Result<()> {
    if push_flags != flags::ANY {
        return Err(Errno::INVAL);
    }
    places(map, value).for_each(|(byte, bit)| _ = byte.fetch_or(bit, Relaxed));
    Ok(())
}

pub(crate) fn test(map: RawMap<'_>, value: &[u8]) -> Result<()> {
    places(map, value).all(|(byte, bit)| byte.load(Relaxed) & bit != 0).then_some(()).ok_or(Errno::NOENT)
}

fn lookup3(bytes: &[u8], seed: u32) -> u32 {
    let mut state = [0xdead_beef_u32.wrapping_add(bytes.len() as u32).wrapping_add(seed); 3];
    for (number, block) in bytes.chunks(12).enumerate() {
        if number > 0 {
            for (step, turn) in [4, 6, 8, 16, 19, 4].into_iter().enumerate() {
                let (x, y, z) = (step % 3, (step + 1) % 3, (step + 2) % 3);
                state[x] = state[x].wrapping_sub(state[z]) ^ state[z].rotate_left(turn);
                state[z] = state[z].wrapping_add(state[y]);
            }
        }
        for (sum, word) in state.iter_mut().zip(block.chunks(4)) {
            *sum = sum.wrapping_add(crate::hash::word(word, 0) as u32);
        }
    }
    for (step, turn) in [14, 11, 25, 16, 4, 14, 24].into_iter().enumerate() {
        let (x, y) = ((step + 2) % 3, (step + 1) % 3);
        state[x] = (state[x] ^ state[y]).wrapping_sub(state[y].rotate_left(turn));
    }
    state[2]
}
