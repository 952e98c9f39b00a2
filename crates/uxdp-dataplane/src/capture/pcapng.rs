//! The blocks of a dump. Each capture point is an interface of the file.

use std::io::{self, Read};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use pcap_file::DataLink;
use pcap_file::pcapng::blocks::enhanced_packet::{EnhancedPacketBlock, EnhancedPacketOption};
use pcap_file::pcapng::blocks::interface_description::{
    InterfaceDescriptionBlock, InterfaceDescriptionOption, InterfaceTsResolution,
};
use pcap_file::pcapng::blocks::interface_statistics::{InterfaceStatisticsBlock, InterfaceStatisticsOption};
use pcap_file::pcapng::blocks::opt_common::{CommonOption, UnknownOption};
use pcap_file::pcapng::blocks::section_header::{SectionHeaderBlock, SectionHeaderOption};
use pcap_file::pcapng::blocks::{ENHANCED_PACKET_BLOCK, INTERFACE_STATISTIC_BLOCK};
use pcap_file::pcapng::{PcapNgBlock, PcapNgWriter};
use uxdp_core::Action;

use super::{Batch, Point, Record, Subscriber};

const MAX_BLOCK: usize = 1 << 20;

/// Turns a subscriber's captures into a pcapng file, a piece at a time.
pub struct DumpWriter {
    out: PcapNgWriter<Vec<u8>>,
    reported_losses: [u64; 3],
}

impl DumpWriter {
    /// Starts the file.
    pub fn new(subscriber: &Subscriber) -> io::Result<Self> {
        let options = vec![SectionHeaderOption::UserApplication("uxdp".into())];
        let section =
            SectionHeaderBlock { endianness: pcap_file::Endianness::Little, options, ..Default::default() };
        let out = PcapNgWriter::with_section_header(Vec::new(), section).map_err(io::Error::other)?;
        let mut writer = Self { out, reported_losses: [0; 3] };
        for name in Point::NAMES {
            use InterfaceDescriptionOption::{IfName, IfTsResol};
            let options = vec![IfName(name.into()), IfTsResol(InterfaceTsResolution::NANO)];
            let snaplen = subscriber.wanted.snap_length;
            writer.write(InterfaceDescriptionBlock { linktype: DataLink::ETHERNET, snaplen, options })?;
        }
        Ok(writer)
    }

    /// The next piece, and whether nothing more is waiting. If so, `is_last` adds the final counts of losses.
    pub fn next_piece(&mut self, subscriber: &Subscriber, is_last: bool) -> io::Result<(Vec<u8>, bool)> {
        const PIECE: usize = 256 << 10;
        while self.out.get_ref().len() < PIECE
            && let Some(batch) = subscriber.take()
        {
            batch.records.iter().try_for_each(|record| self.write_packet(&batch, record))?;
        }
        let (is_drained, lost) = (self.out.get_ref().len() < PIECE, subscriber.lost());
        if std::mem::replace(&mut self.reported_losses, lost) != lost || is_last && is_drained {
            for (interface_id, count) in (0..).zip(lost) {
                let timestamp = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
                let options = vec![InterfaceStatisticsOption::IsbIfDrop(count)];
                self.write(InterfaceStatisticsBlock { interface_id, timestamp, options })?;
            }
        }
        Ok((std::mem::take(self.out.get_mut()), is_drained))
    }

    fn write<'a>(&mut self, block: impl PcapNgBlock<'a>) -> io::Result<()> {
        self.out.write_pcapng_block(block).map(drop).map_err(io::Error::other)
    }

    fn write_packet(&mut self, Batch { place, time, bytes, .. }: &Batch, record: &Record) -> io::Result<()> {
        const QUEUE: u16 = 6;
        const VERDICT: u16 = 7;
        const OF_XDP: u8 = 2;
        let (point, action) = (Point::NAMES[place.point as usize], Action::from_code(record.code));
        let comment = format!(
            "at={point} verdict={action} worker={} cpu={} ifindex={}",
            place.worker, place.cpu, place.ifindex
        );
        let (queue, mut verdict) = ((place.worker as u32).to_le_bytes(), [OF_XDP; 9]);
        verdict[1..].copy_from_slice(&u64::from(record.code).to_le_bytes());
        let other = |code, value| {
            EnhancedPacketOption::Common(CommonOption::Unknown(UnknownOption::new(code, value)))
        };
        let is_outbound = place.point != Point::Before && action == Action::Tx;
        self.write(EnhancedPacketBlock {
            interface_id: place.point as u32,
            timestamp: time.duration_since(UNIX_EPOCH).unwrap_or_default(),
            original_len: record.size as u32,
            data: bytes[record.bytes.clone()].into(),
            options: vec![
                EnhancedPacketOption::Common(CommonOption::Comment(comment.into())),
                EnhancedPacketOption::Flags(1 + u32::from(is_outbound)),
                other(QUEUE, &queue),
                other(VERDICT, &verdict),
            ],
        })
    }
}

/// What a block of a dump is.
#[allow(missing_docs)]
pub enum Block {
    Packet,
    /// How many captures one point has lost so far.
    Losses {
        point: u32,
        lost: u64,
    },
    Other,
}

/// A packet of a dump.
#[allow(missing_docs)]
pub struct Captured<'a> {
    /// Since 1970.
    pub time: Duration,
    /// That of the whole frame, of which `bytes` may be only the start.
    pub size: u32,
    pub bytes: &'a [u8],
    /// Its point, verdict, worker, CPU and interface, each as `name=value`.
    pub comment: &'a str,
}

impl<'a> Captured<'a> {
    /// Reads a [`Block::Packet`] as a [`DumpWriter`] has written it.
    pub fn from_block(block: &'a [u8]) -> Option<Self> {
        let (header, rest) = block.split_at_checked(28)?;
        let [_kind, _len, _point, high, low, kept, size]: [u32; 7] = bytemuck::pod_read_unaligned(header);
        let (option, rest_of_options) =
            rest.get((kept as usize).next_multiple_of(4)..)?.split_at_checked(4)?;
        let [_code, len]: [u16; 2] = bytemuck::pod_read_unaligned(option);
        Some(Self {
            time: Duration::from_nanos(u64::from(high) << 32 | u64::from(low)),
            size,
            bytes: &rest[..kept as usize],
            comment: str::from_utf8(rest_of_options.get(..len.into())?).ok()?,
        })
    }
}

/// Reads the next block into `bytes`, unless the dump has ended.
pub fn read_block(from: &mut impl Read, bytes: &mut Vec<u8>) -> io::Result<Option<Block>> {
    let mut read = || {
        bytes.resize(8, 0);
        from.read_exact(bytes)?;
        let [kind, len] = bytemuck::pod_read_unaligned::<[u32; 2]>(bytes);
        bytes.resize(
            Some(len as usize)
                .filter(|len| (16..MAX_BLOCK).contains(len))
                .ok_or(io::ErrorKind::InvalidData)?,
            0,
        );
        from.read_exact(&mut bytes[8..]).map(|()| kind)
    };
    Ok(Some(match read() {
        Err(error)
            if matches!(error.kind(), io::ErrorKind::UnexpectedEof | io::ErrorKind::ConnectionReset) =>
        {
            return Ok(None);
        }
        Err(error) => return Err(error),
        Ok(ENHANCED_PACKET_BLOCK) => Block::Packet,
        Ok(INTERFACE_STATISTIC_BLOCK) if let Some(lost) = bytes.get(24..32) => Block::Losses {
            point: bytemuck::pod_read_unaligned(&bytes[8..12]),
            lost: bytemuck::pod_read_unaligned(lost),
        },
        Ok(_) => Block::Other,
    }))
}
