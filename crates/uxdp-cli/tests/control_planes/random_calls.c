/* Makes random calls on the maps of every_map.bpf.c, and prints all of their results that do not
 * depend on a hash map's order. usage: random_calls OBJECT SEED CALLS */
#define _GNU_SOURCE
#include <bpf/bpf.h>
#include <bpf/libbpf.h>
#include <err.h>
#include <errno.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#define PICK(...) ({ const long all[] = {__VA_ARGS__}; all[random() % (sizeof(all) / sizeof(long))]; })
#define RARELY(rare, usual) (random() % 16 ? (long)(usual) : (long)(rare))
#define ROOM (1 << 20)
#define BATCH 32

struct map {
	struct bpf_map_info info;
	int fd, readable, writable;
	size_t value_size;
};

static union {
	union bpf_attr attr;
	char bytes[512];
} call;
static struct map maps[32];
static int map_count, main_program, callee, inner_map;
/* Each buffer is followed by a page that cannot be touched. */
static unsigned char *keys, *values, *constant;

static unsigned char *buffer(int access)
{
	unsigned char *start = mmap(NULL, ROOM + 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	mprotect(start, ROOM, access);
	return start;
}

static int submit(int command, size_t size)
{
	return syscall(SYS_bpf, command, &call, size) < 0 ? errno : 0;
}

/* Also with fields that the command does not have, cut short, or too long. */
static int submit_carelessly(int command)
{
	if (random() % 64 == 0)
		call.bytes[PICK(60, 100, 400)] = 1;
	return submit(command, RARELY(PICK(0, 4, 16, 512, 8192), sizeof(call.attr)));
}

static int is_hashed(const struct map *map)
{
	return strstr(map->info.name, "hash") || strstr(map->info.name, "lru") || !strcmp(map->info.name, "locked") ||
	       map->info.type == BPF_MAP_TYPE_LPM_TRIE;
}

/* Whether it takes descriptors, and gives back ids. */
static int has_descriptors(const struct map *map)
{
	return map->info.type == BPF_MAP_TYPE_PROG_ARRAY || strstr(map->info.name, "outer");
}

static int any_descriptor(const struct map *map)
{
	return RARELY(PICK(map->readable, map->writable, map->readable, map->writable, main_program, 0, 999, -1), map->fd);
}

static long any_address(unsigned char *good)
{
	return RARELY(PICK(0, 8, (long)good + ROOM - 2, (long)constant, -4096), good);
}

/* 8 and 16 are for one CPU's value and for all. */
static __u64 any_flags(int is_update)
{
	return random() % 4 ? (is_update ? random() % 3 : 0) : PICK(1, 3, 4, 4, 5, 6, 8, 9, 10, 16, 17, 24, 64, 1L << 32, 1L << 32 | 8, 999L << 32 | 8);
}

static void fill(const struct map *map, int count)
{
	memset(keys, 0, (count + 1) * 8);
	memset(values, 0xee, (count + 1) * map->value_size);
	for (int i = 0; i < count; i++) {
		unsigned char *key = keys + i * map->info.key_size, *value = values + i * map->value_size;
		__u32 words[2] = {};

		key[0] = random() % 10;
		if (map->info.key_size > 4)
			key[4] = random() % 2 << 7;
		/* The kernel keeps what a per-CPU value has for padding, which uxdp clears. */
		for (size_t at = 0; at < map->value_size; at++)
			value[at] = at % ((map->info.value_size + 7) & ~7) < map->info.value_size ? random() % 3 : 0;
		if (has_descriptors(map))
			words[0] = RARELY(PICK(999, 0, map->fd), strstr(map->info.name, "outer") ? inner_map : callee);
		else if (strstr(map->info.name, "device"))
			words[0] = PICK(0, 1, 1, 1, 999), words[1] = RARELY(PICK(callee, 999), 0);
		else
			continue;
		memcpy(value, words, map->value_size);
	}
}

static unsigned long digest(const unsigned char *bytes, size_t size)
{
	unsigned long sum = 1;

	while (size--)
		sum = sum * 1000003 + *bytes++;
	return sum;
}

static void one_element(const struct map *map)
{
	int command = PICK(BPF_MAP_LOOKUP_ELEM, BPF_MAP_LOOKUP_ELEM, BPF_MAP_UPDATE_ELEM, BPF_MAP_UPDATE_ELEM,
			   BPF_MAP_UPDATE_ELEM, BPF_MAP_DELETE_ELEM, BPF_MAP_LOOKUP_AND_DELETE_ELEM, BPF_MAP_GET_NEXT_KEY);
	int is_hidden = has_descriptors(map) || (command == BPF_MAP_GET_NEXT_KEY && is_hashed(map));

	fill(map, 1);
	call.attr.map_fd = any_descriptor(map);
	call.attr.key = map->info.key_size ? any_address(keys) : RARELY(keys, 0);
	call.attr.value = command == BPF_MAP_DELETE_ELEM ? RARELY(values, 0) : any_address(values);
	call.attr.flags = any_flags(command == BPF_MAP_UPDATE_ELEM);
	if (command == BPF_MAP_GET_NEXT_KEY && is_hashed(map))
		call.attr.key = RARELY(8, 0);
	int error = submit_carelessly(command);
	printf("command %d, key %d, flags %llx: errno %d, %lx\n", command, keys[0], call.attr.flags, error,
	       is_hidden ? 0 : digest(values, map->value_size + 4));
}

static void change_batch(const struct map *map)
{
	int command = PICK(BPF_MAP_UPDATE_BATCH, BPF_MAP_UPDATE_BATCH, BPF_MAP_DELETE_BATCH), count = random() % 5;

	fill(map, count);
	call.attr.batch.map_fd = any_descriptor(map);
	call.attr.batch.keys = RARELY(keys + ROOM - 2 * map->info.key_size, any_address(keys));
	call.attr.batch.values = any_address(values);
	call.attr.batch.count = count;
	call.attr.batch.elem_flags = any_flags(0);
	call.attr.batch.flags = RARELY(1, 0);
	int error = submit_carelessly(command);
	printf("command %d of %d, flags %llx: errno %d, %u done\n", command, count, call.attr.batch.elem_flags, error,
	       call.attr.batch.count);
}

static void read_batches(const struct map *map)
{
	int command = has_descriptors(map) || random() % 4 ? BPF_MAP_LOOKUP_BATCH : BPF_MAP_LOOKUP_AND_DELETE_BATCH;
	int fd = any_descriptor(map), count = is_hashed(map) ? 6 + random() % BATCH : 1 + random() % 9, error = 0;
	__u64 flags = any_flags(0), cursor = 0, sum = 0, total = 0;
	__u64 into = command == BPF_MAP_LOOKUP_BATCH ? RARELY(constant, values) : (long)values;
	size_t value_size = flags & 8 ? map->info.value_size : map->value_size;

	for (int round = 0; !error; round++) {
		call.attr.batch = (typeof(call.attr.batch)){round ? (long)&cursor : 0, (long)&cursor, (long)keys, into, count, fd, flags};
		error = submit(command, sizeof(call.attr));
		for (int i = 0; (!error || error == ENOENT) && i < call.attr.batch.count; i++, total++)
			sum += digest(keys + i * map->info.key_size, map->info.key_size) *
			       (has_descriptors(map) ? 1 : digest(values + i * value_size, value_size));
	}
	printf("command %d by %d, flags %llx: errno %d, %llu read, %llx\n", command, count, flags, error, total, sum);
}

static void walk(const struct map *map)
{
	__u64 key = 0, sum = 0, total = 0;

	while (map->info.key_size && !bpf_map_get_next_key(map->fd, total ? &key : NULL, &key))
		sum += key * key, total++;
	printf("walk: %llu keys, %llx\n", total, sum);
}

static void test_run(void)
{
	struct xdp_md given = {}, after = {};
	unsigned char frame[64] = {random() % 10, [4] = random() % 2 << 7};

	memset(values, 0xee, 128);
	call.attr.test.prog_fd = main_program;
	call.attr.test.data_in = RARELY(8, frame);
	call.attr.test.data_size_in = given.data_end = RARELY(PICK(0, 13, 14), sizeof(frame));
	call.attr.test.data_out = RARELY(PICK(0, (long)constant), values);
	call.attr.test.data_size_out = PICK(0, 128, 128, 20);
	call.attr.test.repeat = random() % 3;
	call.attr.test.flags = RARELY(1, 0);
	if (random() % 4 == 0) {
		given.data = RARELY(PICK(3, 8), 0);
		given.ingress_ifindex = RARELY(999, 0);
		call.attr.test.ctx_in = (long)&given;
		call.attr.test.ctx_size_in = sizeof(given);
		call.attr.test.ctx_out = (long)&after;
		call.attr.test.ctx_size_out = RARELY(8, sizeof(after));
	}
	int error = submit(BPF_PROG_TEST_RUN, sizeof(call.attr));
	printf("test run: errno %d, result %u, %u bytes, %lx, context %u..%u\n", error, call.attr.test.retval,
	       call.attr.test.data_size_out, digest(values, 128), after.data, after.data_end);
}

static int reopen(__u32 id, int flags)
{
	call.attr = (union bpf_attr){};
	call.attr.map_id = id;
	call.attr.open_flags = flags;
	return syscall(SYS_bpf, BPF_MAP_GET_FD_BY_ID, &call, sizeof(call.attr));
}

int main(int argc, char **argv)
{
	struct bpf_object *object = bpf_object__open(argv[1]);
	int calls = atoi(argv[3]);
	struct bpf_map *declared;
	cpu_set_t first;

	/* A test run counts on the caller's CPU. */
	sched_getaffinity(0, sizeof(first), &first);
	for (int cpu = CPU_SETSIZE - 1; CPU_COUNT(&first) > 1; cpu--)
		CPU_CLR(cpu, &first);
	sched_setaffinity(0, sizeof(first), &first);
	if (!object || bpf_object__load(object))
		err(1, "load");
	main_program = bpf_program__fd(bpf_object__find_program_by_name(object, "everything"));
	callee = bpf_program__fd(bpf_object__find_program_by_name(object, "callee"));
	inner_map = bpf_map_create(BPF_MAP_TYPE_ARRAY, "inner", 4, 4, 7, NULL);
	keys = buffer(PROT_READ | PROT_WRITE), values = buffer(PROT_READ | PROT_WRITE), constant = buffer(PROT_READ);
	bpf_object__for_each_map(declared, object) {
		struct map *map = &maps[map_count++];
		__u32 size = sizeof(map->info);

		map->fd = bpf_map__fd(declared);
		bpf_obj_get_info_by_fd(map->fd, &map->info, &size);
		map->readable = reopen(map->info.id, BPF_F_RDONLY);
		map->writable = reopen(map->info.id, BPF_F_WRONLY);
		size = map->info.value_size;
		map->value_size = strstr(map->info.name, "percpu") ? ((size + 7) & ~7) * libbpf_num_possible_cpus() : size;
	}

	srandom(atoi(argv[2]));
	for (int number = 0; number < calls; number++) {
		const struct map *map = &maps[random() % map_count];
		int choice = random() % 16;

		/* Each change of a map of maps waits for a grace period. */
		if (strstr(map->info.name, "outer") && random() % 8)
			continue;
		memset(&call, 0, sizeof(call));
		printf("%d %s: ", number, map->info.name);
		/* uxdp has an array that programs write mapped, and the kernel freezes no mapped array. */
		if (number > calls * 9 / 10 && random() % 32 == 0 && strcmp(map->info.name, "mapped"))
			printf("freeze: %d\n", bpf_map_freeze(any_descriptor(map)));
		else if (choice < 10)
			one_element(map);
		else if (choice < 12)
			change_batch(map);
		else if (choice < 14)
			read_batches(map);
		else if (choice < 15)
			walk(map);
		else
			test_run();
	}
	puts("done");
	fflush(stdout);
	getchar();
	return 0;
}
