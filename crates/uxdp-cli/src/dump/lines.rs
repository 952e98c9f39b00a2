//! A line of text or JSON for each captured frame.

use std::io::{self, Write};
use std::net::{IpAddr, SocketAddr};
use std::time::UNIX_EPOCH;

use etherparse::{LaxNetSlice, LaxSlicedPacket, TransportSlice};
use serde_json::{Map, Value};
use uxdp_core::Plain;
use uxdp_dataplane::capture::Captured;

fn mac(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect::<Vec<_>>().join(":")
}

/// The addresses and the protocol of a frame, as far as its bytes go.
fn describe(frame: &[u8]) -> String {
    let Ok(packet) = LaxSlicedPacket::from_ethernet(frame) else { return "no whole Ethernet header".into() };
    let tags: String = packet.vlan_ids().iter().map(|id| format!("vlan {} ", id.value())).collect();
    let ((from, to), protocol): ((IpAddr, IpAddr), _) = match &packet.net {
        Some(LaxNetSlice::Ipv4(ip)) => {
            ((ip.header().source_addr().into(), ip.header().destination_addr().into()), ip.payload())
        }
        Some(LaxNetSlice::Ipv6(ip)) => {
            ((ip.header().source_addr().into(), ip.header().destination_addr().into()), ip.payload())
        }
        other => {
            let ethertype = packet.ether_payload().map_or(0, |payload| payload.ether_type.0);
            let kind = if other.is_some() { "ARP".into() } else { format!("ethertype {ethertype:#06x}") };
            return format!("{tags}{} > {} {kind}", mac(&frame[6..12]), mac(&frame[..6]));
        }
    };
    let name = protocol
        .ip_number
        .keyword_str()
        .map_or_else(|| format!("protocol {}", protocol.ip_number.0), Into::into);
    let with_ports = |source, destination| {
        format!("{tags}{} > {} {name}", SocketAddr::new(from, source), SocketAddr::new(to, destination))
    };
    match &packet.transport {
        Some(TransportSlice::Udp(udp)) => with_ports(udp.source_port(), udp.destination_port()),
        Some(TransportSlice::Tcp(tcp)) => {
            let flags = [(tcp.syn(), " SYN"), (tcp.fin(), " FIN"), (tcp.rst(), " RST"), (tcp.ack(), " ACK")];
            let set: String = flags.iter().filter(|(is_set, _)| *is_set).map(|(_, name)| *name).collect();
            with_ports(tcp.source_port(), tcp.destination_port()) + &set
        }
        _ => format!("{tags}{from} > {to} {name}{}", if protocol.fragmented { " fragment" } else { "" }),
    }
}

pub fn write(out: &mut impl Write, packet: &Captured<'_>, is_json: bool) -> io::Result<()> {
    let (time, summary) =
        (humantime::format_rfc3339_micros(UNIX_EPOCH + packet.time).to_string(), describe(packet.bytes));
    let field =
        |(name, text): (&str, &str)| (name.into(), text.parse::<u32>().map_or(text.into(), Value::from));
    let mut fields: Map<_, _> =
        packet.comment.split(' ').filter_map(|pair| pair.split_once('=')).map(field).collect();
    if is_json {
        let data = uxdp_control::state::hex(packet.bytes);
        let rest = [
            ("time", time.into()),
            ("size", packet.size.into()),
            ("summary", summary.into()),
            ("data", data.into()),
        ];
        fields.extend(rest.map(|(name, value)| (name.into(), value)));
        return writeln!(out, "{}", Value::from(fields));
    }
    let [point, verdict] =
        ["at", "verdict"].map(|name| Plain(fields.get(name).and_then(Value::as_str).unwrap_or_default()));
    let ifindex = fields.get("ifindex").and_then(Value::as_u64).unwrap_or(0);
    writeln!(out, "{time} if{ifindex} {point:6} {verdict:4} {summary}, {} bytes", packet.size)
}

#[cfg(test)]
mod tests {
    use uxdp_testkit::packets::{UDP, ethernet, ipv4, mixed};

    use super::describe;

    #[test]
    fn frames_are_described_however_they_are_cut() {
        let datagram = ipv4([192, 0, 2, 1], [192, 0, 2, 2], UDP, &[0x30, 0x39, 0, 53, 0, 8, 0, 0]);
        assert_eq!(describe(&datagram), "192.0.2.1:12345 > 192.0.2.2:53 UDP");
        assert_eq!(describe(&datagram[..36]), "192.0.2.1 > 192.0.2.2 UDP");
        assert_eq!(
            describe(&ethernet(0x88b5, &[0; 50])),
            "02:00:00:00:00:02 > 02:00:00:00:00:01 ethertype 0x88b5"
        );
        for frame in mixed(200, 1) {
            (0..frame.len().min(90)).for_each(|len| assert!(!describe(&frame[..len]).is_empty()));
        }
    }
}
