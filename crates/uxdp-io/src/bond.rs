//! Chooses the slave through which a bond sends a frame, as the kernel's bonding driver does for XDP.

use std::sync::atomic::{AtomicU64, Ordering::*};
use std::sync::{Arc, Mutex, PoisonError};

const IPV4: u16 = 0x0800;
const IPV6: u16 = 0x86dd;
const ICMP: u8 = 1;
const IGMP: u8 = 2;
const ICMPV6: u8 = 58;

/// How frames are spread over the slaves that can send.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Spread {
    /// There is one active slave.
    #[default]
    ActiveBackup,
    /// Each slave takes this many frames in turn.
    RoundRobin(u32),
    /// By the hash that `xmit_hash_policy` names.
    Layer2,
    Layer23,
    Layer34,
}

/// A bond at one moment.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Slaves {
    pub spread: Spread,
    /// The indices of those that can send, in the order in which they were enslaved.
    pub usable: Vec<u32>,
}

#[derive(Debug, Default)]
struct Shared {
    slaves: Mutex<Slaves>,
    generation: AtomicU64,
}

/// One thread's view of a bond. Its clones follow the same bond.
#[derive(Clone, Debug, Default)]
pub struct Bond {
    /// The bond's interface.
    pub index: u32,
    shared: Arc<Shared>,
    /// A copy, so that choosing a slave takes no lock.
    slaves: Slaves,
    generation: u64,
    frames: u32,
}

impl Bond {
    pub(crate) fn new(index: u32) -> Self {
        Self { index, ..Self::default() }
    }

    pub(crate) fn update(&self, slaves: Slaves) {
        let mut known = self.shared.slaves.lock().unwrap_or_else(PoisonError::into_inner);
        if *known != slaves {
            *known = slaves;
            self.shared.generation.fetch_add(1, Release);
        }
    }

    /// The index of the slave that is to send this frame, if any can.
    pub fn slave_for(&mut self, frame: &[u8]) -> Option<u32> {
        let generation = self.shared.generation.load(Acquire);
        if std::mem::replace(&mut self.generation, generation) != generation {
            self.slaves.clone_from(&self.shared.slaves.lock().unwrap_or_else(PoisonError::into_inner));
        }
        let turn = match self.slaves.spread {
            Spread::ActiveBackup => 0,
            // Switches must see a host's multicast reports on one port.
            Spread::RoundRobin(_) if ether_type(frame) == Some(IPV4) && frame.get(23) == Some(&IGMP) => 0,
            Spread::RoundRobin(frames_each) => {
                self.frames = self.frames.wrapping_add(1);
                self.frames / frames_each.max(1)
            }
            Spread::Layer2 => link_hash(frame),
            spread => flow_hash(frame, spread == Spread::Layer34).unwrap_or_else(|| link_hash(frame)),
        };
        Some(self.slaves.usable[(turn as usize).checked_rem(self.slaves.usable.len())?])
    }
}

fn ether_type(frame: &[u8]) -> Option<u16> {
    frame.get(12..)?.first_chunk().copied().map(u16::from_be_bytes)
}

fn link_hash(frame: &[u8]) -> u32 {
    ether_type(frame).map_or(0, |ether_type| u32::from(frame[5] ^ frame[11]) ^ u32::from(ether_type))
}

/// What the hash takes from an IP header.
struct Header<'a> {
    /// The words of both addresses, folded into one.
    addresses: u32,
    /// None for a fragment.
    protocol: Option<u8>,
    payload: &'a [u8],
}

fn ip_header(ether_type: u16, packet: &[u8]) -> Option<Header<'_>> {
    let (addresses, protocol, len) = match ether_type {
        IPV4 => {
            let header: &[u8; 20] = packet.first_chunk()?;
            let is_whole = u16::from_be_bytes([header[6], header[7]]) & 0x3fff == 0;
            (&header[12..], is_whole.then_some(header[9]), 4 * usize::from(header[0] & 15))
        }
        IPV6 => (packet.get(8..40)?, Some(packet[6]), 40),
        _ => return None,
    };
    let addresses = addresses.as_chunks().0.iter().fold(0, |all, word| all ^ u32::from_ne_bytes(*word));
    Some(Header { addresses, protocol, payload: packet.get(len..).unwrap_or_default() })
}

/// The word that tells a flow from others between the same hosts: its ports, or its SPI.
fn ports(header: &Header<'_>) -> u32 {
    let at = match header.protocol {
        // TCP, UDP, DCCP, ESP, SCTP and UDP-Lite.
        Some(6 | 17 | 33 | 50 | 132 | 136) => 0,
        // The authentication header.
        Some(51) => 4,
        _ => return 0,
    };
    header.payload.get(at..).and_then(<[u8]>::first_chunk).copied().map_or(0, u32::from_ne_bytes)
}

fn flow_hash(frame: &[u8], with_ports: bool) -> Option<u32> {
    let ether_type = ether_type(frame)?;
    let mut header = ip_header(ether_type, &frame[14..])?;
    let mut flow = ports(&header);
    match (header.protocol, header.payload) {
        // An error goes the way of the packet that it quotes.
        (Some(ICMP), [3 | 4 | 5 | 11 | 12, _, _, _, _, _, _, _, quoted @ ..])
        | (Some(ICMPV6), [1..=4, _, _, _, _, _, _, _, quoted @ ..]) => {
            header = ip_header(ether_type, quoted)?;
            flow = ports(&header);
        }
        // Echoes and timestamps have an identifier.
        (Some(ICMP | ICMPV6), &[kind @ (0 | 8 | 13 | 14 | 128 | 129), code, _, _, high, low, _, _, ..]) => {
            let [first, second] = u16::from_be_bytes([high, low]).max(1).to_ne_bytes();
            flow = u32::from_ne_bytes([kind, code, first, second]);
        }
        _ => {}
    }
    let mut hash = header.addresses ^ if with_ports { flow } else { link_hash(frame) };
    hash ^= hash >> 16;
    hash ^= hash >> 8;
    // Ports are often all even.
    Some(hash >> u32::from(with_ports))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn clones_follow_a_failover_and_take_turns() {
        let (bond, frame) = (Bond::new(9), [0; 60]);
        let mut view = bond.clone();
        assert_eq!(view.slave_for(&frame), None);
        for active in [2, 3] {
            bond.update(Slaves { spread: Spread::ActiveBackup, usable: vec![active] });
            assert_eq!(view.slave_for(&frame), Some(active));
        }
        bond.update(Slaves { spread: Spread::RoundRobin(2), usable: vec![2, 3] });
        assert_eq!([(); 6].map(|()| view.slave_for(&frame).unwrap()), [2, 3, 3, 2, 2, 3]);
    }

    #[test]
    fn any_bytes_have_a_slave() {
        let (mut rng, mut bond) = (fastrand::Rng::with_seed(1), Bond::new(9));
        for spread in [Spread::Layer2, Spread::Layer23, Spread::Layer34] {
            bond.update(Slaves { spread, usable: vec![2, 3, 4] });
            for _ in 0..20_000 {
                let mut frame: Vec<u8> =
                    (0..120).map(|_| [rng.u8(..), 0, ICMP, 3, ICMPV6][rng.usize(..5)]).collect();
                frame[12..14].copy_from_slice(&[IPV4, IPV6][rng.usize(..2)].to_be_bytes());
                assert!(bond.slave_for(&frame[..rng.usize(..=120)]).is_some());
            }
        }
    }
}
