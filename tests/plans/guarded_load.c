/* A load that only an earlier guard makes safe keeps that guard in the stage. One frame in 256 would load from null. */
// check: stage 1:
// nextln: bpf_map_lookup_elem(counters)

struct tunnel {
	__u32 unused[2], salt;
};
MAP(tunnels, HASH, __u32, struct tunnel, 16, 0);
MAP(counters, ARRAY, __u32, __u64, 1 << 14, 0);

PROGRAM(fill)
{
	return bpf_map_update_elem(&tunnels, &(__u32){0}, &(struct tunnel){}, 0);
}

SEC("xdp") int test(struct xdp_md *ctx)
{
	__u8 *bytes = packet_start(ctx);
	if ((void *)(bytes + 32) > packet_end(ctx))
		return XDP_DROP;
	__u64 is_tunnel = OPAQUE(bytes[14] == 0);
	__u32 id = is_tunnel, key = *(__u16 *)(bytes + 16) % (1 << 14);
	struct tunnel *tunnel = bpf_map_lookup_elem(&tunnels, &id);

	if (is_tunnel) {
		if (!tunnel)
			return XDP_PASS;
	}
	if (bytes[15] & 1) {
		if (is_tunnel)
			key ^= tunnel->salt;
	}
	__u64 *counter = bpf_map_lookup_elem(&counters, &key);
	return counter && ++*counter ? XDP_TX : XDP_DROP;
}
