//! Capture files as ports.

mod framing;
mod link;
mod reader;

use std::io::{self, Read, Write};
use std::path::Path;
use std::time::Duration;

use pcap_file::pcap::{PcapHeader, PcapPacket, PcapTsResolution, PcapWriter};
use uxdp_core::{Burst, BurstBuffer, Packet, Tally};

use crate::memory::{Observer, observe};
use crate::{Counters, Device, DropReason, Frames, Needs, Port, PortError};
pub use framing::Padding;
use framing::{Framer, check_links};
use reader::Reader;

/// A pcap or pcapng file, read as a stream.
///
/// Frames from `tcpdump -i any`, and of other links that carry IP, get an Ethernet header in place of their own.
/// A frame check sequence is removed if the file declares it.
pub struct Capture {
    reader: Reader,
    framer: Framer,
    observer: Option<Observer>,
}

impl Capture {
    /// Opens a file and reads its header.
    ///
    /// # Errors
    /// If the file cannot be opened, and as [`Self::from_reader`].
    pub fn open(path: impl AsRef<Path>) -> Result<Self, PortError> {
        let path = path.as_ref();
        Self::from_reader(
            std::fs::File::open(path)
                .map_err(|error| PortError::system(format!("open {}", path.display()), error))?,
        )
    }

    /// Reads a capture's header from any stream.
    ///
    /// # Errors
    /// [`PortError::Capture`] if it is neither pcap nor pcapng, or is of a link that Ethernet cannot stand for.
    pub fn from_reader(reader: impl Read + Send + 'static) -> Result<Self, PortError> {
        let reader = Reader::new(Box::new(reader))?;
        check_links(reader.interfaces())?;
        Ok(Self { reader, framer: Framer::default(), observer: None })
    }

    /// Says which incomplete frames run, with zeros for what is missing. By default they count as [`DropReason::Truncated`].
    pub fn pad(mut self, padding: Padding) -> Self {
        self.framer.padding = padding;
        self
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
    ///
    /// # Errors
    /// [`PortError::Capture`] at the first record that is damaged or cannot be read.
    pub fn read_into(mut self, frames: &mut Frames, fragments: bool) -> Result<(), PortError> {
        let mut take = |frame: Result<&[u8], _>, time| match frame {
            Ok(frame) => frames.append(frame, time),
            Err(reason) => frames.leave_out(reason),
        };
        while self.next(fragments, &mut take)? {}
        Ok(())
    }

    /// Reads one record or block, and gives `take` its frame and time if it has them. Returns false at the end.
    fn next(
        &mut self,
        fragments: bool,
        take: impl FnOnce(Result<&[u8], DropReason>, Duration),
    ) -> Result<bool, PortError> {
        let goes_on = self.reader.next(|record| take(self.framer.frame(&record, fragments), record.time))?;
        // Only now are all of a pcapng file's interfaces known.
        if goes_on { Ok(true) } else { check_links(self.reader.interfaces()).map(|()| false) }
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
            let read = self.capture.next(self.buffer.takes_fragments(), |frame, time| {
                match frame.and_then(|frame| Ok(self.buffer.push(frame)?)) {
                    Ok(()) => self.times.push(time),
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
    ///
    /// # Errors
    /// If the writer fails.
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
    ///
    /// # Errors
    /// If the writer fails.
    pub fn write(&mut self, frame: &[u8], time: Duration) -> io::Result<()> {
        let packet =
            PcapPacket::new(time.min(Duration::from_secs(u32::MAX.into())), frame.len() as u32, frame)
                .map_err(io::Error::other)?;
        self.0.write_packet(&packet).map(drop).map_err(write_failed)
    }

    /// Flushes the writer.
    ///
    /// # Errors
    /// If the writer fails.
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
