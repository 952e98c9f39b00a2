/* A short loop is unrolled, and each round's lookup is prefetched. A long one stays a loop. */
// check: 100.0% of 2000 packets
// check: a loop at
// check: stage 1:
// nextln: bpf_map_lookup_elem(words)
// nextln: bpf_map_lookup_elem(words)
// nextln: bpf_map_lookup_elem(words)
// nextln: stage 2: the paths

MAP(words, HASH, __u32, __u32, 100000, 0);
__u64 total;

PROGRAM(fill)
{
	for (int index = 0; index < 3; index++)
		bpf_map_update_elem(&words, &a.w[index], &a.w[7], 0);
	return XDP_PASS;
}

SEC("xdp") int test(struct xdp_md *ctx)
{
	__u32 *word = packet_start(ctx), sum = 0;

#pragma nounroll
	for (int index = 0; index < 3 && (void *)(word + 1) <= packet_end(ctx); index++) {
		__u32 *value = bpf_map_lookup_elem(&words, word++);
		if (!value)
			return XDP_DROP;
		sum += *value;
	}
#pragma nounroll
	for (int round = 0; round < 100; round++)
		sum = sum * sum + round;
	total += sum;
	return XDP_TX;
}
