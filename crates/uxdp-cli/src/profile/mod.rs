//! `uxdp profile`.

mod paths;
mod samples;

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::{ArgGroup, Args};
use serde_json::{Value, json};
use uxdp::{Device, Error, Frames, Needs, Polling, Program, Replay};
use uxdp_control::Client;
use uxdp_core::Plain;
use uxdp_dataplane::{Config, DataPlane, PathCounts, Scope, count_paths, cpus};
use uxdp_profile::{Coverage, Line, PerfMap, Subject, record};

use crate::args::{Cpus, Loading, OF_OBJECT, Pad, Source, cpu_list, duration};
use crate::files::{self, Replacement};
use crate::perf::PerfFiles;
use crate::run::{TICK, interruption};
use crate::{input, progress};

const DURATION: Duration = Duration::from_secs(3);
/// For caches to fill, and the workers to choose their code.
const WARM_UP: Duration = Duration::from_millis(200);

#[derive(Args)]
#[command(override_usage = "uxdp profile [OPTIONS] [PROG --pcap IN]")]
#[command(group(ArgGroup::new("of_object").multiple(true).args(OF_OBJECT).args(["pcap", "repeat", "cpus", "jitdump"]).requires("object")))]
pub struct Profile {
    /// The BPF object to run on a capture. Without it, a running instance is profiled
    #[arg(value_name = "PROG", requires = "pcap")]
    object: Option<PathBuf>,
    #[command(flatten)]
    loading: Loading,
    /// The frames: a pcap or pcapng file, or - for standard input
    #[arg(long, value_name = "IN")]
    pcap: Option<PathBuf>,
    #[command(flatten)]
    pad: Pad,
    /// Play the capture N times [default: once for --paths, and until --duration is over for samples]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    repeat: Option<u64>,
    /// Run a worker on each of these CPUs, such as 0,2-3 [default: one]
    #[arg(long, value_name = "LIST", value_parser = cpu_list)]
    cpus: Option<Cpus>,
    /// The instance, if several are running
    #[arg(long, value_name = "INSTANCE", conflicts_with = "object")]
    name: Option<String>,
    /// Sample or count for this long, or until Ctrl-C [default: 3s]
    #[arg(long, value_name = "TIME", value_parser = duration)]
    duration: Option<Duration>,
    /// Samples a second, for each worker
    #[arg(long, value_name = "HZ", default_value_t = 997, value_parser = clap::value_parser!(u32).range(1..=20_000))]
    frequency: u32,
    /// Show the source lines with their share of the time, the hottest first
    #[arg(long)]
    annotate: bool,
    /// Like --annotate, with each line's BPF and native instructions
    #[arg(long)]
    instructions: bool,
    /// Write a flame graph
    #[arg(long, value_name = "SVG")]
    flamegraph: Option<PathBuf>,
    /// Write the folded stacks, in microseconds
    #[arg(long, value_name = "FILE")]
    folded: Option<PathBuf>,
    /// Count branches, lookups and paths in an instrumented build. It samples too only if a flag above asks
    #[arg(long)]
    paths: bool,
    /// Like --paths, and write the counts as an lcov tracefile
    #[arg(long, value_name = "FILE")]
    lcov: Option<PathBuf>,
    /// The most lines, paths or branches to show. JSON and files have all
    #[arg(long, value_name = "N", default_value_t = 10)]
    limit: usize,
    #[command(flatten)]
    perf: PerfFiles,
}

type Findings = (Option<uxdp_profile::Profile>, Option<Coverage>);

impl Profile {
    fn counts(&self) -> bool {
        self.paths || self.lcov.is_some()
    }

    fn annotates(&self) -> bool {
        self.annotate || self.instructions
    }

    fn samples(&self) -> bool {
        !self.counts() || self.annotates() || self.flamegraph.is_some() || self.folded.is_some()
    }
}

/// Waits out the duration, with a bar, unless Ctrl-C comes.
struct Countdown<'a> {
    duration: Option<Duration>,
    interrupted: &'a AtomicBool,
    line: indicatif::ProgressBar,
}

impl<'a> Countdown<'a> {
    fn new(what: &'static str, duration: Option<Duration>, interrupted: &'a AtomicBool) -> Self {
        let line = progress::line(duration.map(|duration| duration.as_millis() as u64)).with_message(what);
        Self { duration, interrupted, line: line.with_finish(indicatif::ProgressFinish::AndClear) }
    }

    /// Tells if there is time left afterwards. `sleep` tells if the workers have ended.
    fn wait(&self, elapsed: Duration, pause: Duration, sleep: impl FnOnce(Duration) -> bool) -> bool {
        self.line.set_position(elapsed.as_millis() as u64);
        let left = self.duration.map_or(Duration::MAX, |duration| duration.saturating_sub(elapsed));
        !sleep(pause.min(left)) && pause < left && !self.interrupted.load(Relaxed)
    }
}

fn sleep(time: Duration) -> bool {
    std::thread::sleep(time);
    false
}

/// Counts the paths of some passes over frames on a CPU, or of fewer once `goes_on` says no.
fn count_paths_of_frames(
    program: &Program,
    frames: &Arc<Frames>,
    passes: u64,
    cpu: u32,
    goes_on: impl Fn() -> bool + Sync,
) -> uxdp::Result<PathCounts> {
    const SLICE: u64 = 10_000;
    cpus::on_cpu(cpu, || {
        let dataplane = Arc::new(DataPlane::new(
            Config { cpus: vec![cpu], ..Config::default() },
            Scope::All,
            program.into(),
        )?);
        let step = SLICE.div_ceil(frames.len().max(1) as u64);
        let mut slices = (0..passes).step_by(step as usize).take_while(|done| *done == 0 || goes_on());
        let serve = |done| {
            let replay = Box::new(Replay::new(frames.clone(), step.min(passes - done)));
            dataplane
                .serve_here(replay.open(Needs::new(1, program.takes_fragments(), Polling::Busy, true))?)
                .map(drop)
        };
        count_paths(|| vec![dataplane.clone()], program.loaded().executables(), || slices.try_for_each(serve))
    })
}

fn of_capture(args: &Profile, source: &Source, pcap: &Path) -> Result<Findings> {
    args.perf.start()?;
    let (object, name) = source.open_one(false)?;
    let frames = Arc::new(input::read_frames(pcap, args.pad, object.takes_fragments(&name))?);
    let (state, loaded, cpus) =
        (source.state()?, object.load()?, args.cpus.as_ref().map_or(&[][..], |cpus| &cpus.0));
    state.apply(&loaded)?;
    let program = loaded.program(&name)?;
    cpus::check(cpus)?;
    let (interrupted, began) = (interruption()?, OnceLock::new());
    let goes_on = || {
        !interrupted.load(Relaxed)
            && args.duration.is_none_or(|all| began.get_or_init(Instant::now).elapsed() < all)
    };
    let (passes, cpu) = (args.repeat.unwrap_or(1), cpus.first().copied().unwrap_or_else(cpus::first));
    // First, so that it starts from the given state.
    let count = || count_paths_of_frames(&program, &frames, passes, cpu, goes_on);
    let coverage = args.counts().then(count).transpose()?.map(Coverage::new);
    if !args.samples() || coverage.is_some() && interrupted.load(Relaxed) {
        return Ok((None, coverage));
    }

    if program.can_train() {
        program.train(&frames, Some(cpu))?;
    }
    let replay = Replay::new(frames, args.repeat.unwrap_or(u64::MAX));
    let mut workers = program.attach(replay).cpus(cpus.iter().copied()).start()?;
    workers.wait(if args.repeat.is_some() { WARM_UP / 100 } else { WARM_UP });
    let countdown =
        Countdown::new("sampling", args.duration.or(args.repeat.is_none().then_some(DURATION)), &interrupted);
    let wait = |elapsed, pause| countdown.wait(elapsed, pause, |time| workers.wait(time));
    let profile = record(&workers.instance(String::new(), String::new(), true), args.frequency, wait)?;
    workers.stop()?;
    ensure!(
        profile.change.counts.packets > 0 && profile.samples > 0,
        "no sample was taken; raise --duration, --frequency or --repeat"
    );
    Ok((Some(profile), coverage))
}

fn of_instance(args: &Profile) -> Result<Findings> {
    let (client, interrupted) = (Client::connect(args.name.as_deref())?, interruption()?);
    if args.perf.perf_map {
        let process = client.process().ok_or(uxdp_profile::Error::Invisible)?;
        let failed = || format!("cannot write {}", PerfMap::path(process).display());
        let mut file = PerfMap::create(process).with_context(failed)?;
        client.each_new_image(&mut 0, |image| file.add(image).with_context(failed))?;
    }
    let countdown = |what| Countdown::new(what, args.duration.or(Some(DURATION)), &interrupted);
    let sample = |countdown: Countdown<'_>| {
        record(&client, args.frequency, |elapsed, pause| countdown.wait(elapsed, pause, sleep))
    };
    let profile = args.samples().then(|| sample(countdown("sampling"))).transpose()?;
    let wait = |has_ended: &dyn Fn() -> bool| {
        log::info!("counting in an instrumented build, which is slower");
        let (countdown, began) = (countdown("counting"), Instant::now());
        while countdown.wait(began.elapsed(), TICK, |time| sleep(time) || has_ended()) {}
    };
    let goes_on = args.counts() && (profile.is_none() || !interrupted.load(Relaxed));
    match goes_on.then(|| client.count_paths(wait)).transpose() {
        Err(error) if profile.is_some() => {
            log::warn!("the paths were not counted: {error}");
            Ok((profile, None))
        }
        counts => Ok((profile, counts?.map(Coverage::new))),
    }
}

/// The keys that say where something is, and `more`. Without BTF, `file` and `line` are null.
fn located(source: &uxdp_profile::Source, line: Option<&Line>, more: Value) -> Value {
    let in_file = line.filter(|line| line.file.is_some());
    let (file, number) = in_file.map(|line| (&line.file, line.number)).unzip();
    let mut json =
        json!({ "program": source.name, "file": file, "line": number, "text": line.map(|line| &line.text) });
    merge(&mut json, more);
    json
}

fn merge(json: &mut Value, more: Value) {
    if let (Some(json), Value::Object(more)) = (json.as_object_mut(), more) {
        json.extend(more);
    }
}

/// Says so if a list was cut short.
fn note_rest(total: usize, limit: usize, out: &mut dyn Write) -> io::Result<()> {
    if total > limit {
        writeln!(out, "and {} more; raise --limit to see them", total - limit)
    } else {
        Ok(())
    }
}

fn write(file: Option<Replacement<'_>>, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
    let Some(file) = file else { return Ok(()) };
    let (what, mut bytes) = (format!("cannot write {}", Plain(file.path.display())), Vec::new());
    write(&mut bytes).with_context(|| what.clone())?;
    file.write(|out| out.write_all(&bytes).map_err(|error| Error::Invalid(format!("{what}: {error}"))))
}

pub fn profile(args: &Profile) -> Result<ExitCode> {
    let wanted = [&args.flamegraph, &args.folded, &args.lcov].map(Option::as_deref);
    let outputs: Vec<_> = wanted.into_iter().flatten().collect();
    let inputs = args.object.iter().chain(&args.pcap).chain(&args.loading.maps).map(AsRef::as_ref);
    files::check_distinct(&outputs, &inputs.collect::<Vec<_>>())?;
    let [flamegraph, folded, lcov] = wanted.map(|path| path.map(Replacement::prepare).transpose());
    let (flamegraph, folded, lcov) = (flamegraph?, folded?, lcov?);
    let (profile, coverage) = match (args.object.clone(), &args.pcap) {
        (Some(object), Some(pcap)) => {
            of_capture(args, &Source { object, loading: args.loading.clone() }, pcap)
        }
        _ => of_instance(args),
    }?;

    // The files come first, for a reader of the text may leave early.
    coverage
        .iter()
        .zip([lcov])
        .try_for_each(|(coverage, file)| write(file, |out| coverage.write_lcov(out)))?;
    if let Some(profile) = &profile {
        samples::warn(profile);
        write(folded, |out| profile.folded().iter().try_for_each(|line| writeln!(out, "{line}")))?;
        ensure!(
            flamegraph.is_none() || profile.samples > 0,
            "there is no flame graph, for the workers slept throughout"
        );
        write(flamegraph, |out| {
            profile.write_flame_graph(samples::subject(profile), samples::summary(profile), out)
        })?;
    }
    if coverage.as_ref().is_some_and(|coverage| coverage.is_partial) {
        log::warn!("a program was replaced or attached meanwhile, and its packets are not counted");
    }
    let is_streamed = outputs.iter().any(|path| files::is_stream(path));
    let out: &mut dyn Write = if is_streamed { &mut io::stderr() } else { &mut io::stdout() };
    if args.loading.json {
        let mut json = profile.as_ref().map_or(json!({}), |profile| samples::to_json(profile, args));
        coverage.iter().for_each(|coverage| json["coverage"] = paths::to_json(coverage));
        writeln!(out, "{json}")?;
    } else {
        profile.iter().try_for_each(|profile| samples::show(profile, args, out))?;
        profile.iter().zip(&coverage).try_for_each(|_| writeln!(out))?;
        coverage.iter().try_for_each(|coverage| paths::show(coverage, args.limit, out))?;
    }
    Ok(ExitCode::SUCCESS)
}
