//! VLAN tags that the kernel holds beside a frame, where a NIC or a lower device has stripped them.
//!
//! A program in the kernel does not see such a tag, and the host gets it with a passed frame. But
//! only bytes reach userspace. So the tag comes in the frame, and the port moves it to just below
//! the headroom, out of the program's reach.

use uxdp_core::{Action, Burst, Frame, MIN_FRAME, Misfit, Packet};

/// A tag as on the wire: its EtherType, then its priority and id.
pub type Tag = [u8; 4];

/// In place of a tag.
pub const NONE: Tag = [0; 4];
/// Where a tag lies in a frame, after the two addresses.
const ADDRESSES: usize = 12;
/// How many bytes a buffer needs below a frame's headroom, to keep a tag and to put it back.
pub(crate) const TAG_ROOM: usize = 2 * size_of::<Tag>();

/// How a port's frames bring their stripped tags.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Tags {
    /// They have none, or nothing tells of them.
    Absent,
    /// The steering program puts the driver's answer before each frame: the EtherType or zero, then
    /// the rest in host order.
    Prefixed,
    /// The NIC has been told to leave these kinds of tag in the frame: 802.1Q, and 802.1ad.
    Unstripped { customer: bool, service: bool },
    /// A proxy device adds two tags. The first ends in 1 if the second is the frame's own. Unless
    /// the program is to be shown that one, it counts as stripped.
    Enveloped { is_shown: bool },
}

impl Tags {
    /// Takes the tag out of a frame that has just arrived. Returns how many bytes later the frame
    /// now starts, and the tag, which is all zeros if there is none.
    #[inline]
    pub fn strip(self, frame: &mut [u8]) -> (usize, Tag) {
        let tag_at =
            |at: usize| frame.get(at..)?.first_chunk::<4>().copied().filter(|_| frame.len() >= at + 6);
        let (removed, tag) = match (self, tag_at(ADDRESSES)) {
            (Self::Prefixed, Some(_)) => {
                let [high, low] = u16::from_ne_bytes([frame[2], frame[3]]).to_be_bytes();
                return (4, [frame[0], frame[1], high, low]);
            }
            (Self::Unstripped { customer: true, .. }, Some(tag @ [0x81, 0x00, ..]))
            | (Self::Unstripped { service: true, .. }, Some(tag @ [0x88, 0xa8, ..])) => (4, tag),
            (Self::Enveloped { is_shown }, Some([.., has_own])) if let Some(own) = tag_at(ADDRESSES + 4) => {
                match (has_own == 1, is_shown) {
                    (true, true) => (4, NONE),
                    (true, false) => (8, own),
                    (false, _) => (8, NONE),
                }
            }
            _ => return (0, NONE),
        };
        frame.copy_within(..ADDRESSES, removed);
        (removed, tag)
    }
}

fn place_of_tag(frame: &Frame) -> *mut Tag {
    frame.floor.cast::<Tag>().wrapping_sub(1)
}

/// Keeps what [`Tags::strip`] gave beside a frame.
///
/// # Safety
/// The frame's buffer must have [`TAG_ROOM`] bytes below its floor.
#[inline]
pub(crate) unsafe fn keep_tag(frame: &mut Frame, tag: Tag) {
    // SAFETY: the caller says that these bytes are the buffer's.
    unsafe { place_of_tag(frame).write(tag) };
}

/// Puts a packet's stripped VLAN tag back into it, if it still has one.
///
/// # Safety
/// Its port must have kept a tag, or the lack of one, beside each frame of the burst.
unsafe fn restore_tag(packet: &mut Packet<'_>) {
    // SAFETY: the buffer has room below the floor for one tag and the next place of one. A frame has
    // at least the addresses that move.
    unsafe {
        let frame = packet.frame_mut();
        let tag = place_of_tag(frame).read();
        if tag[..2] != [0, 0] && frame.linear_len() >= MIN_FRAME {
            frame.floor = frame.floor.sub(size_of::<Tag>());
            keep_tag(frame, NONE);
            frame.move_head(-(size_of::<Tag>() as isize), ADDRESSES);
            frame.data.add(ADDRESSES).cast::<Tag>().write(tag);
        }
    }
}

/// Puts back the stripped tags of the frames that take theirs along: those that are passed, and with `also_for_tx` those that are sent back.
///
/// # Safety
/// Their port must have kept a tag, or the lack of one, beside each frame, and must still own those frames' buffers.
pub(crate) unsafe fn restore_tags(burst: &mut Burst, also_for_tx: bool) {
    for mut packet in burst.packets() {
        if packet.code() == Action::Pass as u32 || also_for_tx && packet.code() == Action::Tx as u32 {
            // SAFETY: the caller's promise is the one that this needs.
            unsafe { restore_tag(&mut packet) };
        }
    }
}

/// Takes the tag that is kept beside a packet, so that it can leave through another port.
///
/// # Safety
/// Its port must have kept a tag, or the lack of one, beside each frame of the burst.
pub unsafe fn take_tag(packet: &mut Packet<'_>) -> Tag {
    // SAFETY: the caller says that the place is the buffer's.
    unsafe { place_of_tag(packet.frame_mut()).replace(NONE) }
}

/// Puts a tag into a packet, if it has the headroom.
pub fn insert_tag(packet: &mut Packet<'_>, tag: Tag) -> Result<(), Misfit> {
    packet.adjust_head(-(tag.len() as isize))?;
    let start = &mut packet.data_mut()[..ADDRESSES + tag.len()];
    start.rotate_left(tag.len());
    start[ADDRESSES..].copy_from_slice(&tag);
    Ok(())
}

/// Undoes [`insert_tag`].
pub fn remove_tag(packet: &mut Packet<'_>) {
    packet.data_mut().copy_within(..ADDRESSES, NONE.len());
    packet.adjust_head(NONE.len() as isize).expect("the packet had a header before its tag");
}

#[cfg(test)]
mod tests {
    use uxdp_core::HEADROOM;

    use super::*;

    const MACS: [u8; 12] = [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12];
    const TAG: Tag = [0x81, 0, 0x20, 5];
    const REST: [u8; 4] = [8, 0, 77, 78];

    /// What the program sees of a frame, and what the host gets after the program has moved its head to the floor.
    fn seen_and_passed(tags: Tags, parts: &[&[u8]]) -> [Vec<u8>; 2] {
        let start = TAG_ROOM + HEADROOM;
        let mut buffer = [&vec![0; start][..], &parts.concat()].concat();
        let ((removed, tag), mut frame) = (tags.strip(&mut buffer[start..]), Frame::EMPTY);
        let len = buffer.len() - start - removed;
        frame.describe(buffer.as_mut_ptr().wrapping_add(start + removed), len, len);
        // SAFETY: the buffer has the headroom and the room for a tag, and outlives the packet.
        unsafe {
            keep_tag(&mut frame, tag);
            let mut packet = Packet::from_frame(&mut frame);
            let seen = packet.to_vec();
            packet.adjust_head(-(HEADROOM as isize)).unwrap();
            packet.data_mut().copy_within(HEADROOM.., 0);
            packet.resize(len).unwrap();
            (0..2).for_each(|_| restore_tag(&mut packet));
            [seen, packet.to_vec()]
        }
    }

    #[test]
    fn a_stripped_tag_is_hidden_and_comes_back_once() {
        let (plain, tagged) = ([&MACS[..], &REST].concat(), [&MACS[..], &TAG, &REST].concat());
        let [hidden, shown, absent] =
            [[&plain, &tagged], [&tagged, &tagged], [&plain, &plain]].map(|pair| pair.map(Vec::clone));
        let prefix = [&TAG[..2], &0x2005u16.to_ne_bytes()].concat();
        let [own, filler] = [1, 0].map(|has_own| [0x81, 0, 0, has_own]);
        let unstripped = |customer| Tags::Unstripped { customer, service: true };
        let cases: [(Tags, &[&[u8]], _); 9] = [
            (Tags::Absent, &[&tagged], &shown),
            (Tags::Prefixed, &[&prefix, &plain], &hidden),
            (Tags::Prefixed, &[&NONE, &tagged], &shown),
            (unstripped(true), &[&tagged], &hidden),
            (unstripped(true), &[&plain], &absent),
            (unstripped(false), &[&tagged], &shown),
            (Tags::Enveloped { is_shown: false }, &[&MACS, &own, &TAG, &REST], &hidden),
            (Tags::Enveloped { is_shown: true }, &[&MACS, &own, &TAG, &REST], &shown),
            (Tags::Enveloped { is_shown: false }, &[&MACS, &filler, &filler, &TAG, &REST], &shown),
        ];
        for (tags, parts, expected) in cases {
            assert_eq!(&seen_and_passed(tags, parts), expected, "{tags:?}");
        }
    }
}
