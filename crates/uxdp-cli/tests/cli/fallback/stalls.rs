//! One worker stands still, while the others go on.

use std::collections::HashMap;
use std::net::{Ipv4Addr, UdpSocket};
use std::time::Duration;

use uxdp_testkit::sniffer::Sniffer;
use uxdp_testkit::wire::Wire;
use uxdp_testkit::{needs_root, shell, while_stalled};

use super::moves::rounds;
use super::{healthy, start};
use crate::Workspace;
use crate::running::{count, eventually};

/// Gives each destination the next port, and sends the frame back with that and its queue.
const NAT: &str = "
    struct { __uint(type, BPF_MAP_TYPE_HASH); __uint(max_entries, 1000000); __type(key, __u32); __type(value, __u64); } ports SEC(\".maps\");
    struct { __uint(type, BPF_MAP_TYPE_ARRAY); __uint(max_entries, 1); __type(key, __u32); __type(value, __u64); } next SEC(\".maps\");
    SEC(\"xdp\") int nat(struct xdp_md *ctx) {
        struct iphdr *ip = ipv4_header(ctx);
        __u32 zero = 0, flow = ip ? ip->daddr : 0;
        __u64 *known = bpf_map_lookup_elem(&ports, &flow), *counter = bpf_map_lookup_elem(&next, &zero);
        if (!ip || !counter)
            return XDP_DROP;
        __u64 answer[] = {known ? *known : __sync_fetch_and_add(counter, 1), ctx->rx_queue_index};
        bpf_map_update_elem(&ports, &flow, answer, BPF_NOEXIST);
        bpf_xdp_store_bytes(ctx, 42, answer, sizeof answer);
        return XDP_TX;
    }";

#[test]
fn a_nat_with_a_stalled_worker_gives_out_no_port_twice() {
    needs_root!();
    let (workspace, wire) = (Workspace::with(&[]), Wire::new(4));
    workspace.compile("nat.o", NAT);
    // The kernel's XDP_TX on a veth needs that of its peer.
    wire.far.shell(
        "ethtool -K far gro on; ip address add 192.0.2.1/24 dev far; ip route add 10.0.0.0/8 via 192.0.2.2
        ip neighbour add 192.0.2.2 lladdr 02:00:00:00:00:01 dev far",
    );
    // The kernel spreads a UDP socket's flows over the queues.
    let client = wire.far.run(|| UdpSocket::bind("192.0.2.1:0")).unwrap();
    let running = start(&workspace, "nat.o --iface near --on-exit kernel");
    let workers = shell(&format!("grep -l uxdp-worker /proc/{}/task/*/comm | cut -d/ -f5", running.id()));
    let (far, mut by_port, mut queues, mut flows) =
        (wire.far.run(|| Sniffer::on("far")), HashMap::new(), [false; 4], 0u32);
    let mut exchange = || {
        // A new flow, and one that has a port already.
        flows += 1;
        for flow in [flows, flows / 2] {
            client.send_to(&[0; 24], (Ipv4Addr::from(10 << 24 | flow), 9)).unwrap();
        }
        std::thread::sleep(Duration::from_micros(100));
        for echo in std::iter::from_fn(|| far.next()).map(|echo| echo.bytes) {
            let (port, flow) = (echo[42..50].to_vec(), echo[30..34].to_vec());
            assert_eq!(*by_port.entry(port).or_insert(flow.clone()), flow, "a port was given out twice");
            queues[usize::from(echo[50])] = true;
        }
    };
    for worker in workers.lines().cycle().take(rounds() as usize) {
        let before = count(&healthy(&workspace)["kernel_packets"]);
        (0..300).for_each(|_| exchange());
        while_stalled(worker.parse().unwrap(), || {
            eventually(|| {
                (0..500).for_each(|_| exchange());
                count(&workspace.run("stats --json").json()["kernel_packets"]) > before + 500
            });
            workspace.run("stats --check").fails(1, "a worker has stalled");
        });
        (0..300).for_each(|_| exchange());
    }
    let distinct: std::collections::HashSet<_> = by_port.values().collect();
    assert_eq!(
        (distinct.len(), queues),
        (by_port.len(), [true; 4]),
        "each flow has one port, and each queue has had flows"
    );
    println!("{} ports for {flows} flows, and lost: {}", by_port.len(), healthy(&workspace)["drops"]);
}
