//! Follows DPDK's own ports on a thread of its own. A driver may wait on the NIC's firmware for its
//! link state or statistics, for longer than a receive ring lasts.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError, mpsc};
use std::thread::JoinHandle;
use std::time::Duration;

use uxdp_dpdk_sys as sys;

use crate::link::{Link, Total};
use crate::{DropReason, PortError};

/// How often a port is read while its link is up, and while it is down and nothing is sent.
const EVERY: [Duration; 2] = [Duration::from_millis(100), Duration::from_millis(5)];
/// What the shim's four totals count.
const LOSSES: [DropReason; 4] =
    [DropReason::RxRingFull, DropReason::NoBuffer, DropReason::Device, DropReason::TxFailed];

/// What a port can send.
#[derive(Clone, Copy)]
pub struct Limits {
    pub mtu: u32,
    pub largest_frame: u32,
    /// Whether its driver takes frames while the link is down, which then never leave.
    pub needs_link: bool,
    /// Whether its count of transmit errors is of frames that the driver had taken.
    pub has_late_errors: bool,
}

/// A started port. It must be dropped before the port is closed.
pub struct Watched {
    id: u16,
    limits: Limits,
    pub link: Arc<Link>,
    /// The `sys::EVENT_*` bits that DPDK's interrupt thread has set.
    events: Box<AtomicU32>,
    /// Whether the link was up, and the totals so far.
    known: Mutex<(bool, [Total; LOSSES.len()])>,
}

impl Watched {
    pub fn new(id: u16, limits: Limits) -> Self {
        let known = (true, Default::default()).into();
        let this = Self { id, limits, link: Arc::default(), events: Box::default(), known };
        // SAFETY: the port exists, and the word lives until the callbacks are removed in `drop`.
        unsafe { sys::uxdp_dpdk_watch(id, this.events.as_ptr(), true) };
        this.refresh();
        this
    }

    /// Reads the link and the losses, and tells if the link is up.
    pub fn refresh(&self) -> bool {
        let (was_up, known) = &mut *self.known.lock().unwrap_or_else(PoisonError::into_inner);
        let mut totals = [0; LOSSES.len()];
        // SAFETY: the port is started, and the lock keeps other readers out.
        let (is_up, is_read) = unsafe {
            if sys::rte_eth_dev_is_removed(self.id) != 0 {
                self.events.fetch_or(sys::EVENT_REMOVED, Relaxed);
            }
            (sys::uxdp_dpdk_link(self.id) != 0, sys::uxdp_dpdk_losses(self.id, &mut totals) == 0)
        };
        let can_send = is_up || !self.limits.needs_link;
        self.link.set_limits(self.limits.mtu, if can_send { self.limits.largest_frame } else { 0 });
        for ((reason, now), known) in LOSSES.into_iter().zip(totals).zip(known).filter(|_| is_read) {
            if reason != DropReason::TxFailed || self.limits.has_late_errors {
                self.link.note_lost(reason, known.growth(now));
            }
        }
        match (std::mem::replace(was_up, is_up), is_up) {
            (true, false) => log::warn!("DPDK port {}: the link is down", self.id),
            (false, true) => log::info!("DPDK port {}: the link is up", self.id),
            _ => {}
        }
        can_send
    }

    /// An error once the port can carry no more traffic.
    pub fn check(&self) -> Result<(), PortError> {
        let why = match self.events.load(Relaxed) {
            0 => return Ok(()),
            sys::EVENT_RESET => "the device was reset, as a VF is when its PF restarts; start uxdp again",
            _ => "the device was removed",
        };
        Err(PortError::because(format!("go on with DPDK port {}", self.id), why))
    }
}

impl Drop for Watched {
    fn drop(&mut self) {
        // SAFETY: the port still exists, and this waits for a callback that is running.
        unsafe { sys::uxdp_dpdk_watch(self.id, self.events.as_ptr(), false) };
    }
}

/// The thread, which ends when this is dropped.
pub struct Monitor(Option<(mpsc::Sender<()>, JoinHandle<()>)>);

impl Monitor {
    pub fn start(ports: Vec<Arc<Watched>>) -> Result<Self, PortError> {
        if ports.is_empty() {
            return Ok(Self(None));
        }
        let (stop, stopped) = mpsc::channel();
        let follow = move || {
            let mut pause = EVERY[1];
            while stopped.recv_timeout(pause) == Err(mpsc::RecvTimeoutError::Timeout) {
                pause = EVERY[usize::from(ports.iter().filter(|port| !port.refresh()).count() > 0)];
            }
        };
        let thread = std::thread::Builder::new().name("uxdp-link".into()).spawn(follow);
        Ok(Self(Some((stop, thread.map_err(|error| PortError::system("start a thread", error))?))))
    }
}

impl Drop for Monitor {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.0.take() {
            drop(stop);
            // A panic there has been printed already.
            _ = thread.join();
        }
    }
}
