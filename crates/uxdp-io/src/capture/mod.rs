//! Capture files as ports.

mod reader;

use std::io::{self, Read, Write};
use std::path::Path;
use std::time::Duration;

use pcap_file::pcap::{PcapHeader, PcapPacket, PcapTsResolution, PcapWriter};
use uxdp_core::{Burst, BurstBuffer, Misfit, Packet, Tally};

use crate::memory::{Observer, observe};
use crate::{Counters, Device, DropReason, Frames, Needs, Port, PortError};
use reader::{Reader, Record};

/// A pcap or pcapng file of Ethernet frames, read as a stream.
pub struct Capture {
    reader: Reader,
    observer: Option<Observer>,
}

impl Capture {
    /// Opens a file and reads its header.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, PortError> {
        let path = path.as_ref();
        Self::from_reader(
            std::fs::File::open(path)
                .map_err(|error| PortError::system(format!("open {}", path.display()), error))?,
        )
    }

    /// Reads a capture's header from any stream.
    pub fn from_reader(reader: impl Read + Send + 'static) -> Result<Self, PortError> {
        Ok(Self { reader: Reader::new(Box::new(reader))?, observer: None })
    }

    /// Calls `observer` with each packet after the program, and its timestamp, in order.
    pub fn observe(
        self,
        observer: impl FnMut(&Packet<'_>, Duration) -> io::Result<()> + Send + 'static,
    ) -> Self {
        Self { observer: Some(Box::new(observer)), ..self }
    }

    /// Appends the capture to `frames`, which after an error hold all that came before it.
    /// `fragments` admits frames too large for one buffer.
    pub fn read_into(mut self, frames: &mut Frames, fragments: bool) -> Result<(), PortError> {
        let mut take = |record: Record<'_>| match usable(&record, fragments) {
            Ok(()) => frames.append(record.data, record.time),
            Err(reason) => frames.leave_out(reason),
        };
        while self.reader.next(&mut take)? {}
        Ok(())
    }
}

fn usable(record: &Record<'_>, fragments: bool) -> Result<(), DropReason> {
    if record.data.len() < record.wire_len as usize {
        Err(DropReason::Truncated)
    } else {
        Ok(Misfit::check(record.data.len(), fragments)?)
    }
}

impl Device for Capture {
    fn open(self: Box<Self>, needs: Needs) -> Result<Vec<Box<dyn Port>>, PortError> {
        let buffer = if needs.fragments { BurstBuffer::with_fragments() } else { BurstBuffer::new() };
        Ok(vec![Box::new(Stream {
            capture: *self,
            buffer,
            times: Vec::with_capacity(uxdp_core::BURST),
            ending: None,
        })])
    }
}

struct Stream {
    capture: Capture,
    buffer: BurstBuffer,
    times: Vec<Duration>,
    /// How the file ended, held back until the frames before the end have run.
    ending: Option<Result<(), PortError>>,
}

impl Port for Stream {
    fn receive(&mut self, counters: &Counters) -> Result<Option<&mut Burst>, PortError> {
        if let Some(ending) = &mut self.ending {
            return std::mem::replace(ending, Ok(())).map(|()| None);
        }
        self.buffer.clear();
        self.times.clear();
        while self.ending.is_none() && !self.buffer.is_full() {
            let read = self.capture.reader.next(|record| {
                match usable(&record, self.buffer.takes_fragments())
                    .and_then(|()| Ok(self.buffer.push(record.data)?))
                {
                    Ok(()) => self.times.push(record.time),
                    Err(reason) => counters.add_drops(reason, 1),
                }
            });
            self.ending = (!matches!(read, Ok(true))).then(|| read.map(drop));
        }
        Ok(Some(self.buffer.burst()))
    }

    fn complete(&mut self, tally: Tally, counters: &Counters) -> Result<(), PortError> {
        counters.add_outcomes(tally);
        observe(&mut self.capture.observer, self.buffer.burst(), &self.times)
    }

    fn has_fragments(&self) -> bool {
        self.buffer.takes_fragments()
    }
}

/// Writes Ethernet frames as a pcap file.
pub struct CaptureWriter<W: Write>(PcapWriter<W>);

fn write_failed(error: pcap_file::pcap::PcapWriteError) -> io::Error {
    use pcap_file::pcap::PcapWriteError::*;
    match error {
        Io(error) | FieldWriteFailed(_, error) => error,
        other => io::Error::other(other),
    }
}

impl<W: Write> CaptureWriter<W> {
    /// Writes the file's header.
    pub fn new(writer: W) -> io::Result<Self> {
        let header = PcapHeader {
            snaplen: reader::MAX_RECORD,
            ts_resolution: PcapTsResolution::MicroSecond,
            endianness: pcap_file::Endianness::Little,
            ..Default::default()
        };
        PcapWriter::with_header(writer, header).map(Self).map_err(write_failed)
    }

    /// Appends a frame, with its time since 1970.
    pub fn write(&mut self, frame: &[u8], time: Duration) -> io::Result<()> {
        let packet =
            PcapPacket::new(time.min(Duration::from_secs(u32::MAX.into())), frame.len() as u32, frame)
                .map_err(io::Error::other)?;
        self.0.write_packet(&packet).map(drop).map_err(write_failed)
    }

    /// Flushes the writer.
    pub fn flush(&mut self) -> io::Result<()> {
        self.0.flush().map_err(write_failed)
    }
}

uxdp_core::opaque_debug!(Capture);

impl<W: Write> std::fmt::Debug for CaptureWriter<W> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("CaptureWriter").finish_non_exhaustive()
    }
}
