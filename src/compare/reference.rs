//! The kernel reference: a copy in the kernel of a program, its maps and what they hold.

use std::collections::HashMap;
use std::rc::Rc;

use uxdp_core::kernel::{KernelBtf, KernelMap, KernelProgram};
use uxdp_core::{Hook, LoadError, MapSpec, Plain, Relocated};
use uxdp_maps::{MapKind, MapStore, Storage};

use crate::maps::Map;
use crate::{Error, Program, Result};
use uxdp_control::state::{hex, sorted_entries};
use uxdp_maps::lock;

pub(super) type Entries = Vec<(Vec<u8>, Vec<u8>)>;

/// A map and its copy.
pub(super) struct Pair {
    /// Its name, with its key if it is an inner map.
    pub label: String,
    pub own: Map,
    pub kernel: Rc<KernelMap>,
}

pub(super) struct KernelReference {
    pub program: Rc<KernelProgram>,
    pub maps: Vec<Pair>,
}

impl KernelReference {
    /// Copies the present state. Call it on the CPU that will run the copy.
    pub fn of(program: &Program) -> Result<Self> {
        let source = program.executable.program();
        let mut copier = Copier {
            btf: KernelBtf::load(source.btf.as_deref()),
            maps: Vec::new(),
            programs: HashMap::new(),
        };
        let kernel = copier.program(program)?;
        // Last, because a program may be in an array that it uses. Each adds more to go through.
        let mut next = 0;
        while let Some((own, array)) =
            copier.maps.get(next).map(|pair| (pair.own.clone(), pair.kernel.clone()))
        {
            for (key, value) in if own.kind() == MapKind::ProgArray { own.entries() } else { Vec::new() } {
                let callee = copier.program(&program.loaded.program(&own.program_name(&key, &value))?)?;
                array.store_fd(&key, &*callee).map_err(refused(own.name(), &key))?;
            }
            next += 1;
        }
        Ok(Self { program: kernel, maps: copier.maps })
    }
}

fn refused<E: Into<std::io::Error>>(map: &str, key: &[u8]) -> impl Fn(E) -> Error {
    move |error| Error::system(format!("give the kernel entry {} of map `{}`", hex(key), Plain(map)))(error)
}

struct Copier {
    btf: Option<KernelBtf>,
    maps: Vec<Pair>,
    programs: HashMap<String, Rc<KernelProgram>>,
}

impl Copier {
    fn program(&mut self, program: &Program) -> Result<Rc<KernelProgram>> {
        if !self.programs.contains_key(program.name()) {
            let maps = program
                .maps()
                .map(|name| self.map(name.into(), program.loaded.map(name)?))
                .collect::<Result<Vec<_>>>()?;
            let kernel = self.load(program.executable.program().clone().unbound(), &maps)?;
            self.programs.insert(program.name().into(), Rc::new(kernel));
        }
        Ok(self.programs[program.name()].clone())
    }

    /// The kernel test-runs only programs for interfaces, which have no `egress_ifindex`. On a
    /// capture that is zero, and so is the field before it, which is read in its place.
    fn load(&self, mut source: Relocated, maps: &[Rc<KernelMap>]) -> Result<KernelProgram, LoadError> {
        const EGRESS_IFINDEX: i16 = 20;
        let has_egress = std::mem::take(&mut source.attach_type.hook) == Hook::DevMap;
        loop {
            let loaded = KernelProgram::load(&source, maps, self.btf.as_ref());
            let stopped_at =
                if let Err(LoadError::Rejected(why)) = &loaded { why.instruction() } else { None };
            match stopped_at.and_then(|pc| source.insns.get_mut(pc)) {
                Some(insn) if has_egress && insn.offset == EGRESS_IFINDEX => insn.offset -= 4,
                _ => return loaded,
            }
        }
    }

    fn map(&mut self, label: String, own: Map) -> Result<Rc<KernelMap>> {
        if let Some(pair) = self.maps.iter().find(|pair| pair.own.raw.id() == own.raw.id()) {
            return Ok(pair.kernel.clone());
        }
        let inner = own
            .spec()
            .inner
            .zip(own.raw.template())
            .map(|(shape, def)| uxdp_core::Shape { def: *def, ..shape });
        let kernel =
            KernelMap::create(&MapSpec { inner, ..MapSpec::new(own.name(), own.shape()) }, self.btf.as_ref());
        let kernel = Rc::new(kernel?);
        for (_, value) in lock(&own.loaded.0.bloom_members).iter().filter(|(id, _)| *id == own.raw.id()) {
            kernel.update(&[], value, 0).map_err(refused(&label, &[]))?;
        }
        if !own.kind().is_fd_map() {
            own.store
                .copy_to(&*kernel)
                .map_err(Error::system(format!("give the kernel map `{}`", Plain(&label))))?;
        }
        let slots = if own.kind().holds_maps() || own.kind().holds_destinations() {
            own.entries()
        } else {
            Vec::new()
        };
        for (key, value) in slots {
            match own.inner(&key) {
                Some(inner) => {
                    let label =
                        if inner.is_inner { format!("{label}[{}]", hex(&key)) } else { inner.name().into() };
                    kernel.store_fd(&key, &*self.map(label, inner)?)
                }
                // A test run ends before the redirect, so the entry's program is left out.
                None => kernel
                    .update(&key, &[&value[..4], &[0; 4]].concat()[..value.len()], 0)
                    .map_err(Into::into),
            }
            .map_err(refused(&label, &key))?;
        }
        if own.raw.is_frozen() {
            kernel.freeze().map_err(refused(&label, &[]))?;
        }
        self.maps.push(Pair { label, own, kernel: kernel.clone() });
        Ok(kernel)
    }
}

impl Pair {
    /// Whether programs can change it, and its entries can be listed.
    pub fn is_comparable(&self) -> bool {
        !self.own.kind().is_fd_map() && !matches!(self.own.kind().storage(), Storage::Ring | Storage::Bloom)
    }

    /// The kernel's entries and uxdp's, in the same order. It empties the kernel's queue.
    pub fn entries(&self) -> Result<[Entries; 2]> {
        let failed = Error::system(format!("read map `{}`", Plain(&self.label)));
        Ok([
            sorted_entries(&*self.kernel, true).map_err(&failed)?,
            sorted_entries(&*self.own.store, true).map_err(&failed)?,
        ])
    }
}
