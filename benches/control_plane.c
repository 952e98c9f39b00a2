/* Times map calls and a batch of a million entries. Run it with and without `uxdp exec`. */
#include <bpf/bpf.h>
#include <err.h>
#include <stdio.h>
#include <time.h>

#define ENTRIES 1000000
#define CALLS 100000

static __u64 keys[ENTRIES], values[ENTRIES];

static double seconds(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec + now.tv_nsec / 1e9;
}

#define TIME(name, unit, scale, statement)                                       \
	do {                                                                     \
		double began = seconds();                                        \
		statement;                                                       \
		printf("%-24s %8.2f %s\n", name, (seconds() - began) * scale, unit); \
	} while (0)
#define EACH(name, call) TIME(name, "us", 1e6 / CALLS, for (int i = 0; i < CALLS; i++) if (call) err(1, name))
#define ONCE(name, call) TIME(name, "ms", 1e3, count = ENTRIES; call; if (count != ENTRIES) err(1, name))

int main(void)
{
	int map = bpf_map_create(BPF_MAP_TYPE_HASH, "table", 8, 8, ENTRIES, NULL);
	int unused = bpf_map_create(BPF_MAP_TYPE_HASH, "unused", 8, 8, CALLS, NULL);
	/* A program that only names the map. */
	struct bpf_insn code[] = {
		{BPF_LD | BPF_DW | BPF_IMM, 1, BPF_PSEUDO_MAP_FD, 0, map},
		{},
		{BPF_ALU64 | BPF_MOV | BPF_K, 0, 0, 0, XDP_PASS},
		{BPF_JMP | BPF_EXIT},
	};
	__u32 count, cursor;

	if (bpf_prog_load(BPF_PROG_TYPE_XDP, "bench", "Dual MIT/GPL", code, 4, NULL) < 0)
		err(1, "load");
	for (__u64 i = 0; i < ENTRIES; i++)
		keys[i] = values[i] = i * 0x9e3779b97f4a7c15;
	ONCE("update batch", bpf_map_update_batch(map, keys, values, &count, NULL));
	EACH("lookup", bpf_map_lookup_elem(map, &keys[i], &values[i]));
	EACH("update", bpf_map_update_elem(map, &keys[i], &values[i], BPF_ANY));
	EACH("update, no XDP program", bpf_map_update_elem(unused, &keys[i], &values[i], BPF_ANY));
	ONCE("lookup batch", bpf_map_lookup_batch(map, NULL, &cursor, keys, values, &count, NULL));
	ONCE("delete batch", bpf_map_delete_batch(map, keys, &count, NULL));
	return 0;
}
