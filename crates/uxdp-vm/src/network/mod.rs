//! A mirror of a network namespace's links, routes, rules and neighbours, for `bpf_fib_lookup`.
//!
//! A thread follows netlink and publishes whole views, so a lookup takes no lock and makes no
//! system call. The kernel drops some routes without a word, so a change is answered with a new
//! dump rather than applied.

mod dump;
mod lookup;
mod sending;
mod view;

pub use sending::{NextHop, Routes};
pub(crate) use view::View;

use std::io;
use std::sync::atomic::{AtomicU64, Ordering::*};
use std::sync::{Arc, Mutex, PoisonError, Weak};

use uxdp_core::netlink::{Notifications, Socket};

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

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Change {
    Nothing,
    Neighbours,
    Anything,
}

struct Published {
    view: Mutex<Arc<View>>,
    generation: AtomicU64,
}

pub(crate) struct Network(Arc<Published>);

/// A runner's copy of the newest view, with its generation.
pub(crate) type Cached = Option<(u64, Arc<View>)>;

impl Network {
    /// Mirrors the calling thread's namespace until dropped.
    pub fn follow() -> io::Result<Self> {
        let (events, requests) = (Notifications::subscribe(&GROUPS)?, Socket::new()?);
        let published = Arc::new(Published {
            view: Mutex::new(Arc::new(View::read(&requests)?)),
            generation: AtomicU64::new(0),
        });
        let weak = Arc::downgrade(&published);
        std::thread::Builder::new()
            .name("uxdp-netlink".into())
            .spawn(move || keep_up(&events, &requests, &weak))?;
        Ok(Self(published))
    }

    pub fn view<'a>(&self, cached: &'a mut Cached) -> &'a View {
        let generation = self.0.generation.load(Acquire);
        cached.take_if(|(seen, _)| *seen != generation);
        &cached
            .get_or_insert_with(|| {
                (generation, self.0.view.lock().unwrap_or_else(PoisonError::into_inner).clone())
            })
            .1
    }
}

fn keep_up(events: &Notifications, requests: &Socket, published: &Weak<Published>) {
    // Old views are freed here, not by the worker that happens to let go of them last.
    let (mut retired, mut pending) = (Vec::<Arc<View>>::new(), Change::Nothing);
    loop {
        events.wait(|kind, _| {
            let is_neighbour = matches!(kind, libc::RTM_NEWNEIGH | libc::RTM_DELNEIGH);
            pending = pending.max(if is_neighbour { Change::Neighbours } else { Change::Anything });
        });
        let Some(published) = published.upgrade() else { return };
        let current = || published.view.lock().unwrap_or_else(PoisonError::into_inner);
        retired.retain(|view| Arc::strong_count(view) > 1);
        let old = current().clone();
        let next = match pending {
            Change::Nothing => continue,
            Change::Neighbours => old.with_new_neighbours(requests),
            Change::Anything => View::read(requests),
        };
        match next {
            Ok(view) => {
                *current() = Arc::new(view);
                published.generation.fetch_add(1, Release);
                retired.push(old);
                pending = Change::Nothing;
            }
            Err(error) => log::warn!("cannot read the routes, and will try again: {error}"),
        }
    }
}
