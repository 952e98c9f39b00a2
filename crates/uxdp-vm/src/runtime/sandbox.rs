//! What an interpreted program may touch: its stacks, its frame, and what helpers have given it.

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering::Release};

use uxdp_core::Frame;
use uxdp_core::insn::STACK_SIZE;
use uxdp_maps::{Map, MapDef, MapKind, RawMap, Ring, flags};

use crate::Env;
use crate::helpers::{Arg, Dynptr};

const CONTEXT_SIZE: u64 = 24;

#[derive(Clone, Copy, PartialEq)]
enum Grant {
    Bytes {
        writable: bool,
    },
    Record,
    /// A spin lock or timer, which only its helpers may touch.
    Field(Arg),
}

pub(crate) struct Sandbox {
    frame: *mut Frame,
    stacks: Vec<u64>,
    /// Disjoint ranges, by their start.
    grants: BTreeMap<u64, (u64, Grant)>,
    maps: HashSet<u64>,
    /// Every dynptr that a helper has made and that is still good.
    pub dynptrs: HashSet<Dynptr>,
    /// The spin lock that the program holds.
    pub lock: Option<u64>,
}

impl Sandbox {
    /// # Safety
    /// `frame` must be null or valid, and every map that is granted stay mapped, while this lives.
    pub unsafe fn new(frame: *mut Frame) -> Self {
        Self {
            frame,
            stacks: Vec::new(),
            grants: BTreeMap::new(),
            maps: HashSet::new(),
            dynptrs: HashSet::new(),
            lock: None,
        }
    }

    pub fn context(&self) -> Option<u64> {
        (!self.frame.is_null()).then_some(self.frame as u64)
    }

    fn frame(&self) -> Option<&Frame> {
        // SAFETY: by the promise to `new`.
        unsafe { self.frame.as_ref() }
    }

    /// Adds a function's stack until [`Self::leave`], and returns its frame pointer.
    pub fn enter(&mut self, stack: *mut [u64; STACK_SIZE / 8]) -> u64 {
        self.stacks.push(stack as u64);
        stack as u64 + STACK_SIZE as u64
    }

    pub fn leave(&mut self) {
        self.stacks.pop();
    }

    pub fn grant_map(&mut self, map: RawMap<'_>) -> u64 {
        self.maps.insert(map.address() as u64);
        map.address() as u64
    }

    pub fn map(&self, address: u64) -> Result<RawMap<'static>, String> {
        // SAFETY: it was granted, so it stays mapped for the whole run, within which callers use it.
        self.maps
            .contains(&address)
            .then(|| unsafe { RawMap::from_address(address as usize) })
            .ok_or("an argument is not a map".into())
    }

    pub fn grant_data(&mut self, map: &Map) -> Result<u64, String> {
        if map.def().kind != MapKind::Array {
            return Err("it takes the address of a map's value, but the map is not an array".into());
        }
        let value = map.raw().lookup(&[0; 4], 0) as u64;
        self.grant_value(map.def(), value);
        Ok(value)
    }

    pub fn grant_value(&mut self, def: &MapDef, value: u64) {
        let bytes = Grant::Bytes { writable: def.flags & flags::RDONLY_PROG == 0 && !def.kind.is_fd_map() };
        let mut fields = [(def.lock_offset, 4, Arg::Lock), (def.timer_offset, 16, Arg::Timer)];
        fields.sort_by_key(|(offset, ..)| *offset);
        let mut start = value;
        for (offset, size, arg) in fields.into_iter().filter(|(offset, ..)| *offset != MapDef::ABSENT) {
            let field = value + u64::from(offset);
            self.grant(start..field, bytes);
            self.grant(field..field + size, Grant::Field(arg));
            start = field + size;
        }
        self.grant(start..value + u64::from(def.value_size), bytes);
    }

    pub fn grant_key(&mut self, def: &MapDef, key: u64) {
        self.grant(key..key + u64::from(def.key_size), Grant::Bytes { writable: false });
    }

    fn grant(&mut self, range: Range<u64>, grant: Grant) {
        if !range.is_empty() {
            self.grants.insert(range.start, (range.end, grant));
        }
    }

    pub fn grant_bytes(&mut self, start: u64, len: u64) {
        self.grant(start..start + len, Grant::Bytes { writable: true });
    }

    /// Whether the address is in a map or a record, rather than in a stack or the frame.
    pub fn is_shared(&self, address: u64) -> bool {
        self.granted(address, false) > 0
    }

    pub fn revoke(&mut self, start: u64) {
        self.grants.remove(&start);
    }

    pub fn grant_record(&mut self, record: u64, len: u64) {
        self.grants.insert(record, (record + len, Grant::Record));
    }

    /// Takes back a record that is about to be committed.
    pub fn release_record(&mut self, record: u64) -> Result<(), String> {
        if !matches!(self.grants.get(&record), Some((_, Grant::Record))) {
            return Err("it commits a record that it has not reserved".into());
        }
        self.revoke(record);
        self.dynptrs.retain(|dynptr| dynptr.record().is_none_or(|(base, _)| base != record));
        Ok(())
    }

    pub fn is_field(&self, address: u64, arg: Arg) -> bool {
        self.grants.get(&address).is_some_and(|(_, grant)| *grant == Grant::Field(arg))
    }

    /// How many bytes from `address` on belong to a map, a record or nothing.
    fn granted(&self, address: u64, write: bool) -> u64 {
        match self.grants.range(..=address).next_back() {
            Some((_, (end, Grant::Record))) => end.saturating_sub(address),
            Some((_, (end, Grant::Bytes { writable }))) if *writable || !write => end.saturating_sub(address),
            _ => 0,
        }
    }

    /// Whether the bytes lie in a stack, where no other thread can change them.
    pub fn is_on_stack(&self, address: u64, len: u64) -> bool {
        self.stacks.iter().any(|start| address.wrapping_sub(*start) <= STACK_SIZE as u64 - len)
    }

    /// Whether the bytes lie in a map's value, and so outlive any function.
    pub fn is_in_map(&self, address: u64, len: u64) -> bool {
        let in_record = matches!(self.grants.range(..=address).next_back(), Some((_, (_, Grant::Record))));
        !in_record && self.granted(address, true) >= len
    }

    /// How many bytes from `address` on may be touched.
    pub fn extent(&self, address: u64, write: bool) -> u64 {
        let stacks = self.stacks.iter().rev().map(|start| *start..start + STACK_SIZE as u64);
        let linear = self.frame().map(|frame| frame.meta as u64..frame.end as u64);
        // SAFETY: a frame's list is valid while the frame is.
        let list = self
            .frame()
            .and_then(|frame| unsafe { frame.fragments.as_ref() })
            .map_or(&[][..], |rest| &rest.list[..rest.count]);
        let fragments = list.iter().map(|part| part.data as u64..part.data as u64 + u64::from(part.len));
        stacks
            .chain(linear)
            .chain(fragments)
            .find(|range| range.contains(&address))
            .map_or_else(|| self.granted(address, write), |range| range.end - address)
    }

    pub fn check(&self, address: u64, len: u64, write: bool) -> Result<(), String> {
        if len <= self.extent(address, write) {
            return Ok(());
        }
        let near = |start: u64, reach: u64| {
            (address.wrapping_sub(start).wrapping_add(reach) < 2 * reach)
                .then(|| address.wrapping_sub(start) as i64)
        };
        let in_packet = self.frame().and_then(|frame| {
            Some(format!(
                "at offset {} of a {}-byte packet",
                near(frame.data as u64, 4096)?,
                frame.linear_len()
            ))
        });
        let on_stack = self.stacks.last().and_then(|start| {
            Some(format!("at offset {} from the frame pointer", near(start + STACK_SIZE as u64, 4096)?))
        });
        let place = match in_packet.or(on_stack) {
            Some(place) => place,
            None if address < 1 << 16 => "through a null pointer".into(),
            None if len <= self.extent(address, false) => "in read-only memory".into(),
            None => "outside the memory that it was given".into(),
        };
        Err(format!("it {} {len} bytes {place}", if write { "writes" } else { "reads" }))
    }

    /// Copies as much as is readable at `address`, and returns how much that was.
    pub fn read_prefix(&self, address: u64, into: &mut [u8]) -> usize {
        let len = self.extent(address, false).min(into.len() as u64) as usize;
        if len > 0 {
            // SAFETY: this much is readable.
            unsafe { into.as_mut_ptr().copy_from(address as *const u8, len) };
        }
        len
    }

    pub fn load(&self, address: u64, bytes: u32, signed: bool, env: &Env) -> Result<u64, String> {
        let mut value = [0; 8];
        match self.frame().filter(|_| address.wrapping_sub(self.frame as u64) < CONTEXT_SIZE) {
            Some(frame) => match (address - self.frame as u64, bytes) {
                (offset @ (0 | 4 | 8), 4) if !signed => {
                    return Ok([frame.data, frame.end, frame.meta][offset as usize / 4] as u64);
                }
                (offset @ (12 | 16 | 20), 4) => {
                    value = u64::from(
                        [env.ingress_ifindex, env.rx_queue, env.egress_ifindex][offset as usize / 4 - 3],
                    )
                    .to_le_bytes();
                }
                _ => return Err("it reads the context other than as a whole field".into()),
            },
            None if self.read_prefix(address, &mut value[..bytes as usize]) == bytes as usize => {}
            None => self.check(address, bytes.into(), false)?,
        }
        let value = u64::from_le_bytes(value);
        let unused = 64 - 8 * bytes;
        Ok(if signed { ((value << unused) as i64 >> unused) as u64 } else { value })
    }

    pub fn store(&self, address: u64, bytes: u32, value: u64) -> Result<(), String> {
        self.check(address, bytes.into(), true)?;
        // SAFETY: just checked.
        unsafe { (address as *mut u8).copy_from(value.to_le_bytes().as_ptr(), bytes as usize) };
        Ok(())
    }
}

impl Drop for Sandbox {
    /// A program that faults, or forgets, must not block the others.
    fn drop(&mut self) {
        for (record, _) in self.grants.iter().filter(|(_, (_, grant))| *grant == Grant::Record) {
            // SAFETY: the record was reserved and not committed.
            unsafe { Ring::commit(*record as *mut u8, true) };
        }
        if let Some(lock) = self.lock {
            // SAFETY: the lock is a field of a granted value.
            unsafe { AtomicU32::from_ptr(lock as *mut u32) }.store(0, Release);
        }
    }
}
