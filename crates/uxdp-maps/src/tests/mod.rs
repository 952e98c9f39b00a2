//! Each map against a `std` collection, and under concurrent and dying writers. No privileges.

mod races;

use std::collections::{BTreeMap, VecDeque};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use fastrand::Rng;

use crate::{Collector, CreateError, Errno, Map, MapDef, MapKind, Pinned, Ring, flags};

fn map(kind: MapKind, key: u32, value: u32, entries: u32) -> Map {
    let flags = if kind == MapKind::LpmTrie { flags::NO_PREALLOC } else { 0 };
    Map::create(MapDef::new(kind, key, value, entries).with_flags(flags), None).unwrap()
}

fn contents(map: &Map) -> BTreeMap<Vec<u8>, Vec<u8>> {
    let mut all = BTreeMap::new();
    map.for_each(|key, value| assert!(all.insert(key.to_vec(), value.to_vec()).is_none(), "a key twice"));
    all
}

fn program_lookup(map: &Map, key: &[u8]) -> Option<Vec<u8>> {
    let value = map.raw().lookup(key, 0);
    // SAFETY: a lookup returns a whole value, and the map outlives the copy.
    (!value.is_null())
        .then(|| unsafe { std::slice::from_raw_parts(value, map.def().value_size as usize) }.to_vec())
}

fn get(map: &Map, key: &[u8]) -> Option<Vec<u8>> {
    let mut value = vec![0; map.value_len()];
    map.lookup(key, &mut value, 0).ok().map(|()| value)
}

#[test]
fn hash_matches_a_model() {
    for (seed, (key_size, entries)) in
        [(1, 5), (3, 6), (4, 96), (13, 384), (40, 1000), (70, 48)].into_iter().enumerate()
    {
        let (mut rng, map, mut model) =
            (Rng::with_seed(seed as u64), map(MapKind::Hash, key_size, 5, entries), BTreeMap::new());
        for _ in 0..30_000 {
            let key: Vec<u8> =
                rng.u32(..2 * entries).to_le_bytes().into_iter().cycle().take(key_size as usize).collect();
            let (value, update_flags) = (vec![rng.u8(..); 5], rng.u64(..3));
            if rng.u8(..4) == 0 {
                assert_eq!(map.delete(&key), model.remove(&key).map(drop).ok_or(Errno::NOENT));
                continue;
            }
            let expected = match (model.contains_key(&key), update_flags) {
                (true, flags::NOEXIST) => Err(Errno::EXIST),
                (false, flags::EXIST) => Err(Errno::NOENT),
                (false, _) if model.len() == entries as usize => Err(Errno::TOOBIG),
                _ => {
                    model.insert(key.clone(), value.clone());
                    Ok(())
                }
            };
            assert_eq!(map.update(&key, &value, update_flags), expected);
            assert_eq!(program_lookup(&map, &key).as_ref(), model.get(&key));
        }
        assert_eq!(contents(&map), model);
        let (mut key, mut visited) = (None::<Vec<u8>>, 0);
        let mut next = vec![0; key_size as usize];
        while map.next_key(key.as_deref(), &mut next).is_ok() {
            // Replacing while iterating must neither repeat nor skip a key.
            map.update(&next, &[0; 5], flags::EXIST).unwrap();
            (key, visited) = (Some(next.clone()), visited + 1);
        }
        assert_eq!(visited, model.len());
    }
}

#[test]
fn trie_matches_a_linear_search() {
    for (seed, (bytes, entries)) in
        [(1, 40), (2, 300), (4, 200), (4, 70_000), (16, 300), (37, 100)].into_iter().enumerate()
    {
        let (mut rng, map) = (Rng::with_seed(seed as u64), map(MapKind::LpmTrie, 4 + bytes, 4, entries));
        let bits = |data: &[u8], len: u32| -> Vec<bool> {
            (0..len as usize).map(|at| data[at / 8] << (at % 8) >= 0x80).collect()
        };
        let mut model: BTreeMap<Vec<bool>, (Vec<u8>, Vec<u8>)> = BTreeMap::new();
        let mut data = vec![0u8; bytes as usize];
        for step in 0..6000u32 {
            // Keys wander, so that they share prefixes of every length.
            data[rng.usize(..bytes as usize)] ^= 1 << rng.u8(..8);
            let len = rng.u32(if entries > 65_536 { 10 } else { 0 }..=8 * bytes);
            let key = [&len.to_ne_bytes(), &data[..]].concat();
            match rng.u8(..8) {
                0..4 if model.len() == entries as usize && !model.contains_key(&bits(&data, len)) => {
                    assert_eq!(map.update(&key, &[0; 4], 0), Err(Errno::NOSPC));
                }
                0..4 => {
                    map.update(&key, &step.to_ne_bytes(), 0).unwrap();
                    model.insert(bits(&data, len), (key.clone(), step.to_ne_bytes().to_vec()));
                }
                4..7 if !model.is_empty() => {
                    let prefix = model.keys().nth(rng.usize(..model.len())).unwrap().clone();
                    let (key, _) = model.remove(&prefix).unwrap();
                    map.delete(&key).unwrap();
                    data.copy_from_slice(&key[4..]);
                }
                _ => assert_eq!(map.delete(&key).is_ok(), model.remove(&bits(&data, len)).is_some()),
            }
            for len in [8 * bytes, len] {
                let (key, wanted) = ([&len.to_ne_bytes(), &data[..]].concat(), bits(&data, len));
                let expected = (0..=wanted.len())
                    .rev()
                    .find_map(|len| model.get(&wanted[..len]))
                    .map(|(_, value)| value.clone());
                assert_eq!(program_lookup(&map, &key), expected, "seed {seed}, step {step}");
                assert_eq!(get(&map, &key), expected);
            }
        }
        assert_eq!(contents(&map), model.into_values().collect());
    }
}

#[test]
fn lru_keeps_what_is_used_and_what_is_new() {
    for entries in [8u32, 100, 5000] {
        let map = map(MapKind::LruHash, 4, 4, entries);
        let hot = u32::MAX.to_ne_bytes();
        map.update(&hot, &hot, 0).unwrap();
        for key in 0..20 * entries {
            assert!(program_lookup(&map, &hot).is_some(), "the hot key was evicted at {key} of {entries}");
            map.update(&key.to_ne_bytes(), &hot, 0).unwrap();
            assert!(get(&map, &key.saturating_sub(entries / 8).to_ne_bytes()).is_some());
        }
        assert_eq!((contents(&map).len(), map.count()), (entries as usize, Some(entries)));
    }
}

#[test]
fn a_held_pointer_keeps_the_old_value_and_errors_do_not_change() {
    let map = map(MapKind::Hash, 4, 8, 1);
    map.update(&[1; 4], &7u64.to_ne_bytes(), 0).unwrap();
    {
        let mut participant = Collector::local().unwrap().register().unwrap();
        let _pinned = participant.pin();
        let held = map.raw().lookup(&[1; 4], 0).cast::<u64>();
        (100..5000u64).for_each(|value| map.update(&[1; 4], &value.to_ne_bytes(), 0).unwrap());
        // SAFETY: the map is alive.
        assert_eq!(unsafe { held.read_volatile() }, 7);
        // Far more replacements than there are spare entries.
        (0..50_000u64).for_each(|value| map.update(&[1; 4], &value.to_ne_bytes(), 0).unwrap());
    }
}

#[test]
fn a_reader_that_stalls_causes_no_wrong_value_and_no_error() {
    let (table, trie) = (map(MapKind::Hash, 4, 4, 100), map(MapKind::LpmTrie, 8, 4, 100));
    let prefix = |net: u8| [24, 0, 0, 0, 10, 0, net, 0];
    trie.update(&prefix(0), &[0xaa; 4], 0).unwrap();
    let (is_pinned, mut participant) =
        (AtomicBool::new(false), Collector::local().unwrap().register().unwrap());
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let _pinned = participant.pin();
            let held = trie.raw().lookup(&prefix(0), 0).cast::<u32>();
            is_pinned.store(true, Relaxed);
            std::thread::sleep(Duration::from_millis(200));
            // SAFETY: the map is alive.
            assert_eq!(unsafe { held.read_volatile() }, 0xaaaa_aaaa);
        });
        while !is_pinned.load(Relaxed) {
            std::thread::yield_now();
        }
        // Far more than either has spare entries.
        for step in 0..50_000u32 {
            table.update(&(step % 10).to_ne_bytes(), &step.to_ne_bytes(), 0).unwrap();
            trie.update(&prefix(step as u8 % 10), &step.to_ne_bytes(), 0).unwrap();
        }
    });
}

#[test]
fn a_tries_memory_follows_its_prefixes() {
    let trie = map(MapKind::LpmTrie, 8, 4, 1 << 20);
    trie.update(&[0; 8], &[1; 4], 0).unwrap();
    let key = |number: u32| [32u32.to_ne_bytes(), number.wrapping_mul(0x9e37_79b9).to_be_bytes()].concat();
    (0..100_000).for_each(|number| assert_eq!(program_lookup(&trie, &key(number)), Some(vec![1; 4])));
    assert!(trie.resident() < 128 << 10, "{} bytes for one prefix", trie.resident());
    // On the way the root widens twice.
    (0..70_000u32).for_each(|number| trie.update(&key(number), &number.to_ne_bytes(), 0).unwrap());
    for number in 0..80_000u32 {
        assert_eq!(
            program_lookup(&trie, &key(number)).unwrap(),
            if number < 70_000 { number.to_ne_bytes() } else { [1; 4] }
        );
    }
}

#[test]
fn racing_writers_never_duplicate_or_lose_a_key() {
    for kind in [MapKind::Hash, MapKind::LruHash] {
        let map = map(kind, 4, 16, 12);
        let balance = |seed| {
            let (mut rng, mut balance) = (Rng::with_seed(seed), 0i64);
            for _ in 0..200_000 {
                let key = rng.u32(..if kind.is_lru() { 20 } else { 8 }).to_ne_bytes();
                match rng.u8(..3) {
                    0 => balance += i64::from(map.update(&key, &[rng.u8(..); 16], flags::NOEXIST).is_ok()),
                    1 => balance -= i64::from(map.delete(&key).is_ok()),
                    _ => assert!(get(&map, &key).is_none_or(|value| value == [value[0]; 16])),
                }
            }
            balance
        };
        let total: i64 = std::thread::scope(|scope| {
            [1, 2, 3].map(|seed| scope.spawn(move || balance(seed))).map(|thread| thread.join().unwrap())
        })
        .iter()
        .sum();
        assert_eq!(Some(contents(&map).len() as u32), map.count());
        assert!(kind.is_lru() || total == contents(&map).len() as i64);
    }
}

#[test]
fn queues_and_stacks_match_a_deque() {
    for kind in [MapKind::Queue, MapKind::Stack] {
        let (mut rng, map, mut model) = (Rng::with_seed(1), map(kind, 0, 3, 5), VecDeque::new());
        for _ in 0..2000 {
            let mut value = [rng.u8(..); 3];
            if rng.bool() {
                let expected = if kind == MapKind::Queue { model.pop_front() } else { model.pop_back() };
                assert_eq!(map.take(&[], &mut value, 0).ok().map(|()| value), expected);
            } else if model.len() < 5 || rng.bool() {
                map.update(&[], &value, flags::EXIST).unwrap();
                model.push_back(value);
                model.drain(..model.len().saturating_sub(5));
            } else {
                assert_eq!(map.update(&[], &value, 0), Err(Errno::TOOBIG));
            }
        }
    }
}

#[test]
fn a_ring_delivers_in_order_and_counts_losses() {
    let (mut rng, map, mut model, mut lost) =
        (Rng::with_seed(1), map(MapKind::RingBuf, 0, 0, 4096), VecDeque::new(), 0);
    let ring = map.raw().ring().unwrap();
    for _ in 0..20_000 {
        let (data, discard) = (vec![rng.u8(..); rng.usize(..700)], rng.u8(..5) == 0);
        match rng.u8(..5) {
            0 | 1 => assert_eq!(map.next_record().map(|record| record.data), model.pop_front()),
            _ => match ring.reserve(data.len() as u64, 0) {
                // SAFETY: the record was just reserved with this length.
                Some(record) => unsafe {
                    record.copy_from(data.as_ptr(), data.len());
                    Ring::commit(record, discard);
                    model.extend((!discard).then_some(data));
                },
                None => lost += 1,
            },
        }
    }
    assert!(lost > 0 && ring.lost() == lost);
}

#[test]
fn dumping_a_sparse_map_touches_no_memory() {
    for kind in [MapKind::PerCpuArray, MapKind::Hash] {
        let map = map(kind, 4, 8, 50_000_000);
        map.update(&49_999_999u32.to_ne_bytes(), &vec![1; map.value_len()], 0).unwrap();
        assert_eq!(contents(&map).len(), 1);
        assert!(map.resident() < 64 << 20);
    }
}

#[test]
fn inner_maps_must_match_and_outlive_the_burst() {
    let template = MapDef::new(MapKind::Array, 4, 8, 2);
    let outer = Map::create(MapDef::new(MapKind::ArrayOfMaps, 4, 4, 1), Some(template)).unwrap();
    assert_eq!(outer.set_inner(&[0; 4], &map(MapKind::Array, 4, 8, 1), 0), Err(Errno::INVAL));
    outer.set_inner(&[0; 4], &map(MapKind::Array, 4, 8, 2), 0).unwrap();
    {
        let mut participant = Collector::local().unwrap().register().unwrap();
        let _pinned = participant.pin();
        let inner = outer.raw().lookup(&[0; 4], 0);
        outer.delete(&[0; 4]).unwrap();
        // SAFETY: the burst keeps the inner map mapped, which is what this tests.
        assert_eq!(*unsafe { crate::RawMap::from_address(inner as usize) }.def(), template);
    }
}

/// The keys of the crash test. As prefixes, they overlap.
fn crash_key(number: u8) -> [u8; 8] {
    [8 + number % 24, 0, 0, 0, 10, number / 24, 0, 0]
}

/// Kills a second process in the middle of its writes, over and over.
#[test]
fn a_killed_writer_leaves_whole_entries_and_blocks_nobody() {
    if let Ok(descriptors) = std::env::var("UXDP_TEST_WRITER") {
        // SAFETY: the parent passed these descriptors, and keeps to the protocols.
        let map = unsafe {
            let mut fds = descriptors.split(' ').map(|fd| OwnedFd::from_raw_fd(fd.parse().unwrap()));
            Map::open(fds.next().unwrap(), fds.next().unwrap()).unwrap()
        };
        let mut rng = Rng::new();
        for _ in 0..50_000_000 {
            map.update(&crash_key(rng.u8(..48)), &[rng.u8(1..); 64], 0).unwrap();
        }
        return;
    }
    for kind in [MapKind::Hash, MapKind::LpmTrie] {
        let (map, stop) = (map(kind, 8, 64, 64), AtomicBool::new(false));
        let fds = [map.fd(), Collector::local().unwrap().fd()].map(|fd| rustix::io::dup(fd).unwrap());
        let reset = || (0..48).for_each(|number| map.update(&crash_key(number), &[0; 64], 0).unwrap());
        reset();
        std::thread::scope(|scope| {
            scope.spawn(|| {
                while !stop.load(Relaxed) {
                    assert!(contents(&map).values().all(|value| *value == [value[0]; 64]));
                }
            });
            for _ in 0..25 {
                let mut writer = std::process::Command::new(std::env::current_exe().unwrap())
                    .arg("a_killed_writer")
                    .env("UXDP_TEST_WRITER", format!("{} {}", fds[0].as_raw_fd(), fds[1].as_raw_fd()))
                    .stdout(std::process::Stdio::null())
                    .spawn()
                    .unwrap();
                while get(&map, &crash_key(0)).unwrap()[0] == 0 && writer.try_wait().unwrap().is_none() {
                    std::thread::sleep(Duration::from_millis(1));
                }
                writer.kill().unwrap();
                writer.wait().unwrap();
                reset();
            }
            stop.store(true, Relaxed);
        });
        assert!((0..48).all(|number| program_lookup(&map, &crash_key(number)) == Some(vec![0; 64])));
    }
}

fn reopen(file: &tempfile::NamedTempFile) -> Result<Map, CreateError> {
    Pinned::inspect(file.reopen().unwrap())?.adopt()
}

/// After a crash no checksum covers a file, so whatever it holds must be refused or be safe to use.
#[test]
fn an_unsealed_file_with_random_damage_is_refused_or_usable() {
    let (mut rng, mut refused) = (Rng::with_seed(1), 0);
    for kind in [MapKind::LruHash, MapKind::LpmTrie] {
        let [file, copy] = [(); 2].map(|()| tempfile::NamedTempFile::new().unwrap());
        let def = MapDef::new(kind, 8, 8, 64).with_flags(if kind == MapKind::LpmTrie {
            flags::NO_PREALLOC
        } else {
            0
        });
        let map = Map::create_pinned(file.reopen().unwrap(), def, 0).unwrap();
        (0..48).for_each(|number| map.update(&crash_key(number), &[number; 8], 0).unwrap());
        let whole = std::fs::read(&file).unwrap();
        let used: Vec<_> = (0..whole.len()).filter(|at| whole[*at] != 0).collect();
        for damages in (0..200).map(|round| round % 4) {
            let mut bytes = whole.clone();
            (0..damages).for_each(|_| bytes[rng.choice(&used).unwrap() + rng.usize(..8)] = rng.u8(..));
            std::fs::write(&copy, &bytes).unwrap();
            let Ok(opened) = reopen(&copy) else {
                assert!(damages > 0 && std::fs::read(&copy).unwrap() == bytes);
                refused += 1;
                continue;
            };
            assert!(damages > 0 || contents(&opened) == contents(&map));
            for number in 0..=255 {
                program_lookup(&opened, &crash_key(number));
                // The map may be frozen or full.
                _ = (opened.update(&crash_key(number), &[0; 8], 0), opened.delete(&crash_key(number / 2)));
            }
            assert_eq!(opened.count(), Some(contents(&opened).len() as u32));
        }
    }
    assert!(refused > 50);
}
