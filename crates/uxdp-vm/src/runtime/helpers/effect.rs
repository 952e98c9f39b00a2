//! What each helper may change, besides the buffers that its signature lets it write.

use super::Helper;

impl Helper {
    /// Whether it changes what other packets or the control plane can see: a map, a lock, a timer or the log.
    /// Those that run other code of the program change nothing themselves.
    pub fn changes_shared_state(self) -> bool {
        use Helper::*;
        match self {
            Time | BootTime | TaiTime | CoarseTime | Jiffies | Random | Cpu | NumaNode | CsumDiff
            | FibLookup | CheckMtu | Strtol | Strtoul | Strncmp | Snprintf | MapPeek | RingQuery
            | BufferLen | LoadBytes | MakeCookie4 | MakeCookie6 | CheckCookie4 | CheckCookie6 | IterNew
            | IterNext | IterDestroy | DynptrFromXdp | DynptrRead | DynptrData | DynptrSlice
            | DynptrSliceMut | DynptrAdjust | DynptrIsNull | DynptrIsReadOnly | DynptrSize | DynptrClone
            | RxTimestamp | RxHash | RxVlanTag | RcuReadLock | RcuReadUnlock | TailCall | Loop | ForEach => {
                false
            }
            // These change only the frame.
            AdjustHead | AdjustMeta | AdjustTail | PullData | StoreBytes | Redirect | RedirectMap => false,
            // A lookup marks an LRU's entry as used, and a dynptr may lead into a map or a ring.
            MapLookup | MapLookupPerCpu | MapUpdate | MapDelete | MapPush | MapPop | SpinLock
            | SpinUnlock | TracePrintk | TraceVprintk | PerfEventOutput | RingOutput | RingReserve
            | RingSubmit | RingDiscard | TimerInit | TimerSetCallback | TimerStart | TimerCancel
            | DynptrFromMem | DynptrWrite | DynptrCopy | DynptrMemset | RingReserveDynptr
            | RingSubmitDynptr | RingDiscardDynptr => true,
        }
    }
}
