//! Calls of helpers that are not inlined.
//!
//! A buffer on the stack is passed as a copy. Otherwise its address would escape, and the whole
//! stack would have to stay in memory.

use uxdp_vm::helpers::{Arg, Helper};

use super::Lifter;
use crate::analysis::{Kinds, State};
use crate::ir::{Int, Load, Ptr, result};

/// A larger buffer is passed in place.
const MAX_COPY: u64 = 512;

impl<'c> Lifter<'_, 'c> {
    pub(super) fn call_out(&self, state: &State, helper: Helper) -> Int<'c> {
        let ir = self.ir;
        let (mut args, mut copies, mut all_copied) = (vec![ir.word(0).into(); 5], Vec::new(), true);
        for (index, arg) in helper.args().iter().enumerate() {
            let (known, value) = (state.reg(index + 1), self.reg(state, index + 1));
            let copy = arg
                .borrows()
                .and_then(|(len, writes)| Some((u64::from(state.known_len(len, self.program())?), writes)));
            let copy =
                copy.filter(|(len, _)| known.pointees() == Kinds::STACK && (1..=MAX_COPY).contains(len));
            all_copied &= copy.is_some() || arg.borrows().is_none();
            args[index] = match (arg, copy) {
                (Arg::Context | Arg::Frame, _) => ir.int(self.frame),
                (Arg::Callback, _) => ir.int(self.callback_address(state, index + 1)),
                (_, Some((len, writes))) => {
                    let (original, copy) = (self.pointer(known, value), ir.buffer(len as usize));
                    self.copy_words(copy, original, len);
                    copies.extend(writes.then_some((original, copy, len)));
                    ir.int(copy)
                }
                _ => ir.int(value),
            }
            .into();
        }
        args.push(self.env.into());
        let call = ir.call(helper.name(), 64, &args);
        if all_copied && matches!(helper, Helper::MapLookup | Helper::MapUpdate | Helper::MapDelete) {
            let touched = if helper == Helper::MapLookup {
                self.shared.aliases.index()
            } else {
                self.shared.aliases.maps()
            };
            if let Some(call) = result(call).as_instruction() {
                ir.annotate(call, "tbaa", touched);
            }
        }
        copies.into_iter().for_each(|(original, copy, len)| self.copy_words(original, copy, len));
        result(call)
    }

    /// Copies in the units that the helpers read, so that their loads forward from these stores.
    fn copy_words(&self, to: Ptr<'c>, from: Ptr<'c>, len: u64) {
        let ir = self.ir;
        for offset in (0..len).step_by(8) {
            let word =
                ir.load(8 * (len - offset).min(8) as u32, ir.offset(from, offset), Load::Private, None);
            ir.store(ir.offset(to, offset), word, None);
        }
    }
}
