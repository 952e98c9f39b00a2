//! Locks in shared memory that outlive their holders. The word holds the owner's process id, so only
//! processes that see the same ids may share a map. The control socket hands maps to no other.

use std::sync::atomic::{AtomicU32, Ordering::*};
use std::time::Duration;

use crate::{Errno, Result};

const SPINS: u32 = 2000;

/// Who is writing, which decides how long it may wait and which CPU's value it means.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Caller {
    Program { cpu: u32 },
    ControlPlane,
}

pub(crate) struct Guard<'a> {
    word: &'a AtomicU32,
    /// The last holder died, perhaps in the middle of its change.
    pub inherited: bool,
}

impl Drop for Guard<'_> {
    fn drop(&mut self) {
        // A spin lock may have been taken from a holder that was stopped.
        _ = self.word.compare_exchange(own_id(), 0, Release, Relaxed);
    }
}

#[derive(PartialEq)]
enum Holder {
    Running,
    Stopped,
    Dead,
}

fn own_id() -> u32 {
    static ID: std::sync::LazyLock<u32> = std::sync::LazyLock::new(std::process::id);
    *ID
}

fn examine(process: u32) -> Holder {
    if process == own_id() {
        return Holder::Running;
    }
    let Ok(stat) = std::fs::read(format!("/proc/{process}/stat")) else {
        // The read also fails when descriptors run out, which says nothing of the holder.
        let exists = |pid| rustix::process::test_kill_process(pid) != Err(Errno::SRCH);
        let pid = process.try_into().ok().and_then(rustix::process::Pid::from_raw);
        return if pid.is_some_and(exists) { Holder::Running } else { Holder::Dead };
    };
    match stat.iter().rposition(|byte| *byte == b')').and_then(|name_end| stat.get(name_end + 2)) {
        Some(b'Z' | b'X') => Holder::Dead,
        Some(b'T' | b't') => Holder::Stopped,
        _ => Holder::Running,
    }
}

/// What to do about a holder that is stopped.
#[derive(PartialEq)]
enum IfStopped {
    Wait,
    Fail,
    Take,
}

fn acquire(word: &AtomicU32, if_stopped: IfStopped) -> Result<Guard<'_>> {
    loop {
        for _ in 0..SPINS {
            if word.load(Relaxed) == 0 && word.compare_exchange(0, own_id(), Acquire, Relaxed).is_ok() {
                return Ok(Guard { word, inherited: false });
            }
            std::hint::spin_loop();
        }
        let holder = word.load(Relaxed);
        match (examine(holder), &if_stopped) {
            (Holder::Running, _) => std::thread::yield_now(),
            (Holder::Stopped, IfStopped::Wait) => std::thread::sleep(Duration::from_millis(1)),
            (Holder::Stopped, IfStopped::Fail) => return Err(Errno::BUSY),
            (Holder::Dead | Holder::Stopped, _) => {
                if word.compare_exchange(holder, own_id(), Acquire, Relaxed).is_ok() {
                    return Ok(Guard { word, inherited: holder != 0 });
                }
            }
        }
    }
}

/// Takes a map's writer lock. A program gets `EBUSY` rather than wait for a stopped process.
pub(crate) fn writer_lock(word: &AtomicU32, caller: Caller) -> Result<Guard<'_>> {
    acquire(word, if caller == Caller::ControlPlane { IfStopped::Wait } else { IfStopped::Fail })
}

/// Takes a value's spin lock for as long as the guard lives.
pub(crate) fn value_lock(word: &AtomicU32) -> Option<Guard<'_>> {
    acquire(word, IfStopped::Take).ok()
}

/// Takes a `struct bpf_spin_lock`, also from a dead or stopped process. Storing zero releases it.
pub fn spin_lock(word: &AtomicU32) {
    std::mem::forget(value_lock(word));
}
