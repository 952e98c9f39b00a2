//! Calls on one element of a map.

use std::os::fd::OwnedFd;

use uxdp_core::kernel::sys::{self, Element, address};
use uxdp_maps::{Errno, Map, MapKind, MapStore, Result, flags, possible_cpus};
use uxdp_mirror::{Holding, ServedMap};
use uxdp_mirror::{Known, Origin};
use uxdp_mirror::{errno, kernel};

use super::{Call, number};
use crate::seccomp::Reply;

/// A per-CPU map's value is only that of the CPU in the flags' upper half, or one for all CPUs.
const ONE_CPU: u64 = 8;
const ALL_CPUS: u64 = 16;

/// A map, as a call with certain flags sees it. The kernel has already accepted those.
#[derive(Clone, Copy)]
pub(super) struct Access<'a> {
    pub map: &'a Map,
    /// The same map, or its replica, which also keeps the kernel's copy.
    pub store: &'a dyn MapStore,
    pub flags: u64,
}

impl<'a> Access<'a> {
    pub fn new(map: &'a ServedMap, flags: u64) -> Self {
        Self { map: &map.raw, store: map.replica.as_deref().map_or(&map.raw, |replica| replica), flags }
    }

    pub fn key_len(self) -> usize {
        self.map.def().key_size as usize
    }

    fn is_single(self) -> bool {
        self.map.def().kind.is_per_cpu() && self.flags & (ONE_CPU | ALL_CPUS) != 0
    }

    pub fn value_len(self) -> usize {
        if self.is_single() { self.map.def().value_size as usize } else { self.map.value_len() }
    }

    pub fn read_flags(self) -> u64 {
        self.flags & flags::LOCK
    }

    /// The part of a whole value that the caller gets.
    pub fn part(self, value: &[u8]) -> &[u8] {
        let cpu = if self.is_single() { (self.flags >> 32) as usize } else { 0 };
        &value[cpu * self.value_len().next_multiple_of(8)..][..self.value_len()]
    }

    pub fn update(self, key: &[u8], value: &[u8]) -> Result<()> {
        let existence = self.flags & (flags::NOEXIST | flags::EXIST);
        if !self.is_single() {
            self.store.update(key, value, self.flags)
        } else if self.flags & ONE_CPU != 0 {
            self.map.update_on((self.flags >> 32) as u32, key, value, existence)
        } else {
            let mut padded = value.to_vec();
            padded.resize(value.len().next_multiple_of(8), 0);
            self.store.update(key, &padded.repeat(possible_cpus() as usize), existence)
        }
    }
}

impl Call<'_> {
    /// A copy of the call's map descriptor, and what uxdp has of that map.
    pub(super) fn map(&self, number: u32, writes: bool) -> Result<Option<(OwnedFd, Known)>> {
        // Should it be a program's, with the id of a served map, the dry run fails.
        let find = |fd: OwnedFd| {
            let id = kernel::id(&fd).ok()?;
            Some((fd, self.registry().map_for_call(id, writes.then(|| self.caller.thread()))))
        };
        Ok(self.descriptor(number)?.and_then(find))
    }

    /// Whether a call, which may be an update with these flags, is left to the kernel's copy of a map.
    pub(super) fn is_for_kernel(&self, map: &ServedMap, update: Option<u64>) -> bool {
        // A replica copies whole values, so it takes one CPU's as it does any write from outside.
        map.replica.is_some()
            && (!self.registry().is_owner() || update.is_some_and(|flags| flags & ONE_CPU != 0))
    }

    /// Has the kernel check the descriptor's access, the flags, and whether the map is frozen.
    fn dry_run_element(&self, fd: &OwnedFd, attr: Element) -> Result<()> {
        const UNMAPPED: u64 = 1;
        self.require_only::<Element>()?;
        // A deletion wants no value, a map without keys wants no key, and a walk may start without one.
        let needs_key = self.command() == sys::MAP_GET_NEXT_KEY;
        let [key, value] =
            [attr.key != 0 || needs_key, attr.value != 0].map(|is_given| if is_given { UNMAPPED } else { 0 });
        // SAFETY: both addresses are in the page that is never mapped.
        match unsafe { sys::bpf(self.command(), &mut Element { fd: number(fd), key, value, ..attr }) }
            .map_err(errno)
        {
            Ok(_) | Err(Errno::FAULT | Errno::NOENT) => Ok(()),
            Err(errno) => Err(errno),
        }
    }

    pub(super) fn element(&self) -> Result<Reply> {
        let (attr, command) = (self.attr::<Element>(), self.command());
        let is_update = command == sys::MAP_UPDATE_ELEM;
        let is_change = is_update || command == sys::MAP_DELETE_ELEM;
        let needs_key = matches!(command, sys::MAP_DELETE_ELEM | sys::MAP_GET_NEXT_KEY);
        let Some((fd, known)) = self.map(attr.fd, is_change || command == sys::MAP_LOOKUP_AND_DELETE_ELEM)?
        else {
            return Ok(Reply::Continue);
        };
        match known {
            Known::Served(map) => match map.holding {
                Holding::Slots if is_change && self.is_urgent => return Ok(Reply::Later),
                Holding::Slots if is_change => {
                    self.dry_run_element(&fd, attr)?;
                    let key = self.caller.read(attr.key, map.def().key_size as usize)?;
                    let value =
                        is_update.then(|| self.caller.read(attr.value, map.raw.value_len())).transpose()?;
                    self.change_slot(&fd, &map, &key, value.as_deref(), attr.flags)
                }
                Holding::Own if is_update && map.def().kind == MapKind::BloomFilter => {
                    self.add_member(&fd, &map.raw, attr)
                }
                Holding::Own if self.is_for_kernel(&map, is_update.then_some(attr.flags)) => {
                    return Ok(Reply::Continue);
                }
                Holding::Own if map.def().key_size > 0 || !needs_key => self.own_element(&fd, &map, attr),
                Holding::Events if is_update => {
                    let stored = self.caller.read(attr.value, 1).unwrap_or_default();
                    stored
                        .iter()
                        .for_each(|descriptor| self.caller.perf_rings.note(&self.caller, *descriptor));
                    return Ok(Reply::Continue);
                }
                _ => return Ok(Reply::Continue),
            },
            Known::Origin(Origin::Members(copy)) if is_update => self.add_member(&fd, &copy, attr),
            _ if is_update && kernel::has_slots(&fd) => {
                return if self.is_urgent {
                    Ok(Reply::Later)
                } else {
                    self.check_slots(&fd, attr.value, 1).map(|()| Reply::Continue)
                };
            }
            _ => return Ok(Reply::Continue),
        }
        .map(|()| Reply::Done)
    }

    /// Adds a value to a bloom filter on both sides, for it can never be copied from one to the other.
    fn add_member(&self, fd: &OwnedFd, copy: &Map, attr: Element) -> Result<()> {
        self.dry_run_element(fd, attr)?;
        let value = self.caller.read::<u8>(attr.value, copy.value_len())?;
        let mut own = Element { fd: number(fd), key: 0, value: address(&*value), ..attr };
        // SAFETY: the value has the map's size, and there is no key.
        unsafe { sys::bpf(sys::MAP_UPDATE_ELEM, &mut own) }.map_err(errno)?;
        copy.update(&[], &value, attr.flags)
    }

    /// Repeats a change in the kernel's map, where the next instance finds it after a crash.
    fn write_through(&self, fd: &OwnedFd, map: &ServedMap, key: &[u8], value: Option<&[u8]>, flags: u64) {
        if map.replica.is_none() && !key.is_empty() {
            let (command, flags) = value.map_or((sys::MAP_DELETE_ELEM, 0), |_| {
                (sys::MAP_UPDATE_ELEM, flags & !(flags::EXIST | flags::NOEXIST))
            });
            let mut attr = Element {
                fd: number(fd),
                padding: 0,
                key: address(key),
                value: value.map_or(0, |value| address(value)),
                flags,
            };
            // SAFETY: the key and the value have the sizes that these flags call for. That map may be full, of what
            // programs have deleted since.
            _ = unsafe { sys::bpf(command, &mut attr) };
        }
    }

    fn own_element(&self, fd: &OwnedFd, served: &ServedMap, attr: Element) -> Result<()> {
        self.dry_run_element(fd, attr)?;
        let (access, map, caller) = (Access::new(served, attr.flags), &served.raw, &self.caller);
        let key = || caller.read(attr.key, access.key_len());
        match self.command() {
            sys::MAP_UPDATE_ELEM => {
                let [key, value] =
                    caller.read_both([(attr.key, access.key_len()), (attr.value, access.value_len())])?;
                access
                    .update(&key, &value)
                    .map(|()| self.write_through(fd, served, &key, Some(&value), attr.flags))
            }
            sys::MAP_DELETE_ELEM => {
                let key = key()?;
                access.store.delete(&key).map(|()| self.write_through(fd, served, &key, None, 0))
            }
            sys::MAP_GET_NEXT_KEY => {
                let (after, mut next) = ((attr.key != 0).then(key).transpose()?, vec![0; access.key_len()]);
                map.next_key(after.as_deref(), &mut next).and_then(|()| caller.write(attr.value, &next))
            }
            sys::MAP_LOOKUP_ELEM if map.def().kind == MapKind::BloomFilter => {
                map.lookup(&[], &mut caller.read(attr.value, map.value_len())?, 0)
            }
            command => {
                let (key, mut value) = (key()?, vec![0; map.value_len()]);
                if command == sys::MAP_LOOKUP_ELEM {
                    access.store.lookup(&key, &mut value, access.read_flags())?;
                } else {
                    access.store.take(&key, &mut value, access.read_flags())?;
                    self.write_through(fd, served, &key, None, 0);
                }
                caller.write(attr.value, access.part(&value))
            }
        }
    }

    pub(super) fn freeze(&self) -> Result<Reply> {
        let Some((fd, Known::Served(map))) = self.map(self.attr(), false)? else {
            return Ok(Reply::Continue);
        };
        self.require_only::<u32>()?;
        let _no_loads = self.registry().changes();
        // From now on the verifier trusts the kernel's bytes.
        if map.holding == Holding::Own && map.def().flags & flags::RDONLY_PROG != 0 && map.def().key_size > 0
        {
            // This fails only if the map is frozen already.
            _ = map.write_back();
        }
        // SAFETY: the attribute is a descriptor.
        let frozen =
            self.caller.impersonate(|| unsafe { sys::bpf(sys::MAP_FREEZE, &mut number(&fd)) }.map_err(errno));
        if frozen == Err(Errno::BUSY) && map.holding == Holding::Mapped {
            self.refuse(format!(
                "{map} cannot be frozen, because uxdp's programs write it through a mapping"
            ));
        }
        frozen?;
        // A mirror must still follow what the kernel takes out.
        if map.holding == Holding::Own {
            map.raw.freeze()?;
        }
        Ok(Reply::Done)
    }
}
