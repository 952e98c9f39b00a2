//! Finishes the TCP and UDP checksums that a local sender left to the hardware.
//!
//! On a virtual link there is none, and the kernel's note of the debt does not reach userspace. The
//! sign is a checksum field that holds the sum of the pseudo-header. Where a finished checksum
//! happens to equal that, it comes out the same.

use uxdp_core::Burst;
use uxdp_core::checksum::{self, fold, pseudo_header, sum};

fn word(bytes: &[u8], at: usize) -> Option<usize> {
    bytes.get(at..)?.first_chunk().map(|word| u16::from_be_bytes(*word).into())
}

/// The bytes that an unfinished checksum covers, and where it lies.
fn unfinished(frame: &[u8]) -> Option<(std::ops::Range<usize>, usize)> {
    let tags = (0..2).take_while(|tag| matches!(word(frame, 12 + 4 * tag), Some(0x8100 | 0x88a8))).count();
    let (start, ip) = (14 + 4 * tags, frame.get(14 + 4 * tags..)?);
    let (addresses, protocol, header, total) = match word(frame, start - 2)? {
        0x0800 if word(ip, 6)? & 0x3fff == 0 => {
            (ip.get(12..20)?, ip[9], 4 * usize::from(ip[0] & 15), word(ip, 2)?)
        }
        0x86dd => {
            let (addresses, mut protocol, mut header) = (ip.get(8..40)?, ip[6], 40);
            // Hop-by-hop and destination options.
            while matches!(protocol, 0 | 60) {
                (protocol, header) = (*ip.get(header)?, header + 8 + 8 * usize::from(*ip.get(header + 1)?));
            }
            (addresses, protocol, header, 40 + word(ip, 4)?)
        }
        _ => return None,
    };
    let field = match protocol {
        6 => header + 16,
        17 => header + 6,
        _ => return None,
    };
    let pseudo = pseudo_header(addresses, protocol, total.checked_sub(header)?);
    (field + 2 <= total && word(ip, field)? == pseudo.into())
        .then_some((start + header..start + total, start + field))
}

pub fn finish_checksums(burst: &mut Burst) {
    for mut packet in burst.packets() {
        let Some((covered, field)) =
            unfinished(packet.data()).filter(|(covered, _)| covered.end <= packet.size())
        else {
            continue;
        };
        let (mut total, mut at) = (0, 0);
        for bytes in packet.buffers() {
            let [from, to] = [covered.start, covered.end].map(|edge| edge.clamp(at, at + bytes.len()) - at);
            total += u64::from(sum(&bytes[from..to]).rotate_left(8 * ((at + from) % 2) as u32));
            at += bytes.len();
        }
        packet.data_mut()[field..][..2].copy_from_slice(&checksum::field(fold(total)));
    }
}

#[cfg(test)]
mod tests {
    use uxdp_core::BurstBuffer;

    use super::*;

    fn finished(frame: &[u8]) -> Vec<u8> {
        let mut buffer = BurstBuffer::with_fragments();
        buffer.push(frame).unwrap();
        finish_checksums(buffer.burst());
        buffer.burst().packets().next().unwrap().to_vec()
    }

    #[test]
    fn only_unfinished_checksums_change() {
        let mut rng = fastrand::Rng::with_seed(1);
        let plain_sum = |bytes: &[u8]| {
            bytes
                .chunks(2)
                .map(|pair| u64::from(pair[0]) << 8 | u64::from(*pair.get(1).unwrap_or(&0)))
                .sum::<u64>()
        };
        for _ in 0..300 {
            let (len, padding) = (rng.usize(8..9000), rng.usize(..9));
            let mut frame: Vec<u8> = (0..34 + len + padding).map(|_| rng.u8(..)).collect();
            let [high, low] = (20 + len as u16).to_be_bytes();
            frame[12..24].copy_from_slice(&[8, 0, 0x45, 0, high, low, 0, 0, 0, 0, 64, 17]);
            let pseudo = plain_sum(&frame[26..34]) + 17 + len as u64;
            frame[40..42].copy_from_slice(&(fold(pseudo) ^ 1).to_be_bytes());
            assert_eq!(finished(&frame), frame, "a wrong checksum stays wrong");
            frame[41] ^= 1;
            let done = finished(&frame);
            assert_eq!(fold(pseudo + plain_sum(&done[34..][..len])), 0xffff);
            assert_eq!((&done[..40], &done[42..]), (&frame[..40], &frame[42..]));
            let cut = &frame[..rng.usize(14..34 + len)];
            assert_eq!(finished(cut), cut);
        }
    }
}
