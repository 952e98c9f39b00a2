/* Ring buffers, perf events and dynptrs. */

SIZED_MAP(ring, RINGBUF, 0, 0, 4096);
SIZED_MAP(perf, PERF_EVENT_ARRAY, 4, 4, 0);

extern int bpf_dynptr_from_xdp(struct xdp_md *ctx, __u64 flags, struct bpf_dynptr *view) __ksym;
extern void *bpf_dynptr_slice(const struct bpf_dynptr *view, __u64 offset, void *buffer, __u64 len) __ksym;
extern int bpf_dynptr_adjust(const struct bpf_dynptr *view, __u64 start, __u64 end) __ksym;
extern _Bool bpf_dynptr_is_null(const struct bpf_dynptr *view) __ksym;
extern _Bool bpf_dynptr_is_rdonly(const struct bpf_dynptr *view) __ksym;
extern __u32 bpf_dynptr_size(const struct bpf_dynptr *view) __ksym;
extern int bpf_dynptr_clone(const struct bpf_dynptr *view, struct bpf_dynptr *copy) __ksym;
extern int bpf_dynptr_copy(struct bpf_dynptr *to, __u64 at, struct bpf_dynptr *from, __u64 offset, __u64 len) __ksym __weak;
extern int bpf_dynptr_memset(struct bpf_dynptr *view, __u64 offset, __u64 len, __u8 byte) __ksym __weak;

__u8 area[200];

/* A burst sends more than the ring holds. */
PROGRAM(ring_buffer)
{
	__u64 *record = bpf_ringbuf_reserve(&ring, 80, RARELY(a.b[0]));

	if (note(!!record) && record) {
		for (int i = 0; i < 10; i++)
			record[i] = a.q[i & 3];
		if (a.b[1] & 3)
			bpf_ringbuf_submit(record, 0);
		else
			bpf_ringbuf_discard(record, 0);
	}
	note(bpf_ringbuf_output(&ring, (void *)&a, a.b[2] & 31, a.b[3] % 5));
	return note(bpf_ringbuf_query(&ring, a.b[4] % 4));
}

PROGRAM_IN("xdp.frags", fragmented_perf)
{
	__u64 index = a.b[0] & 1 ? BPF_F_CURRENT_CPU : 1 << 20, bytes = a.b[1] * (a.b[2] & 31);

	return note(bpf_perf_event_output(ctx, &perf, bytes << 32 | index | (__u64)RARELY(a.b[3]) << 56, (void *)&a, a.b[4] & 31));
}

static __always_inline void use(struct bpf_dynptr *view, const union arguments *a, __u32 scale)
{
	__u64 buffer[4] = {}, *slice;
	struct bpf_dynptr copy;

	note(bpf_dynptr_write(view, a->b[8] * scale, (void *)a, a->b[9] & 31, RARELY(a->b[10])));
	note(bpf_dynptr_clone(view, &copy));
	note(bpf_dynptr_adjust(&copy, a->b[11] & 15, a->b[12] * scale));
	note(bpf_dynptr_read(buffer, a->b[13] & 31, &copy, a->b[14] * scale, RARELY(a->b[15])) + buffer[0]);
	note(bpf_dynptr_size(&copy) + 2 * bpf_dynptr_is_null(&copy) + 4 * bpf_dynptr_is_rdonly(&copy));
	slice = bpf_dynptr_slice(view, a->b[16] * scale, buffer, sizeof(buffer));
	note(slice ? slice[0] + slice[3] : 1);
	slice = bpf_dynptr_slice(&copy, a->b[17] * scale, NULL, 32);
	note(slice ? slice[3] : 1);
}

PROGRAM(memory_dynptr)
{
	struct bpf_dynptr view;

	note(bpf_dynptr_from_mem(area, 72 + (a.b[0] & 127), RARELY(a.b[1]), &view));
	use(&view, &a, 1);
	__u8 *direct = bpf_dynptr_data(&view, a.b[2], 4);
	return note(direct ? direct[3]++ : 999);
}

PROGRAM(ring_dynptr)
{
	struct bpf_dynptr view;

	note(bpf_ringbuf_reserve_dynptr(&ring, a.b[0] ? 200 : 1 << 24, RARELY(a.b[1]), &view));
	bpf_dynptr_write(&view, 0, area, sizeof(area), 0);
	use(&view, &a, 1);
	if (a.b[2] & 3)
		bpf_ringbuf_submit_dynptr(&view, 0);
	else
		bpf_ringbuf_discard_dynptr(&view, 0);
	return XDP_PASS;
}

PROGRAM_IN("xdp.frags", fragmented_dynptr)
{
	struct bpf_dynptr view, memory;

	note(bpf_dynptr_from_xdp(ctx, RARELY(a.b[0]), &view));
	use(&view, &a, 16);
	bpf_dynptr_from_mem(area, sizeof(area), 0, &memory);
	if (bpf_dynptr_copy && bpf_dynptr_memset) {
		note(bpf_dynptr_copy(&view, a.b[1] * 16, &memory, a.b[2] & 63, a.b[3]));
		note(bpf_dynptr_memset(&view, a.b[4] * 16, a.b[5] * 4, a.b[6]));
	}
	return XDP_TX;
}
