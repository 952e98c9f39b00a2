//! From LLVM's instructions to steps.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use inkwell::llvm_sys::LLVMOpcode::*;
use inkwell::llvm_sys::LLVMValueKind::*;
use inkwell::module::Module;
use inkwell::{AtomicRMWBinOp, IntPredicate};
use uxdp_core::insn::Alu;
use uxdp_core::{Meaning, Symbols};
use uxdp_vm::helpers::Helper;

use super::llvm::{self, Index, Node};
use super::{BlockId, Exit, Function, Operand, Source, Step};

/// The most that a function may put on its stack at once. The verifier allows far less.
const MAX_ALLOCATION: u64 = 1 << 16;

pub(super) type Read<T> = Result<T, String>;

pub(super) fn number(bits: u32, value: u64) -> Operand {
    Operand::Number { bits, value: value & u64::MAX >> 64u32.saturating_sub(bits.max(1)) }
}

pub(super) fn unknown(node: Node<'_>) -> String {
    format!("its IR has `{node:.120}`, which uxdp cannot translate")
}

pub(super) struct Reader<'a, 'm> {
    module: &'a Module<'m>,
    symbols: &'a Symbols,
    pub fixed: &'a [(Helper, i32)],
    /// Those that are read, then those that are still to be.
    functions: Vec<Node<'m>>,
    constants: Vec<Arc<[u8]>>,
    files: Vec<String>,
    /// The file and line of the instruction that is being read.
    line: (usize, u32),
    pub function: Function,
    /// What each of the present function's values is. Some instructions make a pair.
    values: HashMap<Node<'m>, [Operand; 2]>,
}

pub(super) fn program(
    module: &Module<'_>,
    name: &str,
    symbols: &Symbols,
    fixed: &[(Helper, i32)],
) -> Read<Source> {
    if llvm::has_assembly(module) {
        return Err("its source has inline BPF assembly".into());
    }
    let main = module.get_function(name).ok_or("its IR does not have the program")?;
    let (function, values) = Default::default();
    let mut reader = Reader {
        module,
        symbols,
        fixed,
        functions: vec![Node::new(main)],
        constants: Vec::new(),
        files: vec![String::new()],
        line: (0, 0),
        function,
        values,
    };
    let mut functions = Vec::new();
    while let Some(next) = reader.functions.get(functions.len()).copied() {
        functions.push(reader.read_function(next)?);
    }
    let [cpu, features] = super::regenerate::processor(module);
    let has_half_registers = matches!(&*cpu, "v3" | "v4") || features.contains("+alu32");
    Ok(Source {
        functions,
        constants: reader.constants,
        files: reader.files,
        has_half_registers,
        activations: Vec::new(),
    })
}

/// The blocks that can be reached, in reverse postorder.
fn blocks_in_order<'m>(entry: Node<'m>) -> Vec<Node<'m>> {
    let successors = |block: Node<'m>| block.instructions().last().map_or(Vec::new(), |exit| exit.operands());
    let (mut order, mut seen, mut path) =
        (Vec::new(), HashSet::from([entry]), vec![(entry, successors(entry))]);
    while let Some((block, rest)) = path.last_mut() {
        match rest.pop() {
            Some(next) if next.is_block() && seen.insert(next) => path.push((next, successors(next))),
            Some(_) => {}
            None => {
                order.push(*block);
                path.pop();
            }
        }
    }
    order.reverse();
    order
}

fn index_of<T>(list: &mut Vec<T>, item: T, is_same: impl Fn(&T, &T) -> bool) -> usize {
    list.iter().position(|known| is_same(known, &item)).unwrap_or_else(|| {
        list.push(item);
        list.len() - 1
    })
}

impl<'m> Reader<'_, 'm> {
    pub fn add(&mut self, bits: u32, step: Step) -> Operand {
        self.function.steps.push((step, bits));
        self.function.lines.push(self.line);
        Operand::Value(self.function.steps.len() - 1)
    }

    pub fn alu(&mut self, op: Alu, left: Operand, right: Operand) -> Operand {
        self.add(self.function.bits(left), Step::Alu { op, left, right })
    }

    pub fn compare(&mut self, left: Operand, predicate: IntPredicate, right: Operand) -> Operand {
        self.add(1, Step::Compare { predicate, left, right })
    }

    pub fn select(&mut self, condition: Operand, then: Operand, otherwise: Operand) -> Operand {
        self.add(self.function.bits(then), Step::Select { condition, then, otherwise })
    }

    pub fn resize(&mut self, value: Operand, bits: u32, is_signed: bool) -> Operand {
        match value {
            _ if self.function.bits(value) == bits => value,
            Operand::Number { bits: from @ ..=64, value } if bits <= 64 => number(
                bits,
                if is_signed { ((value << (64 - from)) as i64 >> (64 - from)) as u64 } else { value },
            ),
            _ => self.add(bits, Step::Resize { value, is_signed }),
        }
    }

    /// An address that is known here takes no step, so a phi can have it as an operand.
    pub fn offset(&mut self, base: Operand, bytes: Operand, is_inside: bool) -> Operand {
        let Operand::Number { value, .. } = bytes else {
            return self.add(64, Step::Offset { base, bytes, is_inside });
        };
        match base {
            _ if value == 0 => base,
            Operand::Number { bits: 64, value: start } => number(64, start.wrapping_add(value)),
            Operand::Variable { map, offset } => {
                Operand::Variable { map, offset: offset.wrapping_add_unsigned(value) }
            }
            Operand::Constant { section, offset } => {
                Operand::Constant { section, offset: offset.wrapping_add_unsigned(value) }
            }
            _ => self.add(64, Step::Offset { base, bytes, is_inside }),
        }
    }

    pub fn function_index(&mut self, function: Node<'m>) -> usize {
        index_of(&mut self.functions, function, Node::eq)
    }

    fn symbol(&mut self, node: Node<'m>) -> Read<Operand> {
        let missing = || format!("its IR uses `{}`, which its instructions do not", node.name());
        Ok(match self.symbols.get(&node.name()).ok_or_else(missing)? {
            Meaning::Map(map) => Operand::Map(*map),
            Meaning::Variable { map, offset } => Operand::Variable { map: *map, offset: (*offset).into() },
            Meaning::Constant { section, offset } => Operand::Constant {
                section: index_of(&mut self.constants, section.clone(), Arc::ptr_eq),
                offset: (*offset).into(),
            },
            Meaning::Function { start } => {
                Operand::Function { index: self.function_index(node), start: *start }
            }
            Meaning::Number(value) => number(64, *value),
        })
    }

    pub fn operand(&mut self, node: Node<'m>) -> Read<Operand> {
        let bits = node.bits().ok_or_else(|| unknown(node))?;
        match node.kind() {
            LLVMUndefValueValueKind | LLVMPoisonValueKind | LLVMConstantPointerNullValueKind => {
                Ok(number(bits, 0))
            }
            LLVMConstantIntValueKind => {
                match node.number().map(|value| [value, 0]).or_else(|| node.wide_number()) {
                    Some([value, 0]) => Ok(number(bits, value)),
                    Some([low, high]) => {
                        let high = self.alu(Alu::ShiftLeft, number(bits, high), number(bits, 64));
                        Ok(self.alu(Alu::Or, high, number(bits, low)))
                    }
                    None => Err(unknown(node)),
                }
            }
            LLVMGlobalVariableValueKind | LLVMFunctionValueKind => self.symbol(node),
            LLVMConstantExprValueKind => Ok(self.instruction(node)?[0]),
            _ => self.values.get(&node).map(|[value, _]| *value).ok_or_else(|| unknown(node)),
        }
    }

    pub fn operands<const N: usize>(&mut self, node: Node<'m>) -> Read<[Operand; N]> {
        let read = node.operands().into_iter().take(N).map(|operand| self.operand(operand));
        read.collect::<Read<Vec<_>>>()?.try_into().map_err(|_| unknown(node))
    }

    /// CO-RE loads its values from variables named `llvm.TYPE:KIND:LOCAL$ACCESS`.
    fn core_value(&self, variable: Node<'m>) -> Option<Read<u64>> {
        let name = variable.name();
        let (start, access) = name.split_once('$').filter(|_| name.starts_with("llvm."))?;
        Some(
            match self
                .symbols
                .get(&format!("{}${access}", start.rsplit_once(':').map_or(start, |(start, _)| start)))
            {
                Some(Meaning::Number(value)) => Ok(*value),
                _ => Err(format!("the CO-RE relocation `{name}` is not just a number on this kernel")),
            },
        )
    }

    fn address(&mut self, node: Node<'m>) -> Read<Operand> {
        let [mut address] = self.operands(node)?;
        for index in node.indices(self.module).ok_or_else(|| unknown(node))? {
            let bytes = match index {
                Index::Field { offset } => number(64, offset),
                Index::Element { index, size } => {
                    match self.operand(index).map(|index| self.resize(index, 64, true))? {
                        Operand::Number { value, .. } => number(64, value.wrapping_mul(size)),
                        index if size == 1 => index,
                        index => self.alu(Alu::Mul, index, number(64, size)),
                    }
                }
            };
            address = self.offset(address, bytes, node.is_in_bounds());
        }
        Ok(address)
    }

    fn instruction(&mut self, node: Node<'m>) -> Read<[Operand; 2]> {
        let (opcode, bits) =
            (node.opcode().ok_or_else(|| unknown(node))?, node.bits().ok_or_else(|| unknown(node)));
        let value = match opcode {
            LLVMCall => return self.call(node),
            LLVMAtomicCmpXchg => {
                let [at, expected, new] = self.operands(node)?;
                let old = self.add(self.function.bits(new), Step::CompareExchange { at, expected, new });
                return Ok([old, self.compare(old, IntPredicate::EQ, expected)]);
            }
            LLVMExtractValue => {
                let half = |pair: &[Operand; 2]| pair.get(node.extracted()? as usize).copied();
                self.values.get(&node.operands()[0]).and_then(half).ok_or_else(|| unknown(node))?
            }
            LLVMPHI => self.add(bits?, Step::Phi(Vec::new())),
            LLVMAlloca => {
                let size = node.allocated(self.module).filter(|size| *size <= MAX_ALLOCATION);
                self.add(64, Step::Allocate { size: size.ok_or_else(|| unknown(node))? as usize })
            }
            LLVMLoad => match self.core_value(node.operands()[0]) {
                Some(value) => number(bits?, value?),
                None => self.operands(node).and_then(|[from]| Ok(self.add(bits?, Step::Load { from })))?,
            },
            LLVMStore => {
                let [value, to] = self.operands(node)?;
                self.add(0, Step::Store { to, value })
            }
            LLVMGetElementPtr => bits.and_then(|_| self.address(node))?,
            LLVMICmp => {
                let [left, right] = self.operands(node)?;
                self.compare(left, node.predicate().ok_or_else(|| unknown(node))?, right)
            }
            LLVMSelect => self
                .operands(node)
                .map(|[condition, then, otherwise]| self.select(condition, then, otherwise))?,
            LLVMTrunc | LLVMZExt | LLVMSExt | LLVMPtrToInt | LLVMIntToPtr | LLVMBitCast | LLVMFreeze => {
                let [value] = self.operands(node)?;
                self.resize(value, bits?, opcode == LLVMSExt)
            }
            LLVMAtomicRMW => {
                use AtomicRMWBinOp::*;
                let op = node.atomic_op().filter(|op| matches!(op, Add | Sub | And | Or | Xor | Xchg));
                let ([at, value], op) = (self.operands(node)?, op.ok_or_else(|| unknown(node))?);
                self.add(bits?, Step::Atomic { op, at, value })
            }
            LLVMFence => self.add(0, Step::Fence),
            _ => {
                let op = match opcode {
                    LLVMAdd => Alu::Add,
                    LLVMSub => Alu::Sub,
                    LLVMMul => Alu::Mul,
                    LLVMAnd => Alu::And,
                    LLVMOr => Alu::Or,
                    LLVMXor => Alu::Xor,
                    LLVMShl => Alu::ShiftLeft,
                    LLVMLShr => Alu::ShiftRight,
                    LLVMAShr => Alu::SignedShiftRight,
                    LLVMUDiv => Alu::Div,
                    LLVMURem => Alu::Mod,
                    LLVMSDiv => Alu::SignedDiv,
                    LLVMSRem => Alu::SignedMod,
                    _ => return Err(unknown(node)),
                };
                self.operands(node).map(|[left, right]| self.alu(op, left, right))?
            }
        };
        Ok([value; 2])
    }

    fn exit(&mut self, node: Node<'m>, blocks: &HashMap<Node<'m>, BlockId>) -> Read<Exit> {
        Ok(match (node.opcode(), &node.operands()[..]) {
            (Some(LLVMRet), []) => Exit::Return(number(64, 0)),
            (Some(LLVMRet), [value]) => Exit::Return(self.operand(*value)?),
            (Some(LLVMBr), [to]) => Exit::Jump(blocks[to]),
            (Some(LLVMBr), [condition, otherwise, then]) => Exit::Branch {
                condition: self.operand(*condition)?,
                then: blocks[then],
                otherwise: blocks[otherwise],
            },
            (Some(LLVMSwitch), [value, default, cases @ ..]) if value.bits() <= Some(64) => {
                let cases =
                    cases.as_chunks().0.iter().map(|[case, to]| Ok((self.operand(*case)?, blocks[to])));
                let cases = cases.collect::<Read<_>>()?;
                Exit::Switch { value: self.operand(*value)?, default: blocks[default], cases }
            }
            (Some(LLVMUnreachable), _) => Exit::Trap,
            (Some(LLVMCallBr), _) => return Err("its source has inline BPF assembly".into()),
            _ => return Err(unknown(node)),
        })
    }

    fn read_function(&mut self, function: Node<'m>) -> Read<Function> {
        self.values.clear();
        (self.function.name, self.line) = (function.name(), (0, 0));
        for parameter in function.parameters() {
            let value = self.add(parameter.bits().ok_or_else(|| unknown(parameter))?, Step::Parameter);
            self.values.insert(parameter, [value; 2]);
        }
        let order = blocks_in_order(function.entry().ok_or_else(|| unknown(function))?);
        let blocks: HashMap<_, _> = order.iter().copied().zip(0..).collect();
        let mut incoming = HashMap::<Node<'m>, Vec<(BlockId, Operand)>>::new();
        for (id, block) in order.iter().enumerate() {
            let (first, instructions) = (self.function.steps.len(), block.instructions());
            let (exit, rest) = instructions.split_last().ok_or_else(|| unknown(*block))?;
            for node in rest {
                if let Some((file, line)) = node.line() {
                    self.line = (index_of(&mut self.files, file, String::eq), line);
                }
                let value = self.instruction(*node)?;
                self.values.insert(*node, value);
            }
            // A phi's operand is read at the end of the block that it comes from.
            let next: Vec<_> = exit.operands().into_iter().flat_map(Node::instructions).collect();
            for phi in next.into_iter().filter(|node| node.opcode() == Some(LLVMPHI)) {
                let own =
                    phi.incoming_blocks().into_iter().zip(phi.operands()).find(|(from, _)| from == block);
                let value = self.operand(own.ok_or_else(|| unknown(phi))?.1)?;
                incoming.entry(phi).or_default().push((id, value));
            }
            let exit = self.exit(*exit, &blocks)?;
            self.function.blocks.push((first..self.function.steps.len(), exit));
        }
        for (phi, operands) in incoming {
            if let [Operand::Value(id), _] = self.values[&phi] {
                self.function.steps[id].0 = Step::Phi(operands);
            }
        }
        Ok(std::mem::take(&mut self.function))
    }
}
