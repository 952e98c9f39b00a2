/* A path lists only the tail call that it makes. */
// check: path 1:
// nextln: a tail call of often
// nextln: path 2:
// nextln: a tail call of seldom
// nextln: stage 1: the paths

PROGRAM(often)
{
	return XDP_TX;
}

PROGRAM(seldom)
{
	return XDP_DROP;
}

struct {
	__uint(type, BPF_MAP_TYPE_PROG_ARRAY);
	__uint(max_entries, 4);
	__type(key, __u32);
	__array(values, int(void *));
} next SEC(".maps") = {.values = {(void *)seldom, (void *)often, (void *)often, (void *)often}};

PROGRAM(fill)
{
	return XDP_PASS;
}

PROGRAM(test)
{
	bpf_tail_call(ctx, &next, a.q[0] & 3);
	return XDP_PASS;
}
