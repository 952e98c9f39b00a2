//! Blocks a source in the example firewall and runs a packet from it. It needs no privileges.
//!
//! `make examples && cargo run --example run_packet target/xdp/firewall.o`

use uxdp::{Engine, Object};

fn main() -> uxdp::Result<()> {
    let path = std::env::args().nth(1).unwrap_or("target/xdp/firewall.o".into());
    let loaded = Object::open(path)?.set_engine(Engine::Checked).load()?;
    let (blocked, source) = (loaded.hash_map::<[u8; 4], u64>("blocked")?, [192, 0, 2, 7]);
    let mut runner = loaded.program("firewall")?.runner()?;

    let mut packet = vec![0; 64];
    packet[12..15].copy_from_slice(&[0x08, 0x00, 0x45]);
    packet[26..30].copy_from_slice(&source);

    println!("before: {}", runner.run(&mut packet));
    blocked.insert(&source, &0)?;
    println!("after:  {}, with {:?} hits", runner.run(&mut packet), blocked.get(&source)?.unwrap_or(0));
    Ok(())
}
