//! Attaching by a link. Unlike netlink, it can wait for the workers, and fail if they cannot start.

use std::os::fd::AsFd;

use uxdp_core::kernel::sys;
use uxdp_maps::{Errno, Result};
use uxdp_mirror::{Node, Registry, errno, kernel};

use super::Call;
use crate::seccomp::Reply;

impl Call<'_> {
    pub(super) fn create_link(&self) -> Result<Reply> {
        let mut attr @ [_, ifindex, attach_type, flags] = self.attr::<[u32; 4]>();
        if attach_type != sys::ATTACH_XDP {
            return self.prepare_tie(attr[0], ifindex).map(|()| Reply::Continue);
        }
        let program = self.translate(&mut attr[0])?;
        if self.served_program(&program).is_none() {
            let is_known = |id| self.registry().kernel_backed().iter().any(|(known, _)| *known == id);
            if let Some(id) = program.and_then(kernel::program_id).filter(|id| ifindex != 0 && !is_known(*id))
            {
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
        self.instance().resolve_conflicts();
        if namespace.has_failed(ifindex) { Err(Errno::IO) } else { Ok(Reply::Descriptor(link)) }
    }

    /// If a link is to have one program extend another, both must be on one side.
    fn prepare_tie(&self, extension: u32, target: u32) -> Result<()> {
        let ids = [self.descriptor(extension)?, self.descriptor(target)?].map(|fd| kernel::program_id(fd?));
        let [Some(extension), Some(target)] = ids else { return Ok(()) };
        if self.registry().program(extension).is_some() == self.registry().program(target).is_some() {
            return Ok(());
        }
        let refusal = || Err("a program in uxdp and one in the kernel cannot extend one another".into());
        self.make_way([extension, target].map(Node::Program).into(), Registry::EXTENDED, refusal)
            .map_err(|why| self.refuse(why))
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
