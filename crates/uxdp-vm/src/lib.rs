//! What an XDP program sees while it runs: its environment and helpers, and the two ways to run
//! it, as native code or in the checked interpreter.
//!
//! This crate is an implementation detail of `uxdp`.

mod checked;
pub mod clock;
mod env;
pub mod helpers;
pub mod native;
mod network;
mod timers;
pub mod trail;

pub use checked::{Fault, INSTRUCTION_BUDGET, Interpreter};
pub use env::{Env, MAX_LOOPS, MAX_TAIL_CALLS, RANDOM_STEP, RANDOM_XOR, Services};
pub use network::{NextHop, Routes};
