//! The single-producer, single-consumer rings that a socket shares with the kernel.
//!
//! Each side keeps its own position, and the other's as it last saw it. So a burst touches the shared positions once.

use std::sync::atomic::{AtomicU32, Ordering::*};

/// What both sides see. The positions count for ever, and wrap.
#[derive(Clone, Copy)]
pub struct Shared<T> {
    producer: *const AtomicU32,
    consumer: *const AtomicU32,
    slots: *mut T,
    size: u32,
}

// SAFETY: it only points into memory that its owner keeps mapped.
unsafe impl<T: Send> Send for Shared<T> {}

impl<T> Shared<T> {
    /// # Safety
    /// The pointers must stay valid, for `size` slots, a power of two. The ring may have one producer and one consumer.
    pub unsafe fn new(
        producer: *const AtomicU32,
        consumer: *const AtomicU32,
        slots: *mut T,
        size: u32,
    ) -> Self {
        Self { producer, consumer, slots, size }
    }

    fn producer(&self) -> &AtomicU32 {
        // SAFETY: `new` was promised that it stays valid.
        unsafe { &*self.producer }
    }

    fn consumer(&self) -> &AtomicU32 {
        // SAFETY: `new` was promised that it stays valid.
        unsafe { &*self.consumer }
    }

    fn slot(&self, position: u32) -> *mut T {
        self.slots.wrapping_add((position & (self.size - 1)) as usize)
    }

    /// How many items wait for the consumer.
    fn len(&self) -> u32 {
        self.producer().load(Acquire).wrapping_sub(self.consumer().load(Acquire))
    }
}

/// The side that adds items.
pub struct Producer<T> {
    shared: Shared<T>,
    next: u32,
    /// Up to this position the slots are known to be free.
    limit: u32,
}

impl<T> From<Shared<T>> for Producer<T> {
    fn from(shared: Shared<T>) -> Self {
        let next = shared.producer().load(Relaxed);
        Self { shared, next, limit: next }
    }
}

impl<T> Producer<T> {
    /// How many submitted items the consumer has not taken.
    pub fn len(&self) -> u32 {
        self.shared.len()
    }

    fn present_limit(&self) -> u32 {
        self.shared.consumer().load(Acquire).wrapping_add(self.shared.size)
    }

    /// How many more items fit.
    pub fn room(&self) -> usize {
        self.present_limit().wrapping_sub(self.next) as usize
    }

    /// Whether `count` more items fit. It looks at the consumer only if that is in doubt.
    #[inline]
    pub fn has_room(&mut self, count: usize) -> bool {
        let fits = |limit: u32| count <= limit.wrapping_sub(self.next) as usize;
        if !fits(self.limit) {
            self.limit = self.present_limit();
        }
        fits(self.limit)
    }

    /// Adds an item, which the consumer sees once it is submitted. There must be room for it.
    #[inline]
    pub fn push(&mut self, item: T) {
        // SAFETY: the slot lies in the ring, and the consumer does not look at it before `submit`.
        unsafe { self.shared.slot(self.next).write(item) };
        self.next = self.next.wrapping_add(1);
    }

    /// Like [`Self::push`] for each item, with the position in a register meanwhile.
    #[inline]
    pub fn extend(&mut self, items: impl IntoIterator<Item = T>)
    where
        T: Copy,
    {
        let mut local = Self { ..*self };
        items.into_iter().for_each(|item| local.push(item));
        self.next = local.next;
    }

    #[inline]
    pub fn submit(&mut self) {
        // A store of the same position would still take the cache line from the consumer.
        if self.shared.producer().load(Relaxed) != self.next {
            self.shared.producer().store(self.next, Release);
        }
    }
}

/// The side that takes items.
pub struct Consumer<T> {
    shared: Shared<T>,
    next: u32,
    /// Up to this position the slots are known to be full.
    limit: u32,
}

impl<T> From<Shared<T>> for Consumer<T> {
    fn from(shared: Shared<T>) -> Self {
        let next = shared.consumer().load(Relaxed);
        Self { shared, next, limit: next }
    }
}

impl<T: Copy> Consumer<T> {
    /// How many items wait.
    pub fn len(&self) -> u32 {
        self.shared.len()
    }

    /// The next items, up to `most` and up to the end of the ring's memory. They stay in the ring until they are released.
    #[inline]
    pub fn peek(&mut self, most: usize) -> &[T] {
        if (self.limit.wrapping_sub(self.next) as usize) < most {
            self.limit = self.shared.producer().load(Acquire);
        }
        let before_end = self.shared.size - (self.next & (self.shared.size - 1));
        let count = most.min(self.limit.wrapping_sub(self.next).min(before_end) as usize);
        // SAFETY: the producer has filled these slots, and leaves them until `release`, which ends this borrow.
        unsafe { std::slice::from_raw_parts(self.shared.slot(self.next), count) }
    }

    /// Gives the first `count` of the slots that were peeked at back to the producer.
    #[inline]
    pub fn release(&mut self, count: usize) {
        if count > 0 {
            self.next = self.next.wrapping_add(count as u32);
            self.shared.consumer().store(self.next, Release);
        }
    }

    /// Gives `take` up to `most` items, and returns their number.
    #[inline(always)]
    pub fn pop(&mut self, most: usize, mut take: impl FnMut(T)) -> usize {
        let mut taken = 0;
        // The second part starts at the beginning of the ring's memory.
        for _ in 0..2 {
            let part = self.peek(most - taken);
            let count = part.len();
            part.iter().copied().for_each(&mut take);
            self.release(count);
            taken += count;
        }
        taken
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    #[test]
    fn matches_a_queue_across_the_wrap_of_its_positions() {
        let ([head, tail], mut slots) = ([(); 2].map(|()| AtomicU32::new(u32::MAX - 100)), [0u64; 8]);
        // SAFETY: the locals outlive both sides.
        let shared = unsafe { Shared::new(&head, &tail, slots.as_mut_ptr(), 8) };
        let (mut producer, mut consumer) = (Producer::from(shared), Consumer::from(shared));
        let (mut rng, mut model, mut submitted) = (fastrand::Rng::with_seed(1), VecDeque::new(), 0);
        for _ in 0..2000 {
            let count = rng.usize(..6);
            assert_eq!(
                (producer.room(), producer.has_room(count)),
                (8 - model.len(), model.len() + count <= 8)
            );
            for _ in 0..count {
                if producer.has_room(1) {
                    model.push_back(rng.u64(..));
                    producer.extend(model.back().copied());
                }
            }
            if rng.bool() {
                producer.submit();
                submitted = model.len();
            }
            assert_eq!([producer.len(), consumer.len()], [submitted as u32; 2]);
            let (most, mut popped) = (rng.usize(..12), Vec::new());
            let taken = consumer.pop(most, |item| popped.push(item));
            assert_eq!(popped, Vec::from_iter(model.drain(..most.min(submitted))));
            submitted -= taken;
        }
    }
}
