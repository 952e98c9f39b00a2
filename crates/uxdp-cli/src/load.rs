//! From the arguments to an object and its maps' state.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use uxdp::{Frames, Loaded, Object, Program};
use uxdp_control::Settings;
use uxdp_control::state::StateFile;

use crate::args::{Engine, Origin, Source, Training};

pub struct State(Vec<(PathBuf, StateFile)>);

impl State {
    pub fn files(&self) -> impl Iterator<Item = &[u8]> {
        self.0.iter().map(|(_, json)| &json[..])
    }

    pub fn apply(&self, loaded: &Loaded) -> uxdp::Result<()> {
        self.0.iter().try_for_each(|(path, json)| match json.stream(|json| loaded.load_state(json)) {
            Err(uxdp::Error::Invalid(why) | uxdp::Error::NotFound(why)) => {
                Err(uxdp::Error::Invalid(format!("{}: {why}", path.display())))
            }
            other => other,
        })
    }
}

impl Training {
    pub fn frames(&self) -> Result<Option<Frames>> {
        let read = |path: &PathBuf| {
            let frames = crate::input::read_frames(path, true)
                .with_context(|| format!("cannot train on {}", path.display()))?;
            ensure!(!frames.is_empty(), "{} has no frame to train on", path.display());
            Ok(frames)
        };
        self.train.as_ref().map(read).transpose()
    }

    /// Trains each of the programs, if that was asked for.
    pub fn apply<'a>(&self, programs: impl IntoIterator<Item = &'a Program>, cpu: Option<u32>) -> Result<()> {
        let Some(frames) = self.frames()? else { return Ok(()) };
        Ok(programs.into_iter().try_for_each(|program| program.train(&frames, cpu))?)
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
            insists_on_ir: self.from.filter(|from| *from != Origin::Bytecode).map(|from| from == Origin::Ir),
            trust: self.trust,
            hot_path: self.hot_path.map(Into::into),
        }
    }

    pub fn parse(&self, bytes: &[u8], settings: &Settings) -> Result<Object> {
        if settings.checked == Some(true) && settings.hot_path == Some(uxdp::HotPath::On) {
            log::warn!("`--hot-path on` has no effect, because the checked engine compiles nothing");
        }
        Ok(Object::from_settings(settings, bytes, None).map_err(|error| match error {
            uxdp::Error::Damaged(why) => uxdp::Error::Damaged(format!("{}: {why}", self.object.display())),
            other => other,
        })?)
    }

    pub fn open(&self) -> Result<Object> {
        self.parse(&uxdp_core::ObjectFile::read(&self.object)?, &self.settings(&[]))
    }

    /// The object, set to prepare only the one program that is meant, and that program's name.
    /// `prefers_ir` changes the default of `--from`, for an object that has IR.
    pub fn open_one(&self, prefers_ir: bool) -> Result<(Object, String)> {
        let (bytes, mut settings) = (uxdp_core::ObjectFile::read(&self.object)?, self.settings(&[]));
        let mut object = self.parse(&bytes, &settings)?;
        if prefers_ir && self.from.is_none() && object.has_ir() {
            settings.insists_on_ir = Some(false);
            object = self.parse(&bytes, &settings)?;
        }
        let name = object.choose_program(&settings, None)?;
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
