//! What the instance answers to `uxdp exec`, `stats`, `map` and `stop`.

use std::collections::BTreeSet;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use log::LevelFilter;
use serde_json::{Value, json};
use uxdp_control::state::Catalogue;
use uxdp_control::{Conversation, Listener, MapStatus, Message, Metrics, ProgramStatus, Request, Status};
use uxdp_core::Error;
use uxdp_dataplane::{DataPlane, Telemetry, cpus};
use uxdp_io::OnExit;
use uxdp_maps::flags;
use uxdp_mirror::{Holding, ServedMap};
use uxdp_vm::Executable;

use crate::catalogue::Labelled;
use crate::in_flight::InFlight;
use crate::instance::{Guest, Instance};
use crate::log_buffer::{self, FAREWELL, Reader};
use crate::signals::Termination;
use crate::{Options, calls, recovery, seccomp};

/// How an instance runs that stays until it is stopped.
pub struct Foreground<'a> {
    /// The least important lines of its log.
    pub level: LevelFilter,
    /// Called once it answers, and serves what it has taken up.
    pub on_ready: &'a dyn Fn(Arc<dyn uxdp_control::Instance>),
}

/// Runs an instance in this process until it is stopped. In the background it also ends when nothing lives in it,
/// and closes standard error once it listens, which is how the one who started it knows.
pub fn serve(name: &str, options: Options, foreground: Option<Foreground<'_>>) -> Result<(), Error> {
    if options.dpdk && !cfg!(feature = "dpdk") {
        return Err(Error::Unsupported("this build lacks the `dpdk` feature".into()));
    }
    options.cpus.as_deref().map_or(Ok(()), cpus::check)?;
    let (listener, metrics) = (Listener::bind(name)?, options.metrics.map(Metrics::bind).transpose()?);
    let termination = Termination::defer();
    log_buffer::install(foreground.as_ref().map_or(LevelFilter::Warn, |foreground| foreground.level));
    let socket = std::path::absolute(listener.path()).map_err(Error::system("find the instance's socket"))?;
    let instance = Arc::new(recovery::start(options, socket.display().to_string())?);
    let (for_signals, for_timers, front) =
        (instance.clone(), instance.clone(), Arc::new(Front(instance.clone())));
    termination.handle(move || for_signals.end(None));
    std::thread::spawn(move || for_timers.fire_timers());
    metrics
        .map(|metrics| metrics.serve(front.clone(), instance.options.metrics_maps.clone()))
        .transpose()
        .map_err(Error::system("serve the metrics"))?;
    let _for_good = foreground.as_ref().map(|_| instance.welcome());
    let _server = listener.serve(front.clone())?;
    if let Some(foreground) = foreground {
        (foreground.on_ready)(front);
    } else {
        // So that it keeps neither a file system nor a terminal busy. It can run without.
        _ = std::env::set_current_dir("/");
        _ = std::fs::File::create("/dev/null").map(rustix::stdio::dup2_stderr);
    }
    instance.keep_house();
    instance.close();
    Ok(())
}

struct Front(Arc<Instance>);

impl Front {
    fn check(&self, wanted: Value) -> uxdp_core::Result<()> {
        let wanted: Options =
            serde_json::from_value(wanted).map_err(|error| Error::Invalid(error.to_string()))?;
        self.0.options.conflict(&wanted).map_or(Ok(()), |flag| {
            Err(Error::Invalid(format!(
                "the instance that is running was not started with that {flag}; leave it out, choose another --name, or run `uxdp stop`"
            )))
        })
    }

    /// Serves a command's calls, and sends it the log until it says that it has ended.
    fn supervise(
        &self,
        client: &Conversation<'_>,
        guest: Guest<'_>,
        mut descriptors: Vec<OwnedFd>,
    ) -> io::Result<()> {
        let listener = descriptors.pop().ok_or(io::ErrorKind::InvalidInput)?;
        // The first release sends nothing else.
        let in_flight = descriptors.pop().map_or_else(InFlight::new, InFlight::open)?;
        let (listener, (reader, lines)) = (Arc::new(seccomp::Listener::new(listener)), Reader::subscribe());
        self.0.add_listener(listener.clone());
        let session = calls::Session::new(self.0.clone(), listener, in_flight, reader.clone());
        std::thread::Builder::new().name("uxdp-calls".into()).spawn(move || session.serve())?;
        std::thread::scope(|scope| {
            scope.spawn(move || {
                lines
                    .iter()
                    .try_for_each(|line| client.reply(line, &[]))
                    .and_then(|()| client.reply(FAREWELL, &[]))
            });
            // This returns when the client hangs up.
            _ = client.request();
            drop(guest);
            let is_ending = self.0.settle();
            reader.close();
            if is_ending { client.linger() } else { Ok(()) }
        })
    }

    fn stop(&self, client: &Conversation<'_>, leave: Option<OnExit>) -> io::Result<()> {
        if leave == Some(OnExit::Kernel) && !self.0.options.falls_back {
            return client.refuse(
                "the kernel cannot run its programs, for it was not started with `--on-exit kernel`",
            );
        }
        let is_stuck = |map: &Arc<ServedMap>| {
            map.holding == Holding::Own
                && map.replica.is_none()
                && map.raw.is_frozen()
                && map.def().flags & flags::RDONLY_PROG == 0
        };
        let warn =
            |map| format!("{map} is frozen, so what programs wrote in it cannot go back to the kernel");
        let warnings: Value = self.0.mirror.registry.maps().into_iter().filter(is_stuck).map(warn).collect();
        client.linger().and_then(|()| client.reply(json!({ "warnings": warnings }), &[]))?;
        self.0.end(leave);
        Ok(())
    }
}

impl uxdp_control::Instance for Front {
    fn status(&self) -> Status {
        let (instance, programs) = (&self.0, self.0.mirror.registry.programs());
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
        let kernel_backed = instance.mirror.registry.kernel_backed().into_iter();
        let in_uxdp = programs.iter().map(|program| ProgramStatus::new(program.id, program.name(), None));
        let in_kernel =
            kernel_backed.map(|(id, program)| ProgramStatus::new(id, &program.name, Some(&program.reason)));
        let mut status = Status {
            program: Vec::from_iter(shown).join(","),
            maps: Labelled::new(&instance.mirror).maps.iter().map(describe).collect(),
            object: Some("uxdp exec".into()),
            ports: Some(
                format!("{} {names}", if instance.options.dpdk { "dpdk" } else { "af_xdp" })
                    .trim_end()
                    .into(),
            ),
            test_runs: Some(instance.own_counters.lock().1),
            programs: Some(in_uxdp.chain(in_kernel).collect()),
            interfaces: Some(interfaces),
            side_exits: uxdp_control::SideExit::all(&self.executables()),
            kernel_packets: instance.mirror.kernel_packets(),
            fallback: instance.mirror.status(),
            ..Status::new(&instance.settings.telemetry, instance.began.elapsed())
        };
        status.workers.sort_by_key(|worker| worker.cpu);
        status
    }

    fn telemetry(&self) -> &Telemetry {
        &self.0.settings.telemetry
    }

    fn dataplanes(&self) -> Vec<Arc<DataPlane>> {
        self.0.namespaces().iter().filter_map(|namespace| namespace.dataplane()).collect()
    }

    fn executables(&self) -> Vec<Arc<Executable>> {
        self.0.mirror.registry.programs().iter().filter_map(|program| program.compilation.get()).collect()
    }

    fn maps(&self) -> Box<dyn Catalogue + '_> {
        Box::new(Labelled::new(&self.0.mirror))
    }

    fn converse(&self, client: &Conversation<'_>) -> io::Result<()> {
        let mut guest = None;
        loop {
            let Message { head: request, parts, descriptors } = client.request()?;
            match request {
                Request::Stop => return self.stop(client, None),
                Request::Leave(leave) => return self.stop(client, Some(leave)),
                Request::Retire(_) => client.refuse(
                    "it is one of `uxdp exec`; stop it, and the next `uxdp exec` takes its programs up",
                ),
                Request::Join(options) => {
                    guest = Some(self.0.welcome().ok_or(io::ErrorKind::ConnectionAborted)?);
                    self.check(options).map_or_else(
                        |why| client.refuse(why),
                        |()| client.reply(json!({ "on_exit": self.0.settings.policy.on_exit }), &[]),
                    )
                }
                Request::Supervise => {
                    return self.supervise(client, guest.ok_or(io::ErrorKind::InvalidInput)?, descriptors);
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
