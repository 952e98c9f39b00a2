//! Making the two kinds of map about which the kernel will not tell enough later.

use uxdp_core::kernel::sys::{self, MapCreate};
use uxdp_maps::{Map, MapKind, Result};
use uxdp_mirror::Origin;
use uxdp_mirror::errno;
use uxdp_mirror::kernel::{self, Description};

use super::Call;
use crate::seccomp::Reply;

impl Call<'_> {
    pub(super) fn create_map(&self) -> Result<Reply> {
        let mut attr = self.attr::<MapCreate>();
        let kind = MapKind::from_number(attr.kind).filter(|_| self.is_only::<MapCreate>());
        let Some(kind) = kind.filter(|kind| kind.holds_maps() || *kind == MapKind::BloomFilter) else {
            return Ok(Reply::Continue);
        };
        if self.is_urgent {
            return Ok(Reply::Later);
        }
        let template = if kind.holds_maps() { self.translate(&mut attr.inner_fd)? } else { None };
        let _types =
            if attr.key_type | attr.value_type == 0 { None } else { self.translate(&mut attr.btf_fd)? };
        // SAFETY: the attribute holds no address.
        let map = self
            .caller
            .impersonate(|| unsafe { sys::bpf_open(sys::MAP_CREATE, &mut attr) }.map_err(errno))?;

        // A map that uxdp cannot have matters only once an XDP program uses it.
        let def = |fd| Some(Description::of(kernel::id(fd).ok()?).ok()?.shape.def);
        let origin = match &template {
            Some(template) => def(template).map(Origin::Template),
            None => def(&map).and_then(|def| Map::create(def, None).ok()).map(Origin::Members),
        };
        if let Some(origin) = origin {
            self.registry().changes().add_origin(kernel::id(&map).map_err(errno)?, origin);
        }
        Ok(Reply::Descriptor(map))
    }
}
