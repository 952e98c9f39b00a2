//! Signals: passing them between a command and whoever started it, and ending an instance by one.

use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::{ExitCode, ExitStatus};

use libc::{c_int, sigset_t};
use rustix::process::{Pid, Resource, Rlimit, WaitOptions};

/// A set of signals.
#[derive(Clone, Copy)]
pub struct Mask(sigset_t);

impl Mask {
    fn of(signals: impl IntoIterator<Item = c_int>) -> Self {
        // SAFETY: zeros are an empty set, and a wrong number only fails.
        unsafe {
            let mut set = std::mem::zeroed();
            signals.into_iter().for_each(|signal| _ = libc::sigaddset(&mut set, signal));
            Self(set)
        }
    }

    pub fn all() -> Self {
        Self::of(1..=libc::SIGRTMAX())
    }

    /// Changes the calling thread's blocked signals, and returns those that were.
    fn apply(self, how: c_int) -> Self {
        let mut before = self;
        // SAFETY: both are sets.
        unsafe { libc::pthread_sigmask(how, &self.0, &mut before.0) };
        before
    }

    pub fn block(self) -> Self {
        self.apply(libc::SIG_BLOCK)
    }

    /// Blocks exactly these.
    pub fn restore(self) {
        self.apply(libc::SIG_SETMASK);
    }

    /// Takes the next of these signals, which must be blocked.
    fn wait(self) -> Option<libc::siginfo_t> {
        // SAFETY: zeros are valid for the structure, which the call fills.
        unsafe {
            let mut info = std::mem::zeroed();
            (libc::sigwaitinfo(&self.0, &mut info) > 0).then_some(info)
        }
    }
}

pub fn restore_default(signal: c_int) {
    // SAFETY: the default action involves no code of this process.
    unsafe { libc::signal(signal, libc::SIG_DFL) };
}

/// Lets a signal do to this process what it does by default.
fn suffer(signal: c_int) {
    restore_default(signal);
    let blocked = Mask::of([signal]).apply(libc::SIG_UNBLOCK);
    // SAFETY: it has no handler.
    unsafe { libc::raise(signal) };
    blocked.restore();
}

/// Waits for a child, and passes signals on to it. Every thread must have [all](Mask::all) blocked.
pub fn wait_for(child: Pid) -> io::Result<ExitStatus> {
    // SAFETY: it only returns a number. That is zero, which rustix cannot represent, if the session
    // has no leader or has it in an outer process namespace.
    let is_leader = unsafe { libc::getsid(0) } == rustix::process::getpid().as_raw_pid();
    loop {
        match rustix::process::waitpid(Some(child), WaitOptions::NOHANG | WaitOptions::UNTRACED)? {
            Some((_, status)) if !status.stopped() => return Ok(ExitStatus::from_raw(status.as_raw())),
            // A shell must see its job stop. A debugger's SIGSTOP is between it and the child.
            Some((_, status)) => status
                .stopping_signal()
                .into_iter()
                .filter(|signal| *signal != libc::SIGSTOP)
                .for_each(suffer),
            None => {}
        }
        let Some(info) = Mask::all().wait() else { continue };
        // The terminal signals the child by itself, but tells only a session's leader that it has hung up.
        let is_for_child = match info.si_code {
            // SAFETY: a signal from a process has its sender.
            ..=0 => ![child, rustix::process::getpid()]
                .map(|own| own.as_raw_pid())
                .contains(&unsafe { info.si_pid() }),
            _ => is_leader && matches!(info.si_signo, libc::SIGHUP | libc::SIGCONT),
        };
        if is_for_child {
            // SAFETY: the child has not been waited for, so the number is still its own.
            unsafe { libc::kill(child.as_raw_pid(), info.si_signo) };
        }
    }
}

/// Ends this process by the signal that ended a child, or returns the child's exit code.
pub fn imitate(status: ExitStatus) -> ExitCode {
    if let Some(signal) = status.signal() {
        // The child has left its own core.
        _ = rustix::process::setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) });
        suffer(signal);
    }
    ExitCode::from(status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8)
}

/// SIGTERM, SIGINT and SIGHUP, which wait until they are [handled](Self::handle).
pub struct Termination(Mask);

impl Termination {
    /// It must come before any other thread is started.
    pub fn defer() -> Self {
        let signals = Mask::of([libc::SIGTERM, libc::SIGINT, libc::SIGHUP]);
        signals.block();
        Self(signals)
    }

    /// Calls `end` at each but SIGHUP, which a service manager sends to ask for a reload.
    pub fn handle(self, end: impl Fn() + Send + 'static) {
        std::thread::spawn(move || {
            loop {
                match self.0.wait() {
                    Some(info) if info.si_signo == libc::SIGHUP => {
                        log::warn!("SIGHUP is ignored, for there is nothing to read again")
                    }
                    Some(_) => end(),
                    None => {}
                }
            }
        });
    }
}
