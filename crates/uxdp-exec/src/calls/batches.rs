//! Calls on many elements of a map.

use std::mem::offset_of;
use std::os::fd::OwnedFd;

use uxdp_core::kernel::sys::{self, Batch, address};
use uxdp_maps::{Errno, Map, Result, Storage};
use uxdp_mirror::Holding;
use uxdp_mirror::errno;
use uxdp_mirror::{Known, Origin};

use super::elements::Access;
use super::{Call, number};
use crate::seccomp::Reply;

/// How many bytes are copied at once, which a cache can hold.
const CHUNK: usize = 256 << 10;
/// A batch of up to so many takes about as long as starting a thread.
const SMALL: u32 = 256;
/// How many keys ahead their buckets are fetched.
const AHEAD: usize = 8;

/// Keys and values on their way to the caller.
#[derive(Default)]
struct Page {
    keys: Vec<u8>,
    values: Vec<u8>,
}

impl Page {
    fn push(&mut self, access: Access<'_>, key: &[u8], value: &[u8]) {
        self.keys.extend_from_slice(key);
        self.values.extend_from_slice(access.part(value));
    }
}

fn per_chunk(access: Access<'_>) -> usize {
    (CHUNK / (access.key_len() + access.value_len())).max(1)
}

fn at(array: u64, index: usize, size: usize) -> u64 {
    array.wrapping_add((index * size) as u64)
}

impl Call<'_> {
    pub(super) fn batch(&self) -> Result<Reply> {
        let (attr, command) = (self.attr::<Batch>(), self.command());
        let is_change = matches!(command, sys::MAP_UPDATE_BATCH | sys::MAP_DELETE_BATCH);
        let update = (command == sys::MAP_UPDATE_BATCH).then_some(attr.element_flags);
        let (fd, map) = match self.map(attr.fd, command != sys::MAP_LOOKUP_BATCH)? {
            Some((_, Known::Served(map))) if self.is_for_kernel(&map, update) => return Ok(Reply::Continue),
            Some((_, Known::Served(map)))
                if self.is_urgent && (attr.count > SMALL || map.holding == Holding::Slots) =>
            {
                return Ok(Reply::Later);
            }
            Some((_, Known::Origin(_))) if self.is_urgent => return Ok(Reply::Later),
            Some((fd, Known::Served(map))) if map.holding == Holding::Own => (fd, map),
            Some((fd, Known::Served(map)))
                if map.holding == Holding::Slots && command != sys::MAP_LOOKUP_BATCH =>
            {
                (fd, map)
            }
            Some((fd, Known::Origin(Origin::Template(_)))) if command == sys::MAP_UPDATE_BATCH => {
                return self.check_slots(&fd, attr.values, attr.count).map(|()| Reply::Continue);
            }
            _ => return Ok(Reply::Continue),
        };
        self.dry_run_batch(&fd, attr)?;
        if attr.count == 0 {
            return Ok(Reply::Done);
        }
        self.put(offset_of!(Batch, count), 0)?;
        let (access, flags) = (Access::new(&map, attr.element_flags), attr.element_flags);
        match (map.holding, map.def().kind.storage()) {
            (Holding::Slots, _) if is_change => self
                .change_each(access, attr, None, |key, value| self.change_slot(&fd, &map, key, value, flags)),
            (Holding::Slots, _) => {
                Err(self.refuse(format!("{map} cannot be drained; look its entries up, then delete them")))
            }
            _ if is_change => {
                self.change_each(access, attr, map.replica.is_none().then_some(&fd), |key, value| match value
                {
                    Some(value) => access.update(key, value),
                    None => access.store.delete(key),
                })
            }
            (_, Storage::Table) => self.read_table(access, attr),
            _ => self.read_by_key(access, attr),
        }
        .map(|()| Reply::Done)
    }

    /// With a count of zero the kernel makes every check, and does nothing.
    fn dry_run_batch(&self, fd: &OwnedFd, attr: Batch) -> Result<()> {
        self.require_only::<Batch>()?;
        let mut empty = Batch {
            fd: number(fd),
            element_flags: attr.element_flags,
            flags: attr.flags,
            ..Batch::default()
        };
        // SAFETY: the attribute holds no address.
        unsafe { sys::bpf(self.command(), &mut empty) }.map(drop).map_err(errno)
    }

    /// Repeats the first `count` changes of a page in the kernel's map, where the next instance finds them after a crash.
    fn write_page_through(&self, fd: &OwnedFd, access: Access<'_>, page: &Page, count: usize) {
        let (mut done, value_len) = (0, if page.values.is_empty() { 0 } else { access.value_len() });
        while done < count {
            let (keys, values) =
                (address(&page.keys[done * access.key_len()..]), address(&page.values[done * value_len..]));
            let mut attr = Batch {
                fd: number(fd),
                keys,
                values,
                count: (count - done) as u32,
                element_flags: access.flags,
                ..Batch::default()
            };
            // SAFETY: the page has that many keys, and for an update values of the size that the flags call for.
            _ = unsafe { sys::bpf(self.command(), &mut attr) };
            // It stops at an entry that only a program has added, or for which there is no room.
            done += attr.count as usize + 1;
        }
    }

    /// Calls `change` with each key, and for an update its value, until one fails. `kernels` is a map to repeat that in.
    fn change_each(
        &self,
        access: Access<'_>,
        attr: Batch,
        kernels: Option<&OwnedFd>,
        change: impl Fn(&[u8], Option<&[u8]>) -> Result<()>,
    ) -> Result<()> {
        let is_update = self.command() == sys::MAP_UPDATE_BATCH;
        let (key_len, value_len) = (access.key_len(), if is_update { access.value_len() } else { 0 });
        let (mut done, mut page) = (0, Page::default());
        let mut run = || {
            while done < attr.count as usize {
                let wanted = per_chunk(access).min(attr.count as usize - done);
                let fill = |buffer: &mut Vec<u8>, array, size: usize| {
                    buffer.resize(wanted * size, 0);
                    self.caller.read_some(at(array, done, size), buffer).checked_div(size).unwrap_or(wanted)
                };
                let whole = fill(&mut page.keys, attr.keys, key_len).min(fill(
                    &mut page.values,
                    attr.values,
                    value_len,
                ));
                let before = done;
                let outcome = (0..whole).try_for_each(|index| {
                    if let Some(key) = page.keys.chunks(key_len).nth(index + AHEAD) {
                        access.map.prefetch(key);
                    }
                    let value = is_update.then(|| &page.values[index * value_len..][..value_len]);
                    change(&page.keys[index * key_len..][..key_len], value).map(|()| done += 1)
                });
                kernels.into_iter().for_each(|fd| self.write_page_through(fd, access, &page, done - before));
                outcome?;
                if whole < wanted {
                    return Err(Errno::FAULT);
                }
            }
            Ok(())
        };
        let outcome = run();
        self.put(offset_of!(Batch, count), done as u32).and(outcome)
    }

    /// Hands a page over, after the `done` elements before it, and returns how many there now are.
    fn send_page(&self, access: Access<'_>, attr: Batch, page: &mut Page, done: usize) -> Result<usize> {
        let Page { keys, values } = std::mem::take(page);
        self.caller.write(at(attr.keys, done, access.key_len()), &keys)?;
        self.caller.write(at(attr.values, done, access.value_len()), &values)?;
        Ok(done + keys.len() / access.key_len())
    }

    /// A hash map's cursor is a position in its table.
    fn read_table(&self, access: Access<'_>, attr: Batch) -> Result<()> {
        let first = if attr.from == 0 { 0 } else { self.caller.read::<u32>(attr.from, 1)?[0] };
        let (map, mut cursor, mut done) = (access.map, Some(u64::from(first)), 0);
        let (mut page, mut taken) = (Page::default(), vec![0; map.value_len()]);
        while let Some(from) = cursor.filter(|_| done < attr.count as usize) {
            cursor = map.scan(
                from,
                per_chunk(access).min(attr.count as usize - done),
                access.read_flags(),
                |key, value| {
                    if self.command() == sys::MAP_LOOKUP_BATCH {
                        page.push(access, key, value);
                    } else if access.store.take(key, &mut taken, access.read_flags()).is_ok() {
                        page.push(access, key, &taken);
                    }
                },
            );
            done = self.send_page(access, attr, &mut page, done)?;
        }
        self.caller.write(attr.next, &cursor.map_or(u32::MAX, |position| position as u32).to_ne_bytes())?;
        self.put(offset_of!(Batch, count), done as u32)?;
        cursor.map(drop).ok_or(Errno::NOENT)
    }

    /// Any other map's cursor is the last key.
    fn read_by_key(&self, access: Access<'_>, attr: Batch) -> Result<()> {
        let map: &Map = access.map;
        let mut last =
            (attr.from != 0).then(|| self.caller.read::<u8>(attr.from, access.key_len())).transpose()?;
        let (mut key, mut value) = (vec![0; access.key_len()], vec![0; map.value_len()]);
        let (mut page, mut sent, mut found, mut outcome) = (Page::default(), 0, 0, Ok(()));
        while found < attr.count as usize {
            outcome = map.next_key(last.as_deref(), &mut key);
            if outcome.is_err() {
                break;
            }
            if map.lookup(&key, &mut value, access.read_flags()).is_ok() {
                page.push(access, &key, &value);
                found += 1;
            }
            if found - sent == per_chunk(access) {
                sent = self.send_page(access, attr, &mut page, sent)?;
            }
            last.get_or_insert_default().clone_from(&key);
        }
        self.send_page(access, attr, &mut page, sent)?;
        self.put(offset_of!(Batch, count), found as u32)?;
        last.filter(|_| found > 0).map_or(Ok(()), |last| self.caller.write(attr.next, &last)).and(outcome)
    }
}
