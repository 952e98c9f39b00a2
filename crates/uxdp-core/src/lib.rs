//! From an ELF object to programs that the kernel has verified, and the frames that they run on.
//!
//! This crate is an implementation detail of `uxdp`.

/// Gives types a `Debug` that prints only their names, for those whose insides would be noise.
#[macro_export]
macro_rules! opaque_debug {
    ($($name:ident $(<$lifetime:lifetime>)?),*) => {$(
        impl std::fmt::Debug for $name $(<$lifetime>)? {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.debug_struct(stringify!($name)).finish_non_exhaustive()
            }
        }
    )*};
}

mod action;
pub mod asm;
pub mod btf;
mod buffer;
mod burst;
pub mod chain;
pub mod checksum;
mod elf;
mod error;
mod extension;
mod frame;
mod hints;
pub mod insn;
pub mod kernel;
pub mod netlink;
pub mod placement;
mod program;
mod text;
mod verdicts;

pub use action::{Action, Tally};
pub use btf::{FunctionInfo, LineInfo};
pub use buffer::{BurstBuffer, Line};
pub use burst::{Burst, Packet};
pub use elf::{
    Global, MAX_OBJECT_SIZE, Meaning, Member, ObjectFile, Origins, Skipped, Symbols, earlier_names,
    kernel_config, kfunc_name,
};
pub use error::{Error, LoadError, PortError, Rejection, Result};
pub use extension::{DISPATCHER, Part};
pub use frame::*;
pub use hints::{BurstHints, HintReader, Hints};
pub use program::*;
pub use text::{Namesakes, Plain, name_list, unnumbered};
