# The units, under a systemd that runs this script as a service.
trap 'journalctl -u "uxdp*"' EXIT
. /inputs/lab.sh

# Kills a unit's process. The traffic must be filtered all along, and uxdp must come back.
survives() {
    systemctl kill --kill-whom=main --signal=KILL "$1"
    only 3 2
    timeout 120 sh -c "until [ \$(systemctl show -P NRestarts $1) = 1 ] && uxdp stats --check; do sleep 0.5; done"
    only 3 2
}

block 3
cat > /etc/uxdp/wall.conf <<CONF
OBJECT=/inputs/firewall.o
STATE=/inputs/state.json
OPTIONS=--iface near --steer "icmp, udp:53"
CONF
systemctl start uxdp@wall
uxdp stats --check --name wall
only 2 3
block 2
systemctl reload uxdp@wall
only 3 2
survives uxdp@wall
uxdp stop --leave open

echo STATE=/inputs/state.json > /etc/uxdp/exec.conf
systemctl start uxdp-exec
uxdp exec -- ip link set dev near xdp obj /inputs/firewall.o sec xdp
# The kernel runs the program until it is compiled.
timeout 120 sh -c 'until uxdp stats --check --name exec; do sleep 0.5; done'
systemctl reload uxdp-exec
only 3 2
survives uxdp-exec
systemctl stop uxdp-exec
only 3 2
echo finished
