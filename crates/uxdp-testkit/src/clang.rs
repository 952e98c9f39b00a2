//! Compiles BPF programs.

use std::io::Write;
use std::process::{Command, Stdio};

const EXAMPLES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../examples/xdp");

/// The object for C source, which may include the examples' `common.h`. Later flags win.
pub fn compile(source: &str, flags: &[&str]) -> Vec<u8> {
    let mut clang = Command::new(std::env::var("CLANG").unwrap_or("clang-19".into()))
        .args(["-O2", "-g", "-target", "bpf", "-mcpu=v3", "-Wall", "-Werror", "-Wno-unused", "-I", EXAMPLES])
        .arg(format!("-I/usr/include/{}-linux-gnu", std::env::consts::ARCH))
        .args(flags)
        .args(["-x", "c", "-c", "-", "-o", "-"])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .expect("clang-19, which `make setup` installs");
    clang.stdin.take().expect("a pipe").write_all(source.as_bytes()).expect("clang reads its input");
    let output = clang.wait_with_output().expect("clang ends");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    output.stdout
}

/// The object for one of `examples/xdp`.
pub fn example(name: &str) -> Vec<u8> {
    compile(&format!("#include \"{name}.c\""), &[])
}
