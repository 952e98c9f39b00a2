//! Lets the `uxdp` command reach a running instance, through a socket in a private folder.

mod client;
mod dump;
mod events;
mod inspection;
mod maps;
mod report;
mod running;
mod server;
mod settings;
mod wire;

pub use client::Client;
pub use events::EventLines;
pub use maps::MapCommand;
pub use report::{QUANTILES, Reporter, jitter_report, map_report, workers_report};
pub use running::Running;
pub use server::{Conversation, Listener, Server, Service};
pub use settings::Settings;
pub use wire::Message;

pub use crate::wiretap::{Block, Filter, Point, Wanted, read_block};

use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// What a client asks.
#[derive(Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Request {
    Status,
    Stop,
    /// Comes with the object, then each state.
    Replace {
        path: String,
        settings: Settings,
        whole_log: bool,
    },
    /// Asks for the object's file, if the instance has one. The client counts as a writer from then on.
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

/// Names another folder for the sockets.
pub const FOLDER_VARIABLE: &str = "UXDP_RUNTIME_DIR";

/// The folder of this user's sockets, which nobody else but root can enter.
fn folder() -> io::Result<PathBuf> {
    let user = rustix::process::geteuid().as_raw();
    let path = match std::env::var_os(FOLDER_VARIABLE) {
        Some(path) => PathBuf::from(path),
        None if user == 0 => "/run/uxdp".into(),
        None => format!("/tmp/uxdp-{user}").into(),
    };
    std::fs::DirBuilder::new().recursive(true).mode(0o700).create(&path)?;
    let metadata = path.symlink_metadata()?;
    if metadata.uid() != user || metadata.mode() & 0o077 != 0 {
        return Err(io::Error::other(format!("{} is not private to this user", path.display())));
    }
    Ok(path)
}
