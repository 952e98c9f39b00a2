//! Helper calls in the interpreter: checking arguments as the verifier would have, then granting
//! what the helper returned.

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use uxdp_maps::{Errno, MapKind, RawMap, Storage, flags};

use super::{Activation, Callee, Event, Machine, Sandbox, Stop};
use crate::helpers::{Arg, Dynptr, Helper, Len, Returns};
use crate::native::{Element, next_element};
use crate::{Env, MAX_LOOPS, MAX_TAIL_CALLS};

pub(super) fn negated(errno: Errno) -> u64 {
    -i64::from(errno.raw_os_error()) as u64
}

/// Whether the verifier would let `helper` use `map`.
fn suits(helper: Helper, map: RawMap<'_>) -> bool {
    let (kind, writable) = (map.def().kind, map.def().flags & flags::RDONLY_PROG == 0);
    let keyed = matches!(kind.storage(), Storage::Array | Storage::Table | Storage::Trie);
    match helper {
        Helper::MapLookup => keyed && kind != MapKind::ProgArray,
        Helper::MapLookupPerCpu => kind.is_per_cpu(),
        Helper::MapUpdate | Helper::MapDelete => keyed && !kind.is_fd_map() && writable,
        Helper::MapPush | Helper::MapPop | Helper::MapPeek => {
            matches!(kind.storage(), Storage::Queue | Storage::Bloom)
                && (writable || helper == Helper::MapPeek)
        }
        Helper::ForEach => keyed && !kind.is_fd_map() && kind != MapKind::LpmTrie,
        Helper::TailCall => kind == MapKind::ProgArray,
        Helper::RedirectMap => kind.holds_destinations(),
        Helper::PerfEventOutput => kind == MapKind::PerfEventArray,
        Helper::TimerInit => map.def().timer_offset != uxdp_maps::MapDef::ABSENT,
        _ => kind == MapKind::RingBuf,
    }
}

impl Machine<'_> {
    /// Carries out a helper. Returns a value if a tail call has ended the function.
    pub(super) fn call(&mut self, this: &mut Activation<'_>, helper: Helper) -> Result<Option<u64>, Stop> {
        if self.dry.is_some()
            && let Some(result) = self.pretend(this, helper)?
        {
            this.regs[0] = result;
            return Ok(None);
        }
        let mut args = this.args();
        self.check_arguments(this, helper, &mut args).map_err(|stop| match stop {
            Stop::Here(cause) => Stop::Here(format!("in a call of {}, {cause}", helper.name())),
            inside => inside,
        })?;
        self.spend(self.hidden_cost(helper, args))?;
        this.regs[0] = match helper {
            Helper::TailCall => match self.tail_call(this, args)? {
                None => 0,
                returned => return Ok(returned),
            },
            Helper::Loop => self.muted(|machine| machine.repeat(this, args))?,
            Helper::ForEach => self.muted(|machine| machine.for_each(this, args))?,
            Helper::TimerSetCallback => self.set_timer_callback(this, args),
            _ => {
                self.env.sandbox = Some(NonNull::from(&self.sandbox));
                // SAFETY: the arguments were checked against the signature.
                let result = unsafe { helper.entry()(args[0], args[1], args[2], args[3], args[4], self.env) };
                self.env.sandbox = None;
                self.grant_results(helper, args, result)?;
                result
            }
        };
        Ok(None)
    }

    /// Work that the sizes of a call's buffers do not show, in instructions.
    fn hidden_cost(&self, helper: Helper, args: [u64; 5]) -> u64 {
        use Helper::*;
        match (helper, self.sandbox.map(args[0])) {
            (RingSubmit | RingDiscard | RingSubmitDynptr | RingDiscardDynptr, _) => {
                self.sandbox.dynptrs.capacity() as u64
            }
            // A short prefix covers many of the root's cells.
            (MapUpdate | MapDelete, Ok(map)) if map.def().kind == MapKind::LpmTrie => {
                1 << map
                    .layout()
                    .root_bits
                    .saturating_sub(self.sandbox.load(args[1], 4, false, self.env).unwrap_or(0) as u32)
            }
            _ => 0,
        }
    }

    fn dynptr_at(&self, address: u64) -> Result<Dynptr, String> {
        if !self.sandbox.is_on_stack(address, size_of::<Dynptr>() as u64) {
            return Err("a dynptr is not on the stack".into());
        }
        // SAFETY: just checked, and any bytes are valid for the type.
        Ok(unsafe { (address as *const Dynptr).read_unaligned() })
    }

    fn check_arguments(
        &mut self,
        this: &Activation<'_>,
        helper: Helper,
        args: &mut [u64; 5],
    ) -> Result<(), Stop> {
        if self.sandbox.lock.is_some() != (helper == Helper::SpinUnlock) {
            return Err("it holds a spin lock, or releases one that it does not hold".into());
        }
        for (index, arg) in helper.args().iter().copied().enumerate() {
            let value = args[index];
            let valid = match arg {
                Arg::Scalar => true,
                Arg::Context => Some(value) == self.sandbox.context(),
                Arg::Frame => self.sandbox.context().inspect(|frame| args[index] = *frame).is_some(),
                Arg::Map => suits(helper, self.sandbox.map(value)?),
                Arg::In(len) | Arg::Out(len) | Arg::Kept(len) => {
                    self.check_memory(helper, arg, len, value, args)?
                }
                Arg::String => {
                    let mut text = vec![1; self.sandbox.extent(value, false).min(1 << 16) as usize];
                    self.spend(text.len() as u64 / 8)?;
                    self.sandbox.read_prefix(value, &mut text);
                    text.contains(&0) && self.sandbox.extent(value, true) == 0
                }
                Arg::Dynptr => {
                    let dynptr = self.dynptr_at(value)?;
                    self.spend(dynptr.len() / 64)?;
                    dynptr == Dynptr::default() || self.sandbox.dynptrs.contains(&dynptr)
                }
                Arg::NewDynptr => self.dynptr_at(value).map(|_| true)?,
                Arg::Record => self.sandbox.release_record(value).map(|()| true)?,
                Arg::Lock => {
                    self.sandbox.is_field(value, arg) && self.sandbox.lock.is_none_or(|held| held == value)
                }
                Arg::Timer => self.sandbox.is_field(value, arg),
                Arg::Callback => (value as usize) < this.program.ops.len(),
            };
            if !valid {
                return Err(format!("argument {} is not what the helper takes", index + 1).into());
            }
        }
        if let (Helper::RingSubmitDynptr | Helper::RingDiscardDynptr, Ok(dynptr)) =
            (helper, self.dynptr_at(args[0]))
        {
            dynptr.record().map_or(Ok(()), |(record, _)| self.sandbox.release_record(record))?;
        }
        Ok(())
    }

    fn check_memory(
        &mut self,
        helper: Helper,
        arg: Arg,
        len: Len,
        address: u64,
        args: &[u64; 5],
    ) -> Result<bool, Stop> {
        let len = match len {
            Len::Key => self.sandbox.map(args[0])?.def().key_size.into(),
            Len::Value => self.sandbox.map(args[0])?.def().value_size.into(),
            Len::Fixed(len) => len.into(),
            // A dynptr takes all 64 bits of its size.
            Len::Arg(index) if helper == Helper::DynptrFromMem => args[index],
            Len::Arg(index) => u64::from(args[index] as u32),
        };
        if address == 0 && helper.returns() == Returns::Slice {
            return Ok(true);
        }
        let only_reads = matches!(arg, Arg::In(_))
            || (helper == Helper::MapPeek && self.sandbox.map(args[0])?.def().kind == MapKind::BloomFilter);
        self.sandbox.check(address, len, !only_reads)?;
        if helper == Helper::DynptrFromMem {
            return Ok(address != 0 && self.sandbox.is_in_map(address, len));
        }
        self.spend(len / 8).map(|()| true)
    }

    pub(super) fn grant_results(&mut self, helper: Helper, args: [u64; 5], result: u64) -> Result<(), Stop> {
        match helper.returns() {
            _ if result == 0 => {}
            Returns::Element if self.sandbox.map(args[0])?.def().kind.holds_maps() => {
                // SAFETY: a map of maps holds addresses of maps, mapped to the end of the burst.
                self.sandbox.grant_map(unsafe { RawMap::from_address(result as usize) });
            }
            Returns::Element => self.sandbox.grant_value(self.sandbox.map(args[0])?.def(), result),
            Returns::Record => self.sandbox.grant_record(result, args[1]),
            Returns::Scalar | Returns::Slice | Returns::FirstArgument => {}
        }
        // Only a dynptr that the helper has just written can be trusted: a copy may overwrite its own.
        let written = helper
            .args()
            .iter()
            .position(|arg| *arg == Arg::NewDynptr)
            .or((helper == Helper::DynptrAdjust).then_some(0));
        if let Some(dynptr) = written.map(|index| self.dynptr_at(args[index])).transpose()? {
            self.sandbox.dynptrs.insert(dynptr);
            if let Some((record, len)) = dynptr.record().filter(|_| helper == Helper::RingReserveDynptr) {
                self.sandbox.grant_record(record, len);
            }
        }
        self.sandbox.lock = (helper == Helper::SpinLock).then_some(args[0]);
        Ok(())
    }

    fn tail_call(
        &mut self,
        this: &Activation<'_>,
        [_, map, index, ..]: [u64; 5],
    ) -> Result<Option<u64>, Stop> {
        let array = this.program.maps.iter().find(|known| known.raw().address() as u64 == map);
        let target = array.and_then(|array| array.target(&(index as u32).to_ne_bytes()));
        let target = target.filter(|_| self.env.tail_calls < MAX_TAIL_CALLS).map(Arc::downcast::<Callee>);
        self.note(Event::TailCall(target.clone().and_then(Result::ok)));
        let target = match target {
            Some(Ok(native)) => native.interpreter.clone(),
            Some(Err(other)) if let Ok(interpreter) = other.clone().downcast() => interpreter,
            _ => return Ok(None),
        };
        self.env.tail_calls += 1;
        // The sandbox may hold its maps' addresses, so it must outlive the burst, whatever the array does.
        self.visited.push(Arc::clone(&target));
        self.function(&target, 0, [this.regs[1], 0, 0, 0, 0], 0).map(Some).map_err(Stop::Inside)
    }

    fn repeat(
        &mut self,
        this: &Activation<'_>,
        [count, callback, context, flags, _]: [u64; 5],
    ) -> Result<u64, Stop> {
        match count as u32 {
            _ if flags != 0 => return Ok(negated(Errno::INVAL)),
            count if count > MAX_LOOPS => return Ok(negated(Errno::TOOBIG)),
            _ => {}
        }
        for step in 0..u64::from(count as u32) {
            if self.nested(this, callback as usize, [step, context, 0, 0, 0])? != 0 {
                return Ok(step + 1);
            }
        }
        Ok(u64::from(count as u32))
    }

    fn for_each(
        &mut self,
        this: &Activation<'_>,
        [address, callback, context, flags, _]: [u64; 5],
    ) -> Result<u64, Stop> {
        if flags != 0 {
            return Ok(negated(Errno::INVAL));
        }
        let (map, mut element, mut count) = (self.sandbox.map(address)?, Element::default(), 0);
        self.spend(map.layout().bucket_mask.into())?;
        while next_element(map, &mut element, self.env.cpu.into()) != 0 {
            count += 1;
            self.sandbox.grant_key(map.def(), element.key);
            self.sandbox.grant_value(map.def(), element.value);
            let result =
                self.nested(this, callback as usize, [address, element.key, element.value, context, 0]);
            // An array's key is a local of this function.
            self.sandbox.revoke(&raw const element.index as u64);
            if result? != 0 {
                break;
            }
        }
        Ok(count)
    }

    fn set_timer_callback(&mut self, this: &Activation<'_>, [timer, start, ..]: [u64; 5]) -> u64 {
        let program = Arc::clone(this.program);
        let callback = move |env: &mut Env, [map, key, value]: [u64; 3]| {
            // SAFETY: there is no frame, and the timer keeps its map mapped during the callback.
            let (mut sandbox, raw) =
                unsafe { (Sandbox::new(std::ptr::null_mut()), RawMap::from_address(map as usize)) };
            sandbox.grant_map(raw);
            sandbox.grant_key(raw.def(), key);
            sandbox.grant_value(raw.def(), value);
            let mut machine =
                Machine { sandbox, env, budget: program.budget, visited: Vec::new(), dry: None };
            if let Err(fault) = machine.function(&program, start as usize, [map, key, value, 0, 0], 0) {
                log::warn!("a timer's callback faulted: {fault}");
            }
        };
        // SAFETY: the argument was checked to be a timer's field.
        let field = unsafe { AtomicU32::from_ptr(timer as *mut u32) };
        self.env.services.timers.set_callback(field, Arc::new(callback)).map_or_else(negated, |()| 0)
    }
}
