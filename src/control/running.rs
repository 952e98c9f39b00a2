//! What an instance that runs one object answers.

use std::io::{self, BufWriter, Read, Write};
use std::sync::{Arc, Mutex, PoisonError, RwLock, RwLockReadGuard};
use std::time::Duration;

use serde_json::{Value, json};
use uxdp_core::Plain;

use super::wire::{self, Message};
use super::{Conversation, EventLines, Request, Service, Settings};
use crate::loaded::lock;
use crate::workers::Team;
use crate::{Error, Loaded, Result, Workers};

/// The largest map for which the workers pause after a writer's death, for under a millisecond.
/// A larger one does not miss the single entry that a death can cost.
const REPAIRED_ENTRIES: u32 = 16384;

/// Answers for workers.
pub struct Running {
    team: Arc<Team>,
    object: Mutex<String>,
    ports: String,
    /// Read-locked by whoever may write maps, other than the workers.
    writers: RwLock<()>,
    /// Whether the process ends with the workers.
    owns_process: bool,
}

/// What a client has been given.
#[derive(Default)]
struct Session<'a> {
    loaded: Option<Loaded>,
    writing: Option<RwLockReadGuard<'a, ()>>,
}

impl Service for Running {
    fn converse(&self, client: &Conversation<'_>) -> io::Result<()> {
        let outcome = self.answer(client);
        self.repair();
        outcome
    }
}

impl Running {
    /// `object` and `ports` tell people what the workers run.
    pub fn new(workers: &Workers, object: String, ports: String) -> Arc<Self> {
        Self::with(workers, object, ports, true)
    }

    /// For workers that are part of a larger program.
    pub(crate) fn in_application(workers: &Workers, ports: String) -> Arc<Self> {
        Self::with(
            workers,
            std::env::args_os().next().unwrap_or_default().display().to_string(),
            ports,
            false,
        )
    }

    fn with(workers: &Workers, object: String, ports: String, owns_process: bool) -> Arc<Self> {
        let team = workers.team.clone();
        Arc::new(Self { team, object: object.into(), ports, writers: RwLock::default(), owns_process })
    }

    fn answer(&self, client: &Conversation<'_>) -> io::Result<()> {
        let mut session = Session::default();
        loop {
            let Message { head: request, parts, .. } = client.request()?;
            let present = self.team.program().loaded;
            if matches!(request, Request::Object | Request::Map(_) | Request::Replace { .. }) {
                session
                    .writing
                    .get_or_insert_with(|| self.writers.read().unwrap_or_else(PoisonError::into_inner));
            }
            match request {
                Request::Status => client.reply_status(self.report()),
                Request::Stop => {
                    self.team.stop();
                    if self.owns_process {
                        client.linger()?;
                    }
                    client.agree()?;
                    while !self.owns_process && !client.is_ending() && !self.team.wait(Duration::from_millis(50)) {}
                    return Ok(());
                }
                Request::Dump(wanted) => return client.dump(&self.team.wiretap, wanted),
                Request::Image { after } => client.send_image(after),
                Request::Paths => return client.count_paths(&*self.team),
                // The kernel's maps are not in shared memory.
                Request::Object if present.0.resident.get().is_some() => client.agree(),
                Request::Replace { path, settings, whole_log } => match self.replace(path, &settings, &parts) {
                    Ok(()) => client.reply_status(self.report()),
                    Err(Error::Rejected(why)) if whole_log => {
                        client.reply(Err(Error::Invalid(format!("{:#}\n{why}", Plain(why.log())))))
                    }
                    Err(error) => client.reply(Err(error)),
                },
                Request::Object => client.reply(Ok((json!({}), &session.loaded.insert(present).0.object.bytes))),
                Request::Share { map } => match session.loaded.as_ref().map(|loaded| loaded.map(&map)) {
                    Some(Ok(map)) => {
                        let descriptors = [map.raw.fd(), uxdp_maps::Domain::local()?.fd()];
                        wire::send(client.stream, &json!({}), &[], &descriptors)
                    }
                    Some(Err(error)) => client.reply(Err(error)),
                    None => return Ok(()),
                },
                Request::Map(command) => {
                    let mut output = Vec::new();
                    let outcome = self.team.without_replacement(|loaded| {
                        command.run(loaded, parts.first().map_or(&[], Vec::as_slice), &mut output)
                    });
                    client.reply(outcome.map(|()| (json!({}), &output[..])))
                }
                Request::Events { map, type_name } => match EventLines::new(&present, &map, type_name.as_deref()) {
                    Ok(lines) => return client.agree().and_then(|()| stream(client, lines)),
                    Err(error) => client.reply(Err(error)),
                },
                Request::Join(_) | Request::Supervise => client.reply(Err(Error::invalid(
                    "the instance of that name is a `uxdp run`, which serves no control plane; choose another --name",
                ))),
            }?;
        }
    }

    fn report(&self) -> Value {
        let mut report = super::report::report(&self.team);
        (report["object"], report["ports"]) = (json!(*lock(&self.object)), json!(self.ports));
        report
    }

    fn replace(&self, path: String, settings: &Settings, parts: &[Vec<u8>]) -> Result<()> {
        let (present, (bytes, states)) =
            (self.team.program(), parts.split_first().ok_or(Error::invalid("no object came"))?);
        let mut object = settings.open(bytes, Some(present.loaded.0.object.engine))?;
        let name = settings.choose(&mut object, Some(present.name()))?;
        self.team
            .replace(&object, &name, |loaded| states.iter().try_for_each(|state| loaded.load_state(state)))?;
        log::info!("now running `{}` from {}", Plain(name), Plain(&path));
        *lock(&self.object) = path;
        Ok(())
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

fn stream(conversation: &Conversation<'_>, mut lines: EventLines) -> io::Result<()> {
    let mut client = conversation.stream;
    // Reading is how to notice that the client has gone, and doubles as the pause between polls.
    client.set_read_timeout(Some(Duration::from_millis(1)))?;
    let mut out = BufWriter::new(client);
    loop {
        let (is_last, written) = (conversation.is_ending(), lines.write(&mut out)?);
        out.flush()?;
        let has_left = written == 0 && matches!(client.read(&mut [0]), Ok(0)) && !conversation.is_ending();
        if is_last || has_left {
            return Ok(());
        }
    }
}
