//! The blocks of a dump. Each capture point is an interface of the file.

use std::io::{self, Read};
use std::time::{SystemTime, UNIX_EPOCH};

use super::{Batch, Point, Record};
use crate::Action;

const SECTION: u32 = 0x0a0d_0d0a;
const INTERFACE: u32 = 1;
const STATISTICS: u32 = 5;
const PACKET: u32 = 6;
const COMMENT: u16 = 1;
const ETHERNET: u32 = 1;
const MAX_BLOCK: usize = 1 << 20;

fn pad(out: &mut Vec<u8>, start: usize) {
    out.resize(start + (out.len() - start).next_multiple_of(4), 0);
}

fn write_block(out: &mut Vec<u8>, kind: u32, words: &[u32], data: &[u8], options: &[(u16, &[u8])]) {
    let start = out.len();
    out.extend([kind, 0].iter().chain(words).flat_map(|word| word.to_le_bytes()));
    out.extend_from_slice(data);
    for (code, value) in options.iter().chain(&[(0, &[][..])]) {
        pad(out, start);
        out.extend([*code, value.len() as u16].map(u16::to_le_bytes).as_flattened());
        out.extend_from_slice(value);
    }
    let len = ((out.len() - start + 4) as u32).to_le_bytes();
    out[start + 4..][..4].copy_from_slice(&len);
    out.extend(len);
}

/// Nanoseconds, high half first.
fn timestamp(time: SystemTime) -> [u32; 2] {
    let nanoseconds = time.duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos();
    [(nanoseconds >> 32) as u32, nanoseconds as u32]
}

pub(crate) fn write_header(out: &mut Vec<u8>, snap_length: u32) {
    const APPLICATION: u16 = 4;
    const NAME: u16 = 2;
    const RESOLUTION: u16 = 9;
    // The byte order, version 1.0, and an unknown length.
    write_block(out, SECTION, &[0x1a2b_3c4d, 1, u32::MAX, u32::MAX], &[], &[(APPLICATION, b"uxdp")]);
    for name in Point::NAMES {
        write_block(
            out,
            INTERFACE,
            &[ETHERNET, snap_length],
            &[],
            &[(NAME, name.as_bytes()), (RESOLUTION, &[9])],
        );
    }
}

pub(crate) fn write_packet(out: &mut Vec<u8>, batch: &Batch, record: &Record) {
    const FLAGS: u16 = 2;
    const QUEUE: u16 = 6;
    const VERDICT: u16 = 7;
    const OF_XDP: u8 = 2;
    let (spot, [high, low], action) = (batch.spot, timestamp(batch.time), Action::from_code(record.code));
    let (point, data) = (Point::NAMES[spot.point as usize], &batch.bytes[record.bytes.clone()]);
    let comment = format!(
        "at={point} verdict={action} worker={} cpu={} ifindex={}",
        spot.worker, spot.cpu, spot.ifindex
    );
    let mut verdict = [OF_XDP; 9];
    verdict[1..].copy_from_slice(&u64::from(record.code).to_le_bytes());
    let is_outbound = spot.point != Point::Before && action == Action::Tx;
    let options: [(_, &[u8]); _] = [
        (COMMENT, comment.as_bytes()),
        (FLAGS, &(1 + u32::from(is_outbound)).to_le_bytes()),
        (QUEUE, &(spot.worker as u32).to_le_bytes()),
        (VERDICT, &verdict),
    ];
    write_block(
        out,
        PACKET,
        &[spot.point as u32, high, low, data.len() as u32, record.size as u32],
        data,
        &options,
    );
}

pub(crate) fn write_losses(out: &mut Vec<u8>, lost: [u64; 3]) {
    const DROPPED: u16 = 5;
    let [high, low] = timestamp(SystemTime::now());
    for (point, lost) in (0..).zip(lost) {
        write_block(out, STATISTICS, &[point, high, low], &[], &[(DROPPED, &lost.to_le_bytes())]);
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
        Ok(PACKET) => Block::Packet,
        Ok(STATISTICS) if let Some(lost) = bytes.get(24..32) => Block::Losses {
            point: bytemuck::pod_read_unaligned(&bytes[8..12]),
            lost: bytemuck::pod_read_unaligned(lost),
        },
        Ok(_) => Block::Other,
    }))
}
