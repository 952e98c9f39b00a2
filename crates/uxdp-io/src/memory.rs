//! Frames held in memory, and a device that plays them.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use uxdp_core::{Burst, BurstBuffer, Line, MAX_LINEAR, Misfit, Packet, Tally};

use crate::{Counters, Device, DropReason, Needs, Port, PortError};

/// Sees each packet after the program, with the time at which it was captured.
pub(crate) type Observer = Box<dyn FnMut(&Packet<'_>, Duration) -> io::Result<()> + Send>;

pub(crate) fn observe(
    observer: &mut Option<Observer>,
    burst: &mut Burst,
    times: &[Duration],
) -> Result<(), PortError> {
    let Some(observer) = observer else { return Ok(()) };
    burst
        .packets()
        .zip(times)
        .try_for_each(|(packet, time)| observer(&packet, *time))
        .map_err(|error| PortError::system("write the output", error))
}

/// A sequence of frames in memory.
#[derive(Clone, Default)]
pub struct Frames {
    /// Each frame padded to whole cache lines, so that copying it needs no branch on its length.
    lines: Vec<Line>,
    lengths: Vec<u32>,
    times: Vec<Duration>,
    longest: usize,
    /// How many frames of the source are left out, for each of [`DropReason::ALL`].
    left_out: [u64; DropReason::ALL.len()],
}

impl Frames {
    /// No frames.
    pub fn new() -> Self {
        Self::default()
    }

    /// Appends a frame.
    pub fn push(&mut self, frame: &[u8]) -> Result<(), Misfit> {
        Misfit::check(frame.len(), true).map(|()| self.append(frame, Duration::ZERO))
    }

    pub(crate) fn append(&mut self, frame: &[u8], time: Duration) {
        self.lines.extend(frame.chunks(size_of::<Line>()).map(|bytes| {
            let mut line = Line([0; _]);
            line.0[..bytes.len()].copy_from_slice(bytes);
            line
        }));
        self.lengths.push(frame.len() as u32);
        self.times.push(time);
        self.longest = self.longest.max(frame.len());
    }

    pub(crate) fn leave_out(&mut self, reason: DropReason) {
        self.left_out[reason as usize] += 1;
    }

    /// The number of frames.
    pub fn len(&self) -> usize {
        self.lengths.len()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.lengths.is_empty()
    }

    /// Whether any frame is too large for one buffer.
    pub fn has_fragments(&self) -> bool {
        self.longest > MAX_LINEAR
    }

    /// How many frames of the capture are not here, for this reason.
    pub fn left_out(&self, reason: DropReason) -> u64 {
        self.left_out[reason as usize]
    }

    /// The frames, in order.
    pub fn iter(&self) -> impl Iterator<Item = &[u8]> + Clone {
        self.lengths.iter().scan(bytemuck::cast_slice(&self.lines), |rest: &mut &[u8], len| {
            rest.split_off(..(*len as usize).next_multiple_of(size_of::<Line>()))?.get(..*len as usize)
        })
    }
}

/// A device that plays [`Frames`] from fresh copies, and sends to nowhere.
pub struct Replay {
    frames: Arc<Frames>,
    passes: u64,
    observer: Option<Observer>,
}

impl Replay {
    /// Plays the frames `passes` times. Several workers share the passes among them.
    pub fn new(frames: impl Into<Arc<Frames>>, passes: u64) -> Self {
        Self { frames: frames.into(), passes, observer: None }
    }

    /// Calls `observer` with each packet after the program, and its timestamp, in order. One worker
    /// then plays every pass.
    pub fn observe(
        self,
        observer: impl FnMut(&Packet<'_>, Duration) -> io::Result<()> + Send + 'static,
    ) -> Self {
        Self { observer: Some(Box::new(observer)), ..self }
    }
}

impl Device for Replay {
    fn open(mut self: Box<Self>, needs: Needs) -> Result<Vec<Box<dyn Port>>, PortError> {
        if self.frames.has_fragments() && !needs.fragments {
            return Err(PortError::Capture(
                "a frame has more than 3,520 bytes, which only a program in an `xdp.frags` section takes"
                    .into(),
            ));
        }
        let ports = if self.observer.is_some() { 1 } else { needs.workers as u64 };
        let port = |index| -> Box<dyn Port> {
            Box::new(Player {
                buffer: if self.frames.has_fragments() {
                    BurstBuffer::with_fragments()
                } else {
                    BurstBuffer::new()
                },
                passes_left: self.passes / ports + u64::from(index < self.passes % ports),
                observer: self.observer.take(),
                next: (self.frames.len(), 0),
                lent: 0,
                frames: self.frames.clone(),
            })
        };
        Ok((0..ports).map(port).collect())
    }
}

struct Player {
    frames: Arc<Frames>,
    buffer: BurstBuffer,
    passes_left: u64,
    /// The next frame, and its first line.
    next: (usize, usize),
    lent: usize,
    observer: Option<Observer>,
}

impl Port for Player {
    fn receive(&mut self, counters: &Counters) -> Result<Option<&mut Burst>, PortError> {
        let frames = &*self.frames;
        if self.next.0 == frames.len() {
            if self.passes_left == 0 {
                return Ok(None);
            }
            let passes = if frames.is_empty() { self.passes_left } else { 1 };
            DropReason::ALL.iter().for_each(|reason| {
                counters.add_drops(*reason, frames.left_out(*reason).saturating_mul(passes))
            });
            (self.passes_left, self.next) = (self.passes_left - passes, (0, 0));
        }
        let (lent, lines) = self.buffer.refill(&frames.lengths[self.next.0..], &frames.lines[self.next.1..]);
        (self.lent, self.next) = (lent, (self.next.0 + lent, self.next.1 + lines));
        Ok(Some(self.buffer.burst()))
    }

    fn complete(&mut self, tally: Tally, counters: &Counters) -> Result<(), PortError> {
        counters.add_outcomes(tally);
        observe(&mut self.observer, self.buffer.burst(), &self.frames.times[self.next.0 - self.lent..])
    }

    fn has_fragments(&self) -> bool {
        self.buffer.takes_fragments()
    }
}

uxdp_core::opaque_debug!(Frames, Replay);
