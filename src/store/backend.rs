//! The one place where running in the kernel differs from running in uxdp.

use std::sync::Arc;

use uxdp_core::kernel::KernelEvents;
use uxdp_core::{MapSpec, Relocated};
use uxdp_dataplane::Pipeline;
use uxdp_io::PortList;
use uxdp_maps::{Map, MapStore};
use uxdp_vm::{Executable, Services};

use super::Slot;
use crate::{Device, Error, Needs, Object, Result};

/// A map, or why it cannot be used, and the slots to fill once there are programs.
pub(crate) type Opened = (Result<Map, String>, Vec<Slot>);

/// What is stored in a slot besides its number.
#[derive(Clone, Copy)]
pub(crate) enum Referent<'a> {
    Map(&'a Map),
    Program(&'a str),
}

/// Where a loaded object's programs run, and its maps' contents are. Every map has a [`Map`] in this
/// process, by which it is known here. The defaults are for uxdp's own engines.
pub(crate) trait Backend: Send + Sync {
    /// What the kernel has of the object, if that is its fallback.
    #[cfg(feature = "af-xdp")]
    fn kernel_object(&self) -> Option<&Arc<uxdp_mirror::KernelObject>> {
        None
    }

    /// The backend of an object that takes this one's place, if that is not a new one.
    fn successor(&self, _: &Object) -> Result<Option<Box<dyn Backend>>> {
        self.require_userspace("take part in a replacement").map(|()| None)
    }

    /// The object's maps and what their programs need, if it has made them itself.
    fn own_maps(&self, _: &Object) -> Result<Option<(Vec<Opened>, Arc<Services>)>> {
        Ok(None)
    }

    /// A map for a map of maps, if it makes those itself.
    fn own_inner_map(&self, _: &MapSpec) -> Option<Result<Map, String>> {
        None
    }

    /// Is told of each program that uxdp is to run.
    fn add_program(&self, _: &Arc<Executable>) -> Result<()> {
        Ok(())
    }

    /// Gives the maps of this process their present contents, if they may lag.
    fn refresh(&self) -> Result<()> {
        Ok(())
    }

    /// Is told of each new map.
    fn add_map(&self, _spec: &MapSpec, _map: &Map) -> Result<()> {
        Ok(())
    }

    /// A map's contents.
    fn store(&self, map: &Map) -> Arc<dyn MapStore> {
        Arc::new(map.clone())
    }

    /// Is told before a slot is filled.
    fn fill_slot(
        &self,
        _map: &Map,
        _key: &[u8],
        _number: Option<u32>,
        _: Option<Referent<'_>>,
    ) -> uxdp_maps::Result<()> {
        Ok(())
    }

    /// The buffers, by CPU, that have a map's events in place of the map itself.
    fn event_buffers(&self, _map: &Map) -> Result<Vec<(u32, KernelEvents)>> {
        Ok(Vec::new())
    }

    /// Loads a program, unless uxdp is to run it.
    fn load(&self, _program: &Relocated, _maps: &[Map]) -> Result<Option<Arc<Executable>>> {
        Ok(None)
    }

    /// Opens devices for a pipeline, which it may change.
    fn open(&self, _: &mut Pipeline, devices: Vec<Box<dyn Device>>, needs: Needs) -> Result<PortList> {
        let ports = devices.into_iter().map(|device| device.open(needs));
        Ok(ports.collect::<Result<Vec<_>, _>>()?.into_iter().flatten().collect())
    }

    fn is_userspace(&self) -> bool {
        true
    }

    /// Refuses what only programs and maps in uxdp can do. `what` follows "cannot".
    fn require_userspace(&self, what: &str) -> Result<()> {
        let why = || format!("a program that stays in the kernel cannot {what}; use another engine");
        if self.is_userspace() { Ok(()) } else { Err(Error::Unsupported(why())) }
    }
}

pub(super) struct Userspace;

impl Backend for Userspace {}
