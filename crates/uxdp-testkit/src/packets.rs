//! Frames and capture files.

use fastrand::Rng;

/// The IP protocol number of TCP.
pub const TCP: u8 = 6;
/// The IP protocol number of UDP.
pub const UDP: u8 = 17;
const MACS: [u8; 12] = [2, 0, 0, 0, 0, 1, 2, 0, 0, 0, 0, 2];

/// The Internet checksum.
pub fn checksum(bytes: &[u8]) -> u16 {
    let sum: u32 = bytes
        .chunks(2)
        .map(|pair| u32::from(pair[0]) << 8 | u32::from(pair.get(1).copied().unwrap_or(0)))
        .sum();
    let sum = (sum & 0xffff) + (sum >> 16);
    !(sum + (sum >> 16)) as u16
}

/// An Ethernet frame.
pub fn ethernet(ether_type: u16, payload: &[u8]) -> Vec<u8> {
    [&MACS[..], &ether_type.to_be_bytes(), payload].concat()
}

/// An IPv4 packet in its frame.
pub fn ipv4(source: [u8; 4], destination: [u8; 4], protocol: u8, payload: &[u8]) -> Vec<u8> {
    let [high, low] = (20 + payload.len() as u16).to_be_bytes();
    let mut header =
        [&[0x45, 0, high, low, 0, 0, 0, 0, 64, protocol, 0, 0][..], &source, &destination].concat();
    let sum = checksum(&header);
    header[10..12].copy_from_slice(&sum.to_be_bytes());
    ethernet(0x0800, &[&header, payload].concat())
}

/// Consecutive TCP segments with these sizes of payload, from 192.0.2.2 to 192.0.2.1 or from 2001:db8::2 to 2001:db8::1.
pub fn tcp_train(is_v6: bool, sizes: &[usize]) -> Vec<Vec<u8>> {
    let address = |host: u8| {
        if is_v6 { [&[0x20, 1, 0xd, 0xb8][..], &[0; 11], &[host]].concat() } else { vec![192, 0, 2, host] }
    };
    let (addresses, mut sequence) = ([address(2), address(1)].concat(), u32::MAX - 1500);
    let frame = |(id, size): (usize, &usize)| {
        let header = [
            &[4, 0, 0, 80][..],
            &sequence.to_be_bytes(),
            &[0, 0, 0, 1, 0x60, 0x10, 0x20, 0, 0, 0, 0, 0, 1, 1, 1, 1],
        ];
        let mut segment = header.concat();
        segment.extend((0..*size as u32).map(|at| (sequence.wrapping_add(at) % 251) as u8));
        sequence = sequence.wrapping_add(*size as u32);
        let len = segment.len() as u16;
        let sum = checksum(&[&addresses[..], &[0, TCP], &len.to_be_bytes(), &segment].concat());
        segment[16..18].copy_from_slice(&sum.to_be_bytes());
        if is_v6 {
            return ethernet(
                0x86dd,
                &[&[0x60, 0, 0, 0][..], &len.to_be_bytes(), &[TCP, 64], &addresses, &segment].concat(),
            );
        }
        let words = [0x4500, 20 + len, id as u16, 0x4000, 0x4000 | u16::from(TCP), 0].map(u16::to_be_bytes);
        let mut header = [words.as_flattened(), &addresses].concat();
        let sum = checksum(&header);
        header[10..12].copy_from_slice(&sum.to_be_bytes());
        ethernet(0x0800, &[header, segment].concat())
    };
    sizes.iter().enumerate().map(frame).collect()
}

/// One direction of a TCP or UDP conversation.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Flow {
    pub source: [u8; 4],
    pub destination: [u8; 4],
    pub ports: [u16; 2],
    pub protocol: u8,
}

impl Flow {
    /// From a random client to a TCP server's port 80.
    pub fn to(destination: [u8; 4], rng: &mut Rng) -> Self {
        Self { source: rng.u32(..).to_be_bytes(), destination, ports: [rng.u16(1024..), 80], protocol: TCP }
    }

    /// The examples' `struct flow`.
    pub fn key(&self) -> Vec<u8> {
        [
            &self.source[..],
            &self.destination,
            self.ports.map(u16::to_be_bytes).as_flattened(),
            &[self.protocol, 0, 0, 0],
        ]
        .concat()
    }

    fn segment(&self, len: usize) -> Vec<u8> {
        let mut segment = self.ports.map(u16::to_be_bytes).as_flattened().to_vec();
        segment.extend(if self.protocol == TCP {
            vec![0, 0, 0, 1, 0, 0, 0, 1, 0x50, 0x10, 0x20, 0]
        } else {
            (len as u16).to_be_bytes().to_vec()
        });
        segment.resize(len, 0);
        segment
    }

    /// A frame of `size` bytes, at least 54, with right checksums.
    pub fn frame(&self, size: usize) -> Vec<u8> {
        let mut segment = self.segment(size - 34);
        let pseudo_header =
            [&self.source[..], &self.destination, &[0, self.protocol], &(segment.len() as u16).to_be_bytes()]
                .concat();
        let (sum, at) =
            (checksum(&[&pseudo_header[..], &segment].concat()), if self.protocol == TCP { 16 } else { 6 });
        segment[at..at + 2].copy_from_slice(&sum.to_be_bytes());
        ipv4(self.source, self.destination, self.protocol, &segment)
    }
}

/// Traffic of many kinds among a few hosts (192.0.2.0/29 and 2001:db8::/125) and ports: TCP, UDP
/// and ICMP over both IP versions, ARP, VLANs, fragments, and frames that are cut or scrambled.
pub fn mixed(count: usize, seed: u64) -> Vec<Vec<u8>> {
    let rng = &mut Rng::with_seed(seed);
    let frame = |_| {
        let [source, destination] = [(); 2].map(|()| [192, 0, 2, rng.u8(..8)]);
        let flow = Flow {
            source,
            destination,
            ports: [(); 2].map(|()| [53, 80, 443, 4000][rng.usize(..4)]),
            protocol: [TCP, UDP][rng.usize(..2)],
        };
        let size = if rng.u8(..4) == 0 { rng.usize(54..=1514) } else { rng.usize(54..100) };
        let mut frame = match rng.u8(..8) {
            0 => ipv4(source, destination, 1, &[8, 0, 0xf7, 0xfd, 0, 1, 0, 1]),
            1 => ethernet(
                0x0806,
                &[&[0, 1, 8, 0, 6, 4, 0, 1][..], &MACS[6..], &source, &[0; 6], &destination].concat(),
            ),
            2 | 3 => {
                let address = |host: [u8; 4]| (0x2001_0db8u128 << 96 | u128::from(host[3])).to_be_bytes();
                let [high, low] = (size as u16 - 34).to_be_bytes();
                ethernet(
                    0x86dd,
                    &[
                        &[0x60, 0, 0, 0, high, low, flow.protocol, 64][..],
                        &address(source),
                        &address(destination),
                        &flow.segment(size - 34),
                    ]
                    .concat(),
                )
            }
            _ => flow.frame(size),
        };
        let len = frame.len();
        match rng.u8(..16) {
            0 => drop(frame.splice(12..12, [0x81, 0, 0, rng.u8(..)])),
            1 => frame.truncate(rng.usize(14..=len)),
            2 => frame[rng.usize(..len.min(60))] = rng.u8(..),
            3 => rng.fill(&mut frame[14..]),
            4 => frame[20] |= 0x20,
            5 if len > 47 => frame[47] = 2,
            _ => {}
        }
        frame
    };
    (0..count).map(frame).collect()
}

/// A little-endian pcap file with microseconds.
pub fn pcap(frames: &[Vec<u8>]) -> Vec<u8> {
    let mut file =
        [0xa1b2_c3d4u32, 0x0004_0002, 0, 0, 262_144, 1].map(u32::to_le_bytes).as_flattened().to_vec();
    for (index, frame) in (0u32..).zip(frames) {
        file.extend(
            [1 + index / 1_000_000, index % 1_000_000, frame.len() as u32, frame.len() as u32]
                .map(u32::to_le_bytes)
                .as_flattened(),
        );
        file.extend(frame);
    }
    file
}
