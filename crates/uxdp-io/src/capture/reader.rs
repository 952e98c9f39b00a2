//! Records from pcap and pcapng, with errors that say where and what.
//!
//! It decodes only what a program's frames depend on. The crates for these formats decode every block, and so
//! refuse files that tcpdump reads: for a comment that is not UTF-8, say.

use std::io::{self, BufRead, BufReader, Read};
use std::time::Duration;

use crate::PortError;

/// The largest record that libpcap reads or writes for Ethernet.
pub const MAX_RECORD: u32 = 262_144;
/// The largest pcapng block that libpcap reads, which is for D-Bus.
const MAX_BLOCK: u32 = 129 << 20;

const SECTION_BLOCK: u32 = 0x0a0d_0d0a;
const INTERFACE_BLOCK: u32 = 1;
const OLD_PACKET_BLOCK: u32 = 2;
const SIMPLE_PACKET_BLOCK: u32 = 3;
const ENHANCED_PACKET_BLOCK: u32 = 6;

/// How the frames of one interface were captured. A pcap file has only one.
#[derive(Clone, Copy)]
pub struct Interface {
    /// Its `LINKTYPE_` number.
    pub link_type: u16,
    /// Zero if there was no limit.
    pub snap_length: u32,
    /// The bytes of frame check sequence at the end of each frame.
    pub checksum_len: u32,
    ticks_per_second: u64,
    /// Seconds to add to each timestamp.
    offset: i64,
}

pub struct Record<'a> {
    pub interface: Interface,
    pub data: &'a [u8],
    pub wire_len: u32,
    pub time: Duration,
}

/// Why the reading ends early.
enum Fault {
    Io(io::Error),
    Damage(String),
}

impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

impl Fault {
    fn in_part(self, part: &str) -> PortError {
        PortError::Capture(match self {
            Self::Io(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
                format!("the capture is truncated in {part}; copy or capture it again")
            }
            Self::Io(error) => format!("cannot read {part} of the capture: {error}"),
            Self::Damage(why) => format!("the capture is damaged in {part}: {why}; copy or capture it again"),
        })
    }
}

/// The fields of a header or block that have not been read yet.
struct Fields<'a> {
    rest: &'a [u8],
    is_big_endian: bool,
}

impl<'a> Fields<'a> {
    fn bytes(&mut self, len: usize) -> Result<&'a [u8], Fault> {
        self.rest
            .split_off(..len)
            .ok_or_else(|| Fault::Damage("its block is too short for its contents".into()))
    }

    fn number(&mut self, len: usize) -> Result<u64, Fault> {
        let (bytes, append) = (self.bytes(len)?.iter(), |number, byte: &u8| number << 8 | u64::from(*byte));
        Ok(if self.is_big_endian { bytes.fold(0, append) } else { bytes.rev().fold(0, append) })
    }

    fn word(&mut self) -> Result<u32, Fault> {
        self.number(4).map(|number| number as u32)
    }

    /// Bytes that are padded to a whole number of words.
    fn padded(&mut self, len: usize) -> Result<&'a [u8], Fault> {
        let bytes = self.bytes(len)?;
        self.rest = self.rest.get(len.wrapping_neg() % 4..).unwrap_or_default();
        Ok(bytes)
    }

    /// The value of the option with this code, if it is a number of `len` bytes. A malformed option ends the search.
    fn option(&self, code: u64, len: usize) -> Option<u64> {
        let mut options = Self { ..*self };
        loop {
            let (own_code, own_len) = (options.number(2).ok()?, options.number(2).ok()? as usize);
            if (own_code, own_len) == (code, len) {
                return options.number(len).ok();
            }
            options.padded(own_len).ok().filter(|_| own_code != 0)?;
        }
    }
}

impl Interface {
    fn from_block(mut block: Fields<'_>) -> Result<Self, Fault> {
        const RESOLUTION: u64 = 9;
        const CHECKSUM_LEN: u64 = 13;
        const OFFSET: u64 = 14;
        let (link_type, _reserved, snap_length) = (block.number(2)? as u16, block.number(2)?, block.word()?);
        let resolution = block.option(RESOLUTION, 1).unwrap_or(6) as u32;
        // The standard counts it in bits, but its own example, and many writers, in bytes.
        let checksum_len = block.option(CHECKSUM_LEN, 1).unwrap_or(0) as u32;
        Ok(Self {
            link_type,
            snap_length,
            checksum_len: if checksum_len < 8 { checksum_len } else { checksum_len / 8 },
            ticks_per_second: if resolution < 0x80 { 10u64 } else { 2 }.saturating_pow(resolution & 0x7f),
            offset: block.option(OFFSET, 8).unwrap_or(0) as i64,
        })
    }

    fn time(&self, ticks: u64) -> Duration {
        let fraction =
            u128::from(ticks % self.ticks_per_second) * 1_000_000_000 / u128::from(self.ticks_per_second);
        Duration::new((ticks / self.ticks_per_second).saturating_add_signed(self.offset), fraction as u32)
    }
}

pub struct Reader {
    source: BufReader<Box<dyn Read + Send>>,
    /// The header, record or block in hand.
    bytes: Vec<u8>,
    is_big_endian: bool,
    /// The size of a pcap record's header. None in pcapng.
    record_header: Option<u32>,
    interfaces: Vec<Interface>,
    records: u64,
}

impl Reader {
    pub fn new(source: Box<dyn Read + Send>) -> Result<Self, PortError> {
        let mut reader = Self {
            source: BufReader::with_capacity(1 << 18, source),
            bytes: Vec::new(),
            is_big_endian: false,
            record_header: None,
            interfaces: Vec::new(),
            records: 0,
        };
        let in_header = |fault: Fault| fault.in_part("the header");
        (&mut reader.source)
            .take(4)
            .read_to_end(&mut reader.bytes)
            .map_err(|error| in_header(error.into()))?;
        let refuse = |why: &str| Err(PortError::Capture(why.into()));
        reader.is_big_endian = reader.bytes.starts_with(&[0xa1, 0xb2]);
        match reader.fields().word() {
            _ if reader.bytes.is_empty() => return refuse("the capture is empty: it has not even a header"),
            Ok(SECTION_BLOCK) => reader.start_section(),
            Ok(0xa1b2_c3d4) => reader.start_pcap(1_000_000, 16),
            Ok(0xa1b2_3c4d) => reader.start_pcap(1_000_000_000, 16),
            // Some routers write this variant, whose records also name their interface.
            Ok(0xa1b2_cd34) => reader.start_pcap(1_000_000, 24),
            _ => {
                return refuse(
                    "the capture is neither pcap nor pcapng, as `tcpdump -w` writes them; if it is compressed, unpack it, or pipe it in and give `-` as its name",
                );
            }
        }
        .map_err(in_header)?;
        Ok(reader)
    }

    /// The interfaces that have been declared so far.
    pub fn interfaces(&self) -> &[Interface] {
        &self.interfaces
    }

    fn fields(&self) -> Fields<'_> {
        Fields { rest: &self.bytes, is_big_endian: self.is_big_endian }
    }

    fn read(&mut self, len: u32) -> Result<Fields<'_>, Fault> {
        self.bytes.resize(len as usize, 0);
        self.source.read_exact(&mut self.bytes)?;
        Ok(self.fields())
    }

    fn start_pcap(&mut self, ticks_per_second: u64, record_header: u32) -> Result<(), Fault> {
        const DECLARES_CHECKSUM: u32 = 1 << 26;
        let mut header = self.read(20)?;
        let (_version_and_zone, snap_length, link) = (header.bytes(12)?, header.word()?, header.word()?);
        let checksum_len = if link & DECLARES_CHECKSUM == 0 { 0 } else { 2 * (link >> 28) };
        self.interfaces = vec![Interface {
            link_type: link as u16,
            snap_length,
            checksum_len,
            ticks_per_second,
            offset: 0,
        }];
        self.record_header = Some(record_header);
        Ok(())
    }

    /// Reads a section's first block, behind its type. Each section has its own byte order and interfaces.
    fn start_section(&mut self) -> Result<(), Fault> {
        self.is_big_endian = match self.read(8)?.rest[4..] {
            [0x1a, 0x2b, 0x3c, 0x4d] => true,
            [0x4d, 0x3c, 0x2b, 0x1a] => false,
            _ => return Err(Fault::Damage("its section has no byte order".into())),
        };
        self.interfaces.clear();
        let len = self.fields().word()?;
        self.read_body(len, 12)
    }

    /// Reads the rest of a block of `len` bytes, of which `done` have been read.
    fn read_body(&mut self, len: u32, done: u32) -> Result<(), Fault> {
        if !(done + 4..=MAX_BLOCK).contains(&len) {
            return Err(Fault::Damage(format!("its block claims {len} bytes")));
        }
        let mut body = self.read(len - done)?;
        let end = body.bytes((len - done - 4) as usize)?.len();
        if body.word()? != len {
            return Err(Fault::Damage("its block has two different lengths".into()));
        }
        self.bytes.truncate(end);
        Ok(())
    }

    fn next_record(&mut self, header_len: u32) -> Result<Record<'_>, Fault> {
        let (interface, mut header) = (self.interfaces[0], self.read(header_len)?);
        let [seconds, fraction, len, wire_len] =
            [header.word()?, header.word()?, header.word()?, header.word()?];
        if len > MAX_RECORD {
            return Err(Fault::Damage(format!("it claims {len} bytes")));
        }
        let time = interface.time(u64::from(seconds) * interface.ticks_per_second + u64::from(fraction));
        Ok(Record { interface, data: self.read(len)?.rest, wire_len, time })
    }

    fn next_block(&mut self) -> Result<Option<Record<'_>>, Fault> {
        const FLAGS: u64 = 2;
        let kind = self.read(4)?.word()?;
        if kind == SECTION_BLOCK {
            return self.start_section().map(|()| None);
        }
        let len = self.read(4)?.word()?;
        self.read_body(len, 8)?;
        let mut block = Fields { rest: &self.bytes, is_big_endian: self.is_big_endian };
        let number = match kind {
            INTERFACE_BLOCK => {
                self.interfaces.push(Interface::from_block(block)?);
                return Ok(None);
            }
            // A count of drops follows.
            OLD_PACKET_BLOCK => [block.number(2)?, block.number(2)?][0],
            SIMPLE_PACKET_BLOCK => 0,
            ENHANCED_PACKET_BLOCK => block.number(4)?,
            _ => return Ok(None),
        };
        let interface = self.interfaces.get(number as usize);
        let mut interface = *interface.ok_or_else(|| Fault::Damage("it has no interface".into()))?;
        if kind == SIMPLE_PACKET_BLOCK {
            let wire_len = block.word()?;
            let len = if interface.snap_length == 0 { wire_len } else { wire_len.min(interface.snap_length) };
            let data = block.rest.get(..len as usize).unwrap_or(block.rest);
            return Ok(Some(Record { interface, data, wire_len, time: Duration::ZERO }));
        }
        let time = interface.time(block.number(4)? << 32 | block.number(4)?);
        let (len, wire_len) = (block.word()?, block.word()?);
        let data = block.padded(len as usize)?;
        if let Some(own @ 1..) = block.option(FLAGS, 4).map(|flags| flags as u32 >> 5 & 15) {
            interface.checksum_len = own;
        }
        Ok(Some(Record { interface, data, wire_len, time }))
    }

    /// Reads one record or block, and gives `take` its frame if it has one. Returns false at the end.
    pub fn next(&mut self, take: impl FnOnce(Record<'_>)) -> Result<bool, PortError> {
        let number = self.records + 1;
        let in_record = |fault: Fault| fault.in_part(&format!("record {number}"));
        if self.source.fill_buf().map_err(|error| in_record(error.into()))?.is_empty() {
            return Ok(false);
        }
        let record = match self.record_header {
            Some(header_len) => self.next_record(header_len).map(Some),
            None => self.next_block(),
        };
        let Some(record) = record.map_err(in_record)? else { return Ok(true) };
        if record.data.len() > record.wire_len as usize {
            let why = format!("it holds {} bytes of a {}-byte frame", record.data.len(), record.wire_len);
            return Err(in_record(Fault::Damage(why)));
        }
        take(record);
        self.records = number;
        Ok(true)
    }
}
