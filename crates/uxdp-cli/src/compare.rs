//! `uxdp diff` and `uxdp bench`.

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::{Result, bail};
use indicatif::HumanCount;
use serde_json::{Value, json};
use uxdp::Optimisation;
use uxdp::compare::{Benchmark, Comparison, Measurement, Verdict};

use crate::advice::Advice;
use crate::args::{Bench, Compared, Source};
use crate::{input, report};

/// The comparison, its number of frames, and their mean size.
fn prepare(args: &Compared, prefers_ir: bool) -> Result<(Comparison<'static>, usize, usize)> {
    let (object, name) = args.source.open_one(prefers_ir)?;
    let frames = input::read_frames(&args.pcap, args.training.pad, object.takes_fragments(&name))?;
    let (count, state) = (frames.len(), args.source.state()?);
    let size = frames.iter().map(<[u8]>::len).sum::<usize>() / count;
    let comparison = Comparison::new(&object, &name, frames).setup(move |loaded| state.apply(loaded));
    let comparison = args.training.frames()?.into_iter().fold(comparison, Comparison::train);
    Ok((args.cpus.iter().fold(comparison, |comparison, cpus| comparison.cpu(cpus.0[0])), count, size))
}

pub fn diff(args: &Compared) -> Result<ExitCode> {
    let (comparison, packets, _) = prepare(args, false)?;
    let (outcome, difference, causes) = match comparison.diff()? {
        Verdict::Same => ("same", None, Vec::new()),
        Verdict::Explained(difference, causes) => {
            ("explained", Some(difference), causes.iter().map(ToString::to_string).collect())
        }
        Verdict::Different(difference) => ("different", Some(difference), Vec::new()),
        other => bail!("an unknown outcome: {other:?}"),
    };
    let (mut out, count) = (io::stdout().lock(), HumanCount(packets as u64));
    match &difference {
        _ if args.source.json => {
            let first = difference.as_ref().map(|first| json!({"what": first.what, "packet": first.packet, "map": first.map, "kernel": first.kernel, "uxdp": first.uxdp}));
            writeln!(
                out,
                "{}",
                json!({"packets": packets, "outcome": outcome, "difference": first, "causes": causes})
            )
        }
        None => {
            writeln!(out, "no difference in {count} packets: the verdicts, frames and maps are the kernel's")
        }
        Some(first) if causes.is_empty() => writeln!(out, "difference in {first}"),
        Some(first) => writeln!(
            out,
            "no difference in {count} packets that is uxdp's doing: the results depend on {}, so two runs in the kernel could differ too\n\
             the first such result is {first}",
            causes.join(" and ")
        ),
    }?;
    Ok(if outcome == "different" { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

fn level_name(level: Optimisation) -> &'static str {
    match level {
        Optimisation::NoInlining => "no inlining",
        Optimisation::Helpers => "+ helpers",
        Optimisation::Maps => "+ maps",
        Optimisation::LookAhead => "+ look-ahead",
        Optimisation::HotPath => "+ hot path",
        _ => "+ stages",
    }
}

/// The processor and its mitigations, which make the kernel's calls dearer.
pub fn machine() -> (String, String) {
    let read = |path| std::fs::read_to_string(path).unwrap_or_default();
    let cpu = read("/proc/cpuinfo").lines().find_map(|line| {
        Some(line.strip_prefix("model name")?.trim_start_matches(['\t', ':', ' ']).to_owned())
    });
    (cpu.unwrap_or_default(), read("/sys/devices/system/cpu/vulnerabilities/spectre_v2").trim().into())
}

fn to_json(result: &Benchmark, advice: &Advice) -> Value {
    let (cpu, mitigations) = machine();
    let level = |(level, time): &(_, Measurement)| json!({"level": level_name(*level), "ns": time.nanoseconds, "spread_ns": time.spread, "speedup": result.kernel.nanoseconds / time.nanoseconds});
    json!({
        "uxdp_ns": result.uxdp.nanoseconds,
        "kernel_ns": result.kernel.nanoseconds,
        "speedup": result.speedup(),
        "program_ns": result.program.nanoseconds,
        "program_speedup": result.program_speedup(),
        "uxdp_spread_ns": result.uxdp.spread,
        "kernel_spread_ns": result.kernel.spread,
        "ablation": result.ablation.iter().map(level).collect::<Value>(),
        "ir_ablation": result.ir_ablation.iter().map(level).collect::<Value>(),
        "actions": report::actions_json(&result.stats),
        "saving_ns": advice.saving,
        "any_mode_ns": advice.any_mode(),
        "copy_mode_ns": advice.copy_mode(),
        "advice": advice.verdict(),
        "warnings": result.warnings,
        "cpu": cpu,
        "mitigations": mitigations,
    })
}

pub fn bench(args: &Bench) -> Result<ExitCode> {
    args.perf.start()?;
    let (object, pcap) = (args.object.clone().unwrap_or_default(), args.pcap.clone().unwrap_or_default());
    let compared = Compared {
        source: Source { object, loading: args.loading.clone() },
        training: args.training.clone(),
        pcap,
        cpus: args.cpus.clone(),
    };
    let (comparison, _, frame_size) = prepare(&compared, args.ablate)?;
    let result = comparison.bench(args.ablate)?;
    let advice = Advice::new(&result, frame_size);
    result.warnings.iter().for_each(|warning| log::warn!("{warning}"));
    let mut out = io::stdout().lock();
    if args.loading.json {
        writeln!(out, "{}", to_json(&result, &advice))?;
        return Ok(ExitCode::SUCCESS);
    }
    let levels =
        [("uxdp", &result.ablation), ("IR", &result.ir_ablation)].into_iter().flat_map(|(from, levels)| {
            levels.iter().map(move |(level, time)| (format!("{from}, {}", level_name(*level)), *time))
        });
    writeln!(out, "{:20} {:>11} {:>8} {:>8}", "", "ns a packet", "spread", "speedup")?;
    for (name, time) in [("kernel".into(), result.kernel)]
        .into_iter()
        .chain(levels)
        .chain((!args.ablate).then(|| ("uxdp".into(), result.uxdp)))
        .chain([("uxdp, program alone".into(), result.program)])
    {
        writeln!(
            out,
            "{name:20} {:>11.1} {:>8.1} {:>7.1}x",
            time.nanoseconds,
            time.spread,
            result.kernel.nanoseconds / time.nanoseconds
        )?;
    }
    let (cpu, mitigations) = machine();
    writeln!(
        out,
        "\nverdicts  {}\nmachine   {cpu}; {}",
        report::verdicts(&result.stats),
        mitigations.split(';').next().unwrap_or_default()
    )?;
    advice.write(&mut out)?;
    Ok(ExitCode::SUCCESS)
}
