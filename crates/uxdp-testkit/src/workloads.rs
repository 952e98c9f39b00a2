//! Seeded map states and traffic for the examples and for Debian's `xdp-filter`.

use std::collections::BTreeSet;

use fastrand::Rng;

use crate::hex;
use crate::packets::Flow;

/// Every workload's name. All but `churn` (for `nat`) and `xdpfilt` are also their example's.
pub const NAMES: [&str; 10] =
    ["macswap", "counter", "ping", "firewall", "conntrack", "balancer", "nat", "churn", "router", "xdpfilt"];
const RING_SIZE: usize = 4099;

/// A state, and frames for it.
#[allow(missing_docs)]
pub struct Workload {
    pub state: String,
    pub frames: Vec<Vec<u8>>,
}

fn entries<K: AsRef<[u8]>, V: AsRef<[u8]>>(pairs: impl IntoIterator<Item = (K, V)>) -> String {
    let lines: Vec<_> = pairs
        .into_iter()
        .map(|(key, value)| format!(r#"{{"key": "{}", "value": "{}"}}"#, hex(key), hex(value)))
        .collect();
    format!("[\n{}\n]", lines.join(",\n"))
}

fn state(maps: &[(&str, String)]) -> String {
    format!(
        "{{{}}}\n",
        maps.iter().map(|(name, entries)| format!("\"{name}\": {entries}")).collect::<Vec<_>>().join(",\n")
    )
}

/// Maglev hashing: each backend in turn takes the next free slot of its own permutation.
fn maglev(backends: u32, rng: &mut Rng) -> Vec<u32> {
    let mut walks: Vec<_> =
        (0..backends).map(|_| (rng.usize(..RING_SIZE), rng.usize(1..RING_SIZE))).collect();
    let mut ring = vec![None; RING_SIZE];
    for backend in (0..backends).cycle().take(RING_SIZE) {
        let (slot, step) = &mut walks[backend as usize];
        while ring[*slot].is_some() {
            *slot = (*slot + *step) % RING_SIZE;
        }
        ring[*slot] = Some(backend);
    }
    ring.into_iter().flatten().collect()
}

fn balancer(flows: &[Flow], rng: &mut Rng) -> String {
    let known = entries(flows.iter().map(|flow| (flow.key(), rng.u32(..256).to_le_bytes())));
    state(&[
        ("services", entries((0..4).map(|ring| ([203, 0, 113, 1 + ring, 0, 80, 6, 0], [ring, 0, 0, 0])))),
        ("backends", entries((0..=255).map(|backend| ([backend, 0, 0, 0], [198, 18, 1, backend])))),
        (
            "rings",
            entries(
                (0u32..)
                    .zip((0..4).flat_map(|_| maglev(256, rng)))
                    .map(|(slot, backend)| (slot.to_le_bytes(), backend.to_le_bytes())),
            ),
        ),
        (
            "core_flows",
            format!(
                r#"[{{"key": 0, "map": {{"max_entries": {}, "entries": {known}}}}}]"#,
                2 * flows.len() + 1024
            ),
        ),
    ])
}

/// Prefixes with lengths in about the proportions of the Internet's table. Each flow goes to one.
fn router(flows: &mut [Flow], rng: &mut Rng) -> String {
    let mut prefixes = BTreeSet::new();
    for flow in flows {
        flow.destination = loop {
            let len = [24, 24, 24, 24, 24, 24, 23, 22, rng.u32(19..=22), rng.u32(16..=21)][rng.usize(..10)];
            let address = rng.u32(1 << 24..224 << 24);
            if prefixes.insert((address >> (32 - len) << (32 - len), len)) {
                break address.to_be_bytes();
            }
        };
    }
    state(&[
        (
            "routes",
            entries(prefixes.iter().map(|(address, len)| {
                ([len.to_le_bytes(), address.to_be_bytes()].concat(), rng.u32(..256).to_le_bytes())
            })),
        ),
        ("next_hops", entries((0..=255).map(|hop| ([hop, 0, 0, 0], [2, 0, 0, 0, 1, hop])))),
    ])
}

/// An index below `count`, by Zipf's law: the `n`th is drawn in proportion to `1 / n`.
pub fn zipf(count: usize, rng: &mut Rng) -> usize {
    (((count + 1) as f64).powf(rng.f64()) as usize - 1).min(count - 1)
}

/// Four open services, and a thousand denied networks.
fn conntrack(rng: &mut Rng) -> String {
    let network = |_| ([24, 0, 0, 0, rng.u8(..), rng.u8(..), rng.u8(..), 0], [1]);
    state(&[
        ("services", entries((1..=4).map(|host| ([203, 0, 113, host, 0, 80, 6, 0], [1])))),
        ("denied", entries((0..1000).map(network).collect::<BTreeSet<_>>())),
    ])
}

/// The workload `name`: `count` flows, rules or prefixes, each with one frame of `size` bytes.
/// For `conntrack` the frames are drawn from the flows by Zipf's law instead.
pub fn generate(name: &str, count: usize, size: usize) -> Option<Workload> {
    let rng = &mut Rng::with_seed(1);
    let mut flows: Vec<_> = (0..count).map(|_| Flow::to([203, 0, 113, rng.u8(1..=4)], rng)).collect();
    let rules = |value: u64| entries(flows.iter().map(|flow| (flow.source, value.to_le_bytes())));
    let state = match name {
        "macswap" | "counter" | "ping" | "churn" | "digest" => state(&[]),
        // Every packet is from a blocked source, as in an attack.
        "firewall" => state(&[("blocked", rules(0))]),
        "xdpfilt" => state(&[("filter_ipv4", rules(1))]),
        "conntrack" => {
            flows = (0..count).map(|_| flows[zipf(count, rng)]).collect();
            conntrack(rng)
        }
        "balancer" => balancer(&flows, rng),
        "nat" => state(&[(
            "connections",
            entries(flows.iter().map(|flow| (flow.key(), (u128::from(rng.u64(..1 << 48))).to_le_bytes()))),
        )]),
        "router" => router(&mut flows, rng),
        _ => return None,
    };
    let mut frames: Vec<_> = flows.iter().map(|flow| flow.frame(size)).collect();
    rng.shuffle(&mut frames);
    Some(Workload { state, frames })
}
