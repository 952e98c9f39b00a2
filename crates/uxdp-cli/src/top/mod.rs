//! `uxdp top`.

mod keys;
mod view;

use std::collections::VecDeque;
use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use clap::Args;
use ratatui::DefaultTerminal;
use ratatui::buffer::Buffer;
use ratatui::layout::Rect;
use ratatui::widgets::Widget;
use serde_json::{Value, json};
use uxdp::control::{Client, jitter_report};
use uxdp_profile::Change;

use crate::args::{Target, duration};
use crate::run::{TICK, interruption};
use keys::{Key, Keyboard};
use view::View;

/// The first picture comes this soon, whatever the interval.
const FIRST_LOOK: Duration = Duration::from_millis(200);
/// The rates that are kept, which is more than a screen's width.
const HISTORY: usize = 1024;

#[derive(Args)]
pub struct Top {
    #[command(flatten)]
    target: Target,
    /// The time that each picture covers
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = interval)]
    interval: Duration,
    /// Stop after this long. Without a terminal, or with --json, it prints one picture of this time and ends
    #[arg(long, value_name = "TIME", value_parser = duration)]
    duration: Option<Duration>,
}

fn interval(text: &str) -> Result<Duration, String> {
    Some(duration(text)?).filter(|time| *time >= TICK).ok_or("it must be at least 50ms".into())
}

struct Watch {
    client: Client,
    change: Change,
    rates: VecDeque<u64>,
    /// How many rows of the tables are scrolled off.
    scroll: usize,
}

impl Watch {
    fn refresh(&mut self) -> Result<()> {
        self.change.before = std::mem::replace(&mut self.change.after, self.client.status()?);
        self.rates.truncate(HISTORY);
        self.rates.push_front(self.change.rate("packets") as u64);
        Ok(())
    }

    fn view(&self, is_live: bool) -> View<'_> {
        View { change: &self.change, rates: &self.rates, scroll: self.scroll, is_live }
    }

    fn follow(&mut self, args: &Top, terminal: &mut DefaultTerminal, interrupted: &AtomicBool) -> Result<()> {
        let (began, mut refreshed) = (Instant::now(), Instant::now());
        let (mut keyboard, mut is_stale) = (Keyboard::open().context("cannot read the terminal")?, true);
        while !interrupted.load(Relaxed) && args.duration.is_none_or(|duration| began.elapsed() < duration) {
            if refreshed.elapsed() >= args.interval {
                self.refresh()?;
                (refreshed, is_stale) = (Instant::now(), true);
            }
            if std::mem::take(&mut is_stale) || terminal.size()? != terminal.get_frame().area().as_size() {
                let area = terminal.draw(|frame| frame.render_widget(self.view(true), frame.area()))?.area;
                self.scroll = self.scroll.min(self.view(true).hidden_rows(area));
            }
            for key in keyboard.wait(args.interval.saturating_sub(refreshed.elapsed()).min(TICK)) {
                match key {
                    Key::Quit => return Ok(()),
                    Key::Down => self.scroll += 1,
                    Key::Up => self.scroll = self.scroll.saturating_sub(1),
                }
                is_stale = true;
            }
        }
        Ok(())
    }

    /// One picture, 80 columns wide and as long as it takes.
    fn print(&self, out: &mut impl Write) -> io::Result<()> {
        let mut buffer = Buffer::empty(Rect::new(0, 0, 80, self.view(false).height()));
        self.view(false).render(buffer.area, &mut buffer);
        let text = |row: &[ratatui::buffer::Cell]| row.iter().map(|cell| cell.symbol()).collect::<String>();
        buffer
            .content
            .chunks(buffer.area.width.into())
            .try_for_each(|row| writeln!(out, "{}", text(row).trim_end()))
    }
}

fn rates_json(change: &Change) -> Value {
    json!({
        "packets_pps": change.rate("packets"),
        "sent_pps": change.rate("sent"),
        "passed_pps": change.rate("passed"),
        "actions_pps": change.rates("actions").into_iter().collect::<Value>(),
        "drops_pps": change.rates("drops").into_iter().collect::<Value>(),
        "load": change.load(),
        "jitter": jitter_report(&change.bursts()),
    })
}

fn to_json(change: &Change) -> Value {
    let worker = |own: &Change| {
        let mut json = rates_json(own);
        json["cpu"] = own.after["cpu"].clone();
        json
    };
    let mut json = rates_json(change);
    ["name", "program", "maps"].iter().for_each(|key| json[key] = change.after[key].clone());
    (json["seconds"], json["workers"]) =
        (change.seconds().into(), change.workers().iter().map(worker).collect());
    json
}

pub fn top(args: &Top) -> Result<ExitCode> {
    let (client, is_live) = (args.target.connect()?, io::stdout().is_terminal() && !args.target.json);
    let change = Change { before: Value::Null, after: client.status()? };
    let mut watch = Watch { client, change, rates: VecDeque::new(), scroll: 0 };
    std::thread::sleep(if is_live {
        FIRST_LOOK.min(args.interval)
    } else {
        args.duration.unwrap_or(args.interval)
    });
    watch.refresh()?;
    if args.target.json {
        writeln!(io::stdout(), "{}", to_json(&watch.change))?;
    } else if is_live {
        let interrupted = interruption()?;
        let outcome = ratatui::try_init()
            .context("cannot take over the terminal")
            .and_then(|mut terminal| watch.follow(args, &mut terminal, &interrupted));
        let _unless_gone = ratatui::try_restore();
        outcome?;
    } else {
        watch.print(&mut io::stdout().lock())?;
    }
    Ok(ExitCode::SUCCESS)
}
