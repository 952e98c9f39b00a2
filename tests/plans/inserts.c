/* A lookup that always misses has only its bucket prefetched, which serves the insert too. */
// check: bpf_map_lookup_elem(flows)
// sameln: 0.0% of the keys were there, begun in stage 1
// nextln: bpf_map_update_elem(flows)
// not: begun
// check: stage 1:
// nextln: prefetch the bucket of bpf_map_lookup_elem(flows)
// nextln: stage 2: the paths

MAP(flows, HASH, __u64, __u32, 100000, 0);

PROGRAM(fill)
{
	return bpf_map_update_elem(&flows, &a.q[1], &a.w[0], 0);
}

PROGRAM(test)
{
	if (bpf_map_lookup_elem(&flows, &a.q[0]))
		return XDP_PASS;
	return bpf_map_update_elem(&flows, &a.q[0], &a.w[2], BPF_NOEXIST) ? XDP_DROP : XDP_TX;
}
