//! The steering program that a control plane gets for each XDP program, and the maps by which it finds sockets.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;
use rustix::net::{AddressFamily, SocketFlags, SocketType};
use uxdp_core::asm::{Assembler, memory};
use uxdp_core::insn::Condition::{Equal, Greater, GreaterOrEqual, NotEqual};
use uxdp_core::insn::Operand::{Imm, Reg};
use uxdp_core::insn::helper::{GET_BUFF_LEN, LOOKUP, REDIRECT, REDIRECT_MAP};
use uxdp_core::insn::{Alu, Atomic};
use uxdp_core::kernel::KernelMap;
use uxdp_core::kernel::sys::{self, ProgLoad, address};
use uxdp_core::{Action, MapSpec};
use uxdp_io::DropReason;
use uxdp_io::{PROXY_FRAME, Route, disguise_for_proxy};
use uxdp_maps::{MapDef, MapKind, MapStore};

use crate::kernel;

/// The map by which a steering program is known, even after its instance has died.
pub const SOCKETS: &str = "uxdp_exec_xsks";
const INTERFACES: u32 = 256;
const QUEUES: u32 = 512;
/// The slot of a socket that is bound to nothing, and closes when the instance ends.
const ALIVE: u32 = INTERFACES * QUEUES;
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
    _alive: OwnedFd,
    /// Two words for each interface: its first slot in `sockets` and its number of queues, or a
    /// [`Target::Device`] and zero.
    targets: KernelMap,
    /// How many frames were dropped for each of [`LOSSES`], and how many of those are known.
    strays: KernelMap,
    known_strays: [AtomicU64; LOSSES.len()],
    /// The interface in each block of slots.
    blocks: Mutex<BTreeMap<u32, u32>>,
    without_socket: Action,
}

/// An interface's place on a dispatch table, until dropped.
pub struct Connection {
    pub dispatch: Arc<DispatchTable>,
    block: u32,
}

impl DispatchTable {
    pub fn new(fails_closed: bool) -> io::Result<Self> {
        let create = |name, kind, value_size, entries| {
            KernelMap::create(&MapSpec::new(name, MapDef::new(kind, 4, value_size, entries)), None)
                .map_err(io::Error::other)
        };
        let sockets = create(SOCKETS, MapKind::XskMap, 4, ALIVE + 1)?;
        let alive =
            rustix::net::socket_with(AddressFamily::XDP, SocketType::RAW, SocketFlags::CLOEXEC, None)?;
        // Newer kernels take only a socket that could receive.
        rustix::net::sockopt::set_xdp_rx_ring_size(&alive, 1)?;
        sockets.store_fd(&ALIVE.to_ne_bytes(), &alive)?;
        Ok(Self {
            sockets,
            _alive: alive,
            targets: create("uxdp_exec_slots", MapKind::Hash, 8, INTERFACES)?,
            strays: create("uxdp_exec_lost", MapKind::Array, 8 * LOSSES.len() as u32, 1)?,
            known_strays: Default::default(),
            blocks: Mutex::default(),
            without_socket: if fails_closed { Action::Drop } else { Action::Pass },
        })
    }

    fn maps(&self) -> [&KernelMap; 3] {
        [&self.sockets, &self.targets, &self.strays]
    }

    pub fn map_ids(&self) -> impl Iterator<Item = u32> {
        self.maps().into_iter().flat_map(kernel::id)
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

    /// Loads a steering program for the program that `real` loaded. It drops an interface's frames until that is connected.
    pub fn steering(&self, real: &ProgLoad) -> io::Result<OwnedFd> {
        const INGRESS_IFINDEX: i16 = 12;
        const QUEUE_INDEX: i16 = 16;
        const LOOPBACK: i32 = 1;
        let mut code = Assembler::default();
        let [has_sockets, passed, end] = [(); 3].map(|()| code.label());
        let losses @ [unknown, unserved, too_large] = LOSSES.map(|_| code.label());
        code.copy(6, 1).load(0, memory(6, INGRESS_IFINDEX, 4)).store(memory(10, -4, 4), Reg(0));
        code.map(1, 1).address(2, 10, -4).helper(LOOKUP).branch(0, Equal, Imm(0), unknown);
        code.load(7, memory(0, 0, 4)).load(8, memory(0, 4, 4)).branch(8, NotEqual, Imm(0), has_sockets);
        code.branch(7, Equal, Imm(0), passed);
        code.copy(1, 6).helper(GET_BUFF_LEN).branch(0, Greater, Imm(PROXY_FRAME as i32), too_large);
        // The device goes with the instance, whose end only its own socket shows.
        code.map(1, 0).set(2, ALIVE as i32).set(3, self.without_socket as i32).helper(REDIRECT_MAP);
        code.branch(0, NotEqual, Imm(Action::Redirect as i32), end);
        disguise_for_proxy(&mut code);
        code.copy(1, 7).set(2, 0).helper(REDIRECT).exit();
        code.place(passed).set(0, Action::Pass as i32).exit();
        code.place(has_sockets).load(2, memory(6, QUEUE_INDEX, 4)).branch(
            2,
            GreaterOrEqual,
            Reg(8),
            unserved,
        );
        // A socket leaves the map when it closes, however that comes about.
        code.alu(Alu::Add, 2, Reg(7)).map(1, 0).set(3, self.without_socket as i32).helper(REDIRECT_MAP);
        code.place(end).exit();
        for (place, loss) in (0..).zip(losses) {
            let counted = code.label();
            // A dry run of a test run is no frame.
            code.place(loss).load(0, memory(6, INGRESS_IFINDEX, 4)).branch(0, Equal, Imm(LOOPBACK), counted);
            code.map_value(1, 2).set(0, 1).atomic(Atomic::Add, false, memory(1, 8 * place, 8), 0);
            code.place(counted).set(0, Action::Drop as i32).exit();
        }

        let (insns, license) = (code.finish(), format!("{}\0", crate::LICENSE));
        let maps = self.maps().map(|map| map.as_fd().as_raw_fd());
        let mut attr = ProgLoad {
            kind: sys::PROG_TYPE_XDP,
            insn_count: insns.len() as u32,
            insns: address(&*insns),
            license: address(license.as_bytes()),
            flags: real.flags & sys::HAS_FRAGS,
            name: real.name,
            attach_type: real.attach_type,
            fd_array: address(&maps),
            ..ProgLoad::default()
        };
        // SAFETY: every address and count in the attribute describes a live slice.
        unsafe { sys::bpf_open(sys::PROG_LOAD, &mut attr) }
    }

    /// Has the steering programs send an interface's frames along a route. For a bond each slave gets a connection.
    pub fn connect(self: &Arc<Self>, ifindex: u32, route: &Route) -> io::Result<Vec<Connection>> {
        let targets = match route {
            Route::Sockets(members) => {
                members.iter().map(|(member, sockets)| (*member, Target::Sockets(sockets))).collect()
            }
            Route::Redirect(device) => vec![(ifindex, Target::Device(*device))],
            Route::Pass(members) => members.iter().map(|member| (*member, Target::Device(0))).collect(),
        };
        targets.into_iter().map(|(ifindex, target)| self.connect_one(ifindex, target)).collect()
    }

    fn connect_one(self: &Arc<Self>, ifindex: u32, target: Target<'_>) -> io::Result<Connection> {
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
            bytemuck::cast_slice(&[first, sockets.len() as u32]),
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
