//! Finds what each register and spill slot may point to.
//!
//! The verifier has proved that a number is never dereferenced, so a number that merges with a
//! pointer takes nothing away from what is known of the pointer. It has not looked at dead code,
//! which may hold anything: there the analysis must merely not fail.

mod graph;
mod state;
mod value;

pub use graph::{Activation, Code, Graph, Point};
pub use state::State;
pub use value::{Abstract, Detail, Kinds, Maps};
