/* A stage leaves long loops and `bpf_loop` out. It serves the lookups behind them whose keys they do not write. */
// check: 100.0% of 2000 packets
// check: a loop at
// nextln: a loop at
// check: stage 1:
// nextln: bpf_map_lookup_elem(by_packet)
// nextln: stage 2: the paths

MAP(by_packet, HASH, __u32, __u32, 100000, 0);
MAP(by_loop, HASH, __u32, __u32, 100000, 0);
MAP(by_callback, HASH, __u32, __u32, 100000, 0);

PROGRAM(fill)
{
	bpf_map_update_elem(&by_packet, &a.w[0], &a.w[7], 0);
	bpf_map_update_elem(&by_loop, &a.w[1], &a.w[7], 0);
	bpf_map_update_elem(&by_callback, &a.w[2], &a.w[7], 0);
	return XDP_PASS;
}

static long stir(__u32 round, __u32 *key)
{
	*key = *key * 33 + round;
	return 0;
}

SEC("xdp") int test(struct xdp_md *ctx)
{
	__u32 *word = packet_start(ctx);

	if ((void *)(word + 3) > packet_end(ctx))
		return XDP_DROP;
	__u32 squared = word[1], stirred = word[2];
#pragma nounroll
	for (int round = 0; round < 100; round++)
		squared = squared * squared + squared + round;
	bpf_loop(50, stir, &stirred, 0);

	__u32 *value = bpf_map_lookup_elem(&by_packet, word);
	if (!value)
		return XDP_DROP;
	word[0] = *value;
	if (bpf_map_lookup_elem(&by_loop, &squared) || bpf_map_lookup_elem(&by_callback, &stirred))
		return XDP_PASS;
	return XDP_TX;
}
