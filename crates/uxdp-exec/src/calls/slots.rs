//! Changes to maps whose values are descriptors. The kernel's map takes each first, and so checks
//! it and keeps what it names alive.

use std::os::fd::OwnedFd;

use uxdp_core::kernel::sys::{self, Element, address};
use uxdp_maps::{Collector, MapKind, Result};
use uxdp_mirror::ServedMap;
use uxdp_mirror::errno;
use uxdp_mirror::kernel::{self, Description};

use super::{Call, number};

/// The most values of a batch that are checked before the kernel gets it.
const MAX_CHECKED: u32 = 1 << 20;

impl Call<'_> {
    /// Stores a value, or without one deletes the key.
    pub(super) fn change_slot(
        &self,
        fd: &OwnedFd,
        map: &ServedMap,
        key: &[u8],
        value: Option<&[u8]>,
        flags: u64,
    ) -> Result<()> {
        let kind = map.def().kind;
        let mut words: Vec<u32> = bytemuck::pod_collect_to_vec(value.unwrap_or_default());
        let named = match &mut words[..] {
            [_, program] if *program as i32 > 0 => self.translate(program)?,
            [only] if !kind.holds_destinations() => self.translate(only)?,
            _ => None,
        };
        // The kernel runs a program that is still being compiled, and uxdp mirrors every slot before it takes over again.
        let is_slow = self.served_program(&named).is_some_and(|program| program.compilation.is_slow());
        let _meanwhile = is_slow.then(|| self.instance().mirror.obstruct("a program is being compiled"));
        let changes = self.registry().changes();
        // What uxdp cannot have must not get into the kernel's map either.
        let fitness = match &named {
            Some(inner) if kind.holds_maps() => {
                kernel::map_id(inner).map_or(Ok(()), |id| match Description::of(id) {
                    Ok(inner)
                        if map.raw.template().is_some_and(|template| template.admits(&inner.shape.def)) =>
                    {
                        changes.adoption(None).check(&inner)
                    }
                    _ => Ok(()),
                })
            }
            Some(program) => {
                kernel::program_id(program).map_or(Ok(()), |id| changes.program_for(map, id).map(drop))
            }
            None => Ok(()),
        };
        fitness.map_err(|why| self.refuse(why))?;

        let (command, flags) =
            if value.is_some() { (sys::MAP_UPDATE_ELEM, flags) } else { (sys::MAP_DELETE_ELEM, 0) };
        let mut attr =
            Element { fd: number(fd), padding: 0, key: address(key), value: address(&*words), flags };
        // SAFETY: the key and the value have the map's sizes.
        let mut change = || unsafe { sys::bpf(command, &mut attr) }.map_err(errno);
        // A device's index is that of the caller's namespace.
        if matches!(kind, MapKind::DevMap | MapKind::DevMapHash) {
            self.caller.impersonate(change)
        } else {
            change()
        }?;
        if !is_slow {
            changes.mirror(map, key).map_err(|why| self.refuse(why))?;
        }
        drop(changes);
        // As in the kernel, no program still has the old inner map when the call returns.
        if kind.holds_maps() {
            Collector::local().map_err(errno)?.synchronise();
        }
        Ok(())
    }

    /// Keeps served maps out of a map of maps that a program uses in the kernel.
    pub(super) fn check_inner_maps(&self, outer: &OwnedFd, values: u64, count: u32) -> Result<()> {
        let mut numbers = vec![0u32; count.min(MAX_CHECKED) as usize];
        let readable = self.caller.read_some(values, bytemuck::cast_slice_mut(&mut numbers)) / 4;
        let served = |number: &u32| self.registry().map(kernel::map_id(self.descriptor(*number).ok()??)?);
        match numbers[..readable].iter().filter_map(served).find(|inner| !inner.holding.can_be_shared()) {
            Some(inner) => {
                let users = self.registry().changes().kernel_users(None);
                users.check(kernel::id(outer).map_err(errno)?, inner.name()).map_err(|why| self.refuse(why))
            }
            None => Ok(()),
        }
    }
}
