//! The native code that this process has loaded, and what it was made from.

use std::sync::{Arc, Mutex, Weak};

use serde::{Deserialize, Serialize};
use uxdp_core::Relocated;
use uxdp_maps::Map;
use uxdp_vm::native::{Code, symbol};

use crate::loaded::lock;
use crate::{Error, Result};

/// The source of the instructions from `start` on.
#[derive(Clone, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Line {
    pub start: usize,
    pub file: String,
    pub line: u32,
    pub text: String,
}

/// A program, to read.
#[derive(Clone, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Listing {
    pub name: String,
    pub insns: Vec<u64>,
    pub maps: Vec<String>,
    pub kfuncs: Vec<String>,
    /// Where each starts and its name, as far as BTF tells.
    pub functions: Vec<(usize, String)>,
    /// In the instructions' order. There are none without BTF.
    pub lines: Vec<Line>,
}

impl Listing {
    pub(crate) fn of(program: &Relocated) -> Self {
        let line = |info| {
            let source = program.source_of(info)?;
            let (file, text) = (source.file.into(), source.text.trim().into());
            Some(Line { start: info.start as usize, file, line: source.line, text })
        };
        let starts = program.functions.iter().map(|info| info.start as usize);
        Self {
            name: program.name.clone(),
            insns: bytemuck::pod_collect_to_vec(&program.insns),
            maps: program.maps.iter().map(|spec| spec.name.clone()).collect(),
            kfuncs: program.kfuncs.clone(),
            functions: starts.map(|start| (start, program.function_name(start))).collect(),
            lines: program.lines.iter().filter_map(line).collect(),
        }
    }
}

/// One piece of native code.
#[derive(Clone, Serialize, Deserialize)]
pub struct Image {
    /// It rises with each that the process loads, from 1.
    pub serial: u64,
    /// Its outermost function's name and address.
    pub entry: (String, u64),
    /// The program.
    pub listing: Listing,
    /// The compiler's object file, with its debug information.
    #[serde(skip)]
    pub object: Vec<u8>,
}

type Observer = Box<dyn FnMut(&Image) + Send>;

struct Registry {
    last_serial: u64,
    images: Vec<Weak<Image>>,
    observers: Vec<Observer>,
}

static REGISTRY: Mutex<Registry> =
    Mutex::new(Registry { last_serial: 0, images: Vec::new(), observers: Vec::new() });

/// The first image after this serial number that is still loaded.
pub fn image_after(serial: u64) -> Option<Arc<Image>> {
    lock(&REGISTRY).images.iter().filter_map(Weak::upgrade).find(|image| image.serial > serial)
}

/// Has `observer` see each image from now on, before its code first runs.
pub fn on_new_image(observer: impl FnMut(&Image) + Send + 'static) {
    lock(&REGISTRY).observers.push(Box::new(observer));
}

/// Code that profilers can find for as long as it lives.
pub(crate) struct Linked {
    pub code: Code,
    /// The address of its burst loop, or of its entry for tail calls.
    pub entry: usize,
    _image: Arc<Image>,
}

pub(super) fn link(object: &[u8], maps: Vec<Map>) -> Result<Code> {
    Code::link(object, maps).map_err(|error| Error::Unsupported(error.to_string()))
}

impl Linked {
    pub fn new(program: &Relocated, object: Vec<u8>, maps: Vec<Map>) -> Result<Self> {
        let code = link(&object, maps)?;
        let entry =
            [symbol::BURST, symbol::ENTRY].into_iter().find_map(|name| Some((name, code.symbol(name)?)));
        let (name, entry) = entry.ok_or_else(|| Error::Unsupported("the compiler made no entry".into()))?;
        let (listing, registry) = (Listing::of(program), &mut *lock(&REGISTRY));
        registry.last_serial += 1;
        let image = Arc::new(Image {
            serial: registry.last_serial,
            entry: (name.into(), entry as u64),
            listing,
            object,
        });
        registry.images.retain(|image| image.strong_count() > 0);
        registry.images.push(Arc::downgrade(&image));
        registry.observers.iter_mut().for_each(|observer| observer(&image));
        Ok(Self { code, entry, _image: image })
    }
}
