//! A worker that the application's own thread drives.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, epoll, poll};
use rustix::io::Errno;
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, timerfd_create, timerfd_settime,
};

use uxdp_core::{Burst, Error, Result};
use uxdp_io::DropReason;
use uxdp_maps::{Target, lock};

use crate::WorkerHandle;
use crate::phase::{Marker, Phase};
use crate::pool::Pool;
use crate::worker::Worker;

/// The most rounds in a call that finds nothing for the application, so that other traffic cannot keep its thread.
const ROUNDS: usize = 16;

/// One worker's queues, for a thread of the application. `Attachment::start_sockets` makes them.
///
/// The program runs inside [`Self::receive`], so all of the queues' traffic, the host's too, waits for
/// that call. Make it until it returns 0, then [`wait`](Self::wait), or wait for the socket's descriptor
/// in your own event loop, by level or by edge. It also becomes readable every 10 ms, for timers.
///
/// Dropping a socket stops all the workers, for its queues would go unserved.
///
/// ```no_run
/// # use std::time::Duration;
/// # use uxdp_core::Action;
/// # fn serve(mut socket: uxdp_dataplane::Socket) -> uxdp_core::Result<()> {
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
    worker: Option<Arc<Mutex<Worker>>>,
    pool: Arc<Pool>,
    handle: WorkerHandle,
    /// An epoll instance, with the ports, the ring's doorbell and the timer.
    readiness: OwnedFd,
    timer: OwnedFd,
    timer_fires: Instant,
    /// How many rings of the doorbell are due and have not been read.
    rings: u64,
    /// Whether the last call found nothing.
    is_idle: bool,
    /// The data plane, which holds the program.
    _owner: Target,
}

impl Socket {
    pub(crate) fn new(worker: Arc<Mutex<Worker>>, handle: WorkerHandle, owner: Target) -> Result<Self> {
        let failed = Error::system("make a socket");
        let timer = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK)
            .map_err(&failed)?;
        let readiness = epoll::create(epoll::CreateFlags::CLOEXEC).map_err(&failed)?;
        [handle.peer.ring.doorbell(), timer.as_fd()]
            .iter()
            .try_for_each(|source| watch(&readiness, source))
            .map_err(&failed)?;
        handle.peer.ring.arm();
        lock(&worker).is_alone = true;
        let (pool, timer_fires) = (lock(&worker).pool.clone(), Instant::now());
        let mut socket = Self {
            worker: Some(worker),
            pool,
            handle,
            readiness,
            timer,
            timer_fires,
            rings: 0,
            is_idle: false,
            _owner: owner,
        };
        socket.wake_within(Duration::ZERO).map(|()| socket)
    }

    /// Its worker's number, CPU and interfaces.
    pub fn worker(&self) -> &WorkerHandle {
        &self.handle
    }

    /// Pins the calling thread to the worker's CPU.
    ///
    /// # Errors
    /// If the process may not use that CPU.
    pub fn pin_thread(&self) -> Result<()> {
        crate::cpus::pin(self.handle.cpu())
    }

    /// Runs the program on what has arrived, and lends `handler` the packets that are for the
    /// application, as `Attachment::on_xsk` does. Returns their number. It does not block.
    ///
    /// # Errors
    /// [`Error::Stopped`] after the workers are stopped or the ports have ended, or the error of a port that has failed.
    pub fn receive(&mut self, mut handler: impl FnMut(&mut Burst)) -> Result<usize> {
        let (pool, state, count) =
            (self.pool.clone(), self.worker.clone().ok_or(Error::Stopped)?, std::cell::Cell::new(0));
        let application = &mut |_, burst: &mut Burst| {
            count.set(count.get() + burst.len());
            handler(burst);
        };
        let (worker, marker) = (&mut *pool.enter(&state), Marker::default());
        marker.set(Phase::Loop);
        if std::mem::take(&mut worker.has_new_ports) {
            let add = |port| {
                watch(&self.readiness, port)
                    .or_else(|errno| if errno == Errno::EXIST { Ok(()) } else { Err(errno) })
            };
            worker.descriptors().flatten().try_for_each(add).map_err(Error::system("watch a port"))?;
        }
        if std::mem::take(&mut self.is_idle) {
            worker.time.end_sleep();
        } else {
            worker.time.begin_lap();
        }
        let mut sleep = Duration::ZERO;
        for _ in 0..ROUNDS {
            if pool.is_stopping() || worker.is_done() {
                let ended = worker.wind_up(application);
                worker.end();
                self.worker = None;
                self.wake_within(Duration::ZERO)?;
                ended?;
                return Some(count.get()).filter(|count| *count > 0).ok_or(Error::Stopped);
            }
            let is_busy = worker.timed_round(application).inspect_err(|_| pool.fail())?;
            if count.get() > 0 {
                return Ok(count.get());
            } else if !is_busy {
                marker.set(Phase::Idle);
                let (quiet, ring) =
                    (worker.note_idle().inspect_err(|_| pool.fail())?, &self.handle.peer.ring);
                worker.stale_descriptors().for_each(|port| _ = epoll::delete(&self.readiness, port));
                self.rings += u64::from(ring.arm());
                if self.rings > 0 {
                    self.rings = self.rings.saturating_sub(ring.take_rings());
                }
                if ring.is_empty() && !pool.is_stopping() && !worker.is_done() {
                    (sleep, self.is_idle) = (worker.longest_sleep(quiet), true);
                    break;
                }
            }
        }
        self.wake_within(sleep).map(|()| 0)
    }

    /// Setting the timer is a system call, so one that is running is left if it is soon enough.
    #[doc(hidden)]
    pub fn wake_within(&mut self, time: Duration) -> Result<()> {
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
    /// of the first it took, which is fewer while the port is full.
    ///
    /// # Errors
    /// As [`Self::receive`], and if the workers do not serve that interface.
    pub fn send(&mut self, interface: u32, frames: &mut Burst) -> Result<usize> {
        self.originate(interface, frames, false, 0)
    }

    /// Like [`Self::send`], for UDP datagrams whose checksums are unfinished. It takes none unless it can take `least`.
    #[doc(hidden)]
    pub fn send_datagrams(&mut self, interface: u32, frames: &mut Burst, least: usize) -> Result<usize> {
        self.originate(interface, frames, true, least)
    }

    fn originate(
        &mut self,
        interface: u32,
        frames: &mut Burst,
        are_datagrams: bool,
        least: usize,
    ) -> Result<usize> {
        self.handle.check_interface(interface)?;
        let mut worker = self.pool.enter(self.worker.as_ref().ok_or(Error::Stopped)?);
        let count = worker.with_router(|mut routing| {
            Marker::during(Phase::Send, || {
                let room = routing.room(interface);
                let count = if room < least { 0 } else { room.min(frames.len()) };
                routing.originate(interface, frames.first(count), are_datagrams);
                routing.flush().map(|()| count)
            })
        })?;
        // A port that cannot wake its worker may need another turn to send them all.
        let sleep =
            worker.descriptors().any(|port| port.is_none()).then(|| worker.longest_sleep(Duration::ZERO));
        drop(worker);
        sleep.map_or(Ok(()), |sleep| self.wake_within(sleep))?;
        if count == 0 && self.pool.is_stopping() { Err(Error::Stopped) } else { Ok(count) }
    }

    /// Counts frames that the application made and no port saw.
    #[doc(hidden)]
    pub fn count_unsent(&mut self, reason: DropReason, frames: usize) {
        if self.worker.is_some() {
            self.handle.peer.counters.add_application(0, frames as u64);
            self.handle.peer.counters.add_drops(reason, frames as u64);
        }
    }

    /// Blocks until [`Self::receive`] may have something to do, or for `timeout`.
    ///
    /// # Errors
    /// If the system cannot wait on the socket.
    pub fn wait(&self, timeout: Duration) -> Result<()> {
        match poll(&mut [PollFd::new(self, PollFlags::IN)], timeout.try_into().ok().as_ref()) {
            Ok(_) | Err(Errno::INTR) => Ok(()),
            Err(errno) => Err(Error::system("wait for frames")(errno)),
        }
    }

    /// Has the socket's descriptor also tell of `source`.
    #[doc(hidden)]
    pub fn watch(&self, source: impl AsFd) -> std::io::Result<()> {
        Ok(watch(&self.readiness, source)?)
    }
}

fn watch(readiness: &OwnedFd, source: impl AsFd) -> rustix::io::Result<()> {
    epoll::add(readiness, source, epoll::EventData::new_u64(0), epoll::EventFlags::IN)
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
        let Some(worker) = &self.worker else { return };
        if std::thread::panicking() {
            self.pool.fail();
        } else {
            self.pool.stop();
            // There is nobody to tell of an error.
            _ = self.pool.enter(worker).wind_up(&mut |_, _| {});
        }
        lock(worker).end();
    }
}

impl std::fmt::Debug for Socket {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Socket").field("worker", &self.handle.index()).finish_non_exhaustive()
    }
}
