//! Runs a program on one thread.

use std::time::Duration;

use uxdp_core::Redirect;
use uxdp_maps::{MapKind, flags};

use crate::{Action, Burst, BurstBuffer, Error, Fault, Misfit, Program, Result, Tally};

/// Where a program has redirected a packet.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Target {
    /// The interface with this index, by `bpf_redirect` or through a `DEVMAP`.
    Interface(u32),
    /// This CPU, through a `CPUMAP`.
    Cpu(u32),
    /// The socket with this key in an `XSKMAP`.
    Socket(u32),
    /// The interfaces of a `DEVMAP` that a broadcast reaches.
    Broadcast(Vec<u32>),
}

/// A program with the state that one thread needs to run it.
pub struct Runner {
    program: Program,
    inner: uxdp_vm::Runner,
    /// For single packets.
    buffer: Option<BurstBuffer>,
    target: Option<Target>,
}

impl Runner {
    pub(super) fn new(program: Program, cpu: Option<u32>) -> Result<Self> {
        let inner = uxdp_vm::Runner::new(program.executable.clone(), &program.loaded.0.services, cpu)?;
        Ok(Self { program, inner, buffer: None, target: None })
    }

    /// The CPU that the program sees.
    pub fn cpu(&self) -> u32 {
        self.inner.cpu()
    }

    /// Sets what the program sees as `ingress_ifindex` and `rx_queue_index`. They start as 1 and 0.
    #[inline]
    pub fn set_origin(&mut self, ifindex: u32, queue: u32) {
        let env = self.inner.env();
        (env.ingress_ifindex, env.rx_queue) = (ifindex, queue);
    }

    /// Stops the program's clocks at this time, until the next call. Timers still fire by the real clock.
    #[doc(alias = "bpf_ktime_get_ns")]
    pub fn set_time(&mut self, since_boot: Duration) {
        self.inner.env().stop_clocks(since_boot.as_nanos() as u64);
    }

    /// Makes `bpf_get_prandom_u32` give the numbers that it always gives after this seed.
    pub fn set_random_seed(&mut self, seed: u64) {
        self.inner.env().random = seed;
    }

    /// Fills an `XSKMAP` as if an application had a socket on every queue, so that a redirect to it succeeds.
    ///
    /// # Errors
    /// If the object has no such map, or it is of another type.
    pub fn connect_xsk(&self, map: &str) -> Result<()> {
        let map = self.program.loaded.map(map)?;
        map.require(map.kind() == MapKind::XskMap, "an XSKMAP")?;
        let mut empty = uxdp_dataplane::socket_keys(&map.raw).filter(|key| map.raw.target(key).is_none());
        empty
            .try_for_each(|key| map.raw.set_destination(&key, &key, None, flags::ANY))
            .map_err(Error::in_map(map.name()))
    }

    /// Where the packet of the last [`Self::run`] goes, if its verdict was [`Action::Redirect`] and that leads anywhere.
    pub fn redirect_target(&self) -> Option<&Target> {
        self.target.as_ref()
    }

    /// Runs the program on one packet, which it may change, grow or shrink. A packet that it cannot
    /// be given counts as aborted; [`Self::try_run`] says why.
    pub fn run(&mut self, packet: &mut Vec<u8>) -> Action {
        self.try_run(packet).map_or(Action::Aborted, Action::from_code)
    }

    /// Like [`Self::run`], but returns the program's raw return value.
    ///
    /// # Errors
    /// If the packet is too short or too large for the program, or the checked engine finds a fault.
    pub fn try_run(&mut self, packet: &mut Vec<u8>) -> Result<u32, Misfit> {
        let new = if self.program.takes_fragments() { BurstBuffer::with_fragments } else { BurstBuffer::new };
        let mut buffer = self.buffer.take().unwrap_or_else(new);
        buffer.clear();
        self.target = None;
        let code = buffer.push(packet).map(|()| {
            let ingress = self.inner.env().ingress_ifindex;
            let mut pinned = self.inner.pin();
            buffer.burst().forget_redirects();
            pinned.run(buffer.burst());
            let redirected = buffer.burst().packets().find(|packet| packet.action() == Action::Redirect);
            // SAFETY: the program has just run on the packet, the runner is still pinned, and the frame is only read.
            self.target =
                redirected.and_then(|mut packet| unsafe { Target::of(packet.frame_mut().redirect, ingress) });
            packet.clear();
            buffer.burst().packets().fold(0, |_, result| {
                result.buffers().for_each(|bytes| packet.extend_from_slice(bytes));
                result.code()
            })
        });
        self.buffer = Some(buffer);
        code
    }

    /// Runs the program on each packet in turn, and sets each one's action. Timers that are due
    /// fire first, also for an empty burst.
    #[inline]
    pub fn run_burst(&mut self, burst: &mut Burst) -> Tally {
        self.inner.pin().run(burst)
    }

    /// How many packets of the last burst finished on the program's [hot path](crate::HotPath).
    pub fn hot_packets(&self) -> usize {
        self.inner.hot_packets()
    }

    /// Fires the timers that are due, for a runner that has no packets to run.
    pub fn run_timers(&mut self) {
        self.inner.run_timers();
    }

    /// The first fault of the checked engine since this was last called.
    pub fn take_fault(&mut self) -> Option<Fault> {
        self.inner.take_fault()
    }
}

impl Target {
    /// # Safety
    /// A program must have set `redirect` on a runner that has been pinned since.
    unsafe fn of(Redirect { map, key, flags }: Redirect, ingress: u32) -> Option<Self> {
        if map <= Redirect::DEVICE {
            return (map == Redirect::DEVICE).then_some(Self::Interface(key));
        }
        // SAFETY: a helper wrote this address of one of this process's maps, and the pin keeps the map and its entries.
        unsafe {
            let map = uxdp_maps::RawMap::from_address(map as usize);
            let is_reached = |number: &u32| flags & Redirect::EXCLUDE_INGRESS == 0 || *number != ingress;
            Some(match map.def().kind {
                _ if flags & Redirect::BROADCAST != 0 => Self::Broadcast(
                    map.destinations().map(|device| device.number).filter(is_reached).collect(),
                ),
                MapKind::CpuMap => Self::Cpu(key),
                MapKind::XskMap => Self::Socket(key),
                _ => Self::Interface(map.destination(key)?.number),
            })
        }
    }
}

impl Drop for Runner {
    /// Frees the inner maps and programs whose removal was waiting for this runner's last burst.
    fn drop(&mut self) {
        uxdp_maps::Collector::local().iter().for_each(|collector| collector.collect());
    }
}

impl std::fmt::Debug for Runner {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Runner").field("program", &self.program.name()).field("cpu", &self.cpu()).finish()
    }
}
