//! A UDP echo server, on uxdp's sockets or on the kernel's. Both work in batches.
//!
//! `make examples && sudo target/release/examples/udp_echo --iface eth1`

mod common;

use std::io::IoSliceMut;
use std::time::Duration;

use clap::Parser;
use common::{Backend, Network};
use quinn_udp::{BATCH_SIZE, RecvMeta, UdpSocketState};
use rustix::net::{MMsgHdr, SendAncillaryBuffer, SendFlags, SocketAddrAny};
use uxdp::{Datagrams, Error, UdpSocket};

#[derive(Parser)]
struct Options {
    #[command(flatten)]
    network: Network,
}

fn echo(mut socket: UdpSocket) -> anyhow::Result<()> {
    let mut batch = Datagrams::new();
    loop {
        match socket.receive(&mut batch) {
            Ok(0) => socket.wait(Duration::from_secs(1))?,
            // What a full port does not take goes unanswered.
            Ok(_) => _ = socket.send(batch.iter()),
            Err(Error::Stopped) => return Ok(()),
            Err(error) => return Err(error.into()),
        }
    }
}

/// The rival, with `recvmmsg` and `sendmmsg`.
fn echo_in_kernel(socket: std::net::UdpSocket) -> anyhow::Result<()> {
    let (state, mut memory) = (UdpSocketState::new((&socket).into())?, vec![0; BATCH_SIZE << 16]);
    loop {
        let (mut metas, mut buffers) = (
            [RecvMeta::default(); BATCH_SIZE],
            Vec::from_iter(memory.chunks_mut(1 << 16).map(IoSliceMut::new)),
        );
        let Ok(count) = state.recv((&socket).into(), &mut buffers, &mut metas) else {
            rustix::event::poll(
                &mut [rustix::event::PollFd::new(&socket, rustix::event::PollFlags::IN)],
                None,
            )?;
            continue;
        };
        let mut replies = Vec::with_capacity(count);
        for (meta, buffer) in metas.iter().zip(&buffers).take(count) {
            for payload in buffer[..meta.len].chunks(meta.stride.max(1)) {
                replies.push((
                    SocketAddrAny::from(meta.addr),
                    [std::io::IoSlice::new(payload)],
                    SendAncillaryBuffer::default(),
                ));
            }
        }
        let mut headers = Vec::from_iter(
            replies.iter_mut().map(|(peer, payload, control)| MMsgHdr::new_with_addr(peer, payload, control)),
        );
        _ = rustix::net::sendmmsg(&socket, &mut headers, SendFlags::empty());
    }
}

fn main() -> anyhow::Result<()> {
    let Options { network } = Options::parse();
    if network.backend != Backend::Kernel {
        return network.serve_each("echo", echo);
    }
    let socket = std::net::UdpSocket::bind(network.listen)?;
    eprintln!("serving {}", network.listen);
    echo_in_kernel(socket)
}
