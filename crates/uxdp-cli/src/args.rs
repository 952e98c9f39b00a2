//! The command line.

use std::path::PathBuf;
use std::time::Duration;

use clap::{ArgGroup, Args, Parser, Subcommand, ValueEnum};

/// Run unmodified, kernel-verified XDP programs in userspace.
#[derive(Parser)]
#[command(name = "uxdp", version)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    /// If the verifier rejects a program, print its whole log
    #[arg(long, global = true, display_order = 100)]
    pub verifier_log: bool,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run a program on a capture, on AF_XDP or on DPDK
    Run(Run),
    /// Verify and compile an object, and list its programs, maps and helpers
    Check(Check),
    /// Run the kernel and uxdp side by side, and show the first difference
    Diff(Compared),
    /// Time a packet in uxdp and in the kernel
    Bench(Bench),
    /// Work with a running instance's maps
    #[command(subcommand)]
    Map(MapCommand),
}

#[derive(Subcommand)]
pub enum MapCommand {
    /// Print the events of a ring buffer or perf event array, as lines of JSON
    Events(MapEvents),
}

#[derive(Args)]
pub struct MapEvents {
    /// The map
    #[arg(value_name = "NAME")]
    pub map: String,
    /// Decode each event as this BTF type
    #[arg(long = "type", value_name = "TYPE")]
    pub type_name: Option<String>,
    /// The instance, if several are running
    #[arg(long, value_name = "INSTANCE")]
    pub name: Option<String>,
    /// Stop after this many lines
    #[arg(long, value_name = "N")]
    pub count: Option<usize>,
    /// Stop after this long
    #[arg(long, value_name = "TIME", value_parser = duration)]
    pub duration: Option<Duration>,
    /// Accepted for scripts: the output is always JSON
    #[arg(long, hide = true)]
    pub json: bool,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Engine {
    /// Native code, verified by the kernel
    Jit,
    /// An interpreter that checks every access, and needs no privileges
    Checked,
}

#[derive(Args)]
pub struct Source {
    /// The BPF object
    #[arg(value_name = "PROG")]
    pub object: PathBuf,
    /// The program's function name, if the object has several
    #[arg(long, value_name = "NAME")]
    pub program: Option<String>,
    /// Fill the maps from a JSON state
    #[arg(long, value_name = "FILE")]
    pub maps: Vec<PathBuf>,
    /// Set a global variable to a number, an address or JSON
    #[arg(long, value_name = "GLOBAL=VALUE", value_parser = assignment::<String>)]
    pub set: Vec<(String, String)>,
    /// Set a map's capacity
    #[arg(long, value_name = "MAP=N", value_parser = assignment::<u32>)]
    pub max_entries: Vec<(String, u32)>,
    /// What runs the program
    #[arg(long)]
    pub engine: Option<Engine>,
    /// Print the result as one JSON object
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
#[command(group(ArgGroup::new("input").required(true).multiple(true).args(["pcap", "iface", "dpdk"])))]
pub struct Run {
    #[command(flatten)]
    pub source: Source,
    /// Read frames from a pcap or pcapng file, or from - for standard input
    #[arg(long, value_name = "IN", conflicts_with_all = ["iface", "dpdk"])]
    pub pcap: Option<PathBuf>,
    /// Write the frames that are not dropped to a pcap file
    #[arg(long, value_name = "OUT", conflicts_with_all = ["iface", "dpdk"])]
    pub out: Option<PathBuf>,
    /// Write a JSON line for each packet: its verdict, and its bytes afterwards
    #[arg(long, value_name = "FILE", conflicts_with_all = ["iface", "dpdk"])]
    pub results: Option<PathBuf>,
    /// Hold the capture in memory and play it N times
    #[arg(long, value_name = "N", conflicts_with_all = ["iface", "dpdk"], value_parser = clap::value_parser!(u64).range(1..))]
    pub repeat: Option<u64>,
    /// Take over these interfaces
    #[arg(long, value_name = "IF", num_args = 1..)]
    pub iface: Vec<String>,
    /// Use DPDK: its own ports, or each --iface through a virtual device
    #[arg(long)]
    pub dpdk: bool,
    /// Run a worker on each of these CPUs, such as 0,2-3
    #[arg(long, value_name = "LIST", value_parser = cpu_list)]
    pub cpus: Option<Cpus>,
    /// Stop after this long, such as 3s or 500ms
    #[arg(long, value_name = "TIME", value_parser = duration)]
    pub duration: Option<Duration>,
    /// Write the maps as a JSON state at exit
    #[arg(long, value_name = "FILE")]
    pub dump_maps: Option<PathBuf>,
    /// Print a map's events as lines of JSON, decoded if a BTF type is named
    #[arg(long, value_name = "MAP[=TYPE]", conflicts_with_all = ["iface", "dpdk"])]
    pub events: Vec<String>,
    /// The instance's name for `uxdp map` [default: the program's name and the process id]
    #[arg(long, value_name = "INSTANCE")]
    pub name: Option<String>,
    /// Arguments for DPDK's EAL
    #[arg(last = true, value_name = "EAL ARGS", requires = "dpdk")]
    pub eal: Vec<String>,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Emit {
    /// The optimised LLVM IR
    LlvmIr,
    /// The assembly
    Asm,
}

#[derive(Args)]
pub struct Check {
    #[command(flatten)]
    pub source: Source,
    /// Print the compiled code instead
    #[arg(long, conflicts_with = "json")]
    pub emit: Option<Emit>,
}

#[derive(Args)]
pub struct Compared {
    #[command(flatten)]
    pub source: Source,
    /// The frames: a pcap or pcapng file, or - for standard input
    #[arg(long, value_name = "IN")]
    pub pcap: PathBuf,
    /// Run both sides on the first of these CPUs
    #[arg(long, value_name = "LIST", value_parser = cpu_list)]
    pub cpus: Option<Cpus>,
}

#[derive(Args)]
pub struct Bench {
    #[command(flatten)]
    pub compared: Compared,
    /// Also time uxdp with each of its optimisations added in turn
    #[arg(long)]
    pub ablate: bool,
}

#[derive(Clone)]
pub struct Cpus(pub Vec<u32>);

fn assignment<T: std::str::FromStr<Err: std::fmt::Display>>(text: &str) -> Result<(String, T), String> {
    let (name, value) = text.split_once('=').ok_or("it must be a name, `=` and a value")?;
    Ok((name.trim().into(), value.trim().parse().map_err(|error: T::Err| error.to_string())?))
}

fn cpu_list(text: &str) -> Result<Cpus, String> {
    let range = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        Some(first.trim().parse::<u16>().ok()?.into()..=u32::from(last.trim().parse::<u16>().ok()?))
            .filter(|range| !range.is_empty())
    };
    let ranges: Option<Vec<_>> = text.split(',').map(range).collect();
    Ok(Cpus(
        ranges.ok_or("it must be numbers and rising ranges, such as 0,2-3")?.into_iter().flatten().collect(),
    ))
}

/// A bare number is seconds.
fn duration(text: &str) -> Result<Duration, String> {
    match text.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).map_err(|error| error.to_string()),
        Err(_) => humantime::parse_duration(text).map_err(|error| error.to_string()),
    }
}
