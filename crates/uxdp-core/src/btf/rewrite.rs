//! What a loader must do to a compiler's BTF before the kernel takes it. Type ids never change.

use super::{Btf, Kind, MAGIC_AND_VERSION, TypeId};

/// A function's linkage.
pub(super) const STATIC: u32 = 0;
pub(super) const GLOBAL: u32 = 1;
const EXTERN: u32 = 2;

pub(super) fn info(kind: Kind, count: u32) -> u32 {
    (kind as u32) << 24 | count
}

fn serialise(words: &[u32], strings: &[u8]) -> Vec<u8> {
    let types_len = 4 * words.len() as u32;
    let header = [MAGIC_AND_VERSION, 24, 0, types_len, types_len, strings.len() as u32];
    [bytemuck::cast_slice(&header), bytemuck::cast_slice(words), strings].concat()
}

impl Btf {
    fn record_mut(&mut self, id: TypeId) -> &mut [u32] {
        &mut self.words[self.starts[id as usize]..self.starts[id as usize + 1]]
    }

    /// Fills in a section's size and its variables' offsets, which compilers leave to the loader.
    pub(crate) fn place_section(&mut self, id: TypeId, size: u32, offset_of: impl Fn(&str) -> Option<u32>) {
        let offsets: Vec<_> = self.get(id).members().map(|variable| offset_of(variable.name)).collect();
        let record = self.record_mut(id);
        record[2] = size;
        let variables = record[3..].as_chunks_mut::<3>().0;
        variables
            .iter_mut()
            .zip(offsets)
            .for_each(|([_, stored, _], offset)| *stored = offset.unwrap_or(*stored));
        variables.sort_by_key(|[_, offset, _]| *offset);
    }

    /// Has the verifier check a function together with its callers, not on its own.
    pub(crate) fn make_static(&mut self, id: TypeId) {
        self.record_mut(id)[1] = info(Kind::Function, STATIC);
    }

    /// Adds a string, and returns its offset.
    pub(crate) fn add_string(&mut self, text: &str) -> u32 {
        let offset = self.strings.len() as u32;
        self.strings.extend(text.bytes().chain([0]));
        offset
    }

    /// The section's bytes.
    pub fn to_bytes(&self) -> Vec<u8> {
        serialise(&self.words[3..], &self.strings)
    }

    fn is_extern(&self, id: TypeId) -> bool {
        let ty = self.get(id);
        match ty.kind() {
            Kind::Function => ty.words[1] & 0xffff == EXTERN,
            Kind::Variable => ty.words[3] == EXTERN,
            _ => false,
        }
    }

    /// The section's bytes with a `void *` in place of each extern, which the kernel refuses.
    pub(crate) fn to_kernel_bytes(&self) -> Vec<u8> {
        let placeholder = [0, info(Kind::Pointer, 0), 0];
        let records = self.types().flat_map(|ty| {
            let refused = match ty.kind() {
                Kind::Section => {
                    ty.words[2] == 0 || ty.members().any(|variable| self.is_extern(variable.ty.id))
                }
                Kind::DeclarationTag => self.is_extern(ty.target().id),
                _ => self.is_extern(ty.id),
            };
            if refused { &placeholder[..] } else { ty.words }
        });
        serialise(&records.copied().collect::<Vec<_>>(), &self.strings)
    }
}

/// BTF for an assembled program, and the type to give each of its static functions.
pub fn function_types() -> (Btf, TypeId) {
    let mut btf = Btf::default();
    let function = btf.add_function("part", false);
    (btf, function)
}
