/* Nearly all of its time is on the marked line. */
#include "common.h"

const volatile __u32 rounds = 500;

SEC("xdp")
int hot_loop(struct xdp_md *ctx)
{
	__u64 *word = packet_start(ctx);
	if ((void *)(word + 2) > packet_end(ctx))
		return XDP_ABORTED;

	__u64 mixed = word[0] | 1;
	for (__u32 i = 0; i < rounds; i++)
		mixed = (mixed * mixed + i) * mixed; /* hot */
	word[1] = mixed;
	return XDP_DROP;
}
