//! Loading programs. The kernel verifies each. One for XDP is then compiled, and the caller gets it behind steering code.
//! If uxdp cannot run it, the caller gets it as it is.

use std::mem::offset_of;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use uxdp_core::kernel::KernelProgram;
use uxdp_core::kernel::sys::{self, ProgLoad};
use uxdp_core::{Hook, LoadError, Plain, Relocated, Verified};
use uxdp_maps::{Errno, Result};
use uxdp_mirror::Namespace;
use uxdp_mirror::errno;
use uxdp_mirror::{
    Compilation, DispatchTable, Engine, KernelBacked, Node, Owner, Record, Registry, ServedMap, kernel,
};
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
/// How the reason starts for a helper or instruction that uxdp lacks.
const USES: &str = "it uses";

impl Call<'_> {
    pub(super) fn load_program(&self) -> Result<Reply> {
        let mut attr = self.attr::<ProgLoad>();
        let target_fd = if attr.target_fd == 0 { None } else { self.translate(&mut attr.target_fd)? };
        let is_extension = attr.kind == PROG_TYPE_EXTENSION
            && target_fd.as_ref().and_then(kernel::program_id).is_some_and(kernel::is_xdp);
        let target = self.served_program(&target_fd);
        let target_id = target.as_ref().map(|served| served.id);
        let is_offloaded = attr.ifindex != 0 && attr.flags & ONLY_BOUND_TO_DEVICE == 0;
        if !is_extension && (attr.kind != sys::PROG_TYPE_XDP || is_offloaded) {
            let name = kernel::name(&attr.name);
            let refusal =
                |traced: &str| format!("program `{name}` cannot trace `{traced}`, which runs in uxdp");
            let refusal = target.map(|traced| refusal(traced.name()));
            return self.leave_to_kernel(&attr, target_id, refusal).map(|()| Reply::Continue);
        }
        if attr.flags & HAS_TOKEN != 0 || attr.relocation_count != 0 || !self.is_only::<ProgLoad>() {
            let why = "it has a token, a signature, or CO-RE relocations that are left to the kernel";
            let name = Plain(kernel::name(&attr.name));
            self.leave_to_kernel(
                &attr,
                target_id,
                Some(format!("program `{name}` cannot run in uxdp: {why}")),
            )?;
            log::warn!("program `{name}` stays in the kernel, because {why}");
            return Ok(Reply::Continue);
        }
        let loading = self.instance().placement.read_recursive();
        let submission = self.copy_submission(attr)?;
        let mut statistics = vec![0; STATISTICS_SIZE];
        // The caller's own log may say nothing of stacks, so it takes a load of its own.
        if attr.log_level | attr.log_size != 0 || attr.log != 0 {
            self.load_with_log(&attr, &submission)?;
        }
        let real =
            self.caller.impersonate(|| submission.load(sys::LOG_STATISTICS, Some(&mut statistics)).0)?;
        let (program, namespace) = (submission.relocated(), self.namespace()?);
        let name = program.name.clone();
        let served = if is_extension && target_id.is_none() {
            Err("it extends a program that runs in the kernel".into())
        } else {
            let namespace = (!is_extension).then_some(&namespace);
            self.supported(&submission, program)
                .and_then(|program| self.serve_program(&submission, program, &real, &statistics, namespace))
        };
        let why = match served {
            Ok(given) => return Ok(Reply::Descriptor(given)),
            Err(why) => why,
        };
        // A nameless program is a library's probe.
        let is_listed = !name.is_empty() && !self.instance().options.refuses();
        if is_listed {
            log::warn!("program `{}` stays in the kernel, because {why}", Plain(&name));
            let program = KernelBacked { name: name.clone(), reason: why.clone(), real: None };
            self.registry().add_kernel_backed(kernel::id(&real).map_err(errno)?, program);
        }
        drop(loading);
        if self.instance().options.refuses() && (!is_extension || target_id.is_some()) {
            return Err(self.refuse_xdp(&attr, &name, &why));
        }
        self.leave_to_kernel(&attr, target_id, None).map(|()| Reply::Descriptor(real))
    }

    /// The program with poison in place of what uxdp refuses, or why it cannot run in uxdp.
    fn supported(&self, submission: &Submission, program: Relocated) -> Result<Relocated, String> {
        if program.asks_for_hints() {
            return Err("it asks its driver for receive metadata".into());
        }
        let verify = |program: &Relocated| {
            let verified = self.caller.impersonate(|| submission.verify_poisoned(program));
            verified.map_err(|errno| LoadError::System { action: "verify the program", source: errno.into() })
        };
        uxdp_vm::helpers::without_refused(program, verify).map_err(|error| match error {
            LoadError::Unsupported { what, .. } => format!("{USES} {}", Plain(what)),
            other => other.to_string(),
        })
    }

    /// Fails the load of a program that uxdp cannot run.
    fn refuse_xdp(&self, attr: &ProgLoad, name: &str, why: &str) -> Errno {
        let text = format!("program `{}` cannot run: {why}", Plain(name));
        if !why.starts_with(USES) {
            return self.refuse_program(attr, &text);
        } else if !name.is_empty() {
            self.refuse(&text);
        }
        // A library's probe looks for the verifier's words and number.
        self.explain_in_log(attr, &format!("{text}\nprogram of this type cannot use helper or instruction"));
        Errno::INVAL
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

    /// Before the kernel gets a program: moves there its `target`, and all that shares state with it. With
    /// `--unsupported refuse` it is an error if there is any such, or a `refusal`.
    fn leave_to_kernel(&self, attr: &ProgLoad, target: Option<u32>, refusal: Option<String>) -> Result<()> {
        // If it cannot be copied, the kernel will say so.
        let (name, maps) =
            (kernel::name(&attr.name), self.copy_code(attr).map(|code| code.maps).unwrap_or_default());
        let why = if target.is_some() { Registry::EXTENDED.into() } else { Registry::shares_with(&name) };
        let seeds = maps.iter().copied().map(Node::Map).chain(target.map(Node::Program)).collect();
        let check = || refusal.map_or_else(|| self.registry().changes().check_kernel_use(&name, &maps), Err);
        self.make_way(seeds, &why, check).map_err(|why| self.refuse_program(attr, &why))?;
        self.registry().note_call(self.caller.thread(), maps, Use::Load);
        Ok(())
    }

    /// What the caller gets for a program that may go on a hook: the program behind steering code or, if the kernel is
    /// the fallback, behind a prologue. There one that is not for an interface needs nothing.
    fn front(
        &self,
        program: &Relocated,
        maps: &[Arc<ServedMap>],
        table: Option<&DispatchTable>,
    ) -> std::io::Result<(Option<KernelProgram>, Record)> {
        let (switch, policy) = (&self.registry().switch, &self.instance().settings.policy);
        let table = table.filter(|_| switch.is_none() || program.attach_type.hook == Hook::Interface);
        let owner = Owner { table: table.map(DispatchTable::map_ids), ..self.instance().owner.clone() };
        let record = Record::new(program, maps.iter().map(|map| map.description.id).collect(), owner)?;
        let theirs = maps.iter().map(|map| map.description.open()).collect::<std::io::Result<Vec<_>>>()?;
        let front = match (table, switch) {
            (None, _) => return Ok((None, record)),
            (Some(table), Some(switch)) => {
                table.combined(program, &theirs, switch, &record, policy.steer.as_ref())?
            }
            (Some(table), None) => table.steering(program, &theirs, &record, policy)?,
        };
        theirs.iter().try_for_each(|map| kernel::bind_map(&front, map))?;
        Ok((Some(front), record))
    }

    /// Compiles what the kernel has loaded as `real`, and returns the program that stands for it. An extension has no
    /// `namespace`, and is compiled only with the program that it extends.
    fn serve_program(
        &self,
        submission: &Submission,
        mut program: Relocated,
        real: &OwnedFd,
        statistics: &[u8],
        namespace: Option<&Arc<Namespace>>,
    ) -> Result<OwnedFd, String> {
        let failed = |why: std::io::Error| why.to_string();
        let (real_id, dispatch) =
            (kernel::id(real).map_err(failed)?, namespace.map(|namespace| namespace.dispatch.clone()));
        let maps = self.registry().changes().adoption(Some(real_id)).adopt_all(&submission.code.maps)?;
        program.maps = maps.iter().map(|map| map.spec()).collect();
        let (front, record) = self.front(&program, &maps, dispatch.as_deref()).map_err(failed)?;
        // SAFETY: the kernel has accepted these instructions with these maps, and what was frozen
        // then was read from it afterwards.
        let verified = unsafe { Verified::accepted(program, statistics) };
        let (engine, raws) = (self.registry().engine, maps.iter().map(|map| map.raw.clone()).collect());
        let compilation: uxdp_core::Result<Compilation> = match self.registry().switch {
            _ if namespace.is_none() => Engine::Checked.compile(verified, raws).map(Into::into),
            Some(_) => engine.compile_in_background(verified, raws),
            None => engine.compile(verified, raws).map(Into::into),
        };
        let compilation = compilation.map_err(|why| why.to_string())?;

        let finish = || {
            let given = front.as_ref().map_or(real.as_fd(), AsFd::as_fd).try_clone_to_owned()?;
            let real =
                front.as_ref().map(|_| real.try_clone()).transpose()?.map(|real| Arc::new(real.into()));
            let (id, dispatch) = (kernel::id(&given)?, dispatch.filter(|_| front.is_some()));
            self.instance()
                .namespaces()
                .iter()
                .try_for_each(|namespace| namespace.prepare([compilation.program()]))?;
            kernel::bind_map(&given, &record)?;
            let program = ServedProgram {
                id,
                real,
                compilation,
                maps,
                dispatch,
                record: Some(record.into()),
                extended: None,
            };
            self.registry().changes().add_program(program.into());
            Ok(given)
        };
        finish().map_err(failed)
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
