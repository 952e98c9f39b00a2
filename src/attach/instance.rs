//! Workers as an instance that the `uxdp` command can reach.

use std::io;
use std::sync::{Arc, Mutex, PoisonError, RwLock};
use std::time::Duration;

use uxdp_control::state::Catalogue;
use uxdp_control::{
    Conversation, Ending, Instance, LinkStatus, Listener, MapStatus, Message, Request, Settings, SideExit,
    Status,
};
use uxdp_core::Plain;
use uxdp_dataplane::{DataPlane, Telemetry};
use uxdp_maps::{Collector, layout, lock};
use uxdp_vm::Executable;

use super::workers::Running;
use crate::{Action, Error, Loaded, Object, ProgramStats, Result, Workers};

/// The largest map for which the workers pause after a writer's death, for under a millisecond.
/// A larger one does not miss the single entry that a death can cost.
const REPAIRED_ENTRIES: u32 = 16384;

struct ObjectInstance {
    running: Arc<Running>,
    /// What the workers run and what feeds them, for people.
    object: Mutex<String>,
    ports: String,
    /// Read-locked by each client that may write maps.
    writers: RwLock<()>,
    /// Whether the process is only there for the workers. Then it ends with them, and nothing else in it uses their maps.
    owns_process: bool,
}

impl Workers {
    /// Makes the workers an instance of this name, which `uxdp stats`, `top`, `profile`, `map`, `dump`,
    /// `replace` and `stop` can reach until they are stopped here. Only this user and root can.
    ///
    /// # Errors
    /// If the name is taken or is not up to 48 letters, digits, `_`, `-` and `.`, or the runtime folder is not private.
    pub fn listen(&mut self, name: &str) -> Result<()> {
        let application = std::env::args_os().next().unwrap_or_default().display().to_string();
        self.server =
            Some(Listener::bind(name)?.serve(self.instance(application, self.ports.clone(), false))?);
        Ok(())
    }

    /// The workers as the `uxdp` command serves and watches them, with its words for the object and the ports.
    #[doc(hidden)]
    pub fn instance(&self, object: String, ports: String, owns_process: bool) -> Arc<dyn Instance> {
        let (running, object) = (self.running.clone(), object.into());
        Arc::new(ObjectInstance { running, object, ports, writers: RwLock::default(), owns_process })
    }
}

fn link_status(stats: &ProgramStats) -> LinkStatus {
    let actions = Action::ALL.iter().map(|action| (action.name().into(), stats.count(*action))).collect();
    LinkStatus { program: stats.name().into(), packets: stats.packets(), actions }
}

impl Instance for ObjectInstance {
    fn status(&self) -> Status {
        let program = self.running.program();
        let mut status = Status {
            kernel_packets: self.running.kernel_packets(),
            program: program.name().into(),
            chain: program.loaded.chain_stats().iter().map(link_status).collect(),
            maps: program.loaded.maps().map(|map| MapStatus::new(map.name(), &map.raw)).collect(),
            side_exits: SideExit::all(&self.executables()),
            object: Some(lock(&self.object).clone()),
            ports: Some(self.ports.clone()),
            ..Status::new(self.telemetry(), self.running.dataplane.elapsed())
        };
        self.running.fallback.iter().for_each(|fallback| fallback.describe(&mut status));
        status
    }

    fn telemetry(&self) -> &Telemetry {
        self.running.dataplane.telemetry()
    }

    fn dataplanes(&self) -> Vec<Arc<DataPlane>> {
        vec![self.running.dataplane.clone()]
    }

    fn executables(&self) -> Vec<Arc<Executable>> {
        self.running.program().loaded.executables()
    }

    fn maps(&self) -> Box<dyn Catalogue + '_> {
        Box::new(self.running.program().loaded)
    }

    fn converse(&self, client: &Conversation<'_>) -> io::Result<()> {
        let outcome = self.answer(client);
        self.repair();
        outcome
    }
}

impl ObjectInstance {
    fn answer(&self, client: &Conversation<'_>) -> io::Result<()> {
        // The loaded object whose file the client has got, and its right to write maps.
        let (mut shared, mut writing) = (None::<Loaded>, None);
        loop {
            let Message { head: request, parts, .. } = client.request()?;
            let present = self.running.program().loaded;
            if matches!(request, Request::Object | Request::Map(_) | Request::Replace { .. }) {
                writing.get_or_insert_with(|| self.writers.read().unwrap_or_else(PoisonError::into_inner));
            }
            match request {
                Request::Stop => return self.stop(client, Ending::Usual),
                Request::Leave(leave) => return self.stop(client, Ending::Leave(leave)),
                Request::Retire(maps) => return self.retire(client, &maps),
                Request::Replace { path, settings, whole_log } => match self.replace(path, &settings, &parts) {
                    Ok(()) => client.answer(Request::Status, &[]),
                    Err(Error::Rejected(why)) if whole_log => client.refuse(format!("{:#}\n{why}", Plain(why.log()))),
                    Err(error) => client.refuse(error),
                },
                Request::Object if present.0.backend.is_userspace() && client.can_share_maps() && parts == [layout::VERSION.to_le_bytes()] => {
                    client.reply(serde_json::json!({}), &shared.insert(present).0.object.bytes)
                }
                Request::Share { map } if let Some(loaded) = &shared => match loaded.map(&map) {
                    Ok(map) => client.share(&[map.raw.fd(), Collector::local()?.fd()]),
                    Err(error) => client.refuse(error),
                },
                Request::Map(_) => {
                    let _not_replaced = lock(&self.running.replacing);
                    client.answer(request, &parts)
                }
                Request::Join(_) | Request::Supervise => client.refuse(
                    "the instance of that name is a `uxdp run`, which serves no control plane; choose another --name",
                ),
                common => client.answer(common, &parts),
            }?;
        }
    }

    /// The client waits for the connection to close: with the process, or else once the workers have ended.
    fn stop(&self, client: &Conversation<'_>, ending: Ending) -> io::Result<()> {
        if self.owns_process {
            client.linger()?;
        }
        if let Err(why) = self.running.stop(ending) {
            return client.refuse(why);
        }
        client.agree()?;
        while !self.owns_process
            && !client.is_ending()
            && !self.running.dataplane.wait(Duration::from_millis(50))
        {}
        Ok(())
    }

    /// Stops, and hands over the counts and the state as the last frame has left them.
    fn retire(&self, client: &Conversation<'_>, maps: &[String]) -> io::Result<()> {
        let _no_writers = lock(&self.running.replacing);
        if self.owns_process {
            client.linger()?;
        }
        let legacy = self.running.stop(Ending::Upgrade).and_then(|()| {
            while !self.running.dataplane.wait(Duration::from_secs(1)) {}
            self.running.program().loaded.legacy(self.status(), maps)
        });
        match legacy {
            Ok((legacy, state)) => client.reply(legacy, &state),
            Err(why) => client.refuse(why),
        }
    }

    fn replace(&self, path: String, settings: &Settings, parts: &[Vec<u8>]) -> Result<()> {
        let (present, (bytes, states)) =
            (self.running.program(), parts.split_first().ok_or(Error::invalid("no object came"))?);
        let mut object = Object::from_settings(settings, bytes, Some(&present.loaded.0.object))?;
        let name = object.choose_program(settings, Some(present.name()))?;
        self.running
            .replace(&object, &name, |loaded| states.iter().try_for_each(|state| loaded.load_state(state)))?;
        log::info!("now running `{}` from {}", Plain(name), Plain(&path));
        *lock(&self.object) = path;
        Ok(())
    }

    /// Gives small maps back what clients that died in the middle of a change had taken. In an application
    /// it is left to the next start, because the application's own threads cannot be paused.
    fn repair(&self) {
        let (true, Ok(_no_writers)) = (self.owns_process, self.writers.try_write()) else { return };
        let is_due = |map: &crate::load::maps::Map| {
            map.raw.has_unfinished_writes() && map.max_entries() <= REPAIRED_ENTRIES
        };
        for map in self.running.program().loaded.maps().filter(is_due) {
            // SAFETY: the workers are paused, no client has the maps, and the process has no other user of them.
            if let Err(error) = self.running.dataplane.paused(|| unsafe { map.raw.repair() }) {
                log::warn!("cannot repair map `{}`: {error}", Plain(map.name()));
            }
        }
    }
}
