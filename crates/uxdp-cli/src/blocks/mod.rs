//! `uxdp bench --helpers`.

mod programs;
mod router;

use programs::Block;
use std::io::{self, Write};
use std::process::{Command, ExitCode, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use uxdp::Error;
use uxdp::compare::Measurement;
use uxdp_core::Plain;

use crate::args::Bench;
use crate::build::{FOR_BPF, find_clang};
use crate::{compare, progress};

/// A smaller difference from the empty program is noise, and has no ratio.
const LEAST_NS: f64 = 0.1;

fn compile(clang: &std::ffi::OsStr, source: &str) -> Result<Vec<u8>> {
    let mut command = Command::new(clang);
    command.args(FOR_BPF).args(Block::FLAGS).args(["-x", "c", "-", "-o", "-"]);
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    child.stdin.take().map(|mut input| input.write_all(source.as_bytes())).transpose()?;
    let output = child.wait_with_output()?;
    ensure!(
        output.status.success(),
        "{} failed; it must be a clang of version 11 or later, with the BPF target",
        Plain(clang.display())
    );
    Ok(output.stdout)
}

fn speedup([kernel, uxdp]: &[Measurement; 2]) -> Option<f64> {
    let is_clear = |time: &Measurement| time.nanoseconds >= LEAST_NS.max(time.spread);
    (is_clear(kernel) && is_clear(uxdp)).then(|| kernel.nanoseconds / uxdp.nanoseconds)
}

fn row(outcome: &uxdp::Result<[Measurement; 2]>) -> String {
    let cell = |time: Measurement| format!("{:>9.1} {:>7.1}", time.nanoseconds.max(0.0), time.spread);
    match outcome {
        Ok(times) => format!(
            "{} {:>8}",
            times.map(cell).join(" "),
            speedup(times).map_or("-".into(), |ratio| format!("{ratio:.1}x"))
        ),
        Err(error) => format!("not timed: {}", Plain(error.to_string().lines().next().unwrap_or_default())),
    }
}

fn to_json(name: &str, outcome: &uxdp::Result<[Measurement; 2]>) -> Value {
    match outcome {
        Ok(times @ [kernel, uxdp]) => json!({
            "name": name,
            "kernel_ns": kernel.nanoseconds.max(0.0),
            "uxdp_ns": uxdp.nanoseconds.max(0.0),
            "speedup": speedup(times),
            "kernel_spread_ns": kernel.spread,
            "uxdp_spread_ns": uxdp.spread,
        }),
        Err(error) => json!({ "name": name, "error": error.to_string() }),
    }
}

pub fn bench(args: &Bench) -> Result<ExitCode> {
    args.perf.start()?;
    let cpus = args.cpus.as_ref().map_or_else(|| vec![uxdp_dataplane::cpus::first()], |cpus| cpus.0.clone());
    uxdp_dataplane::cpus::check(&cpus)?;
    let mut blocks = Block::all(&args.entries);
    blocks.retain(|block| {
        block.threads <= cpus.len() && block.name.contains(args.only.as_deref().unwrap_or_default())
    });
    let width = blocks.iter().map(|block| block.name.len()).max();
    let width =
        width.context("no name has that text; they are like helper/csum_diff and map/HASH/1000/hit, and those with two threads need two --cpus")?;
    let (clang, _) = find_clang()?;
    uxdp_core::kernel::probes::try_verifier()?;
    compile(&clang, "")?;

    let ((cpu, mitigations), out, mut rows) = (compare::machine(), &mut io::stdout(), Vec::new());
    if !args.loading.json {
        writeln!(out, "machine      {cpu}\nmitigations  {mitigations}\n")?;
        writeln!(
            out,
            "{:width$} {:>9} {:>7} {:>9} {:>7} {:>8}",
            "ns an operation", "kernel", "spread", "uxdp", "spread", "speedup"
        )?;
    }
    let line = progress::line(Some(blocks.len() as u64));
    for block in line.wrap_iter(blocks.iter()) {
        line.set_message(block.name.clone());
        let compile =
            |source: &str| compile(&clang, source).map_err(|error| Error::Invalid(error.to_string()));
        // An older kernel lacks some helpers.
        let outcome = block.measure(&cpus, compile);
        rows.push(to_json(&block.name, &outcome));
        if !args.loading.json {
            line.suspend(|| writeln!(out, "{:width$} {}", block.name, row(&outcome)))?;
        }
    }
    line.finish_and_clear();
    if args.loading.json {
        writeln!(out, "{}", json!({ "cpu": cpu, "mitigations": mitigations, "blocks": rows }))?;
    }
    ensure!(rows.iter().any(|row| row["error"].is_null()), "nothing could be timed");
    Ok(ExitCode::SUCCESS)
}
