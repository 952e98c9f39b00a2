//! The one thread on which a process compiles its hot paths.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc::{Sender, channel};

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// The workers' CPUs, and the work.
type Job = (Vec<u32>, Box<dyn FnOnce() + Send>);

/// Where it must share a CPU with a worker, it then gets about a quarter.
const NICENESS: i32 = 5;

static JOBS: OnceLock<Option<Sender<Job>>> = OnceLock::new();
static IS_BUSY: AtomicBool = AtomicBool::new(false);

/// Starts the thread if there is none, so that no worker has to.
pub fn prepare() {
    JOBS.get_or_init(|| {
        let (jobs, waiting) = channel::<Job>();
        let serve = move || {
            block_signals();
            // It can do its work at any priority.
            _ = rustix::process::nice(NICENESS);
            for (workers, job) in waiting {
                avoid(&workers);
                IS_BUSY.store(true, SeqCst);
                job();
                IS_BUSY.store(false, SeqCst);
            }
        };
        let thread = std::thread::Builder::new().name("uxdp-tiers".into()).spawn(serve);
        thread.inspect_err(|error| log::warn!("no hot path will be compiled: {error}")).ok().map(|_| jobs)
    });
}

/// Has `job` run there, on other CPUs than `workers` if the process has any.
pub fn run(workers: Vec<u32>, job: impl FnOnce() + Send + 'static) {
    if let Some(jobs) = JOBS.get().and_then(Option::as_ref) {
        // Without the thread the general code simply goes on.
        _ = jobs.send((workers, Box::new(job)));
    }
}

/// Whether a hot path is being compiled. A process that returns from `main` meanwhile waits for LLVM to finish.
pub fn is_compiling() -> bool {
    IS_BUSY.load(SeqCst)
}

/// The application has not asked for this thread, so its signals must go to its own.
fn block_signals() {
    // SAFETY: the set is a local that `sigfillset` initialises.
    unsafe {
        let mut all = std::mem::zeroed();
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_BLOCK, &all, std::ptr::null_mut());
    }
}

fn avoid(workers: &[u32]) {
    let Ok(all) = sched_getaffinity(Some(rustix::process::getpid())) else { return };
    let mut others = all;
    workers
        .iter()
        .map(|cpu| *cpu as usize)
        .filter(|cpu| *cpu < CpuSet::MAX_CPU)
        .for_each(|cpu| others.unset(cpu));
    // If the kernel refuses, the thread stays where it is.
    _ = sched_setaffinity(None, if others.count() > 0 { &others } else { &all });
}
