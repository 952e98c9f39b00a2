//! The suite in emulated guests, on real drivers and Debian's kernels.
//!
//! The one test here boots each guest, and runs itself there. `UXDP_GUESTS` is `all` for the whole
//! matrix, or a part of the cells' names such as `6.1/igb`. Without it a short selection runs.

use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::Instant;

use uxdp_testkit::guest::{FAR_MACS, Guest, NEAR_MACS, mac_text};
use uxdp_testkit::wire::Namespace;
use uxdp_testkit::{clang, needs_root, packets, shell, skip};

use super::devices::Device;
use super::frames::{Case, ORDINARY};
use super::rig::{Rig, succeeds, wait_for};
use super::subject::{Backend, Subject};
use super::{Flap, LINEAR, Suite, programs};
use crate::Workspace;

const KERNELS: [&str; 3] = ["6.1", "6.12", "newest"];
const SHORT: [&str; 3] = ["newest/virtio/af_xdp", "newest/igb/af_xdp", "6.1/e1000e/af_xdp"];
/// What tells this test that it is in a guest, and for which cell.
const CELL: &str = "UXDP_GUEST_CELL";
const PROGRAMS: &str = "UXDP_GUEST_PROGRAMS";

const ZERO_COPY: &str = "AF_XDP in zero-copy mode";
const COPY: &str = "AF_XDP in copy mode (";
const GENERIC: &str = ", behind generic XDP\n";
const PROXY: &str = ", behind generic XDP; it receives through";

/// A model of NIC.
struct Nic {
    name: &'static str,
    qemu: &'static str,
    tap_queues: Option<u32>,
    /// What AF_XDP must get on each of the kernels.
    modes: [&'static str; 3],
    /// What DPDK must make of it with two workers, if that is tested.
    dpdk: Option<&'static str>,
}

const VIRTIO: Nic = Nic {
    name: "virtio",
    qemu: "virtio-net-pci,iommu_platform=on,disable-legacy=on",
    tap_queues: None,
    modes: [COPY, COPY, ZERO_COPY],
    dpdk: Some("net_virtio with 1 queue"),
};

const NICS: [Nic; 6] = [
    VIRTIO,
    // Attaching a program doubles its queues.
    Nic { name: "virtio-4-queues", tap_queues: Some(4), dpdk: None, ..VIRTIO },
    Nic {
        name: "virtio-fixed-offloads",
        qemu: "virtio-net-pci,ctrl_guest_offloads=off",
        tap_queues: Some(1),
        modes: [PROXY; 3],
        dpdk: None,
    },
    Nic { name: "igb", qemu: "igb", dpdk: Some("net_e1000_igb with 2 queues"), ..VIRTIO },
    Nic {
        name: "e1000e",
        qemu: "e1000e",
        modes: [GENERIC; 3],
        dpdk: Some("net_e1000_em with 1 queue"),
        ..VIRTIO
    },
    Nic {
        name: "vmxnet3",
        qemu: "vmxnet3",
        modes: [GENERIC, COPY, COPY],
        dpdk: Some("net_vmxnet3 with 2 queues"),
        ..VIRTIO
    },
];

/// Devices that the build machine's kernel may lack, and what AF_XDP must get on each.
const DEVICES: [(Device, &str); 4] = [
    (Device::Veth, COPY),
    (Device::BridgedVeth, "AF_XDP in copy mode"),
    (Device::Bridge, PROXY),
    (Device::Vlan, PROXY),
];
const BONDS: [(Device, &str); 5] = [
    (Device::Bond("mode active-backup"), "of its slaves"),
    (Device::Bond("mode balance-rr"), "of its slaves"),
    (Device::Bond("mode balance-xor xmit_hash_policy layer2+3"), "of its slaves"),
    (Device::Bond("mode 802.3ad xmit_hash_policy layer3+4 lacp_rate fast"), "of its slaves"),
    (Device::Bond("mode broadcast"), PROXY),
];

#[derive(Clone, Copy)]
enum Task {
    Nic(Backend),
    Devices(&'static [(Device, &'static str)]),
    Helpers,
    /// The moves between the kernel and uxdp.
    Moves,
    /// libxdp's dispatcher, and metadata for tc.
    Deployments,
}

struct Cell {
    name: String,
    /// Its place in [`KERNELS`].
    kernel: usize,
    nic: &'static Nic,
    task: Task,
}

fn cells() -> Vec<Cell> {
    let mut tasks = vec![
        ("devices".to_owned(), &VIRTIO, Task::Devices(&DEVICES)),
        ("bonds".into(), &VIRTIO, Task::Devices(&BONDS)),
        ("helpers".into(), &VIRTIO, Task::Helpers),
        ("deployments".into(), &VIRTIO, Task::Deployments),
    ];
    for nic in &NICS {
        tasks.push((format!("{}/af_xdp", nic.name), nic, Task::Nic(Backend::AfXdp)));
        tasks.extend(nic.dpdk.map(|_| (format!("{}/dpdk", nic.name), nic, Task::Nic(Backend::DpdkPci))));
        if ["igb", "virtio-4-queues"].contains(&nic.name) {
            tasks.push((format!("{}/exec", nic.name), nic, Task::Nic(Backend::Exec)));
        }
        if ["igb", "virtio"].contains(&nic.name) {
            tasks.push((format!("{}/moves", nic.name), nic, Task::Moves));
        }
    }
    let of_kernel = |kernel: usize| {
        tasks.iter().map(move |(name, nic, task)| Cell {
            name: format!("{}/{name}", KERNELS[kernel]),
            kernel,
            nic,
            task: *task,
        })
    };
    (0..KERNELS.len()).flat_map(of_kernel).collect()
}

/// Names the guest's NICs, and moves them and the calling thread into new namespaces. Also returns the near ones' PCI addresses.
fn rig_of_nics() -> (Rig, Vec<String>) {
    let (first, far) = (Namespace::current(), Namespace::enter_new());
    let (near, mut addresses) = (Namespace::enter_new(), Vec::new());
    for (side, namespace, macs) in [("near", &near, NEAR_MACS), ("far", &far, FAR_MACS)] {
        for (n, mac) in macs.map(mac_text).iter().enumerate() {
            let bus = first.shell(&format!(
                "old=$(ip -o link show | awk -F': ' '/{mac}/ {{ print $2 }}'); ethtool -i $old | sed -n 's/^bus-info: //p'
                ip link set dev $old name {side}{n} netns {}",
                namespace.path()
            ));
            addresses.extend((side == "near").then(|| bus.trim().to_owned()));
            namespace.shell(&format!(
                "ip link set dev {side}{n} up {}",
                if side == "far" { "promisc on" } else { "" }
            ));
        }
    }
    (Rig { far, listened: vec!["far0", "far1"] }, addresses)
}

fn bind_to_dpdk(addresses: &[String]) {
    shell("/run/modprobe -a vfio_iommu_type1 vfio-pci");
    for address in addresses {
        shell(&format!(
            "cd /sys/bus/pci/devices/{address}; echo vfio-pci > driver_override
            echo {address} > driver/unbind; echo {address} > /sys/bus/pci/drivers_probe"
        ));
    }
}

/// When the kernel asks for a NIC back, the run must end and say so.
fn a_removed_nic_ends_the_run(programs: &Path, address: &str) {
    let subject = Subject::start(Backend::DpdkPci, programs, LINEAR, "");
    shell(&format!("echo {address} | timeout 60 tee /sys/bus/pci/drivers/vfio-pci/unbind"));
    wait_for("word of the removal", || subject.log().contains("DPDK port 0: the device was removed"));
}

/// `uxdp doctor` must foretell the hook, and zero-copy where the kernel tells of it.
fn the_doctor_foretells(mode: &str) {
    let report = Workspace::with(&[]).run("doctor --iface near0").text();
    let hook = if [GENERIC, PROXY].contains(&mode) { "near0: generic XDP" } else { "near0: native XDP" };
    assert!(report.contains(hook) && report.contains("through a proxy") == (mode == PROXY), "{report}");
    assert!(mode != ZERO_COPY || report.contains("near0: yes"), "{report}");
}

fn nic_conforms(cell: &Cell, backend: Backend, programs: &Path, is_thorough: bool) {
    let ((rig, addresses), nic) = (rig_of_nics(), cell.nic);
    // QEMU's vmxnet3 strips an 802.1ad tag too, and reports it as 802.1Q.
    let is_modelled = |case: &&Case| !(nic.name == "vmxnet3" && case.name.contains("802.1ad"));
    let cases: Vec<_> = ORDINARY.iter().filter(is_modelled).copied().collect();
    // QEMU's igb counts nothing that it drops for a full ring, so under DPDK that must not fill.
    let flood = if nic.name == "igb" && backend == Backend::DpdkPci { 900 } else { backend.flood() };
    let has_silent_overruns = ["igb", "vmxnet3"].contains(&nic.name) && backend != Backend::DpdkPci;
    let suite = |mode, flap| Suite {
        rig: &rig,
        programs,
        backend,
        mode,
        flap,
        is_thorough,
        cases: &cases,
        flood,
        has_silent_overruns,
    };
    if backend != Backend::DpdkPci {
        if is_thorough {
            the_doctor_foretells(nic.modes[cell.kernel]);
        }
        // QEMU's vmxnet3 never recovers from a flap, with or without uxdp.
        let flap = if nic.name == "vmxnet3" { Flap::Never } else { Flap::ByCommand };
        return suite(nic.modes[cell.kernel], flap).run(|| {});
    }
    // Under DPDK the program sees VLAN tags, as it does in the kernel with this setting.
    succeeds("ethtool -K near0 rxvlan off; ethtool -K near1 rxvlan off");
    suite(nic.dpdk.unwrap(), Flap::ByCable).run(|| bind_to_dpdk(&addresses));
    a_removed_nic_ends_the_run(programs, &addresses[0]);
}

/// The helpers that the build machine's kernel may refuse must give this kernel's results.
fn helpers_agree(programs: &Path) {
    let (workspace, folder) = (Workspace::with(&[]), programs.display());
    for (program, engine) in
        ["metadata", "slices"].into_iter().flat_map(|name| [(name, "jit"), (name, "checked")])
    {
        let outcome = workspace.run(&format!(
            "diff {folder}/helpers.o --program {program} --engine {engine} --pcap {folder}/noise.pcap --json"
        ));
        if program == "slices" && outcome.stderr.contains("which this kernel lacks") {
            println!("note: this kernel has no dynptr slices");
            continue;
        }
        assert!(
            outcome.stdout.contains(r#""outcome":"same""#),
            "{program}, {engine}: {}{}",
            outcome.stdout,
            outcome.stderr
        );
    }
}

fn run_inside(cell: &Cell, programs: &Path) {
    let is_thorough = std::env::var_os("UXDP_GUESTS").is_some();
    match cell.task {
        Task::Nic(backend) => nic_conforms(cell, backend, programs, is_thorough),
        Task::Helpers => helpers_agree(programs),
        Task::Deployments => crate::deployments::in_guest(programs),
        Task::Moves => {
            let (rig, _) = rig_of_nics();
            succeeds("ethtool -K near0 rxvlan off");
            crate::fallback::in_guest(programs, &rig.far, cell.nic.modes[cell.kernel]);
        }
        Task::Devices(devices) => {
            for &(device, mode) in devices {
                println!("{device:?}");
                assert!(device.conforms(programs, Backend::AfXdp, mode, device == Device::Veth));
            }
        }
    }
    // Any generic attach warns of a device whose hardware GRO cannot be turned off.
    let complaints = shell("dmesg | grep -E 'WARNING:|BUG:|Oops' | grep -v generic_xdp_install || true");
    assert!(complaints.is_empty(), "{complaints}");
}

/// Where `make` has `scripts/guests` unpack QEMU and the kernels.
fn parts() -> PathBuf {
    Path::new(env!("CARGO_TARGET_TMPDIR")).with_file_name("guests")
}

/// Boots a cell's guest, and has it run this test. The error is its console.
fn run_outside(cell: &Cell, guest: Guest<'_>, programs: &Workspace) -> Result<String, String> {
    let test = std::thread::current().name().unwrap().to_owned();
    let inherited = ["UXDP_GUESTS", "UXDP_BINARY", "UXDP_ROUNDS"]
        .map(|name| std::env::var(name).map(|value| format!("{name}='{value}'")));
    let script = format!(
        "{} {CELL}='{}' {PROGRAMS}='{}' '{}' --exact {test} --nocapture",
        inherited.into_iter().flatten().collect::<Vec<_>>().join(" "),
        cell.name,
        programs.path("").display(),
        std::env::current_exe().unwrap().display(),
    );
    let console = guest.run(&Workspace::with(&[]).path(""), &script)?;
    if console.contains("1 passed") { Ok(console) } else { Err(console) }
}

#[test]
fn drivers_conform() {
    needs_root!();
    if let Ok(name) = std::env::var(CELL) {
        let programs = PathBuf::from(std::env::var(PROGRAMS).unwrap());
        return run_inside(cells().iter().find(|cell| cell.name == name).unwrap(), &programs);
    }
    let (wanted, parts, programs) = (std::env::var("UXDP_GUESTS"), parts(), programs());
    let is_wanted = |cell: &Cell| match &wanted {
        Ok(wanted) => wanted == "all" || wanted.split(',').any(|part| cell.name.contains(part)),
        Err(_) => SHORT.contains(&&*cell.name),
    };
    let cells: Vec<_> = cells().into_iter().filter(is_wanted).collect();
    assert!(!cells.is_empty(), "no cell's name has `{wanted:?}`");
    let guest = |cell: &Cell| Guest {
        parts: &parts,
        kernel: KERNELS[cell.kernel],
        nic: cell.nic.qemu,
        tap_queues: cell.nic.tap_queues,
        is_for_dpdk: matches!(cell.task, Task::Nic(Backend::DpdkPci)),
        meter: None,
    };
    if !cells.iter().all(|cell| guest(cell).is_available()) {
        assert!(
            std::env::var_os("CI").is_none() && wanted.is_err(),
            "`scripts/guests` has not unpacked the guests"
        );
        return skip("`make test` unpacks the guests that it needs");
    }
    programs.write("helpers.o", clang::compile(include_str!("helpers.c"), &[]));
    crate::fallback::build_guard(&programs);
    crate::deployments::build_for_guest(&programs);
    let mut rng = fastrand::Rng::with_seed(1);
    let noise: Vec<Vec<u8>> =
        (0..1500).map(|_| (0..rng.usize(32..200)).map(|_| rng.u8(..)).collect()).collect();
    programs.write("noise.pcap", packets::pcap(&noise));

    let (waiting, failures) = (Mutex::new(cells.iter()), Mutex::new(Vec::new()));
    let work = || {
        // A `while let` would hold the lock for as long as the guest runs.
        for cell in std::iter::from_fn(|| waiting.lock().unwrap().next()) {
            let (began, outcome) = (Instant::now(), run_outside(cell, guest(cell), &programs));
            println!(
                "{}: {} in {} s",
                cell.name,
                if outcome.is_ok() { "ok" } else { "FAILED" },
                began.elapsed().as_secs()
            );
            outcome
                .iter()
                .flat_map(|console| console.lines())
                .filter(|line| line.starts_with("note: "))
                .for_each(|line| println!("  {line}"));
            if let Err(console) = outcome {
                println!("{console}");
                failures.lock().unwrap().push(cell.name.clone());
            }
        }
    };
    let (name, cores) =
        (std::thread::current().name().unwrap().to_owned(), std::thread::available_parallelism().unwrap());
    std::thread::scope(|scope| {
        (0..cores.get().min(4)).for_each(|_| {
            _ = std::thread::Builder::new().name(name.clone()).spawn_scoped(scope, work).unwrap()
        });
    });
    assert_eq!(failures.into_inner().unwrap(), [""; 0]);
}
