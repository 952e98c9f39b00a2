# The guest's side of `instructions`. $bin has the release build, $cases says what to run, and /mnt has the inputs.
set -eu
cd /mnt
[ ! -d /proc/sys/net/ipv6 ] || echo 1 > /proc/sys/net/ipv6/conf/all/disable_ipv6
echo 4000000 > /proc/sys/net/core/rmem_default
echo 0 > /proc/sys/kernel/randomize_va_space
head -c 8388608 /dev/zero > /run/file
ip link set dev eth0 up
ip link set dev eth1 up

# The host measures, and answers when it is done.
measure() {
    echo "measure $1"
    read -r _
}

wait_for_instance() {
    until [ -n "$(ls /run/uxdp 2>/dev/null)" ]; do
        kill -0 $!
        sleep 0.1
    done
    "$bin/uxdp" stats > /dev/null
}

give_address() {
    ip address replace 192.0.2.1/24 dev "$1"
    ip neighbour replace 192.0.2.2 lladdr 02:00:00:00:00:20 dev "$1"
}

bind_to_dpdk() {
    [ -e /sys/class/net/eth0 ] || return 0
    /run/modprobe -a vfio_iommu_type1 vfio-pci
    for address in 0000:00:02.0 0000:00:04.0; do
        echo vfio-pci > /sys/bus/pci/devices/$address/driver_override
        echo $address > /sys/bus/pci/devices/$address/driver/unbind
        echo $address > /sys/bus/pci/drivers_probe
    done
}

# The plain program, with no prologue of uxdp's. Only its maps are filled by uxdp.
in_kernel() {
    maps=
    if [ "$2" = balancer ]; then
        "$bin/uxdp" run balancer.o --maps balancer.json --iface eth0 --on-exit kernel --hot-path off --duration 0s
        for id in $(bpftool prog show id "$(ip -d link show dev eth0 | sed -n 's/.*prog.xdp id \([0-9]*\).*/\1/p')" |
            sed -n 's/.*map_ids //p' | tr , ' '); do
            maps="$maps $(bpftool map show id "$id" | awk -v id="$id" '$4 ~ /^(services|backends|rings|core_flows)$/ { print "map name", $4, "id", id }')"
        done
    fi
    # shellcheck disable=SC2086
    bpftool prog load "$2.o" /sys/fs/bpf/measured $maps
    rm -rf /sys/fs/bpf/uxdp*
    for nic in eth0 eth1; do
        until ip -force link set dev $nic xdpdrv pinned /sys/fs/bpf/measured 2>/dev/null; do sleep 0.05; done
    done
    measure "$1"
    ip link set dev eth0 xdp off
    ip link set dev eth1 xdp off
    rm /sys/fs/bpf/measured
}

in_uxdp() {
    name=$1 program=$2
    shift 2
    "$bin/uxdp" run "$program.uxdp" --trust --maps "$program.json" --hot-path on --poll sleep --name measured "$@" &
    wait_for_instance
    measure "$name"
    kill $!
    wait $!
}

server() {
    name=$1 interface=$2 example=$3
    shift 3
    "$bin/examples/$example" --object gateway.o --listen 0.0.0.0:4433 "$@" &
    case $name in */kernel) sleep 0.2 ;; *) wait_for_instance ;; esac
    give_address "$interface"
    measure "$name"
    kill $!
    wait $! || rm -f /run/uxdp/*
}

for name in $cases; do
    workload=${name%/*} mode=${name#*/}
    [ "$mode" != dpdk ] || bind_to_dpdk
    case $workload in echo) set -- udp_echo ;; quic) set -- quic_gateway --root /run ;; *) set -- ;; esac
    case $#/$mode in
    0/kernel) in_kernel "$name" "$workload" ;;
    0/copy) in_uxdp "$name" "$workload" --iface eth0 eth1 --zero-copy off ;;
    0/zero-copy) in_uxdp "$name" "$workload" --iface eth0 eth1 --zero-copy on ;;
    0/dpdk) in_uxdp "$name" "$workload" --dpdk ;;
    */kernel) server "$name" eth0 "$@" --backend kernel ;;
    */copy) server "$name" eth0 "$@" --iface eth0 --copy-mode ;;
    */zero-copy) server "$name" eth0 "$@" --iface eth0 ;;
    */dpdk) server "$name" uxdp0 "$@" --backend dpdk ;;
    esac
done
cp /proc/kallsyms symbols
