//! The samples, added up by part and by line. Times are in nanoseconds, over all packets.

use std::collections::{BTreeMap, HashMap};

use uxdp_dataplane::Phase;
use uxdp_io::Activity;

use crate::compiled::{Compiled, Native};
use crate::unwind::{Location, Space, Stack};
use uxdp_control::Change;

use crate::{Line, Source};

/// The share by which the two clocks may differ for no reason.
const NEGLIGIBLE: f64 = 0.01;

/// Where workers were, and for how long.
pub struct Profile {
    /// What set off the samples: `cycles` or `cpu-clock`.
    pub event: &'static str,
    /// Whether there are samples in the kernel too.
    pub sees_kernel: bool,
    /// Their number.
    pub samples: u64,
    /// Those that found their buffer full.
    pub lost: u64,
    /// What the workers counted meanwhile.
    pub change: Change,
    /// The name of the program that they ran.
    pub program: String,
    pub(crate) stacks: Vec<(Stack, f64)>,
    /// The time in a kernel that may not be sampled.
    pub(crate) unsampled: f64,
    /// The threads' time on a CPU.
    pub(crate) running: f64,
    pub(crate) space: Space,
}

/// A part of the budget, in a packet's order.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[allow(missing_docs)]
pub enum Part {
    /// The poll that ends an idle spell, whose samples cannot know that yet.
    WakeUp,
    Receive,
    LookAhead,
    Program,
    /// With its map, such as `bpf_map_lookup_elem(flows)`.
    Helper(String),
    Redirect,
    Application,
    Send,
    Dump,
    Loop,
    /// All the time in a kernel that may not be sampled.
    Kernel,
    /// The worker had frames, and another task had its CPU.
    Preempted,
    Idle,
}

impl Part {
    /// The name in reports.
    pub fn name(&self) -> &str {
        match self {
            Self::WakeUp => "wake-up",
            Self::Receive => "receive",
            Self::LookAhead => "look-ahead",
            Self::Program => "program",
            Self::Helper(name) => name,
            Self::Redirect => "redirect",
            Self::Application => "application",
            Self::Send => "send",
            Self::Dump => "dump",
            Self::Loop => "worker loop",
            Self::Kernel => "kernel",
            Self::Preempted => "preempted",
            Self::Idle => "idle",
        }
    }
}

/// A BPF instruction with its native ones, or those of a line that are of none in particular.
pub struct Listed {
    /// Its number.
    pub pc: Option<usize>,
    /// The time of all its native instructions.
    pub time: f64,
    /// In the code's order.
    pub natives: Vec<NativeLine>,
}

/// A native instruction.
#[allow(missing_docs)]
pub struct NativeLine {
    pub offset: u64,
    pub text: String,
    pub time: f64,
    pub is_look_ahead: bool,
}

/// A line that has samples, in itself, in its helpers, or in the prefetching for it.
pub struct HotLine<'a> {
    /// Its program.
    pub source: &'a Source,
    /// The line.
    pub line: &'a Line,
    /// Its time.
    pub time: f64,
    /// Its place in the source of each image that has it, and the times of that image's instructions.
    copies: Vec<(&'a Compiled, usize, HashMap<usize, f64>)>,
}

impl HotLine<'_> {
    /// Its instructions. Of the prefetching's, only those with samples.
    pub fn listing(&self) -> Vec<Listed> {
        let mut listed: BTreeMap<_, Vec<_>> =
            self.line.instructions.iter().map(|pc| (Some(*pc), Vec::new())).collect();
        for (image, line, times) in &self.copies {
            for (index, native) in image.natives.iter().enumerate() {
                let time = times.get(&index).copied().unwrap_or(0.0);
                if let Some((_, pc)) =
                    native.place().filter(|(own, _)| own == line && (time > 0.0 || !native.is_look_ahead))
                {
                    let (offset, text, is_look_ahead) =
                        (native.instruction.ip(), native.text(), native.is_look_ahead);
                    listed.entry(pc).or_default().push(NativeLine { offset, text, time, is_look_ahead });
                }
            }
        }
        let sum = |natives: &[NativeLine]| natives.iter().fold(0.0, |sum, native| sum + native.time);
        listed.into_iter().map(|(pc, natives)| Listed { pc, time: sum(&natives), natives }).collect()
    }
}

impl Profile {
    /// The instruction of a program that a stack was at or had called out from, and its image.
    fn innermost(stack: &Stack) -> Option<(usize, usize)> {
        stack.locations.iter().rev().find_map(|location| {
            if let Location::Compiled { image, native } = location { Some((*image, *native)) } else { None }
        })
    }

    pub(crate) fn native(&self, (image, native): (usize, usize)) -> &Native {
        &self.space.images[image].natives[native]
    }

    pub(crate) fn part(&self, stack: &Stack) -> Part {
        match (Self::innermost(stack).map(|location| self.native(location)), stack.phase) {
            (Some(native), _) if native.is_look_ahead => Part::LookAhead,
            (Some(native), _) => native.helper().map_or(Part::Program, |name| Part::Helper(name.into())),
            (None, Phase::Receive) => Part::Receive,
            (None, Phase::Program) => Part::Program,
            (None, Phase::Redirect) => Part::Redirect,
            (None, Phase::Application) => Part::Application,
            (None, Phase::Send) => Part::Send,
            (None, Phase::Dump) => Part::Dump,
            (None, Phase::Loop) => Part::Loop,
            (None, Phase::Idle) => Part::Idle,
        }
    }

    /// Adds what the workers' own clocks count as busy, and no sample can show.
    fn add_unseen(&self, parts: &mut BTreeMap<Part, f64>) {
        let [busy, polling] =
            [Activity::Busy, Activity::Polling].map(|activity| 1e9 * self.change.counts.time(activity));
        let mut rest = busy - parts.values().sum::<f64>();
        // After any wait for its CPU a worker is likely to find frames, so it books that wait as busy.
        let preempted = rest.min(busy + polling - self.running);
        if preempted > NEGLIGIBLE * busy {
            parts.insert(Part::Preempted, preempted);
            rest -= preempted;
        }
        parts.extend((self.change.idle() > 0.0 && rest > NEGLIGIBLE * busy).then_some((Part::WakeUp, rest)));
    }

    /// The parts of the time that went to frames, with the dearest helpers first.
    pub fn budget(&self) -> Vec<(Part, f64)> {
        let mut parts = BTreeMap::from(
            [Part::Receive, Part::LookAhead, Part::Program, Part::Send].map(|part| (part, 0.0)),
        );
        parts.extend((!self.sees_kernel).then_some((Part::Kernel, self.unsampled)));
        self.stacks.iter().for_each(|(stack, time)| *parts.entry(self.part(stack)).or_default() += time);
        parts.remove(&Part::Idle);
        self.add_unseen(&mut parts);
        let mut parts: Vec<_> = parts.into_iter().collect();
        for helpers in
            parts.chunk_by_mut(|one, next| matches!((&one.0, &next.0), (Part::Helper(_), Part::Helper(_))))
        {
            helpers.sort_by(|one, other| other.1.total_cmp(&one.1));
        }
        parts
    }

    /// About how many samples are in the budget.
    pub fn busy_samples(&self) -> u64 {
        let time = |is_idle| {
            self.stacks
                .iter()
                .filter(|(stack, _)| (stack.phase == Phase::Idle) == is_idle)
                .map(|(_, time)| time)
                .sum::<f64>()
        };
        (self.samples as f64 * time(false) / (time(false) + time(true))) as u64
    }

    /// The hottest first.
    pub fn lines(&self) -> Vec<HotLine<'_>> {
        let mut times = BTreeMap::<_, HashMap<usize, f64>>::new();
        for (location, time) in
            self.stacks.iter().filter_map(|(stack, time)| Some((Self::innermost(stack)?, time)))
        {
            if let Some((line, _)) = self.native(location).place() {
                *times.entry((location.0, line)).or_default().entry(location.1).or_default() += time;
            }
        }
        // A target of tail calls may also run by itself, and a replacement is often the same program.
        let mut lines = BTreeMap::new();
        for ((image, place), times) in times {
            let image = &self.space.images[image];
            let (source, line) = (&image.source, &image.source.lines[place]);
            let key = (&source.name, &source.listing.insns, &line.file, line.number);
            let hot = lines.entry(key).or_insert(HotLine { source, line, time: 0.0, copies: Vec::new() });
            hot.time += times.values().sum::<f64>();
            hot.copies.push((image, place, times));
        }
        let mut lines: Vec<_> = lines.into_values().collect();
        lines.sort_by(|one, other| other.time.total_cmp(&one.time));
        lines
    }
}
