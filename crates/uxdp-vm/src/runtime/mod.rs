//! What a running program can reach: its environment, the helpers, its timers and its edge profile.

pub mod edges;
mod env;
pub mod helpers;
pub(crate) mod sandbox;
mod timers;

pub use env::{Env, MAX_LOOPS, MAX_TAIL_CALLS, RANDOM_STEP, RANDOM_XOR, Services};
