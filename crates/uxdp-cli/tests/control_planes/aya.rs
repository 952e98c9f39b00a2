//! A control plane on aya. usage: aya OBJECT INTERFACE EVENTS

use anyhow::{Context, Result, ensure};
use aya::EbpfLoader;
use aya::maps::{Array, HashMap, PerCpuArray, RingBuf};
use aya::programs::{Xdp, XdpMode};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

fn main() -> Result<()> {
    let args: Vec<_> = std::env::args().collect();
    let mut ebpf = EbpfLoader::new().override_global("ether_type", &0x88b5u16, true).load_file(&args[1])?;
    let mut map = |name| ebpf.take_map(name).context(name);
    let (mut data, bss) =
        (Array::<_, u64>::try_from(map(".data")?)?, Array::<_, u64>::try_from(map(".bss")?)?);
    let mut blocked = HashMap::<_, u32, u64>::try_from(map("blocked")?)?;
    let (bytes, mut events) =
        (PerCpuArray::<_, u64>::try_from(map("bytes")?)?, RingBuf::try_from(map("events")?)?);
    data.set(0, 10, 0)?;
    blocked.insert(7, 0, 0)?;
    let program: &mut Xdp = ebpf.program_mut("monitor").context("monitor")?.try_into()?;
    program.load()?;
    program.attach(&args[2], XdpMode::default())?;
    println!("ready");

    let mut left: usize = args[3].parse()?;
    while left > 0 {
        let timeout = Timespec { tv_sec: 20, tv_nsec: 0 };
        ensure!(poll(&mut [PollFd::new(&events, PollFlags::IN)], Some(&timeout))? > 0, "no event");
        while let Some(event) = events.next() {
            let [tag, size] = [0, 1].map(|field| u32::from_ne_bytes(event.as_chunks().0[field]));
            println!("event {tag} {size}");
            left -= 1;
        }
    }
    let total: u64 = bytes.get(&0, 0)?.iter().sum();
    println!("seen {}, blocked {}, bytes {total}", bss.get(&0, 0)?, blocked.get(&7, 0)?);
    std::io::stdin().read_line(&mut String::new())?;
    Ok(())
}
