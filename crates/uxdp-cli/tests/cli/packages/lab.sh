# A veth pair to another namespace, which has two addresses to ping from.
ip netns add far
ip link add name near type veth peer name far netns far
ip address add 192.0.2.1/24 dev near
ip link set dev near up
ip -n far address add 192.0.2.2/24 dev far
ip -n far address add 192.0.2.3/24 dev far
ip -n far link set dev far up

# Fails unless the first host gets an answer, and the second none.
only() {
    ip netns exec far ping -c 1 -w 20 -I "192.0.2.$1" 192.0.2.1
    if ip netns exec far ping -c 1 -w 1 -I "192.0.2.$2" 192.0.2.1; then return 1; fi
}

# Writes a state for the example firewall that blocks one host.
block() {
    echo "{\"blocked\": [{\"key\": \"192.0.2.$1\", \"value\": 0}]}" > /inputs/state.json
}
