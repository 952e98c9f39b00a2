// A control plane on cilium/ebpf. usage: go OBJECT INTERFACE EVENTS
package main

import (
	"encoding/binary"
	"fmt"
	"log"
	"net"
	"os"
	"strconv"
	"time"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"
	"github.com/cilium/ebpf/ringbuf"
)

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func main() {
	spec := must(ebpf.LoadCollectionSpec(os.Args[1]))
	check(spec.RewriteConstants(map[string]any{"ether_type": uint16(0x88b5)}))
	objects := must(ebpf.NewCollection(spec))
	check(objects.Maps[".data"].Put(uint32(0), uint64(10)))
	check(objects.Maps["blocked"].Put(uint32(7), uint64(0)))
	reader := must(ringbuf.NewReader(objects.Maps["events"]))
	device := must(net.InterfaceByName(os.Args[2]))
	attached := must(link.AttachXDP(link.XDPOptions{Program: objects.Programs["monitor"], Interface: device.Index}))
	defer attached.Close()
	fmt.Println("ready")

	reader.SetDeadline(time.Now().Add(20 * time.Second))
	for left := must(strconv.Atoi(os.Args[3])); left > 0; left-- {
		event := must(reader.Read()).RawSample
		fmt.Println("event", binary.LittleEndian.Uint32(event), binary.LittleEndian.Uint32(event[4:]))
	}
	var seen, hits, total uint64
	var each []uint64
	check(objects.Maps[".bss"].Lookup(uint32(0), &seen))
	check(objects.Maps["blocked"].Lookup(uint32(7), &hits))
	check(objects.Maps["bytes"].Lookup(uint32(0), &each))
	for _, bytes := range each {
		total += bytes
	}
	fmt.Printf("seen %d, blocked %d, bytes %d\n", seen, hits, total)
	fmt.Scanln()
}
