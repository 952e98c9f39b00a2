//! The interfaces that a stopped or dead uxdp has left a program on, for `list` and `doctor`.

use serde_json::Value;

pub struct Orphan {
    /// What has become of it, and what to do.
    pub found: String,
    pub remedy: String,
    /// Whether the kernel runs its program, so that the traffic is none the worse.
    pub is_running: bool,
    pub json: Value,
}

/// Those of this network namespace.
pub fn all() -> Vec<Orphan> {
    #[cfg(not(feature = "af-xdp"))]
    return Vec::new();
    #[cfg(feature = "af-xdp")]
    Vec::from_iter(uxdp_mirror::orphans().into_iter().map(|orphan| Orphan {
        found: orphan.to_string(),
        remedy: orphan.remedy(),
        is_running: orphan.state == uxdp::OnExit::Kernel,
        json: serde_json::json!(orphan),
    }))
}
