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

struct uxdp_dpdk_info {
	const char *driver;
	uint32_t if_index;
	uint16_t max_queues;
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
	return 0;
}

/* Starts a promiscuous port with `queues` queue pairs, spread by RSS. */
int uxdp_dpdk_start(uint16_t port, uint16_t queues, uint16_t ring_size, struct rte_mempool *pool)
{
	uint16_t rx_size = ring_size, tx_size = ring_size;
	int socket = rte_eth_dev_socket_id(port);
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
	error = rte_eth_dev_configure(port, queues, queues, &conf);
	if (!error)
		error = rte_eth_dev_adjust_nb_rx_tx_desc(port, &rx_size, &tx_size);
	for (uint16_t queue = 0; !error && queue < queues; queue++) {
		error = rte_eth_rx_queue_setup(port, queue, rx_size, socket, NULL, pool);
		if (!error)
			error = rte_eth_tx_queue_setup(port, queue, tx_size, socket, NULL);
	}
	if (!error)
		error = rte_eth_dev_start(port);
	if (!error)
		rte_eth_promiscuous_enable(port);
	return error;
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
