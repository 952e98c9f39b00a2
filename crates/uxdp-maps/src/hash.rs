//! The tables' hash function: folded 128-bit products of key words and secret seeds.
//!
//! Senders choose the keys, so every factor contains a secret. The products of one block are
//! independent of each other, which keeps the latency at two multiplications for any usual key.

/// Key bytes that are hashed side by side. The compiler inlines keys up to this size.
pub const BLOCK: usize = 64;

/// A map's secret: one word for each word of a block, and two for the finish.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Seeds {
    /// Mixed into the key's words.
    pub words: [u64; BLOCK / 8],
    /// Mixed into the sum of the products.
    pub finish: [u64; 2],
}

impl Seeds {
    pub(crate) fn random() -> std::io::Result<Self> {
        let mut bytes = [0; size_of::<Self>()];
        rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty())?;
        let word = |index| word(&bytes, index);
        Ok(Self { words: std::array::from_fn(word), finish: [word(8), word(9) | 1] })
    }

    /// The hash of a key. The high half picks the bucket, and the low half makes the tag.
    #[inline]
    pub fn hash(&self, key: &[u8]) -> u64 {
        let mut state = 0;
        for block in key.chunks(BLOCK) {
            for pair in 0..block.len().div_ceil(16) {
                let mixed = |index: usize| word(block, index) ^ self.words[index];
                state ^= fold(mixed(2 * pair), mixed(2 * pair + 1));
            }
            state = fold(state ^ self.finish[0], self.finish[1]);
        }
        state
    }
}

fn fold(a: u64, b: u64) -> u64 {
    let product = u128::from(a) * u128::from(b);
    product as u64 ^ (product >> 64) as u64
}

/// The little-endian word at `index`, as if `bytes` went on with zeros.
#[inline]
pub(crate) fn word(bytes: &[u8], index: usize) -> u64 {
    let rest = bytes.get(8 * index..).unwrap_or_default();
    if let Some(whole) = rest.first_chunk() {
        return u64::from_le_bytes(*whole);
    }
    let (low, rest, shift) = match rest.split_first_chunk() {
        Some((half, rest)) => (u32::from_le_bytes(*half), rest, 32),
        None => (0, rest, 0),
    };
    rest.iter().rev().fold(0, |word, byte| word << 8 | u64::from(*byte)) << shift | u64::from(low)
}
