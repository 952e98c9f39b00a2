//! Inlined helpers that read, reshape or steer the frame.

use std::mem::offset_of;

use inkwell::IntPredicate::*;
use inkwell::values::BasicValue;
use uxdp_core::kernel::probes::SHORT_METADATA;
use uxdp_core::{Action, Frame, MIN_FRAME, Redirect};
use uxdp_maps::Errno;
use uxdp_vm::helpers::Helper;

use super::Lifter;
use crate::analysis::State;
use crate::ir::{Int, Odds, Ptr};

const DATA: usize = offset_of!(Frame, data);
const END: usize = offset_of!(Frame, end);
const META: usize = offset_of!(Frame, meta);
const LOWEST: usize = offset_of!(Frame, lowest);
const FLOOR: usize = offset_of!(Frame, floor);
const CEILING: usize = offset_of!(Frame, ceiling);
/// Longer checksums are left to the helper's own loop.
const MAX_INLINE_CHECKSUM: i64 = 128;

impl<'c> Lifter<'_, 'c> {
    pub(super) fn packet_helper(&self, state: &State, helper: Helper) -> Option<Int<'c>> {
        let (ir, linear) = (self.ir, !self.program().attach_type.fragments);
        let by = || ir.sign_extend(ir.int(self.reg(state, 2)), 32, 64);
        match helper {
            Helper::AdjustHead => Some(self.adjust_head(by())),
            Helper::AdjustMeta => Some(self.adjust_meta(state, by())),
            Helper::AdjustTail if linear => Some(self.adjust_tail(by())),
            Helper::BufferLen if linear => Some(self.distance(DATA, END)),
            Helper::LoadBytes | Helper::StoreBytes => Some(self.copy_bytes(state, helper)),
            Helper::CsumDiff => self.csum_diff(state),
            Helper::Redirect if state.reg(2).constant() == Some(0) => {
                self.set_redirect(ir.word(Redirect::DEVICE), ir.int(self.reg(state, 1)));
                Some(ir.word(Action::Redirect as u64))
            }
            Helper::RedirectMap => self.redirect_map(state),
            _ => None,
        }
    }

    fn distance(&self, from: usize, to: usize) -> Int<'c> {
        self.ir.sub(self.ir.int(self.frame_pointer(to)), self.ir.int(self.frame_pointer(from)))
    }

    fn set_in_frame(&self, offset: usize, value: impl BasicValue<'c>) {
        self.ir.store(self.ir.field(self.frame, offset), value, self.shared.aliases.frame());
    }

    fn set_meta(&self, meta: Ptr<'c>) {
        let ir = self.ir;
        self.set_in_frame(META, meta);
        self.set_in_frame(
            LOWEST,
            ir.ptr(ir.intrinsic("umin", &[ir.int(meta), ir.int(self.frame_pointer(LOWEST))])),
        );
    }

    /// Zero after `apply`, or `EINVAL` unless `lowest <= by <= highest`.
    fn adjust(
        &self,
        by: Int<'c>,
        lowest: Int<'c>,
        highest: Int<'c>,
        apply: impl FnOnce() -> Int<'c>,
    ) -> Int<'c> {
        let ir = self.ir;
        ir.int(ir.merge(|merge| {
            merge.give_if(ir.compare(by, SLT, lowest), ir.errno(Errno::INVAL), Odds::Rare);
            merge.give_if(ir.compare(by, SGT, highest), ir.errno(Errno::INVAL), Odds::Rare);
            apply()
        }))
    }

    fn adjust_head(&self, by: Int<'c>) -> Int<'c> {
        let ir = self.ir;
        self.adjust(
            by,
            self.distance(META, FLOOR),
            ir.sub(self.distance(DATA, END), MIN_FRAME as u64),
            || {
                let (old, len) = (self.frame_pointer(META), self.distance(META, DATA));
                self.set_in_frame(DATA, ir.offset(self.frame_pointer(DATA), by));
                self.set_meta(ir.offset(old, by));
                if !self.runs_ahead() {
                    ir.when(ir.compare(len, NE, 0), Odds::Rare, || {
                        self.move_in_packet(ir.offset(old, by), old, len)
                    });
                }
                ir.word(0)
            },
        )
    }

    fn move_in_packet(&self, to: Ptr<'c>, from: Ptr<'c>, len: Int<'c>) {
        self.ir.copy(to, from, len);
        self.ir.annotate_last("tbaa", self.shared.aliases.packet());
    }

    /// Inline for the lengths that every kernel takes. The helper knows what this kernel does with others.
    fn adjust_meta(&self, state: &State, by: Int<'c>) -> Int<'c> {
        let ir = self.ir;
        self.adjust(by, self.distance(META, FLOOR), self.distance(META, DATA), || {
            let len = ir.sub(self.distance(META, DATA), by);
            let is_usual = ir.and(ir.is_zero(ir.and(len, 3)), ir.compare(len, ULE, SHORT_METADATA as u64));
            ir.int(ir.merge(|merge| {
                let (usual, other) = (ir.block(""), ir.block(""));
                ir.branch(is_usual, usual, other, Odds::Usual);
                ir.enter(usual);
                self.set_meta(ir.offset(self.frame_pointer(META), by));
                merge.give(ir.word(0));
                ir.enter(other);
                self.end_look_ahead();
                self.call_out(state, Helper::AdjustMeta)
            }))
        })
    }

    fn adjust_tail(&self, by: Int<'c>) -> Int<'c> {
        let ir = self.ir;
        self.adjust(
            by,
            ir.add(self.distance(END, DATA), MIN_FRAME as u64),
            self.distance(END, CEILING),
            || {
                let end = self.frame_pointer(END);
                if !self.runs_ahead() {
                    ir.when(ir.compare(by, SGT, 0), Odds::Unknown, || ir.zero(end, by));
                }
                self.set_in_frame(END, ir.offset(end, by));
                ir.word(0)
            },
        )
    }

    /// Copies inline within the first buffer, and leaves fragments and errors to the helper.
    fn copy_bytes(&self, state: &State, helper: Helper) -> Int<'c> {
        let (ir, args) = (self.ir, self.args(state));
        let (offset, buffer, len) =
            (ir.low_half(args[1]), self.pointer(state.reg(3), args[2]), ir.low_half(args[3]));
        let (inside, outside) = (ir.block(""), ir.block(""));
        ir.branch(
            ir.compare(ir.add(offset, len), ULE, self.distance(DATA, END)),
            inside,
            outside,
            Odds::Usual,
        );
        ir.int(ir.merge(|merge| {
            ir.enter(inside);
            let packet = ir.offset(self.frame_pointer(DATA), offset);
            let (to, from) = if helper == Helper::LoadBytes { (buffer, packet) } else { (packet, buffer) };
            ir.copy(to, from, len);
            if state.reg(3).pointees().has(crate::analysis::Kinds::VALUE) {
                // Keeps LLVM from reading the shared source again in place of the copy.
                ir.fence();
            }
            merge.give(ir.word(0));
            ir.enter(outside);
            self.end_look_ahead();
            self.call_out(state, helper)
        }))
    }

    fn csum_diff(&self, state: &State) -> Option<Int<'c>> {
        let (ir, args) = (self.ir, self.args(state));
        let len = |reg| {
            state
                .reg(reg)
                .constant()
                .filter(|len| (0..=MAX_INLINE_CHECKSUM).contains(len))
                .map(|len| len as u64)
        };
        let (from_len, to_len, seed) = (len(2)?, len(4)?, ir.low_half(args[4]));
        // Adds the high half to the low, end-around carry included.
        let fold = |sum: Int<'c>, bits: u32| {
            let sum = ir.resize(sum, bits);
            ir.resize(
                ir.shr(
                    ir.add(
                        sum,
                        ir.intrinsic("fshl", &[sum, sum, ir.resize(ir.word((bits / 2).into()), bits)]),
                    ),
                    u64::from(bits / 2),
                ),
                64,
            )
        };
        let sum = |reg: usize, len: u64, seed| {
            let (known, buffer) = (state.reg(reg), self.pointer(state.reg(reg), args[reg - 1]));
            let word = |offset: u64| {
                ir.load(
                    8 * (len - offset).min(4) as u32,
                    ir.offset(buffer, offset),
                    self.load_mode(known),
                    self.tag(known),
                )
            };
            (0..len).step_by(4).fold(seed, |sum, offset| ir.add(sum, ir.resize(word(offset), 64)))
        };
        let invert = |sum| ir.low_half(ir.not(sum));
        let total = match (from_len, to_len) {
            (0, _) => sum(3, to_len, seed),
            (_, 0) => invert(fold(sum(1, from_len, invert(seed)), 64)),
            _ => ir.add(sum(3, to_len, seed), invert(fold(sum(1, from_len, ir.word(0)), 64))),
        };
        Some(fold(fold(total, 64), 32))
    }

    fn set_redirect(&self, map: Int<'c>, key: Int<'c>) {
        // The flags, which follow the key, become zero with it.
        self.set_in_frame(offset_of!(Frame, redirect.map), map);
        self.set_in_frame(offset_of!(Frame, redirect.key), self.ir.low_half(key));
    }

    fn redirect_map(&self, state: &State) -> Option<Int<'c>> {
        let (ir, args) = (self.ir, self.args(state));
        let fallback = state.reg(3).constant().filter(|flags| (0..4).contains(flags))?;
        let map = self.known_map(state.reg(1), args[0]).filter(|map| {
            map.def.kind.holds_destinations() && map.def.kind != uxdp_maps::MapKind::DevMapHash
        })?;
        let missing = ir.is_null(self.array_lookup(&map, ir.low_half(args[1])));
        self.set_redirect(ir.select(missing, ir.word(0), ir.int(map.base)), ir.int(args[1]));
        Some(ir.select(missing, ir.word(fallback as u64), Action::Redirect as u64))
    }
}
