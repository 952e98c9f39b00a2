//! The interface between compiled code and uxdp: what the code exports, and what it may import.
//!
//! The code holds no address and no seed, so the same bytes serve any instance of the maps.

use std::mem::{offset_of, transmute};
use std::sync::Arc;

use uxdp_core::{Error, Frame, Relocated, Result, Tally};
use uxdp_maps::{Map, RawMap};

use crate::clock::{Clock, LoopBudget};
pub use crate::code::symbol;
use crate::helpers::Helper;
use crate::{Code, Env, RouteCache, edges};

/// The version of all that compiled code assumes besides the maps' layouts: these symbols, the
/// helpers' arguments, and the fields of what it is passed. Each version so far has only added to
/// the one before, so stored code of any of them runs.
pub const INTERFACE_VERSION: u32 = 2;

// A change that fails one of these needs a new version.
const _: () =
    assert!(size_of::<Frame>() == 88 && offset_of!(Frame, code) == 56 && offset_of!(Frame, redirect) == 72);
const _: () =
    assert!(offset_of!(Env, high_half) == 32 && offset_of!(Env, clocks) == 48 && size_of::<Clock>() == 64);
const _: () = assert!(offset_of!(Env, jiffies) == 240 && offset_of!(Env, routes) + RouteCache::TRIES == 256);
const _: () =
    assert!(size_of::<PrefetchState>() == 24 && size_of::<Element>() == 32 && size_of::<LoopBudget>() == 16);

/// The most side exits that a hot path counts apart.
pub const MAX_SIDE_EXITS: usize = 512;

/// The prefetch passes of one program.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub struct PrefetchPasses {
    pub bucket: BucketPrefetch,
    pub entry: EntryPrefetch,
    /// How many lookups the bucket prefetch can be sent to.
    pub depth: u32,
}

/// Runs the program on each frame, sets its `code`, and counts the verdicts.
pub type RunBurst = unsafe extern "C" fn(frames: *mut Frame, count: usize, env: *mut Env) -> Tally;
/// Prefetches what each frame's `skip + 1`th large lookup will need. It changes nothing.
pub type BucketPrefetch = unsafe extern "C" fn(
    frames: *const Frame,
    count: usize,
    env: *const Env,
    skip: u32,
    states: *mut PrefetchState,
);
/// Prefetches the entries that the lines of the saved states lead to.
pub type EntryPrefetch = unsafe extern "C" fn(states: *const PrefetchState, count: usize, env: *const Env);

/// What a bucket prefetch found for one frame.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct PrefetchState {
    /// The bucket or root cell that it prefetched.
    pub line: usize,
    /// The map, unless it is a named one.
    pub map: usize,
    /// The key's tag.
    pub tag: u32,
    /// The compiler's number for the map's shape, or zero if there is no entry to prefetch.
    pub shape: u32,
}

/// Added to a bucket prefetch's `skip`: it may take one lookup's result in a small table for every frame's.
pub const GUESS: u32 = 1 << 8;

/// A position in a map, for `bpf_for_each_map_elem`. It starts as zeros.
#[derive(Default)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Element {
    pub key: u64,
    pub value: u64,
    pub cursor: u64,
    /// An array's key, to which `key` then points.
    pub index: u64,
}

pub(crate) extern "C" fn next_element(map: RawMap<'_>, element: &mut Element, cpu: u64) -> u64 {
    let Some((position, key, value)) = map.element_from(element.cursor, cpu as u32) else { return 0 };
    (element.cursor, element.index, element.value) = (position + 1, position, value as u64);
    element.key = if key.is_null() { &raw const element.index as u64 } else { key as u64 };
    1
}

/// Binds an object file to its program's maps and to the helpers. Profilers are told of it if `program` is given.
pub fn link(object: Vec<u8>, maps: &[Map], program: Option<&Relocated>) -> Result<Arc<Code>> {
    Code::load(object, maps, program, |name| import(name, maps), None)
}

/// The burst loop of linked code, and its prefetch passes if it has any.
///
/// # Safety
/// The code must be the compiler's, and the results may be called only while it lives.
pub unsafe fn passes(code: &Code) -> Result<(RunBurst, Option<PrefetchPasses>)> {
    let burst =
        code.symbol(symbol::BURST).ok_or_else(|| Error::Unsupported("the compiler made no loop".into()))?;
    // SAFETY: the compiler gives these symbols these types.
    unsafe {
        let look_ahead = || {
            let bucket = transmute::<usize, BucketPrefetch>(code.symbol(symbol::BUCKET_PREFETCH)?);
            let entry = transmute::<usize, EntryPrefetch>(code.symbol(symbol::ENTRY_PREFETCH)?);
            Some(PrefetchPasses {
                bucket,
                entry,
                depth: *(code.symbol(symbol::PREFETCH_DEPTH)? as *const u32),
            })
        };
        Ok((transmute::<usize, RunBurst>(burst), look_ahead()))
    }
}

pub(crate) fn import(name: &str, maps: &[Map]) -> Option<usize> {
    if let Some(index) = name.strip_prefix(symbol::MAP) {
        return Some(maps.get(index.parse::<usize>().ok()?)?.raw().address());
    }
    let function = match name {
        symbol::NEXT_ELEMENT => next_element as *const (),
        symbol::RENEW_BUDGET => LoopBudget::renew as *const (),
        symbol::END_PATH => edges::end_path as *const (),
        symbol::VARIANT => edges::variant as *const (),
        "memcpy" => libc::memcpy as *const (),
        "memmove" => libc::memmove as *const (),
        "memset" => libc::memset as *const (),
        "memcmp" | "bcmp" => libc::memcmp as *const (),
        _ => Helper::by_name(name)?.entry() as *const (),
    };
    Some(function as usize)
}

/// The column of an instruction's debug location, which tells it from the others of its line. Columns have 16 bits.
pub fn column(pc: usize) -> u32 {
    (pc % usize::from(u16::MAX)) as u32 + 1
}
