//! The bytes of a state file, which take little memory however many they are.

use std::fs::File;
use std::io;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use memmap2::{Mmap, UncheckedAdvice};

/// The parser gets through a few megabytes in this time.
const RELEASE_EVERY: Duration = Duration::from_millis(2);

/// A state's text.
pub enum StateFile {
    /// A large file, whose pages belong to the page cache.
    Mapped(Mmap),
    /// A small file, or what came from a pipe.
    Read(Vec<u8>),
}

impl std::ops::Deref for StateFile {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Self::Mapped(map) => map,
            Self::Read(bytes) => bytes,
        }
    }
}

impl StateFile {
    /// Maps a regular file.
    pub fn map(file: &File) -> io::Result<Self> {
        // SAFETY: the manual forbids changing a state file while it is being loaded, as for a shared library in use.
        unsafe { Mmap::map(file) }.map(Self::Mapped)
    }

    /// Runs `read` on the bytes, and meanwhile keeps giving the pages that it has touched back to the page cache.
    pub fn stream<T>(&self, read: impl FnOnce(&[u8]) -> T) -> T {
        let Self::Mapped(map) = self else { return read(self) };
        let (reading, ended) = mpsc::channel::<()>();
        std::thread::scope(|scope| {
            scope.spawn(move || {
                let mut is_reading = true;
                while is_reading {
                    is_reading = ended.recv_timeout(RELEASE_EVERY) == Err(RecvTimeoutError::Timeout);
                    // SAFETY: the mapping is read-only, so a page that is dropped comes back as it was.
                    // If the kernel declines, the pages merely stay.
                    _ = unsafe { map.unchecked_advise(UncheckedAdvice::DontNeed) };
                }
            });
            let result = read(map);
            drop(reading);
            result
        })
    }
}
