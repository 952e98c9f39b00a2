use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::{CompileFrom, Engine, Object, Result};

/// What a command line says about an object, besides which one it is.
#[derive(Clone, Default, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Settings {
    pub program: Option<String>,
    pub globals: Vec<(String, String)>,
    pub max_entries: Vec<(String, u32)>,
    pub reset: Vec<String>,
    /// Whether to use the checked engine, if that was said.
    pub checked: Option<bool>,
    /// Whether to compile from IR, and if so whether nothing else will do.
    pub insists_on_ir: Option<bool>,
    /// Whether the file may be a compiled one.
    pub trust: bool,
}

impl Settings {
    /// The bytes of an object or a compiled file.
    pub fn read(path: &Path) -> Result<Vec<u8>> {
        crate::object::read(path)
    }

    /// Parses a file, and applies all but the choice of program. `engine` is the default.
    pub fn open(&self, bytes: &[u8], engine: Option<Engine>) -> Result<Object> {
        let mut object = match self.trust && crate::compiled::is_compiled(bytes) {
            // SAFETY: with `--trust` the operator vouches for the file.
            true => unsafe { Object::from_compiled(bytes) }?,
            false => Object::from_bytes(bytes)?,
        };
        engine.map(|engine| object.set_engine(engine));
        if let Some(insists) = self.insists_on_ir {
            // SAFETY: with `--from` the operator vouches for the source.
            unsafe { object.compile_from(if insists { CompileFrom::Ir } else { CompileFrom::Auto }) };
        }
        self.globals
            .iter()
            .try_for_each(|(name, value)| object.set_global_from_text(name, value).map(drop))?;
        self.max_entries
            .iter()
            .try_for_each(|(name, entries)| object.set_max_entries(name, *entries).map(drop))?;
        self.reset.iter().try_for_each(|name| object.reset_map(name).map(drop))?;
        self.checked.map(|checked| object.set_engine(if checked { Engine::Checked } else { Engine::Jit }));
        Ok(object)
    }

    /// Sets the object to prepare only the one program that is meant, and returns its name.
    /// `habit` decides between several.
    pub fn choose(&self, object: &mut Object, habit: Option<&str>) -> Result<String> {
        let (all, for_interfaces): (Vec<_>, Vec<_>) =
            (object.programs().collect(), object.interface_programs().collect());
        let name = match (self.program.as_deref(), &all[..], &for_interfaces[..]) {
            (Some(name), ..) | (None, &[name], _) | (None, _, &[name]) => name,
            // Loading says what the object has instead.
            (None, [], _) => "",
            _ => habit.filter(|name| all.contains(name)).ok_or_else(|| {
                crate::Error::invalid(format!(
                    "the object has several programs; choose one with --program: {}",
                    all.join(", ")
                ))
            })?,
        }
        .to_owned();
        object.select([&name]);
        Ok(name)
    }
}
