//! The kernel's subset of `printf`.

use std::io::Write;

use uxdp_core::Plain;
use uxdp_maps::{Errno, Result};

use super::call::{Call, Outcome};
use super::text::is_space;
use crate::Env;

const MAX_ARGS: usize = 12;
/// The kernel's buffer for the arguments, which limits the strings among them.
const ARG_SPACE: usize = 512;
const TRACE_LINE: usize = 1024;

/// Keeps what fits, and counts everything. The buffer includes room for the final zero.
struct Output<'a> {
    buffer: &'a mut [u8],
    len: usize,
}

impl Output<'_> {
    fn put(&mut self, bytes: &[u8]) {
        self.buffer.iter_mut().skip(self.len).zip(bytes).for_each(|(slot, byte)| *slot = *byte);
        self.len += bytes.len();
    }

    fn repeat(&mut self, byte: u8, count: usize) {
        self.buffer.iter_mut().skip(self.len).take(count).for_each(|slot| *slot = byte);
        self.len += count;
    }

    fn field(&mut self, flags: &[u8], width: usize, sign: &[u8], text: &[u8], zeros: bool) {
        let padding = width.saturating_sub(sign.len() + text.len());
        let (before, between, after) = match () {
            () if flags.contains(&b'-') => (0, 0, padding),
            () if zeros => (0, padding, 0),
            () => (padding, 0, 0),
        };
        self.repeat(b' ', before);
        self.put(sign);
        self.repeat(b'0', between);
        self.put(text);
        self.repeat(b' ', after);
    }
}

/// Copies from an address that nobody has checked. Returns how many bytes could be read.
fn probe(env: &Env, address: u64, into: &mut [u8]) -> usize {
    if let Some(sandbox) = env.sandbox {
        // SAFETY: the interpreter lends its permissions for the length of this call.
        return unsafe { sandbox.as_ref() }.read_prefix(address, into);
    }
    // The kernel reads each part whole or not at all, so the first ends with its page.
    let first = into.len().min(4096 - address as usize % 4096);
    let part = |offset: usize, len| libc::iovec {
        iov_base: (address as usize).wrapping_add(offset) as *mut _,
        iov_len: len,
    };
    let local = libc::iovec { iov_base: into.as_mut_ptr().cast(), iov_len: into.len() };
    // SAFETY: the kernel checks the source, and writes only into `into`.
    unsafe {
        libc::process_vm_readv(
            libc::getpid(),
            &local,
            1,
            [part(0, first), part(first, into.len() - first)].as_ptr(),
            2,
            0,
        )
    }
    .max(0) as usize
}

fn take_while<'a>(text: &mut &'a [u8], test: impl Fn(&u8) -> bool) -> &'a [u8] {
    text.split_off(..text.iter().take_while(|byte| test(byte)).count()).unwrap_or_default()
}

fn write_address(mut text: &mut [u8], spec: &[u8], bytes: [u8; 16]) -> std::io::Result<usize> {
    let (room, plain) = (text.len(), spec[1] == b'I');
    for (index, byte) in bytes[..if spec[2] == b'4' { 4 } else { 16 }].iter().enumerate() {
        match spec[2] {
            b'4' => write!(
                text,
                "{}{byte:0width$}",
                if index == 0 { "" } else { "." },
                width = if plain { 1 } else { 3 }
            ),
            _ => write!(text, "{}{byte:02x}", if plain && index > 0 && index % 2 == 0 { ":" } else { "" }),
        }?;
    }
    Ok(room - text.len())
}

fn format(env: &Env, mut rest: &[u8], args: &[u64], out: &mut Output<'_>) -> Result<()> {
    if rest.iter().any(|byte| byte.is_ascii_control() && !is_space(*byte)) {
        return Err(Errno::INVAL);
    }
    let (mut args, mut space, mut text) = (args.iter().copied(), ARG_SPACE, [0; ARG_SPACE]);
    let ends_here =
        |rest: &[u8]| rest.first().is_none_or(|next| is_space(*next) || next.is_ascii_punctuation());
    loop {
        out.put(take_while(&mut rest, |byte| *byte != b'%'));
        match rest {
            [] => return Ok(()),
            [_, b'%', after @ ..] => {
                out.put(b"%");
                rest = after;
                continue;
            }
            [_, after @ ..] => rest = after,
        }
        let arg = args.next().ok_or(Errno::INVAL)?;
        let flags = take_while(&mut rest, |byte| b"0+- ".contains(byte));
        let width = take_while(&mut rest, u8::is_ascii_digit)
            .iter()
            .fold(0, |width, digit| (10 * width + usize::from(digit - b'0')).min(1 << 23));
        let (mut sign, mut zeros, mut cursor): (&[u8], _, _) = (b"", false, &mut text[..]);
        let (spec_len, len, stored) = match rest {
            [b'p', b'k' | b'u', b's', after @ ..] | [b's', after @ ..] if ends_here(after) => {
                let read = probe(env, arg, &mut text[..space]);
                let len = text[..read].iter().position(|byte| *byte == 0).unwrap_or(if read == space {
                    space.saturating_sub(1)
                } else {
                    0
                });
                (rest.len() - after.len(), len, len + 1)
            }
            [b'p', b'i' | b'I', b'4' | b'6', ..] => {
                let (mut bytes, size) = ([0; 16], if rest[2] == b'4' { 4 } else { 16 });
                let whole = probe(env, arg, &mut bytes[..size]) == size;
                let len = write_address(cursor, rest, if whole { bytes } else { [0; 16] })
                    .map_err(|_| Errno::NOSPC)?;
                (3, len, len + 1)
            }
            [b'p', b'K' | b'x' | b's' | b'S' | b'B', after @ ..] | [b'p', after @ ..]
                if ends_here(after) || rest.len() - after.len() == 2 =>
            {
                write!(cursor, "{arg:016x}").map_err(|_| Errno::NOSPC)?;
                (rest.len() - after.len(), 16, 8)
            }
            [b'c', ..] => {
                text[0] = arg as u8;
                (1, 1, 1)
            }
            _ => {
                let longs = rest.iter().take(2).take_while(|byte| **byte == b'l').count();
                let (signed, unsigned) = if longs == 0 {
                    (i64::from(arg as i32), u64::from(arg as u32))
                } else {
                    (arg as i64, arg)
                };
                let written = match rest.get(longs) {
                    Some(b'd' | b'i') => {
                        sign = if signed < 0 {
                            b"-"
                        } else {
                            [b"+", b" "]
                                .into_iter()
                                .find(|flag| flags.contains(&flag[0]))
                                .map_or(b"", |flag| flag)
                        };
                        write!(cursor, "{}", signed.unsigned_abs())
                    }
                    Some(b'u') => write!(cursor, "{unsigned}"),
                    Some(b'x') => write!(cursor, "{unsigned:x}"),
                    Some(b'X') => write!(cursor, "{unsigned:X}"),
                    _ => return Err(Errno::INVAL),
                };
                written.map_err(|_| Errno::NOSPC)?;
                (zeros, space) = (flags.contains(&b'0'), space & !3);
                (longs + 1, ARG_SPACE - cursor.len(), if longs == 0 { 4 } else { 8 })
            }
        };
        space = space.checked_sub(stored).ok_or(Errno::NOSPC)?;
        let spec = rest.split_off(..spec_len).unwrap_or_default();
        if spec[0] == b'p' {
            take_while(&mut rest, u8::is_ascii_alphanumeric);
        }
        match spec {
            // The kernel neither pads an address, nor counts one that starts beyond the buffer.
            [b'p', b'i' | b'I', _] if out.len >= out.buffer.len() => {}
            [b'p', b'i' | b'I', _] => out.put(&text[..len]),
            _ => out.field(flags, width, sign, &text[..len], zeros),
        }
    }
}

fn arguments(bytes: &[u8], declared: u64) -> Result<([u64; MAX_ARGS], usize)> {
    let (words, rest) = bytes.as_chunks();
    if !rest.is_empty() || words.len() > MAX_ARGS || bytes.len() != declared as u32 as usize {
        return Err(Errno::INVAL);
    }
    Ok((
        std::array::from_fn(|index| words.get(index).map_or(0, |word| u64::from_ne_bytes(*word))),
        words.len(),
    ))
}

fn trace(call: &Call<'_>, args: &[u64]) -> Outcome {
    let template = call.input(0);
    let template = std::ffi::CStr::from_bytes_until_nul(&template).map_err(|_| Errno::INVAL)?;
    let mut out = Output { buffer: &mut [0; TRACE_LINE], len: 0 };
    format(call.env, template.to_bytes(), args, &mut out)?;
    log::info!(target: "uxdp::trace", "{}", Plain(String::from_utf8_lossy(&out.buffer[..out.len.min(TRACE_LINE - 1)]).trim_end()));
    Ok(out.len as u64)
}

pub fn trace_printk(call: Call<'_>) -> Outcome {
    trace(&call, &call.args[2..])
}

pub fn trace_vprintk(call: Call<'_>) -> Outcome {
    let (args, count) = arguments(&call.input(2), call.args[3])?;
    trace(&call, &args[..count])
}

pub fn snprintf(mut call: Call<'_>) -> Outcome {
    let (args, count) = arguments(&call.input(3), call.args[4])?;
    // Formatted aside, because an error must leave the buffer alone, and a string may lie in it.
    let (room, mut small, mut large) = (call.memory(0).len(), [0; TRACE_LINE], Vec::new());
    let buffer = small.get_mut(..room).unwrap_or_else(|| {
        large.resize(room, 0);
        &mut large
    });
    let mut out = Output { buffer, len: 0 };
    format(call.env, call.string(2), &args[..count], &mut out)?;
    let end = out.len.min(room.saturating_sub(1));
    if let Some(text) = out.buffer.get_mut(..=end) {
        text[end] = 0;
        call.output(0, text);
    }
    Ok(out.len as u64 + 1)
}
