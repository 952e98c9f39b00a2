//! Helpers as compiled code calls them. The expected values are from the kernel's source; `tests/programs`
//! compares with a running kernel.

use uxdp_core::{BurstBuffer, Frame};
use uxdp_maps::{Errno, Map, MapDef, MapKind};

use super::Helper;
use crate::Env;

fn call(helper: Helper, given: &[u64]) -> i64 {
    let (mut env, mut args) = (Env::new(0, Default::default()).unwrap(), [0; 5]);
    args[..given.len()].copy_from_slice(given);
    // SAFETY: each test passes what the helper's signature describes.
    unsafe { helper.entry()(args[0], args[1], args[2], args[3], args[4], &mut env) as i64 }
}

fn failure(errno: Errno) -> i64 {
    -i64::from(errno.raw_os_error())
}

fn address<T>(value: &mut T) -> u64 {
    std::ptr::from_mut(value) as u64
}

#[test]
fn the_head_and_the_tail_move_only_within_the_buffer() {
    let mut buffer = BurstBuffer::new();
    buffer.push(&[7; 64]).unwrap();
    // SAFETY: only helpers change the frame.
    let frame: u64 = address::<Frame>(unsafe { &mut buffer.burst().frames_mut()[0] });
    let invalid = failure(Errno::INVAL);
    for (helper, by, result) in [
        (Helper::AdjustHead, -217i64, invalid),
        (Helper::AdjustHead, 51, invalid),
        (Helper::AdjustHead, 50, 0),
        (Helper::AdjustTail, -1, invalid),
        (Helper::AdjustTail, 2, 0),
        (Helper::AdjustMeta, -3, failure(Errno::ACCESS)),
    ] {
        assert_eq!(call(helper, &[frame, by as u64]), result, "{} by {by}", helper.name());
    }
    assert_eq!(buffer.burst().packets().next().unwrap().data(), [&[7; 14][..], &[0; 2]].concat());
}

#[test]
fn a_pop_from_an_empty_queue_zeroes_the_value() {
    let queue = Map::create(MapDef::new(MapKind::Queue, 0, 100, 1), None).unwrap();
    let (map, mut pushed, mut popped) = (queue.raw().address() as u64, [5u8; 100], [9u8; 100]);
    assert_eq!(
        [0, 1].map(|_| call(Helper::MapPush, &[map, address(&mut pushed)])),
        [0, failure(Errno::TOOBIG)]
    );
    assert_eq!((call(Helper::MapPop, &[map, address(&mut popped)]), popped), (0, pushed));
    assert_eq!(
        (call(Helper::MapPop, &[map, address(&mut popped)]), popped),
        (failure(Errno::NOENT), [0; 100])
    );
}

#[test]
fn snprintf_cuts_its_text_and_returns_the_whole_length() {
    let (mut text, mut template, mut number) = ([1u8; 5], *b"n=%u\0", 12345u64);
    assert_eq!(
        call(Helper::Snprintf, &[address(&mut text), 4, address(&mut template), address(&mut number), 8]),
        8
    );
    assert_eq!(&text, b"n=1\0\x01");
}
