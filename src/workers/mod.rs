//! Pinned threads that feed a program from ports.

mod application;
mod attachment;
mod cpus;
mod mailbox;
mod plane;
mod router;
mod socket;
mod team;
mod timekeeper;
mod worker;

pub use application::WorkerHandle;
pub use attachment::Attachment;
pub use cpus::check as check_cpus;
pub use cpus::default_cpu;
pub(crate) use cpus::{allowed_cpus, on_cpu, pin};
pub use plane::{Ledger, Plane};
pub use socket::Socket;
pub(crate) use team::Team;
pub(crate) use worker::Worker;

use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use crate::control::{Listener, Running, Server};
use crate::{Loaded, Object, Program, Result, Stats};

/// Running workers. Dropping this stops them, joins them and closes their ports.
#[must_use = "dropping the workers stops them"]
pub struct Workers {
    pub(crate) team: Arc<Team>,
    threads: Vec<JoinHandle<()>>,
    /// What their ports are, for `uxdp list`.
    ports: String,
    server: Option<Server>,
}

impl Workers {
    /// The counts so far, over all workers.
    pub fn stats(&self) -> Stats {
        self.team.stats()
    }

    /// Each worker's CPU, and its own counts.
    pub fn stats_by_cpu(&self) -> Vec<(u32, Stats)> {
        self.team.stats_by_cpu()
    }

    /// The program that runs now.
    pub fn program(&self) -> Program {
        self.team.program()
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
    pub fn replace(
        &self,
        object: &Object,
        program: &str,
        prepare: impl FnOnce(&Loaded) -> Result<()>,
    ) -> Result<Loaded> {
        self.team.replace(object, program, prepare)
    }

    /// Makes the workers an instance of this name, which `uxdp stats`, `top`, `profile`, `map`, `dump`,
    /// `replace` and `stop` can reach until they are stopped here. Only this user and root can.
    pub fn listen(&mut self, name: &str) -> Result<()> {
        let service = Running::in_application(self, self.ports.clone());
        self.server = Some(Listener::bind(name)?.serve(service)?);
        Ok(())
    }

    /// Waits until every port has ended or one has failed, and tells if that came before `timeout`.
    pub fn wait(&self, timeout: Duration) -> bool {
        self.team.wait(timeout)
    }

    /// Returns the interfaces to the kernel, serves the frames that had already arrived, and closes
    /// the ports. Returns the first error that any worker met. [`Self::stats`] is final after this.
    ///
    /// [`Socket`]s do their part in their next call, or when they are dropped.
    pub fn stop(&mut self) -> Result<()> {
        self.team.stop();
        self.threads.drain(..).for_each(|thread| _ = thread.join());
        self.server = None;
        self.team.conclude()
    }

    /// Waits until every port has ended, as captures do, and returns the final counts.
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
