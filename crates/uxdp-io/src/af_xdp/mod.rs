//! AF_XDP: a socket on each queue of an interface, and a kernel program that steers frames to them.

mod chains;
mod cost;
mod open;
mod proxied;
mod queue;
mod ring;
mod send;
mod socket;
mod umem;

pub use cost::copy_mode_costs;
pub use umem::Umems;

use uxdp_core::kernel::{KernelMap, KernelProgram};
use uxdp_maps::MapStore;

use crate::kernel::{Interface, Netlink, Route, Takeover};
use crate::{Device, Needs, OnExit, Policy, Port, PortError, PortList, Steer, XdpMode, ZeroCopy};

/// Every queue of a network interface, or of a bond's slaves, through AF_XDP. It uses native XDP and
/// zero-copy where the driver has them, and logs which mode it got, and why. The interface returns to the
/// kernel when the workers stop.
#[derive(Clone, Debug)]
pub struct AfXdp {
    interface: String,
    policy: Policy,
    has_on_exit: bool,
    umems: Umems,
}

impl AfXdp {
    /// The interface with this name, in the network namespace of the thread that starts the workers.
    pub fn new(interface: impl Into<String>) -> Self {
        Self {
            interface: interface.into(),
            policy: Policy::default(),
            has_on_exit: false,
            umems: Umems::default(),
        }
    }

    /// Takes only this traffic. The rest never leaves the kernel.
    pub fn steer(mut self, steer: Steer) -> Self {
        self.policy.steer = Some(steer);
        self
    }

    /// Says what becomes of the traffic if the process dies. The default is [`OnExit::Kernel`] for an object
    /// that is kept in the kernel, and otherwise [`OnExit::Open`].
    pub fn on_exit(mut self, on_exit: OnExit) -> Self {
        (self.policy.on_exit, self.has_on_exit) = (on_exit, true);
        self
    }

    /// Insists on zero-copy, or on copy mode.
    pub fn zero_copy(mut self, zero_copy: ZeroCopy) -> Self {
        self.policy.zero_copy = zero_copy;
        self
    }

    /// Insists on the driver's XDP hook, or on the generic one.
    pub fn xdp_mode(mut self, xdp_mode: XdpMode) -> Self {
        self.policy.xdp_mode = xdp_mode;
        self
    }

    /// The interfaces that have the queues: a bond's slaves, or the interface itself.
    fn members(&self) -> Vec<Interface> {
        let find =
            |netlink: Netlink| netlink.find(&self.interface).map(|interface| netlink.members(interface));
        Netlink::new().and_then(find).unwrap_or_default()
    }
}

/// The ports of an interface whose XDP program is the caller's, and how that must steer frames to them.
pub fn open_sockets(
    interface: &Interface,
    policy: &Policy,
    needs: Needs,
    umems: &Umems,
) -> Result<(PortList, Route), PortError> {
    open::open(Takeover::attached(interface, policy, needs, false)?, needs, umems)
}

/// Attaches such a program by netlink, to the hook that suits the interface. It outlasts the process.
pub fn attach_lasting(
    interface: &Interface,
    policy: &Policy,
    program: &KernelProgram,
    fragments: bool,
) -> Result<(), PortError> {
    Takeover::attach_lasting(interface, policy, program, fragments)
}

impl Device for AfXdp {
    fn open(self: Box<Self>, needs: Needs) -> Result<Vec<Box<dyn Port>>, PortError> {
        self.policy.refuse_fallback(
            "the kernel has no copy of the program; call `Object::keep_in_kernel` before the load",
        )?;
        let takeover =
            Takeover::with_steering(&Interface::find(&self.interface)?, &self.policy, needs, false)?;
        open::open(takeover, needs, &self.umems).map(|(ports, _)| ports)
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
        }
        let takeover = Takeover::behind(&interface, &self.policy, needs, program)?;
        let queues = takeover.members[0].interface.queues.receive;
        if queues > map.def().max_entries {
            let why =
                format!("it has {queues} queues, and the XSKMAP has fewer entries; raise its max_entries");
            return Err(PortError::because(action, why));
        }
        let (ports, route) = open::open(takeover, needs, &self.umems)?;
        if let Route::Sockets(members) = route {
            let mut sockets = (0u32..).zip(&members[0].1);
            let stored = sockets.try_for_each(|(queue, socket)| map.store_fd(&queue.to_ne_bytes(), socket));
            stored.map_err(|error| PortError::system(action, error))?;
        }
        Ok(ports)
    }

    fn kernel_interface(&self) -> Option<(String, Policy)> {
        let on_exit = if self.has_on_exit { self.policy.on_exit } else { OnExit::Kernel };
        Some((self.interface.clone(), Policy { on_exit, ..self.policy.clone() }))
    }

    fn share_buffers(&mut self, umems: &dyn std::any::Any) {
        self.umems = umems.downcast_ref().cloned().unwrap_or_default();
    }

    fn queues(&self) -> usize {
        self.members().iter().map(|member| member.queues.receive as usize).sum::<usize>().max(1)
    }

    fn numa_nodes(&self) -> Vec<u32> {
        self.members().iter().filter_map(Interface::numa_node).collect()
    }
}
