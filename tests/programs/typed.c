/* Maps with types of every sort, for state files. */
#include "test.h"

enum mode { OFF, ON };
struct service { __be32 addr; __be16 port; __u8 mac[6]; union { __u8 v6[16]; __u32 v4; }; };
struct setting { __s16 weight; __u8 flag : 1, level : 7; enum mode mode; char name[4]; __u16 list[2]; };
struct prefix { __u32 length; __u8 bytes[4]; };
MAP(services, HASH, struct service, struct setting, 2, 0);
MAP(plain, LRU_HASH, __be32, __u32, 2, 0);
MAP(counters, PERCPU_ARRAY, __u32, __u16, 9, 0);
MAP(routes, LPM_TRIE, struct prefix, __u8, 9, BPF_F_NO_PREALLOC);
SIZED_MAP(steps, PROG_ARRAY, 4, 4, 2);
SIZED_MAP(stack, STACK, 0, 1, 4);
struct { __uint(type, BPF_MAP_TYPE_HASH_OF_MAPS); __uint(max_entries, 2); __type(key, __u8); __array(values, typeof(plain)); } outer SEC(".maps");
__u32 initial = 7;
const volatile __u32 constant;
PROGRAM(test) { return initial + constant; }
