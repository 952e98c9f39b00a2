//! Who is at the other end of a socket.

use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;

/// The credentials of a peer. rustix's cannot represent one in another container.
pub struct Peer {
    /// Its effective user.
    pub user: u32,
    /// Its process, unless that is outside this one's process namespace.
    pub process: Option<u32>,
}

impl Peer {
    /// Those that it had when the connection was made.
    pub fn of(stream: &UnixStream) -> io::Result<Self> {
        let (mut peer, mut len) = (libc::ucred { pid: 0, uid: 0, gid: 0 }, size_of::<libc::ucred>() as u32);
        let (socket, into) = (stream.as_raw_fd(), (&raw mut peer).cast());
        // SAFETY: the structure is the option's, and has this size.
        match unsafe { libc::getsockopt(socket, libc::SOL_SOCKET, libc::SO_PEERCRED, into, &mut len) } {
            0 => Ok(Self { user: peer.uid, process: (peer.pid > 0).then_some(peer.pid as u32) }),
            _ => Err(io::Error::last_os_error()),
        }
    }

    /// Whether process ids mean the same to it, to this process and in this process's `/proc`.
    pub fn shares_process_ids(&self) -> bool {
        let link = |path: String| std::fs::read_link(path).ok();
        let namespace = |process| link(format!("/proc/{process}/ns/pid"));
        let own = std::process::id();
        link("/proc/self".into()) == Some(own.to_string().into())
            && self.process.and_then(namespace).is_some_and(|theirs| Some(theirs) == namespace(own))
    }

    /// Whether its user is this process's.
    pub fn is_own_user(&self) -> bool {
        self.user == rustix::process::geteuid().as_raw()
    }
}
