//! `uxdp exec`, and the instance that it starts.

use std::ffi::OsString;
use std::io;
use std::process::{Command, ExitCode};

use anyhow::Result;
use clap::Args;
use uxdp_core::Plain;
use uxdp_exec::{LaunchError, Options};

use crate::args::{Cpus, HotPath, Modes, OnExit, Polling, XdpMode, ZeroCopy, cpu_list, listening_address};
use crate::perf::PerfFiles;

#[derive(Args)]
pub struct Exec {
    /// Serve the interfaces through DPDK, not AF_XDP
    #[arg(long)]
    dpdk: bool,
    /// Run a worker on each of these CPUs, such as 0,2-3 [default: one for each queue]
    #[arg(long, value_name = "LIST", value_parser = cpu_list)]
    cpus: Option<Cpus>,
    /// How workers wait for frames [default: adaptive]
    #[arg(long = "poll", alias = "polling", value_name = "MODE")]
    polling: Option<Polling>,
    /// What becomes of an interface's traffic if the instance dies [default: open]
    #[arg(long, conflicts_with = "dpdk")]
    on_exit: Option<OnExit>,
    #[command(flatten)]
    modes: Modes,
    /// When to run code that is specialised on the paths that the traffic takes [default: auto]
    #[arg(long, value_name = "MODE")]
    hot_path: Option<HotPath>,
    /// Serve the counters to Prometheus at this address and port
    #[arg(long, value_name = "ADDR", value_parser = listening_address)]
    metrics: Option<std::net::SocketAddr>,
    /// The instance to join or start
    #[arg(long, value_name = "INSTANCE", default_value = "exec")]
    name: String,
    /// Show the instance's whole log and the programs' traces, not just warnings
    #[arg(long, short)]
    verbose: bool,
    #[command(flatten)]
    perf: PerfFiles,
    /// The control plane, and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

#[derive(Args)]
pub struct Serve {
    name: String,
    /// As JSON
    options: String,
    #[command(flatten)]
    perf: PerfFiles,
}

pub fn exec(args: &Exec) -> Result<ExitCode> {
    let options = Options {
        dpdk: args.dpdk,
        metrics: args.metrics,
        hot_path: args.hot_path.map(Into::into),
        cpus: args.cpus.clone().map(|cpus| cpus.0),
        polling: args.polling.map(Into::into),
        fails_closed: args.on_exit.map(|on_exit| matches!(on_exit, OnExit::Closed)),
        zero_copy: match args.modes.zero_copy {
            ZeroCopy::Auto => None,
            forced => Some(matches!(forced, ZeroCopy::On)),
        },
        is_generic: match args.modes.xdp_mode {
            XdpMode::Auto => None,
            forced => Some(matches!(forced, XdpMode::Generic)),
        },
    };
    let mut instance = Command::new(std::env::current_exe()?);
    instance.arg("serve").args(args.perf.flags()).args(["--", &args.name, &serde_json::to_string(&options)?]);
    let mut command = Command::new(&args.command[0]);
    command.args(&args.command[1..]);
    log::set_max_level(if args.verbose { log::LevelFilter::Info } else { log::LevelFilter::Warn });
    match uxdp_exec::launch(&args.name, &options, instance, command) {
        Ok(status) => Ok(uxdp_exec::imitate(status)),
        // As a shell would.
        Err(LaunchError::Command(error)) => {
            log::error!("cannot run `{}`: {error}", Plain(args.command[0].display()));
            Ok(ExitCode::from(if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 }))
        }
        Err(error) => Err(error.into()),
    }
}

pub fn serve(args: &Serve) -> Result<ExitCode> {
    args.perf.start()?;
    uxdp_exec::serve(&args.name, serde_json::from_str(&args.options)?)?;
    Ok(ExitCode::SUCCESS)
}
