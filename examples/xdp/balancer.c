/*
 * A layer 4 load balancer with direct server return.
 *
 * A new flow to a service gets its backend from the service's consistent-hashing ring, which the
 * control plane fills. Each core remembers its flows, so they survive changes to the ring. Packets
 * go to the backend inside IPIP, by way of the router that they came from.
 */
#include "common.h"

#define MAX_SERVICES 64
#define MAX_BACKENDS 4096
#define RING_SIZE 4099

struct service {
	__be32 addr;
	__be16 port;
	__u16 protocol;
};

struct totals {
	__u64 packets;
	__u64 bytes;
};

/* The value is the number of the service's ring. */
struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(max_entries, MAX_SERVICES);
	__type(key, struct service);
	__type(value, __u32);
} services SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, MAX_SERVICES * RING_SIZE);
	__type(key, __u32);
	__type(value, __u32);
} rings SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, MAX_BACKENDS);
	__type(key, __u32);
	__type(value, __be32);
} backends SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
	__uint(max_entries, MAX_BACKENDS);
	__type(key, __u32);
	__type(value, struct totals);
} backend_totals SEC(".maps");

/* For a core that has no table of its own in `core_flows`. */
struct flow_table {
	__uint(type, BPF_MAP_TYPE_LRU_HASH);
	__uint(max_entries, 65536);
	__type(key, struct flow);
	__type(value, __u32);
} shared_flows SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY_OF_MAPS);
	__uint(max_entries, 1024);
	__type(key, __u32);
	__array(values, struct flow_table);
} core_flows SEC(".maps");

const volatile __be32 tunnel_source = bpf_htonl(0xc6120001);

static __always_inline __u32 hash_flow(const struct flow *flow)
{
	__u64 hash = ((__u64)flow->saddr << 32 | (__u32)flow->sport << 16 | flow->dport) * 0x9e3779b97f4a7c15;

	return ((hash ^ hash >> 32 ^ flow->daddr) * 0xd6e8feb86659fd93) >> 32;
}

static __always_inline __u32 *choose_backend(struct flow *flow, __u32 ring)
{
	__u32 cpu = bpf_get_smp_processor_id();
	void *flows = bpf_map_lookup_elem(&core_flows, &cpu) ?: &shared_flows;
	__u32 *backend = bpf_map_lookup_elem(flows, flow);

	if (backend)
		return backend;
	__u32 slot = ring * RING_SIZE + hash_flow(flow) % RING_SIZE;
	backend = bpf_map_lookup_elem(&rings, &slot);
	if (backend)
		bpf_map_update_elem(flows, flow, backend, BPF_ANY);
	return backend;
}

static __always_inline int encapsulate(struct xdp_md *ctx, __be32 backend)
{
	if (bpf_xdp_adjust_head(ctx, -(int)sizeof(struct iphdr)))
		return XDP_DROP;

	struct ethhdr *eth = packet_start(ctx), *old = (void *)eth + sizeof(struct iphdr);
	struct iphdr *outer = (void *)(eth + 1), *inner = outer + 1;
	if ((void *)(inner + 1) > packet_end(ctx))
		return XDP_DROP;

	__builtin_memcpy(eth->h_dest, old->h_source, ETH_ALEN);
	__builtin_memcpy(eth->h_source, old->h_dest, ETH_ALEN);
	eth->h_proto = bpf_htons(ETH_P_IP);
	*outer = (struct iphdr){
		.version = 4,
		.ihl = 5,
		.tos = inner->tos,
		.tot_len = bpf_htons(bpf_ntohs(inner->tot_len) + sizeof(*outer)),
		.ttl = 64,
		.protocol = IPPROTO_IPIP,
		.saddr = tunnel_source,
		.daddr = backend,
	};
	outer->check = fold_checksum(bpf_csum_diff(NULL, 0, (__be32 *)outer, sizeof(*outer), 0));
	return XDP_TX;
}

SEC("xdp")
int balancer(struct xdp_md *ctx)
{
	struct iphdr *ip = ipv4_header(ctx);
	struct ports *ports = ip ? transport_ports(ctx, ip) : NULL;
	if (!ports)
		return XDP_PASS;

	struct flow flow = flow_of(ip, ports);
	struct service service = {flow.daddr, flow.dport, flow.protocol};
	__u32 *ring = bpf_map_lookup_elem(&services, &service);
	if (!ring)
		return XDP_PASS;

	__u32 *chosen = choose_backend(&flow, *ring);
	if (!chosen)
		return XDP_DROP;
	__u32 index = *chosen;
	__be32 *backend = bpf_map_lookup_elem(&backends, &index);
	struct totals *totals = bpf_map_lookup_elem(&backend_totals, &index);
	if (!backend || !*backend || !totals)
		return XDP_DROP;
	totals->packets++;
	totals->bytes += bpf_ntohs(ip->tot_len);
	return encapsulate(ctx, *backend);
}
