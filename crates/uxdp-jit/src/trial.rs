//! Runs two compiled forms of a program on the same generated frames, against scratch maps.
//!
//! Code from a faulty source may crash, so it runs in a forked child. Everything is set up before the
//! fork, so that the child needs no lock that another thread may have held.

use std::sync::Arc;

use fastrand::Rng;
use uxdp_core::{BURST, BurstBuffer, MapSpec, Relocated};
use uxdp_maps::{Map, Storage, flags};
use uxdp_vm::native::{self, RunBurst};
use uxdp_vm::{Code, Env, Services};

type Failure = Box<dyn std::error::Error>;

const BURSTS: usize = 64;
/// The minute in SYN cookies may change between the two runs.
const ATTEMPTS: usize = 2;
/// How many entries each map is given, for the second half of the frames.
const ENTRIES: u8 = 8;

/// An Ethernet frame with plausible headers. Its other bytes are few and small, so that it hits entries.
fn frame(rng: &mut Rng) -> Vec<u8> {
    let len = [rng.usize(14..128), 64, rng.usize(128..1515), 1514][rng.usize(..4)];
    let (common, noise) = (rng.u8(..ENTRIES), [0, 16, 255][rng.usize(..3)]);
    let mut bytes: Vec<_> =
        (0..len.max(64)).map(|_| if rng.u8(..) < noise { rng.u8(..) } else { common }).collect();
    let (protocol, [high, low]) = ([1, 4, 6, 6, 17, 17, 58][rng.usize(..7)], (len as u16 - 14).to_be_bytes());
    let header: &[u8] = match rng.u8(..8) {
        0..4 => &[0x08, 0x00, 0x45, 0, high, low, 0, 0, 0, 0, 64, protocol],
        4 | 5 => &[0x86, 0xdd, 0x60, 0, 0, 0, high, low.wrapping_sub(40), protocol, 64],
        6 => &[[0x08, 0x06, 0, 1, 0x08, 0x00], [0x81, 0x00, 0, 1, 0x08, 0x00]][rng.usize(..2)],
        _ => &[],
    };
    bytes[12..][..header.len()].copy_from_slice(header);
    bytes.truncate(len);
    bytes
}

/// Gives a map entries whose keys and values are one small byte, repeated.
fn fill(map: &Map) {
    map.inner_maps().iter().for_each(fill);
    let def = map.def();
    for byte in (0..ENTRIES).filter(|_| !def.kind.is_fd_map() && map.value_len() <= 1 << 16) {
        let mut key = vec![byte; def.key_size as usize];
        if matches!(def.kind.storage(), Storage::Array | Storage::Trie) {
            key[1..4].fill(0);
        }
        // Some kinds of map refuse such entries, on both sides alike.
        _ = map.update(&key, &vec![byte; map.value_len()], flags::ANY);
    }
}

/// One form, with maps of its own.
struct Side {
    run: RunBurst,
    _code: Arc<Code>,
    maps: Vec<Map>,
    env: Env,
    buffer: BurstBuffer,
}

impl Side {
    /// `models` are each map and its inner map, whose secrets both sides share.
    fn new(program: &Relocated, models: &[(Map, Option<Map>)], code: &[u8]) -> Result<Self, Failure> {
        let copy = |(spec, (model, inner)): (&MapSpec, &(Map, Option<Map>))| {
            let map = model.empty_copy()?;
            spec.initialise(&map)?;
            if let Some(inner) = inner {
                map.set_inner(&vec![0; spec.def().key_size as usize], &inner.empty_copy()?, flags::ANY)?;
            }
            map.count_consumer(true);
            Ok(map)
        };
        let (maps, services) = (
            program.maps.iter().zip(models).map(copy).collect::<Result<Vec<_>, Failure>>()?,
            Arc::<Services>::default(),
        );
        services.admit(maps.iter().cloned());
        let mut env = Env::new(0, services)?;
        env.make_repeatable();
        let code = native::link(code.into(), &maps, None)?;
        // SAFETY: the code is the compiler's, and is stored beside the address.
        let (run, _) = unsafe { native::passes(&code) }?;
        Ok(Self { run, _code: code, maps, env, buffer: BurstBuffer::new() })
    }

    fn run(&mut self, frames: &[Vec<u8>]) -> Result<Vec<(u32, Vec<u8>)>, Failure> {
        self.buffer.clear();
        frames.iter().try_for_each(|frame| self.buffer.push(frame))?;
        // SAFETY: the frames are the buffer's and the maps the code's own. Should the code be
        // unsound after all, it is in a process of its own.
        unsafe {
            let frames = self.buffer.burst().frames_mut();
            (self.run)(frames.as_mut_ptr(), frames.len(), &mut self.env);
        }
        Ok(self
            .buffer
            .burst()
            .packets()
            .map(|packet| (packet.code(), [packet.metadata(), packet.data()].concat()))
            .collect())
    }
}

fn contents(map: &Map) -> Vec<Vec<u8>> {
    let mut all: Vec<_> = std::iter::from_fn(|| map.next_record()).map(|record| record.data).collect();
    if !map.def().kind.is_fd_map() {
        map.for_each(|key, value| all.push([key, value].concat()));
    }
    all.into_iter().chain(map.inner_maps().iter().flat_map(contents)).collect()
}

fn attempt(program: &Relocated, codes: [&[u8]; 2]) -> Result<(), Failure> {
    let model = |spec: &MapSpec| {
        let inner = spec.inner.map(|inner| inner.def);
        Ok((Map::create(*spec.def(), inner)?, inner.map(|def| Map::create(def, None)).transpose()?))
    };
    let models = program.maps.iter().map(model).collect::<Result<Vec<_>, Failure>>()?;
    let mut sides = [Side::new(program, &models, codes[0])?, Side::new(program, &models, codes[1])?];
    let run = || {
        log::set_max_level(log::LevelFilter::Off);
        run_both(program, &mut sides).map(|()| Vec::new()).map_err(|why| why.to_string())
    };
    Ok(crate::isolation::isolated(run).map(drop)?)
}

fn run_both(program: &Relocated, [one, other]: &mut [Side; 2]) -> Result<(), Failure> {
    let mut rng = Rng::with_seed(1);
    for burst in 0..BURSTS {
        if burst == BURSTS / 2 {
            one.maps.iter().chain(&other.maps).for_each(fill);
        }
        let frames: Vec<_> = (0..BURST).map(|_| frame(&mut rng)).collect();
        if one.run(&frames)? != other.run(&frames)? {
            return Err("a verdict or a frame differs".into());
        }
    }
    let mut pairs = program.maps.iter().zip(one.maps.iter().zip(&other.maps));
    let differing = pairs.find(|(_, (one, other))| contents(one) != contents(other));
    differing.map_or(Ok(()), |(spec, _)| Err(format!("map `{}` differs", spec.name).into()))
}

/// An error unless both forms give the same results.
pub fn compare(program: &Relocated, codes: [&[u8]; 2]) -> Result<(), String> {
    let outcome =
        (1..ATTEMPTS).fold(attempt(program, codes), |last, _| last.or_else(|_| attempt(program, codes)));
    outcome.map_err(|why| why.to_string())
}
