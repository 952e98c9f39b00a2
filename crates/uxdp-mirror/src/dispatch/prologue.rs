//! The prologue, which is put before a program's own instructions in the kernel.
//!
//! While uxdp is the owner, it sends each frame to the workers. Otherwise it counts the frame, and falls into the
//! program. It makes the kernel the owner if a frame has no socket, or if frames wait while the whole process stands still.

use std::time::Duration;

use rustix::time::{ClockId, clock_getres};
use uxdp_core::asm::{Assembler, Label, memory};
use uxdp_core::insn::Condition::{Equal, Greater, GreaterOrEqual, Less, NotEqual};
use uxdp_core::insn::Operand::{Imm, Reg};
use uxdp_core::insn::helper::{CPU, GET_BUFF_LEN, JIFFIES, LOOKUP, REDIRECT, REDIRECT_MAP};
use uxdp_core::insn::{Access, Alu, Atomic};
use uxdp_core::{Action, Relocated};
use uxdp_dataplane::switch::layout::{self, queue};
use uxdp_io::{PROXY_FRAME, Steer, disguise_for_proxy, select};

use super::{ALIVE, INGRESS_IFINDEX, LOOPBACK, QUEUE_INDEX, target};
use crate::record::FLAGS;

/// For how long frames may wait for a worker that takes none. A container that is throttled stands still for half as long.
const STALL: Duration = Duration::from_millis(200);
/// The same once their ring is nearly full. It spans several heartbeats.
const STALL_IN_FLOOD: Duration = Duration::from_millis(12);

/// The maps that it adds after the program's own, in this order.
pub const MAPS: usize = 4;
const SOCKETS: usize = 0;
const TARGETS: usize = 1;
const SWITCH: usize = 2;
const RECORD: usize = 3;

/// Its registers: the context, the interface's target, the queue's number and then its slot, and the queue's state.
const CONTEXT: usize = 6;
const TARGET: usize = 7;
const QUEUE: usize = 8;
const STATE: usize = 9;

fn field(base: usize, offset: usize, bytes: u32) -> Access {
    memory(base, offset as i16, bytes)
}

fn in_jiffies(time: Duration) -> i32 {
    let tick = clock_getres(ClockId::MonotonicCoarse).tv_nsec.max(1) as u128;
    // The first tick may come at once.
    time.as_nanos().div_ceil(tick).max(2) as i32
}

struct Prologue {
    code: Assembler,
    /// The index of its first map.
    first_map: usize,
    /// Where it goes for a frame that no worker would get.
    unserved: Label,
}

impl Prologue {
    fn switch(&mut self, reg: usize) -> &mut Assembler {
        self.code.map_value(reg, self.first_map + SWITCH)
    }

    /// Finds the frame's target and its queue's state, and notes the CPU there.
    fn find_queue(&mut self) {
        let (has_queue, unserved) = (self.code.label(), self.unserved);
        let code = &mut self.code;
        code.load(0, memory(CONTEXT, INGRESS_IFINDEX, 4)).store(memory(10, -4, 4), Reg(0));
        code.map(1, self.first_map + TARGETS).address(2, 10, -4).helper(LOOKUP).branch(
            0,
            Equal,
            Imm(0),
            unserved,
        );
        // A proxy device has one queue for all.
        code.copy(TARGET, 0).set(QUEUE, 0).load(1, memory(TARGET, target::SOCKETS, 4)).branch(
            1,
            Equal,
            Imm(0),
            has_queue,
        );
        code.load(QUEUE, memory(CONTEXT, QUEUE_INDEX, 4))
            .branch(QUEUE, GreaterOrEqual, Reg(1), unserved)
            .place(has_queue);
        code.load(1, memory(TARGET, target::FIRST_STATE, 4)).alu(Alu::Add, 1, Reg(QUEUE));
        code.branch(1, GreaterOrEqual, Imm(layout::MAX_QUEUES as i32), unserved).alu(
            Alu::Mul,
            1,
            Imm(layout::QUEUE_SIZE as i32),
        );
        self.switch(STATE).alu(Alu::Add, STATE, Imm(layout::QUEUES as i32)).alu(Alu::Add, STATE, Reg(1));
        self.code.helper(CPU).store(field(STATE, queue::CPU, 4), Reg(0));
    }

    /// Leaves in r3 for how many jiffies the word in r1 has been what it is, by the state at `seen`. r0 has the jiffies.
    fn age(&mut self, seen: usize, on_change: impl FnOnce(&mut Assembler)) {
        let (code, since) = (&mut self.code, field(STATE, seen + queue::SINCE, 8));
        let same = code.label();
        code.load(2, field(STATE, seen, 4)).branch(1, Equal, Reg(2), same);
        on_change(code.store(field(STATE, seen, 4), Reg(1)).store(since, Reg(0)));
        code.place(same).copy(3, 0).load(2, since).alu(Alu::Sub, 3, Reg(2));
    }

    /// Raises the alarm if the queue's worker has stalled. If nothing in the process runs to answer it, the kernel takes over.
    fn watch_for_stall(&mut self) {
        const HEARTBEAT_AGE: usize = 4;
        const SHARED: usize = 5;
        let ([has_patience, is_served], unserved) = ([(); 2].map(|()| self.code.label()), self.unserved);
        self.code.helper(JIFFIES);
        self.switch(SHARED).load(1, field(SHARED, layout::HEARTBEAT, 4));
        self.age(queue::HEARTBEAT_SEEN, |_| {});
        self.code.copy(HEARTBEAT_AGE, 3).load(1, field(STATE, queue::PROGRESS, 4));
        let waiting = field(STATE, queue::WAITING, 4);
        self.age(queue::PROGRESS_SEEN, |code| _ = code.store(waiting, Imm(0)));

        let code = &mut self.code;
        code.load(1, waiting).alu(Alu::Add, 1, Imm(1)).store(waiting, Reg(1));
        code.set(0, in_jiffies(STALL)).load(2, memory(TARGET, target::NEARLY_FULL, 4)).branch(
            1,
            Less,
            Reg(2),
            has_patience,
        );
        code.set(0, in_jiffies(STALL_IN_FLOOD)).place(has_patience).branch(3, Less, Reg(0), is_served);
        code.store(field(SHARED, layout::ALARM, 4), Imm(1)).branch(HEARTBEAT_AGE, Less, Reg(0), is_served);
        code.store(field(SHARED, layout::HAS_STALLED, 4), Imm(1)).jump(unserved).place(is_served);
    }

    /// Jumps to `gone` unless the process lives. Its socket leaves the map when it closes, however that comes about.
    fn require_process(&mut self, gone: Label) {
        self.code
            .store(memory(10, -4, 4), Imm(ALIVE as i32))
            .map(1, self.first_map + SOCKETS)
            .address(2, 10, -4);
        self.code.helper(LOOKUP).branch(0, Equal, Imm(0), gone);
    }

    fn redirect(&mut self) {
        let ([to_proxy, too_large], unserved) = ([(); 2].map(|()| self.code.label()), self.unserved);
        let code = &mut self.code;
        code.load(1, memory(TARGET, target::SOCKETS, 4)).branch(1, Equal, Imm(0), to_proxy);
        code.load(2, memory(TARGET, target::FIRST, 4)).alu(Alu::Add, 2, Reg(QUEUE));
        code.map(1, self.first_map + SOCKETS).set(3, 0).helper(REDIRECT_MAP);
        code.branch(0, NotEqual, Imm(Action::Redirect as i32), unserved).exit().place(to_proxy);
        self.require_process(unserved);
        let code = &mut self.code;
        code.copy(1, CONTEXT).helper(GET_BUFF_LEN).branch(0, Greater, Imm(PROXY_FRAME as i32), too_large);
        disguise_for_proxy(code);
        code.load(1, memory(TARGET, target::FIRST, 4)).set(2, 0).helper(REDIRECT).exit().place(too_large);
        self.switch(1).set(0, 1).atomic(Atomic::Add, false, field(1, layout::TOO_LARGE, 8), 0);
        self.code.set(0, Action::Drop as i32).exit();
    }

    /// Counts a frame for the program, unless the interface was to be open or closed once the process is gone.
    fn leave_to_kernel(&mut self) {
        let [gone, counted] = [(); 2].map(|()| self.code.label());
        self.switch(STATE).load(TARGET, field(STATE, layout::AFTERWARDS, 4)).branch(
            TARGET,
            Equal,
            Imm(0),
            counted,
        );
        self.require_process(gone);
        let (code, count) = (&mut self.code, field(STATE, layout::PACKETS, 8));
        code.jump(counted).place(gone).copy(0, TARGET).exit().place(counted);
        code.helper(CPU).alu(Alu::And, 0, Imm(layout::CPUS as i32 - 1)).alu(
            Alu::Mul,
            0,
            Imm(layout::CPU_SIZE as i32),
        );
        code.alu(Alu::Add, STATE, Reg(0)).load(0, count).alu(Alu::Add, 0, Imm(1)).store(count, Reg(0));
    }
}

/// The program with the prologue before it. It needs the program's maps, and then the prologue's.
pub fn combine(program: &Relocated, steer: Option<&Steer>) -> Relocated {
    let (mut code, first_map) = (Assembler::default(), program.maps.len());
    let [unserved, not_ours, original] = [(); 3].map(|()| code.label());
    // Only a frame that is new to the hook may leave the kernel: not one in a tail call, or in a test run. The flags
    // also keep a program in the kernel that has moved there.
    code.copy(CONTEXT, 1).map_value(1, first_map + RECORD).load(0, field(1, FLAGS, 4)).branch(
        0,
        NotEqual,
        Imm(0),
        original,
    );
    code.load(0, memory(CONTEXT, INGRESS_IFINDEX, 4)).branch(0, Equal, Imm(LOOPBACK), original);
    if let Some(steer) = steer {
        let [unselected, selected] = [(); 2].map(|()| code.label());
        select(&mut code, steer, program.attach_type.fragments, unselected);
        code.jump(selected).place(unselected).set(0, Action::Pass as i32).exit().place(selected);
    }
    let mut prologue = Prologue { code, first_map, unserved };
    prologue.find_queue();
    prologue.switch(1).load(0, field(1, layout::IS_UXDP, 4)).branch(0, Equal, Imm(0), not_ours);
    prologue.watch_for_stall();
    prologue.redirect();
    prologue.code.place(unserved);
    // Tested first, because all CPUs share that cache line.
    prologue.switch(1).load(0, field(1, layout::IS_UXDP, 4)).branch(0, Equal, Imm(0), not_ours);
    prologue.code.store(field(1, layout::IS_UXDP, 4), Imm(0)).place(not_ours);
    prologue.leave_to_kernel();
    prologue.code.place(original).copy(1, CONTEXT);
    program.behind(prologue.code)
}
