/* One map of each kind that has elements, and a program that uses them all. */
#include "common.h"

struct locked {
	__u32 count;
	struct bpf_spin_lock lock;
	__u32 rest;
};

#define SIZED(kind, key, value, entries, flags)   \
	__uint(type, BPF_MAP_TYPE_##kind);        \
	__uint(key_size, key);                    \
	__uint(value_size, value);                \
	__uint(max_entries, entries);             \
	__uint(map_flags, flags)

struct { SIZED(HASH, 5, 12, 6, 0); } hash SEC(".maps");
struct { SIZED(PERCPU_HASH, 4, 12, 6, 0); } percpu_hash SEC(".maps");
struct { SIZED(LRU_HASH, 4, 8, 4096, 0); } lru SEC(".maps");
struct { SIZED(LRU_PERCPU_HASH, 4, 8, 4096, 0); } lru_percpu SEC(".maps");
struct { SIZED(ARRAY, 4, 4, 7, 0); } array SEC(".maps");
struct { SIZED(ARRAY, 4, 12, 7, BPF_F_MMAPABLE); } mapped SEC(".maps");
struct { SIZED(ARRAY, 4, 8, 1, BPF_F_RDONLY_PROG); } settings SEC(".maps");
struct { SIZED(PERCPU_ARRAY, 4, 4, 7, 0); } percpu_array SEC(".maps");
struct { SIZED(LPM_TRIE, 5, 8, 6, BPF_F_NO_PREALLOC); } trie SEC(".maps");
struct { SIZED(QUEUE, 0, 12, 4, 0); } queue SEC(".maps");
struct { SIZED(STACK, 0, 8, 4, 0); } stack SEC(".maps");
struct { SIZED(BLOOM_FILTER, 0, 4, 64, BPF_F_ZERO_SEED); } bloom SEC(".maps");
struct { SIZED(PROG_ARRAY, 4, 4, 7, 0); } programs SEC(".maps");
struct { SIZED(DEVMAP, 4, 8, 7, 0); } devices SEC(".maps");
struct { SIZED(DEVMAP_HASH, 4, 4, 4, 0); } device_hash SEC(".maps");
struct inner { SIZED(ARRAY, 4, 4, 7, 0); };
struct { SIZED(ARRAY_OF_MAPS, 4, 4, 7, 0); __array(values, struct inner); } outer SEC(".maps");
struct { SIZED(HASH_OF_MAPS, 4, 4, 4, 0); __array(values, struct inner); } outer_hash SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(max_entries, 6);
	__type(key, __u32);
	__type(value, struct locked);
} locked SEC(".maps");

#define COUNT(map) ({ __u32 *value = bpf_map_lookup_elem(map, &key); value ? ++*value : 0; })
#define HAS(map) (bpf_map_lookup_elem(map, &key) != NULL)

/* Its result tells what it found under the key in its frame. */
SEC("xdp")
int everything(struct xdp_md *ctx)
{
	__u64 key = 0, item[2] = {};
	bpf_xdp_load_bytes(ctx, 0, &key, 5);
	__u32 *setting = bpf_map_lookup_elem(&settings, item), sum = setting ? *setting : 0;
	void *inner[] = {bpf_map_lookup_elem(&outer, &key), bpf_map_lookup_elem(&outer_hash, &key)};

	sum += COUNT(&hash) + COUNT(&percpu_hash) + COUNT(&lru) + COUNT(&lru_percpu) + COUNT(&array) + COUNT(&mapped);
	sum += COUNT(&percpu_array) + COUNT(&trie) + COUNT(&locked) + HAS(&devices) + 2 * HAS(&device_hash);
	sum += (inner[0] ? COUNT(inner[0]) : 0) + (inner[1] ? COUNT(inner[1]) : 0);
	sum += bpf_map_peek_elem(&bloom, &key) + bpf_map_pop_elem(&queue, item) + bpf_map_push_elem(&stack, item, 0);
	bpf_xdp_store_bytes(ctx, 8, &sum, sizeof(sum));
	bpf_tail_call(ctx, &programs, key);
	return XDP_PASS;
}

SEC("xdp")
int callee(struct xdp_md *ctx)
{
	return bpf_xdp_adjust_head(ctx, -4) ? XDP_DROP : XDP_TX;
}
