//! Samples on captures.

use uxdp_testkit::{needs_root, shell, workloads};

use super::{find, items, marked, number, workspace};
use crate::{Workspace, binary};

const BRIEFLY: &str = "--pcap in --duration 700ms";

fn cold_map() -> Workspace {
    let workspace = workspace("cold_map", &[], &[[0, 0]; 64]);
    // A lookup in an empty map touches nothing.
    workspace.write("state", r#"{"large": [{"key": 1, "value": 1}]}"#);
    workspace
}

#[test]
fn a_hot_loop_comes_first_from_every_source() {
    needs_root!();
    let workspace = workspace("hot_loop", &[], &[[1, 2]; 64]);
    workspace.run("compile hot_loop.o -o file").text();
    for source in ["hot_loop.o", "hot_loop.o --from ir", "file --trust"] {
        let report = workspace.run(&format!("profile {source} {BRIEFLY} --instructions --json")).json();
        let first = &report["lines"][0];
        assert_eq!(first["line"], marked("hot_loop", "hot"), "{source}: {report}");
        assert!(first["text"].as_str().unwrap().starts_with("mixed = (mixed"));
        assert!(first["instructions"].to_string().contains("imul"), "{first}");
        let parts: f64 = items(&report["budget"]).map(|part| number(&part["ns"])).sum();
        assert!(
            (parts / number(&report["busy_ns"]) - 1.0).abs() < 1e-9 && number(&report["load"]) > 0.99,
            "{report}"
        );
        assert!(number(&report["jitter"]["p50_ns"]) <= number(&report["jitter"]["p999_ns"]));
    }
    let text = workspace.run(&format!("profile hot_loop.o {BRIEFLY} --instructions --limit 1")).text();
    assert!(
        ["receive", "look-ahead", "idle", "headroom", "p99.9", " *= r", "imul"]
            .iter()
            .all(|word| text.contains(word)),
        "{text}"
    );
}

#[test]
fn an_unprivileged_user_has_samples_or_a_remedy() {
    needs_root!();
    let workspace = workspace("hot_loop", &[], &[[1, 2]; 64]);
    workspace.run("compile hot_loop.o -o file").text();
    std::fs::copy(binary(), workspace.path("uxdp")).unwrap();
    let output = shell(&format!(
        "cd {}; chmod -R a+rX .; setpriv --reuid 65534 --regid 65534 --clear-groups ./uxdp profile file --trust {BRIEFLY} --annotate --limit 1 2>&1 || true",
        workspace.path("").display()
    ));
    let paranoia: i32 = shell("cat /proc/sys/kernel/perf_event_paranoid").trim().parse().unwrap();
    let expected =
        if paranoia > 2 { "CAP_PERFMON".into() } else { format!("hot_loop.c:{}", marked("hot_loop", "hot")) };
    assert!(output.contains(&expected), "{output}");
}

#[test]
fn without_btf_instructions_stand_for_lines() {
    needs_root!();
    let workspace = workspace("hot_loop", &["-g0"], &[[1, 2]; 64]);
    let report = workspace.run(&format!("profile hot_loop.o {BRIEFLY} --annotate --paths --json")).json();
    let first = &report["lines"][0];
    assert!(
        first["line"].is_null()
            && first["instruction"].is_u64()
            && first["text"].as_str().unwrap().contains(" *= r"),
        "{first}"
    );
    assert!(
        items(&report["coverage"]["branches"])
            .any(|branch| number(&branch["taken"]) + number(&branch["not_taken"]) == 64.0 * 500.0)
    );
}

#[test]
fn a_lookup_that_misses_the_cache_comes_first_with_its_map() {
    needs_root!();
    let workspace = cold_map();
    let report = workspace
        .run(&format!("profile cold_map.o --maps state {BRIEFLY} --annotate --json --folded stacks"))
        .json();
    assert_eq!(report["lines"][0]["line"], marked("cold_map", "hot"), "{report}");
    let time = |part| number(&find(&report["budget"], "part", part)["ns"]);
    assert!(time("bpf_map_lookup_elem(large)") > time("program"), "{report}");
    assert!(workspace.read("stacks").contains("_[j];bpf_map_lookup_elem(large)_[i] "));
}

#[test]
fn a_helper_that_is_called_counts_for_its_line_and_map() {
    needs_root!();
    let workspace = Workspace::with(&["nat"]);
    workspace
        .write("in", uxdp_testkit::packets::pcap(&workloads::generate("churn", 20_000, 64).unwrap().frames));
    let report = workspace
        .run(&format!(
            "profile nat.o {BRIEFLY} --max-entries connections=100 --annotate --json --folded stacks"
        ))
        .json();
    assert!(report["lines"][0]["text"].as_str().unwrap().contains("bpf_map_update_elem"), "{report}");
    let stacks = workspace.read("stacks");
    assert!(
        stacks.lines().any(|stack| stack.starts_with("program;nat_[j];nat.c:")
            && stack.contains("(connections)_[i];Helper::entry")),
        "{stacks}"
    );
    assert!(
        stacks.lines().any(|stack| stack.starts_with("receive;") && stack.contains("Player")),
        "{stacks}"
    );
}

#[test]
fn names_stay_text_in_a_flame_graph() {
    needs_root!();
    let workspace = Workspace::with(&[]);
    workspace.write(
        "a<b>&;.c",
        "__attribute__((section(\"xdp\"))) int spin(unsigned *ctx) { long x = ctx[3];
        for (int i = 0; i < 999; i++) x = x * x + i; /* </title><script>alert(1)</script> \x1b[2J ]]> & ; */
        return x >> 40 & 1; }",
    );
    workspace.write("in", uxdp_testkit::packets::pcap(&[super::frame([0, 0])]));
    workspace.run("build a<b>&;.c -o spin.o").text();
    let text = workspace.run(&format!("profile spin.o {BRIEFLY} --annotate --flamegraph out.svg")).text();
    let picture = workspace.read("out.svg");
    assert!(picture.contains("&lt;script&gt;alert(1)") && !picture.contains("<script>alert"));
    assert!(text.contains("\\u{1b}[2J") && !(text + &picture).contains('\x1b'));
}

#[test]
fn perf_names_helpers_and_lines() {
    needs_root!();
    let workspace = cold_map();
    let perf = |flag: &str, rest: &str| {
        shell(&format!(
            "cd {}; export HOME=$PWD UXDP_RUNTIME_DIR=$PWD/instances DEBUGINFOD_URLS=
            perf record -q -N -k mono -e cpu-clock:u -F 500 {} run cold_map.o --maps state --pcap in --repeat 1000000000 --duration 1s --json {flag} >/dev/null
            {rest}",
            workspace.path("").display(),
            binary()
        ))
    };
    let names = perf(
        "--perf-map",
        "perf report --stdio --sort sym; rm /tmp/perf-$(perf script -F pid | head -1 | tr -d ' ').map",
    );
    assert!(names.contains("cold_map:bpf_map_lookup_elem(large)"), "{names}");
    let report = "perf report -q -i jit.data --stdio --symbols cold_map --sort sym,srcline";
    let lines = perf("--jitdump", &format!("perf inject --jit -i perf.data -o jit.data; {report}"));
    let hot = format!("cold_map.c:{}", marked("cold_map", "hot"));
    assert!(lines.lines().find(|line| line.contains('%')).unwrap().contains(&hot), "{lines}");
}

#[test]
fn mistakes_are_explained() {
    let workspace = workspace("hot_loop", &[], &[[1, 2]]);
    workspace.write("empty", uxdp_testkit::packets::pcap(&[]));
    workspace.run("profile").fails(1, "no instance is running");
    workspace.run("top").fails(1, "no instance is running");
    workspace.run("profile hot_loop.o").fails(2, "--pcap");
    workspace.run("profile --maps state").fails(2, "PROG");
    workspace.run("profile hot_loop.o --pcap empty").fails(1, "has no frame");
    workspace.run("profile hot_loop.o --pcap in --flamegraph in").fails(1, "both an input and an output");
    workspace.run("profile hot_loop.o --pcap in --lcov absent/file").fails(1, "cannot write absent/file");
    workspace.run("profile hot_loop.o --pcap in --paths --engine checked").fails(1, "--engine jit");
    workspace.run("run hot_loop.o --pcap in --jitdump=absent").fails(1, "cannot write absent/jit-");
    workspace.run("bench hot_loop.o --helpers").fails(2, "--helpers");
    workspace.run("bench --helpers --only nothing").fails(1, "no name has that text");
}

#[test]
fn every_kind_of_building_block_is_timed() {
    needs_root!();
    for (only, name) in [
        ("helper/", "helper/tail_call"),
        ("/miss", "map/ARRAY/100/miss"),
        ("TRIE/100/d", "map/LPM_TRIE/100/delete_and_insert"),
    ] {
        let report =
            Workspace::with(&[]).run(&format!("bench --helpers --entries 100 --only {only} --json")).json();
        assert!(report["cpu"].is_string() && report["mitigations"].is_string());
        assert!(
            items(&report["blocks"]).all(|block| block["kernel_ns"].is_f64() && block["uxdp_ns"].is_f64()),
            "{report}"
        );
        find(&report["blocks"], "name", name);
    }
}
