//! Loading programs. The kernel verifies each; one for XDP is then compiled, and the caller gets its steering program.

use std::mem::offset_of;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use uxdp_core::kernel::KernelProgram;
use uxdp_core::kernel::sys::{self, ProgLoad};
use uxdp_core::{Hook, LoadError, Relocated, Verified};
use uxdp_maps::{Errno, Result};
use uxdp_mirror::Namespace;
use uxdp_mirror::errno;
use uxdp_mirror::{DispatchTable, Owner, Record, ServedMap, kernel};
use uxdp_mirror::{ServedProgram, Use};

use super::Call;
use super::translation::Submission;
use crate::seccomp::Reply;

const PROG_TYPE_EXTENSION: u32 = 28;
/// Without this flag, a program with a device is for that device's own processor.
const ONLY_BOUND_TO_DEVICE: u32 = 1 << 6;
const HAS_TOKEN: u32 = 1 << 16;
/// The kernel's limit.
const MAX_LOG: u32 = u32::MAX >> 2;
/// The statistics have a number for each function.
const STATISTICS_SIZE: usize = 64 << 10;

impl Call<'_> {
    pub(super) fn load_program(&self) -> Result<Reply> {
        let attr = self.attr::<ProgLoad>();
        if attr.kind != sys::PROG_TYPE_XDP || (attr.ifindex != 0 && attr.flags & ONLY_BOUND_TO_DEVICE == 0) {
            return self.check_for_kernel(&attr).map(|()| Reply::Continue);
        }
        if attr.flags & HAS_TOKEN != 0 || attr.relocation_count != 0 || !self.is_only::<ProgLoad>() {
            let why = "an XDP program cannot have a token, a signature, or CO-RE relocations that are left to the kernel";
            return Err(self.refuse_program(&attr, why));
        }
        let submission = self.copy_submission(ProgLoad { target_fd: 0, ..attr })?;
        let mut statistics = vec![0; STATISTICS_SIZE];
        // The caller's own log may say nothing of stacks, so it takes a load of its own.
        if attr.log_level | attr.log_size != 0 || attr.log != 0 {
            self.load_with_log(&attr, &submission)?;
        }
        let real =
            self.caller.impersonate(|| submission.load(sys::LOG_STATISTICS, Some(&mut statistics)).0)?;
        let program = submission.relocated();
        let (is_named, verify) = (!program.name.is_empty(), |program: &Relocated| {
            let verified = self.caller.impersonate(|| submission.verify_poisoned(program));
            verified.map_err(|errno| LoadError::System { action: "verify the program", source: errno.into() })
        });
        let program = uxdp_vm::helpers::without_refused(program, verify).map_err(|why| {
            // A nameless program is a library's probe, which looks for the verifier's words and number.
            if is_named {
                self.refuse(why.to_string());
            }
            self.explain_in_log(
                &attr,
                &format!("{why}\nprogram of this type cannot use helper or instruction"),
            );
            Errno::INVAL
        })?;
        let served = self.serve_program(&attr, &submission, program, real, &statistics, self.namespace()?);
        served.map(Reply::Descriptor).map_err(|why| self.refuse_program(&attr, &why))
    }

    fn load_with_log(&self, attr: &ProgLoad, submission: &Submission) -> Result<()> {
        if attr.log_size > MAX_LOG || (attr.log == 0) != (attr.log_size == 0) {
            return Err(Errno::INVAL);
        }
        let mut log = bytemuck::try_zeroed_vec::<u8>(attr.log_size as usize).map_err(|()| Errno::NOMEM)?;
        let (result, whole_size) = self
            .caller
            .impersonate(|| Ok(submission.load(attr.log_level, (attr.log != 0).then_some(&mut log))))?;
        self.write_log(attr, log.split(|byte| *byte == 0).next().unwrap_or_default(), whole_size)?;
        result.map(drop)
    }

    fn write_log(&self, attr: &ProgLoad, text: &[u8], whole_size: u32) -> Result<()> {
        if attr.log_level != 0 && attr.log_size > 0 {
            self.caller
                .write(attr.log, &[&text[..text.len().min(attr.log_size as usize - 1)], &[0]].concat())?;
        }
        let field = offset_of!(ProgLoad, whole_log_size);
        if self.bytes.len() >= field + 4 { self.put(field, whole_size) } else { Ok(()) }
    }

    /// Puts the reason where the verifier's would be.
    fn explain_in_log(&self, attr: &ProgLoad, why: &str) -> Errno {
        let text = format!("uxdp: {why}\n");
        self.write_log(attr, text.as_bytes(), text.len() as u32 + 1).err().unwrap_or(Errno::OPNOTSUPP)
    }

    fn refuse_program(&self, attr: &ProgLoad, why: &str) -> Errno {
        self.refuse(why);
        self.explain_in_log(attr, why)
    }

    /// Refuses a program for the kernel if it would meet one of uxdp's, or use one of its maps.
    fn check_for_kernel(&self, attr: &ProgLoad) -> Result<()> {
        let name = kernel::name(&attr.name);
        if attr.target_fd != 0
            && let Some(target) = self.served_program(&self.descriptor(attr.target_fd)?)
        {
            let why =
                format!("program `{name}` cannot extend or trace `{}`, which runs in uxdp", target.name());
            // libxdp only wants to know, and then attaches one program to an interface.
            return Err(if attr.kind == PROG_TYPE_EXTENSION {
                self.explain_in_log(attr, &why)
            } else {
                self.refuse_program(attr, &why)
            });
        }
        // If it cannot be copied, the kernel will say so.
        let Some(code) = self.copy_code(attr).ok().filter(|code| !code.maps.is_empty()) else {
            return Ok(());
        };
        let mut changes = self.registry().changes();
        changes.check_kernel_use(&name, &code.maps).map_err(|why| self.refuse_program(attr, &why))?;
        self.registry().note_call(self.caller.thread(), code.maps, Use::Load);
        Ok(())
    }

    /// What the caller gets for a program: its steering program or, if the kernel is the fallback, the program behind a
    /// prologue. There one that is not for an interface needs nothing.
    fn front(
        &self,
        attr: &ProgLoad,
        program: &Relocated,
        maps: &[Arc<ServedMap>],
        table: &DispatchTable,
    ) -> std::io::Result<(Option<OwnedFd>, Record)> {
        let (switch, policy) = (&self.registry().switch, &self.instance().settings.policy);
        let needs_table = switch.is_none() || program.attach_type.hook == Hook::Interface;
        let owner = Owner { table: needs_table.then(|| table.map_ids()), ..self.instance().owner.clone() };
        let record = Record::new(program, maps.iter().map(|map| map.description.id).collect(), owner)?;
        let theirs = maps.iter().map(|map| map.description.open()).collect::<std::io::Result<Vec<_>>>()?;
        let front = match switch {
            _ if !needs_table => return Ok((None, record)),
            Some(switch) => table
                .combined(program, &theirs, switch, &record, policy.steer.as_ref())?
                .as_fd()
                .try_clone_to_owned()?,
            None => table.steering(attr, policy)?,
        };
        theirs.iter().try_for_each(|map| kernel::bind_map(&front, map))?;
        Ok((Some(front), record))
    }

    /// Compiles what the kernel has loaded as `real`, and returns the program that stands for it.
    fn serve_program(
        &self,
        attr: &ProgLoad,
        submission: &Submission,
        mut program: Relocated,
        real: OwnedFd,
        statistics: &[u8],
        namespace: Arc<Namespace>,
    ) -> std::result::Result<OwnedFd, String> {
        let name = program.name.clone();
        let failed = |why: &dyn std::fmt::Display| format!("program `{name}` cannot run: {why}");
        let real_id = kernel::id(&real).map_err(|why| failed(&why))?;

        let maps = {
            let changes = self.registry().changes();
            let maps = changes
                .adoption(Some(real_id))
                .adopt_all(&submission.code.maps)
                .map_err(|why| failed(&why))?;
            program.maps = maps.iter().map(|map| map.spec()).collect();
            maps
        };
        let (front, record) =
            self.front(attr, &program, &maps, &namespace.dispatch).map_err(|why| failed(&why))?;
        // SAFETY: the kernel has accepted these instructions with these maps, and what was frozen
        // then was read from it afterwards.
        let verified = unsafe { Verified::accepted(program, statistics) };
        let (engine, raws) = (self.registry().engine, maps.iter().map(|map| map.raw.clone()).collect());
        let compilation = match self.registry().switch {
            Some(_) => engine.compile_in_background(verified, raws),
            None => engine.compile(verified, raws).map(Into::into),
        };
        let compilation = compilation.map_err(|why| failed(&why))?;

        let (given, real, dispatch) = match front {
            Some(front) => {
                (front, Some(Arc::new(KernelProgram::from(real))), Some(namespace.dispatch.clone()))
            }
            None => (real, None, None),
        };
        let finish = || {
            kernel::bind_map(&given, &record)?;
            let program = Arc::new(ServedProgram {
                id: kernel::id(&given)?,
                real,
                compilation,
                maps,
                dispatch,
                record: Some(record),
            });
            self.registry().changes().add_program(program.clone());
            self.instance()
                .namespaces()
                .iter()
                .try_for_each(|namespace| namespace.prepare(std::slice::from_ref(&program)))
        };
        finish().map(|()| given).map_err(|why| failed(&why))
    }

    pub(super) fn bind_map(&self) -> Result<Reply> {
        let [program, map, flags] = self.attr::<[u32; 3]>();
        if let Some((program, map)) =
            self.served_program(&self.descriptor(program)?).zip(self.descriptor(map)?)
            && flags == 0
            && self.is_only::<[u32; 3]>()
        {
            program.real.iter().try_for_each(|real| kernel::bind_map(real, &map)).map_err(errno)?;
        }
        Ok(Reply::Continue)
    }
}
