//! The list of commands.

use std::path::PathBuf;

use clap::{Parser, Subcommand};

use crate::args::{Bench, Build, Check, Compared, Compile, List, MapCommand, Replace, Run, Stats, Stop};

/// Run unmodified, kernel-verified XDP programs in userspace.
#[derive(Parser)]
#[command(name = "uxdp", version)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    /// If the verifier rejects a program, print its whole log
    #[arg(long, global = true, hide = true, display_order = 100)]
    pub verifier_log: bool,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run a program on a capture, on AF_XDP or on DPDK
    Run(Box<Run>),
    /// Verify and compile an object, and list its programs, maps and helpers
    Check(Check),
    /// Compile C to an ordinary BPF object that also carries its LLVM IR
    Build(Build),
    /// Verify an object and write native code, which runs without LLVM or privileges
    Compile(Compile),
    /// Run the kernel and uxdp side by side, and show the first difference
    Diff(Compared),
    /// Time a packet in uxdp and in the kernel
    Bench(Bench),
    /// Show where the time goes, on a capture or in a running instance
    Profile(Box<crate::profile::Profile>),
    /// List the running instances
    List(List),
    /// Show a running instance's counts, and its workers' load
    Stats(Stats),
    /// Watch a running instance: rates, losses, load, jitter and maps
    Top(crate::top::Top),
    /// Stop a running instance, and wait until it has ended
    Stop(Stop),
    /// Swap a running instance's program between two bursts, and keep its maps
    Replace(Replace),
    /// Work with a running instance's maps
    #[command(subcommand)]
    Map(MapCommand),
    /// Print or capture a running instance's packets, with their verdicts
    Dump(crate::dump::Dump),
    /// Check that this machine can run uxdp, and say what to do if not
    Doctor(crate::doctor::Doctor),
    /// Print a shell's completion script
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
    /// Print the manual page, or write one for every command
    Man {
        /// The folder for the pages
        #[arg(long, short, value_name = "DIR")]
        output: Option<PathBuf>,
    },
    /// Run an unmodified control plane, whose XDP programs then run in uxdp
    #[cfg(feature = "af-xdp")]
    Exec(crate::exec::Exec),
    /// Be the instance that `exec` starts
    #[cfg(feature = "af-xdp")]
    #[command(hide = true)]
    Serve(crate::exec::Serve),
}
