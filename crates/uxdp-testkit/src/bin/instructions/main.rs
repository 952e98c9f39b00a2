//! Counts the instructions that a packet takes in an emulated guest, its driver included, and prints the manual's table.
//!
//! usage: instructions TARGET_DIR [--profile] [WORKLOAD/MODE]...
//!
//! A case runs if its name has one of the texts given. `--profile` also lists the busiest functions in each.

mod meter;
mod traffic;

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use meter::{Block, Meter};
use uxdp_testkit::guest::Guest;
use uxdp_testkit::{clang, packets, shell, workloads};

const WORKLOADS: [&str; 6] = ["drop", "tx", "redirect", "balancer", "echo", "quic"];
/// DPDK comes last, because it takes the NICs from the kernel.
const MODES: [&str; 4] = ["kernel", "copy", "zero-copy", "dpdk"];
const PROFILED_FUNCTIONS: usize = 30;
/// Where the kernel puts a program when addresses are not randomised.
const PROGRAM_BASE: u64 = 0x5555_5555_4000;

/// Writes each program's object, state and compiled file.
fn prepare(folder: &Path, binaries: &Path) -> std::io::Result<()> {
    let only = |verdict| {
        clang::compile(
            &format!(
                "#include \"common.h\"\nSEC(\"xdp\") int only(struct xdp_md *ctx) {{ return {verdict}; }}"
            ),
            &[],
        )
    };
    let programs = [
        ("drop", only("XDP_DROP")),
        ("tx", clang::example("macswap")),
        // The second NIC's index follows the first's, and so does its TAP device's under DPDK.
        ("redirect", only("bpf_redirect(ctx->ingress_ifindex + 1, 0)")),
        ("balancer", clang::example("balancer")),
    ];
    std::fs::write(folder.join("gateway.o"), clang::example("gateway"))?;
    for (name, object) in programs {
        let workloads::Workload { state, frames } = traffic::workload(name);
        for (ending, bytes) in [("o", object), ("json", state.into()), ("pcap", packets::pcap(&frames))] {
            std::fs::write(folder.join(name).with_extension(ending), bytes)?;
        }
        shell(&format!(
            "cd '{}'; '{}/uxdp' compile {name}.o --maps {name}.json --train {name}.pcap --cpu x86-64-v3 -o {name}.uxdp",
            folder.display(),
            binaries.display()
        ));
    }
    Ok(())
}

/// What one case has run, for this many packets.
struct Outcome {
    blocks: Vec<Block>,
    packets: usize,
}

impl Outcome {
    fn mean(&self, count: impl Fn(&Block) -> u64) -> f64 {
        self.blocks.iter().map(count).sum::<u64>() as f64 / self.packets as f64
    }

    fn row(&self, name: &str) -> String {
        format!(
            "| {} | {:.0} | {:.0} | {:.3} | {:.3} |",
            name.replace('/', " | "),
            self.mean(|block| block.instructions),
            self.mean(|block| if block.is_in_kernel() { 0 } else { block.instructions }),
            self.mean(|block| block.system_calls),
            self.mean(|block| block.interrupts),
        )
    }

    fn print_profile(&self, symbols: &BTreeMap<u64, &str>) {
        let mut functions = HashMap::<&str, u64>::new();
        for block in &self.blocks {
            let symbol = symbols.range(..=block.address).next_back();
            *functions.entry(symbol.map_or("unknown", |(_, name)| name)).or_default() += block.instructions;
        }
        let mut functions = Vec::from_iter(functions);
        functions.sort_by_key(|(_, instructions)| std::cmp::Reverse(*instructions));
        for (name, instructions) in functions.into_iter().take(PROFILED_FUNCTIONS) {
            println!("{:8.1}  {name}", instructions as f64 / self.packets as f64);
        }
    }
}

/// The addresses and names in a table such as `nm` prints.
fn symbols(table: &str, base: u64) -> impl Iterator<Item = (u64, &str)> {
    table.lines().filter_map(move |line| {
        let mut words = line.splitn(3, ' ');
        Some((base + u64::from_str_radix(words.next()?, 16).ok()?, words.nth(1)?))
    })
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut args: Vec<_> = std::env::args().skip(1).collect();
    let profiles = args.extract_if(.., |arg| arg == "--profile").count() > 0;
    let (target, wanted) =
        args.split_first().ok_or("usage: instructions TARGET_DIR [--profile] [WORKLOAD/MODE]...")?;
    let (target, folder) = (Path::new(target).canonicalize()?, tempfile::tempdir()?);
    let (parts, binaries, meter) =
        (target.join("guests"), target.join("release"), Meter::new(folder.path())?);
    let guest = Guest {
        parts: &parts,
        kernel: "newest",
        nic: "virtio-net-pci,iommu_platform=on,disable-legacy=on",
        tap_queues: Some(1),
        is_for_dpdk: true,
        meter: Some(&meter.plugin),
    };
    if !guest.is_available() {
        return Err("the guest is not unpacked; run `make instructions`".into());
    }
    prepare(folder.path(), &binaries)?;
    let mut cases = MODES.map(|mode| WORKLOADS.map(|workload| format!("{workload}/{mode}"))).concat();
    cases.retain(|name| wanted.is_empty() || wanted.iter().any(|part| name.contains(part)));
    let script =
        format!("bin='{}' cases='{}'\n{}", binaries.display(), cases.join(" "), include_str!("guest.sh"));

    let mut outcomes = Vec::new();
    let console = guest.converse(folder.path(), &script, |line| {
        let Some(name) = line.strip_prefix("measure ") else { return false };
        let outcome = traffic::measure(&meter, name.split('/').next().unwrap_or(name));
        eprintln!(
            "{}",
            outcome.as_ref().map_or_else(|why| format!("{name}: {why}"), |outcome| outcome.row(name))
        );
        outcomes.extend(outcome.map(|outcome| (name.to_owned(), outcome)));
        true
    });
    if console.is_err() || outcomes.len() < cases.len() {
        eprintln!("{}", console.unwrap_or_else(|text| text));
        return Err("a case failed".into());
    }

    outcomes.sort_by_key(|(name, _)| WORKLOADS.iter().position(|workload| name.starts_with(workload)));
    println!(
        "| Workload | Mode | Instructions | In userspace | System calls | Interrupts |\n|---|---|--:|--:|--:|--:|"
    );
    outcomes.iter().for_each(|(name, outcome)| println!("{}", outcome.row(name)));
    let kernel = std::fs::read_to_string(folder.path().join("symbols"))?;
    for (name, outcome) in outcomes.iter().filter(|_| profiles) {
        let binary = match name.split('/').next() {
            Some("echo") => "examples/udp_echo",
            Some("quic") => "examples/quic_gateway",
            _ => "uxdp",
        };
        let own = shell(&format!("nm -C --defined-only '{}'", binaries.join(binary).display()));
        let mut all = BTreeMap::from_iter(symbols(&kernel, 0).chain(symbols(&own, PROGRAM_BASE)));
        all.insert(PROGRAM_BASE + (1 << 32), "shared libraries and compiled programs");
        println!("\n{name}");
        outcome.print_profile(&all);
    }
    Ok(())
}
