//! `uxdp dump`, read by tshark and tcpdump.

use std::io::Read;

use rustix::process::Signal;
use serde_json::json;
use uxdp_testkit::packets::{ethernet, mixed, pcap};
use uxdp_testkit::wire::Wire;
use uxdp_testkit::{needs_root, shell};

use crate::Workspace;
use crate::running::{MODES, Running, count, eventually};

impl Workspace {
    pub fn dump(&self, args: &str) -> Running {
        Running::until(self, &format!("dump --json {args}"), &["capturing"])
    }

    /// These fields of each packet in a capture.
    pub fn fields(&self, file: &str, fields: &str) -> Vec<String> {
        let fields = fields.split(' ').map(|field| format!(" -e {field}")).collect::<String>();
        let rows =
            shell(&format!("tshark -r {} -T fields -E separator=/s{fields}", self.path(file).display()));
        rows.lines().map(Into::into).collect()
    }

    fn packets(&self) -> u64 {
        count(&self.run("stats --json").json()["packets"])
    }
}

#[test]
fn packets_appear_before_and_after_with_their_verdicts() {
    needs_root!();
    let workspace = Workspace::with(&["macswap"]);
    for mode in MODES {
        let wire = Wire::new(1);
        let dataplane = Running::data_plane(&workspace, "macswap.o", mode);
        let (whole, part) =
            (workspace.dump("-w whole"), workspace.dump("-w part -s 20 -c 1 --at after greater 200"));
        for size in [100, 300] {
            wire.send(&ethernet(0x88b5, &vec![0; size - 14]));
            wire.receive();
        }
        assert_eq!(part.finish().json(), json!({ "captured": 1, "lost": 0 }));
        dataplane.interrupt();
        assert_eq!(whole.finish().json()["captured"], 4);

        let rows = workspace.fields("whole", "frame.interface_name frame.len eth.src frame.verdict.ebpf_xdp");
        let pair = |size| {
            [format!("before {size} 02:00:00:00:00:02 3"), format!("after {size} 02:00:00:00:00:01 3")]
        };
        assert_eq!(rows, [pair(100), pair(300)].concat());
        let [row] = &workspace.fields("part", "frame.len frame.cap_len frame.comment")[..] else {
            panic!("not one packet")
        };
        assert!(row.starts_with("300 20 at=after verdict=tx worker=0 cpu="), "{row}");
    }
}

#[test]
fn lines_follow_a_frame_that_the_program_changes() {
    needs_root!();
    let (workspace, wire) = (Workspace::with(&["macswap"]), Wire::new(1));
    let dataplane = Running::data_plane(&workspace, "macswap.o", MODES[0]);
    let dumps = ["", "--follow", "--follow --at after --json"].map(|flags| {
        Running::until(&workspace, &format!("dump {flags} ether src 02:00:00:00:00:02"), &["capturing"])
    });
    wire.send(&ethernet(0x88b5, &[0; 86]));
    wire.receive();
    dataplane.interrupt();
    let [plain, followed, json] = dumps.map(|dump| dump.finish().text());
    let untimed =
        |text: &str| Vec::from_iter(text.lines().map(|line| line.splitn(3, ' ').last().unwrap().to_owned()));
    let lines = [
        "before tx   02:00:00:00:00:02 > 02:00:00:00:00:01 ethertype 0x88b5, 100 bytes",
        "after  tx   02:00:00:00:00:01 > 02:00:00:00:00:02 ethertype 0x88b5, 100 bytes",
    ];
    assert_eq!(
        (&untimed(&plain)[..], &untimed(&followed)[..]),
        (&lines.map(String::from)[..1], &lines.map(String::from)[..])
    );
    let line: serde_json::Value = serde_json::from_str(&json).unwrap();
    assert_eq!([&line["at"], &line["verdict"], &line["size"]], [&json!("after"), &json!("tx"), &json!(100)]);
}

#[test]
fn filters_choose_what_tcpdump_would() {
    needs_root!();
    let filters = [
        "tcp",
        "ip6 or arp",
        "vlan and ip",
        "udp and not port 53",
        "tcp[tcpflags] & tcp-syn != 0",
        "portrange 1-30000",
        "ip protochain 6",
        "len % 7 = 3 or len / ether[20] > 2",
        "(ether[15] << 2 ^ ether[len - 1]) * 3 - -1 >> 1 >= 200",
        "ether[70:4] | 1 > 9",
    ];
    let (workspace, wire) = (Workspace::with(&[]), Wire::new(1));
    let frames =
        Vec::from_iter(mixed(500, 1).into_iter().filter(|frame| frame.len() > 20 && frame.len() <= 2000));
    workspace.compile("drop.o", "SEC(\"xdp\") int drop(void *ctx) { return XDP_DROP; }");
    let dataplane = Running::data_plane(&workspace, "drop.o", MODES[0]);
    let start = |(index, filter)| workspace.dump(&format!("-w {index} --at before -- {filter}"));
    let (all, dumps) =
        (workspace.dump("-w all --at before"), Vec::from_iter(filters.iter().enumerate().map(start)));
    frames.iter().for_each(|frame| wire.send(frame));
    eventually(|| workspace.packets() == frames.len() as u64);
    dataplane.interrupt();
    all.finish().json();

    let read = |file: &str, filter: &str| {
        shell(&format!(
            "tcpdump -tqnxxr - '{filter}' < {} | grep 0x00 || true",
            workspace.path(file).display()
        ))
    };
    for (index, (filter, dump)) in filters.iter().zip(dumps).enumerate() {
        dump.finish().json();
        assert!(read(&index.to_string(), "") == read("all", filter), "{filter}");
    }
    assert!(!read("0", "").is_empty());
}

#[test]
fn a_reader_that_stalls_loses_captures_and_no_traffic() {
    let workspace = Workspace::with(&["macswap"]);
    workspace.write("in.pcap", pcap(&vec![vec![0; 1500]; 64]));
    let mut dataplane = Running::spawn(
        &mut workspace.command("run macswap.o --engine checked --pcap in.pcap --repeat 1000000000 --json"),
    );
    eventually(|| workspace.run("stats").status == 0);
    workspace.run("dump -w out udp porridge").fails(1, "the filter `udp porridge` is wrong");
    assert!(!workspace.path("out").exists());

    let (mut dump, before) = (workspace.dump("-w -"), workspace.packets());
    eventually(|| workspace.packets() > before + 100_000);
    dump.signal(Signal::INT);
    let size = std::io::copy(dump.child().stdout.as_mut().unwrap().by_ref(), &mut std::io::sink()).unwrap();
    let summary: serde_json::Value =
        serde_json::from_str(dump.finish().stderr.lines().last().unwrap()).unwrap();
    assert!(count(&summary["lost"]) > 100_000 && size > 1500 * count(&summary["captured"]), "{summary}");

    let _never_read = workspace.dump("-w -");
    dataplane.signal(Signal::INT);
    assert_eq!(dataplane.finish().json()["drops"], json!({}));
}
