//! Just enough of rtnetlink to dump its tables and to hear that they changed.

use std::io;
use std::os::fd::OwnedFd;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

const HEADER: usize = 16;
const BUFFER: usize = 64 << 10;
const RTNLGRP_NEXTHOP: u32 = 32;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Change {
    Nothing,
    Neighbours,
    Anything,
}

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

    pub fn subscribed() -> io::Result<Self> {
        use libc::*;
        let groups = [
            RTNLGRP_LINK,
            RTNLGRP_NEIGH,
            RTNLGRP_IPV4_IFADDR,
            RTNLGRP_IPV4_ROUTE,
            RTNLGRP_IPV4_RULE,
            RTNLGRP_IPV4_NETCONF,
            RTNLGRP_IPV6_IFADDR,
            RTNLGRP_IPV6_ROUTE,
            RTNLGRP_IPV6_RULE,
            RTNLGRP_IPV6_NETCONF,
            self::RTNLGRP_NEXTHOP,
        ];
        let socket = Self::new()?;
        rustix::net::bind(
            &socket.0,
            &SocketAddrNetlink::new(0, groups.iter().fold(0, |mask, group| mask | 1 << (group - 1))),
        )?;
        Ok(socket)
    }

    /// Waits a moment for notifications, and takes all that there are.
    pub fn wait(&self) -> Change {
        let _or_timed_out = poll(
            &mut [PollFd::new(&self.0, PollFlags::IN)],
            Some(&Timespec { tv_sec: 0, tv_nsec: 200_000_000 }),
        );
        let (mut change, mut header) = (Change::Nothing, [0; HEADER]);
        for _ in 0..100_000 {
            change = change.max(match rustix::net::recv(&self.0, &mut header, RecvFlags::DONTWAIT) {
                Err(Errno::AGAIN) => break,
                Ok(_) if matches!(number(&header[4..6]) as u16, libc::RTM_NEWNEIGH | libc::RTM_DELNEIGH) => {
                    Change::Neighbours
                }
                // Lost notifications end up here too.
                _ => Change::Anything,
            });
        }
        change
    }

    /// Calls `visit` with the fixed part and the attributes of each object in a table.
    pub fn dump<const FIXED: usize>(
        &self,
        request: u16,
        mut visit: impl FnMut(&[u8; FIXED], Attributes<'_>),
    ) -> io::Result<()> {
        let flags = (libc::NLM_F_REQUEST | libc::NLM_F_DUMP) as u16;
        let message = [
            &((HEADER + FIXED) as u32).to_ne_bytes()[..],
            &request.to_ne_bytes(),
            &flags.to_ne_bytes(),
            &[0; 8],
            &[0; FIXED],
        ]
        .concat();
        rustix::net::send(&self.0, &message, SendFlags::empty())?;
        let mut buffer = vec![0; BUFFER];
        loop {
            let (len, _) = rustix::io::retry_on_intr(|| {
                rustix::net::recv(&self.0, &mut buffer[..], RecvFlags::empty())
            })?;
            for message in records(&buffer[..len], 4) {
                let body = message.get(HEADER..).unwrap_or_default();
                match (number(&message[4..6]) as i32, body.split_first_chunk()) {
                    (libc::NLMSG_DONE, _) => return Ok(()),
                    // A kernel without policy routing has no rules to list.
                    (libc::NLMSG_ERROR, _) if number(body) as i32 == -libc::EOPNOTSUPP => return Ok(()),
                    (libc::NLMSG_ERROR, _) => {
                        return Err(io::Error::from_raw_os_error(-(number(body) as i32)));
                    }
                    (_, Some((fixed, attributes))) => visit(fixed, Attributes(attributes)),
                    (_, None) => {}
                }
            }
        }
    }
}
