//! Starts DPDK's environment, with defaults for whatever the user left unsaid.

use std::ffi::CString;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use uxdp_dpdk_sys as sys;

use crate::PortError;

fn has_huge_pages() -> bool {
    let sizes = std::fs::read_dir("/sys/kernel/mm/hugepages").into_iter().flatten().flatten();
    sizes
        .filter_map(|size| std::fs::read_to_string(size.path().join("free_hugepages")).ok())
        .any(|free| free.trim() != "0")
}

fn with_defaults(given: &[String], huge_pages: bool) -> Vec<String> {
    let has = |options: &[&str]| given.iter().any(|arg| options.iter().any(|option| arg.starts_with(option)));
    let no_huge = !huge_pages || has(&["--no-huge"]);
    let only_virtual = has(&["--vdev"]) && !has(&["-a", "--allow", "-b", "--block"]);
    let defaults: [(bool, &[&str], &str); 7] = [
        (true, &["--log-level"], "--log-level=warning"),
        (true, &["--telemetry", "--no-telemetry"], "--no-telemetry"),
        (only_virtual || (no_huge && !has(&["-a", "--allow"])), &["--no-pci", "-b", "--block"], "--no-pci"),
        (no_huge, &["--no-huge"], "--no-huge"),
        (no_huge, &["-m", "--socket-mem"], "-m1024"),
        // Leaves no files behind, and lets instances run side by side.
        (no_huge, &["--no-shconf", "--in-memory", "--proc-type", "--file-prefix"], "--no-shconf"),
        (
            !no_huge,
            &["--no-shconf", "--in-memory", "--proc-type", "--file-prefix", "--huge", "--legacy-mem"],
            "--in-memory",
        ),
    ];
    let added =
        defaults.into_iter().filter(|(wanted, unless, _)| *wanted && !has(unless)).map(|(.., arg)| arg);
    ["uxdp"].into_iter().chain(added).map(String::from).chain(given.iter().cloned()).collect()
}

pub fn start(given: &[String]) -> Result<(), PortError> {
    static STARTED: OnceLock<Result<(), String>> = OnceLock::new();
    let start = || {
        let args = with_defaults(given, has_huge_pages());
        // DPDK keeps pointers into its arguments.
        let leak = |arg: &String| CString::new(arg.as_str()).unwrap_or_default().into_raw();
        let pointers = args.iter().map(leak).chain([std::ptr::null_mut()]).collect::<Vec<_>>().leak();
        // SAFETY: the arguments are C strings that live for ever.
        if unsafe { sys::uxdp_dpdk_init(args.len() as i32, pointers.as_mut_ptr()) } >= 0 {
            return Ok(());
        }
        Err(format!(
            "DPDK does not start with `{}`: {}",
            args[1..].join(" "),
            std::io::Error::from_raw_os_error(sys::uxdp_dpdk_errno())
        ))
    };
    // On a thread of its own, because DPDK pins the thread that starts it.
    let started = STARTED.get_or_init(|| {
        std::thread::scope(|scope| scope.spawn(start).join()).unwrap_or_else(|_| Err("DPDK failed".into()))
    });
    started.clone().map_err(PortError::Dpdk)
}

/// A virtual device that was added after the start, and is removed when dropped.
pub struct Plugged(CString);

impl Plugged {
    /// Also returns the device's port.
    pub fn new(driver: &str, args: &str) -> Result<(Self, u16), PortError> {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let [name, args] = [format!("{driver}_uxdp{}", COUNT.fetch_add(1, Relaxed)), args.into()]
            .map(|text| CString::new(text).unwrap_or_default());
        let mut port = 0;
        // SAFETY: all are C strings, and `port` has room for one number.
        let is_added = unsafe {
            sys::rte_eal_hotplug_add(c"vdev".as_ptr(), name.as_ptr(), args.as_ptr()) == 0
                && sys::rte_eth_dev_get_port_by_name(name.as_ptr(), &mut port) == 0
        };
        let missing =
            || PortError::Dpdk(format!("DPDK cannot add a {driver} device; is that driver installed?"));
        is_added.then(|| (Self(name), port)).ok_or_else(missing)
    }
}

impl Drop for Plugged {
    fn drop(&mut self) {
        // SAFETY: both are C strings, and the device's port has been closed.
        unsafe { sys::rte_eal_hotplug_remove(c"vdev".as_ptr(), self.0.as_ptr()) };
    }
}

/// Gives the calling thread a cache in each pool, until it ends.
#[inline]
pub fn register_thread() {
    struct Registration;
    impl Drop for Registration {
        fn drop(&mut self) {
            sys::rte_thread_unregister();
        }
    }
    thread_local! {
        static REGISTRATION: Option<Registration> = (sys::rte_thread_register() == 0).then(|| Registration);
    }
    REGISTRATION.with(|_| ());
}

pub fn no_ports() -> PortError {
    let cause = if has_huge_pages() {
        "no NIC is bound to a DPDK driver"
    } else {
        "without huge pages it has only virtual devices"
    };
    PortError::Dpdk(format!(
        "DPDK found no port: {cause}. Bind a NIC to vfio-pci and reserve huge pages, or add a virtual device"
    ))
}
