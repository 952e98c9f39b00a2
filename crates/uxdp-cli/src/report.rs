//! Counts, for people and for scripts.

use std::io::{self, Write};

use indicatif::HumanCount;
use serde_json::{Value, json};
use uxdp::{Action, DropReason, Stats};

pub fn actions_json(stats: &Stats) -> Value {
    Action::ALL.iter().map(|action| (action.name(), stats.count(*action))).collect()
}

fn drops(stats: &Stats) -> impl Iterator<Item = (&'static str, u64)> {
    DropReason::ALL.iter().map(|reason| (reason.name(), stats.drops(*reason))).filter(|(_, count)| *count > 0)
}

pub fn json(stats: &Stats) -> Value {
    json!({
        "packets": stats.packets,
        "sent": stats.sent,
        "passed": stats.passed,
        "seconds": stats.elapsed.as_secs_f64(),
        "actions": actions_json(stats),
        "drops": drops(stats).collect::<Value>(),
    })
}

pub fn rate(per_second: f64) -> String {
    match per_second {
        ..1e3 => format!("{per_second:.0} pps"),
        ..1e6 => format!("{:.1} kpps", per_second / 1e3),
        _ => format!("{:.2} Mpps", per_second / 1e6),
    }
}

/// The verdicts that occurred, such as "drop 3, tx 1,000".
pub fn verdicts(stats: &Stats) -> String {
    list(Action::ALL.iter().map(|action| (action.name(), stats.count(*action))))
}

fn list(counts: impl Iterator<Item = (&'static str, u64)>) -> String {
    let parts: Vec<_> = counts
        .filter(|(_, count)| *count > 0)
        .map(|(name, count)| format!("{name} {}", HumanCount(count)))
        .collect();
    if parts.is_empty() { "none".into() } else { parts.join(", ") }
}

/// `saturated` says that frames were always waiting, so that the time for each means something.
pub fn summary(stats: &Stats, saturated: bool, out: &mut dyn Write) -> io::Result<()> {
    let (packets, seconds) = (stats.packets as f64, stats.elapsed.as_secs_f64());
    write!(out, "packets   {} in {seconds:.3} s", HumanCount(stats.packets))?;
    match stats.packets {
        0 => writeln!(out),
        _ if saturated => {
            writeln!(out, " ({}, {:.1} ns each)", rate(packets / seconds), 1e9 * seconds / packets)
        }
        _ => writeln!(out, " ({})", rate(packets / seconds)),
    }?;
    writeln!(
        out,
        "verdicts  {}\nsent      {}\nlost      {}",
        verdicts(stats),
        HumanCount(stats.sent),
        list(drops(stats))
    )
}

/// Says which frames of a capture the program never saw, and what to do about it.
pub fn warn_of_unseen(count: impl Fn(DropReason) -> u64) {
    let reasons = [
        (DropReason::Truncated, "cut short by the capture's snap length; capture with `tcpdump -s 0`"),
        (
            DropReason::TooLarge,
            "too large (over 3,520 bytes, or 73,152 for xdp.frags); capture with GRO and TSO off",
        ),
        (DropReason::TooShort, "too short for an Ethernet header"),
    ];
    for (count, why) in
        reasons.map(|(reason, why)| (count(reason), why)).into_iter().filter(|(count, _)| *count > 0)
    {
        log::warn!("skipped {} frame{}: {why}", HumanCount(count), if count == 1 { "" } else { "s" });
    }
}
