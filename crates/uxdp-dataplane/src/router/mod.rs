//! Carries out the verdicts that a port cannot: redirects to another port, to every port of a map,
//! to another worker or to the application.

mod application;
mod egress;

pub use application::{Application, connect_application, socket_keys};

use std::sync::Arc;

use egress::Egress;
use uxdp_core::{Action, Burst, BurstBuffer, Frame, Packet, PortError, Redirect};
use uxdp_io::vlan::{self, Tag};
use uxdp_io::{Bond, DropReason, EgressSocket, Port};
use uxdp_maps::{Destination, MapKind, RawMap, Target};
use uxdp_vm::{Executable, PinnedRunner};

use crate::capture::{CapturePoint, Point};
use crate::pool::{Peer, Pool};
use crate::ring::{Batch, Command};
use crate::topology::{Ingress, Topology};

/// What becomes of a frame's buffer once its verdict is carried out.
#[derive(Clone, Copy, PartialEq)]
enum Fate {
    /// The port that lent it sends it.
    Transmit,
    /// The port that lent it has no more to do: the frame was copied, handed over or counted as lost.
    Release,
}

impl Fate {
    /// How [`Port::complete`] is told of it.
    fn mark(self, packet: &mut Packet<'_>) {
        packet.set_action(if self == Self::Transmit { Action::Tx } else { Action::Drop });
    }
}

/// A worker's ports, but for the one that has lent the burst, which lies between the two slices.
pub struct OtherPorts<'a>(pub &'a mut [Box<dyn Port>], pub &'a mut [Box<dyn Port>]);

impl OtherPorts<'_> {
    #[inline]
    fn get(&mut self, index: usize) -> Option<&mut dyn Port> {
        let port = match index.checked_sub(self.0.len()) {
            None => self.0.get_mut(index),
            Some(after) => self.1.get_mut(after.checked_sub(1)?),
        };
        Some(&mut **port?)
    }
}

/// What a worker keeps for its redirects. It is made anew when ports or workers change.
pub struct Router {
    pool: Arc<Pool>,
    own: Arc<Peer>,
    peers: Vec<Arc<Peer>>,
    /// Sorted by interface.
    egresses: Vec<Egress>,
    /// For the interfaces that have no port.
    pub socket: Option<EgressSocket>,
    bonds: Vec<Bond>,
    /// Each slave, and its bond.
    slaves: Vec<(u32, u32)>,
    /// The batch being filled for each worker.
    outgoing: Vec<Option<Batch>>,
    /// For each port, whether it has frames to flush.
    touched: Vec<bool>,
    /// For the frames of a batch, and for a broadcast's copy.
    incoming: Option<BurstBuffer>,
    copy: Option<BurstBuffer>,
    /// For each of the application's handlers, a bit for each frame of the burst that is for it.
    for_handlers: Vec<u64>,
    /// The descriptors that a handler is lent.
    lent: Vec<Frame>,
    /// The stripped VLAN tag that the frame in hand gets back when it leaves, and no program sees.
    tag: Tag,
    has_warned: bool,
}

impl Router {
    pub fn new(pool: Arc<Pool>, own: Arc<Peer>, topology: &Topology, socket: Option<EgressSocket>) -> Self {
        let handlers = uxdp_maps::lock(&pool.socket_maps).len();
        let ports = || topology.ports.iter().map(|(_, port)| port);
        let mut bonds: Vec<_> = ports().filter_map(|port| port.wiring.as_ref()?.bond.clone()).collect();
        bonds.dedup_by_key(|bond| bond.index);
        Self {
            peers: topology.peers.clone(),
            egresses: Egress::all(topology, own.index),
            socket,
            bonds,
            slaves: ports()
                .filter_map(|port| port.ingress())
                .map(|port| (port.ifindex, port.attached))
                .collect(),
            outgoing: topology.peers.iter().map(|_| None).collect(),
            touched: vec![false; topology.ports_of(own.index).count()],
            incoming: None,
            copy: None,
            for_handlers: vec![0; handlers],
            lent: Vec::new(),
            tag: vlan::NONE,
            has_warned: false,
            pool,
            own,
        }
    }

    pub fn has_application(&self) -> bool {
        !self.for_handlers.is_empty()
    }

    pub fn capture_point(&self, point: Point, ifindex: u32) -> CapturePoint {
        CapturePoint { point, worker: self.own.index, cpu: self.own.cpu, ifindex }
    }

    /// Counts a frame as lost.
    fn lose(&self, reason: DropReason) -> Fate {
        self.own.counters.add_drops(reason, 1);
        Fate::Release
    }
}

/// A router at work on one burst.
pub struct Routing<'a, 'p> {
    pub router: &'a mut Router,
    pub runner: PinnedRunner<'a>,
    pub ports: &'a mut OtherPorts<'p>,
    /// The port that lent the burst, if one with an interface did.
    pub ingress: Option<Ingress>,
}

fn executable(program: &Target) -> &Executable {
    program.downcast_ref().expect("the program of a DEVMAP or CPUMAP entry is an executable")
}

impl Routing<'_, '_> {
    /// Carries out the verdicts of the frames whose bits are `chosen`, and marks each one's fate.
    /// A port without an interface, such as a capture file, gets its `XDP_REDIRECT` verdicts unchanged.
    pub fn route(mut self, burst: &mut Burst, chosen: u64) -> Result<(), PortError> {
        let Some(ingress) = self.ingress else { return Ok(()) };
        let done =
            if chosen == u64::MAX && !ingress.keeps_tags { self.hand_over_run(ingress, burst) } else { 0 };
        for (_, mut packet) in
            burst.packets().enumerate().skip(done).filter(|(index, _)| chosen >> index & 1 != 0)
        {
            let is_redirected = packet.action() == Action::Redirect;
            if is_redirected || packet.action() == Action::Tx && ingress.needs_router_for_tx() {
                if ingress.keeps_tags {
                    // SAFETY: only uxdp's own ports have a wiring, and those that say so keep a tag beside each frame.
                    self.router.tag = unsafe { vlan::take_tag(&mut packet) };
                }
                let fate = if is_redirected {
                    self.redirect(&mut packet)
                } else {
                    self.send_back(ingress, &mut packet)
                };
                fate.mark(&mut packet);
            }
        }
        self.flush()
    }

    /// Does what another thread has asked for.
    pub fn deliver(mut self, batch: &Batch) -> Result<(), PortError> {
        let mut incoming = self.router.incoming.take().unwrap_or_else(BurstBuffer::with_fragments);
        self.router.own.counters.add_drops(DropReason::TxTooLarge, batch.unpack(&mut incoming) as u64);
        let (burst, ifindex) = (incoming.burst(), batch.ifindex);
        match (batch.command, &batch.program) {
            (Command::Send, _) => {
                burst.packets().for_each(|mut packet| _ = self.transmit(ifindex, &mut packet, false))
            }
            (Command::Originate, _) => self.originate(ifindex, burst, false),
            (Command::Run(cpu), Some(program)) => self.run_as_cpu(cpu, executable(program), burst, batch),
            _ => burst.packets().for_each(|packet| self.pass(ifindex, &packet)),
        }
        self.router.incoming = Some(incoming);
        self.flush()
    }

    fn run_as_cpu(&mut self, cpu: u32, program: &Executable, burst: &mut Burst, batch: &Batch) {
        let env = self.runner.env();
        (env.cpu, env.ingress_ifindex, env.rx_queue) = (cpu, batch.ifindex, 0);
        self.runner.run_other(program, burst);
        for (mut packet, tag) in burst.packets().zip(batch.tags()) {
            self.router.tag = tag;
            match packet.action() {
                Action::Pass if self.put_tag_back(&mut packet) => self.pass(batch.ifindex, &packet),
                Action::Pass => {}
                Action::Redirect => _ = self.redirect(&mut packet),
                // As in the kernel, there is no XDP_TX here.
                _ => _ = self.router.lose(DropReason::TargetProgram),
            }
        }
        self.runner.env().cpu = self.router.own.cpu;
    }

    #[inline(always)]
    fn redirect(&mut self, packet: &mut Packet<'_>) -> Fate {
        // SAFETY: only the target changes. It is cleared, because it means nothing after this burst.
        let Redirect { map, key, flags } = std::mem::take(unsafe { &mut packet.frame_mut().redirect });
        let map = match map {
            0 => return self.router.lose(DropReason::NoTarget),
            Redirect::DEVICE => return self.send(key, packet, true),
            // SAFETY: a helper wrote this address while the runner was pinned, or `Router::lend` holds the map.
            address => unsafe { RawMap::from_address(address as usize) },
        };
        if flags & Redirect::BROADCAST != 0 {
            return self.broadcast(map, flags, packet);
        }
        // SAFETY: programs run on this process's own maps, and the runner is pinned.
        match (map.def().kind, unsafe { map.destination(key) }) {
            (MapKind::DevMap | MapKind::DevMapHash, Some(device)) => {
                self.send_to_device(device, packet, true)
            }
            (MapKind::CpuMap, Some(Destination { program, .. })) => {
                // Always the same worker acts for a CPU that has none, so per-CPU values keep a single writer.
                let peers = &self.router.peers;
                let worker =
                    peers.iter().position(|peer| peer.cpu == key).unwrap_or(key as usize % peers.len());
                let command = if program.is_some() { Command::Run(key) } else { Command::Pass };
                if program.is_some() || self.put_tag_back(packet) {
                    let ifindex = self.runner.env().ingress_ifindex;
                    self.router.post(worker, (command, ifindex, program.as_ref()), packet);
                }
                Fate::Release
            }
            _ => self.router.lose(DropReason::NoTarget),
        }
    }

    #[inline(never)]
    fn broadcast(&mut self, map: RawMap<'_>, flags: u32, packet: &mut Packet<'_>) -> Fate {
        // The kernel also leaves out the bond above the ingress.
        let ingress = self.runner.env().ingress_ifindex;
        let bond =
            self.router.slaves.iter().find(|(slave, _)| *slave == ingress).map_or(ingress, |(_, bond)| *bond);
        let is_excluded = |device: &Destination| {
            flags & Redirect::EXCLUDE_INGRESS != 0 && [ingress, bond].contains(&device.number)
        };
        // SAFETY: programs run on this process's own maps, and the runner is pinned.
        let mut devices = unsafe { map.destinations() }.filter(|device| !is_excluded(device));
        let Some(mut last) = devices.next() else { return self.router.lose(DropReason::NoTarget) };
        for device in devices.map(|next| std::mem::replace(&mut last, next)) {
            self.router.own.counters.add_copies(1);
            if device.program.is_none() {
                self.send(device.number, packet, false);
                continue;
            }
            // The entry's program may change the frame, so it gets a copy.
            let mut copy = self.router.copy.take().unwrap_or_else(BurstBuffer::with_fragments);
            copy.clear();
            let pushed = match packet.buffers().count() {
                1 => copy.push_with_metadata(packet.metadata(), packet.data()),
                _ => copy.push_with_metadata(packet.metadata(), &packet.to_vec()),
            };
            self.router.own.counters.add_drops(DropReason::TxTooLarge, pushed.is_err().into());
            copy.burst().packets().for_each(|mut packet| _ = self.send_to_device(device, &mut packet, false));
            self.router.copy = Some(copy);
        }
        self.send_to_device(last, packet, true)
    }

    /// Sends a frame to a `DEVMAP`'s device, through the entry's program.
    #[inline(always)]
    fn send_to_device(&mut self, device: &Destination, packet: &mut Packet<'_>, is_last_use: bool) -> Fate {
        if let Some(program) = &device.program {
            let env = self.runner.env();
            let queue = std::mem::take(&mut env.rx_queue);
            env.egress_ifindex = device.number;
            // SAFETY: a packet's frame is valid, and running a program keeps it so.
            let alone = unsafe { Burst::from_frames(std::slice::from_mut(packet.frame_mut())) };
            self.runner.run_other(executable(program), alone);
            let env = self.runner.env();
            (env.rx_queue, env.egress_ifindex) = (queue, 0);
            if packet.action() != Action::Pass {
                return self.router.lose(DropReason::TargetProgram);
            }
        }
        self.send(device.number, packet, is_last_use)
    }
}
