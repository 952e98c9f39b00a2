/* Helpers that read, reshape or steer the frame, in and out of their limits. */

SIZED_MAP(devices, DEVMAP, 4, 8, 4);
SIZED_MAP(device_hash, DEVMAP_HASH, 4, 4, 4);
SIZED_MAP(cpus, CPUMAP, 4, 4, 1);
SIZED_MAP(sockets, XSKMAP, 4, 4, 4);

extern int bpf_xdp_pull_data(struct xdp_md *ctx, __u32 len) __ksym __weak;

static __always_inline int reshape(struct xdp_md *ctx, const union arguments a)
{
	__u8 buffer[64] = {1, 2, 3};

	note(bpf_xdp_adjust_head(ctx, a.s[0] * 2));
	note(bpf_xdp_store_bytes(ctx, a.b[1] * (a.b[2] & 31), (void *)&a, 32));
	note(bpf_xdp_adjust_tail(ctx, a.s[3] * (a.b[4] & 63)));
	note(bpf_xdp_adjust_head(ctx, a.s[5]));
	note(bpf_xdp_adjust_tail(ctx, a.b[6] & 1 ? a.w[2] : a.s[7]));
	note(bpf_xdp_load_bytes(ctx, a.b[12] * (a.b[13] & 31), buffer, (a.b[14] & 31) + 1));
	note(bpf_xdp_load_bytes(ctx, a.w[4] >> 14, buffer + 32, 8));
	note(bpf_csum_diff(NULL, 0, (void *)buffer, sizeof(buffer), 0));
	note(bpf_xdp_get_buff_len(ctx));
	note(packet_end(ctx) - packet_start(ctx));
	note(ctx->ingress_ifindex + 100 * ctx->rx_queue_index);
	return a.b[20] & 1 ? a.b[21] % 6 : a.w[6];
}

PROGRAM(linear)
{
	return reshape(ctx, a);
}

PROGRAM_IN("xdp.frags", fragmented)
{
	return reshape(ctx, a);
}

PROGRAM_IN("xdp.frags", fragmented_pull)
{
	note(bpf_xdp_adjust_tail(ctx, -a.b[2] * 16));
	if (bpf_xdp_pull_data)
		note(bpf_xdp_pull_data(ctx, 3400 + a.b[0] * (1 + (a.b[1] & 3))));
	note(packet_end(ctx) - packet_start(ctx));
	return XDP_TX;
}

PROGRAM(checksums)
{
	__u32 words[64], ones[2] = {-1, 0};

	for (int i = 0; i < 64; i++)
		words[i] = a.w[i & 7] * (a.b[0] & 3 ? i : 0);
	note(bpf_csum_diff(words, 4, words + 1, 4, a.w[1]));
	note(bpf_csum_diff(words, 20, NULL, 0, a.b[1] & 1 ? a.w[2] : 0));
	note(bpf_csum_diff(NULL, 0, words, 255, a.w[2]));
	note(bpf_csum_diff(words, a.b[2], words + 2, a.b[3] & 127, 0));
	note(bpf_csum_diff(ones, 4, ones, 8, 0));
	note(bpf_csum_diff(ones, 8, NULL, 0, -(a.b[4] & 1)));
	note(bpf_csum_diff(NULL, 0, NULL, 0, a.w[3]));
	return XDP_PASS;
}

PROGRAM(redirects)
{
	__u32 key = a.b[0] % 6;
	struct bpf_devmap_val *device = bpf_map_lookup_elem(&devices, &key);
	__u32 *hashed = bpf_map_lookup_elem(&device_hash, &key);

	note(device ? device->ifindex + device->bpf_prog.id : 99);
	note(hashed ? *hashed : 99);
	note(!bpf_map_lookup_elem(&sockets, &key));
	note(bpf_redirect(key, RARELY(a.b[1])));
	note(bpf_redirect(key, 0));
	note(bpf_redirect_map(&devices, key, a.b[2] & 63));
	note(bpf_redirect_map(&device_hash, key, a.b[2] & 63));
	note(bpf_redirect_map(&cpus, key, a.b[2] & 15));
	note(bpf_redirect_map(&sockets, key, XDP_TX));
	return bpf_redirect_map(&devices, key, XDP_DROP);
}

PROGRAM(machine)
{
	__u32 mtu = a.b[0] & 1 ? 0 : a.w[1] >> 15;

	note(bpf_check_mtu(ctx, a.b[1] & 1 ? a.b[2] & 1 : 99999, &mtu, a.s[3] * 1000, RARELY(a.b[8])));
	note(mtu);
	note(bpf_get_numa_node_id());
	return bpf_get_smp_processor_id();
}
