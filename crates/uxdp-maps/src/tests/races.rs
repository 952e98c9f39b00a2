//! Short races between workers. `make test-miri` runs them under Miri, which tries other schedules and
//! weak memory, and fails on any data race. So it checks the epoch too: an entry that is reused while
//! a pinned thread can still read it is such a race.

use std::sync::Arc;

use super::{contents, map, program_lookup};
use crate::{Collector, MapKind, flags};

const STEPS: u8 = 12;

/// Runs `step` on three threads, pinned for each step, as workers are. It gets the thread's number and the step's.
fn race(step: impl Fn(u8, u8, &Collector) + Sync) {
    let collector = Collector::local().unwrap();
    let work = |thread| {
        let mut participant = collector.register().unwrap();
        for number in 0..STEPS {
            let _pinned = participant.pin();
            step(thread, number, collector);
        }
    };
    std::thread::scope(|scope| (0..3).for_each(|thread| _ = scope.spawn(move || work(thread))));
}

#[test]
fn a_value_that_is_being_replaced_is_seen_whole() {
    for kind in [MapKind::Hash, MapKind::LruHash, MapKind::LpmTrie] {
        let (map, key) = (map(kind, 5, 16, 4), [8, 0, 0, 0, 1]);
        map.update(&key, &[0; 16], 0).unwrap();
        race(|thread, number, collector| match thread {
            0 => assert!(program_lookup(&map, &key).is_some_and(|value| value == [value[0]; 16])),
            _ => map.raw().update(&key, &[thread * STEPS + number; 16], flags::ANY, 0, collector).unwrap(),
        });
        assert_eq!((contents(&map).len(), map.count()), (1, Some(1)));
    }
}

#[test]
fn of_the_writers_that_insert_one_key_only_one_succeeds() {
    let (map, wins) = (map(MapKind::Hash, 1, 1, 2 * u32::from(STEPS)), std::sync::Mutex::new(Vec::new()));
    race(|thread, key, collector| {
        if map.raw().update(&[key], &[thread], flags::NOEXIST, 0, collector).is_ok() {
            wins.lock().unwrap().push((vec![key], vec![thread]));
        }
    });
    let mut wins = wins.into_inner().unwrap();
    wins.sort();
    assert_eq!((wins.len(), Vec::from_iter(contents(&map))), (usize::from(STEPS), wins));
}

#[test]
fn what_a_slot_held_lives_while_a_worker_can_have_it() {
    let devices = map(MapKind::DevMap, 4, 4, 1);
    devices.update(&[0; 4], &1u32.to_ne_bytes(), 0).unwrap();
    race(|thread, number, _| match thread {
        0 => devices.update(&[0; 4], &u32::from(number + 1).to_ne_bytes(), 0).unwrap(),
        // SAFETY: the map is this process's, and the thread is pinned.
        _ => assert!((1..=STEPS.into()).contains(&unsafe { devices.raw().destination(0) }.unwrap().number)),
    });
}

#[test]
fn a_panic_unpins() {
    let (collector, garbage) = (Collector::local().unwrap(), Arc::new(()));
    let mut participant = collector.register().unwrap();
    let panicked = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
        let _pinned = participant.pin();
        collector.defer_drop(garbage.clone());
        std::panic::resume_unwind(Box::new(Arc::strong_count(&garbage)));
    }));
    assert_eq!(panicked.unwrap_err().downcast_ref(), Some(&2usize), "it waits while the thread is pinned");
    // Other tests may be pinned for a while.
    let deadline = std::time::Instant::now() + std::time::Duration::from_secs(60);
    while Arc::strong_count(&garbage) > 1 {
        assert!(std::time::Instant::now() < deadline);
        collector.collect();
        std::thread::yield_now();
    }
}
