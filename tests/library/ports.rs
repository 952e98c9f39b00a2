//! AF_XDP's ports on veth, driven by hand, so that a burst holds exactly the frames that were sent.

use uxdp::{Action, AfXdp, Counters, Device, Needs, Polling, Port, Tally};
use uxdp_io::Umems;
use uxdp_testkit::packets::{ethernet, tcp_train};
use uxdp_testkit::sniffer::Sniffer;
use uxdp_testkit::wire::Wire;
use uxdp_testkit::{eventually, needs_root, shell};

fn open(name: &str, umems: &Umems) -> Box<dyn Port> {
    let mut device = Box::new(AfXdp::new(name));
    device.share_buffers(umems);
    device.open(Needs::new(1, false, Polling::Sleep, true)).unwrap().remove(0)
}

#[test]
fn a_redirect_sends_the_buffer_that_the_frame_came_in() {
    needs_root!();
    let (near, other) = (Wire::new(1), Wire::add("other", 1, 2000));
    let (umems, counters) = (Umems::among(["near", "other"]), Counters::default());
    let (mut ingress, mut egress) = (open("near", &umems), open("other", &umems));
    // More frames than both ports have buffers, so none may go astray.
    for _ in 0..50_000 {
        near.send(&ethernet(0x88b5, b"before"));
        let mut tally = Tally::default();
        eventually(|| {
            for mut packet in ingress.receive(&counters).unwrap().unwrap().packets() {
                // SAFETY: the packet goes straight back to its port.
                unsafe { egress.adopt(&mut packet, false, &counters) };
                // A copy would not see this.
                packet.data_mut()[14..].copy_from_slice(b"after!");
                packet.set_action(Action::Drop);
                tally.add(packet.code());
            }
            tally.count(Action::Drop) > 0
        });
        egress.flush(&counters).and(ingress.complete(tally, &counters)).unwrap();
        assert_eq!(other.receive(), ethernet(0x88b5, b"after!"));
    }
}

#[test]
fn a_burst_of_tcp_segments_reaches_the_host_as_one_unless_that_would_show() {
    needs_root!();
    pass_segments("true", true);
    pass_segments("echo 1 > /proc/sys/net/ipv4/ip_forward", false);
    pass_segments("echo 1 > /proc/sys/net/ipv6/conf/near/forwarding; ethtool -K near gro on", true);
    pass_segments("ip link add name switch type bridge; ip link set dev near master switch", false);
}

fn pass_segments(set_up: &str, are_merged: bool) {
    let (wire, counters) = (Wire::new(1), Counters::default());
    shell(&format!("echo 0 > /proc/sys/net/ipv4/ip_forward; {set_up}"));
    let (mut port, host, sender) =
        (open("near", &Umems::default()), Sniffer::on("near"), wire.far.run(|| Sniffer::on("far")));
    for (is_v6, headers) in [(false, 58), (true, 78)] {
        let segments = tcp_train(is_v6, &[1000, 1000, 1000, 10]);
        assert!(segments.iter().all(|segment| sender.send(segment, std::time::Duration::from_secs(20))));
        let (mut tally, mut bursts) = (Tally::default(), 0);
        let mut left = segments.len() as u64;
        eventually(|| {
            for mut packet in port.receive(&counters).unwrap().unwrap().packets() {
                packet.set_action(Action::Pass);
                tally.add(packet.code());
            }
            bursts += usize::from(tally.count(Action::Pass) > 0);
            left -= tally.count(Action::Pass) as u64;
            port.complete(std::mem::take(&mut tally), &counters).unwrap();
            left == 0
        });
        let (mut arrived, sent) =
            (Vec::new(), Vec::from_iter(segments.iter().map(|segment| &segment[headers..])).concat());
        eventually(|| {
            arrived.extend(host.next().map(|frame| frame.bytes[headers..].to_vec()));
            arrived.concat().len() >= sent.len()
        });
        assert_eq!(
            (arrived.concat(), arrived.len()),
            (sent, if are_merged { bursts } else { segments.len() }),
            "{set_up}"
        );
    }
}
