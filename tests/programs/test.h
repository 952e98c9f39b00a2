/* For programs that take their arguments from a frame of random bytes and note every result. */
#pragma once

#include "common.h"

#define MAP(name, kind, key_type, value_type, entries, flags) \
	struct {                                              \
		__uint(type, BPF_MAP_TYPE_##kind);            \
		__uint(max_entries, entries);                 \
		__uint(map_flags, flags);                     \
		__type(key, key_type);                        \
		__type(value, value_type);                    \
	} name SEC(".maps")

#define SIZED_MAP(name, kind, key_bytes, value_bytes, entries) \
	struct {                                               \
		__uint(type, BPF_MAP_TYPE_##kind);             \
		__uint(max_entries, entries);                  \
		__uint(key_size, key_bytes);                   \
		__uint(value_size, value_bytes);               \
	} name SEC(".maps")

/* By source line, so that a difference at byte 8n of the map is one on line n. */
__u64 notes[256];
#define note(result) ({ __u64 noted = (result); notes[__LINE__ % 256] = notes[__LINE__ % 256] * 31 + noted + 1; noted; })

union arguments {
	__u8 b[32];
	__s8 s[32];
	__u32 w[8];
	__u64 q[4];
};

/* Starts a program that has its frame's first bytes as `a`. */
#define PROGRAM_IN(section, name)                                                            \
	static __always_inline int name##_body(struct xdp_md *ctx, const union arguments a); \
	SEC(section) int name(struct xdp_md *ctx)                                            \
	{                                                                                    \
		union arguments a = {};                                                      \
		bpf_xdp_load_bytes(ctx, 0, &a, sizeof(a));                                   \
		return name##_body(ctx, a);                                                  \
	}                                                                                    \
	static __always_inline int name##_body(struct xdp_md *ctx, const union arguments a)
#define PROGRAM(name) PROGRAM_IN("xdp", name)

/* Zero but for one time in eight, for flags that are mostly valid. */
#define RARELY(byte) ((byte) < 32 ? (byte) : 0)

/* `value`, which the compiler then knows nothing about. */
#define OPAQUE(value) ({ __u64 opaque = (value); asm volatile("" : "+r"(opaque)); opaque; })
