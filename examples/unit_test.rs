//! Unit tests of an XDP program. They need clang, but neither root nor LLVM's library.
//!
//! `cargo test --example unit_test`

fn main() {
    eprintln!("run it with `cargo test --example unit_test`");
}

#[cfg(test)]
mod tests {
    use uxdp::{Action, Engine, Loaded, Object};

    const SOURCE: [u8; 4] = [192, 0, 2, 7];

    /// In your own crate, this would be `include_bytes!` of what your `build.rs` makes.
    fn object() -> Object {
        let clang = std::process::Command::new(std::env::var("CLANG").unwrap_or("clang-19".into()))
            .args([
                "-O2",
                "-g",
                "-target",
                "bpf",
                "-mcpu=v3",
                "-I/usr/include/x86_64-linux-gnu",
                "-o",
                "-",
                "-c",
            ])
            .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/examples/xdp/firewall.c"))
            .output()
            .expect("clang-19, or another clang that $CLANG names");
        assert!(clang.status.success(), "{}", String::from_utf8_lossy(&clang.stderr));
        Object::from_bytes(&clang.stdout).unwrap()
    }

    fn load(mut object: Object) -> Loaded {
        object.set_engine(Engine::Checked).load().unwrap()
    }

    fn ipv4_packet() -> Vec<u8> {
        let mut packet = vec![0; 64];
        packet[12..15].copy_from_slice(&[0x08, 0x00, 0x45]);
        packet[26..30].copy_from_slice(&SOURCE);
        packet
    }

    #[test]
    fn a_blocked_source_is_dropped_and_counted() -> uxdp::Result<()> {
        let loaded = load(object());
        let (blocked, mut runner) =
            (loaded.hash_map::<[u8; 4], u64>("blocked")?, loaded.program("firewall")?.runner()?);
        assert_eq!(runner.run(&mut ipv4_packet()), Action::Pass);

        blocked.insert(&SOURCE, &0)?;
        assert_eq!(runner.run(&mut ipv4_packet()), Action::Drop);
        assert_eq!(blocked.get(&SOURCE)?, Some(1));
        Ok(())
    }

    #[test]
    fn fragments_are_dropped_on_request() -> uxdp::Result<()> {
        let (mut object, mut fragment) = (object(), ipv4_packet());
        object.set_global("drop_fragments", 1u8)?;
        fragment[20] = 0x20;

        let loaded = load(object);
        assert_eq!(loaded.program("firewall")?.runner()?.run(&mut fragment), Action::Drop);
        assert_eq!(loaded.global::<u64>("fragments_dropped")?, 1);
        Ok(())
    }
}
