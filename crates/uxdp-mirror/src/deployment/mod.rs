//! An object on interfaces, with the kernel as its fallback: what `uxdp run` does in the place of a control plane.
//!
//! Its combined program takes the place of the one that was there in a single step, while the kernel is the owner. Only
//! then does a [`Namespace`] serve the interfaces. The way out is the same, backwards.

mod object;
mod occupant;
mod pins;

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use uxdp_control::Ending;
use uxdp_core::kernel::KernelProgram;
use uxdp_core::{Action, Error, Plain, Result};
use uxdp_dataplane::Switch;
use uxdp_io::{Interface, Netlink, OnExit, Policy};
use uxdp_maps::MapKind;
use uxdp_vm::Executable;

pub use object::{KernelObject, OldSlot, Wishes};
use occupant::Occupant;

use crate::fallback::Mirror;
use crate::kernel;
use crate::namespace::{Namespace, Settings};
use crate::record::Owner;
use crate::registry::ServedProgram;

/// How long a start waits for uxdp to become the owner, should a frame upset the first attempt.
const START_TIMEOUT: Duration = Duration::from_millis(1500);

/// A program that is on the hooks, or about to be.
struct Combined {
    program: KernelProgram,
    id: u32,
    object: Arc<KernelObject>,
    pins: Vec<String>,
}

pub struct Deployment {
    pub mirror: Arc<Mirror>,
    pub namespace: Arc<Namespace>,
    switch: (u32, Arc<Switch>),
    interfaces: Vec<u32>,
    policy: Policy,
    /// Until the end.
    present: Mutex<Option<Combined>>,
}

fn verdict(on_exit: OnExit) -> Option<Action> {
    match on_exit {
        OnExit::Kernel => None,
        OnExit::Closed => Some(Action::Drop),
        _ => Some(Action::Pass),
    }
}

impl Deployment {
    /// Puts a program on interfaces of the calling thread's namespace. `make_way` is called once only the swap is left to
    /// do. After an error the interfaces have what they had.
    pub fn start(
        object: &Arc<KernelObject>,
        executable: &Arc<Executable>,
        interfaces: &[Interface],
        settings: Settings,
        make_way: impl FnOnce() -> Result<()>,
    ) -> Result<Self> {
        let (mirror, failed) = (object.mirror.clone(), Error::system("make the kernel the fallback"));
        let switch =
            mirror.registry.switch.clone().ok_or(Error::invalid("the object is not kept in the kernel"))?;
        if !switch.progress().is_empty() {
            return Err(Error::invalid(
                "an object that is kept in the kernel has one set of workers; give that all its devices",
            ));
        }
        let (file, policy) =
            (File::open("/proc/thread-self/ns/net").map_err(&failed)?, settings.policy.clone());
        let identity = file.metadata().map_err(&failed)?.ino();
        let this = Self {
            namespace: Namespace::start(&mirror, settings, mirror.registry.services.clone(), file, identity)
                .map_err(&failed)?,
            switch: (kernel::id(switch.array()).map_err(&failed)?, switch),
            interfaces: interfaces.iter().map(|interface| interface.index).collect(),
            present: Mutex::default(),
            mirror,
            policy,
        };
        interfaces.iter().try_for_each(|interface| this.check_occupant(object, interface))?;
        this.switch.1.set_afterwards(verdict(this.policy.on_exit));
        let (combined, mut displaced) = (this.combine(object, executable)?, Vec::new());
        let outcome = make_way().and_then(|()| {
            let _until_all_have_it = this.mirror.obstruct("the program is being attached");
            this.namespace
                .exclusively(|netlink| this.attach(netlink, &combined, executable, &mut displaced))
                .map_err(&failed)?
        });
        if let Err(error) = outcome.and_then(|()| this.await_ownership()) {
            this.namespace.close(false);
            displaced.iter().for_each(|(index, old)| {
                this.put_back(*index, &combined, old.as_ref().map(|old| old.program.as_fd()))
            });
            pins::retain(this.switch.0, &[]);
            return Err(error);
        }
        let earlier = displaced.iter().find_map(|(_, old)| old.as_ref()?.deployment()?.switch);
        if let Some(id) = earlier.filter(|id| *id != this.switch.0) {
            let count =
                |switch: Switch| switch.kernel_packets().wrapping_sub(switch.earlier_kernel_packets());
            this.mirror.count_kernel_packets(Switch::by_id(id).map_or(0, count));
            pins::retain(id, &[]);
        }
        pins::retain(this.switch.0, &combined.pins);
        *this.present.lock() = Some(combined);
        Ok(this)
    }

    /// An error if an interface has a program that the object was not loaded to follow.
    fn check_occupant(&self, object: &KernelObject, interface: &Interface) -> Result<()> {
        let is_ours = |occupant: &Occupant| {
            occupant.deployment().is_some_and(|owner| owner.switch == Some(self.switch.0))
        };
        match Occupant::of(interface)?.filter(|occupant| !occupant.is_plain_steering()) {
            Some(occupant) if Some(occupant.id) != object.replaces && !is_ours(&occupant) => {
                Err(Error::invalid(format!(
                    "{interface} has XDP program `{}` (id {}), which is not the one whose maps the object has taken; detach it, or serve it by itself",
                    Plain(&occupant.name),
                    occupant.id
                )))
            }
            None if object.is_adopted() => {
                Err(Error::NotFound(format!("{interface} has no XDP program to adopt")))
            }
            _ => Ok(()),
        }
    }

    /// Loads a program behind its prologue, with all that a later process needs.
    fn combine(&self, object: &Arc<KernelObject>, executable: &Arc<Executable>) -> Result<Combined> {
        let (table, (switch_id, switch)) = (&self.namespace.dispatch, &self.switch);
        let load = || {
            let original = object.original.as_ref().map(kernel::id).transpose()?;
            let (on_exit, table_ids) = (self.policy.on_exit, Some(table.map_ids()));
            let owner = Owner {
                instance: None,
                on_exit,
                table: table_ids,
                switch: Some(*switch_id),
                object: object.kept.clone(),
                origins: object.origins.clone(),
                original,
            };
            let (maps, theirs, record) = object.parts(executable, owner)?;
            let program =
                table.combined(executable.program(), &theirs, switch, &record, self.policy.steer.as_ref())?;
            object.descriptors().try_for_each(|(_, map)| kernel::bind_map(&program, map))?;
            let (id, real) = (kernel::id(&program)?, object.plain_program(&executable.program().name));
            let served = ServedProgram {
                id,
                real,
                compilation: executable.clone().into(),
                maps,
                dispatch: Some(table.clone()),
                record: Some(record.into()),
                extended: None,
            };
            self.mirror.registry.changes().add_program(Arc::new(served));
            io::Result::Ok((program, id))
        };
        let (program, id) = load().map_err(Error::system("make the kernel the fallback"))?;
        let mut pins = Vec::new();
        if let Some(original) = &object.original {
            // Without this pin, a copy is given back after a crash.
            _ = pins::add(*switch_id, pins.push_mut("original".to_owned()), original.as_fd());
        }
        for (map, theirs) in object
            .descriptors()
            .filter(|(map, _)| map.def().kind == MapKind::ProgArray && !object.is_adopted())
        {
            pins::add(*switch_id, pins.push_mut(map.description.id.to_string()), theirs.as_fd())
                .map_err(Error::system(format!("pin {map}, which the kernel would empty after a crash")))?;
        }
        Ok(Combined { program, id, object: object.clone(), pins })
    }

    /// Puts a program on each interface, and notes what that had.
    fn attach(
        &self,
        netlink: &Netlink,
        new: &Combined,
        executable: &Executable,
        displaced: &mut Vec<(u32, Option<Occupant>)>,
    ) -> Result<()> {
        for index in &self.interfaces {
            let interface = netlink.interface(*index)?;
            let old = Occupant::of(&interface)?;
            match old.as_ref().filter(|old| !old.is_plain_steering()) {
                Some(old) => kernel::swap_program(
                    netlink,
                    *index,
                    old.is_generic,
                    old.program.as_fd(),
                    Some(new.program.as_fd()),
                )
                .map_err(Error::system(format!("replace the program of {interface}")))?,
                None => uxdp_io::attach_lasting(
                    &interface,
                    &self.policy,
                    &new.program,
                    executable.program().attach_type.fragments,
                )?,
            }
            displaced.push((*index, old));
        }
        Ok(())
    }

    /// Gives an interface another program, or none, unless somebody has displaced this one.
    fn put_back(&self, index: u32, ours: &Combined, other: Option<BorrowedFd<'_>>) {
        let swap = |netlink: &Netlink| {
            let Ok(interface) = netlink.interface(index) else { return };
            let Some(attached) = interface.program.filter(|attached| attached.id == ours.id) else { return };
            if let Err(error) =
                kernel::swap_program(netlink, index, attached.is_generic, ours.program.as_fd(), other)
            {
                log::error!("{interface} keeps uxdp's copy of the program, which the kernel runs: {error}");
            }
        };
        self.namespace
            .exclusively(swap)
            .unwrap_or_else(|error| log::error!("cannot enter the network namespace: {error}"));
    }

    /// An error unless uxdp comes to serve every interface.
    fn await_ownership(&self) -> Result<()> {
        self.namespace.settle();
        if let Some(why) = self.namespace.status().into_iter().find_map(|interface| interface.error) {
            return Err(Error::Unsupported(why));
        }
        let began = Instant::now();
        while let Some(why) = self.mirror.status().and_then(|status| status.reason) {
            if began.elapsed() > START_TIMEOUT {
                return Err(Error::Unsupported(format!("the program would stay in the kernel: {why}")));
            }
            std::thread::sleep(START_TIMEOUT / 300);
        }
        Ok(())
    }

    /// Puts the program of a [successor](KernelObject::successor) on the interfaces. `at_last` runs just before.
    pub fn replace(
        &self,
        object: &Arc<KernelObject>,
        executable: &Arc<Executable>,
        at_last: impl FnOnce(),
    ) -> Result<()> {
        let present = &mut *self.present.lock();
        let old = present.as_ref().ok_or(Error::invalid("the workers have stopped"))?;
        let (new, mut displaced) = (self.combine(object, executable)?, Vec::new());
        at_last();
        let attached =
            self.namespace.exclusively(|netlink| self.attach(netlink, &new, executable, &mut displaced));
        let outcome = attached
            .map_err(Error::system("enter the network namespace"))
            .flatten()
            .and_then(|()| self.await_ownership());
        if outcome.is_ok() {
            *present = Some(new);
        } else {
            displaced.iter().for_each(|(index, _)| self.put_back(*index, &new, Some(old.program.as_fd())));
            self.namespace.settle();
        }
        present.iter().for_each(|present| pins::retain(self.switch.0, &present.pins));
        outcome
    }

    /// Whether somebody has taken the program off every interface, or those are gone.
    pub fn is_displaced(&self) -> bool {
        self.present.try_lock().is_some_and(|present| present.is_some() && !self.namespace.is_in_use())
    }

    /// Has the kernel run the program, with exact state, and then closes the ports. Only the first call does anything.
    /// Usually an adopted program goes back, and any other stays if the kernel was to run it after a crash.
    pub fn end(&self, ending: Ending) {
        let present = &mut *self.present.lock();
        let Some(combined) = present.take() else { return };
        let original = combined.object.original.as_ref().map(AsFd::as_fd);
        let leave = match ending {
            Ending::Leave(leave) => leave,
            Ending::Usual if self.policy.on_exit != OnExit::Kernel && original.is_none() => OnExit::Open,
            _ => OnExit::Kernel,
        };
        let is_displaced = !self.namespace.is_in_use();
        let _until_closed = self.mirror.obstruct("uxdp is stopping");
        self.switch.1.set_afterwards(verdict(leave));
        self.namespace.close(false);
        if leave == OnExit::Open
            || leave == OnExit::Kernel && original.is_some() && ending != Ending::Upgrade
            || is_displaced
        {
            self.interfaces.iter().for_each(|index| {
                self.put_back(*index, &combined, original.filter(|_| leave == OnExit::Kernel))
            });
            pins::retain(self.switch.0, &[]);
        } else if ending == Ending::Upgrade {
            self.mirror.bequeath_kernel_packets();
        }
        self.namespace.dispatch.release();
    }
}
