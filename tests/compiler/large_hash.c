/* A lookup in a large table gets both prefetch passes, and they store nothing in the map. */
// check: @uxdp_burst
// check: store volatile
// check: define void @uxdp_scout
// not: store volatile
// check: @llvm.prefetch
// not: store volatile

MAP(flows, HASH, __u64, __u64, 1000000, 0);

SEC("xdp") int test(struct xdp_md *ctx)
{
	__u64 key = 0, *packets;

	bpf_xdp_load_bytes(ctx, 26, &key, sizeof(key));
	if ((packets = bpf_map_lookup_elem(&flows, &key)))
		++*packets;
	return XDP_PASS;
}
