//! `uxdp map`: a running instance's maps.

use std::io::{self, BufRead, Write};
use std::process::ExitCode;

use anyhow::Result;
use uxdp::Plain;

use crate::args::MapEvents;

pub fn events(args: &MapEvents) -> Result<ExitCode> {
    let lines = uxdp::control::events(args.name.as_deref(), &args.map, args.type_name.as_deref())?.lines();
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
        writeln!(io::stdout(), "{}", line?)?;
    }
    Ok(ExitCode::SUCCESS)
}
