//! From the arguments to an object and its maps' state.

use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use uxdp::{Loaded, Object};

use crate::args::{Engine, Source};

pub struct State(Vec<(PathBuf, Vec<u8>)>);

impl State {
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
    pub fn open(&self) -> Result<Object> {
        let mut object = Object::open(&self.object).map_err(|error| match error {
            uxdp::Error::Damaged(why) => uxdp::Error::Damaged(format!("{}: {why}", self.object.display())),
            other => other,
        })?;
        self.set.iter().try_for_each(|(name, value)| object.set_global_from_text(name, value).map(drop))?;
        self.max_entries
            .iter()
            .try_for_each(|(name, entries)| object.set_max_entries(name, *entries).map(drop))?;
        match self.engine {
            Some(Engine::Jit) => object.set_engine(uxdp::Engine::Jit),
            Some(Engine::Checked) => object.set_engine(uxdp::Engine::Checked),
            None => &mut object,
        };
        Ok(object)
    }

    /// The object, set to prepare only the one program that is meant, and that program's name.
    pub fn open_one(&self) -> Result<(Object, String)> {
        let mut object = self.open()?;
        let name = match (&self.program, &object.programs().collect::<Vec<_>>()[..]) {
            (Some(name), _) => name.clone(),
            (None, [only]) => (*only).into(),
            // Loading says what the object has instead.
            (None, []) => String::new(),
            (None, several) => {
                bail!("the object has several programs; choose one with --program: {}", several.join(", "))
            }
        };
        object.select([&name]);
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
