/* BPF's division by zero gives zero, where LLVM's is undefined. */
// check: icmp eq
// check: udiv

SEC("xdp") int test(struct xdp_md *ctx)
{
	return ctx->ingress_ifindex / ctx->rx_queue_index;
}
