//! Metadata from the driver to the program, and from the program to tc.

use std::path::Path;

use uxdp_core::ObjectFile;
use uxdp_core::kernel::{KernelMap, KernelProgram};
use uxdp_testkit::sniffer::Sniffer;
use uxdp_testkit::{eventually, needs_root, packets, skip};

use crate::exec::Machine;
use crate::running::Running;

/// Writes the kfuncs' answers into each IPv4 frame, and passes it.
const HINTS: &str = r#"
    enum xdp_rss_hash_type { XDP_RSS_TYPE_NONE };
    extern int bpf_xdp_metadata_rx_timestamp(const struct xdp_md *, __u64 *) __ksym;
    extern int bpf_xdp_metadata_rx_hash(const struct xdp_md *, __u32 *, enum xdp_rss_hash_type *) __ksym;
    extern int bpf_xdp_metadata_rx_vlan_tag(const struct xdp_md *, __be16 *, __u16 *) __ksym;
    SEC("xdp") int hints(struct xdp_md *ctx) {
        struct { __u64 time; __u32 hash; enum xdp_rss_hash_type type; __u16 tag[2]; int results[3]; } seen = {1, 2, 3, {4, 0}};
        seen.results[0] = bpf_xdp_metadata_rx_timestamp(ctx, &seen.time);
        seen.results[1] = bpf_xdp_metadata_rx_hash(ctx, &seen.hash, &seen.type);
        seen.results[2] = bpf_xdp_metadata_rx_vlan_tag(ctx, &seen.tag[0], &seen.tag[1]);
        return bpf_xdp_store_bytes(ctx, 42, &seen, sizeof seen) ? XDP_DROP : XDP_PASS;
    }"#;

/// XDP gives every other frame metadata, and tc writes that over the frame's end.
pub const MARKS: &str = r#"
    SEC("xdp") int mark(struct xdp_md *ctx) {
        __u8 first = 0;
        bpf_xdp_load_bytes(ctx, 14, &first, 1);
        if (first % 2 && !bpf_xdp_adjust_meta(ctx, -8) && (void *)(long)ctx->data_meta + 8 <= packet_start(ctx))
            *(__u64 *)(long)ctx->data_meta = 0x0101010101010101 * first;
        return XDP_PASS;
    }
    SEC("tc") int show(struct __sk_buff *skb) {
        __u64 *meta = (void *)(long)skb->data_meta, seen = (void *)(meta + 1) <= (void *)(long)skb->data ? *meta : 0;
        bpf_skb_store_bytes(skb, skb->len - 8, &seen, 8, 0);
        return bpf_redirect(skb->ifindex, 0);
    }"#;

#[test]
fn a_program_gets_the_drivers_hints() {
    needs_root!();
    let machine = Machine::with(&[]);
    machine.compile("hints.o", HINTS);
    let program = ObjectFile::parse(&std::fs::read(machine.path("hints.o")).unwrap())
        .unwrap()
        .relocate("hints")
        .unwrap()
        .unwrap();
    let index = machine.shell("ip -o link show dev near | cut -d: -f1").trim().parse().unwrap();
    let maps: Vec<_> = program.maps.iter().map(|spec| KernelMap::create(spec, None).unwrap()).collect();
    let link = match KernelProgram::load_for(Some(index), &program, &maps, None) {
        Ok(bound) => bound.attach(index, false).unwrap(),
        Err(why) => return skip(&format!("this kernel has no receive metadata: {why}")),
    };
    machine.wire.far.shell(
        "ip address add 192.0.2.1/24 dev far; ip neighbour add 192.0.2.2 lladdr 02:00:00:00:00:01 dev far",
    );
    // A connected socket gives its frames a hash.
    let (client, host) =
        (machine.wire.far.run(|| std::net::UdpSocket::bind("192.0.2.1:0")).unwrap(), Sniffer::on("near"));
    client.connect("192.0.2.2:9").unwrap();
    let answers = || {
        let mut arrival = None;
        client.send(&[0; 32]).unwrap();
        eventually(|| arrival.insert(host.next()).is_some());
        arrival.flatten().unwrap().bytes.split_off(42)
    };
    let expected = answers();
    assert_eq!(expected[24..28], [0; 4], "the kernel has a hash");
    drop(link);
    for engine in ["jit", "checked"] {
        let running = Running::data_plane(&machine, &format!("hints.o --engine {engine}"), "--iface near");
        assert_eq!(answers(), expected);
        running.interrupt();
    }
}

pub fn reaches_tc(programs: &Path) {
    let (machine, object) = (Machine::with(&[]), programs.join("marks.o").display().to_string());
    machine.shell(&format!(
        "tc qdisc add dev near clsact; tc filter add dev near ingress bpf da obj {object} sec tc"
    ));
    let shown = || {
        [1, 2, 3].map(|first| {
            machine.wire.send(&packets::ethernet(0x88b5, &[first; 60]));
            machine.wire.receive().split_off(66)
        })
    };
    machine.shell(&format!("ip link set dev near xdpdrv obj {object} sec xdp"));
    assert_eq!(shown(), [[1; 8], [0; 8], [3; 8]], "in the kernel");
    machine.shell("ip link set dev near xdp off");
    for mode in ["native", "generic"] {
        let running = Running::data_plane(
            &machine,
            &format!("{object} --engine checked"),
            &format!("--iface near --xdp-mode {mode}"),
        );
        assert_eq!(shown(), [[1; 8], [0; 8], [3; 8]], "{mode}");
        running.interrupt();
    }
}
