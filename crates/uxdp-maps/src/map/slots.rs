//! Maps whose entries name something else: an inner map, a program, or a frame's destination.
//!
//! A slot holds an address in the process that owns the map, so only that process may change one.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};

use crate::layout::{SLOT_SIZE, SLOT_TARGET};
use crate::lock::Caller;
use crate::raw::array;
use crate::raw::slot_target;
use crate::raw::table::check_existence;
use crate::raw::value::copy_words;
use crate::{Destination, Errno, Map, MapKind, Result, Storage, Target, flags};

const MAX_CPU_QUEUE: u32 = 16384;

impl Map {
    /// Stores an inner map, which must match the template.
    pub fn set_inner(&self, key: &[u8], inner: &Map, update_flags: u64) -> Result<()> {
        if !self.template().is_some_and(|template| template.admits(inner.def())) {
            return Err(Errno::INVAL);
        }
        // SAFETY: the address is that of a matching map, which the target keeps mapped.
        unsafe {
            self.set_slot(
                key,
                &inner.id().to_ne_bytes(),
                inner.raw().address(),
                Arc::new(inner.clone()),
                update_flags,
            )
        }
    }

    /// The inner map at `key`.
    pub fn inner(&self, key: &[u8]) -> Option<Map> {
        self.target(key)?.downcast_ref().cloned()
    }

    /// Every inner map.
    pub fn inner_maps(&self) -> Vec<Map> {
        self.targets().values().filter_map(|target| target.downcast_ref().cloned()).collect()
    }

    /// What the slot at `key` refers to.
    pub fn target(&self, key: &[u8]) -> Option<Target> {
        self.targets().get(key).cloned()
    }

    /// Fills a slot. The control plane reads `value` back, and programs follow `address`.
    ///
    /// # Safety
    /// While `target` lives, `address` must be what programs expect in this kind of map.
    pub unsafe fn set_slot(
        &self,
        key: &[u8],
        value: &[u8],
        address: usize,
        target: Target,
        update_flags: u64,
    ) -> Result<()> {
        let def = self.def();
        self.check_write(key)?;
        if !def.kind.is_fd_map() || value.len() != def.value_size as usize || update_flags > flags::EXIST {
            return Err(Errno::INVAL);
        }
        if !self.is_owner() {
            return Err(Errno::XDEV);
        }
        let (_write, mut targets) = (self.begin_write(), self.targets());
        if self.0.keeps_widest_roots.load(SeqCst) {
            target.downcast_ref().map_or(Ok(()), Self::keep_widest_roots)?;
        }
        if def.kind.storage() == Storage::Table {
            let mut slot = [0; SLOT_SIZE as usize];
            slot[..value.len()].copy_from_slice(value);
            slot[SLOT_TARGET as usize..].copy_from_slice(&address.to_ne_bytes());
            // The kernel lets BPF_EXIST add a device.
            let update_flags =
                if def.kind == MapKind::DevMapHash { update_flags & !flags::EXIST } else { update_flags };
            self.raw().store(key, &slot, update_flags, Caller::ControlPlane, self.collector())?;
        } else {
            if !def.kind.holds_destinations() && update_flags != flags::ANY {
                return Err(Errno::INVAL);
            }
            let slot = array::value(self.raw(), array::index(key)).ok_or(Errno::TOOBIG)?;
            check_existence(def.kind != MapKind::XskMap || targets.contains_key(key), update_flags)?;
            // SAFETY: a slot has room for its value.
            unsafe { copy_words(value.as_ptr(), slot.on(0), value.len()) };
            slot_target(slot).store(address as u64, Release);
        }
        let old = targets.insert(key.into(), target);
        drop(targets);
        self.collector().defer_drop(old);
        Ok(())
    }

    /// Stores a device, CPU or socket. A device or queue size of zero empties an array's slot.
    /// `program` comes with the id that the value then holds.
    pub fn set_destination(
        &self,
        key: &[u8],
        value: &[u8],
        program: Option<(u32, Target)>,
        update_flags: u64,
    ) -> Result<()> {
        let kind = self.def().kind;
        self.check_write(key)?;
        if !kind.holds_destinations() || value.len() != self.value_len() {
            return Err(Errno::INVAL);
        }
        let (number, descriptor) =
            (array::index(value), value.get(4..).filter(|rest| !rest.is_empty()).map_or(0, array::index));
        let out_of_range = kind != MapKind::DevMapHash && array::index(key) >= self.def().max_entries;
        match kind {
            _ if update_flags > flags::EXIST => Err(Errno::INVAL),
            _ if out_of_range => Err(Errno::TOOBIG),
            MapKind::DevMap | MapKind::CpuMap if update_flags == flags::NOEXIST => Err(Errno::EXIST),
            MapKind::CpuMap if number > MAX_CPU_QUEUE => Err(Errno::OVERFLOW),
            MapKind::CpuMap if array::index(key) >= crate::possible_cpus() => Err(Errno::NODEV),
            // The second field is a descriptor, which means nothing here.
            _ if descriptor as i32 > 0 && program.is_none() => Err(Errno::BADF),
            MapKind::DevMapHash if number == 0 => Err(Errno::INVAL),
            MapKind::DevMap | MapKind::CpuMap if number == 0 => self.clear_slot(key),
            _ => {
                let (id, program) = program.unzip();
                let stored = [number, id.unwrap_or(0)].map(u32::to_ne_bytes);
                let destination = Arc::new(Destination { number, program });
                let address = Arc::as_ptr(&destination) as usize;
                // SAFETY: programs only test this address for zero, and `RawMap::destination` expects this type.
                unsafe {
                    self.set_slot(
                        key,
                        &stored.as_flattened()[..value.len()],
                        address,
                        destination,
                        update_flags,
                    )
                }
            }
        }
    }

    pub(crate) fn clear_slot(&self, key: &[u8]) -> Result<()> {
        if !self.is_owner() {
            return Err(Errno::XDEV);
        }
        let kind = self.def().kind;
        let mut targets = self.targets();
        if kind.storage() == Storage::Table {
            self.raw().remove(key, Caller::ControlPlane, self.collector())?;
        } else {
            let beyond = if kind.holds_destinations() { Errno::INVAL } else { Errno::TOOBIG };
            let target = slot_target(array::value(self.raw(), array::index(key)).ok_or(beyond)?);
            if target.load(Acquire) == 0 && !kind.holds_destinations() {
                return Err(Errno::NOENT);
            }
            target.store(0, Release);
        }
        let old = targets.remove(key);
        drop(targets);
        self.collector().defer_drop(old);
        Ok(())
    }

    /// Empties every slot, frozen or not. Programs and their arrays keep each other alive until then.
    pub fn clear_slots(&self) {
        let keys: Vec<_> = self.targets().keys().cloned().collect();
        keys.iter().for_each(|key| _ = self.clear_slot(key));
    }
}
