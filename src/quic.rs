//! quinn's socket trait.

use std::io::{self, IoSliceMut};
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};

use quinn::udp::{EcnCodepoint, RecvMeta, Transmit};
use quinn::{AsyncUdpSocket, UdpPoller};

use crate::{Async, Datagram, Datagrams, DropReason, Ecn, Result, UdpSocket};
use uxdp_maps::lock;

/// How often in a row a transmit waits for room. After that it is lost, which slows the sender down.
const MAX_REFUSALS: u32 = 64;

/// A [`UdpSocket`] for an endpoint of quinn 0.11.
///
/// ```no_run
/// # use std::sync::Arc;
/// # async fn serve(socket: uxdp::UdpSocket, server: quinn::ServerConfig) -> std::io::Result<()> {
/// let (socket, runtime) = (Arc::new(uxdp::QuinnSocket::new(socket)?), Arc::new(quinn::TokioRuntime));
/// let endpoint = quinn::Endpoint::new_with_abstract_socket(Default::default(), Some(server), socket, runtime)?;
/// # Ok(()) }
/// ```
#[derive(Debug)]
pub struct QuinnSocket {
    state: Mutex<State>,
    /// Whether the last transmit found no room.
    was_full: AtomicBool,
}

#[derive(Debug)]
struct State {
    socket: Async<UdpSocket>,
    received: Datagrams,
    /// How many of those quinn has had.
    taken: usize,
    refusals: u32,
}

impl QuinnSocket {
    /// Registers the socket with the calling task's tokio runtime.
    ///
    /// # Errors
    /// If the runtime cannot watch the socket's descriptor.
    pub fn new(socket: UdpSocket) -> Result<Self> {
        let state = State { socket: Async::new(socket)?, received: Datagrams::new(), taken: 0, refusals: 0 };
        Ok(Self { state: state.into(), was_full: false.into() })
    }
}

#[derive(Debug)]
struct Poller(Arc<QuinnSocket>);

impl UdpPoller for Poller {
    /// A port does not tell when it has room again, so the sender only lets other tasks go first.
    fn poll_writable(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        if !self.0.was_full.swap(false, Relaxed) {
            return Poll::Ready(Ok(()));
        }
        context.waker().wake_by_ref();
        Poll::Pending
    }
}

impl AsyncUdpSocket for QuinnSocket {
    fn create_io_poller(self: Arc<Self>) -> Pin<Box<dyn UdpPoller>> {
        Box::pin(Poller(self))
    }

    fn try_send(&self, transmit: &Transmit<'_>) -> io::Result<()> {
        let (peer, local) = (transmit.destination, transmit.src_ip);
        let ecn = Ecn::from_bits(transmit.ecn.map_or(0, |ecn| ecn as u8));
        let payloads = transmit.contents.chunks(transmit.segment_size.unwrap_or(usize::MAX).max(1));
        let State { socket: Async { socket, .. }, refusals, .. } = &mut *lock(&self.state);
        let (count, may_wait) = (payloads.len(), *refusals < MAX_REFUSALS);
        let taken =
            socket.send_some(payloads.map(|payload| Datagram { peer, local, ecn, payload }), may_wait)?;
        if taken == 0 && count > 0 && may_wait {
            *refusals += 1;
            self.was_full.store(true, Relaxed);
            return Err(io::ErrorKind::WouldBlock.into());
        }
        *refusals = 0;
        socket.socket.count_unsent(DropReason::TxRingFull, count - taken);
        Ok(())
    }

    fn poll_recv(
        &self,
        context: &mut Context<'_>,
        buffers: &mut [IoSliceMut<'_>],
        metas: &mut [RecvMeta],
    ) -> Poll<io::Result<usize>> {
        let State { socket, received, taken, .. } = &mut *lock(&self.state);
        if *taken >= received.len() {
            *taken = 0;
            received.clear();
            ready!(socket.poll_with(context, |socket| socket.receive(received)))?;
        }
        let first = *taken;
        for ((datagram, buffer), meta) in received.iter().skip(first).zip(buffers).zip(metas) {
            let (len, ecn) =
                (datagram.payload.len().min(buffer.len()), EcnCodepoint::from_bits(datagram.ecn as u8));
            buffer[..len].copy_from_slice(&datagram.payload[..len]);
            *meta = RecvMeta { addr: datagram.peer, len, stride: len, ecn, dst_ip: datagram.local };
            *taken += 1;
        }
        Poll::Ready(Ok(*taken - first))
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        Ok(lock(&self.state).socket.get_ref().local_addr())
    }

    fn max_transmit_segments(&self) -> usize {
        uxdp_core::BURST
    }

    fn may_fragment(&self) -> bool {
        false
    }
}
