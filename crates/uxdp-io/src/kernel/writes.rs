//! Several writes to a TAP device in one system call, through io_uring.

use std::cell::RefCell;
use std::io::IoSlice;
use std::os::fd::{AsRawFd, BorrowedFd};

use io_uring::{IoUring, opcode, types};
use uxdp_core::BURST;

thread_local! {
    /// None where the kernel or a container's policy refuses io_uring.
    static RING: RefCell<Option<IoUring>> = IoUring::new(BURST as u32).ok().into();
}

/// Makes up to a burst of writes, in order, and tells `done` the index of each that succeeds. The descriptor must
/// never block, so that each write ends before the next begins.
pub fn write_each(fd: BorrowedFd<'_>, writes: &[&[IoSlice<'_>]], mut done: impl FnMut(usize)) {
    let is_made = (2..=BURST).contains(&writes.len())
        && RING.try_with(|ring| submit(&mut ring.borrow_mut(), fd, writes, &mut done)).unwrap_or(false);
    if !is_made {
        (0..writes.len()).filter(|index| rustix::io::writev(fd, writes[*index]).is_ok()).for_each(done);
    }
}

/// Returns false if no write was begun.
fn submit(
    slot: &mut Option<IoUring>,
    fd: BorrowedFd<'_>,
    writes: &[&[IoSlice<'_>]],
    done: &mut impl FnMut(usize),
) -> bool {
    let Some(ring) = slot else { return false };
    let mut queue = ring.submission();
    for (index, parts) in (0..).zip(writes) {
        let write = opcode::Writev::new(types::Fd(fd.as_raw_fd()), parts.as_ptr().cast(), parts.len() as u32);
        // SAFETY: this function returns only once each write has ended, or the ring is gone. The empty queue has room for a burst.
        _ = unsafe { queue.push(&write.build().user_data(index)) };
    }
    drop(queue);
    let mut left = writes.len();
    while left > 0 {
        if ring.submit_and_wait(left).is_err_and(|error| error.kind() != std::io::ErrorKind::Interrupted) {
            *slot = None;
            break;
        }
        for completion in ring.completion() {
            left -= 1;
            if completion.result() >= 0 {
                done(completion.user_data() as usize);
            }
        }
    }
    left < writes.len()
}
