//! The stand-in that a control plane gets for each XDP program, and the maps by which it finds sockets.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;
use uxdp_core::asm::{Assembler, memory};
use uxdp_core::insn::Condition::{Equal, NotEqual};
use uxdp_core::insn::Operand::{Imm, Reg};
use uxdp_core::insn::helper::{LOOKUP, REDIRECT_MAP};
use uxdp_core::insn::{Alu, Atomic};
use uxdp_core::kernel::KernelMap;
use uxdp_core::kernel::sys::{self, ProgLoad, address};
use uxdp_core::{Action, MapSpec};
use uxdp_maps::{MapDef, MapKind};

use crate::kernel;

/// The map by which a stand-in is known, even after its instance has died.
pub const SOCKETS: &str = "uxdp_exec_xsks";
const INTERFACES: u32 = 256;
const QUEUES: u32 = 512;
/// In place of an interface's first slot: its frames are to go on to a filter.
const DIVERTED: i32 = -1;

/// One serves the stand-ins of a whole network namespace, so that replacing a program loses no frame.
pub struct Switchboard {
    sockets: KernelMap,
    /// Each interface's first slot in `sockets`.
    first_slots: KernelMap,
    /// How many frames were dropped for an interface that is not connected, and how many of those are known.
    strays: KernelMap,
    known_strays: AtomicU64,
    /// The interface in each block of slots.
    blocks: Mutex<BTreeMap<u32, u32>>,
    without_socket: Action,
}

/// An interface's place on a switchboard, until dropped.
pub struct Connection {
    pub switchboard: Arc<Switchboard>,
    block: u32,
}

impl Switchboard {
    pub fn new(fails_closed: bool) -> io::Result<Self> {
        let create = |name, kind, value_size, entries| {
            KernelMap::create(&MapSpec::new(name, MapDef::new(kind, 4, value_size, entries)), None)
                .map_err(io::Error::other)
        };
        Ok(Self {
            sockets: create(SOCKETS, MapKind::XskMap, 4, INTERFACES * QUEUES)?,
            first_slots: create("uxdp_exec_slots", MapKind::Hash, 4, INTERFACES)?,
            strays: create("uxdp_exec_lost", MapKind::Array, 8, 1)?,
            known_strays: 0.into(),
            blocks: Mutex::default(),
            without_socket: if fails_closed { Action::Drop } else { Action::Pass },
        })
    }

    fn maps(&self) -> [&KernelMap; 3] {
        [&self.sockets, &self.first_slots, &self.strays]
    }

    pub fn map_ids(&self) -> impl Iterator<Item = u32> {
        self.maps().into_iter().flat_map(kernel::id)
    }

    /// How many frames stand-ins have dropped since this was last asked.
    pub fn take_strays(&self) -> u64 {
        let mut count = [0; 8];
        let total = self.strays.lookup(&[0; 4], &mut count, 0).map_or(0, |()| u64::from_ne_bytes(count));
        total.saturating_sub(self.known_strays.fetch_max(total, Relaxed))
    }

    /// Loads a stand-in for the program that `real` loaded. It drops an interface's frames until that is connected.
    pub fn stand_in(&self, real: &ProgLoad) -> io::Result<OwnedFd> {
        const INGRESS_IFINDEX: i16 = 12;
        const QUEUE_INDEX: i16 = 16;
        const LOOPBACK: i32 = 1;
        let mut code = Assembler::default();
        let [unknown, has_sockets, counted] = [(); 3].map(|()| code.label());
        code.copy(6, 1).load(0, memory(6, INGRESS_IFINDEX, 4)).store(memory(10, -4, 4), Reg(0));
        code.map(1, 1).address(2, 10, -4).helper(LOOKUP).branch(0, Equal, Imm(0), unknown);
        code.load(2, memory(0, 0, 4)).branch_sized(2, NotEqual, false, Imm(DIVERTED), has_sockets);
        code.set(0, Action::Pass as i32).exit().place(has_sockets);
        code.load(0, memory(6, QUEUE_INDEX, 4)).alu(Alu::Add, 2, Reg(0));
        // A socket leaves the map when it closes, however that comes about.
        code.map(1, 0).set(3, self.without_socket as i32).helper(REDIRECT_MAP).exit();
        // A rehearsal of a test run is no frame.
        code.place(unknown).load(0, memory(6, INGRESS_IFINDEX, 4)).branch(0, Equal, Imm(LOOPBACK), counted);
        code.map_value(1, 2).set(0, 1).atomic(Atomic::Add, false, memory(1, 0, 8), 0);
        code.place(counted).set(0, Action::Drop as i32).exit();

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

    /// Has the stand-ins send each queue's frames to its socket. Without sockets they pass them.
    pub fn connect(self: &Arc<Self>, ifindex: u32, sockets: &[OwnedFd]) -> io::Result<Connection> {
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
        let first = if sockets.is_empty() { DIVERTED as u32 } else { block * QUEUES };
        self.first_slots.update(&ifindex.to_ne_bytes(), &first.to_ne_bytes(), 0)?;
        blocks.insert(block, ifindex);
        Ok(Connection { switchboard: self.clone(), block })
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        let mut blocks = self.switchboard.blocks.lock();
        blocks
            .remove(&self.block)
            .inspect(|ifindex| _ = self.switchboard.first_slots.delete(&ifindex.to_ne_bytes()));
    }
}
