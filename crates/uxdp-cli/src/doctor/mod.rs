//! `uxdp doctor`.

#[cfg(any(feature = "af-xdp", feature = "dpdk"))]
mod interface;

use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;

use anyhow::Result;
use clap::Args;
use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};
use serde_json::{Value, json};
use uxdp_core::Plain;
use uxdp_core::kernel::probes::try_verifier;

use crate::orphans::Orphan;

/// What the buffers of an AF_XDP interface with up to four queues lock.
const LOCKED_MEMORY: u64 = 80 << 20;
/// What a DPDK port with one queue takes.
const HUGE_MEMORY: u64 = 66 << 20;

#[derive(Args)]
pub struct Doctor {
    /// Also tell how these interfaces would be served: hook, copy mode, offloads, queues and memory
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

/// Each feature is tried, for a distribution's kernel may have more or less than its number says.
fn kernel() -> Check {
    let check =
        Check::new("kernel", format!("Linux {}", rustix::system::uname().release().to_string_lossy()));
    let lacking = [
        (
            !Path::new("/sys/kernel/btf/vmlinux").exists(),
            "CO-RE and kfuncs need a kernel with CONFIG_DEBUG_INFO_BTF",
        ),
        #[cfg(feature = "af-xdp")]
        (!uxdp_exec::is_supported(), "`uxdp exec` needs seccomp's listeners, as in Linux 5.19 and later"),
        #[cfg(feature = "af-xdp")]
        (
            own_capabilities().contains(CapabilitySet::NET_RAW) && !uxdp_io::has_multi_buffer(),
            "jumbo frames take a slower way, because AF_XDP has them only since Linux 6.6",
        ),
    ];
    let lacking: Vec<_> = lacking.into_iter().filter(|(lacks, _)| *lacks).map(|(_, what)| what).collect();
    check.warn_if(!lacking.is_empty(), lacking.join("; "))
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
    .fail_if(
        refusal.is_some(),
        refusal.map(|error| format!("{error}; loading needs Linux 5.14 or later")).unwrap_or_default(),
    )
}

fn locked_memory_limit() -> Option<u64> {
    getrlimit(Resource::Memlock).current.filter(|_| !own_capabilities().contains(CapabilitySet::IPC_LOCK))
}

fn memlock() -> Check {
    let limit = locked_memory_limit();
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

fn runtime_folder() -> Check {
    match uxdp_control::Client::all() {
        Ok(instances) => Check::new("instances", format!("{} running", instances.len())),
        Err(error) => Check::new("instances", "cannot be reached").warn_if(true, error.to_string()),
    }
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
    if let Err(why) = crate::input::require_dpdk() {
        return Check::new("dpdk", "not available").warn_if(true, format!("only --dpdk needs it: {why}"));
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
    let bound_to = |driver: &'static str| {
        let addresses = names_in(format!("/sys/bus/pci/drivers/{driver}")).filter(|name| name.contains(':'));
        addresses
            .map(move |address| if driver == "vfio-pci" { address } else { format!("{address} ({driver})") })
    };
    let bound: Vec<_> = ["vfio-pci", "uio_pci_generic", "igb_uio"].into_iter().flat_map(bound_to).collect();
    // UIO does without an IOMMU, and so does VFIO's unsafe mode, which makes up its own groups.
    let has_iommu = names_in("/sys/kernel/iommu_groups").next().is_some();
    Check::new("vfio", if bound.is_empty() { "no device is bound".into() } else { bound.join(", ") }).warn_if(
        bound.is_empty(),
        format!(
            "for a NIC under DPDK: {}",
            if has_iommu {
                "modprobe vfio-pci; dpdk-devbind.py --bind vfio-pci ADDRESS"
            } else {
                "turn the IOMMU on (intel_iommu=on) and bind it to vfio-pci, or bind it to uio_pci_generic"
            }
        ),
    )
}

#[cfg(not(any(feature = "af-xdp", feature = "dpdk")))]
mod interface {
    pub fn checks(name: &str) -> Vec<super::Check> {
        vec![super::Check::new("interface", name).fail_if(true, "build with the `af-xdp` or `dpdk` feature")]
    }
}

fn orphan(Orphan { found, remedy, is_running, .. }: Orphan) -> Check {
    Check::new("orphan", found).complain(if is_running { "warning" } else { "failed" }, true, remedy)
}

pub fn doctor(args: &Doctor) -> Result<ExitCode> {
    let machine = [
        kernel(),
        privileges(),
        verifier(),
        memlock(),
        tap(),
        runtime_folder(),
        hugepages(),
        dpdk_drivers(),
        vfio(),
    ];
    let checks: Vec<_> = machine
        .into_iter()
        .chain(crate::orphans::all().into_iter().map(orphan))
        .chain(args.iface.iter().flat_map(|name| interface::checks(name)))
        .collect();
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
