//! `uxdp list`, `stats`, `stop` and `replace`.

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::{Context, Result};
use serde_json::{Value, json};
use uxdp::Plain;
use uxdp::control::{Client, Settings};
use uxdp_profile::Change;

use crate::args::{List, Replace, Target};
use crate::report::{self, items, text};

impl Target {
    pub fn connect(&self) -> uxdp::Result<Client> {
        Client::connect(self.name.as_deref())
    }
}

pub fn list(args: &List) -> Result<ExitCode> {
    let status = |client: &Client| client.status().inspect_err(|error| log::warn!("{error}")).ok();
    let instances: Vec<Value> = Client::all()?.iter().filter_map(status).collect();
    let row = |status: &Value| {
        let cpus: Vec<_> = items(&status["workers"]).map(|worker| text(&worker["cpu"])).collect();
        let [name, program, ports, packets] =
            ["name", "program", "ports", "packets"].map(|key| text(&status[key]));
        [
            name,
            report::count(&status["pid"]).to_string(),
            program,
            ports,
            cpus.join(","),
            report::uptime(status),
            packets,
        ]
    };
    match args.json {
        true => writeln!(io::stdout(), "{}", json!({ "instances": instances }))?,
        false if instances.is_empty() => log::info!("no instance is running"),
        false => report::table(
            ["NAME", "PID", "PROGRAM", "PORTS", "CPUS", "UP", "PACKETS"],
            instances.iter().map(row),
            &mut io::stdout(),
        )?,
    }
    Ok(ExitCode::SUCCESS)
}

pub fn stats(args: &Target) -> Result<ExitCode> {
    let (status, out) = (args.connect()?.status()?, &mut io::stdout().lock());
    if args.json {
        writeln!(out, "{status}")?;
    } else {
        let [name, program, object, ports] =
            ["name", "program", "object", "ports"].map(|key| text(&status[key]));
        writeln!(out, "instance  {name}: `{program}` from {object}, on {ports}")?;
        for failed in items(&status["interfaces"]).filter(|interface| !interface["error"].is_null()) {
            writeln!(out, "unserved  {}: {}", text(&failed["name"]), text(&failed["error"]))?;
        }
        report::summary(&status, false, out)?;
        writeln!(out, "bursts    {}\n", report::jitter(&Change::histogram(&status)))?;
        report::workers(&status, out)?;
    }
    Ok(ExitCode::SUCCESS)
}

pub fn stop(args: &Target) -> Result<ExitCode> {
    let client = args.connect()?;
    let name = client.name().to_owned();
    client.stop()?;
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
        let (bytes, state, settings) =
            (Settings::read(&source.object)?, source.state()?, source.settings(&args.reset));
        source.parse(&bytes, &settings)?;
        let files: Vec<_> = [&bytes[..]].into_iter().chain(state.files()).collect();
        anyhow::Ok(client.replace(&source.object, settings, &files, whole_log)?)
    };
    let status = replace().with_context(|| format!("the program of {} was not replaced", client.name()))?;
    match source.json {
        true => writeln!(io::stdout(), "{status}")?,
        false => log::info!("{} now runs `{}`", text(&status["name"]), text(&status["program"])),
    }
    Ok(ExitCode::SUCCESS)
}
