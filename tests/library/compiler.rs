//! The compiler's output for small programs, as text. Nothing is verified or run, so it needs no privileges.
//!
//! Each file in `tests/compiler` has a program `test`, and comments in the syntax of the `filecheck`
//! crate that its optimised LLVM IR must match.

use uxdp_core::{ObjectFile, Verified};
use uxdp_jit::Compiler;
use uxdp_vm::{CodeSource, Emit, Form};

#[test]
fn each_case_compiles_as_its_comments_say() {
    let folder = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/compiler")).unwrap();
    let paths: Vec<_> = folder.map(|entry| entry.unwrap().path()).collect();
    assert!(!paths.is_empty());
    for path in paths {
        let source = std::fs::read_to_string(&path).unwrap();
        let object = ObjectFile::parse(&crate::compile(&source, &[])).unwrap();
        // SAFETY: the code is only read.
        let compiler = Compiler::new(unsafe { Verified::assume(object.relocate("test").unwrap().unwrap()) });
        let ir =
            String::from_utf8(compiler.make(Form::Text(Emit::LlvmIr), Some("x86-64-v3")).unwrap()).unwrap();
        let checker = filecheck::CheckerBuilder::new().text(&source).unwrap().finish();
        let (matches, explanation) = checker.explain(&ir, filecheck::NO_VARIABLES).unwrap();
        assert!(matches && !checker.is_empty(), "{}:\n{explanation}", path.display());
    }
}
