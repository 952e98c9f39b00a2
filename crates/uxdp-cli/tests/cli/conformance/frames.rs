//! The test frames, which carry orders for `obedient.c`.

use uxdp_testkit::guest::{FAR_MACS, NEAR_MACS};
use uxdp_testkit::packets::{self, UDP};

const TEST_PORT: u16 = 7777;
/// What follows the program's order, and then the frame's case and number.
const MARK: &[u8] = b"conform";

/// As in `obedient.c`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Command {
    Drop,
    Pass,
    Tx,
    Redirect,
    Encapsulate,
    TagTwice,
    Shrink,
    GrowAndPass,
}

impl Command {
    pub fn verdict(self) -> &'static str {
        match self {
            Self::Drop => "drop",
            Self::Pass | Self::GrowAndPass => "pass",
            Self::Redirect => "redirect",
            _ => "tx",
        }
    }
}

/// Frames of one kind, each of another flow.
#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub name: &'static str,
    pub command: Command,
    pub count: u16,
    pub size: usize,
    tags: &'static [u8],
    is_ipv6: bool,
    /// Whether a link may lose them under the kernel too, being too large for it.
    pub may_be_lost: bool,
}

const VLAN: &[u8] = &[0x81, 0, 0x20, 5];
const TWO_VLANS: &[u8] = &[0x81, 0, 0, 5, 0x81, 0, 0, 6];
const SERVICE_VLAN: &[u8] = &[0x88, 0xa8, 0, 5, 0x81, 0, 0, 6];

const fn case(name: &'static str, command: Command, count: u16, size: usize) -> Case {
    Case { name, command, count, size, tags: &[], is_ipv6: false, may_be_lost: false }
}

pub const PROBE: Case = case("probe", Command::Tx, 1, 100);
pub const PROBE_SECOND: Case = case("probe of the second link", Command::Redirect, 1, 100);
pub const FLOOD: Case = case("flood", Command::Drop, 1, 80);

pub const ORDINARY: &[Case] = &[
    case("drop", Command::Drop, 200, 80),
    case("tx", Command::Tx, 200, 80),
    case("tx of full frames", Command::Tx, 8, 1514),
    Case { is_ipv6: true, ..case("tx of IPv6", Command::Tx, 16, 200) },
    Case { tags: VLAN, ..case("tx with a VLAN tag", Command::Tx, 8, 100) },
    case("pass", Command::Pass, 32, 80),
    case("pass of full frames", Command::Pass, 4, 1514),
    Case { is_ipv6: true, ..case("pass of IPv6", Command::Pass, 8, 200) },
    Case { tags: VLAN, ..case("pass with a VLAN tag", Command::Pass, 8, 100) },
    Case { tags: VLAN, ..case("pass of full frames with a VLAN tag", Command::Pass, 4, 1514) },
    Case { tags: TWO_VLANS, ..case("pass with two VLAN tags", Command::Pass, 4, 100) },
    Case { tags: SERVICE_VLAN, ..case("pass with an 802.1ad tag", Command::Pass, 4, 100) },
    Case { tags: VLAN, ..case("drop with a VLAN tag", Command::Drop, 8, 100) },
    case("redirect", Command::Redirect, 32, 80),
    case("redirect of full frames", Command::Redirect, 4, 1514),
    Case { tags: VLAN, ..case("redirect with a VLAN tag", Command::Redirect, 4, 100) },
    case("head growth", Command::Encapsulate, 8, 100),
    Case { may_be_lost: true, ..case("head growth beyond the MTU", Command::Encapsulate, 4, 1514) },
    Case { may_be_lost: true, ..case("QinQ of 1,522 bytes", Command::TagTwice, 4, 1514) },
    case("tail cut", Command::Shrink, 8, 200),
    case("head and tail growth, then pass", Command::GrowAndPass, 8, 100),
    Case { tags: VLAN, ..case("head and tail growth under a VLAN tag", Command::GrowAndPass, 4, 100) },
];

pub const JUMBO: &[Case] = &[
    case("tx", Command::Tx, 8, 80),
    case("drop of jumbo frames", Command::Drop, 8, 9014),
    case("tx of jumbo frames", Command::Tx, 8, 9014),
    case("pass of jumbo frames", Command::Pass, 8, 9014),
    Case { tags: VLAN, ..case("pass of jumbo frames with a VLAN tag", Command::Pass, 4, 9014) },
    Case { may_be_lost: true, ..case("redirect of jumbo frames", Command::Redirect, 8, 9014) },
    case("tail cut of jumbo frames", Command::Shrink, 4, 5000),
];

impl Case {
    /// One of its frames. `place` stands for the case, and `target` is the index to redirect to.
    pub fn frame(&self, place: u8, number: u16, target: u32) -> Vec<u8> {
        let len = self.size - if self.is_ipv6 { 54 } else { 34 };
        let header = [1024 + 7 * number, TEST_PORT, len as u16, 0].map(u16::to_be_bytes);
        let order = [[self.command as u8, 0, 0, 0], target.to_ne_bytes()];
        let mut udp = [header.as_flattened(), order.as_flattened(), MARK, &[place]].concat();
        udp.extend((udp.len()..len).map(|at| (at + usize::from(number)) as u8));
        let host = (number % 250) as u8 + 1;
        let mut frame = if self.is_ipv6 {
            let [high, low] = (len as u16).to_be_bytes();
            let [source, destination] =
                [host.into(), 0x999].map(|last: u128| (0x2001_0db8_0009 << 80 | last).to_be_bytes());
            packets::ethernet(
                0x86dd,
                &[&[0x60, 0, 0, 0, high, low, UDP, 64][..], &source, &destination, &udp].concat(),
            )
        } else {
            packets::ipv4([198, 18, 0, host], [198, 19, 0, 1], UDP, &udp)
        };
        frame.splice(..12, [&NEAR_MACS[0][..], &FAR_MACS[0], self.tags].concat());
        frame
    }
}

/// The place of the case that a frame is of, whatever has become of its headers.
pub fn place_of(frame: &[u8]) -> Option<u8> {
    frame.windows(MARK.len() + 1).find_map(|window| window.strip_prefix(MARK).map(|rest| rest[0]))
}
