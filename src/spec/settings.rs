//! Applies a command line's settings, in the `uxdp` command and in the instance that `uxdp replace` sends them to.

use std::path::Path;

use uxdp_control::Settings;

use crate::{CompileFrom, Engine, Object, Result};

#[doc(hidden)]
impl Object {
    /// Whether these are the bytes of a compiled file.
    pub fn is_compiled(bytes: &[u8]) -> bool {
        super::compiled::is_compiled(bytes)
    }

    /// The object with the label of a file that has this path.
    pub fn labelled(self, path: &Path) -> Self {
        Self { label: path.file_prefix().unwrap_or_default().display().to_string(), ..self }
    }

    /// Parses a file, and applies all but the choice of program. The engine and the hot path are by default as in `running`.
    pub fn from_settings(settings: &Settings, bytes: &[u8], running: Option<&Object>) -> Result<Object> {
        let mut object = match settings.trust && super::compiled::is_compiled(bytes) {
            // SAFETY: with `--trust` the operator vouches for the file.
            true => unsafe { Object::from_compiled(bytes) }?,
            false => Object::from_bytes(bytes)?,
        };
        if let Some(path) = &settings.path {
            object = object.labelled(path.as_ref());
        }
        if let Some(running) = running {
            (object.engine, object.hot_path) = (running.engine, running.hot_path);
            object.has_chosen_engine = running.has_chosen_engine;
        }
        object.hot_path = settings.hot_path.unwrap_or(object.hot_path);
        if let Some(insists) = settings.insists_on_ir {
            // SAFETY: with `--from` the operator vouches for the source.
            unsafe { object.compile_from(if insists { CompileFrom::Ir } else { CompileFrom::Auto }) };
        }
        settings
            .globals
            .iter()
            .try_for_each(|(name, value)| object.set_global_from_text(name, value).map(drop))?;
        settings
            .max_entries
            .iter()
            .try_for_each(|(name, entries)| object.set_max_entries(name, *entries).map(drop))?;
        settings.reset.iter().try_for_each(|name| object.reset_map(name).map(drop))?;
        if let Some(checked) = settings.checked {
            object.set_engine(if checked { Engine::Checked } else { Engine::Jit });
        }
        Ok(object)
    }

    /// Sets the object to prepare only the one program that is meant, and returns its name.
    /// `current` decides between several.
    pub fn choose_program(&mut self, settings: &Settings, current: Option<&str>) -> Result<String> {
        let (all, for_interfaces): (Vec<_>, Vec<_>) =
            (self.programs().collect(), self.interface_programs().collect());
        let entry = self.file.entry();
        let name = match (entry.as_deref().or(settings.program.as_deref()), &all[..], &for_interfaces[..]) {
            (Some(name), ..) | (None, &[name], _) | (None, _, &[name]) => name,
            // Loading says what the object has instead.
            (None, [], _) => "",
            _ => current.filter(|name| all.contains(name)).ok_or_else(|| {
                crate::Error::invalid(format!(
                    "the object has several programs; choose one with --program: {}",
                    all.join(", ")
                ))
            })?,
        }
        .to_owned();
        self.select([&name]);
        Ok(name)
    }
}
