//! The `.BTF.ext` section: function, line and CO-RE records, by section and byte offset.

use std::collections::HashMap;

use super::{Btf, TypeId, part, words_of};
use crate::LoadError;

/// `struct bpf_func_info`: where a function starts, and its BTF type.
#[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
#[allow(missing_docs)]
pub struct FunctionInfo {
    pub start: u32,
    pub type_id: TypeId,
}

/// `struct bpf_line_info`: the source of the instructions from `start` on.
#[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
#[allow(missing_docs)]
pub struct LineInfo {
    pub start: u32,
    pub file: u32,
    pub text: u32,
    pub line_and_column: u32,
}

/// `struct bpf_core_relo`.
#[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(crate) struct CoreRelocation {
    pub start: u32,
    pub type_id: u32,
    pub access: u32,
    pub kind: u32,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Ext {
    pub functions: HashMap<String, Vec<FunctionInfo>>,
    pub lines: HashMap<String, Vec<LineInfo>>,
    pub relocations: HashMap<String, Vec<CoreRelocation>>,
}

impl Ext {
    pub fn parse(bytes: &[u8], btf: &Btf) -> Result<Self, LoadError> {
        let parse = || {
            Some(Self {
                functions: records(bytes, 2, btf)?,
                lines: records(bytes, 4, btf)?,
                relocations: records(bytes, 6, btf)?,
            })
        };
        parse().ok_or_else(|| LoadError::damaged("its .BTF.ext section is damaged"))
    }
}

/// Each section's records, sorted by their first word.
fn records<T: bytemuck::Pod>(bytes: &[u8], field: usize, btf: &Btf) -> Option<HashMap<String, Vec<T>>> {
    let (words, mut by_section) = (words_of(part(bytes, field)?), HashMap::new());
    let Some((record_size, mut rest)) = words.split_first() else { return Some(by_section) };
    let (stride, known) = (*record_size as usize / 4, size_of::<T>() / 4);
    while let Some(&[section, count]) = rest.split_off(..2).filter(|_| stride >= known) {
        let mut records: Vec<&[u32]> = rest.split_off(..stride * count as usize)?.chunks(stride).collect();
        records.sort_by_key(|record| record[0]);
        let records = records.iter().map(|record| bytemuck::cast_slice(&record[..known])[0]);
        by_section.insert(btf.string(section).to_owned(), records.collect());
    }
    rest.is_empty().then_some(by_section)
}
