# `make demo` and `make test` install what they need on Debian 12. Both need root, and use sudo for it.

CLANG ?= clang-19
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
export PATH := $(PATH):$(HOME)/.cargo/bin:/usr/sbin:/sbin
export CLANG

TARGET := $(or $(CARGO_TARGET_DIR),target)
UXDP := $(TARGET)/release/uxdp
OBJECTS := $(patsubst examples/xdp/%.c,$(TARGET)/xdp/%.o,$(wildcard examples/xdp/*.c))
IN_GUESTS := conformance::guests
GUESTS ?= all
# Cargo builds as the user, and runs tests and benchmarks as root, behind any other command.
as_root = --config 'target."cfg(unix)".runner = "$(if $(SUDO),sudo -E) env $(1)"'

.PHONY: build binaries setup examples demo lint test test-guests test-miri bench performance instructions

build: $(OBJECTS)

binaries: setup
	cargo build --release -p uxdp-cli -p uxdp-testkit

setup:
	@scripts/setup

examples: $(OBJECTS)
	cargo build --release --examples --features quinn,dpdk -p uxdp

$(TARGET)/xdp/%.o: examples/xdp/%.c examples/xdp/common.h | binaries
	@mkdir -p $(@D)
	$(UXDP) build $< -o $@ -- -mcpu=v3 -Wall

demo: build
	$(TARGET)/release/workload balancer 10000 64 $(TARGET)/demo
	$(SUDO) $(UXDP) run $(TARGET)/xdp/balancer.o --maps $(TARGET)/demo/maps.json --pcap $(TARGET)/demo/in.pcap --repeat 3000
	$(SUDO) $(UXDP) diff $(TARGET)/xdp/balancer.o --maps $(TARGET)/demo/maps.json --pcap $(TARGET)/demo/in.pcap
	$(SUDO) $(UXDP) bench $(TARGET)/xdp/balancer.o --maps $(TARGET)/demo/maps.json --pcap $(TARGET)/demo/in.pcap

lint: setup
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets --all-features -- -D warnings
	for features in "" jit af-xdp dpdk tokio quinn jit,af-xdp; do \
		cargo check --locked -p uxdp --no-default-features --features "$$features" || exit; \
	done
	cargo check --manifest-path fuzz/Cargo.toml --target-dir $(TARGET)
	scripts/public-api $(TARGET) | diff -u tests/public-api.txt -

# The guests come last and alone, because each keeps a core busy.
test: lint
	scripts/guests $(TARGET)/guests 6.1 newest
	cargo $(call as_root,timeout --foreground 15m) test --locked --workspace --all-features -- --skip $(IN_GUESTS)
	cargo $(call as_root,timeout --foreground 15m) test --locked --workspace --all-features --test cli -- $(IN_GUESTS) --nocapture

test-guests: setup
	scripts/guests $(TARGET)/guests 6.1 6.12 newest
	cargo $(call as_root,UXDP_GUESTS=$(GUESTS)) test --locked --workspace --all-features --test cli -- $(IN_GUESTS) --nocapture

# It needs `rustup toolchain install nightly --component miri,rust-src`.
test-miri:
	MIRIFLAGS="-Zmiri-many-seeds=0..16 -Zmiri-permissive-provenance -Zmiri-disable-isolation -Zmiri-ignore-leaks" \
		cargo +nightly miri test -p uxdp-maps --lib races

bench: setup
	cargo $(as_root) bench -p uxdp

performance: build
	$(SUDO) scripts/performance $(TARGET)

instructions: examples
	scripts/guests $(TARGET)/guests newest
	$(SUDO) $(TARGET)/release/instructions $(TARGET) $(CASES)
