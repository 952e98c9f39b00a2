//! `--steer`: which traffic leaves the kernel.

use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::str::FromStr;

use ipnet::IpNet;
use uxdp_core::Plain;

const MAX_ITEMS: usize = 512;

/// The traffic that leaves the kernel, parsed from a list such as `udp:443,tcp:8000-8099,icmp`.
///
/// An item is `arp`, a destination address or prefix, or an IP protocol: `tcp`, `udp`, `sctp`, `icmp` (of both
/// versions), `ipip`, `gre`, `esp` or `proto:NUMBER`. The first three may have a destination port or a range, and
/// more of those may follow as items of their own. After `from:`, an address or a port is the source's.
///
/// An item that starts with `!` or `not ` stays in the kernel, whatever else matches. If all items do, the rest is taken.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Steer {
    pub(crate) wanted: Vec<Item>,
    pub(crate) unwanted: Vec<Item>,
}

/// Which end of a flow an item is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum End {
    Source,
    Destination,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Item {
    Arp,
    Protocol(u8),
    Ports(End, u8, RangeInclusive<u16>),
    Prefix(End, IpNet),
}

/// Why a text is not a [`Steer`].
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct SteerError(String);

/// What a port that follows takes from the item before: whether it is negated, its end and its protocol.
type Context = Option<(bool, End, u8)>;

fn with_ports(name: &str) -> Option<u8> {
    [("tcp", 6), ("udp", 17), ("sctp", 132)]
        .into_iter()
        .find(|(own, _)| *own == name)
        .map(|(_, number)| number)
}

fn port_range(text: &str) -> Option<RangeInclusive<u16>> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    Some(first.parse().ok()?..=last.parse().ok()?).filter(|range| !range.is_empty())
}

impl Steer {
    fn add(&mut self, text: &str, context: &mut Context) -> Option<()> {
        let before = context.take();
        let negated = text.strip_prefix('!').or(text.strip_prefix("not ")).or(text.strip_prefix("not:"));
        let (mut is_negated, text) = (negated.is_some(), negated.unwrap_or(text).trim_start());
        let (end, text) =
            text.strip_prefix("from:").map_or((End::Destination, text), |rest| (End::Source, rest));
        let prefix = text.parse().ok().or(text.parse::<IpAddr>().ok().map(IpNet::from));
        let protocols = |numbers: &[u8]| numbers.iter().copied().map(Item::Protocol).collect();
        let items = match text.split_once(':').unwrap_or(("", text)) {
            _ if let Some(prefix) = prefix => vec![Item::Prefix(end, IpNet::trunc(&prefix))],
            (name, ports) if let Some((protocol, ports)) = with_ports(name).zip(port_range(ports)) => {
                *context = Some((is_negated, end, protocol));
                vec![Item::Ports(end, protocol, ports)]
            }
            _ if end == End::Source => return None,
            ("", "arp") => vec![Item::Arp],
            ("", "icmp") => protocols(&[1, 58]),
            ("", "ipip") => protocols(&[4, 41]),
            ("", "gre") => protocols(&[47]),
            ("", "esp") => protocols(&[50]),
            ("", name) if let Some(protocol) = with_ports(name) => protocols(&[protocol]),
            ("proto", number) => protocols(&[number.parse().ok()?]),
            ("", ports) => {
                let (was_negated, end, protocol) = before?;
                is_negated |= was_negated;
                *context = before;
                vec![Item::Ports(end, protocol, port_range(ports)?)]
            }
            _ => return None,
        };
        if is_negated { &mut self.unwanted } else { &mut self.wanted }.extend(items);
        Some(())
    }
}

impl FromStr for Steer {
    type Err = SteerError;

    fn from_str(text: &str) -> Result<Self, SteerError> {
        if text.split(',').count() > MAX_ITEMS {
            return Err(SteerError(format!(
                "it has more than {MAX_ITEMS} items; join ports into ranges, and addresses into prefixes"
            )));
        }
        let (mut steer, mut context) = (Self::default(), None);
        for item in text.split(',').map(str::trim) {
            steer.add(&item.to_ascii_lowercase(), &mut context).ok_or_else(|| {
                SteerError(format!(
                    "`{}` is none of tcp, udp or sctp (with ports up to 65535, as in udp:443 or tcp:80-89), \
                     icmp, arp, ipip, gre, esp, proto:NUMBER, an address and a prefix; `!` or `from:` may come before one",
                    Plain(item)
                ))
            })?;
        }
        Ok(steer)
    }
}

#[cfg(test)]
mod tests {
    use super::End::*;
    use super::Item::*;
    use super::*;

    #[test]
    fn ports_follow_their_protocol() {
        let steer: Steer = "UDP:443, 8000-8099,icmp,tcp,arp,proto:89".parse().unwrap();
        let ports = [443..=443, 8000..=8099].map(|ports| Ports(Destination, 17, ports));
        assert_eq!(
            steer.wanted,
            [&ports[..], &[Protocol(1), Protocol(58), Protocol(6), Arp, Protocol(89)]].concat()
        );
        for bad in ["", "udp:", "udp:65536", "udp:9-8", "443", "udp:1,arp,2", "icmp:3", "proto:256", "ssh"] {
            assert!(bad.parse::<Steer>().is_err(), "{bad}");
        }
    }

    #[test]
    fn addresses_sources_and_negations_are_read() {
        let steer: Steer = "192.0.2.9/24, from:2001:db8::1, !tcp:22,179, not from:tcp:179".parse().unwrap();
        let prefix = |end, text: &str| Prefix(end, text.parse().unwrap());
        assert_eq!(steer.wanted, [prefix(Destination, "192.0.2.0/24"), prefix(Source, "2001:db8::1/128")]);
        assert_eq!(
            steer.unwanted,
            [Ports(Destination, 6, 22..=22), Ports(Destination, 6, 179..=179), Ports(Source, 6, 179..=179)]
        );
        for bad in ["!", "10.0.0.0/33", "10.0.0", "from:icmp", "from:22", "!!tcp"] {
            assert!(bad.parse::<Steer>().is_err(), "{bad}");
        }
    }
}
