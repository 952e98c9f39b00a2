//! Safe questions about any value of a module. inkwell's types cover neither constant expressions
//! nor values of an unknown kind.

use std::marker::PhantomData;

use inkwell::context::Context;
use inkwell::llvm_sys::core::*;
use inkwell::llvm_sys::prelude::{LLVMTypeRef, LLVMValueRef};
use inkwell::llvm_sys::target::*;
use inkwell::llvm_sys::{LLVMOpcode, LLVMTypeKind, LLVMValueKind};
use inkwell::memory_buffer::MemoryBuffer;
use inkwell::module::{Linkage, Module};
use inkwell::values::AsValueRef;

/// Parses bitcode, and gives every variable a symbol. That changes no instruction.
pub fn parse<'c>(bitcode: &[u8], context: &'c Context) -> Result<Module<'c>, String> {
    // SAFETY: the bytes are copied, into a buffer that the wrapper then owns.
    let buffer = unsafe {
        MemoryBuffer::new(LLVMCreateMemoryBufferWithMemoryRangeCopy(
            bitcode.as_ptr().cast(),
            bitcode.len(),
            c"".as_ptr(),
        ))
    };
    let module = Module::parse_bitcode_from_buffer(&buffer, context).map_err(|error| error.to_string())?;
    for (index, global) in
        module.get_globals().enumerate().filter(|(_, global)| global.get_linkage() == Linkage::Private)
    {
        global.set_linkage(Linkage::Internal);
        global.set_name(&format!("uxdp.private.{index}"));
    }
    Ok(module)
}

/// # Safety
/// `get` must return bytes, and write their number.
unsafe fn text(get: impl FnOnce(*mut usize) -> *const std::ffi::c_char) -> String {
    let mut len = 0;
    let start = get(&mut len);
    if len == 0 {
        String::new()
    } else {
        // SAFETY: the caller got the pointer and the length from LLVM, which still owns the text.
        String::from_utf8_lossy(unsafe { std::slice::from_raw_parts(start.cast(), len) }).into()
    }
}

/// Whether a module has assembly outside its functions.
pub fn has_assembly(module: &Module<'_>) -> bool {
    // SAFETY: the module is live.
    !unsafe { text(|len| LLVMGetModuleInlineAsm(module.as_mut_ptr(), len)) }.trim().is_empty()
}

/// An instruction, constant, parameter or block.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Node<'m>(LLVMValueRef, PhantomData<&'m ()>);

/// One index of a `getelementptr`.
pub enum Index<'m> {
    Field { offset: u64 },
    Element { index: Node<'m>, size: u64 },
}

// SAFETY, for each block below: the value is live for `'m`, and is first found to be of the class that the call needs.
#[allow(clippy::undocumented_unsafe_blocks)]
impl<'m> Node<'m> {
    pub fn new(value: impl AsValueRef + 'm) -> Self {
        Self(value.as_value_ref(), PhantomData)
    }

    fn at(value: LLVMValueRef) -> Option<Self> {
        (!value.is_null()).then_some(Self(value, PhantomData))
    }

    pub fn kind(self) -> LLVMValueKind {
        unsafe { LLVMGetValueKind(self.0) }
    }

    pub fn name(self) -> String {
        unsafe { text(|len| LLVMGetValueName2(self.0, len)) }
    }

    /// An instruction's file, as BTF would name it, and its line.
    pub fn line(self) -> Option<(String, u32)> {
        let own = Self::at(unsafe { LLVMIsAInstruction(self.0) })?.0;
        let line = Some(unsafe { LLVMGetDebugLocLine(own) }).filter(|line| *line != 0)?;
        // Their lengths have 32 bits, which fill the low half of a zeroed word.
        let [folder, file] = [LLVMGetDebugLocDirectory, LLVMGetDebugLocFilename]
            .map(|get| unsafe { text(|len| get(own, len.cast())) });
        Some((
            if file.starts_with('/') || folder.is_empty() { file } else { format!("{folder}/{file}") },
            line,
        ))
    }

    /// Of an instruction or a constant expression.
    pub fn opcode(self) -> Option<LLVMOpcode> {
        match self.kind() {
            LLVMValueKind::LLVMInstructionValueKind => Some(unsafe { LLVMGetInstructionOpcode(self.0) }),
            LLVMValueKind::LLVMConstantExprValueKind => Some(unsafe { LLVMGetConstOpcode(self.0) }),
            _ => None,
        }
    }

    fn only(self, opcode: LLVMOpcode) -> Option<LLVMValueRef> {
        (self.opcode() == Some(opcode)).then_some(self.0)
    }

    /// A call's last is what it calls, and a terminator's include its blocks.
    pub fn operands(self) -> Vec<Self> {
        let count = self.opcode().map_or(0, |_| unsafe { LLVMGetNumOperands(self.0) });
        (0..count as u32).filter_map(|index| Self::at(unsafe { LLVMGetOperand(self.0, index) })).collect()
    }

    /// The width of an integer or pointer, or zero for no value.
    pub fn bits(self) -> Option<u32> {
        let ty = unsafe { LLVMTypeOf(self.0) };
        match unsafe { LLVMGetTypeKind(ty) } {
            LLVMTypeKind::LLVMVoidTypeKind => Some(0),
            LLVMTypeKind::LLVMPointerTypeKind => {
                (unsafe { LLVMGetPointerAddressSpace(ty) } == 0).then_some(64)
            }
            LLVMTypeKind::LLVMIntegerTypeKind => {
                Some(unsafe { LLVMGetIntTypeWidth(ty) }).filter(|bits| *bits <= 128)
            }
            _ => None,
        }
    }

    /// An integer constant of up to 64 bits, zero-extended.
    pub fn number(self) -> Option<u64> {
        let is_small = self.kind() == LLVMValueKind::LLVMConstantIntValueKind && self.bits()? <= 64;
        is_small.then(|| unsafe { LLVMConstIntGetZExtValue(self.0) })
    }

    /// The halves of a wider integer constant.
    pub fn wide_number(self) -> Option<[u64; 2]> {
        let value = self.to_string().strip_prefix('i')?.split_once(' ')?.1.parse::<i128>().ok()?;
        Some([value as u64, (value >> 64) as u64])
    }

    pub fn parameters(self) -> Vec<Self> {
        let first = Self::at(unsafe { LLVMIsAFunction(self.0) })
            .and_then(|function| Self::at(unsafe { LLVMGetFirstParam(function.0) }));
        std::iter::successors(first, |last| Self::at(unsafe { LLVMGetNextParam(last.0) })).collect()
    }

    /// A function's first block, unless it is only declared.
    pub fn entry(self) -> Option<Self> {
        let block = unsafe { LLVMGetFirstBasicBlock(Self::at(LLVMIsAFunction(self.0))?.0) };
        (!block.is_null()).then(|| Self(unsafe { LLVMBasicBlockAsValue(block) }, PhantomData))
    }

    pub fn is_block(self) -> bool {
        self.kind() == LLVMValueKind::LLVMBasicBlockValueKind
    }

    pub fn instructions(self) -> Vec<Self> {
        let first =
            self.is_block().then(|| unsafe { LLVMGetFirstInstruction(LLVMValueAsBasicBlock(self.0)) });
        std::iter::successors(first.and_then(Self::at), |last| {
            Self::at(unsafe { LLVMGetNextInstruction(last.0) })
        })
        .collect()
    }

    /// The block that each of a phi's operands comes from.
    pub fn incoming_blocks(self) -> Vec<Self> {
        let count = self.only(LLVMOpcode::LLVMPHI).map_or(0, |phi| unsafe { LLVMCountIncoming(phi) });
        (0..count)
            .filter_map(|index| {
                Self::at(unsafe { LLVMBasicBlockAsValue(LLVMGetIncomingBlock(self.0, index)) })
            })
            .collect()
    }

    pub fn predicate(self) -> Option<inkwell::IntPredicate> {
        self.only(LLVMOpcode::LLVMICmp).map(|compare| unsafe { LLVMGetICmpPredicate(compare) }.into())
    }

    pub fn atomic_op(self) -> Option<inkwell::AtomicRMWBinOp> {
        self.only(LLVMOpcode::LLVMAtomicRMW).map(|atomic| unsafe { LLVMGetAtomicRMWBinOp(atomic) }.into())
    }

    pub fn is_in_bounds(self) -> bool {
        self.only(LLVMOpcode::LLVMGetElementPtr)
            .is_some_and(|pointer| unsafe { LLVMIsInBounds(pointer) } != 0)
    }

    /// Which of a pair an `extractvalue` takes.
    pub fn extracted(self) -> Option<u32> {
        let extract = self.only(LLVMOpcode::LLVMExtractValue)?;
        (unsafe { LLVMGetNumIndices(extract) } == 1).then(|| unsafe { *LLVMGetIndices(extract) })
    }

    /// Whether a call's argument has an attribute.
    pub fn has_attribute(self, argument: usize, name: &str) -> bool {
        let kind = inkwell::attributes::Attribute::get_named_enum_kind_id(name);
        let get = |call| unsafe { LLVMGetCallSiteEnumAttribute(call, argument as u32 + 1, kind) };
        self.only(LLVMOpcode::LLVMCall).is_some_and(|call| !get(call).is_null())
    }

    /// The text of inline assembly.
    pub fn assembly(self) -> Option<String> {
        let assembly = Self::at(unsafe { LLVMIsAInlineAsm(self.0) })?;
        Some(unsafe { text(|len| LLVMGetInlineAsmAsmString(assembly.0, len)) })
    }

    fn size_of(module: &Module<'_>, ty: LLVMTypeRef) -> u64 {
        unsafe { LLVMABISizeOfType(LLVMGetModuleDataLayout(module.as_mut_ptr()), ty) }
    }

    /// The bytes that an `alloca` takes.
    pub fn allocated(self, module: &Module<'_>) -> Option<u64> {
        let ty = unsafe { LLVMGetAllocatedType(self.only(LLVMOpcode::LLVMAlloca)?) };
        Self::size_of(module, ty).checked_mul(self.operands().first()?.number()?)
    }

    pub fn indices(self, module: &Module<'_>) -> Option<Vec<Index<'m>>> {
        let mut ty = unsafe { LLVMGetGEPSourceElementType(self.only(LLVMOpcode::LLVMGetElementPtr)?) };
        let step = |(position, index): (usize, Self)| match unsafe { LLVMGetTypeKind(ty) } {
            _ if position == 0 => Some(Index::Element { index, size: Self::size_of(module, ty) }),
            LLVMTypeKind::LLVMArrayTypeKind => {
                ty = unsafe { LLVMGetElementType(ty) };
                Some(Index::Element { index, size: Self::size_of(module, ty) })
            }
            // The module's verifier has checked the field's number.
            LLVMTypeKind::LLVMStructTypeKind => {
                let field = index.number()? as u32;
                let offset =
                    unsafe { LLVMOffsetOfElement(LLVMGetModuleDataLayout(module.as_mut_ptr()), ty, field) };
                ty = unsafe { LLVMStructGetTypeAtIndex(ty, field) };
                Some(Index::Field { offset })
            }
            _ => None,
        };
        self.operands().into_iter().skip(1).enumerate().map(step).collect()
    }
}

impl std::fmt::Display for Node<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        // SAFETY: the value is live, and the text is this function's to free.
        let text = unsafe {
            let printed = LLVMPrintValueToString(self.0);
            let text = std::ffi::CStr::from_ptr(printed).to_string_lossy().into_owned();
            LLVMDisposeMessage(printed);
            text
        };
        f.pad(text.split(", !").next().unwrap_or_default().trim())
    }
}
