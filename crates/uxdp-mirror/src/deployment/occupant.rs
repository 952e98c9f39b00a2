//! The program that an interface has before a deployment takes its place.

use uxdp_core::kernel::KernelProgram;
use uxdp_core::{Error, Plain, Result};
use uxdp_io::{Attached, Interface};

use crate::dispatch::DispatchTable;
use crate::record::{Owner, Record};

pub struct Occupant {
    pub id: u32,
    pub is_generic: bool,
    pub name: String,
    pub program: KernelProgram,
    /// What its record says, if uxdp has loaded it.
    owner: Option<Owner>,
}

impl Occupant {
    pub fn of(interface: &Interface) -> Result<Option<Self>> {
        let Some(Attached { id, is_generic }) = interface.program else { return Ok(None) };
        let failed = Error::system(format!("read the XDP program of {interface}, which needs CAP_SYS_ADMIN"));
        let ((program, name), record) =
            (KernelProgram::by_id(id).map_err(&failed)?, Record::of(id).map_err(&failed)?);
        Ok(Some(Self { id, is_generic, name, program, owner: record.map(|record| record.owner().clone()) }))
    }

    /// What an earlier deployment has recorded, if the program is that one's.
    pub fn deployment(&self) -> Option<&Owner> {
        self.owner.as_ref().filter(|owner| owner.instance.is_none() && owner.table.is_some())
    }

    /// Whether it only steers frames to a `uxdp run` that has no fallback, or drops them for one.
    pub fn is_plain_steering(&self) -> bool {
        self.owner.is_none() && self.name.starts_with("uxdp_")
    }

    /// An error unless it is a whole program, which no running uxdp serves. One that `may_be_served` is about to be given up.
    pub fn check(&self, interface: &Interface, may_be_served: bool) -> Result<()> {
        let Some(Owner { table: Some([sockets, ..]), switch, instance, .. }) = &self.owner else {
            return Ok(());
        };
        let is_held = || {
            DispatchTable::is_held(*sockets, true)
                .map_err(Error::system(format!("find out who serves {interface}")))
        };
        let why = match (switch, instance) {
            (None, _) => {
                "`uxdp exec` has loaded it without `--on-exit kernel`, so the kernel's maps lack what it wrote"
            }
            (_, None) if !may_be_served && is_held()? => {
                "another uxdp serves it; stop that, or add --upgrade"
            }
            (_, Some(_)) if is_held()? => {
                "an instance of `uxdp exec` serves it; stop that first, and the kernel runs it meanwhile"
            }
            _ => return Ok(()),
        };
        Err(Error::invalid(format!("cannot take over `{}` on {interface}: {why}", Plain(&self.name))))
    }
}
