/* Reports each frame of one EtherType by its first byte, and drops those that a map names. */
#include "common.h"

struct event {
	__u32 tag;
	__u32 size;
};

struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(max_entries, 16);
	__type(key, __u32);
	__type(value, __u64);
} blocked SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
	__uint(max_entries, 1);
	__type(key, __u32);
	__type(value, __u64);
} bytes SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_RINGBUF);
	__uint(max_entries, 1 << 16);
} events SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_PERF_EVENT_ARRAY);
	__uint(key_size, 4);
	__uint(value_size, 4);
} samples SEC(".maps");

const volatile __u16 ether_type = 0;
__u64 step = 1;
__u64 seen;

SEC("xdp")
int monitor(struct xdp_md *ctx)
{
	struct ethhdr *eth = packet_start(ctx);
	__u8 *tag = (void *)(eth + 1);
	if ((void *)(tag + 1) > packet_end(ctx) || eth->h_proto != bpf_htons(ether_type))
		return XDP_PASS;

	struct event event = {*tag, bpf_xdp_get_buff_len(ctx)};
	__u32 zero = 0;
	__u64 *total = bpf_map_lookup_elem(&bytes, &zero), *hits = bpf_map_lookup_elem(&blocked, &event.tag);
	if (total)
		*total += event.size;
	__sync_fetch_and_add(&seen, step);
	if (hits) {
		__sync_fetch_and_add(hits, 1);
		bpf_perf_event_output(ctx, &samples, BPF_F_CURRENT_CPU, &event, sizeof(event));
	}
	bpf_ringbuf_output(&events, &event, sizeof(event), 0);
	return hits ? XDP_DROP : XDP_PASS;
}
