//! Several objects as one: with one list of programs, maps and variables, and perhaps a [chain](crate::chain).
//!
//! The first object keeps its names. So do the others, but for a name that two objects have, which becomes `LABEL:NAME`.
//! As bytes a bundle has its objects unchanged, so all that stores or sends an object takes one.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use super::{Global, ObjectFile, Skipped};
use crate::btf::{Btf, Shift};
use crate::{AttachType, Hook, LoadError, MapSpec, Plain, Relocated, chain};

const MAGIC: &[u8] = b"uxdpbndl";
const VERSION: u32 = 1;
/// The most objects of a bundle.
const MAX_OBJECTS: usize = 64;

/// One object of a bundle.
#[derive(Clone, Debug)]
pub struct Member {
    /// What tells its names from those of the others.
    pub label: String,
    /// Its program in the chain, if it has one there. The first object must have.
    pub program: Option<String>,
    /// The object.
    pub file: ObjectFile,
}

#[derive(Debug)]
pub(super) struct Bundle {
    members: Vec<Member>,
    shifts: Vec<Shift>,
    /// How many members have each name.
    owners: HashMap<String, usize>,
}

fn invalid(why: impl std::fmt::Display) -> LoadError {
    LoadError::Unlinkable(Plain(why).to_string())
}

impl Bundle {
    fn new(mut members: Vec<Member>, btf: &mut Btf) -> Self {
        let mut owners = HashMap::from([chain::NAME, chain::COUNTS].map(|name| (name.to_owned(), 1)));
        for index in 0..members.len() {
            if members[..index].iter().any(|earlier| earlier.label == members[index].label) {
                members[index].label += &format!("-{}", index + 1);
            }
            for name in BTreeSet::from_iter(members[index].file.names()) {
                *owners.entry(name.into()).or_default() += 1;
            }
        }
        let append =
            |member: &Member| member.file.btf.as_ref().map_or(Shift::default(), |own| btf.append(own));
        Self { shifts: members.iter().map(append).collect(), members, owners }
    }

    /// What a member's program, map or variable is called in the bundle.
    fn name(&self, member: usize, name: &str) -> String {
        let pins = |other: &Member| other.file.pinned_by_name.contains(name);
        let first_to_pin = self.members.iter().position(pins).filter(|_| pins(&self.members[member]));
        let member = first_to_pin.unwrap_or(member);
        let sharers = first_to_pin.map_or(1, |_| self.members.iter().filter(|other| pins(other)).count());
        let keeps_it = member == 0 && ![chain::NAME, chain::COUNTS].contains(&name);
        if keeps_it || self.owners.get(name).is_none_or(|count| *count <= sharers) {
            return name.into();
        }
        format!("{}:{name}", self.members[member].label)
    }

    fn chain(&self) -> Vec<String> {
        let named = |(index, member): (usize, &Member)| Some(self.name(index, member.program.as_ref()?));
        self.members.iter().enumerate().filter_map(named).collect()
    }
}

impl ObjectFile {
    /// Makes one object of several. If more than one has a program for the chain, it gains a program that runs those.
    pub fn bundle(members: Vec<Member>) -> Result<Self, LoadError> {
        if members.len() > MAX_OBJECTS || members.iter().any(|member| member.file.bundle.is_some()) {
            return Err(invalid("there may be at most 64, and none that is made of several already"));
        }
        let (mut whole, mut btf) = (Self::default(), Btf::default());
        let bundle = Bundle::new(members, &mut btf);
        (0..bundle.members.len()).try_for_each(|member| whole.add_member(&bundle, member))?;
        whole.add_chain(&bundle.chain())?;
        Ok(Self { btf: Some(btf.into()), bundle: Some(Arc::new(bundle)), ..whole })
    }

    fn add_member(&mut self, bundle: &Bundle, member: usize) -> Result<(), LoadError> {
        let (Member { file, program, label }, shift) = (&bundle.members[member], bundle.shifts[member]);
        let (name, mut places) = (|name: &str| bundle.name(member, name), Vec::new());
        if let Some(missing) = program.as_ref().filter(|program| file.attach_type(program).is_none()) {
            return Err(invalid(format!(
                "{label} has no XDP program `{missing}`, only {}",
                crate::name_list(file.programs())
            )));
        }
        for own in &file.maps {
            let slots = own.slots.iter().map(|(index, held)| (*index, name(held))).collect();
            let mut spec = MapSpec { name: name(&own.name), slots, ..own.clone() };
            for shape in std::iter::once(&mut spec.shape).chain(&mut spec.inner) {
                (shape.key_type, shape.value_type) = (shift.id(shape.key_type), shift.id(shape.value_type));
            }
            let defs = |spec: &MapSpec| (*spec.def(), spec.inner.map(|inner| inner.def));
            match self.maps.iter().position(|known| known.name == spec.name) {
                Some(place) if defs(&self.maps[place]) != defs(&spec) => {
                    let [first, second] = [&self.maps[place], &spec].map(|spec| spec.def().describe());
                    return Err(invalid(format!(
                        "they pin map `{}` by name, but it is {first} in an earlier one, and {second} in {label}",
                        own.name
                    )));
                }
                Some(place) => {
                    self.maps[place].slots.append(&mut spec.slots);
                    places.push(place);
                }
                None => {
                    places.push(self.maps.len());
                    self.maps.push(spec);
                }
            }
        }
        let global = |own: &Global| Global {
            name: name(&own.name),
            map: places[own.map],
            type_id: shift.id(own.type_id),
            ..*own
        };
        self.globals.extend(file.globals.iter().map(global));
        self.programs
            .extend(file.programs.iter().map(|(own, place, attach_type)| (name(own), *place, *attach_type)));
        let skipped = |own: &Skipped| Skipped { name: name(&own.name), reason: own.reason.clone() };
        self.skipped_programs.extend(file.skipped_programs.iter().map(skipped));
        self.skipped_maps.extend(file.skipped_maps.iter().map(skipped));
        Ok(())
    }

    fn add_chain(&mut self, programs: &[String]) -> Result<(), LoadError> {
        let types = || programs.iter().filter_map(|name| Some((name, self.attach_type(name)?)));
        if programs.len() < 2 {
            return Ok(());
        } else if programs.len() > chain::MAX_PROGRAMS {
            return Err(invalid(format!("a chain has at most {} programs", chain::MAX_PROGRAMS)));
        } else if let Some((name, _)) = types().find(|(_, own)| own.hook != Hook::Interface) {
            return Err(invalid(format!(
                "`{name}` is for a DEVMAP or CPUMAP entry, so it cannot be in a chain"
            )));
        }
        let attach_type =
            AttachType { hook: Hook::Interface, fragments: types().all(|(_, own)| own.fragments) };
        self.programs.push((chain::NAME.into(), (0, 0), attach_type));
        self.maps.push(chain::counts());
        Ok(())
    }

    /// The programs of its chain, in order, if it has one.
    pub fn chain(&self) -> Vec<String> {
        self.bundle.as_ref().map(|bundle| bundle.chain()).filter(|chain| chain.len() > 1).unwrap_or_default()
    }

    /// The program that a bundle was made to run.
    pub fn entry(&self) -> Option<String> {
        let mut chain = self.bundle.as_ref()?.chain();
        if chain.len() > 1 { Some(chain::NAME.into()) } else { chain.pop() }
    }

    /// What the program, map or variable that has this name in one of a bundle's objects is called in the bundle.
    pub fn name_in_bundle(&self, member: usize, name: &str) -> String {
        self.bundle.as_ref().map_or_else(|| name.into(), |bundle| bundle.name(member, name))
    }

    /// The objects that it is made of, with their labels. Any other is its own only member, with `label`.
    pub fn members<'a>(&'a self, label: &'a str) -> Vec<(&'a str, &'a Self)> {
        let all =
            |bundle: &'a Arc<Bundle>| bundle.members.iter().map(|own| (&*own.label, &own.file)).collect();
        self.bundle.as_ref().map_or_else(|| vec![(label, self)], all)
    }

    /// Those of its programs, maps and variables.
    fn names(&self) -> impl Iterator<Item = &str> {
        let maps = self.maps.iter().map(|spec| &*spec.name);
        self.programs().chain(maps).chain(self.globals.iter().map(|global| &*global.name))
    }

    pub(super) fn relocate_in(&self, bundle: &Bundle, name: &str) -> Option<Result<Relocated, LoadError>> {
        if name == chain::NAME {
            let (attach_type, counts) = (self.attach_type(name)?, self.maps.last()?.clone());
            let programs: Result<Vec<_>, _> =
                bundle.chain().iter().filter_map(|name| self.relocate(name)).collect();
            return Some(programs.and_then(|programs| chain::link(&programs, attach_type, counts)));
        }
        let (member, linked) =
            bundle.members.iter().enumerate().find_map(|(index, Member { file, .. })| {
                Some((index, file.relocate(file.programs().find(|own| bundle.name(index, own) == name)?)?))
            })?;
        Some(linked.map(|mut program| {
            program.shift_types(bundle.shifts[member]);
            // The bundle's have the capacities and constants that were set since.
            for spec in &mut program.maps {
                let name = bundle.name(member, &spec.name);
                self.maps.iter().filter(|known| known.name == name).for_each(|known| spec.clone_from(known));
            }
            Relocated { name: name.into(), btf: self.btf.clone(), ..program }
        }))
    }

    /// The bytes of a bundle, from each member's label, program and bytes.
    pub fn pack<'a>(members: impl IntoIterator<Item = (&'a str, Option<&'a str>, &'a [u8])>) -> Vec<u8> {
        let mut packed = [MAGIC, &VERSION.to_le_bytes()].concat();
        for (label, program, bytes) in members {
            for field in [label.as_bytes(), program.unwrap_or_default().as_bytes(), bytes] {
                packed.extend((field.len() as u32).to_le_bytes().iter().chain(field));
            }
        }
        packed
    }

    /// Parses what [`Self::pack`] has made, if the bytes are that.
    pub(super) fn unpack(bytes: &[u8]) -> Option<Result<Self, LoadError>> {
        let body = bytes.strip_prefix(MAGIC)?;
        let Some(mut rest) = body.strip_prefix(&VERSION.to_le_bytes()) else {
            return Some(Err(LoadError::damaged("its objects were put together by a later uxdp")));
        };
        let fields = Vec::from_iter(std::iter::from_fn(|| {
            let (len, after) = rest.split_first_chunk()?;
            let (field, after) = after.split_at_checked(u32::from_le_bytes(*len) as usize)?;
            rest = after;
            Some(field)
        }));
        let (members, []) = fields.as_chunks::<3>() else {
            return Some(Err(LoadError::damaged("it is cut short")));
        };
        let member = |[label, program, bytes]: &[&[u8]; 3]| {
            let [label, program] = [label, program].map(|text| String::from_utf8_lossy(text).into_owned());
            Ok(Member {
                label,
                program: Some(program).filter(|name| !name.is_empty()),
                file: Self::parse_elf(bytes)?,
            })
        };
        Some(members.iter().map(member).collect::<Result<_, _>>().and_then(Self::bundle))
    }
}
