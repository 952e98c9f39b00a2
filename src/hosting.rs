//! Programs and maps that come from another loader, with no object file. `uxdp-exec` builds on this.

use std::sync::{Arc, OnceLock};

use uxdp_core::btf::Btf;
use uxdp_core::{MapSpec, ObjectFile, Verified};
#[cfg(any(feature = "af-xdp", feature = "dpdk"))]
pub use uxdp_io::{Forecast, Interface, Occupant, Stripping, has_multi_buffer};
use uxdp_maps::Target;
use uxdp_vm::Services;

use crate::engine::{Executable, Recipe};
use crate::loaded::Prepared;
use crate::maps::Map;
pub use crate::workers::{Ledger, Plane, check_cpus, default_cpu};
use crate::{Error, Loaded, Object, Program, Result, Runner};

fn assemble(file: ObjectFile, maps: Vec<uxdp_maps::Map>) -> Loaded {
    let maps = maps.into_iter().map(Ok).collect();
    Loaded::assemble(Object::new(file, &[]), maps, Arc::default(), None, Vec::new())
}

/// Has the kernel verify a simple program, to learn if it would any. It names a map as uxdp
/// does, by an index, which Linux takes since 5.14.
pub fn try_verifier() -> Result<()> {
    let mut code = uxdp_core::asm::Assembler::default();
    code.map(1, 0).set(0, crate::Action::Pass as i32).exit();
    let maps = vec![MapSpec::new("uxdp_probe", uxdp_maps::MapDef::new(uxdp_maps::MapKind::Array, 4, 4, 1))];
    let program =
        uxdp_core::Relocated { name: "uxdp_probe".into(), insns: code.finish(), maps, ..Default::default() };
    uxdp_core::kernel::verify(program).map(drop).map_err(Error::from_load)
}

/// Compiles a program, with one of `maps` for each of its own.
pub fn compile(verified: Verified, maps: Vec<uxdp_maps::Map>) -> Result<Program> {
    let (loaded, source) = (assemble(ObjectFile::default(), Vec::new()), (*verified).clone());
    if source.maps.len() != maps.len()
        || !source.maps.iter().zip(&maps).all(|(spec, map)| spec.describes(map))
    {
        return Err(Error::invalid("a map is not of the shape that the program was verified with"));
    }
    let executable = Executable::native(&loaded.0.object, &source, Recipe::Bytecode(verified), maps.clone())?;
    Ok(Program { loaded, prepared: Arc::new(Prepared { source, maps, executable, callee: OnceLock::new() }) })
}

/// Starts what a program will need in the calling thread's network namespace.
pub fn prepare(program: &Program, services: &Services) -> std::io::Result<()> {
    services.prepare(&program.prepared.source)
}

/// A runner with these timers and routes.
pub fn runner(program: &Program, cpu: u32, services: Arc<Services>) -> Result<Runner> {
    Runner::new(program.clone(), Some(cpu), services)
}

/// The address and target of a program array's slot for this program.
pub fn callee(program: &Program) -> Result<(usize, Target)> {
    program.callee()
}

/// What a `DEVMAP` or `CPUMAP` entry holds for this program.
pub fn destination(program: &Program) -> Target {
    program.prepared.clone()
}

/// A handle that reads and writes a map by its types. The map must have no slots, which dropping it would empty.
pub fn typed(spec: MapSpec, btf: Option<Arc<Btf>>, raw: uxdp_maps::Map) -> Map {
    let mut file = ObjectFile::default();
    (file.maps, file.btf) = (vec![spec], btf);
    Map::named(assemble(file, vec![raw.clone()]), raw, 0)
}
