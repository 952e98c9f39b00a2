use std::time::Duration;

use uxdp_core::{Burst, Tally};

use crate::{Counters, PortError};

/// One queue of frames, served by one worker: it lends a burst, then acts on the verdicts.
///
/// A port of your own can keep its frames in a [`BurstBuffer`](uxdp_core::BurstBuffer).
pub trait Port: Send {
    /// The next frames, which may be none yet. `None` means that there will be no more.
    fn receive(&mut self, counters: &Counters) -> Result<Option<&mut Burst>, PortError>;

    /// Carries out the action of each frame that [`Self::receive`] last lent, and counts it as
    /// sent, passed or lost. `tally` says how many have each action.
    fn complete(&mut self, tally: Tally, counters: &Counters) -> Result<(), PortError>;

    /// What programs see as `ingress_ifindex` and `rx_queue_index`.
    fn origin(&self) -> (u32, u32) {
        (1, 0)
    }

    /// Sleeps until frames may have come, or for `timeout` at most.
    fn wait(&mut self, timeout: Duration) {
        std::thread::sleep(timeout.min(Duration::from_micros(500)));
    }

    /// Called now and then, and last of all: to flush, and to count what the device lost.
    fn tend(&mut self, _counters: &Counters) -> Result<(), PortError> {
        Ok(())
    }
}

/// What a [`Device`] is opened for.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Needs {
    /// How many workers there are to serve its ports.
    pub workers: usize,
    /// Whether the program takes multi-buffer frames.
    pub fragments: bool,
}

impl Needs {
    #[doc(hidden)]
    pub fn new(workers: usize, fragments: bool) -> Self {
        Self { workers, fragments }
    }
}

/// Something that has ports: an interface with its queues, or a single port.
pub trait Device {
    /// Opens every port. They are shared out among the workers.
    fn open(self: Box<Self>, needs: Needs) -> Result<Vec<Box<dyn Port>>, PortError>;
}

impl<P: Port + 'static> Device for P {
    fn open(self: Box<Self>, _: Needs) -> Result<Vec<Box<dyn Port>>, PortError> {
        Ok(vec![self])
    }
}
