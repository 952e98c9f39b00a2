//! What each helper may change, besides the buffers that its signature lets it write.

use super::Helper;

/// The widest thing that a helper changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    /// Nothing, or only the runner's clocks and random numbers.
    None,
    /// The frame: its bytes, its ends or where it is to go.
    Frame,
    /// What other packets or the control plane can see: a map, a lock, a timer or the log.
    Shared,
}

impl Helper {
    /// Its effect. Those that run other code of the program have none of their own.
    pub fn effect(self) -> Effect {
        use Helper::*;
        match self {
            Time | BootTime | TaiTime | CoarseTime | Jiffies | Random | Cpu | NumaNode | CsumDiff
            | FibLookup | CheckMtu | Strtol | Strtoul | Strncmp | Snprintf | MapPeek | RingQuery
            | BufferLen | LoadBytes | MakeCookie4 | MakeCookie6 | CheckCookie4 | CheckCookie6 | IterNew
            | IterNext | IterDestroy | DynptrFromXdp | DynptrRead | DynptrData | DynptrSlice
            | DynptrSliceMut | DynptrAdjust | DynptrIsNull | DynptrIsReadOnly | DynptrSize | DynptrClone
            | RxTimestamp | RxHash | RxVlanTag | RcuReadLock | RcuReadUnlock | TailCall | Loop | ForEach => {
                Effect::None
            }
            AdjustHead | AdjustMeta | AdjustTail | PullData | StoreBytes | Redirect | RedirectMap => {
                Effect::Frame
            }
            // A lookup marks an LRU's entry as used, and a dynptr may lead into a map or a ring.
            MapLookup | MapLookupPerCpu | MapUpdate | MapDelete | MapPush | MapPop | SpinLock
            | SpinUnlock | TracePrintk | TraceVprintk | PerfEventOutput | RingOutput | RingReserve
            | RingSubmit | RingDiscard | TimerInit | TimerSetCallback | TimerStart | TimerCancel
            | DynptrFromMem | DynptrWrite | DynptrCopy | DynptrMemset | RingReserveDynptr
            | RingSubmitDynptr | RingDiscardDynptr => Effect::Shared,
        }
    }
}
