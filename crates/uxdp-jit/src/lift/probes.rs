//! The probes of instrumented code, which count in the runner's [`EdgeProfile`].

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::mem::offset_of;

use inkwell::IntPredicate::NE;
use uxdp_vm::Env;
use uxdp_vm::edges::{Edge, EdgeProfile, Probe};
use uxdp_vm::native::symbol;

use super::Lifter;
use crate::analysis::{Maps, State};
use crate::ir::{Int, Load, Ptr, Value, result};

pub struct Probes {
    /// The number of the program's first.
    pub first: usize,
    /// The maps of each lookup, by its position.
    pub lookups: RefCell<BTreeMap<usize, Maps>>,
}

impl<'c> Lifter<'_, 'c> {
    /// Counts a turn at `pc`, whose number is that of a [`Edge`]. It has no branch of its own.
    pub(super) fn count_turn(&self, pc: usize, turn: Int<'c>) {
        let (ir, aliases, Some(probes)) = (self.ir, &self.shared.aliases, self.shared.probes) else { return };
        let profile = ir.load_ptr(ir.field(self.env, offset_of!(Env, edges)), Load::Private, aliases.env());
        let [own, counts] = [aliases.profile("own"), aliases.profile("counts")];
        let number = ir.add(ir.resize(turn, 64), (probes.first + Edge::ALL.len() * pc) as u64);
        let first = ir.load_ptr(ir.field(profile, offset_of!(EdgeProfile, probes)), Load::Private, own);
        let probe = ir.inside(first, ir.mul(number, size_of::<Probe>() as u64));
        let [count, last] =
            [offset_of!(Probe, count), offset_of!(Probe, packet)].map(|field| ir.field(probe, field));
        ir.store(count, ir.add(ir.load(64, count, Load::Private, counts), 1), counts);

        let packet = ir.load(64, ir.field(profile, offset_of!(EdgeProfile, packet)), Load::Private, own);
        let is_new = ir.compare(ir.load(64, last, Load::Private, counts), NE, packet);
        ir.store(last, packet, counts);
        let cursor = ir.field(profile, offset_of!(EdgeProfile, next));
        let next = ir.load_ptr(cursor, Load::Private, own);
        ir.store(next, ir.resize(number, 32), counts);
        ir.store(cursor, ir.offset(next, ir.mul(ir.resize(is_new, 64), size_of::<u32>() as u64)), own);
    }

    pub(super) fn count_fixed_turn(&self, pc: usize, turn: Edge) {
        self.count_turn(pc, self.ir.word(turn as u64));
    }

    pub(super) fn count_lookup(&self, pc: usize, state: &State, found: Value<'c>) {
        if let Some(probes) = self.shared.probes {
            let (mut lookups, new) = (probes.lookups.borrow_mut(), state.reg(1).maps);
            let maps = lookups.entry(pc).or_insert(new);
            *maps = Maps { named: maps.named | new.named, inner: maps.inner | new.inner };
            self.count_turn(pc, self.ir.not(self.ir.is_null(self.ir.ptr(found))));
        }
    }

    /// What a tail call goes to, if its slot holds `target`.
    pub(super) fn variant(&self, target: Ptr<'c>) -> Ptr<'c> {
        let call =
            |_| self.ir.ptr(result(self.ir.call(symbol::VARIANT, 64, &[self.env.into(), target.into()])));
        self.shared.probes.map_or(target, call)
    }
}
