//! Carries out `XDP_REDIRECT`: to another port, to every port of a map, or to another worker.

use uxdp_core::{Frame, Redirect};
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
    exits: Vec<(u32, Exit)>,
    /// The parcel being filled for each worker.
    outbox: Vec<Option<Parcel>>,
    /// The ports that have frames to flush.
    touched: Vec<bool>,
    /// For the frames of a parcel, and for a broadcast's copy.
    inbox: Option<BurstBuffer>,
    copy: Option<BurstBuffer>,
    /// The descriptors that the application has.
    pub lent: Vec<Frame>,
    has_warned: bool,
}

impl Router {
    pub fn new(team: &Team, worker: usize, ports: &[Box<dyn Port>]) -> Self {
        let exit = |servers: &[(u32, usize)]| {
            let (ifindex, other) = servers[worker % servers.len()];
            let own = ports.iter().position(|port| port.origin().is_some_and(|origin| origin.0 == ifindex));
            (ifindex, own.map_or(Exit::Worker(other), Exit::Port))
        };
        Self {
            exits: team.interfaces.chunk_by(|one, next| one.0 == next.0).map(exit).collect(),
            outbox: team.seats.iter().map(|_| None).collect(),
            touched: vec![false; ports.len()],
            inbox: None,
            copy: None,
            lent: Vec::new(),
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
    /// The interface of the port that lent the burst, if one did.
    pub lender: Option<u32>,
    pub lends_mbufs: bool,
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
            if packet.action() == Action::Redirect && self.lender.is_some() {
                let action = self.redirect(&mut packet);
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
                burst.packets().for_each(|mut packet| _ = self.send(*ifindex, &mut packet, false))
            }
            Errand::Pass { ifindex } => burst.packets().for_each(|packet| self.pass(*ifindex, &packet)),
            Errand::Originate { ifindex } => _ = self.originate(*ifindex, burst, false),
            Errand::Run { ifindex, cpu, program } => {
                let env = &mut *self.machine.env;
                let own = std::mem::replace(&mut env.cpu, *cpu);
                (env.ingress_ifindex, env.rx_queue) = (*ifindex, 0);
                self.machine.run(prepared(program), burst, None);
                for mut packet in burst.packets() {
                    match packet.action() {
                        Action::Pass => self.pass(*ifindex, &packet),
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

    pub fn finish(mut self) -> Result<(), PortError> {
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
                self.post(worker, wish, packet);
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
        let excluded = (flags & Redirect::EXCLUDE_INGRESS != 0).then_some(self.machine.env.ingress_ifindex);
        // SAFETY: as in `redirect`.
        let mut devices = unsafe { map.destinations() }.filter(|device| Some(device.number) != excluded);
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

    fn exit(&mut self, ifindex: u32) -> Option<Exit> {
        let found = self.router.exits.binary_search_by_key(&ifindex, |(known, _)| *known);
        if found.is_err() && !std::mem::replace(&mut self.router.has_warned, true) {
            log::warn!(
                "frames are redirected to interface {ifindex}, which uxdp has not taken; they count as `no_target`"
            );
        }
        found.ok().map(|place| self.router.exits[place].1)
    }

    /// How many frames the way to an interface takes now.
    pub fn room(&mut self, ifindex: u32) -> usize {
        let (exit, counters) = (self.exit(ifindex), self.counters());
        let Some(Exit::Port(index)) = exit else { return usize::MAX };
        self.ports.get(index).map_or(usize::MAX, |port| {
            if port.room() < uxdp_core::BURST {
                let _met_again_in_finish = port.flush(counters);
            }
            port.room()
        })
    }

    /// `is_last_use` says that nothing else needs the frame, so its own buffer may go.
    pub fn send(&mut self, ifindex: u32, packet: &mut Packet<'_>, is_last_use: bool) -> Action {
        if is_last_use && self.lender == Some(ifindex) {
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
                    Some(port) if is_last_use && self.lends_mbufs => unsafe { port.adopt(packet, counters) },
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
            .push(packet);
    }

    fn dispatch(&mut self, worker: usize) {
        let Some(parcel) = self.router.outbox[worker].take() else { return };
        let frames = parcel.len() as u64;
        if !self.team.post(worker, parcel) {
            self.counters().add_drops(DropReason::QueueFull, frames);
        }
    }
}
