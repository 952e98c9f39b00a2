//! A firewall of two halves. The XDP program drops blocked sources at full speed. Rust reads DNS
//! queries, which is awkward in BPF, and blocks whoever asks for a name under a forbidden domain.
//!
//! `make examples && sudo target/release/examples/firewall target/xdp/dns_guard.o eth1 evil.example`

use anyhow::bail;
use uxdp::{Action, AfXdp, Burst, Object};

/// The source of a DNS query, and the name that it asks for. The program has checked the headers.
fn query(frame: &[u8]) -> Option<([u8; 4], String)> {
    let ip = frame.get(14..)?;
    let (mut rest, mut name) = (ip.get(4 * usize::from(ip[0] & 15) + 8 + 12..)?, String::new());
    while let (&len @ 1..64, after) = rest.split_first()? {
        let label;
        (label, rest) = after.split_at_checked(len.into())?;
        name = format!("{name}.{}", String::from_utf8_lossy(label).to_lowercase());
    }
    Some((*ip[12..].first_chunk()?, name))
}

fn main() -> anyhow::Result<()> {
    let [_, object, interface, domain] = &Vec::from_iter(std::env::args())[..] else {
        bail!("usage: firewall OBJECT INTERFACE DOMAIN");
    };
    let loaded = Object::open(object)?.load()?;
    let (blocked, suffix) =
        (loaded.hash_map::<[u8; 4], u64>("blocked")?, format!(".{}", domain.to_lowercase()));

    let attachment =
        loaded.program("dns_guard")?.attach(AfXdp::new(interface)).on_xsk("queries", move |_worker| {
            let (blocked, suffix) = (blocked.clone(), suffix.clone());
            move |burst: &mut Burst| {
                for mut packet in burst.packets() {
                    match query(packet.data()) {
                        Some((source, name)) if name.ends_with(&suffix) => _ = blocked.insert(&source, &0),
                        Some(_) => packet.set_action(Action::Pass),
                        None => {}
                    }
                }
            }
        });
    let mut workers = attachment.start()?;
    workers.listen("firewall")?;
    eprintln!("ready; try `uxdp map dump blocked`, and end it with `uxdp stop`");
    println!("{} queries were read", workers.join()?.delivered);
    Ok(())
}
