//! Counts from instrumented builds.

use serde_json::{Value, json};
use uxdp_testkit::wire::Wire;
use uxdp_testkit::{needs_root, workloads};

use super::{find, frame, items, marked, workspace};
use crate::Workspace;
use crate::running::{Running, count, eventually};

const STATE: &str = r#"{"known": [{"key": 1, "value": 0}]}"#;

fn packets_by_verdict(coverage: &Value, action: &str) -> u64 {
    items(&coverage["paths"])
        .filter(|path| path["action"] == action)
        .map(|path| count(&path["packets"]))
        .sum()
}

#[test]
fn counts_are_those_of_the_capture() {
    needs_root!();
    // Hits with short and long loops, misses without one, tail calls, and failed ones.
    let kinds = [([1, 2], 30), ([1, 9], 20), ([2, 0], 7), ([100, 0], 5), ([101, 0], 3)];
    let frames: Vec<_> = kinds.iter().flat_map(|(bytes, times)| vec![*bytes; *times]).collect();
    let (workspace, line) = (workspace("turns", &[], &frames), |mark| marked("turns", mark));
    workspace.write("state", STATE);
    let command = "profile turns.o --program turns --pcap in --maps state";
    let report = workspace.run(&format!("{command} --lcov counts --json")).json();
    let coverage = &report["coverage"];

    let (branch, lookup) = (
        find(&coverage["branches"], "line", line("high")),
        find(&coverage["lookups"], "line", line("lookup")),
    );
    let mut ways = [count(&branch["taken"]), count(&branch["not_taken"])];
    ways.sort();
    assert_eq!(
        (ways, &lookup["map"], count(&lookup["hits"]), count(&lookup["misses"])),
        ([8, 57], &json!("known"), 50, 7)
    );
    assert_eq!(["drop", "pass", "tx"].map(|action| packets_by_verdict(coverage, action)), [53, 7, 5]);
    assert_eq!(
        (&coverage["packets"], &coverage["paths"][0]["packets"]),
        (&json!(65), &json!(50)),
        "loops of any length are one path"
    );
    find(&coverage["unreached"], "line", line("never"));
    assert!(
        items(&coverage["unreached"])
            .all(|own| own["line"] != line("failed") && own["line"] != line("second"))
    );

    let tracefile = workspace.read("counts");
    for (mark, times) in
        [("step", 240), ("high", 65), ("lookup", 57), ("second", 5), ("failed", 3), ("never", 0)]
    {
        assert!(tracefile.contains(&format!("\nDA:{},{times}\n", line(mark))), "{mark}: {tracefile}");
    }
    assert!(tracefile.contains("\nFNDA:240,step\n") && tracefile.ends_with("end_of_record\n"));

    let endless =
        workspace.run(&format!("{command} --paths --repeat 10000000000 --duration 100ms --json")).json();
    assert!(count(&endless["coverage"]["packets"]).is_multiple_of(65));
    let text = workspace.run(&format!("{command} --paths --repeat 2")).text();
    assert!(
        ["76.9% of packets (100): drop", "hit in known", "enters second", "NEVER REACHED"]
            .iter()
            .all(|part| text.contains(part)),
        "{text}"
    );
}

#[test]
fn instrumented_examples_give_the_usual_verdicts() {
    needs_root!();
    for name in ["balancer", "firewall", "nat", "router"] {
        let (workspace, mut workload) =
            (Workspace::with(&[name]), workloads::generate(name, 200, 64).unwrap());
        workload.frames.extend(uxdp_testkit::packets::mixed(300, 1));
        workspace.write("in", uxdp_testkit::packets::pcap(&workload.frames));
        workspace.write("state", workload.state);
        let [plain, counted] = ["run", "profile --paths"].map(|command| {
            workspace.run(&format!("{command} {name}.o --pcap in --maps state --json")).json()
        });
        for (action, packets) in plain["actions"].as_object().unwrap() {
            assert_eq!(packets_by_verdict(&counted["coverage"], action), count(packets), "{name}: {action}");
        }
    }
}

#[test]
fn a_running_instance_is_instrumented_for_a_while_and_loses_nothing() {
    needs_root!();
    let (workspace, wire) = (workspace("turns", &[], &[]), Wire::new(1));
    let uxdp = Running::data_plane(&workspace, "turns.o --program turns", "--iface near");
    let rings = || {
        workspace.run("map lookup .bss key 0 --json").json()["formatted"]["value"]["rings"].as_u64().unwrap()
    };
    let mut sent = 0;
    let mut echo = || {
        wire.send(&frame([100, 0]));
        assert_eq!(wire.receive(), frame([100, 0]));
        sent += 1;
    };

    let mut profile = Running::spawn(&mut workspace.command("profile --paths --duration 10m --json"));
    profile.logs(&["counting"]);
    workspace.run("profile --paths").fails(1, "another command is counting");
    (0..20).for_each(|_| echo());
    // The timer's callback is set by code that is about to be freed.
    wire.send(&frame([101, 0]));
    eventually(|| rings() > 2);
    profile.signal(rustix::process::Signal::INT);
    let coverage = &profile.finish().json()["coverage"];
    assert_eq!(["tx", "drop"].map(|action| packets_by_verdict(coverage, action)), [20, 1]);
    assert!(items(&coverage["unreached"]).all(|own| own["line"] != marked("turns", "ring")));
    let before = rings();
    eventually(|| rings() > before + 2);

    // A command that dies leaves the usual code, and a replacement ends the count.
    let mut killed = Running::spawn(&mut workspace.command("profile --paths --duration 10m"));
    killed.logs(&["counting"]);
    drop(killed);
    eventually(|| workspace.run("profile --paths --duration 1ms").status == 0);
    let mut profile = Running::spawn(&mut workspace.command("profile --paths --duration 10m --json"));
    profile.logs(&["counting"]);
    echo();
    workspace.run("replace turns.o").text();
    echo();
    assert_eq!(uxdp.interrupt()["sent"], sent);
    let coverage = &profile.finish().json()["coverage"];
    assert!(coverage["packets"] == 1 && coverage["partial"] == true, "{coverage}");
}
