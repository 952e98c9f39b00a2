//! The backend for programs that run in uxdp, and in the kernel whenever uxdp does not.

use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;

use uxdp_core::kernel::KernelEvents;
use uxdp_core::{MapSpec, Plain};
use uxdp_dataplane::Pipeline;
use uxdp_io::PortList;
use uxdp_maps::{Errno, Map, MapStore, flags};
use uxdp_mirror::{Holding, KernelObject, OldSlot, ServedMap, Wishes};
use uxdp_vm::{Executable, Services};

use super::kernel::{Change, Mirrored, event_buffers, slot_value};
use super::{Backend, Content, Opened, Referent, Slot};
use crate::{Device, Engine, Error, Needs, Object, Result};

pub(super) struct Fallback(Arc<KernelObject>);

impl Object {
    /// Has the kernel keep the maps and a copy of the programs, and run those on an [`AfXdp`](crate::AfXdp)
    /// interface whenever uxdp does not: before the workers start, while one stalls, and after a stop or a crash.
    ///
    /// If an earlier process has left its program on `interface`, the load takes over the maps that have the same
    /// names, as a [replacement](crate::Workers::replace) does. It needs root.
    ///
    /// ```no_run
    /// use uxdp::{AfXdp, Object};
    ///
    /// let program = Object::open("firewall.o")?.keep_in_kernel("eth1").load()?.program("firewall")?;
    /// let workers = program.attach(AfXdp::new("eth1")).start()?;
    /// # Ok::<(), uxdp::Error>(())
    /// ```
    pub fn keep_in_kernel(&mut self, interface: impl Into<String>) -> &mut Self {
        self.kept.get_or_insert_default().interface = interface.into();
        self
    }

    /// Like [`Self::keep_in_kernel`], but the load takes the maps and variables of the program that some loader has
    /// attached to `interface`, which must be one of this object's. The workers take that program's place with no
    /// gap, and give it back when they stop.
    ///
    /// `callees` are the objects of any other programs that it reaches by tail calls or redirects.
    pub fn adopt<'a>(
        &mut self,
        interface: impl Into<String>,
        callees: impl IntoIterator<Item = &'a Object>,
    ) -> &mut Self {
        let callees = callees.into_iter().map(|object| object.file.clone()).collect();
        self.kept = Some(Wishes { interface: interface.into(), adopts: true, callees, ..Wishes::default() });
        self
    }
}

impl Fallback {
    pub fn new(object: &mut Object, wishes: Wishes) -> Result<Self> {
        let engine = match object.engine {
            Engine::Kernel => {
                return Err(Error::invalid("with the kernel as the engine, a program needs no fallback"));
            }
            Engine::Checked => uxdp_mirror::Engine::Checked,
            _ => uxdp_mirror::Engine::Jit(object.hot_path),
        };
        let (wishes, given) = (Wishes { may_be_served: object.upgrades.is_some(), ..wishes }, object.clone());
        let origins = object.origins();
        let kept = KernelObject::new(&mut object.file, origins, engine, &wishes, &object.reset)?;
        let is_overruled = |name: &&String| match given.global(name) {
            Ok(global) => given.initial(&global) != object.initial(&global),
            Err(_) => given.file.map_index(name).is_ok_and(|index| {
                given.file.maps[index].def().max_entries != object.file.maps[index].def().max_entries
            }),
        };
        if let Some(name) = given.assigned.iter().chain(&given.resized).find(is_overruled) {
            return Err(Error::invalid(format!(
                "`{}` is fixed in the adopted program, and cannot be set to something else",
                Plain(name)
            )));
        }
        object.selected = kept.matched.clone().map(|name| vec![name]).or(object.selected.take());
        Ok(Self(Arc::new(kept)))
    }

    fn served(&self, map: &Map) -> Option<Arc<ServedMap>> {
        self.0.mirror.registry.map_of(map)
    }
}

impl Backend for Fallback {
    fn kernel_object(&self) -> Option<&Arc<KernelObject>> {
        Some(&self.0)
    }

    fn successor(&self, object: &Object) -> Result<Option<Box<dyn Backend>>> {
        Ok(Some(Box::new(Self(Arc::new(self.0.successor(&object.file, object.origins(), &object.reset)?)))))
    }

    fn own_maps(&self, object: &Object) -> Result<Option<(Vec<Opened>, Arc<Services>)>> {
        let slot = |OldSlot { key, value, program }| Slot {
            key,
            value,
            content: program.map_or(Content::Nothing, Content::Program),
        };
        let open = |(map, spec): (Result<&Arc<ServedMap>, &String>, _)| {
            Ok((
                map.map(|map| map.raw.clone()).map_err(Clone::clone),
                self.0.old_slots(spec)?.into_iter().map(slot).collect(),
            ))
        };
        let maps = self.0.maps().zip(&object.file.maps).map(open).collect::<Result<_>>()?;
        Ok(Some((maps, self.0.mirror.registry.services.clone())))
    }

    fn own_inner_map(&self, spec: &MapSpec) -> Option<Result<Map, String>> {
        Some(self.0.new_inner(spec).map(|map| map.raw.clone()))
    }

    fn add_program(&self, executable: &Arc<Executable>) -> Result<()> {
        self.0.add_program(executable)
    }

    fn refresh(&self) -> Result<()> {
        self.0.mirror.refresh().map_err(Error::invalid)
    }

    fn store(&self, map: &Map) -> Arc<dyn MapStore> {
        match (self.served(map), self.0.clone()) {
            (Some(served), object) if served.holding == Holding::Slots => {
                Arc::new(Mirrored(map.clone(), move |key: &[u8], change: Change<'_>| {
                    object.change_slot(&served, key, |theirs| change(theirs))
                }))
            }
            (Some(served), _) => served.store(),
            (None, _) => Arc::new(map.clone()),
        }
    }

    fn fill_slot(
        &self,
        map: &Map,
        key: &[u8],
        number: Option<u32>,
        referent: Option<Referent<'_>>,
    ) -> uxdp_maps::Result<()> {
        let (served, inner) = (self.served(map).ok_or(Errno::XDEV)?, &mut None);
        let descriptor = match referent {
            Some(Referent::Map(raw)) => inner
                .insert(self.served(raw).and_then(|map| map.description.open().ok()).ok_or(Errno::XDEV)?)
                .as_fd()
                .as_raw_fd(),
            Some(Referent::Program(name)) => self.0.program_number(name).ok_or(Errno::XDEV)?,
            None => 0,
        };
        self.0.change_slot(&served, key, |theirs| {
            theirs.update(key, &slot_value(map, number, descriptor), flags::ANY)
        })
    }

    fn event_buffers(&self, map: &Map) -> Result<Vec<(u32, KernelEvents)>> {
        let Some(served) = self.served(map).filter(|_| !self.0.is_adopted()) else {
            return Err(Error::Unsupported(
                "an adopted program's events go to its own control plane, through the kernel's buffers"
                    .into(),
            ));
        };
        event_buffers(&served.description.open().map_err(Error::system("read the kernel's events"))?)
    }

    fn open(&self, _: &mut Pipeline, _: Vec<Box<dyn Device>>, _: Needs) -> Result<PortList> {
        self.require_userspace("feed sockets").map(|()| Vec::new())
    }

    fn is_userspace(&self) -> bool {
        false
    }

    fn require_userspace(&self, what: &str) -> Result<()> {
        Err(Error::Unsupported(format!(
            "with the kernel as its fallback, an object cannot {what}; the kernel keeps its maps"
        )))
    }
}
