//! The programs that stand on a hook for those in uxdp, and the maps by which they find sockets.

mod prologue;
mod steering;

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::net::{AddressFamily, SocketFlags, SocketType};
use uxdp_control::state::sorted_entries;
use uxdp_core::kernel::{KernelMap, KernelProgram};
use uxdp_core::{MAX_MAPS, MapSpec, Relocated};
use uxdp_dataplane::Switch;
use uxdp_io::{DropReason, Policy, Route, Steer};
use uxdp_maps::{Errno, MapDef, MapKind, MapStore, flags};

use crate::kernel;
use crate::record::Record;

/// The map by which a steering program is known, even after its instance has died.
pub const SOCKETS: &str = "uxdp_exec_xsks";
const INTERFACES: u32 = 256;
const QUEUES: u32 = 512;
/// The slot of a socket that is bound to nothing, and closes when the instance ends.
const ALIVE: u32 = INTERFACES * QUEUES;
/// The slot of the same socket by which a process holds the table. Whoever can fill it knows that there is none.
const CLAIM: u32 = ALIVE + 1;
/// How long a process that was killed may take to close its sockets.
const CLAIM_TIMEOUT: Duration = Duration::from_secs(3);

/// Fields of `struct xdp_md`, and the interface of a test run.
const INGRESS_IFINDEX: i16 = 12;
const QUEUE_INDEX: i16 = 16;
const LOOPBACK: i32 = 1;

/// The fields of an interface's entry in the table.
mod target {
    /// Its first slot among the sockets, or without sockets the device that its frames go out through.
    pub const FIRST: i16 = 0;
    pub const SOCKETS: i16 = 4;
    /// The number of its first queue's state in the switch.
    pub const FIRST_STATE: i16 = 8;
    /// How many waiting frames nearly fill a ring.
    pub const NEARLY_FULL: i16 = 12;
    pub const SIZE: u32 = 16;
}

/// Why steering programs drop frames: the interface is not connected, the queue has no socket, or no proxy takes their size.
const LOSSES: [DropReason; 3] = [DropReason::Device, DropReason::Unserved, DropReason::TooLarge];

/// Where an interface's frames go.
#[derive(Clone, Copy)]
enum Target<'a> {
    Sockets(&'a [OwnedFd]),
    /// Out through the device with this index, or if it is zero on to a filter.
    Device(u32),
}

/// One serves the steering programs of a whole network namespace, so that replacing a program loses no frame.
pub struct DispatchTable {
    sockets: KernelMap,
    alive: Mutex<Option<OwnedFd>>,
    /// Each interface's [`target`].
    targets: KernelMap,
    /// How many frames were dropped for each of [`LOSSES`], and how many of those are known.
    strays: KernelMap,
    known_strays: [AtomicU64; LOSSES.len()],
    /// The interface in each block of slots.
    blocks: Mutex<BTreeMap<u32, u32>>,
}

/// An interface's place on a dispatch table, until dropped.
pub struct Connection {
    pub dispatch: Arc<DispatchTable>,
    block: u32,
}

fn definitions() -> [MapSpec; 3] {
    let spec =
        |name, kind, value_size, entries| MapSpec::new(name, MapDef::new(kind, 4, value_size, entries));
    [
        spec(SOCKETS, MapKind::XskMap, 4, CLAIM + 1),
        spec("uxdp_exec_slots", MapKind::Hash, target::SIZE, INTERFACES),
        spec("uxdp_exec_lost", MapKind::Array, 8 * LOSSES.len() as u32, 1),
    ]
}

/// Puts a new socket in a free slot of the table, or returns none if the process that holds the table still lives.
fn claim(sockets: &KernelMap) -> io::Result<Option<OwnedFd>> {
    let socket = rustix::net::socket_with(AddressFamily::XDP, SocketType::RAW, SocketFlags::CLOEXEC, None)?;
    // Newer kernels take only a socket that could receive.
    rustix::net::sockopt::set_xdp_rx_ring_size(&socket, 1)?;
    // The first release's tables end at `ALIVE`.
    let slot = CLAIM.min(sockets.def().max_entries - 1);
    match sockets.update(&slot.to_ne_bytes(), &socket.as_raw_fd().to_ne_bytes(), flags::NOEXIST) {
        Err(Errno::EXIST) => Ok(None),
        outcome => Ok(outcome.map(|()| Some(socket))?),
    }
}

/// Like [`claim`], but it gives a process that is ending the time for that.
fn claim_patiently(sockets: &KernelMap) -> io::Result<Option<OwnedFd>> {
    let began = Instant::now();
    loop {
        match claim(sockets)? {
            None if began.elapsed() < CLAIM_TIMEOUT => std::thread::sleep(Duration::from_millis(10)),
            outcome => return Ok(outcome),
        }
    }
}

impl DispatchTable {
    pub fn new() -> io::Result<Self> {
        let [sockets, targets, strays] =
            definitions().map(|spec| KernelMap::create(&spec, None).map_err(io::Error::other));
        Self::of([sockets?, targets?, strays?])
    }

    /// Takes over the table of a process that has ended. Its interfaces count as not connected.
    pub fn reopen(ids: [u32; 3]) -> io::Result<Self> {
        let [sockets, targets, strays] =
            std::array::from_fn(|at| KernelMap::by_id(ids[at], *definitions()[at].def()));
        let table = Self::of([sockets?, targets?, strays?])?;
        sorted_entries(&table.targets, false)?
            .iter()
            .try_for_each(|(ifindex, _)| table.targets.delete(ifindex))?;
        Ok(table)
    }

    fn of([sockets, targets, strays]: [KernelMap; 3]) -> io::Result<Self> {
        let alive = claim_patiently(&sockets)?.ok_or(io::Error::other("another uxdp still serves it"))?;
        sockets.store_fd(&ALIVE.to_ne_bytes(), &alive)?;
        Ok(Self {
            sockets,
            alive: Some(alive).into(),
            targets,
            strays,
            known_strays: Default::default(),
            blocks: Mutex::default(),
        })
    }

    /// Makes it seem to its programs that this process has ended.
    pub fn release(&self) {
        self.alive.lock().take();
    }

    /// Whether a process still holds the table whose sockets are in this map. `waits` gives one that is ending the time for that.
    pub fn is_held(sockets: u32, waits: bool) -> io::Result<bool> {
        let sockets = KernelMap::by_id(sockets, *definitions()[0].def())?;
        Ok(if waits { claim_patiently(&sockets) } else { claim(&sockets) }?.is_none())
    }

    /// Whether that table, with its targets in this map, has an entry for an interface, or without one for any.
    pub fn has_target(targets: u32, ifindex: Option<u32>) -> bool {
        let entries =
            KernelMap::by_id(targets, *definitions()[1].def()).and_then(|map| sorted_entries(&map, false));
        entries
            .into_iter()
            .flatten()
            .any(|(key, _)| ifindex.is_none_or(|ifindex| key == ifindex.to_ne_bytes()))
    }

    fn maps(&self) -> [&KernelMap; 3] {
        [&self.sockets, &self.targets, &self.strays]
    }

    pub fn map_ids(&self) -> [u32; 3] {
        self.maps().map(|map| kernel::id(map).unwrap_or(0))
    }

    /// How many frames steering programs have dropped since this was last asked, by reason.
    pub fn take_strays(&self) -> [(DropReason, u64); LOSSES.len()] {
        let mut totals = [0u64; LOSSES.len()];
        // Zeros count nothing, if this fails.
        _ = self.strays.lookup(&[0; 4], bytemuck::cast_slice_mut(&mut totals), 0);
        std::array::from_fn(|at| {
            (LOSSES[at], totals[at].saturating_sub(self.known_strays[at].fetch_max(totals[at], Relaxed)))
        })
    }

    /// Loads `program`, with these maps, behind a prologue that gives its frames to uxdp while the switch says so.
    pub fn combined(
        &self,
        program: &Relocated,
        maps: &[KernelMap],
        switch: &Switch,
        record: &Record,
        steer: Option<&Steer>,
    ) -> io::Result<KernelProgram> {
        if !Self::can_combine(program) {
            let most = MAX_MAPS - prologue::MAPS;
            return Err(io::Error::other(format!(
                "with the kernel as the fallback, a program can use at most {most} maps"
            )));
        }
        let added = [self.sockets.as_fd(), self.targets.as_fd(), switch.array().as_fd(), record.as_fd()];
        let all: Vec<_> = maps.iter().map(AsFd::as_fd).chain(added).collect();
        let combined = kernel::load(&prologue::combine(program, steer), &all).map_err(io::Error::other)?;
        kernel::bind_map(&combined, &self.strays).map(|()| combined)
    }

    /// Whether a program has few enough maps to stand behind steering code or a prologue.
    pub fn can_combine(program: &Relocated) -> bool {
        program.maps.len() + prologue::MAPS <= MAX_MAPS
    }

    /// Loads `program`, with these maps, behind code that steers its frames to uxdp until its record says otherwise.
    pub fn steering(
        &self,
        program: &Relocated,
        maps: &[KernelMap],
        record: &Record,
        policy: &Policy,
    ) -> io::Result<KernelProgram> {
        if !Self::can_combine(program) {
            return self.steering_alone(program, policy);
        }
        let all: Vec<_> = maps.iter().chain(self.maps()).map(AsFd::as_fd).chain([record.as_fd()]).collect();
        kernel::load(&steering::before(program, policy), &all).map_err(io::Error::other)
    }

    /// Loads a program of the same name and kind that only steers.
    pub fn steering_alone(&self, program: &Relocated, policy: &Policy) -> io::Result<KernelProgram> {
        kernel::load(&steering::alone(program, policy), &self.maps()).map_err(io::Error::other)
    }

    /// Has the steering programs send an interface's frames along a route. For a bond each slave gets a connection.
    /// `states` has the first state of each in the switch, if there is one.
    pub fn connect(
        self: &Arc<Self>,
        ifindex: u32,
        route: &Route,
        states: &[(u32, u32)],
    ) -> io::Result<Vec<Connection>> {
        let rings = route.queues(ifindex);
        let watch = |member| {
            let state = states.iter().find(|(own, _)| *own == member).map_or(0, |(_, state)| *state);
            [state, rings.iter().find(|(own, ..)| *own == member).map_or(0, |(.., ring)| ring / 4 * 3)]
        };
        let targets = match route {
            Route::Sockets(members) => {
                members.iter().map(|(member, sockets)| (*member, Target::Sockets(sockets))).collect()
            }
            Route::Redirect(device) => vec![(ifindex, Target::Device(*device))],
            Route::Pass(members) => members.iter().map(|member| (*member, Target::Device(0))).collect(),
        };
        targets
            .into_iter()
            .map(|(ifindex, target)| self.connect_one(ifindex, target, watch(ifindex)))
            .collect()
    }

    fn connect_one(
        self: &Arc<Self>,
        ifindex: u32,
        target: Target<'_>,
        [state, nearly_full]: [u32; 2],
    ) -> io::Result<Connection> {
        let sockets = if let Target::Sockets(sockets) = target { sockets } else { &[] };
        let mut blocks = self.blocks.lock();
        if blocks.values().any(|known| *known == ifindex) {
            return Err(io::Error::other(
                "its program was loaded in another network namespace, where an interface with the same index has one; load it here",
            ));
        }
        let block =
            (0..INTERFACES).find(|block| !blocks.contains_key(block) && sockets.len() <= QUEUES as usize);
        let block = block.ok_or_else(|| {
            io::Error::other(format!(
                "the limit is {INTERFACES} interfaces in a namespace, of {QUEUES} queues each"
            ))
        })?;
        let store =
            |(slot, socket): (u32, BorrowedFd<'_>)| self.sockets.store_fd(&slot.to_ne_bytes(), socket);
        (block * QUEUES..).zip(sockets.iter().map(AsFd::as_fd)).try_for_each(store)?;
        let first = if let Target::Device(device) = target { device } else { block * QUEUES };
        self.targets.update(
            &ifindex.to_ne_bytes(),
            bytemuck::cast_slice(&[first, sockets.len() as u32, state, nearly_full]),
            0,
        )?;
        blocks.insert(block, ifindex);
        Ok(Connection { dispatch: self.clone(), block })
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        let mut blocks = self.dispatch.blocks.lock();
        blocks
            .remove(&self.block)
            .inspect(|ifindex| _ = self.dispatch.targets.delete(&ifindex.to_ne_bytes()));
    }
}
