//! Applications on veth, with the program in uxdp and in the kernel.

use std::net::SocketAddr;
use std::time::Duration;

use quinn_udp::{EcnCodepoint, RecvMeta, Transmit, UdpSocketState};
use uxdp::{
    Action, AfXdp, Burst, BurstBuffer, Datagram, Datagrams, DropReason, Ecn, Engine, Error, Loaded, Object,
    Replay, UdpSocket,
};
use uxdp_testkit::packets::ethernet;
use uxdp_testkit::wire::Wire;
use uxdp_testkit::{clang, eventually, needs_root, shell};

use crate::object;

const ENGINES: [Engine; 2] = [Engine::Jit, Engine::Kernel];
const TIMEOUT: Duration = Duration::from_secs(20);

const TAKER: &str = r#"
    #define TABLE(kind, ...) struct { __uint(type, BPF_MAP_TYPE_##kind); __uint(max_entries, 4); __type(key, int); __VA_ARGS__; }
    TABLE(XSKMAP, __type(value, int)) xsks SEC(".maps");
    TABLE(HASH, __type(value, int)) table SEC(".maps");
    TABLE(ARRAY_OF_MAPS, __array(values, typeof(table))) outer SEC(".maps");
    struct { __uint(type, BPF_MAP_TYPE_RINGBUF); __uint(max_entries, 4096); } events SEC(".maps");
    int seen, bonus;
    SEC("xdp") int last(struct xdp_md *ctx) { return bpf_redirect_map(&xsks, ctx->rx_queue_index, XDP_DROP); }
    TABLE(PROG_ARRAY, __array(values, int(void *))) next SEC(".maps") = {.values = {[1] = (void *)last}};
    SEC("xdp") int take(struct xdp_md *ctx) {
        int key = 1, sum = bonus, *found = bpf_map_lookup_elem(&table, &key);
        void *inner = bpf_map_lookup_elem(&outer, &key);
        if (found) sum += (*found)++;
        if (inner && (found = bpf_map_lookup_elem(inner, &key))) sum += (*found)++;
        seen++;
        bpf_ringbuf_output(&events, &sum, sizeof sum, 0);
        bpf_tail_call(ctx, &next, 1);
        return XDP_ABORTED;
    }"#;

fn taker(engine: Engine) -> Loaded {
    object(TAKER, &[]).set_engine(engine).load().unwrap()
}

#[test]
fn a_handler_answers_and_sends_with_the_same_maps_in_either_engine() {
    needs_root!();
    for engine in ENGINES {
        let (wire, loaded, one) = (Wire::new(2), taker(engine), 1u32.to_ne_bytes());
        let (table, outer) = (loaded.hash_map::<u32, u32>("table").unwrap(), loaded.map("outer").unwrap());
        let inner = outer.new_inner(None).unwrap();
        inner
            .update(&one, &20u32.to_ne_bytes(), Default::default())
            .and(outer.set_inner(&one, &inner))
            .unwrap();
        table.insert(&1, &3).and(loaded.set_global("bonus", 100u32)).unwrap();
        let mut events = loaded.map("events").unwrap().events().unwrap();

        let attachment =
            loaded.program("take").unwrap().attach(AfXdp::new("near")).on_xsk("xsks", |worker| {
                let mut new = BurstBuffer::new();
                new.push(&ethernet(0x88b5, b"new")).unwrap();
                move |burst: &mut Burst| {
                    for mut packet in burst.packets() {
                        packet.data_mut()[14] = b'A';
                        packet.set_action(Action::Tx);
                        assert_eq!(worker.send(packet.interface(), new.burst()).unwrap(), 1);
                    }
                }
            });
        let mut workers = attachment.start().unwrap();
        wire.send(&ethernet(0x88b5, b"ask"));
        assert_eq!(
            [wire.receive(), wire.receive()],
            [ethernet(0x88b5, b"Ask"), ethernet(0x88b5, b"new")],
            "{engine:?}"
        );
        workers.stop().unwrap();

        let stats = workers.stats();
        assert_eq!((stats.packets, stats.delivered, stats.from_application, stats.sent), (1, 1, 2, 2));
        assert_eq!(events.next_within(TIMEOUT).unwrap().data, 123u32.to_ne_bytes());
        assert_eq!((table.get(&1).unwrap(), loaded.global::<u32>("seen").unwrap()), (Some(4), 1));
        assert_eq!(outer.inner(&one).unwrap().entries(), [(one.to_vec(), 21u32.to_ne_bytes().to_vec())]);
        assert!(table.as_ref().get(&[1]).is_err() && !shell("ip link show dev near").contains("xdp"));
    }
}

#[test]
fn a_handler_forwards_to_another_interface() {
    needs_root!();
    let (near, other) = (Wire::new(1), Wire::add("other", 1, 2000));
    let attachment =
        taker(Engine::Jit).program("take").unwrap().attach(AfXdp::new("near")).and(AfXdp::new("other"));
    let workers = attachment.on_xsk("xsks", |worker| {
        move |burst: &mut Burst| {
            for mut packet in burst.packets() {
                packet.forward(
                    *worker.interfaces().iter().find(|index| **index != packet.interface()).unwrap(),
                );
            }
        }
    });
    let _workers = workers.start().unwrap();
    for (from, to) in [(&near, &other), (&other, &near)] {
        from.send(&ethernet(0x88b5, b"across"));
        assert_eq!(to.receive(), ethernet(0x88b5, b"across"));
    }
}

#[test]
fn the_kernel_engine_says_what_it_cannot_do() {
    needs_root!();
    let program = taker(Engine::Kernel).program("take").unwrap();
    assert!(matches!(program.runner(), Err(Error::Unsupported(_))));
    let replay = || program.attach(Replay::new(uxdp::Frames::new(), 1));
    assert!(replay().start().unwrap_err().to_string().contains("one XSKMAP"));
    assert!(replay().start_sockets("xsks").unwrap_err().to_string().contains("only an `AfXdp`"));
}

/// A wire with addresses and a second network behind its far end, and a socket on `[::]:443`.
fn udp_socket(engine: Engine) -> (Wire, uxdp::Workers, UdpSocket) {
    udp_socket_on(engine, AfXdp::new("near"))
}

fn udp_socket_on(engine: Engine, device: impl uxdp::Device + 'static) -> (Wire, uxdp::Workers, UdpSocket) {
    let wire = Wire::new(1);
    shell("ip address add 192.0.2.1/24 dev near; ip address add 192.0.2.9/24 dev near; ip address add 2001:db8::1/64 dev near nodad
        ip route add default via 192.0.2.2");
    wire.far.shell("ip address add 192.0.2.2/24 dev far; ip address add 2001:db8::2/64 dev far nodad; ip address add 198.51.100.1 dev lo");
    let loaded = Object::from_bytes(&clang::example("gateway")).unwrap().set_engine(engine).load().unwrap();
    let (workers, sockets) = loaded.program("gateway").unwrap().attach(device).start_sockets("xsks").unwrap();
    (wire, workers, UdpSocket::bind(sockets, "[::]:443".parse().unwrap()).unwrap().remove(0))
}

fn exchange(client: &std::net::UdpSocket, server: SocketAddr, size: usize, ecn: Option<EcnCodepoint>) {
    let (payload, mut echo, mut meta) =
        (Vec::from_iter((0..size).map(|at| at as u8)), vec![0; 1 << 16], [RecvMeta::default()]);
    let state = UdpSocketState::new(client.into()).unwrap();
    client.set_nonblocking(false).and(client.set_read_timeout(Some(TIMEOUT))).unwrap();
    let transmit =
        Transmit { destination: server, ecn, contents: &payload, segment_size: None, src_ip: None };
    state.try_send(client.into(), &transmit).unwrap();
    state.recv(client.into(), &mut [std::io::IoSliceMut::new(&mut echo)], &mut meta).unwrap();
    assert_eq!((&echo[..meta[0].len], meta[0].addr, meta[0].ecn), (&payload[..], server, ecn));
}

#[test]
fn datagrams_keep_their_addresses_and_congestion_bits() {
    needs_root!();
    for engine in ENGINES {
        let (wire, mut workers, mut socket) = udp_socket(engine);
        let server = std::thread::spawn(move || {
            let mut batch = Datagrams::new();
            while let Ok(count) = socket.receive(&mut batch) {
                assert_eq!(socket.send(batch.iter()).unwrap(), count);
                socket.wait(if count == 0 { TIMEOUT } else { Duration::ZERO }).unwrap();
            }
        });
        for (from, to) in
            [("192.0.2.2", "192.0.2.1"), ("198.51.100.1", "192.0.2.9"), ("2001:db8::2", "2001:db8::1")]
        {
            let (client, to) = (
                wire.far.run(|| std::net::UdpSocket::bind((from, 0))).unwrap(),
                SocketAddr::new(to.parse().unwrap(), 443),
            );
            // The kernel sends until the neighbour is known.
            let before = workers.stats().sent;
            assert!(
                (0..5000).any(|_| (exchange(&client, to, 1, None), workers.stats().sent > before).1),
                "{engine:?} to {to}"
            );
            for (size, bits) in [0, 1, 1001, 1952].into_iter().zip(0..) {
                exchange(&client, to, size, EcnCodepoint::from_bits(bits));
            }
        }
        exchange(
            &std::net::UdpSocket::bind("127.0.0.1:0").unwrap(),
            "127.0.0.1:443".parse().unwrap(),
            9000,
            Some(EcnCodepoint::Ce),
        );
        workers.stop().unwrap();
        server.join().unwrap();
        assert!(workers.stats().sent >= 15, "{:?}", workers.stats());
    }
}

/// Sends far more than a port has room for, as fast as the socket takes it.
fn a_full_port_holds_datagrams_back(device: impl uxdp::Device + 'static) {
    const COUNT: usize = 20_000;
    let (wire, mut workers, mut socket) = udp_socket_on(Engine::Jit, device);
    let peer = wire.far.run(|| std::net::UdpSocket::bind("192.0.2.2:7")).unwrap();
    rustix::net::sockopt::set_socket_recv_buffer_size_force(&peer, 256 << 20).unwrap();
    peer.set_read_timeout(Some(TIMEOUT)).unwrap();
    let datagram = || Datagram::new(peer.local_addr().unwrap(), b"with its checksum");
    // The kernel sends until the neighbour is known.
    let mut left = COUNT;
    eventually(|| {
        left -= socket.send([datagram()]).unwrap();
        socket.receive(&mut Datagrams::new()).is_ok() && workers.stats().sent > 0
    });
    eventually(|| {
        left -= socket.send((0..left).map(|_| datagram())).unwrap();
        socket.receive(&mut Datagrams::new()).is_ok() && left == 0
    });
    drop(socket);
    workers.stop().unwrap();
    (0..COUNT).for_each(|_| assert_eq!(peer.recv(&mut [0; 99]).unwrap(), 17));
}

#[test]
fn no_datagram_is_lost_to_a_full_port() {
    needs_root!();
    a_full_port_holds_datagrams_back(AfXdp::new("near"));
    #[cfg(feature = "dpdk")]
    a_full_port_holds_datagrams_back(uxdp::Dpdk::new().interface("near"));
}

#[cfg(feature = "tokio")]
#[tokio::test]
async fn a_socket_in_tokio_finds_a_new_neighbour_and_hears_fragments() {
    needs_root!();
    let (wire, workers, socket) = udp_socket(Engine::Jit);
    let (mut socket, mut batch) = (uxdp::Async::new(socket).unwrap(), Datagrams::new());
    let peer = wire.far.run(|| std::net::UdpSocket::bind("192.0.2.2:7")).unwrap();
    peer.set_read_timeout(Some(TIMEOUT)).unwrap();
    let address = peer.local_addr().unwrap();
    let peer = std::thread::spawn(move || peer.send_to(&[9; 5000], peer.recv_from(&mut [0; 9]).unwrap().1));

    let refused = [Datagram::new(address, &[0; 3000]), Datagram::new((address.ip(), 0).into(), &[])];
    socket.send(refused).await.unwrap();
    socket.send([Datagram::new(address, b"hello").with_ecn(Ecn::Ect0)]).await.unwrap();
    tokio::time::timeout(TIMEOUT, socket.receive(&mut batch)).await.unwrap().unwrap();
    assert_eq!(Vec::from_iter(batch.iter().map(|datagram| datagram.payload)), [[9; 5000]]);
    peer.join().unwrap().unwrap();
    assert_eq!(
        [DropReason::TxTooLarge, DropReason::TxFailed].map(|reason| workers.stats().drops(reason)),
        [1, 1]
    );
}
