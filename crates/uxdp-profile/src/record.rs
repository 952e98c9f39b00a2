//! Takes a profile.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use uxdp_control::{Change, Client, Instance, Status};
use uxdp_vm::Image;

use crate::sampler::{Event, Sampler};
use crate::unwind::{Space, Stack};
use crate::{Error, Profile, Result};

const LONGEST_PAUSE: Duration = Duration::from_millis(50);
/// If an instance ends, the samples since its last report are of no use.
const REPORT_EVERY: Duration = Duration::from_millis(500);

/// Workers that can be sampled.
pub trait Subject {
    /// Their process, if this one can see it.
    fn process(&self) -> Option<u32>;
    /// Their counts.
    fn report(&self) -> uxdp_core::Result<Status>;
    /// The first image of native code after this serial number.
    fn image_after(&self, serial: u64) -> uxdp_core::Result<Option<Image>>;

    /// Visits each image after `serial`, and leaves the last one's there.
    fn each_new_image<E: From<uxdp_core::Error>>(
        &self,
        serial: &mut u64,
        mut visit: impl FnMut(&Image) -> std::result::Result<(), E>,
    ) -> std::result::Result<(), E> {
        while let Some(image) = self.image_after(*serial)? {
            *serial = image.serial;
            visit(&image)?;
        }
        Ok(())
    }
}

impl Subject for Client {
    fn process(&self) -> Option<u32> {
        self.process()
    }

    fn report(&self) -> uxdp_core::Result<Status> {
        self.status()
    }

    fn image_after(&self, serial: u64) -> uxdp_core::Result<Option<Image>> {
        self.image_after(serial)
    }
}

impl Subject for std::sync::Arc<dyn Instance> {
    fn process(&self) -> Option<u32> {
        Some(std::process::id())
    }

    fn report(&self) -> uxdp_core::Result<Status> {
        Ok(self.status())
    }

    fn image_after(&self, serial: u64) -> uxdp_core::Result<Option<Image>> {
        Ok(uxdp_vm::image_after(serial).as_deref().cloned())
    }
}

struct Recording<'a, S> {
    subject: &'a S,
    sampler: Sampler,
    space: Space,
    serial: u64,
    /// The samples since the last report, with their periods.
    pending: Vec<(Stack, u64)>,
    periods: HashMap<Stack, u64>,
    samples: u64,
    /// The threads' time on a CPU, up to the last report.
    running: Duration,
    report: Option<Status>,
}

impl<S: Subject> Recording<'_, S> {
    fn fetch_images(&mut self) -> Result<()> {
        self.subject.each_new_image(&mut self.serial, |image| self.space.add(image))
    }

    fn drain(&mut self) -> Result<()> {
        self.sampler.drain(|sample| self.pending.push((self.space.unwind(&sample), sample.period)))
    }

    fn step(&mut self, wants_report: bool) -> Result<()> {
        self.fetch_images()?;
        if !wants_report {
            return self.drain();
        }
        (self.report, self.running) = (Some(self.subject.report()?), self.sampler.running());
        self.drain()?;
        self.samples += self.pending.len() as u64;
        self.pending.drain(..).for_each(|(stack, period)| *self.periods.entry(stack).or_default() += period);
        Ok(())
    }
}

/// Keeps the calling thread off the workers' CPUs, if it has others.
fn make_way(report: &Status) {
    let Ok(mut others) = sched_getaffinity(None) else { return };
    report
        .workers
        .iter()
        .map(|worker| worker.cpu as usize)
        .filter(|cpu| *cpu < CpuSet::MAX_CPU)
        .for_each(|cpu| others.unset(cpu));
    // This fails if there is no other CPU.
    _ = sched_setaffinity(None, &others);
}

/// Samples each worker `frequency` times a second. `wait` is given the time so far and a pause. It
/// sleeps for up to that, and tells whether to go on.
pub fn record(
    subject: &impl Subject,
    frequency: u32,
    mut wait: impl FnMut(Duration, Duration) -> bool,
) -> Result<Profile> {
    let process = subject.process().ok_or(Error::Invisible)?;
    make_way(&subject.report()?);
    let (sampler, space) = (Sampler::new(process, frequency)?, Space::new(process));
    let (serial, pending, periods, samples, running, report) = Default::default();
    let mut recording =
        Recording { subject, sampler, space, serial, pending, periods, samples, running, report };
    recording.fetch_images()?;
    recording.step(false)?;
    let (before, unreported, began) = (subject.report()?, recording.sampler.running(), Instant::now());
    let (mut reported, mut goes_on) = (began, true);
    while goes_on {
        goes_on = wait(began.elapsed(), recording.sampler.pause().min(LONGEST_PAUSE));
        let wants_report = !goes_on || reported.elapsed() >= REPORT_EVERY;
        match recording.step(wants_report) {
            Ok(()) if wants_report => reported = Instant::now(),
            Ok(()) => {}
            Err(Error::Instance(error)) if recording.report.is_some() => {
                log::warn!("{error}; the profile is of the time until then");
                break;
            }
            Err(error) => return Err(error),
        }
    }

    let Recording { sampler, space, periods, samples, running, report: after, .. } = recording;
    let after = after.unwrap_or_default();
    let (running, sampled) =
        (running.saturating_sub(unreported).as_nanos() as f64, periods.values().sum::<u64>() as f64);
    // The clock counts nanoseconds, and here the samples lack those in the kernel.
    let (scale, unsampled) = if sampler.event == Event::UserClock {
        (1.0, (running - sampled).max(0.0))
    } else {
        (running / sampled, 0.0)
    };
    Ok(Profile {
        event: if sampler.event == Event::Cycles { "cycles" } else { "cpu-clock" },
        sees_kernel: sampler.event != Event::UserClock,
        samples,
        lost: sampler.lost,
        change: Change::new(&before, &after),
        program: after.program,
        stacks: periods.into_iter().map(|(stack, period)| (stack, period as f64 * scale)).collect(),
        unsampled,
        running,
        space,
    })
}
