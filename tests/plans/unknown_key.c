/* No stage draws a random number, and short arms that join again do not make two paths. */
// check: path 1: 100.0%
// not: begun
// check: stage 1: the paths

MAP(buckets, ARRAY, __u32, __u64, 1 << 14, 0);

PROGRAM(fill)
{
	return XDP_PASS;
}

PROGRAM(test)
{
	__u32 key = (OPAQUE(bpf_get_prandom_u32()) >> 32 ^ a.w[0]) % (1 << 14);
	__u64 *bucket = bpf_map_lookup_elem(&buckets, &key), step = 1;

	if (!bucket)
		return XDP_DROP;
	if (a.b[9] & 1)
		step = OPAQUE(a.b[10] * 3);
	*bucket += step;
	return XDP_TX;
}
