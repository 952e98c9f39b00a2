/* Sends one UDP port to the application, and all else to the host. */
#include "common.h"

#include <linux/ipv6.h>

struct {
	__uint(type, BPF_MAP_TYPE_XSKMAP);
	__uint(max_entries, 256);
	__type(key, __u32);
	__type(value, __u32);
} xsks SEC(".maps");

const volatile __u16 port = 443;

/* The ports of a plain UDP datagram of either IP version, or NULL. */
static __always_inline struct ports *udp_ports(const struct xdp_md *ctx)
{
	struct iphdr *ip = ipv4_header(ctx);
	if (ip)
		return ip->protocol == IPPROTO_UDP ? transport_ports(ctx, ip) : NULL;

	struct ethhdr *eth = packet_start(ctx);
	struct ipv6hdr *ipv6 = (void *)(eth + 1);
	struct ports *ports = (void *)(ipv6 + 1);
	if ((void *)(ports + 1) > packet_end(ctx) || eth->h_proto != bpf_htons(ETH_P_IPV6))
		return NULL;
	return ipv6->nexthdr == IPPROTO_UDP ? ports : NULL;
}

SEC("xdp")
int gateway(struct xdp_md *ctx)
{
	struct ports *ports = udp_ports(ctx);
	if (!ports || ports->dest != bpf_htons(port))
		return XDP_PASS;
	return bpf_redirect_map(&xsks, ctx->rx_queue_index, XDP_PASS);
}
