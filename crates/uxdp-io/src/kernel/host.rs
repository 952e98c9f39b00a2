//! The way from uxdp to the host's stack.
//!
//! A passed frame is written to a TAP device, whose filter moves it to the ingress of the interface
//! that it came from. Only one process can hold that device, so it is also the lock on the interface.

use std::io;
use std::time::{Duration, Instant};

use rustix::thread::{CapabilitySet, capabilities};

use super::tc::{self, Direction};
use super::{Interface, Netlink, Tap};
use crate::PortError;

/// How long a process that is ending may keep the interface.
const LOCK_TIMEOUT: Duration = Duration::from_secs(2);

/// What a passed frame must get past, so that it is not taken again.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Past {
    /// The driver's hook, which it never meets.
    Driver,
    GenericHook,
    Filter,
}

/// The TAP device, or why there is none.
pub struct Host(io::Result<Tap>);

impl Host {
    /// Locks an interface. Passed frames go nowhere yet.
    pub fn lock(interface: &Interface) -> Result<Self, PortError> {
        let (deadline, action) = (Instant::now() + LOCK_TIMEOUT, format!("take over {interface}"));
        loop {
            let tap = Tap::open(&format!("uxdph{}", interface.index));
            match tap.as_ref().map_err(io::Error::raw_os_error) {
                Err(Some(libc::EBUSY)) if Instant::now() < deadline => {
                    std::thread::sleep(Duration::from_millis(5))
                }
                Err(Some(libc::EBUSY)) => {
                    let remedy = "another uxdp has it; `uxdp list` shows which, and `uxdp stop` ends it";
                    return Err(PortError::because(action, remedy));
                }
                Err(_)
                    if !capabilities(None)
                        .is_ok_and(|sets| sets.effective.contains(CapabilitySet::NET_ADMIN)) =>
                {
                    return Err(PortError::Privileges(action));
                }
                _ => return Ok(Self(tap)),
            }
        }
    }

    /// The device to write to. It refuses frames until the way is [open](Self::open).
    pub fn tap(&self) -> Option<&Tap> {
        self.0.as_ref().ok()
    }

    /// Opens the way. The error has its cause and remedy.
    pub fn open(&self, netlink: &Netlink, interface: &Interface, past: Past) -> Result<(), String> {
        let tap = self.0.as_ref().map_err(|error| {
            format!("/dev/net/tun gives no TAP device ({error}); run `modprobe tun`, and give a container the device")
        })?;
        let tap = tap.interface.index;
        let open = || {
            let to_host = tc::to_host(tap, interface.index, past == Past::Filter);
            if past == Past::GenericHook {
                netlink.set_filter(tap, Direction::Egress, to_host)?;
                netlink.reflect(tap)?;
            } else {
                netlink.set_filter(tap, Direction::Ingress, to_host)?;
            }
            io::Result::Ok(netlink.raise_quietly(tap)?)
        };
        open().map_err(|error| {
            let mirred = if past == Past::GenericHook { " act_mirred" } else { "" };
            format!("the kernel refuses a tc filter ({error}); run `modprobe -a sch_ingress cls_bpf{mirred}`")
        })
    }
}
