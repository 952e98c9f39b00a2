//! Several objects as one.

use std::collections::BTreeSet;

use uxdp_core::{Member, ObjectFile, Origins, chain};

use crate::{Error, Object, Result};

/// Puts the programs of several objects on one interface. Each runs on the frames that the one before has passed.
///
/// The result is one [`Object`], with the programs, maps and variables of them all. The first object keeps its names.
/// A name that a later object has in common with any other becomes `LABEL:NAME`, where the label is that object's file
/// name up to the first dot, or else its first program's name. Maps that objects pin by name are one map.
///
/// ```
/// use uxdp::{Action, Chain, Engine, Object};
/// # let [counter, macswap] = ["counter", "macswap"].map(uxdp_testkit::clang::example);
///
/// let (counter, macswap) = (Object::from_bytes(&counter)?, Object::from_bytes(&macswap)?);
/// let mut both = Chain::new(&macswap, "macswap").then(&counter, "counter").link()?;
/// let program = both.set_engine(Engine::Checked).load()?.program(Chain::PROGRAM)?;
/// assert_eq!(program.runner()?.run(&mut vec![0; 64]), Action::Tx);
///
/// let packets: Vec<_> = program.loaded().chain_stats().iter().map(|each| each.packets()).collect();
/// assert_eq!(packets, [1, 0]);
/// # Ok::<(), uxdp::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use = "nothing is linked until `link` is called"]
#[doc(alias = "dispatcher")]
pub struct Chain<'a>(Vec<(&'a Object, Option<&'a str>)>);

impl<'a> Chain<'a> {
    /// The name of the program that runs a chain of two or more.
    pub const PROGRAM: &'static str = chain::NAME;

    /// Starts with this program.
    pub fn new(object: &'a Object, program: &'a str) -> Self {
        Self(vec![(object, Some(program))])
    }

    /// Adds a program at the end. A chain has at most 16.
    pub fn then(mut self, object: &'a Object, program: &'a str) -> Self {
        self.0.push((object, Some(program)));
        self
    }

    /// Adds an object whose programs run only from a map, such as another object's program array.
    pub fn with(mut self, object: &'a Object) -> Self {
        self.0.push((object, None));
        self
    }

    /// The one object. It has the variables and capacities that were set in each, and the first one's other settings.
    ///
    /// # Errors
    /// If a program is missing or is not for an interface, if two objects pin different maps by one name, or if an
    /// object is from a compiled file or from another chain.
    pub fn link(&self) -> Result<Object> {
        if self.0.iter().any(|(object, _)| object.stored.is_some()) {
            return Err(Error::invalid(
                "a compiled file cannot be linked with others; link the objects, and compile the result",
            ));
        }
        let member = |(object, program): &(&Object, Option<&str>)| Member {
            label: object.label.clone(),
            program: program.map(String::from),
            file: object.file.clone(),
        };
        let file = ObjectFile::bundle(self.0.iter().map(member).collect())?;
        let renamed = |names: fn(&Object) -> &BTreeSet<String>| {
            let all = self.0.iter().enumerate();
            let all =
                all.flat_map(|(member, (object, _))| names(object).iter().map(move |name| (member, name)));
            all.map(|(member, name)| file.name_in_bundle(member, name)).collect()
        };
        Ok(Object {
            assigned: renamed(|object| &object.assigned),
            resized: renamed(|object| &object.resized),
            reset: renamed(|object| &object.reset),
            bytes: ObjectFile::pack(
                self.0.iter().map(|(object, program)| (&*object.label, *program, &*object.bytes)),
            )
            .into(),
            selected: file.entry().map(|entry| vec![entry]),
            file,
            ..self.0[0].0.clone()
        })
    }
}

impl Object {
    /// The file that it was parsed from, or for a [`Chain`] all of them.
    #[doc(hidden)]
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// What has been parsed from those bytes.
    #[doc(hidden)]
    pub fn file(&self) -> &ObjectFile {
        &self.file
    }

    pub(crate) fn origins(&self) -> Origins {
        self.file.origins(&self.label)
    }

    /// Whether a map starts afresh whatever came before. A chain's counts do, because they go by position.
    pub(crate) fn fresh_maps(&self) -> BTreeSet<String> {
        self.reset
            .iter()
            .cloned()
            .chain((!self.file.chain().is_empty()).then(|| chain::COUNTS.into()))
            .collect()
    }
}
