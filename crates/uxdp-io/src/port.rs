use std::os::fd::BorrowedFd;
use std::sync::Arc;

use uxdp_core::kernel::{KernelMap, KernelProgram};
use uxdp_core::{Burst, HintReader, Packet, Tally};

use crate::{Bond, Counters, DropReason, Link, OnExit, Policy, Polling, PortError};

/// One queue of frames, served by one worker: it lends a burst, then acts on the verdicts.
///
/// Only the first two methods are required. A port of your own can keep its frames in a
/// [`BurstBuffer`](uxdp_core::BurstBuffer).
pub trait Port: Send {
    /// The next frames, which may be none yet. `None` means that there will be no more.
    fn receive(&mut self, counters: &Counters) -> Result<Option<&mut Burst>, PortError>;

    /// Carries out the action of each frame that [`Self::receive`] last lent, and counts each that is not dropped
    /// as sent, passed or lost. `tally` says how many have each action.
    ///
    /// If the port has an [`origin`](Self::origin), the worker has already carried out the
    /// redirects, and those frames are marked to be dropped or sent back.
    fn complete(&mut self, tally: Tally, counters: &Counters) -> Result<(), PortError>;

    /// The interface and queue: what programs see as `ingress_ifindex` and `rx_queue_index`, and
    /// how redirects find the port. Without one they see 1 and 0, as on a capture.
    fn origin(&self) -> Option<(u32, u32)> {
        None
    }

    /// Whether it may lend multi-buffer frames.
    fn has_fragments(&self) -> bool {
        false
    }

    /// The NUMA node of its hardware.
    fn numa_node(&self) -> Option<u32> {
        None
    }

    /// Queues a copy of a frame that was redirected here, and counts it as sent or lost.
    fn send(&mut self, _packet: &Packet<'_>, counters: &Counters) {
        counters.add_drops(DropReason::NoTarget, 1);
    }

    /// How many more frames [`Self::send`] can take now. A socket sends no more than that.
    fn room(&self) -> usize {
        usize::MAX
    }

    /// Transmits what [`Self::send`] has queued.
    fn flush(&mut self, _counters: &Counters) -> Result<(), PortError> {
        Ok(())
    }

    /// Gives the host a frame of this interface that another worker passed, and counts it as passed or lost.
    fn pass(&mut self, _packet: &Packet<'_>, counters: &Counters) {
        counters.add_drops(DropReason::NoHost, 1);
    }

    /// What becomes readable when frames come. Without one, an idle worker takes short naps.
    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    /// Called about ten times a second, and last of all: to count what the device lost.
    #[doc(alias = "housekeeping")]
    fn tend(&mut self, _counters: &Counters) -> Result<(), PortError> {
        Ok(())
    }

    /// Called when the workers are told to stop, to turn new frames away. Returns how many may
    /// still be waiting, which the worker then serves.
    fn close_intake(&mut self) -> usize {
        0
    }

    /// Says that the workers are ending because of an error, and not on request.
    #[doc(hidden)]
    fn fail(&mut self) {}

    /// Says what is to become of its interface after the stop that follows.
    #[doc(hidden)]
    fn leave(&mut self, _: OnExit) {}

    /// What the worker needs of a live port. Unsafe code relies on it, so only this crate can make one.
    #[doc(hidden)]
    fn wiring(&self) -> Option<Wiring> {
        None
    }

    /// Called once before it is dropped, to count the frames that are still on their way in or out.
    #[doc(hidden)]
    fn finish(&mut self, _counters: &Counters) {}

    /// Like [`Self::send`], for a plain UDP datagram whose checksum field has only the sum of the pseudo-header.
    #[doc(hidden)]
    fn send_datagram(&mut self, packet: &mut Packet<'_>, counters: &Counters) {
        uxdp_core::checksum::finish_udp(packet.data_mut());
        self.send(packet, counters);
    }

    /// Like [`Self::send`], but may take the buffer from its lender instead of copying it.
    ///
    /// # Safety
    /// `is_mbuf` must be what the lender's [`Wiring`] says. The packet must go back to the lender as dropped, and be used for nothing else.
    #[doc(hidden)]
    unsafe fn adopt(&mut self, packet: &mut Packet<'_>, _is_mbuf: bool, counters: &Counters) {
        self.send(packet, counters);
    }
}

/// Ports of any kinds.
pub type PortList = Vec<Box<dyn Port>>;

/// What a [`Device`] is opened for.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Needs {
    /// How many workers there are to serve its ports.
    pub workers: usize,
    /// Whether the program takes multi-buffer frames.
    pub fragments: bool,
    /// How the workers wait for frames.
    pub polling: Polling,
    /// False if the program never passes a frame to the host.
    pub may_pass: bool,
    /// Whether the program asks for receive hints.
    pub(crate) hints: bool,
    /// Whether an application sends frames of its own.
    pub(crate) has_application: bool,
}

impl Needs {
    #[doc(hidden)]
    pub fn new(workers: usize, fragments: bool, polling: Polling, may_pass: bool) -> Self {
        Self { workers, fragments, polling, may_pass, hints: false, has_application: false }
    }

    #[doc(hidden)]
    pub fn with_hints(self, hints: bool) -> Self {
        Self { hints, ..self }
    }

    #[doc(hidden)]
    pub fn with_application(self, has_application: bool) -> Self {
        Self { has_application, ..self }
    }
}

/// Something that has ports: an interface with its queues, or a single port.
pub trait Device {
    /// Opens every port. They are shared out among the workers.
    fn open(self: Box<Self>, needs: Needs) -> Result<Vec<Box<dyn Port>>, PortError>;

    /// Like [`Self::open`], behind a program that stays in the kernel and redirects to `sockets`.
    #[doc(hidden)]
    fn open_behind(
        self: Box<Self>,
        _: Needs,
        _: &KernelProgram,
        _sockets: &KernelMap,
    ) -> Result<PortList, PortError> {
        Err(PortError::because(
            "feed a program that stays in the kernel",
            "only an `AfXdp` can; use another engine",
        ))
    }

    /// The kernel interface that it is, and how that is to be taken over, if the kernel can be its fallback.
    #[doc(hidden)]
    fn kernel_interface(&self) -> Option<(String, Policy)> {
        None
    }

    /// Has its AF_XDP sockets share their buffers with those of the devices that start with it. They all get the same `Umems`,
    /// a type of that driver's which this trait need not know.
    #[doc(hidden)]
    fn share_buffers(&mut self, _: &dyn std::any::Any) {}

    /// How many workers it can keep busy, which decides their number unless CPUs are named.
    fn queues(&self) -> usize {
        1
    }

    /// The NUMA nodes of its hardware, as far as they are known before it is opened.
    fn numa_nodes(&self) -> Vec<u32> {
        Vec::new()
    }
}

impl<P: Port + 'static> Device for P {
    fn open(self: Box<Self>, _: Needs) -> Result<Vec<Box<dyn Port>>, PortError> {
        Ok(vec![self])
    }
}

/// What a worker must know of a live port, to send its frames as the kernel would.
#[derive(Clone)]
pub struct Wiring {
    /// The port's link.
    pub link: Arc<Link>,
    /// The bond that the program is attached to, if the port's interface is one of its slaves.
    pub bond: Option<Bond>,
    /// False for a receive queue that has no transmit queue of its own number.
    pub can_send: bool,
    /// Whether a redirected frame gets its [stripped VLAN tag](crate::vlan) back, as behind generic XDP.
    pub keeps_tags: bool,
    /// Whether the frames that it lends are DPDK's, which another DPDK port can take without a copy.
    pub lends_mbufs: bool,
    /// If the program asks for receive hints, and the port has any.
    pub read_hints: Option<HintReader>,
    /// Opens the queues that its interface has gained. One port of each interface has it.
    pub(crate) open_new_queues: Option<Arc<dyn Fn() -> PortList + Send + Sync>>,
}

impl Wiring {
    pub(crate) fn new(link: Arc<Link>) -> Self {
        Self {
            link,
            bond: None,
            can_send: true,
            keeps_tags: false,
            lends_mbufs: false,
            read_hints: None,
            open_new_queues: None,
        }
    }

    /// Ports for the queues that its interface has gained since the last call. The calling thread
    /// must be in the interface's network namespace.
    pub fn new_queues(&self) -> PortList {
        self.open_new_queues.as_ref().map_or_else(PortList::new, |open| open())
    }
}
