//! A command's side of the socket.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::BorrowedFd;
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde::de::DeserializeOwned;
use serde_json::Value;
use uxdp_core::kernel::Peer;
use uxdp_core::{Error, MapSpec, ObjectFile, Plain, Result, name_list};
use uxdp_dataplane::PathCounts;
use uxdp_dataplane::capture::Wanted;
use uxdp_io::OnExit;
use uxdp_maps::{CreateError, layout};
use uxdp_vm::Image;

use crate::protocol::{dial, folder};
use crate::state::{Catalogue, MapCommand, TypedMap};
use crate::wire::{self, Message};
use crate::{FOLDER_VARIABLE, Legacy, Request, Settings, Status};

/// How long an instance may take over a question that needs no work.
const TIMEOUT: Duration = Duration::from_secs(10);
/// How long it may take to compile, to load a state, or to stop.
const LONG_TIMEOUT: Duration = Duration::from_secs(600);

/// A connection to a running instance.
pub struct Client {
    name: String,
    stream: UnixStream,
}

/// The other users' folders, for root.
fn foreign_folders() -> impl Iterator<Item = PathBuf> {
    let looks = rustix::process::geteuid().is_root() && std::env::var_os(FOLDER_VARIABLE).is_none();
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
        let own = folder().map_err(&failed)?;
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
        let folder = folder().map_err(Error::system("list the instances"))?;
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

    fn ask(&self, request: &Request, parts: &[&[u8]], timeout: Duration) -> Result<Message<Value>> {
        let sent = self
            .stream
            .set_write_timeout(Some(TIMEOUT))
            .and_then(|()| wire::send(&self.stream, request, parts, &[]));
        sent.map_err(self.failed())?;
        self.answer(timeout)
    }

    fn answer(&self, timeout: Duration) -> Result<Message<Value>> {
        let answer =
            self.stream.set_read_timeout(Some(timeout)).and_then(|()| wire::receive::<Value>(&self.stream));
        let answer = answer.map_err(self.failed())?;
        answer.head["error"]
            .as_str()
            .map(|error| Error::Invalid(format!("{:#}", Plain(error))))
            .map_or(Ok(answer), Err)
    }

    fn parse<T: DeserializeOwned>(&self, answer: Value) -> Result<T> {
        serde_json::from_value(answer).map_err(|error| self.failed()(error.into()))
    }

    /// Its name, process, program, counts and maps.
    pub fn status(&self) -> Result<Status> {
        self.parse(self.ask(&Request::Status, &[], TIMEOUT)?.head)
    }

    /// Stops it, and waits for its process to end. `leave` says what its interfaces do afterwards.
    /// It is an error if the instance ends with one.
    pub fn stop(self, leave: Option<OnExit>) -> Result<()> {
        let answer = self.ask(&leave.map_or(Request::Stop, Request::Leave), &[], TIMEOUT)?.head;
        let warnings = answer["warnings"].as_array().into_iter().flatten().filter_map(Value::as_str);
        warnings.for_each(|warning| log::warn!("{}", Plain(warning)));
        let (last_word, name) = (self.answer(LONG_TIMEOUT), Plain(self.name.clone()));
        match last_word {
            Err(Error::Invalid(why)) => {
                self.wait_for_end()?;
                Err(Error::Invalid(format!("instance `{name}` has stopped, but with an error: {why}")))
            }
            _ => self.wait_for_end(),
        }
    }

    /// Has it make way for a successor, and waits for its end. The state is that of these maps, unless the kernel has it.
    pub fn retire(self, maps: Vec<String>) -> Result<(Legacy, Vec<u8>)> {
        let Message { head, mut parts, .. } = self.ask(&Request::Retire(maps), &[], LONG_TIMEOUT)?;
        let legacy = self.parse(head)?;
        self.wait_for_end().map(|()| (legacy, parts.pop().unwrap_or_default()))
    }

    fn wait_for_end(self) -> Result<()> {
        let hung_up = self
            .stream
            .set_read_timeout(Some(LONG_TIMEOUT))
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
    ) -> Result<Status> {
        let request = Request::Replace { path: path.display().to_string(), settings, whole_log };
        self.parse(self.ask(&request, files, LONG_TIMEOUT)?.head)
    }

    /// Keeps an instance that serves control planes from ending, for as long as this is connected.
    /// Returns what it does on a crash, which the first release does not say.
    pub fn join(&self, options: Value) -> Result<Option<OnExit>> {
        self.parse(self.ask(&Request::Join(options), &[], TIMEOUT)?.head["on_exit"].take())
    }

    /// Has it serve the calls that come to a seccomp listener, which is the last of these descriptors.
    /// Returns its log, which ends after [`Self::leave`].
    pub fn supervise(&self, descriptors: &[BorrowedFd<'_>]) -> Result<impl Iterator<Item = Value> + use<'_>> {
        let sent = wire::send(&self.stream, &Request::Supervise, &[], descriptors);
        sent.and_then(|()| self.stream.set_read_timeout(None)).map_err(self.failed())?;
        Ok(std::iter::from_fn(|| wire::receive(&self.stream).ok().map(|message| message.head)))
    }

    /// Says that the command has ended, or that there has been enough of a count.
    pub fn leave(&self) {
        // The instance may have closed the connection already.
        _ = self.stream.shutdown(std::net::Shutdown::Write);
    }

    /// The lines of [`EventLines`](crate::state::EventLines), until the instance ends.
    pub fn events(self, map: &str, type_name: Option<&str>) -> Result<impl BufRead + use<>> {
        self.ask(&Request::Events { map: map.into(), type_name: type_name.map(Into::into) }, &[], TIMEOUT)?;
        self.stream.set_read_timeout(None).map_err(self.failed())?;
        Ok(BufReader::new(self.stream))
    }

    /// A pcapng file of its packets, which ends once this side of the stream is shut down for writing.
    pub fn dump(self, wanted: Wanted) -> Result<UnixStream> {
        self.ask(&Request::Dump(wanted), &[], TIMEOUT)?;
        self.stream.set_read_timeout(None).map_err(self.failed())?;
        Ok(self.stream)
    }

    /// Its process, unless that is in a container that this one cannot see.
    pub fn process(&self) -> Option<u32> {
        Peer::of(&self.stream).ok()?.process
    }

    /// The first image of its native code after this serial number.
    pub fn image_after(&self, after: u64) -> Result<Option<Image>> {
        let Message { mut head, parts, .. } = self.ask(&Request::Image { after }, &[], TIMEOUT)?;
        let image: Option<Image> = self.parse(head["image"].take())?;
        Ok(image.map(|image| Image { object: parts.concat(), ..image }))
    }

    /// Has it run instrumented programs until `wait` returns. That is given a test of whether the instance has ended.
    pub fn count_paths(self, wait: impl FnOnce(&dyn Fn() -> bool)) -> Result<PathCounts> {
        self.ask(&Request::Paths, &[], LONG_TIMEOUT)?;
        wait(&|| poll(&mut [PollFd::new(&self.stream, PollFlags::IN)], Some(&Timespec::default())) == Ok(1));
        self.leave();
        self.parse(self.answer(LONG_TIMEOUT)?.head)
    }

    /// Runs a command in this process, on the instance's own memory. The instance runs it instead if a
    /// map holds its addresses, if it is another user's, whose memory this one cannot trust, or if it is
    /// in another PID namespace, where the maps' locks would name the wrong processes.
    pub fn run(&self, command: MapCommand, state: &[u8], out: &mut dyn Write) -> Result<()> {
        let peer = Peer::of(&self.stream).map_err(self.failed())?;
        if peer.is_own_user()
            && peer.shares_process_ids()
            && let Some(maps) = self.share(&command, state)?
        {
            return command.run(&maps, state, out);
        }
        let answer = self.ask(&Request::Map(command), &[state], LONG_TIMEOUT)?;
        answer
            .parts
            .iter()
            .try_for_each(|part| out.write_all(part))
            .map_err(Error::system("write the output"))
    }

    /// The maps that a command needs, unless one of them holds maps, programs or destinations, or they are no object's or have another layout.
    fn share(&self, command: &MapCommand, state: &[u8]) -> Result<Option<SharedMaps>> {
        let bytes = self.ask(&Request::Object, &[&layout::VERSION.to_le_bytes()], TIMEOUT)?.parts.concat();
        if bytes.is_empty() {
            return Ok(None);
        }
        let (file, names) = (ObjectFile::parse(&bytes)?, command.maps(state));
        let is_needed = |spec: &MapSpec| names.as_ref().is_none_or(|names| names.contains(&spec.name));
        let has_other_names = names.iter().flatten().any(|name| file.map_index(name).is_err());
        if has_other_names || file.maps.iter().any(|spec| is_needed(spec) && spec.def().kind.is_fd_map()) {
            return Ok(None);
        }
        let open = |spec: &MapSpec| {
            let answer = match is_needed(spec)
                .then(|| self.ask(&Request::Share { map: spec.name.clone() }, &[], TIMEOUT))
            {
                None => return Ok(Some(Err("it was not asked for".to_owned()))),
                Some(Err(Error::Invalid(why))) => return Ok(Some(Err(why))),
                Some(answer) => answer?,
            };
            let [map, collector] = answer
                .descriptors
                .try_into()
                .map_err(|_| Error::invalid("this process is out of descriptors"))?;
            // SAFETY: the memory is that of a uxdp of this same user.
            match unsafe { uxdp_maps::Map::open(map, collector) } {
                Ok(map) => Ok(Some(Ok(TypedMap::new(spec.clone(), file.btf.clone(), Arc::new(map))))),
                // An instance of an earlier release shares its maps without asking for their layout.
                Err(CreateError::Version(_)) => Ok(None),
                Err(why) => Err(Error::invalid(format!("map `{}`: {why}", spec.name))),
            }
        };
        let maps = file.maps.iter().map(open).collect::<Result<Option<_>>>()?;
        Ok(maps.map(|maps| SharedMaps { file, maps }))
    }
}

/// An instance's maps in this process.
struct SharedMaps {
    file: ObjectFile,
    /// One for each of the object's, or why there is none.
    maps: Vec<Result<TypedMap, String>>,
}

impl Catalogue for SharedMaps {
    fn find(&self, name: &str) -> Result<TypedMap> {
        self.maps[self.file.map_index(name)?].clone().map_err(Error::Invalid)
    }

    fn all(&self) -> Vec<TypedMap> {
        self.maps.iter().flatten().cloned().collect()
    }
}
