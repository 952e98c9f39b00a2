//! TAP devices, as `/dev/net/tun` makes them.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use rustix::fs::{Mode, OFlags};

/// A `struct ifreq` with nothing but a name.
pub fn request_for(name: &str) -> libc::ifreq {
    let letter = |at: usize| name.as_bytes().get(at).filter(|_| at < libc::IFNAMSIZ - 1).copied();
    libc::ifreq {
        ifr_name: std::array::from_fn(|at| letter(at).unwrap_or(0) as libc::c_char),
        ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_data: std::ptr::null_mut() },
    }
}

/// Makes the device, or joins a persistent one, and also returns its index. `EBUSY` means that another process has
/// it. The kernel puts a free number in the place of a `%d`. Each frame comes and goes behind a `struct virtio_net_hdr`.
pub fn open_tap(name: &str) -> io::Result<(OwnedFd, u32)> {
    let fd =
        rustix::fs::open("/dev/net/tun", OFlags::RDWR | OFlags::CLOEXEC | OFlags::NONBLOCK, Mode::empty())?;
    let mut request = request_for(name);
    request.ifr_ifru.ifru_flags = (libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_VNET_HDR) as i16;
    // SAFETY: the first call takes a `struct ifreq`, and leaves a name in it that ends with a zero.
    let index = unsafe {
        match libc::ioctl(fd.as_raw_fd(), libc::TUNSETIFF, &mut request) {
            0.. => libc::if_nametoindex(request.ifr_name.as_ptr()),
            _ => 0,
        }
    };
    if index == 0 { Err(io::Error::last_os_error()) } else { Ok((fd, index)) }
}
