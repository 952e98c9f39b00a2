//! Runs XDP programs, as native code or in the checked interpreter, and provides their helpers.
//!
//! An [`Executable`] is a program that is bound to its maps, and a [`Runner`] runs one on a thread.
//! This crate is an implementation detail of `uxdp`.

pub mod arch;
mod checked;
pub mod clock;
mod code;
mod executable;
pub mod native;
mod network;
mod runner;
mod runtime;

pub use checked::{Event, Fault, INSTRUCTION_BUDGET, Interpreter, Search, Trace};
pub use code::{Code, Image, Line, Listing, image_after, on_new_image};
pub use executable::{
    CodeSource, CompiledFrom, Emit, Executable, Form, HotPath, Optimisation, Outline, Probed, Profile,
    Specialised, is_compiling,
};
pub use network::{NextHop, RouteCache, Routes};
pub use runner::{PinnedRunner, Runner};
pub use runtime::{Env, MAX_LOOPS, MAX_TAIL_CALLS, RANDOM_STEP, RANDOM_XOR, Services, edges, helpers};
