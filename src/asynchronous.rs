//! Sockets in a tokio runtime.

use std::future::poll_fn;
use std::os::fd::OwnedFd;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::{Burst, Datagram, Datagrams, Error, Result, Socket, UdpSocket};

/// A [`Socket`] or a [`UdpSocket`] whose calls wait in a tokio runtime.
///
/// The program runs inside `receive`, so some task must keep calling that.
///
/// ```no_run
/// # use uxdp::{Async, Datagrams, UdpSocket};
/// # async fn echo(socket: UdpSocket) -> uxdp::Result<()> {
/// let (mut socket, mut batch) = (Async::new(socket)?, Datagrams::new());
/// loop {
///     socket.receive(&mut batch).await?;
///     socket.send(batch.iter()).await?;
/// }
/// # }
/// ```
#[derive(Debug)]
pub struct Async<S> {
    pub(crate) socket: S,
    /// A copy of its descriptor.
    readiness: AsyncFd<OwnedFd>,
}

mod sealed {
    pub trait Source: std::os::fd::AsFd {}

    impl Source for crate::Socket {}
    impl Source for crate::UdpSocket {}
}

/// Waits for a full port, which does not tell when it has room again.
async fn back_off(tries: &mut u32) {
    *tries += 1;
    if *tries < 64 {
        tokio::task::yield_now().await
    } else {
        tokio::time::sleep(Duration::from_millis(1)).await
    }
}

impl<S: sealed::Source> Async<S> {
    /// Registers a socket with the calling task's runtime, which must have its I/O and time drivers enabled.
    ///
    /// # Errors
    /// If the runtime cannot watch the socket's descriptor.
    pub fn new(socket: S) -> Result<Self> {
        tokio::runtime::Handle::try_current().map_err(Error::invalid)?;
        let readiness =
            rustix::io::fcntl_dupfd_cloexec(&socket, 0).map_err(Error::system("register a socket"))?;
        // SAFETY: the descriptor is owned, and nothing else can reach it.
        let readiness = unsafe { AsyncFd::register_with_interest(readiness, Interest::READABLE) };
        Ok(Self { readiness: readiness.map_err(Error::system("register a socket"))?, socket })
    }

    /// The socket.
    pub fn get_ref(&self) -> &S {
        &self.socket
    }

    /// The socket, which is no longer registered.
    pub fn into_inner(self) -> S {
        self.socket
    }

    /// Calls `receive` until it has something.
    pub(crate) fn poll_with(
        &mut self,
        context: &mut Context<'_>,
        mut receive: impl FnMut(&mut S) -> Result<usize>,
    ) -> Poll<Result<usize>> {
        loop {
            let mut guard =
                ready!(self.readiness.poll_read_ready(context)).map_err(Error::system("wait for frames"))?;
            match receive(&mut self.socket)? {
                0 => guard.clear_ready(),
                count => return Poll::Ready(Ok(count)),
            }
        }
    }
}

impl Async<Socket> {
    /// Like [`Socket::receive`], but waits until there are packets. It is safe to cancel.
    ///
    /// # Errors
    /// As [`Socket::receive`].
    pub async fn receive(&mut self, mut handler: impl FnMut(&mut Burst)) -> Result<usize> {
        poll_fn(|context| self.poll_with(context, |socket| socket.receive(&mut handler))).await
    }

    /// Like [`Socket::send`], but waits until the port has taken all the frames.
    ///
    /// # Errors
    /// As [`Socket::send`].
    pub async fn send(&mut self, interface: u32, mut frames: &mut Burst) -> Result<()> {
        let mut tries = 0;
        while !frames.is_empty() {
            match self.socket.send(interface, frames)? {
                0 => back_off(&mut tries).await,
                count => frames = frames.after(count),
            }
        }
        Ok(())
    }
}

impl Async<UdpSocket> {
    /// Like [`UdpSocket::receive`], but waits until there are datagrams. It is safe to cancel.
    ///
    /// # Errors
    /// As [`UdpSocket::receive`].
    pub async fn receive(&mut self, batch: &mut Datagrams) -> Result<usize> {
        poll_fn(|context| self.poll_with(context, |socket| socket.receive(batch))).await
    }

    /// Like [`UdpSocket::send`], but waits until the port has taken all the datagrams.
    ///
    /// # Errors
    /// As [`UdpSocket::send`].
    pub async fn send<'a>(
        &mut self,
        datagrams: impl IntoIterator<Item = Datagram<'a>, IntoIter: Clone>,
    ) -> Result<()> {
        let (mut left, mut tries) = (datagrams.into_iter().peekable(), 0);
        while left.peek().is_some() {
            match self.socket.send(left.clone())? {
                0 => back_off(&mut tries).await,
                count => _ = left.nth(count - 1),
            }
        }
        Ok(())
    }
}
