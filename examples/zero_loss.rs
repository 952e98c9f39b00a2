//! A traffic generator on a raw socket. It finds the highest rate at which another machine sends every frame
//! back, as in RFC 2544, and the round trip at half of that rate. `scripts/two-machines` drives it.
//!
//! `make examples && sudo target/release/examples/zero_loss --iface eth1 --pcap in.pcap --to 02:00:00:00:00:01`

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use uxdp::{AfXdp, Burst, BurstBuffer, Capture, Frames, Object, Socket};

/// How long the last frames of a trial may take to come back.
const LAST_FRAMES: Duration = Duration::from_millis(200);
/// How long a link may take to come up again after its program has changed.
const LINK_TIMEOUT: Duration = Duration::from_secs(15);

#[derive(Parser)]
struct Options {
    /// The interface that leads to the other machine
    #[arg(long)]
    iface: String,
    /// The frames to send. Their last eight bytes are overwritten, and must come back as they are
    #[arg(long)]
    pcap: PathBuf,
    /// The other machine's MAC address
    #[arg(long)]
    to: String,
    /// The length of each trial
    #[arg(long, default_value_t = 10.0)]
    seconds: f64,
    /// How often to halve the range of rates
    #[arg(long, default_value_t = 8)]
    steps: u32,
    /// The CPU to run on
    #[arg(long, default_value_t = 0)]
    cpu: u32,
    /// The object of examples/xdp/sink.c
    #[arg(long, default_value = "target/xdp/sink.o")]
    object: PathBuf,
}

#[derive(Default)]
struct Trial {
    sent: u64,
    returned: u64,
    /// In nanoseconds, for one frame of each burst that came back.
    round_trips: Vec<u64>,
}

struct Generator {
    socket: Socket,
    interface: u32,
    frames: Vec<Vec<u8>>,
    /// Each frame ends with the nanoseconds since this.
    epoch: Instant,
}

impl Generator {
    fn now(&self) -> u64 {
        self.epoch.elapsed().as_nanos() as u64
    }

    /// Sends `rate` frames a second, or as many as it can, for `length`.
    fn trial(&mut self, rate: f64, length: Duration) -> Result<Trial> {
        let (mut trial, mut buffer, began) = (Trial::default(), BurstBuffer::new(), self.now());
        loop {
            let now = self.now();
            let elapsed = Duration::from_nanos(now - began);
            if elapsed < length {
                let due = ((rate * elapsed.as_secs_f64()) as u64).saturating_sub(trial.sent);
                buffer.clear();
                for number in (trial.sent..).take(due.min(Burst::CAPACITY as u64) as usize) {
                    let frame = &self.frames[number as usize % self.frames.len()];
                    buffer.push_parts(&[&frame[..frame.len() - 8], &now.to_ne_bytes()])?;
                }
                trial.sent += self.socket.send(self.interface, buffer.burst())? as u64;
            } else if trial.returned >= trial.sent || elapsed > length + LAST_FRAMES {
                return Ok(trial);
            }
            let epoch = self.epoch;
            self.socket.receive(|burst| {
                let stamps = burst.packets().filter_map(|packet| packet.data().last_chunk().copied());
                let mut own =
                    stamps.map(u64::from_ne_bytes).filter(|stamp| (began..=now).contains(stamp)).peekable();
                trial.round_trips.extend(own.peek().map(|stamp| epoch.elapsed().as_nanos() as u64 - stamp));
                trial.returned += own.count() as u64;
            })?;
        }
    }
}

fn main() -> Result<()> {
    let options = Options::parse();
    let (mut frames, length) = (Frames::new(), Duration::try_from_secs_f64(options.seconds)?);
    Capture::open(&options.pcap)?.read_into(&mut frames, false)?;
    let to = hex_simd::decode_to_vec(options.to.replace(':', "")).ok().filter(|mac| mac.len() == 6);
    let to = to.context("--to must be a MAC address, such as 02:00:00:00:00:01")?;
    let frames: Vec<_> = frames.iter().map(|frame| [&to, &frame[6..]].concat()).collect();
    ensure!(!frames.is_empty(), "the capture has no frame");

    let program = Object::open(&options.object)?.load()?.program("sink")?;
    let (_workers, mut sockets) =
        program.attach(AfXdp::new(&options.iface)).cpus([options.cpu]).start_sockets("xsks")?;
    let socket = sockets.remove(0);
    socket.pin_thread()?;
    let mut generator =
        Generator { interface: socket.worker().interfaces()[0], socket, frames, epoch: Instant::now() };
    while generator.trial(1000.0, Duration::from_millis(20))?.returned == 0 {
        ensure!(
            generator.epoch.elapsed() < LINK_TIMEOUT,
            "no frame comes back; check the cable, --to, and promiscuous mode"
        );
    }

    let flood = generator.trial(f64::MAX, length)?;
    let (most, is_generator_bound) = (flood.sent as f64 / options.seconds, flood.returned >= flood.sent);
    let (mut good, mut bad) = (if is_generator_bound { most } else { 0.0 }, most);
    for _ in (0..options.steps).filter(|_| !is_generator_bound) {
        let rate = (good + bad) / 2.0;
        let trial = generator.trial(rate, length)?;
        if trial.returned >= trial.sent { good = trial.sent as f64 / options.seconds } else { bad = rate }
    }
    let mut times = generator.trial((good / 2.0).max(1000.0), length)?.round_trips;
    times.sort_unstable();
    let [median, tail] = [50, 99]
        .map(|percent| times.get(times.len() * percent / 100).map_or(f64::NAN, |ns| *ns as f64 / 1e3));
    let note = if is_generator_bound { " or more" } else { "" };
    println!("{:.3}{note} | {median:.0} | {tail:.0}", good / 1e6);
    Ok(())
}
