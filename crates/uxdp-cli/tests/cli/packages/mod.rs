//! What `make package` leaves, in a fresh root with no compiler. `make test-package` runs these.
//!
//! `UXDP_SUITE` names another Debian release than this machine's, and `UXDP_PACKAGES` the folder of its packages.

use std::path::{Path, PathBuf};

use uxdp_testkit::guest::Guest;
use uxdp_testkit::packets::{mixed, pcap};
use uxdp_testkit::{clang, enter_new_mounts, enter_new_network, needs_root, shell};

use crate::Workspace;

fn in_target(name: &str) -> PathBuf {
    Path::new(env!("CARGO_TARGET_TMPDIR")).with_file_name(name)
}

/// A copy of a minimal Debian in `root`, whose `/inputs` has the packages, the scripts and their files.
fn fresh_root() -> Workspace {
    let suite =
        std::env::var("UXDP_SUITE").unwrap_or_else(|_| shell(". /etc/os-release; printf $VERSION_CODENAME"));
    let packages = std::env::var_os("UXDP_PACKAGES").map_or(in_target("package"), PathBuf::from);
    let (workspace, original) = (Workspace::with(&[]), in_target(&format!("root-{suite}")));
    shell(&format!(
        "cd {}; original={}
        mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | head -n 1)
        [ -e $original/done ] || debootstrap --variant=minbase --include=systemd,iproute2,iputils-ping {suite} $original $mirror
        touch $original/done; cp -a $original root; mkdir root/inputs; cp {2}/*.deb {2}/*.tar.gz root/inputs",
        workspace.path("").display(),
        original.display(),
        packages.display()
    ));
    workspace.write("root/inputs/firewall.o", clang::example("firewall"));
    workspace.write("root/inputs/in.pcap", pcap(&mixed(100, 1)));
    workspace.write("root/inputs/lab.sh", include_str!("lab.sh"));
    workspace.write("root/inputs/commands.sh", include_str!("commands.sh"));
    workspace.write("root/inputs/units.sh", include_str!("units.sh"));
    workspace
}

#[test]
#[ignore = "it needs the packages and debootstrap"]
fn the_deb_and_the_archive_work_by_themselves() {
    needs_root!();
    let roots = ["dpkg -i /inputs/*.deb", "tar -xf /inputs/*.tar.gz -C /usr/local --strip-components 1"]
        .map(|install| (fresh_root(), install));
    for (workspace, install) in roots {
        let in_root = || {
            enter_new_network();
            enter_new_mounts();
            shell(&format!(
                "cd {}; [ $(stat -c %s inputs/*.tar.gz) -lt 40000000 ]; mount --bind . .; cd $PWD; mount --rbind /dev dev; mount -t sysfs sysfs sys
                timeout -s KILL 120 unshare --pid --kill-child --mount-proc=$PWD/proc chroot . /usr/bin/env -i PATH=/usr/local/bin:/usr/sbin:/usr/bin \
                    sh -exc '{install}; . /inputs/commands.sh' 2>&1",
                workspace.path("root").display()
            ))
        };
        // The mounts must end with their thread, before the folder is removed.
        let output = std::thread::scope(|scope| scope.spawn(in_root).join()).unwrap();
        assert!(output.contains("AF_XDP in copy mode"), "{output}");
    }
}

#[test]
#[ignore = "it needs the packages, debootstrap and a guest"]
fn the_units_start_reload_and_survive_a_kill_under_systemd() {
    needs_root!();
    let (workspace, parts) = (fresh_root(), in_target("guests"));
    let root = workspace.path("root").display().to_string();
    shell(&format!("chroot {root} sh -c 'dpkg -i /inputs/*.deb'"));
    workspace.write(
        "root/etc/systemd/system/trial.service",
        "[Unit]\nSuccessAction=exit\nFailureAction=exit\n[Service]\nType=oneshot\nExecStart=sh -ex /inputs/units.sh\nStandardOutput=append:/output",
    );
    let script = format!(
        "/run/modprobe -a overlay veth; mkdir /run/upper /run/work /run/root; cd /run
        mount -t overlay -o lowerdir={root},upperdir=upper,workdir=work overlay root; cd root; mount -t sysfs sysfs sys
        mount -t devtmpfs dev dev; mount -t bpf bpf sys/fs/bpf; mount -t cgroup2 cgroup2 sys/fs/cgroup
        unshare --pid --fork --mount --mount-proc=/run/root/proc sh -c 'pivot_root . mnt; exec env -i container=guest /lib/systemd/systemd --unit=trial.service'
        cat output; grep -qx finished output"
    );
    let guest = Guest {
        parts: &parts,
        kernel: "newest",
        nic: "virtio-net-pci",
        tap_queues: None,
        is_for_dpdk: false,
        meter: None,
    };
    if let Err(console) = guest.run(&workspace.path(""), &script) {
        panic!("{console}");
    }
}
