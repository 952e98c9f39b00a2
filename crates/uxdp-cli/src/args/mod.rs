//! The arguments that commands have in common, and those of the simpler commands.

mod choices;

use std::net::{SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::time::Duration;

use clap::{ArgGroup, Args, Subcommand};

pub use choices::*;

const WORDS: &str = "A key or value is `hex 01 00`, bytes as in `1 0`, or one word that is read by its BTF type: \
    a number, an address or JSON.";

#[derive(Subcommand)]
pub enum MapCommand {
    /// List the maps
    #[command(alias = "show")]
    List(Target),
    /// Print the entries of MAP, or without one of every map; with --json, as a state that loads again
    #[command(override_usage = "uxdp map dump [OPTIONS] [MAP]")]
    Dump(Words),
    /// Print one entry
    #[command(override_usage = "uxdp map lookup [OPTIONS] MAP key KEY", after_help = WORDS)]
    Lookup(Words),
    /// Add or change one entry
    #[command(
        override_usage = "uxdp map update [OPTIONS] MAP key KEY value VALUE [any|exist|noexist]\n       \
            uxdp map update [OPTIONS] MAP key KEY [value VALUE | device IF | map NAME] [program NAME]",
        after_help = WORDS
    )]
    Update(Words),
    /// Remove one entry
    #[command(override_usage = "uxdp map delete [OPTIONS] MAP key KEY", after_help = WORDS)]
    Delete(Words),
    /// Add the entries of a JSON state
    Load(MapLoad),
    /// Print the events of a ring buffer or perf event array, as lines of JSON
    Events(MapEvents),
}

#[derive(Args)]
pub struct List {
    /// Print the result as one JSON object
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct Target {
    /// The instance, if several are running
    #[arg(long, value_name = "INSTANCE")]
    pub name: Option<String>,
    /// Print the result as one JSON object
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct Stats {
    #[command(flatten)]
    pub target: Target,
    /// Fail, with the reason, unless uxdp serves all of the instance's ports and it has any
    #[arg(long, visible_alias = "health")]
    pub check: bool,
}

#[derive(Args)]
pub struct Stop {
    #[command(flatten)]
    pub target: Target,
    /// What becomes of the interfaces' traffic afterwards [default: kernel if that is the fallback, and otherwise open]
    #[arg(long, value_name = "STATE")]
    pub leave: Option<OnExit>,
}

/// What Prometheus gets.
#[derive(Args)]
pub struct Metrics {
    /// Serve the counters to Prometheus at this address and port
    #[arg(id = "metrics", long = "metrics", value_name = "ADDR", value_parser = listening_address)]
    pub address: Option<SocketAddr>,
    /// Also serve the numbers in this map
    #[arg(
        id = "metrics_map",
        long = "metrics-map",
        value_name = "MAP",
        requires = "metrics",
        value_delimiter = ','
    )]
    pub maps: Vec<String>,
}

#[derive(Args)]
#[command(mut_args(as_it_runs))]
pub struct Replace {
    #[command(flatten)]
    pub source: Source,
    /// Start this map empty, so that it need not match the running one
    #[arg(long, value_name = "MAP")]
    pub reset: Vec<String>,
    /// The instance, if several are running
    #[arg(long, value_name = "INSTANCE")]
    pub name: Option<String>,
}

/// Corrects the default in the help of the flags whose values a replacement inherits.
fn as_it_runs(flag: clap::Arg) -> clap::Arg {
    if !["engine", "hot_path"].contains(&flag.get_id().as_str()) {
        return flag;
    }
    let help = flag.get_help().map(ToString::to_string).unwrap_or_default();
    let meaning = help.split(" [default:").next().unwrap_or_default();
    flag.help(format!("{meaning} [default: as the instance runs now]"))
}

#[derive(Args)]
pub struct Words {
    /// The map's name, then its keywords and their words
    #[arg(allow_negative_numbers = true, hide = true)]
    pub words: Vec<String>,
    #[command(flatten)]
    pub target: Target,
}

#[derive(Args)]
pub struct MapLoad {
    /// The state, or - for standard input
    pub file: PathBuf,
    /// Also remove the entries that the file lacks, in the maps that it names
    #[arg(long)]
    pub replace: bool,
    #[command(flatten)]
    pub target: Target,
}

#[derive(Args)]
pub struct MapEvents {
    /// The map
    #[arg(value_name = "NAME")]
    pub map: String,
    /// Decode each event as this BTF type
    #[arg(long = "type", value_name = "TYPE")]
    pub type_name: Option<String>,
    #[command(flatten)]
    pub target: Target,
    /// Stop after this many lines
    #[arg(long, value_name = "N")]
    pub count: Option<usize>,
    /// Stop after this long
    #[arg(long, value_name = "TIME", value_parser = duration)]
    pub duration: Option<Duration>,
}

#[derive(Args, Clone)]
pub struct Training {
    /// Compile the hot path for the frames of this capture, before the first packet. They change no map
    #[arg(long, value_name = "CAPTURE")]
    pub train: Option<PathBuf>,
    #[command(flatten)]
    pub pad: Pad,
}

/// How kernel interfaces give uxdp their frames.
#[derive(Args)]
pub struct Modes {
    /// Whether AF_XDP sockets share their buffers with the NIC
    #[arg(long, value_name = "MODE", default_value = "auto")]
    pub zero_copy: ZeroCopy,
    /// Which XDP hook of an interface to use
    #[arg(long, value_name = "MODE", default_value = "auto")]
    pub xdp_mode: XdpMode,
}

#[derive(Args)]
pub struct Source {
    /// The BPF object
    #[arg(value_name = "PROG")]
    pub object: PathBuf,
    #[command(flatten)]
    pub loading: Loading,
}

impl std::ops::Deref for Source {
    type Target = Loading;

    fn deref(&self) -> &Loading {
        &self.loading
    }
}

/// The flags of [`Loading`] that mean nothing without an object.
pub const OF_OBJECT: [&str; 10] =
    ["program", "then", "callees", "maps", "set", "max_entries", "engine", "from", "trust", "hot_path"];

#[derive(Args, Clone)]
pub struct Loading {
    /// The program's function name, if the object has several
    #[arg(long, value_name = "NAME")]
    pub program: Option<String>,
    /// Run this object's program next, on the frames that the one before passes
    #[arg(long, value_name = "OBJECT[:PROGRAM]")]
    pub then: Vec<PathBuf>,
    /// An object whose programs are reached by a tail call or a redirect
    #[arg(long = "with", value_name = "OBJECT")]
    pub callees: Vec<PathBuf>,
    /// Fill the maps from a JSON state
    #[arg(long, value_name = "FILE")]
    pub maps: Vec<PathBuf>,
    /// Set a global variable to a number, an address or JSON
    #[arg(long, value_name = "GLOBAL=VALUE", value_parser = assignment::<String>)]
    pub set: Vec<(String, String)>,
    /// Set a map's capacity
    #[arg(long, value_name = "MAP=N", value_parser = assignment::<u32>)]
    pub max_entries: Vec<(String, u32)>,
    /// What runs the program [default: jit]
    #[arg(long)]
    pub engine: Option<Engine>,
    /// What to compile. IR is safe only if the source has no undefined behaviour [default: bytecode]
    #[arg(long)]
    pub from: Option<Origin>,
    /// When to run code that is specialised on the paths that the traffic takes [default: auto]
    #[arg(long, value_name = "MODE")]
    pub hot_path: Option<HotPath>,
    /// Allow PROG to be a file from `uxdp compile`, whose native code nothing can verify
    #[arg(long)]
    pub trust: bool,
    /// Print the result as one JSON object
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
#[command(group(ArgGroup::new("input").required(true).multiple(true).args(["pcap", "iface", "dpdk"])))]
#[command(group(ArgGroup::new("lasting").multiple(true).args(["pin", "upgrade", "on_exit"])))]
pub struct Run {
    #[command(flatten)]
    pub source: Source,
    #[command(flatten)]
    pub training: Training,
    /// Read frames from a pcap or pcapng file, or from - for standard input
    #[arg(long, value_name = "IN", conflicts_with_all = ["iface", "dpdk", "zero_copy", "xdp_mode", "mtu"])]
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
    /// Let redirects leave through these interfaces too, whose own traffic stays the kernel's
    #[arg(long, value_name = "IF", num_args = 1.., conflicts_with = "pcap")]
    pub egress: Vec<String>,
    /// Use DPDK: its own ports, or each --iface through a virtual device
    #[arg(long)]
    pub dpdk: bool,
    /// The MTU of DPDK's own ports, and of their TAP devices
    #[arg(long, value_name = "N", requires = "dpdk", value_parser = clap::value_parser!(u32).range(68..=65_521))]
    pub mtu: Option<u32>,
    #[command(flatten)]
    pub modes: Modes,
    /// Take only this traffic from the kernel, such as udp:443,icmp or 192.0.2.0/24 or '!tcp:22,!tcp:179'
    #[arg(long, value_name = "LIST", conflicts_with = "pcap")]
    pub steer: Option<uxdp::Steer>,
    /// What becomes of an interface's traffic if the process dies [default: open, but kernel with --adopt]
    #[arg(long, conflicts_with = "pcap")]
    pub on_exit: Option<OnExit>,
    /// Take over from the program that the interfaces have in the kernel, with its maps, and give both back at the end
    #[arg(long, requires = "iface", conflicts_with_all = ["dpdk", "pin", "reset", "then"])]
    pub adopt: bool,
    /// Take over the interfaces, maps and counts of the running instance of the same name, or of the only one
    #[arg(long, conflicts_with = "pcap")]
    pub upgrade: bool,
    /// How workers wait for frames
    #[arg(long = "poll", alias = "polling", value_name = "MODE", default_value = "adaptive")]
    pub polling: Polling,
    /// Keep the maps in files in this folder, across restarts
    #[arg(long, value_name = "DIR")]
    pub pin: Option<PathBuf>,
    /// Start this map empty, whatever its pinned file, the kernel or the upgraded instance holds
    #[arg(long, value_name = "MAP", requires = "lasting")]
    pub reset: Vec<String>,
    #[command(flatten)]
    pub metrics: Metrics,
    /// Run a worker on each of these CPUs, such as 0,2-3 [default: one for each queue]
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
    /// The instance's name, for the commands that reach it [default: the program's name and the process id]
    #[arg(long, value_name = "INSTANCE")]
    pub name: Option<String>,
    #[command(flatten)]
    pub perf: crate::perf::PerfFiles,
    /// Arguments for DPDK's EAL
    #[arg(last = true, value_name = "EAL ARGS", requires = "dpdk")]
    pub eal: Vec<String>,
}

impl Run {
    pub fn first_cpu(&self) -> Option<u32> {
        self.cpus.as_ref().map(|cpus| cpus.0[0])
    }
}

#[derive(Args)]
pub struct Check {
    #[command(flatten)]
    pub source: Source,
    #[command(flatten)]
    pub training: Training,
    /// Print the compiled code instead
    #[arg(long, conflicts_with = "json")]
    pub emit: Option<Emit>,
}

#[derive(Args)]
pub struct Build {
    /// The C source
    #[arg(value_name = "SRC")]
    pub source: PathBuf,
    /// The object to write [default: SRC with .o]
    #[arg(long, short, value_name = "PROG")]
    pub output: Option<PathBuf>,
    /// More arguments for clang, which $CLANG may name
    #[arg(last = true, value_name = "CLANG ARGS")]
    pub clang: Vec<String>,
}

#[derive(Args)]
pub struct Compile {
    #[command(flatten)]
    pub source: Source,
    #[command(flatten)]
    pub training: Training,
    /// The file to write
    #[arg(long, short, value_name = "OUT")]
    pub output: PathBuf,
    /// The processors that are to run it
    #[arg(long, default_value = "native")]
    pub cpu: Cpu,
}

#[derive(Args)]
pub struct Compared {
    #[command(flatten)]
    pub source: Source,
    #[command(flatten)]
    pub training: Training,
    /// The frames: a pcap or pcapng file, or - for standard input
    #[arg(long, value_name = "IN")]
    pub pcap: PathBuf,
    /// Run both sides on the first of these CPUs
    #[arg(long, value_name = "LIST", value_parser = cpu_list)]
    pub cpus: Option<Cpus>,
}

#[derive(Args)]
#[command(override_usage = "uxdp bench [OPTIONS] PROG --pcap IN\n       uxdp bench [OPTIONS] --helpers")]
#[command(group(ArgGroup::new("of_object").multiple(true).args(OF_OBJECT).args(["object", "pcap", "ablate", "train"]).conflicts_with("helpers")))]
pub struct Bench {
    /// The BPF object
    #[arg(value_name = "PROG", required_unless_present = "helpers")]
    pub object: Option<PathBuf>,
    #[command(flatten)]
    pub loading: Loading,
    #[command(flatten)]
    pub training: Training,
    /// The frames: a pcap or pcapng file, or - for standard input
    #[arg(long, value_name = "IN", required_unless_present = "helpers")]
    pub pcap: Option<PathBuf>,
    /// Run both sides on the first of these CPUs. With a second, --helpers also times two threads on one map
    #[arg(long, value_name = "LIST", value_parser = cpu_list)]
    pub cpus: Option<Cpus>,
    /// Also time uxdp with each of its optimisations added in turn, and from IR if the object has it
    #[arg(long)]
    pub ablate: bool,
    /// Time each helper and map operation over an empty program, instead of PROG. It needs clang
    #[arg(long)]
    pub helpers: bool,
    /// With --helpers, only those whose name has this text, such as helper/ or LRU_HASH
    #[arg(long, value_name = "TEXT", conflicts_with = "of_object")]
    pub only: Option<String>,
    /// With --helpers, the sizes of the maps
    #[arg(
        long,
        value_name = "LIST",
        conflicts_with = "of_object",
        value_delimiter = ',',
        default_value = "1000,100000"
    )]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=100_000_000))]
    pub entries: Vec<u32>,
    #[command(flatten)]
    pub perf: crate::perf::PerfFiles,
}

#[derive(Clone)]
pub struct Cpus(pub Vec<u32>);

fn assignment<T: std::str::FromStr<Err: std::fmt::Display>>(text: &str) -> Result<(String, T), String> {
    let (name, value) = text.split_once('=').ok_or("it must be a name, `=` and a value")?;
    Ok((name.trim().into(), value.trim().parse().map_err(|error: T::Err| error.to_string())?))
}

pub fn cpu_list(text: &str) -> Result<Cpus, String> {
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

fn listening_address(text: &str) -> Result<SocketAddr, String> {
    let address = text.to_socket_addrs().ok().and_then(|mut addresses| addresses.next());
    address.ok_or("it must be an address and a port, such as 127.0.0.1:9464 or [::]:9464".into())
}

/// A bare number is seconds.
pub fn duration(text: &str) -> Result<Duration, String> {
    match text.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).map_err(|error| error.to_string()),
        Err(_) => humantime::parse_duration(text).map_err(|error| error.to_string()),
    }
}
