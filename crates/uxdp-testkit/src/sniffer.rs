//! A packet socket that sends frames as they are, and shows those that arrive as they were on the wire.

use std::os::fd::{AsRawFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::{AddressFamily, SendFlags, SocketFlags, SocketType, sockopt};

const PACKET_QDISC_BYPASS: i32 = 20;
const PACKET_IGNORE_OUTGOING: i32 = 23;

/// A frame that an interface has received.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Arrival {
    /// Its bytes, with any stripped VLAN tag put back.
    pub bytes: Vec<u8>,
    /// Whom the kernel takes it to be for: one of `PACKET_HOST` and its kin.
    pub addressee: u8,
}

/// A packet socket on one interface.
pub struct Sniffer(OwnedFd);

impl Sniffer {
    /// On an interface of the calling thread's namespace.
    pub fn on(interface: &str) -> Self {
        let socket =
            rustix::net::socket_with(AddressFamily::PACKET, SocketType::RAW, SocketFlags::CLOEXEC, None);
        let socket = socket.expect("a packet socket");
        sockopt::set_socket_recv_buffer_size_force(&socket, 32 << 20).expect("a large buffer");
        let index = rustix::net::netdevice::name_to_index(&socket, interface).expect("the interface");
        // A `struct sockaddr_ll`: the family and every protocol, then the interface.
        let address =
            [libc::AF_PACKET as u32 | u32::from((libc::ETH_P_ALL as u16).to_be()) << 16, index, 0, 0, 0];
        // SAFETY: each option is an integer, and the address has the size given.
        unsafe {
            for option in [libc::PACKET_AUXDATA, PACKET_QDISC_BYPASS, PACKET_IGNORE_OUTGOING] {
                let on = 1i32;
                assert_eq!(
                    libc::setsockopt(socket.as_raw_fd(), libc::SOL_PACKET, option, (&raw const on).cast(), 4),
                    0
                );
            }
            assert_eq!(
                libc::bind(socket.as_raw_fd(), address.as_ptr().cast(), size_of_val(&address) as u32),
                0
            );
        }
        Self(socket)
    }

    /// Sends a frame, and tells if the driver took it within `timeout`.
    pub fn send(&self, frame: &[u8], timeout: Duration) -> bool {
        let deadline = Instant::now() + timeout;
        loop {
            match rustix::net::send(&self.0, frame, SendFlags::DONTWAIT) {
                Ok(_) => return true,
                Err(Errno::AGAIN | Errno::NOBUFS | Errno::NETDOWN) if Instant::now() >= deadline => {
                    return false;
                }
                Err(Errno::AGAIN | Errno::NOBUFS | Errno::NETDOWN) => {
                    std::thread::sleep(Duration::from_millis(1))
                }
                Err(errno) => panic!("cannot send {} bytes: {errno}", frame.len()),
            }
        }
    }

    /// The next frame that has arrived, without waiting.
    pub fn next(&self) -> Option<Arrival> {
        #[repr(C)]
        struct Control(libc::cmsghdr, libc::tpacket_auxdata);
        let mut bytes = vec![0u8; 10_000];
        // SAFETY: zeros are valid for these structures, and the message describes live buffers.
        let (len, Control(_, details), address) = unsafe {
            let (mut control, mut address, mut message): (Control, libc::sockaddr_ll, libc::msghdr) =
                std::mem::zeroed();
            let mut part = libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: bytes.len() };
            (message.msg_iov, message.msg_iovlen) = (&raw mut part, 1);
            (message.msg_name, message.msg_namelen) =
                ((&raw mut address).cast(), size_of_val(&address) as u32);
            (message.msg_control, message.msg_controllen) = ((&raw mut control).cast(), size_of::<Control>());
            (libc::recvmsg(self.0.as_raw_fd(), &mut message, libc::MSG_DONTWAIT), control, address)
        };
        bytes.truncate(len.try_into().ok()?);
        if details.tp_status & libc::TP_STATUS_VLAN_VALID != 0 {
            bytes.splice(
                12..12,
                [details.tp_vlan_tpid, details.tp_vlan_tci].into_iter().flat_map(u16::to_be_bytes),
            );
        }
        Some(Arrival { bytes, addressee: address.sll_pkttype })
    }
}
