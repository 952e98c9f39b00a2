//! The programs that uxdp runs for the kernel's, and taking up those that it has not seen loaded.

use std::sync::Arc;

use uxdp_core::kernel::KernelProgram;
use uxdp_core::{Plain, Relocated, Result};

use super::{Changes, Compilation};
use crate::dispatch::DispatchTable;
use crate::maps::ServedMap;
use crate::record::Record;
use crate::{kernel, matching};

pub struct ServedProgram {
    /// That of the kernel's program which stands for it, on a hook or in a slot.
    pub id: u32,
    /// If that is a steering or a combined program, the program alone, as the kernel has verified it.
    pub real: Option<Arc<KernelProgram>>,
    pub compilation: Compilation,
    pub maps: Vec<Arc<ServedMap>>,
    /// The table through which it finds sockets, if it can be on a hook.
    pub dispatch: Option<Arc<DispatchTable>>,
    pub record: Option<Record>,
}

impl ServedProgram {
    pub fn name(&self) -> &str {
        &self.compilation.program().name
    }

    pub(super) fn real_id(&self) -> Option<u32> {
        kernel::id(self.real.as_ref()?).ok()
    }
}

impl Changes<'_> {
    /// The instructions of the kernel's program, and the ids of its maps: from its record, or from one of the objects.
    fn identify(&self, id: u32, record: Option<&Record>) -> Result<(Relocated, Vec<u32>), String> {
        if let Some(record) = record {
            return Ok((record.program().map_err(|error| error.to_string())?, record.maps().into()));
        }
        let objects = self.registry.objects.lock();
        let whole =
            |found: matching::Match| Some((found.program, found.maps.into_iter().collect::<Option<_>>()?));
        objects.iter().find_map(|file| whole(matching::find(file, id).ok()?)).ok_or_else(|| {
            let name = kernel::program_maps(id).map(|(name, _)| name).unwrap_or_default();
            let remedy =
                if objects.is_empty() { "load it under `uxdp exec`" } else { "name its object with --with" };
            format!("the kernel does not give back the instructions of `{}` (id {id}); {remedy}", Plain(name))
        })
    }

    /// Starts to serve a program that is in the kernel already, unless it is served.
    pub fn take_up(&self, id: u32) -> Result<Arc<ServedProgram>, String> {
        if let Some(program) = self.registry.program(id) {
            return Ok(program);
        }
        let failed = |error: &dyn std::fmt::Display| error.to_string();
        let record = Record::of(id).map_err(|error| failed(&error))?;
        let (mut program, ids) = self.identify(id, record.as_ref())?;
        ids.iter().zip(&program.maps).for_each(|(id, spec)| self.suggest_template(*id, spec));
        let maps = self.adoption(Some(id)).adopt_all(&ids)?;
        program.maps = maps.iter().map(|map| map.spec()).collect();
        let theirs = maps
            .iter()
            .map(|map| map.description.open())
            .collect::<Result<Vec<_>, _>>()
            .map_err(|error| failed(&error))?;
        let program = uxdp_vm::helpers::without_refused(program.unbound(), |program| {
            kernel::load(program, &theirs).map(drop)
        });
        let program = program.map_err(|error| failed(&error))?;
        let real = kernel::load(&program, &theirs).map_err(|error| failed(&error))?;
        // SAFETY: it has just been loaded from this program, with the maps that its specs were read from.
        let executable = self
            .registry
            .engine
            .compile(unsafe { real.vouch_for(program) }, maps.iter().map(|map| map.raw.clone()).collect())
            .map_err(|error| failed(&error))?;
        let dispatch = record
            .as_ref()
            .and_then(|record| self.registry.reopened.lock().get(&record.owner().table?).cloned());
        let served = Arc::new(ServedProgram {
            id,
            real: Some(real.into()),
            compilation: executable.into(),
            maps,
            dispatch,
            record,
        });
        self.add_program(served.clone());
        Ok(served)
    }
}
