//! Whether a program gains from uxdp: what `uxdp bench` has saved, against what it costs to get frames there.

use std::io::{self, Write};

use uxdp::Action;
use uxdp::compare::Benchmark;

/// The verdicts whose costs are measured. A redirect costs what `XDP_TX` does, and an abort what a drop does.
const MEASURED: [Action; 3] = [Action::Drop, Action::Pass, Action::Tx];
/// A smaller gain, in nanoseconds, is within what AF_XDP's rings cost in zero-copy mode, which only a NIC could show.
const LEAST_GAIN: f64 = 30.0;

/// Nanoseconds a packet.
pub struct Advice {
    /// The kernel's time for the program, less uxdp's.
    pub saving: f64,
    worker_loop: f64,
    /// The share of the packets that has each of the [`MEASURED`] verdicts.
    shares: [f64; 3],
    /// What copy mode costs for each of them, or why that is not known.
    copy_mode: Result<[f64; 3], String>,
}

#[cfg(feature = "af-xdp")]
fn measure_copy_mode(frame_size: usize) -> Result<[f64; 3], String> {
    // What the port logs is about a device that the user has never heard of.
    let level = log::max_level();
    log::set_max_level(log::LevelFilter::Error);
    let costs = uxdp_io::copy_mode_costs(MEASURED, frame_size);
    log::set_max_level(level);
    costs.map(|costs| costs.map(|cost| cost.max(0.0))).map_err(|error| error.to_string())
}

#[cfg(not(feature = "af-xdp"))]
fn measure_copy_mode(_: usize) -> Result<[f64; 3], String> {
    Err("this build has no AF_XDP".into())
}

impl Advice {
    pub fn new(result: &Benchmark, frame_size: usize) -> Self {
        let share = |actions: &[Action]| {
            actions.iter().map(|action| result.stats.count(*action)).sum::<u64>() as f64
                / result.stats.packets.max(1) as f64
        };
        Self {
            saving: result.kernel.nanoseconds - result.program.nanoseconds,
            worker_loop: (result.uxdp.nanoseconds - result.program.nanoseconds).max(0.0),
            shares: [&[Action::Drop, Action::Aborted][..], &[Action::Pass], &[Action::Tx, Action::Redirect]]
                .map(share),
            copy_mode: measure_copy_mode(frame_size),
        }
    }

    /// What a packet costs in copy mode, over kernel XDP.
    pub fn copy_mode(&self) -> Option<f64> {
        let costs = self.copy_mode.as_ref().ok()?;
        Some(self.worker_loop + costs.iter().zip(self.shares).map(|(cost, share)| cost * share).sum::<f64>())
    }

    /// The least that it costs in any mode: the worker's loop, and the way back to the host for passed frames.
    pub fn any_mode(&self) -> f64 {
        let to_host = self.copy_mode.as_ref().map_or(0.0, |[drop, pass, _]| (pass - drop).max(0.0));
        self.worker_loop + self.shares[1] * to_host
    }

    pub fn verdict(&self) -> &'static str {
        match self.copy_mode() {
            Some(cost) if self.saving > cost + LEAST_GAIN => "uxdp should win in any mode",
            _ if self.saving > self.any_mode() + LEAST_GAIN => {
                "uxdp can win in zero-copy mode or on DPDK; with a driver that has only copy mode, stay in the kernel"
            }
            _ if self.saving > self.worker_loop + LEAST_GAIN => {
                "stay in the kernel, or keep the frames that are passed there with --steer"
            }
            _ => "stay in the kernel: this program does too little to gain from uxdp",
        }
    }

    pub fn write(&self, out: &mut impl Write) -> io::Result<()> {
        writeln!(out, "\nsaving    {:.0} ns a packet: the kernel, less uxdp's program alone", self.saving)?;
        let passes =
            if self.shares[1] > 0.0 { ", and passed frames' way to the host as timed on a veth" } else { "" };
        writeln!(
            out,
            "costs     about {:.0} ns in zero-copy mode and on DPDK: the worker's loop, {LEAST_GAIN} ns allowed for the NIC's rings{passes}",
            self.any_mode() + LEAST_GAIN
        )?;
        match (self.copy_mode(), &self.copy_mode) {
            (Some(cost), Ok(each)) => {
                let each = MEASURED.iter().zip(each).map(|(action, cost)| format!("{action} {cost:.0}"));
                writeln!(
                    out,
                    "          {cost:.0} ns in copy mode, as timed on a veth here ({})",
                    Vec::from_iter(each).join(", ")
                )
            }
            (_, outcome) => writeln!(
                out,
                "          more in copy mode, which could not be timed: {}",
                outcome.clone().err().unwrap_or_default()
            ),
        }?;
        writeln!(out, "advice    {}", self.verdict())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_advice_weighs_the_saving_against_the_verdicts_costs() {
        let advice = |saving, shares| Advice {
            saving,
            worker_loop: 10.0,
            shares,
            copy_mode: Ok([200.0, 900.0, 600.0]),
        };
        let (drops, passes, half) = ([1.0, 0.0, 0.0], [0.0, 1.0, 0.0], [0.5, 0.0, 0.5]);
        assert_eq!((advice(0.0, half).copy_mode(), advice(0.0, passes).any_mode()), (Some(410.0), 710.0));
        assert!(advice(5.0, drops).verdict().contains("too little"));
        assert!(advice(300.0, drops).verdict().contains("any mode"));
        assert!(advice(300.0, half).verdict().contains("only copy mode, stay"));
        assert!(advice(300.0, passes).verdict().contains("--steer"));
    }
}
