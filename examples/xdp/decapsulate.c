/* A backend's side of the load balancer: takes the packet out of IPIP, and hands it to the host. */
#include "common.h"

SEC("xdp")
int decapsulate(struct xdp_md *ctx)
{
	struct ethhdr *eth = packet_start(ctx);
	struct iphdr *outer = ipv4_header(ctx);
	if (!outer || outer->protocol != IPPROTO_IPIP || outer->ihl != 5)
		return XDP_PASS;

	__builtin_memcpy((void *)eth + sizeof(*outer), eth, sizeof(*eth));
	return bpf_xdp_adjust_head(ctx, sizeof(*outer)) ? XDP_DROP : XDP_PASS;
}
