//! An instance's side of `uxdp dump`: pcapng, until the client stops writing or the instance ends.

use std::io::{self, Write};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};

use super::Conversation;
use crate::hosting::Ledger;
use crate::wiretap::{self, Listener, Wanted, Wiretap};

const PAUSE: Duration = Duration::from_millis(2);
/// How long a client that does not read may hold up the instance's end.
const LAST_PATIENCE: Duration = Duration::from_secs(2);
const CHUNK: usize = 256 << 10;

impl Conversation<'_> {
    /// Sends the packets of all the workers that this ledger counts.
    pub fn dump_all(&self, ledger: &Ledger, wanted: Wanted) -> io::Result<()> {
        self.dump(&ledger.1, wanted)
    }

    pub(super) fn dump(&self, tap: &Wiretap, wanted: Wanted) -> io::Result<()> {
        let mut out = Vec::new();
        wiretap::write_header(&mut out, wanted.snap_length);
        let listener = tap.add(wanted);
        let outcome = self.agree().and_then(|()| self.stream_packets(tap, &listener, out));
        tap.remove(&listener);
        outcome
    }

    fn stream_packets(
        &self,
        tap: &Wiretap,
        listener: &std::sync::Arc<Listener>,
        mut out: Vec<u8>,
    ) -> io::Result<()> {
        let (mut reported, mut is_idle, mut is_last, mut deadline) = ([0; 3], false, false, None);
        self.stream.set_write_timeout(Some(100 * PAUSE))?;
        loop {
            // Both the client's leaving and the instance's end make the socket readable.
            let pause = if is_idle { PAUSE } else { Duration::ZERO };
            if !is_last
                && poll(&mut [PollFd::new(self.stream, PollFlags::IN)], pause.try_into().ok().as_ref())
                    == Ok(1)
            {
                is_last = true;
                tap.remove(listener);
            }
            while out.len() < CHUNK
                && let Some(batch) = listener.take()
            {
                batch.records.iter().for_each(|record| wiretap::write_packet(&mut out, &batch, record));
            }
            is_idle = out.len() < CHUNK;
            if std::mem::replace(&mut reported, listener.lost()) != reported || is_last && is_idle {
                wiretap::write_losses(&mut out, reported);
            }
            self.write_patiently(&out, &mut deadline)?;
            out.clear();
            if is_last && is_idle {
                return Ok(());
            }
        }
    }

    fn write_patiently(&self, mut bytes: &[u8], deadline: &mut Option<Instant>) -> io::Result<()> {
        while !bytes.is_empty() {
            if self.is_ending()
                && *deadline.get_or_insert_with(|| Instant::now() + LAST_PATIENCE) < Instant::now()
            {
                return Err(io::ErrorKind::TimedOut.into());
            }
            match { self.stream }.write(bytes) {
                Ok(count) => bytes = &bytes[count..],
                Err(error)
                    if matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }
}
