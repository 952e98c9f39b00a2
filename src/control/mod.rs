//! Lets the `uxdp` command reach a running instance, through a socket in a private folder.

mod client;
mod events;
mod maps;
mod report;
mod running;
mod server;
mod wire;

pub use client::Client;
pub use events::EventLines;
pub use maps::MapCommand;
pub use report::{Reporter, map_report, workers_report};
pub use running::Running;
pub use server::{Conversation, Listener, Server, Service};
pub use wire::Message;

use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::{Engine, Object, Result};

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
}

impl Settings {
    /// Applies all but the choice of program.
    pub fn apply(&self, object: &mut Object) -> Result<()> {
        self.globals
            .iter()
            .try_for_each(|(name, value)| object.set_global_from_text(name, value).map(drop))?;
        self.max_entries
            .iter()
            .try_for_each(|(name, entries)| object.set_max_entries(name, *entries).map(drop))?;
        self.reset.iter().try_for_each(|name| object.reset_map(name).map(drop))?;
        self.checked.map(|checked| object.set_engine(if checked { Engine::Checked } else { Engine::Jit }));
        Ok(())
    }

    /// Sets the object to prepare only the one program that is meant, and returns its name.
    /// `habit` decides between several.
    pub fn choose(&self, object: &mut Object, habit: Option<&str>) -> Result<String> {
        let (all, for_interfaces): (Vec<_>, Vec<_>) =
            (object.programs().collect(), object.interface_programs().collect());
        let name = match (self.program.as_deref(), &all[..], &for_interfaces[..]) {
            (Some(name), ..) | (None, &[name], _) | (None, _, &[name]) => name,
            // Loading says what the object has instead.
            (None, [], _) => "",
            _ => habit.filter(|name| all.contains(name)).ok_or_else(|| {
                crate::Error::invalid(format!(
                    "the object has several programs; choose one with --program: {}",
                    all.join(", ")
                ))
            })?,
        }
        .to_owned();
        object.select([&name]);
        Ok(name)
    }
}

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
