//! The kernel's socket on the same port, for the datagrams that need its stack.

use std::io::{self, IoSliceMut};
use std::net::{SocketAddr, UdpSocket};

use quinn_udp::{EcnCodepoint, RecvMeta, Transmit, UdpSocketState};
use rustix::net::{AddressFamily, SocketFlags, SocketType, sockopt};

use super::{Datagram, Datagrams, Ecn};

pub struct Fallback {
    pub socket: UdpSocket,
    state: UdpSocketState,
    buffer: Vec<u8>,
}

impl Fallback {
    /// `is_shared` lets the other workers' sockets have the port too.
    pub fn bind(address: SocketAddr, is_shared: bool) -> io::Result<Self> {
        let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        let socket = rustix::net::socket_with(family, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
        if address.is_ipv6() {
            sockopt::set_ipv6_v6only(&socket, false)?;
        }
        sockopt::set_socket_reuseport(&socket, is_shared)?;
        rustix::net::bind(&socket, &address)?;
        let socket = UdpSocket::from(socket);
        Ok(Self { state: UdpSocketState::new((&socket).into())?, socket, buffer: vec![0; 1 << 16] })
    }

    /// Adds up to a burst of what is waiting.
    pub fn receive(&mut self, batch: &mut Datagrams) {
        let mut meta = [RecvMeta::default()];
        for _ in 0..uxdp_core::BURST {
            match self.state.recv((&self.socket).into(), &mut [IoSliceMut::new(&mut self.buffer)], &mut meta)
            {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                // It is about something that was sent.
                Err(_) => continue,
                Ok(_) => {}
            }
            let [RecvMeta { addr: peer, len, stride, ecn, dst_ip: local }] = meta;
            let ecn = Ecn::from_bits(ecn.map_or(0, |ecn| ecn as u8));
            // The kernel may have joined several.
            let payloads = self.buffer[..len].chunks(stride.max(1)).chain((len == 0).then_some(&[][..]));
            payloads.for_each(|payload| batch.push(Datagram { peer, local, ecn, payload }));
        }
    }

    pub fn send(&self, datagram: &Datagram<'_>) -> io::Result<()> {
        let Datagram { peer: destination, local: src_ip, ecn, payload: contents } = *datagram;
        let transmit = Transmit {
            destination,
            ecn: EcnCodepoint::from_bits(ecn as u8),
            contents,
            segment_size: None,
            src_ip,
        };
        self.state.try_send((&self.socket).into(), &transmit)
    }
}
