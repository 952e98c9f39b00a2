/* Takes data from programs that are still running, or just gone, and fails if any is lost. */
#include <bpf/bpf.h>
#include <bpf/libbpf.h>
#include <err.h>
#include <pthread.h>
#include <unistd.h>

static struct bpf_object *object;
static _Atomic int is_done;
static long counted, received;

static int run(const char *name)
{
	char frame[64] = {};
	LIBBPF_OPTS(bpf_test_run_opts, options, .data_in = frame, .data_size_in = sizeof(frame));

	if (bpf_prog_test_run_opts(bpf_program__fd(bpf_object__find_program_by_name(object, name)), &options))
		err(1, "run");
	return options.retval;
}

static void *keep_counting(void *unused)
{
	while (!is_done)
		counted += run("count");
	return NULL;
}

/* An inner map is read as soon as it has been replaced. */
static void swap_inner_maps(void)
{
	int outer = bpf_object__find_map_fd_by_name(object, "outer"), old = -1, zero = 0;
	long drained = 0, count;
	pthread_t thread;

	pthread_create(&thread, NULL, keep_counting, NULL);
	for (int left = 20; left >= 0; left--) {
		int new = bpf_map_create(BPF_MAP_TYPE_ARRAY, "inner", 4, 8, 1, NULL);

		if (left ? bpf_map_update_elem(outer, &zero, &new, 0) : bpf_map_delete_elem(outer, &zero))
			err(1, "swap");
		drained += bpf_map_lookup_elem(old, &zero, &count) ? 0 : count;
		old = new;
		usleep(5000);
	}
	is_done = 1;
	pthread_join(thread, NULL);
	if (drained != counted || !counted)
		errx(1, "%ld counted, %ld drained", counted, drained);
}

static int on_event(void *context, void *data, size_t size)
{
	received++;
	return 0;
}

/* A full ring is read only after its program has been closed. */
static void drain_after_close(void)
{
	struct ring_buffer *ring = ring_buffer__new(dup(bpf_object__find_map_fd_by_name(object, "events")), on_event, NULL, NULL);
	long accepted = 0;

	while (run("report"))
		accepted++;
	bpf_object__close(object);
	usleep(300000);
	while (received < accepted)
		if (ring_buffer__poll(ring, 10000) <= 0)
			errx(1, "%ld accepted, %ld received", accepted, received);
}

int main(void)
{
	object = bpf_object__open("handovers.o");
	if (!object || bpf_object__load(object))
		err(1, "load");
	swap_inner_maps();
	drain_after_close();
	return 0;
}
