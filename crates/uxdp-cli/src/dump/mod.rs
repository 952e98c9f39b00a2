//! `uxdp dump`.

mod lines;

use std::io::{self, BufReader, BufWriter, IsTerminal, Write};
use std::net::Shutdown;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use clap::{Args, ValueEnum};
use indicatif::HumanCount;
use serde_json::json;
use uxdp_dataplane::capture::{Block, Captured, Filter, Point, Wanted, read_block};

use crate::args::{Target, duration};
use crate::files;
use crate::run::{TICK, interruption};

/// What tcpdump takes a snap length of 0 to mean.
const WHOLE: u32 = 262_144;

#[derive(Clone, Copy, ValueEnum)]
enum At {
    /// As the program gets it
    Before,
    /// As the program leaves it
    After,
    /// As the application answers, passes, forwards or makes it
    Application,
}

#[derive(Args)]
#[command(mut_arg("json", |json| json.help("Print the summary as a JSON object, and without -w each frame too")))]
pub struct Dump {
    /// Write pcapng to this file, or to - for standard output, instead of printing a line for each frame
    #[arg(short = 'w', long = "write", value_name = "OUT")]
    out: Option<PathBuf>,
    /// Where to capture each packet
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "before,after,application")]
    at: Vec<At>,
    /// Also capture a frame after the program if it matched the filter before it, whatever it has become
    #[arg(long)]
    follow: bool,
    /// Keep only this many bytes of each packet; 0 keeps all
    #[arg(
        short,
        long,
        alias = "snaplen",
        alias = "snapshot-length",
        value_name = "BYTES",
        default_value_t = 0
    )]
    snap_length: u32,
    /// Stop after this many captures
    #[arg(short, long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    count: Option<u64>,
    /// Stop after this long
    #[arg(long, value_name = "TIME", value_parser = duration)]
    duration: Option<Duration>,
    #[command(flatten)]
    target: Target,
    /// Which packets, in tcpdump's syntax
    #[arg(value_name = "FILTER")]
    filter: Vec<String>,
}

impl Dump {
    fn wanted(&self) -> Result<Wanted> {
        let filter = Some(self.filter.join(" ")).filter(|text| !text.trim().is_empty());
        Ok(Wanted {
            points: self
                .at
                .iter()
                .map(|at| [Point::Before, Point::After, Point::Application][*at as usize])
                .collect(),
            snap_length: if self.snap_length == 0 { WHOLE } else { self.snap_length.min(WHOLE) },
            filter: filter.as_deref().map(Filter::compile).transpose()?,
            follows: self.follow,
        })
    }
}

pub fn dump(args: &Dump) -> Result<ExitCode> {
    let path = args.out.as_deref().unwrap_or(Path::new("-"));
    let is_stream = files::is_stream(path);
    if is_stream && args.out.is_some() && io::stdout().is_terminal() {
        bail!("pcapng is not for a terminal; name a file, or leave -w out for a line of text for each frame");
    }
    let (wanted, client) = (args.wanted()?, args.target.connect()?);
    let (mut out, interrupted) = (BufWriter::new(files::create(path)?), interruption()?);
    let (name, stream) = (client.name().to_owned(), client.dump(wanted)?);
    log::info!("capturing from {}", uxdp_core::Plain(name));

    let (leaver, began, duration) =
        (stream.try_clone()?, Instant::now(), args.duration.unwrap_or(Duration::MAX));
    std::thread::spawn(move || {
        while !interrupted.load(Relaxed) && began.elapsed() < duration {
            std::thread::sleep(TICK.min(duration));
        }
        leaver.shutdown(Shutdown::Write)
    });

    let (mut stream, mut bytes) = (BufReader::with_capacity(1 << 18, stream), Vec::new());
    let (mut packets, mut lost_at) = (0, [0; 3]);
    let unwritable = || format!("cannot write {}", path.display());
    while Some(packets) != args.count
        && let Some(block) = read_block(&mut stream, &mut bytes)?
    {
        match block {
            Block::Packet => packets += 1,
            Block::Losses { point, lost } => lost_at[point as usize % lost_at.len()] = lost,
            Block::Other => {}
        }
        match block {
            _ if args.out.is_some() => out.write_all(&bytes).with_context(unwritable)?,
            Block::Packet => {
                let packet = Captured::from_block(&bytes).context("the instance sent a damaged packet")?;
                lines::write(&mut out, &packet, args.target.json)?;
            }
            _ => {}
        }
        if stream.buffer().is_empty() {
            out.flush().with_context(unwritable)?;
        }
    }
    out.flush().with_context(unwritable)?;

    let lost: u64 = lost_at.iter().sum();
    let summary = match args.target.json {
        true => json!({ "captured": packets, "lost": lost }).to_string(),
        false => format!("{} captured, {} lost", HumanCount(packets), HumanCount(lost)),
    };
    if lost > 0 {
        log::warn!("captures were lost, because they were not read in time; add a filter or a snap length");
    }
    if is_stream { writeln!(io::stderr(), "{summary}") } else { writeln!(io::stdout(), "{summary}") }?;
    Ok(ExitCode::SUCCESS)
}
