//! AF_XDP: a socket on each queue of an interface, and a kernel program that steers frames to them.

mod ring;
mod socket;

use std::os::fd::OwnedFd;
use std::sync::Arc;

use uxdp_core::asm::{Assembler, memory};
use uxdp_core::kernel::{KernelMap, KernelProgram};
use uxdp_core::{Action, LoadError, MapSpec, Plain, Relocated};
use uxdp_maps::{MapDef, MapKind};

use crate::interface::Interface;
use crate::{Device, Needs, Port, PortError};
use socket::Socket;

/// Every queue of a network interface, through AF_XDP. It uses zero-copy where the driver has it,
/// and logs which mode it got. The interface returns to the kernel when the workers stop.
#[derive(Clone, Debug)]
pub struct AfXdp {
    interface: String,
}

impl AfXdp {
    /// The interface with this name, in the network namespace of the thread that starts the workers.
    pub fn new(interface: impl Into<String>) -> Self {
        Self { interface: interface.into() }
    }
}

impl Device for AfXdp {
    fn open(self: Box<Self>, _: Needs) -> Result<Vec<Box<dyn Port>>, PortError> {
        let interface = Interface::find(&self.interface)?;
        let (name, queues) = (Plain(&interface.name), interface.queues);
        let mut sockets =
            (0..queues).map(|queue| Socket::bind(&interface, queue)).collect::<Result<Vec<_>, _>>()?;
        let (link, generic) = steer(&interface, &sockets)?;
        let mode = if sockets.iter().all(Socket::is_zero_copy) {
            "zero-copy mode"
        } else {
            "copy mode (the driver has no zero-copy)"
        };
        let hook = if generic { ", behind generic XDP" } else { "" };
        log::info!("{name}: AF_XDP in {mode} on {queues} queue{}{hook}", if queues == 1 { "" } else { "s" });
        let link = Arc::new(link);
        sockets.iter_mut().for_each(|socket| socket.link = Some(link.clone()));
        Ok(sockets.into_iter().map(|socket| Box::new(socket) as Box<dyn Port>).collect())
    }
}

/// Attaches a program that sends each queue's frames to its socket. Returns the link, which
/// detaches it when closed, and whether the driver has no XDP of its own.
fn steer(interface: &Interface, sockets: &[Socket]) -> Result<(OwnedFd, bool), PortError> {
    const REDIRECT_MAP: i32 = 51;
    const QUEUE_INDEX: i16 = 16;
    let action = format!("attach to {}", Plain(&interface.name));
    let refused = |error| match error {
        LoadError::Privileges => PortError::Privileges(action.clone()),
        other => PortError::system(&action, std::io::Error::other(other)),
    };
    let spec = MapSpec::new("uxdp_sockets", MapDef::new(MapKind::XskMap, 4, 4, interface.queues));
    let map = KernelMap::create(&spec, None).map_err(refused)?;
    for (queue, socket) in (0u32..).zip(sockets) {
        map.store_fd(&queue.to_ne_bytes(), socket).map_err(|error| PortError::system(&action, error))?;
    }
    let mut code = Assembler::default();
    code.load(2, memory(1, QUEUE_INDEX, 4)).map(1, 0).set(3, Action::Pass as i32).helper(REDIRECT_MAP).exit();
    let program = Relocated {
        name: "uxdp_steer".into(),
        insns: code.finish(),
        maps: vec![spec],
        ..Relocated::default()
    };
    let program = KernelProgram::load(&program, &[map], None).map_err(refused)?;
    let attach = |generic| program.attach(interface.index, generic).map(|link| (link, generic));
    attach(false).or_else(|_| attach(true)).map_err(|error| match error.raw_os_error() {
        Some(libc::EBUSY | libc::EEXIST) => {
            let remedy = format!(
                "it has an XDP program already; stop its owner, or run `ip link set dev {} xdp off`",
                Plain(&interface.name)
            );
            PortError::system(&action, std::io::Error::other(remedy))
        }
        _ => PortError::system(&action, error),
    })
}
