//! Carries the metadata of a passed frame to the host, where tc programs read it.
//!
//! A TAP device takes only bytes. So such a frame is written behind a header and its metadata, and an XDP program on
//! the device makes that metadata again.

use std::io;
use std::os::fd::OwnedFd;

use uxdp_core::asm::{Assembler, memory};
use uxdp_core::insn::Alu;
use uxdp_core::insn::Condition::{Greater, NotEqual};
use uxdp_core::insn::Operand::{Imm, Reg};
use uxdp_core::insn::helper::{ADJUST_HEAD, ADJUST_META};
use uxdp_core::kernel::{KernelMap, KernelProgram};
use uxdp_core::{Action, MIN_FRAME, Relocated};

use super::{Interface, LICENSE, load_error};

/// The header has the size of an Ethernet one. This many of its bytes are a secret, and its last is the metadata's length.
const SECRET: usize = 12;

/// The program on one TAP device.
pub struct Restorer {
    /// It keeps a frame from the wire from passing for one that has metadata.
    secret: [u8; SECRET],
    _link: OwnedFd,
}

fn assemble(secret: &[u8; SECRET]) -> Assembler {
    let mut code = Assembler::default();
    let end = code.label();
    code.copy(6, 1).load(1, memory(6, 0, 4)).load(2, memory(6, 4, 4));
    code.address(0, 1, MIN_FRAME as i32).branch(0, Greater, Reg(2), end);
    for (offset, word) in (0..).step_by(4).zip(secret.as_chunks().0) {
        code.load(0, memory(1, offset, 4)).branch_sized(
            0,
            NotEqual,
            false,
            Imm(i32::from_ne_bytes(*word)),
            end,
        );
    }
    code.load(7, memory(1, MIN_FRAME as i16 - 1, 1));
    code.copy(1, 6).address(2, 7, MIN_FRAME as i32).helper(ADJUST_HEAD);
    code.copy(1, 6).set(2, 0).alu(Alu::Sub, 2, Reg(7)).helper(ADJUST_META);
    code.place(end).set(0, Action::Pass as i32).exit();
    code
}

impl Restorer {
    /// Attaches it to a device of the calling thread's network namespace.
    pub fn attach(tap: &Interface) -> io::Result<Self> {
        if Interface::find(&tap.name).ok().is_none_or(|found| found.index != tap.index) {
            return Err(io::Error::other("the worker is in another network namespace"));
        }
        let mut secret = [0; SECRET];
        rustix::rand::getrandom(&mut secret, rustix::rand::GetRandomFlags::empty())?;
        let (name, license, insns) = ("uxdp_metadata".into(), LICENSE.into(), assemble(&secret).finish());
        let program = Relocated { name, license, insns, ..Relocated::default() };
        let program = KernelProgram::load(&program, &[] as &[KernelMap], None).map_err(load_error)?;
        Ok(Self { secret, _link: program.attach(tap.index, true)? })
    }

    /// What goes before this metadata.
    pub fn header(&self, metadata: &[u8]) -> [u8; MIN_FRAME] {
        let mut header = [0; MIN_FRAME];
        header[..SECRET].copy_from_slice(&self.secret);
        header[MIN_FRAME - 1] = metadata.len() as u8;
        header
    }
}
