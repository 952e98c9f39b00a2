//! Guards against the numbers of a plain `bpftool map dump`.
//!
//! A state's number for a `__be16`, `__be32` or `__be64` is the field's value, such as port 80. Without `-j`, bpftool
//! prints the field's bytes in the host's order instead: 20480. Nothing in the JSON tells the two apart.

use std::cell::Cell;

use serde_json::value::RawValue;
use uxdp_core::Plain;

const REMEDY: &str = "dump it with `bpftool -j map dump`, which keeps the bytes";

/// What is known of the writer of one state's text.
pub(super) struct ByteOrder<'a> {
    text: &'a str,
    is_bpftools_list: Cell<bool>,
    /// One warning is enough.
    may_warn: Cell<bool>,
}

impl<'a> ByteOrder<'a> {
    pub fn new(text: &'a str, warns: bool) -> Self {
        Self { text, is_bpftools_list: false.into(), may_warn: warns.into() }
    }

    /// Looks at the text before a list's first key. bpftool opens a list in a way that JSON formatters do not.
    pub fn start_list(&self, first_key: Option<&RawValue>) {
        let is_bpftools = |key: &RawValue| {
            let before =
                self.text.get(..key.get().as_ptr().addr().checked_sub(self.text.as_ptr().addr())?)?;
            Some(before.strip_suffix("        \"key\": ")?.trim_end().ends_with("[{"))
        };
        self.is_bpftools_list.set(first_key.and_then(is_bpftools).unwrap_or(false));
    }

    /// Judges a key or value whose bytes depend on the order of a number of `size` bytes, or of none if that is zero.
    pub fn check(&self, map: &str, size: usize) -> Result<(), String> {
        if size > 0 && self.is_bpftools_list.get() {
            return Err(format!(
                "the list is laid out as by plain `bpftool map dump`, which prints a big-endian field with its bytes swapped; {REMEDY}"
            ));
        }
        // People write ports as numbers, but hardly ever addresses.
        if size > 2 && self.may_warn.take() {
            log::warn!(
                "map `{}` has a plain number for a __be{}, which is read as the field's value. If it is from `bpftool map dump`, \
                its bytes are now swapped: {REMEDY}. Otherwise write it as an address, in hex, or in quotes inside a struct",
                Plain(map),
                8 * size
            );
        }
        Ok(())
    }
}
