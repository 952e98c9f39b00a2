/* Sends every frame back where it came from. */
#include "common.h"

SEC("xdp")
int macswap(struct xdp_md *ctx)
{
	struct ethhdr *eth = packet_start(ctx);

	if ((void *)(eth + 1) > packet_end(ctx))
		return XDP_DROP;
	swap_macs(eth);
	return XDP_TX;
}
