/*
 * What the DPDK baselines share: the loop of `uxdp run --repeat`, and a reader for the workloads' files.
 * Each burst is 64 fresh copies of the capture's next frames, in buffers that lie as uxdp's do.
 *
 * usage: BASELINE WORKLOAD_DIR SECONDS
 */
#pragma once

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include <rte_cycles.h>
#include <rte_eal.h>
#include <rte_ether.h>
#include <rte_ip.h>
#include <rte_malloc.h>
#include <rte_memory.h>
#include <rte_prefetch.h>

#define BURST 64
#define FRAME_SIZE 64
#define STRIDE (4096 + 64)
#define HEADROOM 256
#define READ_AHEAD 32
#define HEAP_SIZE (512 << 20)

enum verdict { DROP, PASS, TX, VERDICTS };

struct frame {
	uint8_t *data;
	uint32_t len;
	enum verdict verdict;
};

/* The baseline's own parts. */
static void set_up(int socket);
static void add_entry(const char *map, const uint8_t *key, const uint8_t *value);
static void process(struct frame *frames, unsigned count);

static inline struct rte_ipv4_hdr *ipv4_header(const struct frame *frame)
{
	const struct rte_ether_hdr *eth = (void *)frame->data;
	struct rte_ipv4_hdr *ip = (void *)(eth + 1);

	if (frame->len < sizeof(*eth) + sizeof(*ip) || eth->ether_type != RTE_BE16(RTE_ETHER_TYPE_IPV4) || ip->ihl < 5)
		return NULL;
	return ip;
}

/* A checksum after up to 32 bits of what it covers have changed (RFC 1624). */
static inline uint16_t patch_checksum(uint16_t checksum, uint32_t before, uint32_t after)
{
	uint64_t sum = (uint64_t)(uint16_t)~checksum + (uint32_t)~before + after;
	uint32_t half = (sum + (sum << 32 | sum >> 32)) >> 32;

	return ~((half + (half << 16 | half >> 16)) >> 16);
}

static FILE *open_in(const char *folder, const char *name)
{
	char path[4096];
	FILE *file;

	snprintf(path, sizeof(path), "%s/%s", folder, name);
	if (!(file = fopen(path, "r")))
		rte_exit(1, "cannot read %s\n", path);
	return file;
}

/* `workload` starts each map on a line of its own, and has one entry on each line after that. */
static void read_state(FILE *file)
{
	char line[256], map[32] = "", text[2][65];
	uint8_t bytes[2][32];

	while (fgets(line, sizeof(line), file)) {
		if (sscanf(line, "{\"key\": \"%64[0-9a-f]\", \"value\": \"%64[0-9a-f]", text[0], text[1]) != 2) {
			sscanf(line + (line[0] == '{'), "\"%31[a-z_]", map);
			continue;
		}
		for (int part = 0; part < 2; part++)
			for (size_t at = 0; text[part][2 * at]; at++)
				sscanf(&text[part][2 * at], "%2hhx", &bytes[part][at]);
		add_entry(map, bytes[0], bytes[1]);
	}
}

static size_t read_frames(FILE *file, uint8_t (**frames)[FRAME_SIZE])
{
	enum { FILE_HEADER = 24, RECORD_HEADER = 16 };

	fseek(file, 0, SEEK_END);
	size_t count = (ftell(file) - FILE_HEADER) / (RECORD_HEADER + FRAME_SIZE);
	*frames = rte_malloc(NULL, (count + READ_AHEAD) * FRAME_SIZE, FRAME_SIZE);
	fseek(file, FILE_HEADER, SEEK_SET);
	for (size_t index = 0; index < count; index++) {
		uint32_t header[RECORD_HEADER / 4];
		if (!fread(header, sizeof(header), 1, file) || header[2] != FRAME_SIZE || !fread((*frames)[index], FRAME_SIZE, 1, file))
			rte_exit(1, "every frame must have %d bytes\n", FRAME_SIZE);
	}
	return count;
}

/* A heap on transparent huge pages, which uxdp uses too, so that none need be reserved. Returns its socket. */
static int make_heap(void)
{
	void *memory = aligned_alloc(RTE_PGSIZE_2M, HEAP_SIZE);

	if (!memory || madvise(memory, HEAP_SIZE, MADV_HUGEPAGE) || rte_malloc_heap_create("tables") ||
	    rte_malloc_heap_memory_add("tables", memory, HEAP_SIZE, NULL, 0, RTE_PGSIZE_2M))
		rte_exit(1, "cannot get huge pages\n");
	return rte_malloc_heap_get_socket("tables");
}

int main(int argc, char **argv)
{
	char *options[] = {argv[0], "-l0", "--no-huge", "--no-pci", "-m256", "--no-shconf", "--no-telemetry", "--log-level=3"};
	uint64_t verdicts[VERDICTS] = {}, packets = 0;
	uint8_t (*capture)[FRAME_SIZE];
	struct frame frames[BURST];

	if (argc != 3 || rte_eal_init(RTE_DIM(options), options) < 0)
		rte_exit(2, "usage: %s WORKLOAD_DIR SECONDS\n", argv[0]);
	set_up(make_heap());
	read_state(open_in(argv[1], "maps.json"));
	size_t total = read_frames(open_in(argv[1], "in.pcap"), &capture);
	uint8_t *buffers = rte_zmalloc(NULL, BURST * STRIDE, 4096);

	uint64_t began = rte_rdtsc(), ended = began, allowed = atof(argv[2]) * rte_get_tsc_hz();
	for (; ended - began < allowed; ended = rte_rdtsc(), packets += total) {
		for (size_t next = 0; next < total; next += BURST) {
			unsigned count = RTE_MIN(total - next, (size_t)BURST);
			for (unsigned index = 0; index < count; index++) {
				frames[index] = (struct frame){buffers + index * STRIDE + HEADROOM, FRAME_SIZE, PASS};
				rte_prefetch0(capture[next + index + READ_AHEAD]);
				memcpy(frames[index].data, capture[next + index], FRAME_SIZE);
			}
			process(frames, count);
			for (unsigned index = 0; index < count; index++)
				verdicts[frames[index].verdict]++;
		}
	}
	printf("%.1f ns a packet: %lu dropped, %lu passed, %lu sent\n", 1e9 * (ended - began) / rte_get_tsc_hz() / packets,
	       verdicts[DROP], verdicts[PASS], verdicts[TX]);
}
