//! The small process that holds a command's seccomp listener, if the kernel is the fallback.
//!
//! A listener that closes fails its callers for good. So while there is no instance the keeper lets each call go on to
//! the kernel, and it hands the listener to the next one. It ends with the last process of the command.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use uxdp_control::Client;
use uxdp_io::OnExit;
use uxdp_maps::Errno;

use crate::Options;
use crate::in_flight::InFlight;
use crate::seccomp::{Listener, Reply};

/// How often it looks for a new instance.
const LOOK_EVERY: Duration = Duration::from_millis(100);

/// A descriptor that becomes readable when an instance's process has ended.
pub fn watch(instance: &Client) -> Option<OwnedFd> {
    pidfd_open(Pid::from_raw(instance.process()? as i32)?, PidfdFlags::empty()).ok()
}

struct Keeper<'a> {
    name: &'a str,
    listener: Listener,
    in_flight: &'a InFlight,
}

impl Keeper<'_> {
    /// Joins a new instance, if there is one with the kernel as its fallback.
    fn find(&self) -> Option<(Client, OwnedFd)> {
        let (client, options) =
            (Client::own(self.name).ok()??, Options::default().with_on_exit(Some(OnExit::Kernel)));
        let process = watch(&client)?;
        (client.join(serde_json::json!(options)).ok()? == Some(OnExit::Kernel)).then_some((client, process))
    }

    /// Lets the calls go on to the kernel, until the command ends or there is an instance again.
    fn pass_calls_on(&self) -> Option<OwnedFd> {
        let (begun, others) = self.in_flight.take();
        begun.into_iter().for_each(|id| self.listener.respond(id, Err(Errno::INTR)));
        others.for_each(|id| self.listener.respond(id, Ok(Reply::Continue)));
        std::thread::scope(|scope| {
            // A new instance answers only once it has compiled, and calls must not wait for that.
            let search = scope.spawn(|| {
                std::iter::repeat_with(|| std::thread::sleep(LOOK_EVERY))
                    .take_while(|()| !self.listener.is_over())
                    .find_map(|()| self.find())
            });
            while !search.is_finished() && !self.listener.is_over() {
                if let Some(call) = self.listener.next_within(LOOK_EVERY / 10) {
                    self.in_flight.note_taken(call.id);
                    self.listener.respond(call.id, Ok(Reply::Continue));
                }
            }
            let (client, process) = search.join().ok()??;
            // If this fails the instance has ended, as its process will show.
            _ = client.supervise(&[self.in_flight.as_fd(), self.listener.as_fd()]);
            Some(process)
        })
    }

    fn keep(&self, mut instance: OwnedFd) {
        loop {
            let mut waited =
                [PollFd::new(&instance, PollFlags::IN), PollFd::new(&self.listener, PollFlags::empty())];
            while poll(&mut waited, None) == Err(Errno::INTR) {}
            let Some(next) = (!self.listener.is_over()).then(|| self.pass_calls_on()).flatten() else {
                return;
            };
            instance = next;
        }
    }
}

/// Closes every descriptor but these, and opens the standard ones on nothing.
fn close_all_but(mut kept: [i32; 3]) -> io::Result<()> {
    let nothing = File::options().read(true).write(true).open("/dev/null")?;
    rustix::stdio::dup2_stdin(&nothing)
        .and(rustix::stdio::dup2_stdout(&nothing))
        .and(rustix::stdio::dup2_stderr(&nothing))?;
    drop(nothing);
    kept.sort_unstable();
    for (before, next) in [2].into_iter().chain(kept).zip(kept.into_iter().chain([i32::MAX])) {
        // SAFETY: the keeper never returns to the code that owns those descriptors. An empty range only fails.
        unsafe { libc::syscall(libc::SYS_close_range, before + 1, next - 1, 0) };
    }
    Ok(())
}

/// Starts a keeper for the instance `name`, whose process is `instance`. This process must have one thread.
pub fn start(name: &str, instance: OwnedFd, listener: &OwnedFd, in_flight: &InFlight) -> io::Result<()> {
    let listener = listener.try_clone()?;
    // SAFETY: with one thread, the child has all that the parent has in a usable state.
    match unsafe { libc::fork() } {
        ..0 => Err(io::Error::last_os_error()),
        0 => {
            // It runs on if it can have no session or name of its own.
            _ = (rustix::process::setsid(), rustix::thread::set_name(c"uxdp-keeper"));
            if close_all_but([instance.as_raw_fd(), listener.as_raw_fd(), in_flight.as_fd().as_raw_fd()])
                .is_ok()
            {
                Keeper { name, listener: Listener::new(listener), in_flight }.keep(instance);
            }
            // SAFETY: nothing of the parent's may be flushed or dropped here.
            unsafe { libc::_exit(0) }
        }
        _ => Ok(()),
    }
}
