//! The XDP program that takes an interface's frames for uxdp.
//!
//! Frames that `--steer` does not select go to the kernel. Any other that finds no socket is dropped and counted.
//! Only before the
//! ports are ready, and after a stop, does the kernel get such frames.

use std::io;
use std::os::fd::AsFd;

use uxdp_core::asm::{Assembler, Label, memory};
use uxdp_core::insn::Condition::{Equal, Greater, NotEqual};
use uxdp_core::insn::Operand::{Imm, Reg};
use uxdp_core::insn::helper::{ADJUST_HEAD, GET_BUFF_LEN, REDIRECT, REDIRECT_MAP};
use uxdp_core::insn::{Alu, Atomic};
use uxdp_core::kernel::{KernelMap, KernelProgram};
use uxdp_core::{Action, Hints, MapSpec, Relocated};
use uxdp_maps::{MapDef, MapKind, MapStore};

use super::select::select;
use super::{LICENSE, PROXY_FRAME, disguise_for_proxy, hints, load_error};
use crate::{DropReason, Steer};

/// How a steering program is known again after its process has died.
pub const STEERING: &str = "uxdp_steer";
/// The place of the kfunc for tags in [`Hints::KFUNCS`].
const TAG_KFUNC: i32 = 2;
/// The most queues of an interface.
pub const MAX_QUEUES: u32 = 1024;

/// Fields of `struct xdp_md`.
const DATA: i16 = 0;
const DATA_END: i16 = 4;
const INGRESS_IFINDEX: i16 = 12;
const QUEUE_INDEX: i16 = 16;
/// The program's maps: the sockets, a word that is 1 while the kernel has the traffic, and a count for each of [`LOSSES`].
const SOCKETS: usize = 0;
const IS_OPEN: usize = 1;
const LOST: usize = 2;
pub const LOSSES: [DropReason; 2] = [DropReason::Unserved, DropReason::TooLarge];

/// Where a steering program sends frames.
#[derive(Clone, Copy)]
pub enum Target<'a> {
    /// To the socket of their queue, on one of these interfaces.
    Sockets(&'a [u32]),
    /// The same on one interface, each behind what its driver tells of it.
    SocketsWithPrefix(u32, Prefix),
    /// Out through a proxy's entry, which has this index.
    Proxy(u32),
}

/// What is put before each frame, in this order.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Prefix {
    /// Its [receive hints](super::hints).
    pub hints: bool,
    /// Its stripped VLAN tag. See [`Tags::Prefixed`](crate::vlan::Tags).
    pub tag: bool,
}

pub struct Steering {
    pub program: KernelProgram,
    maps: [KernelMap; 3],
}

/// Leaves the stripped tag of the frame in r6 in r7, as its prefix. It is zero if there is none.
fn ask_for_tag(code: &mut Assembler) {
    let untagged = code.label();
    code.set(7, 0).store(memory(10, -8, 8), Reg(7));
    code.copy(1, 6).address(2, 10, -4).address(3, 10, -2).kfunc(TAG_KFUNC);
    code.branch_sized(0, NotEqual, false, Imm(0), untagged).load(7, memory(10, -4, 4)).place(untagged);
}

/// Whether the kernel takes a program that asks this interface's driver for stripped tags.
pub fn can_ask_for_tags(interface: u32) -> bool {
    can_ask(interface, ask_for_tag)
}

/// Whether the kernel takes a program that is bound to this interface, and does this with the frame in r6.
pub fn can_ask(interface: u32, ask: fn(&mut Assembler)) -> bool {
    let mut code = Assembler::default();
    ask(code.copy(6, 1));
    code.set(0, Action::Pass as i32).exit();
    let (insns, kfuncs) = (code.finish(), Hints::KFUNCS.map(String::from).into());
    let probe = Relocated {
        name: "uxdp_probe".into(),
        license: LICENSE.into(),
        insns,
        kfuncs,
        ..Relocated::default()
    };
    KernelProgram::load_for(Some(interface), &probe, &[] as &[KernelMap], None).is_ok()
}

/// Returns `XDP_REDIRECT` if the frame's queue has a socket, and otherwise goes on.
fn to_sockets(code: &mut Assembler, interfaces: &[u32], prefix: Prefix) {
    let [found, unserved] = [(); 2].map(|()| code.label());
    code.load(2, memory(6, QUEUE_INDEX, 4));
    // On a bond the program runs for each slave. One that came later falls beyond the map's end.
    code.load(0, memory(6, INGRESS_IFINDEX, 4));
    for interface in interfaces {
        code.branch(0, Equal, Imm(*interface as i32), found).alu(Alu::Add, 2, Imm(MAX_QUEUES as i32));
    }
    code.place(found).map(1, SOCKETS).set(3, Action::Drop as i32).helper(REDIRECT_MAP);
    code.branch(0, NotEqual, Imm(Action::Redirect as i32), unserved);
    if prefix.hints {
        hints::ask(code);
    }
    if prefix.tag {
        ask_for_tag(code);
        code.copy(1, 6).set(2, -4).helper(ADJUST_HEAD).branch(0, NotEqual, Imm(0), unserved);
        code.load(1, memory(6, DATA, 4)).load(2, memory(6, DATA_END, 4));
        code.address(0, 1, 4).branch(0, Greater, Reg(2), unserved).store(memory(1, 0, 4), Reg(7));
    }
    if prefix.hints {
        hints::prepend(code, unserved);
    }
    code.set(0, Action::Redirect as i32).exit().place(unserved);
}

fn pass_if_open(code: &mut Assembler, theirs: Label) {
    code.map_value(1, IS_OPEN).load(0, memory(1, 0, 4)).branch(0, NotEqual, Imm(0), theirs);
}

fn count_and_drop(code: &mut Assembler, reason: DropReason) {
    let place = LOSSES.iter().position(|known| *known == reason).expect("a reason with a count") as i16;
    code.map_value(1, LOST).set(0, 1).atomic(Atomic::Add, false, memory(1, 8 * place, 8), 0);
    code.set(0, Action::Drop as i32).exit();
}

fn assemble(steer: Option<&Steer>, target: Target<'_>, fragments: bool) -> Assembler {
    let mut code = Assembler::default();
    let [theirs, too_large] = [(); 2].map(|()| code.label());
    code.copy(6, 1);
    if let Some(steer) = steer {
        select(&mut code, steer, fragments, theirs);
    }
    match target {
        Target::Sockets(interfaces) => to_sockets(&mut code, interfaces, Prefix::default()),
        Target::SocketsWithPrefix(interface, prefix) => to_sockets(&mut code, &[interface], prefix),
        Target::Proxy(_) => {}
    }
    pass_if_open(&mut code, theirs);
    if let Target::Proxy(entry) = target {
        if fragments {
            code.copy(1, 6).helper(GET_BUFF_LEN);
        } else {
            code.load(0, memory(6, DATA_END, 4)).load(1, memory(6, DATA, 4)).alu(Alu::Sub, 0, Reg(1));
        }
        code.branch(0, Greater, Imm(PROXY_FRAME as i32), too_large);
        disguise_for_proxy(&mut code);
        code.set(1, entry as i32).set(2, 0).helper(REDIRECT).exit();
        count_and_drop(code.place(too_large), DropReason::TooLarge);
    } else {
        count_and_drop(&mut code, DropReason::Unserved);
    }
    code.place(theirs).set(0, Action::Pass as i32).exit();
    code
}

impl Steering {
    /// Loads a program that has no sockets yet. Until [`Self::close`], `is_open` leaves the traffic to the kernel.
    pub fn load(steer: Option<&Steer>, target: Target<'_>, is_open: bool) -> io::Result<Self> {
        let (interfaces, device) = match target {
            Target::Sockets(interfaces) => (interfaces.len().max(1) as u32, None),
            Target::SocketsWithPrefix(interface, _) => (1, Some(interface)),
            Target::Proxy(_) => (1, None),
        };
        let specs = [
            MapSpec::new("uxdp_sockets", MapDef::new(MapKind::XskMap, 4, 4, interfaces * MAX_QUEUES)),
            MapSpec::new("uxdp_is_open", MapDef::new(MapKind::Array, 4, 4, 1)),
            MapSpec::new("uxdp_lost", MapDef::new(MapKind::Array, 4, 8 * LOSSES.len() as u32, 1)),
        ];
        let [sockets, open, lost] =
            specs.each_ref().map(|spec| KernelMap::create(spec, None).map_err(load_error));
        let maps = [sockets?, open?, lost?];
        maps[IS_OPEN].update(&[0; 4], &u32::from(is_open).to_ne_bytes(), 0)?;
        let load = |fragments| {
            let mut program = Relocated {
                name: STEERING.into(),
                license: LICENSE.into(),
                insns: assemble(steer, target, fragments).finish(),
                maps: specs.to_vec(),
                kfuncs: Hints::KFUNCS.map(String::from).into(),
                ..Relocated::default()
            };
            program.attach_type.fragments = fragments;
            KernelProgram::load_for(device, &program, &maps, None)
        };
        // Programs take fragments since Linux 5.18.
        Ok(Self { program: load(true).or_else(|_| load(false)).map_err(load_error)?, maps })
    }

    /// Has the frames of a queue go to a socket. `member` is the interface's place in the [`Target`].
    pub fn connect(&self, member: usize, queue: u32, socket: impl AsFd) -> io::Result<()> {
        self.maps[SOCKETS].store_fd(&(member as u32 * MAX_QUEUES + queue).to_ne_bytes(), socket)
    }

    /// Ends the bypass: from now on each selected frame goes to uxdp, or is dropped.
    pub fn close(&self) -> io::Result<()> {
        Ok(self.maps[IS_OPEN].update(&[0; 4], &0u32.to_ne_bytes(), 0)?)
    }

    /// Leaves new frames to the kernel. `queues` has each member's number of sockets.
    pub fn open(&self, queues: impl Iterator<Item = u32>) -> io::Result<()> {
        self.maps[IS_OPEN].update(&[0; 4], &1u32.to_ne_bytes(), 0)?;
        let mut slots =
            (0..).zip(queues).flat_map(|(member, count)| (member * MAX_QUEUES..).take(count as usize));
        Ok(slots.try_for_each(|slot: u32| self.maps[SOCKETS].delete(&slot.to_ne_bytes()))?)
    }

    /// How many frames it has dropped for each of [`LOSSES`].
    pub fn lost(&self) -> io::Result<[u64; LOSSES.len()]> {
        let mut counts = [0; LOSSES.len()];
        self.maps[LOST].lookup(&[0; 4], bytemuck::cast_slice_mut(&mut counts), 0)?;
        Ok(counts)
    }
}
