//! What the manual says of each command, besides its flags.

pub struct Page {
    /// The words after `uxdp`.
    pub command: &'static str,
    /// Paragraphs that follow its one-line description.
    pub details: &'static [&'static str],
    /// What each example does, and its command line.
    pub examples: &'static [(&'static str, &'static str)],
    /// Each exit status, and what it means.
    pub statuses: &'static [(&'static str, &'static str)],
    /// Whether it has the kernel verify programs, so that `--verifier-log` applies.
    pub verifies: bool,
    /// The ids of other flags that it accepts, though they do not apply.
    pub ignores: &'static [&'static str],
}

const DONE: (&str, &str) = ("0", "The command has done its work.");
const FAILED: (&str, &str) = ("1", "The command failed, and standard error says why.");
const USAGE: (&str, &str) = ("2", "The arguments are wrong.");

const PLAIN: Page = Page {
    command: "",
    details: &[],
    examples: &[],
    statuses: &[DONE, FAILED, USAGE],
    verifies: false,
    ignores: &[],
};

pub const PAGES: &[Page] = &[
    Page {
        command: "",
        details: &[
            "The kernel verifies a BPF object, and uxdp compiles it together with its helpers and map lookups. It then runs the program on AF_XDP, on DPDK or on a capture, with the results that the kernel would give.",
            "Each running `uxdp run`, and the process behind `uxdp exec`, is an instance. Other commands reach it through a socket in /run/uxdp, or for other users than root in /tmp/uxdp-UID. The variable UXDP_RUNTIME_DIR names another folder, which must have mode 700.",
        ],
        examples: &[
            ("See whether uxdp has all that an object needs", "uxdp check prog.o"),
            ("Compare its results with the kernel's on a capture", "uxdp diff prog.o --pcap in.pcap"),
            (
                "Serve an interface, with the kernel as the fallback",
                "uxdp run prog.o --iface eth1 --on-exit kernel",
            ),
        ],
        ..PLAIN
    },
    Page {
        command: "run",
        details: &[
            "It takes every queue of the interfaces, with a pinned worker for each, and hands passed frames to the host. It ends on Ctrl-C, SIGTERM or `uxdp stop`, or at the end of a capture, and prints its counts.",
            "By default a crash leaves the interfaces unfiltered. With --on-exit kernel, the kernel runs the program whenever uxdp does not.",
        ],
        examples: &[
            (
                "Run a capture through the program, and keep the frames that it does not drop",
                "uxdp run prog.o --pcap in.pcap --out out.pcap",
            ),
            (
                "Serve an interface with AF_XDP, with the kernel as the fallback",
                "uxdp run prog.o --maps state.json --iface eth1 --on-exit kernel",
            ),
            ("Take over from the program that the kernel runs now", "uxdp run prog.o --iface eth1 --adopt"),
            (
                "Serve a NIC that is bound to DPDK, on four CPUs",
                "uxdp run prog.o --dpdk --cpus 4-7 -- -a 0000:3b:00.0",
            ),
        ],
        statuses: &[
            DONE,
            (
                "1",
                "The program did not load, a port failed, the capture is damaged, or a file could not be written.",
            ),
            USAGE,
        ],
        verifies: true,
        ..PLAIN
    },
    Page {
        command: "check",
        examples: &[
            ("List an object's programs, maps and helpers", "uxdp check prog.o"),
            (
                "Show the hot path that a capture would give it",
                "uxdp check prog.o --train in.pcap --emit plan",
            ),
        ],
        statuses: &[DONE, ("1", "The verifier rejected a program, or uxdp cannot run it."), USAGE],
        verifies: true,
        ..PLAIN
    },
    Page {
        command: "build",
        examples: &[("Compile prog.c to prog.o, with a macro for clang", "uxdp build prog.c -- -DDEBUG")],
        ..PLAIN
    },
    Page {
        command: "compile",
        details: &[
            "The file holds native code, which nothing can verify again. So `uxdp run` takes it only with --trust.",
        ],
        examples: &[(
            "Compile for any processor with AVX2, with a hot path for this traffic",
            "uxdp compile prog.o --train in.pcap --cpu x86-64-v3 -o prog.uxdp",
        )],
        verifies: true,
        ignores: &["engine", "trust"],
        ..PLAIN
    },
    Page {
        command: "diff",
        details: &[
            "It compares each packet's verdict and bytes, the events, and the maps at the end. A difference that comes from a clock, random numbers or LRU eviction is named as such, and is no failure.",
        ],
        examples: &[(
            "Compare verdicts, frames, events and maps with the kernel's",
            "uxdp diff prog.o --maps state.json --pcap in.pcap",
        )],
        statuses: &[
            DONE,
            ("1", "There is a difference, the capture has no frame to compare, or the command failed."),
            USAGE,
        ],
        verifies: true,
        ..PLAIN
    },
    Page {
        command: "bench",
        details: &[
            "Both sides take turns on one CPU, and play the capture many times. The times are for the program, not for a NIC. It ends with advice on whether the saving is worth bringing the frames to userspace.",
        ],
        examples: &[
            ("Time a program on both sides", "uxdp bench prog.o --maps state.json --pcap in.pcap"),
            ("Time the operations on LRU maps", "uxdp bench --helpers --only LRU_HASH"),
        ],
        verifies: true,
        ..PLAIN
    },
    Page {
        command: "profile",
        examples: &[
            ("Show the hottest source lines on a capture", "uxdp profile prog.o --pcap in.pcap --annotate"),
            ("Draw a flame graph of the running instance", "uxdp profile --flamegraph flame.svg"),
        ],
        verifies: true,
        ..PLAIN
    },
    Page { command: "list", examples: &[("List the instances for a script", "uxdp list --json")], ..PLAIN },
    Page {
        command: "stats",
        examples: &[
            ("Show the counts of the only instance", "uxdp stats"),
            ("Probe an instance's health", "uxdp stats --name balancer --check"),
        ],
        statuses: &[DONE, ("1", "The instance cannot be reached, or with --check it is not healthy."), USAGE],
        ..PLAIN
    },
    Page {
        command: "top",
        examples: &[("Watch an instance, twice a second", "uxdp top --name balancer --interval 500ms")],
        ..PLAIN
    },
    Page {
        command: "stop",
        examples: &[
            ("Stop the only instance", "uxdp stop"),
            (
                "Stop an instance, and have its interfaces drop their traffic",
                "uxdp stop --name firewall --leave closed",
            ),
        ],
        statuses: &[
            DONE,
            (
                "1",
                "The instance cannot be reached, or it ended with an error, such as a --dump-maps file that it could not write.",
            ),
            USAGE,
        ],
        ..PLAIN
    },
    Page {
        command: "replace",
        details: &[
            "The new program is verified and compiled while the old one runs. A map of the same name and shape keeps its contents.",
        ],
        examples: &[("Swap the program, and start one map empty", "uxdp replace new.o --reset flows")],
        statuses: &[DONE, ("1", "The program was not replaced, and the old one runs on."), USAGE],
        verifies: true,
        ..PLAIN
    },
    Page {
        command: "map",
        examples: &[(
            "Add an entry to a map of the only instance",
            "uxdp map update blocked key 192.0.2.7 value 0",
        )],
        ..PLAIN
    },
    Page {
        command: "map list",
        examples: &[("List an instance's maps with their sizes", "uxdp map list --name balancer")],
        ..PLAIN
    },
    Page {
        command: "map dump",
        examples: &[
            ("Print one map with its types", "uxdp map dump blocked"),
            ("Save all maps as a state", "uxdp map dump --json > state.json"),
        ],
        ..PLAIN
    },
    Page {
        command: "map lookup",
        examples: &[
            ("Look up an address", "uxdp map lookup blocked key 192.0.2.7"),
            ("Look up the same key by its bytes", "uxdp map lookup blocked key hex c0 00 02 07"),
        ],
        statuses: &[DONE, ("1", "There is no such entry, or the command failed."), USAGE],
        ..PLAIN
    },
    Page {
        command: "map update",
        examples: &[
            ("Add an entry, unless it exists", "uxdp map update blocked key 192.0.2.7 value 0 noexist"),
            ("Point a DEVMAP's entry at an interface", "uxdp map update ports key 3 device eth1"),
        ],
        ..PLAIN
    },
    Page {
        command: "map delete",
        examples: &[("Remove an entry", "uxdp map delete blocked key 192.0.2.7")],
        statuses: &[DONE, ("1", "There is no such entry, or the command failed."), USAGE],
        ..PLAIN
    },
    Page {
        command: "map load",
        examples: &[(
            "Make the maps that a file names hold exactly its entries",
            "uxdp map load --replace state.json",
        )],
        ..PLAIN
    },
    Page {
        command: "map events",
        examples: &[("Print ten events, decoded as a struct", "uxdp map events log --type event --count 10")],
        ignores: &["json"],
        ..PLAIN
    },
    Page {
        command: "dump",
        details: &[
            "tcpdump cannot see the frames that uxdp drops or sends. This command captures them before and after the program. A reader that falls behind loses captures, never traffic.",
        ],
        examples: &[
            (
                "Print a line for each DNS query, and for what the program makes of it",
                "uxdp dump --follow udp port 53",
            ),
            ("Write the first 128 bytes of 1,000 frames to a file", "uxdp dump -w out.pcapng -s 128 -c 1000"),
        ],
        ..PLAIN
    },
    Page {
        command: "doctor",
        examples: &[(
            "Check the machine, and tell how an interface would be served",
            "uxdp doctor --iface eth1",
        )],
        statuses: &[DONE, ("1", "A check has failed. A warning alone does not count."), USAGE],
        ..PLAIN
    },
    Page {
        command: "completions",
        examples: &[(
            "Install the completions for bash",
            "uxdp completions bash > ~/.local/share/bash-completion/completions/uxdp",
        )],
        ..PLAIN
    },
    Page {
        command: "man",
        examples: &[
            ("Read the main page", "uxdp man | man -l -"),
            ("Write a page for every command", "uxdp man -o man1"),
        ],
        ..PLAIN
    },
    #[cfg(feature = "af-xdp")]
    Page {
        command: "exec",
        details: &[
            "The command's bpf(2) calls go to an instance, which is started if there is none. The instance runs the XDP programs that the command attaches, and keeps their maps.",
        ],
        examples: &[
            (
                "Run a control plane, with the kernel as the fallback",
                "uxdp exec --on-exit kernel -- xdp-filter load eth1",
            ),
            ("Be the instance that later commands join", "uxdp exec --foreground"),
        ],
        statuses: &[
            ("Any", "The exit status of COMMAND, once that has started."),
            ("1", "The instance could not be started or joined."),
            USAGE,
            ("126, 127", "COMMAND cannot be run, or was not found."),
        ],
        ..PLAIN
    },
];
