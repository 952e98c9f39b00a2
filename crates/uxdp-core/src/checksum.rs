//! The Internet checksum.

/// Adds the carries back in.
#[inline]
pub fn fold(mut sum: u64) -> u16 {
    while sum >> 16 != 0 {
        sum = (sum & 0xffff) + (sum >> 16);
    }
    sum as u16
}

/// The sum of little-endian 32-bit words, with its carries.
#[inline]
pub fn wide_sum(bytes: &[u8]) -> u64 {
    let (words, rest) = bytes.as_chunks();
    let last = rest.iter().rev().fold(0, |word, byte| word << 8 | u64::from(*byte));
    words.iter().map(|word| u64::from(u32::from_le_bytes(*word))).sum::<u64>() + last
}

/// The one's complement sum of big-endian words.
#[inline]
pub fn sum(bytes: &[u8]) -> u16 {
    fold(wide_sum(bytes)).swap_bytes()
}

/// The sum of a TCP or UDP pseudo-header, from both addresses and the segment's length.
#[inline]
pub fn pseudo_header(addresses: &[u8], protocol: u8, len: usize) -> u16 {
    fold(u64::from(sum(addresses)) + u64::from(protocol) + len as u64)
}

/// The checksum field for a segment with this sum. It is never zero, which would mean "none" in UDP.
#[inline]
pub fn field(sum: u16) -> [u8; 2] {
    if sum == u16::MAX { sum } else { !sum }.to_be_bytes()
}
