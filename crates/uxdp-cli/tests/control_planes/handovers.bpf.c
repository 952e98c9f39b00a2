/* For handovers.c: a slow count in an inner map, and a report that says if it was accepted. */
#include "common.h"

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY_OF_MAPS);
	__uint(max_entries, 1);
	__type(key, __u32);
	__array(values, struct {
		__uint(type, BPF_MAP_TYPE_ARRAY);
		__uint(max_entries, 1);
		__type(key, __u32);
		__type(value, __u64);
	});
} outer SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_RINGBUF);
	__uint(max_entries, 4096);
} events SEC(".maps");

static long dawdle(__u32 index, void *unused)
{
	return bpf_ktime_get_ns() == 0;
}

SEC("xdp")
int count(struct xdp_md *ctx)
{
	__u32 zero = 0;
	void *inner = bpf_map_lookup_elem(&outer, &zero);
	__u64 *count = inner ? bpf_map_lookup_elem(inner, &zero) : NULL;

	bpf_loop(200000, dawdle, NULL, 0);
	return count ? ++*count > 0 : 0;
}

SEC("xdp")
int report(struct xdp_md *ctx)
{
	__u64 event = 0;

	return !bpf_ringbuf_output(&events, &event, sizeof(event), 0);
}
