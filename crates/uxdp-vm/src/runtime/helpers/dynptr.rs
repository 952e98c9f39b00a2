//! Dynptrs: checked views of a map's value, a ring buffer's record or the frame.

use uxdp_core::Frame;
use uxdp_maps::{Errno, Result, Ring};

use super::call::{Call, Outcome};
use super::{events, packet};

const MAX_SIZE: u64 = (1 << 24) - 1;

/// A `struct bpf_dynptr`. Only helpers write one, which the verifier or the interpreter ensures.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
#[repr(C)]
pub(crate) struct Dynptr {
    /// The memory, the frame's descriptor, or null.
    pub base: u64,
    /// The size, under a [`Source`].
    size: u32,
    offset: u32,
}

#[derive(Clone, Copy)]
enum Source {
    Memory = 1,
    Record,
    Frame,
}

impl Dynptr {
    fn new(source: Source, base: u64, size: u64) -> Result<Self> {
        if size > MAX_SIZE {
            Err(Errno::TOOBIG)
        } else {
            Ok(Self { base, size: (source as u32) << 28 | size as u32, offset: 0 })
        }
    }

    fn is(self, source: Source) -> bool {
        self.size >> 28 == source as u32
    }

    /// The record's address and size, if it is a view of one.
    pub fn record(self) -> Option<(u64, u64)> {
        self.is(Source::Record).then(|| (self.base, self.len()))
    }

    pub fn len(self) -> u64 {
        u64::from(self.size) & MAX_SIZE
    }

    /// Where `len` bytes at `offset` start, counted from the base.
    fn locate(self, offset: u64, len: u64) -> Result<u32> {
        match self.base {
            0 => Err(Errno::INVAL),
            _ if len > self.len() || offset > self.len() - len => Err(Errno::TOOBIG),
            _ => Ok(self.offset + offset as u32),
        }
    }

    /// # Safety
    /// `buffer` must be valid, and writable unless `store`.
    unsafe fn transfer(self, offset: u64, buffer: *mut [u8], store: bool) -> Result<()> {
        let start = self.locate(offset, buffer.len() as u64)?;
        let (inside, outside) = ((self.base + u64::from(start)) as *mut u8, buffer.cast::<u8>());
        // SAFETY: the range is inside the view, whose base a helper took from a checked argument.
        unsafe {
            match (self.is(Source::Frame), store) {
                (true, _) => return packet::transfer(&mut *(self.base as *mut Frame), start, buffer, store),
                (false, true) => inside.copy_from(outside, buffer.len()),
                (false, false) => outside.copy_from(inside, buffer.len()),
            }
        }
        Ok(())
    }

    /// Stores what `produce` puts in a buffer, piece by piece.
    fn store_pieces(
        self,
        offset: u64,
        len: u64,
        mut produce: impl FnMut(u64, &mut [u8]) -> Result<()>,
    ) -> Outcome {
        self.locate(offset, len)?;
        let mut buffer = [0; 256];
        for done in (0..len).step_by(buffer.len()) {
            let piece = &mut buffer[..(len - done).min(256) as usize];
            produce(done, piece)?;
            // SAFETY: the buffer is a live slice.
            unsafe { self.transfer(offset + done, piece, true) }?;
        }
        Ok(0)
    }
}

fn no_flags(flags: u64) -> Result<()> {
    if flags == 0 { Ok(()) } else { Err(Errno::INVAL) }
}

/// Stores the new dynptr, or a null one.
fn finish(mut call: Call<'_>, index: usize, made: Result<Dynptr>) -> Outcome {
    call.set_dynptr(index, made.unwrap_or_default());
    made.map(|_| 0)
}

pub fn from_memory(call: Call<'_>) -> Outcome {
    let made = Dynptr::new(Source::Memory, call.args[0], call.args[1])
        .and_then(|made| no_flags(call.args[2]).map(|()| made));
    finish(call, 3, made)
}

pub fn from_frame(mut call: Call<'_>) -> Outcome {
    let made = no_flags(call.args[1]).and(Dynptr::new(
        Source::Frame,
        call.args[0],
        packet::total_len(call.frame(0)) as u64,
    ));
    finish(call, 2, made)
}

pub fn reserve(call: Call<'_>) -> Outcome {
    let size = u64::from(call.args[1] as u32);
    let made = no_flags(call.args[2]).and(Dynptr::new(Source::Record, 0, size)).and_then(|empty| {
        let record = events::ring(&call, 0)?.reserve(size, call.env.cpu).ok_or(Errno::INVAL)?;
        Ok(Dynptr { base: record as u64, ..empty })
    });
    finish(call, 3, made)
}

pub fn commit<const DISCARD: bool>(call: Call<'_>) -> Outcome {
    if let Some((record, _)) = call.dynptr(0).record() {
        // SAFETY: the view came from `reserve`, and none of its copies can be used after this.
        unsafe { Ring::commit(record as *mut u8, DISCARD) };
    }
    finish(call, 0, Ok(Dynptr::default()))
}

pub fn clone(call: Call<'_>) -> Outcome {
    let original = call.dynptr(0);
    finish(call, 1, original.locate(0, 0).map(|_| original))
}

pub fn read(call: Call<'_>) -> Outcome {
    no_flags(call.args[4])?;
    // SAFETY: the helper's signature says that the buffer may be written.
    unsafe { call.dynptr(2).transfer(call.args[3], call.memory(0), false) }.map(|()| 0)
}

pub fn write(call: Call<'_>) -> Outcome {
    call.dynptr(0).locate(call.args[1], call.memory(2).len() as u64)?;
    no_flags(call.args[4])?;
    // SAFETY: the helper's signature says that the buffer may be read.
    unsafe { call.dynptr(0).transfer(call.args[1], call.memory(2), true) }.map(|()| 0)
}

pub fn data(call: Call<'_>) -> Outcome {
    let view = call.dynptr(0);
    Ok(view
        .locate(call.args[1], call.args[2])
        .ok()
        .filter(|_| !view.is(Source::Frame))
        .map_or(0, |start| view.base + u64::from(start)))
}

/// The address of `len` bytes at `offset`, if they lie in one piece.
fn contiguous(view: Dynptr, offset: u64, len: u64) -> Result<Option<u64>> {
    let start = view.locate(offset, len)?;
    if !view.is(Source::Frame) {
        return Ok(Some(view.base + u64::from(start)));
    }
    // SAFETY: the base is the frame that the program is running on.
    let frame = unsafe { &mut *(view.base as *mut Frame) };
    let empty = (frame.data.wrapping_add(start as usize), 0);
    let (first, size) = packet::pieces(frame, start, len as u32)?.next().unwrap_or(empty);
    Ok((size as u64 == len).then_some(first as u64))
}

pub fn slice(call: Call<'_>) -> Outcome {
    let (view, [_, offset, buffer, len, _]) = (call.dynptr(0), call.args);
    Ok(match contiguous(view, offset, len) {
        Ok(Some(address)) => address,
        Ok(None) if buffer != 0 => {
            // SAFETY: the kfunc's signature says that a buffer that is not null has `len` bytes.
            unsafe { view.transfer(offset, call.memory(2), false) }.map_or(0, |()| buffer)
        }
        _ => 0,
    })
}

pub fn copy(call: Call<'_>) -> Outcome {
    let (to, from, [_, to_offset, _, from_offset, len]) = (call.dynptr(0), call.dynptr(2), call.args);
    let whole = |view, offset| {
        Some(std::ptr::slice_from_raw_parts_mut(
            contiguous(view, offset, len).ok()?? as *mut u8,
            len as usize,
        ))
    };
    match (whole(to, to_offset), whole(from, from_offset)) {
        // SAFETY: the range is inside its view.
        (_, Some(source)) => return unsafe { to.transfer(to_offset, source, true) }.map(|()| 0),
        // SAFETY: `whole` found the target's range inside its view, in one piece.
        (Some(target), None) => return unsafe { from.transfer(from_offset, target, false) }.map(|()| 0),
        (None, None) => {}
    }
    // A null view has no size here, which is too small rather than invalid.
    if [(to, to_offset), (from, from_offset)]
        .iter()
        .any(|(view, offset)| len > view.len() || *offset > view.len() - len)
    {
        return Err(Errno::TOOBIG);
    }
    if len == 0 {
        return Ok(0);
    }
    to.store_pieces(to_offset, len, |done, piece| {
        // SAFETY: the piece is a live, writable slice.
        unsafe { from.transfer(from_offset + done, piece, false) }
    })
}

pub fn fill(call: Call<'_>) -> Outcome {
    let (view, [_, offset, len, byte, _]) = (call.dynptr(0), call.args);
    if view.base == 0 {
        return if offset | len == 0 { Ok(0) } else { Err(Errno::TOOBIG) };
    }
    view.store_pieces(offset, len, |_, piece| {
        piece.fill(byte as u8);
        Ok(())
    })
}

pub fn adjust(mut call: Call<'_>) -> Outcome {
    let (view, [_, start, end, ..]) = (call.dynptr(0), call.args);
    if view.base == 0 || start > end {
        return Err(Errno::INVAL);
    }
    let offset = view.locate(start, end - start).map_err(|_| Errno::RANGE)?;
    call.set_dynptr(
        0,
        Dynptr { offset, size: view.size & !(MAX_SIZE as u32) | (end - start) as u32, ..view },
    );
    Ok(0)
}

pub fn is_null(call: Call<'_>) -> Outcome {
    Ok((call.dynptr(0).base == 0).into())
}

/// Only views of socket buffers are ever read-only.
pub fn is_read_only(_: Call<'_>) -> Outcome {
    Ok(0)
}

pub fn size(call: Call<'_>) -> Outcome {
    call.dynptr(0).locate(0, 0).map(|_| call.dynptr(0).len())
}
