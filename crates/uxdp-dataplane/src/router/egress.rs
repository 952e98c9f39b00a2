//! The last step of a redirect: from an interface's index to one of its ports, on this worker or another.

use std::sync::Arc;

use uxdp_core::{Action, BURST, Burst, Packet, PortError, Redirect, checksum};
use uxdp_io::{DropReason, Link, vlan};
use uxdp_maps::{MapKind, RawMap, Target};

use super::{Fate, Router, Routing};
use crate::ring::Command;
use crate::topology::{Ingress, PortInfo, Topology};

#[derive(Clone, Copy)]
enum Via {
    /// One of this worker's ports.
    Port(usize),
    Worker(usize),
}

/// How a worker reaches an interface.
pub struct Egress {
    ifindex: u32,
    via: Via,
    /// By queue number, this worker's ports there. Those of one number may [share their buffers](uxdp_io::Port::adopt).
    own: Vec<Option<usize>>,
    link: Option<Arc<Link>>,
}

impl Egress {
    /// One for each interface. Workers without a port of their own there are spread over those that have one.
    pub fn all(topology: &Topology, worker: usize) -> Vec<Self> {
        let mut senders: Vec<_> = topology.senders().collect();
        senders.sort_by_key(|(worker, port, _)| (port.ifindex, *worker));
        let egresses = senders.chunk_by(|one, next| one.1.ifindex == next.1.ifindex).map(|ports| {
            let (other, Ingress { ifindex, .. }, info) = ports[worker % ports.len()];
            let queue_there = |port: &PortInfo| {
                port.ingress()
                    .filter(|port| port.ifindex == ifindex && port.can_send)
                    .map(|port| port.queue as usize)
            };
            let queues: Vec<_> = topology.ports_of(worker).map(queue_there).collect();
            let own =
                (0..ports.len()).map(|queue| queues.iter().position(|own| *own == Some(queue))).collect();
            let via = queues.iter().position(Option::is_some).map_or(Via::Worker(other), Via::Port);
            Self { ifindex, via, own, link: info.wiring.as_ref().map(|wiring| wiring.link.clone()) }
        });
        egresses.collect()
    }

    /// The way for a frame that came in through `ingress`.
    #[inline]
    fn via_from(&self, ingress: Option<&Ingress>) -> Via {
        ingress.and_then(|ingress| *self.own.get(ingress.queue as usize)?).map_or(self.via, Via::Port)
    }
}

impl Router {
    #[inline]
    fn egress(&self, ifindex: u32) -> Option<&Egress> {
        // A few are found sooner one by one.
        match &self.egresses[..] {
            few if few.len() <= 8 => few.iter().find(|egress| egress.ifindex == ifindex),
            many => {
                many.binary_search_by_key(&ifindex, |egress| egress.ifindex).ok().map(|place| &many[place])
            }
        }
    }

    fn via(&self, ifindex: u32) -> Option<Via> {
        self.egress(ifindex).map(|egress| egress.via)
    }

    /// Sends a frame through an interface that has no port, if that is in reach.
    #[inline(never)]
    fn send_elsewhere(&mut self, ifindex: u32, packet: &Packet<'_>) {
        if self.socket.as_mut().is_some_and(|socket| socket.send(ifindex, packet, &self.own.counters)) {
            return;
        } else if !std::mem::replace(&mut self.has_warned, true) {
            log::warn!(
                "frames are redirected to interface {ifindex}, which uxdp has not taken, and count as `no_target`; name it with --egress, and restart if it was made anew"
            );
        }
        self.lose(DropReason::NoTarget);
    }

    /// The interface that a frame for `ifindex` leaves through, which for a bond is one of its slaves.
    #[inline]
    fn choose_slave(&mut self, ifindex: u32, packet: &Packet<'_>) -> Option<u32> {
        let bond = self.bonds.iter_mut().find(|bond| bond.index == ifindex);
        bond.map_or(Some(ifindex), |bond| bond.slave_for(packet.data()))
    }

    /// Copies a frame into the batch for a worker, which has this command, interface and program.
    #[inline(never)]
    pub(super) fn post(
        &mut self,
        worker: usize,
        (command, ifindex, program): (Command, u32, Option<&Target>),
        packet: &Packet<'_>,
    ) {
        if self.outgoing[worker].as_ref().is_some_and(|batch| !batch.takes(command, ifindex, program)) {
            self.dispatch(worker);
        }
        let new = || self.peers[worker].ring.new_batch(command, ifindex, program);
        self.outgoing[worker].get_or_insert_with(new).push(packet, self.tag);
    }

    fn dispatch(&mut self, worker: usize) {
        let Some(batch) = self.outgoing[worker].take() else { return };
        let frames = batch.len() as u64;
        if !self.pool.post(&self.peers[worker], batch) {
            self.own.counters.add_drops(DropReason::QueueFull, frames);
        }
    }
}

impl Routing<'_, '_> {
    /// Sends the batches to their workers, and has the ports transmit what they were given.
    pub fn flush(self) -> Result<(), PortError> {
        let router = self.router;
        router.tag = vlan::NONE;
        (0..router.outgoing.len()).for_each(|worker| router.dispatch(worker));
        if let Some(socket) = router.socket.as_mut().filter(|socket| !socket.is_empty()) {
            socket.flush(&router.own.counters);
        }
        for (index, touched) in router.touched.iter_mut().enumerate().filter(|(_, touched)| **touched) {
            *touched = false;
            self.ports.get(index).map_or(Ok(()), |port| port.flush(&router.own.counters))?;
        }
        Ok(())
    }

    /// This worker's port for an interface that is no bond.
    fn own_port(&self, ifindex: u32) -> Option<usize> {
        let is_bond = self.router.bonds.iter().any(|bond| bond.index == ifindex);
        if let (false, Some(Via::Port(index))) = (is_bond, self.router.via(ifindex)) {
            Some(index)
        } else {
            None
        }
    }

    /// The interface that a redirect leads to, unless it is a broadcast, or has a program on its way.
    fn plain_target(&self, Redirect { map, key, flags }: Redirect) -> Option<u32> {
        if map <= Redirect::DEVICE {
            return (map == Redirect::DEVICE).then_some(key);
        }
        // SAFETY: a helper wrote this address while the runner was pinned, or `Router::lend` holds the map.
        let map = unsafe { RawMap::from_address(map as usize) };
        if !matches!(map.def().kind, MapKind::DevMap | MapKind::DevMapHash)
            || flags & Redirect::BROADCAST != 0
        {
            return None;
        }
        // SAFETY: programs run on this process's own maps, and the runner is pinned.
        unsafe { map.destination(key) }.filter(|device| device.program.is_none()).map(|device| device.number)
    }

    /// Hands over the first frames of a burst, as long as they are redirected alike to another of this worker's ports.
    /// Returns their number. A forwarder's bursts are often like that, and then the way is worked out only once.
    #[inline(never)]
    pub(super) fn hand_over_run(&mut self, ingress: Ingress, burst: &mut Burst) -> usize {
        let target_of = |packet: &mut Packet<'_>| {
            // SAFETY: the frame is only read.
            (packet.action() == Action::Redirect).then(|| unsafe { packet.frame_mut() }.redirect)
        };
        let Some(target) = burst.packets().next().and_then(|mut first| target_of(&mut first)) else {
            return 0;
        };
        let is_other_port = |ifindex: &u32| *ifindex != ingress.ifindex && self.own_port(*ifindex).is_some();
        let egress =
            self.plain_target(target).filter(is_other_port).and_then(|ifindex| self.router.egress(ifindex));
        let Some((Via::Port(index), Some(link))) =
            egress.map(|egress| (egress.via_from(Some(&ingress)), egress.link.as_deref()))
        else {
            return 0;
        };
        let (Some(port), counters, mut done) = (self.ports.get(index), &*self.router.own.counters, 0) else {
            return 0;
        };
        for mut packet in burst.packets() {
            if target_of(&mut packet) != Some(target) || link.admits_redirect(packet.size()).is_err() {
                break;
            }
            // SAFETY: the target is cleared, as it means nothing after this burst. Only uxdp's own ports have a
            // wiring to say that they lend mbufs, and the packet goes straight back to its port.
            unsafe {
                packet.frame_mut().redirect.map = 0;
                port.adopt(&mut packet, ingress.lends_mbufs, counters);
            }
            Fate::Release.mark(&mut packet);
            done += 1;
        }
        self.router.touched[index] |= done > 0;
        done
    }

    /// Sends UDP datagrams whose checksums are unfinished, and lets a port finish those if it can.
    pub(super) fn send_datagrams<'b>(&mut self, ifindex: u32, datagrams: impl Iterator<Item = Packet<'b>>) {
        if let Some(index) = self.own_port(ifindex)
            && let Some(port) = self.ports.get(index)
        {
            self.router.touched[index] = true;
            return datagrams
                .for_each(|mut packet| port.send_datagram(&mut packet, &self.router.own.counters));
        }
        for mut packet in datagrams {
            checksum::finish_udp(packet.data_mut());
            self.send(ifindex, &mut packet, false);
        }
    }

    /// How many frames an interface takes now.
    pub fn room(&mut self, ifindex: u32) -> usize {
        let Some(index) = self.own_port(ifindex) else { return usize::MAX };
        self.ports.get(index).map_or(usize::MAX, |port| {
            if port.room() < BURST {
                // An error comes again at the next flush.
                _ = port.flush(&self.router.own.counters);
            }
            port.room()
        })
    }

    /// Puts the stripped tag into the frame in hand, and tells if the frame can go on.
    #[inline]
    pub(super) fn put_tag_back(&self, packet: &mut Packet<'_>) -> bool {
        let fits = self.router.tag == vlan::NONE || vlan::insert_tag(packet, self.router.tag).is_ok();
        if !fits {
            self.router.lose(DropReason::TxNoBuffer);
        }
        fits
    }

    /// Carries out `XDP_TX` for a port that may not send the frame itself.
    pub(super) fn send_back(&mut self, ingress: Ingress, packet: &mut Packet<'_>) -> Fate {
        match self.router.choose_slave(ingress.attached, packet) {
            None => self.router.lose(DropReason::TxFailed),
            Some(ifindex) if ifindex == ingress.ifindex => self.transmit(ifindex, packet, true),
            // In the kernel, another slave is reached by a redirect.
            Some(ifindex) => self.send(ifindex, packet, true),
        }
    }

    /// Redirects a frame to an interface. `is_last_use` says that nothing else needs the frame, so its own buffer may go.
    #[inline(always)]
    pub(super) fn send(&mut self, ifindex: u32, packet: &mut Packet<'_>, is_last_use: bool) -> Fate {
        let Some(ifindex) = self.router.choose_slave(ifindex, packet) else {
            return self.router.lose(DropReason::TxFailed);
        };
        let egress = self.router.egress(ifindex);
        match egress.and_then(|egress| egress.link.as_ref()).map(|link| link.admits_redirect(packet.size())) {
            Some(Err(reason)) => self.router.lose(reason),
            _ => {
                let via = egress.map(|egress| egress.via_from(self.ingress.as_ref()));
                self.transmit_via(ifindex, via, packet, is_last_use)
            }
        }
    }

    /// Hands a frame to a port of an interface, whatever its MTU.
    pub(super) fn transmit(&mut self, ifindex: u32, packet: &mut Packet<'_>, is_last_use: bool) -> Fate {
        self.transmit_via(ifindex, self.router.via(ifindex), packet, is_last_use)
    }

    #[inline(always)]
    fn transmit_via(
        &mut self,
        ifindex: u32,
        via: Option<Via>,
        packet: &mut Packet<'_>,
        is_last_use: bool,
    ) -> Fate {
        if !self.put_tag_back(packet) {
            return Fate::Release;
        }
        // The port whose buffer may be used for this, if any.
        let owner = self.ingress.as_ref().filter(|_| is_last_use);
        if owner.is_some_and(|owner| owner.ifindex == ifindex && owner.can_send) {
            return Fate::Transmit;
        }
        let router = &mut *self.router;
        match via {
            None => router.send_elsewhere(ifindex, packet),
            Some(Via::Worker(worker)) => router.post(worker, (Command::Send, ifindex, None), packet),
            Some(Via::Port(index)) => {
                router.touched[index] = true;
                match (self.ports.get(index), owner) {
                    // SAFETY: only uxdp's own ports have a wiring to say that they lend mbufs, and the
                    // packet goes straight back to its port.
                    (Some(port), Some(owner)) => unsafe {
                        port.adopt(packet, owner.lends_mbufs, &router.own.counters)
                    },
                    (Some(port), None) => port.send(packet, &router.own.counters),
                    // That port has lent the burst, and gets the copy afterwards.
                    (None, _) => router.post(router.own.index, (Command::Send, ifindex, None), packet),
                }
            }
        }
        if !is_last_use && router.tag != vlan::NONE {
            vlan::remove_tag(packet);
        }
        Fate::Release
    }

    pub(super) fn pass(&mut self, ifindex: u32, packet: &Packet<'_>) {
        match self.router.via(ifindex) {
            Some(Via::Port(index)) if let Some(port) = self.ports.get(index) => {
                port.pass(packet, &self.router.own.counters)
            }
            Some(Via::Worker(worker)) => self.router.post(worker, (Command::Pass, ifindex, None), packet),
            _ => _ = self.router.lose(DropReason::NoHost),
        }
    }
}
