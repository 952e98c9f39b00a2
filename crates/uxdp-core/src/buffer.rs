//! A burst that owns its memory, laid out as in the kernel's test run.

use memmap2::{MmapMut, MmapRaw};

use crate::{
    BURST, Burst, FRAGMENT_SIZE, Fragment, Fragments, Frame, HEADROOM, MAX_FRAGMENTS, MAX_LINEAR, MIN_FRAME,
    Misfit,
};

/// A page and a line, so that the frames' first lines fall into different cache sets.
const STRIDE: usize = 4096 + 64;
/// How many lines ahead stored frames are fetched.
const READ_AHEAD: usize = 32;
const START: usize = 256;
const FRAGMENT_AREA: usize = MAX_FRAGMENTS * FRAGMENT_SIZE;

/// A cache line of a stored frame.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
pub struct Line(pub [u8; 64]);

/// Memory for one [`Burst`], filled by copying. Each frame has 216 zero bytes of headroom and can
/// grow to 3,520 bytes.
pub struct BurstBuffer {
    memory: MmapRaw,
    frames: Box<[Frame; BURST]>,
    /// One list for each frame, or none if fragments are not allowed.
    fragments: Vec<Fragments>,
    len: usize,
}

// SAFETY: the pointers lead only into memory that the buffer owns.
unsafe impl Send for BurstBuffer {}

impl Default for BurstBuffer {
    fn default() -> Self {
        Self::new()
    }
}

impl BurstBuffer {
    /// An empty buffer for frames of up to 3,520 bytes.
    pub fn new() -> Self {
        Self::allocate(0)
    }

    /// An empty buffer that splits larger frames into fragments, for `xdp.frags` programs.
    pub fn with_fragments() -> Self {
        Self::allocate(BURST)
    }

    fn allocate(lists: usize) -> Self {
        let size = BURST * STRIDE + lists * FRAGMENT_AREA;
        let memory = MmapRaw::from(MmapMut::map_anon(size).expect("out of memory for a burst"));
        let mut frames = Box::new([Frame::EMPTY; BURST]);
        for (index, frame) in frames.iter_mut().enumerate() {
            frame.describe(memory.as_mut_ptr().wrapping_add(index * STRIDE + START), 0, MAX_LINEAR);
        }
        let fragments = (0..lists).map(|_| Fragments::EMPTY).collect();
        Self { memory, frames, fragments, len: 0 }
    }

    /// Whether frames may have fragments.
    pub fn takes_fragments(&self) -> bool {
        !self.fragments.is_empty()
    }

    /// Whether there is no room for another frame.
    pub fn is_full(&self) -> bool {
        self.len == BURST
    }

    /// Removes every frame.
    pub fn clear(&mut self) {
        self.len = 0;
    }

    /// The frames.
    #[inline]
    pub fn burst(&mut self) -> &mut Burst {
        // SAFETY: each frame describes its own part of the buffer's memory.
        unsafe { Burst::from_frames(&mut self.frames[..self.len]) }
    }

    /// Adds a copy of a frame.
    ///
    /// # Errors
    /// If the frame is too short or too large, or the burst is full.
    pub fn push(&mut self, bytes: &[u8]) -> Result<(), Misfit> {
        Misfit::check(bytes.len(), self.takes_fragments())?;
        let frame = self.frames.get_mut(self.len).ok_or(Misfit::Full)?;
        let (linear, rest) = bytes.split_at(bytes.len().min(MAX_LINEAR));
        // SAFETY: a frame has room for this much.
        unsafe { reset(frame, linear.len()).copy_from_nonoverlapping(linear.as_ptr(), linear.len()) };
        (frame.fragments, frame.redirect.map) = (std::ptr::null_mut(), 0);
        if !rest.is_empty() {
            let list = &mut self.fragments[self.len];
            let area = self.memory.as_mut_ptr().wrapping_add(BURST * STRIDE + self.len * FRAGMENT_AREA);
            // SAFETY: the size was checked against the area's.
            unsafe { area.copy_from_nonoverlapping(rest.as_ptr(), rest.len()) };
            for (index, part) in rest.chunks(FRAGMENT_SIZE).enumerate() {
                list.list[index] = Fragment {
                    data: area.wrapping_add(index * FRAGMENT_SIZE),
                    len: part.len() as u32,
                    room: FRAGMENT_SIZE as u32,
                };
                list.count = index + 1;
            }
            frame.fragments = list;
        }
        self.len += 1;
        Ok(())
    }

    /// Like [`Self::push`], for a frame of one buffer whose headers and payload lie apart.
    ///
    /// # Errors
    /// As [`Self::push`].
    pub fn push_parts(&mut self, parts: &[&[u8]]) -> Result<(), Misfit> {
        let len = parts.iter().map(|part| part.len()).sum();
        Misfit::check(len, false)?;
        let frame = self.frames.get_mut(self.len).ok_or(Misfit::Full)?;
        let mut next = reset(frame, len);
        for part in parts {
            // SAFETY: a frame has room for all the parts.
            unsafe { next.copy_from_nonoverlapping(part.as_ptr(), part.len()) };
            next = next.wrapping_add(part.len());
        }
        (frame.fragments, frame.redirect.map) = (std::ptr::null_mut(), 0);
        self.len += 1;
        Ok(())
    }

    /// Like [`Self::push`], with what a program put before the frame.
    #[doc(hidden)]
    pub fn push_with_metadata(&mut self, metadata: &[u8], bytes: &[u8]) -> Result<(), Misfit> {
        if metadata.len() > HEADROOM { Err(Misfit::TooLarge) } else { self.push(bytes) }?;
        let frame = &mut self.frames[self.len - 1];
        frame.meta = frame.data.wrapping_sub(metadata.len());
        frame.lowest = frame.meta;
        // SAFETY: it fits the headroom.
        unsafe { frame.meta.copy_from_nonoverlapping(metadata.as_ptr(), metadata.len()) };
        Ok(())
    }

    /// Replaces the frames with the first of `lengths`, which lie in `lines` one after another,
    /// each padded to whole lines. Returns how many frames and lines it took.
    #[doc(hidden)]
    #[inline]
    pub fn refill(&mut self, lengths: &[u32], mut lines: &[Line]) -> (usize, usize) {
        // The next burst's lengths are 256 bytes, too few for the processor to see a stream in them.
        lengths.iter().skip(BURST).take(BURST).step_by(16).for_each(|len| uxdp_maps::prefetch(len));
        let (lengths, available) = (&lengths[..lengths.len().min(BURST)], lines.len());
        let mut next = |len: u32| {
            lines.split_off(..(len as usize).div_ceil(size_of::<Line>())).expect("a frame for each length")
        };
        if self.takes_fragments() {
            self.clear();
            lengths.iter().for_each(|len| _ = self.push(&bytemuck::cast_slice(next(*len))[..*len as usize]));
        } else {
            for (frame, len) in self.frames.iter_mut().zip(lengths) {
                assert!((MIN_FRAME..=MAX_LINEAR).contains(&(*len as usize)));
                let (source, target) = (next(*len), reset(frame, *len as usize).cast::<Line>());
                uxdp_maps::prefetch(source.as_ptr().wrapping_add(READ_AHEAD));
                // SAFETY: a frame starts on a line, and its room is a whole number of lines.
                unsafe {
                    target.write(source[0]);
                    if source.len() > 1 {
                        target.add(1).copy_from_nonoverlapping(source.as_ptr().add(1), source.len() - 1);
                    }
                }
            }
            self.len = lengths.len();
        }
        (lengths.len(), available - lines.len())
    }
}

/// Makes a frame as new, with `len` bytes, and returns where they go.
#[inline]
fn reset(frame: &mut Frame, len: usize) -> *mut u8 {
    let data = frame.floor.wrapping_add(HEADROOM);
    if frame.lowest != data {
        // SAFETY: `START` bytes before the frame are its own.
        unsafe {
            data.cast::<[u8; 32]>().sub(1).write([0; 32]);
            if frame.lowest < data.sub(32) {
                data.sub(START).write_bytes(0, START);
            }
        }
        frame.lowest = data;
    }
    (frame.data, frame.meta, frame.end) = (data, data, data.wrapping_add(len));
    data
}

crate::opaque_debug!(BurstBuffer);
