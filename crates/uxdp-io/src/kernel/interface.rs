//! Reads and changes network interfaces.

#![allow(missing_docs)]

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use rustix::net::{AddressFamily, SocketFlags, SocketType};
use uxdp_core::netlink::{Attributes, Socket, attribute, nest, number};
use uxdp_core::{MAX_LINEAR, Plain};

use crate::PortError;

/// What a frame may have besides the MTU: an Ethernet header and a VLAN tag.
pub const FRAMING: u32 = 18;
const XDP_PROGRAM_ID: u16 = 4;

/// What the kernel says of an interface at one moment.
#[derive(Clone)]
pub struct Interface {
    pub name: String,
    pub index: u32,
    pub flags: u32,
    pub mtu: u32,
    pub queues: u32,
    /// Whether each receive queue is paired with a transmit queue.
    pub paired: bool,
    /// Whether frames may come from this kernel's own stack, with no hardware in between.
    pub is_virtual: bool,
    /// The id of its XDP program, and whether that is on the generic hook.
    pub program: Option<(u32, bool)>,
}

impl Interface {
    pub fn find(name: &str) -> Result<Self, PortError> {
        let netlink = Netlink::new()?;
        let index = rustix::net::netdevice::name_to_index(&netlink.control, name);
        netlink.interface(index.map_err(|_| PortError::NoInterface(name.into()))?)
    }

    /// Whether its frames may need several buffers.
    pub fn is_jumbo(&self) -> bool {
        (self.mtu + FRAMING) as usize > MAX_LINEAR
    }

    /// The node of its PCI device.
    pub fn numa_node(&self) -> Option<u32> {
        const ETHTOOL_GDRVINFO: u32 = 3;
        // The command, then the driver, two versions and the bus address, of 32 bytes each.
        let info = Netlink::new().ok()?.ethtool(&self.name, ETHTOOL_GDRVINFO);
        let address = std::ffi::CStr::from_bytes_until_nul(bytemuck::cast_slice(&info[25..33])).ok()?;
        let path = format!("/sys/bus/pci/devices/{}/numa_node", address.to_str().ok()?);
        std::fs::read_to_string(path).ok()?.trim().parse().ok()
    }
}

impl std::fmt::Display for Interface {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        Plain(&self.name).fmt(f)
    }
}

/// A `struct ifreq` with nothing but a name.
pub fn request_for(name: &str) -> libc::ifreq {
    let letter = |at: usize| name.as_bytes().get(at).filter(|_| at < libc::IFNAMSIZ - 1).copied();
    libc::ifreq {
        ifr_name: std::array::from_fn(|at| letter(at).unwrap_or(0) as libc::c_char),
        ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_data: std::ptr::null_mut() },
    }
}

/// Which way frames go when they meet a filter.
#[derive(Clone, Copy)]
pub enum Direction {
    Ingress = 0xfff2,
    Egress = 0xfff3,
}

/// Sockets into the network namespace of the thread that made them.
pub struct Netlink {
    socket: Socket,
    control: OwnedFd,
}

/// A `struct ifinfomsg` that sets these flags.
fn link_header(index: u32, flags: u32) -> Vec<u8> {
    bytemuck::cast_slice(&[0, index, flags, flags]).to_vec()
}

/// A `struct tcmsg`, and the kind of what it is about.
fn control_header(index: u32, handle: u32, parent: u32, info: u32, kind: &[u8]) -> Vec<u8> {
    [bytemuck::cast_slice(&[0, index, handle, parent, info]), &attribute(libc::TCA_KIND, kind)[..]].concat()
}

/// Names uxdp's one filter, by a priority and a handle that spell "ux".
fn filter_header(index: u32, direction: Direction) -> Vec<u8> {
    const OURS: u32 = 0x7578;
    let every_protocol = u32::from((libc::ETH_P_ALL as u16).to_be());
    control_header(index, OURS, 0xffff_0000 | direction as u32, OURS << 16 | every_protocol, b"bpf\0")
}

impl Netlink {
    pub fn new() -> Result<Self, PortError> {
        let open = || {
            let (family, kind) = (AddressFamily::INET, SocketType::DGRAM);
            let control = rustix::net::socket_with(family, kind, SocketFlags::CLOEXEC, None)?;
            io::Result::Ok(Self { socket: Socket::new()?, control })
        };
        open().map_err(|error| PortError::system("open a socket", error))
    }

    /// The answer to a command that only reads, or zeros if the driver has none.
    fn ethtool(&self, name: &str, command: u32) -> [u32; 64] {
        let (mut data, mut request) = ([0; 64], request_for(name));
        data[0] = command;
        request.ifr_ifru.ifru_data = data.as_mut_ptr().cast();
        // SAFETY: the answers to the commands in this file fit the buffer.
        unsafe { libc::ioctl(self.control.as_raw_fd(), libc::SIOCETHTOOL, &mut request) };
        data
    }

    pub fn interface(&self, index: u32) -> Result<Interface, PortError> {
        const ETHTOOL_GCHANNELS: u32 = 0x3c;
        const XDP_ATTACHED: u16 = 2;
        const GENERIC: u32 = 2;
        let answer = match self.socket.request(libc::RTM_GETLINK, 0, &[link_header(index, 0)]) {
            Err(error) if error.raw_os_error() == Some(libc::ENODEV) => {
                Err(PortError::NoInterface(index.to_string()))
            }
            other => other.map_err(|error| PortError::system("read the interfaces", error)),
        }?;
        let (fixed, attributes) = answer.split_at_checked(16).unwrap_or((&[0; 16], &[]));
        let (attributes, flags) = (Attributes(attributes), number(&fixed[8..]));
        let name = String::from_utf8_lossy(attributes.get(libc::IFLA_IFNAME).unwrap_or_default());
        let (name, xdp) = (name.trim_end_matches('\0').to_owned(), attributes.nested(libc::IFLA_XDP));
        // After the command and four limits come the counts of receive, transmit, other and combined queues.
        let channels = self.ethtool(&name, ETHTOOL_GCHANNELS);
        Ok(Interface {
            name,
            index,
            flags,
            mtu: attributes.number(libc::IFLA_MTU).unwrap_or(1500),
            queues: (channels[5] + channels[8]).max(1),
            paired: channels[5] == 0,
            is_virtual: attributes.nested(libc::IFLA_LINKINFO).get(libc::IFLA_INFO_KIND).is_some(),
            program: xdp.number(XDP_PROGRAM_ID).map(|id| (id, xdp.number(XDP_ATTACHED) == Some(GENERIC))),
        })
    }

    /// The indices of the interfaces that have an XDP program.
    pub fn with_programs(&self) -> io::Result<Vec<u32>> {
        let mut found = Vec::new();
        self.socket.dump::<16>(libc::RTM_GETLINK, |header, attributes| {
            found.extend(attributes.nested(libc::IFLA_XDP).get(XDP_PROGRAM_ID).map(|_| number(&header[4..])));
        })?;
        Ok(found)
    }

    fn set(&self, index: u32, flags: u32, attribute: Vec<u8>) -> io::Result<()> {
        self.socket.request(libc::RTM_SETLINK, 0, &[link_header(index, flags), attribute]).map(drop)
    }

    /// Sets an `IFLA_*` attribute.
    pub fn set_attribute(&self, index: u32, kind: u16, value: &[u8]) -> io::Result<()> {
        self.set(index, 0, attribute(kind, value))
    }

    /// Brings a device up without a link-local address, so that it sends nothing unless it is given one.
    pub fn raise_quietly(&self, index: u32) -> io::Result<()> {
        const ADDRESS_GENERATION: u16 = 8;
        let none =
            nest(libc::IFLA_AF_SPEC, &[nest(libc::AF_INET6 as u16, &[attribute(ADDRESS_GENERATION, &[1])])]);
        let _unless_without_ipv6 = self.set(index, 0, none);
        self.set(index, libc::IFF_UP as u32, Vec::new())
    }

    /// Swaps the XDP program, if it is `old`. Unlike a link, this outlasts the process.
    pub fn swap_program(
        &self,
        index: u32,
        generic: bool,
        [old, new]: [Option<BorrowedFd<'_>>; 2],
    ) -> io::Result<()> {
        const REPLACE: u32 = 1 << 4;
        let (fd, mode) = (
            |fd: Option<BorrowedFd<'_>>| fd.map_or(-1, |fd| fd.as_raw_fd()).to_ne_bytes(),
            if generic { 1 << 1 } else { 1 << 2 },
        );
        // `IFLA_XDP_FD`, `IFLA_XDP_FLAGS` and `IFLA_XDP_EXPECTED_FD`.
        let parts =
            [attribute(1, &fd(new)), attribute(3, &(REPLACE | mode).to_ne_bytes()), attribute(8, &fd(old))];
        self.set(index, 0, nest(libc::IFLA_XDP, &parts))
    }

    /// Installs a classifier as uxdp's filter, in place of any earlier one.
    pub fn set_filter(&self, index: u32, direction: Direction, program: impl AsFd) -> io::Result<()> {
        const DIRECT_ACTION: u32 = 1;
        let clsact = control_header(index, 0xffff_0000, 0xffff_fff1, 0, b"clsact\0");
        let _unless_present =
            self.socket.request(libc::RTM_NEWQDISC, libc::NLM_F_CREATE | libc::NLM_F_EXCL, &[clsact]);
        // `TCA_BPF_FD`, `TCA_BPF_NAME` and `TCA_BPF_FLAGS`.
        let options = [
            attribute(6, &program.as_fd().as_raw_fd().to_ne_bytes()),
            attribute(7, b"uxdp\0"),
            attribute(8, &DIRECT_ACTION.to_ne_bytes()),
        ];
        let body = [filter_header(index, direction), nest(libc::TCA_OPTIONS, &options)];
        self.socket.request(libc::RTM_NEWTFILTER, libc::NLM_F_CREATE | libc::NLM_F_REPLACE, &body).map(drop)
    }

    /// Removes uxdp's ingress filter, if there is one.
    pub fn clear_filter(&self, index: u32) {
        let _unless_absent =
            self.socket.request(libc::RTM_DELTFILTER, 0, &[filter_header(index, Direction::Ingress)]);
    }
}
