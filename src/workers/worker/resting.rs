//! What a worker does without frames: it polls or sleeps, and after a stop it drains.

use std::os::fd::BorrowedFd;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};

use super::{Application, Worker};
use crate::{Polling, PortError, Runner};

/// How long an adaptive worker polls empty ports before it sleeps.
const SPIN: Duration = Duration::from_millis(1);
/// The longest sleep, which is also how late a timer can fire.
const SLEEP: Duration = Duration::from_millis(10);
/// The shortest and longest sleep with a port that cannot wake its worker.
const NAPS: (Duration, Duration) = (Duration::from_micros(20), Duration::from_millis(2));
/// After a stop: how long ports must be quiet, and how long any may take.
const SETTLE: Duration = Duration::from_millis(5);
const DRAIN: Duration = Duration::from_secs(2);

impl Worker {
    /// What is done after a round without frames. Returns for how long there have been none.
    pub(crate) fn rest(&mut self, runners: &mut [Runner]) -> Result<Duration, PortError> {
        runners[0].run_timers();
        self.keep_time(runners)?;
        self.time.begin_polling();
        Ok(self.time.quiet())
    }

    pub(super) fn idle(&mut self, runners: &mut [Runner]) -> Result<(), PortError> {
        let quiet = self.rest(runners)?;
        match self.team.polling {
            Polling::Busy => {}
            Polling::Adaptive if quiet < SPIN => {}
            _ => self.sleep(quiet),
        }
        Ok(())
    }

    /// For each port that is open, what tells of its frames.
    pub(crate) fn descriptors(&self) -> impl Iterator<Item = Option<BorrowedFd<'_>>> {
        let open = self.ports.iter().zip(&self.intakes).filter(|(_, intake)| intake.budget > 0);
        open.map(|(port, _)| port.descriptor())
    }

    /// Those of the ports that have ended.
    pub(crate) fn stale_descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let ended = self.ports.iter().zip(&self.intakes).filter(|(_, intake)| intake.budget == 0);
        ended.filter_map(|(port, _)| port.descriptor())
    }

    /// How long it may sleep, which is only briefly if some port has no way to wake it.
    pub(crate) fn longest_sleep(&self, quiet: Duration) -> Duration {
        if self.descriptors().all(|descriptor| descriptor.is_some()) {
            SLEEP
        } else {
            (quiet / 16).clamp(NAPS.0, NAPS.1)
        }
    }

    /// Sleeps until there may be work.
    fn sleep(&mut self, quiet: Duration) {
        let team = &*self.team;
        team.seats[self.index].mailbox.doze(|bell| {
            let timeout = self.longest_sleep(quiet);
            let descriptors = [bell].into_iter().chain(self.descriptors().flatten());
            let mut waited: Vec<_> =
                descriptors.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
            let stays_awake = team.has_orders() || team.unfinished.load(SeqCst) == 0;
            !stays_awake
                && poll(&mut waited, timeout.try_into().ok().as_ref()).is_ok()
                && !waited[0].revents().is_empty()
        });
        self.time.end_sleep();
    }

    fn is_drained(&mut self) -> bool {
        self.is_done()
            || self.is_alone && !self.is_receiving && self.team.seats[self.index].mailbox.is_empty()
    }

    /// Turns new frames away, and serves those that have already come. A plane leaves them for its next team.
    pub(super) fn drain(
        &mut self,
        runners: &mut [Runner],
        application: &mut Application<'_>,
    ) -> Result<(), PortError> {
        self.tell_of_failure();
        for (port, intake) in self.ports.iter_mut().zip(&mut self.intakes) {
            intake.budget =
                if self.team.plane.is_some() { 0 } else { intake.budget.min(port.close_intake()) };
        }
        self.keep_time(runners)?;
        let began = Instant::now();
        while !self.is_drained() && began.elapsed() < DRAIN {
            if !self.round(runners, application)? {
                if self.time.quiet().min(began.elapsed()) >= SETTLE {
                    self.intakes.iter_mut().for_each(|intake| intake.budget = 0);
                }
                std::thread::sleep(NAPS.0);
                self.time.begin_polling();
            }
            self.keep_time(runners)?;
        }
        Ok(())
    }
}
