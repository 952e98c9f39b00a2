//! Which worker has which port, and so which way leads to each interface.

use std::sync::Arc;

use uxdp_io::{Port, Wiring};

use crate::pool::Peer;
use crate::telemetry::Traffic;
use crate::{Scope, Telemetry};

/// What a port says of itself. It is asked once, when the port is added.
#[derive(Clone)]
pub struct PortInfo {
    /// Its interface and queue.
    pub origin: Option<(u32, u32)>,
    pub wiring: Option<Wiring>,
    pub has_fragments: bool,
    /// Where it counts, if it is on an interface.
    pub traffic: Option<Arc<Traffic>>,
}

impl PortInfo {
    pub fn of(port: &dyn Port, telemetry: &Telemetry) -> Self {
        let mut this = Self {
            origin: port.origin(),
            wiring: port.wiring(),
            has_fragments: port.has_fragments(),
            traffic: None,
        };
        this.traffic = this.ingress().map(|ingress| telemetry.lend_traffic(ingress.attached));
        this
    }

    /// None for a port with no interface.
    pub fn ingress(&self) -> Option<Ingress> {
        let ((ifindex, queue), wiring) = (self.origin?, self.wiring.as_ref());
        Some(Ingress {
            ifindex,
            queue,
            attached: wiring.and_then(|wiring| wiring.bond.as_ref()).map_or(ifindex, |bond| bond.index),
            can_send: wiring.is_none_or(|wiring| wiring.can_send),
            keeps_tags: wiring.is_some_and(|wiring| wiring.keeps_tags),
            lends_mbufs: wiring.is_some_and(|wiring| wiring.lends_mbufs),
        })
    }

    pub fn scope(&self) -> Scope {
        self.ingress().map_or(Scope::All, |ingress| Scope::Interface(ingress.attached))
    }
}

/// What the router must know of the port that a burst came in through. [`Wiring`] explains the flags.
#[derive(Clone, Copy)]
pub struct Ingress {
    pub ifindex: u32,
    pub queue: u32,
    /// The interface that its program is attached to: its bond, if it is a slave.
    pub attached: u32,
    pub can_send: bool,
    pub keeps_tags: bool,
    pub lends_mbufs: bool,
}

impl Ingress {
    /// Whether its `XDP_TX` frames may have to leave through another port.
    pub fn needs_router_for_tx(self) -> bool {
        !self.can_send || self.attached != self.ifindex
    }
}

#[derive(Clone, Default)]
pub struct Topology {
    pub peers: Vec<Arc<Peer>>,
    /// Each port with its worker's index. A worker has its ports in this order too.
    pub ports: Vec<(usize, PortInfo)>,
}

impl Topology {
    /// The ports that can send, each with its worker.
    pub fn senders(&self) -> impl Iterator<Item = (usize, Ingress, &PortInfo)> {
        let all = self.ports.iter().filter_map(|(worker, port)| Some((*worker, port.ingress()?, port)));
        all.filter(|(_, ingress, _)| ingress.can_send)
    }

    /// The indices of the interfaces and bonds that frames can be sent through, in rising order.
    pub fn interfaces(&self) -> Vec<u32> {
        let all = self.senders().flat_map(|(_, ingress, _)| [ingress.ifindex, ingress.attached]);
        std::collections::BTreeSet::from_iter(all).into_iter().collect()
    }

    pub fn ports_of(&self, worker: usize) -> impl Iterator<Item = &PortInfo> {
        self.ports.iter().filter(move |(own, _)| *own == worker).map(|(_, port)| port)
    }
}
