//! Native code in memory. It stays mapped for as long as anything holds its `Arc`.

mod image;

pub use image::{Image, Line, Listing};

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, LazyLock, Mutex, Weak};

use arc_swap::ArcSwap;
use memmap2::Mmap;
use uxdp_core::{Relocated, Result};
use uxdp_maps::{Map, Target, lock};

/// The names by which compiled code and its loader find each other.
pub mod symbol {
    /// Exported: a [`RunBurst`](crate::native::RunBurst).
    pub const BURST: &str = "uxdp_burst";
    /// Exported by a hot path that has stages: a [`RunBurst`](crate::native::RunBurst) that uses them. Its [`BURST`] does not.
    pub const STAGED: &str = "uxdp_staged";
    /// Exported with [`STAGED`], but not by older compiled files: the same, with the stages overlapped in groups of frames.
    pub const PIPELINED: &str = "uxdp_pipelined";
    /// The last stage of a hot path.
    pub const LAST_STAGE: &str = "uxdp_last_stage";
    /// How the name of an early stage's pass starts.
    pub const STAGE: &str = "uxdp_stage_";
    /// Imported by a hot path: for each CPU, [`MAX_SIDE_EXITS`](crate::native::MAX_SIDE_EXITS) counts of 64 bits.
    pub const SIDE_EXITS: &str = "uxdp_side_exits";
    /// Imported by a hot path, with a position appended: the native code of the program that starts there.
    pub const CALLEE: &str = "uxdp_callee_";
    /// Exported, if the program has lookups worth it: a [`BucketPrefetch`](crate::native::BucketPrefetch).
    pub const BUCKET_PREFETCH: &str = "uxdp_scout";
    /// Exported with [`BUCKET_PREFETCH`]: a [`EntryPrefetch`](crate::native::EntryPrefetch).
    pub const ENTRY_PREFETCH: &str = "uxdp_follow";
    /// Exported with [`BUCKET_PREFETCH`]: a `u32`, the number of lookups that it can be sent to.
    pub const PREFETCH_DEPTH: &str = "uxdp_scout_depth";
    /// Exported by a target of tail calls: `fn(*mut Frame, *mut Env) -> u64`.
    pub const ENTRY: &str = "uxdp_entry";
    /// A subprogram that is compiled on its own, with its position appended.
    pub const FUNCTION: &str = "function_";
    /// Imported, with the program's index of the map appended.
    pub const MAP: &str = "uxdp_map_";
    /// Imported: `fn(map, *mut Element, cpu) -> bool`, which steps through a map.
    pub const NEXT_ELEMENT: &str = "uxdp_next_element";
    /// Imported: `fn(*mut LoopBudget)`.
    pub const RENEW_BUDGET: &str = "uxdp_renew_budget";
    /// Imported by instrumented code: `fn(*mut Env, result)`, which counts a packet's path.
    pub const END_PATH: &str = "uxdp_end_path";
    /// Imported by instrumented code: `fn(*const Env, address) -> address`, for the target of a tail call.
    pub const VARIANT: &str = "uxdp_stand_in";
}

/// Executable memory, which keeps the maps that it refers to.
pub struct Code {
    memory: Mmap,
    /// The address of each symbol that it defines.
    symbols: HashMap<String, usize>,
    image: Option<Arc<Image>>,
    _maps: Vec<Map>,
    /// What else it has the addresses of.
    _imports: Option<Target>,
}

type Registry = Vec<(Range<usize>, Weak<Code>)>;
type Observer = Box<dyn FnMut(&Image) + Send>;

/// All the code of this process, oldest first. Workers read it, so that takes no lock.
static REGISTRY: LazyLock<ArcSwap<Registry>> = LazyLock::new(ArcSwap::default);
/// The last image's serial number, and the observers. Whoever changes the registry holds this.
static WRITER: Mutex<(u64, Vec<Observer>)> = Mutex::new((0, Vec::new()));

/// The first image after this serial number whose code is still loaded.
pub fn image_after(serial: u64) -> Option<Arc<Image>> {
    let all = REGISTRY.load();
    all.iter().filter_map(|(_, code)| code.upgrade()?.image.clone()).find(|image| image.serial > serial)
}

/// Has `observer` see each image from now on, before its code first runs.
pub fn on_new_image(observer: impl FnMut(&Image) + Send + 'static) {
    lock(&WRITER).1.push(Box::new(observer));
}

impl Code {
    pub(crate) fn load(
        object: Vec<u8>,
        maps: &[Map],
        program: Option<&Relocated>,
        import: impl Fn(&str) -> Option<usize>,
        imports: Option<Target>,
    ) -> Result<Arc<Self>> {
        let (memory, symbols) = crate::arch::load(&object, import)?;
        let entry = [symbol::BURST, symbol::ENTRY].into_iter().find_map(|name| symbols.get_key_value(name));
        let (listing, (serial, observers)) = (program.map(Listing::of), &mut *lock(&WRITER));
        let image = listing.zip(entry).map(|(listing, (name, address))| {
            *serial += 1;
            Arc::new(Image { serial: *serial, entry: (name.clone(), *address as u64), listing, object })
        });
        if let Some(image) = &image {
            observers.iter_mut().for_each(|observer| observer(image));
        }
        let code = Arc::new(Self { memory, symbols, image, _maps: maps.into(), _imports: imports });
        let mut all = Registry::clone(&REGISTRY.load());
        all.retain(|(_, code)| code.strong_count() > 0);
        all.push((code.range(), Arc::downgrade(&code)));
        REGISTRY.store(Arc::new(all));
        Ok(code)
    }

    /// The code that a function's address lies in, for whoever must keep that address.
    pub(crate) fn containing(address: usize) -> Option<Arc<Self>> {
        REGISTRY
            .load()
            .iter()
            .filter(|(range, _)| range.contains(&address))
            .find_map(|(_, code)| code.upgrade())
    }

    /// The address of a symbol.
    pub fn symbol(&self, name: &str) -> Option<usize> {
        self.symbols.get(name).copied()
    }

    /// Each symbol, and its address.
    pub fn symbols(&self) -> impl Iterator<Item = (&str, usize)> {
        self.symbols.iter().map(|(name, address)| (name.as_str(), *address))
    }

    /// The addresses of the code and its constants.
    pub fn range(&self) -> Range<usize> {
        self.memory.as_ptr().addr()..self.memory.as_ptr_range().end.addr()
    }
}
