//! A command's side of the socket.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use serde_json::Value;
use uxdp_core::kernel::Peer;
use uxdp_core::{Plain, name_list};

use super::wire::{self, Message};
use super::{MapCommand, Request, Settings, Wanted};
use crate::inspect::{Image, Trails};
use crate::{Error, Loaded, Object, Result};

/// How long an instance may take over a question that needs no work.
const PATIENCE: Duration = Duration::from_secs(10);
/// How long it may take to compile, to load a state, or to stop.
const LONG_PATIENCE: Duration = Duration::from_secs(600);

/// Connects without waiting, for a stopped process's backlog may be full.
pub(super) fn dial(path: &Path) -> io::Result<UnixStream> {
    let socket = rustix::net::socket_with(
        AddressFamily::UNIX,
        SocketType::STREAM,
        SocketFlags::CLOEXEC | SocketFlags::NONBLOCK,
        None,
    )?;
    rustix::net::connect(&socket, &SocketAddrUnix::new(path)?)?;
    let stream = UnixStream::from(socket);
    stream.set_nonblocking(false).map(|()| stream)
}

/// A connection to a running instance.
pub struct Client {
    name: String,
    stream: UnixStream,
}

/// The other users' folders, for root.
fn foreign_folders() -> impl Iterator<Item = PathBuf> {
    let looks = rustix::process::geteuid().is_root() && std::env::var_os(super::FOLDER_VARIABLE).is_none();
    let entries = looks.then(|| std::fs::read_dir("/tmp")).into_iter().flatten().flatten().flatten();
    let is_folder = |entry: &std::fs::DirEntry| {
        let user =
            entry.file_name().to_str().and_then(|name| name.strip_prefix("uxdp-")?.parse::<u32>().ok());
        user.is_some() && entry.file_type().is_ok_and(|kind| kind.is_dir())
    };
    entries.filter(is_folder).map(|entry| entry.path())
}

impl Client {
    /// Every instance. The sockets that this user's dead ones left are removed.
    pub fn all() -> Result<Vec<Self>> {
        let failed = Error::system("list the instances");
        let own = super::folder().map_err(&failed)?;
        let _no_new_sockets = std::fs::File::open(&own)
            .and_then(|folder| folder.lock_shared().map(|()| folder))
            .map_err(&failed)?;
        let entries = [own.clone()]
            .into_iter()
            .chain(foreign_folders())
            .flat_map(std::fs::read_dir)
            .flatten()
            .flatten();
        let reach = |entry: std::fs::DirEntry| match dial(&entry.path()) {
            Err(error)
                if error.kind() == io::ErrorKind::ConnectionRefused && entry.path().starts_with(&own) =>
            {
                std::fs::remove_file(entry.path()).ok().and(None)
            }
            stream => Some(Self { name: entry.file_name().into_string().ok()?, stream: stream.ok()? }),
        };
        let mut found: Vec<_> = entries
            .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_socket()))
            .filter_map(reach)
            .collect();
        found.sort_by(|one, other| one.name.cmp(&other.name));
        Ok(found)
    }

    /// The instance `name`, or the only one. If several users have that name, this user's comes first.
    pub fn connect(name: Option<&str>) -> Result<Self> {
        let running = Self::all()?;
        let (names, count) = (name_list(running.iter().map(Self::name)), running.len());
        match (running.into_iter().find(|client| name.is_none_or(|name| name == client.name)), name) {
            (Some(_), None) if count > 1 => {
                Err(Error::Invalid(format!("several instances are running; choose one with --name: {names}")))
            }
            (Some(client), _) => Ok(client),
            (None, Some(name)) => Err(Error::NotFound(format!(
                "no instance `{}` is running; those that are: {names}",
                Plain(name)
            ))),
            (None, None) => {
                Err(Error::NotFound("no instance is running for this user; `uxdp run` starts one".into()))
            }
        }
    }

    /// This user's instance `name`, if it is running.
    pub fn own(name: &str) -> Result<Option<Self>> {
        let folder = super::folder().map_err(Error::system("list the instances"))?;
        Ok(dial(&folder.join(name)).ok().map(|stream| Self { name: name.into(), stream }))
    }

    #[allow(missing_docs)]
    pub fn name(&self) -> &str {
        &self.name
    }

    fn failed(&self) -> impl Fn(io::Error) -> Error {
        use io::ErrorKind::*;
        |error| {
            let error = match error.kind() {
                WouldBlock | TimedOut => io::Error::other("it does not answer; is its process stopped?"),
                UnexpectedEof | ConnectionReset | BrokenPipe => io::Error::other("it has ended"),
                _ => error,
            };
            Error::system(format_args!("reach instance `{}`", Plain(&self.name)))(error)
        }
    }

    fn ask(&self, request: &Request, parts: &[&[u8]], patience: Duration) -> Result<Message<Value>> {
        let sent = self
            .stream
            .set_write_timeout(Some(PATIENCE))
            .and_then(|()| wire::send(&self.stream, request, parts, &[]));
        sent.map_err(self.failed())?;
        self.answer(patience)
    }

    fn answer(&self, patience: Duration) -> Result<Message<Value>> {
        let answer =
            self.stream.set_read_timeout(Some(patience)).and_then(|()| wire::receive::<Value>(&self.stream));
        let answer = answer.map_err(self.failed())?;
        answer.head["error"]
            .as_str()
            .map(|error| Error::Invalid(format!("{:#}", Plain(error))))
            .map_or(Ok(answer), Err)
    }

    /// Its name, process, program, counts and maps.
    pub fn status(&self) -> Result<Value> {
        Ok(self.ask(&Request::Status, &[], PATIENCE)?.head)
    }

    /// Stops it, and waits for its process to end.
    pub fn stop(self) -> Result<()> {
        let answer = self.ask(&Request::Stop, &[], PATIENCE)?.head;
        let warnings = answer["warnings"].as_array().into_iter().flatten().filter_map(Value::as_str);
        warnings.for_each(|warning| log::warn!("{}", Plain(warning)));
        let hung_up = self
            .stream
            .set_read_timeout(Some(LONG_PATIENCE))
            .and_then(|()| (&self.stream).read_to_end(&mut Vec::new()));
        hung_up.map(drop).map_err(self.failed())
    }

    /// Has it run another object, and returns its new status. `files` are the object, then any states.
    pub fn replace(
        &self,
        path: &Path,
        settings: Settings,
        files: &[&[u8]],
        whole_log: bool,
    ) -> Result<Value> {
        let request = Request::Replace { path: path.display().to_string(), settings, whole_log };
        Ok(self.ask(&request, files, LONG_PATIENCE)?.head)
    }

    /// Keeps an instance that serves control planes from ending, for as long as this is connected.
    pub fn join(&self, options: Value) -> Result<()> {
        self.ask(&Request::Join(options), &[], PATIENCE).map(drop)
    }

    /// Has it serve the calls that come to a seccomp listener. Returns its log, which ends after [`Self::leave`].
    pub fn supervise(&self, listener: OwnedFd) -> Result<impl Iterator<Item = Value>> {
        let sent = wire::send(&self.stream, &Request::Supervise, &[], &[listener.as_fd()]);
        sent.and_then(|()| self.stream.set_read_timeout(None)).map_err(self.failed())?;
        Ok(std::iter::from_fn(|| wire::receive(&self.stream).ok().map(|message| message.head)))
    }

    /// Says that the command has ended, or that there has been enough of a count.
    pub fn leave(&self) {
        let _unless_gone = self.stream.shutdown(std::net::Shutdown::Write);
    }

    /// The lines of [`EventLines`](super::EventLines), until the instance ends.
    pub fn events(self, map: &str, type_name: Option<&str>) -> Result<impl BufRead + use<>> {
        self.ask(&Request::Events { map: map.into(), type_name: type_name.map(Into::into) }, &[], PATIENCE)?;
        self.stream.set_read_timeout(None).map_err(self.failed())?;
        Ok(BufReader::new(self.stream))
    }

    /// A pcapng file of its packets, which ends once this side of the stream is shut down for writing.
    pub fn dump(self, wanted: Wanted) -> Result<UnixStream> {
        self.ask(&Request::Dump(wanted), &[], PATIENCE)?;
        self.stream.set_read_timeout(None).map_err(self.failed())?;
        Ok(self.stream)
    }

    /// Its process, unless that is in a container that this one cannot see.
    pub fn process(&self) -> Option<u32> {
        Peer::of(&self.stream).ok()?.process
    }

    /// The first image of its native code after this serial number.
    pub fn image_after(&self, after: u64) -> Result<Option<Image>> {
        let Message { mut head, parts, .. } = self.ask(&Request::Image { after }, &[], PATIENCE)?;
        let image: Option<Image> =
            serde_json::from_value(head["image"].take()).map_err(|error| self.failed()(error.into()))?;
        Ok(image.map(|image| Image { object: parts.concat(), ..image }))
    }

    /// Has it run instrumented programs until `wait` returns. That is given a test of whether the instance has ended.
    pub fn count_paths(self, wait: impl FnOnce(&dyn Fn() -> bool)) -> Result<Trails> {
        self.ask(&Request::Paths, &[], LONG_PATIENCE)?;
        wait(&|| poll(&mut [PollFd::new(&self.stream, PollFlags::IN)], Some(&Timespec::default())) == Ok(1));
        self.leave();
        serde_json::from_value(self.answer(LONG_PATIENCE)?.head).map_err(|error| self.failed()(error.into()))
    }

    /// Runs a command in this process, on the instance's own memory. The instance runs it instead
    /// if a map holds its addresses, or if it is another user's, whose memory this one cannot trust.
    pub fn run(&self, command: MapCommand, state: &[u8], out: &mut dyn Write) -> Result<()> {
        if Peer::of(&self.stream).map_err(self.failed())?.is_own_user()
            && let Some(loaded) = self.share(&command, state)?
        {
            return command.run(&loaded, state, out);
        }
        let answer = self.ask(&Request::Map(command), &[state], LONG_PATIENCE)?;
        answer
            .parts
            .iter()
            .try_for_each(|part| out.write_all(part))
            .map_err(Error::system("write the output"))
    }

    /// The maps that a command needs, unless one of them has slots or they are no object's.
    fn share(&self, command: &MapCommand, state: &[u8]) -> Result<Option<Loaded>> {
        let file = self.ask(&Request::Object, &[], PATIENCE)?.parts.concat();
        if file.is_empty() {
            return Ok(None);
        }
        let object = Object::from_bytes(&file)?;
        let names = command.maps(state);
        let is_needed =
            |spec: &uxdp_core::MapSpec| names.as_ref().is_none_or(|names| names.contains(&spec.name));
        if object.file.maps.iter().any(|spec| is_needed(spec) && spec.def().kind.has_slots()) {
            return Ok(None);
        }
        let open = |spec: &uxdp_core::MapSpec| {
            let answer = match is_needed(spec)
                .then(|| self.ask(&Request::Share { map: spec.name.clone() }, &[], PATIENCE))
            {
                None => return Ok(Err("it was not asked for".to_owned())),
                Some(Err(Error::Invalid(why))) => return Ok(Err(why)),
                Some(answer) => answer?,
            };
            let [map, domain] = answer
                .descriptors
                .try_into()
                .map_err(|_| Error::invalid("this process is out of descriptors"))?;
            // SAFETY: the memory is that of a uxdp of this same user.
            Ok(Ok(unsafe { uxdp_maps::Map::open(map, domain) }
                .map_err(|why| Error::invalid(format!("map `{}`: {why}", spec.name)))?))
        };
        let maps = object.file.maps.iter().map(open).collect::<Result<_>>()?;
        Ok(Some(Loaded::assemble(object, maps, Arc::default(), None, Vec::new())))
    }
}
