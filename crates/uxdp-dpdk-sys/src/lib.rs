//! The few DPDK calls that `uxdp` makes. `shim.c` wraps those that are inline or take structures
//! that change between releases, and checks at build time the one layout that is repeated here.

#![allow(missing_docs)]

use std::ffi::{c_char, c_int, c_uint, c_void};

/// The size of a whole `struct rte_mbuf`.
pub const MBUF_SIZE: usize = 128;

/// The start of `struct rte_mbuf`.
#[repr(C)]
pub struct Mbuf {
    pub buf_addr: *mut u8,
    _iova: u64,
    pub data_off: u16,
    _refcnt: u16,
    pub nb_segs: u16,
    _port: u16,
    _ol_flags: u64,
    _packet_type: u32,
    pub pkt_len: u32,
    pub data_len: u16,
    _tags: [u16; 6],
    pub buf_len: u16,
}

/// `struct rte_mempool`.
#[repr(C)]
pub struct Mempool {
    _opaque: [u8; 0],
}

#[repr(C)]
pub struct Info {
    pub driver: *const c_char,
    pub if_index: u32,
    pub max_queues: u16,
    pub mac: [u8; 6],
    pub name: [u8; 64],
}

unsafe extern "C" {
    pub safe fn rte_thread_register() -> c_int;
    pub safe fn rte_thread_unregister();
    pub fn rte_eal_hotplug_add(bus: *const c_char, name: *const c_char, args: *const c_char) -> c_int;
    pub fn rte_eal_hotplug_remove(bus: *const c_char, name: *const c_char) -> c_int;
    pub fn rte_eth_dev_get_port_by_name(name: *const c_char, port: *mut u16) -> c_int;
    pub safe fn rte_eth_dev_socket_id(port: u16) -> c_int;
    pub fn rte_eth_dev_start(port: u16) -> c_int;
    pub fn rte_eth_promiscuous_enable(port: u16) -> c_int;
    pub fn rte_eth_dev_stop(port: u16) -> c_int;
    pub fn rte_eth_dev_close(port: u16) -> c_int;
    pub fn rte_pktmbuf_pool_create(
        name: *const c_char,
        count: c_uint,
        cache_size: c_uint,
        private_size: u16,
        data_room: u16,
        socket: c_int,
    ) -> *mut Mempool;
    pub fn rte_mempool_free(pool: *mut Mempool);
    pub fn rte_pktmbuf_free_bulk(mbufs: *mut *mut Mbuf, count: c_uint);

    pub safe fn uxdp_dpdk_errno() -> c_int;
    pub fn uxdp_dpdk_init(argc: c_int, argv: *mut *mut c_char) -> c_int;
    pub safe fn uxdp_dpdk_next_port(from: u16) -> c_int;
    pub fn uxdp_dpdk_info(port: u16, info: *mut Info) -> c_int;
    pub fn uxdp_dpdk_configure(port: u16, queues: u16, mtu: u32) -> c_int;
    pub fn uxdp_dpdk_set_up_queue(port: u16, queue: u16, ring_size: u16, pool: *mut Mempool) -> c_int;
    pub fn uxdp_dpdk_link(port: u16) -> c_int;
    /// `out` is an array of a pointer, a 32-bit length and a 32-bit capacity.
    pub fn uxdp_dpdk_fragments(mbuf: *const Mbuf, out: *mut c_void);
    pub fn uxdp_dpdk_append(pool: *mut Mempool, head: *mut Mbuf, bytes: *const u8, len: usize) -> *mut Mbuf;
    pub fn uxdp_dpdk_losses(port: u16, losses: *mut [u64; 3]);
    pub fn uxdp_dpdk_receive(port: u16, queue: u16, mbufs: *mut *mut Mbuf, count: u16) -> u16;
    pub fn uxdp_dpdk_send(port: u16, queue: u16, mbufs: *mut *mut Mbuf, count: u16) -> u16;
}
