//! Merges the TCP segments of a flow, as the kernel's GRO does with the frames that native XDP passes.
//!
//! A TAP device runs GRO only within one write. So the merged segment is made here, and goes to the host behind a
//! header that says how to split it again. Segments are merged only if that would give back the same bytes.

use uxdp_core::checksum::{fold, long_sum, pseudo_header, sum};

/// The size of `struct virtio_net_hdr`.
pub const VNET_HEADER: usize = 10;
/// Ethernet with a VLAN tag, IPv6, and TCP with all its options.
const MAX_HEADERS: usize = 18 + 40 + 60;
/// Some kernels raise a smaller segment size.
const LEAST_SEGMENT: usize = 128;
const TCP: u8 = 6;
/// Fields of TCP's header, and its flags.
const SEQUENCE: usize = 4;
const FLAGS: usize = 13;
const CHECKSUM: usize = 16;
const PSH: u8 = 0x08;
const ACK: u8 = 0x10;

fn field<const N: usize>(bytes: &[u8], at: usize) -> Option<[u8; N]> {
    bytes.get(at..)?.first_chunk().copied()
}

/// A whole TCP segment, with no IP option or extension header.
pub struct Segment<'a> {
    frame: &'a [u8],
    /// Where the IP header, the TCP header and the payload start.
    ip: usize,
    tcp: usize,
    payload: usize,
}

impl<'a> Segment<'a> {
    pub fn parse(frame: &'a [u8]) -> Option<Self> {
        let ip = if matches!(field(frame, 12)?, [0x81, 0x00] | [0x88, 0xa8]) { 18 } else { 14 };
        let word = |at| field(frame, ip + at).map(|word| usize::from(u16::from_be_bytes(word)));
        let (tcp, end) = match field(frame, ip - 2)? {
            [0x08, 0x00, 0x45] if word(8)? as u8 == TCP && word(6)? & 0xbfff == 0 => (ip + 20, ip + word(2)?),
            [0x86, 0xdd, 0x60..=0x6f] if (word(6)? >> 8) as u8 == TCP => (ip + 40, ip + 40 + word(4)?),
            _ => return None,
        };
        let payload = tcp + 4 * usize::from(*frame.get(tcp + 12)? >> 4);
        (end == frame.len() && (tcp + 20..=end).contains(&payload)).then_some(Self {
            frame,
            ip,
            tcp,
            payload,
        })
    }

    fn is_v4(&self) -> bool {
        self.tcp - self.ip == 20
    }

    fn addresses(&self) -> &'a [u8] {
        &self.frame[self.tcp - if self.is_v4() { 8 } else { 32 }..self.tcp]
    }

    /// The addresses and the ports.
    pub fn flow(&self) -> &'a [u8] {
        &self.frame[self.tcp - self.addresses().len()..self.tcp + 4]
    }

    pub fn payload(&self) -> &'a [u8] {
        &self.frame[self.payload..]
    }

    fn flags(&self) -> u8 {
        self.frame[self.tcp + FLAGS]
    }

    /// The sequence number, and IPv4's identification.
    fn numbers(&self) -> (u32, Option<u16>) {
        let sequence = field(self.frame, self.tcp + SEQUENCE).map_or(0, u32::from_be_bytes);
        (sequence, field(self.frame, self.ip + 4).filter(|_| self.is_v4()).map(u16::from_be_bytes))
    }

    /// The headers, with zeros for all that may differ among merged segments.
    fn template(&self) -> [u8; MAX_HEADERS] {
        let mut headers = [0; _];
        headers[..self.payload].copy_from_slice(&self.frame[..self.payload]);
        let lengths = if self.is_v4() { [2, 4, 10] } else { [4; 3] }.map(|at| self.ip + at);
        for at in lengths.into_iter().chain([SEQUENCE, SEQUENCE + 2, CHECKSUM].map(|at| self.tcp + at)) {
            headers[at..at + 2].fill(0);
        }
        headers[self.tcp + FLAGS] &= !PSH;
        headers
    }

    /// Whether its checksums are right. The host checks none of a merged segment.
    fn is_intact(&self) -> bool {
        let segment = &self.frame[self.tcp..];
        let total =
            u64::from(pseudo_header(self.addresses(), TCP, segment.len())) + u64::from(long_sum(segment));
        fold(total) == u16::MAX && (!self.is_v4() || sum(&self.frame[self.ip..self.tcp]) == u16::MAX)
    }
}

/// Consecutive segments of one flow.
pub struct Train<'a> {
    pub first: Segment<'a>,
    count: usize,
    /// Of all the payloads.
    bytes: usize,
    last_flags: u8,
}

impl<'a> Train<'a> {
    pub fn new(first: Segment<'a>) -> Self {
        Self { count: 1, bytes: first.payload().len(), last_flags: first.flags(), first }
    }

    /// Adds a segment if it may follow, and tells if it did.
    pub fn join(&mut self, next: &Segment<'_>) -> bool {
        let (first, size, len) = (&self.first, self.first.payload().len(), next.payload().len());
        let (sequence, id) = first.numbers();
        let expected =
            (sequence.wrapping_add(self.bytes as u32), id.map(|id| id.wrapping_add(self.count as u16)));
        let follows = self.last_flags == ACK
            && size >= LEAST_SEGMENT
            && self.bytes == self.count * size
            && (1..=size).contains(&len)
            && first.payload + self.bytes + len <= u16::MAX.into()
            && next.numbers() == expected
            && next.template() == first.template()
            && next.is_intact()
            && (self.count > 1 || first.is_intact());
        if follows {
            (self.count, self.bytes, self.last_flags) = (self.count + 1, self.bytes + len, next.flags());
        }
        follows
    }

    /// What goes before the payloads of several segments: a `struct virtio_net_hdr`, and the merged segment's headers.
    pub fn headers(&self) -> Option<Vec<u8>> {
        const NEEDS_CHECKSUM: u8 = 1;
        const GSO_TCP: [u8; 2] = [4, 1];
        let first @ &Segment { frame, ip, tcp, payload } = Some(&self.first).filter(|_| self.count > 1)?;
        let mut all = vec![NEEDS_CHECKSUM, GSO_TCP[usize::from(first.is_v4())]];
        all.extend(
            [payload, first.payload().len(), tcp, CHECKSUM]
                .iter()
                .flat_map(|word| (*word as u16).to_ne_bytes()),
        );
        all.extend(&frame[..payload]);
        let (headers, len) = (&mut all[VNET_HEADER..], payload - tcp + self.bytes);
        let set = |headers: &mut [u8], at: usize, word: u16| {
            headers[at..at + 2].copy_from_slice(&word.to_be_bytes())
        };
        if first.is_v4() {
            set(headers, ip + 2, (20 + len) as u16);
            set(headers, ip + 10, 0);
            let checksum = !sum(&headers[ip..tcp]);
            set(headers, ip + 10, checksum);
        } else {
            set(headers, ip + 4, len as u16);
        }
        headers[tcp + FLAGS] = self.last_flags;
        set(headers, tcp + CHECKSUM, pseudo_header(first.addresses(), TCP, len));
        Some(all)
    }
}

#[cfg(test)]
mod tests {
    use uxdp_testkit::packets::tcp_train;

    use super::*;

    /// How many segments each train has.
    fn trains(frames: &[Vec<u8>]) -> Vec<usize> {
        let mut trains = Vec::<Option<Train<'_>>>::new();
        for segment in frames.iter().map(|frame| Segment::parse(frame)) {
            let last = trains.last_mut().and_then(Option::as_mut);
            if !last.zip(segment.as_ref()).is_some_and(|(train, segment)| train.join(segment)) {
                trains.push(segment.map(Train::new));
            }
        }
        trains.iter().map(|train| train.as_ref().map_or(1, |train| train.count)).collect()
    }

    #[test]
    fn a_train_ends_at_a_short_segment_and_below_64_kib() {
        for is_v6 in [false, true] {
            assert_eq!(trains(&tcp_train(is_v6, &[1000, 1000, 500, 1000, 1000, 1001, 0])), [3, 2, 1, 1]);
            assert_eq!(trains(&tcp_train(is_v6, &[1400; 64])), [46, 18]);
            assert_eq!(trains(&tcp_train(is_v6, &[20; 3])), [1; 3]);
        }
    }

    #[test]
    fn a_segment_with_any_bit_changed_is_merged_with_no_other() {
        for is_v6 in [false, true] {
            let frames = tcp_train(is_v6, &[200; 3]);
            for (changed, bit) in
                (0..2).flat_map(|frame| (0..8 * frames[0].len()).map(move |bit| (frame, bit)))
            {
                let mut frames = frames.clone();
                frames[changed][bit / 8] ^= 1 << (bit % 8);
                assert_eq!(trains(&frames), [&[1, 2][..], &[1, 1, 1]][changed], "bit {bit}");
            }
            (0..frames[0].len()).for_each(|len| assert!(Segment::parse(&frames[0][..len]).is_none()));
        }
    }
}
