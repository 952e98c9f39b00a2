//! `BPF_PROG_TEST_RUN`, in uxdp.

use std::mem::offset_of;
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use bytemuck::{Pod, Zeroable};
use uxdp_core::kernel::sys::{self, TestRun, address};
use uxdp_core::{Action, BurstBuffer, Hook, Tally};
use uxdp_core::{FRAGMENT_SIZE, MAX_FRAGMENTS};
use uxdp_maps::{Errno, Result};
use uxdp_mirror::{Node, ServedProgram, errno};

use super::{Call, number};
use crate::seccomp::Reply;

const LIVE_FRAMES: u32 = 1 << 1;
/// Beyond this the kernel would run out of fragments.
const MAX_INPUT: u32 = ((MAX_FRAGMENTS + 1) * FRAGMENT_SIZE) as u32;
/// How long workers wait at a time for a test run that uses the same per-CPU values.
const TURN: Duration = Duration::from_micros(100);
const RUNS_BETWEEN_CLOCKS: u32 = 64;

/// `struct xdp_md`, with offsets for its pointers.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Context {
    data: u32,
    data_end: u32,
    data_meta: u32,
    ifindex: u32,
    queue: u32,
    egress_ifindex: u32,
}

impl Call<'_> {
    pub(super) fn test_run(&self) -> Result<Reply> {
        let attr = self.attr::<TestRun>();
        let steering = self.descriptor(attr.fd)?;
        let served =
            self.served_program(&steering).and_then(|program| self.registry().with_extensions(program));
        let served = served.zip(steering).filter(|_| self.registry().is_owner());
        let Some((program, mut steering)) = served else { return Ok(Reply::Continue) };
        if self.registry().switch.is_some() {
            // The caller's descriptor is of the program itself, which must not run twice.
            let own = program.compilation.program();
            if own.attach_type.hook != Hook::Interface {
                return Ok(Reply::Continue);
            }
            let alone = self.namespace()?.dispatch.steering_alone(own, &Default::default());
            steering = alone.and_then(|alone| alone.as_fd().try_clone_to_owned()).map_err(errno)?;
        }
        self.require_only::<TestRun>()?;
        if attr.flags == LIVE_FRAMES {
            return self.run_in_kernel(&program, "a test run in uxdp cannot have live frames");
        } else if attr.size_in > MAX_INPUT {
            return Err(Errno::NOMEM);
        }
        let input = self.caller.read(attr.data_in, attr.size_in as usize);
        let (mut context, input) =
            (self.dry_test_run(&steering, attr, input.as_deref().unwrap_or_default())?, input?);
        let mut buffer = if program.compilation.program().attach_type.fragments {
            BurstBuffer::with_fragments()
        } else {
            BurstBuffer::new()
        };
        let (metadata, frame) = input.split_at(context.data as usize);
        if let Err(misfit) = buffer.push_with_metadata(metadata, frame) {
            let why = format!("in a test run, {misfit}: without `xdp.frags`, the limit is 3,520 bytes");
            return self.run_in_kernel(&program, &why);
        }

        let nanoseconds = self.repeat(&program, &mut buffer, context, attr.repeat.max(1))?;
        // The caller may look for the events at once.
        self.registry()
            .relayed_maps()
            .iter()
            .filter_map(|map| map.relay.as_ref())
            .for_each(|relay| relay.lock().flush());
        let packet = buffer.burst().packets().next().ok_or(Errno::INVAL)?;
        let output = [packet.metadata(), &packet.to_vec()].concat();
        context.data = packet.metadata().len() as u32;
        context.data_end = context.data + packet.data().len() as u32;

        let fits = self.hand_over(attr.data_out, attr.size_out, &output, offset_of!(TestRun, size_out))?;
        self.put(offset_of!(TestRun, code), packet.code())?;
        self.put(offset_of!(TestRun, duration), nanoseconds)?;
        let context_size = offset_of!(TestRun, context_size_out);
        let fits = fits
            && (attr.context_out == 0
                || self.hand_over(
                    attr.context_out,
                    attr.context_size_out,
                    bytemuck::bytes_of(&context),
                    context_size,
                )?);
        if fits { Ok(Reply::Done) } else { Err(Errno::NOSPC) }
    }

    /// Leaves a test run that uxdp cannot make to the kernel, and so the program too.
    fn run_in_kernel(&self, program: &ServedProgram, why: &str) -> Result<Reply> {
        self.make_way(vec![Node::Program(program.id)], why, || Err(why.into()))
            .map_err(|why| self.refuse(why))?;
        Ok(Reply::Continue)
    }

    /// Copies out as much as there is room for, gives the whole size, and tells if it all fitted.
    fn hand_over(&self, address: u64, room: u32, bytes: &[u8], size_field: usize) -> Result<bool> {
        let len = if room == 0 { bytes.len() } else { bytes.len().min(room as usize) };
        if address != 0 {
            let written = self.caller.write(address, &bytes[..len]);
            written.map_err(|errno| if len < bytes.len() { Errno::NOSPC } else { errno })?;
        }
        self.put(size_field, bytes.len() as u32).map(|()| len == bytes.len())
    }

    /// Runs the steering program once, so that the kernel checks the sizes and the context. Returns that context.
    /// An input that could not be read is empty, and so null.
    fn dry_test_run(&self, steering: &OwnedFd, attr: TestRun, input: &[u8]) -> Result<Context> {
        if (attr.context_in == 0) != (attr.context_size_in == 0)
            || (attr.context_out == 0) != (attr.context_size_out == 0)
        {
            return Err(Errno::INVAL);
        }
        let given = match attr.context_size_in {
            size @ ..=super::MAX_ATTR => self.caller.read::<u8>(attr.context_in, size as usize)?,
            _ => return Err(Errno::TOOBIG),
        };
        let mut context = Context::zeroed();
        let room = bytemuck::bytes_of_mut(&mut context);
        let room = if attr.context_in | attr.context_out == 0 { &mut [] } else { room };
        let mut own = TestRun {
            fd: number(steering),
            data_in: address(input),
            data_out: 0,
            size_out: 0,
            repeat: 1,
            context_in: address(&*given),
            context_size_out: room.len() as u32,
            context_out: address(&raw mut *room),
            ..attr
        };
        // SAFETY: every address and size in the attribute describes a live slice.
        self.caller.impersonate(|| unsafe { sys::bpf(sys::PROG_TEST_RUN, &mut own) }.map_err(errno))?;
        Ok(context)
    }

    /// Runs the program on what it left of the frame, again and again. Returns the mean time.
    fn repeat(
        &self,
        program: &ServedProgram,
        buffer: &mut BurstBuffer,
        context: Context,
        runs: u32,
    ) -> Result<u32> {
        let (cpu, namespace) = (self.caller.cpu(), self.namespace()?);
        let runner = uxdp_vm::Runner::new(
            program.compilation.wait().map_err(|why| self.refuse(why))?,
            &namespace.services,
            Some(cpu),
        );
        let mut runner = runner.map_err(|error| self.refuse(error.to_string()))?;
        (runner.env().ingress_ifindex, runner.env().rx_queue) = (context.ifindex.max(1), context.queue);
        let has_per_cpu_values =
            program.maps.iter().any(|map| map.def().kind.is_per_cpu() || map.def().kind.is_fd_map());
        let (mut left, mut spent) = (runs, Duration::ZERO);
        while left > 0 {
            if self.caller.check_alive().is_err() || self.instance().is_ending() {
                return Err(Errno::INTR);
            }
            // This also keeps two test runs off one CPU's values.
            let (counters, total) = &mut *self.instance().own_counters.lock();
            let counters =
                counters[cpu as usize].get_or_insert_with(|| self.instance().settings.telemetry.lend(cpu));
            let mut turn = || {
                let began = Instant::now();
                while left > 0 && began.elapsed() < TURN {
                    let (count, mut tally) = (left.min(RUNS_BETWEEN_CLOCKS), Tally::default());
                    (0..count).for_each(|_| tally.merge(runner.pin().run(buffer.burst())));
                    counters.add_verdicts(tally);
                    counters.add_passed(tally.count(Action::Pass) as u64);
                    counters.add_sent((tally.count(Action::Tx) + tally.count(Action::Redirect)) as u64);
                    (left, *total) = (left - count, *total + u64::from(count));
                }
                began.elapsed()
            };
            spent += if has_per_cpu_values { namespace.paused(turn) } else { turn() };
        }
        Ok((spent.as_nanos() / u128::from(runs)).try_into().unwrap_or(u32::MAX))
    }
}
