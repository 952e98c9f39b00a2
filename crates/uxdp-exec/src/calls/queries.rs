//! Questions about programs and maps, answered as if the steering programs were the programs.

use std::mem::offset_of;

use uxdp_core::kernel::sys::{self, InfoQuery, address};
use uxdp_maps::{Errno, Result};
use uxdp_mirror::{errno, kernel};

use super::Call;
use crate::seccomp::Reply;

/// The size of `struct bpf_prog_info`, as far as its fields are known here.
const INFO_SIZE: usize = 232;
const ID: usize = 4;
/// Its arrays: where each one's address and length are, and the size of an item.
const ARRAYS: [(usize, usize, usize); 9] = [
    (24, 16, 1),    // jited_prog_insns
    (32, 20, 1),    // xlated_prog_insns
    (56, 52, 4),    // map_ids
    (112, 104, 8),  // jited_ksyms
    (120, 108, 4),  // jited_func_lens
    (136, 144, 8),  // func_info
    (152, 148, 16), // line_info
    (160, 168, 8),  // jited_line_info
    (184, 180, 8),  // prog_tags
];

impl Call<'_> {
    pub(super) fn program_info(&self) -> Result<Reply> {
        let attr = self.attr::<InfoQuery>();
        let id = self.descriptor(attr.fd)?.and_then(kernel::program_id);
        let Some((id, real)) = id.and_then(|id| Some((id, self.registry().real(id)?))) else {
            return Ok(Reply::Continue);
        };
        self.require_only::<InfoQuery>()?;
        let mut info = if attr.size > super::MAX_ATTR {
            Err(Errno::TOOBIG)
        } else {
            self.caller.read::<u8>(attr.info, attr.size as usize)
        }?;
        if info.iter().skip(INFO_SIZE).any(|byte| *byte != 0) {
            return Err(Errno::TOOBIG);
        }
        info.resize(INFO_SIZE, 0);

        let whole: [u8; INFO_SIZE] = sys::info(&*real).map_err(errno)?;
        let mut arrays = ARRAYS.map(|(pointer, length, item)| {
            let theirs: u64 = bytemuck::pod_read_unaligned(&info[pointer..][..8]);
            let count_in = |info: &[u8]| bytemuck::pod_read_unaligned::<u32>(&info[length..][..4]);
            let count = count_in(&info).min(count_in(&whole));
            // The kernel keeps these two null if they are, and writes nothing.
            let is_wanted = theirs != 0 || item == 1 || pointer == 56;
            let mut buffer = vec![0u8; if is_wanted { count as usize * item } else { 0 }];
            let own = if buffer.is_empty() { theirs.min(1) } else { address(&raw mut *buffer) };
            info[pointer..][..8].copy_from_slice(&own.to_ne_bytes());
            info[length..][..4].copy_from_slice(&count.to_ne_bytes());
            (pointer, theirs, buffer)
        });
        // SAFETY: each array has room for its count, or is in the page that is never mapped.
        self.caller.impersonate(|| unsafe { sys::fill_info(&*real, &mut info) }.map_err(errno))?;
        // The kernel clears the address of what the caller may not see.
        for (pointer, theirs, buffer) in &mut arrays {
            if info[*pointer..][..8] != [0; 8] {
                self.caller.write(*theirs, buffer)?;
                info[*pointer..][..8].copy_from_slice(&theirs.to_ne_bytes());
            }
        }
        info[ID..][..4].copy_from_slice(&id.to_ne_bytes());
        info.truncate(attr.size as usize);
        self.caller.write(attr.info, &info)?;
        self.put(offset_of!(InfoQuery, size), info.len() as u32).map(|()| Reply::Done)
    }

    /// Leaves out what uxdp has in the kernel for its own use.
    pub(super) fn next_id(&self) -> Result<Reply> {
        let [mut id, _] = self.attr::<[u32; 2]>();
        self.require_only::<[u32; 2]>()?;
        let [programs, mut maps] = self.registry().private_ids();
        maps.extend(self.instance().dispatch_tables().iter().flat_map(|table| table.map_ids()));
        let (command, private) =
            (self.command(), if self.command() == sys::MAP_GET_NEXT_ID { maps } else { programs });
        self.caller.impersonate(|| {
            loop {
                id = sys::next_id(command, id).map_err(errno)?;
                if !private.contains(&id) {
                    return Ok(());
                }
            }
        })?;
        self.put(size_of::<u32>(), id).map(|()| Reply::Done)
    }
}
