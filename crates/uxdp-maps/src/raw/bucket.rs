//! Compares all the slots of a bucket at once.

use crate::layout::{Bucket, LANES};

/// A set of a bucket's lanes. It iterates from the lowest.
#[derive(Clone, Copy)]
pub(crate) struct Lanes(u32);

impl Lanes {
    #[inline(always)]
    pub fn with(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    #[inline(always)]
    pub fn without(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }
}

impl Iterator for Lanes {
    type Item = usize;

    #[inline(always)]
    fn next(&mut self) -> Option<usize> {
        let lane = (self.0 != 0).then(|| self.0.trailing_zeros() as usize)?;
        self.0 &= self.0 - 1;
        Some(lane)
    }
}

/// A bucket's words, each as it was at some moment.
pub(crate) struct Snapshot([u32; LANES + 1]);

impl Bucket {
    /// As if each word were loaded with sequential consistency.
    #[inline(always)]
    pub(crate) fn snapshot(&self) -> Snapshot {
        #[cfg(miri)]
        return Snapshot(std::array::from_fn(|lane| {
            self.slots.get(lane).unwrap_or(&self.overflow).load(std::sync::atomic::Ordering::SeqCst)
        }));
        #[cfg(not(miri))]
        // SAFETY: a bucket is 32 aligned bytes. On x86 such a load tears no word and has the order of a sequentially
        // consistent one, and the compiler does not move this block across atomic accesses.
        unsafe {
            let (low, high): (std::arch::x86_64::__m128i, _);
            std::arch::asm!(
                "movdqa {low}, [{bucket}]",
                "movdqa {high}, [{bucket} + 16]",
                bucket = in(reg) self,
                low = out(xmm_reg) low,
                high = out(xmm_reg) high,
                options(nostack, preserves_flags),
            );
            Snapshot(std::mem::transmute::<[std::arch::x86_64::__m128i; 2], [u32; LANES + 1]>([low, high]))
        }
    }
}

impl Snapshot {
    /// The slots whose bits under `mask` are `value`.
    #[inline(always)]
    pub fn lanes(&self, mask: u32, value: u32) -> Lanes {
        use std::arch::x86_64::*;
        // SAFETY: every x86-64 processor has SSE2, and any bytes are valid vectors.
        let [low, high] = unsafe {
            let (mask, value) = (_mm_set1_epi32(mask as i32), _mm_set1_epi32(value as i32));
            let matches =
                |half| _mm_movemask_ps(_mm_castsi128_ps(_mm_cmpeq_epi32(_mm_and_si128(half, mask), value)));
            let [low, high] = std::mem::transmute::<[u32; LANES + 1], [__m128i; 2]>(self.0);
            [matches(low), matches(high)]
        };
        Lanes((low | high << 4) as u32 & ((1 << LANES) - 1))
    }

    /// The slots that hold exactly `word`.
    #[inline(always)]
    pub fn holding(&self, word: u32) -> Lanes {
        self.lanes(u32::MAX, word)
    }
}
