//! Bloom filters, with the kernel's size and hash (Bob Jenkins's lookup3), so that under
//! `BPF_F_ZERO_SEED` even the false positives are the kernel's.

use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use crate::layout::{DATA, bloom_hashes};
use crate::{Errno, RawMap, Result, flags};

pub(crate) fn bytes(map: RawMap<'_>) -> &[AtomicU8] {
    // SAFETY: the layout has this many bits there.
    unsafe { std::slice::from_raw_parts(map.at(DATA).cast(), map.layout().span as usize / 8) }
}

#[inline]
fn places<'a>(map: RawMap<'a>, value: &[u8]) -> impl Iterator<Item = (&'a AtomicU8, u8)> {
    let seed = if map.def().flags & flags::ZERO_SEED != 0 { 0 } else { map.header().seeds.words[0] as u32 };
    // The last block is the same in every round, and is the only one that needs padding.
    let (blocks, last) = value.split_at(value.len().saturating_sub(1) / 12 * 12);
    let (low, high) = (crate::hash::word(last, 0), crate::hash::word(last, 1));
    let start = 0xdead_beef_u32.wrapping_add(value.len() as u32).wrapping_add(seed);
    (0..bloom_hashes(map.def())).map(move |round| {
        let hash = lookup3(
            start.wrapping_add(round),
            blocks.as_chunks().0,
            [low as u32, (low >> 32) as u32, high as u32],
        );
        let bit = u64::from(hash) & (map.layout().span - 1);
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

#[inline]
fn lookup3(start: u32, blocks: &[[u8; 12]], last: [u32; 3]) -> u32 {
    let add =
        |[a, b, c]: [u32; 3], [x, y, z]: [u32; 3]| [a.wrapping_add(x), b.wrapping_add(y), c.wrapping_add(z)];
    // Each step changes the first word by the third, and then the words move round.
    let mix = |[a, b, c]: [u32; 3], turn| [b, c.wrapping_add(b), a.wrapping_sub(c) ^ c.rotate_left(turn)];
    let finish = |[a, b, c]: [u32; 3], turn| [b, (c ^ b).wrapping_sub(b.rotate_left(turn)), a];
    let absorb = |state, block: &[u8; 12]| {
        [4, 6, 8, 16, 19, 4].into_iter().fold(add(state, bytemuck::cast(*block)), mix)
    };
    let state = add(blocks.iter().fold([start; 3], absorb), last);
    [14, 11, 25, 16, 4, 14, 24].into_iter().fold(state, finish)[1]
}
