//! AF_XDP: a socket on each queue of an interface, and a kernel program that steers frames to them.

mod queue;
mod ring;
mod socket;

use std::sync::Arc;

use crate::kernel::{Interface, Policy, Takeover};
use crate::{Device, Needs, OnExit, Port, PortError, Steer};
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

impl Device for AfXdp {
    fn open(self: Box<Self>, needs: Needs) -> Result<Vec<Box<dyn Port>>, PortError> {
        let mut takeover = Takeover::begin(Interface::find(&self.interface)?, &self.policy)?;
        let (queues, node) = (takeover.interface.queues, takeover.interface.numa_node());
        let bind = |queue| Socket::bind(&takeover.interface, queue, node, needs.polling);
        let sockets = (0..queues).map(bind).collect::<Result<Vec<_>, _>>()?;
        let hook = if takeover.steer(&sockets)? { ", behind generic XDP" } else { "" };
        let mode = if sockets.iter().all(Socket::is_zero_copy) {
            "zero-copy mode"
        } else {
            "copy mode (the driver has no zero-copy)"
        };
        takeover.warn_of_jumbo_frames(needs.fragments);
        log::info!(
            "{}: AF_XDP in {mode} on {queues} queue{}{hook}",
            takeover.interface,
            if queues == 1 { "" } else { "s" }
        );
        let takeover = Arc::new(takeover);
        let port =
            |(queue, socket)| Box::new(Queue::new(takeover.clone(), socket, queue, needs.fragments)) as _;
        Ok((0..).zip(sockets).map(port).collect())
    }

    fn queues(&self) -> usize {
        Interface::find(&self.interface).map_or(1, |interface| interface.queues as usize)
    }

    fn numa_nodes(&self) -> Vec<u32> {
        Interface::find(&self.interface).iter().filter_map(Interface::numa_node).collect()
    }
}
