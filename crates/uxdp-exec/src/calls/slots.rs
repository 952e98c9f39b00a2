//! Changes to maps whose values are descriptors. The kernel's map takes each first, and so checks
//! it and keeps what it names alive.

use std::os::fd::OwnedFd;

use uxdp_core::Plain;
use uxdp_core::kernel::sys::{self, Element, address};
use uxdp_maps::{Collector, MapKind, Result};
use uxdp_mirror::errno;
use uxdp_mirror::kernel::{self, Description};
use uxdp_mirror::{Node, ServedMap};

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
        let mut changes = Some(self.registry().changes());
        // What uxdp cannot have must not get into the kernel's map either.
        let fitness = changes.iter().try_for_each(|changes| match &named {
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
        });
        if let Err(why) = fitness {
            changes = None;
            let reason = format!("its {map} is to hold what uxdp cannot have: {why}");
            self.make_way(vec![Node::Map(map.description.id)], &reason, || Err(why))
                .map_err(|why| self.refuse(why))?;
        }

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
        changes
            .filter(|_| !is_slow)
            .map_or(Ok(()), |changes| changes.mirror(map, key))
            .map_err(|why| self.refuse(why))?;
        // As in the kernel, no program still has the old inner map when the call returns.
        if kind.holds_maps() {
            Collector::local().map_err(errno)?.synchronise();
        }
        Ok(())
    }

    /// Before these values go into a map that uxdp does not serve: if a program uses that in the kernel, they must be there too.
    pub(super) fn check_slots(&self, outer: &OwnedFd, values: u64, count: u32) -> Result<()> {
        let id = kernel::id(outer).map_err(errno)?;
        let Ok(Description { shape, name, .. }) = Description::of(id) else { return Ok(()) };
        // The descriptor is a value's last word, but for a device or CPU that has no program.
        let words = shape.def.value_size as usize / 4;
        if shape.def.kind.holds_destinations() && words < 2 {
            return Ok(());
        }
        let mut numbers = vec![0u32; count.min(MAX_CHECKED) as usize * words];
        let readable = self.caller.read_some(values, bytemuck::cast_slice_mut(&mut numbers)) / 4;
        let node = |value: &[u32]| {
            let fd = self.descriptor(*value.last()?).ok()??;
            kernel::map_id(&fd).map(Node::Map).or_else(|| kernel::program_id(&fd).map(Node::Program))
        };
        let seeds = Vec::from_iter(numbers[..readable].chunks_exact(words).filter_map(node));
        if self.registry().group(seeds.clone()).is_empty() {
            return Ok(());
        }
        let users = self.registry().changes().kernel_users(None);
        let Err(split) = users.check(id, &name) else { return Ok(()) };
        let why = format!(
            "map `{}` holds it or one of its maps, and a program uses that in the kernel",
            Plain(&name)
        );
        self.make_way(seeds, &why, || Err(split)).map_err(|why| self.refuse(why))
    }
}
