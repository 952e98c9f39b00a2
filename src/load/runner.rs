//! Runs a program on one thread.

use crate::{Action, Burst, BurstBuffer, Fault, Misfit, Program, Result, Tally};

/// A program with the state that one thread needs to run it.
pub struct Runner {
    program: Program,
    inner: uxdp_vm::Runner,
    /// For single packets.
    buffer: Option<BurstBuffer>,
}

impl Runner {
    pub(super) fn new(program: Program, cpu: Option<u32>) -> Result<Self> {
        let inner = uxdp_vm::Runner::new(program.executable.clone(), &program.loaded.0.services, cpu)?;
        Ok(Self { program, inner, buffer: None })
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

    /// Runs the program on one packet, which it may change, grow or shrink. A packet that it cannot
    /// be given counts as aborted; [`Self::try_run`] says why.
    pub fn run(&mut self, packet: &mut Vec<u8>) -> Action {
        self.try_run(packet).map_or(Action::Aborted, Action::from_code)
    }

    /// Like [`Self::run`], but returns the program's raw return value.
    pub fn try_run(&mut self, packet: &mut Vec<u8>) -> Result<u32, Misfit> {
        let new = if self.program.takes_fragments() { BurstBuffer::with_fragments } else { BurstBuffer::new };
        let mut buffer = self.buffer.take().unwrap_or_else(new);
        buffer.clear();
        let code = buffer.push(packet).map(|()| {
            self.run_burst(buffer.burst());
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
