//! A mirror of a network namespace's links, routes, rules and neighbours, for `bpf_fib_lookup`.
//!
//! A thread reads netlink's `messages` and applies them to the `mirror`, one by one. Routes and
//! neighbours lie in maps, which change in place. All else is in a `view`, which is replaced whole.
//! So a `lookup` takes no lock and makes no system call, and the usual one is answered from a runner's `cache`.

mod cache;
mod lookup;
mod messages;
mod mirror;
mod routes;
mod sending;
mod table;
mod view;

pub use cache::RouteCache;
pub(crate) use lookup::Query;
pub use sending::{NextHop, Routes};

use std::io;
use std::sync::atomic::{AtomicU64, Ordering::*};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use arc_swap::ArcSwap;
use uxdp_core::netlink::Notifications;
use uxdp_maps::{Collector, lock};

use mirror::Mirror;
use view::View;

const RTNLGRP_NEXTHOP: u32 = 32;
const GROUPS: [u32; 11] = [
    libc::RTNLGRP_LINK,
    libc::RTNLGRP_NEIGH,
    libc::RTNLGRP_IPV4_IFADDR,
    libc::RTNLGRP_IPV4_ROUTE,
    libc::RTNLGRP_IPV4_RULE,
    libc::RTNLGRP_IPV4_NETCONF,
    libc::RTNLGRP_IPV6_IFADDR,
    libc::RTNLGRP_IPV6_ROUTE,
    libc::RTNLGRP_IPV6_RULE,
    libc::RTNLGRP_IPV6_NETCONF,
    RTNLGRP_NEXTHOP,
];
/// Room for about 100,000 notifications, which the kernel takes only while they wait.
const BACKLOG: usize = 64 << 20;
/// How often an idle thread frees what is no longer in use, and sees whether it is still needed.
const IDLE: Duration = Duration::from_millis(200);

/// What runners read. The mirror's thread writes nothing else on its cache lines.
#[repr(align(128))]
pub(crate) struct Published {
    view: ArcSwap<View>,
    /// It rises, from 1, whenever anything changes but which routes a prefix has.
    generation: AtomicU64,
    /// It rises after any change at all.
    revision: AtomicU64,
    /// Views that runners may still have. They are freed here, not by the runner that lets go last.
    retired: Mutex<Vec<Arc<View>>>,
}

impl Published {
    fn publish(&self, view: &View) {
        lock(&self.retired).push(self.view.swap(Arc::new(view.clone())));
        self.generation.fetch_add(1, SeqCst);
        self.revision.fetch_add(1, SeqCst);
    }
}

pub(crate) struct Network {
    published: Published,
    /// It owns the routes that the views' tables point to.
    mirror: Mutex<Mirror>,
}

impl Network {
    /// Mirrors the calling thread's namespace until dropped.
    pub fn follow() -> io::Result<Arc<Self>> {
        let (events, requests) = (Notifications::subscribe(&GROUPS)?, Notifications::subscribe(&[])?);
        events.set_backlog(BACKLOG)?;
        let mirror = Mirror::read(&requests)?;
        let (view, generation) = (ArcSwap::from_pointee(mirror.view().clone()), AtomicU64::new(1));
        let published =
            Published { view, generation, revision: AtomicU64::new(1), retired: Mutex::default() };
        let (network, collector) = (Arc::new(Self { published, mirror: mirror.into() }), Collector::local()?);
        let weak = Arc::downgrade(&network);
        std::thread::Builder::new()
            .name("uxdp-netlink".into())
            .spawn(move || keep_up(&events, &requests, &weak, collector))?;
        Ok(network)
    }
}

fn keep_up(events: &Notifications, requests: &Notifications, network: &Weak<Network>, collector: &Collector) {
    let (mut is_in_step, mut has_chores) = (true, false);
    loop {
        events.wait_until_ready(if has_chores { Duration::ZERO } else { IDLE });
        let Some(network) = network.upgrade() else { return };
        let (published, mirror) = (&network.published, &mut *lock(&network.mirror));
        if !is_in_step {
            // What waits is older than the dump will be, and has gaps.
            while events.take(|_| Ok(())).is_ok_and(|count| count > 0) {}
            match Mirror::read(requests) {
                Ok(new) => {
                    published.publish(new.view());
                    collector.defer_drop(std::mem::replace(mirror, new));
                }
                Err(error) => {
                    log::warn!("cannot read the routes, and will try again: {error}");
                    std::thread::sleep(IDLE);
                    continue;
                }
            }
        }
        let round = events
            .take(|message| mirror.follow(&message, published))
            .inspect(|count| _ = published.revision.fetch_add(*count as u64, SeqCst))
            .and_then(|_| mirror.finish_round(requests, published, collector));
        if let Err(error) = &round {
            log::warn!("reading all routes again, after losing track of their changes: {error}");
        }
        (is_in_step, has_chores) = (round.is_ok(), round.unwrap_or(true));
        // A runner that has let go of a view may still prefetch from its tries until its burst ends.
        let unused: Vec<_> =
            lock(&published.retired).extract_if(.., |view| Arc::strong_count(view) == 1).collect();
        if !unused.is_empty() {
            collector.defer_drop(unused);
        }
        collector.collect();
    }
}
