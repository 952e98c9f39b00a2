/* Drops IPv4 from blocked sources, and shows DNS queries to the application, which does the blocking. */
#include "common.h"

struct {
	__uint(type, BPF_MAP_TYPE_LRU_HASH);
	__uint(max_entries, 65536);
	__type(key, __be32);
	__type(value, __u64);
} blocked SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_XSKMAP);
	__uint(max_entries, 256);
	__type(key, __u32);
	__type(value, __u32);
} queries SEC(".maps");

SEC("xdp")
int dns_guard(struct xdp_md *ctx)
{
	struct iphdr *ip = ipv4_header(ctx);
	if (!ip)
		return XDP_PASS;

	__u64 *hits = bpf_map_lookup_elem(&blocked, &ip->saddr);
	if (hits) {
		__sync_fetch_and_add(hits, 1);
		return XDP_DROP;
	}
	struct ports *ports = transport_ports(ctx, ip);
	if (!ports || ip->protocol != IPPROTO_UDP || ports->dest != bpf_htons(53))
		return XDP_PASS;
	return bpf_redirect_map(&queries, ctx->rx_queue_index, XDP_PASS);
}
