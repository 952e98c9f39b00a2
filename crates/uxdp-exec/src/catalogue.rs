//! The served maps as `uxdp map` sees them. A dump of them all loads into the object that they came from.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use uxdp_control::state::{Catalogue, Held, MapOwner, TypedMap};
use uxdp_core::btf::Kind;
use uxdp_core::kernel::sys;
use uxdp_core::{Error, Plain, Result};
use uxdp_maps::{MapKind, Storage};
use uxdp_mirror::{Holding, Mirror, ServedMap, kernel};

/// The served maps, by name. One that has no name of its own is `NAME#ID`.
pub struct Labelled {
    mirror: Arc<Mirror>,
    pub maps: Vec<(String, Arc<ServedMap>)>,
}

/// Tells what the slots of a map hold.
struct Slots(Arc<Mirror>, MapKind);

/// Whether the object of one of the programs declares a map, which a control plane has otherwise made by itself.
fn is_declared(mirror: &Mirror, map: &ServedMap) -> bool {
    let programs = mirror.registry.programs();
    let mut types = programs
        .iter()
        .filter_map(|program| program.compilation.program().btf.as_deref())
        .flat_map(|btf| btf.types());
    types.any(|ty| {
        ty.kind() == Kind::Variable && kernel::name(&sys::object_name(ty.name())) == map.description.name
    })
}

impl MapOwner for Slots {
    fn held(&self, _: &[u8], value: &[u8]) -> Option<Held> {
        let (Self(mirror, kind), registry) = (self, &self.0.registry);
        if !kind.holds_maps() {
            return Some(Held::Program(registry.program(kernel::program_in(*kind, value)?)?.name().into()));
        }
        let inner = registry.map(bytemuck::pod_read_unaligned(value))?;
        Some(if is_declared(mirror, &inner) { Held::Named } else { Held::Inner }(inner.typed(inner.name())))
    }
}

impl Labelled {
    pub fn new(mirror: &Arc<Mirror>) -> Self {
        let (maps, mut counts) = (mirror.registry.maps(), HashMap::<String, usize>::new());
        maps.iter().for_each(|map| *counts.entry(map.name().into()).or_default() += 1);
        let label = |map: Arc<ServedMap>| match map.name() {
            name if counts[name] == 1 && !name.is_empty() => (name.into(), map),
            name => (format!("{name}#{}", map.description.id), map),
        };
        Self { mirror: mirror.clone(), maps: maps.into_iter().map(label).collect() }
    }

    /// Whether a program array leads only to programs of its users' own object.
    fn stays_in_object(&self, array: &Arc<ServedMap>) -> bool {
        let (registry, slots) = (&self.mirror.registry, array.description.slots().unwrap_or_default());
        let mut users = registry.programs();
        users.retain(|program| program.maps.iter().any(|map| Arc::ptr_eq(map, array)));
        let is_own = |name: &str| {
            users
                .iter()
                .filter_map(|user| user.compilation.program().btf.as_ref())
                .any(|btf| btf.find(Kind::Function, name).is_some())
        };
        let callee =
            |(_, value): &(_, Vec<u8>)| registry.program(kernel::program_in(MapKind::ProgArray, value)?);
        slots.iter().all(|slot| callee(slot).is_some_and(|program| is_own(program.name())))
    }
}

impl Catalogue for Labelled {
    fn find(&self, name: &str) -> Result<TypedMap> {
        // The kernel keeps only the start of a name.
        let short = kernel::name(&sys::object_name(name));
        let is_meant = |(label, map): &&(String, Arc<ServedMap>)| {
            [name, &short].contains(&label.as_str())
                || name == format!("{}#{}", map.name(), map.description.id)
        };
        match self.maps.iter().find(is_meant) {
            Some((_, map)) if matches!(map.holding, Holding::Slots | Holding::Events) => {
                Err(Error::Invalid(format!(
                    "the kernel has the contents of {map}; reach them with `uxdp exec -- bpftool map ... id {}`",
                    map.description.id
                )))
            }
            Some((label, map)) => Ok(map.typed(label)),
            None => Err(Error::NotFound(format!(
                "there is no map `{}`; the instance has: {}",
                Plain(name),
                uxdp_core::name_list(self.maps.iter().map(|(label, _)| label))
            ))),
        }
    }

    fn all(&self) -> Vec<TypedMap> {
        let is_here = |map: &ServedMap| !matches!(map.holding, Holding::Slots | Holding::Events);
        self.maps.iter().filter(|(_, map)| is_here(map)).map(|(label, map)| map.typed(label)).collect()
    }

    /// A map that was made for a slot stands in that slot, as it does in an object's state.
    fn stateful(&self) -> Vec<TypedMap> {
        let inner: HashSet<_> = self
            .maps
            .iter()
            .filter_map(|(_, map)| kernel::inner_maps(map.description.id))
            .flatten()
            .collect();
        let typed =
            |(label, map): &(String, Arc<ServedMap>)| {
                let (typed, kind) = (map.typed(label), map.def().kind);
                if map.holding != Holding::Slots {
                    let is_nested = inner.contains(&map.description.id) && !is_declared(&self.mirror, map);
                    return (!typed.spec.frozen
                        && !is_nested
                        && !matches!(kind.storage(), Storage::Ring | Storage::Bloom))
                    .then_some(typed);
                }
                let has_entries = map.description.slots().is_ok_and(|slots| !slots.is_empty());
                let (store, owner) =
                    (Arc::new(map.description.open().ok()?), Arc::new(Slots(self.mirror.clone(), kind)));
                (has_entries && (kind != MapKind::ProgArray || self.stays_in_object(map)))
                    .then_some(TypedMap { store, owner: Some(owner), ..typed })
            };
        self.maps.iter().filter_map(typed).collect()
    }
}
