//! `uxdp run`.

use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use indicatif::{HumanCount, ProgressBar};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use uxdp::{Object, OnExit, Workers};
use uxdp_control::{Client, Listener, Metrics, Status};

use crate::args::{Run, Source};
use crate::files::{self, Replacement};
use crate::input::{self, Input};
use crate::{report, service};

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

/// Set by Ctrl-C, SIGTERM or a terminal's hang-up. A second Ctrl-C or SIGTERM ends the process at once.
pub fn interruption() -> io::Result<Arc<AtomicBool>> {
    let flag = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM] {
        signal_hook::flag::register_conditional_shutdown(signal, 1, flag.clone())?;
        signal_hook::flag::register(signal, flag.clone())?;
    }
    if service::is_managed() {
        // There it asks for a reload, and an exit for it would pass for a clean one.
        let mut hang_ups = signal_hook::iterator::Signals::new([SIGHUP])?;
        std::thread::spawn(move || {
            hang_ups.forever().for_each(|_| {
                log::warn!("SIGHUP is ignored; to reload, use `uxdp replace` or `uxdp map load --replace`")
            })
        });
    } else if !ignores_hang_ups() {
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
        .chain(&args.source.then)
        .chain(&args.source.callees)
        .chain(&args.pcap)
        .chain(&args.training.train)
        .map(AsRef::as_ref)
        .collect();
    files::check_distinct(&outputs(args).collect::<Vec<_>>(), &inputs)?;
    // Only the dump may replace a state file.
    let streamed: Vec<&Path> = args.out.iter().chain(&args.results).map(AsRef::as_ref).collect();
    files::check_distinct(&streamed, &args.source.maps.iter().map(AsRef::as_ref).collect::<Vec<_>>())
}

/// Has the kernel keep the object, or give it the maps of the program that is there.
fn keep_in_kernel(args: &Run, object: &mut Object) -> Result<()> {
    match args.iface.first() {
        #[cfg(feature = "af-xdp")]
        Some(interface) if args.adopt => Ok(_ = object.adopt(interface, &args.source.open_callees()?)),
        #[cfg(feature = "af-xdp")]
        Some(interface) if !args.dpdk => Ok(_ = object.keep_in_kernel(interface)),
        _ => bail!(
            "the kernel can take over `{}` only on an --iface that is served through AF_XDP; with DPDK, use `--on-exit closed`",
            Vec::from_iter(object.interface_programs()).join(",")
        ),
    }
}

/// Only the object itself, for the kernel has linked the others. Without a name, adoption finds the program.
fn open_for_adoption(source: &Source) -> Result<(Object, String)> {
    let mut object = source.parse(&uxdp_core::ObjectFile::read(&source.object)?, &source.settings(&[]))?;
    source.program.iter().for_each(|name| _ = object.select([name]));
    Ok((object, source.program.clone().unwrap_or_default()))
}

/// Loads the object, and returns its program's name with all that is to feed it. `old` is the instance to upgrade.
fn prepare(args: &Run, old: Option<&Status>) -> Result<(String, Input)> {
    #[cfg_attr(not(feature = "af-xdp"), allow(unused_mut))]
    let (mut object, mut name) =
        if args.adopt { open_for_adoption(&args.source)? } else { args.source.open_one(false)? };
    args.reset.iter().try_for_each(|map| object.reset_map(map).map(drop))?;
    args.pin.iter().for_each(|folder| _ = object.pin(folder));
    old.iter().flat_map(|old| &old.name).for_each(|name| _ = object.upgrade(name));
    let falls_back = args.adopt || old.is_some_and(|old| old.fallback.is_some());
    let on_exit = args.on_exit.map_or(if falls_back { OnExit::Kernel } else { OnExit::Open }, Into::into);
    if on_exit == OnExit::Kernel || args.adopt {
        keep_in_kernel(args, &mut object)?;
    }
    let (state, loaded) = (args.source.state()?, object.load()?);
    args.metrics.maps.iter().try_for_each(|map| loaded.map(map).map(drop))?;
    state.apply(&loaded)?;
    drop(state);
    #[cfg(feature = "af-xdp")]
    if let Some(adopted) = loaded.adopted().filter(|_| name.is_empty()) {
        name = adopted.name().into();
    }
    let program = loaded.program(&name)?;
    args.training.apply([&program], args.first_cpu())?;
    let input = match &args.pcap {
        Some(path) => input::from_capture(args, path, &loaded, &program),
        None => input::from_devices(args, &program, on_exit),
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
    if args.dpdk {
        input::require_dpdk()?;
    }
    let old = args
        .upgrade
        .then(|| Client::connect(args.name.as_deref())?.status())
        .transpose()
        .context("there is nothing to upgrade")?;
    let named = args.name.as_deref().filter(|_| old.is_none()).map(Listener::bind).transpose()?;
    // The old instance may have the address until it ends.
    let bind_metrics = || args.metrics.address.map(Metrics::bind).transpose();
    let metrics = bind_metrics().or_else(|error| if old.is_some() { Ok(None) } else { Err(error) })?;
    let dump = args.dump_maps.as_deref().map(Replacement::prepare).transpose()?;
    let (program, input) = prepare(args, old.as_ref())?;

    // Nobody has asked for this one, so a run goes on without it.
    let unasked = || {
        let listener = Listener::bind(&format!("{program:.32}-{}", std::process::id()));
        listener
            .inspect_err(|error| log::warn!("`uxdp stats`, `map` and `stop` will not find this run: {error}"))
            .ok()
    };
    let listener = named.or_else(|| old.is_none().then(unasked)?);
    let interrupted = interruption()?;
    let polling = args.polling.into();
    let mut workers =
        input.attachment.cpus(args.cpus.iter().flat_map(|cpus| cpus.0.clone())).polling(polling).start()?;
    let instance = workers.instance(args.source.object.display().to_string(), ports(args), true);
    // From here on the traffic is served, and a run goes on without what it cannot have.
    let listener =
        listener.or_else(|| Listener::bind(&old?.name?).inspect_err(|error| log::error!("{error}")).ok());
    let metrics = metrics.or_else(|| bind_metrics().inspect_err(|error| log::error!("{error}")).ok()?);
    let _control = listener.map(|listener| listener.serve(instance.clone())).transpose()?;
    metrics.map(|metrics| metrics.serve(instance.clone(), args.metrics.maps.clone())).transpose()?;
    service::report_ready(instance.clone());
    watch(args, &workers, &input.line, &interrupted);

    service::report_stopping();
    files::close_stdin();
    let stopped = workers.stop();
    let flushed = input.sinks.iter().try_for_each(|sinks| input::locked(sinks).flush());
    let dumped = dump.map_or(Ok(()), |dump| dump.write(|out| workers.program().loaded().dump_state(out)));
    let (stats, report) = (
        workers.stats(),
        Status { object: None, ports: None, interfaces: None, fallback: None, ..instance.status() },
    );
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
        report::summary(&report, args.pcap.is_some(), &mut out)
    }?;
    stopped?;
    input.damage?;
    flushed.context("cannot write the output")?;
    dumped.map(|()| ExitCode::SUCCESS)
}
