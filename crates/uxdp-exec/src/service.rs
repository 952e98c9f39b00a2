//! What the instance answers to `uxdp exec`, `stats`, `map` and `stop`.

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use serde_json::{Value, json};
use uxdp_control::state::{Catalogue, TypedMap};
use uxdp_control::{Conversation, Listener, MapStatus, Message, Metrics, ProgramStatus, Request, Status};
use uxdp_core::kernel::sys;
use uxdp_core::{Error, Plain};
use uxdp_dataplane::{DataPlane, Telemetry, cpus};
use uxdp_maps::flags;
use uxdp_vm::Executable;

use crate::instance::{Guest, Instance};
use crate::log_buffer::{self, Reader};
use crate::maps::{Holding, ServedMap};
use crate::{Options, calls, kernel, seccomp, signals};

/// Runs an instance in this process, until nothing lives in it or it is stopped. Standard error
/// is closed once it listens, which is how the one who started it knows.
pub fn serve(name: &str, options: Options) -> Result<(), Error> {
    if options.dpdk && !cfg!(feature = "dpdk") {
        return Err(Error::Unsupported("this build lacks the `dpdk` feature".into()));
    }
    options.cpus.as_deref().map_or(Ok(()), cpus::check)?;
    let (listener, metrics) = (Listener::bind(name)?, options.metrics.map(Metrics::bind).transpose()?);
    let instance = Arc::new(Instance::new(options));
    let (for_signals, for_events, front) =
        (instance.clone(), instance.clone(), Arc::new(Front(instance.clone())));
    signals::on_termination(move || for_signals.end());
    std::thread::spawn(move || for_events.pump());
    log_buffer::install();
    metrics
        .map(|metrics| metrics.serve(front.clone()))
        .transpose()
        .map_err(Error::system("serve the metrics"))?;
    let _server = listener.serve(front)?;
    // So that it keeps neither a file system nor a terminal busy. It can run without.
    _ = std::env::set_current_dir("/");
    _ = std::fs::File::create("/dev/null").map(rustix::stdio::dup2_stderr);
    instance.keep_house();
    instance.close();
    Ok(())
}

struct Front(Arc<Instance>);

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
    fn find(&self, name: &str) -> uxdp_core::Result<TypedMap> {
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

    fn all(&self) -> Vec<TypedMap> {
        let is_here = |map: &ServedMap| !matches!(map.holding, Holding::Slots | Holding::Events);
        self.0.iter().filter(|(_, map)| is_here(map)).map(|(label, map)| map.typed(label)).collect()
    }
}

impl Front {
    fn check(&self, wanted: Value) -> uxdp_core::Result<()> {
        let wanted: Options =
            serde_json::from_value(wanted).map_err(|error| Error::Invalid(error.to_string()))?;
        self.0.shared.options.conflict(&wanted).map_or(Ok(()), |flag| {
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
            scope.spawn(move || lines.iter().try_for_each(|line| client.reply(line, &[])));
            // This returns when the client hangs up.
            _ = client.request();
            drop(guest);
            let is_ending = self.0.settle();
            reader.close();
            if is_ending { client.linger() } else { Ok(()) }
        })
    }
}

impl uxdp_control::Instance for Front {
    fn status(&self) -> Status {
        let (instance, shared, programs) = (&self.0, &self.0.shared, self.0.shared.registry.programs());
        let interfaces: Vec<_> =
            instance.namespaces().iter().flat_map(|namespace| namespace.status()).collect();
        let shown: BTreeSet<_> = match &interfaces[..] {
            [] => programs.iter().map(|program| program.name()).collect(),
            attached => attached.iter().map(|interface| &*interface.program).collect(),
        };
        let names = Vec::from_iter(interfaces.iter().map(|interface| &*interface.name)).join(",");
        let describe = |(label, map): &(String, Arc<ServedMap>)| MapStatus {
            id: Some(map.description.id),
            ..MapStatus::new(label, &map.raw)
        };
        let mut status = Status {
            program: Vec::from_iter(shown).join(","),
            maps: Labelled::new(shared.registry.maps()).0.iter().map(describe).collect(),
            object: Some("uxdp exec".into()),
            ports: Some(
                format!("{} {names}", if shared.options.dpdk { "dpdk" } else { "af_xdp" }).trim_end().into(),
            ),
            test_runs: Some(instance.own_counters.lock().1),
            programs: Some(
                programs
                    .iter()
                    .map(|program| ProgramStatus { id: program.id, name: program.name().into() })
                    .collect(),
            ),
            interfaces: Some(interfaces),
            side_exits: uxdp_control::SideExit::all(&self.executables()),
            ..Status::new(&shared.telemetry, instance.began.elapsed())
        };
        status.workers.sort_by_key(|worker| worker.cpu);
        status
    }

    fn telemetry(&self) -> &Telemetry {
        &self.0.shared.telemetry
    }

    fn dataplanes(&self) -> Vec<Arc<DataPlane>> {
        self.0.namespaces().iter().filter_map(|namespace| namespace.dataplane()).collect()
    }

    fn executables(&self) -> Vec<Arc<Executable>> {
        self.0.shared.registry.programs().iter().map(|program| program.executable.clone()).collect()
    }

    fn maps(&self) -> Box<dyn Catalogue + '_> {
        Box::new(Labelled::new(self.0.shared.registry.maps()))
    }

    fn converse(&self, client: &Conversation<'_>) -> io::Result<()> {
        let mut guest = None;
        loop {
            let Message { head: request, parts, mut descriptors } = client.request()?;
            match request {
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
                        self.0.shared.registry.maps().into_iter().filter(is_stuck).map(warn).collect();
                    client.linger().and_then(|()| client.reply(json!({ "warnings": warnings }), &[]))?;
                    self.0.end();
                    return Ok(());
                }
                Request::Join(options) => {
                    guest = Some(self.0.welcome().ok_or(io::ErrorKind::ConnectionAborted)?);
                    self.check(options).map_or_else(|why| client.refuse(why), |()| client.agree())
                }
                Request::Supervise => {
                    let (guest, listener) =
                        guest.zip(descriptors.pop()).ok_or(io::ErrorKind::InvalidInput)?;
                    return self.supervise(client, guest, listener);
                }
                Request::Replace { .. } => {
                    client.refuse("its programs are its control planes'; replace one under `uxdp exec`")
                }
                Request::Events { .. } => {
                    client.refuse("its events go to its control planes, through the kernel's buffers")
                }
                common => client.answer(common, &parts),
            }?;
        }
    }
}
