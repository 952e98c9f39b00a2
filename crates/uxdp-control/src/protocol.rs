//! What clients ask, and where they find the instances: each has a socket in its user's private folder.

use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use serde::{Deserialize, Serialize};
use uxdp_dataplane::capture::Wanted;
use uxdp_io::OnExit;

use crate::state::MapCommand;

/// What a command line says about an object, besides which one it is.
#[derive(Clone, Default, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Settings {
    pub program: Option<String>,
    pub globals: Vec<(String, String)>,
    pub max_entries: Vec<(String, u32)>,
    pub reset: Vec<String>,
    /// Whether to use the checked engine, if that was said.
    pub checked: Option<bool>,
    /// Whether to compile from IR, and if so whether nothing else will do.
    pub insists_on_ir: Option<bool>,
    /// Whether the file may be a compiled one.
    pub trust: bool,
    #[serde(default)]
    pub hot_path: Option<uxdp_vm::HotPath>,
    /// Where the file is from, which gives the object its label.
    #[serde(default)]
    pub path: Option<String>,
}

/// What a client asks.
#[derive(Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Request {
    Status,
    Stop,
    /// A stop that says what the interfaces do afterwards.
    Leave(OnExit),
    /// A stop that makes way for a successor. The answer is a [`Legacy`], with the state of these maps.
    Retire(Vec<String>),
    /// Comes with the object, then each state.
    Replace {
        path: String,
        settings: Settings,
        whole_log: bool,
    },
    /// Asks for the object's file, if the instance has one and its maps have the layout whose version comes
    /// with the request. Without one it is version 1. The client counts as a writer from then on.
    Object,
    /// Asks for the descriptors of a map of that object.
    Share {
        map: String,
    },
    /// Comes with the state, for a load.
    Map(MapCommand),
    Events {
        map: String,
        type_name: Option<String>,
    },
    /// A pcapng file follows the answer.
    Dump(Wanted),
    /// Asks for the first image of native code after a serial number. Its object file comes with it.
    Image {
        after: u64,
    },
    /// The first answer says that the count has begun. The counts follow once the client stops writing.
    Paths,
    /// Asks an instance that serves control planes to stay, with the options of `uxdp exec`.
    Join(serde_json::Value),
    /// Comes with a command's seccomp listener. Lines of log follow, until the client hangs up.
    Supervise,
}

/// How an instance was asked to end.
#[derive(Clone, Copy, PartialEq)]
pub enum Ending {
    /// With nothing said of its interfaces.
    Usual,
    /// With this for what they do afterwards.
    Leave(OnExit),
    /// For a successor, which must find nothing opened meanwhile.
    Upgrade,
}

/// What an instance hands to its successor.
#[derive(Serialize, Deserialize)]
pub struct Legacy {
    /// Its last counts.
    pub status: crate::Status,
    /// The values of its global variables, unless the kernel has them.
    pub variables: std::collections::BTreeMap<String, Vec<u8>>,
}

/// Names another folder for the sockets.
pub const FOLDER_VARIABLE: &str = "UXDP_RUNTIME_DIR";

/// The folder of this user's sockets, which nobody else but root can enter.
pub(crate) fn folder() -> io::Result<PathBuf> {
    let user = rustix::process::geteuid().as_raw();
    let path = match std::env::var_os(FOLDER_VARIABLE) {
        Some(path) => PathBuf::from(path),
        None if user == 0 => "/run/uxdp".into(),
        None => format!("/tmp/uxdp-{user}").into(),
    };
    let unusable = |why: String| {
        io::Error::other(format!(
            "the runtime folder {} {why}, or set {FOLDER_VARIABLE} to a new folder",
            path.display()
        ))
    };
    let made = std::fs::DirBuilder::new().recursive(true).mode(0o700).create(&path);
    let metadata = made.and_then(|()| path.symlink_metadata());
    let metadata =
        metadata.map_err(|error| unusable(format!("cannot be made: {error}; make it with mode 700")))?;
    let (owner, mode) = (metadata.uid(), metadata.mode() & 0o7777);
    let why = match mode {
        _ if metadata.is_symlink() => "is a symbolic link, which is not private; remove it".into(),
        _ if owner != user => {
            format!("is not private: it belongs to user {owner}, not to {user}; run as that user")
        }
        _ if mode & 0o077 != 0 => {
            format!("is not private: its mode is {mode:o}; run `chmod 700` on it if only uxdp uses it")
        }
        _ => return Ok(path),
    };
    Err(unusable(why))
}

/// Connects without waiting, for a stopped process's backlog may be full.
pub(crate) fn dial(path: &Path) -> io::Result<UnixStream> {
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
