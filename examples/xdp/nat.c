/*
 * Source NAT for TCP and UDP, with a connection table. It shows the outbound direction only: a
 * new flow takes the next public address and port.
 */
#include "common.h"

#define TCP_CHECKSUM 16
#define UDP_CHECKSUM 6
#define FIRST_PORT 1024
#define PORTS (65536 - FIRST_PORT)

struct binding {
	__be32 addr;
	__be16 port;
	__u16 unused;
	__u64 packets;
};

struct {
	__uint(type, BPF_MAP_TYPE_LRU_HASH);
	__uint(max_entries, 1 << 20);
	__type(key, struct flow);
	__type(value, struct binding);
} connections SEC(".maps");

const volatile __be32 first_public = bpf_htonl(0xc6336400);
const volatile __u32 public_addresses = 256;
__u64 bindings_made;

static __always_inline struct binding new_binding(void)
{
	__u64 number = __sync_fetch_and_add(&bindings_made, 1);

	return (struct binding){
		.addr = bpf_htonl(bpf_ntohl(first_public) + number / PORTS % public_addresses),
		.port = bpf_htons(FIRST_PORT + number % PORTS),
		.packets = 1,
	};
}

SEC("xdp")
int nat(struct xdp_md *ctx)
{
	struct ethhdr *eth = packet_start(ctx);
	struct iphdr *ip = ipv4_header(ctx);
	struct ports *ports = ip ? transport_ports(ctx, ip) : NULL;
	if (!ports)
		return XDP_PASS;
	__u16 *checksum = (void *)ports + (ip->protocol == IPPROTO_TCP ? TCP_CHECKSUM : UDP_CHECKSUM);
	if ((void *)(checksum + 1) > packet_end(ctx))
		return XDP_DROP;

	struct flow flow = flow_of(ip, ports);
	struct binding made, *binding = bpf_map_lookup_elem(&connections, &flow);
	if (binding) {
		binding->packets++;
		made = *binding;
	} else {
		made = new_binding();
		if (bpf_map_update_elem(&connections, &flow, &made, BPF_NOEXIST))
			return XDP_DROP;
	}

	/* To UDP, zero means that there is no checksum. */
	if (*checksum || flow.protocol == IPPROTO_TCP)
		*checksum = patch_checksum(patch_checksum(*checksum, flow.saddr, made.addr), flow.sport, made.port) ?: 0xffff;
	ip->check = patch_checksum(ip->check, flow.saddr, made.addr);
	ip->saddr = made.addr;
	ports->source = made.port;
	swap_macs(eth);
	return XDP_TX;
}
