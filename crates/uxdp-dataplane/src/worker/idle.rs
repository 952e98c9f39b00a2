//! What a worker does without frames: it polls or sleeps, and after a stop it drains.

use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};

use super::{Application, Worker};
use uxdp_core::PortError;
use uxdp_io::Polling;

/// How long an adaptive worker polls empty ports before it sleeps.
const SPIN: Duration = Duration::from_millis(1);
/// The longest sleep, which is also how late a timer can fire.
const SLEEP: Duration = Duration::from_millis(10);
/// The shortest and longest sleep with a port that cannot wake its worker.
const SHORT_SLEEPS: (Duration, Duration) = (Duration::from_micros(20), Duration::from_millis(2));
/// After a stop: how long ports must be quiet, and how long any may take.
const SETTLE: Duration = Duration::from_millis(5);
const DRAIN: Duration = Duration::from_secs(2);

impl Worker {
    /// Fires timers and keeps time after a round without frames. Returns for how long there have been none.
    pub fn note_idle(&mut self) -> Result<Duration, PortError> {
        if self.runners[0].env().has_due_timers() {
            self.runners[0].pin().run_timers();
        }
        self.keep_time()?;
        self.time.begin_polling();
        Ok(self.time.quiet())
    }

    pub(super) fn idle(&mut self) -> Result<(), PortError> {
        let quiet = self.note_idle()?;
        match self.pool.polling {
            _ if self.runners[0].env().has_due_timers() => {}
            Polling::Busy => {}
            Polling::Adaptive if quiet < SPIN => {}
            _ => self.sleep(quiet),
        }
        Ok(())
    }

    /// For each port that is open, what tells of its frames.
    pub fn descriptors(&self) -> impl Iterator<Item = Option<BorrowedFd<'_>>> {
        let open = self.ports.iter().zip(&self.queues).filter(|(_, queue)| queue.budget > 0);
        open.map(|(port, _)| port.descriptor())
    }

    /// Those of the ports that have ended.
    pub fn stale_descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let ended = self.ports.iter().zip(&self.queues).filter(|(_, queue)| queue.budget == 0);
        ended.filter_map(|(port, _)| port.descriptor())
    }

    /// How long it may sleep, which is only briefly if some port has no way to wake it.
    pub fn longest_sleep(&self, quiet: Duration) -> Duration {
        if self.descriptors().all(|descriptor| descriptor.is_some()) {
            SLEEP
        } else {
            (quiet / 16).clamp(SHORT_SLEEPS.0, SHORT_SLEEPS.1)
        }
    }

    /// Sleeps until there may be work.
    fn sleep(&mut self, quiet: Duration) {
        self.peer.ring.park(|doorbell| {
            let timeout = self.longest_sleep(quiet).try_into().ok();
            let descriptors = [doorbell].into_iter().chain(self.descriptors().flatten());
            let mut waited: Vec<_> =
                descriptors.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
            let stays_awake = self.pool.has_orders() || self.pool.is_finished();
            !stays_awake && poll(&mut waited, timeout.as_ref()).is_ok() && !waited[0].revents().is_empty()
        });
        self.time.end_sleep();
    }

    fn is_drained(&mut self) -> bool {
        self.is_done() || self.is_alone && !self.is_receiving && self.peer.ring.is_empty()
    }

    /// Turns new frames away, and serves those that have already come.
    pub(super) fn drain(&mut self, application: &mut Application<'_>) -> Result<(), PortError> {
        self.tell_of_failure();
        for (port, queue) in self.ports.iter_mut().zip(&mut self.queues) {
            queue.budget = queue.budget.min(port.close_intake());
        }
        self.keep_time()?;
        let began = Instant::now();
        while !self.is_drained() && began.elapsed() < DRAIN {
            if !self.round(application)? {
                if self.time.quiet().min(began.elapsed()) >= SETTLE {
                    self.queues.iter_mut().for_each(|queue| queue.budget = 0);
                }
                std::thread::sleep(SHORT_SLEEPS.0);
                self.time.begin_polling();
            }
            self.keep_time()?;
        }
        Ok(())
    }
}
