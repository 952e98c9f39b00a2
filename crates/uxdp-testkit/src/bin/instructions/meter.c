/*
 * A QEMU plugin that counts how often each block of the guest's code runs, in a file that the host maps too.
 * meter.rs has the other side. QEMU's packages lack the plugin header, so the few calls are declared here.
 */
#include <fcntl.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

typedef uint64_t plugin_id;
struct block;
struct instruction;

void qemu_plugin_register_vcpu_tb_trans_cb(plugin_id id, void (*translated)(plugin_id, struct block *));
void qemu_plugin_register_vcpu_tb_exec_cb(struct block *block, void (*runs)(unsigned, void *), int flags, void *data);
size_t qemu_plugin_tb_n_insns(const struct block *block);
uint64_t qemu_plugin_tb_vaddr(const struct block *block);
struct instruction *qemu_plugin_tb_get_insn(const struct block *block, size_t index);
size_t qemu_plugin_insn_data(const struct instruction *instruction, void *bytes, size_t room);

int qemu_plugin_version = 3;

enum ending { PLAIN, SYSTEM_CALL, INTERRUPT_RETURN };

struct count {
	uint64_t address, instructions, ending, runs;
};

static struct {
	/* While the host steps the guest, its CPU stands still from each halt until the host clears `is_held`. */
	volatile uint64_t is_stepped, is_held;
	uint64_t used, capacity;
	struct count counts[];
} *meter;

static void on_run(unsigned cpu, void *count)
{
	((struct count *)count)->runs++;
	while (meter->is_held)
		usleep(20);
}

static void on_halt(unsigned cpu, void *count)
{
	on_run(cpu, count);
	meter->is_held = meter->is_stepped;
}

static void on_translation(plugin_id id, struct block *block)
{
	size_t instructions = qemu_plugin_tb_n_insns(block);
	uint8_t last[4] = {0};

	if (meter->used == meter->capacity)
		return;
	qemu_plugin_insn_data(qemu_plugin_tb_get_insn(block, instructions - 1), last, sizeof(last));
	/* QEMU runs each round of a `rep movs` or `rep stos` as a block. A processor counts the instruction once. */
	uint8_t repeated = last[0] == 0xf3 ? last[last[1] == 0x48 ? 2 : 1] & ~1 : 0;
	struct count *count = &meter->counts[meter->used];

	*count = (struct count){
		.address = qemu_plugin_tb_vaddr(block),
		.instructions = instructions == 1 && (repeated == 0xa4 || repeated == 0xaa) ? 0 : instructions,
		.ending = !memcmp(last, "\x0f\x05", 2) ? SYSTEM_CALL : !memcmp(last, "\x48\xcf", 2) ? INTERRUPT_RETURN : PLAIN,
	};
	meter->used++;
	qemu_plugin_register_vcpu_tb_exec_cb(block, last[0] == 0xf4 ? on_halt : on_run, 0, count);
}

/* The one argument is `counts=PATH`. */
int qemu_plugin_install(plugin_id id, const void *info, int argc, char **argv)
{
	int file = argc == 1 ? open(argv[0] + strlen("counts="), O_RDWR) : -1;

	meter = mmap(NULL, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
	if (meter == MAP_FAILED)
		return -1;
	qemu_plugin_register_vcpu_tb_trans_cb(id, on_translation);
	return 0;
}
