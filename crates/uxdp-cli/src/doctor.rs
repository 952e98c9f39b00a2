//! `uxdp doctor`.

use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;

use anyhow::Result;
use clap::Args;
use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};
use serde_json::{Value, json};
use uxdp::Plain;
use uxdp::hosting::{kernel_is_at_least, try_verifier};

/// What the buffers of an AF_XDP interface with up to four queues lock.
const LOCKED_MEMORY: u64 = 80 << 20;
/// What a DPDK port with one queue takes.
const HUGE_MEMORY: u64 = 66 << 20;

#[derive(Args)]
pub struct Doctor {
    /// Also check these interfaces
    #[arg(long, value_name = "IF", num_args = 1..)]
    iface: Vec<String>,
    /// Print the result as one JSON object
    #[arg(long)]
    json: bool,
}

struct Check {
    name: &'static str,
    /// `ok`, `warning` if some use of uxdp suffers, or `failed` if the main ones do.
    status: &'static str,
    found: String,
    remedy: Option<String>,
}

impl Check {
    fn new(name: &'static str, found: impl ToString) -> Self {
        Self { name, status: "ok", found: found.to_string(), remedy: None }
    }

    /// The first complaint stands.
    fn complain(self, status: &'static str, applies: bool, remedy: impl Into<String>) -> Self {
        if applies && self.remedy.is_none() {
            Self { status, remedy: Some(remedy.into()), ..self }
        } else {
            self
        }
    }

    fn fail_if(self, applies: bool, remedy: impl Into<String>) -> Self {
        self.complain("failed", applies, remedy)
    }

    fn warn_if(self, applies: bool, remedy: impl Into<String>) -> Self {
        self.complain("warning", applies, remedy)
    }
}

fn own_capabilities() -> CapabilitySet {
    capabilities(None).map_or(CapabilitySet::empty(), |sets| sets.effective)
}

fn names_in(folder: impl AsRef<Path>) -> impl Iterator<Item = String> {
    std::fs::read_dir(folder)
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.file_name().display().to_string())
}

fn kernel() -> Check {
    Check::new("kernel", format!("Linux {}", rustix::system::uname().release().to_string_lossy()))
        .fail_if(
            !kernel_is_at_least(5, 13),
            "install Linux 5.13 or later; until then only `--engine checked` and compiled files run",
        )
        .warn_if(
            !kernel_is_at_least(6, 6),
            "install Linux 6.6 or later for jumbo frames on AF_XDP; `uxdp exec` needs 5.19",
        )
        .warn_if(
            !Path::new("/sys/kernel/btf/vmlinux").exists(),
            "CO-RE and kfuncs need a kernel with CONFIG_DEBUG_INFO_BTF",
        )
}

fn privileges() -> Check {
    let needed =
        CapabilitySet::BPF | CapabilitySet::PERFMON | CapabilitySet::NET_ADMIN | CapabilitySet::NET_RAW;
    let missing: Vec<_> =
        (needed - own_capabilities()).iter_names().map(|(name, _)| format!("CAP_{name}")).collect();
    let found =
        if missing.is_empty() { "all that uxdp needs".into() } else { format!("no {}", missing.join(", ")) };
    Check::new("privileges", found)
        .fail_if(!missing.is_empty(), "run as root, or give the process those capabilities")
}

fn verifier() -> Check {
    let refusal = try_verifier().err();
    Check::new(
        "verifier",
        if refusal.is_some() { "refuses a trivial program" } else { "accepts XDP programs" },
    )
    .fail_if(refusal.is_some(), refusal.map(|error| error.to_string()).unwrap_or_default())
}

fn memlock() -> Check {
    let limit = getrlimit(Resource::Memlock)
        .current
        .filter(|_| !own_capabilities().contains(CapabilitySet::IPC_LOCK));
    Check::new("memlock", limit.map_or("no limit".into(), |limit| format!("{} kB", limit >> 10))).warn_if(
        limit.is_some_and(|limit| limit < LOCKED_MEMORY),
        "AF_XDP locks 80 MB an interface; run `ulimit -l unlimited`, or give the process CAP_IPC_LOCK",
    )
}

fn tap() -> Check {
    let error = std::fs::File::options().read(true).write(true).open("/dev/net/tun").err();
    Check::new(
        "tap",
        error.as_ref().map_or("/dev/net/tun opens".into(), |error| format!("/dev/net/tun: {error}")),
    )
    .warn_if(error.is_some(), "passed frames need it; run `modprobe tun`, and give a container the device")
}

fn hugepages() -> Check {
    const POOLS: &str = "/sys/kernel/mm/hugepages";
    let free_in = |pool: String| {
        let kilobytes: u64 = pool.strip_prefix("hugepages-")?.strip_suffix("kB")?.parse().ok()?;
        let pages: u64 =
            std::fs::read_to_string(format!("{POOLS}/{pool}/free_hugepages")).ok()?.trim().parse().ok()?;
        Some((pages * kilobytes) << 10)
    };
    let free: u64 = names_in(POOLS).filter_map(free_in).sum();
    Check::new("hugepages", format!("{} MB free", free >> 20)).warn_if(
        free < HUGE_MEMORY,
        format!("a NIC under DPDK needs them: echo 1024 > {POOLS}/hugepages-2048kB/nr_hugepages"),
    )
}

fn dpdk_drivers() -> Check {
    if !cfg!(feature = "dpdk") {
        return Check::new("dpdk", "not built in")
            .warn_if(true, "for --dpdk, install libdpdk-dev and build with the `dpdk` feature");
    }
    let libraries =
        ["/usr/lib/x86_64-linux-gnu", "/usr/local/lib/x86_64-linux-gnu", "/usr/lib64", "/usr/local/lib64"];
    let folders = libraries
        .iter()
        .flat_map(|root| names_in(format!("{root}/dpdk")).map(move |name| format!("{root}/dpdk/{name}")));
    let drivers: std::collections::BTreeSet<_> = folders
        .flat_map(names_in)
        .filter_map(|file| Some(file.strip_prefix("librte_")?.split('.').next()?.to_owned()))
        .collect();
    let needed = ["mempool_ring", "net_af_xdp", "net_af_packet", "net_null"];
    let missing: Vec<_> = needed.into_iter().filter(|name| !drivers.contains(*name)).collect();
    Check::new(
        "dpdk",
        format!("{} network drivers", drivers.iter().filter(|name| name.starts_with("net_")).count()),
    )
    .warn_if(
        !missing.is_empty(),
        format!(
            "install the drivers {} (Debian: librte-meta-all, or one librte-* package each)",
            missing.join(", ")
        ),
    )
}

fn vfio() -> Check {
    let bound: Vec<_> = names_in("/sys/bus/pci/drivers/vfio-pci").filter(|name| name.contains(':')).collect();
    Check::new("vfio", if bound.is_empty() { "no device is bound".into() } else { bound.join(", ") })
        .warn_if(
            bound.is_empty(),
            "for a NIC under DPDK: modprobe vfio-pci; dpdk-devbind.py --bind vfio-pci ADDRESS",
        )
        .warn_if(
            names_in("/sys/kernel/iommu_groups").next().is_none(),
            "turn the IOMMU on, in the firmware and with intel_iommu=on",
        )
}

#[cfg(any(feature = "af-xdp", feature = "dpdk"))]
fn interface(name: &str) -> Check {
    const UP: u32 = 1;
    let link = match uxdp::hosting::Interface::find(name) {
        Ok(link) => link,
        Err(error) => return Check::new("interface", name).fail_if(true, error.to_string()),
    };
    let (queues, cpus) = (link.queues as usize, std::thread::available_parallelism().map_or(1, Into::into));
    Check::new(
        "interface",
        format!("{name}: {queues} queue{}, MTU {}", if queues == 1 { "" } else { "s" }, link.mtu),
    )
    .fail_if(link.flags & UP == 0, format!("it is down: ip link set dev {name} up"))
    .warn_if(
        link.program.is_some(),
        format!("it has an XDP program; stop its owner, or run `ip link set dev {name} xdp off`"),
    )
    .warn_if(
        queues > cpus,
        format!("workers would share its queues; for one each: ethtool -L {name} combined {cpus}"),
    )
    .warn_if(
        link.is_jumbo(),
        "frames over 3,520 bytes need a program in an `xdp.frags` section, or a lower MTU",
    )
}

#[cfg(not(any(feature = "af-xdp", feature = "dpdk")))]
fn interface(name: &str) -> Check {
    Check::new("interface", name).fail_if(true, "build with the `af-xdp` or `dpdk` feature")
}

pub fn doctor(args: &Doctor) -> Result<ExitCode> {
    let machine = [kernel(), privileges(), verifier(), memlock(), tap(), hugepages(), dpdk_drivers(), vfio()];
    let checks: Vec<_> = machine.into_iter().chain(args.iface.iter().map(|name| interface(name))).collect();
    let (is_fit, out) = (checks.iter().all(|check| check.status != "failed"), &mut io::stdout().lock());
    if args.json {
        let describe = |Check { name, status, found, remedy }| json!({ "name": name, "status": status, "found": found, "remedy": remedy });
        writeln!(
            out,
            "{}",
            json!({ "ok": is_fit, "checks": checks.into_iter().map(describe).collect::<Value>() })
        )?;
    } else {
        for Check { name, status, found, remedy } in checks {
            writeln!(out, "{status:9}{name:12}{}", Plain(found))?;
            remedy.into_iter().try_for_each(|remedy| writeln!(out, "{:21}{}", "", Plain(remedy)))?;
        }
    }
    Ok(if is_fit { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
