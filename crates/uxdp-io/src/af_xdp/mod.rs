//! AF_XDP: a socket on each queue of an interface, and a kernel program that steers frames to them.

mod queue;
mod ring;
mod socket;

use std::sync::Arc;

use uxdp_core::kernel::{KernelMap, KernelProgram};

use crate::kernel::{Interface, Policy, Takeover};
use crate::{Device, Needs, OnExit, Port, PortError, PortList, Steer};
use queue::Queue;
use socket::Socket;

/// Every queue of a network interface, through AF_XDP. It uses zero-copy where the driver has it,
/// and logs which mode it got. The interface returns to the kernel when the workers stop.
#[derive(Clone, Debug)]
pub struct AfXdp {
    interface: String,
    policy: Policy,
}

impl AfXdp {
    /// The interface with this name, in the network namespace of the thread that starts the workers.
    pub fn new(interface: impl Into<String>) -> Self {
        Self { interface: interface.into(), policy: Policy::default() }
    }

    /// Takes only this traffic. The rest never leaves the kernel.
    pub fn steer(mut self, steer: Steer) -> Self {
        self.policy.steer = Some(steer);
        self
    }

    /// Says what becomes of the traffic if the process dies.
    pub fn on_exit(mut self, on_exit: OnExit) -> Self {
        self.policy.on_exit = on_exit;
        self
    }
}

fn bind(interface: &Interface, needs: Needs) -> Result<Vec<Socket>, PortError> {
    let node = interface.numa_node();
    (0..interface.queues).map(|queue| Socket::bind(interface, queue, node, needs.polling)).collect()
}

fn ports(takeover: Takeover, sockets: Vec<Socket>, is_generic: bool, needs: Needs) -> PortList {
    let mode = if sockets.iter().all(Socket::is_zero_copy) {
        "zero-copy mode"
    } else {
        "copy mode (the driver has no zero-copy)"
    };
    takeover.warn_of_jumbo_frames(needs.fragments);
    log::info!(
        "{}: AF_XDP in {mode} on {} queue{}{}",
        takeover.interface,
        sockets.len(),
        if sockets.len() == 1 { "" } else { "s" },
        if is_generic { ", behind generic XDP" } else { "" }
    );
    let takeover = Arc::new(takeover);
    let port = |(queue, socket)| Box::new(Queue::new(takeover.clone(), socket, queue, needs.fragments)) as _;
    (0..).zip(sockets).map(port).collect()
}

/// A port for each queue of an interface whose XDP program is the caller's, which must steer frames
/// to each port's [descriptor](Port::descriptor).
pub fn open_sockets(interface: Interface, needs: Needs) -> Result<PortList, PortError> {
    let takeover = Takeover::claim(interface, &Policy::default())?;
    let sockets = bind(&takeover.interface, needs)?;
    takeover.leave_steering();
    let is_generic = takeover.interface.program.is_some_and(|(_, generic)| generic);
    Ok(ports(takeover, sockets, is_generic, needs))
}

impl Device for AfXdp {
    fn open(self: Box<Self>, needs: Needs) -> Result<Vec<Box<dyn Port>>, PortError> {
        let mut takeover = Takeover::begin(Interface::find(&self.interface)?, &self.policy)?;
        let sockets = bind(&takeover.interface, needs)?;
        let is_generic = takeover.steer(&sockets)?;
        Ok(ports(takeover, sockets, is_generic, needs))
    }

    fn open_behind(
        self: Box<Self>,
        needs: Needs,
        program: &KernelProgram,
        map: &KernelMap,
    ) -> Result<PortList, PortError> {
        let interface = Interface::find(&self.interface)?;
        let action = format!("attach to {interface}");
        if self.policy.steer.is_some() || self.policy.on_exit != OnExit::Open {
            return Err(PortError::because(
                action,
                "a program in the kernel does its own steering; leave out `steer` and `on_exit`",
            ));
        } else if interface.queues > map.def().max_entries {
            let why = format!(
                "it has {} queues, and the XSKMAP has fewer entries; raise its max_entries",
                interface.queues
            );
            return Err(PortError::because(action, why));
        }
        let mut takeover = Takeover::begin(interface, &self.policy)?;
        let sockets = bind(&takeover.interface, needs)?;
        let stored =
            (0u32..).zip(&sockets).try_for_each(|(queue, socket)| map.store_fd(&queue.to_ne_bytes(), socket));
        stored.map_err(|error| PortError::system(action, error))?;
        let is_generic = takeover.link(program)?;
        Ok(ports(takeover, sockets, is_generic, needs))
    }

    fn queues(&self) -> usize {
        Interface::find(&self.interface).map_or(1, |interface| interface.queues as usize)
    }

    fn numa_nodes(&self) -> Vec<u32> {
        Interface::find(&self.interface).iter().filter_map(Interface::numa_node).collect()
    }
}
