/* examples/xdp/router.c for DPDK: one bulk lookup in rte_fib's DIR-24-8 table for each burst. */
#include <rte_fib.h>

#include "replay.h"

#define HOPS 256
#define NO_ROUTE HOPS

static struct rte_fib *routes;
static struct rte_ether_addr next_hops[HOPS];

static void set_up(int socket)
{
	struct rte_fib_conf config = {
		.type = RTE_FIB_DIR24_8,
		.default_nh = NO_ROUTE,
		.max_routes = 1 << 20,
		.dir24_8 = {.nh_sz = RTE_FIB_DIR24_8_2B, .num_tbl8 = 1 << 12},
	};

	if (!(routes = rte_fib_create("routes", socket, &config)))
		rte_exit(1, "cannot make the table\n");
}

static void add_entry(const char *map, const uint8_t *key, const uint8_t *value)
{
	if (strcmp(map, "routes"))
		memcpy(&next_hops[key[0]], value, RTE_ETHER_ADDR_LEN);
	else if (rte_fib_add(routes, RTE_IPV4(key[4], key[5], key[6], key[7]), key[0], value[0]))
		rte_exit(1, "the table is full\n");
}

static void process(struct frame *frames, unsigned count)
{
	struct frame *chosen[BURST];
	uint32_t destinations[BURST];
	uint64_t hops[BURST];
	unsigned wanted = 0;

	for (struct frame *frame = frames; frame < frames + count; frame++) {
		const struct rte_ipv4_hdr *ip = ipv4_header(frame);
		if (ip && ip->time_to_live > 1) {
			destinations[wanted] = rte_be_to_cpu_32(ip->dst_addr);
			chosen[wanted++] = frame;
		}
	}
	rte_fib_lookup_bulk(routes, destinations, hops, wanted);
	for (unsigned index = 0; index < wanted; index++) {
		struct rte_ether_hdr *eth = (void *)chosen[index]->data;
		struct rte_ipv4_hdr *ip = (void *)(eth + 1);
		if (unlikely(hops[index] == NO_ROUTE)) {
			chosen[index]->verdict = DROP;
			continue;
		}
		ip->hdr_checksum = patch_checksum(ip->hdr_checksum, RTE_BE16(0x100), 0);
		ip->time_to_live--;
		eth->src_addr = eth->dst_addr;
		eth->dst_addr = next_hops[hops[index]];
		chosen[index]->verdict = TX;
	}
}
