//! The filter that sends `bpf(2)` calls to a listener, and that listener.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::time::Duration;

use libc::{sock_filter, sock_fprog};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use uxdp_maps::Errno;

/// The bits of the first argument that are the command. Higher ones announce further arguments.
pub const COMMAND_MASK: u32 = 0xffff;
const X86_64: u32 = 0xc000_003e;
const I386: u32 = 0x4000_0003;
const I386_BPF: u32 = 357;
const X32_BIT: u32 = 1 << 30;
const SYNC_WAKE_UP: u64 = 1;
/// With the second flag a signal cannot restart a call that is already being carried out.
const FLAGS: libc::c_ulong = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER
    | libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV
    | libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW;

/// A filter that notifies of these commands, in all three of the processor's system call conventions.
pub fn filter(commands: &[u32]) -> Vec<sock_filter> {
    let step = |code: u32, k, jt, jf| sock_filter { code: code as u16, jt, jf, k };
    let load = |offset| step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, offset, 0, 0);
    let mask = |bits| step(libc::BPF_ALU | libc::BPF_AND, bits, 0, 0);
    let if_equal = |value, skip, otherwise| step(libc::BPF_JMP | libc::BPF_JEQ, value, skip, otherwise);
    let verdict = |action| step(libc::BPF_RET, action, 0, 0);
    // `struct seccomp_data` has the call's number, the convention, and from byte 16 the arguments.
    let start = [
        load(4),
        if_equal(X86_64, 0, 3),
        load(0),
        mask(!X32_BIT),
        if_equal(libc::SYS_bpf as u32, 4, 3),
        if_equal(I386, 0, 2),
        load(0),
        if_equal(I386_BPF, 1, 0),
        verdict(libc::SECCOMP_RET_ALLOW),
        load(16),
        mask(COMMAND_MASK),
    ];
    let tests =
        commands.iter().flat_map(|command| [if_equal(*command, 0, 1), verdict(libc::SECCOMP_RET_USER_NOTIF)]);
    start.into_iter().chain(tests).chain([verdict(libc::SECCOMP_RET_ALLOW)]).collect()
}

/// Puts a filter on the calling thread and all that it starts, and returns its listener. It allocates nothing.
pub fn install(filter: &[sock_filter]) -> io::Result<OwnedFd> {
    let program = sock_fprog { len: filter.len() as u16, filter: filter.as_ptr().cast_mut() };
    // SAFETY: the program is live, and the result is a new descriptor.
    unsafe {
        match libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, FLAGS, &program) {
            ..0 => Err(io::Error::last_os_error()),
            fd => Ok(OwnedFd::from_raw_fd(fd as i32)),
        }
    }
}

/// Whether this kernel has the kind of filter that `uxdp exec` needs.
pub fn is_supported() -> bool {
    // SAFETY: with no program nothing is installed. The flags are checked before its absence is noticed.
    let failed =
        unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, FLAGS, 0usize) } < 0;
    failed && io::Error::last_os_error().raw_os_error() == Some(libc::EFAULT)
}

/// Whether the calling thread has any filter.
pub fn is_filtered() -> bool {
    // SAFETY: the option takes no argument.
    unsafe { libc::prctl(libc::PR_GET_SECCOMP) == libc::SECCOMP_MODE_FILTER as i32 }
}

/// A call that waits for its answer.
#[derive(Clone, Copy)]
pub struct Notification {
    pub id: u64,
    /// The calling thread, or zero if it is in a process namespace that this one does not contain.
    pub thread: u32,
    pub command: u32,
    pub attr: u64,
    pub size: u32,
}

/// How a call that does not fail ends.
pub enum Reply {
    /// The kernel carries it out, with the caller's own privileges.
    Continue,
    Done,
    /// Not yet: it takes long enough for the command's other threads to notice, so it needs a thread of its own.
    Later,
    /// The caller gets a copy, and its number.
    Descriptor(OwnedFd),
}

/// Whether a wait for a call ends with the last process, as since Linux 6.11. This cannot be probed, since the
/// sign of its absence is a wait that never ends. A kernel that has it under a lower number only costs a poll.
fn ends_waits() -> bool {
    let system = rustix::system::uname();
    system
        .release()
        .to_string_lossy()
        .split(['.', '-'])
        .take(2)
        .map(|part| part.parse().unwrap_or(0))
        .ge([6, 11])
}

pub struct Listener {
    fd: OwnedFd,
    /// Before Linux 6.11 a wait for a call outlasts the last process, so a poll must come first.
    must_poll: bool,
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl Listener {
    pub fn new(fd: OwnedFd) -> Self {
        // SAFETY: the argument is a number. Since Linux 6.6, this hands the caller's CPU straight over.
        unsafe { libc::ioctl(fd.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SET_FLAGS, SYNC_WAKE_UP) };
        Self { fd, must_poll: !ends_waits() }
    }

    /// # Safety
    /// `argument` must be of the type that `request` takes.
    unsafe fn control<T>(&self, request: libc::Ioctl, argument: &mut T) -> Result<i32, Errno> {
        // SAFETY: the caller passes the type that the request reads or writes.
        match unsafe { libc::ioctl(self.fd.as_raw_fd(), request, std::ptr::from_mut(argument)) } {
            ..0 => Err(uxdp_mirror::errno(io::Error::last_os_error())),
            result => Ok(result),
        }
    }

    fn events(&self, timeout: Option<&Timespec>) -> PollFlags {
        let mut waited = [PollFd::new(&self.fd, PollFlags::IN)];
        poll(&mut waited, timeout).map_or(PollFlags::empty(), |_| waited[0].revents())
    }

    /// Whether every process with the filter has ended.
    pub fn is_over(&self) -> bool {
        self.events(Some(&Timespec::default())).contains(PollFlags::HUP)
    }

    /// Waits for a call, unless there can be no more.
    pub fn next(&self) -> Option<Notification> {
        let mut polls = self.must_poll;
        loop {
            let events = if std::mem::replace(&mut polls, true) { self.events(None) } else { PollFlags::IN };
            if events.contains(PollFlags::HUP) {
                return None;
            }
            if events.contains(PollFlags::IN)
                && let Some(call) = self.receive()
            {
                return Some(call);
            }
        }
    }

    /// The next call, if one comes in time.
    pub fn next_within(&self, timeout: Duration) -> Option<Notification> {
        self.events(Some(&timeout.try_into().ok()?)).contains(PollFlags::IN).then(|| self.receive())?
    }

    fn receive(&self) -> Option<Notification> {
        // SAFETY: zeros are valid for the structure, and the kernel wants it zeroed.
        let mut raw = unsafe { std::mem::zeroed::<libc::seccomp_notif>() };
        // SAFETY: this request fills in a `seccomp_notif`, which `raw` is.
        unsafe { self.control(libc::SECCOMP_IOCTL_NOTIF_RECV, &mut raw) }.ok()?;
        let [command, attr, size, ..] = raw.data.args;
        Some(Notification {
            id: raw.id,
            thread: raw.pid,
            command: command as u32 & COMMAND_MASK,
            attr,
            size: size as u32,
        })
    }

    /// Whether the call still waits, so that its thread's number is still its own.
    pub fn is_pending(&self, call: &Notification) -> bool {
        // SAFETY: the request takes an id.
        unsafe { self.control(libc::SECCOMP_IOCTL_NOTIF_ID_VALID, &mut { call.id }) }.is_ok()
    }

    /// Closes `fd` too, so that the caller never runs while this process holds its link or map alive.
    fn give(&self, id: u64, fd: OwnedFd) -> Result<i32, Errno> {
        let (srcfd, newfd_flags) = (fd.as_raw_fd() as u32, libc::O_CLOEXEC as u32);
        let mut copy = libc::seccomp_notif_addfd { id, flags: 0, srcfd, newfd: 0, newfd_flags };
        // SAFETY: the structure is the request's.
        unsafe { self.control(libc::SECCOMP_IOCTL_NOTIF_ADDFD, &mut copy) }
    }

    /// Ends the call with this id, if there is one.
    pub fn respond(&self, id: u64, outcome: Result<Reply, Errno>) {
        let (result, flags) = match outcome {
            Ok(Reply::Continue) => (Ok(0), libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32),
            Ok(Reply::Done) => (Ok(0), 0),
            Ok(Reply::Later) => (Err(Errno::AGAIN), 0),
            Ok(Reply::Descriptor(fd)) => (self.give(id, fd), 0),
            Err(errno) => (Err(errno), 0),
        };
        let (val, error) = result.map_or_else(|errno| (0, -errno.raw_os_error()), |value| (value.into(), 0));
        let mut response = libc::seccomp_notif_resp { id, val, error, flags };
        // SAFETY: the structure is the request's.
        _ = unsafe { self.control(libc::SECCOMP_IOCTL_NOTIF_SEND, &mut response) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Without privileges, a thread of its own gets the filter and makes calls, which the test answers.
    #[test]
    fn only_the_chosen_commands_reach_the_listener() {
        const CHOSEN: u32 = 0x7ff0;
        let (sender, receiver) = std::sync::mpsc::channel();
        let caller = std::thread::spawn(move || {
            rustix::thread::set_no_new_privs(true).unwrap();
            sender.send(install(&filter(&[CHOSEN])).unwrap()).unwrap();
            let call = |command| {
                // SAFETY: the kernel has no such commands.
                unsafe { uxdp_core::kernel::sys::bpf(command, &mut 0u64) }.unwrap_err().raw_os_error()
            };
            [CHOSEN + 1, CHOSEN, CHOSEN | 1 << 16].map(|command| call(command) == Some(libc::EDOM))
        });
        let listener = Listener::new(receiver.recv().unwrap());
        for _ in 0..2 {
            let notification = listener.next().unwrap();
            assert_eq!((notification.command & COMMAND_MASK, notification.size), (CHOSEN, 8));
            listener.respond(notification.id, Err(Errno::DOM));
        }
        assert_eq!(caller.join().unwrap(), [false, true, true]);
    }
}
