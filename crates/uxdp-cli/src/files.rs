//! Files named on the command line, where `-` is a standard stream.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result, bail};

/// The largest state file.
const MAX_STATE: u64 = 4 << 30;

pub fn is_stream(path: &Path) -> bool {
    path == Path::new("-")
}

/// A reader, and its size if it has one.
pub fn open(path: &Path) -> io::Result<(Box<dyn Read + Send>, Option<u64>)> {
    if is_stream(path) {
        return Ok((Box::new(io::stdin()), None));
    }
    let file = File::open(path)?;
    let size = file.metadata().ok().filter(|metadata| metadata.is_file()).map(|metadata| metadata.len());
    Ok((Box::new(file), size))
}

pub fn read(path: &Path) -> Result<Vec<u8>> {
    let (reader, size) = open(path)?;
    let mut bytes = Vec::with_capacity(size.filter(|size| *size <= MAX_STATE).unwrap_or(0) as usize);
    if size > Some(MAX_STATE) || reader.take(MAX_STATE + 1).read_to_end(&mut bytes)? as u64 > MAX_STATE {
        bail!("it is larger than 4 GiB; split it, and give --maps for each part");
    }
    Ok(bytes)
}

pub fn create(path: &Path) -> Result<Box<dyn Write + Send>> {
    Ok(if is_stream(path) {
        Box::new(io::stdout())
    } else {
        Box::new(File::create(path).with_context(|| format!("cannot write {}", path.display()))?)
    })
}

/// Refuses to write over an input.
pub fn check_distinct<'a>(outputs: impl Iterator<Item = &'a Path>, inputs: &[&Path]) -> Result<()> {
    let identity = |path: &Path| {
        path.metadata()
            .ok()
            .filter(|metadata| metadata.is_file())
            .map(|metadata| (metadata.dev(), metadata.ino()))
    };
    for output in outputs.filter(|output| identity(output).is_some()) {
        if inputs.iter().any(|input| identity(input) == identity(output)) {
            bail!("{} is both an input and an output; write to another file", output.display());
        }
    }
    Ok(())
}

/// A file that is written at the very end. It is tried beforehand, and an old one stays whole
/// until the new one is.
pub struct Replacement<'a> {
    path: &'a Path,
    temporary: Option<tempfile::NamedTempFile>,
}

impl<'a> Replacement<'a> {
    pub fn prepare(path: &'a Path) -> Result<Self> {
        let old = path.symlink_metadata().ok();
        let is_plain = !is_stream(path) && old.as_ref().is_none_or(|old| old.is_file());
        let permissions =
            old.map_or(std::os::unix::fs::PermissionsExt::from_mode(0o666), |old| old.permissions());
        let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
        let temporary = is_plain
            .then(|| tempfile::Builder::new().permissions(permissions).tempfile_in(folder))
            .transpose();
        // A file may be writable where its folder is not.
        let temporary =
            temporary.or_else(|_| File::options().append(true).create(true).open(path).map(|_| None));
        Ok(Self { path, temporary: temporary.with_context(|| format!("cannot write {}", path.display()))? })
    }

    pub fn write(self, write: impl FnOnce(&mut dyn Write) -> uxdp::Result<()>) -> Result<()> {
        let Some(mut temporary) = self.temporary else { return Ok(write(&mut create(self.path)?)?) };
        write(&mut temporary)?;
        temporary
            .persist(self.path)
            .map(drop)
            .with_context(|| format!("cannot write {}", self.path.display()))
    }
}
