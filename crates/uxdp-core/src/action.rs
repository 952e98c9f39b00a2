//! Verdicts, and their counts in a burst.

use std::fmt;

/// A program's verdict: `enum xdp_action`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Action {
    /// Drop, as an error. Any return value that is no action counts as this.
    #[doc(alias = "XDP_ABORTED")]
    Aborted,
    /// Drop.
    #[doc(alias = "XDP_DROP")]
    Drop,
    /// Hand to the host's network stack.
    #[doc(alias = "XDP_PASS")]
    Pass,
    /// Send back through the port that received it.
    #[doc(alias = "XDP_TX")]
    Tx,
    /// Send to the target of the last redirect helper.
    #[doc(alias = "XDP_REDIRECT")]
    Redirect,
}

impl Action {
    /// Every action, in the order of its return value.
    pub const ALL: &[Self] = &[Self::Aborted, Self::Drop, Self::Pass, Self::Tx, Self::Redirect];

    /// The action for a program's return value.
    #[inline]
    pub fn from_code(code: u32) -> Self {
        Self::ALL.get(code as usize).copied().unwrap_or(Self::Aborted)
    }

    /// The name in lower case, such as `tx`.
    pub fn name(self) -> &'static str {
        ["aborted", "drop", "pass", "tx", "redirect"][self as usize]
    }
}

impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// How many frames of a burst had each return value: one byte for each action, then one for all
/// other values. Compiled code adds it up as it goes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(transparent)]
pub struct Tally(u64);

impl Tally {
    #[doc(hidden)]
    pub const INVALID: u32 = 5;

    /// A hot path adds this for each frame that leaves it.
    #[doc(hidden)]
    pub const SIDE_EXIT: u64 = 1 << 56;

    #[doc(hidden)]
    #[inline]
    pub fn take_side_exits(&mut self) -> usize {
        let count = self.0 / Self::SIDE_EXIT;
        self.0 %= Self::SIDE_EXIT;
        count as usize
    }

    #[doc(hidden)]
    pub fn add(&mut self, code: u32) {
        self.0 += 1 << (8 * code.min(Self::INVALID));
    }

    #[doc(hidden)]
    #[inline]
    pub fn merge(&mut self, other: Self) {
        self.0 += other.0;
    }

    /// How many frames had this action.
    #[inline]
    pub fn count(self, action: Action) -> usize {
        let counts = self.0.to_le_bytes();
        usize::from(
            counts[action as usize]
                + if action == Action::Aborted { counts[Self::INVALID as usize] } else { 0 },
        )
    }
}
