//! A program's own LLVM IR, read into a small form that has no undefined behaviour to exploit.
//!
//! All that the reader does not know is refused. Every flag, attribute and piece of metadata is left
//! behind, so overflow wraps, `undef` is zero and nothing is aligned.

mod calls;
mod llvm;
mod pointers;
mod read;
mod regenerate;

use std::sync::Arc;

use inkwell::{AtomicRMWBinOp, IntPredicate};
pub(crate) use pointers::Activation;
pub use regenerate::regenerate;
use uxdp_core::insn::Alu;
use uxdp_core::{Relocated, Symbols};
use uxdp_vm::helpers::Helper;

/// A value's place among its function's, of which the parameters come first.
pub(crate) type ValueId = usize;
pub(crate) type BlockId = usize;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Operand {
    Value(ValueId),
    Number {
        bits: u32,
        value: u64,
    },
    Map(usize),
    Variable {
        map: usize,
        offset: i64,
    },
    /// In one of [`Source::constants`].
    Constant {
        section: usize,
        offset: i64,
    },
    /// A function of the source, and where the instructions have it.
    Function {
        index: usize,
        start: usize,
    },
}

#[derive(Clone, Debug)]
pub(crate) enum Step {
    Parameter,
    Phi(Vec<(BlockId, Operand)>),
    Allocate {
        size: usize,
    },
    Load {
        from: Operand,
    },
    Store {
        to: Operand,
        value: Operand,
    },
    Offset {
        base: Operand,
        bytes: Operand,
        is_inside: bool,
    },
    Alu {
        op: Alu,
        left: Operand,
        right: Operand,
    },
    Compare {
        predicate: IntPredicate,
        left: Operand,
        right: Operand,
    },
    Select {
        condition: Operand,
        then: Operand,
        otherwise: Operand,
    },
    Resize {
        value: Operand,
        is_signed: bool,
    },
    /// One of LLVM's that is defined for all operands.
    Intrinsic {
        name: &'static str,
        args: Vec<Operand>,
    },
    Atomic {
        op: AtomicRMWBinOp,
        at: Operand,
        value: Operand,
    },
    CompareExchange {
        at: Operand,
        expected: Operand,
        new: Operand,
    },
    Fence,
    Call {
        function: usize,
        args: Vec<Operand>,
    },
    Helper {
        helper: Helper,
        args: Vec<Operand>,
    },
    /// The verifier has shown that this never runs.
    Trap,
}

#[derive(Clone, Debug)]
pub(crate) enum Exit {
    Jump(BlockId),
    Branch { condition: Operand, then: BlockId, otherwise: BlockId },
    Switch { value: Operand, default: BlockId, cases: Vec<(Operand, BlockId)> },
    Return(Operand),
    Trap,
}

impl Exit {
    pub fn successors(&self) -> Vec<BlockId> {
        match self {
            Self::Jump(to) => vec![*to],
            Self::Branch { then, otherwise, .. } => vec![*then, *otherwise],
            Self::Switch { default, cases, .. } => {
                cases.iter().map(|(_, to)| *to).chain([*default]).collect()
            }
            Self::Return(_) | Self::Trap => Vec::new(),
        }
    }
}

#[derive(Debug, Default)]
pub(crate) struct Function {
    pub name: String,
    /// Each step's place in [`Source::files`], and its line, or zero.
    pub lines: Vec<(usize, u32)>,
    /// What makes each value, and its width in bits. A pointer has 64, and a step without a result none.
    pub steps: Vec<(Step, u32)>,
    /// Each comes after those that dominate it.
    pub blocks: Vec<(std::ops::Range<ValueId>, Exit)>,
}

impl Function {
    pub fn bits(&self, operand: Operand) -> u32 {
        match operand {
            Operand::Value(id) => self.steps[id].1,
            Operand::Number { bits, .. } => bits,
            _ => 64,
        }
    }
}

/// One program's source, ready to be compiled in place of its instructions.
#[derive(Debug)]
pub struct Source {
    /// The program's own comes first.
    pub(crate) functions: Vec<Function>,
    pub(crate) constants: Vec<Arc<[u8]>>,
    pub(crate) files: Vec<String>,
    /// Whether BPF did 32-bit arithmetic in 32-bit registers, which decides where shifts wrap.
    pub(crate) has_half_registers: bool,
    /// Each call, expanded. The program's own comes first.
    pub(crate) activations: Vec<Activation>,
}

impl Source {
    /// Reads `program` from bitcode that [`regenerate`] has accepted, with the symbols of the object
    /// that it made. Calls of the `fixed` helpers become their results. The error is the reason, for people.
    pub fn read(
        bitcode: &[u8],
        program: &Relocated,
        symbols: &Symbols,
        fixed: &[(Helper, i32)],
    ) -> Result<Self, String> {
        let _no_fork = crate::isolation::use_llvm();
        let context = inkwell::context::Context::create();
        let mut source = read::program(&llvm::parse(bitcode, &context)?, &program.name, symbols, fixed)?;
        source.activations = pointers::analyse(&source, program)?;
        Ok(source)
    }
}
