//! An instance's side of the socket.

use std::io;
use std::net::Shutdown;
use std::os::fd::BorrowedFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use serde::Serialize;
use serde_json::json;
use uxdp_core::kernel::Peer;
use uxdp_core::{Error, Result};
use uxdp_dataplane::{DataPlane, Telemetry, count_paths};
use uxdp_vm::{Executable, image_after};

use crate::protocol::{dial, folder};
use crate::state::{Catalogue, EventLines};
use crate::wire::{self, Message};
use crate::{Request, Status, dump};

/// How long a client that does not read may keep a thread waiting.
const TIMEOUT: Duration = Duration::from_secs(10);

/// The clients that wait for this process to end.
static LINGERING: Mutex<Vec<UnixStream>> = Mutex::new(Vec::new());

/// Tells those who have stopped this process that it is ending with an error.
pub fn report_failure(why: &str) {
    for client in uxdp_maps::lock(&LINGERING).iter() {
        // A client may have given up.
        _ = wire::send(client, &json!({ "error": why }), &[], &[]);
    }
}

/// Workers and their maps, as clients see them.
pub trait Instance: Send + Sync + 'static {
    /// Its counts, programs and maps.
    fn status(&self) -> Status;
    /// Where its workers count and capture.
    fn telemetry(&self) -> &Telemetry;
    /// Its workers.
    fn dataplanes(&self) -> Vec<Arc<DataPlane>>;
    /// All the programs that they may reach, also by tail calls and redirects.
    fn executables(&self) -> Vec<Arc<Executable>>;
    /// Its maps.
    fn maps(&self) -> Box<dyn Catalogue + '_>;
    /// Serves one client, on a thread of its own. It leaves to [`Conversation::answer`] what all instances do alike.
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
        let folder = folder().map_err(&failed)?;
        // Keeps a client that tidies up from taking a socket that does not listen yet for a dead one.
        let _alone = std::fs::File::open(&folder)
            .and_then(|folder| folder.lock().map(|()| folder))
            .map_err(&failed)?;
        let path = folder.join(name);
        if dial(&path).is_ok() {
            return Err(Error::invalid(format!(
                "an instance named `{name}` is running; choose another --name"
            )));
        }
        // An instance that has died may have left its socket.
        _ = std::fs::remove_file(&path);
        Ok(Self { name: name.into(), socket: UnixListener::bind(&path).map_err(&failed)?, path })
    }

    /// Where its socket is.
    pub fn path(&self) -> &std::path::Path {
        &self.path
    }

    /// Hands each client to `instance`.
    pub fn serve(self, instance: Arc<dyn Instance>) -> Result<Server> {
        let acceptor = Arc::new(Acceptor { listener: self, is_ending: false.into() });
        let (own, thread) = (acceptor.clone(), std::thread::Builder::new().name("uxdp-control".into()));
        let thread = thread.spawn(move || own.accept(&*instance)).map_err(Error::system("start a thread"))?;
        Ok(Server { acceptor, thread: Some(thread) })
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        _ = std::fs::remove_file(&self.path);
    }
}

/// Answers for an instance until dropped.
pub struct Server {
    acceptor: Arc<Acceptor>,
    thread: Option<std::thread::JoinHandle<()>>,
}

impl Drop for Server {
    fn drop(&mut self) {
        self.acceptor.is_ending.store(true, SeqCst);
        // This wakes the listener, which then lets its clients finish.
        _ = rustix::net::shutdown(&self.acceptor.listener.socket, rustix::net::Shutdown::Read);
        self.thread.take().map(std::thread::JoinHandle::join);
    }
}

struct Acceptor {
    listener: Listener,
    is_ending: AtomicBool,
}

impl Acceptor {
    fn accept(&self, instance: &dyn Instance) {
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
                if is_trusted(&client) && client.set_write_timeout(Some(TIMEOUT)).is_ok() {
                    clients.retain(|known| known.strong_count() > 0);
                    clients.push(Arc::downgrade(&client));
                    // Without a thread the client is turned away.
                    _ = std::thread::Builder::new().spawn_scoped(scope, move || {
                        instance.converse(&Conversation { stream: &client, acceptor: self, instance })
                    });
                }
            }
            clients.iter().filter_map(Weak::upgrade).for_each(|client| _ = client.shutdown(Shutdown::Read));
        });
    }
}

/// The connection to one client.
pub struct Conversation<'a> {
    stream: &'a UnixStream,
    acceptor: &'a Acceptor,
    instance: &'a dyn Instance,
}

impl Conversation<'_> {
    /// The next request. An error ends the conversation.
    pub fn request(&self) -> io::Result<Message<Request>> {
        wire::receive(self.stream).inspect_err(|error| {
            if error.kind() == io::ErrorKind::InvalidData {
                let why = "the instance runs another version of uxdp, which does not know this request";
                _ = self.refuse(why);
            }
        })
    }

    /// Sends an answer and its bytes.
    pub fn reply(&self, head: impl Serialize, part: &[u8]) -> io::Result<()> {
        wire::send(self.stream, &head, &[part], &[])
    }

    /// Says why a request was not met.
    pub fn refuse(&self, why: impl ToString) -> io::Result<()> {
        wire::send(self.stream, &json!({ "error": why.to_string() }), &[], &[])
    }

    /// Says that a request which has no answer was met.
    pub fn agree(&self) -> io::Result<()> {
        self.reply(json!({}), &[])
    }

    /// Sends descriptors.
    pub fn share(&self, descriptors: &[BorrowedFd<'_>]) -> io::Result<()> {
        wire::send(self.stream, &json!({}), &[], descriptors)
    }

    /// Whether the client may work on the maps' memory, whose locks name their holders by process id.
    pub fn can_share_maps(&self) -> bool {
        Peer::of(self.stream).is_ok_and(|peer| peer.shares_process_ids())
    }

    /// Answers a request in the way that is the same for every instance.
    pub fn answer(&self, request: Request, parts: &[Vec<u8>]) -> io::Result<()> {
        let (instance, is_ending) = (self.instance, || self.is_ending());
        let outcome = match request {
            Request::Status => {
                let (name, pid) = (Some(self.acceptor.listener.name.clone()), Some(std::process::id()));
                Ok(self.reply(Status { name, pid, ..instance.status() }, &[]))
            }
            Request::Map(command) => {
                let (state, mut output) = (parts.first().map_or(&[][..], Vec::as_slice), Vec::new());
                let outcome = command.run(&*instance.maps(), state, &mut output);
                outcome.map(|()| self.reply(json!({}), &output))
            }
            Request::Events { map, type_name } => {
                let lines = EventLines::new(&*instance.maps(), &map, type_name.as_deref());
                lines.map(|lines| self.agree().and_then(|()| dump::events(self.stream, lines, is_ending)))
            }
            Request::Dump(wanted) => {
                let capture = &instance.telemetry().capture;
                Ok(dump::packets(self.stream, capture, wanted, || self.agree(), is_ending))
            }
            Request::Image { after } => {
                let image = image_after(after);
                Ok(self.reply(
                    json!({ "image": image.as_deref() }),
                    image.as_ref().map_or(&[], |image| &image.object),
                ))
            }
            Request::Paths => {
                // The count ends when the client stops writing, or the instance ends.
                let wait =
                    || self.agree().map(|()| _ = self.request()).map_err(Error::system("reach the client"));
                count_paths(|| instance.dataplanes(), instance.executables(), wait)
                    .map(|counts| self.reply(counts, &[]))
            }
            // Given no object, a client sends its map commands here.
            Request::Object | Request::Share { .. } => Ok(self.agree()),
            _ => Err(Error::invalid("this kind of instance cannot do that")),
        };
        outcome.unwrap_or_else(|error| self.refuse(error))
    }

    /// Keeps the connection open until the process ends, which is what the client then waits for.
    pub fn linger(&self) -> io::Result<()> {
        self.stream.try_clone().map(|stream| uxdp_maps::lock(&LINGERING).push(stream))
    }

    /// Whether the instance is ending, so that no answer should wait any longer.
    pub fn is_ending(&self) -> bool {
        self.acceptor.is_ending.load(SeqCst)
    }
}
