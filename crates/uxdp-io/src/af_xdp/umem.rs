//! The memory of AF_XDP sockets, and its sharing among the interfaces that start together.
//!
//! A redirect copies nothing if both ports have the same UMEM. A UMEM cannot grow, so the first socket for each queue
//! number gets room for that queue of all the interfaces that are still to come. Each port owns a fixed number of the
//! buffers, and ports only ever trade one for one. So they share no state, and may be on different workers.

use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, Weak};

use memmap2::{MmapMut, MmapRaw};
use rustix::io::Errno;
use rustix::net::sockopt;
use rustix::net::xdp::{XdpUmemReg, XdpUmemRegFlags};
use uxdp_maps::lock;

use super::socket::{Mode, Socket};
use crate::kernel::{Buffers, CHUNK, Interface, Netlink};

/// The size of `struct xsk_tx_metadata`, which lies just before a frame that asks for an offload.
pub const TX_METADATA: usize = 24;

/// Buffers that are registered with the kernel.
pub struct Umem {
    pub memory: MmapRaw,
    /// Whether every frame that is sent must leave room for [`TX_METADATA`] in its buffer.
    pub has_tx_metadata: bool,
}

/// Has the memory come from this node, while the node has any.
fn prefer_node(memory: &MmapRaw, node: u32) {
    const PREFERRED: libc::c_long = 1;
    let mask: [u64; 16] = std::array::from_fn(|word| u64::from(word == node as usize / 64) << (node % 64));
    // SAFETY: the range is mapped, the mask has the bits that are stated, and no contents change.
    unsafe {
        libc::syscall(libc::SYS_mbind, memory.as_ptr(), memory.len(), PREFERRED, &mask, 1024usize, 0usize)
    };
}

impl Umem {
    /// Registers `count` buffers with a socket.
    pub fn new(
        socket: &OwnedFd,
        count: u32,
        node: Option<u32>,
        wants_tx_metadata: bool,
    ) -> std::io::Result<Self> {
        const HAS_TX_METADATA: XdpUmemRegFlags = XdpUmemRegFlags::from_bits_retain(1 << 2);
        let memory = MmapRaw::from(MmapMut::map_anon(count as usize * CHUNK as usize)?);
        // Small pages work too.
        _ = memory.advise(memmap2::Advice::HugePage);
        if let Some(node) = node {
            prefer_node(&memory, node);
        }
        let (addr, len) = (memory.as_ptr() as u64, memory.len() as u64);
        let register = |flags, tx_metadata_len| {
            let umem =
                XdpUmemReg { addr, len, chunk_size: CHUNK as u32, headroom: 0, flags, tx_metadata_len };
            sockopt::set_xdp_umem_reg(socket, umem)
        };
        // Before Linux 6.11 the flag is invalid.
        let has_tx_metadata = match wants_tx_metadata.then(|| register(HAS_TX_METADATA, TX_METADATA as u32)) {
            None | Some(Err(Errno::INVAL)) => register(XdpUmemRegFlags::empty(), 0).map(|()| false),
            Some(outcome) => outcome.map(|()| true),
        }?;
        Ok(Self { memory, has_tx_metadata })
    }

    /// How many buffers it has.
    pub fn count(&self) -> u32 {
        (self.memory.len() as u64 / CHUNK) as u32
    }
}

/// What sockets must have in common to share: the queue's number, zero-copy, multi-buffer frames and the NUMA node.
type Kind = (u32, bool, bool, Option<u32>);

fn kind(interface: &Interface, queue: u32, mode: Mode) -> Kind {
    (queue, mode.is_zero_copy, mode.parts > 1, interface.numa_node())
}

/// A UMEM that has buffers to spare, and a bound socket through which the kernel finds it.
struct Offer {
    kind: Kind,
    umem: Weak<Umem>,
    socket: Weak<OwnedFd>,
    unused: Range<u32>,
}

#[derive(Default)]
struct Plan {
    /// The interfaces that have no sockets yet, and the buffers for each of their queues.
    expected: Vec<(Interface, Buffers)>,
    offers: Vec<Offer>,
}

/// The UMEMs of some interfaces that start together. By default there are none, and nothing is shared.
#[derive(Clone, Default)]
pub struct Umems(Arc<Mutex<Plan>>);

uxdp_core::opaque_debug!(Umems);

impl Umems {
    /// For the interfaces with these names, and the slaves of those that are bonds. A wrong name fails later.
    pub fn among<'a>(names: impl IntoIterator<Item = &'a str>) -> Self {
        let Ok(netlink) = Netlink::new() else { return Self::default() };
        let members: Vec<_> = names
            .into_iter()
            .flat_map(|name| netlink.find(name))
            .flat_map(|found| netlink.members(found))
            .collect();
        let with_buffers = |member: &Interface| {
            (member.clone(), netlink.driver(member).buffers(member.queues.receive, true))
        };
        let expected = members.iter().filter(|_| members.len() > 1).map(with_buffers).collect();
        Self(Arc::new(Mutex::new(Plan { expected, offers: Vec::new() })))
    }

    /// How many buffers the interfaces after this one need for a queue.
    pub(super) fn needed_after(&self, interface: &Interface, queue: u32) -> u32 {
        let expected = &mut lock(&self.0).expected;
        expected.retain(|(other, _)| other.index != interface.index);
        let is_alike =
            |other: &Interface| queue < other.queues.receive && other.numa_node() == interface.numa_node();
        expected.iter().filter(|(other, _)| is_alike(other)).map(|(_, buffers)| buffers.count()).sum()
    }

    /// Lets later sockets have the buffers that a new, bound socket does not use itself.
    pub(super) fn offer(&self, interface: &Interface, queue: u32, socket: &Socket) {
        let unused = socket.buffers.count()..socket.umem.count();
        lock(&self.0).offers.extend((!unused.is_empty()).then(|| Offer {
            kind: kind(interface, queue, socket.mode),
            umem: Arc::downgrade(&socket.umem),
            socket: Arc::downgrade(&socket.fd),
            unused,
        }));
    }

    /// A bound socket on an earlier one's UMEM, if there is one that suits and the driver takes it.
    pub(super) fn join(
        &self,
        interface: &Interface,
        queue: u32,
        mode: Mode,
        buffers: Buffers,
    ) -> Option<Socket> {
        let (Plan { expected, offers }, kind) = (&mut *lock(&self.0), kind(interface, queue, mode));
        expected.retain(|(other, _)| other.index != interface.index);
        let offer = offers
            .iter_mut()
            .find(|offer| offer.kind == kind && offer.unused.len() >= buffers.count() as usize)?;
        let (umem, owner) = offer.umem.upgrade().zip(offer.socket.upgrade())?;
        let mut socket = Socket::on(umem, offer.unused.start, buffers).ok()?;
        socket.bind(interface.index, queue, mode, Some(&owner)).ok()?;
        offer.unused.start += buffers.count();
        Some(socket)
    }
}
