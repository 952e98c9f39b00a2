//! The frames that a NIC has dropped for want of buffers, where its driver tells only `ethtool -S`.

use std::ffi::CStr;
use std::os::fd::AsRawFd;
use uxdp_core::kernel::request_for;

use super::{Interface, Netlink};

/// The drivers that leave these frames out of an interface's missed ones, and their own name for them.
const NAMES: [(&str, &CStr); 1] = [("ice", c"rx_dropped")];
/// The kernel does not know the size of the buffer that it fills, so this is far more than these drivers have.
const MOST_STATISTICS: usize = 1 << 14;
const NAME_SIZE: usize = 32;
const GET_NAMES: u32 = 0x1b;
const GET_VALUES: u32 = 0x1d;

/// One of a driver's own statistics.
#[derive(Clone, Copy, Debug)]
pub struct Statistic(usize);

impl Netlink {
    /// Sends a request whose answer is a header of 32-bit words, the last of them a count, and then that many items.
    fn statistics(&self, interface: &Interface, header: &[u32], item_size: usize) -> Option<Vec<u8>> {
        let mut words = vec![0u32; header.len() + MOST_STATISTICS * item_size / 4];
        words[..header.len()].copy_from_slice(header);
        let mut request = request_for(&interface.name);
        request.ifr_ifru.ifru_data = words.as_mut_ptr().cast();
        // SAFETY: the buffer has room for more statistics than the drivers that are asked have.
        if unsafe { libc::ioctl(self.control.as_raw_fd(), libc::SIOCETHTOOL, &mut request) } < 0 {
            return None;
        }
        let items: &[u8] = bytemuck::cast_slice(&words[header.len()..]);
        items.get(..words[header.len() - 1] as usize * item_size).map(<[u8]>::to_vec)
    }

    fn find_statistic(&self, interface: &Interface, name: &CStr) -> Option<Statistic> {
        const STATISTICS_SET: u32 = 1;
        let names = self.statistics(interface, &[GET_NAMES, STATISTICS_SET, 0], NAME_SIZE)?;
        names.chunks(NAME_SIZE).position(|own| own.starts_with(name.to_bytes_with_nul())).map(Statistic)
    }

    /// The statistic that counts this interface's overruns, if its missed frames do not.
    pub(super) fn overruns(&self, interface: &Interface) -> Option<Statistic> {
        let driver = interface.driver_name()?;
        self.find_statistic(interface, NAMES.iter().find(|(known, _)| *known == driver)?.1)
    }

    pub(super) fn read_statistic(&self, interface: &Interface, Statistic(place): Statistic) -> Option<u64> {
        let values = self.statistics(interface, &[GET_VALUES, 0], size_of::<u64>())?;
        values.as_chunks().0.get(place).copied().map(u64::from_ne_bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_drivers_statistic_is_found_by_name() {
        uxdp_testkit::needs_root!();
        uxdp_testkit::enter_new_network();
        uxdp_testkit::shell("ip link add near type veth peer name far");
        let netlink = Netlink::new().unwrap();
        let near = netlink.find("near").unwrap();
        let read = |name| netlink.read_statistic(&near, netlink.find_statistic(&near, name)?);
        let far = netlink.find("far").unwrap().index.into();
        assert_eq!([c"peer_ifindex", c"rx_queue_0_drops", c"peer"].map(read), [Some(far), Some(0), None]);
    }
}
