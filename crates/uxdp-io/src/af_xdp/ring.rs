//! The single-producer, single-consumer rings that a socket shares with the kernel.

use std::sync::atomic::{AtomicU32, Ordering::*};

/// One side of a ring. The positions count for ever, and wrap.
pub struct Ring<T> {
    producer: *const AtomicU32,
    consumer: *const AtomicU32,
    slots: *mut T,
    size: u32,
}

// SAFETY: a ring only points into memory that its owner keeps mapped.
unsafe impl<T: Send> Send for Ring<T> {}

impl<T: Copy> Ring<T> {
    /// # Safety
    /// The pointers must stay valid, for `size` slots, a power of two. The caller must only push
    /// or only pop, and the other side do the opposite.
    pub unsafe fn new(
        producer: *const AtomicU32,
        consumer: *const AtomicU32,
        slots: *mut T,
        size: u32,
    ) -> Self {
        Self { producer, consumer, slots, size }
    }

    fn positions(&self) -> (&AtomicU32, &AtomicU32) {
        // SAFETY: by the promise to `new`.
        unsafe { (&*self.producer, &*self.consumer) }
    }

    fn slot(&self, position: u32) -> *mut T {
        self.slots.wrapping_add((position & (self.size - 1)) as usize)
    }

    /// How many items wait for the consumer.
    pub fn len(&self) -> u32 {
        let (producer, consumer) = self.positions();
        producer.load(Acquire).wrapping_sub(consumer.load(Acquire))
    }

    /// How many more items fit.
    pub fn room(&self) -> usize {
        (self.size - self.len()) as usize
    }

    /// Adds as many of `items` as fit, and returns how many that was.
    pub fn push(&mut self, items: &[T]) -> usize {
        let (start, count) = (self.positions().0.load(Relaxed), items.len().min(self.room()));
        for (offset, item) in (0..).zip(&items[..count]) {
            // SAFETY: the consumer has left this slot, and does not see it until the store below.
            unsafe { self.slot(start.wrapping_add(offset)).write(*item) };
        }
        self.positions().0.store(start.wrapping_add(count as u32), Release);
        count
    }

    /// Gives `take` up to `limit` items.
    pub fn pop(&mut self, limit: usize, mut take: impl FnMut(T)) {
        let (start, count) = (self.positions().1.load(Relaxed), limit.min(self.len() as usize) as u32);
        // SAFETY: the producer has filled these slots, and leaves them until the store below.
        (0..count).for_each(|offset| take(unsafe { self.slot(start.wrapping_add(offset)).read() }));
        if count > 0 {
            self.positions().1.store(start.wrapping_add(count), Release);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    #[test]
    fn matches_a_queue_across_the_wrap_of_its_positions() {
        let (producer, consumer, mut slots) =
            (AtomicU32::new(u32::MAX - 100), AtomicU32::new(u32::MAX - 100), [0u64; 8]);
        let slots = slots.as_mut_ptr();
        // SAFETY: the locals outlive both sides, of which one pushes and one pops.
        let [mut pusher, mut popper] = [(); 2].map(|()| unsafe { Ring::new(&producer, &consumer, slots, 8) });
        let (mut rng, mut model) = (fastrand::Rng::with_seed(1), VecDeque::new());
        for _ in 0..1000 {
            let items: Vec<u64> = (0..rng.usize(..12)).map(|_| rng.u64(..)).collect();
            let fits = items.len().min(8 - model.len());
            assert_eq!(pusher.push(&items), fits);
            model.extend(&items[..fits]);
            let (limit, mut popped) = (rng.usize(..12), Vec::new());
            popper.pop(limit, |item| popped.push(item));
            assert_eq!(popped, model.drain(..limit.min(model.len())).collect::<Vec<_>>());
        }
    }
}
