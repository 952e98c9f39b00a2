//! An instance's side of the socket.

use std::io::{self, BufWriter, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, PoisonError, RwLock, RwLockReadGuard, Weak};
use std::time::Duration;

use serde_json::{Value, json};
use uxdp_core::Plain;

use super::wire::{self, Message};
use super::{EventLines, Request, Settings};
use crate::loaded::lock;
use crate::workers::Team;
use crate::{Error, Loaded, Object, Result, Workers};

/// How long a client that does not read may keep a thread waiting.
const PATIENCE: Duration = Duration::from_secs(10);
/// The largest map for which the workers pause after a writer's death, for under a millisecond.
/// A larger one does not miss the single entry that a death can cost.
const REPAIRED_ENTRIES: u32 = 16384;

/// An instance's name and socket. Clients wait until it [serves](Self::serve).
pub struct Listener {
    name: String,
    path: PathBuf,
    socket: UnixListener,
}

impl Listener {
    /// Takes a name, also from an instance that died.
    pub fn bind(name: &str) -> Result<Self> {
        let is_valid = (1..=48).contains(&name.len())
            && !name.starts_with('.')
            && name.bytes().all(|letter| letter.is_ascii_alphanumeric() || b"_-.".contains(&letter));
        if !is_valid {
            return Err(Error::invalid(format!(
                "`{name}` cannot name an instance; use up to 48 letters, digits, `_`, `-` and `.`"
            )));
        }
        let failed = Error::system("open the instance's socket");
        let folder = super::folder().map_err(&failed)?;
        // Keeps a client that tidies up from taking a socket that does not listen yet for a dead one.
        let _alone = std::fs::File::open(&folder)
            .and_then(|folder| folder.lock().map(|()| folder))
            .map_err(&failed)?;
        let path = folder.join(name);
        if super::client::dial(&path).is_ok() {
            return Err(Error::invalid(format!(
                "an instance named `{name}` is running; choose another --name"
            )));
        }
        let _unless_absent = std::fs::remove_file(&path);
        Ok(Self { name: name.into(), socket: UnixListener::bind(&path).map_err(&failed)?, path })
    }

    /// Answers for `workers`. `object` and `ports` tell people what they run.
    pub fn serve(self, workers: &Workers, object: String, ports: String) -> Result<Server> {
        let instance = Arc::new(Instance {
            listener: self,
            team: workers.team.clone(),
            object: object.into(),
            ports,
            is_ending: false.into(),
            clients: Mutex::default(),
            writers: RwLock::default(),
        });
        let (own, thread) = (instance.clone(), std::thread::Builder::new().name("uxdp-control".into()));
        Ok(Server {
            instance,
            thread: Some(thread.spawn(move || own.accept()).map_err(Error::system("start a thread"))?),
        })
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let _unless_gone = std::fs::remove_file(&self.path);
    }
}

/// Answers for an instance until dropped.
pub struct Server {
    instance: Arc<Instance>,
    thread: Option<std::thread::JoinHandle<()>>,
}

impl Drop for Server {
    fn drop(&mut self) {
        self.instance.is_ending.store(true, SeqCst);
        // This wakes the listener, which then lets its clients finish.
        let _cannot_fail = rustix::net::shutdown(&self.instance.listener.socket, rustix::net::Shutdown::Read);
        self.thread.take().map(std::thread::JoinHandle::join);
    }
}

struct Instance {
    listener: Listener,
    team: Arc<Team>,
    object: Mutex<String>,
    ports: String,
    is_ending: AtomicBool,
    clients: Mutex<Vec<Weak<UnixStream>>>,
    /// Read-locked by whoever may write maps, other than the workers.
    writers: RwLock<()>,
}

/// What a client has been given.
#[derive(Default)]
struct Session<'a> {
    loaded: Option<Loaded>,
    writing: Option<RwLockReadGuard<'a, ()>>,
}

fn reply(client: &UnixStream, outcome: Result<(Value, &[u8])>) -> io::Result<()> {
    match outcome {
        Ok((head, part)) => wire::send(client, &head, &[part], &[]),
        Err(error) => wire::send(client, &json!({ "error": error.to_string() }), &[], &[]),
    }
}

impl Instance {
    fn accept(&self) {
        let is_trusted = |client: &UnixStream| {
            let peer = rustix::net::sockopt::socket_peercred(client);
            peer.is_ok_and(|peer| peer.uid.is_root() || peer.uid == rustix::process::geteuid())
        };
        std::thread::scope(|scope| {
            for client in self.listener.socket.incoming().take_while(|_| !self.is_ending.load(SeqCst)) {
                // Out of descriptors, most likely.
                let Ok(client) =
                    client.map(Arc::new).inspect_err(|_| std::thread::sleep(Duration::from_millis(50)))
                else {
                    continue;
                };
                if is_trusted(&client) {
                    let mut clients = lock(&self.clients);
                    clients.retain(|known| known.strong_count() > 0);
                    clients.push(Arc::downgrade(&client));
                    let _or_turned_away = std::thread::Builder::new().spawn_scoped(scope, move || {
                        let _until_gone = self.converse(&client);
                        self.repair();
                    });
                }
            }
            lock(&self.clients)
                .iter()
                .filter_map(Weak::upgrade)
                .for_each(|client| _ = client.shutdown(Shutdown::Read));
        });
    }

    fn converse(&self, client: &UnixStream) -> io::Result<()> {
        client.set_write_timeout(Some(PATIENCE))?;
        let mut session = Session::default();
        loop {
            let Message { head: request, parts, .. } = match wire::receive(client) {
                Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                    return reply(
                        client,
                        Err(Error::invalid(
                            "the instance runs another version of uxdp, which does not know this request",
                        )),
                    );
                }
                other => other?,
            };
            let present = self.team.program().loaded;
            if matches!(request, Request::Object | Request::Map(_) | Request::Replace { .. }) {
                session
                    .writing
                    .get_or_insert_with(|| self.writers.read().unwrap_or_else(PoisonError::into_inner));
            }
            match request {
                Request::Status => reply(client, Ok((self.status(), &[]))),
                Request::Stop => {
                    self.team.stop();
                    // This copy closes when the process ends, which is what the client waits for.
                    std::mem::forget(client.try_clone()?);
                    return reply(client, Ok((json!({}), &[])));
                }
                Request::Replace { path, settings, whole_log } => {
                    let outcome = self.replace(path, &settings, &parts).map_err(|error| match error {
                        Error::Rejected(why) if whole_log => {
                            Error::Invalid(format!("{:#}\n{why}", Plain(why.log())))
                        }
                        other => other,
                    });
                    reply(client, outcome.map(|()| (self.status(), &[][..])))
                }
                Request::Object => {
                    reply(client, Ok((json!({}), &session.loaded.insert(present).0.object.bytes)))
                }
                Request::Share { map } => match session.loaded.as_ref().map(|loaded| loaded.map(&map)) {
                    Some(Ok(map)) => {
                        wire::send(client, &json!({}), &[], &[map.raw.fd(), uxdp_maps::Domain::local()?.fd()])
                    }
                    Some(Err(error)) => reply(client, Err(error)),
                    None => return Ok(()),
                },
                Request::Map(command) => {
                    let mut output = Vec::new();
                    let outcome = self.team.without_replacement(|loaded| {
                        command.run(loaded, parts.first().map_or(&[], Vec::as_slice), &mut output)
                    });
                    reply(client, outcome.map(|()| (json!({}), &output[..])))
                }
                Request::Events { map, type_name } => {
                    match EventLines::new(&present, &map, type_name.as_deref()) {
                        Ok(lines) => {
                            return reply(client, Ok((json!({}), &[])))
                                .and_then(|()| self.stream(client, lines));
                        }
                        Err(error) => reply(client, Err(error)),
                    }
                }
            }?;
        }
    }

    fn status(&self) -> Value {
        let mut status = json!({
            "name": self.listener.name,
            "pid": std::process::id(),
            "object": *lock(&self.object),
            "ports": self.ports,
        });
        if let (Value::Object(status), Value::Object(report)) =
            (&mut status, super::report::report(&self.team))
        {
            status.extend(report);
        }
        status
    }

    fn replace(&self, path: String, settings: &Settings, parts: &[Vec<u8>]) -> Result<()> {
        let (present, (bytes, states)) =
            (self.team.program(), parts.split_first().ok_or(Error::invalid("no object came"))?);
        let mut object = Object::from_bytes(bytes)?;
        settings.apply(object.set_engine(present.loaded.0.object.engine))?;
        let name = settings.choose(&mut object, Some(present.name()))?;
        self.team
            .replace(&object, &name, |loaded| states.iter().try_for_each(|state| loaded.load_state(state)))?;
        log::info!("now running `{}` from {}", Plain(name), Plain(&path));
        *lock(&self.object) = path;
        Ok(())
    }

    fn stream(&self, mut client: &UnixStream, mut lines: EventLines) -> io::Result<()> {
        // Reading is how to notice that the client has gone, and doubles as the pause between polls.
        client.set_read_timeout(Some(Duration::from_millis(1)))?;
        let mut out = BufWriter::new(client);
        loop {
            let (is_last, written) = (self.is_ending.load(SeqCst), lines.write(&mut out)?);
            out.flush()?;
            let has_left =
                written == 0 && matches!(client.read(&mut [0]), Ok(0)) && !self.is_ending.load(SeqCst);
            if is_last || has_left {
                return Ok(());
            }
        }
    }

    /// Gives small maps back what clients that died in the middle of a change had taken.
    fn repair(&self) {
        let Ok(_no_writers) = self.writers.try_write() else { return };
        for map in self.team.program().loaded.maps() {
            if map.raw.has_unfinished_writes() && map.max_entries() <= REPAIRED_ENTRIES {
                // SAFETY: the workers are paused, and no client has the maps.
                let repaired = self.team.paused(|_| unsafe { map.raw.repair() });
                let _only_logged = repaired
                    .inspect_err(|error| log::warn!("cannot repair map `{}`: {error}", Plain(map.name())));
            }
        }
    }
}
