//! Standard error: the log, and on a terminal a live line below it.

use std::io::Write;
use std::sync::LazyLock;

use indicatif::{MultiProgress, ProgressBar, ProgressStyle};
use log::{Level, LevelFilter, Log, Metadata, Record};

static SCREEN: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

struct Logger;

impl Log for Logger {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.target().starts_with("uxdp")
    }

    fn log(&self, record: &Record<'_>) {
        let prefix = match record.level() {
            _ if !self.enabled(record.metadata()) => return,
            _ if record.target() == "uxdp::trace" => "trace: ",
            Level::Error => "error: ",
            Level::Warn => "warning: ",
            _ => "",
        };
        let line = format!("{prefix}{}\n", record.args());
        // There is nowhere to report a failure to write.
        _ = SCREEN.suspend(|| std::io::stderr().write_all(line.as_bytes()));
    }

    fn flush(&self) {}
}

pub fn install_logger() {
    if log::set_logger(&Logger).is_ok() {
        log::set_max_level(LevelFilter::Info);
    }
}

/// A line for a message, after a bar if the amount of work is known.
pub fn line(total: Option<u64>) -> ProgressBar {
    let template = if total.is_some() { "{bar:20} {percent:>3}%  {wide_msg}" } else { "{wide_msg}" };
    let style = ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar());
    SCREEN.add(total.map_or_else(ProgressBar::no_length, ProgressBar::new).with_style(style))
}
