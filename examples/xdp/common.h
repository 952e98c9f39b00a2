/* Parsing and checksums, shared by the examples. */
#pragma once

#include <linux/bpf.h>
#include <linux/if_ether.h>
#include <linux/in.h>
#include <linux/ip.h>

#include <bpf/bpf_endian.h>
#include <bpf/bpf_helpers.h>

#define IP_FRAGMENT_BITS 0x3fff

char LICENSE[] SEC("license") = "Dual MIT/GPL";

/* The start of a TCP or UDP header. */
struct ports {
	__be16 source;
	__be16 dest;
};

struct flow {
	__be32 saddr;
	__be32 daddr;
	__be16 sport;
	__be16 dport;
	__u32 protocol;
};

static __always_inline void *packet_start(const struct xdp_md *ctx)
{
	return (void *)(long)ctx->data;
}

static __always_inline void *packet_end(const struct xdp_md *ctx)
{
	return (void *)(long)ctx->data_end;
}

/* The IPv4 header, or NULL if the frame has none. */
static __always_inline struct iphdr *ipv4_header(const struct xdp_md *ctx)
{
	struct ethhdr *eth = packet_start(ctx);
	struct iphdr *ip = (void *)(eth + 1);

	if ((void *)(ip + 1) > packet_end(ctx) || eth->h_proto != bpf_htons(ETH_P_IP) || ip->ihl < 5)
		return NULL;
	return ip;
}

/* The ports of an unfragmented TCP or UDP packet, or NULL. */
static __always_inline struct ports *transport_ports(const struct xdp_md *ctx, struct iphdr *ip)
{
	struct ports *ports = (void *)ip + ip->ihl * 4;

	if (ip->protocol != IPPROTO_TCP && ip->protocol != IPPROTO_UDP)
		return NULL;
	if (ip->frag_off & bpf_htons(IP_FRAGMENT_BITS) || (void *)(ports + 1) > packet_end(ctx))
		return NULL;
	return ports;
}

static __always_inline struct flow flow_of(const struct iphdr *ip, const struct ports *ports)
{
	return (struct flow){ip->saddr, ip->daddr, ports->source, ports->dest, ip->protocol};
}

static __always_inline void swap_macs(struct ethhdr *eth)
{
	__u8 source[ETH_ALEN];

	__builtin_memcpy(source, eth->h_source, ETH_ALEN);
	__builtin_memcpy(eth->h_source, eth->h_dest, ETH_ALEN);
	__builtin_memcpy(eth->h_dest, source, ETH_ALEN);
}

static __always_inline __u16 fold_checksum(__u64 sum)
{
	sum = (sum & 0xffffffff) + (sum >> 32);
	sum = (sum & 0xffff) + (sum >> 16);
	sum = (sum & 0xffff) + (sum >> 16);
	return ~(sum + (sum >> 16));
}

/* A checksum after up to 32 bits of what it covers have changed (RFC 1624). */
static __always_inline __u16 patch_checksum(__u16 checksum, __u32 before, __u32 after)
{
	return fold_checksum((__u64)(__u16)~checksum + (__u32)~before + after);
}
