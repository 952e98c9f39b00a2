//! Map definitions: BTF ones in `.maps`, legacy ones in `maps`, and global data.

use std::collections::HashMap;

use uxdp_maps::{MapDef, MapKind, flags, possible_cpus};

use super::read::{Section, Symbol};
use super::{Global, ObjectFile, Skipped};
use crate::btf::{Btf, Kind, MAX_DEPTH, Type, words_of};
use crate::{LoadError, MapSpec, Namesakes, Shape};

/// Structures in a value that point to the kernel's own objects.
const KERNEL_FIELDS: [&str; 8] = [
    "bpf_list_head",
    "bpf_list_node",
    "bpf_rb_root",
    "bpf_rb_node",
    "bpf_refcount",
    "bpf_wq",
    "bpf_task_work",
    "bpf_res_spin_lock",
];
/// How many members the search for special fields may visit, over all of an object's maps.
const FIELD_BUDGET: usize = 4_000_000;

/// A map, or why uxdp cannot provide it.
type Declared = Result<MapSpec, String>;

impl MapSpec {
    /// Notes the spin lock and timer that the values' type has. The error says why uxdp cannot have such values.
    pub fn find_special_fields(value: Type<'_>, def: &mut MapDef) -> Result<(), String> {
        Reader { budget: FIELD_BUDGET }.find_special_fields(value, 0, 0, def)
    }
}

impl ObjectFile {
    pub(super) fn find_maps(&mut self) -> Result<(), LoadError> {
        let (elf, btf) = (self.elf.clone(), self.btf.clone());
        let typed_sections: HashMap<_, _> = btf
            .iter()
            .flat_map(|btf| btf.types())
            .filter(|ty| ty.kind() == Kind::Section)
            .map(|ty| (ty.name(), ty))
            .collect();
        let (mut symbols_by_section, mut reader) =
            (elf.symbols_by_section(), Reader { budget: FIELD_BUDGET });
        let mut namesakes = Namesakes::default();
        for (index, section) in elf.sections.iter().enumerate().filter(|(_, section)| !section.executable) {
            let (name, symbols) =
                (section.name.as_str(), symbols_by_section.remove(&index).unwrap_or_default());
            let typed = typed_sections.get(name).copied();
            if name == ".maps" {
                let typed = typed
                    .ok_or_else(|| LoadError::damaged("its maps are defined by BTF, but it has none"))?;
                for variable in typed.members() {
                    let spec = reader.btf_map(variable.name, variable.ty).map(|mut spec| {
                        spec.slots = self.initial_slots(section, variable.bit_offset / 8, variable.ty);
                        spec
                    });
                    self.add_map((index, variable.bit_offset / 8), variable.name, spec);
                    self.pinned_by_name.extend(is_pinned_by_name(variable.ty).then(|| variable.name.into()));
                }
            } else if name == "maps" || name.starts_with("maps/") {
                for (offset, symbol) in &symbols {
                    let bytes = section
                        .data
                        .get(*offset as usize..)
                        .and_then(|rest| rest.get(..(section.data.len() / symbols.len()).min(20)));
                    self.add_map(
                        (index, *offset),
                        &symbol.name,
                        legacy_map(&symbol.name, bytes.unwrap_or_default()),
                    );
                }
            } else if [".data", ".rodata", ".bss"].iter().any(|kind| {
                name.strip_prefix(kind).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
            }) && section.size > 0
            {
                let spec = reader.data_map(section, typed);
                if spec.is_ok() {
                    self.add_globals(section, &symbols, typed, &mut namesakes);
                }
                self.add_map((index, 0), name, spec);
            }
        }
        if let Some(btf) = btf {
            self.add_legacy_types(&btf);
        }
        Ok(())
    }

    fn add_map(&mut self, place: (usize, u64), name: &str, declared: Declared) {
        self.map_places
            .insert(place, if declared.is_ok() { Ok(self.maps.len()) } else { Err(self.skipped_maps.len()) });
        match declared {
            Ok(spec) => self.maps.push(spec),
            Err(reason) => self.skipped_maps.push(Skipped { name: name.into(), reason }),
        }
    }

    fn add_globals<'a>(
        &mut self,
        section: &Section,
        symbols: &[(u64, &'a Symbol)],
        typed: Option<Type<'_>>,
        namesakes: &mut Namesakes<'a>,
    ) {
        let types: HashMap<_, _> = typed
            .iter()
            .flat_map(|ty| ty.members())
            .map(|variable| ((variable.name, variable.bit_offset / 8), variable.ty.id))
            .collect();
        for (offset, symbol) in symbols
            .iter()
            .filter(|(offset, symbol)| symbol.size > 0 && offset.saturating_add(symbol.size) <= section.size)
        {
            let type_id = types.get(&(&*symbol.name, *offset)).copied().unwrap_or(0);
            self.globals.push(Global {
                name: namesakes.next(&symbol.name).into(),
                map: self.maps.len(),
                offset: *offset as usize,
                size: symbol.size as usize,
                type_id,
            });
        }
    }

    /// The `.values = { [1] = &other }` of a definition at `start`.
    fn initial_slots(&self, section: &Section, start: u64, definition: Type<'_>) -> Vec<(u32, String)> {
        let Some(values) = definition.resolved().members().find(|member| member.name == "values") else {
            return Vec::new();
        };
        let first = start + values.bit_offset / 8;
        let here = |symbol: &&Symbol| {
            symbol.place.is_some_and(|(index, offset)| {
                offset == start && self.elf.sections[index].name == section.name
            })
        };
        let end = self
            .elf
            .symbols
            .iter()
            .filter(here)
            .map(|symbol| start.saturating_add(symbol.size))
            .max()
            .unwrap_or(0)
            .max(first);
        let slot = |(offset, symbol): (&u64, &usize)| {
            let symbol = self.elf.symbols.get(*symbol)?;
            // A static target is its section's symbol plus an addend.
            let addend = u64::from_le_bytes(*section.data.get(*offset as usize..)?.first_chunk()?);
            let place = symbol.place.map(|(section, offset)| (section, offset.wrapping_add(addend)));
            let named = self
                .elf
                .symbols
                .iter()
                .find(|other| !other.name.is_empty() && other.place == place && other.size > 0);
            Some((
                ((offset - first) / 8) as u32,
                if symbol.name.is_empty() { named? } else { symbol }.name.clone(),
            ))
        };
        section.relocations.range(first..end).filter_map(slot).collect()
    }

    /// Types from the old `BPF_ANNOTATE_KV_PAIR` convention.
    fn add_legacy_types(&mut self, btf: &Btf) {
        let pairs: HashMap<_, _> = btf
            .types()
            .filter_map(|ty| Some((ty.name().strip_prefix("____btf_map_")?, ty.resolved())))
            .collect();
        for spec in self.maps.iter_mut().filter(|spec| spec.shape.value_type == 0) {
            let mut members = pairs.get(spec.name.as_str()).into_iter().flat_map(|pair| pair.members());
            if let (Some(key), Some(value)) = (members.next(), members.next()) {
                (spec.shape.key_type, spec.shape.value_type) = (key.ty.id, value.ty.id);
            }
        }
    }
}

fn definition(
    number: u32,
    key_size: u32,
    value_size: u32,
    max_entries: u32,
    flags: u32,
) -> Result<MapDef, String> {
    let kind = MapKind::from_number(number).ok_or_else(|| {
        let name = aya_obj::generated::bpf_map_type::try_from(number)
            .map_or_else(|_| number.to_string(), |kind| format!("{kind:?}"));
        format!("its type, {name}, is not supported")
    })?;
    let mut def = MapDef::new(kind, key_size, value_size, max_entries).with_flags(flags);
    // As libbpf does.
    match kind {
        MapKind::PerfEventArray if max_entries == 0 => def.max_entries = possible_cpus(),
        MapKind::RingBuf if max_entries > 0 => {
            def.max_entries = max_entries.max(4096).checked_next_power_of_two().unwrap_or(max_entries)
        }
        _ => {}
    }
    Ok(def)
}

fn is_pinned_by_name(definition: Type<'_>) -> bool {
    const LIBBPF_PIN_BY_NAME: u32 = 1;
    let pinning = definition.resolved().members().find(|member| member.name == "pinning");
    pinning.and_then(|member| member.ty.resolved().target().resolved().array_len())
        == Some(LIBBPF_PIN_BY_NAME)
}

fn legacy_map(name: &str, bytes: &[u8]) -> Declared {
    match words_of(bytes)[..] {
        [kind, key, value, entries, ref rest @ ..] => {
            Ok(MapSpec::new(name, definition(kind, key, value, entries, rest.first().copied().unwrap_or(0))?))
        }
        _ => Err("its definition is cut short".into()),
    }
}

struct Reader {
    budget: usize,
}

impl Reader {
    fn btf_map(&mut self, name: &str, ty: Type<'_>) -> Declared {
        let mut spec = MapSpec::new(name, self.shape(ty)?);
        let values = ty.resolved().members().find(|member| member.name == "values");
        if let Some(values) = values.filter(|_| spec.def().kind.holds_maps()) {
            let inner = self.shape(values.ty.resolved().target().resolved().target());
            spec.inner = Some(inner.map_err(|reason| format!("in its inner maps, {reason}"))?);
        }
        Ok(spec)
    }

    fn shape(&mut self, ty: Type<'_>) -> Result<Shape, String> {
        self.budget =
            self.budget.checked_sub(ty.resolved().members().count()).ok_or("its definition is too large")?;
        let field = |name: &str| {
            ty.resolved().members().find(|member| member.name == name).map(|member| member.ty.resolved())
        };
        let number = |name| {
            let read = |ty: Type<'_>| {
                ty.variants()
                    .next()
                    .map(|(_, value)| value as u32)
                    .or_else(|| ty.target().resolved().array_len())
            };
            field(name)
                .map_or(Ok(0), |ty| read(ty).ok_or(format!("its `{name}` is not declared with __uint")))
        };
        let (key, value) = (field("key").map(Type::target), field("value").map(Type::target));
        let size = |ty: Option<Type<'_>>, name| ty.and_then(Type::size).map_or_else(|| number(name), Ok);
        let value_size = if field("values").is_some() { 4 } else { size(value, "value_size")? };
        let mut def = definition(
            number("type")?,
            size(key, "key_size")?,
            value_size,
            number("max_entries")?,
            number("map_flags")?,
        )?;
        def.extra = number("map_extra")?;
        if let Some(value) = value.filter(|_| !def.kind.is_fd_map()) {
            self.find_special_fields(value, 0, 0, &mut def)?;
        }
        Ok(Shape { def, key_type: key.map_or(0, |ty| ty.id), value_type: value.map_or(0, |ty| ty.id) })
    }

    fn data_map(&mut self, section: &Section, typed: Option<Type<'_>>) -> Declared {
        let frozen = section.name.starts_with(".rodata");
        let size = u32::try_from(section.size).map_err(|_| "it is larger than 4 GiB")?;
        if frozen && section.data.len() != size as usize {
            return Err("it has no contents".into());
        }
        let mut def =
            MapDef::new(MapKind::Array, 4, size, 1).with_flags(if frozen { flags::RDONLY_PROG } else { 0 });
        typed.map_or(Ok(()), |ty| self.find_special_fields(ty, 0, 0, &mut def))?;
        let shape = Shape { def, key_type: 0, value_type: typed.map_or(0, |ty| ty.id) };
        Ok(MapSpec {
            data: Some(section.data.as_slice().into()),
            frozen,
            ..MapSpec::new(&section.name, shape)
        })
    }

    /// Notes where a value has a spin lock or a timer, and refuses kernel objects.
    fn find_special_fields(
        &mut self,
        ty: Type<'_>,
        offset: u64,
        depth: usize,
        def: &mut MapDef,
    ) -> Result<(), String> {
        self.budget = self
            .budget
            .checked_sub(1)
            .filter(|_| depth <= MAX_DEPTH)
            .ok_or("its value's type is nested too deeply")?;
        let ty = ty.resolved();
        let is_kptr = |alias: Type<'_>| {
            alias.kind() == Kind::TypeTag && (alias.name().contains("kptr") || alias.name() == "uptr")
        };
        let offset32 = offset.try_into().unwrap_or(u32::MAX - 1);
        match (ty.kind(), ty.name()) {
            (Kind::Struct, "bpf_spin_lock") => def.lock_offset = offset32,
            (Kind::Struct, "bpf_timer") => def.timer_offset = offset32,
            (Kind::Struct, name) if KERNEL_FIELDS.contains(&name) => {
                return Err(format!("its values hold a {name}, which is a kernel object"));
            }
            (Kind::Pointer, _) if ty.target().aliases().any(is_kptr) => {
                return Err("its values hold a kptr, which is a kernel object".into());
            }
            (Kind::Array, _) if ty.array_len() != Some(0) => {
                self.find_special_fields(ty.target(), offset, depth + 1, def)?
            }
            (Kind::Struct | Kind::Section, _) => {
                ty.members().try_for_each(|member| {
                    self.find_special_fields(member.ty, offset + member.bit_offset / 8, depth + 1, def)
                })?;
            }
            _ => {}
        }
        Ok(())
    }
}
