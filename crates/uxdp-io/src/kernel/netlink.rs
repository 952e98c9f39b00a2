//! Reads and changes the interfaces of a network namespace.

use std::ffi::CStr;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use netlink_bindings::rt_addr;
use netlink_bindings::rt_link::{self, Ifinfomsg, PushLinkAttrs};
use netlink_bindings::traits::{NetlinkRequest, Protocol};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType};
use uxdp_core::kernel::request_for;
use uxdp_core::netlink::{Error, Socket};

use super::ethtool;
use super::interface::{Interface, Queues};
use crate::PortError;

/// The longest alternative name.
const MAX_NAME: usize = 127;

/// Sockets into the network namespace of the thread that made them.
pub struct Netlink {
    pub(super) socket: Socket,
    /// For the questions that only an ioctl answers.
    pub(super) control: OwnedFd,
}

fn header(index: u32) -> Ifinfomsg {
    Ifinfomsg { ifi_index: index as i32, ..Default::default() }
}

fn unreadable(name: String) -> impl FnOnce(Error) -> PortError {
    move |error| match error.errno {
        Errno::NODEV => PortError::NoInterface(name),
        _ => PortError::system("read the interfaces", error),
    }
}

/// A request with the body of another, for the message types that the bindings lack.
struct Retyped<R>(u16, R);

impl<R: NetlinkRequest> NetlinkRequest for Retyped<R> {
    type ReplyType<'a> = ();

    fn protocol(&self) -> Protocol {
        Protocol::Raw { protonum: libc::NETLINK_ROUTE as u16, request_type: self.0 }
    }

    fn flags(&self) -> u16 {
        self.1.flags()
    }

    fn payload(&self) -> &[u8] {
        self.1.payload()
    }

    fn decode_reply(_: &[u8]) {}
}

impl Netlink {
    /// Opens the sockets.
    pub fn new() -> Result<Self, PortError> {
        let open = || {
            let control =
                rustix::net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
            io::Result::Ok(Self { socket: Socket::new()?, control })
        };
        open().map_err(|error| PortError::system("open a socket", error))
    }

    /// The interface with this name or alternative name.
    pub fn find(&self, name: &str) -> Result<Interface, PortError> {
        if name.is_empty() || name.len() > MAX_NAME || name.contains('\0') {
            return Err(PortError::NoInterface(name.into()));
        }
        // This attribute finds primary names too.
        let mut request = rt_link::Request::new().op_getlink_do(&header(0));
        request.encode().push_alt_ifname_bytes(name.as_bytes());
        Ok(self.with_queues(self.socket.get(&request, Interface::parse).map_err(unreadable(name.into()))?))
    }

    /// The interface with this index.
    pub fn interface(&self, index: u32) -> Result<Interface, PortError> {
        let request = rt_link::Request::new().op_getlink_do(&header(index));
        Ok(self
            .with_queues(self.socket.get(&request, Interface::parse).map_err(unreadable(index.to_string()))?))
    }

    fn with_queues(&self, interface: Interface) -> Interface {
        let queues = self.socket.get(&ethtool::get_channels(interface.index), |channels| {
            let [pairs, receive, transmit] =
                [channels.get_combined_count(), channels.get_rx_count(), channels.get_tx_count()]
                    .map(|count| count.unwrap_or(0));
            let are_paired = receive == 0;
            Queues {
                receive: (pairs + receive).max(1),
                transmit: (pairs + transmit).max(1),
                are_paired,
                are_known: true,
            }
        });
        Interface { queues: queues.unwrap_or(interface.queues), ..interface }
    }

    /// Every interface of this namespace, or of the one with this id, without its queues.
    pub(super) fn all(&self, namespace: Option<i32>) -> io::Result<Vec<Interface>> {
        let (mut request, mut all) = (rt_link::Request::new().op_getlink_dump(&header(0)), Vec::new());
        if let Some(id) = namespace {
            request.encode().push_target_netnsid(id);
        }
        self.socket.each(&request, |reply| all.push(Interface::parse(reply)))?;
        Ok(all)
    }

    /// The other end of a veth, if this process may look into its namespace.
    pub(super) fn peer(&self, interface: &Interface) -> Option<Interface> {
        let (index, namespace) = interface.lower.filter(|_| interface.is_kind("veth"))?;
        let mut request = rt_link::Request::new().op_getlink_do(&header(index));
        if let Some(id) = namespace {
            request.encode().push_target_netnsid(id);
        }
        self.socket.get(&request, Interface::parse).ok()
    }

    /// Whether another device of this namespace lies on an interface.
    pub(super) fn has_upper(&self, interface: &Interface) -> bool {
        self.all(None).is_ok_and(|all| all.iter().any(|other| other.lies_on(interface)))
    }

    /// Whether an interface is a veth whose other end may be given frames with a VLAN tag beside
    /// them: by a VLAN device or a bridge above it, directly or through devices that only hand frames on.
    pub fn peer_tags(&self, interface: &Interface) -> bool {
        fn gets_tags(device: &Interface, all: &[Interface]) -> bool {
            let hands_on = |upper: &Interface| {
                ["bond", "team", "macvlan", "ipvlan", "vrf"].iter().any(|kind| upper.is_kind(kind))
            };
            all.iter()
                .filter(|other| other.lies_on(device))
                .any(|upper| !hands_on(upper) || gets_tags(upper, all))
        }
        let Some((peer, namespace)) = interface.lower.filter(|_| interface.is_kind("veth")) else {
            return false;
        };
        let all = self.all(namespace).unwrap_or_default();
        all.iter().any(|other| other.index == peer && gets_tags(other, &all))
    }

    /// Whether an interface has an address, other than the link-local one that IPv6 gives to all.
    pub(super) fn has_address(&self, index: u32) -> io::Result<bool> {
        let mut found = false;
        self.socket.each(&rt_addr::Request::new().op_getaddr_dump(&Default::default()), |(address, _)| {
            let is_automatic =
                i32::from(address.ifa_family) == libc::AF_INET6 && address.ifa_scope == libc::RT_SCOPE_LINK;
            found |= address.ifa_index == index && !is_automatic;
        })?;
        Ok(found)
    }

    /// The indices of the interfaces that have an XDP program.
    pub fn with_programs(&self) -> io::Result<Vec<u32>> {
        Ok(self.all(None)?.iter().filter(|each| each.program.is_some()).map(|each| each.index).collect())
    }

    /// A bond's slaves, in the order in which they were enslaved. Netlink does not tell that order.
    pub(super) fn slaves(&self, bond: &Interface) -> Vec<Interface> {
        const SIOCBONDSLAVEINFOQUERY: libc::Ioctl = 0x8993;
        let slave = |place: u32| {
            // A `struct ifslave`: the place, the name, and two words of state.
            let (mut info, mut request) = ([place, 0, 0, 0, 0, 0, 0], request_for(&bond.name));
            request.ifr_ifru.ifru_data = info.as_mut_ptr().cast();
            // SAFETY: this call takes a `struct ifreq` that points to a `struct ifslave`.
            let failed =
                unsafe { libc::ioctl(self.control.as_raw_fd(), SIOCBONDSLAVEINFOQUERY, &mut request) } < 0;
            let name =
                CStr::from_bytes_until_nul(bytemuck::cast_slice(&info[1..5])).ok().filter(|_| !failed)?;
            self.find(name.to_str().ok()?).ok()
        };
        (0..).map_while(slave).collect()
    }

    /// The interfaces that have an interface's queues: a bond's slaves, or the interface itself.
    pub fn members(&self, interface: Interface) -> Vec<Interface> {
        if interface.bond.is_some() { self.slaves(&interface) } else { vec![interface] }
    }

    /// Sets the attributes that `write` adds.
    pub(crate) fn set(
        &self,
        index: u32,
        write: impl FnOnce(PushLinkAttrs<&mut Vec<u8>>),
    ) -> Result<(), Error> {
        let mut request = rt_link::Request::new().op_setlink_do(&header(index));
        write(request.encode());
        self.socket.change(&request)
    }

    /// Brings a device up without a link-local address, so that it sends nothing unless it is given one.
    pub(crate) fn raise_quietly(&self, index: u32) -> Result<(), Error> {
        const NO_ADDRESS: u8 = 1;
        // This fails on a kernel without IPv6, which is as good.
        _ = self.set(index, |link| _ = link.nested_af_spec().nested_inet6().push_addr_gen_mode(NO_ADDRESS));
        let up =
            Ifinfomsg { ifi_flags: libc::IFF_UP as u32, ifi_change: libc::IFF_UP as u32, ..header(index) };
        self.socket.change(&rt_link::Request::new().op_setlink_do(&up))
    }

    /// Makes a virtual device. One that lies on a `lower` device goes when that does.
    pub(crate) fn add_link(&self, name: &str, kind: &CStr, lower: Option<u32>) -> Result<(), Error> {
        let mut request = rt_link::Request::new().set_create().set_excl().op_newlink_do(&header(0));
        let link = request.encode().push_ifname_bytes(name.as_bytes());
        lower.into_iter().fold(link, PushLinkAttrs::push_link).nested_linkinfo().push_kind(kind);
        self.socket.change(&request)
    }

    /// Adds or removes an alternative name.
    pub(super) fn set_alternative_name(&self, index: u32, name: &str, is_wanted: bool) -> Result<(), Error> {
        const RTM_NEWLINKPROP: u16 = 108;
        const RTM_DELLINKPROP: u16 = 109;
        let mut request = rt_link::Request::new().op_setlink_do(&header(index));
        request.encode().nested_prop_list().push_alt_ifname_bytes(name.as_bytes());
        self.socket.change(&Retyped(if is_wanted { RTM_NEWLINKPROP } else { RTM_DELLINKPROP }, request))
    }

    /// Attaches a program and takes it off again. Unlike a link's, this refusal has the driver's reason.
    pub fn try_program(&self, index: u32, is_generic: bool, program: BorrowedFd<'_>) -> Result<(), Error> {
        self.swap_program(index, is_generic, [None, Some(program)])?;
        self.swap_program(index, is_generic, [Some(program), None])
    }

    /// Swaps the XDP program, if it is `old`. Unlike a link, this outlasts the process.
    pub fn swap_program(
        &self,
        index: u32,
        is_generic: bool,
        [old, new]: [Option<BorrowedFd<'_>>; 2],
    ) -> Result<(), Error> {
        const REPLACE: u32 = 1 << 4;
        let [old, new] = [old, new].map(|fd| fd.map_or(-1, |fd| fd.as_fd().as_raw_fd()));
        let flags = REPLACE | uxdp_core::kernel::sys::xdp_mode(is_generic);
        self.set(index, |link| _ = link.nested_xdp().push_fd(new).push_flags(flags).push_expected_fd(old))
    }
}
