/* Another thread may rely on seeing the data before the flag, so the stores keep their order and their number. */
// check: @uxdp_burst
// check: store volatile i64 0,
// check: store volatile i64 7,
// check: store volatile i64 1,

volatile __u64 data, is_ready;

SEC("xdp") int test(struct xdp_md *ctx)
{
	is_ready = 0;
	data = 7;
	is_ready = 1;
	return XDP_DROP;
}
