//! Ethernet, IP and UDP headers.

use std::net::{IpAddr, SocketAddr};

use uxdp_core::checksum::{fold, long_sum, pseudo_header, sum};

use super::{Datagram, Ecn};

const ETHERNET: usize = 14;
const UDP: usize = 8;
const PROTOCOL: u8 = 17;
const HOPS: u8 = 64;
const DONT_FRAGMENT: u8 = 0x40;
/// The room for any datagram's headers.
pub const LONGEST: usize = ETHERNET + 40 + UDP;

fn word(bytes: &[u8], at: usize) -> usize {
    u16::from_be_bytes([bytes[at], bytes[at + 1]]).into()
}

/// The sum of a datagram with its pseudo-header.
fn total(addresses: &[u8], header: &[u8], payload: &[u8]) -> u16 {
    fold(
        [pseudo_header(addresses, PROTOCOL, UDP + payload.len()), sum(header), long_sum(payload)]
            .map(u64::from)
            .iter()
            .sum(),
    )
}

/// The datagram and its destination port, if the frame is plain, whole and undamaged.
pub fn parse(frame: &[u8]) -> Option<(Datagram<'_>, u16)> {
    let (ethernet, ip) = frame.split_at_checked(ETHERNET).filter(|(_, ip)| ip.len() >= 20 + UDP)?;
    let (addresses, ecn, segment) = match (word(ethernet, 12), ip[0]) {
        (0x0800, 0x45) if ip[9] == PROTOCOL && word(ip, 6) & 0x3fff == 0 && sum(&ip[..20]) == 0xffff => {
            (&ip[12..20], ip[1], ip.get(20..word(ip, 2))?)
        }
        (0x86dd, 0x60..=0x6f) if ip[6] == PROTOCOL => {
            (ip.get(8..40)?, ip[1] >> 4, ip.get(40..40 + word(ip, 4))?)
        }
        _ => return None,
    };
    let header = segment.get(..UDP)?;
    let payload = segment.get(UDP..word(header, 4))?;
    let address = |bytes: &[u8]| {
        <[u8; 4]>::try_from(bytes).map(IpAddr::from).or(<[u8; 16]>::try_from(bytes).map(IpAddr::from)).ok()
    };
    let (source, destination) = addresses.split_at(addresses.len() / 2);
    let peer = SocketAddr::new(address(source)?, word(header, 0) as u16);
    let is_intact =
        if word(header, 6) == 0 { peer.is_ipv4() } else { total(addresses, header, payload) == 0xffff };
    is_intact.then_some((
        Datagram { peer, local: address(destination), ecn: Ecn::from_bits(ecn), payload },
        word(header, 2) as u16,
    ))
}

/// Writes the headers of a datagram, unless its addresses are of two families or it is larger than `mtu`.
/// The UDP checksum is left for [`finish_udp`](uxdp_core::checksum::finish_udp) or for the port.
pub fn write<'a>(
    out: &'a mut [u8; LONGEST],
    macs: [[u8; 6]; 2],
    source: SocketAddr,
    datagram: &Datagram<'_>,
    mtu: usize,
) -> Option<&'a [u8]> {
    let (len, ecn) = (UDP + datagram.payload.len(), datagram.ecn as u8);
    let ip_len = if source.is_ipv4() { 20 } else { 40 };
    let whole = u16::try_from(ip_len + len).ok().filter(|whole| usize::from(*whole) <= mtu)?;
    let headers = &mut out[..ETHERNET + ip_len + UDP];
    let (ethernet, rest) = headers.split_at_mut(ETHERNET);
    let (ip, udp) = rest.split_at_mut(ip_len);
    ethernet[..12].copy_from_slice(macs.as_flattened());
    let addresses = match (source.ip(), datagram.peer.ip()) {
        (IpAddr::V4(from), IpAddr::V4(to)) => {
            let [high, low] = whole.to_be_bytes();
            ethernet[12..].copy_from_slice(&[0x08, 0x00]);
            ip[..12].copy_from_slice(&[0x45, ecn, high, low, 0, 0, DONT_FRAGMENT, 0, HOPS, PROTOCOL, 0, 0]);
            ip[12..].copy_from_slice([from.octets(), to.octets()].as_flattened());
            let checksum = !sum(ip);
            ip[10..12].copy_from_slice(&checksum.to_be_bytes());
            &ip[12..]
        }
        (IpAddr::V6(from), IpAddr::V6(to)) => {
            let [high, low] = (len as u16).to_be_bytes();
            ethernet[12..].copy_from_slice(&[0x86, 0xdd]);
            ip[..8].copy_from_slice(&[0x60, ecn << 4, 0, 0, high, low, PROTOCOL, HOPS]);
            ip[8..].copy_from_slice([from.octets(), to.octets()].as_flattened());
            &ip[8..]
        }
        _ => return None,
    };
    let words = [source.port(), datagram.peer.port(), len as u16, pseudo_header(addresses, PROTOCOL, len)];
    udp.copy_from_slice(words.map(u16::to_be_bytes).as_flattened());
    Some(headers)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_written_parses_and_damage_does_not() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let v6 = rng.bool();
            let [source, peer] = [(); 2].map(|()| {
                let ip = if v6 {
                    IpAddr::from(rng.u128(..).to_be_bytes())
                } else {
                    rng.u32(..).to_be_bytes().into()
                };
                SocketAddr::new(ip, rng.u16(..))
            });
            let payload: Vec<u8> = (0..rng.usize(..1400)).map(|_| rng.u8(..)).collect();
            let sent = Datagram::new(peer, &payload).with_ecn(Ecn::from_bits(rng.u8(..)));
            let mut frame =
                [write(&mut [0; _], [[2; 6]; 2], source, &sent, 1500).unwrap(), &payload].concat();
            uxdp_core::checksum::finish_udp(&mut frame);
            let (expected, len) = (Datagram { peer: source, local: Some(peer.ip()), ..sent }, frame.len());
            assert!(write(&mut [0; _], [[2; 6]; 2], source, &sent, len - ETHERNET - 1).is_none());
            frame.extend([0xaa; 7]);
            assert_eq!(parse(&frame), Some((expected, peer.port())), "padding is ignored");
            assert_eq!(parse(&frame[..rng.usize(..len)]), None);
            frame[rng.usize(26..len)] ^= 1 << rng.u8(..8);
            let lost_its_checksum = !v6 && frame[40..42] == [0, 0];
            assert!(parse(&frame).is_none() || lost_its_checksum);
        }
    }
}
