//! Keeps a map's two copies alike: uxdp's, and the kernel's.
//!
//! A *shadow* has what both held when they were last compared. Where uxdp's copy differs from it, a program has
//! written, and that is *written back*. Where the kernel's differs, someone outside has, and that is *read in*. If both
//! have changed one word, the kernel's stands. Each pass over a map goes in short steps, so that nothing waits long for it.

mod array;
mod table;
mod words;

use std::io;
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};
use uxdp_core::Plain;
use uxdp_core::kernel::KernelMap;
use uxdp_maps::{Errno, Map, MapDef, MapStore, Result, Storage, Visit, flags};
use words::{Words, Writer};

/// The two copies, and what a pass needs to change them.
struct Sides {
    name: String,
    own: Map,
    theirs: KernelMap,
    words: Words,
}

/// What a pass over uxdp's copy does with the changes that it finds.
#[derive(Clone, Copy, PartialEq)]
enum Outward {
    WriteBack,
    /// It undoes them, because the kernel has gone on without them.
    Revert,
}

/// The shadow of one kind of map, and the two passes over it. Each step tells if its pass has more.
trait Shadow: Send {
    fn step_out(&mut self, sides: &Sides, writer: &mut Writer, what: Outward) -> io::Result<bool>;
    /// `is_theirs` says that the kernel has been running the programs.
    fn step_in(&mut self, sides: &Sides, is_theirs: bool) -> io::Result<bool>;
    /// Has both passes start again.
    fn rewind(&mut self);
    /// Reads in one key, whose value in the kernel is this.
    fn read_in(&mut self, sides: &Sides, key: &[u8], value: Option<&[u8]>) -> io::Result<()>;
    /// Notes that both copies have this value, at this position of uxdp's, or lack the key.
    fn agree(&mut self, key: &[u8], entry: Option<(&[u8], u32)>);
}

/// When a pass runs.
struct Schedule {
    due: Instant,
    /// The start of the present pass, and the time of its steps so far.
    running: Option<(Instant, Duration)>,
    /// The start of the last whole pass. All that was written before it has been copied.
    copied_until: Instant,
}

impl Schedule {
    fn new() -> Self {
        Self { due: Instant::now(), running: None, copied_until: Instant::now() }
    }

    /// Takes a step if one is due, and tells if it did. `pause` gives the rest after a pass, from its cost.
    fn advance(
        &mut self,
        pause: fn(Duration) -> Duration,
        step: impl FnOnce() -> io::Result<bool>,
    ) -> io::Result<bool> {
        let now = Instant::now();
        if now < self.due {
            return Ok(false);
        }
        let (began, cost) = self.running.take().unwrap_or((now, Duration::ZERO));
        let (outcome, cost) = (step(), cost + now.elapsed());
        match outcome {
            Ok(true) => self.running = Some((began, cost)),
            Ok(false) => (self.due, self.copied_until) = (Instant::now() + pause(cost), began),
            Err(_) => self.due = now + Duration::from_secs(1),
        }
        outcome.map(|_| true)
    }
}

/// Little of a core goes to a large map, as long as its state stays under a second old.
fn pause_after_write_back(cost: Duration) -> Duration {
    (12 * cost).min(Duration::from_millis(900).saturating_sub(2 * cost)).max(Duration::from_millis(100))
}

/// The kernel's copy is slower to read, so a large one is read seldom: a hundred thousand entries in well under a second.
fn pause_after_read_in(cost: Duration) -> Duration {
    Duration::from_millis(200) + cost.mul_f64((cost.as_secs_f64() / 0.02).min(30.0))
}

struct State {
    /// Whether uxdp's copy is the one in use.
    is_current: bool,
    shadow: Box<dyn Shadow>,
    writer: Writer,
    has_warned: bool,
}

/// One map on both sides. As a [`MapStore`] it reads the copy that is in use, and writes both.
pub struct Replica {
    sides: Sides,
    state: Mutex<State>,
    /// For writing back, and for reading in.
    schedules: Mutex<[Schedule; 2]>,
    /// Their `copied_until`, for a reader that must not wait for a step.
    copied_until: Mutex<[Instant; 2]>,
}

/// Why a map's state could not go from one side to the other, if it could not.
pub fn obstacle(def: &MapDef) -> Option<&'static str> {
    Some(match def.kind.storage() {
        Storage::Queue => "the kernel's queues and stacks cannot be read without emptying them",
        Storage::Bloom => "the kernel does not reveal a bloom filter's contents",
        _ if def.timer_offset != MapDef::ABSENT => "a timer cannot move between the kernel and uxdp",
        _ if def.kind.is_lru() && def.flags & flags::NO_COMMON_LRU != 0 => {
            "with BPF_F_NO_COMMON_LRU, entries cannot be put in the right CPU's part of the kernel's map"
        }
        _ => return None,
    })
}

impl Replica {
    /// Pairs an empty map with the kernel's, which is the one in use.
    pub fn new(name: &str, own: Map, theirs: KernelMap) -> io::Result<Self> {
        let shadow: Box<dyn Shadow> = match own.def().kind.storage() {
            Storage::Array => Box::new(array::ArrayShadow::new(&theirs)?),
            _ => Box::new(table::TableShadow::new(own.def())),
        };
        Ok(Self {
            sides: Sides { name: name.into(), words: Words::of(own.def()), own, theirs },
            state: State { is_current: false, shadow, writer: Writer::default(), has_warned: false }.into(),
            schedules: [Schedule::new(), Schedule::new()].into(),
            copied_until: [Instant::now(); 2].into(),
        })
    }

    /// Whether uxdp's copy is the one in use.
    pub fn is_current(&self) -> bool {
        self.state.lock().is_current
    }

    /// How old the kernel's copy may be, and how old a write from outside may be that uxdp has not seen.
    pub fn lags(&self) -> [Duration; 2] {
        self.copied_until.lock().map(|time| time.elapsed())
    }

    fn warn(&self, state: &mut State, error: &io::Error) {
        if !std::mem::replace(&mut state.has_warned, true) {
            log::warn!(
                "map `{}` differs between uxdp and the kernel, and uxdp will keep trying to copy it: {error}",
                Plain(&self.sides.name)
            );
        }
    }

    /// Takes the steps that are due, in the background, and tells if there were any.
    pub fn work(&self) -> bool {
        let mut guard = self.state.lock();
        let (state, sides, schedules) = (&mut *guard, &self.sides, &mut *self.schedules.lock());
        if !state.is_current {
            return false;
        }
        let outcomes = [
            schedules[0].advance(pause_after_write_back, || {
                state.shadow.step_out(sides, &mut state.writer, Outward::WriteBack)
            }),
            schedules[1].advance(pause_after_read_in, || state.shadow.step_in(sides, false)),
        ];
        *self.copied_until.lock() = schedules.each_ref().map(|schedule| schedule.copied_until);
        outcomes
            .iter()
            .filter_map(|outcome| outcome.as_ref().err())
            .for_each(|error| self.warn(state, error));
        // A control plane may be waiting.
        MutexGuard::unlock_fair(guard);
        outcomes.into_iter().any(|outcome| outcome.unwrap_or(false))
    }

    /// Runs one whole pass. With `last`, nothing else gets between its steps, and then `is_current` becomes that.
    fn pass(&self, last: Option<bool>, step: impl Fn(&mut State) -> io::Result<bool>) -> io::Result<()> {
        let mut state = self.state.lock();
        state.shadow.rewind();
        let outcome = loop {
            match step(&mut state) {
                Ok(true) if last.is_none() => MutexGuard::bump(&mut state),
                Ok(true) => {}
                end => break end.map(drop),
            }
        };
        state.is_current = last.unwrap_or(state.is_current);
        *self.schedules.lock() = [Schedule::new(), Schedule::new()];
        *self.copied_until.lock() = [Instant::now(); 2];
        outcome.map_err(|error| {
            io::Error::other(format!("map `{}` cannot be copied: {error}", Plain(&self.sides.name)))
        })
    }

    /// Gives the kernel's copy what programs have written. With `is_last`, that copy is then the one in use.
    pub fn write_back(&self, is_last: bool) -> io::Result<()> {
        self.pass(is_last.then_some(false), |state| {
            if state.is_current {
                state.shadow.step_out(&self.sides, &mut state.writer, Outward::WriteBack)
            } else {
                Ok(false)
            }
        })
    }

    /// Makes the kernel's copy the one in use, as it is.
    pub fn abandon(&self) {
        self.state.lock().is_current = false;
    }

    /// Makes uxdp's copy like the kernel's, which is in use.
    pub fn refresh(&self) -> io::Result<()> {
        self.pass(None, |state| state.shadow.step_out(&self.sides, &mut state.writer, Outward::Revert))?;
        self.pass(None, |state| state.shadow.step_in(&self.sides, true))
    }

    /// After a refresh, reads in what has changed since, and makes uxdp's copy the one in use.
    pub fn take_over(&self) -> io::Result<()> {
        self.pass(Some(true), |state| state.shadow.step_in(&self.sides, true))
    }

    /// Reads in one key, so that a call sees what was written from outside just before it.
    fn catch_up(&self, state: &mut State, key: &[u8]) {
        let (sides, mut value) = (&self.sides, vec![0; self.def().value_len()]);
        // The kernel's trie has no lookup of exactly one prefix.
        if self.def().kind.storage() == Storage::Trie || key.len() != self.def().key_size as usize {
            return;
        }
        let outcome = match sides.theirs.lookup(key, &mut value, self.def().lock_flag()) {
            Ok(()) => state.shadow.read_in(sides, key, Some(&value)),
            Err(Errno::NOENT) => state.shadow.read_in(sides, key, None),
            Err(errno) => Err(errno.into()),
        };
        outcome.unwrap_or_else(|error| self.warn(state, &error));
    }

    /// Gives the kernel's copy one entry of uxdp's.
    fn publish(&self, state: &mut State, key: &[u8]) {
        let (Sides { own, theirs, .. }, mut normal, mut value) =
            (&self.sides, key.to_vec(), vec![0; self.def().value_len()]);
        self.def().normalise_key(&mut normal);
        let position = own.read_exact(&normal, &mut value);
        let outcome = if position.is_some() {
            theirs.update(key, &value, self.def().lock_flag())
        } else {
            theirs.delete(key)
        };
        // After any other error the next pass tries again, once it has made room.
        if matches!(outcome, Ok(()) | Err(Errno::NOENT)) {
            state.shadow.agree(&normal, position.map(|position| (&value[..], position)));
        }
    }

    /// Makes a change to one key of the copy that is in use. If that is uxdp's, the kernel's gets it too.
    /// `depends` says that the outcome depends on what is there.
    pub fn change(
        &self,
        key: &[u8],
        depends: bool,
        own: impl FnOnce(&Map) -> Result<()>,
        theirs: impl FnOnce(&KernelMap) -> Result<()>,
    ) -> Result<()> {
        let state = &mut *self.state.lock();
        if !state.is_current {
            return theirs(&self.sides.theirs);
        }
        if depends {
            self.catch_up(state, key);
        }
        own(&self.sides.own).map(|()| self.publish(state, key))
    }
}

impl MapStore for Replica {
    fn def(&self) -> &MapDef {
        self.sides.own.def()
    }

    fn lookup(&self, key: &[u8], value: &mut [u8], flags: u64) -> Result<()> {
        let state = &mut *self.state.lock();
        if !state.is_current {
            return self.sides.theirs.lookup(key, value, flags);
        }
        self.catch_up(state, key);
        self.sides.own.lookup(key, value, flags)
    }

    fn update(&self, key: &[u8], value: &[u8], how: u64) -> Result<()> {
        let depends = how & (flags::EXIST | flags::NOEXIST) != 0;
        self.change(key, depends, |own| own.update(key, value, how), |theirs| theirs.update(key, value, how))
    }

    fn delete(&self, key: &[u8]) -> Result<()> {
        // A trie's prefix may be only in the kernel's copy so far.
        let own = |own: &Map| {
            own.delete(key).or_else(|errno| {
                if errno == Errno::NOENT { self.sides.theirs.delete(key) } else { Err(errno) }
            })
        };
        self.change(key, true, own, |theirs| theirs.delete(key))
    }

    fn take(&self, key: &[u8], value: &mut [u8], flags: u64) -> Result<()> {
        let value = std::cell::RefCell::new(value);
        self.change(
            key,
            true,
            |own| own.take(key, &mut value.borrow_mut(), flags),
            |theirs| theirs.take(key, &mut value.borrow_mut(), flags),
        )
    }

    fn freeze(&self) -> Result<()> {
        self.sides.theirs.freeze().and_then(|()| self.sides.own.freeze())
    }

    fn write_part(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        let theirs = |theirs: &KernelMap| {
            let mut value = vec![0; self.def().value_len()];
            theirs.lookup(&[0; 4], &mut value, 0)?;
            value.get_mut(offset..offset + bytes.len()).ok_or(Errno::INVAL)?.copy_from_slice(bytes);
            theirs.update(&[0; 4], &value, self.def().lock_flag())
        };
        self.change(&[0; 4], true, |own| own.write_part(offset, bytes), theirs)
    }

    fn entries(&self, visit: Visit<'_>) -> Result<()> {
        if self.is_current() { self.sides.own.entries(visit) } else { self.sides.theirs.entries(visit) }
    }

    fn count(&self) -> Option<u32> {
        self.sides.own.count().filter(|_| self.is_current())
    }
}

/// Takes from `ranges` up to `most` positions of the last, which is next.
fn next_range(ranges: &mut Vec<std::ops::Range<u32>>, most: u32) -> Option<std::ops::Range<u32>> {
    let range = ranges.pop()?;
    let end = range.end.min(range.start.saturating_add(most));
    ranges.extend((end < range.end).then_some(end..range.end));
    Some(range.start..end)
}
