//! Follows interfaces on a thread of its own, because asking a driver can take long.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::{Duration, Instant};

use uxdp_core::netlink::Notifications;

use super::overruns::Statistic;
use super::steering::{LOSSES, Steering};
use super::{Interface, Netlink};
use crate::bond::{Bond, Slaves, Spread};
use crate::link::{FRAMING, Link, Total};
use crate::{DropReason, PortError};

/// How long a worker that has lost its CPU may go on sending after it was told that the link is down.
const LAST_BURST: Duration = Duration::from_millis(500);

/// What a monitor is to follow.
pub struct Subject {
    /// The interface that was taken over.
    pub interface: Interface,
    /// The interfaces that have ports, as they were when those opened.
    pub members: Vec<(Interface, Arc<Link>)>,
    pub bond: Option<Bond>,
    pub steering: Option<Arc<Steering>>,
    /// A proxy device that drops frames when its reader falls behind.
    pub proxy: Option<u32>,
    /// Whether the ports are AF_XDP sockets, which serve the queues and the MTU that they found.
    pub has_sockets: bool,
    /// DPDK's ports cannot tell that a frame found no carrier, and cannot take on new queues.
    pub is_dpdk: bool,
}

/// What was last seen.
struct Known {
    members: Vec<Interface>,
    /// For each member whose driver counts overruns in a place of its own.
    overruns: Vec<Option<(Statistic, Total)>>,
    slaves: Vec<u32>,
    steering: [Total; LOSSES.len()],
    proxy: Total,
    /// When a link last lost its carrier.
    went_down: Option<Instant>,
}

pub struct Monitor {
    subject: Subject,
    netlink: Netlink,
    known: Mutex<Known>,
    is_gone: AtomicBool,
}

impl Monitor {
    /// Follows the interfaces until the result is dropped.
    pub fn start(subject: Subject) -> Result<Arc<Self>, PortError> {
        let action = format!("watch {}", subject.interface);
        let failed = |error| PortError::system(&action, error);
        let events = Notifications::subscribe(&[libc::RTNLGRP_LINK]).map_err(failed)?;
        let members: Vec<_> = subject.members.iter().map(|(interface, _)| interface.clone()).collect();
        let slaves = members.iter().map(|member| member.index).collect();
        let netlink = Netlink::new()?;
        let so_far = |member| {
            netlink.overruns(member).and_then(|own| Some((own, Total(netlink.read_statistic(member, own)?))))
        };
        let overruns = members.iter().map(so_far).collect();
        let known = Known {
            members,
            overruns,
            slaves,
            steering: Default::default(),
            proxy: Total::default(),
            went_down: None,
        };
        let monitor = Arc::new(Self { subject, netlink, known: known.into(), is_gone: false.into() });
        monitor.refresh();
        let (weak, thread) = (Arc::downgrade(&monitor), std::thread::Builder::new().name("uxdp-link".into()));
        thread.spawn(move || follow(&events, &weak)).map_err(failed)?;
        Ok(monitor)
    }

    /// An error once the interface is gone.
    pub fn check(&self) -> Result<(), PortError> {
        if self.is_gone.load(Relaxed) {
            return Err(PortError::because(
                format!("go on with {}", self.subject.interface),
                "the interface was removed",
            ));
        }
        Ok(())
    }

    /// A member as it was last seen.
    pub fn member(&self, member: usize) -> Interface {
        uxdp_maps::lock(&self.known).members[member].clone()
    }

    /// Reads everything again. Losses are noted on the members' links.
    pub fn refresh(&self) {
        let (subject, known) =
            (&self.subject, &mut *self.known.lock().unwrap_or_else(PoisonError::into_inner));
        for (((first, link), last), overruns) in
            subject.members.iter().zip(&mut known.members).zip(&mut known.overruns)
        {
            match self.netlink.interface(first.index) {
                Ok(now) => {
                    self.update_link(link, last, &now, &mut known.went_down);
                    self.warn_of_growth(first, last, &now);
                    if let Some((statistic, total)) = overruns
                        && let Some(count) = self.netlink.read_statistic(&now, *statistic)
                    {
                        link.note_lost(DropReason::RxRingFull, total.growth(count));
                    }
                    *last = now;
                }
                Err(PortError::NoInterface(_)) => {
                    link.set_limits(0, 0);
                    self.is_gone.fetch_or(subject.bond.is_none(), Relaxed);
                }
                Err(_) => {}
            }
        }
        if let Some(bond) = &subject.bond {
            self.update_bond(bond, &mut known.slaves);
        }
        let Some((_, link)) = subject.members.first() else { return };
        if let Some(Ok(totals)) = subject.steering.as_ref().map(|steering| steering.lost()) {
            for ((reason, now), known) in LOSSES.into_iter().zip(totals).zip(&mut known.steering) {
                link.note_lost(reason, known.growth(now));
            }
        }
        if let Some(Ok(proxy)) = subject.proxy.map(|index| self.netlink.interface(index)) {
            link.note_lost(DropReason::RxRingFull, known.proxy.growth(proxy.tx_dropped));
        }
    }

    fn update_link(&self, link: &Link, last: &Interface, now: &Interface, went_down: &mut Option<Instant>) {
        // A veth's other end drops what is over its own MTU. A NIC sends whatever fits its buffers.
        let largest = self.netlink.peer(now).map_or(u32::MAX, |peer| peer.mtu + FRAMING);
        let can_send = if self.subject.is_dpdk { now.has_carrier() } else { now.is_up() };
        let could_send = link.wire_limit() > 0;
        link.set_limits(now.mtu, if can_send { largest } else { 0 });
        // A veth's peer splits its segments only because a program is attached, so up to Linux 6.7 that turned GRO on.
        // A socket cannot tell merged segments from single ones, but a bridge or a router treats them differently.
        let ends_here = now.is_kind("veth") && now.master.is_none() && !now.forwards;
        link.has_gro.store(ends_here || self.netlink.has_gro(now), Relaxed);
        if could_send && !can_send {
            *went_down = Some(Instant::now());
        }
        if self.subject.is_dpdk && !can_send && went_down.is_some_and(|time| time.elapsed() < LAST_BURST) {
            // The ports have counted as sent what the kernel dropped before they knew.
            link.note_lost(DropReason::TxFailed, now.tx_dropped.saturating_sub(last.tx_dropped));
        }
        // In zero-copy mode it is the NIC that drops when uxdp falls behind, and no socket hears of it.
        link.note_lost(DropReason::RxRingFull, now.missed.saturating_sub(last.missed));
        match (last.has_carrier(), now.has_carrier()) {
            (true, false) => log::warn!("{now}: the link is down"),
            (false, true) => log::info!("{now}: the link is up"),
            _ => {}
        }
    }

    fn warn_of_growth(&self, first: &Interface, last: &Interface, now: &Interface) {
        let [served, queues] = [first, now].map(|interface| interface.queues.receive);
        if self.subject.has_sockets
            && self.subject.is_dpdk
            && self.subject.steering.is_some()
            && queues > last.queues.receive.max(served)
        {
            log::warn!(
                "{now} now has {queues} queues; frames on all but the first {served} are dropped until uxdp is restarted"
            );
        }
        if self.subject.has_sockets && now.is_jumbo() && !last.is_jumbo() && !first.is_jumbo() {
            log::warn!("{now} now has an MTU of {}; restart uxdp to receive jumbo frames", now.mtu);
        }
    }

    fn update_bond(&self, bond: &Bond, seen: &mut Vec<u32>) {
        let interface = match self.netlink.interface(bond.index) {
            Ok(interface) => interface,
            Err(error) => return self.is_gone.store(matches!(error, PortError::NoInterface(_)), Relaxed),
        };
        let Some(settings) = interface.bond else { return };
        // The hash policy can change while the bond is up. Any hash keeps a flow on one slave.
        let (slaves, spread) =
            (self.netlink.slaves(&interface), settings.spread().unwrap_or(Spread::Layer34));
        for new in
            slaves.iter().filter(|slave| self.subject.steering.is_some() && !seen.contains(&slave.index))
        {
            log::warn!("{interface} now has the slave {new}; its frames are dropped until uxdp is restarted");
        }
        *seen = slaves.iter().map(|slave| slave.index).collect();
        let can_send = |slave: &&Interface| match spread {
            Spread::ActiveBackup => settings.active_slave == Some(slave.index),
            _ => {
                slave.slave.is_some_and(|state| state.is_active && state.aggregator == settings.aggregator)
                    && slave.has_carrier()
            }
        };
        bond.update(Slaves {
            spread,
            usable: slaves.iter().filter(can_send).map(|slave| slave.index).collect(),
        });
    }
}

/// No notification tells of new queues or of losses, so the wait for one is short.
fn follow(events: &Notifications, monitor: &Weak<Monitor>) {
    loop {
        events.wait();
        let Some(monitor) = monitor.upgrade() else { return };
        monitor.refresh();
    }
}
