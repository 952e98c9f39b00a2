//! `uxdp run`.

use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use indicatif::{HumanCount, ProgressBar};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use uxdp::Workers;
use uxdp_control::{Listener, Metrics, Status};

use crate::args::Run;
use crate::files::{self, Replacement};
use crate::input::{self, Input};
use crate::report;

/// How often the live line is drawn.
const REDRAW: Duration = Duration::from_millis(400);
/// How soon a signal is noticed.
pub const TICK: Duration = Duration::from_millis(50);

/// Whether it runs under `nohup`.
fn ignores_hang_ups() -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let ignored =
        status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    ignored.is_none_or(|signals| signals >> (SIGHUP - 1) & 1 != 0)
}

/// Set by Ctrl-C, SIGTERM or a hang-up. A second Ctrl-C or SIGTERM ends the process at once.
pub fn interruption() -> io::Result<Arc<AtomicBool>> {
    let flag = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM] {
        signal_hook::flag::register_conditional_shutdown(signal, 1, flag.clone())?;
        signal_hook::flag::register(signal, flag.clone())?;
    }
    if !ignores_hang_ups() {
        signal_hook::flag::register(SIGHUP, flag.clone())?;
    }
    Ok(flag)
}

fn watch(args: &Run, workers: &Workers, line: &ProgressBar, interrupted: &AtomicBool) {
    let (began, mut last) = (Instant::now(), workers.stats());
    let left = || args.duration.map_or(Some(TICK), |duration| duration.checked_sub(began.elapsed()));
    while !interrupted.load(Relaxed) && left().is_some_and(|left| !workers.wait(left.min(TICK))) {
        let stats = workers.stats();
        if stats.elapsed >= last.elapsed + REDRAW {
            let rate = (stats.packets - last.packets) as f64 / (stats.elapsed - last.elapsed).as_secs_f64();
            line.set_message(format!(
                "{:>11}  {} packets: {}",
                report::rate(rate),
                HumanCount(stats.packets),
                report::verdicts(&stats)
            ));
            if args.repeat.is_some() {
                line.set_position(stats.packets);
            }
            last = stats;
        }
    }
    line.finish_and_clear();
}

fn outputs(args: &Run) -> impl Iterator<Item = &Path> {
    [&args.out, &args.results, &args.dump_maps].into_iter().flatten().map(AsRef::as_ref)
}

fn check_files(args: &Run) -> Result<()> {
    let inputs: Vec<&Path> = [&args.source.object]
        .into_iter()
        .chain(&args.pcap)
        .chain(&args.training.train)
        .map(AsRef::as_ref)
        .collect();
    files::check_distinct(&outputs(args).collect::<Vec<_>>(), &inputs)?;
    // Only the dump may replace a state file.
    let streamed: Vec<&Path> = args.out.iter().chain(&args.results).map(AsRef::as_ref).collect();
    files::check_distinct(&streamed, &args.source.maps.iter().map(AsRef::as_ref).collect::<Vec<_>>())
}

/// Loads the object, and returns its program's name with all that is to feed it.
fn prepare(args: &Run) -> Result<(String, Input)> {
    let (mut object, name) = args.source.open_one(false)?;
    args.reset.iter().try_for_each(|map| object.reset_map(map).map(drop))?;
    args.pin.iter().for_each(|folder| _ = object.pin(folder));
    let (state, loaded) = (args.source.state()?, object.load()?);
    state.apply(&loaded)?;
    drop(state);
    let program = loaded.program(&name)?;
    args.training.apply([&program], args.first_cpu())?;
    let input = match &args.pcap {
        Some(path) => input::from_capture(args, path, &loaded, &program),
        None => input::from_devices(args, &program),
    };
    Ok((name, input?))
}

/// Where the frames come from, for `uxdp list`.
fn ports(args: &Run) -> String {
    let kind = if args.dpdk { "dpdk" } else { "af_xdp" };
    args.pcap.as_ref().map_or_else(
        || format!("{kind} {}", args.iface.join(",")).trim_end().into(),
        |path| format!("pcap {}", path.display()),
    )
}

pub fn run(args: &Run) -> Result<ExitCode> {
    check_files(args)?;
    args.perf.start()?;
    // What can fail comes before anything is changed.
    let named = args.name.as_deref().map(Listener::bind).transpose()?;
    let metrics = args.metrics.map(Metrics::bind).transpose()?;
    let dump = args.dump_maps.as_deref().map(Replacement::prepare).transpose()?;
    let (program, input) = prepare(args)?;
    // Nobody has asked for this one, so a run goes on without it.
    let listener = named.or_else(|| Listener::bind(&format!("{program:.32}-{}", std::process::id())).ok());

    let interrupted = interruption()?;
    let polling = args.polling.into();
    let mut workers =
        input.attachment.cpus(args.cpus.iter().flat_map(|cpus| cpus.0.clone())).polling(polling).start()?;
    let instance = workers.instance(args.source.object.display().to_string(), ports(args), true);
    let _control = listener.map(|listener| listener.serve(instance.clone())).transpose()?;
    metrics.map(|metrics| metrics.serve(instance.clone())).transpose()?;
    watch(args, &workers, &input.line, &interrupted);

    files::close_stdin();
    let stopped = workers.stop();
    let flushed = input.sinks.iter().try_for_each(|sinks| input::locked(sinks).flush());
    let dumped = dump.map_or(Ok(()), |dump| dump.write(|out| workers.program().loaded().dump_state(out)));
    let (stats, report) = (workers.stats(), Status { object: None, ports: None, ..instance.status() });
    if args.pcap.is_some() {
        report::warn_of_unseen(|reason| stats.drops(reason));
    }
    report::warn_of_lost_events(&report);
    let mut out: Box<dyn Write> = if outputs(args).any(files::is_stream) || !args.events.is_empty() {
        Box::new(io::stderr())
    } else {
        Box::new(io::stdout())
    };
    if args.source.json {
        writeln!(out, "{}", serde_json::json!(report))
    } else {
        report::summary(&report.counts, args.pcap.is_some(), &mut out)
    }?;
    stopped?;
    input.damage?;
    flushed.context("cannot write the output")?;
    dumped.map(|()| ExitCode::SUCCESS)
}
