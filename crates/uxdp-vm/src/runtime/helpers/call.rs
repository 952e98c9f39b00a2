//! A helper's arguments, read as its signature describes them.

use std::ffi::CStr;
use std::sync::atomic::AtomicU32;

use bytemuck::Pod;
use smallvec::SmallVec;
use uxdp_core::Frame;
use uxdp_maps::{Errno, RawMap, Result, copy_words};

use super::{Arg, Dynptr, Helper, Len};
use crate::Env;

/// A number for r0, or an error that goes there negated.
pub(super) type Outcome = Result<u64>;

#[inline(always)]
pub(super) fn encode(outcome: Outcome) -> u64 {
    outcome.unwrap_or_else(|errno| -i64::from(errno.raw_os_error()) as u64)
}

/// Bytes that cannot change while a helper reads them.
pub(super) enum Input<'a> {
    Private(&'a [u8]),
    Copied(SmallVec<[u8; 64]>),
}

impl std::ops::Deref for Input<'_> {
    type Target = [u8];

    #[inline(always)]
    fn deref(&self) -> &[u8] {
        match self {
            Self::Private(bytes) => bytes,
            Self::Copied(bytes) => bytes,
        }
    }
}

/// The checks in the accessors are of constants, and compile to nothing.
pub(super) struct Call<'a> {
    signature: &'static [Arg],
    pub args: [u64; 5],
    pub env: &'a mut Env,
}

impl<'a> Call<'a> {
    /// # Safety
    /// The arguments must be what the helper's signature describes, and `env` not in use elsewhere.
    #[inline(always)]
    pub unsafe fn new(helper: Helper, args: [u64; 5], env: *mut Env) -> Self {
        // SAFETY: the caller has the only use of `env` for the length of the call.
        Self { signature: helper.args(), args, env: unsafe { &mut *env } }
    }

    #[inline(always)]
    pub fn map(&self, index: usize) -> RawMap<'a> {
        assert!(self.signature[index] == Arg::Map);
        // SAFETY: the signature says that this is a map, which stays mapped to the end of the burst.
        unsafe { RawMap::from_address(self.args[index] as usize) }
    }

    #[inline(always)]
    pub fn frame(&mut self, index: usize) -> &mut Frame {
        assert!(matches!(self.signature[index], Arg::Context | Arg::Frame));
        // SAFETY: the signature says that this is the frame, and the program is suspended in this call.
        unsafe { &mut *(self.args[index] as *mut Frame) }
    }

    /// A buffer as a raw slice, because it may overlap another or change under other workers.
    #[inline(always)]
    pub fn memory(&self, index: usize) -> *mut [u8] {
        let (Arg::In(len) | Arg::Out(len) | Arg::Kept(len)) = self.signature[index] else { unreachable!() };
        let len = match len {
            Len::Key => self.map(0).def().key_size,
            Len::Value => self.map(0).def().value_size,
            Len::Fixed(len) => len,
            Len::Arg(other) => self.args[other] as u32,
        };
        match self.args[index] {
            0 => std::ptr::slice_from_raw_parts_mut(std::ptr::dangling_mut(), 0),
            address => std::ptr::slice_from_raw_parts_mut(address as *mut u8, len as usize),
        }
    }

    /// A buffer's bytes. Other threads may write a map's value at any time, so all but the stack is copied.
    #[inline(always)]
    pub fn input(&self, index: usize) -> Input<'_> {
        let memory = self.memory(index);
        if self.is_on_stack(memory) {
            // SAFETY: the signature vouches for the buffer, and only this thread has its stack.
            return Input::Private(unsafe { &*memory });
        }
        let mut copy = SmallVec::from_elem(0, memory.len());
        // SAFETY: the signature vouches for the buffer, and the copy is as long.
        unsafe { copy_words(memory.cast(), copy.as_mut_ptr(), memory.len()) };
        Input::Copied(copy)
    }

    #[inline(always)]
    fn is_on_stack(&self, memory: *mut [u8]) -> bool {
        let here = 0u8;
        ((&raw const here).addr()..self.env.stack_top).contains(&memory.addr())
    }

    /// Has `change` work on the start of a buffer: where it is, if that is on the stack, and otherwise on a copy.
    #[inline(always)]
    pub fn in_place<T: Pod, R>(
        &mut self,
        index: usize,
        change: impl FnOnce(&mut Env, &mut T) -> Result<R>,
    ) -> Result<R> {
        assert!(matches!(self.signature[index], Arg::Out(_)));
        let (memory, mut copy) = (self.memory(index), T::zeroed());
        if memory.len() < size_of::<T>() {
            return Err(Errno::INVAL);
        }
        let (original, copy) = (memory.cast::<T>(), &raw mut copy);
        let is_private = self.is_on_stack(memory) && original.is_aligned();
        // SAFETY: the signature vouches for the buffer, any bytes are a `T`, and only this thread has its stack.
        unsafe {
            if !is_private {
                copy_words(original.cast(), copy.cast(), size_of::<T>());
            }
            let outcome = change(self.env, &mut *if is_private { original } else { copy });
            if !is_private {
                copy_words(copy.cast(), original.cast(), size_of::<T>());
            }
            outcome
        }
    }

    /// Writes the start of a buffer.
    #[inline(always)]
    pub fn output(&mut self, index: usize, bytes: &[u8]) {
        let memory = self.memory(index);
        assert!(!matches!(self.signature[index], Arg::In(_)) && bytes.len() <= memory.len());
        // SAFETY: the signature says that the buffer may be written, and the bytes fit.
        unsafe { copy_words(bytes.as_ptr(), memory.cast(), bytes.len()) };
    }

    pub fn string(&self, index: usize) -> &'a [u8] {
        assert!(self.signature[index] == Arg::String);
        // SAFETY: the signature says that this is a terminated string, which lies in a frozen map.
        unsafe { CStr::from_ptr(self.args[index] as *const _) }.to_bytes()
    }

    /// The first word of a spin lock or timer.
    #[inline(always)]
    pub fn field(&self, index: usize) -> &'a AtomicU32 {
        assert!(matches!(self.signature[index], Arg::Lock | Arg::Timer));
        // SAFETY: the signature says that this is such a field, and the map's definition has it aligned.
        unsafe { AtomicU32::from_ptr(self.args[index] as *mut u32) }
    }

    #[inline(always)]
    pub fn dynptr(&self, index: usize) -> Dynptr {
        assert!(self.signature[index] == Arg::Dynptr);
        // SAFETY: the signature says that there is room for a dynptr at this address.
        unsafe { (self.args[index] as *const Dynptr).read_unaligned() }
    }

    #[inline(always)]
    pub fn set_dynptr(&mut self, index: usize, dynptr: Dynptr) {
        assert!(matches!(self.signature[index], Arg::Dynptr | Arg::NewDynptr));
        // SAFETY: the signature says that there is room for a dynptr at this address.
        unsafe { (self.args[index] as *mut Dynptr).write_unaligned(dynptr) }
    }
}
