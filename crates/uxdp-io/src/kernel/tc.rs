//! uxdp's traffic-control filters, and their small programs.

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use netlink_bindings::tc::{self, Tcmsg};
use uxdp_core::asm::{Assembler, memory};
use uxdp_core::insn::Alu;
use uxdp_core::insn::Condition::{Equal, NotEqual};
use uxdp_core::insn::Operand::{Imm, Reg};
use uxdp_core::insn::helper::{CHECK_MTU, REDIRECT, SKB_VLAN_PUSH};
use uxdp_core::kernel::{KernelMap, KernelProgram, sys};
use uxdp_core::{AttachType, Hook, Relocated};

use super::{LICENSE, Netlink, load_error, network_order};
use crate::OnExit;

/// A classifier's verdicts: the frame is not its business, or it ends here.
const CONTINUE: i32 = -1;
const STOLEN: i32 = 4;
/// Fields of `struct __sk_buff`.
const MARK: i16 = 8;
const VLAN_PRESENT: i16 = 20;
const INGRESS_IFINDEX: i16 = 36;
/// Tells a frame that was passed from one that is new to [`divert`].
const PASSED: i32 = 0x7578_6470;

/// The priority and the handle of uxdp's one filter, which spell "ux".
const OURS: u32 = 0x7578;
const ATTACH_TCX_INGRESS: u32 = 46;

/// Which way frames go when they meet a filter.
#[derive(Clone, Copy)]
pub enum Direction {
    Ingress = 0xfff2,
    Egress = 0xfff3,
}

fn filter_header(index: u32, direction: Direction) -> Tcmsg {
    let (parent, every_protocol) = (0xffff_0000 | direction as u32, (libc::ETH_P_ALL as u16).to_be());
    Tcmsg {
        ifindex: index as i32,
        handle: OURS,
        parent,
        info: OURS << 16 | u32::from(every_protocol),
        ..Default::default()
    }
}

fn load(code: Assembler) -> io::Result<KernelProgram> {
    let attach_type = AttachType { hook: Hook::Classifier, fragments: false };
    let (name, license) = ("uxdp_relay".into(), LICENSE.into());
    let program = Relocated { name, license, insns: code.finish(), attach_type, ..Relocated::default() };
    KernelProgram::load(&program, &[] as &[KernelMap], None).map_err(load_error)
}

/// A filter that keeps an interface closed while its hook has no program.
pub(super) struct Blockade<'a>(&'a Netlink, u32);

impl Drop for Blockade<'_> {
    fn drop(&mut self) {
        // If this fails, the frames that are still on their way are a few microseconds' worth.
        _ = uxdp_core::kernel::wait_for_programs();
        self.0.clear_filter(self.1);
    }
}

impl Netlink {
    /// Has an interface's new frames go out through `tap`, before any other tc program can end their
    /// way. Returns the link that holds the filter, unless the filter outlasts the process.
    pub(super) fn divert(&self, index: u32, tap: u32, on_exit: OnExit) -> io::Result<Option<OwnedFd>> {
        const FIRST: u32 = 1 << 3;
        if on_exit == OnExit::Open {
            let program = load(divert(tap, on_exit))?;
            let mut attribute = [program.as_fd().as_raw_fd() as u32, index, ATTACH_TCX_INGRESS, FIRST];
            // SAFETY: the attribute holds no address. Before Linux 6.6 there is no tcx, and this fails.
            if let Ok(link) = unsafe { sys::bpf_open(sys::LINK_CREATE, &mut attribute) } {
                self.clear_filter(index);
                return Ok(Some(link));
            }
        }
        if self.has_earlier_filter(index)? {
            let remedy = format!(
                "remove it, give it a priority above {OURS}, or use `--on-exit open` on Linux 6.6 or later"
            );
            return Err(io::Error::other(format!(
                "another tc program would take frames before uxdp's filter; {remedy}"
            )));
        }
        self.set_filter(index, Direction::Ingress, divert(tap, on_exit)).map(|()| None)
    }

    fn has_earlier_filter(&self, index: u32) -> io::Result<bool> {
        const PROG_QUERY: u32 = 16;
        const COUNT: usize = 6;
        let mut query = [0; 16];
        query[..2].copy_from_slice(&[index, ATTACH_TCX_INGRESS]);
        // SAFETY: the attribute has the query's whole size, and holds no address.
        let mut found = unsafe { sys::bpf(PROG_QUERY, &mut query) }.is_ok() && query[COUNT] > 0;
        let all = Tcmsg { handle: 0, info: 0, ..filter_header(index, Direction::Ingress) };
        let request = tc::Request::new().op_gettfilter_dump(&all);
        self.socket.each(&request, |(filter, _)| found |= filter.info >> 16 < OURS)?;
        Ok(found)
    }

    /// Installs a classifier as uxdp's filter, in place of any earlier one.
    pub(super) fn set_filter(&self, index: u32, direction: Direction, code: Assembler) -> io::Result<()> {
        self.add_filter(index, direction, code, false)
    }

    /// Has every frame that comes in through a device go out through it. Unlike a classifier's
    /// redirect, `mirred` marks a frame on every kernel so that generic XDP leaves it alone.
    pub(super) fn reflect(&self, index: u32) -> io::Result<()> {
        let mut matches_all = Assembler::default();
        matches_all.set(0, -1).exit();
        self.add_filter(index, Direction::Ingress, matches_all, true)
    }

    fn add_filter(
        &self,
        index: u32,
        direction: Direction,
        code: Assembler,
        reflects: bool,
    ) -> io::Result<()> {
        const DIRECT_ACTION: u32 = 1;
        const EGRESS_REDIRECT: u32 = 1;
        let program = load(code)?;
        let clsact =
            Tcmsg { ifindex: index as i32, handle: 0xffff_0000, parent: 0xffff_fff1, ..Default::default() };
        let mut request = tc::Request::new().set_create().set_excl().op_newqdisc_do(&clsact);
        request.encode().push_kind(c"clsact");
        match self.socket.change(&request) {
            Err(error) if error.errno != rustix::io::Errno::EXIST => return Err(error.into()),
            _ => {}
        }

        let mut request = tc::Request::new().set_change().op_newtfilter_do(&filter_header(index, direction));
        let options = request
            .encode()
            .nested_options_bpf()
            .push_fd(program.as_fd().as_raw_fd() as u32)
            .push_name(c"uxdp");
        if reflects {
            // A `struct tc_mirred`: five words that all actions have, then what to do and where.
            let parameters = [0, 0, STOLEN as u32, 0, 0, EGRESS_REDIRECT, index];
            // The kernel numbers actions from 1, and the bindings from 0.
            let actions = options.array_act().entry_nested().end_nested();
            drop(
                actions.entry_nested().nested_options_mirred().push_parms(bytemuck::cast_slice(&parameters)),
            );
        } else {
            drop(options.push_flags(DIRECT_ACTION));
        }
        Ok(self.socket.change(&request)?)
    }

    /// Has an interface drop all that gets past its XDP hook, for as long as the result lives.
    pub(super) fn block(&self, index: u32) -> io::Result<Blockade<'_>> {
        const SHOT: i32 = 2;
        let mut code = Assembler::default();
        code.set(0, SHOT).exit();
        self.set_filter(index, Direction::Ingress, code).map(|()| Blockade(self, index))
    }

    /// Removes uxdp's ingress filter, if there is one.
    pub(super) fn clear_filter(&self, index: u32) {
        let mut request = tc::Request::new().op_deltfilter_do(&filter_header(index, Direction::Ingress));
        request.encode().push_kind(c"bpf");
        // It fails if there is none.
        _ = self.socket.change(&request);
    }

    /// Has a device take frames at once, with no qdisc that could hold or drop them.
    pub(super) fn remove_qdisc(&self, index: u32) -> io::Result<()> {
        let root = Tcmsg { ifindex: index as i32, parent: u32::MAX, ..Default::default() };
        let mut request = tc::Request::new().set_change().op_newqdisc_do(&root);
        request.encode().push_kind(c"noqueue");
        Ok(self.socket.change(&request)?)
    }
}

/// A classifier that sends an interface's new frames out through `tap`. Once that is gone,
/// `on_exit` says what becomes of them.
fn divert(tap: u32, on_exit: OnExit) -> Assembler {
    let mut code = Assembler::default();
    let [new, theirs] = [(); 2].map(|()| code.label());
    code.load(0, memory(1, MARK, 4)).branch(0, NotEqual, Imm(PASSED), new);
    code.set(0, 0).store(memory(1, MARK, 4), Reg(0)).jump(theirs).place(new);
    if on_exit == OnExit::Open {
        // The only helper that tells whether a device exists.
        code.store(memory(10, -4, 4), Imm(0)).set(2, tap as i32).address(3, 10, -4).set(4, 0).set(5, 0);
        code.helper(CHECK_MTU).branch_sized(0, Equal, false, Imm(-libc::ENODEV), theirs);
    }
    code.set(1, tap as i32).set(2, 0).helper(REDIRECT).exit();
    code.place(theirs).set(0, CONTINUE).exit();
    code
}

/// A classifier that moves the frames which came in through `tap` to the ingress of `interface`.
/// `is_diverted` says that they must get past a [`divert`] there.
pub fn to_host(tap: u32, interface: u32, is_diverted: bool) -> Assembler {
    const INGRESS: i32 = 1;
    let mut code = Assembler::default();
    let other = code.label();
    code.load(0, memory(1, INGRESS_IFINDEX, 4)).branch(0, NotEqual, Imm(tap as i32), other);
    if is_diverted {
        code.set(0, PASSED).store(memory(1, MARK, 4), Reg(0));
    }
    code.set(1, interface as i32).set(2, INGRESS).helper(REDIRECT).exit();
    code.place(other).set(0, CONTINUE).exit();
    code
}

/// A classifier for a proxy device's egress. Frames from the wire get the two tags of
/// [`Tags::Enveloped`](crate::vlan::Tags), after `prepare`. What local sockets send goes out through `wire`, or nowhere.
pub fn envelope(wire: Option<u32>, prepare: Option<impl FnOnce(&mut Assembler)>) -> Assembler {
    let mut code = Assembler::default();
    let [local, has_own] = [(); 2].map(|()| code.label());
    let push_tag = |code: &mut Assembler| {
        code.copy(1, 6).alu(Alu::Move, 2, network_order(0x8100)).copy(3, 7).helper(SKB_VLAN_PUSH);
    };
    code.copy(6, 1).load(0, memory(6, INGRESS_IFINDEX, 4)).branch(0, Equal, Imm(0), local);
    if let Some(prepare) = prepare {
        prepare(&mut code);
    }
    code.load(7, memory(6, VLAN_PRESENT, 4)).branch(7, NotEqual, Imm(0), has_own);
    push_tag(&mut code);
    // This moves the other tag into the frame. It also hides IPv4 fragments, which DPDK would have
    // its packet socket reassemble.
    push_tag(code.place(has_own));
    code.set(0, CONTINUE).exit().place(local);
    match wire {
        Some(wire) => code.set(1, wire as i32).set(2, 0).helper(REDIRECT).exit(),
        None => code.set(0, STOLEN).exit(),
    };
    code
}
