/* A table that fits the cache gets no prefetch pass. */
// not: @uxdp_scout
// check: @uxdp_burst
// not: @uxdp_scout

MAP(ports, HASH, __u32, __u32, 16, 0);

SEC("xdp") int test(struct xdp_md *ctx)
{
	__u32 key = ctx->ingress_ifindex;

	return bpf_map_lookup_elem(&ports, &key) ? XDP_PASS : XDP_DROP;
}
