//! The programs that uxdp runs for the kernel's, and taking up those that it has not seen loaded.

use std::sync::Arc;

use uxdp_core::kernel::KernelProgram;
use uxdp_core::{Plain, Relocated, Result};

use super::{Changes, Compilation, Extended};
use crate::dispatch::DispatchTable;
use crate::maps::ServedMap;
use crate::record::Record;
use crate::{kernel, matching};

pub struct ServedProgram {
    /// That of the kernel's program which stands for it, on a hook or in a slot.
    pub id: u32,
    /// If that has steering code or a prologue, the program alone, as the kernel has verified it.
    pub real: Option<Arc<KernelProgram>>,
    pub compilation: Compilation,
    pub maps: Vec<Arc<ServedMap>>,
    /// The table through which it finds sockets, if it can be on a hook.
    pub dispatch: Option<Arc<DispatchTable>>,
    pub record: Option<Arc<Record>>,
    /// If other programs replace some of its functions. The compilation and the maps are then those of them all.
    pub extended: Option<Extended>,
}

/// A program in the kernel, the same in uxdp, and its maps.
type Built = (Arc<KernelProgram>, Compilation, Vec<Arc<ServedMap>>);

impl ServedProgram {
    pub fn name(&self) -> &str {
        &self.compilation.program().name
    }

    /// What the kernel can run in the place of its executable.
    pub fn kernel_copy(&self) -> Option<&Arc<KernelProgram>> {
        self.extended.as_ref().map(|extended| &extended.linked).or(self.real.as_ref())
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

    /// Takes over the maps with these ids, has the kernel verify a program with them, and compiles it.
    pub(super) fn build(&self, id: u32, mut program: Relocated, ids: &[u32]) -> Result<Built, String> {
        let failed = |error: &dyn std::fmt::Display| error.to_string();
        ids.iter().zip(&program.maps).for_each(|(id, spec)| self.suggest_template(*id, spec));
        let maps = self.adoption(Some(id)).adopt_all(ids)?;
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
        let verified = unsafe { real.vouch_for(program) };
        let executable =
            self.registry.engine.compile(verified, maps.iter().map(|map| map.raw.clone()).collect());
        Ok((real.into(), executable.map_err(|error| failed(&error))?.into(), maps))
    }

    /// Starts to serve a program that is in the kernel already, unless it is served.
    pub fn take_up(&self, id: u32) -> Result<Arc<ServedProgram>, String> {
        if let Some(program) = self.registry.program(id) {
            return Ok(program);
        }
        let failed = |error: &dyn std::fmt::Display| error.to_string();
        let record = Record::of(id).map_err(|error| failed(&error))?;
        if record.as_ref().is_some_and(Record::is_in_kernel) {
            return Err(format!("program {id} has moved to the kernel"));
        }
        let (program, ids) = self.identify(id, record.as_ref())?;
        let (real, compilation, maps) = self.build(id, program, &ids)?;
        let dispatch = record
            .as_ref()
            .and_then(|record| self.registry.reopened.lock().get(&record.owner().table?).cloned());
        let (real, record) = (Some(real), record.map(Arc::new));
        let served =
            Arc::new(ServedProgram { id, real, compilation, maps, dispatch, record, extended: None });
        self.add_program(served.clone());
        Ok(served)
    }
}
