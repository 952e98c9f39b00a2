//! Raw SYN cookies, built as the kernel builds its own, but from a secret of this process.
//!
//! The kernel never reveals its secret. So a cookie made here is accepted here, by every worker,
//! and neither by the kernel's TCP stack nor after a restart.

use std::hash::{BuildHasher, Hasher, RandomState};
use std::sync::LazyLock;

use uxdp_maps::Errno;

use super::call::{Call, Outcome};

const DATA_BITS: u32 = 24;
const DATA_MASK: u32 = (1 << DATA_BITS) - 1;
const MAX_AGE_MINUTES: u32 = 2;
const TCP_HEADER: usize = 20;

/// The addresses in an IP header, the sizes that a cookie can encode, and the default size.
fn family(ip: &[u8]) -> (&[u8], [u16; 4], u16) {
    if ip.len() == 20 {
        (&ip[12..], [536, 1300, 1440, 1460], 536)
    } else {
        (&ip[8..], [1220, 1420, 1440, 8940], 1220)
    }
}

fn keyed(ip: &[u8], tcp: &[u8], minute: Option<u32>) -> u32 {
    static SECRET: LazyLock<[u64; 2]> =
        LazyLock::new(|| [0u8, 1].map(|half| RandomState::new().hash_one(half)));
    let mut hasher = siphasher::sip::SipHasher24::new_with_keys(SECRET[0], SECRET[1]);
    hasher.write(family(ip).0);
    hasher.write(&tcp[..4]);
    if let Some(minute) = minute {
        hasher.write_u32(minute);
    }
    hasher.finish() as u32
}

fn minute() -> u32 {
    (crate::clock::now(libc::CLOCK_MONOTONIC_COARSE) / 60_000_000_000) as u32
}

fn field(tcp: &[u8], offset: usize) -> u32 {
    tcp[offset..offset + 4].iter().fold(0, |word, byte| word << 8 | u32::from(*byte))
}

fn announced_size(mut options: &[u8]) -> Option<u16> {
    let mut size = None;
    loop {
        options = match options {
            [1, rest @ ..] => rest,
            [2, 4, high, low, rest @ ..] => {
                size = Some(u16::from_be_bytes([*high, *low])).filter(|size| *size != 0).or(size);
                rest
            }
            [1..=255, len @ 2..=255, ..] if usize::from(*len) <= options.len() => {
                &options[usize::from(*len)..]
            }
            _ => return size,
        };
    }
}

pub fn make(call: Call<'_>) -> Outcome {
    let (ip, tcp) = (&*call.input(0), &*call.input(1));
    if tcp.len() < TCP_HEADER || tcp.len() != usize::from(tcp[12] >> 4) * 4 {
        return Err(Errno::INVAL);
    }
    let (_, sizes, default) = family(ip);
    let announced = announced_size(&tcp[TCP_HEADER..]).unwrap_or(default);
    let (index, minute) = (sizes.iter().rposition(|size| *size <= announced).unwrap_or(0), minute());
    let data = keyed(ip, tcp, Some(minute)).wrapping_add(index as u32) & DATA_MASK;
    let cookie = keyed(ip, tcp, None).wrapping_add(field(tcp, 4)).wrapping_add(minute << DATA_BITS | data);
    Ok(u64::from(sizes[index]) << 32 | u64::from(cookie))
}

pub fn check(call: Call<'_>) -> Outcome {
    let (ip, tcp, minute) = (&*call.input(0), &*call.input(1), minute());
    let rest = field(tcp, 8).wrapping_sub(field(tcp, 4)).wrapping_sub(keyed(ip, tcp, None));
    let age = minute.wrapping_sub(rest >> DATA_BITS) & 0xff;
    let index = rest.wrapping_sub(keyed(ip, tcp, Some(minute.wrapping_sub(age)))) & DATA_MASK;
    if age < MAX_AGE_MINUTES && index < 4 { Ok(0) } else { Err(Errno::ACCESS) }
}
