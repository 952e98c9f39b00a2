# What a user does first, in a root that has uxdp and little else.
cd /inputs
if command -v cc || command -v clang; then exit 1; fi
uxdp check firewall.o
uxdp diff firewall.o --pcap in.pcap
uxdp run firewall.o --dpdk 2>&1 | grep 'apt install dpdk'

. ./lab.sh
block 3
uxdp run firewall.o --maps state.json --iface near --duration 1m &
until uxdp stats --check; do sleep 0.1; done
only 2 3
uxdp stop
wait $!
