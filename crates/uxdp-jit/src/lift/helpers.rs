//! Chooses how each helper is carried out, and inlines the small ones.

use std::mem::offset_of;

use inkwell::AtomicOrdering;
use inkwell::IntPredicate::*;
use uxdp_maps::Errno;
use uxdp_vm::clock::Clock;
use uxdp_vm::helpers::Helper;
use uxdp_vm::{Env, MAX_LOOPS, RANDOM_STEP, RANDOM_XOR};

use super::Lifter;
use crate::analysis::State;
use crate::ir::{Built, Int, Load, Odds, Ptr, Value, result};
use uxdp_vm::Optimisation;

impl<'c> Lifter<'_, 'c> {
    pub(super) fn helper(&self, state: &State, helper: Helper) -> Value<'c> {
        let inlined = self
            .bucket_pass
            .and_then(|_| self.prefetch_helper(state, helper))
            .or_else(|| self.search_ahead(state, helper).map(Into::into))
            .or_else(|| self.inline(state, helper));
        inlined.unwrap_or_else(|| self.call_out(state, helper).into())
    }

    fn inline(&self, state: &State, helper: Helper) -> Option<Value<'c>> {
        let (ir, args) = (self.ir, self.args(state));
        let first = || self.pointer(state.reg(1), args[0]);
        let number = match helper {
            _ if self.shared.level < Optimisation::Helpers => return None,
            Helper::MapLookup => return self.lookup(state).map(Into::into),
            Helper::IterNext => return Some(self.iter_next(first()).into()),
            Helper::Cpu => self.setting(offset_of!(Env, cpu)),
            Helper::NumaNode => self.setting(offset_of!(Env, numa_node)),
            Helper::Random => self.random(),
            Helper::Time => self.time(state, helper, 0),
            Helper::BootTime => self.time(state, helper, 1),
            Helper::TaiTime => self.time(state, helper, 2),
            Helper::Jiffies => self.jiffies(state),
            Helper::SpinLock => self.lock(state, first()),
            Helper::SpinUnlock => self.unlock(first()),
            Helper::IterNew => self.iter_new(first(), ir.int(args[1]), ir.int(args[2])),
            Helper::IterDestroy | Helper::RcuReadLock | Helper::RcuReadUnlock => ir.word(0),
            _ => self.packet_helper(state, helper)?,
        };
        Some(number.into())
    }

    /// The two halves of the 128-bit product, folded together.
    pub(super) fn fold(&self, left: Int<'c>, right: Int<'c>) -> Int<'c> {
        let ir = self.ir;
        let product = ir.mul(ir.resize(left, 128), ir.resize(right, 128));
        ir.xor(ir.resize(product, 64), ir.resize(ir.shr(product, 64), 64))
    }

    fn random(&self) -> Int<'c> {
        let (ir, tag) = (self.ir, self.shared.aliases.env());
        let state = ir.field(self.env, offset_of!(Env, random));
        let next = ir.add(ir.load(64, state, Load::Private, tag), RANDOM_STEP);
        ir.store(state, next, tag);
        ir.low_half(self.fold(next, ir.xor(next, RANDOM_XOR)))
    }

    pub(super) fn clock_field(&self, clock: usize, offset: usize) -> Ptr<'c> {
        self.ir.field(self.env, offset_of!(Env, clocks) + clock * size_of::<Clock>() + offset)
    }

    fn time(&self, state: &State, helper: Helper, clock: usize) -> Int<'c> {
        let (ir, tag) = (self.ir, self.shared.aliases.env());
        let read = |offset| ir.load(64, self.clock_field(clock, offset), Load::Private, tag);
        let elapsed =
            ir.sub(result(ir.call("llvm.readcyclecounter", 64, &[])), read(offset_of!(Clock, cycles)));
        let (leased, expired) = (ir.block(""), ir.block(""));
        ir.branch(ir.compare(elapsed, ULT, read(offset_of!(Clock, lease))), leased, expired, Odds::Usual);
        ir.int(ir.merge(|merge| {
            ir.enter(leased);
            let estimate = ir.add(
                read(offset_of!(Clock, nanoseconds)),
                ir.shr(ir.mul(elapsed, read(offset_of!(Clock, rate))), 32),
            );
            let time = ir.intrinsic("umax", &[estimate, read(offset_of!(Clock, last))]);
            ir.store(self.clock_field(clock, offset_of!(Clock, last)), time, tag);
            merge.give(time);
            ir.enter(expired);
            self.call_out(state, helper)
        }))
    }

    /// The burst's last reading, for as many calls as the helper allows.
    fn jiffies(&self, state: &State) -> Int<'c> {
        let (ir, tag) = (self.ir, self.shared.aliases.env());
        let [reading, uses] = [0, 8].map(|word| ir.field(self.env, offset_of!(Env, jiffies) + word));
        let is_stale = ir.is_zero(ir.load(64, uses, Load::Private, tag));
        ir.when(is_stale, Odds::Rare, || _ = self.call_out(state, Helper::Jiffies));
        ir.store(uses, ir.sub(ir.load(64, uses, Load::Private, tag), 1), tag);
        ir.load(64, reading, Load::Private, tag)
    }

    fn lock(&self, state: &State, lock: Ptr<'c>) -> Int<'c> {
        let ir = self.ir;
        let holder = self.compare_exchange(
            lock,
            ir.int_type(32).const_zero(),
            ir.resize(self.setting(offset_of!(Env, process)), 32),
        );
        ir.when(ir.compare(holder, NE, 0), Odds::Rare, || _ = self.call_out(state, Helper::SpinLock));
        ir.word(0)
    }

    fn unlock(&self, lock: Ptr<'c>) -> Int<'c> {
        let store = self.ir.store(lock, self.ir.int_type(32).const_zero(), None);
        store.set_alignment(4).built();
        store.set_atomic_ordering(AtomicOrdering::Release).built();
        self.ir.word(0)
    }

    /// An iterator is its last number, then its end.
    fn set_iterator(&self, iterator: Ptr<'c>, live: Int<'c>, state: [Int<'c>; 2]) {
        for (index, number) in state.into_iter().enumerate() {
            self.ir.store(
                self.ir.offset(iterator, 4 * index as u64),
                self.ir.select(live, self.ir.resize(number, 32), 0),
                None,
            );
        }
    }

    fn iter_new(&self, iterator: Ptr<'c>, start: Int<'c>, end: Int<'c>) -> Int<'c> {
        let ir = self.ir;
        let steps = ir.sub(ir.sign_extend(end, 32, 64), ir.sign_extend(start, 32, 64));
        let valid = ir.compare(steps, ULE, u64::from(MAX_LOOPS));
        self.set_iterator(iterator, valid, [ir.sub(start, 1), end]);
        ir.select(
            valid,
            ir.word(0),
            ir.select(ir.compare(steps, SLT, 0), ir.errno(Errno::INVAL), ir.errno(Errno::TOOBIG)),
        )
    }

    fn iter_next(&self, iterator: Ptr<'c>) -> Ptr<'c> {
        let ir = self.ir;
        let [last, end] = [0, 4].map(|offset| ir.load(32, ir.offset(iterator, offset), Load::Private, None));
        let more = ir.compare(ir.add(last, 1), SLT, end);
        self.set_iterator(iterator, more, [ir.add(last, 1), end]);
        ir.ptr(ir.builder.build_select(more, iterator, ir.null(), "").built())
    }
}
