//! Files named on the command line, where `-` is a standard stream.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::{Context, Result, bail};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;
use uxdp_control::state::StateFile;

/// The largest state file.
const MAX_STATE: u64 = 4 << 30;
/// A smaller one is simply read.
const SMALL_STATE: u64 = 8 << 20;

pub fn is_stream(path: &Path) -> bool {
    path == Path::new("-")
}

static STDIN_CLOSED: AtomicBool = AtomicBool::new(false);

/// Ends standard input early, so that a silent pipe cannot keep a worker from stopping.
pub fn close_stdin() {
    STDIN_CLOSED.store(true, Relaxed);
}

struct Stdin;

impl Read for Stdin {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let (stdin, pause) = (io::stdin(), Timespec { tv_sec: 0, tv_nsec: 50_000_000 });
        while retry_on_intr(|| poll(&mut [PollFd::new(&stdin, PollFlags::IN)], Some(&pause)))? == 0 {
            if STDIN_CLOSED.load(Relaxed) {
                return Ok(0);
            }
        }
        Ok(retry_on_intr(|| rustix::io::read(&stdin, &mut *buffer))?)
    }
}

/// A reader, and its size if it has one.
pub fn open(path: &Path) -> io::Result<(Box<dyn Read + Send>, Option<u64>)> {
    if is_stream(path) {
        return Ok((Box::new(Stdin), None));
    }
    let file = File::open(path)?;
    let size = file.metadata().ok().filter(|metadata| metadata.is_file()).map(|metadata| metadata.len());
    Ok((Box::new(file), size))
}

pub fn read(path: &Path) -> Result<StateFile> {
    let ((reader, size), mut bytes) = (open(path)?, Vec::new());
    if size.is_some_and(|size| (SMALL_STATE..=MAX_STATE).contains(&size)) {
        return Ok(StateFile::map(&File::open(path)?)?);
    }
    if size > Some(MAX_STATE) || reader.take(MAX_STATE + 1).read_to_end(&mut bytes)? as u64 > MAX_STATE {
        bail!("it is larger than 4 GiB; split it, and give --maps for each part");
    }
    Ok(StateFile::Read(bytes))
}

pub fn create(path: &Path) -> Result<Box<dyn Write + Send>> {
    Ok(if is_stream(path) {
        Box::new(io::stdout())
    } else {
        Box::new(File::create(path).with_context(|| format!("cannot write {}", path.display()))?)
    })
}

/// What tells a regular file from all others, whether or not it exists yet.
fn identity(path: &Path) -> Option<(u64, u64, Option<&std::ffi::OsStr>)> {
    match path.metadata() {
        Ok(file) => file.is_file().then(|| (file.dev(), file.ino(), None)),
        Err(_) => Path::new(".")
            .join(path)
            .parent()?
            .metadata()
            .ok()
            .map(|folder| (folder.dev(), folder.ino(), path.file_name())),
    }
}

/// Refuses to write over an input, or to write one file twice.
pub fn check_distinct(outputs: &[&Path], inputs: &[&Path]) -> Result<()> {
    let outputs: Vec<_> =
        outputs.iter().filter(|output| !is_stream(output) && identity(output).is_some()).collect();
    for (index, output) in outputs.iter().enumerate() {
        if inputs.iter().any(|input| {
            identity(if is_stream(input) { Path::new("/dev/stdin") } else { input }) == identity(output)
        }) {
            bail!("{} is both an input and an output; write to another file", output.display());
        }
        if outputs[..index].iter().any(|other| identity(other) == identity(output)) {
            bail!("{} is given for two outputs; write one to another file", output.display());
        }
    }
    Ok(())
}

/// A file that is written at the very end. It is tried beforehand, and an old one stays whole
/// until the new one is.
pub struct Replacement<'a> {
    pub path: &'a Path,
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
        let in_file = || self.path.display().to_string();
        let Some(mut temporary) = self.temporary else {
            return write(&mut create(self.path)?).with_context(in_file);
        };
        write(&mut temporary).with_context(in_file)?;
        let persisted = temporary.persist(self.path).map(drop).map_err(|failure| failure.error);
        persisted.with_context(|| format!("cannot write {}", self.path.display()))
    }
}
