//! Follows an interface on a thread of its own, so that workers need only read a word.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use uxdp_core::netlink::{Socket, number};

use super::interface::{FRAMING, Interface, Netlink};
use crate::PortError;

const UP: u32 = libc::IFF_UP as u32;
const WORKING: u32 = UP | libc::IFF_LOWER_UP as u32;

pub struct Watch {
    /// The largest frame that it sends, or zero while it is down.
    pub largest: AtomicU32,
    pub is_gone: AtomicBool,
}

fn largest(interface: &Interface) -> u32 {
    if interface.flags & UP == 0 { 0 } else { interface.mtu + FRAMING }
}

impl Watch {
    /// Logs what becomes of the interface, until this is dropped.
    pub fn start(interface: &Interface) -> Result<Arc<Self>, PortError> {
        let failed = |error| PortError::system(format!("watch {interface}"), error);
        let (events, netlink) = (Socket::subscribed(&[libc::RTNLGRP_LINK]).map_err(failed)?, Netlink::new()?);
        let watch = Arc::new(Self { largest: largest(interface).into(), is_gone: false.into() });
        let (weak, first) = (Arc::downgrade(&watch), interface.clone());
        let thread = std::thread::Builder::new().name("uxdp-link".into());
        thread.spawn(move || follow(&events, &netlink, &first, &weak)).map_err(failed)?;
        Ok(watch)
    }
}

fn follow(events: &Socket, netlink: &Netlink, first: &Interface, watch: &Weak<Watch>) {
    let (mut last, mut was_working) = (first.clone(), true);
    let mut note =
        |flags: u32| match (std::mem::replace(&mut was_working, flags & WORKING == WORKING), was_working) {
            (true, false) => log::warn!("{first}: the link is down"),
            (false, true) => log::info!("{first}: the link is up"),
            _ => {}
        };
    while let Some(watch) = watch.upgrade() {
        // No notification tells of a new number of queues.
        match netlink.interface(first.index) {
            Ok(now) => {
                watch.largest.store(largest(&now), Relaxed);
                note(now.flags);
                if now.queues > last.queues.max(first.queues) {
                    log::warn!(
                        "{first} now has {} queues, and uxdp serves only the first {}; restart it to serve all",
                        now.queues,
                        first.queues
                    );
                }
                if now.is_jumbo() && !last.is_jumbo() && !first.is_jumbo() {
                    log::warn!("{first} now has an MTU of {}; restart uxdp to receive jumbo frames", now.mtu);
                }
                last = now;
            }
            Err(PortError::NoInterface(_)) => return watch.is_gone.store(true, Relaxed),
            Err(_) => {}
        }
        drop(watch);
        events.wait(|kind, header| {
            if kind == libc::RTM_NEWLINK && number(&header[4..]) == first.index {
                note(number(&header[8..]));
            }
        });
    }
}
