//! Runs a command under an instance, which it starts if there is none.

use std::io::{self, IoSlice, IoSliceMut, Read};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixDatagram;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitStatus, Stdio};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags,
};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use rustix::thread::CapabilitySet;
use serde::Deserialize;
use uxdp_control::{Client, FOLDER_VARIABLE};
use uxdp_io::OnExit;

use crate::in_flight::InFlight;
use crate::log_buffer::{FAREWELL, Line, PREFIX};
use crate::signals::{self, Mask};
use crate::{Options, calls, keeper, seccomp};

/// How long an instance may take to end and make way for another.
const TIMEOUT: Duration = Duration::from_secs(60);
/// Tells a `uxdp exec` inside the command which instance serves it already.
const INSTANCE_VARIABLE: &str = "UXDP_EXEC";

/// Why a command was not run.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum LaunchError {
    #[error(
        "`uxdp exec` needs root, or CAP_SYS_ADMIN, CAP_SYS_PTRACE, CAP_NET_ADMIN, CAP_NET_RAW and CAP_IPC_LOCK; the command may drop them"
    )]
    Privileges,
    #[error("{0}")]
    Instance(String),
    #[error(transparent)]
    Control(#[from] uxdp_core::Error),
    #[error(
        "cannot intercept the command's calls: {0}; that needs Linux 5.19, and no other seccomp supervisor or `uxdp exec` around this process"
    )]
    Filter(io::Error),
    /// The program is missing, or cannot be run.
    #[error(transparent)]
    Command(io::Error),
    #[error("cannot start a process: {0}")]
    System(#[from] io::Error),
}

/// Makes `command` start a process that has nothing to do with this one's terminal and descriptors.
fn detach(command: &mut Command) -> io::Result<()> {
    if let Some(folder) = std::env::var_os(FOLDER_VARIABLE) {
        command.env(FOLDER_VARIABLE, std::path::absolute(folder)?);
    }
    command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped());
    // SAFETY: between fork and exec it only makes system calls.
    unsafe {
        command.pre_exec(|| {
            libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC);
            Ok(rustix::process::setsid().map(drop)?)
        })
    };
    Ok(())
}

/// Returns the connection, and what the instance does on a crash if it says so.
fn join(
    name: &str,
    options: &Options,
    mut instance: Command,
) -> Result<(Client, Option<OnExit>), LaunchError> {
    detach(&mut instance)?;
    let (began, mut complaint) = (Instant::now(), String::new());
    loop {
        match Client::own(name)?
            .map(|client| client.join(serde_json::json!(options)).map(|on_exit| (client, on_exit)))
        {
            // It was just ending.
            Some(Err(uxdp_core::Error::System { .. })) if began.elapsed() < TIMEOUT => {
                std::thread::sleep(Duration::from_millis(5))
            }
            Some(joined) => {
                complaint
                    .lines()
                    .filter(|line| line.starts_with(PREFIX))
                    .for_each(|line| log::warn!("{line}"));
                return Ok(joined?);
            }
            // A complaint means nothing if another command has started the instance at the same time.
            None if complaint.is_empty() && began.elapsed() < TIMEOUT => {
                instance
                    .spawn()?
                    .stderr
                    .take()
                    .map(|mut errors| errors.read_to_string(&mut complaint))
                    .transpose()?;
            }
            None if complaint.is_empty() => {
                return Err(LaunchError::Instance("the instance does not start".into()));
            }
            None => return Err(LaunchError::Instance(complaint.trim().trim_start_matches("error: ").into())),
        }
    }
}

/// Sends the listener, or the error number of the attempt to make one. It allocates nothing.
fn send_listener(socket: &UnixDatagram, listener: &io::Result<OwnedFd>) -> io::Result<()> {
    let errno = listener.as_ref().err().and_then(io::Error::raw_os_error).unwrap_or(0).to_ne_bytes();
    let (mut space, fd) =
        ([MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))], listener.as_ref().ok().map(AsFd::as_fd));
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(fd.as_slice()));
    Ok(rustix::net::sendmsg(socket, &[IoSlice::new(&errno)], &mut control, SendFlags::empty()).map(drop)?)
}

fn receive_listener(socket: &UnixDatagram) -> Result<OwnedFd, LaunchError> {
    let (mut errno, mut space) = ([0; 4], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
    let (mut control, flags) =
        (RecvAncillaryBuffer::new(&mut space), RecvFlags::CMSG_CLOEXEC | RecvFlags::DONTWAIT);
    rustix::net::recvmsg(socket, &mut [IoSliceMut::new(&mut errno)], &mut control, flags)
        .map_err(io::Error::from)?;
    let first = |message| {
        if let RecvAncillaryMessage::ScmRights(mut rights) = message { rights.next() } else { None }
    };
    let listener = control.drain().find_map(first);
    listener.ok_or_else(|| LaunchError::Filter(io::Error::from_raw_os_error(i32::from_ne_bytes(errno))))
}

/// Starts the command with the filter on, and with these signals blocked.
fn spawn(mut command: Command, blocked: Mask) -> Result<(Pid, OwnedFd), LaunchError> {
    let ((ours, theirs), filter, parent) =
        (UnixDatagram::pair()?, seccomp::filter(calls::COMMANDS), rustix::process::getpid());
    let prepare = move || {
        // SIGKILL cannot be passed on.
        rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
        if rustix::process::getppid() != Some(parent) {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        let listener = seccomp::install(&filter);
        send_listener(&theirs, &listener)?;
        blocked.restore();
        listener.map(drop)
    };
    // SAFETY: between fork and exec it only makes system calls.
    match (unsafe { command.pre_exec(prepare) }.spawn(), receive_listener(&ours)) {
        (_, Err(error @ LaunchError::Filter(_))) => Err(error),
        (child, listener) => Ok((Pid::from_child(&child.map_err(LaunchError::Command)?), listener?)),
    }
}

/// Repeats an instance's log in this process, and tells if it came to an orderly end.
fn repeat(log: impl Iterator<Item = serde_json::Value>) -> bool {
    log.fold(false, |_, message| {
        Line::deserialize(&message).iter().for_each(Line::repeat);
        message == FAREWELL
    })
}

/// Runs `command` to its end, with its calls served by the instance `name`. If that is not
/// running, `instance` must start a process that [serves](crate::serve) it.
///
/// When this returns, what the command attached is being served. The process must have one thread.
pub fn launch(
    name: &str,
    options: &Options,
    instance: Command,
    mut command: Command,
) -> Result<ExitStatus, LaunchError> {
    let needed = CapabilitySet::SYS_ADMIN
        | CapabilitySet::SYS_PTRACE
        | CapabilitySet::NET_ADMIN
        | CapabilitySet::NET_RAW;
    if !rustix::thread::capabilities(None).is_ok_and(|sets| sets.effective.contains(needed)) {
        return Err(LaunchError::Privileges);
    }
    let is_nested = std::env::var(INSTANCE_VARIABLE).is_ok_and(|outer| outer == name);
    if is_nested && seccomp::is_filtered() {
        return Err(LaunchError::Command(command.exec()));
    }
    let (client, on_exit) = join(name, options, instance)?;
    signals::restore_default(libc::SIGCHLD);
    let blocked = Mask::all().block();
    command.env(INSTANCE_VARIABLE, name);
    let (child, listener) = spawn(command, blocked)?;
    let in_flight = InFlight::new()?;
    if let Some(process) = keeper::watch(&client).filter(|_| on_exit == Some(OnExit::Kernel)) {
        keeper::start(name, process, &listener, &in_flight)?;
    }
    let log = client.supervise(&[in_flight.as_fd(), listener.as_fd()])?;
    drop(listener);
    let (is_running, process) =
        (AtomicBool::new(true), pidfd_open(child, PidfdFlags::empty()).map_err(io::Error::from)?);
    let (status, has_died) = std::thread::scope(|scope| {
        let relay = scope.spawn(|| {
            let has_died = !repeat(log) && on_exit.is_some();
            if is_running.load(SeqCst) || has_died && on_exit == Some(OnExit::Kernel) {
                let outcome = match on_exit {
                    Some(OnExit::Kernel) => "the kernel runs its programs and answers the command's calls",
                    _ => "the command's calls on maps and programs now fail",
                };
                log::warn!(
                    "{PREFIX}instance `{name}` has {}, so {outcome}",
                    if has_died { "died" } else { "ended" }
                );
            }
            // Whoever started the command must learn that traffic passes unfiltered. Where it is dropped, the command
            // is left alone, since on its way out it may detach its program.
            if has_died && on_exit == Some(OnExit::Open) {
                _ = pidfd_send_signal(&process, Signal::TERM);
            }
            has_died
        });
        let status = signals::wait_for(child);
        is_running.store(false, SeqCst);
        client.leave();
        // From here on, Ctrl-C can end the wait for the instance.
        blocked.restore();
        (status, relay.join().unwrap_or(true))
    });
    if has_died && on_exit != Some(OnExit::Kernel) {
        let fate = if on_exit == Some(OnExit::Closed) { "is dropped" } else { "passes unfiltered" };
        return Err(LaunchError::Instance(format!(
            "instance `{name}` has died, and its interfaces' traffic {fate}; the next `uxdp exec` takes its programs up again"
        )));
    }
    let status = status?;
    if status.success() && (options.zero_copy.is_some() || options.is_generic.is_some()) {
        check_served(name, on_exit)?;
    }
    Ok(status)
}

/// Attaching by netlink succeeds before uxdp can refuse, so a mode that was insisted on is checked afterwards.
fn check_served(name: &str, on_exit: Option<OnExit>) -> Result<(), LaunchError> {
    let Some(client) = Client::own(name)? else { return Ok(()) };
    match client.status()?.interfaces.into_iter().flatten().find_map(|interface| interface.error) {
        Some(why) if on_exit == Some(OnExit::Kernel) => {
            Err(LaunchError::Instance(format!("{why}; the kernel runs the program")))
        }
        Some(why) => Err(LaunchError::Instance(format!(
            "{why}; the interface drops its frames until its program is detached"
        ))),
        None => Ok(()),
    }
}
