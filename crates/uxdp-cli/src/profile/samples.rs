//! The budget, the jitter and the annotated source.

use std::io::{self, Write};

use indicatif::HumanCount;
use serde_json::{Value, json};
use uxdp_control::SideExit;
use uxdp_io::Histogram;
use uxdp_profile::{HotLine, Listed, NativeLine, Part, Profile};

use super::{located, merge, note_rest};
use crate::report::{self, bar, percent, table};

/// With fewer, a share of a half is uncertain by a tenth of itself.
const FEW_SAMPLES: u64 = 100;
const FULL: f64 = 0.9995;
const BAR: usize = 20;
/// More native instructions in a row that have no sample are left out.
const COLD_RUN: usize = 6;
/// So are those of the look-ahead with a smaller share.
const NOTABLE: f64 = 0.005;

/// What times are measured against.
#[derive(Clone, Copy)]
struct Scale {
    busy: f64,
    packets: u64,
}

impl Scale {
    fn of(profile: &Profile) -> Self {
        Self {
            busy: profile.budget().iter().map(|(_, time)| time).sum(),
            packets: profile.change.counts.packets,
        }
    }

    fn share(self, time: f64) -> f64 {
        time / self.busy.max(f64::MIN_POSITIVE)
    }

    fn each(self, time: f64) -> Option<f64> {
        (self.packets > 0).then(|| time / self.packets as f64)
    }

    fn cells(self, time: f64) -> [String; 2] {
        [self.each(time).map_or("-".into(), |each| format!("{each:.1}")), percent(self.share(time))]
    }

    fn json(self, time: f64) -> Value {
        json!({ "ns": self.each(time), "share": self.share(time) })
    }
}

/// The rate at which the busiest worker would be full, if a packet's cost stayed the same.
fn capacity(profile: &Profile) -> Option<f64> {
    let (rate, load) = (profile.change.packet_rate(), profile.change.peak_load());
    (rate > 0.0 && load > 0.0).then(|| rate / load)
}

pub fn subject(profile: &Profile) -> String {
    let (program, workers) = (uxdp_core::Plain(&profile.program), profile.change.workers.len());
    format!("`{program}` on {workers} worker{}", if workers == 1 { "" } else { "s" })
}

pub fn summary(profile: &Profile) -> String {
    let (change, samples) = (&profile.change, HumanCount(profile.samples));
    let (packets, rate) = (HumanCount(change.counts.packets), report::rate(change.packet_rate()));
    format!(
        "{packets} packets in {:.1} s ({rate}), {samples} samples of {}",
        change.counts.seconds, profile.event
    )
}

pub fn warn(profile: &Profile) {
    let scale = Scale::of(profile);
    if scale.packets == 0 {
        log::warn!("no packet came, so there is no time for each");
    } else if profile.busy_samples() < FEW_SAMPLES {
        log::warn!("few samples fell on packets, so the budget is rough; raise --duration or --frequency");
    }
    if profile.lost > profile.samples / 20 {
        log::warn!(
            "{} samples were lost, so the rest stand for them; lower --frequency",
            HumanCount(profile.lost)
        );
    }
    if !profile.sees_kernel {
        log::warn!("this user may not sample the kernel, so all time there is one part, idle time too");
    }
}

fn show_bursts(bursts: &Histogram, out: &mut dyn Write) -> io::Result<()> {
    let octave = |share| bursts.quantile(share).map(|time| time.next_power_of_two().ilog2());
    let Some((first, last)) = octave(0.0).zip(octave(1.0)) else { return Ok(()) };
    let row = |bits: u32| {
        let count = bursts.count_within(1 << bits) - bursts.count_within((1 << bits) / 2);
        (count > 0).then(|| {
            [
                report::time(1 << bits),
                HumanCount(count).to_string(),
                bar(count as f64 / bursts.count() as f64, BAR),
            ]
        })
    };
    writeln!(out, "bursts    {}\n", report::jitter(bursts))?;
    table([">UP TO", ">BURSTS", ""], (first..=last).filter_map(row), out)
}

fn show_side_exits(profile: &Profile, limit: usize, out: &mut dyn Write) -> io::Result<()> {
    let (counts, exits) = (&profile.change.counts, &profile.change.side_exits);
    let share = |packets: u64| percent(packets as f64 / counts.packets.max(1) as f64);
    if counts.hot_packets > 0 || !exits.is_empty() {
        writeln!(out, "\nhot path  {} of the packets finished on it", share(counts.hot_packets))?;
    }
    if exits.is_empty() {
        return Ok(());
    }
    let row = |exit: &SideExit| [share(exit.packets), exit.program.clone(), exit.place.clone()];
    table([">PACKETS", "PROGRAM", "SIDE EXIT"], exits.iter().take(limit).map(row), out)?;
    note_rest(exits.len(), limit, out)
}

fn show_instructions(hot: &HotLine<'_>, scale: Scale, out: &mut dyn Write) -> io::Result<()> {
    let share = |time: f64| if time > 0.0 { percent(scale.share(time)) } else { String::new() };
    writeln!(out, "\n{:>6}  {}  {}", share(hot.time), hot.line.label(), hot.line.text)?;
    for Listed { pc, time, mut natives } in hot.listing() {
        natives.retain(|native| !native.is_look_ahead || scale.share(native.time) >= NOTABLE);
        let text = pc.map_or("no BPF instruction in particular".into(), |pc| {
            format!("{pc}: {}", hot.source.instruction(pc))
        });
        writeln!(out, "{:>6}    {text}", share(time))?;
        for run in natives.chunk_by(|one, next| one.time == 0.0 && next.time == 0.0) {
            if run.len() > COLD_RUN {
                writeln!(out, "{:21}{} instructions without a sample", "", run.len())?;
                continue;
            }
            for NativeLine { offset, text, time, is_look_ahead } in run {
                let note = if *is_look_ahead { "  (look-ahead)" } else { "" };
                writeln!(out, "{:>6}        {offset:5x}  {text}{note}", share(*time))?;
            }
        }
    }
    Ok(())
}

fn show_lines(profile: &Profile, args: &super::Profile, out: &mut dyn Write) -> io::Result<()> {
    let (lines, scale) = (profile.lines(), Scale::of(profile));
    let Some(first) = lines.first() else { return writeln!(out, "\nno sample fell in a compiled program") };
    let has_several = lines.iter().any(|hot| hot.source.name != first.source.name);
    let row = |hot: &HotLine<'_>| {
        let ([each, share], label) = (scale.cells(hot.time), hot.line.label());
        [
            each,
            share,
            if has_several { format!("{} {label}", hot.source.name) } else { label },
            hot.line.text.clone(),
        ]
    };
    writeln!(out)?;
    table([">NS/PACKET", ">SHARE", "LINE", ""], lines.iter().take(args.limit).map(row), out)?;
    note_rest(lines.len(), args.limit, out)?;
    lines
        .iter()
        .take(args.limit)
        .filter(|_| args.instructions)
        .try_for_each(|hot| show_instructions(hot, scale, out))
}

pub fn show(profile: &Profile, args: &super::Profile, out: &mut dyn Write) -> io::Result<()> {
    let (scale, change) = (Scale::of(profile), &profile.change);
    let row = |(part, time): (Part, f64)| {
        let ([each, share], indent) = (scale.cells(time), if let Part::Helper(_) = part { "  " } else { "" });
        [format!("{indent}{}", part.name()), each, share, bar(scale.share(time), BAR)]
    };
    let sum = |name: &str, time| [name.into(), scale.cells(time)[0].clone(), String::new(), String::new()];
    let sums = [sum("busy", scale.busy), sum(Part::Idle.name(), 1e9 * change.idle())];
    writeln!(out, "{}: {}\n", subject(profile), summary(profile))?;
    table(["PART", ">NS/PACKET", ">SHARE", ""], profile.budget().into_iter().map(row).chain(sums), out)?;
    let busiest = if change.workers.len() > 1 { " on the busiest worker" } else { "" };
    writeln!(out, "\nload      {}{busiest}", percent(change.peak_load()))?;
    if let Some(capacity) = capacity(profile) {
        let (share, more) =
            (percent(1.0 - change.peak_load()), report::rate(capacity - change.packet_rate()));
        match change.peak_load() {
            FULL.. => writeln!(out, "headroom  none"),
            _ => writeln!(out, "headroom  {share}: {more} more, at this cost for each packet"),
        }?;
    }
    show_bursts(&change.counts.jitter.times(), out)?;
    show_side_exits(profile, args.limit, out)?;
    if args.annotates() { show_lines(profile, args, out) } else { Ok(()) }
}

fn line_json(hot: &HotLine<'_>, scale: Scale, with_instructions: bool) -> Value {
    let native = |NativeLine { offset, text, time, is_look_ahead }| json!({ "offset": offset, "text": text, "share": scale.share(time), "look_ahead": is_look_ahead });
    let listed = |Listed { pc, time, natives }| {
        let (text, natives) =
            (pc.map(|pc| hot.source.instruction(pc)), natives.into_iter().map(native).collect::<Value>());
        json!({ "instruction": pc, "text": text, "share": scale.share(time), "native": natives })
    };
    let mut json =
        located(hot.source, Some(hot.line), json!({ "instruction": hot.line.instructions.first() }));
    merge(&mut json, scale.json(hot.time));
    if with_instructions {
        json["instructions"] = hot.listing().into_iter().map(listed).collect();
    }
    json
}

pub fn to_json(profile: &Profile, args: &super::Profile) -> Value {
    let (scale, change) = (Scale::of(profile), &profile.change);
    let part = |(part, time): (Part, f64)| json!({ "part": part.name(), "ns": scale.each(time), "share": scale.share(time) });
    let mut json = json!({
        "program": profile.program,
        "event": profile.event,
        "samples": profile.samples,
        "lost_samples": profile.lost,
        "seconds": change.counts.seconds,
        "packets": scale.packets,
        "rate_pps": change.packet_rate(),
        "budget": profile.budget().into_iter().map(part).collect::<Value>(),
        "busy_ns": scale.each(scale.busy),
        "idle_ns": scale.each(1e9 * change.idle()),
        "load": change.peak_load(),
        "headroom": 1.0 - change.peak_load(),
        "capacity_pps": capacity(profile),
        "jitter": change.counts.jitter,
        "hot_packets": change.counts.hot_packets,
        "side_exits": change.side_exits,
    });
    if args.annotates() {
        json["lines"] = profile.lines().iter().map(|hot| line_json(hot, scale, args.instructions)).collect();
    }
    json
}
