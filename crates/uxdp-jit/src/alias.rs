//! Tells LLVM which memory cannot overlap, as a tree of type-based alias classes.
//!
//! ```text
//! stack  packet  frame  env  hints  profile  maps ┬ index
//!                                                 └ values ─ one for each shape ─ one for each named map
//! ```
//!
//! An inner map may be any map of its shape, so its values get the shape's class.

use inkwell::values::MetadataValue;
use uxdp_core::Relocated;

use crate::analysis::{Abstract, Kinds, Maps};
use crate::ir::{Ir, Tag};

pub struct Aliases<'a, 'c> {
    ir: &'a Ir<'c>,
}

impl<'a, 'c> Aliases<'a, 'c> {
    pub fn new(ir: &'a Ir<'c>) -> Self {
        Self { ir }
    }

    fn class(&self, path: &[&str]) -> Tag<'c> {
        let (context, zero) = (self.ir.context, self.ir.word(0).into());
        let root = context.metadata_node(&[context.metadata_string("uxdp").into()]);
        let child = |parent: MetadataValue<'c>, name: &&str| {
            context.metadata_node(&[context.metadata_string(name).into(), parent.into(), zero])
        };
        let class = path.iter().fold(root, child).into();
        Some(context.metadata_node(&[class, class, zero]))
    }

    pub fn packet(&self) -> Tag<'c> {
        self.class(&["packet"])
    }

    /// Frame descriptors.
    pub fn frame(&self) -> Tag<'c> {
        self.class(&["frame"])
    }

    pub fn env(&self) -> Tag<'c> {
        self.class(&["env"])
    }

    /// A part of what instrumented code counts in.
    pub fn profile(&self, part: &str) -> Tag<'c> {
        self.class(&["profile", part])
    }

    /// What early stages leave for later ones.
    pub fn hints(&self) -> Tag<'c> {
        self.class(&["hints"])
    }

    /// Everything in any map.
    pub fn maps(&self) -> Tag<'c> {
        self.class(&["maps"])
    }

    /// The parts of maps that programs cannot write: buckets, keys, cells and slots.
    pub fn index(&self) -> Tag<'c> {
        self.class(&["maps", "index"])
    }

    /// What `pointer` may point to.
    pub fn of(&self, pointer: Abstract, program: &Relocated) -> Tag<'c> {
        match pointer.pointees() {
            Kinds::STACK => self.class(&["stack"]),
            Kinds::PACKET => self.packet(),
            Kinds::VALUE => self.values(pointer.maps, program),
            _ => None,
        }
    }

    fn values(&self, maps: Maps, program: &Relocated) -> Tag<'c> {
        let mut shapes =
            maps.definitions(program).map(|def| format!("{} {} {}", def.kind, def.key_size, def.value_size));
        let Some(shape) = shapes.next().filter(|first| shapes.all(|shape| shape == *first)) else {
            return self.class(&["maps", "values"]);
        };
        match maps.only_named() {
            Some(index) => self.class(&["maps", "values", &shape, &format!("map {index}")]),
            None => self.class(&["maps", "values", &shape]),
        }
    }
}
