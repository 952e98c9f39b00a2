//! Counts, for people and for scripts.

use std::io::{self, Write};

use indicatif::HumanCount;
use serde_json::Value;
use uxdp::{Action, DropReason, Plain, Stats};

pub fn actions_json(stats: &Stats) -> Value {
    Action::ALL.iter().map(|action| (action.name(), stats.count(*action))).collect()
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

fn list<'a>(counts: impl Iterator<Item = (&'a str, u64)>) -> String {
    let parts: Vec<_> = counts
        .filter(|(_, count)| *count > 0)
        .map(|(name, count)| format!("{} {}", Plain(name), HumanCount(count)))
        .collect();
    if parts.is_empty() { "none".into() } else { parts.join(", ") }
}

pub fn count(json: &Value) -> u64 {
    json.as_u64().unwrap_or(0)
}

pub fn items(json: &Value) -> impl Iterator<Item = &Value> {
    json.as_array().into_iter().flatten()
}

/// A string or number from a report, which is safe to print.
pub fn text(json: &Value) -> String {
    match json {
        Value::Null => "-".into(),
        Value::String(text) => Plain(text).to_string(),
        other => {
            other.as_u64().map_or_else(|| Plain(other).to_string(), |count| HumanCount(count).to_string())
        }
    }
}

fn counts(json: &Value) -> String {
    list(json.as_object().into_iter().flatten().map(|(name, json)| (name.as_str(), count(json))))
}

/// Rows of cells in aligned columns.
pub fn table<const N: usize>(
    titles: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
    out: &mut dyn Write,
) -> io::Result<()> {
    let rows: Vec<_> = [titles.map(String::from)].into_iter().chain(rows).collect();
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
    rows.iter().try_for_each(|row| {
        let cells: Vec<_> = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}")).collect();
        writeln!(out, "{}", cells.join("  ").trim_end())
    })
}

/// `saturated` says that frames were always waiting, so that the time for each means something.
pub fn summary(report: &Value, saturated: bool, out: &mut dyn Write) -> io::Result<()> {
    let (packets, seconds) = (count(&report["packets"]) as f64, report["seconds"].as_f64().unwrap_or(0.0));
    write!(out, "packets   {} in {seconds:.3} s", text(&report["packets"]))?;
    match packets {
        0.0 => writeln!(out),
        _ if saturated => {
            writeln!(out, " ({}, {:.1} ns each)", rate(packets / seconds), 1e9 * seconds / packets)
        }
        _ => writeln!(out, " ({})", rate(packets / seconds)),
    }?;
    writeln!(out, "verdicts  {}\nsent      {}", counts(&report["actions"]), text(&report["sent"]))?;
    for key in ["passed", "copies", "from_host", "delivered", "from_application"]
        .into_iter()
        .filter(|key| count(&report[key]) > 0)
    {
        writeln!(out, "{:9} {}", key.replace('_', " "), text(&report[key]))?;
    }
    writeln!(out, "lost      {}", counts(&report["drops"]))
}

/// Each worker's counts, and its shares of time since it started.
pub fn workers(report: &Value, out: &mut dyn Write) -> io::Result<()> {
    let row = |worker: &Value| {
        let seconds =
            ["busy", "polling", "asleep"].map(|activity| worker["time"][activity].as_f64().unwrap_or(0.0));
        let total = seconds.iter().sum::<f64>().max(f64::MIN_POSITIVE);
        let [busy, polling, asleep] = seconds.map(|part| format!("{:.1}%", 100.0 * part / total));
        [text(&worker["cpu"]), text(&worker["packets"]), busy, polling, asleep, counts(&worker["drops"])]
    };
    table(["CPU", "PACKETS", "BUSY", "POLLING", "ASLEEP", "LOST"], items(&report["workers"]).map(row), out)
}

pub fn warn_of_lost_events(report: &Value) {
    for map in items(&report["maps"]).filter(|map| count(&map["lost"]) > 0) {
        log::warn!("map `{}` lost {} events, because it was full", text(&map["name"]), text(&map["lost"]));
    }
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
