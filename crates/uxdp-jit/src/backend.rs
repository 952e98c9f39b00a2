//! Optimisation and code generation.

use inkwell::OptimizationLevel;
use inkwell::llvm_sys::support::LLVMParseCommandLineOptions;
use inkwell::passes::PassBuilderOptions;
use inkwell::targets::{
    CodeModel, FileType, InitializationConfig, RelocMode, Target, TargetMachine, TargetTriple,
};
use uxdp_vm::{Emit, Form};

use crate::CompileError;
use crate::analysis::Effort;
use crate::forwarding::{relax_copies, split_stalling_loads};
use crate::ir::Ir;

/// The lifter keeps each register both as a number and as a pointer. The unused forms must go
/// before the usual pipeline, or they would make the stack look as if it escaped.
const THOROUGH: &str = "function(mem2reg,adce),default<O2>";
/// Only what puts the stack in registers and folds constants, each pass in time linear in the code.
const QUICK: &str = "function(mem2reg,adce,sroa,early-cse,simplifycfg),always-inline,globaldce,\
    function(jump-threading,early-cse<memssa>,sccp,instcombine<no-verify-fixpoint>,simplifycfg,sroa,dse,adce)";

fn failed(error: impl ToString) -> CompileError {
    CompileError(error.to_string())
}

pub fn target_machine(cpu: Option<&str>) -> Result<TargetMachine, CompileError> {
    static INITIALISE: std::sync::Once = std::sync::Once::new();
    INITIALISE.call_once(|| {
        Target::initialize_x86(&InitializationConfig::default());
        // With AVX-512 that pass takes time quadratic in a function's length, and finds nothing in such code.
        let mut options = vec![c"uxdp".as_ptr(), c"-disable-x86-domain-reassignment".as_ptr()];
        // These processors' microcode keeps a jump that crosses a 32-byte boundary out of the cache of decoded instructions.
        let host = TargetMachine::get_host_cpu_name().to_string();
        if ["skylake", "skylake-avx512", "cascadelake", "cooperlake"].contains(&&*host) {
            options.push(c"-x86-branches-within-32B-boundaries".as_ptr());
        }
        // SAFETY: these are that many C strings, and no other thread of uxdp's is in LLVM yet.
        unsafe { LLVMParseCommandLineOptions(options.len() as i32, options.as_ptr(), c"".as_ptr()) };
    });
    let triple = TargetTriple::create("x86_64-unknown-linux-gnu");
    let host = || {
        (TargetMachine::get_host_cpu_name().to_string(), TargetMachine::get_host_cpu_features().to_string())
    };
    let (cpu, features) = cpu.map_or_else(host, |cpu| (cpu.into(), String::new()));
    let target = Target::from_triple(&triple).map_err(failed)?;
    let machine = target.create_target_machine(
        &triple,
        &cpu,
        &features,
        OptimizationLevel::Default,
        RelocMode::PIC,
        CodeModel::Small,
    );
    machine.ok_or_else(|| failed(format!("LLVM cannot compile for {cpu}")))
}

pub fn emit(
    ir: &Ir<'_>,
    machine: &TargetMachine,
    form: Form,
    effort: Effort,
) -> Result<Vec<u8>, CompileError> {
    let module = &ir.module;
    module.verify().map_err(|error| failed(format!("uxdp made invalid IR, which is a bug: {error}")))?;
    let options = PassBuilderOptions::create();
    options.set_loop_vectorization(true);
    // Its wide loads of header fields that were just stored stall on store forwarding.
    options.set_loop_slp_vectorization(false);
    let pipeline = if effort == Effort::Quick { QUICK } else { THOROUGH };
    module.run_passes(pipeline, machine, options).map_err(failed)?;
    if effort == Effort::Thorough && split_stalling_loads(ir) {
        module
            .run_passes(
                "function(early-cse<memssa>,instcombine<no-verify-fixpoint>)",
                machine,
                PassBuilderOptions::create(),
            )
            .map_err(failed)?;
    }
    relax_copies(ir);
    let file_type = match form {
        Form::Text(Emit::LlvmIr) => return Ok(module.to_string().into_bytes()),
        Form::Text(_) => FileType::Assembly,
        Form::Burst | Form::Quick | Form::Callee => FileType::Object,
    };
    let buffer = machine.write_to_memory_buffer(module, file_type).map_err(failed)?;
    let bytes = buffer.as_slice();
    Ok(if file_type == FileType::Assembly { bytes.strip_suffix(&[0]).unwrap_or(bytes) } else { bytes }
        .to_vec())
}
