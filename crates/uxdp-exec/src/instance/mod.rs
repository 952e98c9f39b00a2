//! The process that serves control planes, for as long as anything of theirs lives.

mod placement;

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, RwLock};
use uxdp_core::kernel::sys;
use uxdp_core::{Action, Error};
use uxdp_dataplane::Switch;
use uxdp_io::{Counters, DropReason, OnExit};
use uxdp_mirror::{
    DispatchTable, Engine, Holding, Mirror, Namespace, Owner, Registry, Settings, kernel, netns,
};

use crate::{Options, seccomp};
use placement::Newest;

const FAILS_OPEN: &str = "if this instance dies, traffic passes unfiltered; \
    start it with `--on-exit kernel` to have the kernel run the programs then, or say `--on-exit open`";
const TICK: Duration = Duration::from_millis(50);
const TICKS_BETWEEN_CHORES: u32 = 20;
const SEARCH_EVERY: Duration = Duration::from_secs(1);
/// How late a timer may fire that has no worker.
const TIMERS_EVERY: Duration = Duration::from_millis(1);
/// How long a new instance waits for the command that started it.
const FIRST_VISIT: Duration = Duration::from_secs(10);
/// How long the kernel may take to free a dead program's maps.
const MAPS_LINGER: Duration = Duration::from_millis(200);

#[derive(Default)]
struct Life {
    /// The commands that are connected.
    guests: usize,
    has_had_guests: bool,
    /// Those of all commands, which their children may keep in use.
    listeners: Vec<Arc<seccomp::Listener>>,
    last_loss: Option<Instant>,
    is_ending: bool,
    /// What the interfaces are to do afterwards, if that was said.
    leave: Option<OnExit>,
}

pub struct Instance {
    pub options: Options,
    pub settings: Settings,
    pub mirror: Arc<Mirror>,
    /// What the record of each program says of this instance.
    pub owner: Owner,
    pub began: Instant,
    /// Read-locked for each call, so that none is answered after the maps have gone back to the kernel.
    pub serving: RwLock<()>,
    /// The counters of what no worker does, by CPU, and the number of packets in test runs.
    pub own_counters: Mutex<(Vec<Option<Arc<Counters>>>, u64)>,
    /// Read-locked while a program is loaded, and write-locked while any move to the kernel.
    pub placement: RwLock<()>,
    pub newest: Mutex<Newest>,
    namespaces: Mutex<Vec<Arc<Namespace>>>,
    life: Mutex<Life>,
    ended: Condvar,
}

/// Keeps an instance from ending.
pub struct Guest<'a>(&'a Instance);

impl Drop for Guest<'_> {
    fn drop(&mut self) {
        self.0.life.lock().guests -= 1;
    }
}

impl Instance {
    /// `socket` is where it listens, and `switch` that of an earlier instance whose programs it takes up.
    pub fn new(options: Options, socket: String, switch: Option<u32>) -> Result<Self, Error> {
        let failed = Error::system("make the kernel the fallback");
        let switch = options
            .falls_back
            .then(|| switch.map_or_else(Switch::new, Switch::by_id).map(Arc::new))
            .transpose()
            .map_err(&failed)?;
        let settings = Settings {
            dpdk: options.dpdk,
            policy: options.policy()?,
            polling: options.polling.unwrap_or_default(),
            cpus: options.cpus.clone().unwrap_or_default(),
            warning: (options.on_exit().is_none() && !options.dpdk).then_some(FAILS_OPEN),
            yields_to_kernel: options.yields_to_kernel(),
            ..Settings::default()
        };
        let owner = Owner {
            instance: Some((socket, serde_json::json!(options))),
            on_exit: settings.policy.on_exit,
            switch: switch.as_ref().map(|switch| kernel::id(switch.array())).transpose().map_err(&failed)?,
            ..Owner::default()
        };
        let registry = Registry::new(Engine::Jit(options.hot_path.unwrap_or_default()), switch);
        Ok(Self {
            mirror: Mirror::start(registry).map_err(Error::system("start a thread"))?,
            options,
            settings,
            owner,
            began: Instant::now(),
            serving: RwLock::default(),
            own_counters: (vec![None; uxdp_maps::possible_cpus() as usize], 0).into(),
            placement: RwLock::default(),
            newest: Mutex::default(),
            namespaces: Mutex::default(),
            life: Mutex::default(),
            ended: Condvar::new(),
        })
    }

    /// Lets a command in, unless the instance is ending.
    pub fn welcome(&self) -> Option<Guest<'_>> {
        let mut life = self.life.lock();
        (!life.is_ending).then(|| {
            (life.guests, life.has_had_guests) = (life.guests + 1, true);
            Guest(self)
        })
    }

    /// The tables of its namespaces, and those of earlier instances that its programs have.
    pub fn dispatch_tables(&self) -> Vec<Arc<DispatchTable>> {
        let of_programs =
            self.mirror.registry.programs().into_iter().filter_map(|program| program.dispatch.clone());
        let mut tables: Vec<_> =
            self.namespaces().iter().map(|namespace| namespace.dispatch.clone()).chain(of_programs).collect();
        tables.sort_unstable_by_key(Arc::as_ptr);
        tables.dedup_by_key(|table| Arc::as_ptr(table));
        tables
    }

    pub fn add_listener(&self, listener: Arc<seccomp::Listener>) {
        self.life.lock().listeners.push(listener);
    }

    pub fn namespaces(&self) -> Vec<Arc<Namespace>> {
        self.namespaces.lock().clone()
    }

    /// The namespace for a network namespace.
    pub fn namespace(&self, file: File) -> io::Result<Arc<Namespace>> {
        let (identity, mut namespaces) = (file.metadata()?.ino(), self.namespaces.lock());
        if let Some(namespace) = namespaces.iter().find(|namespace| namespace.identity == identity) {
            return Ok(namespace.clone());
        }
        let services = Arc::new(self.mirror.registry.services.for_another_network());
        let namespace = Namespace::start(&self.mirror, self.settings.clone(), services, file, identity)?;
        namespace
            .prepare(self.mirror.registry.programs().iter().map(|program| program.compilation.program()))?;
        namespaces.push(namespace.clone());
        Ok(namespace)
    }

    /// `leave` says what the interfaces do afterwards.
    pub fn end(&self, leave: Option<OnExit>) {
        let life = &mut *self.life.lock();
        (life.is_ending, life.leave) = (true, life.leave.or(leave));
        self.ended.notify_all();
    }

    pub fn is_ending(&self) -> bool {
        self.life.lock().is_ending
    }

    pub fn collect(&self, thoroughly: bool) {
        if self.mirror.registry.collect(thoroughly) {
            self.life.lock().last_loss = Some(Instant::now());
        }
        let unused: Vec<_> = self
            .namespaces
            .lock()
            .extract_if(.., |namespace| {
                Arc::strong_count(namespace) == 1
                    && Arc::strong_count(&namespace.dispatch) == 1
                    && !namespace.is_in_use()
            })
            .collect();
        drop(unused);
    }

    fn has_commands(&self, life: &mut Life) -> bool {
        life.listeners.retain(|listener| !listener.is_over());
        life.guests > 0
            || !life.listeners.is_empty()
            || (!life.has_had_guests && self.began.elapsed() < FIRST_VISIT)
    }

    /// Ends the instance if nothing lives in it, and tells if it is ending.
    fn end_if_empty(&self) -> bool {
        let mut life = self.life.lock();
        if !self.has_commands(&mut life) && self.mirror.registry.is_empty() {
            life.is_ending = true;
            self.ended.notify_all();
        }
        life.is_ending
    }

    /// Catches up with what a command has done, and tells if the instance ends with it.
    pub fn settle(&self) -> bool {
        self.namespaces().iter().for_each(|namespace| namespace.settle());
        self.resolve_conflicts();
        loop {
            self.collect(true);
            let is_ending = self.end_if_empty();
            let mut life = self.life.lock();
            let maps_may_go = life.last_loss.is_some_and(|loss| loss.elapsed() < MAPS_LINGER);
            if is_ending
                || !maps_may_go
                || self.has_commands(&mut life)
                || !self.mirror.registry.programs().is_empty()
            {
                return is_ending;
            }
            drop(life);
            std::thread::sleep(MAPS_LINGER / 40);
        }
    }

    /// Counts the frames that steering programs have dropped, and tells if any came from an interface without workers.
    fn count_strays(&self) -> bool {
        let too_large = self
            .mirror
            .registry
            .switch
            .as_ref()
            .map(|switch| (DropReason::TooLarge, switch.take_too_large()));
        let tables = self.dispatch_tables();
        let strays: Vec<_> = tables
            .iter()
            .flat_map(|table| table.take_strays())
            .chain(too_large)
            .filter(|(_, count)| *count > 0)
            .collect();
        for (reason, count) in &strays {
            let (counters, _) = &mut *self.own_counters.lock();
            counters[0].get_or_insert_with(|| self.settings.telemetry.lend(0)).add_drops(*reason, *count);
        }
        strays.iter().any(|(reason, _)| *reason == DropReason::Device)
    }

    /// Finds programs in namespaces where no command has made a call: an interface may have moved there.
    pub fn search(&self) {
        for file in netns::all().filter(|file| Namespace::is_needed(&self.mirror.registry, file)) {
            match self.namespace(file) {
                Ok(namespace) => namespace.settle(),
                Err(error) => log::error!("cannot serve a network namespace: {error}"),
            }
        }
    }

    /// Looks after it until nothing lives in it, or it is stopped.
    pub fn keep_house(&self) {
        let (mut has_strays, mut searched) = (false, None::<Instant>);
        for tick in (0..TICKS_BETWEEN_CHORES).cycle().take_while(|_| !self.end_if_empty()) {
            has_strays |= self.count_strays() | self.mirror.take_lost_track();
            if has_strays && searched.is_none_or(|last| last.elapsed() > SEARCH_EVERY) {
                self.search();
                (has_strays, searched) = (false, Some(Instant::now()));
            }
            self.ended.wait_while_for(&mut self.life.lock(), |life| !life.is_ending, TICK);
            self.collect(tick == 0);
            self.resolve_conflicts();
            if tick == 0 {
                self.mirror.registry.maps().iter().for_each(|map| map.raw.use_huge_pages());
            }
        }
    }

    /// Fires the timers while there is no worker to do so.
    pub fn fire_timers(&self) -> io::Result<()> {
        let services = &self.mirror.registry.services;
        loop {
            let has_timers =
                services.has_timers() && !self.namespaces().iter().any(|namespace| namespace.has_workers());
            if has_timers {
                services.run_timers()?;
            }
            std::thread::sleep(if has_timers { TIMERS_EVERY } else { TICK });
        }
    }

    /// Gives the interfaces, and the contents of maps that outlive the instance, back to the kernel.
    pub fn close(&self) {
        std::mem::forget(self.serving.write());
        let default = if self.options.falls_back { OnExit::Kernel } else { OnExit::Open };
        let leave = self.life.lock().leave.unwrap_or(default);
        std::mem::forget(self.mirror.obstruct("the instance is ending"));
        self.mirror
            .registry
            .switch
            .iter()
            .for_each(|switch| switch.set_afterwards((leave == OnExit::Closed).then_some(Action::Drop)));
        self.namespaces().iter().for_each(|namespace| namespace.close(leave == OnExit::Open));
        for map in self.mirror.registry.maps() {
            map.relay.iter().for_each(|relay| relay.lock().flush());
            let is_wanted = || kernel::exists(sys::MAP_GET_NEXT_ID, map.description.id);
            if map.holding == Holding::Own
                && let Err(error) = map.write_back()
                && is_wanted()
            {
                log::warn!("the kernel's {map} keeps its old contents: {error}");
            }
        }
    }
}
