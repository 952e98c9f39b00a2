//! Entering network namespaces, and finding them.

use std::collections::HashSet;
use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::thread::LinkNameSpaceType;
use uxdp_maps::Result;

use crate::errno;

/// Runs `task` on a thread of its own, in a network namespace.
pub fn in_namespace<T: Send>(namespace: &File, task: impl FnOnce() -> T + Send) -> Result<T> {
    let enter =
        || rustix::thread::move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network));
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, || enter().map(|()| task()));
        thread.map_err(errno)?.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

/// The network namespaces that are mounted where a process can see them, as by `ip netns`.
fn mounted(process: &Path) -> Vec<PathBuf> {
    let path = |line: &str| match line.split(' ').skip(3).take(2).collect::<Vec<_>>()[..] {
        [root, place] if root.starts_with("net:[") => {
            Some(process.join("root").join(place.trim_start_matches('/')))
        }
        _ => None,
    };
    std::fs::read_to_string(process.join("mountinfo")).unwrap_or_default().lines().filter_map(path).collect()
}

/// Each network namespace that has a process or a mount.
pub fn all() -> impl Iterator<Item = File> {
    let (mut seen, mut seen_mounts) = (HashSet::new(), HashSet::new());
    let is_new = |seen: &mut HashSet<u64>, path: &Path| {
        path.metadata().is_ok_and(|namespace| seen.insert(namespace.ino()))
    };
    let processes = std::fs::read_dir("/proc").into_iter().flatten().flatten().map(|entry| entry.path());
    let paths = processes.flat_map(move |process| {
        let mounted =
            if is_new(&mut seen_mounts, &process.join("ns/mnt")) { mounted(&process) } else { Vec::new() };
        mounted.into_iter().chain([process.join("ns/net")])
    });
    paths.filter(move |path| is_new(&mut seen, path)).flat_map(File::open)
}
