//! Takes up the programs that an earlier instance of the same name has left in the kernel.

use std::sync::Arc;

use uxdp_core::{Error, Plain, Result};
use uxdp_mirror::{DispatchTable, KernelBacked, Record};

use crate::Options;
use crate::instance::Instance;

/// Takes over a program's dispatch table, unless that has been done for another program.
fn reopen_table(instance: &Instance, record: &Record) -> Result<(), String> {
    let mut tables = instance.mirror.registry.reopened.lock();
    if let Some(ids) = record.owner().table.filter(|ids| !tables.contains_key(ids)) {
        tables.insert(ids, Arc::new(DispatchTable::reopen(ids).map_err(|error| error.to_string())?));
    }
    Ok(())
}

/// A new instance, which serves what an earlier one with this socket has left.
pub fn start(mut options: Options, socket: String) -> Result<Instance> {
    let (moved, survivors): (Vec<_>, Vec<_>) =
        uxdp_mirror::survivors(&socket).into_iter().partition(|(_, record)| record.is_in_kernel());
    let latest = survivors.last().map(|(_, record)| record.owner());
    if let Some((_, earlier)) = latest.and_then(|owner| owner.instance.clone()) {
        options =
            options.or(serde_json::from_value(earlier).map_err(|error| Error::invalid(error.to_string()))?);
    }
    let instance = Instance::new(options, socket, latest.and_then(|owner| owner.switch))?;
    for (id, record) in moved {
        let (name, reason) = (record.name().into(), "an earlier instance has moved it there".into());
        instance.mirror.registry.add_kernel_backed(id, KernelBacked { name, reason, real: None });
    }
    // An orderly end leaves no interface on a table.
    let was_cut_off = survivors
        .iter()
        .filter_map(|(_, record)| record.owner().table)
        .any(|[_, targets, _]| DispatchTable::has_target(targets, None));
    let succeeds = |id: u32, record: &Record, outcome: Result<(), String>| {
        if let Err(why) = &outcome
            && uxdp_mirror::kernel::is_xdp(id)
        {
            log::warn!("program `{}` of an earlier instance is not taken up: {why}", Plain(record.name()));
        }
        outcome.is_ok()
    };
    // All tables come first, because taking up one program takes up those in its maps.
    let has_table = |(id, record): &&(u32, Record)| match record.owner().switch == instance.owner.switch {
        true => succeeds(*id, record, reopen_table(&instance, record)),
        false => succeeds(*id, record, Err("it was loaded with another --on-exit; load it again".into())),
    };
    for (id, record) in Vec::from_iter(survivors.iter().filter(has_table)) {
        succeeds(*id, record, instance.mirror.registry.changes().take_up(*id).map(drop));
    }
    instance.mirror.registry.reopened.lock().clear();
    if was_cut_off && instance.options.falls_back {
        log::warn!(
            "the last instance died, and the kernel has run its programs since; this one takes them up"
        );
    } else if was_cut_off {
        log::warn!(
            "the last instance died, and its programs have not run since; this one takes them up, \
             with what control planes wrote in their maps, but without what the programs did"
        );
    }
    if !survivors.is_empty() {
        instance.mirror.registry.switch.iter().for_each(|switch| switch.set_afterwards(None));
        instance.search();
    }
    uxdp_mirror::orphans().iter().for_each(|orphan| log::warn!("{orphan}; {}", orphan.remedy()));
    Ok(instance)
}
