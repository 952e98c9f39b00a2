/* A lookup in an array is a comparison and an address, with no call. The value is loaded once. */
// not: @bpf_map_lookup_elem
// check: load volatile i32
// not: @bpf_map_lookup_elem

MAP(verdicts, ARRAY, __u32, __u32, 100, 0);

SEC("xdp") int test(struct xdp_md *ctx)
{
	__u32 key = ctx->rx_queue_index, *verdict = bpf_map_lookup_elem(&verdicts, &key);

	return verdict ? *verdict : XDP_ABORTED;
}
