//! Foretells which of an object's programs `uxdp exec` would leave to the kernel.

use std::collections::BTreeMap;

use uxdp_maps::{MapKind, Storage, flags};

use crate::{MapSpec, ObjectFile, Relocated};

/// Whether one side of the kernel's boundary must have all the programs that use a map.
fn is_indivisible(spec: &MapSpec) -> bool {
    let is_mapped =
        (spec.data.is_some() || spec.def().flags & flags::MMAPABLE != 0) && !spec.def().has_special_fields();
    !is_mapped && spec.def().kind.storage() != Storage::Ring
}

fn own_reason(program: &Relocated, is_unsupported: bool) -> Option<String> {
    let sockets = program.maps.iter().find(|spec| spec.def().kind == MapKind::XskMap);
    match sockets {
        _ if is_unsupported => Some("it uses what uxdp lacks".into()),
        Some(map) => Some(format!("it redirects to an application's sockets, in `{}`", map.name)),
        None => program.asks_for_hints().then(|| "it asks its driver for receive metadata".into()),
    }
}

/// The reason for each XDP program that would run in the kernel. `is_unsupported` tells which have failed to load.
pub fn in_kernel(file: &ObjectFile, is_unsupported: impl Fn(&str) -> bool) -> BTreeMap<String, String> {
    let mut reasons = BTreeMap::new();
    for (index, (_, member)) in file.members("").into_iter().enumerate() {
        let rename = |name: &str| file.name_in_bundle(index, name);
        let own = of_one(member, |name| is_unsupported(&rename(name)));
        reasons.extend(own.into_iter().map(|(name, reason)| (rename(&name), reason)));
    }
    reasons
}

fn of_one(file: &ObjectFile, is_unsupported: impl Fn(&str) -> bool) -> BTreeMap<String, String> {
    let mut served = Vec::from_iter(file.programs().filter_map(|name| file.relocate(name)?.ok()));
    let (mut pending, mut reasons) = (Vec::from_iter(file.relocate_others()), BTreeMap::new());
    let mut leaves = |program: &Relocated, reason: Option<String>| {
        reason.map(|reason| reasons.insert(program.name.clone(), reason)).is_some()
    };
    pending.extend(
        served.extract_if(.., |program| leaves(program, own_reason(program, is_unsupported(&program.name)))),
    );
    while let Some(other) = pending.pop() {
        let is_shared = |spec: &&MapSpec| {
            is_indivisible(spec) && other.maps.iter().any(|theirs| theirs.name == spec.name)
        };
        let reason =
            |spec: &MapSpec| format!("it shares map `{}` with `{}`, which runs there", spec.name, other.name);
        pending.extend(
            served.extract_if(.., |program| leaves(program, program.maps.iter().find(is_shared).map(reason))),
        );
    }
    reasons
}
