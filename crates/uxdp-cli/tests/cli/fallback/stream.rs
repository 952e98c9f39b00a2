//! Numbered frames to an allowed and a blocked port, and what of them reaches the host.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use uxdp_testkit::packets;
use uxdp_testkit::sniffer::Sniffer;
use uxdp_testkit::wire::Namespace;

pub const ALLOWED: u16 = 80;
pub const BLOCKED: u16 = 23;
pub const FLOWS: u32 = 100_000;

/// A `struct probe` of `guard.c`.
pub fn probe(port: u16, serial: u32) -> Vec<u8> {
    let fields = [&port.to_ne_bytes()[..], &(serial % FLOWS).to_ne_bytes(), &serial.to_ne_bytes(), &[0; 40]];
    let mut frame = packets::ethernet(0x88b5, &fields.concat());
    frame[..6].fill(0xff);
    frame
}

pub struct Stream {
    sender: Sniffer,
    host: Sniffer,
    /// Frames a second, half of them to each port.
    rate: u32,
    /// How many have been sent to each port.
    pub sent: u32,
}

impl Stream {
    pub fn new(near: &str, far: &str, behind: &Namespace, rate: u32) -> Self {
        Self { sender: behind.run(|| Sniffer::on(far)), host: Sniffer::on(near), rate, sent: 0 }
    }

    /// The ports and numbers of the probes that have come to the host.
    fn arrivals(&self) -> impl Iterator<Item = (u16, u32)> {
        let probes = std::iter::from_fn(|| self.host.next())
            .map(|arrival| arrival.bytes)
            .filter(|frame| frame[12..14] == [0x88, 0xb5]);
        probes.map(|frame| {
            (
                u16::from_ne_bytes([frame[14], frame[15]]),
                u32::from_ne_bytes(*frame[20..].first_chunk().unwrap()),
            )
        })
    }

    /// Whether a frame to this port gets through. One to the allowed port follows it, and must.
    pub fn passes(&mut self, port: u16) -> bool {
        [port, ALLOWED].into_iter().zip(0..).for_each(|(port, serial)| {
            assert!(self.sender.send(&probe(port, serial), Duration::from_secs(1)))
        });
        let mut seen = Vec::new();
        uxdp_testkit::eventually(|| {
            seen.extend(self.arrivals());
            seen.contains(&(ALLOWED, 1))
        });
        seen.contains(&(port, 0))
    }

    /// Sends while `task` runs, and returns how many allowed frames were lost. No blocked one may arrive, and none twice.
    #[track_caller]
    pub fn during(&mut self, task: impl FnOnce()) -> u32 {
        let (is_over, first, mut arrived) = (AtomicBool::new(false), self.sent, Vec::new());
        let send = || {
            let (began, mut serial) = (Instant::now(), first);
            while !is_over.load(SeqCst) && began.elapsed() < Duration::from_secs(300) {
                // After a delay of its own it sends no more at once than a veth's ring holds.
                let due = first + (began.elapsed().as_secs_f64() * f64::from(self.rate / 2)) as u32;
                let end = due.min(serial + 64);
                while serial < end {
                    [BLOCKED, ALLOWED]
                        .into_iter()
                        .for_each(|port| _ = self.sender.send(&probe(port, serial), Duration::from_secs(1)));
                    serial += 1;
                }
                arrived.extend(self.arrivals());
                std::thread::sleep(Duration::from_micros(500));
            }
            serial
        };
        self.sent = std::thread::scope(|scope| {
            let sender = scope.spawn(send);
            let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(task));
            is_over.store(true, SeqCst);
            outcome.map_or_else(|panic| std::panic::resume_unwind(panic), |()| sender.join().unwrap())
        });
        let (expected, mut last) = ((self.sent - first) as usize, Instant::now());
        while arrived.len() < expected && last.elapsed() < Duration::from_millis(500) {
            let before = arrived.len();
            arrived.extend(self.arrivals());
            last = if arrived.len() > before { Instant::now() } else { last };
        }
        assert_eq!(
            arrived.iter().filter(|(port, _)| *port == BLOCKED).count(),
            0,
            "blocked frames have reached the host"
        );
        arrived.retain(|(_, serial)| *serial >= first);
        arrived.sort_unstable();
        assert!(arrived.is_sorted_by(|one, next| one < next), "a frame has arrived twice");
        (expected - arrived.len()) as u32
    }
}
