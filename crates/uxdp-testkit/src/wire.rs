//! A veth pair between two new network namespaces.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::time::Duration;

use rustix::net::sockopt::{self, Timeout};
use rustix::net::{AddressFamily, Protocol, RecvFlags, SendFlags, SocketType};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use crate::{enter_new_network, shell};

const QUIET: &str = "[ ! -d /proc/sys/net/ipv6 ] || echo 1 > /proc/sys/net/ipv6/conf/default/disable_ipv6";

/// The calling thread's namespace has the end `near`. The other has `far`, with a packet socket on it.
pub struct Wire {
    far_namespace: std::fs::File,
    socket: OwnedFd,
}

fn own_namespace() -> std::fs::File {
    std::fs::File::open("/proc/thread-self/ns/net").expect("a network namespace")
}

fn enter(namespace: &std::fs::File) {
    move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))
        .expect("a way into the namespace");
}

impl Wire {
    /// Moves the calling thread into the near namespace. Each end has this many queues.
    pub fn new(queues: u32) -> Self {
        enter_new_network();
        shell(QUIET);
        let near_namespace = own_namespace();
        enter_new_network();
        let near = format!("/proc/{}/fd/{}", std::process::id(), near_namespace.as_raw_fd());
        let options = format!("mtu 2000 numrxqueues {queues} numtxqueues {queues}");
        shell(&format!(
            "{QUIET}; ip link add name far {options} type veth peer name near {options} netns {near}; ip link set dev far up"
        ));
        let wire = Self { far_namespace: own_namespace(), socket: packet_socket().expect("a packet socket") };
        enter(&near_namespace);
        shell("ip link set dev near up");
        // A link carries nothing until the kernel has noticed its carrier, which asking for it hastens.
        wire.on_far_side(|| shell("for try in $(seq 500); do ip link show dev far | grep -q 'state UP' && break; sleep 0.01; done"));
        wire
    }

    /// Runs `task` in the far namespace.
    pub fn on_far_side<T>(&self, task: impl FnOnce() -> T) -> T {
        let here = own_namespace();
        enter(&self.far_namespace);
        let result = task();
        enter(&here);
        result
    }

    /// Sends a frame from the far end.
    pub fn send(&self, frame: &[u8]) {
        rustix::net::send(&self.socket, frame, SendFlags::empty()).expect("the wire takes the frame");
    }

    /// The next frame of EtherType 0x88b5 that reaches the far end.
    pub fn receive(&self) -> Vec<u8> {
        let mut buffer = [0; 4096];
        let (len, _) =
            rustix::net::recv(&self.socket, &mut buffer, RecvFlags::empty()).expect("a frame within 20 s");
        buffer[..len].to_vec()
    }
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
