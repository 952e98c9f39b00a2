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
use uxdp_control::{Change, Client, Status};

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
    /// The last report, and what happened since the one before.
    status: Status,
    change: Change,
    rates: VecDeque<u64>,
    /// How many rows of the tables are scrolled off.
    scroll: usize,
}

impl Watch {
    fn refresh(&mut self) -> Result<()> {
        let before = std::mem::replace(&mut self.status, self.client.status()?);
        self.change = Change::new(&before, &self.status);
        self.rates.truncate(HISTORY);
        self.rates.push_front(self.change.packet_rate() as u64);
        Ok(())
    }

    fn view(&self, is_live: bool) -> View<'_> {
        View { status: &self.status, change: &self.change, rates: &self.rates, scroll: self.scroll, is_live }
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
        "packets_pps": change.packet_rate(),
        "sent_pps": change.rate(change.counts.sent),
        "passed_pps": change.rate(change.counts.passed),
        "actions_pps": change.rates(&change.counts.actions).into_iter().collect::<Value>(),
        "drops_pps": change.rates(&change.counts.drops).into_iter().collect::<Value>(),
        "load": change.load(),
        "jitter": change.counts.jitter,
    })
}

fn to_json(status: &Status, change: &Change) -> Value {
    let worker = |(cpu, own): &(u32, Change)| {
        let mut json = rates_json(own);
        json["cpu"] = json!(cpu);
        json
    };
    let mut json = rates_json(change);
    (json["name"], json["program"], json["maps"]) =
        (json!(status.name), json!(status.program), json!(status.maps));
    (json["seconds"], json["workers"]) =
        (json!(change.counts.seconds), change.workers.iter().map(worker).collect());
    json
}

pub fn top(args: &Top) -> Result<ExitCode> {
    let (client, is_live) = (args.target.connect()?, io::stdout().is_terminal() && !args.target.json);
    let mut watch = Watch {
        status: client.status()?,
        client,
        change: Change::default(),
        rates: VecDeque::new(),
        scroll: 0,
    };
    std::thread::sleep(if is_live {
        FIRST_LOOK.min(args.interval)
    } else {
        args.duration.unwrap_or(args.interval)
    });
    watch.refresh()?;
    if args.target.json {
        writeln!(io::stdout(), "{}", to_json(&watch.status, &watch.change))?;
    } else if is_live {
        let interrupted = interruption()?;
        let outcome = ratatui::try_init()
            .context("cannot take over the terminal")
            .and_then(|mut terminal| watch.follow(args, &mut terminal, &interrupted));
        // The terminal may be gone already.
        _ = ratatui::try_restore();
        outcome?;
    } else {
        watch.print(&mut io::stdout().lock())?;
    }
    Ok(ExitCode::SUCCESS)
}
