//! Runs a program on a copy of a frame to see which way it goes, and changes nothing that anyone else can see.
//!
//! The program reads the real maps. What it would write to them goes to a [`Scratch`], where its later reads find it.

use std::hash::BuildHasher;
use std::sync::Arc;

use foldhash::HashMap;
use uxdp_core::{Frame, Packet};
use uxdp_maps::{Errno, MapKind, RawMap, Ring, flags};

use super::calls::negated;
use super::{Activation, Interpreter, Machine, Sandbox, Stop, alu};
use crate::helpers::{Arg, Helper};
use crate::{Code, Env};

/// The most instructions of one dry run. It bounds the time for which a worker is held up.
const BUDGET: u64 = 4000;
/// The largest value or record that a dry run pretends to write.
const MAX_WRITE: u64 = 4096;

/// What a program array holds for a native program.
pub struct Callee {
    /// Where tail calls go.
    pub address: usize,
    pub(crate) interpreter: Arc<Interpreter>,
    /// The stack that it needs, if it is verified and so can be compiled into its caller.
    pub(crate) stack_size: Option<usize>,
    pub(crate) code: Arc<Code>,
}

/// A call that looks for a key in a map, or for an address in the routes.
#[derive(Clone, Copy, Debug)]
pub struct Search {
    /// A hash of the map and the key, to tell keys apart.
    pub key: u64,
    /// Whether it was there.
    pub is_hit: bool,
    /// How many entries the map had.
    pub entries: u32,
    /// Whether it was for an IPv6 route.
    pub is_v6: bool,
}

/// Something that decided a packet's way through the program. `Target` names a program.
#[derive(Clone, Debug)]
pub enum Event<Target> {
    /// A conditional jump, and whether it was taken.
    Branch(bool),
    /// A lookup, update or deletion.
    Search(Search),
    /// A subprogram has returned. Each call of one has a `Call` before.
    Return,
    /// A subprogram is called.
    Call,
    /// A tail call, and its program unless it failed.
    TailCall(Option<Target>),
}

/// The events of one packet, in order. Those inside the callbacks of helpers are left out. It may end early.
pub type Trace<Target = Arc<Callee>> = Vec<Event<Target>>;

/// What dry runs have written, in place of the maps.
#[derive(Default)]
pub struct Scratch {
    bytes: HashMap<u64, u8>,
    /// By map and key: the address of a new entry's value, or zero for a deleted one.
    entries: HashMap<(usize, Vec<u8>), u64>,
    /// By map: how many keys were inserted, less those deleted.
    growth: HashMap<usize, i32>,
    buffers: Vec<Vec<u64>>,
}

impl Scratch {
    fn allocate(&mut self, len: u64) -> u64 {
        self.buffers.push_mut(vec![0; len.div_ceil(8).max(1) as usize]).as_mut_ptr() as u64
    }

    /// The value that `helper` would find, or zero. In a trie, only a lookup settles for a shorter prefix.
    fn find(&self, helper: Helper, map: RawMap<'_>, key: &[u8], cpu: u32) -> u64 {
        let is_exact = map.def().kind == MapKind::LpmTrie && helper != Helper::MapLookup;
        let stored = || if is_exact { map.lookup_exact(key) } else { map.lookup_quietly(key, cpu) };
        self.entries.get(&(map.address(), key.into())).copied().unwrap_or_else(|| stored() as u64)
    }

    fn count(&self, map: RawMap<'_>) -> u32 {
        map.entries().saturating_add_signed(self.growth.get(&map.address()).copied().unwrap_or(0))
    }

    /// Gives a key this value, or deletes it if that is zero. `found` is its value so far.
    fn set(&mut self, map: RawMap<'_>, key: Vec<u8>, found: u64, value: u64) {
        *self.growth.entry(map.address()).or_default() += i32::from(value != 0) - i32::from(found != 0);
        self.entries.insert((map.address(), key), value);
    }

    fn write(&mut self, address: u64, bytes: &[u8]) {
        self.bytes.extend((address..).zip(bytes.iter().copied()));
    }

    fn patch(&self, address: u64, bytes: &mut [u8]) {
        for (address, byte) in (address..).zip(bytes) {
            *byte = self.bytes.get(&address).copied().unwrap_or(*byte);
        }
    }
}

pub(super) struct DryRun<'a> {
    scratch: &'a mut Scratch,
    trace: Trace,
    /// How many helpers that call back are under way.
    callbacks: usize,
}

impl Interpreter {
    /// The way of a packet, which must be a copy because it may be changed. `scratch` has what earlier runs wrote.
    ///
    /// # Safety
    /// The thread must be pinned.
    pub(crate) unsafe fn dry_run(
        self: &Arc<Self>,
        packet: &mut Packet<'_>,
        env: &mut Env,
        scratch: &mut Scratch,
    ) -> Trace {
        let random = env.random;
        env.tail_calls = 0;
        // SAFETY: a packet's frame is valid, and the sandbox keeps it so.
        let (frame, sandbox) = unsafe {
            let frame: *mut Frame = packet.frame_mut();
            (frame, Sandbox::new(frame))
        };
        let dry = Some(DryRun { scratch, trace: Vec::new(), callbacks: 0 });
        let mut machine = Machine { sandbox, env, budget: BUDGET, visited: Vec::new(), dry };
        // A fault only ends the trace early.
        _ = machine.function(self, 0, [frame as u64, 0, 0, 0, 0], 0);
        machine.env.random = random;
        machine.dry.take().map(|dry| dry.trace).unwrap_or_default()
    }
}

impl Machine<'_> {
    #[inline]
    pub(super) fn note(&mut self, event: Event<Arc<Callee>>) {
        if let Some(dry) = self.dry.as_mut().filter(|dry| dry.callbacks == 0) {
            dry.trace.push(event);
        }
    }

    /// Runs a helper that calls back, and leaves what happens meanwhile out of the trace.
    pub(super) fn muted(&mut self, run: impl FnOnce(&mut Self) -> Result<u64, Stop>) -> Result<u64, Stop> {
        self.dry.iter_mut().for_each(|dry| dry.callbacks += 1);
        let result = run(self);
        self.dry.iter_mut().for_each(|dry| dry.callbacks -= 1);
        result
    }

    #[inline]
    pub(super) fn load(&self, address: u64, bytes: u32, signed: bool) -> Result<u64, String> {
        let Some(dry) = self.dry.as_ref().filter(|_| self.sandbox.is_shared(address)) else {
            return self.sandbox.load(address, bytes, signed, self.env);
        };
        let mut value = self.sandbox.load(address, bytes, false, self.env)?.to_le_bytes();
        dry.scratch.patch(address, &mut value[..bytes as usize]);
        let value = u64::from_le_bytes(value);
        Ok(if signed { alu::sign_extend(value, 8 * bytes) as u64 } else { value })
    }

    #[inline]
    pub(super) fn store(&mut self, address: u64, bytes: u32, value: u64) -> Result<(), String> {
        match self.dry.as_mut().filter(|_| self.sandbox.is_shared(address)) {
            Some(dry) => dry.scratch.write(address, &value.to_le_bytes()[..bytes as usize]),
            None => self.sandbox.store(address, bytes, value)?,
        }
        Ok(())
    }

    fn read(&mut self, address: u64, len: u32) -> Result<Vec<u8>, Stop> {
        self.spend(u64::from(len) / 2)?;
        let mut bytes = vec![0; u64::from(len).min(MAX_WRITE) as usize];
        (self.sandbox.read_prefix(address, &mut bytes) == len as usize)
            .then_some(())
            .ok_or("it reads too much")?;
        self.dry.iter().for_each(|dry| dry.scratch.patch(address, &mut bytes));
        Ok(bytes)
    }

    fn scratch(&mut self) -> Result<&mut Scratch, Stop> {
        Ok(self.dry.as_mut().ok_or("this is no dry run")?.scratch)
    }

    fn ring(&self, map: u64) -> Result<Ring<'_>, Stop> {
        Ok(self.sandbox.map(map)?.ring().ok_or("this map has no ring")?)
    }

    /// In a dry run, what a helper would most likely return, unless it is harmless and so is really called.
    pub(super) fn pretend(&mut self, this: &Activation<'_>, helper: Helper) -> Result<Option<u64>, Stop> {
        use Helper::*;
        let args = this.args();
        let writes_shared = |(arg, value): (&Arg, u64)| {
            matches!(arg, Arg::Out(_) | Arg::Kept(_)) && self.sandbox.is_shared(value)
        };
        let is_harmless =
            !helper.changes_shared_state() && !helper.args().iter().zip(args).any(writes_shared);
        Ok(Some(match helper {
            MapLookup | MapUpdate | MapDelete | MapLookupPerCpu => self.pretend_search(helper, args)?,
            FibLookup => {
                let query = self.read(args[1], 48)?;
                let (key, is_v6) = (hash(0, &query[32..]), query[0] == libc::AF_INET6 as u8);
                self.note(Event::Search(Search {
                    key,
                    is_hit: true,
                    entries: self.env.routes.prefixes(is_v6),
                    is_v6,
                }));
                return Ok((!is_harmless).then_some(0));
            }
            _ if is_harmless => return Ok(None),
            RingReserve if !self.ring(args[0])?.has_room(args[1]) => 0,
            RingOutput if !self.ring(args[0])?.has_room(args[2]) => negated(Errno::AGAIN),
            PerfEventOutput if !self.ring(args[1])?.has_consumer() => negated(Errno::NOENT),
            RingReserve if args[1] <= MAX_WRITE => {
                let record = self.scratch()?.allocate(args[1]);
                self.sandbox.grant_bytes(record, args[1]);
                record
            }
            RingReserve | RingReserveDynptr | DynptrFromMem | MapPop => {
                return Err("its result cannot be guessed".into());
            }
            _ => 0,
        }))
    }

    fn pretend_search(&mut self, helper: Helper, args: [u64; 5]) -> Result<u64, Stop> {
        let (map, cpu) = (self.sandbox.map(args[0])?, self.env.cpu);
        let (def, key) = (map.def(), self.read(args[1], map.def().key_size)?);
        let (found, entries) = (self.scratch()?.find(helper, map, &key, cpu), self.scratch()?.count(map));
        if helper != Helper::MapLookupPerCpu {
            self.note(Event::Search(Search {
                key: hash(map.address(), &key),
                is_hit: found != 0,
                entries,
                is_v6: false,
            }));
        }
        let is_array = matches!(def.kind, MapKind::Array | MapKind::PerCpuArray);
        let is_full = entries >= def.max_entries && !def.kind.is_lru();
        Ok(match (helper, found, args[3] & !flags::LOCK) {
            (Helper::MapDelete, ..) if is_array => negated(Errno::INVAL),
            (Helper::MapUpdate, 0, _) if is_array => negated(Errno::TOOBIG),
            (Helper::MapUpdate, 1.., flags::NOEXIST) => negated(Errno::EXIST),
            (Helper::MapUpdate, 0, flags::EXIST) | (Helper::MapDelete, 0, _) => negated(Errno::NOENT),
            (Helper::MapUpdate, 0, _) if is_full => {
                negated(if def.kind == MapKind::LpmTrie { Errno::NOSPC } else { Errno::TOOBIG })
            }
            (Helper::MapUpdate, ..) => {
                let (value, scratch) = (self.read(args[2], def.value_size)?, self.scratch()?);
                let address = if is_array { found } else { scratch.allocate(value.len() as u64) };
                scratch.write(address, &value);
                scratch.set(map, key, found, address);
                0
            }
            (Helper::MapDelete, ..) => {
                self.scratch()?.set(map, key, found, 0);
                0
            }
            _ => self.grant_results(helper, args, found).map(|()| found)?,
        })
    }
}

fn hash(map: usize, key: &[u8]) -> u64 {
    foldhash::quality::FixedState::default().hash_one((map, key))
}
