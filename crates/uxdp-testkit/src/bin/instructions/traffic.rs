//! The traffic that the host sends to the guest.

use std::time::{Duration, Instant};

use uxdp_core::{BURST, checksum};
use uxdp_testkit::guest::{FAR_MACS, NEAR_MACS, mac_text};
use uxdp_testkit::packets;
use uxdp_testkit::sniffer::Sniffer;
use uxdp_testkit::workloads::{self, Workload};

use crate::Outcome;
use crate::meter::Meter;

const FLOWS: usize = 1000;
/// How many bursts warm up, and how many count.
const BURSTS: [usize; 2] = [32, 200];
/// The size of the file that the guest serves. Each 1,200 bytes of it count as a packet.
const DOWNLOAD: usize = 8 << 20;
const TIMEOUT: Duration = Duration::from_secs(5);

/// A 64-byte datagram for the echo server.
fn datagram(client: usize) -> Vec<u8> {
    let (source, destination) = ([192, 0, 2, 2], [192, 0, 2, 1]);
    let pseudo_header = checksum::pseudo_header([source, destination].as_flattened(), packets::UDP, 30);
    let header = [10_000 + client as u16, 4433, 30, pseudo_header].map(u16::to_be_bytes);
    let mut frame =
        packets::ipv4(source, destination, packets::UDP, &[header.as_flattened(), &[7; 22]].concat());
    checksum::finish_udp(&mut frame);
    frame
}

pub fn workload(name: &str) -> Workload {
    let kind = if name == "balancer" { name } else { "macswap" };
    let mut workload = workloads::generate(kind, FLOWS, 64).expect("a known workload");
    for (index, frame) in workload.frames.iter_mut().enumerate() {
        if name == "echo" {
            *frame = datagram(index);
        }
        frame[..12].copy_from_slice([NEAR_MACS[0], FAR_MACS[0]].as_flattened());
    }
    workload
}

/// How many frames QEMU has read from the first TAP device.
fn delivered() -> usize {
    let table = std::fs::read_to_string("/proc/thread-self/net/dev").expect("the devices' counts");
    let counts = table.lines().find_map(|line| line.trim().strip_prefix("near0:"));
    counts.and_then(|counts| counts.split_whitespace().nth(9)?.parse().ok()).expect("the TAP device")
}

fn wait_until(timeout: Duration, mut holds: impl FnMut() -> bool) -> bool {
    let deadline = Instant::now() + timeout;
    while !holds() {
        if Instant::now() > deadline {
            return false;
        }
        std::thread::sleep(Duration::from_micros(50));
    }
    true
}

/// Puts a whole burst into the NIC while the guest's CPU stands still, and lets that run until it is idle and has sent `replies`.
fn step(
    meter: &Meter,
    [wire, exit]: &[Sniffer; 2],
    burst: &[&Vec<u8>],
    mut replies: usize,
) -> Result<(), String> {
    let (began, due) = (Instant::now(), delivered() + burst.len());
    let is_delivered =
        burst.iter().all(|frame| wire.send(frame, TIMEOUT)) && wait_until(TIMEOUT, || delivered() >= due);
    while is_delivered && began.elapsed() < TIMEOUT {
        meter.release();
        let has_replied = || {
            let is_reply = |frame: &[u8]| frame[12..14] == [8, 0];
            replies = replies.saturating_sub(
                std::iter::from_fn(|| exit.next()).filter(|frame| is_reply(&frame.bytes)).count(),
            );
            replies == 0
        };
        if wait_until(TIMEOUT, || meter.is_held()) && wait_until(Duration::from_millis(5), has_replied) {
            return Ok(());
        }
    }
    Err(format!("the guest took no burst, or {replies} replies did not come"))
}

fn download(meter: &Meter) -> Result<Outcome, String> {
    uxdp_testkit::shell(&format!(
        "ip link set dev wire0 address {}; ip address replace 192.0.2.2/24 dev wire0
        ip neighbour replace 192.0.2.1 lladdr {} dev wire0",
        mac_text(FAR_MACS[0]),
        mac_text(NEAR_MACS[0])
    ));
    let (folder, mut size) = (tempfile::tempdir().map_err(|error| error.to_string())?, String::new());
    let blocks = meter.count(|| {
        size = uxdp_testkit::shell(&format!(
            "cd '{}'; timeout 120 gtlsclient -q --exit-on-all-streams-close --max-data=64M --max-stream-data-bidi-local=64M \
                --download . 192.0.2.1 4433 https://localhost/file || true
            ip address flush dev wire0; cat file | wc -c",
            folder.path().display()
        ));
    });
    (size.trim().parse() == Ok(DOWNLOAD))
        .then_some(Outcome { blocks, packets: DOWNLOAD / 1200 })
        .ok_or("the download failed".into())
}

pub fn measure(meter: &Meter, name: &str) -> Result<Outcome, String> {
    if name == "quic" {
        return download(meter);
    }
    let sniffers = ["near0", if name == "redirect" { "near1" } else { "near0" }].map(Sniffer::on);
    let (frames, replies) = (workload(name).frames, if name == "drop" { 0 } else { BURST });
    let mut frames = frames.iter().cycle();
    let mut run = |bursts| {
        (0..bursts)
            .try_for_each(|_| step(meter, &sniffers, &Vec::from_iter(frames.by_ref().take(BURST)), replies))
    };
    meter.set_stepped(true);
    let mut outcome = run(BURSTS[0]);
    let blocks = meter.count(|| outcome = outcome.clone().and_then(|()| run(BURSTS[1])));
    meter.set_stepped(false);
    outcome.map(|()| Outcome { blocks, packets: BURSTS[1] * BURST })
}
