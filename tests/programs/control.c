/* Calls, callbacks, loops and tail calls. */

struct bpf_iter_num { __u64 opaque; };
extern int bpf_iter_num_new(struct bpf_iter_num *it, int start, int end) __ksym;
extern int *bpf_iter_num_next(struct bpf_iter_num *it) __ksym;
extern void bpf_iter_num_destroy(struct bpf_iter_num *it) __ksym;
extern void bpf_no_such_kfunc(void) __ksym __weak;
extern unsigned int LINUX_KERNEL_VERSION __kconfig;
extern int CONFIG_NO_SUCH_OPTION __kconfig __weak;

MAP(array, ARRAY, __u32, __u32, 7, 0);
MAP(hash, PERCPU_HASH, __u32, __u64, 300, 0);

int again(struct xdp_md *ctx), last(struct xdp_md *ctx);

struct {
	__uint(type, BPF_MAP_TYPE_PROG_ARRAY);
	__uint(max_entries, 4);
	__type(key, __u32);
	__array(values, int(struct xdp_md *));
} steps SEC(".maps") = {.values = {[0] = again, [2] = last}};

SEC("xdp") int again(struct xdp_md *ctx)
{
	note(1);
	bpf_tail_call(ctx, &steps, 0);
	return XDP_DROP;
}

SEC("xdp") int last(struct xdp_md *ctx)
{
	return XDP_TX + bpf_xdp_adjust_tail(ctx, 1);
}

static __noinline int from_subprogram(struct xdp_md *ctx, __u32 index)
{
	bpf_tail_call(ctx, &steps, index);
	return OPAQUE(77);
}

PROGRAM(tail_calls)
{
	note(from_subprogram(ctx, a.b[0] % 6));
	bpf_tail_call(ctx, &steps, a.b[1] % 6);
	return XDP_PASS;
}

struct walk {
	struct xdp_md *ctx;
	__u64 sum, stop;
};

static long add_byte(__u32 index, struct walk *walk)
{
	__u8 *byte = packet_start(walk->ctx) + (index & 255);

	if ((void *)(byte + 1) > packet_end(walk->ctx))
		return 1;
	walk->sum += *byte;
	return index == walk->stop;
}

static long multiply(__u32 index, struct walk *walk)
{
	walk->sum = walk->sum * 3 + bpf_loop(index & 3, add_byte, walk, 0);
	return 0;
}

static long add_element(void *map, __u32 *key, __u32 *value, struct walk *walk)
{
	*value += walk->sum + *key;
	return *key == walk->stop;
}

static long expire(void *map, __u32 *key, __u64 *value, struct walk *walk)
{
	walk->sum += *key ^ ++*value;
	if (*value % 16 == 0)
		bpf_map_delete_elem(map, key);
	return 0;
}

PROGRAM(callbacks)
{
	struct walk walk = {ctx, 0, a.b[0] & 15};

	note(bpf_loop(a.b[1] & 1 ? a.b[2] : a.w[1], add_byte, &walk, RARELY(a.b[3])));
	note(bpf_loop(a.b[8] & 7, multiply, &walk, 0));
	note(bpf_for_each_map_elem(&array, add_element, &walk, RARELY(a.b[9])));
	bpf_map_update_elem(&hash, &a.w[3], &a.q[2], BPF_ANY);
	note(bpf_for_each_map_elem(&hash, expire, &walk, 0));
	return note(walk.sum);
}

static long count(void *map, __u32 *key, __u32 *value, struct walk *walk)
{
	walk->sum += *key;
	return 0;
}

static long count_all(void *map, __u32 *key, __u32 *value, struct walk *walk)
{
	bpf_for_each_map_elem(map, count, walk, 0);
	walk->sum += *(volatile __u32 *)key;
	return 0;
}

PROGRAM(nested_walks)
{
	struct walk walk = {};
	__u32 key = a.b[0] & 7;

	bpf_map_update_elem(&hash, &key, a.q, BPF_ANY);
	bpf_for_each_map_elem(&hash, count_all, &walk, 0);
	bpf_for_each_map_elem(&array, count_all, &walk, 0);
	return walk.sum;
}

PROGRAM(iterators)
{
	struct bpf_iter_num numbers;
	__u64 sum = OPAQUE(notes[0]);
	int *number;

	note(bpf_iter_num_new(&numbers, a.s[0], a.b[1] < 16 ? 1 << 30 : a.s[2]));
	while ((number = bpf_iter_num_next(&numbers)))
		sum = sum * 5 ^ *number;
	bpf_iter_num_destroy(&numbers);
	return note(sum);
}

PROGRAM(may_goto)
{
	for (__u64 count = notes[0] + a.b[0] + (a.b[1] ? 0 : 200000); count; count--) {
		asm volatile goto("1: .byte 0xe5, 0\n.long ((%l[done] - 1b - 8) / 8) & 0xffff\n.short 0" :::: done);
		note(count);
	}
done:
	return XDP_PASS;
}

/* Expanded at every call, these would be 8^5 copies, so most stay calls that know nothing of their arguments. */
#define EIGHT(call) call; call; call; call; call; call; call; call
__noinline int level0(struct xdp_md *ctx, __u64 *sum)
{
	__u8 *byte = packet_start(ctx);

	return sum && (void *)(byte + 1) <= packet_end(ctx) ? *sum += ++*byte + ctx->ingress_ifindex : 0;
}
#define LEVEL(name, below) __noinline int name(struct xdp_md *ctx, __u64 *sum) { EIGHT(below(ctx, sum)); return OPAQUE(0); }
LEVEL(level1, level0) LEVEL(level2, level1) LEVEL(level3, level2) LEVEL(level4, level3)

PROGRAM(deep_calls)
{
	__u64 sum = 0;

	if (a.b[0] < 8)
		level4(ctx, &sum);
	return note(sum);
}

PROGRAM(externs)
{
	if (bpf_no_such_kfunc)
		bpf_no_such_kfunc();
	return LINUX_KERNEL_VERSION > 0x50000 && !CONFIG_NO_SUCH_OPTION && OPAQUE((long)bpf_iter_num_new) ? XDP_PASS : XDP_ABORTED;
}
