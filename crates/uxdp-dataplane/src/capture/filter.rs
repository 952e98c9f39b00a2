//! Filters in tcpdump's syntax. libpcap compiles them to classic BPF, which is interpreted here.

use std::ffi::{CStr, CString, c_char, c_int, c_uint, c_void};

use libloading::Library;
use serde::{Deserialize, Serialize};
use uxdp_core::{Error, Plain, Result};

/// The most steps for a packet. Only `protochain` loops.
const STEPS: usize = 16384;

/// `struct bpf_insn`.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[repr(C)]
struct Step(u16, u8, u8, u32);

/// A compiled filter.
#[derive(Serialize, Deserialize)]
pub struct Filter(Vec<Step>);

/// It is loaded only when needed, so that nothing else depends on it.
fn libpcap() -> Result<Library> {
    // SAFETY: loading libpcap has no side effects.
    let found =
        ["libpcap.so.1", "libpcap.so.0.8"].into_iter().find_map(|name| unsafe { Library::new(name) }.ok());
    found.ok_or_else(|| {
        Error::Unsupported("a filter needs libpcap; install it (Debian: apt install libpcap0.8)".into())
    })
}

impl Filter {
    /// Compiles an expression for Ethernet frames.
    pub fn compile(text: &str) -> Result<Self> {
        #[repr(C)]
        struct Compiled(c_uint, *const Step);
        type Handle = *mut c_void;
        const ETHERNET: c_int = 1;
        const NO_NETMASK: u32 = u32::MAX;

        let wrong = |why: &str| {
            Error::Invalid(format!(
                "the filter `{}` is wrong: {}; see pcap-filter(7)",
                Plain(text),
                Plain(why)
            ))
        };
        let (library, text) = (libpcap()?, CString::new(text).map_err(|_| wrong("it has a zero byte"))?);
        // SAFETY: the types are those of `pcap.h`, and nothing is used after it is freed.
        let compile = || unsafe {
            let open = library.get::<unsafe extern "C" fn(c_int, c_int) -> Handle>("pcap_open_dead")?;
            let compile =
                library
                    .get::<unsafe extern "C" fn(Handle, *mut Compiled, *const c_char, c_int, u32) -> c_int>(
                        "pcap_compile",
                    )?;
            let error = library.get::<unsafe extern "C" fn(Handle) -> *const c_char>("pcap_geterr")?;
            let free = library.get::<unsafe extern "C" fn(*mut Compiled)>("pcap_freecode")?;
            let close = library.get::<unsafe extern "C" fn(Handle)>("pcap_close")?;
            let (handle, mut compiled) = (open(ETHERNET, 1 << 18), Compiled(0, std::ptr::null()));
            if handle.is_null() {
                return Ok(Err(wrong("libpcap is out of memory")));
            }
            let outcome = match compile(handle, &mut compiled, text.as_ptr(), 1, NO_NETMASK) {
                0 => Ok(Self(std::slice::from_raw_parts(compiled.1, compiled.0 as usize).to_vec())),
                _ => Err(wrong(&CStr::from_ptr(error(handle)).to_string_lossy())),
            };
            free(&mut compiled);
            close(handle);
            Ok(outcome)
        };
        compile().map_err(|error: libloading::Error| {
            Error::Unsupported(format!("this libpcap cannot be used: {error}"))
        })?
    }

    /// Whether it takes a frame of `size` bytes that starts with `data`.
    pub(super) fn accepts(&self, data: &[u8], size: usize) -> bool {
        self.run(data, size as u32).is_some_and(|kept| kept > 0)
    }

    /// A load beyond the data or a division by zero rejects the frame, and so does a malformed step.
    fn run(&self, data: &[u8], size: u32) -> Option<u32> {
        let (mut a, mut x, mut memory, mut next) = (0u32, 0u32, [0u32; 16], 0u32);
        for _ in 0..STEPS {
            let Step(code, if_true, if_false, k) = *self.0.get(next as usize)?;
            let load = |base: u32| {
                let width = *[4, 2, 1].get(usize::from(code >> 3 & 3))?;
                let bytes = data.get(base as usize + k as usize..)?.get(..width)?;
                Some(bytes.iter().fold(0, |value, byte| value << 8 | u32::from(*byte)))
            };
            let operand = if code & 8 == 0 { k } else { x };
            next = next.wrapping_add(1);
            match code & 7 {
                class @ (0 | 1) => {
                    let value = match code >> 5 {
                        0 => k,
                        1 => load(0)?,
                        2 => load(x)?,
                        3 => *memory.get(k as usize)?,
                        4 => size,
                        _ => 4 * (load(0)? & 15),
                    };
                    *(if class == 0 { &mut a } else { &mut x }) = value;
                }
                2 => *memory.get_mut(k as usize)? = a,
                3 => *memory.get_mut(k as usize)? = x,
                4 => a = calculate(code >> 4, a, operand)?,
                5 if code >> 4 == 0 => next = next.wrapping_add(k),
                5 => {
                    let holds = *[a == operand, a > operand, a >= operand, a & operand != 0]
                        .get(usize::from(code >> 4) - 1)?;
                    next = next.wrapping_add(if holds { if_true } else { if_false }.into());
                }
                6 => return Some(if code & 0x10 == 0 { operand } else { a }),
                _ if code & 0x80 == 0 => x = a,
                _ => a = x,
            }
        }
        None
    }
}

fn calculate(operation: u16, a: u32, b: u32) -> Option<u32> {
    Some(match operation {
        0 => a.wrapping_add(b),
        1 => a.wrapping_sub(b),
        2 => a.wrapping_mul(b),
        3 => a.checked_div(b)?,
        4 => a | b,
        5 => a & b,
        6 => a.unbounded_shl(b),
        7 => a.unbounded_shr(b),
        8 => a.wrapping_neg(),
        9 => a.checked_rem(b)?,
        _ => a ^ b,
    })
}
