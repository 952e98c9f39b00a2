//! `uxdp list`, `stats`, `stop` and `replace`.

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use serde_json::json;
use uxdp_control::{Client, Status};
use uxdp_core::Plain;

use crate::args::{List, Replace, Stats, Stop, Target};
use crate::report::{self, text};

impl Target {
    pub fn connect(&self) -> uxdp::Result<Client> {
        Client::connect(self.name.as_deref())
    }
}

pub fn list(args: &List) -> Result<ExitCode> {
    let status = |client: &Client| client.status().inspect_err(|error| log::warn!("{error}")).ok();
    let instances: Vec<_> = Client::all()?.iter().filter_map(status).collect();
    let row = |status: &Status| {
        let cpus = Vec::from_iter(status.workers.iter().map(|worker| worker.cpu.to_string())).join(",");
        let (pid, packets) =
            (status.pid.unwrap_or(0).to_string(), indicatif::HumanCount(status.counts.packets).to_string());
        [
            text(&status.name),
            pid,
            Plain(&status.program).to_string(),
            text(&status.ports),
            cpus,
            report::uptime(status),
            packets,
        ]
    };
    let orphans = crate::orphans::all();
    let mut all = json!({ "instances": instances });
    if !orphans.is_empty() {
        all["orphans"] = orphans.iter().map(|orphan| orphan.json.clone()).collect();
    }
    match args.json {
        true => writeln!(io::stdout(), "{all}")?,
        false if instances.is_empty() => log::info!("no instance is running"),
        false => report::table(
            ["NAME", "PID", "PROGRAM", "PORTS", "CPUS", "UP", "PACKETS"],
            instances.iter().map(row),
            &mut io::stdout(),
        )?,
    }
    for (status, program) in
        instances.iter().flat_map(|status| std::iter::repeat(status).zip(status.programs.iter().flatten()))
    {
        if let Some(why) = program.reason.as_ref().filter(|_| !args.json) {
            writeln!(
                io::stdout(),
                "{}: `{}` runs in the kernel, because {}",
                text(&status.name),
                Plain(&program.name),
                Plain(why)
            )?;
        }
    }
    orphans.iter().for_each(|orphan| log::warn!("{}; {}", orphan.found, orphan.remedy));
    Ok(ExitCode::SUCCESS)
}

pub fn stats(Stats { target: args, check }: &Stats) -> Result<ExitCode> {
    let (status, out) = (args.connect()?.status()?, &mut io::stdout().lock());
    if args.json {
        writeln!(out, "{}", json!(status))?;
    } else {
        let [name, object, ports] = [&status.name, &status.object, &status.ports].map(text);
        match &*status.program {
            "" => writeln!(out, "instance  {name}: {object}, which serves no interface"),
            program => writeln!(out, "instance  {name}: `{}` from {object}, on {ports}", Plain(program)),
        }?;
        for failed in status.interfaces.iter().flatten().filter(|interface| interface.error.is_some()) {
            writeln!(out, "unserved  {}: {}", Plain(&failed.name), text(&failed.error))?;
        }
        report::places(&status, out)?;
        report::summary(&status, false, out)?;
        report::fallback(&status, out)?;
        writeln!(out, "bursts    {}\n", report::jitter(&status.counts.jitter.times()))?;
        report::workers(&status, out)?;
    }
    if let Some(why) = status.ailment().filter(|_| *check) {
        bail!("instance `{}` is not healthy: {why}", text(&status.name));
    }
    Ok(ExitCode::SUCCESS)
}

pub fn stop(Stop { target: args, leave }: &Stop) -> Result<ExitCode> {
    let client = args.connect()?;
    let name = client.name().to_owned();
    client.stop(leave.map(Into::into))?;
    if args.json {
        writeln!(io::stdout(), "{}", json!({ "name": name }))?
    } else {
        log::info!("stopped {}", Plain(name))
    }
    Ok(ExitCode::SUCCESS)
}

pub fn replace(args: &Replace, whole_log: bool) -> Result<ExitCode> {
    let (client, source) = (Client::connect(args.name.as_deref())?, &args.source);
    let replace = || {
        let (bytes, state, settings) = (source.bytes()?, source.state()?, source.settings(&args.reset));
        source.parse(&bytes, &settings)?;
        let files: Vec<_> = [&bytes[..]].into_iter().chain(state.files()).collect();
        anyhow::Ok(client.replace(&source.object, settings, &files, whole_log)?)
    };
    let status = replace().with_context(|| format!("the program of {} was not replaced", client.name()))?;
    match source.json {
        true => writeln!(io::stdout(), "{}", json!(status))?,
        false => log::info!("{} now runs `{}`", text(&status.name), Plain(&status.program)),
    }
    Ok(ExitCode::SUCCESS)
}
