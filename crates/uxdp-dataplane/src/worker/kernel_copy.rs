//! Runs frames through the kernel's copy of the program: those that are left in the rings when the kernel becomes the owner.

use uxdp_core::{Action, BURST, Burst, BurstBuffer, Packet, Redirect, Tally};
use uxdp_io::{Counters, DropReason};
use uxdp_vm::PinnedRunner;

use crate::pipeline::KernelCopy;
use crate::switch::Turn;

impl KernelCopy {
    /// Sets each frame's verdict, on the side that has the turn, and counts them.
    #[inline(never)]
    pub(super) fn run(
        &self,
        turn: Turn<'_>,
        runner: &mut PinnedRunner<'_>,
        burst: &mut Burst,
        own_cpu: u32,
        counters: &Counters,
    ) -> Tally {
        runner.env().cpu = turn.cpu;
        if !turn.is_in_uxdp {
            return self.run_in_kernel(runner, burst, own_cpu, counters);
        }
        let tally = runner.run(burst);
        if turn.end() {
            counters.add_verdicts(tally);
            counters.add_hot(runner.hot_packets());
            return tally;
        }
        counters.add_drops(DropReason::Unserved, burst.len() as u64);
        burst.packets().for_each(|mut packet| packet.set_action(Action::Drop));
        tally_of(burst)
    }

    #[cold]
    fn run_in_kernel(
        &self,
        runner: &mut PinnedRunner<'_>,
        burst: &mut Burst,
        own_cpu: u32,
        counters: &Counters,
    ) -> Tally {
        if burst.len() == BURST {
            self.switch.note_backlog();
        }
        // If the process does not have that CPU, the program sees the worker's.
        let has_moved = runner.env().cpu != own_cpu && crate::cpus::pin(runner.env().cpu).is_ok();
        let (mut verdicts, mut output) = (Tally::default(), Vec::new());
        for mut packet in burst.packets() {
            match self.run_one(runner, &mut packet, &mut output) {
                Some(()) => verdicts.add(packet.code()),
                None => {
                    counters.add_drops(DropReason::Unserved, 1);
                    packet.set_action(Action::Drop);
                }
            }
        }
        if has_moved {
            // It has run there before.
            _ = crate::cpus::pin(own_cpu);
        }
        counters.add_verdicts(verdicts);
        tally_of(burst)
    }

    fn run_one(
        &self,
        runner: &mut PinnedRunner<'_>,
        packet: &mut Packet<'_>,
        output: &mut Vec<u8>,
    ) -> Option<()> {
        let (input, origin) = (packet.to_vec(), (runner.env().ingress_ifindex, runner.env().rx_queue));
        let action = Action::from_code(self.program.run_from(origin, &input, output).ok()?);
        packet.overwrite(output).ok()?;
        packet.set_action(action);
        if action == Action::Redirect {
            // SAFETY: the frame stays valid, and the target's map is kept by the pinned runner.
            unsafe { packet.frame_mut() }.redirect = target_of(runner, &input, output).unwrap_or_default();
        }
        Some(())
    }
}

/// A test run does not tell where it redirects to. A dry run on uxdp's maps does, if it makes the same choice of next hop.
fn target_of(runner: &mut PinnedRunner<'_>, input: &[u8], output: &[u8]) -> Option<Redirect> {
    const DESTINATION: std::ops::Range<usize> = 0..6;
    let mut buffer = BurstBuffer::with_fragments();
    buffer.push(input).ok()?;
    let mut copy = buffer.burst().packets().next()?;
    runner.dry_run(&mut copy);
    // SAFETY: the frame is only read.
    (copy.data()[DESTINATION] == output[DESTINATION]).then(|| unsafe { copy.frame_mut() }.redirect)
}

pub(super) fn tally_of(burst: &mut Burst) -> Tally {
    let mut tally = Tally::default();
    burst.packets().for_each(|packet| tally.add(packet.code()));
    tally
}
