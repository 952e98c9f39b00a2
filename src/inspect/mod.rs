//! What a profiler, in this process or another, needs from running workers. `uxdp-profile` builds on this.

mod images;
mod paths;
mod phase;

pub(crate) use images::Linked;
pub use images::{Image, Line, Listing, image_after, on_new_image};
pub use paths::{Counted, Host, Trails, count_paths, count_paths_of_frames};
pub(crate) use phase::Marker;
pub use phase::Phase;
pub use uxdp_io::Histogram;
pub use uxdp_vm::native::{column, symbol};
pub use uxdp_vm::trail::{MAX_PATHS, Turn};
