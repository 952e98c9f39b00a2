/* DPDK's inline functions and version-dependent structures, behind plain calls. */

#include <rte_errno.h>
#include <rte_ethdev.h>
#include <rte_mbuf.h>

/* lib.rs reads these fields directly. */
#define FIELD_AT(field, offset) \
	_Static_assert(offsetof(struct rte_mbuf, field) == offset, "rte_mbuf." #field " has moved")
FIELD_AT(buf_addr, 0);
FIELD_AT(data_off, 16);
FIELD_AT(nb_segs, 20);
FIELD_AT(pkt_len, 36);
FIELD_AT(data_len, 40);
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
	uint32_t if_index;
	uint16_t max_queues;
	uint8_t mac[RTE_ETHER_ADDR_LEN];
	char name[RTE_ETH_NAME_MAX_LEN];
};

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
	out->if_index = info.if_index;
	out->max_queues = RTE_MIN(info.max_rx_queues, info.max_tx_queues);
	rte_eth_dev_get_name_by_port(port, out->name);
	return rte_eth_macaddr_get(port, (struct rte_ether_addr *)out->mac);
}

/* Configures `queues` queue pairs, spread by RSS, and as much of `mtu` as the device can have. */
int uxdp_dpdk_configure(uint16_t port, uint16_t queues, uint32_t mtu)
{
	struct rte_eth_conf conf = {0};
	struct rte_eth_dev_info info;
	int error = rte_eth_dev_info_get(port, &info);

	if (error)
		return error;
	if (queues > 1) {
		uint64_t wanted = RTE_ETH_RSS_IP | RTE_ETH_RSS_TCP | RTE_ETH_RSS_UDP;

		conf.rx_adv_conf.rss_conf.rss_hf = wanted & info.flow_type_rss_offloads;
		if (conf.rx_adv_conf.rss_conf.rss_hf)
			conf.rxmode.mq_mode = RTE_ETH_MQ_RX_RSS;
	}
	if (mtu > RTE_ETHER_MTU && info.rx_offload_capa & RTE_ETH_RX_OFFLOAD_SCATTER) {
		uint32_t framing = RTE_ETHER_HDR_LEN + RTE_ETHER_CRC_LEN;

		conf.rxmode.mtu = RTE_MIN(mtu, RTE_MIN(info.max_mtu, info.max_rx_pktlen - framing));
		conf.rxmode.offloads = RTE_ETH_RX_OFFLOAD_SCATTER;
		conf.txmode.offloads = RTE_ETH_TX_OFFLOAD_MULTI_SEGS & info.tx_offload_capa;
	}
	return rte_eth_dev_configure(port, queues, queues, &conf);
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

/* Frames that the device lost: for a full ring, for want of a buffer, and to errors. */
void uxdp_dpdk_losses(uint16_t port, uint64_t out[3])
{
	struct rte_eth_stats stats = {0};

	rte_eth_stats_get(port, &stats);
	out[0] = stats.imissed;
	out[1] = stats.rx_nombuf;
	out[2] = stats.ierrors;
}

uint16_t uxdp_dpdk_receive(uint16_t port, uint16_t queue, struct rte_mbuf **mbufs, uint16_t count)
{
	return rte_eth_rx_burst(port, queue, mbufs, count);
}

uint16_t uxdp_dpdk_send(uint16_t port, uint16_t queue, struct rte_mbuf **mbufs, uint16_t count)
{
	return rte_eth_tx_burst(port, queue, mbufs, count);
}
