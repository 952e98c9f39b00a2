//! Finds LLVM and links its shared library. uxdp uses only calls that releases 18 and 19 both have.

use std::process::Command;

/// The releases that work, the preferred one first.
const RELEASES: [&str; 2] = ["19", "18"];

fn ask(llvm_config: &str, arguments: &[&str]) -> Option<String> {
    let output = Command::new(llvm_config).args(arguments).output().ok()?;
    output.status.success().then(|| String::from_utf8_lossy(&output.stdout).trim().to_owned())
}

/// The release of an `llvm-config`, its folder of libraries, and its flags for the linker.
fn probe(llvm_config: &str) -> Option<(&'static str, String, String)> {
    let version = ask(llvm_config, &["--version"])?;
    let release = RELEASES.into_iter().find(|release| version.split('.').next() == Some(release))?;
    Some((release, ask(llvm_config, &["--libdir"])?, ask(llvm_config, &["--link-shared", "--libs"])?))
}

fn main() {
    let variable = |name| {
        println!("cargo::rerun-if-env-changed={name}");
        std::env::var(name).ok()
    };
    let in_prefix = variable("LLVM_SYS_191_PREFIX").map(|prefix| format!("{prefix}/bin/llvm-config"));
    let candidates = match variable("LLVM_CONFIG").or(in_prefix) {
        Some(named) => vec![named],
        None => RELEASES
            .iter()
            .map(|release| format!("llvm-config-{release}"))
            .chain(["llvm-config".into()])
            .collect(),
    };
    let Some((release, folder, libraries)) = candidates.iter().find_map(|candidate| probe(candidate)) else {
        return println!(
            "cargo::error=the `jit` feature needs LLVM 18 or 19 as a shared library, and found none through {}. \
            Install it (Debian: apt install llvm-19-dev), or name its llvm-config in LLVM_CONFIG.",
            candidates.join(", ")
        );
    };
    println!("cargo::rustc-env=UXDP_LLVM_RELEASE={release}");
    println!("cargo::rustc-link-search=native={folder}");
    for library in libraries.split_whitespace().filter_map(|flag| flag.strip_prefix("-l")) {
        println!("cargo::rustc-link-lib=dylib={library}");
    }
}
