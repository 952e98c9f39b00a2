/* Timers and SYN cookies, as far as their results depend on neither time nor a secret. */

#include <linux/ipv6.h>
#include <linux/tcp.h>

#define HOUR 3600000000000

struct alarm {
	__u64 rings;
	struct bpf_timer timer;
};

MAP(alarms, HASH, __u32, struct alarm, 4, 0);

static int ring(void *map, __u32 *key, struct alarm *alarm)
{
	alarm->rings++;
	return 0;
}

PROGRAM(timer_states)
{
	__u32 key = a.b[0] & 3;
	struct alarm fresh = {}, *alarm;

	bpf_map_update_elem(&alarms, &key, &fresh, a.b[1] < 32 ? BPF_ANY : BPF_NOEXIST);
	if (!(alarm = bpf_map_lookup_elem(&alarms, &key)))
		return XDP_ABORTED;
	switch (a.b[2] & 3) {
	case 0:
		return bpf_timer_init(&alarm->timer, &alarms, a.b[3] & 1 ?: a.b[4] % 20);
	case 1:
		return bpf_timer_set_callback(&alarm->timer, ring);
	case 2:
		return bpf_timer_start(&alarm->timer, HOUR, RARELY(a.b[3]) & ~1);
	default:
		return bpf_timer_cancel(&alarm->timer);
	}
}

PROGRAM(cookies)
{
	struct { struct tcphdr header; __u8 options[8]; } syn = {{.source = a.w[0], .seq = a.w[1], .doff = 5 + a.b[8] % 3}, {1, 1, 2, 4, a.b[9] & 63, a.b[10]}};
	struct iphdr ip = {.saddr = a.w[3]};
	struct ipv6hdr ip6 = {.saddr.s6_addr32 = {a.w[4]}};
	__u32 len = a.b[11] & 1 ? 28 : 20;
	__s64 four = bpf_tcp_raw_gen_syncookie_ipv4(&ip, &syn.header, len), six = bpf_tcp_raw_gen_syncookie_ipv6(&ip6, &syn.header, len);

	note(four < 0 ? four : four >> 32);
	note(six < 0 ? six : six >> 32);
	syn.header.seq = bpf_htonl(bpf_ntohl(syn.header.seq) + 1);
	syn.header.ack_seq = bpf_htonl(four + 1);
	note(bpf_tcp_raw_check_syncookie_ipv4(&ip, &syn.header));
	note(bpf_tcp_raw_check_syncookie_ipv6(&ip6, &syn.header));
	syn.header.ack_seq = bpf_htonl(six + 1);
	return note(bpf_tcp_raw_check_syncookie_ipv6(&ip6, &syn.header));
}
