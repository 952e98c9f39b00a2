//! CO-RE relocation against the running kernel's types, done by `aya-obj`.
//!
//! It is shown an object that has nothing but one linked program's BTF and records, so that
//! whatever else the real object holds cannot fail the load.

use std::sync::LazyLock;

use object::{Architecture, BinaryFormat, Endianness, SectionIndex, SectionKind};

use super::{Btf, CoreRelocation, KERNEL_BTF, MAGIC_AND_VERSION};
use crate::insn::Insn;

const SECTION: &str = "program";

type AyaBtf = aya_obj::btf::Btf;

/// Applies `relocations`, whose offsets are in bytes from the start of `insns`.
pub(crate) fn relocate(insns: &mut [Insn], relocations: &[CoreRelocation], btf: &Btf) -> Result<(), String> {
    static KERNEL: LazyLock<Option<AyaBtf>> =
        LazyLock::new(|| AyaBtf::parse_file(KERNEL_BTF, Endianness::Little).ok());
    let apply = std::panic::AssertUnwindSafe(|| -> Result<(), Box<dyn std::error::Error>> {
        let mut object = aya_obj::Object::parse(&shim_object(relocations, btf.clone())?)?;
        // SAFETY: both types are the kernel's 8-byte instruction, for which any bits are valid.
        let instructions = insns.iter().map(|insn| unsafe { std::mem::transmute(*insn) }).collect();
        let function = aya_obj::Function {
            address: 0,
            name: SECTION.into(),
            section_index: SectionIndex(1),
            section_offset: 0,
            instructions,
            func_info: Default::default(),
            line_info: Default::default(),
            func_info_rec_size: 0,
            line_info_rec_size: 0,
        };
        object.functions.insert((1, 0), function);
        // Without the kernel's types, the object's own are the best guess.
        let own = object.btf.clone().ok_or("no BTF")?;
        object.relocate_btf(KERNEL.as_ref().unwrap_or(&own))?;
        for (insn, relocated) in insns.iter_mut().zip(&object.functions[&(1, 0)].instructions) {
            *insn = Insn::new(
                relocated.code,
                relocated.dst_reg().into(),
                relocated.src_reg().into(),
                relocated.off,
                relocated.imm,
            );
        }
        Ok(())
    });
    // aya-obj trusts its input, and panics on some damaged records.
    std::panic::catch_unwind(apply).map_err(|_| "its records are damaged")?.map_err(|error| {
        let causes = std::iter::successors(Some(&*error), |error| error.source());
        causes.last().map(ToString::to_string).unwrap_or_default()
    })
}

fn shim_object(relocations: &[CoreRelocation], mut btf: Btf) -> object::write::Result<Vec<u8>> {
    let records: &[u32] = bytemuck::cast_slice(relocations);
    let header = [MAGIC_AND_VERSION, 32, 0, 0, 0, 0, 0, 4 * (3 + records.len() as u32)];
    let ext = [
        &header[..],
        &[size_of::<CoreRelocation>() as u32, btf.add_string(SECTION), relocations.len() as u32],
        records,
    ]
    .concat();
    let mut elf = object::write::Object::new(BinaryFormat::Elf, Architecture::Bpf, Endianness::Little);
    for (name, bytes) in
        [(SECTION, &[][..]), (".BTF", &btf.to_bytes()), (".BTF.ext", bytemuck::cast_slice(&ext))]
    {
        let section = elf.add_section(Vec::new(), name.into(), SectionKind::Other);
        elf.append_section_data(section, bytes, 8);
    }
    elf.write()
}
