//! From the arguments to an object and its maps' state.

use std::path::PathBuf;

use anyhow::{Context, Result};
use uxdp::control::Settings;
use uxdp::{Loaded, Object};

use crate::args::{Engine, Source};

pub struct State(Vec<(PathBuf, Vec<u8>)>);

impl State {
    pub fn files(&self) -> impl Iterator<Item = &[u8]> {
        self.0.iter().map(|(_, json)| &json[..])
    }

    pub fn apply(&self, loaded: &Loaded) -> uxdp::Result<()> {
        self.0.iter().try_for_each(|(path, json)| match loaded.load_state(json) {
            Err(uxdp::Error::Invalid(why) | uxdp::Error::NotFound(why)) => {
                Err(uxdp::Error::Invalid(format!("{}: {why}", path.display())))
            }
            other => other,
        })
    }
}

impl Source {
    pub fn settings(&self, reset: &[String]) -> Settings {
        Settings {
            program: self.program.clone(),
            globals: self.set.clone(),
            max_entries: self.max_entries.clone(),
            reset: reset.into(),
            checked: self.engine.map(|engine| matches!(engine, Engine::Checked)),
        }
    }

    pub fn open(&self) -> Result<Object> {
        let mut object = Object::open(&self.object).map_err(|error| match error {
            uxdp::Error::Damaged(why) => uxdp::Error::Damaged(format!("{}: {why}", self.object.display())),
            other => other,
        })?;
        self.settings(&[]).apply(&mut object)?;
        Ok(object)
    }

    /// The object, set to prepare only the one program that is meant, and that program's name.
    pub fn open_one(&self) -> Result<(Object, String)> {
        let mut object = self.open()?;
        let name = self.settings(&[]).choose(&mut object, None)?;
        Ok((object, name))
    }

    pub fn state(&self) -> Result<State> {
        let read = |path: &PathBuf| {
            Ok((
                path.clone(),
                crate::files::read(path).with_context(|| format!("cannot read {}", path.display()))?,
            ))
        };
        self.maps.iter().map(read).collect::<Result<_>>().map(State)
    }
}
