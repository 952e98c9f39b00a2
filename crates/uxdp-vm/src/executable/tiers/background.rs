//! The one thread on which a process compiles its hot paths.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, OnceLock};

use crate::Services;

/// What knows the workers' CPUs, and the work.
type Job = (Arc<Services>, Box<dyn FnOnce() + Send>);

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
            for (services, job) in waiting {
                services.avoid_runners();
                drop(services);
                IS_BUSY.store(true, SeqCst);
                job();
                IS_BUSY.store(false, SeqCst);
            }
        };
        let thread = std::thread::Builder::new().name("uxdp-tiers".into()).spawn(serve);
        thread.inspect_err(|error| log::warn!("no hot path will be compiled: {error}")).ok().map(|_| jobs)
    });
}

/// Has `job` run there, on other CPUs than the runners of `services` if the process has any.
pub fn run(services: Arc<Services>, job: impl FnOnce() + Send + 'static) {
    if let Some(jobs) = JOBS.get().and_then(Option::as_ref) {
        // Without the thread the general code simply goes on.
        _ = jobs.send((services, Box::new(job)));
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
