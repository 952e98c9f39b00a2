/* Its second lookup misses the cache, for no look-ahead can know a random key. */
#include "common.h"

struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(max_entries, 16);
	__type(key, __u32);
	__type(value, __u64);
} small SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(max_entries, 1 << 24);
	__type(key, __u32);
	__type(value, __u64);
} large SEC(".maps");

SEC("xdp")
int cold_map(struct xdp_md *ctx)
{
	__u32 key = 0;
	if (bpf_map_lookup_elem(&small, &key))
		return XDP_PASS;

	key = bpf_get_prandom_u32();
	__u64 *found = bpf_map_lookup_elem(&large, &key); /* hot */
	return found ? XDP_TX : XDP_DROP;
}
