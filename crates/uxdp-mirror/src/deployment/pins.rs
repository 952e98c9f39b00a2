//! What must outlast a deployment's process and is not held by its program: program arrays, which the kernel
//! empties with their last descriptor or pin, and an adopted program. Each switch has a folder of them in bpffs.

use std::ffi::CString;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use uxdp_core::kernel::sys::{self, address};

use crate::kernel;

/// uxdp's folder in the usual bpffs, or else in any that is mounted.
fn root() -> Option<PathBuf> {
    const USUAL: &str = "/sys/fs/bpf";
    const MAGIC: i64 = 0xcafe_4a11;
    let mounts = std::fs::read_to_string("/proc/thread-self/mountinfo").unwrap_or_default();
    let places =
        mounts.lines().filter(|line| line.contains(" - bpf ")).filter_map(|line| line.split(' ').nth(4));
    // A later mount may hide one.
    let is_bpffs = |place: &&str| rustix::fs::statfs(*place).is_ok_and(|facts| facts.f_type == MAGIC);
    [USUAL].into_iter().chain(places).find(is_bpffs).map(|place| PathBuf::from(place).join("uxdp"))
}

/// Pins a map or a program, unless there is a pin of that name.
pub fn add(switch: u32, name: &str, object: BorrowedFd<'_>) -> io::Result<()> {
    let root = root().ok_or(io::Error::other("no bpffs is mounted; run `mount -t bpf bpf /sys/fs/bpf`"))?;
    let folder = root.join(switch.to_string());
    std::fs::create_dir_all(&folder)?;
    let path = CString::new(folder.join(name).into_os_string().into_vec())?;
    // SAFETY: the attribute is the address of a live string, then a descriptor and no flags.
    match unsafe {
        sys::bpf(sys::OBJ_PIN, &mut [address(path.as_bytes_with_nul()), object.as_raw_fd() as u64])
    } {
        Err(error) if error.kind() != io::ErrorKind::AlreadyExists => Err(error),
        _ => Ok(()),
    }
}

/// Removes a switch's pins but these, and all those of switches that are gone. What cannot be removed waits for the next time.
pub fn retain(switch: u32, names: &[String]) {
    let entries = |folder: PathBuf| std::fs::read_dir(folder).into_iter().flatten().flatten();
    for folder in root().into_iter().flat_map(entries) {
        let Some(id @ 1..) = folder.file_name().to_str().and_then(|name| name.parse().ok()) else { continue };
        if id == switch || !kernel::exists(sys::MAP_GET_NEXT_ID, id) {
            let is_kept =
                |pin: &std::fs::DirEntry| id == switch && names.iter().any(|name| pin.file_name() == **name);
            entries(folder.path())
                .filter(|pin| !is_kept(pin))
                .for_each(|pin| _ = std::fs::remove_file(pin.path()));
            _ = std::fs::remove_dir(folder.path());
        }
    }
    root().into_iter().for_each(|root| _ = std::fs::remove_dir(root));
}
