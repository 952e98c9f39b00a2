//! Just enough of rtnetlink to read and change its tables, and to hear that they changed.

#![allow(missing_docs)]

use std::io;
use std::os::fd::OwnedFd;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

const HEADER: usize = 16;
const BUFFER: usize = 64 << 10;

/// The first bytes of `bytes` as a number, with zeros for any that are missing.
pub fn number(bytes: &[u8]) -> u32 {
    bytes.iter().take(4).rev().fold(0, |number, byte| number << 8 | u32::from(*byte))
}

/// Records that start with their own length in `width` bytes, each aligned to four.
pub fn records(mut bytes: &[u8], width: usize) -> impl Iterator<Item = &[u8]> + Clone {
    std::iter::from_fn(move || {
        let record =
            bytes.get(..number(bytes.get(..width)?) as usize).filter(|record| record.len() >= 2 * width)?;
        bytes = bytes.get(record.len().next_multiple_of(4)..).unwrap_or_default();
        Some(record)
    })
}

/// An attribute, with its header and padding.
pub fn attribute(kind: u16, payload: &[u8]) -> Vec<u8> {
    let mut bytes = [&(4 + payload.len() as u16).to_ne_bytes(), &kind.to_ne_bytes(), payload].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

/// An attribute that holds others.
pub fn nest(kind: u16, attributes: &[Vec<u8>]) -> Vec<u8> {
    attribute(kind | libc::NLA_F_NESTED as u16, &attributes.concat())
}

/// A list of attributes.
#[derive(Clone, Copy)]
pub struct Attributes<'a>(pub &'a [u8]);

impl<'a> Attributes<'a> {
    pub fn get(self, kind: u16) -> Option<&'a [u8]> {
        records(self.0, 2)
            .find(|record| number(&record[2..4]) & 0x3fff == u32::from(kind))
            .map(|record| &record[4..])
    }

    pub fn number(self, kind: u16) -> Option<u32> {
        self.get(kind).map(number)
    }

    pub fn nested(self, kind: u16) -> Self {
        Self(self.get(kind).unwrap_or_default())
    }
}

pub struct Socket(OwnedFd);

impl Socket {
    pub fn new() -> io::Result<Self> {
        Ok(Self(rustix::net::socket_with(
            AddressFamily::NETLINK,
            SocketType::RAW,
            SocketFlags::CLOEXEC,
            None,
        )?))
    }

    /// A socket that hears of changes in these `RTNLGRP_*` groups.
    pub fn subscribed(groups: &[u32]) -> io::Result<Self> {
        let (socket, mask) = (Self::new()?, groups.iter().fold(0, |mask, group| mask | 1 << (group - 1)));
        rustix::net::bind(&socket.0, &SocketAddrNetlink::new(0, mask))?;
        Ok(socket)
    }

    /// Waits a moment for notifications, and gives `visit` the type and the first bytes of each.
    /// Those that were lost come as `NLMSG_OVERRUN`.
    pub fn wait(&self, mut visit: impl FnMut(u16, &[u8; 16])) {
        let _or_timed_out = poll(
            &mut [PollFd::new(&self.0, PollFlags::IN)],
            Some(&Timespec { tv_sec: 0, tv_nsec: 200_000_000 }),
        );
        let mut parts = [[0; HEADER]; 2];
        for _ in 0..100_000 {
            match rustix::net::recv(&self.0, parts.as_flattened_mut(), RecvFlags::DONTWAIT) {
                Err(Errno::AGAIN) => break,
                Ok(_) => visit(number(&parts[0][4..6]) as u16, &parts[1]),
                Err(_) => visit(libc::NLMSG_OVERRUN as u16, &[0; _]),
            }
        }
    }

    /// Calls `visit` with the fixed part and the attributes of each object in a table.
    pub fn dump<const FIXED: usize>(
        &self,
        request: u16,
        mut visit: impl FnMut(&[u8; FIXED], Attributes<'_>),
    ) -> io::Result<()> {
        let outcome = self.exchange(request, libc::NLM_F_DUMP, &[0; FIXED], |body| {
            body.split_first_chunk().inspect(|(fixed, attributes)| visit(fixed, Attributes(attributes)));
        });
        // A kernel without policy routing has no rules to list.
        outcome
            .or_else(|error| if error.raw_os_error() == Some(libc::EOPNOTSUPP) { Ok(()) } else { Err(error) })
    }

    /// Sends a request with these `NLM_F_*` flags, and returns its answer, which may be empty.
    pub fn request(&self, request: u16, flags: i32, body: &[Vec<u8>]) -> io::Result<Vec<u8>> {
        let mut answer = Vec::new();
        self.exchange(request, flags | libc::NLM_F_ACK, &body.concat(), |body| answer = body.to_vec())?;
        Ok(answer)
    }

    fn exchange(
        &self,
        request: u16,
        flags: i32,
        body: &[u8],
        mut visit: impl FnMut(&[u8]),
    ) -> io::Result<()> {
        let (len, flags) = ((HEADER + body.len()) as u32, (libc::NLM_F_REQUEST | flags) as u16);
        let message = [&len.to_ne_bytes()[..], &request.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8], body];
        rustix::net::send(&self.0, &message.concat(), SendFlags::empty())?;
        let mut buffer = vec![0; BUFFER];
        loop {
            let (len, _) = rustix::io::retry_on_intr(|| {
                rustix::net::recv(&self.0, &mut buffer[..], RecvFlags::empty())
            })?;
            for message in records(&buffer[..len], 4) {
                let body = message.get(HEADER..).unwrap_or_default();
                match (number(&message[4..6]) as i32, number(body) as i32) {
                    (libc::NLMSG_DONE, _) | (libc::NLMSG_ERROR, 0) => return Ok(()),
                    (libc::NLMSG_ERROR, errno) => return Err(io::Error::from_raw_os_error(-errno)),
                    _ => visit(body),
                }
            }
        }
    }
}
