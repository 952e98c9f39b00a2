//! An operator's choices for live ports.

use std::ops::RangeInclusive;
use std::str::FromStr;

use uxdp_core::Plain;

const MAX_RULES: usize = 512;

/// How workers wait for frames.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Polling {
    /// Never sleep: the least delay, and a whole core for each worker.
    Busy,
    /// Poll for a millisecond after the last frame, then sleep.
    #[default]
    Adaptive,
    /// Sleep whenever there is no frame.
    Sleep,
}

/// What becomes of an interface's traffic if the process dies or a worker fails. An orderly stop
/// always returns it to the kernel.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum OnExit {
    /// It goes to the kernel.
    #[default]
    Open,
    /// What uxdp would have taken is dropped, until uxdp takes the interface again.
    Closed,
}

/// Whether AF_XDP sockets share their buffers with the NIC.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ZeroCopy {
    /// Where the driver can. Otherwise the log says why not.
    #[default]
    Auto,
    /// Always. A driver that cannot fails the start.
    On,
    /// Never: the kernel copies each frame.
    Off,
}

/// Which XDP hook of an interface gives uxdp its frames.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum XdpMode {
    /// The driver's where it can. Otherwise the log says why not.
    #[default]
    Auto,
    /// The driver's. One that refuses fails the start, with its reason.
    #[doc(alias = "xdpdrv")]
    Native,
    /// The stack's, which every driver has.
    #[doc(alias = "skb")]
    Generic,
}

/// How a kernel interface is to be taken over.
#[derive(Clone, Debug, Default)]
#[allow(missing_docs)]
pub struct Policy {
    pub steer: Option<Steer>,
    pub on_exit: OnExit,
    pub zero_copy: ZeroCopy,
    pub xdp_mode: XdpMode,
}

/// The traffic that leaves the kernel, parsed from a list such as `udp:443,tcp:8000-8099,icmp`.
///
/// An item is `arp`, or an IP protocol: `tcp`, `udp`, `sctp`, `icmp` (of both versions), `ipip`,
/// `gre`, `esp` or `proto:NUMBER`. The first three may have a destination port or a range, and
/// more of those may follow as items of their own.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Steer {
    pub(crate) arp: bool,
    pub(crate) protocols: Vec<u8>,
    pub(crate) ports: Vec<(u8, RangeInclusive<u16>)>,
}

/// Why a text is not a [`Steer`].
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct SteerError(String);

impl Steer {
    /// Adds an item. `ported` is the protocol of the one before, if that had ports.
    fn add(&mut self, item: &str, ported: &mut Option<u8>) -> Option<()> {
        let with_ports = |name| match name {
            "tcp" => Some(6),
            "udp" => Some(17),
            "sctp" => Some(132),
            _ => None,
        };
        let (before, (name, rest)) = (ported.take(), item.split_once(':').unwrap_or(("", item)));
        match (name, rest) {
            ("", "arp") => self.arp = true,
            ("", "icmp") => self.protocols.extend([1, 58]),
            ("", "ipip") => self.protocols.extend([4, 41]),
            ("", "gre") => self.protocols.push(47),
            ("", "esp") => self.protocols.push(50),
            ("", "tcp" | "udp" | "sctp") => self.protocols.extend(with_ports(rest)),
            ("proto", number) => self.protocols.push(number.parse().ok()?),
            _ => {
                let (first, last) = rest.split_once('-').unwrap_or((rest, rest));
                let range = Some(first.parse().ok()?..=last.parse().ok()?).filter(|range| !range.is_empty());
                *ported = if name.is_empty() { before } else { with_ports(name) };
                self.ports.push(((*ported)?, range?));
            }
        }
        Some(())
    }
}

impl FromStr for Steer {
    type Err = SteerError;

    fn from_str(text: &str) -> Result<Self, SteerError> {
        if text.split(',').count() > MAX_RULES {
            return Err(SteerError(format!("it has more than {MAX_RULES} items; join ports into ranges")));
        }
        let (mut steer, mut ported) = (Self::default(), None);
        for item in text.split(',').map(str::trim) {
            steer.add(&item.to_ascii_lowercase(), &mut ported).ok_or_else(|| {
                SteerError(format!(
                    "`{}` is none of tcp, udp or sctp (with ports up to 65535, as in udp:443 or tcp:80-89), \
                     icmp, arp, ipip, gre, esp and proto:NUMBER",
                    Plain(item)
                ))
            })?;
        }
        Ok(steer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ports_follow_their_protocol() {
        let expected = Steer {
            arp: true,
            protocols: vec![1, 58, 6, 89],
            ports: vec![(17, 443..=443), (17, 8000..=8099), (132, 1..=1)],
        };
        assert_eq!("UDP:443, 8000-8099,icmp,tcp,arp,sctp:1,proto:89".parse::<Steer>().unwrap(), expected);
        for bad in ["", "udp:", "udp:65536", "udp:9-8", "443", "udp:1,arp,2", "icmp:3", "proto:256", "ssh"] {
            assert!(bad.parse::<Steer>().is_err(), "{bad}");
        }
    }
}
