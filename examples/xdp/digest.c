/* Drops frames whose payload has a known digest. Its time goes into one loop over 1,400 bytes. */
#include "common.h"

#define PAYLOAD_START 42
#define PAYLOAD_WORDS 350

struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(max_entries, 4096);
	__type(key, __u32);
	__type(value, __u64);
} known SEC(".maps");

SEC("xdp")
int digest(struct xdp_md *ctx)
{
	const __u32 *words = packet_start(ctx) + PAYLOAD_START;
	if ((void *)(words + PAYLOAD_WORDS) > packet_end(ctx))
		return XDP_PASS;

	/* Each word is mixed with its position, so the order matters though the sum has none. */
	__u32 sum = 0;
	for (__u32 i = 0; i < PAYLOAD_WORDS; i++) {
		__u32 mixed = (words[i] ^ i) * 0x9e3779b1;
		sum += mixed ^ mixed >> 15;
	}

	__u64 *hits = bpf_map_lookup_elem(&known, &sum);
	if (!hits)
		return XDP_PASS;
	__sync_fetch_and_add(hits, 1);
	return XDP_DROP;
}
