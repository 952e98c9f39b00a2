//! libxdp's dispatcher, with Debian's tools.

use std::path::Path;

use serde_json::json;
use uxdp_testkit::packets;
use uxdp_testkit::sniffer::Sniffer;

use super::places;
use crate::conformance::rig::wait_for;
use crate::exec::Machine;
use crate::fallback::stream::Stream;
use crate::running::count;

/// Drops the probes to the blocked port, and UDP to port 7. It sends port 6 back, unless another program follows it.
pub const SECOND: &str = r#"
    struct { __uint(priority, 5); __uint(XDP_PASS, 1); __uint(XDP_TX, 1); } _second SEC(".xdp_run_config");
    struct { __uint(type, BPF_MAP_TYPE_ARRAY); __uint(max_entries, 1); __type(key, __u32); __type(value, __u64); } seen SEC(".maps");
    SEC("xdp") int second(struct xdp_md *ctx) {
        __u32 zero = 0;
        __u16 words[13] = {};
        __u64 *count = bpf_map_lookup_elem(&seen, &zero);
        bpf_xdp_load_bytes(ctx, 12, words, sizeof words);
        if (count)
            __sync_fetch_and_add(count, 1);
        if (words[0] == bpf_htons(0x88b5))
            return words[1] == 23 ? XDP_DROP : XDP_PASS;
        return words[12] == bpf_htons(7) ? XDP_DROP : words[12] == bpf_htons(6) ? XDP_TX : XDP_PASS;
    }"#;

pub const UNSUPPORTED: &str = r#"SEC("xdp") int unsupported(struct xdp_md *ctx) { char byte; return bpf_probe_read_kernel(&byte, 1, 0) ? XDP_PASS : XDP_DROP; }"#;

/// Which of the UDP ports 6 to 9 reach the host.
fn open_ports(machine: &Machine) -> Vec<u8> {
    let (host, mut seen) = (Sniffer::on("near"), Vec::new());
    for port in 6..=9 {
        machine.wire.send(&packets::ipv4([192, 0, 2, 1], [192, 0, 2, 2], 17, &[0, 1, 0, port, 0, 8, 0, 0]));
    }
    wait_for("the last port's frame", || {
        let arrivals = std::iter::from_fn(|| host.next()).filter(|arrival| arrival.bytes[12..14] == [8, 0]);
        seen.extend(arrivals.map(|arrival| arrival.bytes[37]));
        seen.contains(&9)
    });
    seen
}

pub fn programs_come_and_go(programs: &Path) {
    for wrapper in
        ["", "uxdp exec --hot-path off --on-exit open --", "uxdp exec --hot-path off --on-exit kernel --"]
    {
        let (machine, folder) = (Machine::with(&[]), programs.display());
        let mut stream = Stream::new("near", "far", &machine.wire.far, 40);
        let run = |command: &str| {
            let output = machine.shell(&format!("{wrapper} {command}"));
            wait_for("uxdp", || {
                wrapper.is_empty()
                    || machine.run("stats --check").status == 0
                    || !places(&machine).to_string().contains("uxdp")
            });
            output
        };
        let id_of = |name: &str| {
            run(&format!("xdp-loader status near | awk '$3 == \"{name}\" {{ print $4 }}'")).trim().to_owned()
        };
        run(&format!("xdp-loader load near {folder}/second.o"));
        assert_eq!(open_ports(&machine), [8, 9]);
        if wrapper.is_empty() {
            machine
                .run(&format!("run {folder}/second.o --iface near --adopt"))
                .fails(1, "libxdp's dispatcher");
        }
        let lost =
            stream.during(|| _ = (run("xdp-filter load near --features udp"), run("xdp-filter port 8")));
        assert_eq!((lost, open_ports(&machine)), (0, vec![6, 9]), "`{wrapper}`");
        let status = run("xdp-loader status near");
        assert!(status.find("second").unwrap() < status.find("xdpfilt_alw_udp").unwrap(), "{status}");
        if !wrapper.is_empty() {
            assert!(count(&machine.stats()["actions"]["drop"]) >= 3);
            assert_eq!([&places(&machine)["second"], &places(&machine)["xdpfilt_alw_udp"]], ["uxdp"; 2]);
        }
        assert_eq!(
            (stream.during(|| _ = run("xdp-filter unload near")), open_ports(&machine)),
            (0, vec![8, 9])
        );

        let lost = stream.during(|| _ = run(&format!("xdp-loader load near {folder}/unsupported.o")));
        assert_eq!((lost, open_ports(&machine)), (0, vec![6, 8, 9]));
        assert!(wrapper.is_empty() || places(&machine)["second"] == json!("kernel"));
        run(&format!("xdp-loader unload near --id {}", id_of("second")));
        assert_eq!(open_ports(&machine), [6, 7, 8, 9]);
        machine.shell(&format!("{wrapper} xdp-loader unload near --all"));
        assert!(!machine.has_program());
    }
}
