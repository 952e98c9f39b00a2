/* Answers ARP requests and pings: for `address`, or for every address if that is left zero. */
#include "common.h"

#define ARP_REQUEST 1
#define ARP_REPLY 2
#define ECHO_REQUEST 8

struct arp {
	__be16 hardware, protocol;
	__u8 hardware_len, protocol_len;
	__be16 operation;
	__u8 sender_mac[ETH_ALEN];
	__be32 sender_ip;
	__u8 target_mac[ETH_ALEN];
	__be32 target_ip;
} __attribute__((packed));

struct echo {
	__be16 type_and_code;
	__sum16 checksum;
};

const volatile __be32 address;
const volatile __u8 mac[ETH_ALEN] = {0x02, 0x00, 0x00, 0x00, 0x00, 0x01};

static __always_inline int answer_arp(struct ethhdr *eth, struct arp *arp)
{
	__be32 wanted = arp->target_ip;

	/* Probes and announcements must go unanswered, or their sender sees a conflict. */
	if (arp->operation != bpf_htons(ARP_REQUEST) || !arp->sender_ip || arp->sender_ip == wanted)
		return XDP_PASS;
	if (address && wanted != address)
		return XDP_PASS;
	for (int i = 0; i < ETH_ALEN; i++) {
		eth->h_dest[i] = arp->target_mac[i] = arp->sender_mac[i];
		eth->h_source[i] = arp->sender_mac[i] = mac[i];
	}
	arp->operation = bpf_htons(ARP_REPLY);
	arp->target_ip = arp->sender_ip;
	arp->sender_ip = wanted;
	return XDP_TX;
}

SEC("xdp")
int ping(struct xdp_md *ctx)
{
	struct ethhdr *eth = packet_start(ctx);
	struct arp *arp = (void *)(eth + 1);

	if ((void *)(arp + 1) <= packet_end(ctx) && eth->h_proto == bpf_htons(ETH_P_ARP))
		return answer_arp(eth, arp);

	struct iphdr *ip = ipv4_header(ctx);
	if (!ip || ip->protocol != IPPROTO_ICMP || ip->frag_off & bpf_htons(IP_FRAGMENT_BITS))
		return XDP_PASS;
	struct echo *echo = (void *)ip + ip->ihl * 4;
	if ((void *)(echo + 1) > packet_end(ctx) || echo->type_and_code != bpf_htons(ECHO_REQUEST << 8))
		return XDP_PASS;
	if (address && ip->daddr != address)
		return XDP_PASS;

	__be32 sender = ip->saddr;
	ip->saddr = ip->daddr;
	ip->daddr = sender;
	echo->checksum = patch_checksum(echo->checksum, echo->type_and_code, 0);
	echo->type_and_code = 0;
	swap_macs(eth);
	return XDP_TX;
}
