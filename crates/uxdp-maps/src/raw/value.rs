//! Copies into and out of values that others may be using.

use std::sync::atomic::{AtomicU32, Ordering::*};

use crate::lock::{Caller, value_lock};
use crate::{MapDef, RawMap, flags};

/// Copies whole words where it can, so that a counter is never seen half written.
///
/// # Safety
/// Both ranges must be valid for `len` bytes. They may be the same range.
#[inline]
pub unsafe fn copy_words(from: *const u8, to: *mut u8, len: usize) {
    #[repr(C, packed)]
    #[derive(Clone, Copy)]
    struct Unaligned<T>(T);

    unsafe fn step<T: Copy>(from: *const u8, to: *mut u8, at: &mut usize, len: usize) {
        while *at + size_of::<T>() <= len {
            // SAFETY: in bounds by the loop's condition. Volatile, because others write these bytes.
            unsafe {
                to.add(*at)
                    .cast::<Unaligned<T>>()
                    .write_volatile(from.add(*at).cast::<Unaligned<T>>().read_volatile())
            };
            *at += size_of::<T>();
        }
    }
    let mut at = 0;
    // SAFETY: the caller vouches for `len` bytes at each address, and every access lies within them.
    unsafe {
        step::<u64>(from, to, &mut at, len);
        step::<u32>(from, to, &mut at, len);
        step::<u8>(from, to, &mut at, len);
    }
}

/// Whether the bytes at `shared`, which others may be writing, are `expected`.
///
/// # Safety
/// `shared` must be valid for as many bytes, and aligned to a word if there is a whole one.
#[inline]
pub(crate) unsafe fn equal_words(shared: *const u8, expected: &[u8]) -> bool {
    let (words, tail) = expected.as_chunks();
    // SAFETY: each access lies within the bytes that the caller vouches for.
    unsafe {
        let word = |(at, word): (usize, &[u8; 8])| {
            shared.cast::<u64>().add(at).read_volatile() ^ u64::from_ne_bytes(*word)
        };
        let byte =
            |(at, byte): (usize, &u8)| u64::from(shared.add(8 * words.len() + at).read_volatile() ^ byte);
        words
            .iter()
            .enumerate()
            .map(word)
            .chain(tail.iter().enumerate().map(byte))
            .fold(0, |all, one| all | one)
            == 0
    }
}

/// One element's value: in its entry, or once in each CPU's area.
#[derive(Clone, Copy)]
pub(crate) struct Value<'a> {
    map: RawMap<'a>,
    first: *mut u8,
}

impl<'a> Value<'a> {
    /// # Safety
    /// `first` must be CPU 0's value of an element of `map`.
    pub unsafe fn new(map: RawMap<'a>, first: *mut u8) -> Self {
        Self { map, first }
    }

    #[inline]
    pub fn on(self, cpu: u32) -> *mut u8 {
        let layout = self.map.layout();
        let area = if cpu < layout.cpus { cpu } else { 0 };
        self.first.wrapping_add(area as usize * layout.cpu_area_size as usize)
    }

    /// Sets the value of an element that nobody can see yet.
    #[inline(always)]
    pub fn initialise(self, from: &[u8], caller: Caller) {
        let def = self.map.def();
        if def.has_special_fields() || (def.kind.is_per_cpu() && caller != Caller::ControlPlane) {
            for cpu in 0..self.map.layout().cpus {
                // SAFETY: each area has room for a value.
                unsafe { self.on(cpu).write_bytes(0, def.value_size as usize) };
            }
        }
        self.write(from, 0, caller);
    }

    /// Overwrites the value: one CPU's for a program, and every CPU's for the control plane.
    #[inline(always)]
    pub fn write(self, from: &[u8], update_flags: u64, caller: Caller) {
        let size = self.map.stored_value_size();
        let _guard = self.lock(update_flags);
        match caller {
            // SAFETY: the slice and the element both have `size` bytes.
            Caller::Program { cpu } => unsafe { self.copy(from[..size].as_ptr(), self.on(cpu)) },
            Caller::ControlPlane => {
                for (cpu, from) in (0..self.map.layout().cpus).zip(from.chunks(size.next_multiple_of(8))) {
                    // SAFETY: each CPU's area has room for a value, and the slice is one value long.
                    unsafe { self.copy(from[..size].as_ptr(), self.on(cpu)) };
                }
            }
        }
    }

    /// Copies out every CPU's value, each padded to 8 bytes, with special fields as zeros.
    pub fn read(self, into: &mut [u8], lookup_flags: u64) {
        let size = self.map.stored_value_size();
        into.fill(0);
        let _guard = self.lock(lookup_flags);
        for (cpu, into) in (0..self.map.layout().cpus).zip(into.chunks_mut(size.next_multiple_of(8))) {
            // SAFETY: the slice and the element both have `size` bytes.
            unsafe { self.copy(self.on(cpu), into[..size].as_mut_ptr()) };
        }
    }

    /// Whether [`Self::read`] would give `expected`. A lock that is held makes it differ.
    #[inline]
    pub fn equals(self, expected: &[u8]) -> bool {
        let size = self.map.stored_value_size();
        let mut each = (0..self.map.layout().cpus).zip(expected.chunks(size.next_multiple_of(8)));
        // SAFETY: each CPU's area has a whole value, aligned to a word.
        each.all(|(cpu, expected)| unsafe { equal_words(self.on(cpu), &expected[..size]) })
    }

    /// Disowns the value's timer, which then never fires.
    #[inline]
    pub fn cancel_timer(self) {
        if let Some(timer) = self.field(self.map.def().timer_offset) {
            timer.store(0, Release);
        }
    }

    /// Forgets who held the value's lock and timer.
    pub fn clear_special_fields(self) {
        self.cancel_timer();
        if let Some(lock) = self.field(self.map.def().lock_offset) {
            lock.store(0, Release);
        }
    }

    fn field(self, offset: u32) -> Option<&'a AtomicU32> {
        // SAFETY: a valid definition has its special fields aligned, inside the value.
        (offset != MapDef::ABSENT)
            .then(|| unsafe { AtomicU32::from_ptr(self.first.add(offset as usize).cast()) })
    }

    #[inline]
    fn lock(self, operation_flags: u64) -> Option<crate::lock::Guard<'a>> {
        self.field(self.map.def().lock_offset)
            .filter(|_| operation_flags & flags::LOCK != 0)
            .and_then(value_lock)
    }

    /// Copies a value's bytes, around its special fields.
    #[inline(always)]
    unsafe fn copy(self, from: *const u8, to: *mut u8) {
        // SAFETY: the caller vouches for two whole values, and the rest is the part after their last special field.
        unsafe {
            let at =
                if self.map.def().has_special_fields() { self.copy_up_to_last_field(from, to) } else { 0 };
            copy_words(from.add(at), to.add(at), self.map.stored_value_size() - at);
        }
    }

    /// Returns where that field ends.
    unsafe fn copy_up_to_last_field(self, from: *const u8, to: *mut u8) -> usize {
        let (def, mut at) = (self.map.def(), 0);
        let mut fields = [(def.lock_offset, 4), (def.timer_offset, 16)];
        fields.sort_unstable();
        for (offset, size) in fields.into_iter().filter(|(offset, _)| *offset != MapDef::ABSENT) {
            // SAFETY: the fields lie inside the value, for which the caller vouches.
            unsafe { copy_words(from.add(at), to.add(at), (offset as usize).saturating_sub(at)) };
            at = offset as usize + size;
        }
        at
    }
}
