//! Debug information, so that profilers can name what native code does.
//!
//! A location has the file and line of the BTF record, and a [`column`] that stands for the BPF
//! instruction. Without BTF the line is the instruction's number, from 1. Each expanded subprogram
//! and each helper counts as an inlined function, and a helper's name ends with its map in brackets.

use std::cell::RefCell;
use std::collections::HashMap;

use inkwell::debug_info::{
    AsDIScope, DIFile, DIFlags, DIFlagsConstants, DILocation, DIScope, DISubprogram, DWARFEmissionKind,
    DWARFSourceLanguage, DebugInfoBuilder, debug_metadata_version,
};
use inkwell::module::FlagBehavior;
use inkwell::values::FunctionValue;
use uxdp_core::{Plain, Relocated};
use uxdp_vm::native::column;

use crate::ir::Ir;

/// A place in the source. Line 0 is none in particular.
#[derive(Clone, Copy, Default)]
pub struct Place<'a> {
    pub file: &'a str,
    pub line: u32,
    pub column: u32,
}

impl<'a> Place<'a> {
    pub fn of(program: &'a Relocated, pc: usize) -> Self {
        let (file, line) = match program.source(pc) {
            Some(source) => (source.file, source.line),
            None if program.lines.is_empty() => (program.name.as_str(), pc as u32 + 1),
            None => ("", 0),
        };
        Self { file, line, column: column(pc) }
    }
}

/// A function, and the call at which it is inlined.
#[derive(Clone, Copy)]
pub struct Scope<'c> {
    function: usize,
    call: Option<DILocation<'c>>,
}

#[derive(Default)]
struct Known<'c> {
    /// Each function, with its scope in each file that it has lines of.
    functions: Vec<(DISubprogram<'c>, HashMap<String, DIScope<'c>>)>,
    inlined: HashMap<String, usize>,
}

/// Dropping it completes the module's debug information.
pub struct Debug<'a, 'c> {
    ir: &'a Ir<'c>,
    builder: DebugInfoBuilder<'c>,
    main_file: DIFile<'c>,
    known: RefCell<Known<'c>>,
}

impl<'a, 'c> Debug<'a, 'c> {
    pub fn new(ir: &'a Ir<'c>, program: &Relocated) -> Self {
        let version = ir.int_type(32).const_int(debug_metadata_version().into(), false);
        ir.module.add_basic_value_flag("Debug Info Version", FlagBehavior::Warning, version);
        // LLVM refuses an empty name.
        let file =
            Plain(Some(Place::of(program, 0).file).filter(|file| !file.is_empty()).unwrap_or("program"))
                .to_string();
        let (language, kind) = (DWARFSourceLanguage::C, DWARFEmissionKind::LineTablesOnly);
        let (builder, unit) = ir.module.create_debug_info_builder(
            true, language, &file, "", "uxdp", true, "", 0, "", kind, 0, false, true, "", "",
        );
        Self { ir, builder, main_file: unit.get_file(), known: RefCell::default() }
    }

    fn add_function(&self, name: &str) -> usize {
        let (file, flags, name) = (self.main_file, DIFlags::ZERO, Plain(name).to_string());
        let ty = self.builder.create_subroutine_type(file, None, &[], flags);
        let function = self.builder.create_function(
            file.as_debug_info_scope(),
            &name,
            None,
            file,
            0,
            ty,
            true,
            true,
            0,
            flags,
            true,
        );
        let functions = &mut self.known.borrow_mut().functions;
        functions.push((function, HashMap::new()));
        functions.len() - 1
    }

    /// Names a native function, to which the instructions from here on belong.
    pub fn begin(&self, function: FunctionValue<'c>, name: &str) -> Scope<'c> {
        let scope = Scope { function: self.add_function(name), call: None };
        function.set_subprogram(self.known.borrow().functions[scope.function].0);
        self.set(scope, Place::default());
        scope
    }

    /// The function `name`, inlined at a place of `caller`.
    pub fn inline(&self, name: &str, caller: Scope<'c>, place: Place<'_>) -> Scope<'c> {
        let known = self.known.borrow().inlined.get(name).copied();
        let function = known.unwrap_or_else(|| self.add_function(name));
        self.known.borrow_mut().inlined.insert(name.into(), function);
        Scope { function, call: Some(self.location(caller, place)) }
    }

    fn location(&self, scope: Scope<'c>, place: Place<'_>) -> DILocation<'c> {
        let (function, parts) = &mut self.known.borrow_mut().functions[scope.function];
        let whole = function.as_debug_info_scope();
        let part = match parts.get(place.file) {
            Some(part) => *part,
            None if place.line == 0 => whole,
            None => {
                let file = self.builder.create_file(&Plain(place.file).to_string(), "");
                let part = self.builder.create_lexical_block(whole, file, 0, 0).as_debug_info_scope();
                *parts.entry(place.file.into()).or_insert(part)
            }
        };
        self.builder.create_debug_location(self.ir.context, place.line, place.column, part, scope.call)
    }

    /// Says where the instructions from here on come from.
    pub fn set(&self, scope: Scope<'c>, place: Place<'_>) {
        self.ir.builder.set_current_debug_location(self.location(scope, place));
    }
}
