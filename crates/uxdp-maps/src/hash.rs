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
    #[inline(always)]
    pub fn hash(&self, key: &[u8]) -> u64 {
        let block = |state: u64, block: &[u8]| {
            let (mut words, mut state) = (words(block), state);
            for seeds in self.words.as_chunks::<2>().0 {
                let Some(first) = words.next() else { break };
                state ^= fold(first ^ seeds[0], words.next().unwrap_or(0) ^ seeds[1]);
            }
            fold(state ^ self.finish[0], self.finish[1])
        };
        if (1..=BLOCK).contains(&key.len()) { block(0, key) } else { key.chunks(BLOCK).fold(0, block) }
    }
}

/// The little-endian words of `bytes`, the last of them padded with zeros.
#[inline(always)]
pub(crate) fn words(mut bytes: &[u8]) -> impl Iterator<Item = u64> {
    std::iter::from_fn(move || match bytes.split_first_chunk() {
        Some((whole, rest)) => {
            bytes = rest;
            Some(u64::from_le_bytes(*whole))
        }
        None => (!bytes.is_empty()).then(|| word(std::mem::take(&mut bytes), 0)),
    })
}

#[inline(always)]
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
