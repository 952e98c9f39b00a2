//! New network namespaces, and veth pairs between them.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::time::Duration;

use rustix::net::sockopt::{self, Timeout};
use rustix::net::{AddressFamily, Protocol, RecvFlags, SendFlags, SocketType};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use crate::{enter_new_network, shell};

/// Keeps links silent until they are given an address.
const QUIET: &str = "ip link set dev lo up; cd /proc/sys/net/ipv6/conf/default 2>/dev/null || exit 0
    echo 1 > addr_gen_mode; echo 0 > accept_dad";

/// A network namespace.
pub struct Namespace(File);

impl Namespace {
    /// The calling thread's.
    pub fn current() -> Self {
        Self(File::open("/proc/thread-self/ns/net").expect("a network namespace"))
    }

    fn enter(&self) {
        move_into_link_name_space(self.0.as_fd(), Some(LinkNameSpaceType::Network))
            .expect("a way into the namespace");
    }

    /// Moves the calling thread into a new one, which has only its loopback.
    pub fn enter_new() -> Self {
        enter_new_network();
        shell(QUIET);
        Self::current()
    }

    /// A new one, which the calling thread's reaches through a veth pair. Both ends get `options`, and are up.
    pub fn behind(near: &str, far: &str, options: &str) -> Self {
        let (here, there) = (Self::current(), Self::enter_new());
        here.enter();
        shell(&format!(
            "ip link add name {near} {options} type veth peer name {far} {options} netns {}",
            there.path()
        ));
        shell(&format!("ip link set dev {near} up"));
        there.shell(&format!("ip link set dev {far} up"));
        // A link carries nothing until the kernel has noticed its carrier, which asking for it hastens.
        let wait = |name| {
            format!(
                "for try in $(seq 500); do ip link show dev {name} | grep -q 'state UP' && break; sleep 0.01; done"
            )
        };
        there.shell(&wait(far));
        shell(&wait(near));
        there
    }

    /// What `ip` takes after `netns`.
    pub fn path(&self) -> String {
        format!("/proc/{}/fd/{}", std::process::id(), self.0.as_raw_fd())
    }

    /// Runs `task` in it. Sockets and processes that it makes stay there.
    pub fn run<T>(&self, task: impl FnOnce() -> T) -> T {
        let here = Self::current();
        self.enter();
        let result = task();
        here.enter();
        result
    }

    /// Runs a [`shell`] script in it.
    pub fn shell(&self, script: &str) -> String {
        self.run(|| shell(script))
    }
}

/// A veth pair from the calling thread's namespace to a new one, where the end `far` has a packet socket.
pub struct Wire {
    /// The other namespace.
    pub far: Namespace,
    socket: OwnedFd,
}

impl Wire {
    /// Moves the calling thread into a new namespace, with the end `near`. Each end has this many queues.
    pub fn new(queues: u32) -> Self {
        Namespace::enter_new();
        Self::add("near", queues, 2000)
    }

    /// A further pair, whose end here is `name`.
    pub fn add(name: &str, queues: u32, mtu: u32) -> Self {
        let far =
            Namespace::behind(name, "far", &format!("mtu {mtu} numrxqueues {queues} numtxqueues {queues}"));
        Self { socket: far.run(packet_socket).expect("a packet socket"), far }
    }

    /// Sends a frame from the far end.
    pub fn send(&self, frame: &[u8]) {
        rustix::net::send(&self.socket, frame, SendFlags::empty()).expect("the wire takes the frame");
    }

    /// The next frame of EtherType 0x88b5 that reaches the far end.
    pub fn receive(&self) -> Vec<u8> {
        let mut buffer = [0; 16384];
        let (len, _) =
            rustix::net::recv(&self.socket, &mut buffer, RecvFlags::empty()).expect("a frame within 20 s");
        buffer[..len].to_vec()
    }
}

/// Has the kernel cut what a UDP socket sends into datagrams of this size, as late as it can.
pub fn set_segment_size(socket: impl AsFd, size: i32) {
    let fd = socket.as_fd().as_raw_fd();
    // SAFETY: the option is an integer.
    let status =
        unsafe { libc::setsockopt(fd, libc::SOL_UDP, libc::UDP_SEGMENT, (&raw const size).cast(), 4) };
    assert_eq!(status, 0);
}

fn packet_socket() -> std::io::Result<OwnedFd> {
    let ether_type = 0x88b5u16.to_be();
    let socket = rustix::net::socket(
        AddressFamily::PACKET,
        SocketType::RAW,
        std::num::NonZero::new(ether_type.into()).map(Protocol::from_raw),
    )?;
    sockopt::set_socket_timeout(&socket, Timeout::Recv, Some(Duration::from_secs(20)))?;
    sockopt::set_socket_recv_buffer_size_force(&socket, 16 << 20)?;
    let index = rustix::net::netdevice::name_to_index(&socket, "far")? as i32;
    let address = libc::sockaddr_ll {
        sll_family: libc::AF_PACKET as u16,
        sll_protocol: ether_type,
        sll_ifindex: index,
        sll_hatype: 0,
        sll_pkttype: 0,
        sll_halen: 0,
        sll_addr: [0; 8],
    };
    // SAFETY: the address has the size given.
    match unsafe { libc::bind(socket.as_raw_fd(), (&raw const address).cast(), size_of_val(&address) as u32) }
    {
        0 => Ok(socket),
        _ => Err(std::io::Error::last_os_error()),
    }
}
