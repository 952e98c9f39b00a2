//! Runs instrumented builds in place of the programs for a while, and gathers their counts.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, TryLockError};

use serde::{Deserialize, Serialize};
use uxdp_core::{Error, Hook, Result};
use uxdp_vm::edges::Instrumented;
use uxdp_vm::{Executable, Listing};

use crate::DataPlane;

/// One instrumented program.
#[derive(Serialize, Deserialize)]
pub struct Counted {
    /// The program.
    pub listing: Listing,
    /// The number of its first probe. Each instruction has one for each [`Edge`](uxdp_vm::edges::Edge).
    pub first_probe: usize,
    /// The names of each lookup's maps, by its position.
    pub lookups: BTreeMap<usize, String>,
}

/// What instrumented programs have counted.
#[derive(Serialize, Deserialize)]
pub struct PathCounts {
    /// In the order of their probes.
    pub programs: Vec<Counted>,
    /// How often each probe was passed.
    pub probes: Vec<u64>,
    /// Each path's probes and then its result, and its packets.
    pub paths: Vec<(Box<[u32]>, u64)>,
    /// The packets on further paths.
    pub unlisted: u64,
    /// Whether a program was replaced or attached, after which its packets were not counted.
    pub is_partial: bool,
}

/// Counts while `wait` runs. `programs` are all that the workers may reach, also by tail calls and
/// redirects. One that is replaced meanwhile is counted until then.
pub fn count_paths(
    dataplanes: impl Fn() -> Vec<Arc<DataPlane>>,
    mut programs: Vec<Arc<Executable>>,
    wait: impl FnOnce() -> Result<()>,
) -> Result<PathCounts> {
    static COUNTING: Mutex<()> = Mutex::new(());
    let _alone = match COUNTING.try_lock() {
        Err(TryLockError::WouldBlock) => {
            return Err(Error::invalid("another command is counting its paths; wait for that"));
        }
        other => other,
    };
    let pipelines: Vec<_> = dataplanes().iter().flat_map(|dataplane| dataplane.pipelines()).collect();
    let is_installed =
        |program: &Arc<Executable>| pipelines.iter().any(|own| Arc::ptr_eq(&own.executable, program));
    programs.sort_by_key(|program| (!is_installed(program), program.program().name.clone()));
    let (mut all, mut counted) = (Instrumented::default(), Vec::new());
    for executable in &programs {
        let (program, is_installed) = (executable.program(), is_installed(executable));
        let probes =
            executable.instrument(is_installed || program.attach_type.hook != Hook::Interface, &mut all)?;
        counted.extend(probes.map(|(first_probe, lookups)| Counted {
            listing: Listing::of(program),
            first_probe,
            lookups,
        }));
    }
    drop(pipelines);

    let (all, mut is_partial) = (Arc::new(all), false);
    let add = |dataplane: &Arc<DataPlane>| {
        dataplane.reinstall(|pipeline| pipeline.instrumented = Some(all.clone()))
    };
    let waited = dataplanes().iter().try_for_each(add).and_then(|()| wait());
    // Each runner adds its counts to the totals as it is replaced.
    dataplanes().iter().try_for_each(|dataplane| {
        dataplane.reinstall(|pipeline| is_partial |= pipeline.instrumented.take().is_none())
    })?;
    let totals = waited.map(|()| all.take_totals())?;
    let paths = totals.paths.into_iter().collect();
    Ok(PathCounts { programs: counted, probes: totals.probes, paths, unlisted: totals.unlisted, is_partial })
}
