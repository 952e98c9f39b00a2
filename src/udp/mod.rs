//! UDP on top of a [`Socket`].

mod datagram;
mod fallback;
mod headers;

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::time::Duration;

pub use datagram::{Datagram, Datagrams, Ecn};
use fallback::Fallback;
use rustix::io::Errno;
use uxdp_vm::Routes;

use crate::{Action, BurstBuffer, DropReason, Error, Result, Socket};

/// Under load, how many calls pass between two looks at the kernel's socket.
const FALLBACK_EVERY: u32 = 64;

/// A UDP socket on one worker's queues, with the host's addresses, routes and neighbours.
///
/// It has a kernel socket on the same port beside it, for all that needs the host's stack: fragments,
/// VLANs, link-local addresses, other interfaces, and a neighbour that is not known yet. Frames that
/// are not for it, or are damaged, are passed to the host. The rest go past the host's firewall.
/// Datagrams are never fragmented on their way out.
///
/// ```no_run
/// # use std::time::Duration;
/// # use uxdp::{Datagrams, UdpSocket};
/// # fn echo(attachment: uxdp::Attachment) -> uxdp::Result<()> {
/// let (_workers, sockets) = attachment.cpus([2]).start_sockets("xsks")?;
/// let mut socket = UdpSocket::bind(sockets, ([0, 0, 0, 0], 7).into())?.remove(0);
/// let mut batch = Datagrams::new();
/// loop {
///     match socket.receive(&mut batch)? {
///         0 => socket.wait(Duration::from_secs(1))?,
///         _ => _ = socket.send(batch.iter())?,
///     }
/// }
/// # }
/// ```
pub struct UdpSocket {
    pub(crate) socket: Socket,
    address: SocketAddr,
    routes: Routes,
    fallback: Fallback,
    calls: u32,
    /// The frames that are to leave through `interface`.
    outgoing: BurstBuffer,
    interface: u32,
}

impl UdpSocket {
    /// Gives each worker's socket the same address. An unspecified one means all of the host's, and
    /// `[::]` includes IPv4, as mapped addresses. Call it in the network namespace of the interfaces.
    /// An error drops the sockets, which stops the workers.
    ///
    /// # Errors
    /// If the kernel does not give out the address and port.
    pub fn bind(sockets: Vec<Socket>, mut address: SocketAddr) -> Result<Vec<Self>> {
        let (failed, is_shared) = (Error::system(format!("bind to {address}")), sockets.len() > 1);
        let routes = Routes::follow().map_err(Error::system("read this namespace's routes"))?;
        let bind = |socket: Socket| {
            let fallback = Fallback::bind(address, is_shared)?;
            address = fallback.socket.local_addr()?;
            socket.watch(&fallback.socket)?;
            Ok(Self {
                socket,
                address,
                routes: routes.another()?,
                fallback,
                calls: 0,
                outgoing: BurstBuffer::new(),
                interface: 0,
            })
        };
        sockets.into_iter().map(bind).collect::<io::Result<_>>().map_err(failed)
    }

    /// Its address, with the port that was chosen if that was 0.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// The socket that it is on.
    pub fn socket(&self) -> &Socket {
        &self.socket
    }

    /// Replaces the contents of `batch` with what has arrived, and returns their number. It does not
    /// block. As with [`Socket::receive`], call it until it returns 0 before you wait.
    ///
    /// # Errors
    /// [`Error::Stopped`](crate::Error::Stopped) once the workers have stopped, or the error of a port that has failed.
    pub fn receive(&mut self, batch: &mut Datagrams) -> Result<usize> {
        let Self { socket, address, routes, .. } = self;
        batch.clear();
        let delivered = socket.receive(|burst| {
            for mut packet in burst.packets() {
                match headers::parse(packet.data())
                    .and_then(|(datagram, port)| accept(datagram, port, *address, routes))
                {
                    Some(datagram) => batch.push(datagram),
                    None => packet.set_action(Action::Pass),
                }
            }
        })?;
        self.calls = self.calls.wrapping_add(1);
        if batch.is_empty() || self.calls.is_multiple_of(FALLBACK_EVERY) {
            self.fallback.receive(batch);
        }
        if batch.is_empty() && delivered > 0 {
            self.socket.wake_within(Duration::ZERO)?;
        }
        Ok(batch.len())
    }

    /// Sends datagrams, and returns how many of the first it took, which is fewer while the port is full.
    ///
    /// One that cannot be sent is no error, since any peer can bring that about. It is taken, and
    /// [counted](crate::Stats::drops) as too large or as failed.
    ///
    /// # Errors
    /// [`Error::Stopped`](crate::Error::Stopped) once the workers have stopped, or the error of a port that has failed.
    pub fn send<'a>(&mut self, datagrams: impl IntoIterator<Item = Datagram<'a>>) -> Result<usize> {
        self.send_some(datagrams, false)
    }

    /// With `are_all_or_none` it takes no part of a burst unless the port has room for all of it.
    pub(crate) fn send_some<'a>(
        &mut self,
        datagrams: impl IntoIterator<Item = Datagram<'a>>,
        are_all_or_none: bool,
    ) -> Result<usize> {
        let mut sent = 0;
        for datagram in datagrams {
            let mut room = [0; _];
            let direct = self.frame(&datagram, &mut room);
            if self.outgoing.is_full() || direct.is_none_or(|(interface, _)| interface != self.interface) {
                let waiting = self.outgoing.burst().len();
                let count = self.flush(are_all_or_none)?;
                sent += count;
                if count < waiting {
                    return Ok(sent);
                }
            }
            if let Some((interface, headers)) = direct {
                self.interface = interface;
                self.outgoing.push_parts(&[headers, datagram.payload]).map_err(Error::invalid)?;
                continue;
            }
            if let Err(error) = self.fallback.send(&datagram) {
                let reason = match Errno::from_io_error(&error) {
                    Some(Errno::MSGSIZE) => DropReason::TxTooLarge,
                    Some(Errno::AGAIN) => DropReason::TxRingFull,
                    _ => DropReason::TxFailed,
                };
                self.socket.count_unsent(reason, 1);
            }
            sent += 1;
        }
        Ok(sent + self.flush(are_all_or_none)?)
    }

    /// A datagram's interface and headers, unless the kernel has to send it.
    fn frame<'a>(
        &mut self,
        datagram: &Datagram<'_>,
        room: &'a mut [u8; headers::LONGEST],
    ) -> Option<(u32, &'a [u8])> {
        let peer = SocketAddr::new(datagram.peer.ip().to_canonical(), datagram.peer.port());
        let local = match datagram.local.unwrap_or(self.address.ip()).to_canonical() {
            any if any.is_unspecified() && peer.is_ipv4() => Ipv4Addr::UNSPECIFIED.into(),
            any if any.is_unspecified() => {
                Some(Ipv6Addr::UNSPECIFIED.into()).filter(|_| self.address.is_ipv6())?
            }
            local => Some(local).filter(|local| !local.is_loopback() && self.routes.is_local(*local))?,
        };
        let hop = self.routes.next_hop(SocketAddr::new(local, self.address.port()), peer)?;
        if peer.port() == 0 || !self.socket.worker().interfaces().contains(&hop.interface) {
            return None;
        }
        let (source, mtu) = (
            SocketAddr::new(hop.source, self.address.port()),
            hop.mtu.min(uxdp_core::MAX_LINEAR - uxdp_core::MIN_FRAME),
        );
        Some((hop.interface, headers::write(room, hop.macs, source, &Datagram { peer, ..*datagram }, mtu)?))
    }

    fn flush(&mut self, are_all_or_none: bool) -> Result<usize> {
        let frames = self.outgoing.burst();
        let least = if are_all_or_none { frames.len() } else { 0 };
        let sent =
            if frames.is_empty() { Ok(0) } else { self.socket.send_datagrams(self.interface, frames, least) };
        self.outgoing.clear();
        sent
    }

    /// Blocks until [`Self::receive`] may have something to do, or for `timeout`.
    ///
    /// # Errors
    /// If the system cannot wait on the socket.
    pub fn wait(&self, timeout: Duration) -> Result<()> {
        self.socket.wait(timeout)
    }
}

/// The datagram as a socket at `address` gets it, unless it is for the host to judge.
fn accept<'a>(
    datagram: Datagram<'a>,
    port: u16,
    address: SocketAddr,
    routes: &mut Routes,
) -> Option<Datagram<'a>> {
    let (peer, local) = (datagram.peer.ip(), datagram.local?);
    let is_plain = |ip: IpAddr| {
        let is_special = match ip {
            IpAddr::V4(ip) => ip.is_broadcast(),
            IpAddr::V6(ip) => ip.is_unicast_link_local() || ip.to_ipv4_mapped().is_some(),
        };
        !(is_special || ip.is_unspecified() || ip.is_loopback() || ip.is_multicast())
    };
    let is_bound = match address.ip() {
        any if any.is_unspecified() => (any.is_ipv6() || local.is_ipv4()) && routes.is_local(local),
        own => own.to_canonical() == local,
    };
    let in_family = |ip| {
        if let (IpAddr::V4(ip), true) = (ip, address.is_ipv6()) { ip.to_ipv6_mapped().into() } else { ip }
    };
    (port == address.port() && is_bound && is_plain(peer) && is_plain(local) && peer != local).then(|| {
        Datagram {
            peer: SocketAddr::new(in_family(peer), datagram.peer.port()),
            local: Some(in_family(local)),
            ..datagram
        }
    })
}

impl AsFd for UdpSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl AsRawFd for UdpSocket {
    fn as_raw_fd(&self) -> RawFd {
        self.socket.as_raw_fd()
    }
}

impl std::fmt::Debug for UdpSocket {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("UdpSocket")
            .field("address", &self.address)
            .field("socket", &self.socket)
            .finish_non_exhaustive()
    }
}
