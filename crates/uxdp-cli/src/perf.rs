//! `--perf-map` and `--jitdump`.

use std::ffi::OsString;
use std::io;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Args;
use uxdp_core::Plain;
use uxdp_profile::{JitDump, PerfMap};
use uxdp_vm::{Image, on_new_image};

#[derive(Args)]
pub struct PerfFiles {
    /// Write /tmp/perf-PID.map, so that `perf report` names programs, helpers and maps
    #[arg(long)]
    pub perf_map: bool,
    /// Write jit-PID.dump, here or in DIR, so that `perf inject --jit` has the code and its lines
    #[arg(long, value_name = "DIR", num_args = 0..=1, require_equals = true, default_missing_value = ".")]
    pub jitdump: Option<PathBuf>,
}

/// Keeps a file up with the code that this process loads.
fn follow<F: Send + 'static>(
    path: PathBuf,
    file: io::Result<F>,
    add: fn(&mut F, &Image) -> io::Result<()>,
) -> Result<()> {
    let mut file = file.with_context(|| format!("cannot write {}", path.display()))?;
    on_new_image(move |image| {
        if let Err(error) = add(&mut file, image) {
            log::warn!("{} lacks `{}`: {error}", Plain(path.display()), Plain(&image.listing.name));
        }
    });
    Ok(())
}

impl PerfFiles {
    /// It must come before anything is compiled.
    pub fn start(&self) -> Result<()> {
        let own = std::process::id();
        self.perf_map.then(|| follow(PerfMap::path(own), PerfMap::create(own), PerfMap::add)).transpose()?;
        self.jitdump
            .iter()
            .try_for_each(|folder| follow(JitDump::path(folder), JitDump::create(folder), JitDump::add))
    }

    /// The same again, for another process.
    #[cfg_attr(not(feature = "af-xdp"), allow(dead_code))]
    pub fn flags(&self) -> impl Iterator<Item = OsString> {
        let jitdump = self
            .jitdump
            .iter()
            .map(|folder| ["--jitdump=".as_ref(), folder.as_os_str()].into_iter().collect());
        self.perf_map.then(|| "--perf-map".into()).into_iter().chain(jitdump)
    }
}
