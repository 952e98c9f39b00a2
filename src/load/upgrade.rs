//! Both sides of an upgrade: what a running instance hands over, and how a new object takes that.

use std::collections::BTreeMap;

use uxdp_control::state::{self, Catalogue};
use uxdp_control::{Client, Legacy, MapStatus, Status};
use uxdp_core::Plain;
use uxdp_dataplane::Telemetry;
use uxdp_maps::lock;

use crate::{Error, Loaded, Object, Result};

/// The instance that an object upgrades.
pub(crate) enum Predecessor {
    /// It has these maps to hand over.
    Running(Client, Vec<String>),
    /// It had to end before the load, to give up its pinned files.
    Retired(Box<Status>),
}

/// The names of an instance's maps whose entries the object is to get. An error if one does not fit.
fn wanted(object: &Object, maps: &[MapStatus]) -> Result<Vec<String>> {
    let mut names = Vec::new();
    for spec in
        object.file.maps.iter().filter(|spec| spec.data.is_none() && !object.reset.contains(&spec.name))
    {
        let (Some(old), new) = (maps.iter().find(|map| map.name == spec.name), spec.def()) else { continue };
        if (&*old.kind, old.key_size, old.value_size) != (new.kind.name(), new.key_size, new.value_size)
            || old.max_entries > new.max_entries
        {
            return Err(Error::invalid(format!(
                "map `{0}` does not match: it has type {1}, {2}-byte keys, {3}-byte values and capacity {4}, and would be {5}; to start it empty, use `--reset {0}`",
                Plain(&spec.name),
                Plain(&old.kind),
                old.key_size,
                old.value_size,
                old.max_entries,
                new.describe()
            )));
        }
        names.push(spec.name.clone());
    }
    Ok(names)
}

impl Predecessor {
    /// Finds the instance that the object upgrades, if any, and checks that it can.
    pub fn for_load(object: &Object) -> Result<Option<Self>> {
        let Some(name) = &object.upgrades else { return Ok(None) };
        let client = Client::connect(Some(name))?;
        let status = client.status()?;
        #[cfg(feature = "af-xdp")]
        let is_kept = object.kept.is_some();
        #[cfg(not(feature = "af-xdp"))]
        let is_kept = false;
        let why = match (&status.programs, &status.fallback) {
            (Some(_), _) => {
                "it is one of `uxdp exec`; stop it, and the next `uxdp exec` takes its programs up"
            }
            (_, Some(_)) if !is_kept => {
                "the kernel is its fallback, and has its maps; add `--on-exit kernel`"
            }
            (_, Some(_)) => return Ok(Some(Self::Running(client, Vec::new()))),
            _ if object.pin_folder.is_none() => {
                return Ok(Some(Self::Running(client, wanted(object, &status.maps)?)));
            }
            _ => {
                // All that can fail without the files has its chance while the instance still runs.
                wanted(object, &status.maps).and_then(|_| object.by_itself().load())?;
                return Ok(Some(Self::Retired(Box::new(client.retire(Vec::new())?.0.status))));
            }
        };
        Err(Error::invalid(format!("cannot upgrade instance `{}`: {why}", Plain(name))))
    }
}

impl Loaded {
    /// Has the instance that this object upgrades end, and takes its maps and its counts.
    pub(crate) fn succeed(&self, telemetry: &Telemetry) -> Result<()> {
        let (Legacy { status, variables }, state) = match lock(&self.0.predecessor).take() {
            None => return Ok(()),
            Some(Predecessor::Retired(status)) => {
                (Legacy { status: *status, variables: BTreeMap::new() }, Vec::new())
            }
            Some(Predecessor::Running(client, maps)) => client.retire(maps)?,
        };
        status.add_to(telemetry);
        let object = &self.0.object;
        for global in object.file.globals.iter().filter(|global| !object.assigned.contains(&global.name)) {
            let (section, value) = (
                &self.specs()[global.map],
                variables.get(&global.name).filter(|value| value.len() == global.size),
            );
            if let Some(value) = value.filter(|_| !section.frozen && !object.reset.contains(&section.name)) {
                // A lock or a timer refuses this.
                _ = self.map(&section.name)?.store.write_part(global.offset, value);
            }
        }
        if !state.is_empty()
            && let Err(error) = self.load_state(&state)
        {
            let rescue = std::env::temp_dir().join(format!("uxdp-state-{}.json", std::process::id()));
            let saved = std::fs::File::create_new(&rescue)
                .and_then(|mut file| std::io::Write::write_all(&mut file, &state));
            let fate = saved.map_or_else(
                |error| format!("cannot be saved: {error}"),
                |()| format!("is in {}", rescue.display()),
            );
            return Err(Error::invalid(format!(
                "the old instance has ended, and its interfaces drop their traffic. Its state does not load ({error}), and {fate}"
            )));
        }
        Ok(())
    }

    /// The values of its variables, and the state of these maps, unless the kernel keeps them.
    pub(crate) fn legacy(&self, status: Status, maps: &[String]) -> Result<(Legacy, Vec<u8>)> {
        let (mut variables, mut state) = (BTreeMap::new(), Vec::new());
        if self.0.backend.is_userspace() {
            for (index, spec) in
                self.specs().iter().enumerate().filter(|(_, spec)| spec.data.is_some() && !spec.frozen)
            {
                let bytes = self.map(&spec.name)?.get(&[0; 4])?.unwrap_or_default();
                let value = |(name, offset, size): (&str, usize, usize)| {
                    Some((name.into(), bytes.get(offset..offset + size)?.into()))
                };
                variables.extend(self.0.object.variables(index).into_iter().filter_map(value));
            }
            let wanted =
                Vec::from_iter(self.stateful().into_iter().filter(|map| maps.contains(&map.spec.name)));
            state::dump(&wanted, &mut state).map_err(Error::system("write the map state"))?;
        }
        Ok((Legacy { status, variables }, state))
    }
}
