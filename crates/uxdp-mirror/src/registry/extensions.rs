//! Programs whose functions others replace, as libxdp has them replace those of its dispatcher.
//!
//! The kernel's links say which. uxdp runs them all as one program.

use std::collections::BTreeMap;
use std::sync::Arc;

use uxdp_core::Part;
use uxdp_core::kernel::KernelProgram;

use super::{Changes, Registry, ServedProgram};
use crate::kernel;

/// The id of the extension for each function that has one, by where the function starts.
type Extensions = BTreeMap<usize, u32>;

pub struct Extended {
    pub(super) extensions: Extensions,
    /// The program as it was loaded.
    base: Arc<ServedProgram>,
    /// The one program, as the kernel has verified it.
    pub(super) linked: Arc<KernelProgram>,
}

impl ServedProgram {
    fn base(self: &Arc<Self>) -> &Arc<Self> {
        self.extended.as_ref().map_or(self, |extended| &extended.base)
    }

    /// The programs that replace or trace its functions, as the kernel has them now.
    pub(super) fn attached(self: &Arc<Self>, links: &[kernel::TracingLink]) -> Extensions {
        let functions = &self.base().compilation.program().functions;
        let place = |link: &kernel::TracingLink| {
            Some((functions.iter().find(|info| info.type_id == link.function)?.start as usize, link.program))
        };
        links.iter().filter(|link| link.target == self.id).filter_map(place).collect()
    }

    fn part(&self) -> Part<'_, u32> {
        Part {
            program: self.compilation.program(),
            maps: self.maps.iter().map(|map| map.description.id).collect(),
        }
    }
}

impl Registry {
    /// The program with the extensions that it has now. If uxdp cannot run those, it is [unfit](Self::mark_unfit).
    pub fn with_extensions(&self, program: Arc<ServedProgram>) -> Option<Arc<ServedProgram>> {
        if program.compilation.program().functions.len() < 2 {
            return Some(program);
        }
        let wanted = program.attached(&kernel::tracing_links());
        if program.extended.as_ref().map_or(wanted.is_empty(), |present| present.extensions == wanted) {
            return Some(program);
        } else if self.is_unfit(program.id) {
            return None;
        }
        self.changes().extend(program.base(), wanted).inspect_err(|why| self.mark_unfit(program.id, why)).ok()
    }
}

impl Changes<'_> {
    fn extend(
        &self,
        base: &Arc<ServedProgram>,
        extensions: Extensions,
    ) -> Result<Arc<ServedProgram>, String> {
        self.registry.program(base.id).ok_or("it has moved to the kernel")?;
        let take_up = |(start, id): (&usize, &u32)| {
            Ok((
                *start,
                self.take_up(*id).map_err(|why| format!("a program extends or traces it, and {why}"))?,
            ))
        };
        let programs = extensions.iter().map(take_up).collect::<Result<Vec<_>, String>>()?;
        let parts = programs.iter().map(|(start, program)| (*start, program.part())).collect();
        let (whole, ids) = base.part().extend(&parts).map_err(|error| error.to_string())?;
        let (linked, compilation, maps) = self.build(base.id, whole, &ids)?;
        let served = Arc::new(ServedProgram {
            id: base.id,
            real: base.real.clone(),
            compilation,
            maps,
            dispatch: base.dispatch.clone(),
            record: base.record.clone(),
            extended: Some(Extended { extensions, base: base.clone(), linked }),
        });
        self.add_program(served.clone());
        Ok(served)
    }
}
