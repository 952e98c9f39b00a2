//! An instance's log goes to the commands that are connected, and to its own standard error if it has one.

use std::io::Write;
use std::sync::mpsc::{Receiver, SyncSender, TrySendError, sync_channel};
use std::sync::{Arc, Weak};

use log::{Level, LevelFilter, Log, Metadata, Record};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

/// The lines that may wait for a slow reader. Workers log too, and must never wait.
const BACKLOG: usize = 1024;
/// What warnings and errors start with, among the output of a command.
pub const PREFIX: &str = "uxdp: ";
/// What follows the last line that a command gets, unless the instance dies.
pub const FAREWELL: &str = "farewell";

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Line {
    level: String,
    target: String,
    text: String,
}

impl Line {
    /// Logs it in this process.
    pub fn repeat(&self) {
        let level = self.level.parse().unwrap_or(Level::Warn);
        log::log!(target: &self.target, level, "{:#}", uxdp_core::Plain(&self.text));
    }
}

/// One command's way to its user.
pub struct Reader {
    sender: Mutex<Option<SyncSender<Line>>>,
    last_refusal: Mutex<String>,
}

static READERS: Mutex<Vec<Weak<Reader>>> = Mutex::new(Vec::new());

impl Reader {
    pub fn subscribe() -> (Arc<Self>, Receiver<Line>) {
        let (sender, lines) = sync_channel(BACKLOG);
        let reader = Arc::new(Self { sender: Some(sender).into(), last_refusal: Mutex::default() });
        READERS.lock().push(Arc::downgrade(&reader));
        (reader, lines)
    }

    /// Tells if the reader is still there.
    fn send(&self, line: Line) -> bool {
        let sent = self.sender.lock().as_ref().map(|sender| sender.try_send(line));
        matches!(sent, Some(Ok(()) | Err(TrySendError::Full(_))))
    }

    /// Says why a call fails, to this command alone. Loaders try again, so a repeat is left out.
    pub fn explain(&self, why: &str) {
        if std::mem::replace(&mut *self.last_refusal.lock(), why.into()) != why {
            self.send(Line {
                level: Level::Error.to_string(),
                target: module_path!().into(),
                text: format!("{PREFIX}{why}"),
            });
        }
    }

    pub fn close(&self) {
        self.sender.lock().take();
    }
}

/// The least important lines that go to standard error.
struct Logger(LevelFilter);

impl Log for Logger {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.target().starts_with("uxdp")
    }

    fn log(&self, record: &Record<'_>) {
        if self.enabled(record.metadata()) {
            let prefix = if record.level() <= Level::Warn { PREFIX } else { "" };
            let (level, target) = (record.level().to_string(), record.target().into());
            let line = Line { level, target, text: format!("{prefix}{}", record.args()) };
            if record.level() <= self.0 {
                // Nobody may be reading any more.
                _ = writeln!(std::io::stderr(), "{:#}", uxdp_core::Plain(&line.text));
            }
            READERS.lock().retain(|reader| reader.upgrade().is_some_and(|reader| reader.send(line.clone())));
        }
    }

    fn flush(&self) {}
}

pub fn install(shown: LevelFilter) {
    if log::set_logger(Box::leak(Box::new(Logger(shown)))).is_ok() {
        log::set_max_level(LevelFilter::Info);
    }
    std::panic::set_hook(Box::new(|panic| log::error!("{panic}")));
}
