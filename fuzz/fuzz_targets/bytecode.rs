//! The checked engine on arbitrary bytecode, with a map of every kind.
#![no_main]

use std::sync::{Arc, LazyLock};

use uxdp_core::{BurstBuffer, MapSpec, Relocated};
use uxdp_maps::{Collector, Map, MapDef, MapKind::*, flags};
use uxdp_vm::helpers::Helper;
use uxdp_vm::{Env, Interpreter, Services};

/// They last, so that programs meet what others left.
static MAPS: LazyLock<Vec<Map>> = LazyLock::new(|| {
    let array = MapDef::new(Array, 4, 64, 1);
    let special = |kind| MapDef { lock_offset: 4, timer_offset: 8, ..MapDef::new(kind, 4, 32, 4) };
    let mut defs = vec![array, array.with_flags(flags::RDONLY_PROG), special(Array), special(Hash), MapDef::new(RingBuf, 0, 0, 4096)];
    defs.push(MapDef::new(LpmTrie, 8, 8, 8).with_flags(flags::NO_PREALLOC));
    defs.extend([LruHash, PerCpuHash, PerCpuArray, ProgArray, PerfEventArray, DevMap, ArrayOfMaps].map(|kind| MapDef::new(kind, 4, 4, 4)));
    defs.extend([Queue, Stack, BloomFilter].map(|kind| MapDef::new(kind, 0, 8, 4)));
    let maps: Vec<_> = defs.into_iter().map(|def| Map::create(def, def.kind.holds_maps().then_some(array)).unwrap()).collect();
    maps.iter().filter(|map| map.template().is_some()).for_each(|outer| outer.set_inner(&[0; 4], &maps[0], 0).unwrap());
    maps.iter().for_each(|map| map.count_consumer(true));
    maps
});

thread_local! {
    static STATE: std::cell::RefCell<(Env, Arc<Services>, BurstBuffer)> = {
        let services = Arc::<Services>::default();
        services.admit(MAPS.iter().cloned());
        (Env::new(0, services.clone()).unwrap(), services, BurstBuffer::with_fragments()).into()
    };
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let program = Relocated {
        insns: bytes.chunks_exact(8).map(bytemuck::pod_read_unaligned).collect(),
        maps: MAPS.iter().map(|map| MapSpec::new("map", *map.def())).collect(),
        kfuncs: Helper::ALL.iter().filter(|helper| helper.number() == 0).map(|helper| helper.name().into()).collect(),
        ..Relocated::default()
    };
    let Ok(interpreter) = Interpreter::new(program, MAPS.clone(), 5000).map(Arc::new) else { return };
    STATE.with_borrow_mut(|(env, services, buffer)| {
        buffer.clear();
        [64, 5000].into_iter().for_each(|len| buffer.push(&[1; 5000][..len]).unwrap());
        let mut participant = Collector::local().unwrap().register().unwrap();
        let _pinned = participant.pin();
        // SAFETY: the frames are the buffer's, and the thread is pinned.
        unsafe { buffer.burst().frames_mut().iter_mut().for_each(|frame| drop(interpreter.run(frame, env))) };
        services.run_timers().unwrap();
    });
    MAPS.iter().for_each(|map| while map.next_record().is_some() {});
});
