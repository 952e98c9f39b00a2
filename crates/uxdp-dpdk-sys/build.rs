//! Finds the system's DPDK and compiles the shim against it.

fn main() {
    let dpdk = pkg_config::Config::new().cargo_metadata(false).atleast_version("21.11").probe("libdpdk").unwrap_or_else(|error| {
        panic!("{error}\nInstall DPDK (Debian: apt install libdpdk-dev), or build without the `dpdk` feature.")
    });
    let mut shim = cc::Build::new();
    shim.file("src/shim.c")
        .includes(&dpdk.include_paths)
        .flag("-include")
        .flag("rte_config.h")
        .flag("-msse4.2");
    shim.opt_level(3).warnings(false).compile("uxdp_dpdk_shim");
    for path in &dpdk.link_paths {
        println!("cargo::rustc-link-search=native={}", path.display());
    }
    // DPDK loads its drivers itself, as plugins.
    for library in ["rte_ethdev", "rte_mbuf", "rte_mempool", "rte_eal"] {
        println!("cargo::rustc-link-lib={library}");
    }
    println!("cargo::rerun-if-changed=src/shim.c");
}
