//! Random programs that the verifier accepts and whose results are fully defined.
//!
//! Between statements r6 is the context, r9 is free for a pointer, and all others hold numbers.

use std::sync::Arc;

use fastrand::Rng;
use uxdp_core::asm::{Assembler, Label, memory};
use uxdp_core::insn::{
    ALU_CODES, Access, Alu, Atomic, Condition, Insn, Operand, Operand::*, Reg as Register,
};
use uxdp_core::{FunctionInfo, MapSpec, Relocated};
use uxdp_maps::{MapDef, MapKind, flags};
use uxdp_vm::helpers::Helper;

const NUMBERS: [Register; 8] = [0, 1, 2, 3, 4, 5, 7, 8];
const CONTEXT: Register = 6;
const POINTER: Register = 9;
const FP: Register = 10;

// The stack: the context, an area of numbers, a key, spilled pointers and loop counters.
const SAVED_CONTEXT: i16 = -8;
const AREA: i16 = -72;
const AREA_SIZE: i16 = 64;
const KEY: i16 = -88;
const SPILL: i16 = -96;
const CALLERS_AREA: i16 = -104;
const OUTER_KEY: i16 = -112;
const COUNTERS: i16 = -120;

const MIX: Operand = Imm(0x0100_0193);
const VALUE_SIZE: i16 = 16;
const RESULTS: usize = 0;
pub const HASH: usize = 1;
const PER_CPU_HASH: usize = 4;
pub const LRU: usize = 5;
const TRIE: usize = 6;
pub const OUTER: usize = 7;
const QUEUE: usize = 8;
const KEYED: std::ops::Range<usize> = 1..7;

/// What a program mostly does.
#[derive(Clone, Copy, PartialEq)]
pub enum Shape {
    Anything,
    /// It starts with some lookups whose keys may depend on each other.
    Lookups,
    /// It only looks up, inserts and deletes, in one or two maps. So the packets of a burst often meet at a key.
    Churn,
}

fn maps(rng: &mut Rng, shape: Shape) -> Vec<MapSpec> {
    let def = |kind, key, entries| MapDef::new(kind, key, VALUE_SIZE as u32, entries);
    // A large one brings in the prefetching pass, and a small one fills up.
    let hash = def(MapKind::Hash, [1, 4, 6, 12, 16][rng.usize(..5)], [3, 8, 8192][rng.usize(..3)])
        .with_flags(flags::NO_PREALLOC);
    let defs = [
        MapDef::new(MapKind::Array, 4, 8, 1),
        hash,
        def(MapKind::Array, 4, if shape == Shape::Anything { 3 } else { 2048 }),
        def(MapKind::PerCpuArray, 4, 3),
        def(MapKind::PerCpuHash, 4, 3),
        def(MapKind::LruHash, 8, 1024),
        def(MapKind::LpmTrie, rng.u32(5..=16), 8).with_flags(flags::NO_PREALLOC),
        MapDef::new(MapKind::ArrayOfMaps, 4, 4, 2),
        def([MapKind::Queue, MapKind::Stack][rng.usize(..2)], 0, 3),
    ];
    let spec = |(index, def)| MapSpec {
        inner: (index == OUTER).then(|| hash.into()),
        ..MapSpec::new(&format!("map{index}"), def)
    };
    defs.into_iter().enumerate().map(spec).collect()
}

pub fn program(seed: u64, shape: Shape) -> Relocated {
    let mut rng = Rng::with_seed(seed);
    let maps = maps(&mut rng, shape);
    let mut generator = Generator {
        rng,
        shape,
        code: Assembler::default(),
        pending: Vec::new(),
        calls_left: 2,
        is_main: true,
    };
    let mut starts = vec![0];
    generator.function(false);
    while let Some((label, is_callback)) = generator.pending.pop() {
        starts.push(generator.code.place(label).position() as u32);
        generator.is_main = false;
        generator.function(is_callback);
    }
    let (btf, type_id) = uxdp_core::btf::function_types();
    let functions = starts.into_iter().map(|start| FunctionInfo { start, type_id }).collect();
    Relocated {
        name: "random".into(),
        license: "GPL".into(),
        insns: generator.code.finish(),
        maps,
        btf: Some(Arc::new(btf)),
        functions,
        ..Relocated::default()
    }
}

struct Generator {
    rng: Rng,
    shape: Shape,
    code: Assembler,
    /// Functions that are called and not yet written, and whether each is a callback.
    pending: Vec<(Label, bool)>,
    calls_left: u32,
    is_main: bool,
}

impl Generator {
    fn pick<T: Copy>(&mut self, items: &[T]) -> T {
        items[self.rng.usize(..items.len())]
    }

    fn number(&mut self) -> Register {
        self.pick(&NUMBERS)
    }

    fn immediate(&mut self) -> i32 {
        let any = self.rng.i32(..);
        self.pick(&[
            0,
            1,
            -1,
            2,
            31,
            32,
            63,
            64,
            0xff,
            -0x80,
            0x8000,
            i32::MIN,
            i32::MAX,
            any,
            any,
            any >> 24,
        ])
    }

    fn operand(&mut self) -> Operand {
        if self.rng.bool() { Reg(self.number()) } else { Imm(self.immediate()) }
    }

    fn function(&mut self, is_callback: bool) {
        // A callback finds the context in its caller's stack; a subprogram is given it.
        if is_callback {
            self.code.load(CONTEXT, memory(2, SAVED_CONTEXT - AREA, 8)).copy(3, 1);
        } else {
            self.code.copy(CONTEXT, 1);
        }
        self.code.store(memory(FP, SAVED_CONTEXT, 8), Reg(CONTEXT));
        if self.is_main {
            // Numbers that the verifier, and LLVM, cannot know.
            let short = self.code.label();
            self.code
                .set(7, 1)
                .set(8, -1)
                .load(1, memory(CONTEXT, 0, 4))
                .load(2, memory(CONTEXT, 4, 4))
                .address(3, 1, 16);
            self.code
                .branch(3, Condition::Greater, Reg(2), short)
                .load(7, memory(1, 0, 8))
                .load(8, memory(1, 8, 8))
                .place(short);
        } else {
            self.code.store(memory(FP, CALLERS_AREA, 8), Reg(2)).copy(7, 3).load(8, memory(2, 0, 8));
        }
        self.code.set(0, 0);
        self.refill_numbers();
        for offset in (0..AREA_SIZE).step_by(8) {
            let source = self.operand();
            self.code.store(memory(FP, AREA + offset, 8), source);
        }
        self.body();
        // Everything goes into the result.
        for reg in &NUMBERS[1..] {
            self.code.alu(Alu::Mul, 0, MIX).alu(Alu::Add, 0, Reg(*reg));
        }
        for offset in (0..AREA_SIZE).step_by(8) {
            self.code.load(1, memory(FP, AREA + offset, 8)).alu(Alu::Mul, 0, MIX).alu(Alu::Add, 0, Reg(1));
        }
        self.code.map_value(1, RESULTS).atomic(Atomic::Add, false, memory(1, 0, 8), 0);
        if is_callback {
            self.code.alu(Alu::And, 0, Imm(1));
        }
        self.code.exit();
    }

    fn body(&mut self) {
        match self.shape {
            Shape::Anything => {}
            Shape::Lookups => {
                for _ in 0..self.rng.u8(..if self.is_main { 5 } else { 2 }) {
                    let map = self.rng.usize(KEYED);
                    self.block(1, 2);
                    self.chained_lookup(map);
                }
            }
            Shape::Churn => return self.churn(),
        }
        // Most are small, because compiling takes nearly all of the time.
        let most = if self.is_main { self.pick(&[1, 2, 2, 2, 3, 3, 3, 9]) } else { 2 };
        self.block(most, 0);
    }

    fn churn(&mut self) {
        let maps = [(); 2].map(|()| self.pick(&[HASH, HASH, LRU, LRU, PER_CPU_HASH, TRIE]));
        for map in &maps[..self.rng.usize(1..=2)] {
            self.chained_lookup(*map);
            for _ in 0..self.rng.u8(1..=2) {
                let helper = self.pick(&[Helper::MapDelete, Helper::MapDelete, Helper::MapUpdate]);
                // A value that depends on the packet shows which of a burst's updates came last.
                self.code.store(memory(FP, AREA, 8), Reg(7));
                self.key();
                self.code.map(1, *map).address(3, FP, AREA.into()).set(4, self.rng.i32(0..=2));
                self.helper(helper);
            }
        }
    }

    /// Puts numbers back in the argument registers.
    fn refill_numbers(&mut self) {
        for reg in 1..=5 {
            let (source, op, other) =
                (self.pick(&[0, 7, 8]), self.pick(&[Alu::Add, Alu::Xor, Alu::And]), self.immediate());
            self.code.copy(reg, source).alu(op, reg, Imm(other));
        }
    }

    fn helper(&mut self, helper: Helper) {
        self.code.helper(helper.number()).alu(Alu::Add, 8, Reg(0));
        self.refill_numbers();
    }

    fn block(&mut self, most: usize, depth: i16) {
        for _ in 0..self.rng.usize(1..=most) {
            match self.rng.u8(..if depth < 2 { 20 } else { 17 }) {
                0..6 => (0..3).for_each(|_| self.arithmetic()),
                6 => self.accesses(FP, AREA, AREA_SIZE, true),
                7 | 8 => self.through_pointer(),
                9 | 10 => self.in_packet(),
                11 | 12 => self.change_map(),
                13 => self.aliased_values(),
                14 | 15 => self.packet_helper(),
                16 => self.call(),
                17 | 18 => {
                    let [otherwise, done] = [(); 2].map(|()| self.code.label());
                    self.branch(otherwise);
                    self.block(1 + usize::from(depth == 0), depth + 1);
                    self.code.jump(done).place(otherwise);
                    self.block(1 + usize::from(depth == 0), depth + 1);
                    self.code.place(done);
                }
                _ => {
                    let (top, counter, count) =
                        (self.code.label(), memory(FP, COUNTERS - 8 * depth, 8), self.rng.i32(1..4));
                    self.code.set(POINTER, count).place(top).store(counter, Reg(POINTER));
                    self.block(1 + usize::from(depth == 0), depth + 1);
                    self.code.load(POINTER, counter).alu(Alu::Sub, POINTER, Imm(1)).branch(
                        POINTER,
                        Condition::SignedGreater,
                        Imm(0),
                        top,
                    );
                }
            }
        }
    }

    fn branch(&mut self, target: Label) {
        let (left, condition, wide, right) =
            (self.number(), self.pick(&Condition::ALL), self.rng.bool(), self.operand());
        self.code.branch_sized(left, condition, wide, right, target);
    }

    fn arithmetic(&mut self) {
        let (dst, wide, (op, ..)) = (self.number(), self.rng.bool(), self.pick(&ALU_CODES));
        let source = match (op, self.operand()) {
            _ if self.rng.u8(..8) == 0 => {
                let (code, bits) = (self.pick(&[0xd4, 0xdc, 0xd7]), self.pick(&[16, 32, 64]));
                self.code.push(Insn::new(code, dst, 0, 0, bits));
                return;
            }
            _ if self.rng.u8(..12) == 0 => {
                let value = (self.immediate() as u64) << 32 | u64::from(self.immediate() as u32);
                self.code.constant(dst, value);
                return;
            }
            (Alu::Neg, _) => Imm(0),
            (Alu::SignExtend(_), _) => Reg(self.number()),
            (Alu::Div | Alu::Mod | Alu::SignedDiv | Alu::SignedMod, Imm(0)) => Imm(-1),
            (Alu::ShiftLeft | Alu::ShiftRight | Alu::SignedShiftRight, Imm(count)) => {
                Imm(count & if wide { 63 } else { 31 })
            }
            (_, source) => source,
        };
        self.code.alu_sized(op, wide || op == Alu::SignExtend(32), dst, source);
    }

    /// Loads and stores in `size` bytes at `base + start`. Only aligned memory takes atomics.
    fn accesses(&mut self, base: Register, start: i16, size: i16, aligned: bool) {
        for _ in 0..self.rng.u8(1..5) {
            let (bytes, reg) = (self.pick(&[1, 2, 4, 8]), self.number());
            let offset = self.rng.i16(0..=size - bytes) & if aligned { -bytes } else { -1 };
            let at: Access = memory(base, start + offset, bytes as u32);
            match self.rng.u8(..6) {
                0 if bytes < 8 => self.code.load_signed(reg, at),
                1 if aligned && bytes >= 4 => {
                    let op = self.pick(&Atomic::ALL);
                    let fetch = self.rng.bool() || matches!(op, Atomic::Exchange | Atomic::CompareExchange);
                    self.code.atomic(op, fetch, at, reg)
                }
                0..3 => self.code.load(reg, at),
                _ => {
                    let source = self.operand();
                    self.code.store(at, source)
                }
            };
        }
    }

    /// Puts a key with few possible values on the stack, and its address in r2.
    fn key(&mut self) {
        let source = self.pick(&[7, 8]);
        self.code.store(memory(FP, KEY, 8), Imm(0)).store(memory(FP, KEY + 8, 8), Imm(0));
        self.code.copy(2, source).alu(Alu::And, 2, Imm(3)).store(memory(FP, KEY, 1), Reg(2));
        self.code.copy(2, source).alu(Alu::And, 2, Imm(0xc0)).store(memory(FP, KEY + 4, 1), Reg(2)).address(
            2,
            FP,
            KEY.into(),
        );
    }

    /// Puts one of the keyed maps in r1, sometimes by a choice that is made at run time.
    fn choose_map(&mut self) {
        let (first, second, chosen) = (self.rng.usize(KEYED), self.rng.usize(KEYED), self.code.label());
        self.code.map(1, first);
        if self.rng.u8(..4) == 0 {
            self.code.branch(7, Condition::AnyBit, Imm(4), chosen).map(1, second);
        }
        self.code.place(chosen);
    }

    /// Looks up r2 in r1. The result goes to r9, and null to `missing`.
    fn lookup(&mut self, missing: Label) {
        self.code.helper(Helper::MapLookup.number()).copy(POINTER, 0).copy(0, 7);
        self.refill_numbers();
        self.code.branch(POINTER, Condition::Equal, Imm(0), missing);
    }

    fn spill_and_fill(&mut self) {
        if self.rng.bool() {
            self.code.store(memory(FP, SPILL, 8), Reg(POINTER)).set(POINTER, 0);
            self.arithmetic();
            self.code.load(POINTER, memory(FP, SPILL, 8));
        }
    }

    /// Inserts a key that is missing. Otherwise its value goes into later keys.
    fn chained_lookup(&mut self, map: usize) {
        let ([missing, done], reg) = ([(); 2].map(|()| self.code.label()), self.pick(&[7, 8]));
        self.key();
        self.code.map(1, map);
        self.lookup(missing);
        self.spill_and_fill();
        self.code.load(1, memory(POINTER, 0, 8)).alu(Alu::Xor, reg, Reg(1)).jump(done).place(missing);
        self.code
            .map(1, map)
            .address(2, FP, KEY.into())
            .address(3, FP, AREA.into())
            .set(4, 0)
            .helper(Helper::MapUpdate.number());
        self.refill_numbers();
        self.code.place(done);
    }

    /// Accesses through a pointer that is to a value on one path and to a stack on the other.
    fn through_pointer(&mut self) {
        let [on_stack, ready] = [(); 2].map(|()| self.code.label());
        self.key();
        self.choose_map();
        self.lookup(on_stack);
        self.code.jump(ready).place(on_stack);
        match self.rng.u8(..3) {
            0 if !self.is_main => self.code.load(POINTER, memory(FP, CALLERS_AREA, 8)),
            1 => self
                .code
                .copy(POINTER, 8)
                .alu(Alu::And, POINTER, Imm(0x28))
                .alu(Alu::Add, POINTER, Reg(FP))
                .alu(Alu::Add, POINTER, Imm(AREA.into())),
            _ => self.code.address(POINTER, FP, AREA.into()),
        };
        self.code.place(ready);
        self.spill_and_fill();
        self.accesses(POINTER, 0, VALUE_SIZE, true);
    }

    /// Reaches one value both by its map's name and through a map of maps.
    fn aliased_values(&mut self) {
        let done = self.code.label();
        self.key();
        self.code.map(1, HASH);
        self.lookup(done);
        self.code
            .store(memory(FP, SPILL, 8), Reg(POINTER))
            .store(memory(FP, OUTER_KEY, 4), Imm(0))
            .address(2, FP, OUTER_KEY.into())
            .map(1, OUTER);
        self.lookup(done);
        self.code.copy(1, POINTER).address(2, FP, KEY.into());
        self.lookup(done);
        self.code
            .load(1, memory(FP, SPILL, 8))
            .store(memory(1, 0, 8), Reg(7))
            .store(memory(POINTER, 4, 4), Reg(8))
            .load(1, memory(1, 0, 8))
            .place(done);
    }

    fn change_map(&mut self) {
        let (value, flags) =
            (AREA + self.rng.i16(0..=AREA_SIZE - VALUE_SIZE), self.pick(&[0, 0, 0, 0, 1, 2, 3, 4]));
        let helper = self.pick(&[
            Helper::MapUpdate,
            Helper::MapUpdate,
            Helper::MapUpdate,
            Helper::MapDelete,
            Helper::MapPush,
            Helper::MapPop,
            Helper::MapPeek,
        ]);
        if matches!(helper, Helper::MapUpdate | Helper::MapDelete) {
            self.key();
            self.choose_map();
            self.code.address(3, FP, value.into()).set(4, flags);
        } else {
            self.code.map(1, QUEUE).address(2, FP, value.into()).set(3, flags);
        }
        self.helper(helper);
    }

    fn in_packet(&mut self) {
        let ([short, done], size) = ([(); 2].map(|()| self.code.label()), self.rng.i16(8..48));
        if self.rng.bool() {
            self.code.load(CONTEXT, memory(FP, SAVED_CONTEXT, 8));
        }
        self.code.load(POINTER, memory(CONTEXT, 0, 4));
        if self.rng.bool() {
            self.code.alu(Alu::And, 4, Imm(31)).alu(Alu::Add, POINTER, Reg(4));
        }
        self.code.load(5, memory(CONTEXT, 4, 4)).address(4, POINTER, size.into()).branch(
            4,
            Condition::Greater,
            Reg(5),
            short,
        );
        self.code.copy(4, 7).load(5, memory(CONTEXT, 12, 4));
        self.spill_and_fill();
        self.accesses(POINTER, 0, size, false);
        self.code.jump(done).place(short).set(4, 0).set(5, 0).place(done);
    }

    fn packet_helper(&mut self) {
        use Helper::*;
        let helper =
            self.pick(&[AdjustHead, AdjustHead, AdjustTail, BufferLen, LoadBytes, StoreBytes, CsumDiff, Cpu]);
        let [first, second] = [(); 2].map(|()| (i32::from(AREA) + self.rng.i32(0..32), self.rng.i32(0..=32)));
        let (source, shift) = (self.pick(&[7, 8]), self.pick(&[51, 55, 57, 59]));
        self.code.copy(1, CONTEXT).copy(2, source).alu(Alu::SignedShiftRight, 2, Imm(shift));
        match helper {
            LoadBytes | StoreBytes => _ = self.code.address(3, FP, first.0).set(4, first.1.max(1)),
            CsumDiff => {
                _ = self
                    .code
                    .address(1, FP, first.0)
                    .set(2, first.1 & !3)
                    .address(3, FP, second.0)
                    .set(4, second.1)
                    .copy(5, source)
            }
            _ => {}
        }
        self.helper(helper);
    }

    fn call(&mut self) {
        let Some(left) = self.calls_left.checked_sub(1) else { return self.arithmetic() };
        let (function, is_callback) = (self.code.label(), self.rng.u8(..3) == 0);
        self.calls_left = left;
        self.pending.push((function, is_callback));
        if is_callback {
            self.code
                .copy(1, 7)
                .alu(Alu::And, 1, Imm(3))
                .function(2, function)
                .address(3, FP, AREA.into())
                .set(4, 0);
            return self.helper(Helper::Loop);
        }
        for _ in 0..self.rng.u8(1..=2) {
            self.code.copy(1, CONTEXT).address(2, FP, AREA.into()).call(function);
            self.refill_numbers();
        }
    }
}
