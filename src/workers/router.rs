//! Carries out `XDP_REDIRECT`: to another port, to every port of a map, or to another worker.

use std::sync::Arc;

use uxdp_core::{Frame, Redirect};
use uxdp_io::vlan::{self, Tag};
use uxdp_io::{Bond, Link};
use uxdp_maps::{Destination, MapKind, RawMap, Target};

use super::application::Application;
use super::mailbox::{Errand, Parcel, Wish};
use super::team::Team;
use crate::loaded::Prepared;
use crate::runner::Machine;
use crate::wiretap::{Point, Spot};
use crate::{Action, Burst, BurstBuffer, Counters, DropReason, Packet, Port, PortError, Tally};

/// The way to an interface.
#[derive(Clone, Copy)]
enum Exit {
    /// One of this worker's ports.
    Port(usize),
    Worker(usize),
}

/// An interface that the workers serve.
struct Way {
    ifindex: u32,
    exit: Exit,
    link: Option<Arc<Link>>,
}

/// The port that has lent a burst.
#[derive(Clone, Copy)]
pub(super) struct Lender {
    pub ifindex: u32,
    pub lends_mbufs: bool,
    pub can_send: bool,
    /// The index of the bond that its interface is a slave of.
    pub bond: Option<u32>,
    pub keeps_tags: bool,
}

impl Lender {
    /// None for a port with no interface.
    pub fn of(port: &dyn Port) -> Option<Self> {
        let wiring = port.wiring();
        Some(Self {
            ifindex: port.origin()?.0,
            lends_mbufs: port.lends_mbufs(),
            can_send: wiring.as_ref().is_none_or(|wiring| wiring.can_send),
            keeps_tags: wiring.as_ref().is_some_and(|wiring| wiring.keeps_tags),
            bond: wiring.and_then(|wiring| wiring.bond).map(|bond| bond.index),
        })
    }

    /// The interface that its program is attached to.
    pub fn attached(self) -> u32 {
        self.bond.unwrap_or(self.ifindex)
    }

    /// Whether its `XDP_TX` frames may have to leave through another port.
    pub fn needs_router_for_tx(self) -> bool {
        !self.can_send || self.bond.is_some()
    }
}

/// A worker's ports, but for the one that has lent the burst, which lies between them.
pub(super) struct Others<'a>(pub &'a mut [Box<dyn Port>], pub &'a mut [Box<dyn Port>]);

impl Others<'_> {
    fn get(&mut self, index: usize) -> Option<&mut dyn Port> {
        let port = match index.checked_sub(self.0.len()) {
            None => self.0.get_mut(index),
            Some(after) => self.1.get_mut(after.checked_sub(1)?),
        };
        Some(&mut **port?)
    }
}

/// What a worker keeps for its redirects.
pub(super) struct Router {
    /// Sorted by index.
    ways: Vec<Way>,
    bonds: Vec<Bond>,
    /// The parcel being filled for each worker.
    outbox: Vec<Option<Parcel>>,
    /// The ports that have frames to flush.
    touched: Vec<bool>,
    /// For the frames of a parcel, and for a broadcast's copy.
    inbox: Option<BurstBuffer>,
    copy: Option<BurstBuffer>,
    /// The descriptors that the application has.
    pub lent: Vec<Frame>,
    /// The stripped VLAN tag that the frame in hand gets back when it leaves, and no program sees.
    tag: Tag,
    has_warned: bool,
}

impl Router {
    pub fn new(team: &Team, worker: usize, ports: &[Box<dyn Port>]) -> Self {
        let way = |servers: &[(u32, usize)]| {
            let (ifindex, other) = servers[worker % servers.len()];
            let sends = |port: Lender| port.ifindex == ifindex && port.can_send;
            let own = ports.iter().position(|port| Lender::of(&**port).is_some_and(sends));
            Way {
                ifindex,
                exit: own.map_or(Exit::Worker(other), Exit::Port),
                link: team.links.get(&ifindex).cloned(),
            }
        };
        Self {
            ways: team.interfaces.chunk_by(|one, next| one.0 == next.0).map(way).collect(),
            bonds: team.bonds.values().cloned().collect(),
            outbox: team.seats.iter().map(|_| None).collect(),
            touched: vec![false; ports.len()],
            inbox: None,
            copy: None,
            lent: Vec::new(),
            tag: vlan::NONE,
            has_warned: false,
        }
    }
}

/// A router at work on one burst.
pub(super) struct Routing<'a, 'm> {
    pub router: &'a mut Router,
    pub team: &'a Team,
    pub worker: usize,
    pub machine: &'a mut Machine<'m>,
    pub ports: Others<'a>,
    /// The port that lent the burst, if one with an interface did.
    pub lender: Option<Lender>,
}

fn prepared(program: &Target) -> &Prepared {
    program.downcast_ref().expect("only prepared programs are stored as destinations")
}

impl<'a> Routing<'a, '_> {
    pub fn counters(&self) -> &'a Counters {
        &self.team.seats[self.worker].counters
    }

    pub fn spot(&self, point: Point, ifindex: u32) -> Spot {
        Spot { point, worker: self.worker, cpu: self.team.seats[self.worker].cpu, ifindex }
    }

    /// Delivers the redirected frames, and marks each as done with or to be sent back. Returns the new tally.
    /// A lender with no interface keeps the redirects that are not for the application.
    pub fn route(mut self, burst: &mut Burst, application: &mut Application<'_>) -> Result<Tally, PortError> {
        self.consult(burst, application);
        let mut tally = Tally::default();
        for mut packet in burst.packets() {
            let is_redirected = packet.action() == Action::Redirect;
            if let Some(lender) = self.lender
                && (is_redirected || packet.action() == Action::Tx && lender.needs_router_for_tx())
            {
                if lender.keeps_tags {
                    // SAFETY: a port that says so keeps a tag beside each frame.
                    self.router.tag = unsafe { vlan::take_tag(&mut packet) };
                }
                let action = if is_redirected {
                    self.redirect(&mut packet)
                } else {
                    self.send_back(lender, &mut packet)
                };
                packet.set_action(action);
            }
            tally.add(packet.code());
        }
        self.finish().map(|()| tally)
    }

    /// Does what another worker asked for.
    pub fn deliver(mut self, parcel: &Parcel) -> Result<(), PortError> {
        let mut inbox = self.router.inbox.take().unwrap_or_else(BurstBuffer::with_fragments);
        self.counters().add_drops(DropReason::TxTooLarge, parcel.unpack(&mut inbox) as u64);
        let burst = inbox.burst();
        match &parcel.errand {
            Errand::Send { ifindex } => {
                burst.packets().for_each(|mut packet| _ = self.transmit(*ifindex, &mut packet, false))
            }
            Errand::Pass { ifindex } => burst.packets().for_each(|packet| self.pass(*ifindex, &packet)),
            Errand::Originate { ifindex } => _ = self.originate(*ifindex, burst, false),
            Errand::Run { ifindex, cpu, program } => {
                let env = &mut *self.machine.env;
                let own = std::mem::replace(&mut env.cpu, *cpu);
                (env.ingress_ifindex, env.rx_queue) = (*ifindex, 0);
                self.machine.run(prepared(program), burst, None);
                for (mut packet, tag) in burst.packets().zip(parcel.tags()) {
                    self.router.tag = tag;
                    match packet.action() {
                        Action::Pass if self.put_tag_back(&mut packet) => self.pass(*ifindex, &packet),
                        Action::Pass => {}
                        Action::Redirect => _ = self.redirect(&mut packet),
                        // As in the kernel, there is no XDP_TX here.
                        _ => self.counters().add_drops(DropReason::TargetProgram, 1),
                    }
                }
                self.machine.env.cpu = own;
            }
        }
        self.router.inbox = Some(inbox);
        self.finish()
    }

    /// Puts the stripped tag into the frame in hand, and tells if the frame can go on.
    fn put_tag_back(&self, packet: &mut Packet<'_>) -> bool {
        let fits = self.router.tag == vlan::NONE || vlan::insert_tag(packet, self.router.tag).is_ok();
        self.counters().add_drops(DropReason::TxNoBuffer, (!fits).into());
        fits
    }

    pub fn finish(mut self) -> Result<(), PortError> {
        self.router.tag = vlan::NONE;
        (0..self.router.outbox.len()).for_each(|worker| self.dispatch(worker));
        let counters = self.counters();
        for (index, touched) in self.router.touched.iter_mut().enumerate().filter(|(_, touched)| **touched) {
            *touched = false;
            self.ports.get(index).map_or(Ok(()), |port| port.flush(counters))?;
        }
        Ok(())
    }

    /// Returns what the lender is to do with the frame.
    fn redirect(&mut self, packet: &mut Packet<'_>) -> Action {
        // SAFETY: only the target changes. It is cleared, because it means nothing after this burst.
        let Redirect { map, key, flags } = std::mem::take(unsafe { &mut packet.frame_mut().redirect });
        let map = match map {
            0 => return self.lose(),
            Redirect::DEVICE => return self.send(key, packet, true),
            // SAFETY: a helper wrote this map's address during the machine's burst.
            address => unsafe { RawMap::from_address(address as usize) },
        };
        if flags & Redirect::BROADCAST != 0 {
            return self.broadcast(map, flags, packet);
        }
        // SAFETY: programs run on this process's own maps, and the machine's burst goes on.
        match (map.def().kind, unsafe { map.destination(key) }) {
            (MapKind::DevMap | MapKind::DevMapHash, Some(device)) => self.leave(device, packet, true),
            (MapKind::CpuMap, Some(entry)) => {
                // One worker stands in for each CPU that has none, so per-CPU values keep a single writer.
                let seats = &self.team.seats;
                let worker =
                    seats.iter().position(|seat| seat.cpu == key).unwrap_or(key as usize % seats.len());
                let ifindex = self.machine.env.ingress_ifindex;
                let wish = entry.program.as_ref().map_or(Wish::Pass { ifindex }, |program| Wish::Run {
                    ifindex,
                    cpu: key,
                    program,
                });
                if entry.program.is_some() || self.put_tag_back(packet) {
                    self.post(worker, wish, packet);
                }
                Action::Drop
            }
            _ => self.lose(),
        }
    }

    fn lose(&self) -> Action {
        self.counters().add_drops(DropReason::NoTarget, 1);
        Action::Drop
    }

    fn broadcast(&mut self, map: RawMap<'_>, flags: u32, packet: &mut Packet<'_>) -> Action {
        // The kernel also leaves out the bond above the ingress.
        let ingress = self.machine.env.ingress_ifindex;
        let excluded = [ingress, self.team.masters.get(&ingress).copied().unwrap_or(ingress)];
        let is_excluded = |device: &Destination| {
            flags & Redirect::EXCLUDE_INGRESS != 0 && excluded.contains(&device.number)
        };
        // SAFETY: the map is one of this process's, and the machine's burst goes on.
        let mut devices = unsafe { map.destinations() }.filter(|device| !is_excluded(device));
        let Some(mut last) = devices.next() else { return self.lose() };
        for device in devices.map(|next| std::mem::replace(&mut last, next)) {
            self.counters().add_copies(1);
            if device.program.is_none() {
                self.send(device.number, packet, false);
                continue;
            }
            let mut copy = self.router.copy.take().unwrap_or_else(BurstBuffer::with_fragments);
            copy.clear();
            let pushed = match packet.buffers().count() {
                1 => copy.push_with_metadata(packet.metadata(), packet.data()),
                _ => copy.push_with_metadata(packet.metadata(), &packet.to_vec()),
            };
            self.counters().add_drops(DropReason::TxTooLarge, pushed.is_err().into());
            copy.burst().packets().for_each(|mut packet| _ = self.leave(device, &mut packet, false));
            self.router.copy = Some(copy);
        }
        self.leave(last, packet, true)
    }

    /// Sends a frame to a `DEVMAP`'s device, through its program.
    fn leave(&mut self, device: &Destination, packet: &mut Packet<'_>, is_last_use: bool) -> Action {
        if let Some(program) = &device.program {
            let env = &mut *self.machine.env;
            let queue = std::mem::take(&mut env.rx_queue);
            env.egress_ifindex = device.number;
            // SAFETY: a packet's frame is valid, and running a program keeps it so.
            let alone = unsafe { Burst::from_frames(std::slice::from_mut(packet.frame_mut())) };
            self.machine.run(prepared(program), alone, None);
            (self.machine.env.rx_queue, self.machine.env.egress_ifindex) = (queue, 0);
            if packet.action() != Action::Pass {
                self.counters().add_drops(DropReason::TargetProgram, 1);
                return Action::Drop;
            }
        }
        self.send(device.number, packet, is_last_use)
    }

    fn way(&mut self, ifindex: u32) -> Option<&Way> {
        let found = self.router.ways.binary_search_by_key(&ifindex, |way| way.ifindex);
        if found.is_err() && !std::mem::replace(&mut self.router.has_warned, true) {
            log::warn!(
                "frames are redirected to interface {ifindex}, which uxdp has not taken; they count as `no_target`"
            );
        }
        found.ok().map(|place| &self.router.ways[place])
    }

    fn exit(&mut self, ifindex: u32) -> Option<Exit> {
        self.way(ifindex).map(|way| way.exit)
    }

    /// The interface that a frame for `ifindex` leaves through, which for a bond is one of its slaves.
    fn leaves_through(&mut self, ifindex: u32, packet: &Packet<'_>) -> Option<u32> {
        let Some(bond) = self.router.bonds.iter_mut().find(|bond| bond.index == ifindex) else {
            return Some(ifindex);
        };
        let slave = bond.slave_for(packet.data());
        self.counters().add_drops(DropReason::TxFailed, slave.is_none().into());
        slave
    }

    /// How many frames the way to an interface takes now.
    pub fn room(&mut self, ifindex: u32) -> usize {
        if self.team.bonds.contains_key(&ifindex) {
            return usize::MAX;
        }
        let (exit, counters) = (self.exit(ifindex), self.counters());
        let Some(Exit::Port(index)) = exit else { return usize::MAX };
        self.ports.get(index).map_or(usize::MAX, |port| {
            if port.room() < uxdp_core::BURST {
                let _met_again_in_finish = port.flush(counters);
            }
            port.room()
        })
    }

    /// Carries out `XDP_TX` for a port that may not send the frame itself.
    fn send_back(&mut self, lender: Lender, packet: &mut Packet<'_>) -> Action {
        let Some(ifindex) = self.leaves_through(lender.attached(), packet) else { return Action::Drop };
        // In the kernel, another slave is reached by a redirect.
        if ifindex == lender.ifindex {
            self.transmit(ifindex, packet, true)
        } else {
            self.send(ifindex, packet, true)
        }
    }

    /// Redirects a frame to an interface. `is_last_use` says that nothing else needs the frame, so its own buffer may go.
    pub fn send(&mut self, ifindex: u32, packet: &mut Packet<'_>, is_last_use: bool) -> Action {
        let Some(ifindex) = self.leaves_through(ifindex, packet) else { return Action::Drop };
        let link = self.way(ifindex).and_then(|way| way.link.as_ref());
        if let Some(Err(reason)) = link.map(|link| link.admits_redirect(packet.size())) {
            self.counters().add_drops(reason, 1);
            return Action::Drop;
        }
        self.transmit(ifindex, packet, is_last_use)
    }

    /// Hands a frame to a port of an interface, whatever its MTU.
    fn transmit(&mut self, ifindex: u32, packet: &mut Packet<'_>, is_last_use: bool) -> Action {
        if !self.put_tag_back(packet) {
            return Action::Drop;
        }
        let action = self.hand_over(ifindex, packet, is_last_use);
        if !is_last_use && self.router.tag != vlan::NONE {
            vlan::remove_tag(packet);
        }
        action
    }

    fn hand_over(&mut self, ifindex: u32, packet: &mut Packet<'_>, is_last_use: bool) -> Action {
        let lender = self.lender.filter(|_| is_last_use);
        if lender.is_some_and(|lender| lender.ifindex == ifindex && lender.can_send) {
            return Action::Tx;
        }
        let counters = self.counters();
        match self.exit(ifindex) {
            None => return self.lose(),
            Some(Exit::Worker(worker)) => self.post(worker, Wish::Send { ifindex }, packet),
            Some(Exit::Port(index)) => {
                self.router.touched[index] = true;
                match self.ports.get(index) {
                    // SAFETY: the lender has said what its frames are, and the packet goes straight back to it.
                    Some(port) if lender.is_some_and(|lender| lender.lends_mbufs) => unsafe {
                        port.adopt(packet, counters)
                    },
                    Some(port) => port.send(packet, counters),
                    // The lender is busy, and takes the copy after this burst.
                    None => self.post(self.worker, Wish::Send { ifindex }, packet),
                }
            }
        }
        Action::Drop
    }

    fn pass(&mut self, ifindex: u32, packet: &Packet<'_>) {
        let counters = self.counters();
        match self.exit(ifindex) {
            Some(Exit::Port(index)) if let Some(port) = self.ports.get(index) => port.pass(packet, counters),
            Some(Exit::Worker(worker)) => self.post(worker, Wish::Pass { ifindex }, packet),
            _ => counters.add_drops(DropReason::NoHost, 1),
        }
    }

    fn post(&mut self, worker: usize, wish: Wish<'_>, packet: &Packet<'_>) {
        if self.router.outbox[worker].as_ref().is_some_and(|parcel| !parcel.takes(wish)) {
            self.dispatch(worker);
        }
        self.router.outbox[worker]
            .get_or_insert_with(|| self.team.seats[worker].mailbox.new_parcel(wish))
            .push(packet, self.router.tag);
    }

    fn dispatch(&mut self, worker: usize) {
        let Some(parcel) = self.router.outbox[worker].take() else { return };
        let frames = parcel.len() as u64;
        if !self.team.post(worker, parcel) {
            self.counters().add_drops(DropReason::QueueFull, frames);
        }
    }
}
