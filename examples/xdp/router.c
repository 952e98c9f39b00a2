/* An IPv4 router on one link: the longest prefix picks the next hop. */
#include "common.h"

struct prefix {
	__u32 length;
	__be32 addr;
};

struct {
	__uint(type, BPF_MAP_TYPE_LPM_TRIE);
	__uint(max_entries, 1 << 20);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__type(key, struct prefix);
	__type(value, __u32);
} routes SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, 256);
	__type(key, __u32);
	__type(value, __u8[ETH_ALEN]);
} next_hops SEC(".maps");

SEC("xdp")
int router(struct xdp_md *ctx)
{
	struct ethhdr *eth = packet_start(ctx);
	struct iphdr *ip = ipv4_header(ctx);
	if (!ip || ip->ttl <= 1)
		return XDP_PASS;

	struct prefix destination = {32, ip->daddr};
	__u32 *hop = bpf_map_lookup_elem(&routes, &destination);
	__u8 *mac = hop ? bpf_map_lookup_elem(&next_hops, hop) : NULL;
	if (!mac)
		return XDP_DROP;

	ip->check = patch_checksum(ip->check, bpf_htons(0x100), 0);
	ip->ttl--;
	__builtin_memcpy(eth->h_source, eth->h_dest, ETH_ALEN);
	__builtin_memcpy(eth->h_dest, mac, ETH_ALEN);
	return XDP_TX;
}
