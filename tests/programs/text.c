/* Formatting, parsing and comparing text. */

#define FORMAT(format, ...) ({                                                              \
	static const char template[] = format;                                              \
	__u64 values[] = {__VA_ARGS__};                                                     \
	note(bpf_snprintf(out, a.b[0] & 1 ? sizeof(out) : a.b[1] & 63, template, values, sizeof(values))); \
	note(bpf_csum_diff(NULL, 0, (void *)out, sizeof(out), 0));                          \
})

PROGRAM(formats)
{
	char out[96] = {}, word[6] = {'a' + (a.b[2] & 7), 'b', a.b[3] & 'c'};

	FORMAT("%d %i %u %x %X%%", a.q[1], a.s[4], a.q[2], a.q[3], a.b[5]);
	FORMAT("%ld %lld %llu %lx", a.q[1], a.s[4], a.q[2], a.q[3]);
	FORMAT("[%5d] [%-5d] [%05d] [%+d] [% d] [%-+05d] [%08x] [%+u]", a.s[4], a.s[5], a.s[6], a.s[7], a.s[8], a.s[9], a.b[10], a.b[11]);
	FORMAT("%c%3c|%s|%5s|%-5s|%s.", 'a' + (a.b[4] & 15), 'x', (long)word, (long)word, (long)word, 0);
	FORMAT("%pI4 %pi4 %pI6 %pi6", (long)a.b, (long)a.b, (long)a.b, (long)a.b);
	note(bpf_snprintf(NULL, 0, "%d", (__u64 *)a.q, 8));
	note(bpf_snprintf(out, sizeof(out), "plain", (__u64 *)a.q, 8 + (a.b[12] & 15)));
	return XDP_PASS;
}

PROGRAM(traces)
{
	char unknown[] = "%d %q", too_many[] = "%d%d%d%d", unended[2] = "%d";
	__u64 values[] = {a.w[0], 1, 2, 3, a.s[4]};

	if (a.b[0] < 2) {
		note(bpf_printk("%u and %llx", a.w[1], a.q[1]));
		note(bpf_trace_vprintk("%u %d %d %d %d", 15, values, sizeof(values)));
	}
	note(bpf_trace_printk(unknown, sizeof(unknown), 1, 2));
	note(bpf_trace_printk(too_many, sizeof(too_many), 1, 2, 3));
	note(bpf_trace_printk(unended, sizeof(unended), 1));
	note(bpf_trace_vprintk("%d", 3, values, 7));
	return XDP_PASS;
}

PROGRAM(numbers)
{
	static const char letters[16] = " -0x9f17Z0123998";
	static const __u8 bases[8] = {0, 0, 8, 10, 10, 16, 2, 42};
	char text[24];
	long value = 5;
	unsigned long magnitude = 5;

	for (int i = 0; i < sizeof(text); i++)
		text[i] = letters[(a.b[i] & 15) | (i > 2 && a.b[24] & 1 ? 10 : 0)];
	note(bpf_strtol(text, 1 + (a.b[25] & 15) + (a.b[26] & 8), bases[a.b[27] & 7], &value));
	note(bpf_strtoul(text, sizeof(text), bases[a.b[28] & 7], &magnitude));
	note(value ^ magnitude);
	text[2] &= a.b[29];
	return note(bpf_strncmp(text, 1 + (a.b[30] & 3), "09"));
}
