//! Compares results: each packet's verdict and bytes, the events, and the maps at the end.

use std::collections::BTreeMap;
use std::fmt;

use uxdp_core::kernel::KernelEvents;
use uxdp_core::{BURST, Plain};
use uxdp_maps::{MapKind, Storage};

use super::reference::{Entries, KernelReference, Pair};
use super::{Comparison, Controls, Variation};
use crate::maps::Events;
use crate::{Action, BurstBuffer, Error, Program, Result};
use uxdp_control::state::hex;

/// How many bytes of a value a difference shows.
const SHOWN: usize = 64;

/// The outcome of [`Comparison::diff`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Verdict {
    /// Both sides gave the same results.
    Same,
    /// They differ, but two runs in the kernel could too: with these variations taken away from
    /// both sides, they agree. Hash order cannot be taken away, so there a second kernel run decides.
    Explained(Difference, Vec<Variation>),
    /// They differ, and nothing explains it.
    Different(Difference),
}

/// The first thing in which the two sides differ.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Difference {
    /// The packet, counted from 1, if the difference is in a verdict or a frame.
    pub packet: Option<u64>,
    /// The map, if the difference is in an entry or an event.
    pub map: Option<String>,
    /// What differs, such as "the verdict of packet 7".
    pub what: String,
    /// The kernel's result, as text or hex.
    pub kernel: String,
    /// uxdp's result.
    pub uxdp: String,
}

impl fmt::Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}\n  kernel: {}\n  uxdp:   {}", Plain(&self.what), self.kernel, self.uxdp)
    }
}

impl Comparison<'_> {
    /// Runs every frame once on both sides.
    ///
    /// # Errors
    /// If the object does not load on either side, or the set-up fails. The kernel's side needs privileges. A
    /// difference is no error.
    pub fn diff(&self) -> Result<Verdict> {
        uxdp_dataplane::cpus::on_cpu(self.cpu, || {
            let attempt = |removed: &[Variation]| {
                let program = self.instantiate_trained(
                    &self.object,
                    Controls::without(removed, self.frames.len()),
                    false,
                )?;
                if removed.is_empty() {
                    self.warn_of_unused_training(&program);
                }
                Ok::<_, Error>((
                    self.first_difference(&program)?,
                    Variation::possible(&program.loaded.executables()),
                ))
            };
            let (Some(first), mut possible) = attempt(&[])? else { return Ok(Verdict::Same) };
            let walks_hash = possible.pop_if(|last| *last == Variation::HashOrder).is_some();
            let remaining = if possible.is_empty() { Some(first.clone()) } else { attempt(&possible)?.0 };
            match remaining {
                Some(_) if walks_hash && self.kernel_varies(&possible)? => {
                    Ok(Verdict::Explained(first, vec![Variation::HashOrder]))
                }
                Some(difference) => Ok(Verdict::Different(difference)),
                None => {
                    // Names only the variations without which the difference comes back.
                    for variation in possible.clone() {
                        let others: Vec<_> =
                            possible.iter().copied().filter(|other| *other != variation).collect();
                        if !others.is_empty() && attempt(&others)?.0.is_none() {
                            possible = others;
                        }
                    }
                    Ok(Verdict::Explained(first, possible))
                }
            }
        })
    }

    /// Whether the kernel's own results change from one run to another.
    fn kernel_varies(&self, removed: &[Variation]) -> Result<bool> {
        let program = self.instantiate(&self.object, Controls::without(removed, self.frames.len()))?;
        let results = || {
            let reference = KernelReference::of(&program)?;
            let packets = self.frames.iter().map(|frame| reference.run(frame)).collect::<Result<Vec<_>>>()?;
            let maps = reference
                .maps
                .iter()
                .filter(|pair| pair.is_comparable())
                .map(|pair| Ok((pair.label.clone(), pair.entries()?)));
            Ok::<_, Error>((packets, maps.collect::<Result<BTreeMap<_, _>>>()?))
        };
        let first = results()?;
        (0..8)
            .map(|_| Ok(results()? != first))
            .find(|varies| !matches!(varies, Ok(false)))
            .unwrap_or(Ok(false))
    }

    fn first_difference(&self, program: &Program) -> Result<Option<Difference>> {
        let (reference, mut runner) = (KernelReference::of(program)?, program.runner_on(self.cpu)?);
        let rings = reference.maps.iter().filter(|pair| pair.own.kind().storage() == Storage::Ring);
        let open = |pair| Ring::open(pair, self.cpu);
        let mut rings = rings.map(open).collect::<Result<Vec<_>>>()?;
        let mut buffer =
            if program.takes_fragments() { BurstBuffer::with_fragments() } else { BurstBuffer::new() };
        let frames: Vec<&[u8]> = self.frames.iter().collect();
        let mut hot = 0;
        for (start, burst) in (1..).step_by(BURST).zip(frames.chunks(BURST)) {
            buffer.clear();
            burst.iter().try_for_each(|frame| buffer.push(frame)).map_err(Error::invalid)?;
            runner.run_burst(buffer.burst());
            hot += runner.hot_packets();
            for ((number, frame), packet) in (start..).zip(burst).zip(buffer.burst().packets()) {
                let own = (packet.code(), [packet.metadata(), &packet.to_vec()].concat());
                if let Some(mut difference) = compare_packets(number, reference.run(frame)?, own) {
                    runner
                        .take_fault()
                        .inspect(|fault| difference.uxdp += &format!(", after a fault in {fault}"));
                    return Ok(Some(difference));
                }
            }
            if let Some(difference) = rings.iter_mut().find_map(Ring::compare) {
                return Ok(Some(difference));
            }
        }
        if hot > 0 || self.object.hot_path == crate::HotPath::On {
            log::info!("{hot} of {} packets finished on the hot path", frames.len());
        }
        reference.compare_maps()
    }
}

impl KernelReference {
    fn run(&self, frame: &[u8]) -> Result<(u32, Vec<u8>)> {
        let mut after = Vec::new();
        let code =
            self.program.run(frame, &mut after).map_err(Error::system("run the program in the kernel"))?;
        after.shrink_to_fit();
        Ok((code, after))
    }

    pub(super) fn compare_maps(&self) -> Result<Option<Difference>> {
        let comparable = self.maps.iter().filter(|pair| pair.is_comparable());
        comparable
            .filter_map(|pair| pair.entries().map(|both| compare_entries(pair, both)).transpose())
            .next()
            .transpose()
    }
}

fn compare_packets(number: u64, kernel: (u32, Vec<u8>), own: (u32, Vec<u8>)) -> Option<Difference> {
    let verdict = |code| format!("{} ({code})", Action::from_code(code));
    let (what, kernel, uxdp) = if kernel.0 != own.0 {
        (format!("the verdict of packet {number}"), verdict(kernel.0), verdict(own.0))
    } else if kernel.1 != own.1 {
        let same = kernel.1.iter().zip(&own.1).take_while(|(kernel, own)| kernel == own).count();
        (format!("the frame of packet {number}, from byte {same}"), hex(&kernel.1), hex(&own.1))
    } else {
        return None;
    };
    Some(Difference { packet: Some(number), map: None, what, kernel, uxdp })
}

fn in_map(pair: &Pair, what: String, kernel: Option<&Vec<u8>>, own: Option<&Vec<u8>>) -> Difference {
    let zeros = (pair.own.kind().storage() == Storage::Array).then(|| vec![0; pair.own.raw.value_len()]);
    let [kernel, own] = [kernel, own].map(|bytes| bytes.or(zeros.as_ref()));
    let same = kernel
        .zip(own)
        .map_or(0, |(kernel, own)| kernel.iter().zip(own).take_while(|(kernel, own)| kernel == own).count());
    // Global data can run to megabytes.
    let (start, from) = if same < SHOWN {
        (0, String::new())
    } else {
        (same / 8 * 8, format!(", from byte {}", same / 8 * 8))
    };
    let show = |bytes: &Vec<u8>| {
        hex(&bytes[start..bytes.len().min(start + SHOWN)])
            + if bytes.len() > start + SHOWN { "..." } else { "" }
    };
    let [kernel, uxdp] = [kernel, own].map(|bytes| bytes.map_or("nothing".into(), show));
    Difference {
        packet: None,
        map: Some(pair.label.clone()),
        what: format!("{what} of map `{}`{from}", pair.label),
        kernel,
        uxdp,
    }
}

fn compare_entries(pair: &Pair, [kernel, own]: [Entries; 2]) -> Option<Difference> {
    let at = (0..own.len().max(kernel.len())).find(|at| own.get(*at) != kernel.get(*at))?;
    if pair.own.key_size() == 0 {
        return Some(in_map(
            pair,
            format!("element {at}"),
            kernel.get(at).map(|entry| &entry.1),
            own.get(at).map(|entry| &entry.1),
        ));
    }
    let [kernel_map, own_map] = [&kernel, &own]
        .map(|entries| entries.iter().map(|(key, value)| (key, value)).collect::<BTreeMap<_, _>>());
    let (key, _) = kernel
        .get(at)
        .into_iter()
        .chain(own.get(at))
        .find(|(key, _)| kernel_map.get(key) != own_map.get(key))?;
    Some(in_map(pair, format!("key {}", hex(key)), kernel_map.get(key).copied(), own_map.get(key).copied()))
}

/// Both sides' readers of one map's events.
struct Ring<'a> {
    pair: &'a Pair,
    kernel: KernelEvents,
    own: Events,
    seen: usize,
}

impl<'a> Ring<'a> {
    fn open(pair: &'a Pair, cpu: u32) -> Result<Self> {
        let kernel =
            KernelEvents::open(&pair.kernel, cpu).map_err(Error::system("read the kernel's events"))?;
        Ok(Self { pair, kernel, own: pair.own.events()?, seen: 0 })
    }

    fn compare(&mut self) -> Option<Difference> {
        let (kernel, own): (_, Vec<_>) =
            (self.kernel.drain(), self.own.by_ref().map(|event| event.data).collect());
        let is_padded = self.pair.own.kind() == MapKind::PerfEventArray;
        let same = |(kernel, own): (&Vec<u8>, &Vec<u8>)| {
            kernel.starts_with(own)
                && kernel.len() == if is_padded { (own.len() + 4).next_multiple_of(8) - 4 } else { own.len() }
        };
        let at =
            (0..own.len().max(kernel.len())).find(|at| !kernel.get(*at).zip(own.get(*at)).is_some_and(same));
        let difference = at.map(|at| {
            in_map(self.pair, format!("event {}", self.seen + at + 1), kernel.get(at), own.get(at))
        });
        self.seen += own.len();
        difference
    }
}
