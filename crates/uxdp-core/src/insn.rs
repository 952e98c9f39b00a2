//! BPF instructions (RFC 9669), raw and decoded.

#![allow(missing_docs)]

/// One 8-byte instruction slot.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Insn {
    pub code: u8,
    /// The source register in the high nibble, and the destination in the low.
    pub regs: u8,
    pub offset: i16,
    pub imm: i32,
}

/// A register's number, 0 to 10.
pub type Reg = usize;

pub const FRAME_POINTER: Reg = 10;
/// What the verifier leaves out of a stack's depth: registers saved around calls that it inlines.
pub const STACK_SLACK: usize = 64;
/// The stack of a function whose depth is not known. Recent kernels allow 2,048 bytes, not 512.
pub const STACK_SIZE: usize = 2048 + STACK_SLACK;
/// The deepest nesting of calls that the verifier accepts.
pub const MAX_CALL_DEPTH: usize = 16;

pub const LOAD_WIDE: u8 = 0x18;
pub const CALL: u8 = 0x85;
pub const EXIT: u8 = 0x95;

/// The meanings of the source register in calls and wide loads.
pub mod pseudo {
    pub const CALL: usize = 1;
    pub const KFUNC: usize = 2;
    pub const MAP_FD: usize = 1;
    pub const MAP_FD_VALUE: usize = 2;
    pub const KERNEL_SYMBOL: usize = 3;
    pub const FUNCTION: usize = 4;
    pub const MAP_INDEX: usize = 5;
    pub const MAP_INDEX_VALUE: usize = 6;
}

/// The numbers of the helpers that uxdp's own programs call.
pub mod helper {
    pub const LOOKUP: i32 = 1;
    pub const CLOCK: i32 = 5;
    pub const CPU: i32 = 8;
    pub const TAIL_CALL: i32 = 12;
    pub const SKB_VLAN_PUSH: i32 = 18;
    pub const REDIRECT: i32 = 23;
    pub const PERF_EVENT_OUTPUT: i32 = 25;
    pub const SKB_LOAD_BYTES: i32 = 26;
    pub const SKB_PULL_DATA: i32 = 39;
    pub const ADJUST_HEAD: i32 = 44;
    pub const REDIRECT_MAP: i32 = 51;
    pub const ADJUST_META: i32 = 54;
    pub const ADJUST_TAIL: i32 = 65;
    pub const JIFFIES: i32 = 118;
    pub const RINGBUF_OUTPUT: i32 = 130;
    pub const CHECK_MTU: i32 = 163;
    pub const GET_BUFF_LEN: i32 = 188;
    pub const STORE_BYTES: i32 = 190;
    pub const LOOKUP_ON_CPU: i32 = 195;
}

/// The helper number of a call that relocation could not satisfy. The verifier accepts it only in
/// code that never runs.
pub const POISON: i32 = 0xbad2310;

impl Insn {
    pub const fn new(code: u8, dst: Reg, src: Reg, offset: i16, imm: i32) -> Self {
        Self { code, regs: (src << 4 | dst) as u8, offset, imm }
    }

    pub fn dst(self) -> Reg {
        usize::from(self.regs & 15)
    }

    pub fn src(self) -> Reg {
        usize::from(self.regs >> 4)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operand {
    Reg(Reg),
    Imm(i32),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Alu {
    Add,
    Sub,
    Mul,
    Div,
    SignedDiv,
    Or,
    And,
    ShiftLeft,
    ShiftRight,
    Neg,
    Mod,
    SignedMod,
    Xor,
    Move,
    /// A move that sign-extends from this many bits.
    SignExtend(u32),
    SignedShiftRight,
}

/// Each operation's opcode and offset field.
pub const ALU_CODES: [(Alu, u8, i16); 18] = [
    (Alu::Add, 0x00, 0),
    (Alu::Sub, 0x10, 0),
    (Alu::Mul, 0x20, 0),
    (Alu::Div, 0x30, 0),
    (Alu::SignedDiv, 0x30, 1),
    (Alu::Or, 0x40, 0),
    (Alu::And, 0x50, 0),
    (Alu::ShiftLeft, 0x60, 0),
    (Alu::ShiftRight, 0x70, 0),
    (Alu::Neg, 0x80, 0),
    (Alu::Mod, 0x90, 0),
    (Alu::SignedMod, 0x90, 1),
    (Alu::Xor, 0xa0, 0),
    (Alu::Move, 0xb0, 0),
    (Alu::SignExtend(8), 0xb0, 8),
    (Alu::SignExtend(16), 0xb0, 16),
    (Alu::SignExtend(32), 0xb0, 32),
    (Alu::SignedShiftRight, 0xc0, 0),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Condition {
    Equal = 0x10,
    Greater = 0x20,
    GreaterOrEqual = 0x30,
    AnyBit = 0x40,
    NotEqual = 0x50,
    SignedGreater = 0x60,
    SignedGreaterOrEqual = 0x70,
    Less = 0xa0,
    LessOrEqual = 0xb0,
    SignedLess = 0xc0,
    SignedLessOrEqual = 0xd0,
}

impl Condition {
    pub const ALL: [Self; 11] = {
        use Condition::*;
        [
            Equal,
            Greater,
            GreaterOrEqual,
            AnyBit,
            NotEqual,
            SignedGreater,
            SignedGreaterOrEqual,
            Less,
            LessOrEqual,
            SignedLess,
            SignedLessOrEqual,
        ]
    };
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(i32)]
pub enum Atomic {
    Add = 0x00,
    Or = 0x40,
    And = 0x50,
    Xor = 0xa0,
    Exchange = 0xe0,
    CompareExchange = 0xf0,
}

impl Atomic {
    pub const ALL: [Self; 6] =
        [Self::Add, Self::Or, Self::And, Self::Xor, Self::Exchange, Self::CompareExchange];
}

/// The memory that an instruction touches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Access {
    pub base: Reg,
    pub offset: i16,
    pub bytes: u32,
}

/// An instruction, decoded. Targets are positions in the program, and always inside it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Op {
    Alu {
        op: Alu,
        wide: bool,
        dst: Reg,
        src: Operand,
    },
    /// Truncates to `bits`, and reverses the bytes if `swap`.
    Endian {
        dst: Reg,
        bits: u32,
        swap: bool,
    },
    Constant {
        dst: Reg,
        value: u64,
    },
    Map {
        dst: Reg,
        map: usize,
    },
    MapValue {
        dst: Reg,
        map: usize,
        offset: u32,
    },
    Function {
        dst: Reg,
        start: usize,
    },
    Load {
        dst: Reg,
        from: Access,
        signed: bool,
        acquire: bool,
    },
    Store {
        to: Access,
        src: Operand,
        release: bool,
    },
    Atomic {
        op: Atomic,
        fetch: bool,
        at: Access,
        src: Reg,
    },
    Jump {
        target: usize,
    },
    Branch {
        condition: Condition,
        wide: bool,
        left: Reg,
        right: Operand,
        target: usize,
    },
    /// Jumps once the program has looped for too long.
    MayGoto {
        target: usize,
    },
    Helper {
        number: i32,
    },
    Kfunc {
        index: usize,
    },
    Call {
        start: usize,
    },
    Exit,
    /// The second half of a wide load.
    Continuation,
    Invalid,
}

impl Op {
    /// How many slots the instruction takes.
    pub fn slots(self) -> usize {
        match self {
            Self::Constant { .. } | Self::Map { .. } | Self::MapValue { .. } | Self::Function { .. } => 2,
            _ => 1,
        }
    }
}

/// Decodes a program that has `maps` maps and `kfuncs` kfuncs.
pub fn decode(insns: &[Insn], maps: usize, kfuncs: usize) -> Vec<Op> {
    let mut ops = Vec::with_capacity(insns.len());
    while ops.len() < insns.len() {
        let op = decode_one(insns, ops.len()).filter(|op| match *op {
            Op::Map { map, .. } | Op::MapValue { map, .. } => map < maps,
            Op::Kfunc { index } => index < kfuncs,
            _ => true,
        });
        ops.push(op.unwrap_or(Op::Invalid));
        ops.extend(op.filter(|op| op.slots() == 2).map(|_| Op::Continuation));
    }
    ops
}

fn decode_one(insns: &[Insn], pc: usize) -> Option<Op> {
    let insn @ Insn { code, offset, imm, .. } = insns[pc];
    let (class, dst, src) = (code & 7, insn.dst(), insn.src());
    if dst.max(src) > FRAME_POINTER {
        return None;
    }
    let written = |reg: Reg| (reg != FRAME_POINTER).then_some(reg);
    let relative =
        |distance: i32| (pc + 1).checked_add_signed(distance as isize).filter(|target| *target < insns.len());
    let operand = if code & 8 == 0 { Operand::Imm(imm) } else { Operand::Reg(src) };
    let access = |base| Access { base, offset, bytes: [4, 2, 1, 8][usize::from(code >> 3 & 3)] };
    Some(match (class, code & 0xe0) {
        (0, _) if code == LOAD_WIDE => {
            let (dst, high) = (written(dst)?, insns.get(pc + 1)?.imm as u32);
            match src {
                0 => Op::Constant { dst, value: u64::from(high) << 32 | u64::from(imm as u32) },
                pseudo::FUNCTION => Op::Function { dst, start: relative(imm)? },
                pseudo::MAP_INDEX => Op::Map { dst, map: imm as usize },
                pseudo::MAP_INDEX_VALUE => Op::MapValue { dst, map: imm as usize, offset: high },
                _ => return None,
            }
        }
        (1, mode @ (0x60 | 0x80)) => {
            Op::Load { dst: written(dst)?, from: access(src), signed: mode == 0x80, acquire: false }
        }
        (2, 0x60) => Op::Store { to: access(dst), src: Operand::Imm(imm), release: false },
        (3, 0x60) => Op::Store { to: access(dst), src: Operand::Reg(src), release: false },
        (3, 0xc0) if imm == 0x100 => {
            Op::Load { dst: written(dst)?, from: access(src), signed: false, acquire: true }
        }
        (3, 0xc0) if imm == 0x110 => Op::Store { to: access(dst), src: Operand::Reg(src), release: true },
        (3, 0xc0) if access(dst).bytes >= 4 => {
            let (op, fetch) = (Atomic::ALL.into_iter().find(|op| *op as i32 == imm & !1)?, imm & 1 != 0);
            Op::Atomic {
                op,
                fetch,
                at: access(dst),
                src: if fetch && op != Atomic::CompareExchange { written(src)? } else { src },
            }
        }
        (4 | 7, _) if code & 0xf0 == 0xd0 && matches!(imm, 16 | 32 | 64) => {
            Op::Endian { dst: written(dst)?, bits: imm as u32, swap: class == 7 || code & 8 != 0 }
        }
        (4 | 7, _) => {
            let (op, ..) =
                ALU_CODES.into_iter().find(|(_, high, mode)| (*high, *mode) == (code & 0xf0, offset))?;
            Op::Alu { op, wide: class == 7, dst: written(dst)?, src: operand }
        }
        (5 | 6, _) => match (code, src) {
            (0x05, _) => Op::Jump { target: relative(offset.into())? },
            (0x06, _) => Op::Jump { target: relative(imm)? },
            (0xe5, 0) => Op::MayGoto { target: relative(offset.into())? },
            (CALL, 0) => Op::Helper { number: imm },
            (CALL, pseudo::CALL) => Op::Call { start: relative(imm)? },
            (CALL, pseudo::KFUNC) => Op::Kfunc { index: imm as usize },
            (EXIT, _) => Op::Exit,
            _ => {
                let condition =
                    Condition::ALL.into_iter().find(|condition| *condition as u8 == code & 0xf0)?;
                Op::Branch {
                    condition,
                    wide: class == 5,
                    left: dst,
                    right: operand,
                    target: relative(offset.into())?,
                }
            }
        },
        _ => return None,
    })
}

/// The name of a helper, with its `bpf_` prefix.
pub fn helper_name(number: i32) -> String {
    use aya_obj::generated::bpf_func_id;
    if !(1..bpf_func_id::__BPF_FUNC_MAX_ID as i32).contains(&number) {
        return format!("helper {number}");
    }
    // SAFETY: the kernel numbers its helpers without gaps, and the number is in range.
    let id = unsafe { std::mem::transmute::<i32, bpf_func_id>(number) };
    format!("{id:?}").replace("BPF_FUNC_", "bpf_")
}
