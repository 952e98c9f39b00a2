//! Netlink sockets that stay in their network namespace. `netlink-bindings` has the messages.

use std::os::fd::OwnedFd;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;
use std::{fmt, io};

use netlink_bindings::builtin::Nlmsghdr;
use netlink_bindings::traits::NetlinkRequest;
use netlink_bindings::{nlctrl, rt_link};
use netlink_socket2::{NetlinkSocket, ReplyError};
use rustix::buffer::spare_capacity;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, sockopt};

/// Why the kernel refused a request.
#[derive(Debug)]
pub struct Error {
    /// The error number.
    pub errno: Errno,
    /// The kernel's or the driver's own words, from the extended ACK.
    pub reason: Option<String>,
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.reason {
            Some(reason) => write!(f, "\"{}\"", crate::Plain(reason)),
            None => self.errno.fmt(f),
        }
    }
}

impl std::error::Error for Error {}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        let errno = Errno::from_io_error(&error);
        Self { errno: errno.unwrap_or(Errno::PROTO), reason: errno.is_none().then(|| error.to_string()) }
    }
}

impl From<ReplyError> for Error {
    fn from(error: ReplyError) -> Self {
        let message =
            error.ext_ack().and_then(|ack| Some(ack.get_msg().ok()?.to_string_lossy().into_owned()));
        let plain = Self::from(io::Error::from(error));
        Self { reason: message.or(plain.reason), ..plain }
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        match error.reason {
            Some(_) if error.errno != Errno::PERM => Self::new(error.errno.kind(), error),
            _ => error.errno.into(),
        }
    }
}

/// Makes requests in the network namespace of the thread that opened it.
pub struct Socket(Mutex<NetlinkSocket>);

impl Socket {
    /// Opens it in the calling thread's namespace.
    pub fn new() -> io::Result<Self> {
        // The crate opens each protocol's socket on first use, in whatever namespace the thread has by then.
        let socket = Self(NetlinkSocket::new().into());
        let loopback = rt_link::Ifinfomsg { ifi_index: 1, ..Default::default() };
        socket.each(&rt_link::Request::new().op_getlink_do(&loopback), |_| {})?;
        let mut family = nlctrl::Request::new().op_getfamily_do();
        family.encode().push_family_name(c"nlctrl");
        socket.each(&family, |_| {})?;
        Ok(socket)
    }

    /// Sends a request, and calls `visit` with each reply.
    pub fn each<R: NetlinkRequest>(
        &self,
        request: &R,
        mut visit: impl FnMut(R::ReplyType<'_>),
    ) -> Result<(), Error> {
        let mut socket = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let mut replies = socket.request(request)?;
        while let Some(reply) = replies.recv() {
            visit(reply?);
        }
        Ok(())
    }

    /// Sends a request that has one reply, and returns what `read` makes of it.
    pub fn get<R: NetlinkRequest, T>(
        &self,
        request: &R,
        read: impl Fn(R::ReplyType<'_>) -> T,
    ) -> Result<T, Error> {
        let mut answer = None;
        self.each(request, |reply| answer = Some(read(reply)))?;
        answer.ok_or(Error { errno: Errno::NOMSG, reason: None })
    }

    /// Sends a request that changes something.
    pub fn change(&self, request: &impl NetlinkRequest) -> Result<(), Error> {
        self.each(request, |_| {})
    }
}

/// One message from the kernel.
#[allow(missing_docs)]
pub struct Message<'a> {
    pub kind: u16,
    pub flags: u16,
    pub payload: &'a [u8],
}

/// Larger than any datagram: a dump fills at most 32 KiB, and a message's attributes have 16-bit lengths.
const DATAGRAM: usize = 128 << 10;
/// The most datagrams that are taken at once, so that a flood of changes cannot keep the caller from acting on them.
const BATCH: usize = 1024;

fn messages(mut datagram: &[u8]) -> impl Iterator<Item = Message<'_>> {
    std::iter::from_fn(move || {
        let header = Nlmsghdr::new_from_slice(datagram.get(..Nlmsghdr::len())?)?;
        let payload = datagram.get(Nlmsghdr::len()..header.len as usize)?;
        datagram = datagram.get((header.len as usize).next_multiple_of(4)..).unwrap_or_default();
        Some(Message { kind: header.r#type, flags: header.flags, payload })
    })
}

/// Hears of changes in the network namespace of the thread that opened it.
pub struct Notifications(OwnedFd);

impl Notifications {
    /// Joins these `RTNLGRP_*` groups.
    pub fn subscribe(groups: &[u32]) -> io::Result<Self> {
        let socket =
            rustix::net::socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, None)?;
        let mask = groups.iter().fold(0, |mask, group| mask | 1 << (group - 1));
        rustix::net::bind(&socket, &SocketAddrNetlink::new(0, mask))?;
        Ok(Self(socket))
    }

    /// Lets this many bytes of notifications wait, or without privileges as many as the system allows.
    pub fn set_backlog(&self, bytes: usize) -> io::Result<()> {
        let forced = sockopt::set_socket_recv_buffer_size_force(&self.0, bytes);
        Ok(forced.or_else(|_| sockopt::set_socket_recv_buffer_size(&self.0, bytes))?)
    }

    /// Waits until a notification has come, or for the timeout.
    pub fn wait_until_ready(&self, timeout: Duration) {
        // After a signal the caller finds nothing, as after a timeout.
        _ = poll(&mut [PollFd::new(&self.0, PollFlags::IN)], timeout.try_into().ok().as_ref());
    }

    /// Waits up to 200 ms, and tells if anything has changed.
    pub fn wait(&self) -> bool {
        self.wait_until_ready(Duration::from_millis(200));
        !matches!(self.take(|_| Ok(())), Ok(0))
    }

    /// Gives `visit` some of the notifications that have come, and counts them. It fails if any were lost.
    pub fn take(&self, mut visit: impl FnMut(Message<'_>) -> io::Result<()>) -> io::Result<usize> {
        let mut buffer = Vec::with_capacity(DATAGRAM);
        for count in 0..BATCH {
            match self.receive(&mut buffer, RecvFlags::DONTWAIT) {
                Err(Errno::AGAIN) => return Ok(count),
                outcome => outcome?,
            }
            messages(&buffer).try_for_each(&mut visit)?;
        }
        Ok(BATCH)
    }

    fn receive(&self, buffer: &mut Vec<u8>, flags: RecvFlags) -> rustix::io::Result<()> {
        buffer.clear();
        rustix::io::retry_on_intr(|| rustix::net::recv(&self.0, spare_capacity(buffer), flags)).map(drop)
    }

    /// Asks for all things of a kind, in every family, on a socket that is in no group. The request's fixed
    /// header is `header_len` zeros. The error is `Interrupted` if a change may have made the kernel skip some.
    pub fn dump(
        &self,
        kind: u16,
        header_len: usize,
        mut visit: impl FnMut(Message<'_>) -> io::Result<()>,
    ) -> io::Result<()> {
        let (len, flags) = (Nlmsghdr::len() + header_len, (libc::NLM_F_REQUEST | libc::NLM_F_DUMP) as u16);
        let mut buffer =
            Nlmsghdr { len: len as u32, r#type: kind, flags, seq: 0, pid: 0 }.as_slice().to_vec();
        buffer.resize(len, 0);
        rustix::net::send(&self.0, &buffer, SendFlags::empty())?;
        buffer.reserve(DATAGRAM);
        // The rest is read even after an error, or it would come as the answer to the next request.
        let mut outcome = Ok(());
        loop {
            self.receive(&mut buffer, RecvFlags::empty())?;
            for message in messages(&buffer) {
                if i32::from(message.flags) & libc::NLM_F_DUMP_INTR != 0 {
                    outcome = outcome.and(Err(Errno::INTR.into()));
                }
                if matches!(message.kind.into(), libc::NLMSG_DONE | libc::NLMSG_ERROR) {
                    return match message.payload.first_chunk().map_or(0, |code| i32::from_ne_bytes(*code)) {
                        0.. => outcome,
                        code => Err(io::Error::from_raw_os_error(-code)),
                    };
                }
                outcome = outcome.and_then(|()| visit(message));
            }
        }
    }
}

/// Moves the calling thread into a new network namespace.
pub fn enter_new_namespace() -> io::Result<()> {
    // SAFETY: only the network namespace changes, which no open descriptor depends on.
    Ok(unsafe { rustix::thread::unshare_unsafe(rustix::thread::UnshareFlags::NEWNET) }?)
}
