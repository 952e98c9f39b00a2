/* Drops IPv4 from blocked sources and to closed ports, and counts the hits of each rule. */
#include "common.h"

struct service {
	__be16 port;
	__u16 protocol;
};

struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(max_entries, 65536);
	__type(key, __be32);
	__type(value, __u64);
} blocked SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_PERCPU_HASH);
	__uint(max_entries, 1024);
	__type(key, struct service);
	__type(value, __u64);
} closed SEC(".maps");

const volatile _Bool drop_fragments;
__u64 fragments_dropped;

SEC("xdp")
int firewall(struct xdp_md *ctx)
{
	struct iphdr *ip = ipv4_header(ctx);
	if (!ip)
		return XDP_PASS;

	__be32 source = ip->saddr;
	__u64 *hits = bpf_map_lookup_elem(&blocked, &source);
	if (hits) {
		__sync_fetch_and_add(hits, 1);
		return XDP_DROP;
	}
	if (drop_fragments && ip->frag_off & bpf_htons(IP_FRAGMENT_BITS)) {
		__sync_fetch_and_add(&fragments_dropped, 1);
		return XDP_DROP;
	}

	struct ports *ports = transport_ports(ctx, ip);
	if (!ports)
		return XDP_PASS;
	struct service service = {ports->dest, ip->protocol};
	hits = bpf_map_lookup_elem(&closed, &service);
	if (!hits)
		return XDP_PASS;
	++*hits;
	return XDP_DROP;
}
