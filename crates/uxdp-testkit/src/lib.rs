//! Programs, traffic and namespaces for uxdp's tests, benchmarks and demo.

pub mod clang;
pub mod faulty;
pub mod guest;
pub mod packets;
pub mod sniffer;
pub mod wire;
pub mod workloads;

use std::io::Write;
use std::process::Command;
use std::time::{Duration, Instant};

use rustix::thread::{CapabilitySet, UnshareFlags};

/// Says why a test, or a part of one, does not run. It goes past the harness, which would hide it.
pub fn skip(why: &str) {
    // There is nowhere to report a failure to write.
    _ = writeln!(std::io::stderr(), "skipped {}: {why}", std::thread::current().name().unwrap_or("a test"));
}

/// Whether the kernel's verifier and network namespaces are at hand. CI must have them.
pub fn privileged() -> bool {
    let needed = CapabilitySet::SYS_ADMIN | CapabilitySet::NET_ADMIN | CapabilitySet::NET_RAW;
    let has_them = rustix::thread::capabilities(None).is_ok_and(|sets| sets.effective.contains(needed));
    if !has_them {
        assert!(std::env::var_os("CI").is_none(), "CI must run as root");
        skip("it needs root");
    }
    has_them
}

/// Leaves the calling test unless it is [`privileged`].
#[macro_export]
macro_rules! needs_root {
    () => {
        if !$crate::privileged() {
            return;
        }
    };
}

/// Moves the calling thread, and all that it starts, into a new and empty network namespace.
pub fn enter_new_network() {
    uxdp_core::netlink::enter_new_namespace().expect("a new network namespace");
}

/// Gives the calling thread, and all that it starts, an empty `/sys/fs/bpf` and `/run` of its own.
pub fn enter_new_mounts() {
    // SAFETY: only the mounts and the working directory are unshared, not descriptors or memory.
    unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNS) }.expect("a new mount namespace");
    shell("mount --make-rprivate /; mount -t bpf bpf /sys/fs/bpf; mount -t tmpfs tmpfs /run");
}

/// Runs a shell script, which must succeed, and returns what it printed.
pub fn shell(script: &str) -> String {
    let output = Command::new("sh").args(["-ec", script]).output().expect("a shell");
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    assert!(output.status.success(), "`{script}` failed:\n{stdout}{stderr}");
    stdout
}

/// Runs `task` while one thread of another process stands still, as a debugger would hold it.
pub fn while_stalled<T>(thread: i32, task: impl FnOnce() -> T) -> T {
    let trace = |request| {
        // SAFETY: none of these requests takes an address.
        let status = unsafe { libc::ptrace(request, thread, 0usize, 0usize) };
        assert_eq!(status, 0, "{}", std::io::Error::last_os_error());
    };
    [libc::PTRACE_SEIZE, libc::PTRACE_INTERRUPT].into_iter().for_each(trace);
    // SAFETY: no status is asked for.
    unsafe { libc::waitpid(thread, std::ptr::null_mut(), libc::__WALL) };
    // A process with a thread that is still held could not be waited for.
    let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(task));
    trace(libc::PTRACE_DETACH);
    outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// Bytes in lower-case hex.
pub fn hex(bytes: impl AsRef<[u8]>) -> String {
    hex_simd::encode_to_string(bytes, hex_simd::AsciiCase::Lower)
}

/// Waits for a condition, for 20 s at most.
#[track_caller]
pub fn eventually(mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(20);
    while !holds() {
        assert!(Instant::now() < deadline, "it never came about");
        std::thread::sleep(Duration::from_millis(5));
    }
}
