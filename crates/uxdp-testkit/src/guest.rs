//! Emulated machines, in which Debian's kernels drive models of real NICs.
//!
//! A guest has the host's root, read-only, and so runs the programs that were just built. It has no way out:
//! each NIC under test is wired only to a virtio NIC of the same guest, or to a namespace of the caller's.
//! `scripts/guests` unpacks the parts.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use crate::shell;
use crate::wire::Namespace;

/// The addresses of the two NICs under test, and of their peers.
pub const NEAR_MACS: [[u8; 6]; 2] = [[2, 0, 0, 0, 0, 0x10], [2, 0, 0, 0, 0, 0x11]];
/// See [`NEAR_MACS`].
pub const FAR_MACS: [[u8; 6]; 2] = [[2, 0, 0, 0, 0, 0x20], [2, 0, 0, 0, 0, 0x21]];

/// How a line of the guest's console starts if it is a command for QEMU's monitor, or the script's exit status.
const MONITOR: &str = "guest monitor: ";
const BOOTED: &str = "guest booted";
const STATUS: &str = "guest status: ";

/// An address as `ip` writes it.
pub fn mac_text(mac: [u8; 6]) -> String {
    mac.map(|byte| format!("{byte:02x}")).join(":")
}

/// In a guest: plugs the cable of the first NIC under test in, or pulls it.
pub fn set_cable(is_plugged: bool) {
    // Past the test harness, which would hold the line back.
    let line = format!("\n{MONITOR}set_link near0 {}\n", if is_plugged { "on" } else { "off" });
    std::io::stderr().write_all(line.as_bytes()).expect("the console");
}

/// A machine with two NICs of one model, and a peer for each.
#[derive(Clone, Copy, Debug)]
pub struct Guest<'a> {
    /// The folder that `scripts/guests` has filled.
    pub parts: &'a Path,
    /// `6.1`, `6.12` or `newest`.
    pub kernel: &'a str,
    /// QEMU's name for the model, with any options.
    pub nic: &'a str,
    /// Wires the NICs through TAP devices with this many queues. Without, virtio has one queue and no offloads.
    pub tap_queues: Option<u32>,
    /// Whether it has an IOMMU and the memory for huge pages.
    pub is_for_dpdk: bool,
    /// A QEMU plugin that counts instructions. The guest then has one CPU, whose clock counts instructions, and no peers: the
    /// caller sends and receives on the TAP devices `near0` and `near1`. The script may write to `/mnt`, which is `folder`.
    pub meter: Option<&'a str>,
}

impl Guest<'_> {
    /// Whether its kernel and QEMU have been unpacked.
    pub fn is_available(&self) -> bool {
        [self.kernel, "qemu"].iter().all(|part| self.parts.join(part).join("done").exists())
    }

    /// What the guest's first process runs. There is no udev, so the drivers are loaded by hand.
    fn init_script(&self, script: &str) -> String {
        let kernel = self.parts.join(self.kernel);
        format!(
            r#"export PATH=/usr/sbin:/usr/bin:/sbin:/bin TMPDIR=/run
            mount -t proc proc /proc; mount -t sysfs sysfs /sys; mount -t devtmpfs dev /dev
            mount -t tmpfs tmpfs /run; mount -t bpf bpf /sys/fs/bpf
            printf '#!/bin/sh\nexec /sbin/modprobe -C /dev/null -d "{}" "$@"\n' > /run/modprobe
            chmod +x /run/modprobe; echo /run/modprobe > /proc/sys/kernel/modprobe
            /run/modprobe -a tun virtio_net {}
            {}
            echo {BOOTED}
            ({script})
            echo "{STATUS}$?"
            echo o > /proc/sysrq-trigger; while :; do :; done"#,
            kernel.display(),
            self.nic.split([',', '-']).next().filter(|model| *model != "virtio").unwrap_or_default(),
            if self.meter.is_some() { "mount -t 9p -o trans=virtio,msize=512000 folder /mnt" } else { "" },
        )
    }

    /// The arguments for one end of a wire. With TAP devices it also makes its end, on a bridge of the wire's own.
    fn wire_end(&self, wire: usize, name: &str, model: &str, mac: [u8; 6]) -> [String; 4] {
        let (id, mut options) = (format!("{name}{wire}"), String::new());
        let backend = match self.tap_queues {
            None => format!("hubport,id=to_{id},hubid={wire}"),
            Some(queues) => {
                let multi_queue = if queues > 1 { "multi_queue" } else { "" };
                shell(&format!(
                    "ip link show wire{wire} || ip link add wire{wire} up type bridge mcast_snooping 0 ageing_time 0
                    ip tuntap add {id} mode tap vnet_hdr {multi_queue}
                    ip link set {id} up mtu 9500 txqueuelen 30000 master wire{wire}"
                ));
                if queues > 1 {
                    options = format!(",mq=on,vectors={}", 2 * queues + 2);
                }
                format!("tap,id=to_{id},ifname={id},script=no,downscript=no,vhost=off,queues={queues}")
            }
        };
        let device = format!("{model},id={id},netdev=to_{id},mac={},romfile={options}", mac_text(mac));
        ["-netdev".into(), backend, "-device".into(), device]
    }

    fn command(&self, folder: &Path, init: &Path, monitor: &Path) -> Command {
        let (qemu, kernel) = (self.parts.join("qemu"), self.parts.join(self.kernel));
        let mut command = Command::new("timeout");
        command.args(["--signal=KILL", "12m"]).arg(qemu.join("usr/bin/qemu-system-x86_64"));
        let libraries = ["usr/lib/x86_64-linux-gnu", "lib/x86_64-linux-gnu"].map(|folder| qemu.join(folder));
        command.env("LD_LIBRARY_PATH", std::env::join_paths(libraries).expect("plain paths"));
        command.env("QEMU_MODULE_DIR", qemu.join("usr/lib/x86_64-linux-gnu/qemu"));
        for firmware in ["usr/share/qemu", "usr/share/seabios"] {
            command.arg("-L").arg(qemu.join(firmware));
        }
        command.args("-M q35 -cpu max -nodefaults -display none".split(' '));
        command.args(["-serial", "stdio", "-no-reboot", "-m", if self.is_for_dpdk { "3G" } else { "1536M" }]);
        command.arg("-monitor").arg(format!("unix:{},server=on,wait=off", monitor.display()));
        command.arg("-kernel").arg(kernel.join("vmlinuz")).arg("-initrd").arg(kernel.join("initrd"));
        let dpdk = if self.is_for_dpdk { "intel_iommu=on iommu=pt hugepages=384" } else { "" };
        let options = "console=ttyS0 quiet panic=-1 mitigations=off net.ifnames=0 cryptomgr.notests";
        command.arg("-append").arg(format!("{options} {dpdk} script=\"{}\"", init.display()));
        if self.is_for_dpdk {
            command.args(["-device", "intel-iommu,intremap=on"]);
        }
        // igb keeps two slots for its virtual functions, sixteen above its own.
        let in_slot = |wire: usize| format!("{},addr={}", self.nic, 2 + 2 * wire);
        command.args((0..2).flat_map(|wire| self.wire_end(wire, "near", &in_slot(wire), NEAR_MACS[wire])));
        if let Some(plugin) = self.meter {
            command.args(["-accel", "tcg,thread=single", "-icount", "shift=0", "-plugin", plugin, "-virtfs"]);
            command.arg(format!("local,path={},mount_tag=folder,security_model=none", folder.display()));
        } else {
            command.args(["-accel", "tcg,thread=multi", "-smp", "2"]);
            command
                .args((0..2).flat_map(|wire| self.wire_end(wire, "far", "virtio-net-pci", FAR_MACS[wire])));
        }
        command.args(["-fsdev", "local,id=root,path=/,readonly=on,security_model=none,multidevs=remap"]);
        command.args(["-device", "virtio-9p-pci,fsdev=root,mount_tag=root"]);
        command
    }

    /// Boots, runs a shell script and powers off. Returns the console's text, as the error if the script failed.
    /// The calling thread moves into a new network namespace, and `folder` gets the guest's files.
    pub fn run(&self, folder: &Path, script: &str) -> Result<String, String> {
        self.converse(folder, script, |_| false)
    }

    /// Like [`Self::run`], but `hear` gets each line of the console. If it returns true, the script can `read` an empty line.
    pub fn converse(
        &self,
        folder: &Path,
        script: &str,
        mut hear: impl FnMut(&str) -> bool,
    ) -> Result<String, String> {
        // Now and then an emulated CPU gets no timer interrupts, and the boot stalls.
        self.attempt(folder, script, &mut hear).or_else(|text| {
            if text.contains(BOOTED) { Err(text) } else { self.attempt(folder, script, &mut hear) }
        })
    }

    fn attempt(
        &self,
        folder: &Path,
        script: &str,
        hear: &mut dyn FnMut(&str) -> bool,
    ) -> Result<String, String> {
        Namespace::enter_new();
        let [init, monitor]: [PathBuf; 2] = ["init", "monitor"].map(|name| folder.join(name));
        std::fs::write(&init, self.init_script(script)).expect("a writable folder");
        let (console, writer) = std::io::pipe().expect("a pipe");
        let mut command = self.command(folder, &init, &monitor);
        command.stdin(Stdio::piped()).stderr(writer.try_clone().expect("a descriptor")).stdout(writer);
        let mut qemu = command.spawn().expect("QEMU starts");
        drop(command);
        let (mut text, mut status, mut connection) = (String::new(), None, None);
        for line in BufReader::new(console).split(b'\n').map_while(Result::ok) {
            let line = String::from_utf8_lossy(line.trim_ascii_end());
            let has_stalled = line.contains("detected stalls") && !text.contains(BOOTED);
            if let Some(order) = line.strip_prefix(MONITOR).or(has_stalled.then_some("quit")) {
                let connect = || UnixStream::connect(&monitor).expect("QEMU's monitor");
                writeln!(connection.get_or_insert_with(connect), "{order}").expect("QEMU takes the command");
            }
            if hear(&line) {
                writeln!(qemu.stdin.as_ref().expect("a pipe")).expect("QEMU takes the answer");
            }
            // A message of the kernel's may follow on the same line.
            status = line.strip_prefix(STATUS).map(|code| code.starts_with('0')).or(status);
            text += &format!("{line}\n");
        }
        qemu.wait().expect("QEMU ends");
        // QEMU's own status is 0 even after a panic.
        if status == Some(true) { Ok(text) } else { Err(text) }
    }
}
