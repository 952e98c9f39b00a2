/* The program around one building block. It needs no header, so it builds wherever there is a clang.
 * Before it come the helpers' names, MAP and STATEMENT. */

typedef unsigned int u32;
typedef unsigned long long u64;

#define SEC(name) __attribute__((section(name), used))
#define NUMBER(name, value) int (*name)[value]
#define SHAPE(kind, key_bytes, value_bytes, entries) \
	NUMBER(type, kind);                          \
	NUMBER(key_size, key_bytes);                 \
	NUMBER(value_size, value_bytes);             \
	NUMBER(max_entries, entries)

enum { HASH = 1, ARRAY, PROG_ARRAY, PERCPU_HASH = 5, PERCPU_ARRAY, LRU_HASH = 9, LPM_TRIE = 11, ARRAY_OF_MAPS };
enum { DEVMAP = 14, QUEUE = 22, RINGBUF = 27, BLOOM_FILTER = 30 };
enum { ABORTED, DROP, PASS };
enum { AF_INET = 2, NO_WAKEUP = 1 };

struct xdp_md { u32 data, data_end; };
struct bpf_spin_lock { u32 value; };
struct bpf_dynptr { u64 opaque[2]; } __attribute__((aligned(8)));
struct bpf_fib_lookup { u32 family, lengths, ifindex, tos, source[4], destination[4], table, addresses[3]; };
struct key { u32 index, rest[3]; };

struct { MAP; } map SEC(".maps");
struct { SHAPE(DEVMAP, 4, 4, 4); } devices SEC(".maps");
struct { SHAPE(PROG_ARRAY, 4, 4, 1); } programs SEC(".maps");
struct { SHAPE(QUEUE, 0, 8, 4); } queue SEC(".maps");
struct { SHAPE(BLOOM_FILTER, 0, 16, 1000); } bloom SEC(".maps");
/* It has room for all the records of one timed turn. */
struct { SHAPE(RINGBUF, 0, 0, 8 << 20); } ring SEC(".maps");
struct { SHAPE(PERCPU_ARRAY, 4, 8, 64); } counters SEC(".maps");
struct inner { SHAPE(ARRAY, 4, 8, 64); } inner SEC(".maps");
struct { SHAPE(ARRAY_OF_MAPS, 4, 4, 1); struct inner *values[]; } outer SEC(".maps") = { .values = { &inner } };

struct bpf_spin_lock lock SEC(".data.lock");
char area[64];
char LICENSE[] SEC("license") = "Dual MIT/GPL";

static long step(u32 index, u64 *sum)
{
	*sum = *sum * 3 ^ index;
	return 0;
}

static long visit(void *map, u32 *key, u64 *value, u64 *sum)
{
	*sum = *sum * 3 ^ *value;
	return 0;
}

static inline u64 value_at(long address)
{
	return address ? *(u64 *)address : 0;
}

/* The next hop for the address in 10.0.0.0/8 that the key stands for. */
static inline u64 route(struct xdp_md *ctx, u32 key)
{
	struct bpf_fib_lookup query = { .family = AF_INET, .ifindex = 1, .destination = { key << 8 | 10 } };

	return bpf_fib_lookup(ctx, &query, sizeof(query), 0) + query.addresses[2];
}

SEC("xdp") int test(struct xdp_md *ctx)
{
	void *data = (void *)(long)ctx->data;

	if (data + 64 > (void *)(long)ctx->data_end)
		return ABORTED;
	struct key key = *(struct key *)data;
	u64 result = key.index;

	STATEMENT;
	return result == 0x123456789 ? PASS : DROP;
}
