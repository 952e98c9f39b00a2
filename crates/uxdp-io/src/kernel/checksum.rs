//! Finishes the TCP and UDP checksums that a local sender left to the hardware.
//!
//! On a virtual link there is none, and the kernel's note of the debt does not reach userspace. The
//! sign is a checksum field that holds the sum of the pseudo-header. Where a finished checksum
//! happens to equal that, it comes out the same.

use uxdp_core::Burst;
use uxdp_core::checksum::{self, fold, long_sum, pseudo_header};

fn word(bytes: &[u8], at: usize) -> Option<usize> {
    bytes.get(at..)?.first_chunk().map(|word| u16::from_be_bytes(*word).into())
}

/// A packet's EtherType, and where its IP header starts.
type Network = (usize, usize);

const IPV4: usize = 0x0800;
const IPV6: usize = 0x86dd;
const BRIDGED: usize = 0x6558;
const VXLAN_PORTS: [usize; 2] = [4789, 8472];
const GENEVE_PORT: usize = 6081;

fn past_ethernet(frame: &[u8], start: usize) -> Option<Network> {
    let tags =
        (0..2).take_while(|tag| matches!(word(frame, start + 12 + 4 * tag), Some(0x8100 | 0x88a8))).count();
    Some((word(frame, start + 12 + 4 * tags)?, start + 14 + 4 * tags))
}

/// The packet inside a tunnel whose header is at `at`. Its sender has reckoned the outer checksum
/// as if the inner were finished.
fn tunnelled(frame: &[u8], protocol: u8, at: usize) -> Option<Network> {
    let (ether_type, start) = match protocol {
        4 => (IPV4, at),
        41 => (IPV6, at),
        // GRE's checksum, key and sequence number take a word each.
        47 => (word(frame, at + 2)?, at + 4 + 4 * (frame[at] & 0xb0).count_ones() as usize),
        17 if VXLAN_PORTS.contains(&word(frame, at + 2)?) => (BRIDGED, at + 16),
        17 if word(frame, at + 2)? == GENEVE_PORT => {
            (word(frame, at + 10)?, at + 16 + 4 * usize::from(frame[at + 8] & 0x3f))
        }
        _ => return None,
    };
    if ether_type == BRIDGED { past_ethernet(frame, start) } else { Some((ether_type, start)) }
}

/// The bytes that an unfinished checksum covers and where it lies, in this packet or within `depth` tunnels.
fn unfinished(
    frame: &[u8],
    (ether_type, start): Network,
    depth: u32,
) -> Option<(std::ops::Range<usize>, usize)> {
    let ip = frame.get(start..)?;
    let (addresses, protocol, header, total) = match ether_type {
        IPV4 if word(ip, 6)? & 0x3fff == 0 => {
            (ip.get(12..20)?, ip[9], 4 * usize::from(ip[0] & 15), word(ip, 2)?)
        }
        IPV6 => {
            let (addresses, mut protocol, mut header) = (ip.get(8..40)?, ip[6], 40);
            // Hop-by-hop and destination options.
            while matches!(protocol, 0 | 60) {
                (protocol, header) = (*ip.get(header)?, header + 8 + 8 * usize::from(*ip.get(header + 1)?));
            }
            (addresses, protocol, header, 40 + word(ip, 4)?)
        }
        _ => return None,
    };
    let inner = || unfinished(frame, tunnelled(frame, protocol, start + header)?, depth.checked_sub(1)?);
    let field = match protocol {
        6 => header + 16,
        17 => header + 6,
        _ => return inner(),
    };
    let pseudo = pseudo_header(addresses, protocol, total.checked_sub(header)?);
    let is_own = field + 2 <= total && word(ip, field)? == pseudo.into();
    is_own.then_some((start + header..start + total, start + field)).or_else(inner)
}

pub fn finish_checksums(burst: &mut Burst) {
    for mut packet in burst.packets() {
        let found = past_ethernet(packet.data(), 0).and_then(|network| unfinished(packet.data(), network, 1));
        let Some((covered, field)) = found.filter(|(covered, _)| covered.end <= packet.size()) else {
            continue;
        };
        let (mut total, mut at) = (0, 0);
        for bytes in packet.buffers() {
            let [from, to] = [covered.start, covered.end].map(|edge| edge.clamp(at, at + bytes.len()) - at);
            total += u64::from(long_sum(&bytes[from..to]).rotate_left(8 * ((at + from) % 2) as u32));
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
    fn checksums_inside_tunnels_are_finished() {
        let ip = |protocol, payload: &[u8]| {
            [
                &[
                    0x45,
                    0,
                    0,
                    20 + payload.len() as u8,
                    0,
                    0,
                    0,
                    0,
                    64,
                    protocol,
                    0,
                    0,
                    1,
                    1,
                    1,
                    1,
                    2,
                    2,
                    2,
                    2,
                ],
                payload,
            ]
            .concat()
        };
        let ethernet = |packet: &[u8]| [&[7; 12][..], &[8, 0], packet].concat();
        let plain = ethernet(&ip(17, &[0, 1, 0, 2, 0, 10, 6, 6 + 17 + 10, 5, 5]));
        let done = finished(&plain);
        assert_ne!(done, plain);
        let tunnels: [(u8, &[u8], usize); 4] = [
            (4, &[], 14),
            (47, &[0x20, 0, 8, 0, 9, 9, 9, 9], 14),
            (17, &[0, 1, 0x12, 0xb5, 0, 60, 0, 0, 8, 0, 0, 0, 0, 0, 1, 0], 0),
            (17, &[0, 1, 0x17, 0xc1, 0, 64, 0, 0, 1, 0, 0x65, 0x58, 0, 0, 1, 0, 9, 9, 9, 9], 0),
        ];
        for (protocol, header, skipped) in tunnels {
            let [before, after] =
                [&plain, &done].map(|inner| ethernet(&ip(protocol, &[header, &inner[skipped..]].concat())));
            assert_eq!(finished(&before), after, "{protocol}");
            (14..before.len()).for_each(|len| assert_eq!(finished(&before[..len]), before[..len]));
        }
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
