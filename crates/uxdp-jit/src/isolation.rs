//! Runs what may crash in a process of its own. LLVM trusts the bitcode that it reads.

use std::cell::Cell;
use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Once, PoisonError, RwLock, RwLockReadGuard};

use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::{Pid, Resource, Rlimit, WaitOptions, setrlimit, waitpid};

const SECONDS: u32 = 120;
const MORE_MEMORY: u64 = 4 << 30;
/// The last byte of a whole answer.
const SUCCESS: u8 = 1;
const FAILURE: u8 = 2;

static LLVM: RwLock<()> = RwLock::new(());

thread_local! {
    /// Whether this is a thread of the compiler's.
    pub(crate) static IS_IN_LLVM: Cell<bool> = const { Cell::new(false) };
}

/// A child must not start while another thread may hold one of LLVM's own locks.
pub(crate) fn use_llvm() -> RwLockReadGuard<'static, ()> {
    LLVM.read().unwrap_or_else(PoisonError::into_inner)
}

/// Makes the process's exit wait for a compile in the background, because LLVM's exit handlers free what that uses.
pub(crate) fn wait_for_llvm_at_exit() {
    extern "C" fn wait() {
        static ONCE: Once = Once::new();
        // LLVM itself exits on a fatal error, and would then wait for its own thread.
        if !IS_IN_LLVM.get() {
            ONCE.call_once(|| std::mem::forget(LLVM.write()));
        }
    }
    struct Waiter;
    impl Drop for Waiter {
        fn drop(&mut self) {
            wait();
        }
    }
    thread_local!(static WAITER: Waiter = const { Waiter });
    static REGISTRATIONS: AtomicUsize = AtomicUsize::new(0);

    // The destructors of the thread that exits run before any handler.
    if rustix::thread::gettid() == rustix::process::getpid() {
        WAITER.with(|_| ());
    }
    // Otherwise the newest handler runs first, and LLVM adds more during its first compiles.
    if REGISTRATIONS.fetch_add(1, Relaxed) < 16 {
        // SAFETY: the handler is a plain function, which lives as long as the process.
        unsafe { libc::atexit(wait) };
    }
}

fn limit_child(complaints: &File) {
    let statm = std::fs::read_to_string("/proc/self/statm").unwrap_or_default();
    let data =
        statm.split(' ').nth(5).and_then(|pages| Some(pages.parse::<u64>().ok()? * 4096 + MORE_MEMORY));
    // The child can do its work without these three.
    _ = setrlimit(Resource::Data, Rlimit { current: data, maximum: data });
    _ = setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) });
    _ = rustix::stdio::dup2_stderr(complaints);
    // SAFETY: the default action involves no code of this process, and zeros are an empty set.
    unsafe {
        libc::signal(libc::SIGALRM, libc::SIG_DFL);
        libc::sigprocmask(libc::SIG_SETMASK, &std::mem::zeroed(), std::ptr::null_mut());
        libc::alarm(SECONDS);
    }
}

/// Runs `task` in a copy of this process, with limits on its time and memory. The error is its own,
/// or the first line that it printed, or says that it died.
pub fn isolated(task: impl FnOnce() -> Result<Vec<u8>, String>) -> Result<Vec<u8>, String> {
    let run = || {
        let [answer, complaints] =
            [(); 2].map(|()| memfd_create("uxdp-isolated", MemfdFlags::CLOEXEC).map(File::from));
        let (mut answer, complaints) = (answer?, complaints?);
        let alone = LLVM.write().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: the child has the C library's allocator and LLVM to itself, and never returns.
        // Should it wait for another thread's lock all the same, its alarm ends it.
        let child = unsafe { libc::fork() };
        if child == 0 {
            IS_IN_LLVM.set(true);
            limit_child(&complaints);
            // If the write fails, the parent sees no answer and says so.
            _ = match catch_unwind(AssertUnwindSafe(task)) {
                Ok(Ok(bytes)) => answer.write_all(&[&bytes[..], &[SUCCESS]].concat()),
                Ok(Err(why)) => answer.write_all(&[why.as_bytes(), &[FAILURE]].concat()),
                Err(_) => Ok(()),
            };
            // SAFETY: it ends the child, and runs none of the parent's exit handlers.
            unsafe { libc::_exit(0) }
        }
        drop(alone);
        let child = Pid::from_raw(child.max(0)).ok_or_else(io::Error::last_os_error)?;
        // It fails, after the wait, in a process that ignores SIGCHLD.
        _ = rustix::io::retry_on_intr(|| waitpid(Some(child), WaitOptions::empty()));
        let contents = |mut file: File| {
            let mut bytes = Vec::new();
            file.rewind().and_then(|()| file.read_to_end(&mut bytes)).map(|_| bytes)
        };
        io::Result::Ok((contents(answer)?, contents(complaints)?))
    };
    let (mut answer, complaints) = run().map_err(|error| format!("cannot start a process: {error}"))?;
    match answer.pop() {
        Some(SUCCESS) if complaints.is_empty() => Ok(answer),
        Some(FAILURE) => Err(String::from_utf8_lossy(&answer).into()),
        _ => {
            let complaints = String::from_utf8_lossy(&complaints);
            let first = complaints.lines().find(|line| !line.is_empty());
            Err(format!(
                "{:.300}",
                first.unwrap_or("it crashed, or took too long").trim_start_matches("error: ")
            ))
        }
    }
}
