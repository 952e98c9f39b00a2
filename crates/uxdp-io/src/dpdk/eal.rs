//! Starts DPDK's environment, with defaults for whatever the user left unsaid, and adds devices to it later.

use std::ffi::CString;
use std::sync::OnceLock;

use rustix::thread::{CpuSet, sched_getaffinity};
use uxdp_dpdk_sys as sys;

use crate::PortError;

const ALLOW: &[&str] = &["-a", "--allow"];
const BLOCK: &[&str] = &["-b", "--block"];
const VDEV: &[&str] = &["--vdev"];
/// The kernel drivers that hand a device to DPDK.
const USERSPACE_DRIVERS: [&str; 3] = ["vfio-pci", "uio_pci_generic", "igb_uio"];

/// What the defaults depend on.
struct Machine {
    has_huge_pages: bool,
    /// A CPU that the process may use.
    cpu: usize,
    /// The addresses of the PCI network devices that are bound to DPDK, and of those that the kernel drives.
    bound: Vec<String>,
    in_kernel: Vec<String>,
}

fn has_huge_pages() -> bool {
    let sizes = std::fs::read_dir("/sys/kernel/mm/hugepages").into_iter().flatten().flatten();
    sizes
        .filter_map(|size| std::fs::read_to_string(size.path().join("free_hugepages")).ok())
        .any(|free| free.trim() != "0")
}

impl Machine {
    fn read() -> Self {
        let (mut bound, mut in_kernel) = (Vec::new(), Vec::new());
        for device in std::fs::read_dir("/sys/bus/pci/devices").into_iter().flatten().flatten() {
            let is_network = std::fs::read_to_string(device.path().join("class"))
                .is_ok_and(|class| class.starts_with("0x02"));
            if is_network && let Ok(driver) = device.path().join("driver").read_link() {
                let is_bound = USERSPACE_DRIVERS.iter().any(|name| driver.ends_with(name));
                if is_bound { &mut bound } else { &mut in_kernel }
                    .push(device.file_name().display().to_string());
            }
        }
        bound.sort();
        let allowed = sched_getaffinity(None).unwrap_or_default();
        let cpu = (0..CpuSet::MAX_CPU).find(|cpu| allowed.is_set(*cpu)).unwrap_or(0);
        Self { has_huge_pages: has_huge_pages(), cpu, bound, in_kernel }
    }
}

/// The user's arguments.
#[derive(Clone, Copy)]
pub struct Arguments<'a> {
    pub given: &'a [String],
    /// Whether kernel interfaces were named too.
    pub has_interfaces: bool,
}

impl<'a> Arguments<'a> {
    fn has(self, options: &[&str]) -> bool {
        self.given.iter().any(|arg| options.iter().any(|option| arg.starts_with(option)))
    }

    /// The values of an option, in any of the ways that getopt takes them.
    fn values(self, spellings: &'a [&str]) -> impl Iterator<Item = &'a str> {
        self.given.iter().enumerate().filter_map(move |(place, arg)| {
            match spellings.iter().find_map(|spelling| arg.strip_prefix(spelling))? {
                "" => self.given.get(place + 1).map(String::as_str),
                joined => Some(joined.trim_start_matches('=')),
            }
        })
    }

    fn is_without_huge_pages(self, machine: &Machine) -> bool {
        !machine.has_huge_pages || self.has(&["--no-huge"])
    }

    /// Whether it is to have every NIC that is bound to DPDK, since no device is named.
    fn takes_all_nics(self, machine: &Machine) -> bool {
        let is_virtual = self.has(VDEV) || self.has_interfaces || self.is_without_huge_pages(machine);
        !self.has(ALLOW) && !self.has(&["--no-pci"]) && (self.has(BLOCK) || !is_virtual)
    }

    fn blocks(self, address: &str) -> bool {
        self.values(BLOCK).any(|blocked| address.ends_with(blocked))
    }

    fn with_defaults(self, machine: &Machine) -> Vec<String> {
        let (no_huge, takes_all) = (self.is_without_huge_pages(machine), self.takes_all_nics(machine));
        // By default DPDK makes every CPU an lcore. From 128 CPUs on that leaves no lcore id for
        // a worker, and without one a thread has no cache in the pools.
        let one_lcore = format!("--lcores=0@{}", machine.cpu);
        let defaults: [(bool, &[&str], &str); 8] = [
            (true, &["--log-level"], "--log-level=warning"),
            (true, &["--telemetry", "--no-telemetry"], "--no-telemetry"),
            (true, &["-l", "-c", "--lcores", "--main-lcore"], &one_lcore),
            (!takes_all, &["--no-pci", "-a", "--allow"], "--no-pci"),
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
        let added = defaults
            .into_iter()
            .filter(|(wanted, unless, _)| *wanted && !self.has(unless))
            .map(|(.., arg)| arg);
        // Drivers such as mlx5 share their device with the kernel, so DPDK would take the management port too.
        let spared = machine.in_kernel.iter().filter(|address| takes_all && !self.blocks(address));
        let all = ["uxdp"]
            .into_iter()
            .chain(added)
            .map(String::from)
            .chain(spared.map(|address| format!("-b{address}")));
        all.chain(self.given.iter().cloned()).collect()
    }

    /// The devices that the arguments stand for, as [`plug`] takes them.
    fn devices(self, machine: &'a Machine) -> Vec<&'a str> {
        let bound =
            machine.bound.iter().filter(|address| self.takes_all_nics(machine) && !self.blocks(address));
        self.values(ALLOW).chain(bound.map(String::as_str)).chain(self.values(VDEV)).collect()
    }
}

fn initialise(args: &[String]) -> Result<(), String> {
    // DPDK keeps pointers into its arguments.
    let leak = |arg: &String| CString::new(arg.as_str()).unwrap_or_default().into_raw();
    let pointers = args.iter().map(leak).chain([std::ptr::null_mut()]).collect::<Vec<_>>().leak();
    // SAFETY: the arguments are C strings that live for ever.
    if unsafe { sys::uxdp_dpdk_init(args.len() as i32, pointers.as_mut_ptr()) } >= 0 {
        return Ok(());
    }
    let error = std::io::Error::from_raw_os_error(sys::uxdp_dpdk_errno());
    Err(format!("DPDK does not start with `{}`: {error}", args[1..].join(" ")))
}

/// Starts DPDK. If it runs already, only adds the devices that the arguments stand for.
pub fn start(arguments: Arguments<'_>) -> Result<(), PortError> {
    static STARTED: OnceLock<Result<(), String>> = OnceLock::new();
    let machine = Machine::read();
    if let Some(started) = STARTED.get() {
        started.clone().map_err(PortError::Dpdk)?;
        return arguments.devices(&machine).into_iter().try_for_each(plug);
    }
    // On a thread of its own, because DPDK pins the thread that starts it.
    let started = STARTED.get_or_init(|| {
        let thread =
            std::thread::scope(|scope| scope.spawn(|| initialise(&arguments.with_defaults(&machine))).join());
        thread.unwrap_or_else(|_| Err("DPDK failed".into()))
    });
    started.clone().map_err(PortError::Dpdk)
}

/// Adds a device, given by its name and arguments.
pub fn plug(device: &str) -> Result<(), PortError> {
    let text = CString::new(device).unwrap_or_default();
    // SAFETY: the argument is a C string.
    let why = match unsafe { sys::rte_dev_probe(text.as_ptr()) }.abs() {
        0 => return Ok(()),
        libc::EEXIST => "other workers of this process have it".into(),
        errno => format!("{}; is its driver installed?", std::io::Error::from_raw_os_error(errno)),
    };
    Err(PortError::Dpdk(format!("DPDK cannot add the device `{}`: {why}", uxdp_core::Plain(device))))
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
    fn register() -> Option<Registration> {
        let is_registered = sys::rte_thread_register() == 0;
        if !is_registered {
            log::warn!(
                "DPDK has no lcore id left, so a worker has no buffer cache and is slower; give EAL fewer lcores"
            );
        }
        is_registered.then(|| Registration)
    }
    thread_local! {
        static REGISTRATION: Option<Registration> = register();
    }
    REGISTRATION.with(|_| ());
}

pub fn no_ports() -> PortError {
    let cause = match (has_huge_pages(), &Machine::read().bound[..]) {
        (false, _) => "without huge pages it has only virtual devices".into(),
        (true, []) => "no NIC is bound to a DPDK driver".into(),
        (true, bound) => {
            format!("it has no driver for {}, or the arguments leave that out", bound.join(", "))
        }
    };
    PortError::Dpdk(format!(
        "DPDK found no port: {cause}. Bind a NIC to vfio-pci and reserve huge pages, or add a virtual device"
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The arguments about PCI devices and CPUs that a first start gets, and the devices that a later one adds.
    fn outcome(given: &str) -> [String; 2] {
        let [bound, in_kernel] = ["0000:3b:00.0", "0000:01:00.0"].map(|address| vec![address.into()]);
        let machine = Machine { has_huge_pages: true, cpu: 130, bound, in_kernel };
        let given: Vec<_> = given.split_whitespace().map(String::from).collect();
        let arguments = Arguments { given: &given, has_interfaces: false };
        let all = arguments.with_defaults(&machine);
        let added = all[3..all.len() - given.len()].iter().filter(|arg| *arg != "--in-memory");
        [added.cloned().collect::<Vec<_>>().join(" "), arguments.devices(&machine).join(" ")]
    }

    #[test]
    fn the_kernels_nics_are_taken_only_by_name() {
        assert_eq!(outcome(""), ["--lcores=0@130 -b0000:01:00.0", "0000:3b:00.0"]);
        assert_eq!(outcome("-l 2 -b 3b:00.0"), ["-b0000:01:00.0", ""]);
        assert_eq!(outcome("-l2 --allow=01:00.0,x=1"), ["", "01:00.0,x=1"]);
        assert_eq!(outcome("-l2 --vdev net_null0 --vdev=net_null1"), ["--no-pci", "net_null0 net_null1"]);
    }
}
