/* Counts packets and bytes for each IP protocol. Protocol 0 stands for all that is not IPv4. */
#include "common.h"

struct totals {
	__u64 packets;
	__u64 bytes;
};

struct {
	__uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
	__uint(max_entries, 256);
	__type(key, __u32);
	__type(value, struct totals);
} protocols SEC(".maps");

const volatile enum xdp_action verdict = XDP_PASS;

SEC("xdp")
int counter(struct xdp_md *ctx)
{
	struct iphdr *ip = ipv4_header(ctx);
	__u32 protocol = ip ? ip->protocol : 0;
	struct totals *totals = bpf_map_lookup_elem(&protocols, &protocol);

	if (totals) {
		totals->packets++;
		totals->bytes += bpf_xdp_get_buff_len(ctx);
	}
	return verdict;
}
