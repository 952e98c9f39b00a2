//! Puts a program on an interface's XDP hook, and takes it off.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use rustix::io::Errno;
use uxdp_core::kernel::{KernelProgram, XdpLink};
use uxdp_core::netlink::Error;

use super::steering::STEERING;
use super::{Interface, Netlink};
use crate::{OnExit, PortError};

/// The program that DPDK's AF_XDP driver attaches. It stays if the process dies before it is replaced.
const DPDK_PROGRAM: &str = "xsk_def_prog";

/// The program that an interface has.
pub struct Present {
    pub program: KernelProgram,
    pub id: u32,
    pub name: String,
    pub is_generic: bool,
}

impl Present {
    pub fn on(netlink: &Netlink, index: u32) -> Result<Option<Self>, PortError> {
        let interface = netlink.interface(index)?;
        let Some(super::Attached { id, is_generic }) = interface.program else { return Ok(None) };
        match KernelProgram::by_id(id) {
            Ok((program, name)) => Ok(Some(Self { program, id, name, is_generic })),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(PortError::system(
                format!("replace the XDP program of {interface}, which takes CAP_SYS_ADMIN"),
                error,
            )),
        }
    }

    pub fn is_steering(&self) -> bool {
        self.name == STEERING
    }

    /// Whether a uxdp that has died left it there, so that another may take its place.
    pub fn is_left_over(&self) -> bool {
        self.is_steering() || self.name == DPDK_PROGRAM
    }

    pub fn detach(&self, netlink: &Netlink, index: u32) -> Result<(), Error> {
        netlink.swap_program(index, self.is_generic, [Some(self.program.as_fd()), None])
    }
}

/// What keeps a program on a hook.
pub enum Hold {
    /// A link, which ends with the process.
    Link(#[expect(dead_code, reason = "closing it detaches")] OwnedFd),
    /// An attachment by netlink, which outlasts the process.
    Netlink,
}

/// Attaches a program in place of `old`. If both are to outlast their process, on one hook, there is no gap.
pub fn attach(
    netlink: &Netlink,
    index: u32,
    (program, is_generic): (&KernelProgram, bool),
    mut old: Option<Present>,
    on_exit: OnExit,
) -> Result<Hold, Error> {
    // The link of a process that is being upgraded, which this one has kept alive.
    let link = old.as_ref().and_then(|old| XdpLink::find(old.id, index));
    let detached =
        old.take_if(|old| old.is_generic != is_generic || (on_exit == OnExit::Open) != link.is_some());
    let _meanwhile = detached.as_ref().filter(|old| old.is_steering()).map(|_| netlink.block(index));
    match (link, &old, &detached) {
        (Some(link), Some(old), _) => {
            link.swap(old.program.as_fd(), Some(program.as_fd()))?;
            return Ok(Hold::Link(link.0));
        }
        (Some(link), _, Some(old)) => link.swap(old.program.as_fd(), None)?,
        (_, _, Some(old)) => old.detach(netlink, index)?,
        _ => {}
    }
    let attached = if on_exit == OnExit::Closed {
        let programs = [old.as_ref().map(|old| old.program.as_fd()), Some(program.as_fd())];
        netlink.swap_program(index, is_generic, programs).map(|()| Hold::Netlink)
    } else {
        let with_reason = |error: io::Error| {
            netlink.try_program(index, is_generic, program.as_fd()).err().unwrap_or(error.into())
        };
        program.attach(index, is_generic).map(Hold::Link).map_err(with_reason)
    };
    // An interface that was closed must not be left open.
    if let (Err(_), Some(old)) = (&attached, detached.filter(Present::is_steering)) {
        netlink.swap_program(index, old.is_generic, [None, Some(old.program.as_fd())])?;
    }
    attached
}

pub fn occupied(interface: &Interface) -> PortError {
    let remedy = format!(
        "it has an XDP program already; take that over with --adopt, or with `--on-exit kernel` if uxdp has left it; \
         to discard it and its maps, run `ip link set dev {interface} xdp off`"
    );
    PortError::because(format!("attach to {interface}"), remedy)
}

/// Whether no other hook would fare better: the process may not attach, or another program is in the way.
pub fn is_final(error: &Error) -> bool {
    matches!(error.errno, Errno::PERM | Errno::EXIST | Errno::NODEV)
}

/// What a user can do about a driver's refusal of native XDP.
pub fn remedy(interface: &Interface, error: &Error) -> String {
    let says = |words: &[&str]| {
        error
            .reason
            .as_ref()
            .is_some_and(|reason| words.iter().any(|word| reason.to_lowercase().contains(word)))
    };
    if says(&["mtu", "frame size"]) {
        format!("lower the MTU with `ip link set dev {interface} mtu 1500`")
    } else if says(&["queue", "channel", "ring"]) {
        format!("change the number of queues with `ethtool -L {interface}`")
    } else if says(&["lro", "gro"]) {
        format!(
            "run `ethtool -K {interface} lro off rx-gro-hw off`, or on virtio give the device ctrl_guest_offloads=on"
        )
    } else if says(&["not support"]) || error.reason.is_none() && error.errno == Errno::OPNOTSUPP {
        "native XDP needs another driver, or a later kernel".into()
    } else {
        "the kernel's log may say more".into()
    }
}
