//! The backend for programs that stay in the kernel.
//!
//! Each of its maps still has one in this process, which stays empty unless it has slots. Those are
//! kept on both sides, because the kernel's hold only ids, and the names are known here.

use std::collections::HashMap;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::{Arc, Mutex};

use uxdp_core::btf::Btf;
use uxdp_core::kernel::{KernelBtf, KernelEvents, KernelMap, KernelProgram};
use uxdp_core::{MapSpec, Relocated};
use uxdp_dataplane::Pipeline;
use uxdp_io::PortList;
use uxdp_maps::{Errno, Map, MapDef, MapKind, MapStore, Visit, flags, lock, possible_cpus};
use uxdp_vm::Executable;

use super::{Backend, Referent};
use crate::{Device, Error, Needs, Result};

pub(super) struct Kernel {
    btf: Option<KernelBtf>,
    /// By the id of this process's map.
    maps: Mutex<HashMap<u32, (Map, Arc<KernelMap>)>>,
    programs: Mutex<HashMap<String, KernelProgram>>,
}

impl Kernel {
    pub fn new(btf: Option<&Btf>) -> Self {
        Self { btf: KernelBtf::load(btf), maps: Mutex::default(), programs: Mutex::default() }
    }

    fn map(&self, own: &Map) -> Arc<KernelMap> {
        lock(&self.maps)[&own.id()].1.clone()
    }
}

/// Starts to read a kernel map's events, by CPU.
pub(super) fn event_buffers(map: &KernelMap) -> Result<Vec<(u32, KernelEvents)>> {
    let cpus =
        if map.def().kind == MapKind::RingBuf { 1 } else { map.def().max_entries.min(possible_cpus()) };
    let buffers = (0..cpus).map(|cpu| KernelEvents::open(map, cpu).map(|buffer| (cpu, buffer)));
    let is_offline = |error: &std::io::Error| Errno::from_io_error(error) == Some(Errno::NODEV);
    let online = buffers.filter(|buffer| !buffer.as_ref().is_err_and(is_offline));
    online.collect::<std::io::Result<_>>().map_err(Error::system("read the kernel's events"))
}

/// A slot's value as the kernel takes it: any number, then the descriptor of what it refers to.
pub(super) fn slot_value(map: &Map, number: Option<u32>, descriptor: i32) -> Vec<u8> {
    number.into_iter().chain([descriptor as u32]).flat_map(u32::to_ne_bytes).take(map.value_len()).collect()
}

impl Backend for Kernel {
    fn add_map(&self, spec: &MapSpec, map: &Map) -> Result<()> {
        let (mut spec, mut maps) = (spec.clone(), lock(&self.maps));
        // So that one variable can be changed alone.
        if spec.data.is_some() && !spec.frozen && !spec.def().has_special_fields() {
            spec.shape.def.flags |= flags::MMAPABLE;
        }
        // Inner maps that have left their slots go.
        maps.retain(|_, (own, _)| !own.is_sole());
        maps.insert(map.id(), (map.clone(), Arc::new(KernelMap::create(&spec, self.btf.as_ref())?)));
        Ok(())
    }

    fn store(&self, map: &Map) -> Arc<dyn MapStore> {
        if map.def().kind.is_fd_map() {
            let (own, theirs) = (map.clone(), self.map(map));
            Arc::new(Mirrored(map.clone(), move |_: &[u8], change: Change<'_>| {
                change(&own).and_then(|()| change(&*theirs))
            }))
        } else {
            self.map(map)
        }
    }

    fn fill_slot(
        &self,
        map: &Map,
        key: &[u8],
        number: Option<u32>,
        referent: Option<Referent<'_>>,
    ) -> uxdp_maps::Result<()> {
        let descriptor = match referent {
            Some(Referent::Map(inner)) => {
                lock(&self.maps).get(&inner.id()).ok_or(Errno::XDEV)?.1.as_fd().as_raw_fd()
            }
            Some(Referent::Program(name)) => lock(&self.programs)[name].as_fd().as_raw_fd(),
            None => 0,
        };
        self.map(map).update(key, &slot_value(map, number, descriptor), flags::ANY)
    }

    fn event_buffers(&self, map: &Map) -> Result<Vec<(u32, KernelEvents)>> {
        event_buffers(&self.map(map))
    }

    fn load(&self, program: &Relocated, maps: &[Map]) -> Result<Option<Arc<Executable>>> {
        let theirs: Vec<_> = maps.iter().map(|map| self.map(map)).collect();
        // A chain has more types than its objects.
        let btf = KernelBtf::load(program.btf.as_deref());
        let loaded = KernelProgram::load(&program.clone().unbound(), &theirs, btf.as_ref())?;
        lock(&self.programs).insert(program.name.clone(), loaded);
        Executable::upstream(program.clone(), maps.into(), None).map(Some)
    }

    fn open(&self, pipeline: &mut Pipeline, devices: Vec<Box<dyn Device>>, needs: Needs) -> Result<PortList> {
        let (Ok([device]), [(_, sockets)]) = (<[_; 1]>::try_from(devices), &pipeline.socket_maps[..]) else {
            return Err(Error::invalid(
                "a program that stays in the kernel needs exactly one device, and one XSKMAP for the application",
            ));
        };
        let (program, maps) = (pipeline.executable.program().clone(), pipeline.executable.maps().into());
        let ports = device.open_behind(needs, &lock(&self.programs)[&program.name], &self.map(sockets))?;
        pipeline.executable = Executable::upstream(program, maps, Some(sockets.clone()))?;
        Ok(ports)
    }

    fn is_userspace(&self) -> bool {
        false
    }
}

pub(super) type Change<'a> = &'a dyn Fn(&dyn MapStore) -> uxdp_maps::Result<()>;

/// A map with slots. It is read here, and written through a function that changes one key on both sides.
pub(super) struct Mirrored<F>(pub Map, pub F);

impl<F: Fn(&[u8], Change<'_>) -> uxdp_maps::Result<()> + Send + Sync> MapStore for Mirrored<F> {
    fn def(&self) -> &MapDef {
        self.0.def()
    }

    fn lookup(&self, key: &[u8], value: &mut [u8], flags: u64) -> uxdp_maps::Result<()> {
        self.0.lookup(key, value, flags)
    }

    fn update(&self, key: &[u8], value: &[u8], flags: u64) -> uxdp_maps::Result<()> {
        self.1(key, &|map| map.update(key, value, flags))
    }

    fn delete(&self, key: &[u8]) -> uxdp_maps::Result<()> {
        self.1(key, &|map| map.delete(key))
    }

    fn take(&self, key: &[u8], value: &mut [u8], flags: u64) -> uxdp_maps::Result<()> {
        self.0.take(key, value, flags)
    }

    fn freeze(&self) -> uxdp_maps::Result<()> {
        self.1(&[0; 4], &|map| map.freeze())
    }

    fn write_part(&self, offset: usize, bytes: &[u8]) -> uxdp_maps::Result<()> {
        self.0.write_part(offset, bytes)
    }

    fn entries(&self, visit: Visit<'_>) -> uxdp_maps::Result<()> {
        self.0.entries(visit)
    }
}
