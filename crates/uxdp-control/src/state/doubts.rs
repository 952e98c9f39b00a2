//! Guards against the numbers of a plain `bpftool map dump`.
//!
//! A state's number for a `__be16`, `__be32` or `__be64` is the field's value, such as port 80. Without `-j`, bpftool
//! prints the field's bytes in the host's order instead: 20480. Only circumstances tell the two apart.

use std::cell::Cell;

use serde_json::value::RawValue;
use uxdp_core::Plain;

const REMEDY: &str = "dump it with `bpftool -j map dump`, and keep each entry's bytes";

/// Ports and EtherTypes that are far more likely to be meant than the numbers with their bytes swapped.
const FAMILIAR: [u16; 26] = [
    21, 22, 23, 25, 53, 67, 80, 110, 123, 143, 161, 179, 443, 445, 500, 853, 993, 3306, 3389, 4789, 5432,
    8080, 8443, 0x0800, 0x0806, 0x86dd,
];

/// What is doubtful about the JSON numbers in one key or value.
#[derive(Clone, Copy, Default)]
pub(super) struct Doubts {
    /// One is for a big-endian field, and would give other bytes in the host's order.
    depends_on_order: bool,
    /// Such a number is one that people would hardly write.
    looks_swapped: bool,
    /// Members of a union give the same bytes different values.
    is_contradictory: bool,
    /// One is just what a 64-bit number looks like after a tool has kept it as a float.
    looks_rounded: bool,
}

impl Doubts {
    pub fn contradicted(self) -> Self {
        Self { is_contradictory: true, ..self }
    }

    /// With one more number, for a field of `size` bytes.
    pub fn with_number(mut self, number: i128, size: usize, is_big_endian: bool) -> Self {
        let bytes = &number.to_le_bytes()[..size];
        if is_big_endian && !bytes.iter().eq(bytes.iter().rev()) {
            self.depends_on_order = true;
            // People write ports as numbers, but hardly ever addresses.
            self.looks_swapped |= size > 2 || FAMILIAR.contains(&(number as u16).swap_bytes());
        }
        let float = number as f64;
        self.looks_rounded |= float as i128 != number && float.to_string() == number.to_string();
        self
    }
}

/// What is known of the writer of one state's text.
pub(super) struct Provenance<'a> {
    text: &'a str,
    is_bpftools_list: Cell<bool>,
    /// Whether a warning of swapped and of rounded numbers is still to come. One of each is enough.
    may_warn: [Cell<bool>; 2],
}

impl<'a> Provenance<'a> {
    pub fn new(text: &'a str, warns: bool) -> Self {
        Self { text, is_bpftools_list: false.into(), may_warn: [warns.into(), warns.into()] }
    }

    /// Looks at the text before a list's first key or value. bpftool opens a list in a way that JSON formatters do not.
    pub fn start_list(&self, first: Option<&RawValue>) {
        let is_bpftools = |first: &RawValue| {
            let before =
                self.text.get(..first.get().as_ptr().addr().checked_sub(self.text.as_ptr().addr())?)?;
            let rest = ["        \"key\": ", "        \"value\": "]
                .iter()
                .find_map(|name| before.strip_suffix(name))?;
            Some(rest.trim_end().ends_with("[{"))
        };
        self.is_bpftools_list.set(first.and_then(is_bpftools).unwrap_or(false));
    }

    /// Is told that the list has a form which only bpftool writes.
    pub fn note_bpftool(&self) {
        self.is_bpftools_list.set(true);
    }

    /// Adds the remedy to the message for a mistake in a list, if that is bpftool's.
    pub fn advise(&self, why: String) -> String {
        if self.is_bpftools_list.get() {
            format!("{why}; the list looks like bpftool's, so {REMEDY}")
        } else {
            why
        }
    }

    /// Refuses a key or value that would be misread, and warns of one that may be.
    pub fn check(&self, map: &str, doubts: Doubts) -> Result<(), String> {
        if doubts.depends_on_order && (self.is_bpftools_list.get() || doubts.is_contradictory) {
            return Err(format!(
                "it looks like the output of plain `bpftool map dump`, which prints a big-endian field with its bytes swapped; {REMEDY}"
            ));
        }
        if doubts.looks_swapped && self.may_warn[0].take() {
            log::warn!(
                "map `{}` has a number for a big-endian field, which is read as the field's value. If it is from `bpftool map dump`, \
                its bytes are now swapped: {REMEDY}. Otherwise write it as an address, or in quotes inside a struct",
                Plain(map)
            );
        }
        if doubts.looks_rounded && self.may_warn[1].take() {
            log::warn!(
                "map `{}` has a 64-bit number that looks rounded, as jq and JavaScript leave one; hex keeps every bit",
                Plain(map)
            );
        }
        Ok(())
    }
}

/// The same remedy for a text that is not JSON at all, as bpftool prints bit fields and maps without types.
pub(super) fn advise_on_syntax(text: &str, why: String) -> String {
    let is_bpftools = ["[{\n        \"", "key: ", "key:\n"].iter().any(|mark| text.contains(mark));
    if is_bpftools { format!("{why}; if it is from bpftool, {REMEDY}") } else { why }
}
