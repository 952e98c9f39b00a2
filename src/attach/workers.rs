//! Running workers, as the application sees them.

use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use uxdp_control::{Ending, Server, Status};
use uxdp_dataplane::{DataPlane, Scope};
use uxdp_maps::lock;

use crate::{DropReason, Error, Loaded, Object, OnExit, Program, Result, Stats};

/// How soon a new queue is served, and the longest time between two tidyings of the maps.
const HOUSEKEEPING: (Duration, Duration) = (Duration::from_millis(100), Duration::from_secs(2));

/// Running workers. Dropping this stops them, joins them and closes their ports.
#[must_use = "dropping the workers stops them"]
pub struct Workers {
    pub(super) running: Arc<Running>,
    /// What their ports are, for `uxdp list`.
    pub(super) ports: String,
    pub(super) server: Option<Server>,
    housekeeper: Option<JoinHandle<()>>,
}

/// The kernel's side of workers that have it as their fallback.
pub(super) trait Fallback: Send + Sync {
    fn replace(&self, program: &Program) -> Result<()>;
    /// Tells if the program is still on any interface.
    fn keep_house(&self, dataplane: &DataPlane) -> bool;
    /// Moves everything to the kernel, and closes the ports.
    fn end(&self, ending: Ending);
    fn kernel_packets(&self) -> u64;
    fn describe(&self, status: &mut Status);
}

/// A data plane that runs one program of a loaded object.
pub(super) struct Running {
    pub dataplane: Arc<DataPlane>,
    program: Mutex<Program>,
    /// The `XSKMAP`s whose frames go to the application.
    socket_maps: Vec<String>,
    /// Held for as long as a replacement lasts, or to keep one from starting.
    pub replacing: Mutex<()>,
    pub fallback: Option<Box<dyn Fallback>>,
}

impl Running {
    pub fn program(&self) -> Program {
        lock(&self.program).clone()
    }

    pub fn replace(
        &self,
        object: &Object,
        name: &str,
        prepare: impl FnOnce(&Loaded) -> Result<()>,
    ) -> Result<Loaded> {
        let (_alone, old) = (lock(&self.replacing), self.program().loaded);
        let program = old.reload(object)?.program(name)?;
        if let Some(fallback) = &self.fallback {
            prepare(&program.loaded).and_then(|()| fallback.replace(&program))?;
            *lock(&self.program) = program.clone();
            return Ok(program.loaded);
        }
        let (loaded, staged) =
            (program.loaded.clone(), self.dataplane.stage(Scope::All, program.pipeline(&self.socket_maps)?)?);
        prepare(&loaded)?;
        loaded.commit_pins()?;
        staged.install(|| {
            loaded.take_variables(&old);
            *lock(&self.program) = program;
        });
        Ok(loaded)
    }

    pub fn kernel_packets(&self) -> u64 {
        self.fallback.as_ref().map_or(0, |fallback| fallback.kernel_packets())
    }

    /// Tells the workers to end. It does not wait for them.
    pub fn stop(&self, ending: Ending) -> Result<()> {
        match (&self.fallback, ending) {
            (Some(fallback), _) => fallback.end(ending),
            (None, Ending::Leave(OnExit::Kernel)) => {
                return Err(Error::invalid(
                    "the kernel cannot run its program, for it was not started with `--on-exit kernel`",
                ));
            }
            (None, Ending::Leave(leave)) => self.dataplane.leave(leave),
            (None, Ending::Upgrade) => self.dataplane.leave(OnExit::Closed),
            (None, Ending::Usual) => {}
        }
        self.dataplane.stop();
        Ok(())
    }

    /// Serves new queues, tidies the maps and warns of losses, until the workers stop.
    fn keep_house(&self) {
        let (began, mut next_tidy) = (Instant::now(), Duration::from_millis(20));
        let mut unseen = if self.dataplane.has_interfaces() { DropReason::ALL.to_vec() } else { Vec::new() };
        while !self.dataplane.wait_for_stop(next_tidy.saturating_sub(began.elapsed()).min(HOUSEKEEPING.0)) {
            if let Some(fallback) = &self.fallback {
                if !fallback.keep_house(&self.dataplane) {
                    log::warn!("the program is no longer on any interface, so uxdp stops");
                    fallback.end(Ending::Usual);
                    self.dataplane.stop();
                }
            } else if let Err(error) = self.dataplane.serve_new_queues() {
                log::warn!("cannot serve a new queue: {error}");
            }
            if began.elapsed() >= next_tidy {
                self.program().loaded.tidy();
                let stats = self.dataplane.stats();
                for reason in unseen.extract_if(.., |reason| stats.drops(*reason) > 0) {
                    log::warn!(
                        "frames are being lost as `{}`; the counters have their number",
                        reason.name()
                    );
                }
                // Maps fill fastest at the start.
                next_tidy = began.elapsed() + began.elapsed().min(HOUSEKEEPING.1);
            }
        }
    }
}

impl Workers {
    pub(super) fn new(
        dataplane: Arc<DataPlane>,
        program: Program,
        socket_maps: Vec<String>,
        ports: String,
        fallback: Option<Box<dyn Fallback>>,
    ) -> Self {
        let running = Arc::new(Running {
            dataplane,
            program: program.into(),
            socket_maps,
            replacing: Mutex::default(),
            fallback,
        });
        Self { running, ports, server: None, housekeeper: None }
    }

    pub(super) fn dataplane(&self) -> &Arc<DataPlane> {
        &self.running.dataplane
    }

    pub(super) fn start_housekeeping(&mut self) -> Result<()> {
        let (running, thread) = (self.running.clone(), std::thread::Builder::new().name("uxdp-house".into()));
        self.housekeeper =
            Some(thread.spawn(move || running.keep_house()).map_err(Error::system("start a thread"))?);
        Ok(())
    }

    /// The counts so far, over all workers.
    pub fn stats(&self) -> Stats {
        let mut stats = self.dataplane().stats();
        stats.kernel_packets = self.running.kernel_packets();
        stats
    }

    /// Each worker's CPU, and its own counts.
    pub fn stats_by_cpu(&self) -> Vec<(u32, Stats)> {
        self.dataplane().telemetry().stats_by_cpu(self.dataplane().elapsed())
    }

    /// The program that runs now.
    pub fn program(&self) -> Program {
        self.running.program()
    }

    /// Loads `object`, and has every worker go on with its `program` from the next burst.
    ///
    /// A map with the name of a present one must have its shape, and keeps its contents, unless
    /// the object [resets](Object::reset_map) it. So do global variables. Constants and capacities
    /// that were set for the present object carry over, unless they are set for this one.
    /// `prepare` may fill the maps before the change. After any error the present program runs on.
    ///
    /// Programs in arrays, `DEVMAP`s and `CPUMAP`s are replaced by their namesakes, so those maps,
    /// like maps of maps, must be taken again from the result.
    ///
    /// It waits for every handler to return, so none may call it.
    ///
    /// # Errors
    /// If the object does not load, a map of the same name has another shape, or `prepare` fails. The old program then
    /// runs on.
    pub fn replace(
        &self,
        object: &Object,
        program: &str,
        prepare: impl FnOnce(&Loaded) -> Result<()>,
    ) -> Result<Loaded> {
        self.running.replace(object, program, prepare)
    }

    /// Waits until every port has ended or one has failed, and tells if that came before `timeout`.
    pub fn wait(&self, timeout: Duration) -> bool {
        self.dataplane().wait(timeout)
    }

    /// Returns the interfaces to the kernel, serves the frames that had already arrived, and closes
    /// the ports. Returns the first error that any worker met. [`Self::stats`] is final after this.
    ///
    /// [`Socket`](crate::Socket)s do their part in their next call, or when they are dropped.
    ///
    /// If the kernel is the fallback, it runs the program from then on, and no frame or state is lost.
    ///
    /// # Errors
    /// The first that any worker met.
    pub fn stop(&mut self) -> Result<()> {
        self.end(Ending::Usual)
    }

    /// Like [`Self::stop`], and says what the interfaces do afterwards.
    ///
    /// # Errors
    /// As [`Self::stop`], and if the interfaces cannot be left in that way.
    pub fn leave(&mut self, how: OnExit) -> Result<()> {
        self.end(Ending::Leave(how))
    }

    fn end(&mut self, ending: Ending) -> Result<()> {
        self.running.stop(ending)?;
        // First, because it may start workers.
        self.housekeeper.take().map(JoinHandle::join);
        let outcome = self.dataplane().join();
        self.server = None;
        outcome
    }

    /// Waits until every port has ended, as captures do, and returns the final counts.
    ///
    /// # Errors
    /// The first that any worker met, such as a damaged record of a capture.
    pub fn join(mut self) -> Result<Stats> {
        while !self.wait(Duration::from_secs(3600)) {}
        self.stop().map(|()| self.stats())
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        if let Err(error) = self.stop() {
            log::error!("{error}");
        }
    }
}

impl std::fmt::Debug for Workers {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Workers")
            .field("program", &self.program())
            .field("ports", &self.ports)
            .finish_non_exhaustive()
    }
}
