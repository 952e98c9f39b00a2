//! From IR to bytecode again, by code generation alone. Optimising again would not give the same instructions.

use inkwell::OptimizationLevel;
use inkwell::attributes::AttributeLoc;
use inkwell::context::Context;
use inkwell::module::Module;
use inkwell::targets::{CodeModel, FileType, InitializationConfig, RelocMode, Target};

use super::llvm;

unsafe extern "C" {
    fn LLVMInitializeBPFAsmParser();
}

use crate::LLVM_RELEASE;

/// The `-mcpu` and the features that a module was built for.
pub(super) fn processor(module: &Module<'_>) -> [String; 2] {
    ["target-cpu", "target-features"].map(|key| {
        let attribute = module
            .get_functions()
            .find_map(|function| function.get_string_attribute(AttributeLoc::Function, key));
        attribute.map(|attribute| attribute.get_string_value().to_string_lossy().into()).unwrap_or_default()
    })
}

/// The BPF object that bitcode compiles to. The error is the reason, for people.
pub fn regenerate(bitcode: &[u8]) -> Result<Vec<u8>, String> {
    crate::isolation::isolated(|| {
        let context = Context::create();
        let module = llvm::parse(bitcode, &context)?;
        module
            .verify()
            .map_err(|error| format!("{:.300}", error.to_string().lines().next().unwrap_or_default()))?;
        let (triple, [cpu, features]) = (module.get_triple(), processor(&module));
        if !matches!(triple.as_str().to_bytes().split(|byte| *byte == b'-').next(), Some(b"bpf" | b"bpfel")) {
            return Err("it is not for BPF".into());
        }
        Target::initialize_bpf(&InitializationConfig::default());
        // SAFETY: it only registers the assembler, which inkwell leaves out.
        unsafe { LLVMInitializeBPFAsmParser() };
        let target = Target::from_triple(&triple).map_err(|error| error.to_string())?;
        let machine = target
            .create_target_machine(
                &triple,
                &cpu,
                &features,
                OptimizationLevel::Default,
                RelocMode::Default,
                CodeModel::Default,
            )
            .ok_or("this LLVM cannot compile for BPF")?;
        let object =
            machine.write_to_memory_buffer(&module, FileType::Object).map_err(|error| error.to_string())?;
        Ok(object.as_slice().to_vec())
    })
    .map_err(|why| {
        format!("LLVM {LLVM_RELEASE} cannot compile its IR, which is damaged or from a newer LLVM: {why}")
    })
}
