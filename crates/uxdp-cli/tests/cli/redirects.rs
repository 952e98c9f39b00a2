//! `XDP_REDIRECT` between ports and between workers, and whole network functions.

use std::io::{Read, Write};
use std::net::TcpListener;
use std::process::Command;

use serde_json::{Value, json};
use uxdp_testkit::wire::{Namespace, Wire};
use uxdp_testkit::{needs_root, packets, shell};

use crate::Workspace;
use crate::live::numbered;
use crate::running::{Running, count, eventually};

const KINDS: [&str; 2] = ["", "--dpdk"];

/// The first two CPUs that the process has, or its only one.
pub fn cpus() -> Vec<usize> {
    let allowed = rustix::thread::sched_getaffinity(None).unwrap();
    (0..rustix::thread::CpuSet::MAX_CPU).filter(|cpu| allowed.is_set(*cpu)).take(2).collect()
}

/// One worker, then two.
fn teams() -> [String; 2] {
    let cpus: Vec<_> = cpus().iter().map(usize::to_string).collect();
    [format!("--cpus {}", cpus[0]), format!("--cpus {}", cpus.join(","))]
}

#[test]
fn curl_fetches_a_file_through_the_load_balancer() {
    needs_root!();
    let workspace = Workspace::with(&["balancer", "decapsulate"]);
    let ring: Value = (0..4099).map(|slot| json!({"key": slot, "value": slot % 2})).collect();
    let services = json!([{"key": {"addr": "203.0.113.1", "port": 80, "protocol": 6}, "value": 0}]);
    let backends = json!([{"key": 0, "value": "10.1.0.2"}, {"key": 1, "value": "10.1.1.2"}]);
    workspace
        .write("maps.json", json!({"services": services, "rings": ring, "backends": backends}).to_string());
    let file: String = (0..100_000).map(|line| format!("{line}\n")).collect();
    for kind in KINDS {
        // This namespace is the client, and routes between the balancer and the backends.
        Namespace::enter_new();
        shell(
            "cd /proc/sys/net/ipv4; echo 1 > ip_forward; echo 0 > conf/all/rp_filter; echo 0 > conf/default/rp_filter",
        );
        let balancer = Namespace::behind("to_balancer", "near", "");
        shell("ip address add 10.0.0.1/24 dev to_balancer; ip route add 203.0.113.1 via 10.0.0.2 mtu 1400");
        balancer.shell("ip address add 10.0.0.2/24 dev near");
        let backends = [0, 1].map(|number| {
            let backend = Namespace::behind(&format!("to_backend{number}"), "far", "");
            shell(&format!("ip address add 10.1.{number}.1/24 dev to_backend{number}"));
            backend.shell(&format!(
                "ip address add 10.1.{number}.2/24 dev far; ip address add 203.0.113.1 dev lo
                ip route add default via 10.1.{number}.1; ip link set dev far xdp obj {} sec xdp",
                workspace.path("decapsulate.o").display()
            ));
            let (listener, file) =
                (backend.run(|| TcpListener::bind("203.0.113.1:80")).unwrap(), file.clone());
            std::thread::spawn(move || {
                for mut client in listener.incoming().flatten() {
                    assert!(client.read(&mut [0; 4096]).unwrap() > 0);
                    write!(client, "HTTP/1.0 200 OK\r\n\r\n{number}{file}").unwrap();
                }
            });
            backend
        });
        let uxdp = balancer.run(|| {
            Running::data_plane(&workspace, "balancer.o --maps maps.json", &format!("{kind} --iface near"))
        });
        let mut answered = [false; 2];
        for _ in 0..40 {
            let body = shell("curl --silent --fail --noproxy '*' --max-time 20 http://203.0.113.1/");
            assert!(body[1..] == file);
            answered[body[..1].parse::<usize>().unwrap()] = true;
        }
        assert_eq!(answered, backends.map(|_| true));
        assert!(count(&uxdp.interrupt()["sent"]) > 120);
    }
}

#[test]
fn a_router_carries_iperf3_and_jumbo_frames() {
    needs_root!();
    let workspace = Workspace::with(&["forward"]);
    for (kind, (team, mtu)) in
        KINDS.into_iter().flat_map(|kind| teams().into_iter().zip([1500, 9000]).map(move |case| (kind, case)))
    {
        Namespace::enter_new();
        shell("echo 1 > /proc/sys/net/ipv4/ip_forward");
        let [client, server] = [0, 1].map(|number| {
            let side = Namespace::behind(&format!("side{number}"), "far", &format!("mtu {mtu}"));
            shell(&format!("ip address add 10.0.{number}.1/24 dev side{number}"));
            side.shell(&format!(
                "ip address add 10.0.{number}.2/24 dev far; ip route add default via 10.0.{number}.1"
            ));
            side
        });
        let uxdp =
            Running::data_plane(&workspace, "forward.o", &format!("{kind} {team} --iface side0 side1"));
        for name in ["side0", "side1"] {
            let index = shell(&format!("ip -o link show dev {name} | cut -d: -f1"));
            workspace.run(&format!("map update ports key {index} device {name}")).text();
        }
        let redirected = || count(&workspace.run("stats --json").json()["actions"]["redirect"]);
        let ping = || client.shell(&format!("ping -c 1 -w 20 -M do -s {} 10.0.1.2", mtu - 28));
        // The first go through the kernel, until it knows the neighbours.
        eventually(|| {
            let before = redirected();
            !ping().contains("wrong data") && redirected() == before + 2
        });
        let _iperf = server.run(|| Running::spawn(Command::new("iperf3").args(["--server", "--one-off"])));
        eventually(|| server.shell("ss -ltn").contains(":5201"));
        client.shell("timeout 60 iperf3 --client 10.0.1.2 --bytes 20M");
        let stats = uxdp.interrupt();
        assert!(
            count(&stats["sent"]) > 10_000_000 / mtu && count(&stats["passed"]) < 100,
            "{kind} {team}: {stats}"
        );
    }
}

#[test]
fn jumbo_frames_come_back_whole_or_are_counted() {
    needs_root!();
    let workspace = Workspace::with(&["macswap"]);
    workspace.compile(
        "trim.o",
        "SEC(\"xdp.frags\") int test(struct xdp_md *ctx) {
            __u8 cut = 0;
            return bpf_xdp_load_bytes(ctx, bpf_xdp_get_buff_len(ctx) - 1, &cut, 1) || bpf_xdp_adjust_tail(ctx, -32 * cut) ? 0 : XDP_TX;
        }",
    );
    let jumbo = |cut: u8| {
        packets::ethernet(0x88b5, &(1..9000).map(|at| (at % 251) as u8).chain([cut]).collect::<Vec<_>>())
    };
    for kind in KINDS {
        Namespace::enter_new();
        let (wire, mode) = (Wire::add("near", 1, 9000), format!("{kind} --iface near"));
        let uxdp = Running::data_plane(&workspace, "trim.o", &mode);
        // More than there are buffers, had any been lost.
        for frame in (0..=255).cycle().take(12_000).map(jumbo) {
            wire.send(&frame);
            assert!(wire.receive() == frame[..frame.len() - 32 * usize::from(frame[9013])]);
        }
        workspace.run("replace macswap.o").fails(1, "xdp.frags");
        assert_eq!(uxdp.interrupt()["drops"], json!({}));

        let uxdp = Running::data_plane(&workspace, "macswap.o", &mode);
        [jumbo(0), jumbo(0)[..100].to_vec()].iter().for_each(|frame| wire.send(frame));
        assert_eq!(wire.receive().len(), 100);
        assert_eq!(uxdp.interrupt()["drops"], json!({"too_large": 1}));
    }
}

const SWITCH: &str = r#"
    struct { __uint(type, BPF_MAP_TYPE_DEVMAP); __uint(max_entries, 8); __type(key, __u32); __type(value, struct bpf_devmap_val); } ports SEC(".maps");
    struct { __uint(type, BPF_MAP_TYPE_CPUMAP); __uint(max_entries, 64); __type(key, __u32); __type(value, struct bpf_cpumap_val); } cpus SEC(".maps");
    static __always_inline __u32 byte(struct xdp_md *ctx, int at) { __u8 value = 0; bpf_xdp_load_bytes(ctx, at, &value, 1); return value; }
    static __always_inline void mark(struct xdp_md *ctx, int at, __u8 value) { bpf_xdp_store_bytes(ctx, at, &value, 1); }
    SEC("xdp") int test(struct xdp_md *ctx) {
        switch (byte(ctx, 14)) {
        case 0: return bpf_redirect_map(&ports, byte(ctx, 15), XDP_DROP);
        case 1: return bpf_redirect_map(&ports, 0, BPF_F_BROADCAST);
        case 2: return bpf_redirect_map(&ports, 0, BPF_F_BROADCAST | BPF_F_EXCLUDE_INGRESS);
        case 3: return bpf_redirect_map(&cpus, byte(ctx, 15), XDP_DROP);
        case 4: return bpf_redirect(byte(ctx, 15), 0);
        default: return XDP_REDIRECT;
        }
    }
    SEC("xdp/devmap") int egress(struct xdp_md *ctx) { mark(ctx, 17, ctx->egress_ifindex); mark(ctx, 18, ctx->ingress_ifindex); return byte(ctx, 16); }
    SEC("xdp/cpumap") int remote(struct xdp_md *ctx) {
        mark(ctx, 19, 100 + bpf_get_smp_processor_id());
        return byte(ctx, 16) == XDP_REDIRECT ? bpf_redirect_map(&ports, 2, 0) : byte(ctx, 16);
    }"#;

#[test]
fn frames_go_to_ports_to_all_ports_and_to_other_workers() {
    needs_root!();
    let (workspace, cpu) = (Workspace::with(&[]), *cpus().last().unwrap() as u8 % 64);
    workspace.compile("switch.o", SWITCH);
    let ports = json!([{"key": 0, "device": "a"}, {"key": 1, "device": "b", "program": "egress"}, {"key": 2, "device": "c"}]);
    workspace.write(
        "maps.json",
        json!({"ports": ports, "cpus": [{"key": cpu, "value": 192, "program": "remote"}]}).to_string(),
    );
    let frame = |start: &[u8]| packets::ethernet(0x88b5, &[start, &[0; 60][start.len()..]].concat());
    for (kind, team) in KINDS.into_iter().flat_map(|kind| teams().map(|team| (kind, team))) {
        Namespace::enter_new();
        let [a, b, c] = ["a", "b", "c"].map(|name| Wire::add(name, 1, 1500));
        let [at_a, at_b, at_c] = ["a", "b", "c"].map(|name| {
            shell(&format!("ip -o link show dev {name} | cut -d: -f1")).trim().parse::<u8>().unwrap()
        });
        let uxdp = Running::data_plane(
            &workspace,
            "switch.o --maps maps.json",
            &format!("{kind} {team} --iface a b c"),
        );
        // Entries keep their programs, by name.
        workspace.run("replace switch.o").text();
        let expect = |sent: &[u8], arrivals: &[(&Wire, &[u8])]| {
            a.send(&frame(sent));
            arrivals.iter().for_each(|(wire, marks)| {
                assert_eq!(wire.receive(), frame(&[sent, marks].concat()), "{kind} {team}")
            });
        };
        // Refused by the egress program, by the CPU's twice, and without a target twice.
        for sent in [[0, 1, 1], [3, cpu, 1], [3, cpu, 3], [4, 200, 0], [5, 0, 0]] {
            expect(&sent, &[]);
        }
        expect(&[3, cpu, 2], &[]);
        expect(&[0, 0, 0], &[(&a, &[])]);
        expect(&[0, 1, 2], &[(&b, &[at_b, at_a])]);
        expect(&[4, at_c, 0], &[(&c, &[])]);
        expect(&[2, 0, 2], &[(&b, &[at_b, at_a]), (&c, &[])]);
        expect(&[1, 0, 2], &[(&a, &[]), (&b, &[at_b, at_a]), (&c, &[])]);
        expect(&[3, cpu, 4], &[(&c, &[0, 0, 100 + cpu])]);
        // Order is kept, and buffers come back.
        for window in numbered(6000).chunks_mut(200) {
            window.iter_mut().for_each(|frame| frame[14..17].copy_from_slice(&[0, 2, 0]));
            window.iter_mut().for_each(|frame| b.send(&frame[..frame.len().min(1514)]));
            window.iter().for_each(|frame| assert!(c.receive() == *frame));
        }
        assert!(workspace.run("map dump ports --json").text().contains(r#""program": "egress""#));
        let stats = uxdp.interrupt();
        assert_eq!(
            (&stats["drops"], &stats["copies"], &stats["passed"]),
            (&json!({"no_target": 2, "target_program": 3}), &json!(3), &json!(1))
        );
    }
}

#[test]
fn a_soak_accounts_for_every_frame_in_flat_memory() {
    needs_root!();
    Namespace::enter_new();
    let (workspace, cpus) = (Workspace::with(&[]), cpus());
    workspace.compile(
        "soak.o",
        r#"struct { __uint(type, BPF_MAP_TYPE_DEVMAP); __uint(max_entries, 2); __type(key, __u32); __type(value, __u32); } ports SEC(".maps");
        struct { __uint(type, BPF_MAP_TYPE_CPUMAP); __uint(max_entries, 64); __type(key, __u32); __type(value, struct bpf_cpumap_val); } cpus SEC(".maps");
        struct { __uint(type, BPF_MAP_TYPE_HASH); __uint(max_entries, 256); __type(key, __u32); __type(value, __u64); } rules SEC(".maps");
        SEC("xdp/cpumap") int remote(struct xdp_md *ctx) { return bpf_redirect_map(&ports, bpf_get_prandom_u32() % 3, XDP_DROP); }
        SEC("xdp") int test(struct xdp_md *ctx) {
            __u32 dice = bpf_get_prandom_u32(), key = dice >> 24;
            switch (dice % 1024) {
            case 0: return XDP_PASS;
            case 1: return XDP_ABORTED;
            case 2 ... 20: return bpf_redirect_map(&cpus, key % 64, XDP_DROP);
            case 21 ... 40: return bpf_redirect_map(&ports, 0, BPF_F_BROADCAST);
            case 41 ... 100: return bpf_redirect_map(&ports, key % 2, XDP_DROP);
            default: return bpf_map_lookup_elem(&rules, &key) ? XDP_DROP : XDP_TX;
            }
        }"#,
    );
    let uxdp = Running::data_plane(
        &workspace,
        "soak.o",
        &format!("{} --dpdk -- --vdev net_null0 --vdev net_null1", teams()[1]),
    );
    let entries: Value =
        cpus.iter().map(|cpu| json!({"key": cpu % 64, "value": 64, "program": "remote"})).collect();
    let state =
        json!({"cpus": entries, "ports": [{"key": 0, "device": "uxdp0"}, {"key": 1, "device": "uxdp1"}]})
            .to_string();
    let status = format!("/proc/{}/status", uxdp.id());
    let (goal, mut resident, mut rng) =
        (crate::scaled(20_000_000, 1_000_000_000) as u64, Vec::new(), fastrand::Rng::with_seed(1));
    while resident.len() < 10 || count(&workspace.run("stats --json").json()["packets"]) < goal {
        workspace.pipe("map load -", state.as_bytes()).text();
        let key = rng.u8(..);
        workspace.run(&format!("map update rules key {key} value 1")).text();
        workspace.run(&format!("map delete rules key {}", rng.u8(..)));
        resident
            .push(shell(&format!("awk '/VmRSS/ {{ print $2 }}' {status}")).trim().parse::<u64>().unwrap());
    }
    let stats = uxdp.interrupt();
    eprintln!(
        "{} packets; resident kB went from {} to {}",
        stats["packets"],
        resident[resident.len() / 4],
        resident[resident.len() - 1]
    );
    // A leak would soon empty the pools, and the copies would find no buffer.
    assert!(count(&stats["copies"]) > 50_000 && stats["drops"]["tx_no_buffer"].is_null(), "{stats}");
    assert!(resident[resident.len() - 1] < resident[resident.len() / 4] + 16_384, "{resident:?}");
}
