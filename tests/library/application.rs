//! Handlers and sockets on ports in memory, which need no privileges.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use uxdp::{Action, Burst, Engine, Error, Misfit, Program, Replay};

use crate::{checked, frames, object};

/// A frame's first byte chooses one of two maps, or a verdict.
const SORTER: &str = r#"
    struct { __uint(type, BPF_MAP_TYPE_XSKMAP); __uint(max_entries, 4); __type(key, int); __type(value, int); }
        one SEC(".maps"), other SEC(".maps");
    struct { __uint(type, BPF_MAP_TYPE_ARRAY); __uint(max_entries, 1); __type(key, int); __type(value, int); }
        plain SEC(".maps");
    SEC("xdp") int sort(struct xdp_md *ctx) {
        unsigned char *data = (void *)(long)ctx->data;
        if (data + 2 > (unsigned char *)(long)ctx->data_end) return XDP_ABORTED;
        if (data[0] == 0) return bpf_redirect_map(&one, data[1] & 3, XDP_PASS);
        return data[0] == 1 ? bpf_redirect_map(&other, 0, XDP_PASS) : XDP_TX;
    }"#;

fn sorter() -> Program {
    checked(SORTER).program("sort").unwrap()
}

fn traffic() -> Vec<Vec<u8>> {
    (0..200u8).map(|number| [&[number % 3][..], &[number; 19]].concat()).collect()
}

#[test]
fn each_handler_gets_its_own_packets_and_may_reshape_them() {
    let (program, outcomes) = (sorter(), Arc::new(Mutex::new(Vec::new())));
    let seen = outcomes.clone();
    let replay = Replay::new(frames(&traffic()), 1).observe(move |packet, _| {
        seen.lock().unwrap().push((packet.action(), packet.to_vec()));
        Ok(())
    });
    let answer = |burst: &mut Burst| {
        for mut packet in burst.packets() {
            assert_eq!((packet.data()[0], packet.interface()), (0, 1));
            assert_eq!([packet.adjust_head(-217), packet.resize(3521)], [Err(Misfit::TooLarge); 2]);
            assert_eq!([packet.adjust_head(7), packet.resize(13)], [Err(Misfit::TooShort); 2]);
            packet
                .adjust_head(2)
                .and(packet.adjust_head(-4))
                .and(packet.resize(15))
                .and(packet.resize(16))
                .unwrap();
            packet.set_action(Action::Tx);
        }
    };
    let ignore = |burst: &mut Burst| assert!(burst.packets().all(|packet| packet.data()[0] == 1));
    let workers =
        program.attach(replay).on_xsk("one", move |_| answer).on_xsk("other", move |_| ignore).start();
    let stats = workers.unwrap().join().unwrap();

    let expected = traffic().into_iter().map(|frame| match frame[0] {
        0 => (Action::Tx, [&[0; 4], &frame[2..13], &[0]].concat()),
        1 => (Action::Drop, frame),
        _ => (Action::Tx, frame),
    });
    assert_eq!(*outcomes.lock().unwrap(), Vec::from_iter(expected));
    assert_eq!((stats.delivered, stats.from_application, stats.sent), (134, 67, 133));
    assert_eq!(program.runner().unwrap().run(&mut vec![0; 20]), Action::Pass, "the slots are empty again");
}

#[test]
fn a_socket_is_readable_until_its_port_has_ended() {
    let (workers, mut sockets) =
        sorter().attach(Replay::new(frames(&traffic()), 50)).start_sockets("other").unwrap();
    workers.replace(object(SORTER, &[]).set_engine(Engine::Checked), "sort", |_| Ok(())).unwrap();
    let mut total = 0;
    let ending = loop {
        match sockets[0].receive(|burst| total += burst.len()) {
            Ok(0) => sockets[0].wait(Duration::MAX).unwrap(),
            Ok(_) => {}
            Err(error) => break error,
        }
    };
    assert!(matches!(ending, Error::Stopped), "{ending}");
    let stats = workers.join().unwrap();
    assert_eq!((total, stats.delivered, stats.passed), (50 * 67, 50 * 67, 50 * 67));
}

#[test]
fn mistakes_and_panics_are_reported() {
    let start = |maps: &[&str]| {
        let attachment = sorter().attach(Replay::new(frames(&traffic()), 1));
        let attachment = maps.iter().fold(attachment, |attachment, map| {
            attachment.on_xsk(map, |_| |_: &mut Burst| panic!("planted"))
        });
        attachment.start().and_then(uxdp::Workers::join).unwrap_err().to_string()
    };
    assert!(start(&["missing"]).contains("other"));
    assert!(start(&["plain"]).contains("needs an XSKMAP"));
    assert!(start(&["one", "one"]).contains("two handlers"));
    assert!(start(&["one"]).contains("panicked"));
}

#[test]
fn a_map_feeds_one_set_of_workers_at_a_time() {
    let program = sorter();
    let start = |map| program.attach(Replay::new(frames(&traffic()), 1)).start_sockets(map);
    let first = start("one").unwrap();
    assert!(start("one").unwrap_err().to_string().contains("other workers have map `one`"));

    let (_workers, mut sockets) = start("other").unwrap();
    while sockets[0].receive(|burst| assert!(burst.packets().all(|packet| packet.data()[0] == 1))).is_ok() {}
    assert!(matches!(sockets[0].send(1, uxdp::BurstBuffer::new().burst()), Err(Error::NotFound(_))));
    drop(first);
    assert!(start("one").is_ok());
}
