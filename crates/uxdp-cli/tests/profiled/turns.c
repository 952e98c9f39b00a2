/* Byte 14 of a frame chooses its way, and byte 15 how often a loop goes round. The marks name lines for the tests. */
#include "common.h"

struct alarm {
	struct bpf_timer timer;
};

struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(max_entries, 8);
	__type(key, __u32);
	__type(value, __u64);
} known SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, 1);
	__type(key, __u32);
	__type(value, struct alarm);
} alarms SEC(".maps");

__u64 steps, rings;

SEC("xdp")
int second(struct xdp_md *ctx)
{
	return XDP_TX; /* second */
}

struct {
	__uint(type, BPF_MAP_TYPE_PROG_ARRAY);
	__uint(max_entries, 2);
	__type(key, __u32);
	__array(values, int(struct xdp_md *));
} next SEC(".maps") = { .values = { second } };

static long step(__u32 index, void *unused)
{
	steps++; /* step */
	return 0;
}

static int ring(void *map, __u32 *key, struct alarm *alarm)
{
	rings++; /* ring */
	bpf_timer_start(&alarm->timer, 1000000, 0);
	return 0;
}

static __noinline int set_alarm(void)
{
	__u32 zero = 0;
	struct alarm *alarm = bpf_map_lookup_elem(&alarms, &zero);
	if (alarm && !bpf_timer_init(&alarm->timer, &alarms, 1) && !bpf_timer_set_callback(&alarm->timer, ring))
		bpf_timer_start(&alarm->timer, 0, 0);
	return XDP_DROP;
}

SEC("xdp")
int turns(struct xdp_md *ctx)
{
	__u8 *bytes = packet_start(ctx);
	if ((void *)(bytes + 16) > packet_end(ctx))
		return XDP_ABORTED;

	__u32 key = bytes[14];
	if (key >= 100) { /* high */
		bpf_tail_call(ctx, &next, key - 100);
		return set_alarm(); /* failed */
	}
	bpf_loop(bytes[15], step, NULL, 0);
	__u64 *hits = bpf_map_lookup_elem(&known, &key); /* lookup */
	if (!hits)
		return XDP_PASS;
	if (*hits == 42)
		bpf_map_delete_elem(&known, &key); /* never */
	return XDP_DROP;
}
