//! What a control plane can do with a map, whether its contents are in shared memory or in the kernel.

use crate::{Map, MapDef, Result, flags};

/// Takes an entry's key and value.
pub type Visit<'a> = &'a mut dyn FnMut(&[u8], &[u8]);

/// The element operations of `bpf(2)`. Queues, stacks and bloom filters take an empty key.
pub trait MapStore: Send + Sync {
    /// The definition.
    fn def(&self) -> &MapDef;
    /// `BPF_MAP_LOOKUP_ELEM`.
    fn lookup(&self, key: &[u8], value: &mut [u8], flags: u64) -> Result<()>;
    /// `BPF_MAP_UPDATE_ELEM`.
    fn update(&self, key: &[u8], value: &[u8], flags: u64) -> Result<()>;
    /// `BPF_MAP_DELETE_ELEM`.
    fn delete(&self, key: &[u8]) -> Result<()>;
    /// `BPF_MAP_LOOKUP_AND_DELETE_ELEM`.
    fn take(&self, key: &[u8], value: &mut [u8], flags: u64) -> Result<()>;
    /// `BPF_MAP_FREEZE`.
    fn freeze(&self) -> Result<()>;
    /// Changes one variable of global data, and nothing around it.
    fn write_part(&self, offset: usize, bytes: &[u8]) -> Result<()>;
    /// Visits each entry, oldest first in a queue or stack. Array elements that are all zero are left out.
    fn entries(&self, visit: Visit<'_>) -> Result<()>;

    /// Like [`Self::entries`], but it may empty a queue or stack, which is the only way to list the kernel's.
    fn export(&self, visit: Visit<'_>) -> Result<()> {
        self.entries(visit)
    }

    /// How many entries it holds, if that is known without a walk.
    fn count(&self) -> Option<u32> {
        None
    }

    /// Adds what [`Self::export`] gives to another map, up to the first error.
    fn copy_to(&self, other: &dyn MapStore) -> Result<()> {
        let mut outcome = Ok(());
        self.export(&mut |key, value| outcome = outcome.and_then(|()| other.update(key, value, flags::ANY)))?;
        outcome
    }
}

impl MapStore for Map {
    fn def(&self) -> &MapDef {
        self.def()
    }

    fn lookup(&self, key: &[u8], value: &mut [u8], flags: u64) -> Result<()> {
        self.lookup(key, value, flags)
    }

    fn update(&self, key: &[u8], value: &[u8], flags: u64) -> Result<()> {
        self.update(key, value, flags)
    }

    fn delete(&self, key: &[u8]) -> Result<()> {
        self.delete(key)
    }

    fn take(&self, key: &[u8], value: &mut [u8], flags: u64) -> Result<()> {
        self.take(key, value, flags)
    }

    fn freeze(&self) -> Result<()> {
        self.freeze()
    }

    fn write_part(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        self.write_part(offset, bytes)
    }

    fn entries(&self, visit: Visit<'_>) -> Result<()> {
        self.for_each(visit);
        Ok(())
    }

    fn count(&self) -> Option<u32> {
        self.count()
    }
}
