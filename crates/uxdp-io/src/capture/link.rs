//! Ethernet headers for the frames of captures that have none.

/// The addresses that a frame gets where the capture has none. Both are locally administered.
const DESTINATION: [u8; 6] = [2, 0, 0, 0, 0, 1];
const SOURCE: [u8; 6] = [2, 0, 0, 0, 0, 2];

const IPV4: u16 = 0x0800;
const IPV6: u16 = 0x86dd;
/// A smaller number in an Ethernet header is a length.
const LEAST_ETHERTYPE: u16 = 0x0600;

/// A link-layer header that an Ethernet header can stand for.
#[derive(Clone, Copy, PartialEq)]
pub enum Link {
    Ethernet,
    /// A BSD's loopback, with an address family in either byte order.
    Loopback,
    /// Linux's "cooked" headers, as `tcpdump -i any` writes them.
    Cooked,
    Cooked2,
    Ppp,
    CiscoHdlc,
    FrameRelay,
    /// A header of this size that says nothing of use, and then an IP header.
    Fixed(usize),
    /// Netfilter's log, which has the packet among its attributes.
    NetfilterLog,
    /// Juniper's header before a whole Ethernet frame.
    Juniper,
}

/// What a frame's own header says.
pub struct Header {
    /// Its size.
    pub len: usize,
    destination: [u8; 6],
    source: [u8; 6],
    /// None for an 802.2 frame, which has its length in that place.
    ethertype: Option<u16>,
}

fn word(bytes: &[u8], at: usize) -> Option<u16> {
    bytes.get(at..)?.first_chunk().copied().map(u16::from_be_bytes)
}

impl Link {
    /// The link with this `LINKTYPE_` number.
    pub fn from_number(number: u16) -> Option<Self> {
        Some(match number {
            // With the tag of a switch chip, which a program on that port sees too.
            1 | 281 | 282 | 284 | 285 => Self::Ethernet,
            12 | 14 | 101 | 228 | 229 => Self::Fixed(0),
            // SLIP, Solaris and InfiniBand.
            8 => Self::Fixed(16),
            226 => Self::Fixed(24),
            242 => Self::Fixed(44),
            107 => Self::FrameRelay,
            178 => Self::Juniper,
            239 => Self::NetfilterLog,
            0 | 108 => Self::Loopback,
            113 => Self::Cooked,
            276 => Self::Cooked2,
            9 | 50 => Self::Ppp,
            104 | 112 => Self::CiscoHdlc,
            _ => return None,
        })
    }

    /// Reads the header of a frame that is not Ethernet. None if no Ethernet frame could carry what follows.
    pub fn header(self, frame: &[u8]) -> Option<Header> {
        match self {
            Self::Ethernet => None,
            Self::Fixed(len) => match frame.get(len)? >> 4 {
                4 => Some(Header::new(len, IPV4)),
                6 => Some(Header::new(len, IPV6)),
                _ => None,
            },
            // RFC 2427's encapsulation, and Cisco's.
            Self::FrameRelay => match word(frame, 2)? {
                0x03cc | IPV4 => Some(Header::new(4, IPV4)),
                0x038e | IPV6 => Some(Header::new(4, IPV6)),
                _ => None,
            },
            Self::NetfilterLog => {
                const PACKET: u16 = 9;
                let mut at = 4;
                loop {
                    let [len, kind] = [word(frame, at)?, word(frame, at + 2)?].map(u16::swap_bytes);
                    if kind == PACKET {
                        return Self::Fixed(at + 4).header(frame);
                    }
                    at += usize::from(len).max(4).next_multiple_of(4);
                }
            }
            Self::Juniper => {
                const HAS_EXTENSIONS: u8 = 0x80;
                const LACKS_ETHERNET: u8 = 2;
                let flags = *frame.strip_prefix(b"MGC")?.first()?;
                let at = if flags & HAS_EXTENSIONS == 0 { 4 } else { 6 + usize::from(word(frame, 4)?) };
                if flags & LACKS_ETHERNET != 0 {
                    return Self::Fixed(at + 4).header(frame);
                }
                let (ethertype, [destination, source, ..]) =
                    (Some(word(frame, at + 12)?), frame[at..].as_chunks().0)
                else {
                    return None;
                };
                Some(Header { len: at + 14, destination: *destination, source: *source, ethertype })
            }
            // Each system has its own number for IPv6.
            Self::Loopback => match frame.first_chunk()? {
                [2, 0, 0, 0] | [0, 0, 0, 2] => Some(Header::new(4, IPV4)),
                [10 | 23 | 24 | 26 | 28 | 30, 0, 0, 0] | [0, 0, 0, 10 | 23 | 24 | 26 | 28 | 30] => {
                    Some(Header::new(4, IPV6))
                }
                _ => None,
            },
            Self::Cooked => {
                let header: &[u8; 16] = frame.first_chunk()?;
                Header::cooked(
                    16,
                    [word(header, 14)?, word(header, 2)?],
                    header[1],
                    header[6..14].get(..header[5].into()),
                )
            }
            Self::Cooked2 => {
                let header: &[u8; 20] = frame.first_chunk()?;
                Header::cooked(
                    20,
                    [word(header, 0)?, word(header, 8)?],
                    header[10],
                    header[12..].get(..header[11].into()),
                )
            }
            Self::Ppp if matches!(frame, [0x0f | 0x8f, 0, ..]) => Self::CiscoHdlc.header(frame),
            Self::Ppp => {
                // The address and control bytes may be left out, and so may the protocol's leading zero.
                let rest = frame.strip_prefix(&[0xff, 3]).unwrap_or(frame);
                let (ethertype, payload) = match rest {
                    [0, 0x21, payload @ ..] | [0x21, payload @ ..] => (IPV4, payload),
                    [0, 0x57, payload @ ..] | [0x57, payload @ ..] => (IPV6, payload),
                    [2, 0x81, payload @ ..] => (0x8847, payload),
                    _ => return None,
                };
                Some(Header::new(frame.len() - payload.len(), ethertype))
            }
            Self::CiscoHdlc => {
                // Its keepalives have the number of Ethernet's RARP.
                let is_ethertype = |number: &u16| *number >= LEAST_ETHERTYPE && *number != 0x8035;
                word(frame, 2).filter(is_ethertype).map(|number| Header::new(4, number))
            }
        }
    }
}

impl Header {
    fn new(len: usize, ethertype: u16) -> Self {
        Self { len, destination: DESTINATION, source: SOURCE, ethertype: Some(ethertype) }
    }

    /// A cooked header keeps the sender's address, and tells only what kind of address the frame was for.
    fn cooked(
        len: usize,
        [protocol, device]: [u16; 2],
        direction: u8,
        sender: Option<&[u8]>,
    ) -> Option<Self> {
        const RADIOTAP: u16 = 803;
        const NETLINK: u16 = 824;
        let ethertype = match protocol {
            _ if [RADIOTAP, NETLINK].contains(&device) => return None,
            LEAST_ETHERTYPE.. => Some(protocol),
            // 802.3 and 802.2.
            1 | 4 => None,
            _ => return None,
        };
        let destination = match direction {
            1 => [0xff; 6],
            2 => [3, 0, 0, 0, 0, 1],
            _ => DESTINATION,
        };
        let source = sender.and_then(|sender| sender.try_into().ok()).unwrap_or(SOURCE);
        Some(Self { len, destination, source, ethertype })
    }

    /// The Ethernet header for a payload of this length.
    pub fn to_ethernet(&self, payload: usize) -> impl Iterator<Item = u8> + use<> {
        let ethertype = self.ethertype.unwrap_or(payload.min(1500) as u16);
        self.destination.into_iter().chain(self.source).chain(ethertype.to_be_bytes())
    }
}
