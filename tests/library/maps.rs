//! The control plane's operations and the rules for definitions, against the kernel's maps.

use std::os::fd::{AsFd, AsRawFd};

use uxdp_core::MapSpec;
use uxdp_core::kernel::KernelMap;
use uxdp_maps::{Map, MapDef, MapKind, MapKind::*, MapStore, Storage, flags};
use uxdp_testkit::needs_root;

#[test]
fn operations_give_the_kernels_values_and_errors() {
    needs_root!();
    let def = |kind, key, entries| MapDef::new(kind, key, 8, entries);
    let defs = [
        def(Array, 4, 5),
        def(Array, 4, 5).with_flags(flags::RDONLY),
        def(PerCpuArray, 4, 5),
        def(Hash, 4, 5),
        def(Hash, 4, 5).with_flags(flags::NO_PREALLOC | flags::WRONLY),
        def(PerCpuHash, 4, 5),
        def(LruHash, 4, 4096),
        def(LruPerCpuHash, 4, 4096),
        def(LpmTrie, 5, 5).with_flags(flags::NO_PREALLOC),
        def(Queue, 0, 5),
        def(Stack, 0, 5),
        def(BloomFilter, 0, 50).with_flags(flags::ZERO_SEED),
        MapDef::new(DevMap, 4, 4, 5),
        MapDef::new(DevMapHash, 4, 4, 5),
    ];
    let mut rng = fastrand::Rng::with_seed(1);
    for def in defs {
        let (kernel, own) =
            (KernelMap::create(&MapSpec::new("test", def), None).unwrap(), Map::create(def, None).unwrap());
        for step in 0..3000 {
            let key = &[rng.u8(..10), 0, 0, 0, rng.u8(..) & 0xa1][..def.key_size as usize];
            let mut value: Vec<u8> = (0..own.value_len()).map(|_| rng.u8(..2)).collect();
            // The only device that is sure to exist is number 1.
            value[1..].iter_mut().filter(|_| def.kind.is_fd_map()).for_each(|byte| *byte = 0);
            let (mut theirs, operation, flags) =
                (value.clone(), rng.u8(..7), [0, 0, 0, 1, 2, 3, 4][rng.usize(..7)]);
            let (expected, outcome) = match operation {
                _ if step == 2900 => (kernel.freeze(), own.freeze()),
                0..3 => (kernel.update(key, &value, flags), own.update(key, &value, flags)),
                3 => (kernel.delete(key), own.delete(key)),
                4 => (kernel.take(key, &mut theirs, 0), own.take(key, &mut value, 0)),
                5 if def.kind.storage() == Storage::Array => {
                    (kernel.next_key(key, &mut theirs[..4]), own.next_key(Some(key), &mut value[..4]))
                }
                _ => (kernel.lookup(key, &mut theirs, flags & 4), own.lookup(key, &mut value, flags & 4)),
            };
            assert_eq!(
                outcome.map(|()| value),
                expected.map(|()| theirs),
                "{def:?}, step {step}: operation {operation} on {key:?}, flags {flags}"
            );
        }
    }
}

#[test]
fn definitions_are_refused_as_in_the_kernel() {
    needs_root!();
    let mut rng = fastrand::Rng::with_seed(1);
    for kind in MapKind::ALL.iter().copied().filter(|kind| !kind.holds_maps()) {
        for _ in 0..150 {
            let [key, value] = [(); 2].map(|()| [0, 4, 4, 4, 8][rng.usize(..5)]);
            let flags = if rng.bool() { 1 << rng.u32(..13) } else { 0 }
                | if kind == LpmTrie { rng.u32(..2) } else { 0 };
            let def = MapDef::new(kind, key, value, if kind == RingBuf { 4096 } else { 2 } - rng.u32(..3))
                .with_flags(flags & !flags::NUMA_NODE);
            assert_eq!(
                def.validate().is_ok(),
                KernelMap::create(&MapSpec::new("test", def), None).is_ok(),
                "{def:?}"
            );
        }
    }
}

#[test]
fn a_full_hash_map_takes_less_memory_than_the_kernels() {
    needs_root!();
    for (kind, key_size, value_size) in
        [(Hash, 4, 8), (Hash, 16, 16), (LruHash, 40, 16), (PerCpuHash, 4, 8), (Hash, 16, 200)]
    {
        // Just past a doubling of the buckets, which is the worst case.
        let def = MapDef::new(kind, key_size, value_size, 100_000);
        let (kernel, own) =
            (KernelMap::create(&MapSpec::new("test", def), None).unwrap(), Map::create(def, None).unwrap());
        let (mut key, value) = (vec![0; key_size as usize], vec![1; own.value_len()]);
        for index in 0..def.max_entries {
            key[..4].copy_from_slice(&index.to_ne_bytes());
            own.update(&key, &value, 0).unwrap();
        }
        let info =
            std::fs::read_to_string(format!("/proc/self/fdinfo/{}", kernel.as_fd().as_raw_fd())).unwrap();
        let theirs: u64 =
            info.lines().find_map(|line| line.strip_prefix("memlock:")?.trim().parse().ok()).unwrap();
        println!(
            "{kind} {key_size}+{value_size}: {} bytes an entry, {} in the kernel",
            own.resident() / 100_000,
            theirs / 100_000
        );
        assert!(own.resident() <= theirs, "{def:?}");
    }
}
