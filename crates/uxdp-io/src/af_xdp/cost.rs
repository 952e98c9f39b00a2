//! Measures what copy mode costs on this machine, over kernel XDP, on veth pairs in a network namespace of its own.

use std::io;
use std::os::fd::OwnedFd;
use std::time::Instant;

use rustix::net::SendFlags;
use uxdp_core::asm::{Assembler, memory};
use uxdp_core::insn::Condition::Greater;
use uxdp_core::insn::Operand::Reg;
use uxdp_core::kernel::{KernelMap, KernelProgram};
use uxdp_core::{Action, BURST, MIN_FRAME, Relocated, Tally};

use super::AfXdp;
use super::proxied::open_packet_socket;
use crate::kernel::{LICENSE, Netlink, load_error};
use crate::{Counters, Device, Needs, Polling, Port, PortError};

const ROUNDS: usize = 31;
/// No protocol has this EtherType, so the host drops a passed frame at once.
const EXPERIMENTAL: [u8; 2] = [0x88, 0xb5];

/// A program that returns the first byte behind the Ethernet header if it `obeys`, and otherwise drops.
fn program(obeys: bool) -> io::Result<KernelProgram> {
    let mut code = Assembler::default();
    let end = code.label();
    code.set(0, Action::Drop as i32);
    if obeys {
        code.load(2, memory(1, 0, 4)).load(3, memory(1, 4, 4)).address(4, 2, MIN_FRAME as i32 + 1);
        code.branch(4, Greater, Reg(3), end).load(0, memory(2, MIN_FRAME as i16, 1));
    }
    code.place(end).exit();
    let (name, license) = ("uxdp_cost".into(), LICENSE.into());
    let program = Relocated { name, license, insns: code.finish(), ..Relocated::default() };
    KernelProgram::load(&program, &[] as &[KernelMap], None).map_err(load_error)
}

/// A veth pair. Its far end sends, and drops what comes back.
struct Pair {
    near: u32,
    sender: OwnedFd,
    _dropper: OwnedFd,
}

impl Pair {
    fn new(netlink: &Netlink, name: &str) -> io::Result<Self> {
        netlink.add_link(name, c"veth", None)?;
        let near = netlink.find(name).map_err(io::Error::other)?;
        let (far, _) = near.lower.ok_or(io::ErrorKind::NotFound)?;
        [near.index, far].into_iter().try_for_each(|end| netlink.raise_quietly(end))?;
        Ok(Self {
            near: near.index,
            sender: open_packet_socket(far)?,
            _dropper: program(false)?.attach(far, false)?,
        })
    }

    /// Nanoseconds a frame for a burst. The kernel's share runs inside the sender's calls, and `serve` does the rest.
    fn time(&self, frame: &[u8], serve: impl FnOnce() -> io::Result<()>) -> io::Result<f64> {
        let began = Instant::now();
        (0..BURST).try_for_each(|_| rustix::net::send(&self.sender, frame, SendFlags::empty()).map(drop))?;
        serve().map(|()| began.elapsed().as_nanos() as f64 / BURST as f64)
    }
}

fn serve(port: &mut dyn Port, action: Action, counters: &Counters) -> Result<(), PortError> {
    let mut tally = Tally::default();
    for mut packet in port.receive(counters)?.into_iter().flat_map(|burst| burst.packets()) {
        packet.set_action(action);
        tally.add(action as u32);
    }
    port.complete(tally, counters)
}

fn measure<const N: usize>(actions: [Action; N], len: usize) -> io::Result<[f64; N]> {
    uxdp_core::netlink::enter_new_namespace()?;
    let (netlink, counters) = (Netlink::new().map_err(io::Error::other)?, Counters::default());
    let (in_kernel, in_uxdp) = (Pair::new(&netlink, "kernel")?, Pair::new(&netlink, "uxdp")?);
    let _link = program(true)?.attach(in_kernel.near, false)?;
    let needs = Needs::new(1, false, Polling::Adaptive, true);
    let mut port = Box::new(AfXdp::new("uxdp")).open(needs).map_err(io::Error::other)?.remove(0);
    let (mut frame, mut costs) = (vec![2; len.clamp(60, 1514)], actions.map(|_| Vec::new()));
    frame[12..14].copy_from_slice(&EXPERIMENTAL);
    for (index, action) in (0..ROUNDS).flat_map(|_| actions.into_iter().enumerate()) {
        frame[MIN_FRAME] = action as u8;
        let own = in_uxdp.time(&frame, || serve(&mut *port, action, &counters).map_err(io::Error::other))?;
        costs[index].push(own - in_kernel.time(&frame, || Ok(()))?);
    }
    Ok(costs.map(|mut costs| *costs.select_nth_unstable_by(ROUNDS / 2, f64::total_cmp).1))
}

/// For each verdict, how many more nanoseconds a frame of `len` bytes takes through AF_XDP in copy mode than in kernel XDP.
pub fn copy_mode_costs<const N: usize>(actions: [Action; N], len: usize) -> io::Result<[f64; N]> {
    let thread = std::thread::scope(|scope| scope.spawn(|| measure(actions, len)).join());
    thread.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
