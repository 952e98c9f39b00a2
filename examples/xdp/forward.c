/*
 * Forwards IPv4 by the kernel's routes, between the interfaces in `ports`. All else goes to the
 * host, which also finds the neighbours.
 */
#include "common.h"

#define AF_INET 2

/* Keyed by the interface's index. */
struct {
	__uint(type, BPF_MAP_TYPE_DEVMAP_HASH);
	__uint(max_entries, 64);
	__type(key, __u32);
	__type(value, __u32);
} ports SEC(".maps");

SEC("xdp.frags")
int forward(struct xdp_md *ctx)
{
	struct ethhdr *eth = packet_start(ctx);
	struct iphdr *ip = ipv4_header(ctx);
	if (!ip || ip->ttl <= 1)
		return XDP_PASS;

	struct bpf_fib_lookup route = {
		.family = AF_INET,
		.tos = ip->tos,
		.l4_protocol = ip->protocol,
		.tot_len = bpf_ntohs(ip->tot_len),
		.ipv4_src = ip->saddr,
		.ipv4_dst = ip->daddr,
		.ifindex = ctx->ingress_ifindex,
	};
	if (bpf_fib_lookup(ctx, &route, sizeof(route), 0) != BPF_FIB_LKUP_RET_SUCCESS)
		return XDP_PASS;
	if (bpf_redirect_map(&ports, route.ifindex, XDP_PASS) != XDP_REDIRECT)
		return XDP_PASS;

	ip->check = patch_checksum(ip->check, bpf_htons(0x100), 0);
	ip->ttl--;
	__builtin_memcpy(eth->h_source, route.smac, ETH_ALEN);
	__builtin_memcpy(eth->h_dest, route.dmac, ETH_ALEN);
	return XDP_REDIRECT;
}
