//! Finds the system's DPDK, and compiles the shim against it as a shared library, which the crate embeds.

use std::path::PathBuf;

fn main() {
    let dpdk = pkg_config::Config::new().cargo_metadata(false).atleast_version("21.11").probe("libdpdk").unwrap_or_else(|error| {
        panic!("{error}\nInstall DPDK (Debian: apt install libdpdk-dev), or build without the `dpdk` feature.")
    });
    let shim = PathBuf::from(std::env::var_os("OUT_DIR").expect("cargo sets it")).join("shim.so");
    let mut compiler = cc::Build::new();
    compiler.includes(&dpdk.include_paths).opt_level(3).debug(false).pic(true).warnings(false);
    let mut command = compiler.get_compiler().to_command();
    command.args(["-shared", "-include", "rte_config.h", "-msse4.2", "src/shim.c", "-o"]).arg(shim);
    // Only the core libraries are needed, for DPDK loads its drivers itself.
    command.arg("-Wl,--as-needed").args(dpdk.link_paths.iter().map(|path| format!("-L{}", path.display())));
    command.args(dpdk.libs.iter().map(|library| format!("-l{library}")));
    assert!(command.status().is_ok_and(|status| status.success()), "cannot compile the shim: {command:?}");
    let release: Vec<_> = dpdk.version.split('.').take(2).collect();
    println!("cargo::rustc-env=UXDP_DPDK_RELEASE={}", release.join("."));
    println!("cargo::rerun-if-changed=src/shim.c");
}
