//! Takes an interface's frames from the kernel, and hands back those that are passed.
//!
//! A passed frame is written to a TAP device, whose filter moves it to the interface's own ingress.
//! Only one process can hold that device, so it is also the lock on the interface.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use uxdp_core::Packet;
use uxdp_core::kernel::KernelProgram;

use super::interface::Direction::{Egress, Ingress};
use super::programs::{self, STEERING, Towards};
use super::watch::Watch;
use super::{Interface, Netlink, Tap};
use crate::{Counters, DropReason, OnExit, PortError, Steer};

/// How long a process that is ending may keep the interface.
const PATIENCE: Duration = Duration::from_secs(2);

#[derive(Clone, Debug, Default)]
pub struct Policy {
    pub steer: Option<Steer>,
    pub on_exit: OnExit,
}

enum Attached {
    Link(#[expect(dead_code, reason = "closing it detaches")] OwnedFd),
    Program { program: KernelProgram, generic: bool },
    Filter,
}

pub struct Takeover {
    pub interface: Interface,
    policy: Policy,
    netlink: Netlink,
    watch: Arc<Watch>,
    attached: Mutex<Option<Attached>>,
    /// Whether an earlier process had left it closed, as a start that fails must leave it too.
    was_closed: bool,
    has_failed: AtomicBool,
    host: Option<Tap>,
    stand_in: Option<Tap>,
}

fn lock_interface(interface: &Interface) -> Result<Option<Tap>, PortError> {
    let deadline = Instant::now() + PATIENCE;
    loop {
        let error = match Tap::open(&format!("uxdph{}", interface.index)) {
            Ok(tap) => return Ok(Some(tap)),
            Err(error) => error,
        };
        match error.raw_os_error() {
            Some(libc::EBUSY) if Instant::now() < deadline => std::thread::sleep(Duration::from_millis(5)),
            Some(libc::EBUSY) => {
                let remedy = "another uxdp has it; `uxdp list` shows which, and `uxdp stop` ends it";
                return Err(PortError::because(format!("take over {interface}"), remedy));
            }
            _ if !rustix::thread::capabilities(None)
                .is_ok_and(|sets| sets.effective.contains(rustix::thread::CapabilitySet::NET_ADMIN)) =>
            {
                return Err(PortError::Privileges(format!("take over {interface}")));
            }
            _ => {
                log::warn!(
                    "{interface}: passed frames will be lost, because /dev/net/tun gives no TAP device: {error}"
                );
                return Ok(None);
            }
        }
    }
}

impl Takeover {
    /// Claims the interface, whatever XDP program it has. Frames still go where they did.
    pub fn claim(interface: Interface, policy: &Policy) -> Result<Self, PortError> {
        let (host, netlink) = (lock_interface(&interface)?, Netlink::new()?);
        let interface = netlink.interface(interface.index)?;
        let watch = Watch::start(&interface)?;
        Ok(Self {
            interface,
            policy: policy.clone(),
            netlink,
            watch,
            attached: None.into(),
            was_closed: false,
            has_failed: false.into(),
            host,
            stand_in: None,
        })
    }

    /// Claims an interface that has no XDP program of anyone else's.
    pub fn begin(interface: Interface, policy: &Policy) -> Result<Self, PortError> {
        let mut takeover = Self::claim(interface, policy)?;
        // DPDK's program stays behind if the process dies in the moment before it is replaced.
        match takeover.present_program()? {
            Some((_, name, _)) if name != STEERING && name != "xsk_def_prog" => {
                Err(takeover.refused(io::ErrorKind::ResourceBusy.into()))
            }
            present => {
                takeover.was_closed = present.is_some_and(|(_, name, _)| name == STEERING);
                Ok(takeover)
            }
        }
    }

    fn refused(&self, error: io::Error) -> PortError {
        let (interface, action) = (&self.interface, format!("attach to {}", self.interface));
        match error.kind() {
            io::ErrorKind::ResourceBusy | io::ErrorKind::AlreadyExists => PortError::because(
                action,
                format!(
                    "it has an XDP program already; stop its owner, or run `ip link set dev {interface} xdp off`"
                ),
            ),
            _ => PortError::system(action, error),
        }
    }

    /// The interface's XDP program, its name, and whether it is on the generic hook.
    fn present_program(&self) -> Result<Option<(KernelProgram, String, bool)>, PortError> {
        let Some((id, generic)) = self.netlink.interface(self.interface.index)?.program else {
            return Ok(None);
        };
        match KernelProgram::by_id(id) {
            Ok((program, name)) => Ok(Some((program, name, generic))),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(PortError::system(
                format!("replace the XDP program of {}, which takes CAP_SYS_ADMIN", self.interface),
                error,
            )),
        }
    }

    /// Removes the program that a dead process, or DPDK, has left on the interface.
    pub fn clear_program(&self) -> Result<(), PortError> {
        let Some((old, _, generic)) = self.present_program()? else { return Ok(()) };
        self.netlink
            .swap_program(self.interface.index, generic, [Some(old.as_fd()), None])
            .map_err(|error| self.refused(error))
    }

    /// Steers each queue's frames to its socket. Returns whether the driver has no XDP of its own.
    pub fn steer(&mut self, sockets: &[impl AsFd]) -> Result<bool, PortError> {
        let index = self.interface.index;
        let program = programs::steer(&self.policy, sockets).map_err(|error| self.refused(error))?;
        if self.policy.on_exit == OnExit::Open {
            return self.link(&program);
        }
        let old = self.present_program()?;
        let programs = [old.as_ref().map(|(old, ..)| old.as_fd()), Some(program.as_fd())];
        let ((), generic) =
            self.on_either_hook(|generic| self.netlink.swap_program(index, generic, programs))?;
        Ok(self.hold(Attached::Program { program, generic }, generic))
    }

    /// Attaches a program until the release. Returns whether the driver has no XDP of its own.
    pub fn link(&mut self, program: &KernelProgram) -> Result<bool, PortError> {
        self.clear_program()?;
        let (link, generic) = self.on_either_hook(|generic| program.attach(self.interface.index, generic))?;
        Ok(self.hold(Attached::Link(link), generic))
    }

    /// Tries the driver's hook, then the generic one.
    fn on_either_hook<T>(&self, attach: impl Fn(bool) -> io::Result<T>) -> Result<(T, bool), PortError> {
        let on = |generic| attach(generic).map(|attached| (attached, generic));
        on(false).or_else(|_| on(true)).map_err(|error| self.refused(error))
    }

    fn hold(&mut self, attached: Attached, generic: bool) -> bool {
        self.attached = Some(attached).into();
        self.netlink.clear_filter(self.interface.index);
        self.open_host(Towards::Host, generic);
        generic
    }

    /// Opens the way to the host, where the interface's own XDP program does the steering.
    pub fn leave_steering(&self) {
        self.netlink.clear_filter(self.interface.index);
        self.open_host(Towards::Host, self.interface.program.is_some_and(|(_, generic)| generic));
    }

    /// Makes a device that can stand in for the interface before a packet socket. On their way out
    /// through it frames are cut to the MTU and get their checksums, as on a wire.
    pub fn make_stand_in(&mut self) -> Result<&Interface, PortError> {
        let make = || {
            let tap = Tap::open(&format!("uxdpd{}", self.interface.index))?;
            self.netlink.set_attribute(
                tap.interface.index,
                libc::IFLA_MTU,
                &self.interface.mtu.to_ne_bytes(),
            )?;
            // Nobody reads the device itself.
            self.netlink.set_attribute(tap.interface.index, libc::IFLA_TXQLEN, &1u32.to_ne_bytes())?;
            self.netlink.raise_quietly(tap.interface.index).map(|()| tap)
        };
        let tap = make()
            .map_err(|error| PortError::system(format!("make a TAP device for {}", self.interface), error))?;
        Ok(&self.stand_in.insert(tap).interface)
    }

    /// The interface that a device must be on to serve this one.
    pub fn front(&self) -> &Interface {
        self.stand_in.as_ref().map_or(&self.interface, |tap| &tap.interface)
    }

    /// Joins the interface to its stand-in in both directions, with no XDP.
    pub fn divert(&mut self) -> Result<(), PortError> {
        let (index, tap, netlink) = (self.interface.index, self.front().index, &self.netlink);
        let join = || {
            netlink.set_filter(tap, Egress, programs::relay(0, index, Towards::Wire)?)?;
            netlink.set_filter(index, Ingress, programs::divert(&self.policy, tap)?)
        };
        join().map_err(|error| self.refused(error))?;
        self.attached = Some(Attached::Filter).into();
        self.open_host(Towards::HostPastFilter, false);
        Ok(())
    }

    fn open_host(&self, towards: Towards, generic: bool) {
        let Some(tap) = self.host.as_ref().map(|tap| tap.interface.index) else { return };
        let open = || {
            let to_interface = programs::relay(tap, self.interface.index, towards)?;
            if !generic {
                self.netlink.set_filter(tap, Ingress, to_interface)?;
            } else if uxdp_core::kernel::is_at_least(6, 4) {
                // The generic hook would take the frame again, unless it has been through an egress.
                self.netlink.set_filter(tap, Ingress, programs::relay(tap, tap, Towards::Wire)?)?;
                self.netlink.set_filter(tap, Egress, to_interface)?;
            } else {
                return Err(io::Error::other("behind generic XDP that needs Linux 6.4"));
            }
            self.netlink.raise_quietly(tap)
        };
        if let Err(error) = open() {
            log::warn!(
                "{}: passed frames will be lost, because there is no way to the host: {error}",
                self.interface
            );
        }
    }

    /// Makes what follows count as a crash.
    pub fn fail(&self) {
        self.has_failed.store(true, Relaxed);
    }

    /// Returns the interface's traffic to the kernel, unless it is to stay closed after a failure.
    pub fn release(&self) {
        if self.policy.on_exit == OnExit::Closed && self.has_failed.load(Relaxed) {
            return;
        }
        let index = self.interface.index;
        match self.attached.lock().unwrap_or_else(PoisonError::into_inner).take() {
            Some(Attached::Program { program, generic }) => {
                let _unless_gone = self.netlink.swap_program(index, generic, [Some(program.as_fd()), None]);
            }
            Some(Attached::Filter) => self.netlink.clear_filter(index),
            Some(Attached::Link(_)) | None => {}
        }
    }

    /// Releases it without having been asked to stop. After an orderly stop nothing is left to do.
    pub fn abandon(&self) {
        self.has_failed.fetch_or(self.was_closed, Relaxed);
        self.release();
    }

    pub fn pass(&self, packet: &Packet<'_>, counters: &Counters) {
        Tap::pass(self.host.as_ref(), packet, counters);
    }

    /// Whether the link can carry a frame of this size now.
    #[inline]
    pub fn admits(&self, size: usize) -> Result<(), DropReason> {
        match self.watch.largest.load(Relaxed) as usize {
            0 => Err(DropReason::TxFailed),
            largest if size > largest => Err(DropReason::TxTooLarge),
            _ => Ok(()),
        }
    }

    /// An error once the interface is gone.
    pub fn check(&self) -> Result<(), PortError> {
        match self.watch.is_gone.load(Relaxed) {
            true => {
                Err(PortError::because(format!("go on with {}", self.interface), "the interface was removed"))
            }
            false => Ok(()),
        }
    }

    /// Says so if the interface has frames that the program cannot take.
    pub fn warn_of_jumbo_frames(&self, fragments: bool) {
        if self.interface.is_jumbo() && !fragments {
            log::warn!(
                "{} has an MTU of {}, but only a program in an `xdp.frags` section takes frames of more than 3,520 bytes",
                self.interface,
                self.interface.mtu
            );
        }
    }
}

impl Drop for Takeover {
    fn drop(&mut self) {
        self.abandon();
        // It is to stay closed, and DPDK takes any program off as its device ends.
        if let Some(Attached::Program { program, generic }) =
            self.attached.get_mut().unwrap_or_else(PoisonError::into_inner)
        {
            let _unless_there =
                self.netlink.swap_program(self.interface.index, *generic, [None, Some(program.as_fd())]);
        }
    }
}
