//! From a capture's record to the Ethernet frame that a NIC would have handed over.

use uxdp_core::Misfit;

use super::link::Link;
use super::reader::{Interface, Record};
use crate::{DropReason, PortError};

/// Which frames get zeros in place of the bytes that a capture lacks. The other incomplete ones are skipped.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Padding {
    /// None.
    #[default]
    Off,
    /// Those that end at the snap length that the file declares, as with `tcpdump -s`.
    Auto,
    /// All, whatever has cut them.
    On,
}

#[derive(Default)]
pub struct Framer {
    pub padding: Padding,
    /// The frame in hand, if it is not simply a part of its record.
    made: Vec<u8>,
    has_padded: bool,
    has_made_header: bool,
}

/// Refuses a capture in which no interface has frames that a program could be given.
pub fn check_links(interfaces: &[Interface]) -> Result<(), PortError> {
    match interfaces {
        [first, ..]
            if interfaces.iter().all(|interface| Link::from_number(interface.link_type).is_none()) =>
        {
            Err(PortError::Capture(format!(
                "the capture is not Ethernet: its link type is {:?} ({}); capture on an Ethernet or IP interface, or with `tcpdump -i any`",
                pcap_file::DataLink::from(u32::from(first.link_type)),
                first.link_type
            )))
        }
        _ => Ok(()),
    }
}

impl Framer {
    /// The record's frame, or why the program cannot have it. `fragments` admits frames too large for one buffer.
    pub fn frame<'a>(&'a mut self, record: &Record<'a>, fragments: bool) -> Result<&'a [u8], DropReason> {
        let link = Link::from_number(record.interface.link_type).ok_or(DropReason::NotEthernet)?;
        let len = record.wire_len.saturating_sub(record.interface.checksum_len) as usize;
        let data = record.data.get(..len).unwrap_or(record.data);
        let is_snapped = record.data.len() == record.interface.snap_length as usize;
        let is_cut = data.len() < len;
        if is_cut && !(self.padding == Padding::On || self.padding == Padding::Auto && is_snapped) {
            return Err(DropReason::Truncated);
        } else if !is_cut && link == Link::Ethernet {
            return Ok(Misfit::check(len, fragments).map(|()| data)?);
        }

        self.made.clear();
        let mut start = 0;
        if link != Link::Ethernet {
            let header = link.header(data).ok_or(DropReason::NotEthernet)?;
            start = header.len;
            self.made.extend(header.to_ethernet(len - start));
            if !std::mem::replace(&mut self.has_made_header, true) {
                log::info!(
                    "frames of the capture that have no Ethernet header get one, with made-up addresses"
                );
            }
        }
        let size = self.made.len() + len - start;
        Misfit::check(size, fragments)?;
        self.made.extend_from_slice(&data[start..]);
        self.made.resize(size, 0);
        if is_cut && !std::mem::replace(&mut self.has_padded, true) {
            log::warn!(
                "the capture's snap length has cut frames after {} bytes, so the program sees zeros from there on; `--pad=off` skips them",
                record.data.len()
            );
        }
        Ok(&self.made)
    }
}
