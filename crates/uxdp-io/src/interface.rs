//! What the kernel says of a network interface.

use std::os::fd::AsRawFd;

use rustix::net::{AddressFamily, SocketFlags, SocketType};

use crate::PortError;

const ETHTOOL_GCHANNELS: u32 = 0x3c;

pub(crate) struct Interface {
    pub name: String,
    #[cfg_attr(not(feature = "af-xdp"), expect(dead_code))]
    pub index: u32,
    pub queues: u32,
    /// Whether each receive queue is paired with a transmit queue.
    #[cfg_attr(not(feature = "dpdk"), expect(dead_code))]
    pub paired: bool,
}

impl Interface {
    pub fn find(name: &str) -> Result<Self, PortError> {
        let socket =
            rustix::net::socket_with(AddressFamily::INET, SocketType::DGRAM, SocketFlags::CLOEXEC, None);
        let socket = socket.map_err(|error| PortError::system("open a socket", error))?;
        let index = rustix::net::netdevice::name_to_index(&socket, name)
            .map_err(|_| PortError::NoInterface(name.into()))?;
        // The command, four limits, then the counts of receive, transmit, other and combined queues.
        let mut channels = [ETHTOOL_GCHANNELS, 0, 0, 0, 0, 0, 0, 0, 0];
        let ifr_name =
            std::array::from_fn(|at| name.as_bytes().get(at).map_or(0, |letter| *letter as libc::c_char));
        let mut request = libc::ifreq {
            ifr_name,
            ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_data: channels.as_mut_ptr().cast() },
        };
        // SAFETY: the request points to a `struct ethtool_channels`, which a driver that has none leaves alone.
        unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCETHTOOL, &mut request) };
        Ok(Self {
            name: name.into(),
            index,
            queues: (channels[5] + channels[8]).max(1),
            paired: channels[5] == 0,
        })
    }
}
