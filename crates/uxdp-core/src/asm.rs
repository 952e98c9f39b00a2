//! A small assembler, for the programs that uxdp itself gives to the kernel.

#![allow(missing_docs)]

use crate::insn::{
    ALU_CODES, Access, Alu, Atomic, CALL, Condition, EXIT, Insn, LOAD_WIDE, Operand, Reg, pseudo,
};

/// A position that may be jumped to before it is placed.
#[derive(Clone, Copy)]
pub struct Label(usize);

#[derive(Default)]
pub struct Assembler {
    insns: Vec<Insn>,
    labels: Vec<Option<usize>>,
    uses: Vec<(usize, Label)>,
}

/// `bytes` bytes at `base + offset`.
pub fn memory(base: Reg, offset: i16, bytes: u32) -> Access {
    Access { base, offset, bytes }
}

fn size_code(access: Access) -> u8 {
    [0x10, 0x08, 0x00, 0x18][access.bytes.ilog2() as usize]
}

impl Assembler {
    pub fn push(&mut self, insn: Insn) -> &mut Self {
        self.insns.push(insn);
        self
    }

    fn with_operand(&mut self, code: u8, dst: Reg, operand: Operand, offset: i16) -> &mut Self {
        self.push(match operand {
            Operand::Reg(src) => Insn::new(code | 8, dst, src, offset, 0),
            Operand::Imm(imm) => Insn::new(code, dst, 0, offset, imm),
        })
    }

    pub fn position(&self) -> usize {
        self.insns.len()
    }

    pub fn label(&mut self) -> Label {
        self.labels.push(None);
        Label(self.labels.len() - 1)
    }

    pub fn place(&mut self, label: Label) -> &mut Self {
        self.labels[label.0] = Some(self.position());
        self
    }

    fn refer(&mut self, label: Label) -> &mut Self {
        self.uses.push((self.position(), label));
        self
    }

    pub fn alu_sized(&mut self, op: Alu, wide: bool, dst: Reg, src: Operand) -> &mut Self {
        let (_, code, offset) =
            ALU_CODES.into_iter().find(|(known, ..)| *known == op).expect("every operation is listed");
        self.with_operand(code | if wide { 7 } else { 4 }, dst, src, offset)
    }

    pub fn alu(&mut self, op: Alu, dst: Reg, src: Operand) -> &mut Self {
        self.alu_sized(op, true, dst, src)
    }

    pub fn set(&mut self, dst: Reg, value: i32) -> &mut Self {
        self.alu(Alu::Move, dst, Operand::Imm(value))
    }

    pub fn copy(&mut self, dst: Reg, src: Reg) -> &mut Self {
        self.alu(Alu::Move, dst, Operand::Reg(src))
    }

    /// `dst = base + offset`
    pub fn address(&mut self, dst: Reg, base: Reg, offset: i32) -> &mut Self {
        self.copy(dst, base).alu(Alu::Add, dst, Operand::Imm(offset))
    }

    fn wide(&mut self, dst: Reg, kind: usize, low: i32, high: i32) -> &mut Self {
        self.push(Insn::new(LOAD_WIDE, dst, kind, 0, low)).push(Insn::new(0, 0, 0, 0, high))
    }

    pub fn constant(&mut self, dst: Reg, value: u64) -> &mut Self {
        self.wide(dst, 0, value as i32, (value >> 32) as i32)
    }

    pub fn map(&mut self, dst: Reg, index: usize) -> &mut Self {
        self.wide(dst, pseudo::MAP_INDEX, index as i32, 0)
    }

    pub fn map_value(&mut self, dst: Reg, index: usize) -> &mut Self {
        self.wide(dst, pseudo::MAP_INDEX_VALUE, index as i32, 0)
    }

    pub fn function(&mut self, dst: Reg, start: Label) -> &mut Self {
        self.refer(start).wide(dst, pseudo::FUNCTION, 0, 0)
    }

    pub fn load(&mut self, dst: Reg, from: Access) -> &mut Self {
        self.push(Insn::new(0x61 | size_code(from), dst, from.base, from.offset, 0))
    }

    pub fn load_signed(&mut self, dst: Reg, from: Access) -> &mut Self {
        self.push(Insn::new(0x81 | size_code(from), dst, from.base, from.offset, 0))
    }

    pub fn store(&mut self, to: Access, src: Operand) -> &mut Self {
        self.push(match src {
            Operand::Reg(src) => Insn::new(0x63 | size_code(to), to.base, src, to.offset, 0),
            Operand::Imm(imm) => Insn::new(0x62 | size_code(to), to.base, 0, to.offset, imm),
        })
    }

    pub fn atomic(&mut self, op: Atomic, fetch: bool, at: Access, src: Reg) -> &mut Self {
        self.push(Insn::new(0xc3 | size_code(at), at.base, src, at.offset, op as i32 | i32::from(fetch)))
    }

    pub fn jump(&mut self, target: Label) -> &mut Self {
        self.refer(target).push(Insn::new(0x05, 0, 0, 0, 0))
    }

    pub fn branch_sized(
        &mut self,
        left: Reg,
        condition: Condition,
        wide: bool,
        right: Operand,
        target: Label,
    ) -> &mut Self {
        self.refer(target).with_operand(condition as u8 | if wide { 5 } else { 6 }, left, right, 0)
    }

    pub fn branch(&mut self, left: Reg, condition: Condition, right: Operand, target: Label) -> &mut Self {
        self.branch_sized(left, condition, true, right, target)
    }

    pub fn helper(&mut self, number: i32) -> &mut Self {
        self.push(Insn::new(CALL, 0, 0, 0, number))
    }

    /// Calls the kfunc with this place in the program's list.
    pub fn kfunc(&mut self, index: i32) -> &mut Self {
        self.push(Insn::new(CALL, 0, pseudo::KFUNC, 0, index))
    }

    pub fn call(&mut self, start: Label) -> &mut Self {
        self.refer(start).push(Insn::new(CALL, 0, pseudo::CALL, 0, 0))
    }

    pub fn exit(&mut self) -> &mut Self {
        self.push(Insn::new(EXIT, 0, 0, 0, 0))
    }

    /// The program. Every label that was used must have been placed.
    pub fn finish(mut self) -> Vec<Insn> {
        for (at, label) in self.uses {
            let distance = self.labels[label.0].expect("a label was never placed") as i32 - at as i32 - 1;
            match self.insns[at].code {
                CALL | LOAD_WIDE => self.insns[at].imm = distance,
                _ => self.insns[at].offset = distance as i16,
            }
        }
        self.insns
    }
}
