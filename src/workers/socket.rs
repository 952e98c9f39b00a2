//! A worker that the application's own thread drives.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, epoll, poll};
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, timerfd_create, timerfd_settime,
};

use super::{Worker, WorkerHandle};
use crate::inspect::{Marker, Phase};
use crate::{Burst, DropReason, Error, Result};

/// The most rounds in a call that finds nothing for the application, so that other traffic cannot keep its thread.
const ROUNDS: usize = 16;

/// One worker's queues, for a thread of the application. [`Attachment::start_sockets`](crate::Attachment::start_sockets) makes them.
///
/// The program runs inside [`Self::receive`], so all of the queues' traffic, the host's too, waits for
/// that call. Make it until it returns 0, then [`wait`](Self::wait), or wait for the socket's descriptor
/// in your own event loop, by level or by edge. It also becomes readable every 10 ms, for timers.
///
/// Dropping a socket stops all the workers, for its queues would go unserved.
///
/// ```no_run
/// # use std::time::Duration;
/// # use uxdp::Action;
/// # fn serve(mut socket: uxdp::Socket) -> uxdp::Result<()> {
/// loop {
///     let count = socket.receive(|burst| {
///         for mut packet in burst.packets() {
///             packet.data_mut()[..12].rotate_left(6);
///             packet.set_action(Action::Tx);
///         }
///     })?;
///     if count == 0 {
///         socket.wait(Duration::from_secs(1))?;
///     }
/// }
/// # }
/// ```
pub struct Socket {
    /// None once it has ended.
    worker: Option<Worker>,
    handle: WorkerHandle,
    /// An epoll instance, with the ports, the mailbox's bell and the timer.
    readiness: OwnedFd,
    timer: OwnedFd,
    timer_fires: Instant,
    /// How many rings of the bell are due and have not been heard.
    rings: u64,
    /// Whether the last call found nothing.
    is_idle: bool,
}

impl Socket {
    pub(super) fn new(mut worker: Worker) -> Result<Self> {
        worker.is_alone = true;
        let mailbox = &worker.team.seats[worker.index].mailbox;
        let open = || {
            let timer =
                timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK)?;
            let readiness = epoll::create(epoll::CreateFlags::CLOEXEC)?;
            for source in worker.descriptors().flatten().chain([mailbox.bell(), timer.as_fd()]) {
                epoll::add(&readiness, source, epoll::EventData::new_u64(0), epoll::EventFlags::IN)?;
            }
            rustix::io::Result::Ok((readiness, timer))
        };
        let (readiness, timer) = open().map_err(Error::system("make a socket"))?;
        mailbox.arm();
        let (handle, timer_fires) = (WorkerHandle::new(&worker.team, worker.index), Instant::now());
        let mut socket =
            Self { worker: Some(worker), handle, readiness, timer, timer_fires, rings: 0, is_idle: false };
        socket.wake_within(Duration::ZERO).map(|()| socket)
    }

    /// Its worker's number, CPU and interfaces.
    pub fn worker(&self) -> &WorkerHandle {
        &self.handle
    }

    /// Pins the calling thread to the worker's CPU.
    pub fn pin_thread(&self) -> Result<()> {
        super::pin(self.handle.cpu)
    }

    /// Runs the program on what has arrived, and lends `handler` the packets that are for the
    /// application, as [`on_xsk`](crate::Attachment::on_xsk) does. Returns their number. It does not block.
    ///
    /// After the workers are stopped, or the ports have ended, the error is [`Error::Stopped`].
    pub fn receive(&mut self, mut handler: impl FnMut(&mut Burst)) -> Result<usize> {
        let worker = self.worker.as_mut().ok_or(Error::Stopped)?;
        let (team, count) = (worker.team.clone(), std::cell::Cell::new(0));
        let application = &mut |_, burst: &mut Burst| {
            count.set(count.get() + burst.len());
            handler(burst);
        };
        let (runners, mailbox) = (&mut team.runners(worker.index), &team.seats[worker.index].mailbox);
        let marker = Marker::default();
        marker.set(Phase::Loop);
        if std::mem::take(&mut self.is_idle) {
            worker.time.end_sleep();
        } else {
            worker.time.begin_lap();
        }
        let mut sleep = Duration::ZERO;
        for _ in 0..ROUNDS {
            if team.is_stopping() || worker.is_done() {
                let ended = worker.wind_up(runners, application);
                self.worker = None;
                self.wake_within(Duration::ZERO)?;
                return ended
                    .map_err(Error::from)
                    .and(Some(count.get()).filter(|count| *count > 0).ok_or(Error::Stopped));
            }
            let busy = worker.timed_round(runners, application).inspect_err(|_| team.fail())?;
            if count.get() > 0 {
                return Ok(count.get());
            } else if !busy {
                marker.set(Phase::Idle);
                let quiet = worker.rest(runners).inspect_err(|_| team.fail())?;
                worker.stale_descriptors().for_each(|port| _ = epoll::delete(&self.readiness, port));
                self.rings += u64::from(mailbox.arm());
                let mut heard = [0; 8];
                if self.rings > 0 && rustix::io::read(mailbox.bell(), &mut heard).is_ok() {
                    self.rings = self.rings.saturating_sub(u64::from_ne_bytes(heard));
                }
                if mailbox.is_empty() && !team.is_stopping() && !worker.is_done() {
                    (sleep, self.is_idle) = (worker.longest_sleep(quiet), true);
                    break;
                }
            }
        }
        self.wake_within(sleep).map(|()| 0)
    }

    /// Setting the timer is a system call, so one that is running is left if it is soon enough.
    pub(crate) fn wake_within(&mut self, time: Duration) -> Result<()> {
        let now = Instant::now();
        if self.timer_fires > now && self.timer_fires <= now + time {
            return Ok(());
        }
        self.timer_fires = now + time;
        let it_value = time.max(Duration::from_nanos(1)).try_into().unwrap_or_default();
        let setting = Itimerspec { it_interval: Default::default(), it_value };
        timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &setting)
            .map(drop)
            .map_err(Error::system("set a timer"))
    }

    /// Sends copies of these frames through an interface, whatever their actions. Returns how many
    /// of the first it took, which is fewer while an AF_XDP port is full. A DPDK port takes them all,
    /// and counts those that it has no room for as lost.
    pub fn send(&mut self, interface: u32, frames: &mut Burst) -> Result<usize> {
        self.handle.check_interface(interface)?;
        let worker = self.worker.as_mut().ok_or(Error::Stopped)?;
        let team = worker.team.clone();
        let count = worker.with_router(&mut team.runners(worker.index), |mut routing| {
            Marker::during(Phase::Send, || {
                let count = routing.originate(interface, frames, true);
                routing.finish().map(|()| count)
            })
        })?;
        // The port may need another turn to send them all.
        if worker.descriptors().any(|descriptor| descriptor.is_none()) {
            let nap = worker.longest_sleep(Duration::ZERO);
            self.wake_within(nap)?;
        }
        if count == 0 && team.is_stopping() { Err(Error::Stopped) } else { Ok(count) }
    }

    /// Counts frames that the application made and no port saw.
    pub(crate) fn count_unsent(&mut self, reason: DropReason, frames: usize) {
        if let Some(worker) = &self.worker {
            let counters = &worker.team.seats[worker.index].counters;
            counters.add_application(0, frames as u64);
            counters.add_drops(reason, frames as u64);
        }
    }

    /// How many frames each of the interfaces would take now.
    #[cfg(feature = "quinn")]
    pub(crate) fn room(&mut self) -> Result<usize> {
        let (worker, interfaces) = (self.worker.as_mut().ok_or(Error::Stopped)?, self.handle.interfaces());
        let team = worker.team.clone();
        Ok(worker.with_router(&mut team.runners(worker.index), |mut routing| {
            interfaces.iter().map(|ifindex| routing.room(*ifindex)).min().unwrap_or(usize::MAX)
        }))
    }

    /// Blocks until [`Self::receive`] may have something to do, or for `timeout`.
    pub fn wait(&self, timeout: Duration) -> Result<()> {
        match poll(&mut [PollFd::new(self, PollFlags::IN)], timeout.try_into().ok().as_ref()) {
            Ok(_) | Err(rustix::io::Errno::INTR) => Ok(()),
            Err(errno) => Err(Error::system("wait for frames")(errno)),
        }
    }

    /// Has the socket's descriptor also tell of `source`.
    pub(crate) fn watch(&self, source: impl AsFd) -> std::io::Result<()> {
        Ok(epoll::add(&self.readiness, source, epoll::EventData::new_u64(0), epoll::EventFlags::IN)?)
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.readiness.as_fd()
    }
}

impl AsRawFd for Socket {
    fn as_raw_fd(&self) -> RawFd {
        self.readiness.as_raw_fd()
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        let Some(worker) = &mut self.worker else { return };
        let team = worker.team.clone();
        if std::thread::panicking() {
            return team.fail();
        }
        team.stop();
        let _nobody_to_tell = worker.wind_up(&mut team.runners(worker.index), &mut |_, _| {});
    }
}

impl std::fmt::Debug for Socket {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Socket").field("worker", &self.handle.index).finish_non_exhaustive()
    }
}
