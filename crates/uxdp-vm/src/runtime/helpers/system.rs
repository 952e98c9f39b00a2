//! Clocks, timers, iterators and what the machine and its network look like.

use std::sync::{Arc, LazyLock};

use uxdp_core::{Frame, MIN_FRAME};
use uxdp_maps::Errno;

use super::call::{Call, Outcome};
use crate::clock::now;
use crate::network::Query;
use crate::{Code, Env, MAX_LOOPS, RANDOM_STEP, RANDOM_XOR, edges};

/// These transfer control, so the compiler and the interpreter each carry them out themselves.
pub fn by_engine(_: Call<'_>) -> Outcome {
    unreachable!("an engine called a control-flow helper")
}

/// A whole burst is one read-side critical section.
pub fn already_held(_: Call<'_>) -> Outcome {
    Ok(0)
}

pub fn time<const CLOCK: usize>(call: Call<'_>) -> Outcome {
    Ok(call.env.stopped_time.unwrap_or_else(|| call.env.clocks[CLOCK].read()))
}

fn coarse_now(env: &Env) -> u64 {
    env.stopped_time.unwrap_or_else(|| now(libc::CLOCK_MONOTONIC_COARSE))
}

pub fn coarse_time(call: Call<'_>) -> Outcome {
    Ok(coarse_now(call.env))
}

/// The coarse clock advances by one jiffy at a time. The kernel starts five minutes short of 2^32.
/// A jiffy is far longer than a burst, so compiled code returns one reading for the burst's next few calls.
pub fn jiffies(call: Call<'_>) -> Outcome {
    const REPEATS: u64 = 64;
    static JIFFY: LazyLock<u64> = LazyLock::new(|| {
        rustix::time::clock_getres(rustix::time::ClockId::MonotonicCoarse).tv_nsec.max(1) as u64
    });
    let time = coarse_now(call.env);
    call.env.jiffies = [(1 << 32) - 300_000_000_000 / *JIFFY + time / *JIFFY, REPEATS];
    Ok(call.env.jiffies[0])
}

pub fn random(call: Call<'_>) -> Outcome {
    call.env.random = call.env.random.wrapping_add(RANDOM_STEP);
    let product = u128::from(call.env.random) * u128::from(call.env.random ^ RANDOM_XOR);
    Ok(u64::from(product as u32 ^ (product >> 64) as u32))
}

pub fn cpu(call: Call<'_>) -> Outcome {
    Ok(call.env.cpu.into())
}

pub fn numa_node(call: Call<'_>) -> Outcome {
    Ok(call.env.numa_node.into())
}

pub fn timer_init(call: Call<'_>) -> Outcome {
    call.env.services.timers.init(call.field(0), call.map(1), call.args[2]).map(|()| 0)
}

/// For compiled code, whose callback is a native function. The interpreter has its own.
pub fn timer_set_callback(call: Call<'_>) -> Outcome {
    type Native = unsafe extern "C" fn(u64, u64, u64, u64, u64, *mut Frame, *mut Env) -> u64;
    let given = call.args[1] as usize;
    let address =
        call.env.edges.as_ref().map_or(Some(given), |profile| profile.original(given)).ok_or(Errno::INVAL)?;
    let code = Code::containing(address).ok_or(Errno::INVAL)?;
    let callback = move |env: &mut Env, [map, key, value]: [u64; 3]| {
        let _keeps_the_function_mapped = &code;
        // SAFETY: the compiler passes a function of this type. A timer's callback has no frame.
        unsafe {
            let function = std::mem::transmute::<usize, Native>(edges::variant(env, address));
            function(map, key, value, 0, 0, std::ptr::null_mut(), env)
        };
        env.edges.iter_mut().for_each(|profile| profile.restart());
    };
    call.env.services.timers.set_callback(call.field(0), Arc::new(callback)).map(|()| 0)
}

pub fn timer_start(call: Call<'_>) -> Outcome {
    call.env.services.timers.start(call.field(0), call.args[1], call.args[2]).map(|()| 0)
}

pub fn timer_cancel(call: Call<'_>) -> Outcome {
    call.env.services.timers.cancel(call.field(0), call.env.running_timer).map(u64::from)
}

/// An iterator is its last number, then its end.
fn set_iterator(call: &mut Call<'_>, state: [i32; 2]) {
    call.output(0, bytemuck::bytes_of(&state));
}

pub fn iter_new(mut call: Call<'_>) -> Outcome {
    let (start, end) = (call.args[1] as i32, call.args[2] as i32);
    let outcome = match i64::from(end) - i64::from(start) {
        ..0 => Err(Errno::INVAL),
        steps if steps > MAX_LOOPS.into() => Err(Errno::TOOBIG),
        _ => Ok(0),
    };
    set_iterator(&mut call, if outcome.is_ok() { [start.wrapping_sub(1), end] } else { [0, 0] });
    outcome
}

pub fn iter_next(mut call: Call<'_>) -> Outcome {
    let [last, end]: [i32; 2] = bytemuck::try_pod_read_unaligned(&call.input(0)).unwrap_or_default();
    let more = last.wrapping_add(1) < end;
    if call.args[0] != 0 {
        set_iterator(&mut call, if more { [last.wrapping_add(1), end] } else { [0, 0] });
    }
    Ok(if more { call.args[0] } else { 0 })
}

pub fn iter_destroy(mut call: Call<'_>) -> Outcome {
    set_iterator(&mut call, [0, 0]);
    Ok(0)
}

#[inline(always)]
pub fn fib_lookup(mut call: Call<'_>) -> Outcome {
    let flags = call.args[3] as u32;
    call.in_place(1, |env, query: &mut Query| {
        let network = env.services.network.get().ok_or(Errno::NODEV)?;
        // SAFETY: programs run only on a thread that is pinned.
        unsafe { env.routes.lookup(network, query, flags) }.map(|verdict| verdict as u64)
    })
}

#[inline(always)]
pub fn check_mtu(mut call: Call<'_>) -> Outcome {
    let [_, ifindex, _, growth, flags] = call.args;
    if flags != 0 {
        return Err(Errno::INVAL);
    }
    let ifindex = if ifindex as u32 == 0 { call.env.ingress_ifindex } else { ifindex as u32 };
    let network = call.env.services.network.get().ok_or(Errno::NODEV)?;
    let mtu = call.env.routes.mtu(network, ifindex).ok_or(Errno::NODEV)?;
    let payload = match call.in_place(2, |_, len: &mut u32| Ok(std::mem::replace(len, mtu)))? {
        0 => call.frame(0).linear_len() as i32 - MIN_FRAME as i32,
        given => given as i32,
    };
    let header = MIN_FRAME as i32;
    Ok((payload.wrapping_add(header).wrapping_add(growth as i32) > mtu as i32 + header).into())
}
