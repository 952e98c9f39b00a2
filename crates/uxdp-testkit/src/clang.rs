//! Compiles BPF programs.

use std::io::Write;
use std::process::{Command, Stdio};

const EXAMPLES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../examples/xdp");

/// The object for C source, which may include the examples' `common.h`. Later flags win.
pub fn compile(source: &str, flags: &[&str]) -> Vec<u8> {
    run(source.as_bytes(), "c", flags)
}

/// Like [`compile`], with the IR in the object, by the two commands that `docs/compiling.md` gives.
pub fn compile_with_ir(source: &str, flags: &[&str]) -> Vec<u8> {
    let embed = [
        "-Wno-unused-command-line-argument",
        "-Xclang",
        "-disable-llvm-passes",
        "-Xclang",
        "-fembed-bitcode=bitcode",
    ];
    run(&compile(source, &[flags, &["-emit-llvm"]].concat()), "ir", &[flags, &embed].concat())
}

fn run(input: &[u8], language: &str, flags: &[&str]) -> Vec<u8> {
    let mut clang = Command::new(std::env::var("CLANG").unwrap_or("clang-19".into()))
        .args(["-O2", "-g", "-target", "bpf", "-mcpu=v3", "-Wall", "-Werror", "-Wno-unused", "-I", EXAMPLES])
        .arg(format!("-I/usr/include/{}-linux-gnu", std::env::consts::ARCH))
        .args(flags)
        .args(["-x", language, "-c", "-", "-o", "-"])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .expect("clang-19, which `make setup` installs");
    clang.stdin.take().expect("a pipe").write_all(input).expect("clang reads its input");
    let output = clang.wait_with_output().expect("clang ends");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    output.stdout
}

/// The object for one of `examples/xdp`.
pub fn example(name: &str) -> Vec<u8> {
    compile(&format!("#include \"{name}.c\""), &[])
}
