//! Netlink sockets that stay in their network namespace. `netlink-bindings` has the messages.

use std::os::fd::OwnedFd;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;
use std::{fmt, io};

use netlink_bindings::builtin::Nlmsghdr;
use netlink_bindings::traits::NetlinkRequest;
use netlink_bindings::{nlctrl, rt_link};
use netlink_socket2::{NetlinkSocket, ReplyError};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{AddressFamily, RecvFlags, SocketFlags, SocketType};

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

    /// Waits up to 200 ms for notifications. See [`Self::wait_for`].
    pub fn wait(&self, visit: impl FnMut(u16, &[u8])) {
        self.wait_for(Duration::from_millis(200), visit);
    }

    /// Waits for notifications, and gives `visit` the type and the fixed header of each. Those that
    /// were lost come as one `NLMSG_OVERRUN`.
    pub fn wait_for(&self, timeout: Duration, mut visit: impl FnMut(u16, &[u8])) {
        // After a timeout or a signal the loop finds nothing.
        _ = poll(&mut [PollFd::new(&self.0, PollFlags::IN)], timeout.try_into().ok().as_ref());
        let mut message = [0; 2 * Nlmsghdr::len()];
        // A flood of changes must not keep the caller from acting on them.
        for _ in 0..100_000 {
            match rustix::net::recv(&self.0, &mut message, RecvFlags::DONTWAIT) {
                Err(Errno::AGAIN) => break,
                Ok(_) => visit(Nlmsghdr::new_from_zeroed(&message).r#type, &message[Nlmsghdr::len()..]),
                Err(_) => visit(libc::NLMSG_OVERRUN as u16, &[]),
            }
        }
    }
}
