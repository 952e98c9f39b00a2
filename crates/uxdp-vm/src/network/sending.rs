//! Routes and neighbours, for an application that makes its own frames.

use std::collections::HashSet;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use netlink_bindings::rt_neigh;
use uxdp_core::netlink::Socket;
use uxdp_maps::{Collector, Participant};

use super::view::Address;
use super::{Network, RouteCache};

/// How a datagram leaves.
#[derive(Clone, Copy)]
pub struct NextHop {
    /// The interface's index.
    pub interface: u32,
    /// The destination and the source.
    pub macs: [[u8; 6]; 2],
    /// The largest IP packet.
    pub mtu: usize,
    /// The address that it is from.
    pub source: IpAddr,
    /// The neighbour, if it has not been heard of for a while.
    pub(super) stale: Option<Address>,
}

/// One thread's handle on the mirror of a network namespace.
pub struct Routes {
    shared: Arc<(Arc<Network>, Socket)>,
    cache: RouteCache,
    participant: Participant,
    /// What the rest was learnt from.
    revision: u64,
    /// Datagrams come in runs, so the last answers are kept.
    last_hop: Option<([SocketAddr; 2], Option<NextHop>)>,
    last_local: Option<IpAddr>,
    probed: HashSet<(u32, Address)>,
}

impl Routes {
    /// Follows the calling thread's namespace.
    pub fn follow() -> io::Result<Self> {
        Self::of(Arc::new((Network::follow()?, Socket::new()?)))
    }

    fn of(shared: Arc<(Arc<Network>, Socket)>) -> io::Result<Self> {
        let (cache, revision, last_hop, last_local, probed) = Default::default();
        let participant = Collector::local()?.register()?;
        Ok(Self { shared, cache, participant, revision, last_hop, last_local, probed })
    }

    /// A handle for another thread.
    pub fn another(&self) -> io::Result<Self> {
        Self::of(self.shared.clone())
    }

    fn forget_if_changed(&mut self) {
        let revision = self.shared.0.published.revision.load(std::sync::atomic::Ordering::Acquire);
        if std::mem::replace(&mut self.revision, revision) != revision {
            (self.last_hop, self.last_local) = (None, None);
            self.probed.clear();
        }
    }

    /// Whether the address is one of this host's.
    pub fn is_local(&mut self, address: IpAddr) -> bool {
        self.forget_if_changed();
        let is_local = self.last_local == Some(address) || {
            let _pinned = self.participant.pin();
            // SAFETY: the thread is pinned, and takes the view afterwards.
            unsafe { self.cache.view(&self.shared.0).is_local(address) }
        };
        self.last_local = is_local.then_some(address).or(self.last_local);
        is_local
    }

    /// The way for a UDP datagram, unless only the kernel can send it. The source may be unspecified.
    pub fn next_hop(&mut self, source: SocketAddr, destination: SocketAddr) -> Option<NextHop> {
        self.forget_if_changed();
        if let Some((_, hop)) = self.last_hop.filter(|(known, _)| *known == [source, destination]) {
            return hop;
        }
        let pinned = self.participant.pin();
        // SAFETY: the thread is pinned, and takes the view afterwards.
        let hop = unsafe { self.cache.view(&self.shared.0).next_hop(source, destination) };
        drop(pinned);
        if let Some(NextHop { interface, stale: Some(neighbour), .. }) = hop
            && self.probed.insert((interface, neighbour))
        {
            // If the kernel cannot be told, the neighbour is used as it is.
            _ = self.report_use(interface, neighbour);
        }
        self.last_hop.insert(([source, destination], hop)).1
    }

    /// The kernel checks only on neighbours that it knows to be in use.
    fn report_use(&self, interface: u32, neighbour: Address) -> io::Result<()> {
        let mut request = rt_neigh::Request::new().op_newneigh_do(&rt_neigh::Ndmsg {
            ndm_family: if neighbour.v6 { libc::AF_INET6 } else { libc::AF_INET } as u8,
            ndm_ifindex: interface as i32,
            ndm_flags: libc::NTF_USE,
            ..Default::default()
        });
        request.encode().push_dst(neighbour.to_ip());
        Ok(self.shared.1.change(&request)?)
    }
}
