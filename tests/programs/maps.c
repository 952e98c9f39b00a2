/* Every map operation that a program has, with every flag. */

struct odd { __u8 bytes[7]; };
struct wide { __u64 words[9]; };
struct locked { __u32 before; struct bpf_spin_lock lock; __u64 after; };
struct prefix4 { __u32 length; __u8 bytes[4]; };
struct prefix6 { __u32 length; __u8 bytes[16]; };
struct long_prefix { __u32 length; __u8 bytes[28]; };

MAP(array, ARRAY, __u32, struct odd, 12, 0);
MAP(small_array, ARRAY, __u32, __u16, 12, BPF_F_MMAPABLE);
MAP(cpu_array, PERCPU_ARRAY, __u32, struct odd, 12, 0);
MAP(hash, HASH, struct odd, __u64, 9, 0);
MAP(wide_hash, HASH, struct wide, struct odd, 9, BPF_F_NO_PREALLOC | BPF_F_ZERO_SEED);
MAP(cpu_hash, PERCPU_HASH, __u16, struct odd, 9, 0);
MAP(lru, LRU_HASH, __u64, __u32, 100000, 0);
MAP(cpu_lru, LRU_PERCPU_HASH, __u8, __u64, 4096, BPF_F_NO_COMMON_LRU);
MAP(locked_array, ARRAY, __u32, struct locked, 4, 0);
MAP(locked_hash, HASH, __u32, struct locked, 4, 0);
MAP(trie4, LPM_TRIE, struct prefix4, __u64, 100000, BPF_F_NO_PREALLOC);
MAP(trie6, LPM_TRIE, struct prefix6, __u64, 40, BPF_F_NO_PREALLOC);
MAP(long_trie, LPM_TRIE, struct long_prefix, __u64, 400, BPF_F_NO_PREALLOC);
SIZED_MAP(queue, QUEUE, 0, 5, 6);
SIZED_MAP(stack, STACK, 0, 8, 6);

struct {
	__uint(type, BPF_MAP_TYPE_BLOOM_FILTER);
	__uint(max_entries, 100);
	__uint(map_flags, BPF_F_ZERO_SEED);
	__uint(map_extra, 3);
	__uint(value_size, 13);
} bloom SEC(".maps");

struct inner {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, 2);
	__uint(map_flags, BPF_F_INNER_MAP);
	__type(key, __u32);
	__type(value, __u64);
} first SEC(".maps"), second SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY_OF_MAPS);
	__uint(max_entries, 4);
	__type(key, __u32);
	__array(values, struct inner);
} outer SEC(".maps") = {.values = {[0] = &first, [2] = &second}};

struct {
	__uint(type, BPF_MAP_TYPE_HASH_OF_MAPS);
	__uint(max_entries, 4);
	__type(key, __u32);
	__array(values, struct inner);
} outer_hash SEC(".maps");

static __always_inline void exercise(void *map, void *key, const union arguments *a)
{
	__u8 *value = bpf_map_lookup_elem(map, key);

	note(value ? value[0] + value[1]++ : 999);
	if (a->b[1] & 3)
		note(bpf_map_update_elem(map, key, a->b + 8, a->b[2] & 1 ? 0 : a->b[3] % 9));
	else
		note(bpf_map_delete_elem(map, key));
}

PROGRAM(keyed)
{
	struct wide key = {{a.b[0] & 15}};

	exercise(&array, &key, &a);
	exercise(&small_array, &key, &a);
	exercise(&cpu_array, &key, &a);
	exercise(&hash, &key, &a);
	exercise(&cpu_hash, &key, &a);
	exercise(&lru, &key, &a);
	exercise(&cpu_lru, &key, &a);
	__u8 *other = bpf_map_lookup_percpu_elem(&cpu_hash, &key, a.b[4] & 1 ? a.b[5] & 1 : 1 << 20);
	note(other ? ++*other : 999);
	key.words[8] = a.b[6] & 1;
	exercise(&wide_hash, &key, &a);
	return XDP_PASS;
}

/* A few flows, each inserted, read and deleted by neighbouring packets of a burst. */
PROGRAM(neighbours)
{
	static __u64 count;
	__u64 step = count++, flow = step / 3 % 5;
	__u32 *value = bpf_map_lookup_elem(&lru, &flow);

	if (step % 3 == 0)
		return bpf_map_update_elem(&lru, &flow, a.w, BPF_NOEXIST);
	return value ? *value + (step % 3 == 2 ? bpf_map_delete_elem(&lru, &flow) : 0) : XDP_ABORTED;
}

PROGRAM(replaced_while_held)
{
	struct odd key = {};
	__u64 *held = bpf_map_lookup_elem(&hash, &key);

	note(bpf_map_update_elem(&hash, &key, a.q, BPF_ANY));
	return note(held ? *held : 0);
}

PROGRAM(prefixes)
{
	struct long_prefix key = {};

	for (int i = 0; i < 28; i++)
		key.bytes[i] = a.b[i] & (i % 9 ? 0 : 0x81) & (i & 1 ? 0xff : a.b[31]);
	key.bytes[2] = a.b[2] & 0x11;
	key.length = a.b[28] & 1 ? 32 : 12 + a.b[29] % 22;
	exercise(&trie4, &key, &a);
	key.length = a.b[28] & 1 ? 128 : a.b[29] % 17 * 8 + (a.b[30] & 1);
	exercise(&trie6, &key, &a);
	key.length = a.b[28] & 1 ? 224 : a.b[29];
	exercise(&long_trie, &key, &a);
	return XDP_PASS;
}

PROGRAM(keyless)
{
	__u64 value[2] = {a.q[1], 7};

	if (a.b[0] & 1) {
		note(bpf_map_push_elem(&queue, value, a.b[1] % 5));
		note(bpf_map_push_elem(&stack, value, a.b[1] & 2));
	} else {
		note(bpf_map_peek_elem(&queue, value) + value[0]);
		note(bpf_map_peek_elem(&stack, value) + value[0]);
	}
	if (!(a.b[0] & 6)) {
		note(bpf_map_pop_elem(&queue, value) + value[0]);
		note(bpf_map_pop_elem(&stack, value) + value[0]);
	}
	note(bpf_map_peek_elem(&bloom, (void *)&a));
	note(bpf_map_push_elem(&bloom, &a, RARELY(a.b[2])));
	return XDP_PASS;
}

struct bpf_spin_lock global_lock SEC(".data.locked");
__u64 guarded SEC(".data.locked");

PROGRAM(locks)
{
	__u32 key = a.b[0] & 3;
	struct locked fresh = {.before = a.w[1], .after = a.q[1]}, *value;

	note(bpf_map_update_elem(&locked_array, &key, &fresh, a.b[1] & 7));
	note(bpf_map_update_elem(&locked_hash, &key, &fresh, a.b[2] & 7));
	if ((value = bpf_map_lookup_elem(&locked_hash, &key))) {
		bpf_spin_lock(&value->lock);
		value->after += value->before;
		bpf_spin_unlock(&value->lock);
	}
	bpf_spin_lock(&global_lock);
	guarded += key;
	bpf_spin_unlock(&global_lock);
	return XDP_PASS;
}

PROGRAM(nested)
{
	__u32 slot = a.b[0] % 5, index = a.b[1] % 6;
	void *inner = bpf_map_lookup_elem(a.b[2] & 1 ? (void *)&outer : &outer_hash, &slot);
	__u64 *value = inner ? bpf_map_lookup_elem(inner, &index) : NULL, *named = bpf_map_lookup_elem(&first, &index);

	if (value && named) {
		*named = a.q[1];
		*value += 1;
		note(*(volatile __u64 *)named);
	}
	return note(inner ? bpf_map_update_elem(inner, &index, a.q, BPF_EXIST) : 9);
}
