//! A folder of pinned maps. `docs/operations.md` has the format.
//!
//! A map whose entries name programs or other maps holds addresses, so it stays in memory. Its file
//! is a hash map of [`Record`]s, from which it is filled again.

use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use uxdp_core::{MapSpec, Origins, Plain, earlier_names};
use uxdp_maps::{CreateError, MapDef, MapKind, Pinned, Storage};

use uxdp_maps::lock;

use super::{Content, Slot};
use crate::{Error, Object, Pod, Result, Zeroable};

/// How long a process that is ending may keep the folder.
const TIMEOUT: Duration = Duration::from_secs(2);

/// The file that says which object each map is from.
const ORIGINS: &str = "origins.1.json";

/// One slot: its value, and the name of the program, map or file that it holds.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Record {
    value: [u8; 8],
    /// The capacity of an inner map.
    max_entries: u32,
    holds: u8,
    name_len: u8,
    name: [u8; 250],
}

const NOTHING: u8 = 0;
const PROGRAM: u8 = 1;
const NAMED_MAP: u8 = 2;
const INNER_MAP: u8 = 3;

/// Whether the map gets a file. Constants come from the object, and events are for the moment.
pub(crate) fn keeps(spec: &MapSpec) -> bool {
    !spec.frozen && spec.def().kind.storage() != Storage::Ring && spec.def().validate().is_ok()
}

/// What a map's file must be.
#[derive(Clone, Copy)]
struct Plan {
    def: MapDef,
    template: Option<MapDef>,
    /// A checksum of what the file's own definition does not say.
    purpose: u32,
}

impl Plan {
    fn new(def: MapDef, template: Option<MapDef>, mut details: String) -> Self {
        for MapDef { kind, key_size, value_size, flags, .. } in
            [def].iter().filter(|def| def.kind.is_fd_map()).chain(&template)
        {
            details += &format!("{} {key_size} {value_size} {flags};", *kind as u32);
        }
        Self { def, template, purpose: crc32fast::hash(details.as_bytes()) }
    }

    fn named(object: &Object, index: usize) -> Self {
        let (spec, variables) = (&object.file.maps[index], object.variables(index));
        let declared =
            variables.into_iter().map(|(name, offset, size)| (uxdp_core::unnumbered(name), offset, size));
        let variables = std::collections::BTreeSet::from_iter(declared)
            .iter()
            .map(|(name, offset, size)| format!("{name} {offset} {size};"))
            .collect();
        Self::new(*spec.def(), spec.inner.map(|inner| inner.def), variables)
    }

    fn stored(&self) -> MapDef {
        match self.def.kind.is_fd_map() {
            true => MapDef::new(
                MapKind::Hash,
                self.def.key_size,
                size_of::<Record>() as u32,
                self.def.max_entries,
            ),
            false => self.def,
        }
    }
}

/// A new file under a temporary name, which is removed unless it is committed.
pub(crate) struct Staged(PathBuf);

impl Drop for Staged {
    fn drop(&mut self) {
        _ = std::fs::remove_file(&self.0);
    }
}

struct Stored {
    map: uxdp_maps::Map,
    /// The file of a map with slots.
    records: Option<uxdp_maps::Map>,
    /// The file's name, without its ending.
    stem: String,
}

pub(crate) struct Pins {
    folder: PathBuf,
    /// By the maps' ids.
    stored: Mutex<HashMap<u32, Stored>>,
    /// Last, so that the folder stays locked until every file is sealed.
    _lock: File,
}

/// A map's name as a file's. A leading dot, which would hide the file, becomes `@`.
fn stem(name: &str) -> String {
    let escape = |(at, byte): (usize, u8)| match byte {
        b'.' if at == 0 => "@".into(),
        b'.' | b'_' | b'-' | b'0'..=b'9' | b'a'..=b'z' | b'A'..=b'Z' => char::from(byte).to_string(),
        _ => format!("%{byte:02x}"),
    };
    name.bytes().enumerate().map(escape).collect()
}

/// Whether `file` is that of an inner map that was made for one of the object's maps.
fn is_inner_of(object: &Object, file: &str) -> bool {
    file.split_once('+')
        .is_some_and(|(outer, _)| object.file.maps.iter().any(|spec| stem(&spec.name) == outer))
}

impl Pins {
    pub fn open(folder: &Path) -> Result<Self> {
        let failed = Error::system(format!("keep maps in {}", folder.display()));
        std::fs::DirBuilder::new().recursive(true).mode(0o700).create(folder).map_err(&failed)?;
        let (file, deadline) = (File::open(folder).map_err(&failed)?, Instant::now() + TIMEOUT);
        while file.try_lock().is_err() {
            if Instant::now() > deadline {
                return Err(failed(std::io::Error::other(
                    "another instance has the folder; stop it, or choose another",
                )));
            }
            std::thread::sleep(Duration::from_millis(5));
        }
        Ok(Self {
            folder: std::path::absolute(folder).map_err(&failed)?,
            stored: Mutex::default(),
            _lock: file,
        })
    }

    fn path(&self, stem: &str) -> PathBuf {
        self.folder.join(format!("{stem}.map"))
    }

    fn refused(&self, stem: &str, name: &str, why: impl std::fmt::Display) -> Error {
        let path = self.path(stem);
        Error::invalid(format!(
            "cannot use {}: {why}; to start map `{name}` empty, use `--reset {name}`",
            path.display()
        ))
    }

    fn inspect(&self, stem: &str, name: &str, plan: Plan) -> Result<Option<Pinned>> {
        let file = match File::options()
            .read(true)
            .write(true)
            .custom_flags(rustix::fs::OFlags::NOFOLLOW.bits() as i32)
            .open(self.path(stem))
        {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => return Ok(None),
            file => file.map_err(Error::system(format_args!("open {}", self.path(stem).display())))?,
        };
        match Pinned::inspect(file).map_err(|error| self.refused(stem, name, error))? {
            file if (*file.def(), file.purpose()) == (plan.stored(), plan.purpose) => Ok(Some(file)),
            file if *file.def() == plan.stored() || plan.def.kind.is_fd_map() => Err(self.refused(
                stem,
                name,
                "it has another shape: its variables, entries or inner maps are not the object's",
            )),
            file => {
                let (held, wanted) = (file.def().describe(), plan.def.describe());
                Err(self.refused(
                    stem,
                    name,
                    format!("it has another shape: {held}, where the object has {wanted}"),
                ))
            }
        }
    }

    /// Those of the objects that last had the folder. A single object leaves none.
    fn origins(&self) -> Result<Origins> {
        let path = self.folder.join(ORIGINS);
        let Ok(text) = std::fs::read(&path) else { return Ok(Origins::new()) };
        serde_json::from_slice(&text)
            .map_err(|error| Error::invalid(format!("cannot use {}: {error}; remove it", path.display())))
    }

    /// An error if a map would get another object's file, or miss its own. Files go by names, which change with a chain.
    pub fn check_origins(&self, object: &Object, predecessor: Option<&Object>) -> Result<()> {
        let old = predecessor.map_or_else(|| self.origins(), |old| Ok(old.origins()))?;
        let earlier = earlier_names(&old, &object.origins());
        for name in object.file.maps.iter().filter(|spec| keeps(spec)).map(|spec| &spec.name) {
            if let Some(earlier) =
                earlier.get(name).filter(|earlier| *earlier != name && !object.reset.contains(name))
            {
                return Err(Error::invalid(format!(
                    "pinned map `{}` would be called `{}` among these objects; keep their order and file names, \
                     or move the state to a new folder with --dump-maps and --maps",
                    Plain(earlier),
                    Plain(name)
                )));
            }
        }
        Ok(())
    }

    pub fn inspect_named(&self, object: &Object, index: usize) -> Result<Option<Pinned>> {
        let name = &object.file.maps[index].name;
        self.inspect(&stem(name), name, Plan::named(object, index))
    }

    /// Remembers a file, and returns its map.
    fn register(
        &self,
        stem: String,
        file: uxdp_maps::Map,
        plan: Plan,
    ) -> Result<uxdp_maps::Map, CreateError> {
        let (map, records) = match plan.def.kind.is_fd_map() {
            true => (uxdp_maps::Map::create(plan.def, plan.template)?, Some(file)),
            false => (file, None),
        };
        lock(&self.stored).insert(map.id(), Stored { map: map.clone(), records, stem });
        Ok(map)
    }

    fn adopt(&self, file: Pinned, stem: &str, name: &str, plan: Plan) -> Result<(uxdp_maps::Map, Vec<Slot>)> {
        let file = file.adopt().map_err(|error| self.refused(stem, name, error))?;
        let mut records = Vec::new();
        if plan.def.kind.is_fd_map() {
            file.for_each(|key, record| {
                records.push((key.to_vec(), bytemuck::pod_read_unaligned::<Record>(record)))
            });
        }
        let slot = |(key, record): (Vec<u8>, Record)| {
            let held = record.name.get(..record.name_len.into()).and_then(|name| str::from_utf8(name).ok());
            let content = match (record.holds, held, plan.template) {
                (NOTHING, ..) => Content::Nothing,
                (PROGRAM, Some(program), _) => Content::Program(program.into()),
                (NAMED_MAP, Some(map), _) => Content::Named(map.into()),
                (INNER_MAP, Some(inner), Some(template)) if !inner.contains('/') => {
                    self.adopt_inner(inner, name, MapDef { max_entries: record.max_entries, ..template })?
                }
                _ => return Err(self.refused(stem, name, CreateError::Damaged("an entry names nothing"))),
            };
            Ok(Slot { key, value: record.value[..plan.def.value_size as usize].to_vec(), content })
        };
        let slots = records.into_iter().map(slot).collect::<Result<_>>()?;
        Ok((self.register(stem.into(), file, plan).map_err(|error| self.refused(stem, name, error))?, slots))
    }

    fn adopt_inner(&self, stem: &str, name: &str, def: MapDef) -> Result<Content> {
        let open =
            lock(&self.stored).values().find(|stored| stored.stem == stem).map(|stored| stored.map.clone());
        let (map, slots) = match (open, Plan::new(def, None, String::new())) {
            (Some(map), _) => (map, Vec::new()),
            (None, plan) => {
                let file = self
                    .inspect(stem, name, plan)?
                    .ok_or_else(|| self.refused(stem, name, "it is missing"))?;
                self.adopt(file, stem, name, plan)?
            }
        };
        Ok(Content::Inner(map, slots))
    }

    pub fn adopt_named(&self, file: Pinned, spec: &MapSpec) -> Result<(uxdp_maps::Map, Vec<Slot>)> {
        let plan =
            Plan { def: *spec.def(), template: spec.inner.map(|inner| inner.def), purpose: file.purpose() };
        if file.is_outdated() {
            log::warn!(
                "pinned map `{}` gets a newer format, which earlier releases cannot open",
                uxdp_core::Plain(&spec.name)
            );
        }
        self.adopt(file, &stem(&spec.name), &spec.name, plan)
    }

    fn create(&self, stem: String, plan: Plan) -> Result<(uxdp_maps::Map, Staged)> {
        let staged = Staged(self.folder.join(format!("{stem}.map.new")));
        let create = || {
            _ = std::fs::remove_file(&staged.0);
            let file = File::options().read(true).write(true).create_new(true).mode(0o600).open(&staged.0)?;
            self.register(
                stem.clone(),
                uxdp_maps::Map::create_pinned(file, plan.stored(), plan.purpose)?,
                plan,
            )
        };
        let (path, size) = (self.path(&stem), uxdp_maps::layout::Layout::of(&plan.stored()).size);
        match create() {
            Ok(map) => Ok((map, staged)),
            Err(CreateError::Memory(error)) => Err(Error::system(format_args!(
                "give {} the {size} bytes that it needs",
                path.display()
            ))(error)),
            Err(error) => Err(Error::invalid(format!("cannot make {}: {error}", path.display()))),
        }
    }

    pub fn create_named(
        &self,
        object: &Object,
        index: usize,
        staged: &mut Vec<Staged>,
    ) -> Result<uxdp_maps::Map> {
        let (map, file) = self.create(stem(&object.file.maps[index].name), Plan::named(object, index))?;
        staged.push(file);
        Ok(map)
    }

    pub fn create_inner(&self, outer: &str, def: MapDef) -> Result<uxdp_maps::Map> {
        let stem = format!("{}+{:016x}", stem(outer), fastrand::u64(..));
        let (map, staged) = self.create(stem, Plan::new(def, None, String::new()))?;
        staged.commit().map(|()| map)
    }

    /// Notes what the slot at `key` holds now, if it is to be kept.
    pub fn record(&self, map: &uxdp_maps::Map, key: &[u8], slot: Option<Slot>) -> Result<(), String> {
        let stored = lock(&self.stored);
        let Some(records) = stored.get(&map.id()).and_then(|stored| stored.records.as_ref()) else {
            return Ok(());
        };
        let mut record = Record::zeroed();
        let name = match slot.as_ref().map(|slot| &slot.content) {
            Some(Content::Nothing) => Some((NOTHING, "")),
            Some(Content::Program(name)) => Some((PROGRAM, name.as_str())),
            Some(Content::Named(name)) => Some((NAMED_MAP, name.as_str())),
            Some(Content::Inner(inner, _)) => {
                record.max_entries = inner.def().max_entries;
                stored.get(&inner.id()).map(|inner| (INNER_MAP, inner.stem.as_str()))
            }
            None => None,
        };
        let Some((slot, (holds, name))) = slot.as_ref().zip(name) else {
            _ = records.delete(key);
            return Ok(());
        };
        record
            .name
            .get_mut(..name.len())
            .ok_or("a name of more than 250 bytes cannot be pinned")?
            .copy_from_slice(name.as_bytes());
        record.value[..slot.value.len()].copy_from_slice(&slot.value);
        (record.holds, record.name_len) = (holds, name.len() as u8);
        records.update(key, bytemuck::bytes_of(&record), 0).map_err(|error| error.to_string())
    }

    /// Closes the files that nothing uses, and removes those of `object`'s inner maps among them.
    pub fn sweep(&self, object: &Object) {
        let unused: Vec<_> = lock(&self.stored).extract_if(|_, stored| stored.map.is_sole()).collect();
        for (_, stored) in unused.iter().filter(|(_, stored)| is_inner_of(object, &stored.stem)) {
            _ = std::fs::remove_file(self.path(&stored.stem));
        }
    }
}

impl Staged {
    fn commit(self) -> Result<()> {
        std::fs::rename(&self.0, self.0.with_extension(""))
            .map_err(Error::system(format_args!("rename {}", self.0.display())))
    }
}

impl Pins {
    /// Puts an object's new files in place, and removes the inner maps that a crash left in no slot.
    pub fn commit(&self, object: &Object, mut staged: Vec<Staged>) -> Result<()> {
        if object.file.entry().is_some() {
            let origins = Staged(self.folder.join(format!("{ORIGINS}.new")));
            std::fs::write(&origins.0, serde_json::json!(object.origins()).to_string())
                .map_err(Error::system(format_args!("write {}", origins.0.display())))?;
            staged.push(origins);
        } else {
            // There is one only if several objects have had the folder.
            _ = std::fs::remove_file(self.folder.join(ORIGINS));
        }
        staged.into_iter().try_for_each(Staged::commit)?;
        let open: std::collections::HashSet<_> =
            lock(&self.stored).values().map(|stored| self.path(&stored.stem)).collect();
        for entry in std::fs::read_dir(&self.folder).into_iter().flatten().flatten() {
            let is_inner = entry
                .file_name()
                .to_str()
                .is_some_and(|file| file.ends_with(".map") && is_inner_of(object, file));
            if is_inner && !open.contains(&entry.path()) {
                _ = std::fs::remove_file(entry.path());
            }
        }
        Ok(())
    }
}
