//! From the arguments to an object and its maps' state.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use uxdp::{Chain, Frames, Loaded, Object, Program};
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
            crate::input::read_frames(path, self.pad, true)
                .with_context(|| format!("cannot train on {}", path.display()))
        };
        self.train.as_ref().map(read).transpose()
    }

    /// Trains each of the programs, if that was asked for.
    pub fn apply<'a>(&self, programs: impl IntoIterator<Item = &'a Program>, cpu: Option<u32>) -> Result<()> {
        let Some(frames) = self.frames()? else { return Ok(()) };
        Ok(programs.into_iter().try_for_each(|program| program.train(&frames, cpu))?)
    }
}

/// Opens an object that is to be linked with others.
fn open_member(path: &Path) -> Result<Object> {
    let bytes = uxdp_core::ObjectFile::read(path)?;
    ensure!(
        !Object::is_compiled(&bytes),
        "{} is a compiled file, which cannot be linked with others; give the objects to `uxdp compile` together",
        path.display()
    );
    Ok(Object::from_bytes(&bytes).with_context(|| path.display().to_string())?.labelled(path))
}

/// Opens one of several objects, and finds the program that is meant. `flag` is how to name one.
fn open_link(path: &Path, program: Option<&str>, flag: &str) -> Result<(Object, String)> {
    let object = open_member(path)?;
    let names: Vec<_> = program.map_or_else(|| object.interface_programs().collect(), |name| vec![name]);
    let name = match names[..] {
        [name] => name.to_owned(),
        [] => bail!("{} has no XDP program for an interface", path.display()),
        _ => bail!(
            "{} has several programs; choose one with {flag}: {}",
            path.display(),
            uxdp_core::name_list(names)
        ),
    };
    Ok((object, name))
}

/// Opens `OBJECT[:PROGRAM]`. A file's own name may have a colon.
fn open_next(word: &Path) -> Result<(Object, String)> {
    let parts = word.to_str().and_then(|text| text.rsplit_once(':')).filter(|_| !word.exists());
    let (path, program) = parts.map_or((word, None), |(path, program)| (path.as_ref(), Some(program)));
    open_link(path, program, &format!("`--then {}:PROGRAM`", path.display()))
}

impl Source {
    /// The objects of `--with`.
    pub fn open_callees(&self) -> Result<Vec<Object>> {
        self.callees.iter().map(|path| open_member(path)).collect()
    }

    /// The object's file, or with `--then` or `--with` all the objects as one.
    pub fn bytes(&self) -> Result<Vec<u8>> {
        if self.then.is_empty() && self.callees.is_empty() {
            return Ok(uxdp_core::ObjectFile::read(&self.object)?);
        }
        let (first, program) = open_link(&self.object, self.program.as_deref(), "--program")?;
        let (next, callees) =
            (self.then.iter().map(|word| open_next(word)).collect::<Result<Vec<_>>>()?, self.open_callees()?);
        let chain = next
            .iter()
            .fold(Chain::new(&first, &program), |chain, (object, program)| chain.then(object, program));
        Ok(callees.iter().fold(chain, Chain::with).link()?.bytes().into())
    }

    pub fn settings(&self, reset: &[String]) -> Settings {
        Settings {
            program: self.program.clone(),
            globals: self.set.clone(),
            max_entries: self.max_entries.clone(),
            reset: reset.into(),
            checked: self.engine.map(|engine| matches!(engine, Engine::Checked)),
            insists_on_ir: self.from.filter(|from| *from != Origin::Bytecode).map(|from| from == Origin::Ir),
            trust: self.trust,
            path: Some(self.object.display().to_string()),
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
        self.parse(&self.bytes()?, &self.settings(&[]))
    }

    /// The object, set to prepare only the one program that is meant, and that program's name.
    /// `prefers_ir` changes the default of `--from`, for an object that has IR.
    pub fn open_one(&self, prefers_ir: bool) -> Result<(Object, String)> {
        let (bytes, mut settings) = (self.bytes()?, self.settings(&[]));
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
