//! Attaching by a link. Unlike netlink, it can wait for the workers, and fail if they cannot start.

use std::os::fd::AsFd;

use uxdp_core::kernel::sys;
use uxdp_maps::{Errno, Result};
use uxdp_mirror::{errno, kernel};

use super::Call;
use crate::seccomp::Reply;

impl Call<'_> {
    pub(super) fn create_link(&self) -> Result<Reply> {
        let mut attr @ [_, ifindex, attach_type, flags] = self.attr::<[u32; 4]>();
        if attach_type != sys::ATTACH_XDP {
            return Ok(Reply::Continue);
        }
        let program = self.translate(&mut attr[0])?;
        if self.served_program(&program).is_none() {
            if let Some(id) = program.and_then(kernel::program_id).filter(|_| ifindex != 0) {
                log::warn!(
                    "program {id} was not loaded under this `uxdp exec`, so it does not run in this instance"
                );
            }
            return Ok(Reply::Continue);
        }
        let namespace = self.namespace()?;
        if let Some(is_generic) = self.instance().options.is_generic {
            attr[3] = flags & !(sys::xdp_mode(true) | sys::xdp_mode(false)) | sys::xdp_mode(is_generic);
        }
        // SAFETY: the attribute holds no address.
        let link =
            self.caller.impersonate(|| unsafe { sys::bpf_open(sys::LINK_CREATE, &mut attr) }.map_err(errno));
        if let (Err(errno), Some(program), Some(false)) =
            (&link, &program, self.instance().options.is_generic)
            && *errno != Errno::PERM
        {
            namespace.explain_refusal(ifindex, program.as_fd());
        }
        let link = link?;
        namespace.settle();
        if namespace.has_failed(ifindex) { Err(Errno::IO) } else { Ok(Reply::Descriptor(link)) }
    }

    pub(super) fn update_link(&self) -> Result<Reply> {
        const REPLACE: u32 = 1 << 2;
        let mut attr @ [.., flags, old] = self.attr::<[u32; 4]>();
        let program = self.translate(&mut attr[1])?;
        if self.served_program(&program).is_none() {
            return Ok(Reply::Continue);
        }
        self.require_only::<[u32; 4]>()?;
        let _link = self.translate(&mut attr[0])?;
        let _old = if flags & REPLACE != 0 || old != 0 { self.translate(&mut attr[3])? } else { None };
        // SAFETY: the attribute holds no address.
        self.caller.impersonate(|| unsafe { sys::bpf(sys::LINK_UPDATE, &mut attr) }.map_err(errno))?;
        self.instance().namespaces().iter().for_each(|namespace| namespace.settle());
        Ok(Reply::Done)
    }
}
