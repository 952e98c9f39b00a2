/*
 * A stateful firewall. A packet of a known connection goes on at once. Any other must come from a
 * network that is not denied and go to an open service, and then starts a connection.
 */
#include "common.h"

struct connection {
	__u64 packets;
	__u64 bytes;
};

struct prefix {
	__u32 length;
	__be32 addr;
};

struct service {
	__be32 addr;
	__be16 port;
	__u16 protocol;
};

enum outcome { ESTABLISHED, OPENED, REFUSED, OUTCOMES };

struct {
	__uint(type, BPF_MAP_TYPE_LRU_HASH);
	__uint(max_entries, 100000);
	__type(key, struct flow);
	__type(value, struct connection);
} connections SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_LPM_TRIE);
	__uint(max_entries, 65536);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__type(key, struct prefix);
	__type(value, __u8);
} denied SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(max_entries, 1024);
	__type(key, struct service);
	__type(value, __u8);
} services SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
	__uint(max_entries, OUTCOMES);
	__type(key, __u32);
	__type(value, __u64);
} outcomes SEC(".maps");

static __always_inline int count(__u32 outcome)
{
	__u64 *packets = bpf_map_lookup_elem(&outcomes, &outcome);

	if (packets)
		++*packets;
	return outcome == REFUSED ? XDP_DROP : XDP_TX;
}

SEC("xdp")
int conntrack(struct xdp_md *ctx)
{
	struct iphdr *ip = ipv4_header(ctx);
	struct ports *ports = ip ? transport_ports(ctx, ip) : NULL;
	if (!ports)
		return XDP_PASS;

	struct flow flow = flow_of(ip, ports);
	struct connection *known = bpf_map_lookup_elem(&connections, &flow);
	if (known) {
		known->packets++;
		known->bytes += bpf_ntohs(ip->tot_len);
		return count(ESTABLISHED);
	}

	struct prefix source = {32, flow.saddr};
	struct service service = {flow.daddr, flow.dport, flow.protocol};
	if (bpf_map_lookup_elem(&denied, &source) || !bpf_map_lookup_elem(&services, &service))
		return count(REFUSED);
	struct connection new = {1, bpf_ntohs(ip->tot_len)};
	bpf_map_update_elem(&connections, &flow, &new, BPF_NOEXIST);
	return count(OPENED);
}
