//! What the instance answers to `uxdp exec`, `stats`, `map` and `stop`.

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use serde_json::{Value, json};
use uxdp::control::{Conversation, Message, Request, Service, map_report, workers_report};
use uxdp::inspect::Host;
use uxdp::maps::{Catalogue, Map};
use uxdp::{Error, Plain, Program, Runner};
use uxdp_core::kernel::sys;
use uxdp_maps::{MapKind, flags};

use crate::instance::{Guest, Instance};
use crate::journal::Reader;
use crate::maps::{Holding, ServedMap};
use crate::{Options, calls, kernel, seccomp};

pub struct Front(pub Arc<Instance>);

/// The served maps, by name. One that has no name of its own is `NAME#ID`.
struct Labelled(Vec<(String, Arc<ServedMap>)>);

impl Labelled {
    fn new(maps: Vec<Arc<ServedMap>>) -> Self {
        let mut counts = HashMap::<String, usize>::new();
        maps.iter().for_each(|map| *counts.entry(map.name().into()).or_default() += 1);
        let label = |map: Arc<ServedMap>| match map.name() {
            name if counts[name] == 1 && !name.is_empty() => (name.into(), map),
            name => (format!("{name}#{}", map.description.id), map),
        };
        Self(maps.into_iter().map(label).collect())
    }
}

impl Catalogue for Labelled {
    fn find(&self, name: &str) -> uxdp::Result<Map> {
        // The kernel keeps only the start of a name.
        let short = kernel::name(&sys::object_name(name));
        let is_meant = |(label, map): &&(String, Arc<ServedMap>)| {
            [name, &short].contains(&label.as_str())
                || name == format!("{}#{}", map.name(), map.description.id)
        };
        match self.0.iter().find(is_meant) {
            Some((_, map)) if matches!(map.holding, Holding::Slots | Holding::Events) => {
                Err(Error::Invalid(format!(
                    "the kernel has the contents of {map}; reach them with `uxdp exec -- bpftool map ... id {}`",
                    map.description.id
                )))
            }
            Some((label, map)) => Ok(map.typed(label)),
            None => Err(Error::NotFound(format!(
                "there is no map `{}`; the instance has: {}",
                Plain(name),
                uxdp_core::name_list(self.0.iter().map(|(label, _)| label))
            ))),
        }
    }

    fn stateful(&self) -> Vec<Map> {
        let has_state = |map: &ServedMap| {
            matches!(map.holding, Holding::Own | Holding::Mapped)
                && !map.raw.is_frozen()
                && map.def().kind != MapKind::BloomFilter
        };
        self.0.iter().filter(|(_, map)| has_state(map)).map(|(label, map)| map.typed(label)).collect()
    }
}

impl Front {
    fn report(&self) -> Value {
        let instance = &self.0;
        let (total, each) = instance.ledger.stats(instance.began.elapsed());
        let (mut report, programs) = (workers_report(&total, each), instance.registry.programs());
        let interfaces: Vec<_> = instance.sites().iter().flat_map(|site| site.report()).collect();
        let listed = |key| Vec::from_iter(interfaces.iter().filter_map(|interface| interface[key].as_str()));
        let loaded = programs.iter().map(|program| program.compiled.name());
        let shown: BTreeSet<_> =
            if interfaces.is_empty() { loaded.collect() } else { listed("program").into_iter().collect() };
        let kind = if instance.options.dpdk { "dpdk" } else { "af_xdp" };
        report["object"] = "uxdp exec".into();
        report["program"] = Vec::from_iter(shown).join(",").into();
        report["ports"] = format!("{kind} {}", listed("name").join(",")).trim_end().into();
        report["test_runs"] = instance.own_counters.lock().1.into();
        report["programs"] = programs
            .iter()
            .map(|program| json!({ "id": program.id, "name": program.compiled.name() }))
            .collect();
        let describe = |(label, map): &(String, Arc<ServedMap>)| {
            let mut report = map_report(label, &map.raw);
            report["id"] = map.description.id.into();
            report
        };
        report["maps"] = Labelled::new(instance.registry.maps()).0.iter().map(describe).collect();
        report["interfaces"] = interfaces.into();
        report
    }

    fn check(&self, wanted: Value) -> uxdp::Result<()> {
        let wanted: Options =
            serde_json::from_value(wanted).map_err(|error| Error::Invalid(error.to_string()))?;
        self.0.options.conflict(&wanted).map_or(Ok(()), |flag| {
            Err(Error::Invalid(format!(
                "the instance that is running was not started with that {flag}; leave it out, choose another --name, or run `uxdp stop`"
            )))
        })
    }

    /// Serves a command's calls, and sends it the log until it says that it has ended.
    fn supervise(&self, client: &Conversation<'_>, guest: Guest<'_>, listener: OwnedFd) -> io::Result<()> {
        let (listener, (reader, lines)) = (Arc::new(seccomp::Listener::new(listener)), Reader::subscribe());
        self.0.add_listener(listener.clone());
        let session = calls::Session::new(self.0.clone(), listener, reader.clone());
        std::thread::Builder::new().name("uxdp-calls".into()).spawn(move || session.serve())?;
        std::thread::scope(|scope| {
            scope.spawn(move || lines.iter().try_for_each(|line| client.reply(Ok((json!(line), &[])))));
            let _hung_up = client.request();
            drop(guest);
            let is_ending = self.0.settle();
            reader.close();
            if is_ending { client.linger() } else { Ok(()) }
        })
    }
}

impl Host for Front {
    fn programs(&self) -> Vec<Program> {
        self.0.registry.programs().iter().map(|program| program.compiled.clone()).collect()
    }

    fn each_runner(&self, visit: &mut dyn FnMut(&mut Runner)) {
        self.0.sites().iter().for_each(|site| site.plane().each_runner(visit));
    }
}

impl Service for Front {
    fn converse(&self, client: &Conversation<'_>) -> io::Result<()> {
        let (mut guest, refuse) = (None, |why: &str| client.reply(Err(Error::Invalid(why.into()))));
        loop {
            let Message { head: request, parts, mut descriptors } = client.request()?;
            match request {
                Request::Status => client.reply_status(self.report()),
                Request::Stop => {
                    let is_stuck = |map: &Arc<ServedMap>| {
                        map.holding == Holding::Own
                            && map.raw.is_frozen()
                            && map.def().flags & flags::RDONLY_PROG == 0
                    };
                    let warn = |map| {
                        format!("{map} is frozen, so what programs wrote in it cannot go back to the kernel")
                    };
                    let warnings: Value =
                        self.0.registry.maps().into_iter().filter(is_stuck).map(warn).collect();
                    client
                        .linger()
                        .and_then(|()| client.reply(Ok((json!({ "warnings": warnings }), &[]))))?;
                    self.0.end();
                    return Ok(());
                }
                Request::Join(options) => {
                    guest = Some(self.0.welcome().ok_or(io::ErrorKind::ConnectionAborted)?);
                    client.reply(self.check(options).map(|()| (json!({}), &[][..])))
                }
                Request::Supervise => {
                    let (guest, listener) =
                        guest.zip(descriptors.pop()).ok_or(io::ErrorKind::InvalidInput)?;
                    return self.supervise(client, guest, listener);
                }
                Request::Dump(wanted) => return client.dump_all(&self.0.ledger, wanted),
                Request::Image { after } => client.send_image(after),
                Request::Paths => return client.count_paths(self),
                Request::Object | Request::Share { .. } => client.agree(),
                Request::Map(command) => {
                    let (maps, mut output) = (Labelled::new(self.0.registry.maps()), Vec::new());
                    let outcome = command.run(&maps, parts.first().map_or(&[], Vec::as_slice), &mut output);
                    client.reply(outcome.map(|()| (json!({}), &output[..])))
                }
                Request::Replace { .. } => {
                    refuse("its programs are its control planes'; replace one under `uxdp exec`")
                }
                Request::Events { .. } => {
                    refuse("its events go to its control planes, through the kernel's buffers")
                }
            }?;
        }
    }
}
