/*
 * The least that forwards on AF_XDP: swaps MAC addresses on queue 0, and prints packets a second.
 * usage: xsk_macswap INTERFACE SECONDS
 */
#include <linux/if_link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <time.h>
#include <xdp/xsk.h>

enum { FRAMES = 4096, FRAME_SIZE = 4096, BURST = 64 };

static double now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC_COARSE, &time);
	return time.tv_sec + time.tv_nsec / 1e9;
}

int main(int argc, char **argv)
{
	struct xsk_umem_config umem_config = {FRAMES, FRAMES, FRAME_SIZE};
	struct xsk_socket_config config = {.rx_size = FRAMES, .tx_size = FRAMES, .xdp_flags = XDP_FLAGS_DRV_MODE, .bind_flags = XDP_USE_NEED_WAKEUP};
	char *memory = mmap(NULL, FRAMES * FRAME_SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	struct xsk_ring_prod fill, tx;
	struct xsk_ring_cons completion, rx;
	struct xsk_umem *umem;
	struct xsk_socket *socket;
	unsigned long packets = 0;
	__u32 from, to, count;

	if (argc != 3 || xsk_umem__create(&umem, memory, FRAMES * FRAME_SIZE, &fill, &completion, &umem_config) ||
	    xsk_socket__create(&socket, argv[1], 0, umem, &rx, &tx, &config)) {
		perror("xsk_macswap INTERFACE SECONDS");
		return 1;
	}
	xsk_ring_prod__reserve(&fill, FRAMES, &to);
	for (int i = 0; i < FRAMES; i++)
		*xsk_ring_prod__fill_addr(&fill, to++) = i * FRAME_SIZE;
	xsk_ring_prod__submit(&fill, FRAMES);

	/* Every ring can hold every frame, so no reservation fails. */
	for (double end = now() + atof(argv[2]); now() < end; packets += count) {
		count = xsk_ring_cons__peek(&completion, FRAMES, &from);
		xsk_ring_prod__reserve(&fill, count, &to);
		for (__u32 i = 0; i < count; i++)
			*xsk_ring_prod__fill_addr(&fill, to++) = *xsk_ring_cons__comp_addr(&completion, from++);
		xsk_ring_prod__submit(&fill, count);
		xsk_ring_cons__release(&completion, count);

		count = xsk_ring_cons__peek(&rx, BURST, &from);
		xsk_ring_prod__reserve(&tx, count, &to);
		for (__u32 i = 0; i < count; i++) {
			struct xdp_desc frame = *xsk_ring_cons__rx_desc(&rx, from++);
			char *macs = memory + frame.addr, first[6];

			memcpy(first, macs, 6);
			memcpy(macs, macs + 6, 6);
			memcpy(macs + 6, first, 6);
			*xsk_ring_prod__tx_desc(&tx, to++) = frame;
		}
		xsk_ring_prod__submit(&tx, count);
		xsk_ring_cons__release(&rx, count);
		for (int tries = 0; tries < 4 && xsk_prod_nb_free(&tx, FRAMES) < FRAMES; tries++)
			sendto(xsk_socket__fd(socket), NULL, 0, MSG_DONTWAIT, NULL, 0);
	}
	printf("%.0f\n", packets / atof(argv[2]));
	xsk_socket__delete(socket);
	return 0;
}
