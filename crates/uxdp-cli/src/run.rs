//! `uxdp run`.

use std::io::{self, BufWriter, Write};
use std::path::Path;
use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use indicatif::{HumanCount, ProgressBar};
use signal_hook::consts::{SIGINT, SIGTERM};
use uxdp::control::{EventLines, Server};
use uxdp::{
    Action, Attachment, Capture, CaptureWriter, Frames, Loaded, Packet, PortError, Program, Replay, Workers,
};

use crate::args::Run;
use crate::files::{self, Replacement};
use crate::{progress, report};

/// How often the live line is drawn.
const REDRAW: Duration = Duration::from_millis(400);
/// How soon a signal is noticed.
const TICK: Duration = Duration::from_millis(50);

type Output = BufWriter<Box<dyn Write + Send>>;

/// Where a capture's packets go after the program.
struct Sinks {
    frames: Option<CaptureWriter<Output>>,
    results: Option<Output>,
    line: String,
    events: Vec<EventLines>,
}

impl Sinks {
    fn create(args: &Run, loaded: &Loaded) -> Result<Option<Arc<Mutex<Self>>>> {
        // First, so that a mistake here empties no file.
        let open = |wanted: &String| {
            wanted.split_once('=').map_or_else(
                || EventLines::new(loaded, wanted, None),
                |(map, ty)| EventLines::new(loaded, map, Some(ty)),
            )
        };
        let events = args.events.iter().map(open).collect::<uxdp::Result<Vec<_>>>()?;
        let create = |path: Option<&Path>| {
            path.map(|path| files::create(path).map(|file| BufWriter::with_capacity(1 << 16, file)))
                .transpose()
        };
        let (frames, results) = (
            create(args.out.as_deref())?.map(CaptureWriter::new).transpose()?,
            create(args.results.as_deref())?,
        );
        Ok((frames.is_some() || results.is_some() || !events.is_empty())
            .then(|| Arc::new(Mutex::new(Self { frames, results, line: String::new(), events }))))
    }

    fn record(&mut self, packet: &Packet<'_>, time: Duration) -> io::Result<()> {
        self.events.iter_mut().try_for_each(|events| events.write(&mut io::stdout().lock()).map(drop))?;
        if let Some(results) = &mut self.results {
            self.line.clear();
            packet
                .buffers()
                .for_each(|bytes| hex_simd::encode_append(bytes, &mut self.line, hex_simd::AsciiCase::Lower));
            writeln!(
                results,
                r#"{{"code": {}, "action": "{}", "data": "{}"}}"#,
                packet.code(),
                packet.action(),
                self.line
            )?;
        }
        match &mut self.frames {
            Some(_) if matches!(packet.action(), Action::Drop | Action::Aborted) => Ok(()),
            Some(frames) if packet.buffers().count() == 1 => frames.write(packet.data(), time),
            Some(frames) => frames.write(&packet.to_vec(), time),
            None => Ok(()),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        self.frames
            .iter_mut()
            .try_for_each(CaptureWriter::flush)
            .and(self.results.iter_mut().try_for_each(Write::flush))
    }
}

fn locked(sinks: &Mutex<Sinks>) -> std::sync::MutexGuard<'_, Sinks> {
    sinks.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

/// What feeds the program.
struct Input {
    attachment: Attachment,
    line: ProgressBar,
    sinks: Option<Arc<Mutex<Sinks>>>,
    /// What went wrong while a capture was read into memory. The frames before it still run.
    damage: Result<(), PortError>,
}

fn from_capture(args: &Run, path: &Path, loaded: &Loaded, program: &Program) -> Result<Input> {
    let (reader, size) = files::open(path).with_context(|| format!("cannot read {}", path.display()))?;
    let line = progress::line(size.filter(|_| args.repeat.is_none()));
    let capture = if line.length().is_some() {
        Capture::from_reader(Counted(reader, line.clone()))
    } else {
        Capture::from_reader(reader)
    }?;
    let sinks = Sinks::create(args, loaded)?;
    let observer =
        sinks.clone().map(|sinks| move |packet: &Packet<'_>, time| locked(&sinks).record(packet, time));
    let Some(passes) = args.repeat else {
        let attachment =
            program.attach(if let Some(observer) = observer { capture.observe(observer) } else { capture });
        return Ok(Input { attachment, line, sinks, damage: Ok(()) });
    };
    let mut frames = Frames::new();
    let damage = capture.read_into(&mut frames, program.takes_fragments());
    line.finish_and_clear();
    let (line, replay) = (
        progress::line(Some(passes.saturating_mul(frames.len() as u64))),
        Replay::new(frames, if damage.is_ok() { passes } else { 1 }),
    );
    Ok(Input {
        attachment: program.attach(if let Some(observer) = observer {
            replay.observe(observer)
        } else {
            replay
        }),
        line,
        sinks,
        damage,
    })
}

/// Moves a bar along as a file is read.
struct Counted(Box<dyn io::Read + Send>, ProgressBar);

impl io::Read for Counted {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = buffer.len().min(1 << 20);
        self.0.read(&mut buffer[..len]).inspect(|read| self.1.inc(*read as u64))
    }
}

fn from_devices(args: &Run, program: &Program) -> Result<Input> {
    let attachment = match &args.iface[..] {
        #[cfg(feature = "dpdk")]
        interfaces if args.dpdk => program
            .attach(interfaces.iter().fold(uxdp::Dpdk::new().eal_args(&args.eal), uxdp::Dpdk::interface)),
        #[cfg(feature = "af-xdp")]
        [first, rest @ ..] if !args.dpdk => {
            rest.iter().map(uxdp::AfXdp::new).fold(program.attach(uxdp::AfXdp::new(first)), Attachment::and)
        }
        _ => bail!(
            "this build cannot run `{}` there: it lacks the `{}` feature",
            program.name(),
            if args.dpdk { "dpdk" } else { "af-xdp" }
        ),
    };
    Ok(Input { attachment, line: progress::line(None), sinks: None, damage: Ok(()) })
}

/// Set by Ctrl-C or SIGTERM. A second one ends the process at once.
fn interruption() -> io::Result<Arc<AtomicBool>> {
    let flag = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM] {
        signal_hook::flag::register_conditional_shutdown(signal, 1, flag.clone())?;
        signal_hook::flag::register(signal, flag.clone())?;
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

pub fn run(args: &Run) -> Result<ExitCode> {
    let outputs = || [&args.out, &args.results, &args.dump_maps].into_iter().flatten().map(AsRef::as_ref);
    let inputs: Vec<&Path> = [&args.source.object].into_iter().chain(&args.pcap).map(AsRef::as_ref).collect();
    files::check_distinct(&outputs().collect::<Vec<_>>(), &inputs)?;
    // Only the dump may replace a state file.
    let streamed: Vec<&Path> = args.out.iter().chain(&args.results).map(AsRef::as_ref).collect();
    files::check_distinct(&streamed, &args.source.maps.iter().map(AsRef::as_ref).collect::<Vec<_>>())?;
    let (object, name) = args.source.open_one()?;
    let loaded = object.load()?;
    args.source.state()?.apply(&loaded)?;
    let program = loaded.program(&name)?;
    let _control = match &args.name {
        Some(name) => Some(Server::start(&loaded, name)?),
        // Nobody has asked for it, so a run goes on without one.
        None => Server::start(&loaded, &format!("{name:.32}-{}", std::process::id())).ok(),
    };
    let dump = args.dump_maps.as_deref().map(Replacement::prepare).transpose()?;
    let input = args
        .pcap
        .as_deref()
        .map_or_else(|| from_devices(args, &program), |path| from_capture(args, path, &loaded, &program))?;

    let interrupted = interruption()?;
    let mut workers = input.attachment.cpus(args.cpus.iter().flat_map(|cpus| cpus.0.clone())).start()?;
    watch(args, &workers, &input.line, &interrupted);
    files::close_stdin();
    let stopped = workers.stop();
    let flushed = input.sinks.iter().try_for_each(|sinks| locked(sinks).flush());
    let dumped = dump.map_or(Ok(()), |dump| dump.write(|out| loaded.dump_state(out)));

    let stats = workers.stats();
    if args.pcap.is_some() {
        report::warn_of_unseen(|reason| stats.drops(reason));
    }
    for (lost, map) in loaded.maps().filter_map(|map| Some((map.events().ok()?.lost(), map))) {
        if lost > 0 {
            log::warn!(
                "map `{}` lost {} events, because it was full",
                uxdp::Plain(map.name()),
                HumanCount(lost)
            );
        }
    }
    let mut out: Box<dyn Write> = if outputs().any(files::is_stream) || !args.events.is_empty() {
        Box::new(io::stderr())
    } else {
        Box::new(io::stdout())
    };
    if args.source.json {
        writeln!(out, "{}", report::json(&stats))
    } else {
        report::summary(&stats, args.pcap.is_some(), &mut out)
    }?;
    stopped?;
    input.damage?;
    flushed.context("cannot write the output")?;
    dumped.map(|()| ExitCode::SUCCESS)
}
