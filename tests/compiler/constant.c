/* A constant is compiled in, and the code that it turns off goes. */
// not: @bpf_trace_printk
// check: store i32 3,
// not: @bpf_trace_printk

const volatile __u32 is_verbose = 0, verdict = XDP_TX;

SEC("xdp") int test(struct xdp_md *ctx)
{
	if (is_verbose)
		bpf_printk("a frame");
	return verdict;
}
