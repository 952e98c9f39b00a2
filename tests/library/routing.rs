//! `bpf_fib_lookup` against the kernel's, in a namespace whose routes change.

use std::time::{Duration, Instant};

use uxdp_testkit::{enter_new_network, needs_root, shell};

use crate::{InKernel, agree, object};

/// The frame is the query, then the flags. The answer replaces the query.
const SOURCE: &str = "
    SEC(\"xdp\") int test(struct xdp_md *ctx) {
        struct { struct bpf_fib_lookup query; __u32 flags; } in = {};
        bpf_xdp_load_bytes(ctx, 0, &in, sizeof(in));
        long result = bpf_fib_lookup(ctx, &in.query, sizeof(in.query), in.flags);
        bpf_xdp_store_bytes(ctx, 0, &in, sizeof(in));
        return result;
    }";

const NETWORK: &str = "
    for name in a b c; do
        ip link add name $name index $((10 + 0x$name)) type veth peer name peer_$name
        ip link set dev $name up; ip link set dev peer_$name up
    done
    ip link set lo up; ip link set dev b mtu 1400
    for family in ipv4 ipv6; do for name in all a b; do echo 1 > /proc/sys/net/$family/conf/$name/forwarding; done; done
    echo 0 > /proc/sys/net/ipv4/conf/c/forwarding
    ip address add 10.0.0.1/24 dev a; ip address add 10.1.0.1/24 dev b
    ip address add fd00::1/64 dev a nodad; ip address add fd01::1/64 dev b nodad
    for address in 10.0.0.2 fd00::2; do ip neighbour add $address lladdr 02:00:00:00:00:0a dev a; done
    for address in 10.1.0.2 fd01::2; do ip neighbour add $address lladdr 02:00:00:00:00:0b dev b; done
    route() { ip route add $1 10.$2.0.0/16 ${3:+via 10.$3.0.2} $4; ip route add $1 fd0$2::/16 ${3:+via fd0$3::2} $4; }
    route '' 2 0 'metric 7'; route '' 2 1 'metric 9'; route '' 3 1 'mtu lock 1300'
    route blackhole 4; route unreachable 5; route prohibit 6; route throw 7
    route '' 2 1 'table 100'; route '' 7 0 'table 100'
    ip route add 10.8.0.0/16 via inet6 fd00::2 dev a src 10.1.0.1
    ip route add 10.2.0.2/32 via 10.1.0.9";

const RULES: &str = "
    for family in -4 -6; do
        ip $family rule add fwmark 1 table 100; ip $family rule add iif b ipproto udp dport 53 table 100
        ip $family rule add fwmark 2/2 iif a prohibit; ip $family rule add priority 40000 table 100
    done
    ip rule add from 10.1.0.0/16 to 10.3.0.0/16 blackhole; ip link set dev b down";

fn query(family: u8, device: u32, [source, destination]: [[u8; 2]; 2], flags: u32) -> Vec<u8> {
    let address = |[net, host]: [u8; 2]| match family {
        10 => (0xfd << 120 | u128::from(net) << 112 | u128::from(host)).to_be_bytes().to_vec(),
        _ => [[10, net, 0, host], [0; 4], [0; 4], [0; 4]].concat(),
    };
    [
        &[family, 17, 0, 1, 0, 53, 0, 0][..],
        &device.to_ne_bytes(),
        &[0; 4],
        &address(source),
        &address(destination),
        &[0; 16],
        &flags.to_ne_bytes(),
    ]
    .concat()
}

#[test]
fn lookups_give_the_kernels_answers() {
    needs_root!();
    enter_new_network();
    let mut rng = fastrand::Rng::with_seed(1);
    let random = |_| {
        let flags = rng.u32(..64) & rng.u32(..64) | u32::from(rng.u8(..) == 0) << 20;
        let addresses = [[rng.u8(..2), 5], [rng.u8(..10), rng.u8(1..4)]];
        let mut query = query(
            [2, 2, 2, 10, 10, 10, 1][rng.usize(..7)],
            [20, 20, 20, 21, 21, 22, 99][rng.usize(..7)],
            addresses,
            flags,
        );
        query[6..8].copy_from_slice(&[0u16, 0, 1350, 1450, 9000][rng.usize(..5)].to_ne_bytes());
        (query[48], query[52]) = ([0, 100, 254, 77][rng.usize(..4)], rng.u8(..4));
        query
    };
    let (object, queries): (_, Vec<_>) = (object(SOURCE, &[]), (0..20_000).map(random).collect());
    for change in [NETWORK, RULES] {
        shell(change);
        agree(&object, "test", "{}", &queries);
    }
}

#[test]
fn the_mirror_follows_netlink() {
    needs_root!();
    enter_new_network();
    shell(NETWORK);
    let mut runner = object(SOURCE, &[]).load().unwrap().program("test").unwrap().runner().unwrap();
    let (success, not_forwarded, disabled, no_neighbour) = (0, 4, 5, 7);
    let steps = [
        ("true", not_forwarded),
        ("ip route add 10.9.0.0/16 via 10.1.0.3", no_neighbour),
        ("ip neighbour add 10.1.0.3 lladdr 02:00:00:00:00:03 dev b", success),
        // The kernel drops the route without a notification of its own.
        ("ip link set dev b down", not_forwarded),
        ("echo 0 > /proc/sys/net/ipv4/conf/a/forwarding", disabled),
    ];
    for (change, expected) in steps {
        shell(change);
        let deadline = Instant::now() + Duration::from_secs(20);
        while runner.try_run(&mut query(2, 20, [[0, 5], [9, 1]], 0)) != Ok(expected) {
            assert!(Instant::now() < deadline, "the mirror missed `{change}`");
            std::thread::sleep(Duration::from_millis(2));
        }
    }
}

#[test]
fn the_mirror_equals_the_kernel_after_random_changes() {
    needs_root!();
    enter_new_network();
    shell(NETWORK);
    let (kernel, mut runner) = (
        InKernel::new(SOURCE),
        object(SOURCE, &[]).load().unwrap().program("test").unwrap().runner().unwrap(),
    );
    let queries: Vec<_> = (0..2 * 3 * 4 * 4)
        .map(|n| query([2, 10][n % 2], 20, [[0, 5], [9 + n as u8 / 2 % 3, n as u8 / 6 % 4]], n as u32 / 24))
        .collect();
    let mut rng = fastrand::Rng::with_seed(1);
    let mut change = |_| {
        let (net, host, side, v6) = (rng.u8(9..12), rng.u8(..4), rng.u8(..2), rng.bool());
        let (prefix, gateway) = match v6 {
            true => (
                [
                    format!("fd{net:02x}::/16"),
                    format!("fd{net:02x}::{host}/128"),
                    "fd08::/14".into(),
                    "::/0".into(),
                ],
                format!("fd0{side}::2"),
            ),
            false => (
                [
                    format!("10.{net}.0.0/16"),
                    format!("10.{net}.0.{host}/32"),
                    "10.8.0.0/14".into(),
                    "0.0.0.0/0".into(),
                ],
                format!("10.{side}.0.2"),
            ),
        };
        let (prefix, id, metric) = (&prefix[rng.usize(..4)], 1 + u8::from(v6), rng.u8(1..4));
        match rng.u8(..12) {
            0 => format!("nexthop replace id {id} via {gateway} dev {}", ["a", "b"][usize::from(side)]),
            1 => format!("nexthop delete id {id}"),
            2 | 3 => format!("route replace {prefix} nhid {id} metric {metric}"),
            4 => format!(
                "route replace {} {prefix} metric {metric}",
                ["blackhole", "prohibit"][usize::from(side)]
            ),
            5..9 => format!("route delete {prefix} metric {metric}"),
            // IPv6 would make another hop of a second route, and the choice among hops is not the kernel's.
            _ => format!(
                "route {} {prefix} via {gateway} metric {metric}",
                if v6 { "replace" } else { ["replace", "append", "prepend"][rng.usize(..3)] }
            ),
        }
    };
    for round in 0..60 {
        let batch = (0..8).map(&mut change).collect::<Vec<_>>().join("\n");
        // Some of the changes are refused, such as the deletion of a route that is not there.
        shell(&format!(
            "echo {} > /proc/sys/net/ipv4/nexthop_compat_mode; echo '{batch}' | ip -force -batch - 2>/dev/null || true",
            round / 30
        ));
        let deadline = Instant::now() + Duration::from_secs(20);
        for (query, (code, answer)) in queries.iter().map(|query| (query, kernel.run(query))) {
            let mut frame = query.clone();
            while runner.try_run(&mut frame) != Ok(code) || frame != answer {
                assert!(
                    Instant::now() < deadline,
                    "{query:?} gives {frame:?}, not {code} and {answer:?}, after:\n{batch}\n{}",
                    shell("ip route; ip -6 route")
                );
                frame.clone_from(query);
            }
        }
    }
}
