//! Answers that stream until the client leaves or the instance ends: packets, and events.

use std::io::{self, BufWriter, ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};
use uxdp_dataplane::capture::{Capture, DumpWriter, Wanted};

use crate::state::EventLines;

const PAUSE: Duration = Duration::from_millis(2);
/// How long a client that does not read may hold up the instance's end.
const LAST_TIMEOUT: Duration = Duration::from_secs(2);

/// Sends a pcapng file, after `agree` has said that it follows.
pub fn packets(
    mut stream: &UnixStream,
    capture: &Capture,
    wanted: Wanted,
    agree: impl FnOnce() -> io::Result<()>,
    is_ending: impl Fn() -> bool,
) -> io::Result<()> {
    let subscriber = capture.add(wanted);
    let send = || {
        agree()?;
        stream.set_write_timeout(Some(100 * PAUSE))?;
        let (mut writer, mut is_drained, mut is_last, mut deadline) =
            (DumpWriter::new(&subscriber)?, false, false, None);
        while !(is_last && is_drained) {
            // Both the client's leaving and the instance's end make the socket readable.
            let pause = if is_drained { PAUSE } else { Duration::ZERO }.try_into().ok();
            if !is_last && poll(&mut [PollFd::new(stream, PollFlags::IN)], pause.as_ref()) == Ok(1) {
                is_last = true;
                capture.remove(&subscriber);
            }
            let piece;
            (piece, is_drained) = writer.next_piece(&subscriber, is_last)?;
            let mut rest = &piece[..];
            while !rest.is_empty() {
                if is_ending()
                    && *deadline.get_or_insert_with(|| Instant::now() + LAST_TIMEOUT) < Instant::now()
                {
                    return Err(ErrorKind::TimedOut.into());
                }
                match stream.write(rest) {
                    Ok(count) => rest = &rest[count..],
                    Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
                    Err(error) => return Err(error),
                }
            }
        }
        stream.shutdown(Shutdown::Both)
    };
    let outcome = { send }();
    capture.remove(&subscriber);
    outcome
}

/// Sends lines of JSON.
pub fn events(
    mut stream: &UnixStream,
    mut lines: EventLines,
    is_ending: impl Fn() -> bool,
) -> io::Result<()> {
    // Reading is how to notice that the client has gone, and doubles as the pause between polls.
    stream.set_read_timeout(Some(Duration::from_millis(1)))?;
    let mut out = BufWriter::new(stream);
    loop {
        let (is_last, written) = (is_ending(), lines.write(&mut out)?);
        out.flush()?;
        let has_left = written == 0 && matches!(stream.read(&mut [0]), Ok(0)) && !is_ending();
        if is_last || has_left {
            return stream.shutdown(Shutdown::Both);
        }
    }
}
