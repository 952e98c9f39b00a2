/* A control plane on a libbpf skeleton. usage: skeleton INTERFACE EVENTS */
#include <err.h>
#include <net/if.h>
#include <stdio.h>
#include <stdlib.h>

#include "monitor.skel.h"

static int received, sampled;

static int on_event(void *context, void *data, size_t size)
{
	const __u32 *event = data;

	printf("event %u %u\n", event[0], event[1]);
	received++;
	return 0;
}

static void on_sample(void *context, int cpu, void *data, __u32 size)
{
	__u64 hits;

	/* The key lies in the perf buffer. */
	if (bpf_map__lookup_elem(context, data, sizeof(__u32), &hits, sizeof(hits), 0))
		err(1, "lookup of a sample");
	sampled++;
}

int main(int argc, char **argv)
{
	struct monitor *skeleton = monitor__open();
	__u32 tag = 7, zero = 0;
	__u64 hits = 0, total = 0, each[libbpf_num_possible_cpus()];

	setlinebuf(stdout);
	if (!skeleton)
		err(1, "open");
	skeleton->rodata->ether_type = 0x88b5;
	if (monitor__load(skeleton))
		err(1, "load");
	skeleton->data->step = 10;
	if (bpf_map__update_elem(skeleton->maps.blocked, &tag, sizeof(tag), &hits, sizeof(hits), BPF_NOEXIST))
		err(1, "update");
	struct ring_buffer *ring = ring_buffer__new(bpf_map__fd(skeleton->maps.events), on_event, NULL, NULL);
	struct perf_buffer *perf = perf_buffer__new(bpf_map__fd(skeleton->maps.samples), 8, on_sample, NULL,
						    skeleton->maps.blocked, NULL);
	if (!ring || !perf || !bpf_program__attach_xdp(skeleton->progs.monitor, if_nametoindex(argv[1])))
		err(1, "attach");
	puts("ready");

	while (received < atoi(argv[2]))
		if (ring_buffer__poll(ring, 20000) <= 0)
			errx(1, "no event");
	if (bpf_map__lookup_elem(skeleton->maps.blocked, &tag, sizeof(tag), &hits, sizeof(hits), 0) ||
	    bpf_map__lookup_elem(skeleton->maps.bytes, &zero, sizeof(zero), each, sizeof(each), 0))
		err(1, "lookup");
	while (sampled < hits)
		if (perf_buffer__poll(perf, 20000) <= 0)
			errx(1, "no sample");
	for (int cpu = 0; cpu < libbpf_num_possible_cpus(); cpu++)
		total += each[cpu];
	printf("seen %llu, blocked %llu, bytes %llu\n", skeleton->bss->seen, hits, total);
	getchar();
	return 0;
}
