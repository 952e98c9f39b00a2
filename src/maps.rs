//! Maps, for the control plane.
//!
//! Handles are owned and clone cheaply. Any thread may use one while programs run. Reads return
//! copies, never references into memory that workers write.

pub use uxdp_maps::{MapKind, possible_cpus};

pub use crate::load::maps::events::{Event, Events};
pub use crate::load::maps::typed::{Array, BloomFilter, HashMap, LpmTrie, PerCpuArray, PerCpuHashMap, Queue};
pub use crate::load::maps::{Map, UpdateFlags};
