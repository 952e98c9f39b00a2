//! What is refused, and why.

use uxdp_testkit::needs_root;

use super::Machine;

const COUNTERS: &str = "
    struct { __uint(type, BPF_MAP_TYPE_ARRAY); __uint(max_entries, 1); __type(key, __u32); __type(value, __u64);
        __uint(map_flags, FLAGS); } counts SEC(\".maps\");
    static int count(void) { __u32 zero = 0; __u64 *count = bpf_map_lookup_elem(&counts, &zero); return count ? ++*count : 0; }";
const XDP: &str = "SEC(\"xdp\") int in_xdp(struct xdp_md *ctx) { return count(); }";
const TC: &str = "SEC(\"tc\") int in_tc(struct __sk_buff *skb) { return count(); }";

#[test]
fn a_program_that_cannot_run_fails_to_load_with_the_reason() {
    needs_root!();
    let machine = Machine::with(&[]);
    let cases = [
        ("return *(__u8 *)packet_start(ctx);", "invalid access to packet"),
        ("__u8 byte; return bpf_probe_read_kernel(&byte, 1, 0);", "bpf_probe_read_kernel"),
        ("return bpf_redirect_map(&sockets, 0, 0);", "own AF_XDP sockets"),
    ];
    for (body, reason) in cases {
        machine.compile(
            "bad.o",
            &format!(
                "struct {{ __uint(type, BPF_MAP_TYPE_XSKMAP); __uint(max_entries, 1); __type(key, int); __type(value, int); }} sockets SEC(\".maps\");
                SEC(\"xdp\") int bad(struct xdp_md *ctx) {{ {body} }}"
            ),
        );
        let outcome =
            machine.try_shell("uxdp exec --unsupported refuse -- bpftool prog load bad.o /sys/fs/bpf/bad");
        outcome.fails(255, reason);
        assert!(
            outcome.stderr.split("BEGIN PROG LOAD LOG").nth(1).unwrap().contains(reason),
            "it is in the verifier's log"
        );
    }
}

#[test]
fn a_map_is_shared_with_the_kernel_or_refused() {
    needs_root!();
    let machine = Machine::with(&[]);
    machine.write("frame", [0; 64]);
    for programs in [[XDP, TC], [TC, XDP]] {
        let source = |flags| format!("#define FLAGS {flags}\n{COUNTERS}\n{}", programs.join("\n"));
        machine.compile("split.o", &source("0"));
        machine
            .try_shell("uxdp exec --name strict --unsupported refuse -- bpftool prog loadall split.o /sys/fs/bpf/split")
            .fails(255, "map `counts` would be split in two");

        machine.compile("shared.o", &source("BPF_F_MMAPABLE"));
        let results = machine.shell(
            "x bpftool prog loadall shared.o /sys/fs/bpf/shared
            for side in xdp tc xdp; do x bpftool prog run pinned /sys/fs/bpf/shared/in_$side data_in frame | cut -d, -f1; done
            uxdp stats --json | grep -q '\"test_runs\":2'; uxdp stop; rm -r /sys/fs/bpf/shared",
        );
        assert_eq!(results, "Return value: 1\nReturn value: 2\nReturn value: 3\n");
    }

    // Once its XDP program is gone, a map goes back to the kernel with what it holds.
    [("xdp.o", XDP), ("tc.o", TC)].iter().for_each(|(name, program)| {
        machine.compile(name, &format!("#define FLAGS 0\n{COUNTERS}\n{program}"))
    });
    let result = machine.shell(
        "x bpftool prog load xdp.o /sys/fs/bpf/first pinmaps /sys/fs/bpf/maps
        x bpftool prog run pinned /sys/fs/bpf/first data_in frame repeat 5 > /dev/null; rm /sys/fs/bpf/first
        until uxdp stats --json | grep -q '\"programs\":\\[\\]'; do sleep 0.01; done
        x bpftool prog load tc.o /sys/fs/bpf/second map name counts pinned /sys/fs/bpf/maps/counts
        bpftool prog run pinned /sys/fs/bpf/second data_in frame",
    );
    assert!(result.starts_with("Return value: 6,"), "{result}");
}

#[test]
fn a_caller_gets_no_more_than_its_own_privileges() {
    needs_root!();
    let machine = Machine::with(&["macswap"]);
    machine.compile("leak.o", "SEC(\"xdp\") int leak(struct xdp_md *ctx) { return ((long)ctx >> 12) & 1; }");
    let cases = [
        ("--bounding-set -sys_admin,-bpf", "prog load macswap.o /sys/fs/bpf/new"),
        ("--bounding-set -sys_admin,-net_admin", "prog load macswap.o /sys/fs/bpf/new"),
        ("--bounding-set -sys_admin,-perfmon", "prog load leak.o /sys/fs/bpf/new"),
        ("--bounding-set -sys_admin", "prog list"),
        (
            "--bounding-set -sys_admin,-bpf",
            "map create /sys/fs/bpf/new type bloom_filter key 0 value 4 entries 9 name new",
        ),
    ];
    for (dropped, call) in cases {
        let [plain, served] =
            ["", "x"].map(|by| machine.try_shell(&format!("{by} setpriv {dropped} bpftool {call}")));
        assert!(plain.status != 0 && served.status == plain.status, "{call}: {}", served.stderr);
        assert_eq!(served.stderr.lines().last(), plain.stderr.lines().last());
    }
    machine
        .try_shell("x unshare --user --map-root-user bpftool prog load macswap.o /sys/fs/bpf/new")
        .fails(255, "not permitted");
    machine.shell("x setpriv --bounding-set -sys_admin bpftool prog load macswap.o /sys/fs/bpf/new");
    assert_eq!(machine.stats()["program"], "macswap");

    let unprivileged = format!("setpriv --bounding-set -sys_admin {} exec -- true", crate::binary());
    machine.try_shell(&unprivileged).fails(1, "needs root");
    machine.try_shell("uxdp exec --dpdk -- true").fails(1, "not started with that --dpdk");
    machine.try_shell("uxdp exec --name other --cpus 4000 -- true").fails(1, "cannot run on CPU 4000");
    machine.try_shell("uxdp replace macswap.o").fails(1, "under `uxdp exec`");
}
