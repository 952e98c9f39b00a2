/* A key that comes from an earlier lookup goes in the next stage, and an independent one does not. */
// check: 100.0% of 2000 packets
// check: stage 1:
// nextln: the entry, of bpf_map_lookup_elem(flows)
// nextln: the nodes, then the entry, of bpf_map_lookup_elem(routes)
// nextln: stage 2:
// nextln: the element of bpf_map_lookup_elem(counters)
// nextln: stage 3: the paths

MAP(flows, LRU_HASH, __u64, __u32, 100000, 0);
MAP(counters, ARRAY, __u32, __u64, 1 << 14, 0);
MAP(routes, LPM_TRIE, __u64, __u32, 10000, BPF_F_NO_PREALLOC);

PROGRAM(fill)
{
	bpf_map_update_elem(&flows, &a.q[0], &(__u32){a.w[2] % (1 << 14)}, 0);
	return bpf_map_update_elem(&routes, &(__u32[]){28, a.w[3]}, &a.w[4], 0);
}

static __noinline __u32 *route(__u32 address)
{
	return bpf_map_lookup_elem(&routes, &(__u32[]){32, address});
}

PROGRAM(test)
{
	__u32 *index = bpf_map_lookup_elem(&flows, &a.q[0]), *hop;
	__u64 *counter = index ? bpf_map_lookup_elem(&counters, index) : NULL;

	if (!counter || !(hop = route(a.w[3])))
		return XDP_DROP;
	*counter += *hop;
	return XDP_TX;
}
