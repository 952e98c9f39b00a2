//! What feeds `uxdp run`, and where a capture's packets go.

use std::io::{self, BufWriter, Write};
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use indicatif::ProgressBar;
use uxdp::{Action, Attachment, Capture, CaptureWriter, Frames, Loaded, Packet, PortError, Program, Replay};
use uxdp_control::state::EventLines;

use crate::args::{HotPath, Pad, Run};
use crate::{files, progress, report};

type Output = BufWriter<Box<dyn Write + Send>>;

/// Where a capture's packets go after the program.
pub struct Sinks {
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

    pub fn flush(&mut self) -> io::Result<()> {
        self.frames
            .iter_mut()
            .try_for_each(CaptureWriter::flush)
            .and(self.results.iter_mut().try_for_each(Write::flush))
    }
}

pub fn locked(sinks: &Mutex<Sinks>) -> std::sync::MutexGuard<'_, Sinks> {
    sinks.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

/// What feeds the program.
pub struct Input {
    pub attachment: Attachment,
    pub line: ProgressBar,
    pub sinks: Option<Arc<Mutex<Sinks>>>,
    /// What went wrong while a capture was read into memory. The frames before it still run.
    pub damage: Result<(), PortError>,
}

/// A whole capture, less the frames that the program could not be given. It is an error if none is left.
pub fn read_frames(path: &Path, pad: Pad, takes_fragments: bool) -> Result<Frames> {
    let (reader, _) = files::open(path).with_context(|| format!("cannot read {}", path.display()))?;
    let mut frames = Frames::new();
    Capture::from_reader(reader)?.pad(pad.into()).read_into(&mut frames, takes_fragments)?;
    report::warn_of_unseen(|reason| frames.left_out(reason));
    ensure!(!frames.is_empty(), "{} has no frame that the program can run on", path.display());
    Ok(frames)
}

pub fn from_capture(args: &Run, path: &Path, loaded: &Loaded, program: &Program) -> Result<Input> {
    let (reader, size) = files::open(path).with_context(|| format!("cannot read {}", path.display()))?;
    let line = progress::line(size.filter(|_| args.repeat.is_none()));
    let capture = if line.length().is_some() {
        Capture::from_reader(Counted(reader, line.clone()))
    } else {
        Capture::from_reader(reader)
    }?
    .pad(args.training.pad.into());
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
    if args.source.hot_path == Some(HotPath::On) && args.training.train.is_none() && program.can_train() {
        program.train(&frames, args.first_cpu())?;
    }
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

/// Refuses `--dpdk` in a build or on a machine that lacks DPDK.
pub fn require_dpdk() -> Result<()> {
    #[cfg(feature = "dpdk")]
    return uxdp_io::load_dpdk().map_err(|why| anyhow::anyhow!("{why}"));
    #[cfg(not(feature = "dpdk"))]
    bail!("this build lacks the `dpdk` feature; install libdpdk-dev, and build with it")
}

/// Refuses an interface that is given twice, under whichever of its names.
#[cfg(any(feature = "af-xdp", feature = "dpdk"))]
fn check_distinct(names: &[String]) -> Result<()> {
    let mut seen = std::collections::HashSet::new();
    for name in names {
        if !seen.insert(uxdp_io::Interface::find(name).map_err(uxdp::Error::from)?.index) {
            bail!("interface `{name}` is given twice");
        }
    }
    Ok(())
}

#[cfg_attr(not(any(feature = "af-xdp", feature = "dpdk")), allow(unused_variables))]
pub fn from_devices(args: &Run, program: &Program, on_exit: uxdp::OnExit) -> Result<Input> {
    /// Both kinds of device have these methods.
    #[cfg(any(feature = "af-xdp", feature = "dpdk"))]
    macro_rules! with_policy {
        ($device:expr) => {
            args.steer
                .iter()
                .cloned()
                .fold($device, |device, steer| device.steer(steer))
                .on_exit(on_exit)
                .zero_copy(args.modes.zero_copy.into())
                .xdp_mode(args.modes.xdp_mode.into())
        };
    }
    #[cfg(any(feature = "af-xdp", feature = "dpdk"))]
    check_distinct(&args.iface)?;
    let attachment = match &args.iface[..] {
        #[cfg(feature = "dpdk")]
        names if args.dpdk => {
            let dpdk = names.iter().fold(uxdp::Dpdk::new().eal_args(&args.eal), uxdp::Dpdk::interface);
            program.attach(with_policy!(args.mtu.into_iter().fold(dpdk, uxdp::Dpdk::mtu)))
        }
        #[cfg(feature = "af-xdp")]
        [first, rest @ ..] if !args.dpdk => {
            let device = |name| with_policy!(uxdp::AfXdp::new(name));
            rest.iter().map(device).fold(program.attach(device(first)), Attachment::and)
        }
        _ => bail!(
            "this build cannot run `{}` there: it lacks the `{}` feature",
            program.name(),
            if args.dpdk { "dpdk" } else { "af-xdp" }
        ),
    };
    let attachment = args.egress.iter().fold(attachment, Attachment::egress);
    Ok(Input { attachment, line: progress::line(None), sinks: None, damage: Ok(()) })
}
