//! The helpers and kfuncs that uxdp provides.
//!
//! One table gives each its signature and its implementation. The interpreter checks arguments
//! against the signature, and the compiler learns from it which bytes a call can touch.

mod call;
mod dynptr;
mod effect;
mod events;
mod maps;
mod packet;
mod print;
mod support;
mod syncookie;
mod system;
#[cfg(test)]
mod tests;
mod text;

pub(crate) use dynptr::Dynptr;

pub use support::{check_support, without_refused};
use uxdp_core::Relocated;
use uxdp_core::insn::{Op, POISON, helper_name};

use crate::Env;
use call::Call;

/// How many bytes a pointer argument covers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Len {
    /// A key of the map in the first argument.
    Key,
    /// A value of the map in the first argument.
    Value,
    /// Always this many.
    Fixed(u32),
    /// As many as the argument with this index says.
    Arg(usize),
}

/// What a helper expects in one argument.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arg {
    /// Any number.
    Scalar,
    /// The `struct xdp_md *`.
    Context,
    /// The context, which the engine adds because the program does not pass it.
    Frame,
    /// A map.
    Map,
    /// Memory that it reads.
    In(Len),
    /// Memory that it may read and write.
    Out(Len),
    /// Like `Out`, but it may return or keep the address. It may be null.
    Kept(Len),
    /// A string that ends with a zero byte.
    String,
    /// A `struct bpf_dynptr` that some helper made.
    Dynptr,
    /// Room for a `struct bpf_dynptr`.
    NewDynptr,
    /// A record that was reserved in a ring buffer.
    Record,
    /// A value's `struct bpf_spin_lock`.
    Lock,
    /// A value's `struct bpf_timer`.
    Timer,
    /// A function of the program.
    Callback,
}

impl Arg {
    /// The bytes that the helper touches during the call only, and whether it may write them.
    pub fn borrows(self) -> Option<(Len, bool)> {
        match self {
            Self::In(len) => Some((len, false)),
            Self::Out(len) => Some((len, true)),
            Self::Dynptr | Self::NewDynptr => Some((Len::Fixed(size_of::<Dynptr>() as u32), true)),
            _ => None,
        }
    }
}

/// What a helper returns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Returns {
    /// A number.
    Scalar,
    /// A value or an inner map of the first argument, or null.
    Element,
    /// A ring buffer's record, or null.
    Record,
    /// A pointer into a dynptr's memory or into a buffer, or null.
    Slice,
    /// Its first argument, or null.
    FirstArgument,
}

/// A helper, as compiled code calls it.
pub type Entry = unsafe extern "C" fn(u64, u64, u64, u64, u64, *mut Env) -> u64;

macro_rules! helpers {
    ($($number:literal $variant:ident $name:literal ($($arg:expr),*) $(-> $returns:ident)? = $function:path;)*) => {
        /// A helper or kfunc.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum Helper {
            $(#[doc = concat!("`bpf_", $name, "`")] $variant,)*
        }

        impl Helper {
            /// Every one that uxdp provides.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// The kernel's name.
            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => concat!("bpf_", $name),)* }
            }

            /// The kernel's number, or zero for a kfunc.
            pub fn number(self) -> i32 {
                match self { $(Self::$variant => $number,)* }
            }

            /// The arguments.
            #[inline(always)]
            pub fn args(self) -> &'static [Arg] {
                use {Arg::*, Len::{Arg as Sized, Fixed, Key, Value}};
                match self { $(Self::$variant => &[$($arg),*],)* }
            }

            /// The result.
            pub fn returns(self) -> Returns {
                match self { $(Self::$variant => [$(Returns::$returns,)? Returns::Scalar][0],)* }
            }

            /// The implementation. Its caller must pass what [`Self::args`] describes.
            pub fn entry(self) -> Entry {
                match self {
                    $(Self::$variant => {
                        unsafe extern "C" fn entry(a: u64, b: u64, c: u64, d: u64, e: u64, env: *mut Env) -> u64 {
                            // SAFETY: the verifier or the interpreter has checked the arguments.
                            call::encode($function(unsafe { Call::new(Helper::$variant, [a, b, c, d, e], env) }))
                        }
                        entry
                    })*
                }
            }
        }
    };
}

helpers! {
    1 MapLookup "map_lookup_elem" (Map, In(Key)) -> Element = maps::lookup;
    2 MapUpdate "map_update_elem" (Map, In(Key), In(Value), Scalar) = maps::update;
    3 MapDelete "map_delete_elem" (Map, In(Key)) = maps::delete;
    5 Time "ktime_get_ns" () = system::time::<0>;
    6 TracePrintk "trace_printk" (In(Sized(1)), Scalar, Scalar, Scalar, Scalar) = print::trace_printk;
    7 Random "get_prandom_u32" () = system::random;
    8 Cpu "get_smp_processor_id" () = system::cpu;
    12 TailCall "tail_call" (Context, Map, Scalar) = system::by_engine;
    23 Redirect "redirect" (Scalar, Scalar, Frame) = packet::redirect;
    25 PerfEventOutput "perf_event_output" (Context, Map, Scalar, In(Sized(4)), Scalar) = events::perf_output;
    28 CsumDiff "csum_diff" (In(Sized(1)), Scalar, In(Sized(3)), Scalar, Scalar) = packet::csum_diff;
    42 NumaNode "get_numa_node_id" () = system::numa_node;
    44 AdjustHead "xdp_adjust_head" (Context, Scalar) = packet::adjust_head;
    51 RedirectMap "redirect_map" (Map, Scalar, Scalar, Frame) = packet::redirect_map;
    54 AdjustMeta "xdp_adjust_meta" (Context, Scalar) = packet::adjust_meta;
    65 AdjustTail "xdp_adjust_tail" (Context, Scalar) = packet::adjust_tail;
    69 FibLookup "fib_lookup" (Context, Out(Sized(2)), Scalar, Scalar) = system::fib_lookup;
    87 MapPush "map_push_elem" (Map, In(Value), Scalar) = maps::push;
    88 MapPop "map_pop_elem" (Map, Out(Value)) = maps::pop;
    89 MapPeek "map_peek_elem" (Map, Out(Value)) = maps::peek;
    93 SpinLock "spin_lock" (Lock) = maps::lock;
    94 SpinUnlock "spin_unlock" (Lock) = maps::unlock;
    105 Strtol "strtol" (In(Sized(1)), Scalar, Scalar, Out(Fixed(8))) = text::strtol::<true>;
    106 Strtoul "strtoul" (In(Sized(1)), Scalar, Scalar, Out(Fixed(8))) = text::strtol::<false>;
    118 Jiffies "jiffies64" () = system::jiffies;
    125 BootTime "ktime_get_boot_ns" () = system::time::<1>;
    130 RingOutput "ringbuf_output" (Map, In(Sized(2)), Scalar, Scalar) = events::output;
    131 RingReserve "ringbuf_reserve" (Map, Scalar, Scalar) -> Record = events::reserve;
    132 RingSubmit "ringbuf_submit" (Record, Scalar) = events::commit::<false>;
    133 RingDiscard "ringbuf_discard" (Record, Scalar) = events::commit::<true>;
    134 RingQuery "ringbuf_query" (Map, Scalar) = events::query;
    160 CoarseTime "ktime_get_coarse_ns" () = system::coarse_time;
    163 CheckMtu "check_mtu" (Context, Scalar, Out(Fixed(4)), Scalar, Scalar) = system::check_mtu;
    164 ForEach "for_each_map_elem" (Map, Callback, Scalar, Scalar) = system::by_engine;
    165 Snprintf "snprintf" (Out(Sized(1)), Scalar, String, In(Sized(4)), Scalar) = print::snprintf;
    169 TimerInit "timer_init" (Timer, Map, Scalar) = system::timer_init;
    170 TimerSetCallback "timer_set_callback" (Timer, Callback) = system::timer_set_callback;
    171 TimerStart "timer_start" (Timer, Scalar, Scalar) = system::timer_start;
    172 TimerCancel "timer_cancel" (Timer) = system::timer_cancel;
    177 TraceVprintk "trace_vprintk" (In(Sized(1)), Scalar, In(Sized(3)), Scalar) = print::trace_vprintk;
    181 Loop "loop" (Scalar, Callback, Scalar, Scalar) = system::by_engine;
    182 Strncmp "strncmp" (In(Sized(1)), Scalar, String) = text::strncmp;
    188 BufferLen "xdp_get_buff_len" (Context) = packet::buffer_len;
    189 LoadBytes "xdp_load_bytes" (Context, Scalar, Out(Sized(3)), Scalar) = packet::copy_bytes::<false>;
    190 StoreBytes "xdp_store_bytes" (Context, Scalar, In(Sized(3)), Scalar) = packet::copy_bytes::<true>;
    195 MapLookupPerCpu "map_lookup_percpu_elem" (Map, In(Key), Scalar) -> Element = maps::lookup_on_cpu;
    197 DynptrFromMem "dynptr_from_mem" (Kept(Sized(1)), Scalar, Scalar, NewDynptr) = dynptr::from_memory;
    198 RingReserveDynptr "ringbuf_reserve_dynptr" (Map, Scalar, Scalar, NewDynptr) = dynptr::reserve;
    199 RingSubmitDynptr "ringbuf_submit_dynptr" (Dynptr, Scalar) = dynptr::commit::<false>;
    200 RingDiscardDynptr "ringbuf_discard_dynptr" (Dynptr, Scalar) = dynptr::commit::<true>;
    201 DynptrRead "dynptr_read" (Out(Sized(1)), Scalar, Dynptr, Scalar, Scalar) = dynptr::read;
    202 DynptrWrite "dynptr_write" (Dynptr, Scalar, In(Sized(3)), Scalar, Scalar) = dynptr::write;
    203 DynptrData "dynptr_data" (Dynptr, Scalar, Scalar) -> Slice = dynptr::data;
    204 MakeCookie4 "tcp_raw_gen_syncookie_ipv4" (In(Fixed(20)), In(Sized(2)), Scalar) = syncookie::make;
    205 MakeCookie6 "tcp_raw_gen_syncookie_ipv6" (In(Fixed(40)), In(Sized(2)), Scalar) = syncookie::make;
    206 CheckCookie4 "tcp_raw_check_syncookie_ipv4" (In(Fixed(20)), In(Fixed(20))) = syncookie::check;
    207 CheckCookie6 "tcp_raw_check_syncookie_ipv6" (In(Fixed(40)), In(Fixed(20))) = syncookie::check;
    208 TaiTime "ktime_get_tai_ns" () = system::time::<2>;
    0 IterNew "iter_num_new" (Out(Fixed(8)), Scalar, Scalar) = system::iter_new;
    0 IterNext "iter_num_next" (Kept(Fixed(8))) -> FirstArgument = system::iter_next;
    0 IterDestroy "iter_num_destroy" (Out(Fixed(8))) = system::iter_destroy;
    0 DynptrFromXdp "dynptr_from_xdp" (Context, Scalar, NewDynptr) = dynptr::from_frame;
    0 DynptrSlice "dynptr_slice" (Dynptr, Scalar, Kept(Sized(3)), Scalar) -> Slice = dynptr::slice;
    0 DynptrSliceMut "dynptr_slice_rdwr" (Dynptr, Scalar, Kept(Sized(3)), Scalar) -> Slice = dynptr::slice;
    0 DynptrAdjust "dynptr_adjust" (Dynptr, Scalar, Scalar) = dynptr::adjust;
    0 DynptrIsNull "dynptr_is_null" (Dynptr) = dynptr::is_null;
    0 DynptrIsReadOnly "dynptr_is_rdonly" (Dynptr) = dynptr::is_read_only;
    0 DynptrSize "dynptr_size" (Dynptr) = dynptr::size;
    0 DynptrClone "dynptr_clone" (Dynptr, NewDynptr) = dynptr::clone;
    0 DynptrCopy "dynptr_copy" (Dynptr, Scalar, Dynptr, Scalar, Scalar) = dynptr::copy;
    0 DynptrMemset "dynptr_memset" (Dynptr, Scalar, Scalar, Scalar) = dynptr::fill;
    0 PullData "xdp_pull_data" (Context, Scalar) = packet::pull_data;
    0 RxTimestamp "xdp_metadata_rx_timestamp" (Context, Out(Fixed(8))) = packet::rx_timestamp;
    0 RxHash "xdp_metadata_rx_hash" (Context, Out(Fixed(4)), Out(Fixed(4))) = packet::rx_hash;
    0 RxVlanTag "xdp_metadata_rx_vlan_tag" (Context, Out(Fixed(2)), Out(Fixed(2))) = packet::rx_vlan_tag;
    0 RcuReadLock "rcu_read_lock" () = system::already_held;
    0 RcuReadUnlock "rcu_read_unlock" () = system::already_held;
}

impl Helper {
    /// The helper or kfunc with the kernel's name.
    pub fn by_name(name: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|helper| helper.name() == name)
    }

    /// What `op` calls, if it calls a helper or kfunc. The error names one that uxdp lacks.
    pub fn of(op: Op, program: &Relocated) -> Option<Result<Self, String>> {
        match op {
            Op::Helper { number: POISON } => None,
            Op::Helper { number } => {
                let known = Self::ALL.iter().copied().find(|helper| helper.number() == number && number != 0);
                Some(known.ok_or_else(|| helper_name(number)))
            }
            Op::Kfunc { index } => {
                let name = &program.kfuncs[index];
                Some(Self::by_name(name).filter(|helper| helper.number() == 0).ok_or_else(|| name.clone()))
            }
            _ => None,
        }
    }
}

/// Each call of a helper or kfunc in `program`.
pub fn used(program: &Relocated) -> impl Iterator<Item = Result<Helper, String>> {
    program.ops().into_iter().filter_map(|op| Helper::of(op, program))
}
