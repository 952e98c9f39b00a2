//! What a runner offers to a program's own tests.

use std::time::Duration;

use uxdp::{Action, Engine, Target};
use uxdp_testkit::needs_root;

use crate::{checked, object};

#[test]
fn the_clock_and_the_random_numbers_can_be_set() {
    needs_root!();
    let source = r#"SEC("xdp") int test(struct xdp_md *ctx) {
        __u64 seen[] = {bpf_ktime_get_ns(), bpf_ktime_get_boot_ns(), bpf_ktime_get_coarse_ns(), bpf_get_prandom_u32()};
        return bpf_xdp_store_bytes(ctx, 0, seen, sizeof seen) ? XDP_ABORTED : XDP_PASS;
    }"#;
    let results = [Engine::Jit, Engine::Checked].map(|engine| {
        let mut runner =
            object(source, &[]).set_engine(engine).load().unwrap().program("test").unwrap().runner().unwrap();
        [(9, 1), (4, 2), (4, 1)].map(|(time, seed)| {
            let mut packet = vec![0; 32];
            runner.set_time(Duration::from_nanos(time));
            runner.set_random_seed(seed);
            assert_eq!(runner.run(&mut packet), Action::Pass);
            let [clocks @ .., random]: [u64; 4] = bytemuck::pod_read_unaligned(&packet);
            assert_eq!(clocks, [time; 3]);
            random
        })
    });
    assert!(results[0] == results[1] && results[0][0] == results[0][2] && results[0][0] != results[0][1]);
}

#[test]
fn a_redirects_target_can_be_seen() {
    let loaded = checked(
        r#"#define TARGETS(name, kind) struct { __uint(type, BPF_MAP_TYPE_##kind); __uint(max_entries, 2); __type(key, __u32); __type(value, __u32); } name SEC(".maps")
        TARGETS(devices, DEVMAP); TARGETS(sockets, XSKMAP);
        SEC("xdp") int test(struct xdp_md *ctx) {
            __u8 choice = 0;
            bpf_xdp_load_bytes(ctx, 0, &choice, 1);
            return choice == 0 ? bpf_redirect(5, 0) : choice == 1 ? bpf_redirect_map(&devices, 1, 0) :
                choice == 2 ? bpf_redirect_map(&devices, 0, BPF_F_BROADCAST | BPF_F_EXCLUDE_INGRESS) : bpf_redirect_map(&sockets, 1, XDP_DROP);
        }"#,
    );
    [(0, 1), (1, 8)]
        .into_iter()
        .for_each(|(key, ifindex)| loaded.map("devices").unwrap().set_device(key, ifindex, None).unwrap());
    let mut runner = loaded.program("test").unwrap().runner().unwrap();
    let run = |runner: &mut uxdp::Runner, choice| {
        (runner.run(&mut vec![choice; 20]), runner.redirect_target().cloned())
    };
    assert_eq!(run(&mut runner, 3), (Action::Drop, None));
    runner.connect_xsk("sockets").unwrap();
    let targets = [Target::Interface(5), Target::Interface(8), Target::Broadcast(vec![8]), Target::Socket(1)];
    assert_eq!(
        [0, 1, 2, 3].map(|choice| run(&mut runner, choice)),
        targets.map(|target| (Action::Redirect, Some(target)))
    );
    assert!(runner.connect_xsk("devices").is_err());
}
