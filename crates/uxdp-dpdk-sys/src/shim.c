/* DPDK's inline functions and version-dependent structures, behind plain calls. */

#define ALLOW_EXPERIMENTAL_API

#include <stdbool.h>

#include <rte_dev.h>
#include <rte_errno.h>
#include <rte_ethdev.h>
#include <rte_mbuf.h>

/* lib.rs reads these fields directly. */
#define FIELD_AT(field, offset) \
	_Static_assert(offsetof(struct rte_mbuf, field) == offset, "rte_mbuf." #field " has moved")
FIELD_AT(buf_addr, 0);
FIELD_AT(data_off, 16);
FIELD_AT(nb_segs, 20);
FIELD_AT(ol_flags, 24);
FIELD_AT(packet_type, 32);
FIELD_AT(pkt_len, 36);
FIELD_AT(data_len, 40);
FIELD_AT(vlan_tci, 42);
FIELD_AT(hash.rss, 44);
FIELD_AT(buf_len, 54);
_Static_assert(sizeof(struct rte_mbuf) == 128, "rte_mbuf has changed its size");

_Static_assert(RTE_ETH_NAME_MAX_LEN == 64, "port names have changed their size");

struct uxdp_dpdk_fragment {
	uint8_t *data;
	uint32_t len;
	uint32_t room;
};

struct uxdp_dpdk_info {
	const char *driver;
	struct rte_device *device;
	uint32_t if_index;
	uint32_t max_frame;
	uint16_t min_mtu;
	uint16_t max_mtu;
	uint16_t max_queues;
	bool has_rss;
	bool can_scatter;
	bool can_checksum;
	uint8_t mac[RTE_ETHER_ADDR_LEN];
	char name[RTE_ETH_NAME_MAX_LEN];
};

#define EVENT_RESET 1
#define EVENT_REMOVED 2

#define RSS_FIELDS (RTE_ETH_RSS_IP | RTE_ETH_RSS_TCP | RTE_ETH_RSS_UDP)

int uxdp_dpdk_errno(void)
{
	return rte_errno;
}

int uxdp_dpdk_init(int argc, char **argv)
{
	/* DPDK's default is standard output, which belongs to results. */
	rte_openlog_stream(stderr);
	return rte_eal_init(argc, argv);
}

/* The first port from `from` on that no other device owns, or -1. */
int uxdp_dpdk_next_port(uint16_t from)
{
	uint64_t port = rte_eth_find_next_owned_by(from, RTE_ETH_DEV_NO_OWNER);

	return port < RTE_MAX_ETHPORTS ? (int)port : -1;
}

int uxdp_dpdk_info(uint16_t port, struct uxdp_dpdk_info *out)
{
	struct rte_eth_dev_info info;
	int error = rte_eth_dev_info_get(port, &info);

	if (error)
		return error;
	out->driver = info.driver_name;
	out->device = info.device;
	out->if_index = info.if_index;
	out->max_frame = info.max_rx_pktlen;
	out->min_mtu = info.min_mtu;
	out->max_mtu = info.max_mtu;
	out->has_rss = info.flow_type_rss_offloads & RSS_FIELDS;
	out->can_scatter = info.rx_offload_capa & RTE_ETH_RX_OFFLOAD_SCATTER;
	out->can_checksum = info.tx_offload_capa & RTE_ETH_TX_OFFLOAD_UDP_CKSUM;
	out->max_queues = RTE_MIN(info.max_rx_queues, info.max_tx_queues);
	rte_eth_dev_get_name_by_port(port, out->name);
	return rte_eth_macaddr_get(port, (struct rte_ether_addr *)out->mac);
}

/* Configures `queues` queue pairs, spread by RSS. With `chains` a frame may have several buffers, and with
 * `checksums` it may leave its UDP checksum to the device. */
int uxdp_dpdk_configure(uint16_t port, uint16_t queues, uint32_t mtu, bool chains, bool checksums)
{
	struct rte_eth_conf conf = {.rxmode.mtu = mtu};
	struct rte_eth_dev_info info;
	int error = rte_eth_dev_info_get(port, &info);

	if (error)
		return error;
	if (queues > 1 && info.flow_type_rss_offloads & RSS_FIELDS) {
		conf.rx_adv_conf.rss_conf.rss_hf = info.flow_type_rss_offloads & RSS_FIELDS;
		conf.rxmode.mq_mode = RTE_ETH_MQ_RX_RSS;
		conf.rxmode.offloads = RTE_ETH_RX_OFFLOAD_RSS_HASH & info.rx_offload_capa;
	}
	if (chains) {
		conf.rxmode.offloads |= RTE_ETH_RX_OFFLOAD_SCATTER;
		conf.txmode.offloads = RTE_ETH_TX_OFFLOAD_MULTI_SEGS & info.tx_offload_capa;
	}
	if (checksums)
		conf.txmode.offloads |= RTE_ETH_TX_OFFLOAD_UDP_CKSUM;
	conf.intr_conf.rmv = !!(*info.dev_flags & RTE_ETH_DEV_INTR_RMV);
	return rte_eth_dev_configure(port, queues, queues, &conf);
}

static int on_port_event(uint16_t port, enum rte_eth_event_type event, void *events, void *unused)
{
	__atomic_fetch_or((uint32_t *)events, event == RTE_ETH_EVENT_INTR_RESET ? EVENT_RESET : EVENT_REMOVED, __ATOMIC_RELAXED);
	return 0;
}

/* This is how the kernel's request for a VFIO device arrives. */
static void on_device_event(const char *name, enum rte_dev_event_type event, void *events)
{
	if (event == RTE_DEV_EVENT_REMOVE)
		__atomic_fetch_or((uint32_t *)events, EVENT_REMOVED, __ATOMIC_RELAXED);
}

/* Has resets and removals set their bits in `events`, or ends that. A running callback is waited for. */
void uxdp_dpdk_watch(uint16_t port, uint32_t *events, bool is_wanted)
{
	const enum rte_eth_event_type kinds[] = {RTE_ETH_EVENT_INTR_RESET, RTE_ETH_EVENT_INTR_RMV};
	char name[RTE_ETH_NAME_MAX_LEN] = "";

	rte_eth_dev_get_name_by_port(port, name);
	for (size_t kind = 0; kind < RTE_DIM(kinds); kind++) {
		if (is_wanted)
			rte_eth_dev_callback_register(port, kinds[kind], on_port_event, events);
		while (!is_wanted && rte_eth_dev_callback_unregister(port, kinds[kind], on_port_event, events) == -EAGAIN)
			rte_pause();
	}
	if (is_wanted)
		rte_dev_event_callback_register(name, on_device_event, events);
	while (!is_wanted && rte_dev_event_callback_unregister(name, on_device_event, events) == -EAGAIN)
		rte_pause();
}

/* Has DPDK forget a device, unless it still has a port. */
void uxdp_dpdk_remove_if_unused(struct rte_device *device)
{
	if (rte_eth_find_next_of(0, device) >= RTE_MAX_ETHPORTS)
		rte_dev_remove(device);
}

int uxdp_dpdk_set_up_queue(uint16_t port, uint16_t queue, uint16_t ring_size, struct rte_mempool *pool)
{
	uint16_t rx_size = ring_size, tx_size = ring_size;
	int socket = rte_eth_dev_socket_id(port);
	int error = rte_eth_dev_adjust_nb_rx_tx_desc(port, &rx_size, &tx_size);

	if (!error)
		error = rte_eth_rx_queue_setup(port, queue, rx_size, socket, NULL, pool);
	return error ?: rte_eth_tx_queue_setup(port, queue, tx_size, socket, NULL);
}

/* 1 if the link is up, 0 if it is down, or an error. */
int uxdp_dpdk_link(uint16_t port)
{
	struct rte_eth_link link;

	return rte_eth_link_get_nowait(port, &link) ?: link.link_status;
}

/* Describes the segments after the first, for all of which `out` must have room. */
void uxdp_dpdk_fragments(const struct rte_mbuf *mbuf, struct uxdp_dpdk_fragment *out)
{
	while ((mbuf = mbuf->next))
		*out++ = (struct uxdp_dpdk_fragment){
			rte_pktmbuf_mtod(mbuf, uint8_t *), mbuf->data_len, mbuf->buf_len - mbuf->data_off};
}

/* Copies bytes to the end of a frame, which starts as NULL. On failure it is freed, and NULL returned. */
struct rte_mbuf *uxdp_dpdk_append(struct rte_mempool *pool, struct rte_mbuf *head, const uint8_t *bytes, size_t len)
{
	head = head ?: rte_pktmbuf_alloc(pool);
	while (head && len) {
		size_t part = RTE_MIN(len, (size_t)rte_pktmbuf_tailroom(rte_pktmbuf_lastseg(head)));
		struct rte_mbuf *next = part ? NULL : rte_pktmbuf_alloc(pool);

		if (part) {
			memcpy(rte_pktmbuf_append(head, part), bytes, part);
			bytes += part;
			len -= part;
		} else if (next) {
			rte_pktmbuf_chain(head, next);
		} else {
			rte_pktmbuf_free(head);
			return NULL;
		}
	}
	return head;
}

/* Has the device finish the checksum of a UDP datagram, whose header is at `start`. */
void uxdp_dpdk_offload_checksum(struct rte_mbuf *mbuf, size_t start)
{
	mbuf->l2_len = RTE_ETHER_HDR_LEN;
	mbuf->l3_len = start - RTE_ETHER_HDR_LEN;
	mbuf->ol_flags |= RTE_MBUF_F_TX_UDP_CKSUM | (mbuf->l3_len == 20 ? RTE_MBUF_F_TX_IPV4 : RTE_MBUF_F_TX_IPV6);
}

void uxdp_dpdk_linearize(struct rte_mbuf *mbuf)
{
	rte_pktmbuf_linearize(mbuf);
}

/* Frames that the device lost: for a full ring, for want of a buffer, and to errors coming in and going out. */
int uxdp_dpdk_losses(uint16_t port, uint64_t out[4])
{
	struct rte_eth_stats stats = {0};
	int error = rte_eth_stats_get(port, &stats);

	out[0] = stats.imissed;
	out[1] = stats.rx_nombuf;
	out[2] = stats.ierrors;
	out[3] = stats.oerrors;
	return error;
}

uint16_t uxdp_dpdk_receive(uint16_t port, uint16_t queue, struct rte_mbuf **mbufs, uint16_t count)
{
	return rte_eth_rx_burst(port, queue, mbufs, count);
}

uint16_t uxdp_dpdk_send(uint16_t port, uint16_t queue, struct rte_mbuf **mbufs, uint16_t count)
{
	return rte_eth_tx_burst(port, queue, mbufs, count);
}
