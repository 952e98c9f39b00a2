//! An instance's side of the socket.

use std::io;
use std::net::Shutdown;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::time::Duration;

use serde_json::{Value, json};
use uxdp_core::kernel::Peer;

use super::Request;
use super::wire::{self, Message};
use crate::{Error, Result};

/// How long a client that does not read may keep a thread waiting.
const PATIENCE: Duration = Duration::from_secs(10);

/// What answers an instance's clients.
pub trait Service: Send + Sync + 'static {
    /// Serves one client, on a thread of its own.
    fn converse(&self, client: &Conversation<'_>) -> io::Result<()>;
}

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

    /// Hands each client to `service`.
    pub fn serve(self, service: Arc<dyn Service>) -> Result<Server> {
        let door = Arc::new(Door { listener: self, is_ending: false.into() });
        let (own, thread) = (door.clone(), std::thread::Builder::new().name("uxdp-control".into()));
        let thread = thread.spawn(move || own.accept(&*service)).map_err(Error::system("start a thread"))?;
        Ok(Server { door, thread: Some(thread) })
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let _unless_gone = std::fs::remove_file(&self.path);
    }
}

/// Answers for an instance until dropped.
pub struct Server {
    door: Arc<Door>,
    thread: Option<std::thread::JoinHandle<()>>,
}

impl Drop for Server {
    fn drop(&mut self) {
        self.door.is_ending.store(true, SeqCst);
        // This wakes the listener, which then lets its clients finish.
        let _cannot_fail = rustix::net::shutdown(&self.door.listener.socket, rustix::net::Shutdown::Read);
        self.thread.take().map(std::thread::JoinHandle::join);
    }
}

struct Door {
    listener: Listener,
    is_ending: AtomicBool,
}

impl Door {
    fn accept(&self, service: &dyn Service) {
        let is_trusted =
            |client: &UnixStream| Peer::of(client).is_ok_and(|peer| peer.user == 0 || peer.is_own_user());
        let mut clients = Vec::<Weak<UnixStream>>::new();
        std::thread::scope(|scope| {
            for client in self.listener.socket.incoming().take_while(|_| !self.is_ending.load(SeqCst)) {
                // Out of descriptors, most likely.
                let Ok(client) =
                    client.map(Arc::new).inspect_err(|_| std::thread::sleep(Duration::from_millis(50)))
                else {
                    continue;
                };
                if is_trusted(&client) && client.set_write_timeout(Some(PATIENCE)).is_ok() {
                    clients.retain(|known| known.strong_count() > 0);
                    clients.push(Arc::downgrade(&client));
                    let _or_turned_away = std::thread::Builder::new().spawn_scoped(scope, move || {
                        service.converse(&Conversation { stream: &client, door: self })
                    });
                }
            }
            clients.iter().filter_map(Weak::upgrade).for_each(|client| _ = client.shutdown(Shutdown::Read));
        });
    }
}

/// The connection to one client.
pub struct Conversation<'a> {
    pub(super) stream: &'a UnixStream,
    door: &'a Door,
}

impl Conversation<'_> {
    /// The next request. An error ends the conversation.
    pub fn request(&self) -> io::Result<Message<Request>> {
        wire::receive(self.stream).inspect_err(|error| {
            if error.kind() == io::ErrorKind::InvalidData {
                let why = "the instance runs another version of uxdp, which does not know this request";
                let _unless_gone = self.reply(Err(Error::invalid(why)));
            }
        })
    }

    /// Sends an answer and its bytes, or an error.
    pub fn reply(&self, outcome: Result<(Value, &[u8])>) -> io::Result<()> {
        match outcome {
            Ok((head, part)) => wire::send(self.stream, &head, &[part], &[]),
            Err(error) => wire::send(self.stream, &json!({ "error": error.to_string() }), &[], &[]),
        }
    }

    /// Says that a request which has no answer was met.
    pub fn agree(&self) -> io::Result<()> {
        self.reply(Ok((json!({}), &[])))
    }

    /// Sends the instance's status: its name and process, then `report`'s keys.
    pub fn reply_status(&self, report: Value) -> io::Result<()> {
        let mut status = json!({ "name": self.door.listener.name, "pid": std::process::id() });
        report.as_object().into_iter().flatten().for_each(|(key, value)| status[key] = value.clone());
        self.reply(Ok((status, &[])))
    }

    /// Keeps the connection open until the process ends, which is what the client then waits for.
    pub fn linger(&self) -> io::Result<()> {
        self.stream.try_clone().map(std::mem::forget)
    }

    pub(super) fn is_ending(&self) -> bool {
        self.door.is_ending.load(SeqCst)
    }
}
