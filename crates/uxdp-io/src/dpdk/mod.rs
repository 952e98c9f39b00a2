//! DPDK: its environment, its devices and their queues.

mod device;
mod eal;
mod mbuf;
mod monitor;
mod ports;
mod queue;
mod registry;

use crate::kernel::{Interface, Route, Takeover};
use crate::{Device, Needs, OnExit, Policy, Port, PortError, PortList, Steer, XdpMode, ZeroCopy};

/// Every port that DPDK finds, with a queue for each worker where the device has them. The host
/// gets a TAP device for each, `uxdp0` and so on, whose index is the port's in programs.
///
/// DPDK starts once in a process, with the first arguments. Of later ones only the devices count:
/// each `Dpdk` has its own.
#[derive(Clone, Debug, Default)]
pub struct Dpdk {
    args: Vec<String>,
    interfaces: Vec<String>,
    mtu: Option<u32>,
    policy: Policy,
}

impl Dpdk {
    /// DPDK with default arguments. It takes the NICs that are bound to `vfio-pci` or a UIO driver, and
    /// none that the kernel drives. Without huge pages it serves only virtual devices.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds arguments for DPDK's EAL, such as `-a 0000:3b:00.0` or `--vdev net_null0`.
    pub fn eal_args(mut self, args: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.args.extend(args.into_iter().map(Into::into));
        self
    }

    /// Adds a kernel interface, through DPDK's `net_af_xdp` driver or, where that cannot serve it, through one
    /// queue of `net_af_packet`. The host keeps the interface, and needs no TAP device for it.
    pub fn interface(mut self, name: impl Into<String>) -> Self {
        self.interfaces.push(name.into());
        self
    }

    /// Sets the MTU of DPDK's own ports, and of their TAP devices.
    pub fn mtu(mut self, mtu: u32) -> Self {
        self.mtu = Some(mtu);
        self
    }

    /// Takes only this traffic from the kernel's interfaces. The rest never leaves the kernel.
    pub fn steer(mut self, steer: Steer) -> Self {
        self.policy.steer = Some(steer);
        self
    }

    /// Says what becomes of the traffic of the kernel's interfaces if the process dies.
    pub fn on_exit(mut self, on_exit: OnExit) -> Self {
        self.policy.on_exit = on_exit;
        self
    }

    /// Insists on zero-copy, or on copy mode, for the kernel's interfaces.
    pub fn zero_copy(mut self, zero_copy: ZeroCopy) -> Self {
        self.policy.zero_copy = zero_copy;
        self
    }

    /// Insists on the driver's XDP hook, or on the generic one, for the kernel's interfaces.
    pub fn xdp_mode(mut self, xdp_mode: XdpMode) -> Self {
        self.policy.xdp_mode = xdp_mode;
        self
    }

    fn named(&self) -> impl Iterator<Item = Interface> {
        self.interfaces.iter().filter_map(|name| Interface::find(name).ok())
    }
}

/// Loads DPDK's libraries, or tells what to install.
pub fn load_dpdk() -> Result<(), PortError> {
    uxdp_dpdk_sys::load().map_err(|why| PortError::Dpdk(why.into()))
}

/// A port for an interface whose XDP program is the caller's, and how that must steer frames to it.
pub fn open_diverted(
    interface: &Interface,
    policy: &Policy,
    needs: Needs,
) -> Result<(PortList, Route), PortError> {
    load_dpdk()?;
    let takeover = Takeover::attached(interface, policy, needs, true)?;
    let route = takeover.route_to_proxy();
    Ok((ports::open(&Dpdk::new(), vec![takeover], needs)?, route))
}

impl Device for Dpdk {
    fn open(self: Box<Self>, needs: Needs) -> Result<Vec<Box<dyn Port>>, PortError> {
        load_dpdk()?;
        self.policy.refuse_fallback("it cannot under DPDK; use AF_XDP, or `--on-exit closed`")?;
        let interfaces =
            self.interfaces.iter().map(|name| Interface::find(name)).collect::<Result<Vec<_>, _>>()?;
        if let Some((interface, mtu)) =
            interfaces.iter().find_map(|each| Some((each, self.mtu.filter(|mtu| *mtu != each.mtu)?)))
        {
            let why = format!("the kernel keeps that interface; run `ip link set dev {interface} mtu {mtu}`");
            return Err(PortError::because(format!("set the MTU of {interface}"), why));
        }
        let take_over = |interface| Takeover::with_steering(interface, &self.policy, needs, true);
        ports::open(&self, interfaces.iter().map(take_over).collect::<Result<_, _>>()?, needs)
    }

    fn queues(&self) -> usize {
        self.named()
            .filter(|interface| !interface.is_jumbo())
            .map(|interface| interface.queues.receive as usize)
            .max()
            .unwrap_or(1)
    }

    fn numa_nodes(&self) -> Vec<u32> {
        self.named().filter_map(|interface| interface.numa_node()).collect()
    }
}
