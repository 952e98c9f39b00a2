//! Counts, for people and for scripts.

use std::io::{self, Write};

use indicatif::HumanCount;
use serde_json::Value;
use uxdp::{Action, Activity, DropReason, Stats};
use uxdp_control::{QUANTILES, Status, WorkerStatus};
use uxdp_core::Plain;
use uxdp_io::Histogram;

pub fn actions_json(stats: &Stats) -> Value {
    Action::ALL.iter().map(|action| (action.name(), stats.count(*action))).collect()
}

pub fn rate(per_second: f64) -> String {
    match per_second {
        ..1e3 => format!("{per_second:.0} pps"),
        ..1e6 => format!("{:.1} kpps", per_second / 1e3),
        ..1e9 => format!("{:.2} Mpps", per_second / 1e6),
        _ => format!("{:.2} Gpps", per_second / 1e9),
    }
}

/// Such as "1.2 µs".
pub fn time(nanoseconds: u64) -> String {
    let units = [(1e9, "s"), (1e6, "ms"), (1e3, "µs")];
    match units
        .into_iter()
        .map(|(size, unit)| (nanoseconds as f64 / size, unit))
        .find(|(count, _)| *count >= 1.0)
    {
        Some((count @ ..10.0, unit)) => format!("{count:.1} {unit}"),
        Some((count, unit)) => format!("{count:.0} {unit}"),
        None => format!("{nanoseconds} ns"),
    }
}

pub fn uptime(status: &Status) -> String {
    humantime::format_duration(std::time::Duration::from_secs(status.counts.seconds as u64)).to_string()
}

pub fn percent(share: f64) -> String {
    format!("{:.1}%", 100.0 * share)
}

/// A share, to an eighth of a cell.
pub fn bar(share: f64, cells: usize) -> String {
    let eighths = (share.clamp(0.0, 1.0) * 8.0 * cells as f64).round() as usize;
    "█".repeat(eighths / 8) + ["", "▏", "▎", "▍", "▌", "▋", "▊", "▉"][eighths % 8]
}

pub const QUANTILE_NAMES: [&str; 4] = ["p50", "p99", "p99.9", "max"];

pub fn quantiles(bursts: &Histogram) -> [String; 4] {
    QUANTILES.map(|share| bursts.quantile(share).map_or("-".into(), time))
}

pub fn jitter(bursts: &Histogram) -> String {
    let parts: Vec<_> =
        QUANTILE_NAMES.iter().zip(quantiles(bursts)).map(|(name, time)| format!("{name} {time}")).collect();
    format!("{}: {}", HumanCount(bursts.count()), parts.join(", "))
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

/// Text from an instance, which is safe to print, or a dash.
pub fn text(text: &Option<String>) -> String {
    Plain(text.as_deref().unwrap_or("-")).to_string()
}

pub fn number(number: Option<u32>) -> String {
    number.map_or("-".into(), |number| HumanCount(number.into()).to_string())
}

fn named<'a>(counts: impl IntoIterator<Item = (&'a String, &'a u64)>) -> String {
    list(counts.into_iter().map(|(name, count)| (name.as_str(), *count)))
}

/// Rows of cells in aligned columns. A title that starts with `>` has its column aligned to the right.
pub fn table<const N: usize>(
    titles: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
    out: &mut dyn Write,
) -> io::Result<()> {
    let rows: Vec<_> =
        [titles.map(|title| title.trim_start_matches('>').into())].into_iter().chain(rows).collect();
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
    rows.iter().try_for_each(|row| {
        let cells: [_; N] = std::array::from_fn(|column| match (&row[column], widths[column]) {
            (cell, width) if titles[column].starts_with('>') => format!("{cell:>width$}"),
            (cell, width) => format!("{cell:width$}"),
        });
        writeln!(out, "{}", cells.join("  ").trim_end())
    })
}

/// `saturated` says that frames were always waiting, so that the time for each means something.
pub fn summary(
    Status { counts, kernel_packets, chain, .. }: &Status,
    saturated: bool,
    out: &mut dyn Write,
) -> io::Result<()> {
    let (packets, seconds) = (counts.packets as f64, counts.seconds);
    write!(out, "packets   {} in {seconds:.3} s", HumanCount(counts.packets))?;
    match packets {
        0.0 => writeln!(out),
        _ if saturated => {
            writeln!(out, " ({}, {:.1} ns each)", rate(packets / seconds), 1e9 * seconds / packets)
        }
        _ => writeln!(out, " ({})", rate(packets / seconds)),
    }?;
    writeln!(out, "verdicts  {}", named(&counts.actions))?;
    chain
        .iter()
        .try_for_each(|link| writeln!(out, "  {}: {}", Plain(&link.program), named(&link.actions)))?;
    writeln!(out, "sent      {}", HumanCount(counts.sent))?;
    let others = [
        ("hot path", counts.hot_packets),
        ("in kernel", *kernel_packets),
        ("passed", counts.passed),
        ("copies", counts.copies),
        ("from host", counts.from_host),
        ("delivered", counts.delivered),
        ("from application", counts.from_application),
    ];
    for (name, count) in others.into_iter().filter(|(_, count)| *count > 0) {
        writeln!(out, "{name:9} {}", HumanCount(count))?;
    }
    writeln!(out, "lost      {}", named(&counts.drops))
}

/// Where each program of `uxdp exec` runs.
pub fn places(status: &Status, out: &mut dyn Write) -> io::Result<()> {
    status.programs.iter().flatten().try_for_each(|program| {
        let place = program
            .reason
            .as_ref()
            .map_or("uxdp".into(), |why| format!("the kernel, because {}", Plain(why)));
        writeln!(out, "program   `{}` (id {}) runs in {place}", Plain(&program.name), program.id)
    })
}

/// Who runs the programs, if the kernel is their fallback.
pub fn fallback(status: &Status, out: &mut dyn Write) -> io::Result<()> {
    status.fallback.iter().try_for_each(|fallback| match &fallback.reason {
        Some(why) => writeln!(out, "fallback  the kernel runs the programs: {}", Plain(why)),
        None => writeln!(
            out,
            "fallback  the kernel stands by, with maps that are at most {:.2} s old",
            fallback.lag_seconds
        ),
    })
}

/// Each worker's counts, its shares of time and its bursts' times, since it started.
pub fn workers(status: &Status, out: &mut dyn Write) -> io::Result<()> {
    let row = |WorkerStatus { counts, cpu }: &WorkerStatus| {
        let seconds =
            [Activity::Busy, Activity::Polling, Activity::Asleep].map(|activity| counts.time(activity));
        let total = seconds.iter().sum::<f64>().max(f64::MIN_POSITIVE);
        let [busy, polling, asleep] = seconds.map(|part| percent(part / total));
        let ([median, tail, far_tail, _], packets) =
            (quantiles(&counts.jitter.times()), HumanCount(counts.packets).to_string());
        [cpu.to_string(), packets, busy, polling, asleep, median, tail, far_tail, named(&counts.drops)]
    };
    let titles = ["CPU", "PACKETS", "BUSY", "POLLING", "ASLEEP", "P50", "P99", "P99.9", "LOST"];
    table(titles, status.workers.iter().map(row), out)
}

pub fn warn_of_lost_events(status: &Status) {
    for (map, lost) in status.maps.iter().filter_map(|map| Some((map, map.lost.filter(|lost| *lost > 0)?))) {
        log::warn!("map `{}` lost {} events, because it was full", Plain(&map.name), HumanCount(lost));
    }
}

/// Says which frames of a capture the program never saw, and what to do about it.
pub fn warn_of_unseen(count: impl Fn(DropReason) -> u64) {
    let reasons = [
        (
            DropReason::Truncated,
            "cut short, as by a snap length; add --pad to run them with zeros for the rest, or capture with `tcpdump -s 0`",
        ),
        (
            DropReason::TooLarge,
            "too large (over 3,520 bytes, or 73,152 for xdp.frags); capture with GRO and TSO off",
        ),
        (DropReason::TooShort, "too short for an Ethernet header"),
        (DropReason::NotEthernet, "of a link or protocol that Ethernet does not carry"),
    ];
    for (count, why) in
        reasons.map(|(reason, why)| (count(reason), why)).into_iter().filter(|(count, _)| *count > 0)
    {
        log::warn!("skipped {} frame{}: {why}", HumanCount(count), if count == 1 { "" } else { "s" });
    }
}
