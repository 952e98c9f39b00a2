//! Ports for tests of the workers: one in memory, and one that makes any other fail.

use std::os::fd::BorrowedFd;

use uxdp_core::{Action, Burst, BurstBuffer, Packet, PortError, Tally};
use uxdp_io::{Counters, Port};

/// An interface that receives a number of frames, and counts as sent whatever it is given.
pub struct Loopback {
    ifindex: u32,
    left: u64,
    buffer: BurstBuffer,
}

impl Loopback {
    /// An interface with this index, which ends after `frames`.
    pub fn new(ifindex: u32, frames: u64) -> Self {
        Self { ifindex, left: frames, buffer: BurstBuffer::new() }
    }
}

impl Port for Loopback {
    fn receive(&mut self, _: &Counters) -> Result<Option<&mut Burst>, PortError> {
        self.buffer.clear();
        while self.left > 0 && self.buffer.push(&[0; 64]).is_ok() {
            self.left -= 1;
        }
        Ok(Some(self.buffer.burst()).filter(|burst| !burst.is_empty()))
    }

    fn complete(&mut self, tally: Tally, counters: &Counters) -> Result<(), PortError> {
        counters.add_sent(tally.count(Action::Tx) as u64);
        Ok(())
    }

    fn origin(&self) -> Option<(u32, u32)> {
        Some((self.ifindex, 0))
    }

    fn send(&mut self, _: &Packet<'_>, counters: &Counters) {
        counters.add_sent(1);
    }
}

/// The calls of a port that can fail.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs)]
pub enum Call {
    Receive,
    Complete,
    Flush,
    Tend,
}

/// A port whose `call` fails, or `panics`, every time after some `successes`.
#[allow(missing_docs)]
pub struct Faulty<P> {
    pub port: P,
    pub call: Call,
    pub successes: u32,
    pub panics: bool,
}

impl<P> Faulty<P> {
    fn enter(&mut self, call: Call) -> Result<&mut P, PortError> {
        if call == self.call {
            assert!(self.successes > 0 || !self.panics, "a planted panic");
            let planted = || PortError::system("go on", std::io::Error::other("a planted fault"));
            self.successes = self.successes.checked_sub(1).ok_or_else(planted)?;
        }
        Ok(&mut self.port)
    }
}

impl<P: Port> Port for Faulty<P> {
    fn receive(&mut self, counters: &Counters) -> Result<Option<&mut Burst>, PortError> {
        self.enter(Call::Receive)?.receive(counters)
    }

    fn complete(&mut self, tally: Tally, counters: &Counters) -> Result<(), PortError> {
        self.enter(Call::Complete)?.complete(tally, counters)
    }

    fn flush(&mut self, counters: &Counters) -> Result<(), PortError> {
        self.enter(Call::Flush)?.flush(counters)
    }

    fn tend(&mut self, counters: &Counters) -> Result<(), PortError> {
        self.enter(Call::Tend)?.tend(counters)
    }

    fn origin(&self) -> Option<(u32, u32)> {
        self.port.origin()
    }

    fn has_fragments(&self) -> bool {
        self.port.has_fragments()
    }

    fn send(&mut self, packet: &Packet<'_>, counters: &Counters) {
        self.port.send(packet, counters);
    }

    fn pass(&mut self, packet: &Packet<'_>, counters: &Counters) {
        self.port.pass(packet, counters);
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.port.descriptor()
    }

    fn close_intake(&mut self) -> usize {
        self.port.close_intake()
    }
}
