//! Loads, stores and atomic operations, and the context's fields.

use std::mem::offset_of;

use inkwell::IntPredicate::ULT;
use inkwell::values::BasicValue;
use inkwell::{AtomicOrdering, AtomicRMWBinOp};
use uxdp_core::Frame;
use uxdp_core::insn::{Access, Atomic, Reg};
use uxdp_vm::Env;

use super::Lifter;
use crate::CompileError;
use crate::analysis::{Abstract, Detail, Kinds, State};
use crate::ir::{Built, Int, Load, Odds, Ptr, Tag, Value};

/// The fields of `struct xdp_md`: three pointers in the frame, then three numbers in the environment.
const CONTEXT_FIELDS: [usize; 6] = [
    offset_of!(Frame, data),
    offset_of!(Frame, end),
    offset_of!(Frame, meta),
    offset_of!(Env, ingress_ifindex),
    offset_of!(Env, rx_queue),
    offset_of!(Env, egress_ifindex),
];

impl<'c> Lifter<'_, 'c> {
    /// `value` as a pointer. A known stack slot is named directly, whatever route its address took.
    pub(super) fn pointer(&self, known: Abstract, value: impl BasicValue<'c>) -> Ptr<'c> {
        let callers = std::iter::successors(Some(self.activation), |index| {
            Some(self.graph.activations[*index].caller?.activation)
        });
        if let Detail::Stack { depth, offset } = known.detail
            && let Some(owner) =
                callers.into_iter().find(|index| self.graph.activations[*index].depth == depth)
        {
            return self
                .ir
                .offset(self.locals[owner].stack, self.shared.stack_size.wrapping_add_signed(offset));
        }
        self.ir.ptr(value)
    }

    fn locate(&self, state: &State, access: Access) -> (Abstract, Ptr<'c>, Tag<'c>) {
        let (known, base) = (state.address(access), self.ir.ptr(self.reg(state, access.base)));
        (known, self.pointer(known, self.ir.offset(base, i64::from(access.offset) as u64)), self.tag(known))
    }

    pub(super) fn tag(&self, pointer: Abstract) -> Tag<'c> {
        self.shared.aliases.of(pointer, self.program())
    }

    /// How to load from memory that other workers and the control plane write.
    pub(super) fn racy(&self) -> Load {
        if self.runs_ahead() { Load::Hint } else { Load::Shared }
    }

    pub(super) fn load_mode(&self, pointer: Abstract) -> Load {
        let is_constant = pointer.pointees() == Kinds::VALUE
            && pointer.maps.only_named().is_some_and(|map| self.program().maps[map].frozen);
        if is_constant || pointer.pointees().is_within(Kinds::STACK.with(Kinds::PACKET).with(Kinds::CONSTANT))
        {
            Load::Private
        } else {
            self.racy()
        }
    }

    /// A 32-bit field of the environment that is the same for the whole burst.
    pub(super) fn setting(&self, offset: usize) -> Int<'c> {
        self.ir.resize(
            self.ir.load(32, self.ir.field(self.env, offset), Load::Invariant, self.shared.aliases.env()),
            64,
        )
    }

    pub(super) fn frame_pointer(&self, offset: usize) -> Ptr<'c> {
        self.ir.load_ptr(self.ir.field(self.frame, offset), Load::Private, self.shared.aliases.frame())
    }

    pub(super) fn context_field(&self, index: usize, signed: bool) -> Value<'c> {
        match CONTEXT_FIELDS.get(index) {
            Some(offset) if index < 3 => self.frame_pointer(*offset).into(),
            Some(offset) if signed => self.ir.sign_extend(self.setting(*offset), 32, 64).into(),
            Some(offset) => self.setting(*offset).into(),
            None => self.ir.word(0).into(),
        }
    }

    pub(super) fn load(
        &self,
        state: &State,
        from: Access,
        signed: bool,
        acquire: bool,
    ) -> Result<Value<'c>, CompileError> {
        let ir = self.ir;
        let (known, address, tag) = self.locate(state, from);
        if known.pointees() == Kinds::MAP {
            return Err(CompileError(
                "it reads the fields of a `struct bpf_map`, which is kernel memory".into(),
            ));
        }
        let plain = || {
            let ty = if from.bytes == 8 && state.loaded(from).is_address() {
                ir.ptr_type().into()
            } else {
                inkwell::types::BasicTypeEnum::from(ir.int_type(8 * from.bytes))
            };
            let value = ir.load_as(ty, address, self.load_mode(known), tag);
            // On x86 every load acquires and every store releases, if the compiler keeps their order.
            if acquire {
                ir.fence();
            }
            match value {
                Value::IntValue(value) if signed => ir.sign_extend(value, 8 * from.bytes, 64).into(),
                Value::IntValue(value) => ir.resize(value, 64).into(),
                pointer => pointer,
            }
        };
        Ok(match known.pointees() {
            // The verifier refuses a context pointer that has been moved.
            Kinds::CONTEXT => self.context_field(from.offset as usize / 4, signed),
            kinds if kinds.has(Kinds::CONTEXT) && from.bytes == 4 && (0..24).contains(&from.offset) => ir
                .merge(|merge| {
                    let (field, elsewhere) = (ir.block("context"), ir.block(""));
                    ir.branch(
                        ir.compare(ir.sub(ir.int(address), ir.int(self.frame)), ULT, 24),
                        field,
                        elsewhere,
                        Odds::Unknown,
                    );
                    ir.enter(field);
                    merge.give(ir.ptr(self.context_field(from.offset as usize / 4, signed)));
                    ir.enter(elsewhere);
                    ir.ptr(plain())
                }),
            _ => plain(),
        })
    }

    /// Whether to write through `pointer`. Code that runs ahead keeps only what goes to its own stack.
    pub(super) fn may_write(&self, pointer: Abstract) -> bool {
        if !self.runs_ahead() || pointer.pointees() == Kinds::STACK {
            return true;
        }
        if !pointer.pointees().is_within(Kinds::PACKET.with(Kinds::VALUE)) {
            self.end_look_ahead();
        }
        false
    }

    pub(super) fn store(&self, state: &State, to: Access, value: Value<'c>, release: bool) {
        let (ir, (known, address, tag)) = (self.ir, self.locate(state, to));
        if self.may_write(known) {
            if release {
                ir.fence();
            }
            let value = if to.bytes == 8 { value } else { ir.resize(ir.int(value), 8 * to.bytes).into() };
            // The kernel's JIT keeps a program's stores in order, and readers of its maps rely on that.
            ir.store(address, value, tag)
                .set_volatile(release || self.load_mode(known) == Load::Shared)
                .built();
        }
    }

    pub(super) fn atomic(&mut self, state: &State, op: Atomic, fetch: bool, at: Access, src: Reg) {
        let (ir, (known, address, tag), bits) = (self.ir, self.locate(state, at), 8 * at.bytes);
        let [operand, expected] = [src, 0].map(|reg| ir.resize(ir.int(self.reg(state, reg)), bits));
        let ordering = if fetch { AtomicOrdering::SequentiallyConsistent } else { AtomicOrdering::Monotonic };
        let modify = |op| {
            let old = ir.builder.build_atomicrmw(op, address, operand, ordering).built();
            old.as_instruction().expect("an atomic operation is an instruction").set_volatile(true).built();
            old
        };
        let old = match op {
            _ if !self.may_write(known) => ir.load(bits, address, Load::Hint, tag),
            Atomic::Add => modify(AtomicRMWBinOp::Add),
            Atomic::Or => modify(AtomicRMWBinOp::Or),
            Atomic::And => modify(AtomicRMWBinOp::And),
            Atomic::Xor => modify(AtomicRMWBinOp::Xor),
            Atomic::Exchange => modify(AtomicRMWBinOp::Xchg),
            Atomic::CompareExchange => self.compare_exchange(address, expected, operand),
        };
        if fetch {
            self.set(if op == Atomic::CompareExchange { 0 } else { src }, ir.resize(old, 64));
        }
    }

    /// Returns what was there.
    pub(super) fn compare_exchange(&self, address: Ptr<'c>, expected: Int<'c>, new: Int<'c>) -> Int<'c> {
        let (builder, ordering) = (&self.ir.builder, AtomicOrdering::SequentiallyConsistent);
        builder
            .build_extract_value(
                builder.build_cmpxchg(address, expected, new, ordering, ordering).built(),
                0,
                "",
            )
            .built()
            .into_int_value()
    }
}
