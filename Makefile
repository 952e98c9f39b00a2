# The targets install what they need on Debian and Ubuntu, and use sudo where they need root.

CLANG ?= clang-19
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
export PATH := $(PATH):$(HOME)/.cargo/bin:/usr/sbin:/sbin
export CLANG

TARGET := $(or $(CARGO_TARGET_DIR),target)
UXDP := $(TARGET)/release/uxdp
OBJECTS := $(patsubst examples/xdp/%.c,$(TARGET)/xdp/%.o,$(wildcard examples/xdp/*.c))
IN_GUESTS := conformance::guests
GUESTS ?= all
PREFIX ?= /usr/local
# Cargo builds as the user, and runs tests and benchmarks as root, behind any other command.
as_root = --config 'target."cfg(unix)".runner = "$(if $(SUDO),sudo -E) env $(1)"'

.PHONY: build binaries setup examples demo package install lint test test-guests test-package test-miri bench performance instructions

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

package:
	@scripts/setup build
	packaging/package $(TARGET)

# Under sudo it takes the binary that `make` has built, so that nothing is built as root.
install:
	[ -n "$$SUDO_USER" ] && [ -x $(UXDP) ] || { scripts/setup build && cargo build --release -p uxdp-cli; }
	packaging/install $(UXDP) $(PREFIX) $(DESTDIR)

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

# It needs debootstrap. The tests install this machine's package into a fresh root of the same release.
test-package: package setup
	scripts/guests $(TARGET)/guests newest
	cargo $(as_root) test --locked --workspace --all-features --test cli -- packages:: --ignored --test-threads 1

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
