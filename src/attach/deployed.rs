//! Workers whose interfaces have the kernel as their fallback.

use std::sync::Arc;

use uxdp_control::{Ending, Status};
use uxdp_core::Plain;
use uxdp_dataplane::{Config, DataPlane, Pipeline, Scope};
use uxdp_io::{Interface, Reach};
use uxdp_mirror::{Deployment, KernelObject, Settings};

use super::Attachment;
use super::workers::Fallback;
use crate::{Error, Program, Result, Workers};

impl Attachment {
    /// Starts the workers of an object that is kept in the kernel.
    pub(super) fn deploy(mut self, object: &Arc<KernelObject>) -> Result<Workers> {
        let devices: Option<Vec<_>> = self.devices.iter().map(|device| device.kernel_interface()).collect();
        let devices = devices.filter(|_| self.applications.is_empty()).ok_or_else(|| {
            Error::Unsupported("the kernel can be the fallback only on interfaces that are served through AF_XDP, and with no application".into())
        })?;
        let umems = self.share_buffers();
        let (policy, program) = (devices[0].1.clone(), &self.program);
        if devices.iter().any(|(_, own)| *own != policy) {
            return Err(Error::invalid(
                "with the kernel as the fallback, all interfaces need the same settings",
            ));
        } else if let Some(name) = object.matched.as_ref().filter(|name| *name != program.name()) {
            return Err(Error::invalid(format!("the adopted program is `{name}`, not `{}`", program.name())));
        }
        if object.is_adopted() && policy.steer.is_some() {
            log::warn!(
                "until `{}` is given back, the traffic that is not steered goes to the host without meeting it",
                Plain(program.name())
            );
        }
        if program.executable.program().asks_for_hints() {
            log::warn!(
                "with the kernel as the fallback, the receive metadata kfuncs return EOPNOTSUPP on both sides"
            );
        }
        let interfaces =
            devices.iter().map(|(name, _)| Interface::find(name)).collect::<Result<Vec<_>, _>>()?;
        let config = Config {
            cpus: self.checked_cpus()?,
            may_grow: self.cpus.is_empty(),
            polling: self.polling,
            is_persistent: true,
            reach: self.reach().map(|_| Reach::Namespace)?,
            ..Config::default()
        };
        let dataplane =
            Arc::new(DataPlane::new(config, Scope::Interface(interfaces[0].index), Pipeline::from(program))?);
        let settings = Settings {
            policy,
            umems,
            polling: self.polling,
            dataplane: Some(dataplane.clone()),
            ..Settings::default()
        };
        let make_way = || {
            program
                .loaded
                .succeed(dataplane.telemetry())
                .map(|()| object.take_variables(&program.loaded.0.object.assigned))
        };
        let deployment = Deployment::start(object, &program.executable, &interfaces, settings, make_way)
            .inspect_err(|_| {
                dataplane.stop();
                // The error of the start is the one to report.
                _ = dataplane.join();
            })?;
        let ports = format!(
            "af_xdp {}",
            Vec::from_iter(interfaces.iter().map(|interface| &*interface.name)).join(",")
        );
        let mut workers =
            Workers::new(dataplane, self.program, Vec::new(), ports, Some(Box::new(deployment)));
        workers.start_housekeeping().map(|()| workers)
    }
}

impl Fallback for Deployment {
    fn replace(&self, program: &Program) -> Result<()> {
        let object = program
            .loaded
            .0
            .backend
            .kernel_object()
            .ok_or(Error::invalid("the object is not kept in the kernel"))?;
        Deployment::replace(self, object, &program.executable, || {
            object.take_variables(&program.loaded.0.object.assigned);
            program.loaded.write_assigned();
        })
    }

    fn keep_house(&self, dataplane: &DataPlane) -> bool {
        self.mirror.registry.collect(false);
        let too_large = self.mirror.registry.switch.as_ref().map_or(0, |switch| switch.take_too_large());
        if too_large > 0 {
            dataplane.telemetry().lend(0).add_drops(crate::DropReason::TooLarge, too_large);
        }
        !self.is_displaced()
    }

    fn end(&self, ending: Ending) {
        Deployment::end(self, ending);
    }

    fn kernel_packets(&self) -> u64 {
        self.mirror.kernel_packets()
    }

    fn describe(&self, status: &mut Status) {
        (status.fallback, status.interfaces) = (self.mirror.status(), Some(self.namespace.status()));
    }
}
