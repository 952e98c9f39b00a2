//! The Internet checksum.

/// Adds the carries back in.
#[inline]
pub fn fold(sum: u64) -> u16 {
    // A word plus its own halves swapped has their sum, with the carry, in its high half.
    let half = (sum.wrapping_add(sum.rotate_left(32)) >> 32) as u32;
    (half.wrapping_add(half.rotate_left(16)) >> 16) as u16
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

/// Like [`sum`], for bytes that are enough to pay for a call: with AVX2 where the processor has it.
pub fn long_sum(bytes: &[u8]) -> u16 {
    #[target_feature(enable = "avx2")]
    fn with_avx2(bytes: &[u8]) -> u16 {
        sum(bytes)
    }
    // SAFETY: the processor has the feature.
    if is_x86_feature_detected!("avx2") { unsafe { with_avx2(bytes) } } else { sum(bytes) }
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

/// Where the checksum is in a UDP header.
pub const UDP_FIELD: usize = 6;

/// Where UDP's header starts in a frame that has no VLAN tag, IP option or extension header.
#[inline]
pub fn udp_start(frame: &[u8]) -> usize {
    if frame[12] == 0x08 { 34 } else { 54 }
}

/// Finishes the checksum of such a frame, whose field has only the sum of the pseudo-header.
pub fn finish_udp(frame: &mut [u8]) {
    let start = udp_start(frame);
    let finished = field(long_sum(&frame[start..]));
    frame[start + UDP_FIELD..][..2].copy_from_slice(&finished);
}
