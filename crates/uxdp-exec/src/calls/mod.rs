//! The `bpf(2)` calls of one command and its descendants.
//!
//! Each argument is copied once. Wherever it can, the kernel still does the checking. Either the
//! call is made for the caller, with its privileges, or uxdp does a dry run: it makes the same call
//! on the kernel's own map with an invalid value pointer. That call fails on the pointer only after
//! every other check has passed, so it gives the kernel's answer without its side effects.

mod batches;
mod creation;
mod elements;
mod links;
mod loading;
mod queries;
mod slots;
mod test_run;
mod translation;

use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use bytemuck::Pod;
use parking_lot::Mutex;
use uxdp_core::kernel::sys::{self, *};
use uxdp_maps::{Errno, Result};
use uxdp_mirror::Namespace;
use uxdp_mirror::{Node, Registry, ServedProgram};
use uxdp_mirror::{errno, kernel};

use crate::caller::perf_rings::PerfRings;
use crate::caller::{Caller, Handles};
use crate::in_flight::InFlight;
use crate::instance::Instance;
use crate::log_buffer::Reader;
use crate::seccomp::{Listener, Notification, Reply};

/// The commands that the filter sends here.
pub const COMMANDS: &[u32] = &[
    MAP_LOOKUP_ELEM,
    MAP_UPDATE_ELEM,
    MAP_DELETE_ELEM,
    MAP_GET_NEXT_KEY,
    MAP_LOOKUP_AND_DELETE_ELEM,
    MAP_LOOKUP_BATCH,
    MAP_LOOKUP_AND_DELETE_BATCH,
    MAP_UPDATE_BATCH,
    MAP_DELETE_BATCH,
    MAP_CREATE,
    MAP_FREEZE,
    PROG_LOAD,
    PROG_BIND_MAP,
    PROG_TEST_RUN,
    OBJ_GET_INFO_BY_FD,
    PROG_GET_NEXT_ID,
    MAP_GET_NEXT_ID,
    LINK_CREATE,
    LINK_UPDATE,
    OBJ_GET,
    PROG_GET_FD_BY_ID,
];
/// The kernel's limit on a `union bpf_attr`.
const MAX_ATTR: u32 = 4096;

pub struct Session {
    instance: Arc<Instance>,
    listener: Arc<Listener>,
    in_flight: InFlight,
    reader: Arc<Reader>,
    handles: Handles,
    perf_rings: PerfRings,
    /// Where its processes have had programs in hand, and so may attach them.
    namespaces: Mutex<Vec<Arc<Namespace>>>,
}

struct Call<'a> {
    session: &'a Session,
    caller: Caller<'a>,
    /// The `union bpf_attr`.
    bytes: Vec<u8>,
    /// Whether the command's other calls wait for this one.
    is_urgent: bool,
}

impl Session {
    pub fn new(
        instance: Arc<Instance>,
        listener: Arc<Listener>,
        in_flight: InFlight,
        reader: Arc<Reader>,
    ) -> Self {
        Self {
            instance,
            listener,
            in_flight,
            reader,
            handles: Handles::default(),
            perf_rings: PerfRings::default(),
            namespaces: Mutex::default(),
        }
    }

    /// Answers calls until the last process has ended.
    pub fn serve(&self) {
        std::thread::scope(|scope| {
            while let Some(notification) = self.listener.next() {
                self.in_flight.note_taken(notification.id);
                self.instance.mirror.registry.end_call(notification.thread);
                let caller = Caller {
                    listener: &self.listener,
                    handles: &self.handles,
                    perf_rings: &self.perf_rings,
                    notification,
                };
                let later = Call::new(self, caller).and_then(|call| match call.answer() {
                    true => Ok(()),
                    false => {
                        let task = move || Call { is_urgent: false, ..call }.answer();
                        std::thread::Builder::new().spawn_scoped(scope, task).map(drop).map_err(errno)
                    }
                });
                later.unwrap_or_else(|errno| self.listener.respond(notification.id, Err(errno)));
            }
        });
    }
}

fn number(fd: impl AsFd) -> u32 {
    fd.as_fd().as_raw_fd() as u32
}

impl<'a> Call<'a> {
    fn new(session: &'a Session, caller: Caller<'a>) -> Result<Self> {
        let Notification { attr, size, thread, .. } = caller.notification;
        if thread == 0 {
            session.reader.explain(
                "the instance runs in a container that cannot see this process; choose another --name",
            );
            return Err(Errno::PERM);
        }
        let bytes = if size > MAX_ATTR { Err(Errno::TOOBIG) } else { caller.read(attr, size as usize) }?;
        Ok(Self { session, caller, bytes, is_urgent: true })
    }

    /// Tells if it has answered, or must [wait](Reply::Later).
    fn answer(&self) -> bool {
        let (_serving, id) = (self.instance().serving.read(), self.caller.notification.id);
        // These change the caller's attribute, or take something out of a map.
        let is_repeatable =
            !matches!(self.command(), MAP_LOOKUP_BATCH..=MAP_DELETE_BATCH | MAP_LOOKUP_AND_DELETE_ELEM);
        let _begun = (!is_repeatable || !self.is_urgent).then(|| self.session.in_flight.begin(id));
        match catch_unwind(AssertUnwindSafe(|| self.dispatch())).unwrap_or(Err(Errno::IO)) {
            Ok(Reply::Later) if self.is_urgent => return false,
            outcome => self.session.listener.respond(id, outcome),
        }
        true
    }

    fn dispatch(&self) -> Result<Reply> {
        match self.command() {
            PROG_LOAD | PROG_TEST_RUN | LINK_CREATE | LINK_UPDATE | MAP_FREEZE if self.is_urgent => {
                Ok(Reply::Later)
            }
            MAP_LOOKUP_BATCH..=MAP_DELETE_BATCH => self.batch(),
            MAP_CREATE => self.create_map(),
            MAP_FREEZE => self.freeze(),
            PROG_LOAD => self.load_program(),
            PROG_BIND_MAP => self.bind_map(),
            PROG_TEST_RUN => self.test_run(),
            OBJ_GET_INFO_BY_FD => self.program_info(),
            PROG_GET_NEXT_ID | MAP_GET_NEXT_ID => self.next_id(),
            LINK_CREATE => self.create_link(),
            LINK_UPDATE => self.update_link(),
            // The next step may be to attach a program by netlink.
            OBJ_GET | PROG_GET_FD_BY_ID => self.namespace().map(|_| Reply::Continue),
            _ => self.element(),
        }
    }

    fn command(&self) -> u32 {
        self.caller.notification.command
    }

    fn instance(&self) -> &'a Arc<Instance> {
        &self.session.instance
    }

    fn registry(&self) -> &'a Registry {
        &self.session.instance.mirror.registry
    }

    /// The start of the attribute, with zeros for what the caller left out.
    fn attr<T: Pod>(&self) -> T {
        let mut attr = T::zeroed();
        bytemuck::bytes_of_mut(&mut attr).iter_mut().zip(&self.bytes).for_each(|(to, from)| *to = *from);
        attr
    }

    /// Whether the attribute has only zeros beyond a `T`.
    fn is_only<T>(&self) -> bool {
        self.bytes.iter().skip(size_of::<T>()).all(|byte| *byte == 0)
    }

    /// Refuses fields beyond a `T`, as a kernel would that does not know them.
    fn require_only<T>(&self) -> Result<()> {
        const NO_COMMAND: u32 = 0x7fff;
        // SAFETY: without a command the kernel only checks the attribute's size.
        let dry_run = || unsafe { sys::bpf(NO_COMMAND, &mut *self.bytes.clone()) }.map(drop).map_err(errno);
        if self.is_only::<T>() { Ok(()) } else { dry_run() }
    }

    /// Writes a result into the caller's attribute.
    fn put(&self, offset: usize, value: u32) -> Result<()> {
        self.caller.write(self.caller.notification.attr.wrapping_add(offset as u64), &value.to_ne_bytes())
    }

    /// A copy of a descriptor, or none if it is not open, which the kernel is left to complain of.
    fn descriptor(&self, number: u32) -> Result<Option<OwnedFd>> {
        self.caller
            .descriptor(number)
            .map(Some)
            .or_else(|errno| if errno == Errno::BADF { Ok(None) } else { Err(errno) })
    }

    /// Copies a descriptor, and makes `field` name the copy, or else no descriptor at all.
    fn translate(&self, field: &mut u32) -> Result<Option<OwnedFd>> {
        let fd = self.descriptor(*field)?;
        *field = fd.as_ref().map_or(i32::MAX as u32, number);
        Ok(fd)
    }

    fn served_program(&self, fd: &Option<OwnedFd>) -> Option<Arc<ServedProgram>> {
        self.registry().program(kernel::program_id(fd.as_ref()?)?)
    }

    /// Tells the user why uxdp cannot do what the kernel would.
    fn refuse(&self, why: impl AsRef<str>) -> Errno {
        self.session.reader.explain(why.as_ref());
        Errno::OPNOTSUPP
    }

    /// Makes way for a call that ties these maps and programs to one in the kernel, or with `--unsupported refuse` fails it.
    fn make_way(
        &self,
        seeds: Vec<Node>,
        why: &str,
        refusal: impl FnOnce() -> Result<(), String>,
    ) -> Result<(), String> {
        if self.instance().options.refuses() {
            refusal()
        } else {
            self.instance().move_to_kernel(seeds, why, false)
        }
    }

    /// The caller's network namespace, which is watched for as long as the command runs.
    fn namespace(&self) -> Result<Arc<Namespace>> {
        let namespace = self.instance().namespace(self.caller.network()?);
        let namespace = namespace
            .map_err(|error| self.refuse(format!("cannot serve this network namespace: {error}")))?;
        let mut namespaces = self.session.namespaces.lock();
        if !namespaces.iter().any(|known| Arc::ptr_eq(known, &namespace)) {
            namespaces.push(namespace.clone());
        }
        Ok(namespace)
    }
}
