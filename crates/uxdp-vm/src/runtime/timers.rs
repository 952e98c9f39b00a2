//! `struct bpf_timer`. A value's timer field holds a number in this table, which the maps clear
//! when they delete or overwrite the value. Callbacks run between bursts, like a soft interrupt.
//!
//! No call does more than a bounded amount of work, but for the depth of the queue, which is a tree as in the kernel.

use std::collections::{BTreeSet, HashSet};
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::*};
use std::sync::{Arc, Mutex, MutexGuard};

use uxdp_maps::{Errno, Map, MapDef, RawMap, Result};

use crate::Env;
use crate::clock::now;

/// Takes the map, the key and the value. It owns its code, as a timer in the kernel holds its program.
pub(crate) type Callback = Arc<dyn Fn(&mut Env, [u64; 3]) + Send + Sync>;

const ABSOLUTE: u64 = 1;
const PINNED: u64 = 2;
const NEVER: u64 = u64::MAX;
/// How many places of the table each new timer searches for disowned ones. It must be more than one, to gain on them.
const SWEEP: usize = 3;
/// For how many nanoseconds a worker runs callbacks before it turns to its frames again.
const SLICE: u64 = 500_000;
/// How many places a thread goes through before it lets others have the table.
const CHUNK: usize = 1024;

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
    /// Timer number `n` is in place `n - 1`.
    places: Vec<Option<Timer>>,
    free: Vec<u32>,
    queue: BTreeSet<(u64, u32)>,
    /// The place that the search for disowned timers has reached.
    hand: usize,
}

impl Table {
    fn get(&mut self, number: u32) -> Option<&mut Timer> {
        self.places.get_mut(number.checked_sub(1)? as usize)?.as_mut()
    }

    fn find(&mut self, field: &AtomicU32) -> Result<(u32, &mut Timer)> {
        let number = field.load(Acquire);
        let timer = self.get(number).filter(|timer| timer.field == field.as_ptr() as usize);
        Ok((number, timer.ok_or(Errno::INVAL)?))
    }

    /// The map, if it may have timers.
    fn admitted(&self, map: RawMap<'_>) -> Option<Map> {
        let holds_timers =
            |outer: &Map| outer.template().is_some_and(|def| def.timer_offset != MapDef::ABSENT);
        let inner = || Map::at(map.address()).filter(|_| self.maps.iter().any(holds_timers));
        self.maps.iter().find(|known| known.raw() == map).cloned().or_else(inner)
    }

    fn insert(&mut self, timer: Timer) -> Result<u32> {
        for _ in 0..SWEEP.min(self.places.len()) {
            self.hand = (self.hand + 1) % self.places.len();
            self.remove_unless(self.hand, Timer::is_owned);
        }
        let number = match self.free.pop() {
            Some(number) => number,
            None => u32::try_from(self.places.len() + 1).map_err(|_| Errno::NOMEM)?,
        };
        self.places.resize_with(self.places.len().max(number as usize), || None);
        self.places[number as usize - 1] = Some(timer);
        Ok(number)
    }

    fn remove_unless(&mut self, place: usize, keep: impl Fn(&Timer, u32) -> bool) {
        let number = place as u32 + 1;
        if self.get(number).is_some_and(|timer| !keep(timer, number)) {
            self.arm(number, None);
            self.places[place] = None;
            self.free.push(number);
        }
    }

    /// Sets the deadline, and tells if there was one.
    fn arm(&mut self, number: u32, deadline: Option<u64>) -> bool {
        let old = self.get(number).and_then(|timer| std::mem::replace(&mut timer.deadline, deadline));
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
        let (remaining, len) = (table.maps.clone(), table.places.len());
        drop(table);
        let with_inner = |maps: &[Map]| -> HashSet<_> {
            maps.iter().cloned().chain(maps.iter().flat_map(Map::inner_maps)).map(|map| map.id()).collect()
        };
        let (known, gone) = (with_inner(&remaining), with_inner(maps));
        let is_gone = |map: &Map| gone.contains(&map.id()) && !known.contains(&map.id());
        for start in (0..len).step_by(CHUNK) {
            let mut table = self.table();
            for place in start..start + CHUNK {
                table.remove_unless(place, |timer, _| !remaining.is_empty() && !is_gone(&timer.map));
            }
            self.publish(&table);
            drop(table);
            std::thread::yield_now();
        }
    }

    #[inline]
    pub fn any_armed(&self) -> bool {
        self.next_due.load(Relaxed) != NEVER
    }

    pub fn is_any_due(&self) -> bool {
        self.any_armed() && self.next_due.load(Relaxed) < now(libc::CLOCK_MONOTONIC)
    }

    pub fn init(&self, field: &AtomicU32, map: RawMap<'_>, clock: u64) -> Result<()> {
        let clocks = [libc::CLOCK_REALTIME, libc::CLOCK_MONOTONIC, libc::CLOCK_BOOTTIME];
        let clock = clocks.into_iter().find(|known| *known as u64 == clock).ok_or(Errno::INVAL)?;
        let mut table = self.table();
        let map = table.admitted(map).ok_or(Errno::PERM)?;
        let field_address = field.as_ptr() as usize;
        if field_address.wrapping_sub(map.raw().address()) as u64 >= map.raw().layout().size {
            return Err(Errno::INVAL);
        }
        if table.find(field).is_ok() {
            return Err(Errno::BUSY);
        }
        let number =
            table.insert(Timer { map, field: field_address, clock, callback: None, deadline: None })?;
        self.publish(&table);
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

    /// Runs callbacks for one slice of time. Returns whether any are left that were due at `time`, which
    /// is fixed so that a callback that restarts itself cannot keep the caller here.
    pub fn fire_due(&self, env: &mut Env, time: u64) -> bool {
        let end = now(libc::CLOCK_MONOTONIC) + SLICE;
        while self.next_due.load(Relaxed) < time {
            if now(libc::CLOCK_MONOTONIC) > end {
                return true;
            }
            let Some((number, map, field, callback)) = self.take_due(time) else { continue };
            let value = (field - map.def().timer_offset as usize) as *const u8;
            let key = map.raw().key_of(value);
            let key = key.as_ref().map_or_else(|index| std::ptr::from_ref(index).cast(), |key| *key);
            env.running_timer = number;
            callback(env, [map.raw().address() as u64, key as u64, value as u64]);
            env.running_timer = 0;
        }
        false
    }

    fn take_due(&self, time: u64) -> Option<(u32, Map, usize, Callback)> {
        let mut table = self.table();
        let (_, number) = *table.queue.first().filter(|(deadline, _)| *deadline < time)?;
        table.arm(number, None);
        self.publish(&table);
        let timer = table.get(number).filter(|timer| timer.is_owned(number))?;
        Some((number, timer.map.clone(), timer.field, timer.callback.clone()?))
    }
}
