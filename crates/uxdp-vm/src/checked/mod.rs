//! The checked engine: an interpreter that is safe on any bytecode, verified or not.

mod alu;
mod calls;
mod dry_run;

pub use dry_run::{Callee, Event, Scratch, Search, Trace};

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::SeqCst};

use uxdp_core::insn::{Access, Atomic, FRAME_POINTER, MAX_CALL_DEPTH, Op, Operand, STACK_SIZE};
use uxdp_core::{Frame, LoadError, Plain, Relocated};
use uxdp_maps::Map;

use dry_run::DryRun;

use crate::Env;
use crate::clock::LoopBudget;
use crate::helpers::{self, Helper};
use crate::runtime::sandbox::Sandbox;

/// The most instructions for one packet. A helper also pays one for each 8 bytes that it is given.
pub const INSTRUCTION_BUDGET: u64 = 100_000_000;

/// What a program did wrong in the checked engine. The packet is aborted.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub struct Fault {
    program: String,
    instruction: usize,
    place: Option<String>,
    cause: String,
}

impl Fault {
    /// The position of the instruction in its program, as the verifier's log numbers it.
    pub fn instruction(&self) -> usize {
        self.instruction
    }

    /// The file, line and text of the source, if the object has BTF.
    pub fn source_line(&self) -> Option<&str> {
        self.place.as_deref()
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "program `{}`, instruction {}: {}", Plain(&self.program), self.instruction, self.cause)?;
        self.place.iter().try_for_each(|place| write!(f, "\n  at {}", Plain(place)))
    }
}

/// Why a run ends early: a cause at the present instruction, or a fault further in.
enum Stop {
    Here(String),
    Inside(Box<Fault>),
}

impl<T: Into<String>> From<T> for Stop {
    fn from(cause: T) -> Self {
        Self::Here(cause.into())
    }
}

/// A program, ready to interpret.
pub struct Interpreter {
    pub(crate) program: Relocated,
    ops: Vec<(Op, Option<Helper>)>,
    pub(crate) maps: Vec<Map>,
    budget: u64,
}

impl Interpreter {
    /// Prepares `program`, with one of `maps` for each of its own, and a budget of instructions.
    pub fn new(program: Relocated, maps: Vec<Map>, budget: u64) -> Result<Self, LoadError> {
        helpers::check_support(&program)?;
        assert_eq!(maps.len(), program.maps.len());
        let ops =
            program.ops().into_iter().map(|op| (op, Helper::of(op, &program).and_then(Result::ok))).collect();
        Ok(Self { program, ops, maps, budget })
    }

    /// Runs the program on one frame.
    ///
    /// # Safety
    /// The frame must be valid, and the call must be made under an epoch [`Guard`](uxdp_maps::Guard).
    pub unsafe fn run(self: &Arc<Self>, frame: *mut Frame, env: &mut Env) -> Result<u32, Box<Fault>> {
        env.tail_calls = 0;
        // SAFETY: the caller vouches that the frame's pointers describe its buffer.
        let sandbox = unsafe { Sandbox::new(frame) };
        let mut machine = Machine { sandbox, env, budget: self.budget, visited: Vec::new(), dry: None };
        machine.function(self, 0, [frame as u64, 0, 0, 0, 0], 0).map(|code| code as u32)
    }
}

/// The state of one packet's run.
struct Machine<'a> {
    sandbox: Sandbox,
    env: &'a mut Env,
    /// The programs that were tail-called. They are dropped after the sandbox.
    visited: Vec<Arc<Interpreter>>,
    budget: u64,
    dry: Option<DryRun<'a>>,
}

/// One call of a function.
struct Activation<'a> {
    program: &'a Arc<Interpreter>,
    regs: [u64; 11],
    pc: usize,
    depth: usize,
    loops: LoopBudget,
}

impl Machine<'_> {
    fn function(
        &mut self,
        program: &Arc<Interpreter>,
        start: usize,
        args: [u64; 5],
        depth: usize,
    ) -> Result<u64, Box<Fault>> {
        // On the heap, because tail calls from subprograms nest hundreds deep.
        let mut stack = Box::new([0u64; STACK_SIZE / 8]);
        let mut this = Activation { program, regs: [0; 11], pc: start, depth, loops: LoopBudget::NEW };
        this.regs[1..6].copy_from_slice(&args);
        this.regs[FRAME_POINTER] = self.sandbox.enter(&raw mut *stack);
        let outcome = self.execute(&mut this);
        self.sandbox.leave();
        outcome.map_err(|stop| match stop {
            Stop::Inside(fault) => fault,
            Stop::Here(cause) => {
                let (name, place) = (
                    program.program.name.clone(),
                    program.program.source(this.pc).map(|line| line.to_string()),
                );
                Box::new(Fault { program: name, instruction: this.pc, place, cause })
            }
        })
    }

    fn nested(&mut self, caller: &Activation<'_>, start: usize, args: [u64; 5]) -> Result<u64, Stop> {
        if caller.depth + 1 >= MAX_CALL_DEPTH {
            return Err(format!("calls are nested more than {MAX_CALL_DEPTH} deep").into());
        }
        self.function(caller.program, start, args, caller.depth + 1).map_err(Stop::Inside)
    }

    fn spend(&mut self, instructions: u64) -> Result<(), Stop> {
        self.budget = self.budget.checked_sub(instructions).ok_or("the instruction budget is used up")?;
        Ok(())
    }

    fn execute(&mut self, this: &mut Activation<'_>) -> Result<u64, Stop> {
        loop {
            self.spend(1)?;
            let (op, helper) = *this.program.ops.get(this.pc).ok_or("the program runs past its end")?;
            let regs = &mut this.regs;
            let value = |regs: &[u64; 11], operand| match operand {
                Operand::Reg(reg) => regs[reg],
                Operand::Imm(imm) => i64::from(imm) as u64,
            };
            let address = |regs: &[u64; 11], access: Access| {
                regs[access.base].wrapping_add_signed(access.offset.into())
            };
            let mut next = this.pc + op.slots();
            match op {
                Op::Alu { op, wide, dst, src } => {
                    regs[dst] = alu::apply(op, wide, regs[dst], value(regs, src))
                }
                Op::Endian { dst, bits, swap } => regs[dst] = alu::endian(regs[dst], bits, swap),
                Op::Constant { dst, value } => regs[dst] = value,
                Op::Function { dst, start } => regs[dst] = start as u64,
                Op::Map { dst, map } => regs[dst] = self.sandbox.grant_map(this.program.maps[map].raw()),
                Op::MapValue { dst, map, offset } => {
                    regs[dst] = self.sandbox.grant_data(&this.program.maps[map])?.wrapping_add(offset.into())
                }
                Op::Load { dst, from, signed, .. } => {
                    regs[dst] = self.load(address(regs, from), from.bytes, signed)?
                }
                Op::Store { to, src, .. } => self.store(address(regs, to), to.bytes, value(regs, src))?,
                Op::Atomic { op, fetch, at, src } => {
                    let old = self.atomic(op, address(regs, at), at.bytes, regs[src], regs[0])?;
                    if fetch {
                        regs[if op == Atomic::CompareExchange { 0 } else { src }] = old;
                    }
                }
                Op::Jump { target } => next = target,
                Op::Branch { target, .. } | Op::MayGoto { target } => {
                    let is_taken = match op {
                        Op::Branch { condition, wide, left, right, .. } => {
                            alu::holds(condition, wide, regs[left], value(regs, right))
                        }
                        _ => !this.loops.step(),
                    };
                    self.note(Event::Branch(is_taken));
                    next = if is_taken { target } else { next };
                }
                Op::Call { start } => {
                    self.note(Event::Call);
                    (this.regs[0], this.regs[2]) =
                        (self.nested(this, start, this.args())?, self.env.high_half);
                    self.note(Event::Return);
                }
                Op::Helper { .. } | Op::Kfunc { .. } => {
                    let helper = helper
                        .ok_or("it calls something that this kernel lacks, or reads a field that it lacks")?;
                    if let Some(returned) = self.call(this, helper)? {
                        return Ok(returned);
                    }
                }
                Op::Exit => {
                    self.env.high_half = regs[2];
                    return Ok(regs[0]);
                }
                Op::Continuation | Op::Invalid => {
                    return Err("it jumps into the middle of an instruction".into());
                }
            }
            this.pc = next;
        }
    }

    fn atomic(
        &mut self,
        op: Atomic,
        address: u64,
        bytes: u32,
        operand: u64,
        expected: u64,
    ) -> Result<u64, Stop> {
        self.sandbox.check(address, bytes.into(), true)?;
        if !address.is_multiple_of(bytes.into()) {
            return Err("an atomic operation is misaligned".into());
        }
        if self.dry.is_some() {
            let (old, expected) =
                (self.load(address, bytes, false)?, expected & u64::MAX >> (64 - 8 * bytes));
            return Ok(self.store(address, bytes, alu::atomic(op, old, operand, expected)).map(|()| old)?);
        }
        // SAFETY: the address is writable and aligned.
        Ok(unsafe {
            match bytes {
                8 => AtomicU64::from_ptr(address as *mut u64)
                    .update(SeqCst, SeqCst, |old| alu::atomic(op, old, operand, expected)),
                _ => {
                    let update =
                        |old: u32| alu::atomic(op, old.into(), operand, (expected as u32).into()) as u32;
                    AtomicU32::from_ptr(address as *mut u32).update(SeqCst, SeqCst, update).into()
                }
            }
        })
    }
}

impl Activation<'_> {
    fn args(&self) -> [u64; 5] {
        std::array::from_fn(|index| self.regs[index + 1])
    }
}
