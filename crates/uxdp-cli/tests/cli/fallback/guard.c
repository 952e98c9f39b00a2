/* A firewall that counts what it lets through, in each kind of map that must move with it. */
#include "common.h"

struct probe {
	struct ethhdr eth;
	__u16 port;
	__u32 flow;
	__u32 serial;
};

#define MAP(name, kind, entries) struct { \
	__uint(type, BPF_MAP_TYPE_##kind); __uint(max_entries, entries); __type(key, __u32); __type(value, __u64); \
} name SEC(".maps")

MAP(blocked, HASH, 100000);
MAP(flows, LRU_HASH, 200000);
MAP(totals, PERCPU_ARRAY, 1);

volatile const __u16 marker = 0x88b5;
__u64 dropped;

SEC("xdp")
int guard(struct xdp_md *ctx)
{
	struct probe *probe = packet_start(ctx);
	__u64 *count, one = 1;
	__u32 key;

	if ((void *)(probe + 1) > packet_end(ctx) || probe->eth.h_proto != bpf_htons(marker))
		return XDP_PASS;
	key = probe->port;
	if (bpf_map_lookup_elem(&blocked, &key)) {
		__sync_fetch_and_add(&dropped, 1);
		return XDP_DROP;
	}
	key = probe->flow;
	if ((count = bpf_map_lookup_elem(&flows, &key)))
		__sync_fetch_and_add(count, 1);
	else
		bpf_map_update_elem(&flows, &key, &one, BPF_NOEXIST);
	key = 0;
	if ((count = bpf_map_lookup_elem(&totals, &key)))
		*count += 1;
	return XDP_PASS;
}
