//! Records from pcap and pcapng, with errors that say where and what.

use std::error::Error;
use std::io::{self, Read};
use std::time::Duration;

use pcap_file::DataLink;
use pcap_file::pcap::{PcapReader, PcapTsResolution};
use pcap_file::pcapng::{Block, PcapNgReader};

use crate::PortError;

/// The largest record that libpcap reads or writes for Ethernet.
pub const MAX_RECORD: u32 = 262_144;

type Source = Box<dyn Read + Send>;

pub struct Record<'a> {
    pub data: &'a [u8],
    pub wire_len: u32,
    pub time: Duration,
}

enum Format {
    Pcap(PcapReader<Source>),
    PcapNg(PcapNgReader<Source>),
}

pub struct Reader {
    format: Format,
    records: u64,
}

fn check_link(link: DataLink) -> Result<(), PortError> {
    // The top bits say whether frames end with their checksum.
    let remedy = match u32::from(link) & 0xffff {
        1 => return Ok(()),
        113 | 276 => "`tcpdump -i any` records no Ethernet headers; capture on one interface instead",
        _ => "capture on an Ethernet interface",
    };
    Err(PortError::Capture(format!(
        "the capture is not Ethernet: its link type is {link:?} ({}); {remedy}",
        u32::from(link)
    )))
}

fn unreadable(part: &str, error: &(dyn Error + 'static)) -> PortError {
    let cause = std::iter::successors(Some(error), |error| (*error).source()).last().unwrap_or(error);
    PortError::Capture(match cause.downcast_ref::<io::Error>().map(io::Error::kind) {
        Some(io::ErrorKind::UnexpectedEof) => format!(
            "the capture is truncated in {part}, or its length is impossible; copy or capture it again"
        ),
        Some(_) => format!("cannot read {part} of the capture: {cause}"),
        None => format!("the capture is damaged in {part}: {cause}"),
    })
}

impl Reader {
    pub fn new(mut source: Source) -> Result<Self, PortError> {
        let mut magic = Vec::new();
        source.by_ref().take(4).read_to_end(&mut magic).map_err(|error| unreadable("the header", &error))?;
        let source: Source = Box::new(io::Cursor::new(magic.clone()).chain(source));
        let refuse = |why: &str| Err(PortError::Capture(why.into()));
        let format = match magic[..] {
            [0x0a, 0x0d, 0x0d, 0x0a] => {
                Format::PcapNg(PcapNgReader::new(source).map_err(|error| unreadable("the header", &error))?)
            }
            [0xa1, 0xb2, ..] | [_, _, 0xb2, 0xa1] => {
                let reader = PcapReader::new(source).map_err(|error| unreadable("the header", &error))?;
                check_link(reader.header().datalink)?;
                Format::Pcap(reader)
            }
            [] => return refuse("the capture is empty: it has not even a header"),
            [0x1f, 0x8b, ..] => return refuse("the capture is compressed; pipe it through `zcat`"),
            _ => return refuse("the capture is neither pcap nor pcapng; `tcpdump -w` writes one"),
        };
        Ok(Self { format, records: 0 })
    }

    /// Reads one block, and gives `take` its frame if it has one. Returns false at the end.
    pub fn next(&mut self, take: impl FnOnce(Record<'_>)) -> Result<bool, PortError> {
        let number = self.records + 1;
        let part = || format!("record {number}");
        let deliver = |record: Record<'_>| {
            if record.data.len() > record.wire_len.min(MAX_RECORD) as usize {
                let lengths =
                    format!("it holds {} bytes of a {}-byte frame", record.data.len(), record.wire_len);
                return Err(PortError::Capture(format!(
                    "the capture is damaged in {}, which is impossible: {lengths}",
                    part()
                )));
            }
            self.records = number;
            take(record);
            Ok(true)
        };
        match &mut self.format {
            Format::Pcap(reader) => {
                let unit =
                    if reader.header().ts_resolution == PcapTsResolution::NanoSecond { 1 } else { 1000 };
                let Some(packet) =
                    reader.next_raw_packet().transpose().map_err(|error| unreadable(&part(), &error))?
                else {
                    return Ok(false);
                };
                let time = Duration::from_secs(packet.ts_sec.into())
                    + Duration::from_nanos(u64::from(packet.ts_frac) * unit);
                deliver(Record { data: &packet.data, wire_len: packet.orig_len, time })
            }
            Format::PcapNg(reader) => {
                let Some((block, state)) =
                    reader.next_block().transpose().map_err(|error| unreadable(&part(), &error))?
                else {
                    return Ok(false);
                };
                let (interface, data, wire_len, time) = match &block {
                    Block::EnhancedPacket(packet) => {
                        (packet.interface_id, &packet.data[..], packet.original_len, packet.timestamp)
                    }
                    Block::Packet(packet) => {
                        (packet.interface_id.into(), &packet.data[..], packet.original_len, packet.timestamp)
                    }
                    // Its data includes the padding.
                    Block::SimplePacket(packet) => (
                        0,
                        &packet.data[..packet.data.len().min(packet.original_len as usize)],
                        packet.original_len,
                        Duration::ZERO,
                    ),
                    _ => return Ok(true),
                };
                let interface = state.interfaces().get(interface as usize);
                check_link(
                    interface
                        .ok_or_else(|| {
                            PortError::Capture(format!(
                                "the capture is damaged in {}: it has no interface",
                                part()
                            ))
                        })?
                        .linktype,
                )?;
                deliver(Record { data, wire_len, time })
            }
        }
    }
}
