//! Counts the instructions that a guest runs, through the QEMU plugin in `meter.c`.

use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use memmap2::MmapRaw;

use uxdp_testkit::shell;

/// The file's words: a header, and then those of each block.
const IS_STEPPED: usize = 0;
const IS_HELD: usize = 1;
const USED: usize = 2;
const CAPACITY: usize = 3;
const WORDS: usize = 4;
const MAX_BLOCKS: usize = 32 << 20;

/// Straight code that has run.
#[derive(Clone, Copy)]
pub struct Block {
    pub address: u64,
    /// Over all its runs.
    pub instructions: u64,
    pub system_calls: u64,
    /// Exceptions count too.
    pub interrupts: u64,
}

impl Block {
    /// Whether it is the kernel's.
    pub fn is_in_kernel(&self) -> bool {
        self.address >> 63 != 0
    }
}

/// The counts of one guest.
pub struct Meter {
    /// What follows `-plugin` in QEMU's arguments.
    pub plugin: String,
    memory: MmapRaw,
}

impl Meter {
    /// Builds the plugin, and makes its file, in `folder`.
    pub fn new(folder: &Path) -> std::io::Result<Self> {
        let [source, library, counts] = ["meter.c", "meter.so", "counts"].map(|name| folder.join(name));
        std::fs::write(&source, include_str!("meter.c"))?;
        shell(&format!("cc -O2 -Wall -shared -fPIC '{}' -o '{}'", source.display(), library.display()));
        let file = std::fs::File::create_new(&counts)?;
        file.set_len(((1 + MAX_BLOCKS) * WORDS * size_of::<u64>()) as u64)?;
        let plugin = format!("{},counts={}", library.display(), counts.display());
        let meter = Self { plugin, memory: MmapRaw::map_raw(&file)? };
        meter.words()[CAPACITY].store(MAX_BLOCKS as u64, SeqCst);
        Ok(meter)
    }

    fn words(&self) -> &[AtomicU64] {
        // SAFETY: the mapping is aligned, lives with `self`, and holds only words.
        unsafe {
            std::slice::from_raw_parts(self.memory.as_ptr().cast(), self.memory.len() / size_of::<u64>())
        }
    }

    /// Has the guest's CPU stand still whenever it has nothing to do, until [`Self::release`], or ends that.
    pub fn set_stepped(&self, is_stepped: bool) {
        [IS_STEPPED, IS_HELD]
            .into_iter()
            .for_each(|word| self.words()[word].store(is_stepped.into(), SeqCst));
    }

    /// Lets the CPU run until it next has nothing to do.
    pub fn release(&self) {
        self.words()[IS_HELD].store(0, SeqCst);
    }

    /// Whether it stands still.
    pub fn is_held(&self) -> bool {
        self.words()[IS_HELD].load(SeqCst) != 0
    }

    fn read(&self) -> impl Iterator<Item = [u64; WORDS]> {
        let used = self.words()[USED].load(SeqCst) as usize;
        assert!(used < MAX_BLOCKS, "the guest has run more code than the meter has room for");
        self.words().as_chunks::<WORDS>().0[1..=used]
            .iter()
            .map(|words| words.each_ref().map(|word| word.load(SeqCst)))
    }

    /// What the guest runs during `task`.
    pub fn count(&self, task: impl FnOnce()) -> Vec<Block> {
        let before: Vec<_> = self.read().map(|[.., runs]| runs).collect();
        task();
        let all = self.read().zip(before.into_iter().chain(std::iter::repeat(0)));
        let block = |([address, instructions, ending, after], before): ([u64; WORDS], u64)| {
            let runs = after - before;
            let [system_calls, interrupts] = [1, 2].map(|kind| if ending == kind { runs } else { 0 });
            (runs > 0).then_some(Block {
                address,
                instructions: instructions * runs,
                system_calls,
                interrupts,
            })
        };
        all.filter_map(block).collect()
    }
}
