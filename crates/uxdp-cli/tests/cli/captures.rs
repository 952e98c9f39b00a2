//! Runs on capture files. Most use the checked engine, and so need no privileges.

use serde_json::json;
use uxdp_testkit::packets::{mixed, pcap};
use uxdp_testkit::{hex, needs_root, workloads};

use crate::Workspace;
use crate::running::{Running, eventually};

const SWAP: &str = "run macswap.o --engine checked --json";

fn classic(frames: &[Vec<u8>], magic: u32, order: fn(u32) -> [u8; 4]) -> Vec<u8> {
    let version = if order(1)[0] == 1 { 0x0004_0002 } else { 0x0002_0004 };
    let records = frames.iter().flat_map(|frame| {
        [[1, 5, frame.len() as u32, frame.len() as u32].map(order).as_flattened(), frame].concat()
    });
    [magic, version, 0, 0, 65535, 1].into_iter().flat_map(order).chain(records).collect()
}

fn pcapng(frames: &[Vec<u8>], link: u32, order: fn(u32) -> [u8; 4]) -> Vec<u8> {
    let block = |kind, words: &[u32], data: &[u8]| {
        let body = [
            words.iter().copied().flat_map(order).collect(),
            data.to_vec(),
            vec![0; data.len().wrapping_neg() % 4],
        ]
        .concat();
        [&order(kind)[..], &order(12 + body.len() as u32), &body, &order(12 + body.len() as u32)].concat()
    };
    let first_half = |value: u32| if order(1)[0] == 1 { value } else { value << 16 };
    let packets = frames.iter().enumerate().flat_map(|(index, frame)| match frame.len() as u32 {
        len if index % 2 == 0 => block(6, &[0, 0, 0, len, len], frame),
        len => block(3, &[len], frame),
    });
    [
        block(0x0a0d_0d0a, &[0x1a2b_3c4d, first_half(1), !0, !0], &[]),
        block(1, &[first_half(link), 0], &[]),
        block(0x0bad, &[7], &[]),
        packets.collect(),
    ]
    .concat()
}

fn swapped(frames: &[Vec<u8>]) -> String {
    let line = |frame: &Vec<u8>| {
        format!(
            "{{\"code\": 3, \"action\": \"tx\", \"data\": \"{}\"}}\n",
            hex([&frame[6..12], &frame[..6], &frame[12..]].concat())
        )
    };
    frames.iter().map(line).collect()
}

#[test]
fn every_format_gives_the_same_results_from_a_file_or_a_pipe() {
    let (workspace, frames) = (Workspace::with(&["macswap"]), mixed(150, 1));
    for order in [u32::to_le_bytes, u32::to_be_bytes] {
        for file in [
            classic(&frames, 0xa1b2_c3d4, order),
            classic(&frames, 0xa1b2_3c4d, order),
            pcapng(&frames, 1, order),
        ] {
            workspace.write("in", &file);
            for (input, piped) in [("in", &[][..]), ("-", &file), ("in --repeat 1", &[])] {
                let stats = workspace.pipe(&format!("{SWAP} --results results --pcap {input}"), piped).json();
                assert_eq!(
                    (&stats["packets"], &stats["sent"], &stats["actions"]["tx"], &stats["drops"]),
                    (&json!(150), &json!(150), &json!(150), &json!({}))
                );
                assert_eq!(workspace.read("results"), swapped(&frames));
            }
        }
    }
    // Swapping twice gives the capture back, timestamps and all.
    workspace.write("in", pcap(&frames));
    workspace.run(&format!("{SWAP} --pcap in --out once")).json();
    workspace.run(&format!("{SWAP} --pcap once --out twice")).json();
    assert_eq!(std::fs::read(workspace.path("twice")).unwrap(), pcap(&frames));
}

#[test]
fn damage_ends_the_run_after_the_results_so_far() {
    let (workspace, frames) = (Workspace::with(&["macswap"]), mixed(100, 2));
    let (whole, good) = (pcap(&frames), pcap(&frames[..70]).len());
    let with_lengths = |lengths: [u32; 2]| {
        [&whole[..good + 8], lengths.map(u32::to_le_bytes).as_flattened(), &whole[good + 16..]].concat()
    };
    let cut_pcapng = pcapng(&frames[..71], 1, u32::to_le_bytes);
    for file in [
        &whole[..good + 20],
        &whole[..good + 3],
        &with_lengths([u32::MAX; 2]),
        &with_lengths([60, 20]),
        &cut_pcapng[..cut_pcapng.len() - 9],
    ] {
        workspace.write("in", file);
        for repeat in ["", "--repeat 5"] {
            workspace.run(&format!("{SWAP} --pcap in --results results {repeat}")).fails(1, "record 71");
            assert_eq!(workspace.read("results"), swapped(&frames[..70]));
        }
    }
    let radio = [&whole[..20], &[127, 0, 0, 0], &whole[24..]].concat();
    for (file, message) in [
        (&radio[..], "not Ethernet"),
        (&pcapng(&frames, 127, u32::to_le_bytes), "not Ethernet"),
        (b"text", "neither pcap nor pcapng"),
        (b"\xfd7zXZ\0", "compressed"),
        (b"", "empty"),
    ] {
        workspace.write("in", file);
        workspace.run(&format!("{SWAP} --pcap in")).fails(1, message);
    }
}

#[test]
fn frames_that_cannot_run_are_counted_and_reported() {
    let workspace = Workspace::with(&["macswap"]);
    let mut file = pcap(&[vec![1; 60], vec![2; 3520], vec![3; 3521], vec![4; 13]]);
    file[36] = 200;
    workspace.write("in", file);
    for (repeat, times) in [("", 1), ("--repeat 3", 3)] {
        let outcome = workspace.run(&format!("{SWAP} --pcap in {repeat}"));
        assert_eq!(
            (&outcome.json()["packets"], &outcome.json()["drops"]),
            (&json!(times), &json!({"truncated": times, "too_short": times, "too_large": times}))
        );
        assert!(outcome.stderr.contains("--pad"));
    }
}

#[test]
fn state_carries_over_from_one_run_to_the_next() {
    let workspace = Workspace::with(&["counter"]);
    workspace.write("in", pcap(&workloads::generate("counter", 10, 100).unwrap().frames));
    workspace.write("state", "{}");
    for _ in 0..2 {
        let stats = workspace.run("run counter.o --engine checked --json --pcap in --repeat 2 --set verdict=XDP_DROP --maps state --dump-maps state").json();
        assert_eq!(stats["actions"]["drop"], 20);
    }
    let totals = hex([40u64, 4000].map(u64::to_le_bytes).as_flattened());
    assert!(workspace.read("state").contains(&totals), "{}", workspace.read("state"));
}

#[test]
fn events_of_a_capture_are_written_decoded() {
    let workspace = Workspace::with(&[]);
    workspace.compile("events.o", crate::live::SENDS_EVENTS);
    workspace.write("in", pcap(&[vec![7; 60], vec![8; 70]]));
    let outcome = workspace.run("run events.o --engine checked --pcap in --events sizes=size");
    assert_eq!(
        outcome.stdout,
        "{\"map\":\"sizes\",\"cpu\":0,\"event\":{\"bytes\":60,\"_rest\":\"0707\"}}\n{\"map\":\"sizes\",\"cpu\":0,\"event\":{\"bytes\":70,\"_rest\":\"0808\"}}\n"
    );
}

#[test]
fn check_diff_and_bench_report_on_the_load_balancer() {
    needs_root!();
    let (workspace, workload) =
        (Workspace::with(&["balancer"]), workloads::generate("balancer", 100, 64).unwrap());
    workspace.write("in", pcap(&workload.frames));
    workspace.write("state", workload.state);
    assert!(
        workspace.run("check balancer.o --json").json()["programs"][0]["helpers"]
            .as_array()
            .unwrap()
            .contains(&json!("bpf_xdp_adjust_head"))
    );
    assert!(workspace.run("check balancer.o --emit llvm-ir").stdout.contains("define i64 @uxdp_burst"));
    assert!(workspace.run("check balancer.o --emit asm").stdout.contains("uxdp_scout:"));
    assert_eq!(workspace.run("diff balancer.o --pcap in --maps state --json").json()["outcome"], "same");

    let bench = workspace.run("bench balancer.o --pcap in --maps state --ablate --json").json();
    assert_eq!(bench["ablation"][5]["ns"], bench["uxdp_ns"]);
    assert!(bench["program_ns"].is_f64() && bench["program_speedup"].is_f64());
    assert!(
        bench["actions"]["tx"].as_u64() > Some(0) && !bench["warnings"].to_string().contains("differ"),
        "{bench}"
    );
}

#[test]
fn a_planted_difference_fails_diff_and_worries_bench() {
    needs_root!();
    let workspace = Workspace::with(&[]);
    workspace.compile("planted.o", "volatile long leak; SEC(\"xdp\") int test(struct xdp_md *ctx) { leak = (long)&leak; return leak < 0 ? XDP_DROP : XDP_PASS; }");
    workspace.write("in", pcap(&mixed(10, 1)));
    let outcome = workspace.run("diff planted.o --pcap in");
    assert_eq!(
        (outcome.status, &*outcome.stdout),
        (1, "difference in the verdict of packet 1\n  kernel: drop (1)\n  uxdp:   pass (2)\n")
    );
    assert!(workspace.run("bench planted.o --pcap in").stderr.contains("the verdicts differ"));
}

#[test]
fn a_program_that_does_nothing_has_no_negative_time() {
    needs_root!();
    let workspace = Workspace::with(&[]);
    workspace.compile("empty.o", "SEC(\"xdp\") int empty(void *ctx) { return XDP_PASS; }");
    workspace.write("in", pcap(&mixed(100, 1)));
    let bench = workspace.run("bench empty.o --pcap in --json").json();
    for key in ["kernel_ns", "program_ns", "speedup", "program_speedup"] {
        assert!(bench[key].as_f64() > Some(0.0), "{bench}");
    }
}

#[test]
fn nothing_to_compare_is_no_success() {
    let workspace = Workspace::with(&["macswap"]);
    for frames in [vec![], vec![vec![0; 5]]] {
        workspace.write("in", pcap(&frames));
        workspace.run("diff macswap.o --pcap in").fails(1, "no frame that the program can run on");
    }
}

#[test]
fn a_stop_fails_if_the_dump_does() {
    let workspace = Workspace::with(&["counter"]);
    workspace.write("in", pcap(&mixed(3, 1)));
    let run =
        "run counter.o --engine checked --pcap in --repeat 1000000000 --duration 5m --dump-maps /dev/full";
    let instance = Running::spawn(&mut workspace.command(run));
    eventually(|| workspace.run("stats").status == 0);
    workspace.run("stop").fails(1, "No space left");
    instance.finish().fails(1, "No space left");
}

#[test]
fn a_silent_pipe_does_not_keep_a_run_from_stopping() {
    let workspace = Workspace::with(&["macswap"]);
    let mut child = workspace.command(&format!("{SWAP} --pcap - --duration 1s")).spawn().unwrap();
    let mut pipe = child.stdin.take().unwrap();
    std::io::Write::write_all(&mut pipe, &pcap(&mixed(3, 1))).unwrap();
    assert_eq!(crate::Outcome::of(child).json()["packets"], 3);
}
