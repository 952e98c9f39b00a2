//! Writes a workload as `DIR/maps.json` and `DIR/in.pcap`.

use std::path::Path;
use std::process::ExitCode;

use uxdp_testkit::{packets, workloads};

fn main() -> std::io::Result<ExitCode> {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let parse = || {
        let [name, count, size, folder] = args.as_array()?;
        let (count, size) =
            (count.parse().ok()?, size.parse().ok().filter(|size| (54..=3520).contains(size))?);
        let mixed = || workloads::Workload { state: "{}".into(), frames: packets::mixed(count, 1) };
        Some((
            if name == "mixed" { mixed() } else { workloads::generate(name, count, size)? },
            Path::new(folder),
        ))
    };
    let Some((workload, folder)) = parse() else {
        eprintln!("usage: workload {}|mixed COUNT FRAME_SIZE DIR", workloads::NAMES.join("|"));
        return Ok(ExitCode::from(2));
    };
    std::fs::create_dir_all(folder)?;
    std::fs::write(folder.join("maps.json"), workload.state)?;
    std::fs::write(folder.join("in.pcap"), packets::pcap(&workload.frames))?;
    Ok(ExitCode::SUCCESS)
}
