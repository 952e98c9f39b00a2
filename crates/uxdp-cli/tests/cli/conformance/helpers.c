/* Calls the helpers that some kernels are built to refuse, with arguments from frames of noise. */
#include "common.h"

extern int bpf_dynptr_from_xdp(struct xdp_md *, __u64, struct bpf_dynptr *) __ksym;
extern void *bpf_dynptr_slice_rdwr(const struct bpf_dynptr *, __u32, void *, __u32) __ksym;

/* Grows and shrinks the metadata, fills it, and moves the head under it. The frame gets each result. */
SEC("xdp") int metadata(struct xdp_md *ctx)
{
	__s8 dice[6] = {}, results[8] = {};
	__u32 *meta;

	bpf_xdp_load_bytes(ctx, 0, dice, sizeof(dice));
	results[0] = bpf_xdp_adjust_meta(ctx, -(dice[0] & 0x3c) - (dice[1] & 1));
	meta = (void *)(long)ctx->data_meta;
	if ((void *)(meta + 1) <= packet_start(ctx))
		*meta = 0x01020304;
	results[1] = bpf_xdp_adjust_head(ctx, (dice[2] & 15) - 8);
	meta = (void *)(long)ctx->data_meta;
	if ((void *)(meta + 1) <= packet_start(ctx))
		results[2] = *meta == 0x01020304;
	results[3] = bpf_xdp_adjust_meta(ctx, 2 * (dice[3] & ~1));
	results[4] = bpf_xdp_adjust_meta(ctx, dice[4]);
	results[5] = (__u32)(packet_start(ctx) - (void *)(long)ctx->data_meta);
	bpf_xdp_store_bytes(ctx, 12, results, sizeof(results));
	/* A test run returns the metadata before the frame, so it is given a known size and content. */
	bpf_xdp_adjust_meta(ctx, (__u8)results[5]);
	return XDP_TX;
}

/* Writes through a slice at any offset, within the frame or beyond it. */
SEC("xdp") int slices(struct xdp_md *ctx)
{
	__u8 offset = 0, buffer[6] = {}, *slice;
	struct bpf_dynptr frame;

	bpf_xdp_load_bytes(ctx, 0, &offset, 1);
	bpf_dynptr_from_xdp(ctx, 0, &frame);
	slice = bpf_dynptr_slice_rdwr(&frame, offset, buffer, sizeof(buffer));
	if (!slice)
		return XDP_DROP;
	slice[0] ^= slice[5];
	slice[5] = slice == buffer;
	return XDP_PASS;
}
