//! `uxdp exec`, and the instance that it starts.

use std::ffi::OsString;
use std::io;
use std::process::{Command, ExitCode};

use anyhow::Result;
use clap::{Args, ValueEnum};
use uxdp_core::Plain;
use uxdp_exec::{Foreground, LaunchError, Options};

use crate::args::{Cpus, HotPath, Metrics, Modes, OnExit, Polling, XdpMode, ZeroCopy, cpu_list};
use crate::perf::PerfFiles;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Unsupported {
    /// The kernel runs it, and all that share state with it
    Kernel,
    /// Its load fails, with the reason
    Refuse,
}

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
    /// What becomes of an interface's traffic if the instance dies [default: open, but kernel with --foreground]
    #[arg(long, conflicts_with = "dpdk")]
    on_exit: Option<OnExit>,
    /// What becomes of a program that uxdp cannot run faithfully [default: kernel]
    #[arg(long, value_name = "WHAT")]
    unsupported: Option<Unsupported>,
    /// Be the instance, until it is stopped, and run no command
    #[arg(long, conflicts_with = "command")]
    pub foreground: bool,
    /// Take only this traffic from the kernel, such as udp:443,icmp or 192.0.2.0/24 or '!tcp:22,!tcp:179'
    #[arg(long, value_name = "LIST", value_parser = |text: &str| text.parse::<uxdp::Steer>().map(|_| text.to_owned()))]
    steer: Option<String>,
    #[command(flatten)]
    modes: Modes,
    /// When to run code that is specialised on the paths that the traffic takes [default: auto]
    #[arg(long, value_name = "MODE")]
    hot_path: Option<HotPath>,
    #[command(flatten)]
    metrics: Metrics,
    /// The instance to join or start
    #[arg(long, value_name = "INSTANCE", default_value = "exec")]
    name: String,
    /// Show the instance's whole log and the programs' traces, not just warnings
    #[arg(long, short)]
    verbose: bool,
    #[command(flatten)]
    perf: PerfFiles,
    /// The control plane, and its arguments
    #[arg(required_unless_present = "foreground", trailing_var_arg = true, value_name = "COMMAND")]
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
    if args.dpdk {
        crate::input::require_dpdk()?;
    }
    let options = Options {
        dpdk: args.dpdk,
        metrics: args.metrics.address,
        metrics_maps: args.metrics.maps.clone(),
        steer: args.steer.clone(),
        refuses: args.unsupported.map(|what| what == Unsupported::Refuse),
        hot_path: args.hot_path.map(Into::into),
        cpus: args.cpus.clone().map(|cpus| cpus.0),
        polling: args.polling.map(Into::into),
        zero_copy: match args.modes.zero_copy {
            ZeroCopy::Auto => None,
            forced => Some(matches!(forced, ZeroCopy::On)),
        },
        is_generic: match args.modes.xdp_mode {
            XdpMode::Auto => None,
            forced => Some(matches!(forced, XdpMode::Generic)),
        },
        ..Options::default()
    };
    let options = options.with_on_exit(
        args.on_exit.or((args.foreground && !args.dpdk).then_some(OnExit::Kernel)).map(Into::into),
    );
    let level = if args.verbose { log::LevelFilter::Info } else { log::LevelFilter::Warn };
    if args.foreground {
        args.perf.start()?;
        uxdp_exec::serve(
            &args.name,
            options,
            Some(Foreground { level, on_ready: &crate::service::report_ready }),
        )?;
        return Ok(ExitCode::SUCCESS);
    }
    let mut instance = Command::new(std::env::current_exe()?);
    instance.arg("serve").args(args.perf.flags()).args(["--", &args.name, &serde_json::to_string(&options)?]);
    let mut command = Command::new(&args.command[0]);
    command.args(&args.command[1..]);
    log::set_max_level(level);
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
    uxdp_exec::serve(&args.name, serde_json::from_str(&args.options)?, None)?;
    Ok(ExitCode::SUCCESS)
}
