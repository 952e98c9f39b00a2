//! What taking an interface over would come to, found without changing it.

use super::buffers::Buffers;
use super::hook::Present;
use super::survey::{Purpose, Survey};
use super::{Interface, Netlink};
use crate::PortError;
use crate::vlan::Tags;

/// Whose XDP program an interface has.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Occupant {
    /// That of a `uxdp run` that serves the interface.
    Running,
    /// That of a `uxdp run` that has died, and left the interface closed.
    Closed,
    /// Another program, which an instance of `uxdp exec` serves.
    Served,
    /// Anyone else's, with its name if this process may read it.
    Other(Option<String>),
}

/// What becomes of the VLAN tags that an interface strips.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stripping {
    /// It strips none.
    None,
    /// They reach uxdp, and the host.
    Carried,
    /// The same, because uxdp turns the offload off.
    TurnedOff,
    /// It is a veth that cannot be asked for them.
    Unknown,
}

/// What `uxdp run --iface` would do by default, for a program that takes fragments.
#[derive(Clone, Debug)]
pub struct Forecast {
    /// The interface.
    pub interface: Interface,
    /// Its present program.
    pub occupant: Option<Occupant>,
    /// Why the generic hook would be used, if it would.
    pub generic_because: Option<String>,
    /// Why frames would come through a proxy device, if they would.
    pub proxy_because: Option<String>,
    /// Whether the sockets would get zero-copy. Linux tells since 6.3.
    pub zero_copy: Option<bool>,
    /// What would become of VLAN tags.
    pub stripping: Stripping,
    /// The names of a bond's slaves that would be served.
    pub slaves: Vec<String>,
    /// The queues that would get sockets.
    pub queues: u32,
    /// The bytes that their buffers would lock.
    pub locked_bytes: u64,
}

fn occupant(netlink: &Netlink, interface: &Interface) -> Option<Occupant> {
    interface.program?;
    // A lock that was made persistent has no carrier while nobody holds it, and a bond's is never up.
    let lock = netlink.find(&format!("uxdph{}", interface.index));
    let is_locked = lock.is_ok_and(|lock| lock.has_carrier() || !lock.is_up());
    Some(match Present::on(netlink, interface.index).ok().flatten() {
        Some(present) if present.is_left_over() && !is_locked => Occupant::Closed,
        Some(present) if !present.is_left_over() && is_locked => Occupant::Served,
        _ if is_locked => Occupant::Running,
        present => Occupant::Other(present.map(|present| present.name)),
    })
}

impl Forecast {
    /// The error is the one that a start would give.
    pub fn new(name: &str) -> Result<Self, PortError> {
        let netlink = Netlink::new()?;
        let survey = Survey::new(&netlink, netlink.find(name)?.index)?;
        let purpose = Purpose { fragments: true, owns_steering: true, is_dpdk: false };
        let no_hook = (!survey.has_native_hook())
            .then(|| "its driver offers no native XDP, or none with its present MTU and queues".into());
        let generic_because = survey.obstacle(false, purpose).or(no_hook);
        let is_generic = generic_because.is_some();
        let proxy_because = survey.obstacle(is_generic, purpose);
        let members = if proxy_because.is_some() { &[] } else { survey.members(is_generic) };
        let tags: Vec<_> =
            members.iter().map(|member| (survey.tags(member, is_generic, purpose), member)).collect();
        let stripping = if tags.iter().any(|(tags, _)| matches!(tags, Tags::Unstripped { .. })) {
            Stripping::TurnedOff
        } else if tags.iter().any(|(tags, member)| *tags == Tags::Absent && member.interface.is_kind("veth"))
        {
            Stripping::Unknown
        } else if proxy_because.is_some() || tags.iter().any(|(tags, _)| *tags == Tags::Prefixed) {
            Stripping::Carried
        } else {
            Stripping::None
        };
        let mut zero_copy = members.iter().map(|member| member.driver.zero_copy_for(&member.interface));
        let locked = members.iter().map(|member| {
            let queues = member.interface.queues.receive;
            u64::from(queues) * member.driver.buffers(queues, !is_generic).bytes()
        });
        Ok(Self {
            occupant: occupant(&netlink, &survey.own.interface),
            zero_copy: if is_generic {
                Some(false)
            } else {
                zero_copy.find(|has| *has != Some(true)).unwrap_or(Some(true))
            },
            stripping,
            slaves: members
                .iter()
                .filter(|_| survey.is_on_slaves(is_generic))
                .map(|slave| slave.interface.name.clone())
                .collect(),
            queues: members.iter().map(|member| member.interface.queues.receive).sum::<u32>().max(1),
            locked_bytes: locked.sum::<u64>().max(Buffers::SENDER.bytes()),
            generic_because,
            proxy_because,
            interface: survey.own.interface,
        })
    }
}
