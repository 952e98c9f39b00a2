use uxdp_maps::{Errno, Result};

use super::call::{Call, Outcome};

pub(super) fn is_space(byte: u8) -> bool {
    matches!(byte, b' ' | 9..=13 | 0xa0)
}

pub fn strncmp(call: Call<'_>) -> Outcome {
    let given = call.input(0);
    let pairs = given.iter().zip(call.string(2).iter().chain([&0]));
    Ok(pairs
        .map(|(left, right)| left.cmp(right))
        .find(|order| order.is_ne())
        .map_or(0, |order| order as i64 as u64))
}

/// The sign, the magnitude and the bytes consumed.
fn parse(text: &[u8], base: u64) -> Result<(bool, u64, usize)> {
    let spaces = text.iter().take_while(|byte| is_space(**byte)).count();
    let negative = text.get(spaces) == Some(&b'-');
    let start = spaces + usize::from(negative);
    // The kernel parses a copy of at most 63 bytes.
    let text = &text[start..text.len().min(start + 63)];
    let (base, prefix) = match (base, text) {
        (0, [b'0', b'x' | b'X', digit, ..]) if digit.is_ascii_hexdigit() => (16, 2),
        (16, [b'0', b'x' | b'X', ..]) => (16, 2),
        (0, [b'0', ..]) => (8, 0),
        (0, _) => (10, 0),
        (8 | 10 | 16, _) => (base as u32, 0),
        _ => return Err(Errno::INVAL),
    };
    let mut digits = text[prefix..].iter().map_while(|byte| char::from(*byte).to_digit(base));
    let append = |(value, count): (u64, usize), digit: u32| {
        Some((value.checked_mul(base.into())?.checked_add(digit.into())?, count + 1))
    };
    match digits.try_fold((0, 0), append).ok_or(Errno::RANGE)? {
        (_, 0) => Err(Errno::INVAL),
        (value, count) => Ok((negative, value, start + prefix + count)),
    }
}

pub fn strtol<const SIGNED: bool>(mut call: Call<'_>) -> Outcome {
    let parsed = parse(&call.input(0), call.args[2]).and_then(|(negative, magnitude, consumed)| {
        match (SIGNED, negative) {
            (true, true) if magnitude <= 1 << 63 => Ok((magnitude.wrapping_neg(), consumed)),
            (true, _) if negative || magnitude >= 1 << 63 => Err(Errno::RANGE),
            (false, true) => Err(Errno::INVAL),
            _ => Ok((magnitude, consumed)),
        }
    });
    call.output(3, &parsed.map_or(0, |(value, _)| value).to_ne_bytes());
    parsed.map(|(_, consumed)| consumed as u64)
}
