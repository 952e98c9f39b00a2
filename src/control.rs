//! Lets the `uxdp` command reach a running instance, through a socket in a private folder.
//!
//! A request is one line of JSON with a `version`. The answer is lines of JSON, the first of which
//! is `{}` or has an `error`.

use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use serde_json::{Value, json};
use uxdp_core::{Plain, name_list};

use crate::maps::Events;
use crate::{Error, Loaded, Result};

const VERSION: u64 = 1;
const MAX_REQUEST: u64 = 1 << 16;
/// How long a client may keep the instance waiting.
const PATIENCE: Duration = Duration::from_secs(2);

/// The folder of this user's sockets, which nobody else but root can enter.
fn folder() -> io::Result<PathBuf> {
    let user = rustix::process::geteuid().as_raw();
    let path = match std::env::var_os("UXDP_RUNTIME_DIR") {
        Some(path) => path.into(),
        None if user == 0 => "/run/uxdp".into(),
        None => std::env::temp_dir().join(format!("uxdp-{user}")),
    };
    std::fs::DirBuilder::new().recursive(true).mode(0o700).create(&path)?;
    let metadata = path.symlink_metadata()?;
    if metadata.uid() != user || metadata.mode() & 0o077 != 0 {
        return Err(io::Error::other(format!("{} is not private to this user", path.display())));
    }
    Ok(path)
}

fn is_valid(name: &str) -> bool {
    (1..=48).contains(&name.len())
        && !name.starts_with('.')
        && name.bytes().all(|letter| letter.is_ascii_alphanumeric() || b"_-.".contains(&letter))
}

/// One map's events as lines of JSON.
pub struct EventLines {
    loaded: Loaded,
    events: Events,
    map: String,
    type_name: Option<String>,
    lost: u64,
}

impl EventLines {
    /// With `type_name`, events are decoded by that BTF type.
    pub fn new(loaded: &Loaded, map: &str, type_name: Option<&str>) -> Result<Self> {
        type_name.map(|name| loaded.decode(name, &[])).transpose()?;
        Ok(Self {
            loaded: loaded.clone(),
            events: loaded.map(map)?.events()?,
            map: json!(map).to_string(),
            type_name: type_name.map(Into::into),
            lost: 0,
        })
    }

    /// Writes the events that wait, then how many more were lost, if any. Returns how many waited.
    pub fn write(&mut self, out: &mut impl Write) -> io::Result<usize> {
        let mut count = 0;
        for event in self.events.by_ref().take(1 << 20) {
            match self.type_name.as_ref().and_then(|name| self.loaded.decode(name, &event.data).ok()) {
                Some(decoded) => {
                    writeln!(out, r#"{{"map":{},"cpu":{},"event":{decoded}}}"#, self.map, event.cpu)
                }
                None => writeln!(
                    out,
                    r#"{{"map":{},"cpu":{},"data":"{}"}}"#,
                    self.map,
                    event.cpu,
                    crate::state::hex(&event.data)
                ),
            }?;
            count += 1;
        }
        let known = std::mem::replace(&mut self.lost, self.events.lost());
        if self.lost > known {
            writeln!(out, r#"{{"map":{},"lost":{}}}"#, self.map, self.lost - known)?;
        }
        Ok(count)
    }
}

/// Answers for an instance until dropped.
pub struct Server {
    path: PathBuf,
    stop: Arc<AtomicBool>,
    thread: Option<std::thread::JoinHandle<()>>,
}

impl Server {
    /// Listens under `name`. The socket of an instance that died is taken over.
    pub fn start(loaded: &Loaded, name: &str) -> Result<Self> {
        if !is_valid(name) {
            return Err(Error::invalid(format!(
                "`{name}` cannot name an instance; use up to 48 letters, digits, `_`, `-` and `.`"
            )));
        }
        let failed = Error::system("open the instance's socket");
        let path = folder().map_err(&failed)?.join(name);
        if UnixStream::connect(&path).is_ok() {
            return Err(Error::invalid(format!(
                "an instance named `{name}` is running; choose another --name"
            )));
        }
        let _unless_absent = std::fs::remove_file(&path);
        let (listener, stop, loaded) =
            (UnixListener::bind(&path).map_err(&failed)?, Arc::new(AtomicBool::new(false)), loaded.clone());
        let stopped = stop.clone();
        let accept = move || {
            std::thread::scope(|scope| {
                for client in listener.incoming().take_while(|_| !stopped.load(SeqCst)).flatten() {
                    let (loaded, stopped) = (&loaded, &*stopped);
                    let _or_turned_away = std::thread::Builder::new()
                        .spawn_scoped(scope, move || answer(&client, loaded, stopped));
                }
            });
        };
        let thread =
            std::thread::Builder::new().name("uxdp-control".into()).spawn(accept).map_err(&failed)?;
        Ok(Self { path, stop, thread: Some(thread) })
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.stop.store(true, SeqCst);
        // A connection wakes the listener, which then lets its clients finish.
        if UnixStream::connect(&self.path).is_ok() {
            self.thread.take().map(std::thread::JoinHandle::join);
        }
        let _unless_gone = std::fs::remove_file(&self.path);
    }
}

fn answer(client: &UnixStream, loaded: &Loaded, stop: &AtomicBool) -> io::Result<()> {
    client.set_read_timeout(Some(PATIENCE))?;
    client.set_write_timeout(Some(PATIENCE))?;
    let (mut line, mut out) = (String::new(), BufWriter::new(client));
    BufReader::new(client.take(MAX_REQUEST)).read_line(&mut line)?;
    let request: Value = serde_json::from_str(&line)?;
    let opened = match request["events"].as_str().filter(|_| request["version"] == VERSION) {
        Some(map) => EventLines::new(loaded, map, request["type"].as_str()),
        None => {
            Err(Error::invalid("the instance runs another version of uxdp, which does not know this request"))
        }
    };
    let mut lines = match opened {
        Ok(lines) => writeln!(out, "{{}}").map(|()| lines)?,
        Err(error) => return writeln!(out, "{}", json!({ "error": error.to_string() })),
    };
    // Reading is how to notice that the client has gone, and doubles as the pause between polls.
    client.set_read_timeout(Some(Duration::from_millis(1)))?;
    loop {
        let (is_last, written) = (stop.load(SeqCst), lines.write(&mut out)?);
        out.flush()?;
        if is_last || (written == 0 && matches!({ client }.read(&mut [0]), Ok(0))) {
            return Ok(());
        }
    }
}

fn connect(folder: &Path, name: Option<&str>) -> Result<UnixStream> {
    let entries = std::fs::read_dir(folder).map_err(Error::system("list the instances"))?.flatten();
    let reach = |entry: std::fs::DirEntry| match UnixStream::connect(entry.path()) {
        // What a killed instance left behind.
        Err(error)
            if error.kind() == io::ErrorKind::ConnectionRefused && entry.file_type().ok()?.is_socket() =>
        {
            std::fs::remove_file(entry.path()).ok().and(None)
        }
        stream => Some((entry.file_name().into_string().ok()?, stream.ok()?)),
    };
    let mut running: Vec<_> = entries.filter_map(reach).collect();
    let names = name_list(running.iter().map(|(name, _)| name));
    running.retain(|(known, _)| name.is_none_or(|name| name == known));
    match (running.pop(), running.len(), name) {
        (Some((_, stream)), 0, _) => Ok(stream),
        (Some(_), ..) => {
            Err(Error::Invalid(format!("several instances are running; choose one with --name: {names}")))
        }
        (None, _, Some(name)) => {
            Err(Error::NotFound(format!("no instance `{}` is running; those that are: {names}", Plain(name))))
        }
        (None, _, None) => {
            Err(Error::NotFound("no instance is running for this user; `uxdp run` starts one".into()))
        }
    }
}

/// The lines of [`EventLines`] from the instance `name`, or from the only one, until it ends.
pub fn events(name: Option<&str>, map: &str, type_name: Option<&str>) -> Result<impl BufRead + use<>> {
    let failed = Error::system("reach the instance");
    let mut stream = BufReader::new(connect(&folder().map_err(&failed)?, name)?);
    let mut first = String::new();
    writeln!(stream.get_mut(), "{}", json!({"version": VERSION, "events": map, "type": type_name}))
        .and_then(|()| stream.read_line(&mut first))
        .map_err(&failed)?;
    match serde_json::from_str::<Value>(&first).map_err(|error| failed(error.into()))?["error"].as_str() {
        Some(error) => Err(Error::invalid(error)),
        None => Ok(stream),
    }
}
