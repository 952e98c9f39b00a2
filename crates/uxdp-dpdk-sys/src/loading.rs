//! Loads DPDK when it is first needed, so that a machine without it can run everything else.

use std::error::Error;
use std::io::Write;
use std::os::fd::IntoRawFd;

use libloading::Library;
use rustix::fs::{MemfdFlags, memfd_create};

const SHIM: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/shim.so"));

/// Loads the shim, and with it the DPDK libraries that it was linked against. They stay until the process ends.
pub fn open_shim() -> Result<&'static Library, Box<dyn Error>> {
    let mut file = std::fs::File::from(memfd_create("uxdp-dpdk", MemfdFlags::CLOEXEC)?);
    file.write_all(SHIM)?;
    // The loader knows a library by its path, so this descriptor's number must never name another file.
    let path = format!("/proc/self/fd/{}", file.into_raw_fd());
    // SAFETY: DPDK's constructors only register its own parts, as they would at the start of a program.
    Ok(Box::leak(Box::new(unsafe { Library::new(path) }?)))
}

/// Says why DPDK did not load, and what to install.
pub fn explain(error: &(dyn Error + 'static)) -> String {
    let cause = std::iter::successors(Some(error), |error| (*error).source()).last().unwrap_or(error);
    format!(
        "cannot load DPDK: {cause}. This build needs DPDK {}; install it (Debian: apt install dpdk), or use AF_XDP, which needs no library",
        env!("UXDP_DPDK_RELEASE")
    )
}

/// Declares functions of the shim or of DPDK. Each is called through a table, which `load` fills.
macro_rules! functions {
    ($($(#[$doc:meta])* [$($safety:tt)?] fn $name:ident($($argument:ident: $type:ty),* $(,)?) $(-> $result:ty)?;)*) => {
        struct Functions {
            $($name: unsafe extern "C" fn($($type),*) $(-> $result)?,)*
        }

        static FUNCTIONS: std::sync::LazyLock<Result<Functions, String>> = std::sync::LazyLock::new(|| {
            let find = || -> Result<_, Box<dyn std::error::Error>> {
                let shim = loading::open_shim()?;
                // SAFETY: each type is that of the function's C declaration, and the library is never closed.
                Ok(unsafe { Functions { $($name: *shim.get(stringify!($name))?,)* } })
            };
            find().map_err(|error| loading::explain(&*error))
        });

        /// Loads DPDK, unless that has been done. Every other function panics if this fails.
        pub fn load() -> Result<(), &'static str> {
            FUNCTIONS.as_ref().map(drop).map_err(String::as_str)
        }

        $(
            $(#[$doc])*
            /// # Safety
            /// That of the C function of this name.
            #[inline]
            pub $($safety)? fn $name($($argument: $type),*) $(-> $result)? {
                let functions = FUNCTIONS.as_ref().expect("`load` has succeeded");
                // SAFETY: the caller keeps the C function's contract, or it is declared safe because it has none.
                unsafe { (functions.$name)($($argument),*) }
            }
        )*
    };
}

pub(crate) use functions;
