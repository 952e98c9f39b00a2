//! The `uxdp` command: arguments and presentation. The work is the library's.

#![forbid(unsafe_code)]

mod advice;
mod args;
mod blocks;
mod build;
mod check;
mod commands;
mod compare;
mod doctor;
mod dump;
#[cfg(feature = "af-xdp")]
mod exec;
mod files;
mod input;
mod instance;
mod load;
mod manual;
mod map;
mod orphans;
mod perf;
mod profile;
mod progress;
mod report;
mod run;
mod service;
mod top;

use std::io::{ErrorKind, Write};
use std::process::ExitCode;

use clap::FromArgMatches;
use uxdp::{Error, PortError};
use uxdp_core::Plain;

use commands::{Cli, Command};

fn main() -> ExitCode {
    let cli =
        Cli::from_arg_matches(&manual::command_line().get_matches()).unwrap_or_else(|error| error.exit());
    match cli.command {
        // The command inherits its limits.
        #[cfg(feature = "af-xdp")]
        Command::Exec(ref args) if !args.foreground => {}
        _ => allow_many_maps(),
    }
    let serves_control_planes = match cli.command {
        #[cfg(feature = "af-xdp")]
        Command::Serve(_) | Command::Exec(exec::Exec { foreground: true, .. }) => true,
        _ => false,
    };
    // Such an instance has a logger of its own, for its clients.
    if !serves_control_planes {
        progress::install_logger();
    }
    let outcome = match &cli.command {
        Command::Run(args) => run::run(args),
        Command::Check(args) => check::check(args),
        Command::Build(args) => build::build(args),
        Command::Compile(args) => build::compile(args),
        Command::Diff(args) => compare::diff(args),
        Command::Bench(args) if args.object.is_none() || args.pcap.is_none() => blocks::bench(args),
        Command::Bench(args) => compare::bench(args),
        Command::Profile(args) => profile::profile(args),
        Command::Top(args) => top::top(args),
        Command::List(args) => instance::list(args),
        Command::Stats(args) => instance::stats(args),
        Command::Stop(args) => instance::stop(args),
        Command::Replace(args) => instance::replace(args, cli.verifier_log),
        Command::Map(command) => map::run(command),
        Command::Dump(args) => dump::dump(args),
        Command::Doctor(args) => doctor::doctor(args),
        Command::Completions { shell } => manual::completions(*shell),
        Command::Man { output } => manual::pages(output.as_deref()),
        #[cfg(feature = "af-xdp")]
        Command::Exec(args) => exec::exec(args),
        #[cfg(feature = "af-xdp")]
        Command::Serve(args) => exec::serve(args),
    };
    let status = outcome.unwrap_or_else(|error| {
        uxdp_control::report_failure(&format!("{error:#}"));
        // A reader that has seen enough, such as `head`, is no news to anyone.
        let cause = match error.downcast_ref() {
            Some(Error::System { error, .. }) => Some(error),
            _ => error.downcast_ref::<std::io::Error>(),
        };
        if cause.is_none_or(|error| error.kind() != ErrorKind::BrokenPipe) {
            // There is nowhere to report a failure to write.
            _ = explain(&error, cli.verifier_log, &mut std::io::stderr().lock());
        }
        ExitCode::FAILURE
    });
    // Returning would wait for code that nothing is left to run, or end LLVM under a thread that uses it.
    if (uxdp_vm::is_compiling() || serves_control_planes) && std::io::stdout().flush().is_ok() {
        signal_hook::low_level::exit((status != ExitCode::SUCCESS).into());
    }
    status
}

/// Each map takes a descriptor, and the usual soft limit is low.
fn allow_many_maps() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let limit = getrlimit(Resource::Nofile);
    // If the limit stays low, the call that runs into it says so.
    _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
}

fn explain(error: &anyhow::Error, whole_log: bool, out: &mut impl Write) -> std::io::Result<()> {
    let cause = error.downcast_ref::<Error>();
    if let (Some(Error::Rejected(rejection)), true) = (cause, whole_log) {
        writeln!(out, "{:#}", Plain(rejection.log()))?;
    }
    writeln!(out, "error: {:#}", Plain(format_args!("{error:#}")))?;
    match cause {
        Some(Error::Rejected(_)) if !whole_log => writeln!(out, "Add --verifier-log for the whole log."),
        Some(Error::Port(PortError::Dpdk(_))) if !std::env::args().any(|arg| arg.starts_with("--iface")) => {
            let program = std::env::args().find(|arg| arg.ends_with(".o")).unwrap_or("PROG".into());
            writeln!(
                out,
                "This needs no hardware: uxdp run {} --dpdk --duration 3s -- --vdev net_null0",
                Plain(program)
            )
        }
        _ => Ok(()),
    }
}
