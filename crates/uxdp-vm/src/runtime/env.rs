//! One runner's state, which helpers share with compiled code.

use std::io;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, OnceLock};

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use uxdp_core::{BurstHints, Relocated};
use uxdp_maps::{Collector, Guard, Map, lock};

use super::edges::EdgeProfile;
use super::helpers::{self, Helper};
use super::sandbox::Sandbox;
use super::timers::Timers;
use crate::clock::{Clock, now};
use crate::network::{Network, RouteCache};

/// The most tail calls for one packet.
pub const MAX_TAIL_CALLS: u32 = 33;
/// The most steps of `bpf_loop` or a number iterator.
pub const MAX_LOOPS: u32 = 8 << 20;
/// What the random generator (wyrand) adds to its state at each step.
pub const RANDOM_STEP: u64 = 0x2d35_8dcc_aa6c_78a5;
/// What it mixes into the state for the second factor.
pub const RANDOM_XOR: u64 = 0x8bb8_4b93_962e_acc9;

/// What the programs of one object, and of those that replace it, share besides their maps.
#[derive(Default)]
pub struct Services {
    pub(crate) timers: Arc<Timers>,
    pub(crate) network: OnceLock<Arc<Network>>,
    /// The CPU of each runner.
    pub(crate) runner_cpus: Mutex<Vec<u32>>,
}

impl Services {
    /// The same timers, for runners in another network namespace.
    pub fn for_another_network(&self) -> Self {
        Self { timers: self.timers.clone(), ..Self::default() }
    }

    /// Lets programs have timers in these maps, until the maps are [withdrawn](Self::withdraw).
    pub fn admit(&self, maps: impl Iterator<Item = Map>) {
        self.timers.admit(maps.collect());
    }

    /// Undoes [`Self::admit`]. After the last, timers let go of the programs and maps that they hold.
    pub fn withdraw(&self, maps: impl Iterator<Item = Map>) {
        self.timers.withdraw(&maps.collect::<Vec<_>>());
    }

    /// Whether any timer is waiting to fire.
    #[inline]
    pub fn has_timers(&self) -> bool {
        self.timers.any_armed()
    }

    /// Fires the timers that are due, for a caller that has no runner.
    pub fn run_timers(self: &Arc<Self>) -> io::Result<()> {
        let (mut env, mut participant) = (Env::new(0, self.clone())?, Collector::local()?.register()?);
        let time = now(libc::CLOCK_MONOTONIC);
        while env.run_timers(&participant.pin(), time) {}
        Ok(())
    }

    /// Keeps the calling thread off the runners' CPUs, if the process has others.
    pub fn avoid_runners(&self) {
        let Ok(all) = sched_getaffinity(Some(rustix::process::getpid())) else { return };
        let mut others = all;
        lock(&self.runner_cpus)
            .iter()
            .map(|cpu| *cpu as usize)
            .filter(|cpu| *cpu < CpuSet::MAX_CPU)
            .for_each(|cpu| others.unset(cpu));
        // If the kernel refuses, the thread stays where it is.
        _ = sched_setaffinity(None, if others.count() > 0 { &others } else { &all });
    }

    /// Starts what `program` will need: the mirror of the calling thread's network namespace.
    pub fn prepare(&self, program: &Relocated) -> io::Result<()> {
        let needs_network =
            helpers::used(program).any(|helper| matches!(helper, Ok(Helper::FibLookup | Helper::CheckMtu)));
        if needs_network && self.network.get().is_none() {
            // If another thread got there first, its mirror serves as well.
            _ = self.network.set(Network::follow()?);
        }
        Ok(())
    }
}

/// The second argument of all compiled code.
#[repr(C)]
pub struct Env {
    /// `bpf_get_smp_processor_id`, which is always below the number of possible CPUs.
    pub cpu: u32,
    /// `bpf_get_numa_node_id`.
    pub numa_node: u32,
    /// `xdp_md.ingress_ifindex`.
    pub ingress_ifindex: u32,
    /// `xdp_md.rx_queue_index`.
    pub rx_queue: u32,
    /// `xdp_md.egress_ifindex`.
    pub egress_ifindex: u32,
    /// What a spin lock holds while this process has it.
    pub process: u32,
    /// The tail calls made for the present packet.
    pub tail_calls: u32,
    /// What the last subprogram left in r2.
    pub high_half: u64,
    /// The random generator's state.
    pub random: u64,
    /// The monotonic, boot and TAI clocks.
    pub clocks: [Clock; 3],
    /// The last reading of `bpf_jiffies64`, and how many more calls of this burst may return it.
    pub jiffies: [u64; 2],
    /// What this runner knows of the routes.
    pub routes: RouteCache,
    /// Where instrumented code counts. No stored code knows of it.
    pub edges: Option<Box<EdgeProfile>>,
    pub(crate) collector: &'static Collector,
    pub(crate) services: Arc<Services>,
    /// The interpreter's permissions, while it is in a helper.
    pub(crate) sandbox: Option<NonNull<Sandbox>>,
    /// The timer whose callback is running, or zero.
    pub(crate) running_timer: u32,
    /// What the coarse clock shows, if the clocks are stopped.
    pub(crate) stopped_time: Option<u64>,
    /// An address on the runner's stack above all that its program puts there, or zero.
    pub(crate) stack_top: usize,
    /// What the port has told of the burst's frames.
    pub hints: BurstHints,
}

// SAFETY: the only pointer is set and cleared within one helper call.
unsafe impl Send for Env {}

impl Env {
    /// The state for a runner that counts as `cpu`. It shows programs what a test run does.
    pub fn new(cpu: u32, services: Arc<Services>) -> io::Result<Self> {
        if cpu >= uxdp_maps::possible_cpus() {
            return Err(io::Error::other(format!("this machine has no CPU {cpu}")));
        }
        let mut seed = [0; 8];
        rustix::rand::getrandom(&mut seed, rustix::rand::GetRandomFlags::empty())?;
        Ok(Self {
            cpu,
            numa_node: uxdp_maps::numa_node(cpu),
            ingress_ifindex: 1,
            rx_queue: 0,
            egress_ifindex: 0,
            process: std::process::id(),
            tail_calls: 0,
            high_half: 0,
            random: u64::from_ne_bytes(seed),
            clocks: Clock::all(),
            jiffies: [0; 2],
            routes: RouteCache::default(),
            edges: None,
            collector: Collector::local()?,
            services,
            sandbox: None,
            running_timer: 0,
            stopped_time: None,
            stack_top: 0,
            hints: BurstHints::default(),
        })
    }

    /// Stops the clocks and seeds the random numbers, so that two runs can be compared.
    pub fn make_repeatable(&mut self) {
        self.random = 1;
        self.stop_clocks(1 << 40);
    }

    /// Has every clock show this many nanoseconds from now on.
    pub fn stop_clocks(&mut self, time: u64) {
        self.stopped_time = Some(time);
        for clock in &mut self.clocks {
            (clock.nanoseconds, clock.rate, clock.lease, clock.last) = (time, 0, u64::MAX, 0);
        }
    }

    /// Lets the helpers tell the stack of the program that `run` calls from memory that others may write.
    #[inline]
    pub(crate) fn marking_stack<T>(&mut self, run: impl FnOnce(&mut Self) -> T) -> T {
        let mark = 0u8;
        self.jiffies[1] = 0;
        self.stack_top = (&raw const mark).addr();
        let result = run(self);
        self.stack_top = 0;
        result
    }

    /// Whether any timer is waiting for a runner to fire it.
    #[inline]
    pub fn has_due_timers(&self) -> bool {
        self.services.timers.is_any_due()
    }

    /// Runs some callbacks of the timers that were due at `time`, and tells if more are.
    pub(crate) fn run_timers(&mut self, _pinned: &Guard<'_>, time: u64) -> bool {
        self.jiffies[1] = 0;
        Arc::clone(&self.services.timers).fire_due(self, time)
    }
}
