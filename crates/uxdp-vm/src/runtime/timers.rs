//! `struct bpf_timer`. A value's timer field holds a number in this table, which the maps clear
//! when they delete or overwrite the value. Callbacks run between bursts, like a soft interrupt.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::*};
use std::sync::{Arc, Mutex, MutexGuard};

use uxdp_maps::{Errno, Map, RawMap, Result};

use crate::Env;
use crate::clock::now;

/// Takes the map, the key and the value. It owns its code, as a timer in the kernel holds its program.
pub(crate) type Callback = Arc<dyn Fn(&mut Env, [u64; 3]) + Send + Sync>;

const ABSOLUTE: u64 = 1;
const PINNED: u64 = 2;
const NEVER: u64 = u64::MAX;

struct Timer {
    map: Map,
    field: usize,
    clock: libc::clockid_t,
    callback: Option<Callback>,
    deadline: Option<u64>,
}

impl Timer {
    fn is_owned(&self, number: u32) -> bool {
        // SAFETY: the field lies in the map, which the timer keeps mapped.
        unsafe { AtomicU32::from_ptr(self.field as *mut u32) }.load(Acquire) == number
    }
}

#[derive(Default)]
struct Table {
    /// The maps that may have timers, once for each object that has them.
    maps: Vec<Map>,
    timers: HashMap<u32, Timer>,
    queue: BTreeSet<(u64, u32)>,
    last_number: u32,
    /// The size at which disowned timers are next swept out.
    sweep_at: usize,
}

impl Table {
    fn all_maps(&self) -> impl Iterator<Item = Map> {
        self.maps.iter().cloned().chain(self.maps.iter().flat_map(Map::inner_maps))
    }

    fn retain(&mut self, keep: impl Fn(u32, &Timer) -> bool) {
        self.timers.retain(|number, timer| keep(*number, timer));
        self.queue.retain(|(_, number)| self.timers.contains_key(number));
    }

    fn find(&mut self, field: &AtomicU32) -> Result<(u32, &mut Timer)> {
        let number = field.load(Acquire);
        Ok((
            number,
            self.timers
                .get_mut(&number)
                .filter(|timer| timer.field == field.as_ptr() as usize)
                .ok_or(Errno::INVAL)?,
        ))
    }

    /// Sets the deadline, and tells if there was one.
    fn arm(&mut self, number: u32, deadline: Option<u64>) -> bool {
        let old =
            self.timers.get_mut(&number).and_then(|timer| std::mem::replace(&mut timer.deadline, deadline));
        if let Some(old) = old {
            _ = self.queue.remove(&(old, number));
        }
        self.queue.extend(deadline.map(|deadline| (deadline, number)));
        old.is_some()
    }
}

pub(crate) struct Timers {
    table: Mutex<Table>,
    next_due: AtomicU64,
}

impl Default for Timers {
    fn default() -> Self {
        Self { table: Mutex::default(), next_due: AtomicU64::new(NEVER) }
    }
}

impl Timers {
    fn table(&self) -> MutexGuard<'_, Table> {
        uxdp_maps::lock(&self.table)
    }

    fn publish(&self, table: &Table) {
        self.next_due.store(table.queue.first().map_or(NEVER, |(deadline, _)| *deadline), Relaxed);
    }

    pub fn admit(&self, maps: Vec<Map>) {
        self.table().maps.extend(maps);
    }

    pub fn withdraw(&self, maps: &[Map]) {
        let mut table = self.table();
        for map in maps {
            let place = table.maps.iter().position(|known| known.id() == map.id());
            place.map(|place| table.maps.swap_remove(place));
        }
        let known: HashSet<_> = table.all_maps().map(|map| map.id()).collect();
        table.retain(|_, timer| known.contains(&timer.map.id()));
        self.publish(&table);
    }

    #[inline]
    pub fn any_armed(&self) -> bool {
        self.next_due.load(Relaxed) != NEVER
    }

    pub fn init(&self, field: &AtomicU32, map: RawMap<'_>, clock: u64) -> Result<()> {
        let clocks = [libc::CLOCK_REALTIME, libc::CLOCK_MONOTONIC, libc::CLOCK_BOOTTIME];
        let clock = clocks.into_iter().find(|known| *known as u64 == clock).ok_or(Errno::INVAL)?;
        let mut table = self.table();
        let map = table.all_maps().find(|known| known.raw() == map).ok_or(Errno::PERM)?;
        let field_address = field.as_ptr() as usize;
        if field_address.wrapping_sub(map.raw().address()) as u64 >= map.raw().layout().size {
            return Err(Errno::INVAL);
        }
        if table.find(field).is_ok() {
            return Err(Errno::BUSY);
        }
        if table.timers.len() >= table.sweep_at {
            table.retain(|number, timer| timer.is_owned(number));
            table.sweep_at = 2 * table.timers.len() + 64;
        }
        let number = (table.last_number..=u32::MAX)
            .skip(1)
            .chain(1..)
            .find(|number| !table.timers.contains_key(number))
            .ok_or(Errno::NOMEM)?;
        table.last_number = number;
        table
            .timers
            .insert(number, Timer { map, field: field_address, clock, callback: None, deadline: None });
        field.store(number, Release);
        Ok(())
    }

    pub fn set_callback(&self, field: &AtomicU32, callback: Callback) -> Result<()> {
        self.table().find(field).map(|(_, timer)| timer.callback = Some(callback))
    }

    pub fn start(&self, field: &AtomicU32, nanoseconds: u64, flags: u64) -> Result<()> {
        let mut table = self.table();
        let (number, timer) = table.find(field)?;
        if flags & !(ABSOLUTE | PINNED) != 0 || timer.callback.is_none() {
            return Err(Errno::INVAL);
        }
        let delay =
            if flags & ABSOLUTE == 0 { nanoseconds } else { nanoseconds.saturating_sub(now(timer.clock)) };
        table.arm(number, Some(now(libc::CLOCK_MONOTONIC).saturating_add(delay)));
        self.publish(&table);
        Ok(())
    }

    /// Returns whether the timer was armed.
    pub fn cancel(&self, field: &AtomicU32, running: u32) -> Result<bool> {
        let mut table = self.table();
        let (number, timer) = table.find(field)?;
        if number == running {
            return Err(Errno::DEADLK);
        }
        timer.callback = None;
        let was_armed = table.arm(number, None);
        self.publish(&table);
        Ok(was_armed)
    }

    pub fn fire_due(&self, env: &mut Env) {
        // Fixed beforehand, so that a callback that restarts itself cannot keep the worker here.
        let time = now(libc::CLOCK_MONOTONIC);
        while self.next_due.load(Relaxed) < time {
            let Some((number, map, field, callback)) = self.take_due(time) else { continue };
            let value = (field - map.def().timer_offset as usize) as *const u8;
            let key = map.raw().key_of(value);
            let key = key.as_ref().map_or_else(|index| std::ptr::from_ref(index).cast(), |key| *key);
            env.running_timer = number;
            callback(env, [map.raw().address() as u64, key as u64, value as u64]);
            env.running_timer = 0;
        }
    }

    fn take_due(&self, time: u64) -> Option<(u32, Map, usize, Callback)> {
        let mut table = self.table();
        let due = table.queue.first().filter(|(deadline, _)| *deadline < time).map(|(_, number)| *number);
        if let Some(number) = due {
            _ = table.arm(number, None);
        }
        self.publish(&table);
        let timer =
            table.timers.get(&due?).filter(|timer| due.is_some_and(|number| timer.is_owned(number)))?;
        Some((due?, timer.map.clone(), timer.field, timer.callback.clone()?))
    }
}
