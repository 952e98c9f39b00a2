/* Does with each test frame what the frame says, and writes into it what it saw. Other traffic passes. */
#include "common.h"

#define TEST_PORT 7777

enum command { DROP, PASS, TX, REDIRECT, ENCAPSULATE, TAG_TWICE, SHRINK, GROW_AND_PASS };

/* The start of a test frame's UDP payload. */
struct order {
	__u8 command;
	__u8 tags_seen;
	__u16 length_seen;
	__u32 target;
};

/* Adds or removes bytes after the addresses. Those that are added are copies of `filler`. */
static __always_inline long move_head(struct xdp_md *ctx, const int added, __u32 filler)
{
	__u32 start[8] = {0, 0, 0, filler, filler, filler, filler, filler};

	return bpf_xdp_load_bytes(ctx, 0, start, 12) || bpf_xdp_adjust_head(ctx, -added) ||
	       bpf_xdp_store_bytes(ctx, 0, start, added > 0 ? 12 + added : 12);
}

static __always_inline int send_back(struct xdp_md *ctx, long error)
{
	struct ethhdr *eth = packet_start(ctx);

	if (error || (void *)(eth + 1) > packet_end(ctx))
		return XDP_ABORTED;
	swap_macs(eth);
	return XDP_TX;
}

SEC(SECTION) int obey(struct xdp_md *ctx)
{
	__u32 at = 12, tags = 0, target;
	__be16 type = 0, port = 0;
	struct order order;

	for (; tags < 3; tags++, at += 4) {
		bpf_xdp_load_bytes(ctx, at, &type, 2);
		if (type != bpf_htons(ETH_P_8021Q) && type != bpf_htons(ETH_P_8021AD))
			break;
	}
	if (type != bpf_htons(ETH_P_IP) && type != bpf_htons(ETH_P_IPV6))
		return XDP_PASS;
	at += type == bpf_htons(ETH_P_IP) ? 2 + 20 : 2 + 40;
	bpf_xdp_load_bytes(ctx, at + 2, &port, 2);
	if (port != bpf_htons(TEST_PORT) || bpf_xdp_load_bytes(ctx, at + 8, &order, sizeof(order)))
		return XDP_PASS;

	/* Interface indices differ between runs. */
	target = order.target;
	order = (struct order){order.command, tags, bpf_xdp_get_buff_len(ctx), 0};
	bpf_xdp_store_bytes(ctx, at + 8, &order, sizeof(order));
	switch (order.command) {
	case PASS:
		return XDP_PASS;
	case TX:
		return send_back(ctx, 0);
	case REDIRECT:
		return bpf_redirect(target, 0);
	case ENCAPSULATE:
		return send_back(ctx, move_head(ctx, 20, bpf_htonl(0x88b50000)));
	case TAG_TWICE:
		return send_back(ctx, move_head(ctx, 8, bpf_htonl(0x81000005)));
	case SHRINK:
		return send_back(ctx, move_head(ctx, 4, bpf_htonl(0x88b50000)) || bpf_xdp_adjust_tail(ctx, -30));
	case GROW_AND_PASS:
		return move_head(ctx, 20, bpf_htonl(0x88b50000)) || bpf_xdp_adjust_tail(ctx, 10) ? XDP_ABORTED : XDP_PASS;
	default:
		return XDP_DROP;
	}
}
