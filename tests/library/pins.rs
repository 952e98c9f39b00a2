//! Pinned maps from every released format version open whole.
//!
//! `tests/pins/vN.txt` lists each file's name and size, then its bytes that are not zero.

use std::os::unix::fs::FileExt;

use uxdp::{Action, Engine};

const SOURCE: &str = r#"
    struct inner { __uint(type, BPF_MAP_TYPE_LRU_HASH); __uint(max_entries, 16); __type(key, __u32); __type(value, __u64); };
    struct { __uint(type, BPF_MAP_TYPE_HASH_OF_MAPS); __uint(max_entries, 4); __type(key, __u32); __array(values, struct inner); } outer SEC(".maps");
    struct { __uint(type, BPF_MAP_TYPE_PROG_ARRAY); __uint(max_entries, 4); __type(key, __u32); __type(value, __u32); } next SEC(".maps");
    struct { __uint(type, BPF_MAP_TYPE_STACK); __uint(max_entries, 4); __type(value, __u32); } stack SEC(".maps");
    struct { __uint(type, BPF_MAP_TYPE_BLOOM_FILTER); __uint(max_entries, 4); __type(value, __u32); } bloom SEC(".maps");
    struct { __uint(type, BPF_MAP_TYPE_LPM_TRIE); __uint(max_entries, 64); __uint(map_flags, BPF_F_NO_PREALLOC); __type(key, __u64); __type(value, __u32); } routes SEC(".maps");
    __u32 level = 5;
    SEC("xdp") int last(struct xdp_md *ctx) { return bpf_map_peek_elem(&bloom, &level) ? XDP_DROP : XDP_TX; }
    SEC("xdp") int first(struct xdp_md *ctx) {
        __u32 *index = bpf_map_lookup_elem(&routes, &(__u32[]){32, 0x0302010a});
        if (index) bpf_tail_call(ctx, &next, *index);
        return XDP_ABORTED;
    }"#;

const STATE: &str = r#"{
    "outer": [{"key": 1, "map": {"max_entries": 9, "entries": [{"key": 3, "value": 4}, {"key": 5, "value": 6}]}}],
    "next": [{"key": 2, "program": "last"}],
    "stack": [{"value": 8}, {"value": 9}],
    "bloom": [{"value": 6}],
    "routes": [{"key": "10.0.0.0/8", "value": 1}, {"key": "10.1.0.0/17", "value": 2}],
    ".data": [{"key": 0, "value": {"level": 6}}]
}"#;

#[test]
fn files_of_every_version_open_whole() {
    let mut object = crate::object(SOURCE, &[]);
    let dump = |loaded: &uxdp::Loaded| {
        let mut json = Vec::new();
        loaded.dump_state(&mut json).map(|()| String::from_utf8(json)).unwrap()
    };
    let expected = object.set_engine(Engine::Checked).load().unwrap();
    expected.load_state(STATE).unwrap();
    for listing in [include_str!("../pins/v1.txt"), include_str!("../pins/v2.txt")] {
        let (folder, mut file) = (tempfile::tempdir().unwrap(), None);
        for (first, second) in listing.lines().filter_map(|line| line.split_once(' ')) {
            if let Ok(offset) = first.parse() {
                let bytes: Vec<_> = (0..second.len())
                    .step_by(2)
                    .map(|at| u8::from_str_radix(&second[at..at + 2], 16).unwrap())
                    .collect();
                file.iter().for_each(|file: &std::fs::File| file.write_all_at(&bytes, offset).unwrap());
            } else {
                file.insert(std::fs::File::create(folder.path().join(first)).unwrap())
                    .set_len(second.parse().unwrap())
                    .unwrap();
            }
        }
        let loaded = object.pin(folder.path()).load().unwrap();
        assert_eq!(dump(&loaded), dump(&expected));
        assert_eq!(loaded.program("first").unwrap().runner().unwrap().run(&mut vec![0; 64]), Action::Tx);
    }
}
