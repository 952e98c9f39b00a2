//! Timing on demand, for a harness that takes its own samples.

use std::sync::Arc;

use uxdp_core::kernel::{KernelEvents, Stopwatch};
use uxdp_maps::MapKind;

use super::bench::Side;
use super::reference::KernelReference;
use super::{Comparison, Controls};
use crate::{Error, Frames, Result};

/// Both sides, ready to run on one or more CPUs at once, over shared maps.
#[doc(hidden)]
pub struct Timer {
    reference: KernelReference,
    frames: Arc<Frames>,
    lanes: Vec<(u32, Stopwatch, Side)>,
}

impl Comparison<'_> {
    #[doc(hidden)]
    pub fn timer(&self, cpus: &[u32]) -> Result<Timer> {
        let program = self.instantiate(&self.object, Controls::default())?;
        let lane = |cpu: &u32| Ok((*cpu, self.stopwatch(&program)?, Side::new((&program).into(), *cpu)?));
        Ok(Timer {
            reference: KernelReference::of(&program)?,
            frames: self.frames.clone(),
            lanes: cpus.iter().map(lane).collect::<Result<_>>()?,
        })
    }
}

impl Timer {
    /// Nanoseconds a packet on each CPU, over at least `packets`, in the kernel or in uxdp.
    pub fn time(&mut self, in_kernel: bool, packets: u64) -> Result<f64> {
        // A full ring buffer would refuse records, which is quicker than taking them.
        for ring in self.reference.maps.iter().filter(|pair| pair.own.kind() == MapKind::RingBuf) {
            KernelEvents::open(&ring.kernel, 0).map_err(Error::system("read the kernel's events"))?.drain();
            while ring.own.raw.next_record().is_some() {}
        }
        let (program, frames, count) = (&*self.reference.program, &self.frames, self.lanes.len());
        let passes = packets.div_ceil(frames.len() as u64);
        let run = |(cpu, stopwatch, side): &mut (u32, Stopwatch, Side)| {
            uxdp_dataplane::cpus::pin(*cpu)?;
            match in_kernel {
                true => Ok(stopwatch.time(program, passes * frames.len() as u64)?.nanoseconds),
                false => side.turn(frames, passes),
            }
        };
        std::thread::scope(|scope| {
            let threads: Vec<_> = self.lanes.iter_mut().map(|lane| scope.spawn(move || run(lane))).collect();
            threads
                .into_iter()
                .map(|thread| {
                    Ok(thread.join().map_err(|_| Error::invalid("a timed thread panicked"))?? / count as f64)
                })
                .sum()
        })
    }
}
