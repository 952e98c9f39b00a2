//! The few keys of `uxdp top`. crossterm's reader would spin for ever once the terminal has hung up.

use std::fs::File;
use std::io::{self, Read};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};

#[derive(Debug, PartialEq)]
pub enum Key {
    Quit,
    Up,
    Down,
}

pub struct Keyboard(File);

fn parse(mut bytes: &[u8]) -> Vec<Key> {
    let mut keys = Vec::new();
    loop {
        let key;
        (key, bytes) = match bytes {
            [] => return keys,
            [0x1b, b'[' | b'O', b'A', rest @ ..] | [b'k', rest @ ..] => (Some(Key::Up), rest),
            [0x1b, b'[' | b'O', b'B', rest @ ..] | [b'j', rest @ ..] => (Some(Key::Down), rest),
            // Escape by itself, and Ctrl-C.
            [0x1b] | [b'q' | 0x03, ..] => (Some(Key::Quit), &[][..]),
            [_, rest @ ..] => (None, rest),
        };
        keys.extend(key);
    }
}

impl Keyboard {
    pub fn open() -> io::Result<Self> {
        File::open("/dev/tty").map(Self)
    }

    /// The keys that come within this time. A hang-up counts as a wish to quit.
    pub fn wait(&mut self, time: Duration) -> Vec<Key> {
        if poll(&mut [PollFd::new(&self.0, PollFlags::IN)], time.try_into().ok().as_ref()) != Ok(1) {
            return Vec::new();
        }
        let mut bytes = [0; 4096];
        match self.0.read(&mut bytes) {
            Ok(len @ 1..) => parse(&bytes[..len]),
            _ => vec![Key::Quit],
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Key::*;

    #[test]
    fn other_sequences_are_no_escape() {
        assert_eq!(super::parse(b"\x1b[B\x1b[5~xk\x1bOA\x1b"), [Down, Up, Up, Quit]);
    }
}
