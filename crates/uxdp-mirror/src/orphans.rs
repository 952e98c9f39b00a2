//! The programs that uxdp has left in the kernel, by a stop or a crash.

use std::fmt;

use serde::Serialize;
use uxdp_core::kernel::sys;
use uxdp_core::{Action, Plain};
use uxdp_dataplane::Switch;
use uxdp_io::{Forecast, Interface, Netlink, Occupant, OnExit};

use crate::dispatch::{self, DispatchTable};
use crate::kernel;
use crate::record::Record;

/// An interface whose program no process serves.
#[derive(Serialize)]
pub struct Orphan {
    pub interface: String,
    pub program: String,
    /// What becomes of its traffic.
    pub state: OnExit,
    /// The name of the instance of `uxdp exec` that would take it up again.
    pub instance: Option<String>,
    /// Whether a new process can do so.
    #[serde(skip)]
    can_resume: bool,
}

impl Orphan {
    /// The one that an interface is, if it is one.
    pub fn on(interface: &Interface) -> Option<Self> {
        let id = interface.program?.id;
        let (program, maps) = kernel::program_maps(id).ok()?;
        let mut this = Self {
            interface: interface.name.clone(),
            program,
            state: OnExit::Closed,
            instance: None,
            can_resume: true,
        };
        let Some(sockets) = maps.into_iter().find(|id| kernel::map_name(*id) == dispatch::SOCKETS) else {
            let is_left = || {
                Forecast::new(&interface.name)
                    .is_ok_and(|forecast| forecast.occupant == Some(Occupant::Closed))
            };
            return (this.program.starts_with("uxdp_") && is_left()).then_some(this);
        };
        (!DispatchTable::is_held(sockets, false).ok()?).then_some(())?;
        // The first release kept no record, and failed open unless it was told otherwise.
        let Some(record) = Record::of(id).ok()? else {
            return Some(Self { state: OnExit::Open, can_resume: false, ..this });
        };
        (!record.is_in_kernel()).then_some(())?;
        let (owner, name) = (record.owner(), |path: &str| path.rsplit('/').next().map(String::from));
        this.instance = owner.instance.as_ref().and_then(|(path, _)| name(path));
        this.state = match owner.switch {
            Some(switch) => match Switch::by_id(switch).ok()?.afterwards() {
                None => OnExit::Kernel,
                Some(Action::Pass) => OnExit::Open,
                Some(_) => OnExit::Closed,
            },
            None if owner
                .table
                .is_some_and(|[_, targets, _]| DispatchTable::has_target(targets, Some(interface.index))) =>
            {
                owner.on_exit
            }
            None => OnExit::Closed,
        };
        Some(Self { program: record.name().into(), ..this })
    }

    pub fn remedy(&self) -> String {
        let remove = format!("`ip link set dev {} xdp off`", Plain(&self.interface));
        match &self.instance {
            _ if !self.can_resume => format!("remove it with {remove}, and load it again"),
            Some(name) if name == "exec" => {
                format!("`uxdp exec -- true` takes it up again, and {remove} removes it")
            }
            Some(name) => format!(
                "`uxdp exec --name {} -- true` takes it up again, and {remove} removes it",
                Plain(name)
            ),
            None => format!("the same `uxdp run` takes it up again, and {remove} removes it"),
        }
    }
}

impl fmt::Display for Orphan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let state = match self.state {
            OnExit::Kernel => "so the kernel runs it",
            OnExit::Closed => "so its traffic is dropped",
            _ => "so its traffic passes unfiltered",
        };
        // A steering program of `uxdp run` does not know which program it stood for.
        let ran = if self.program.starts_with("uxdp_") {
            "served it".into()
        } else {
            format!("ran `{}`", Plain(&self.program))
        };
        write!(f, "{}: the uxdp that {ran} has died or was stopped, {state}", Plain(&self.interface))
    }
}

/// Those of the calling thread's namespace, as far as this process may read their programs.
pub fn orphans() -> Vec<Orphan> {
    let Ok(netlink) = Netlink::new() else { return Vec::new() };
    let indices = netlink.with_programs().unwrap_or_default();
    indices.into_iter().filter_map(|index| Orphan::on(&netlink.interface(index).ok()?)).collect()
}

/// The ids and records of the programs that were loaded under the instance of `uxdp exec` with this socket.
pub fn survivors(socket: &str) -> Vec<(u32, Record)> {
    let all = sys::ids(sys::PROG_GET_NEXT_ID).filter_map(|id| Some((id, Record::of(id).ok()??)));
    all.filter(|(_, record)| record.owner().instance.as_ref().is_some_and(|(own, _)| own == socket)).collect()
}
