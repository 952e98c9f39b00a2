/* examples/xdp/nat.c for DPDK: one bulk lookup in rte_hash for each burst. Its table never evicts. */
#include <rte_hash.h>
#include <rte_hash_crc.h>

#include "replay.h"

#define CAPACITY (1 << 20)
#define FIRST_PUBLIC 0xc6336400
#define PUBLIC_ADDRESSES 256
#define FIRST_PORT 1024
#define PORTS (65536 - FIRST_PORT)

struct flow {
	rte_be32_t source, destination, ports;
	uint32_t protocol;
};

struct binding {
	rte_be32_t address;
	rte_be16_t port;
	uint64_t packets;
};

static struct rte_hash *connections;
/* By the position that the table gives each key. */
static struct binding *bindings;
static uint64_t bindings_made;

static inline hash_sig_t hash(const struct flow *flow)
{
	uint64_t words[2];

	memcpy(words, flow, sizeof(words));
	return rte_hash_crc_8byte(words[1], rte_hash_crc_8byte(words[0], 0));
}

static void set_up(int socket)
{
	/* A cuckoo table needs some room to take every key. */
	struct rte_hash_parameters parameters = {
		.name = "connections",
		.entries = CAPACITY + CAPACITY / 8,
		.key_len = sizeof(struct flow),
		.socket_id = socket,
	};

	connections = rte_hash_create(&parameters);
	bindings = rte_zmalloc_socket(NULL, parameters.entries * sizeof(*bindings), RTE_CACHE_LINE_SIZE, socket);
}

static void add_entry(const char *map, const uint8_t *key, const uint8_t *value)
{
	int position = rte_hash_add_key_with_hash(connections, key, hash((const void *)key));

	if (position < 0)
		rte_exit(1, "the table is full\n");
	memcpy(&bindings[position], value, sizeof(*bindings));
}

/* The position of a flow that the bulk lookup did not find. An earlier packet of the burst may have added it. */
static int open_connection(const struct flow *flow, hash_sig_t signature)
{
	int position = rte_hash_lookup_with_hash(connections, flow, signature);

	if (position < 0 && (position = rte_hash_add_key_with_hash(connections, flow, signature)) >= 0) {
		uint64_t number = bindings_made++;
		bindings[position] = (struct binding){
			.address = rte_cpu_to_be_32(FIRST_PUBLIC + number / PORTS % PUBLIC_ADDRESSES),
			.port = rte_cpu_to_be_16(FIRST_PORT + number % PORTS),
		};
	}
	return position;
}

static inline void translate(struct frame *frame, const struct flow *flow, struct binding *binding)
{
	struct rte_ether_hdr *eth = (void *)frame->data;
	struct rte_ipv4_hdr *ip = (void *)(eth + 1);
	rte_be16_t *port = RTE_PTR_ADD(ip, rte_ipv4_hdr_len(ip));
	uint16_t *checksum = port + (flow->protocol == IPPROTO_TCP ? 8 : 3);
	struct rte_ether_addr source = eth->src_addr;

	binding->packets++;
	if (*checksum || flow->protocol == IPPROTO_TCP)
		*checksum = patch_checksum(patch_checksum(*checksum, flow->source, binding->address), *port, binding->port) ?: 0xffff;
	ip->hdr_checksum = patch_checksum(ip->hdr_checksum, flow->source, binding->address);
	ip->src_addr = binding->address;
	*port = binding->port;
	eth->src_addr = eth->dst_addr;
	eth->dst_addr = source;
	frame->verdict = TX;
}

static void process(struct frame *frames, unsigned count)
{
	struct flow flows[BURST];
	struct frame *chosen[BURST];
	const void *keys[BURST];
	hash_sig_t signatures[BURST];
	int32_t positions[BURST];
	unsigned wanted = 0;

	for (struct frame *frame = frames; frame < frames + count; frame++) {
		const struct rte_ipv4_hdr *ip = ipv4_header(frame);
		if (!ip || (ip->next_proto_id != IPPROTO_TCP && ip->next_proto_id != IPPROTO_UDP) || ip->fragment_offset & RTE_BE16(0x3fff))
			continue;
		uint32_t ports = RTE_ETHER_HDR_LEN + rte_ipv4_hdr_len(ip);
		if (frame->len < ports + (ip->next_proto_id == IPPROTO_TCP ? 18 : 8)) {
			frame->verdict = frame->len < ports + 4 ? PASS : DROP;
			continue;
		}
		flows[wanted] = (struct flow){ip->src_addr, ip->dst_addr, *(unaligned_uint32_t *)(frame->data + ports), ip->next_proto_id};
		signatures[wanted] = hash(&flows[wanted]);
		keys[wanted] = &flows[wanted];
		chosen[wanted++] = frame;
	}
	if (wanted)
		rte_hash_lookup_with_hash_bulk(connections, keys, signatures, wanted, positions);
	for (unsigned index = 0; index < wanted; index++)
		rte_prefetch0(&bindings[RTE_MAX(positions[index], 0)]);
	for (unsigned index = 0; index < wanted; index++) {
		int position = likely(positions[index] >= 0) ? positions[index] : open_connection(&flows[index], signatures[index]);
		if (position >= 0)
			translate(chosen[index], &flows[index], &bindings[position]);
		else
			chosen[index]->verdict = DROP;
	}
}
