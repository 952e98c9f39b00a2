//! `uxdp map`: a running instance's maps.

use std::io::{self, BufRead, BufWriter, Write};
use std::process::ExitCode;

use anyhow::{Context, Result};
use indicatif::HumanBytes;
use serde_json::json;
use uxdp_control::state::MapCommand as Request;
use uxdp_core::Plain;

use crate::args::{MapCommand, MapEvents, Target, Words};
use crate::report;
use uxdp_control::MapStatus;

fn wrong_usage(message: &str) -> ! {
    let mut command = <MapCommand as clap::Subcommand>::augment_subcommands(clap::Command::new("uxdp map"));
    command.error(clap::error::ErrorKind::InvalidValue, message).exit()
}

impl Words {
    /// The map, which bpftool puts after `name`, and the words that follow it.
    fn split(&self) -> Option<(String, Vec<String>)> {
        match &self.words[..] {
            [first, map, rest @ ..] if first == "name" && map != "key" && map != "value" => {
                Some((map.clone(), rest.into()))
            }
            [map, rest @ ..] => Some((map.clone(), rest.into())),
            [] => None,
        }
    }
}

/// Keeps control characters, which another user's instance may send, from the terminal.
struct Harmless<W>(W);

impl<W: Write> Write for Harmless<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let is_control = |byte: &u8| byte.is_ascii_control() && *byte != b'\n';
        bytes.split(is_control).try_for_each(|run| self.0.write_all(run)).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

pub fn run(command: &MapCommand) -> Result<ExitCode> {
    let entry = |args: &Words| {
        args.split().unwrap_or_else(|| wrong_usage("name a map and a key, as in `blocked key 192.0.2.7`"))
    };
    let mut state = uxdp_control::state::StateFile::Read(Vec::new());
    let (target, request) = match command {
        MapCommand::List(target) => return list(target),
        MapCommand::Events(args) => return events(args),
        MapCommand::Dump(args) => match args.split().unzip() {
            (_, Some(rest)) if !rest.is_empty() => wrong_usage("a dump takes one map, or none for all"),
            (map, _) => (&args.target, Request::Dump { map, json: args.target.json }),
        },
        MapCommand::Lookup(args) => {
            let (map, words) = entry(args);
            (&args.target, Request::Lookup { map, words, json: args.target.json })
        }
        MapCommand::Update(args) => {
            let (map, words) = entry(args);
            (&args.target, Request::Update { map, words })
        }
        MapCommand::Delete(args) => {
            let (map, words) = entry(args);
            (&args.target, Request::Delete { map, words })
        }
        MapCommand::Load(args) => {
            state = crate::files::read(&args.file)
                .with_context(|| format!("cannot read {}", args.file.display()))?;
            (&args.target, if args.replace { Request::Replace } else { Request::Load })
        }
    };
    let (is_silent, mut out) = (
        !matches!(request, Request::Dump { .. } | Request::Lookup { .. }),
        Harmless(BufWriter::new(io::stdout().lock())),
    );
    let client = target.connect()?;
    state.stream(|state| client.run(request, state, &mut out))?;
    if is_silent && target.json {
        writeln!(out, "{{}}")?;
    }
    out.flush()?;
    Ok(ExitCode::SUCCESS)
}

fn list(target: &Target) -> Result<ExitCode> {
    let maps = target.connect()?.status()?.maps;
    let row = |map: &MapStatus| {
        let [key, value, entries, most] =
            [Some(map.key_size), Some(map.value_size), map.entries, Some(map.max_entries)]
                .map(report::number);
        [
            Plain(&map.name).to_string(),
            Plain(&map.kind).to_string(),
            key,
            value,
            entries,
            most,
            HumanBytes(map.memory).to_string(),
        ]
    };
    match target.json {
        true => writeln!(io::stdout(), "{}", json!({ "maps": maps })),
        false => report::table(
            ["NAME", "TYPE", "KEY", "VALUE", "ENTRIES", "MAX", "MEMORY"],
            maps.iter().map(row),
            &mut io::stdout(),
        ),
    }?;
    Ok(ExitCode::SUCCESS)
}

fn events(args: &MapEvents) -> Result<ExitCode> {
    let lines = args.target.connect()?.events(&args.map, args.type_name.as_deref())?.lines();
    log::info!("reading the events of `{}` until the instance ends", Plain(&args.map));
    if let Some(duration) = args.duration {
        std::thread::spawn(move || {
            std::thread::sleep(duration);
            // Holding the lock keeps the last line whole.
            let _between_lines = io::stdout().lock();
            std::process::exit(0);
        });
    }
    for line in lines.take(args.count.unwrap_or(usize::MAX)) {
        writeln!(Harmless(io::stdout().lock()), "{}", line?)?;
    }
    Ok(ExitCode::SUCCESS)
}
