//! Captures that are not whole Ethernet frames: other link types, snap lengths and frame check sequences.

use serde_json::{Value, json};
use uxdp_testkit::hex;
use uxdp_testkit::packets::{UDP, ipv4};

use crate::Workspace;

const MADE_UP: &str = "020000000001020000000002";

fn words(words: &[u32]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

/// A pcap file with one frame, of which `kept` bytes are there.
fn pcap(link: u32, snap_length: u32, frame: &[u8], kept: usize) -> Vec<u8> {
    [
        &words(&[0xa1b2_c3d4, 0x0004_0002, 0, 0, snap_length, link, 1, 0, kept as u32, frame.len() as u32]),
        &frame[..kept],
    ]
    .concat()
}

fn padded(bytes: &[u8]) -> Vec<u8> {
    [bytes, &[0; 3][..bytes.len().wrapping_neg() % 4]].concat()
}

fn option(code: u32, value: &[u8]) -> Vec<u8> {
    [words(&[code | (value.len() as u32) << 16]), padded(value)].concat()
}

fn block(kind: u32, parts: &[Vec<u8>]) -> Vec<u8> {
    let (body, len) = (parts.concat(), 12 + parts.concat().len() as u32);
    [words(&[kind, len]), body, words(&[len])].concat()
}

fn datagram() -> Vec<u8> {
    ipv4([192, 0, 2, 1], [192, 0, 2, 2], UDP, &[7; 60])
}

struct Passer(Workspace);

impl Passer {
    fn new() -> Self {
        let workspace = Workspace::with(&[]);
        workspace.compile("pass.o", "SEC(\"xdp\") int pass(void *ctx) { return XDP_PASS; }");
        Self(workspace)
    }

    /// The frames that the program sees, in hex, and the counts of the others.
    fn sees(&self, file: &[u8], flags: &str) -> (Vec<String>, Value) {
        self.0.write("in", file);
        let [streamed, held] = ["", "--repeat 1"].map(|repeat| {
            let stats = self
                .0
                .run(&format!("run pass.o --engine checked --json --pcap in --results out {flags} {repeat}"))
                .json();
            let data = |line: &str| {
                serde_json::from_str::<Value>(line).unwrap()["data"].as_str().unwrap().to_owned()
            };
            (self.0.read("out").lines().map(data).collect(), stats["drops"].clone())
        });
        assert_eq!(streamed, held);
        held
    }
}

#[test]
fn other_links_get_an_ethernet_header() {
    let (passer, v4, v6) = (Passer::new(), &datagram()[14..], &[0x60; 48][..]);
    let cases: [(u32, &str, &[u8], String); 17] = [
        (101, "", v4, format!("{MADE_UP}0800")),
        (12, "", v6, format!("{MADE_UP}86dd")),
        (229, "", v6, format!("{MADE_UP}86dd")),
        (0, "02000000", v4, format!("{MADE_UP}0800")),
        (0, "1e000000", v6, format!("{MADE_UP}86dd")),
        (108, "00000018", v6, format!("{MADE_UP}86dd")),
        (113, "0001000100060a0b0c0d0e0f00000800", v4, "ffffffffffff0a0b0c0d0e0f0800".into()),
        (113, "0000fffe000000000000000000000004", v6, format!("{MADE_UP}0030")),
        (276, "86dd000000000002000100060a0b0c0d0e0f0000", v6, "0200000000010a0b0c0d0e0f86dd".into()),
        (9, "ff030021", v4, format!("{MADE_UP}0800")),
        (9, "57", v6, format!("{MADE_UP}86dd")),
        (104, "0f000800", v4, format!("{MADE_UP}0800")),
        (107, "1841038e", v6, format!("{MADE_UP}86dd")),
        (8, &"00".repeat(16), v4, format!("{MADE_UP}0800")),
        (239, "0200000005000a000000000054000900", v4, format!("{MADE_UP}0800")),
        (178, "4d4743800002aaaa0a0a0a0a0a0a0b0b0b0b0b0b0800", v4, "0a0a0a0a0a0a0b0b0b0b0b0b0800".into()),
        (284, "0a0a0a0a0a0a0b0b0b0b0b0bc00a00000800", v4, "0a0a0a0a0a0a0b0b0b0b0b0bc00a00000800".into()),
    ];
    for (link, header, packet, ethernet) in cases {
        let frame = [&hex_simd::decode_to_vec(header).unwrap(), packet].concat();
        assert_eq!(
            passer.sees(&pcap(link, 65535, &frame, frame.len()), ""),
            (vec![ethernet + &hex(packet)], json!({})),
            "{link}"
        );
    }
    for (link, frame) in [(9, &[0xc0, 0x21, 1, 1][..]), (113, &[0; 9]), (101, &[0x10; 40])] {
        assert_eq!(
            passer.sees(&pcap(link, 65535, frame, frame.len()), ""),
            (vec![], json!({"not_ethernet": 1}))
        );
    }
}

#[test]
fn cut_frames_are_padded_as_the_flag_says() {
    let (passer, frame) = (Passer::new(), datagram());
    let zeroed = (vec![hex(&frame[..40]) + &"00".repeat(frame.len() - 40)], json!({}));
    let skipped = (vec![], json!({"truncated": 1}));
    for (snap_length, flag, expected) in
        [(40, "", &zeroed), (40, "--pad=off", &skipped), (65535, "", &skipped), (65535, "--pad", &zeroed)]
    {
        assert_eq!(&passer.sees(&pcap(1, snap_length, &frame, 40), flag), expected, "{snap_length} {flag}");
    }
    passer.0.write("in", pcap(1, 40, &frame, 40));
    assert!(passer.0.run("run pass.o --engine checked --pcap in").stderr.contains("the program sees zeros"));
}

#[test]
fn a_declared_frame_check_sequence_is_removed() {
    let (passer, frame) = (Passer::new(), [datagram(), vec![0xfc; 4]].concat());
    for kept in [frame.len(), frame.len() - 3] {
        assert_eq!(passer.sees(&pcap(0x2400_0001, 65535, &frame, kept), "").0, [hex(datagram())]);
    }
    assert_eq!(passer.sees(&pcap(0x2000_0001, 65535, &frame, frame.len()), "").0, [hex(&frame)]);
}

#[test]
fn what_the_program_never_sees_cannot_fail_a_pcapng_file() {
    let (passer, frame, latin) = (Passer::new(), [datagram(), vec![0xfc; 4]].concat(), option(1, b"caf\xe9"));
    let section = block(0x0a0d_0d0a, &[words(&[0x1a2b_3c4d, 1, !0, !0]), latin.clone()]);
    let interface = |link, options| block(1, &[words(&[link, 0]), latin.clone(), options]);
    let packet = |interface, options| {
        block(
            6,
            &[
                words(&[interface, 0, 0, frame.len() as u32, frame.len() as u32]),
                padded(&frame),
                latin.clone(),
                options,
            ],
        )
    };
    let file = [
        section.clone(),
        interface(220, vec![]),
        packet(0, vec![]),
        interface(1, option(13, &[32])),
        packet(1, words(&[0xffff_0001])),
        block(4, &[words(&[0xffff_0001])]),
        block(5, &[]),
        section,
        interface(1, vec![]),
        packet(0, option(2, &words(&[4 << 5]))),
    ];
    assert_eq!(passer.sees(&file.concat(), ""), (vec![hex(datagram()); 2], json!({"not_ethernet": 1})));

    let (mut rng, whole) = (fastrand::Rng::with_seed(1), file.concat());
    for _ in 0..3000 {
        let mut damaged = whole.clone();
        (0..3).for_each(|_| damaged[rng.usize(..whole.len())] = [0, 0xff, rng.u8(..)][rng.usize(..3)]);
        let mut frames = uxdp::Frames::new();
        let capture = uxdp::Capture::from_reader(std::io::Cursor::new(damaged));
        let outcome = capture.and_then(|capture| capture.pad(uxdp::Padding::On).read_into(&mut frames, true));
        assert!(matches!(outcome, Ok(()) | Err(uxdp::PortError::Capture(_))) && frames.len() <= 3);
    }
}
