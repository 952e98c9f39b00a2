/* A plan goes on through tail calls and maps of maps, and a small table on the way is searched early. */
// check: a tail call of
// check: stage 1:
// nextln: the entry, of bpf_map_lookup_elem(tables[])
// nextln: find the slot of bpf_map_lookup_elem(settings)
// nextln: stage 2: the paths

MAP(settings, HASH, __u32, __u64, 4, 0);
struct table {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(max_entries, 10000);
	__type(key, __u64);
	__type(value, __u64);
} flows SEC(".maps");
struct {
	__uint(type, BPF_MAP_TYPE_ARRAY_OF_MAPS);
	__uint(max_entries, 1);
	__type(key, __u32);
	__array(values, struct table);
} tables SEC(".maps") = {.values = {&flows}};

PROGRAM(count)
{
	__u64 *mask = bpf_map_lookup_elem(&settings, &(__u32){0}), *packets;
	void *table = bpf_map_lookup_elem(&tables, &(__u32){0});

	if (!mask || !table || !(packets = bpf_map_lookup_elem(table, &(__u64){a.q[0] & *mask})))
		return XDP_DROP;
	++*packets;
	return XDP_TX;
}

struct {
	__uint(type, BPF_MAP_TYPE_PROG_ARRAY);
	__uint(max_entries, 1);
	__type(key, __u32);
	__array(values, int(void *));
} next SEC(".maps") = {.values = {(void *)count}};

PROGRAM(fill)
{
	bpf_map_update_elem(&settings, &(__u32){0}, &(__u64){~0xffULL}, 0);
	return bpf_map_update_elem(&flows, &(__u64){a.q[0] & ~0xffULL}, &a.q[1], 0);
}

PROGRAM(test)
{
	bpf_tail_call(ctx, &next, 0);
	return XDP_PASS;
}
